/*
 * Checks the float64 gradients by finite differences, and every backward kernel against them, on
 * the cases that have a backward pass. It takes the variables that test_kernels.c lists. Without
 * RECURD_TEST_FULL, a long case runs in one of its types, and the CPU leaves out the longest.
 */
#include "kernels/reference/reference.h"
#include "protocol/base/dtype.h"
#include "tests/kernels/gradient_trial.h"
#include "tests/kernels/selection.h"
#include "tests/support/testing.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A case's size is its tokens times the elements of a state. */
static const double LONG_CASE = 1e6;
static const double LONGEST_FOR_CPU = 1.2e7;

static struct rig rig;

/* The loss whose gradients the problem holds. */
static double loss(const struct gradient_problem *self)
{
    const struct advance *advance = &self->problem.advance;
    double *states = rig_malloc(self->state_elements * sizeof *states);
    double *outputs = rig_malloc(self->output_elements * sizeof *outputs);
    memcpy(states, self->initial, self->state_elements * sizeof *states);
    reference_advance(
        advance, &(struct reference_result){NULL, advance->shape.value_heads, states, outputs});
    double sum = 0;
    for (size_t i = 0; i < self->state_elements; i++)
        sum += states[i] * self->d_final[i];
    for (size_t i = 0; i < self->output_elements; i++)
        sum += outputs[i] * self->d_outputs[i];
    free(states);
    free(outputs);
    return sum;
}

static void check_slope(const char *name, size_t index, double slope, double want)
{
    if (!(fabs(slope - want) <= 1e-6 * (1 + fabs(want))))
        fail_msg("%s[%zu] has the slope %.9g, but the gradient %.9g", name, index, slope, want);
}

static void check_differences(const struct kernel_case *source, enum op_kind kind)
{
    const float step = 0x1p-17F;
    struct gradient_problem self;
    gradient_problem_create(&self, source, kind, RECURD_F32);
    const struct advance *advance = &self.problem.advance;
    for (enum op_input input = 0; input < OP_INPUT_COUNT; input++) {
        float *x = (float *)advance->inputs[input].data;
        const size_t count = x ? reference_input_elements(advance, input) : 0;
        for (size_t i = 0; i < count; i += 1 + count / 40) {
            const float middle = x[i];
            const double high = x[i] = middle + step;
            const double upper = loss(&self);
            const double low = x[i] = middle - step;
            const double slope = (upper - loss(&self)) / (high - low);
            x[i] = middle;
            check_slope(op_tensor(kind, input)->name, i, slope, self.want.d_inputs[input][i]);
        }
    }
    const double middle = loss(&self);
    for (size_t i = 0; i < self.state_elements; i += 1 + self.state_elements / 40) {
        self.initial[i] += 1; /* the loss is linear in it */
        check_slope("the initial state", i, loss(&self) - middle, self.want.d_states[i]);
        self.initial[i] -= 1;
    }
    gradient_problem_destroy(&self);
}

#define TINY(name, ...) CASE(name, F32, "10+0+3", 2, 4, .dims = {3, 2}, __VA_ARGS__)

