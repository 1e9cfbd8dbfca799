/*
 * Runs every case of every operator on every kernel that can take it, against float64. Variables:
 *
 *   RECURD_TEST_DEVICE   auto, cpu or cuda:N
 *   RECURD_TEST_OPS      patterns that the operator must match, such as "kda,rwkv*"
 *   RECURD_TEST_CASES    patterns that a case's full name must contain, such as "hard/,1000/bf16"
 *                        or, for the layouts [K, V] and [V, K], "/kv" and "/vk"
 *   RECURD_TEST_KERNELS  patterns that the kernel must match, such as "hopper*,auto"
 *   RECURD_TEST_BRIEF    1 for the short list, without guards, that suits a sanitizer
 *   RECURD_TEST_FULL     1 to run every operator in every type and layout on the CPU too
 *   RECURD_TEST_VERBOSE  1 for a line about each run, not only those that fail
 */
#include "protocol/base/dtype.h"
#include "tests/kernels/selection.h"
#include "tests/kernels/worker.h"
#include "tests/support/testing.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* After this many crashes or hangs, a kernel's other runs count as failed without being tried. */
enum {
    MAX_CRASHES = 2
};

static struct worker worker;
static struct {
    int outcomes[TRIAL_FAILED + 1];
    int crashes;
} tallies[VARIANT_COUNT];

static enum trial_outcome run_variant(struct worker_request request, const char *case_name)
{
    if (tallies[request.variant].crashes == MAX_CRASHES)
        return TRIAL_FAILED;

    struct trial_verdict verdict;
    if (!worker_ask(&worker, request, &verdict)) {
        const bool last = ++tallies[request.variant].crashes == MAX_CRASHES;
        verdict.outcome = TRIAL_FAILED;
        snprintf(verdict.line, sizeof verdict.line, " [crashed or hung%s]",
                 last ? "; giving up on this kernel" : "");
    }
    if (verdict.outcome == TRIAL_FAILED ||
        (verdict.outcome == TRIAL_PASSED && is_set("RECURD_TEST_VERBOSE")))
        printf("%s %s %s%s\n", verdict.outcome == TRIAL_FAILED ? "FAIL" : "ok", case_name,
               variants[request.variant].name, verdict.line);
    return verdict.outcome;
}

static void run_case(struct worker_request request, int *outcomes)
{
    const struct case_family *family = case_families[request.family];
    const struct kernel_case *source = &family->cases[request.index];
    const char *op = op_describe(request.kind)->name;
    char name[128];
    snprintf(name, sizeof name, "%s/%s/%s/%s/%s", op, family->name, source->name,
             dtype_name(request.dtype), request.v_first ? "vk" : "kv");
    if ((source->ops && !(source->ops & 1U << request.kind)) ||
        !is_selected("RECURD_TEST_OPS", op, "") || !(source->types & (1U << request.dtype)) ||
        !is_selected("RECURD_TEST_CASES", name, "*") ||
        (is_set("RECURD_TEST_BRIEF") && !(source->flags & BRIEF)))
        return;

    for (request.variant = 0; request.variant < VARIANT_COUNT; request.variant++) {
        if (!is_selected("RECURD_TEST_KERNELS", variants[request.variant].name, ""))
            continue;
        const enum trial_outcome outcome = run_variant(request, name);
        outcomes[outcome]++;
        tallies[request.variant].outcomes[outcome]++;
    }
}

static void run_family(void **state)
{
    struct worker_request request = {.family = *(int *)*state,
                                     .every_type = is_set("RECURD_TEST_FULL")};
    int outcomes[TRIAL_FAILED + 1] = {0};
    for (; request.index < (int)case_families[request.family]->count; request.index++)
        for (request.kind = 0; request.kind < OP_KIND_COUNT; request.kind++)
            for (request.dtype = RECURD_F32; request.dtype <= RECURD_BF16; request.dtype++)
                for (int layout = 0; layout < 2; layout++) {
                    request.v_first = layout;
                    run_case(request, outcomes);
                }
    assert_int_equal(outcomes[TRIAL_FAILED], 0);
    if (outcomes[TRIAL_PASSED] == 0)
        skip_because("no selected case runs on this device");
}

/* Returns how many runs there were. */
static int print_tallies(void)
{
    int total = 0;
    printf("runs that passed:");
    for (int i = 0; i < VARIANT_COUNT; i++) {
        const int passed = tallies[i].outcomes[TRIAL_PASSED];
        const int runs = passed + tallies[i].outcomes[TRIAL_FAILED];
        if (runs > 0)
            printf("  %s %d/%d", variants[i].name, passed, runs);
        total += runs;
    }
    puts(total ? "" : " none, as the patterns select nothing that this device runs");
    return total;
}

int main(int argc, char **argv)
{
    if (argc == 2 && strcmp(argv[1], WORKER_ARGUMENT) == 0)
        return worker_serve(is_set("RECURD_TEST_DEVICE") ? getenv("RECURD_TEST_DEVICE") : "auto",
                            !is_set("RECURD_TEST_BRIEF"));

    int indices[CASE_FAMILY_COUNT];
    struct CMUnitTest kernels[CASE_FAMILY_COUNT];
    for (int i = 0; i < CASE_FAMILY_COUNT; i++) {
        indices[i] = i;
        kernels[i] = (struct CMUnitTest){.name = case_families[i]->behaviour,
                                         .test_func = run_family,
                                         .initial_state = &indices[i]};
    }
    setvbuf(stdout, NULL, _IOLBF, 0);
    const int failures = cmocka_run_group_tests(kernels, NULL, NULL);
    const bool stopped = worker_stop(&worker);
    return print_tallies() > 0 && failures == 0 && stopped ? EXIT_SUCCESS : EXIT_FAILURE;
}