static void float64_gradients_are_the_slopes_of_the_recurrence(void **unused)
{
    (void)unused;
    static const struct kernel_case cases[] = {
        TINY("plain", .recipe.gate_divisor = 2),
        TINY("fused", .options = EVERYTHING_FUSED, .recipe.with = EVERY_EXTRA),
        TINY("wide", .flags = WIDE, .recipe.with = 1U << OP_SKIP | 1U << OP_RATE | 1U << OP_KK,
             .options = {.gate_in_kernel = true,
                         .lower_bound = -2,
                         .beta_sigmoid = true,
                         .allow_neg_eigval = true,
                         .householders = 3,
                         .dt_softplus = true,
                         .dt_min = 0.4F,
                         .dt_max = 1}),
        CASE("two_strips", F32, "3", 1, 1, .dims = {2, 70}, .flags = WIDE,
             .options = EVERYTHING_FUSED, .recipe.with = EVERY_EXTRA),
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        for (enum op_kind kind = 0; kind < OP_KIND_COUNT; kind++)
            check_differences(&cases[i], kind);
}

#define HALF_HARD(name, lengths, key_heads, value_heads, ...)                                      \
    CASE(name, BF16, lengths, key_heads, value_heads, .dims = {16, 8},                             \
         .ops = RULE | PRODUCT | MAMBA2,                                                           \
         .recipe = {.gates = "nooo", .key_rank = 1, .beta = 0.99F}, __VA_ARGS__)

#define RWKV6_FP16(k)                                                                              \
    CASE("rwkv6_fp16_" #k, F16, "4x1024", 4, 4, .dims = {k, 2 * (k)}, .ops = RWKV6,                \
         .flags = NO_INITIAL | NO_FINAL)

static const struct kernel_case backward[] = {
    /* Enough chunks that the Hopper kernel sums value heads, some of which it leaves to fp32. */
    HALF_HARD("summed_heads", "2100+0+130+2000", 8, 32, .options.qk_l2norm = true),
    HALF_HARD("summed_heads_twice", "2100+0+130+2000", 4, 32, .flags = SPARE_ROWS),
    HALF_HARD("summed_heads_small", "130+0+130", 2, 16, .flags = BRIEF),
    CASE("to_2000", ANY_TYPE, "15+85+200+900+800", 2, 2, .dims = {64, 64},
         .options = EVERYTHING_FUSED, .recipe.with = EVERY_EXTRA),
    CASE("repeat", F32 | F16, "200+1+66", 1, 2, .dims = {64, 64}, .flags = REPEAT,
         .options = EVERYTHING_FUSED, .recipe.with = EVERY_EXTRA),
    CASE("few_directions", HALVES, "1000", 1, 1, .dims = {64, 8}, .ops = RULE,
         .recipe = {.gates = "n", .key_rank = 4}),
    /* The state then has no other directions either, so the gates' gradient is small too. */
    CASE("few_directions_from_zero", BF16, "4096", 1, 1, .dims = {64, 8}, .ops = RULE,
         .flags = NO_INITIAL, .recipe = {.gates = "n", .key_rank = 4}),
    CASE("beta_near_0", BF16, "40+3", 1, 2, .dims = {32, 24}, .ops = RULE | PRODUCT,
         .options.householders = 4, .recipe.beta = 1e-8F),
    /* Scaling fp16 intermediates would flush the gradients of k and v to zero here. */
    RWKV6_FP16(64),
    RWKV6_FP16(128),
};

static FAMILY(backward, "only_a_backward_pass_has_these");

static bool has_backward_pass(const struct kernel_case *source)
{
    const unsigned others = SPARE_BYTES | NARROW_STATE | HALF_STATE | FAR_OFFSETS | CHUNK_STATES |
                            DETERMINISTIC | NO_LENGTHS;
    return !(source->flags & others) && !source->roles && !source->conv_width && !source->cuts &&
           !source->kept && !source->accepted && !source->checkpoints &&
           !(source->recipe.with & 1U << OP_PACKED);
}

static double size_of(const struct kernel_case *source)
{
    struct lengths lengths = problem_parse_lengths(source->lengths);
    const double rows = lengths.tokens + 4.0 * lengths.sequences;
    lengths_free(&lengths);
    return rows * source->heads[1] * (source->dims[0] ? source->dims[0] : 128) *
           (source->dims[1] ? source->dims[1] : 128);
}

/* The types in which a case runs. `turn` differs between its operators. */
static unsigned types_of(const struct kernel_case *source, unsigned turn)
{
    if (is_set("RECURD_TEST_BRIEF") && !(source->flags & BRIEF))
        return 0;
    if (is_set("RECURD_TEST_FULL") || size_of(source) < LONG_CASE)
        return source->types;
    if (!rig.on_real_gpu && size_of(source) > LONGEST_FOR_CPU)
        return 0;
    while (!(source->types & 1U << turn % 3))
        turn++;
    return 1U << turn % 3;
}

struct tally {
    int passed, failed;
};

static void run_case(const char *name, const struct kernel_case *source, enum op_kind kind,
                     recurd_dtype dtype, struct tally *tally)
{
    static const char *const kernels[] = {"cpu",         "recurrent", "portable",
                                          "portable+cp", "hopper",    "hopper+cp"};
    struct gradient_problem self;
    gradient_problem_create(&self, source, kind, dtype);
    for (const struct variant *variant = variants; variant < variants + VARIANT_COUNT; variant++)
        for (size_t i = 0; i < sizeof kernels / sizeof *kernels; i++) {
            if (strcmp(variant->name, kernels[i]) != 0 ||
                !is_selected("RECURD_TEST_KERNELS", kernels[i], ""))
                continue;
            char line[256];
            const bool v_first = (strlen(name) + i) % 2;
            const bool passed =
                gradient_trial_run(&rig, &self, variant->choice, v_first, line, sizeof line);
            if (!passed || (line[0] && is_set("RECURD_TEST_VERBOSE")))
                printf("%s %s/%s %s\n", passed ? "ok" : "FAIL", name, v_first ? "vk" : "kv", line);
            tally->passed += passed && line[0];
            tally->failed += !passed;
        }
    gradient_problem_destroy(&self);
}

static void run_family(const struct case_family *family, struct tally *tally)
{
    for (unsigned index = 0; index < family->count; index++)
        for (enum op_kind kind = 0; kind < OP_KIND_COUNT; kind++)
            for (recurd_dtype dtype = RECURD_F32; dtype <= RECURD_BF16; dtype++) {
                const struct kernel_case *source = &family->cases[index];
                const char *op = op_describe(kind)->name;
                char name[128];
                snprintf(name, sizeof name, "%s/%s/%s/%s", op, family->name, source->name,
                         dtype_name(dtype));
                if (has_backward_pass(source) && (!source->ops || source->ops & 1U << kind) &&
                    is_selected("RECURD_TEST_OPS", op, "") &&
                    is_selected("RECURD_TEST_CASES", name, "*") &&
                    types_of(source, index + kind) & 1U << dtype)
                    run_case(name, source, kind, dtype, tally);
            }
}

static void every_kernel_matches_the_float64_gradients(void **unused)
{
    (void)unused;
    struct tally tally = {0};
    rig_open(&rig, is_set("RECURD_TEST_DEVICE") ? getenv("RECURD_TEST_DEVICE") : "auto",
             !is_set("RECURD_TEST_BRIEF"));
    run_family(&backward_family, &tally);
    for (int i = 0; i < CASE_FAMILY_COUNT; i++)
        run_family(case_families[i], &tally);
    rig_close(&rig);
    printf("runs that passed: %d/%d\n", tally.passed, tally.passed + tally.failed);
    assert_int_equal(tally.failed, 0);
    assert_true(tally.passed > 0);
}

int main(void)
{
    const struct CMUnitTest gradients[] = {
        cmocka_unit_test(float64_gradients_are_the_slopes_of_the_recurrence),
        cmocka_unit_test(every_kernel_matches_the_float64_gradients),
    };
    setvbuf(stdout, NULL, _IOLBF, 0);
    return cmocka_run_group_tests(gradients, NULL, NULL);
}
