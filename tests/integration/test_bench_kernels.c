/* `recurd-bench kernels`, run as a program. No test depends on how fast anything is. */
#include "tests/support/process.h"
#include "tests/support/testing.h"

#include <jansson.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static struct process bench;
static char folder[] = "/tmp/recurd-bench.XXXXXX";
static char cases[sizeof folder + 16];

static const char *device(void)
{
    const char *name = getenv("RECURD_TEST_DEVICE");
    return name && *name ? name : "auto";
}

static int run(const char *const *arguments)
{
    process_start(&bench, arguments);
    return process_wait(&bench);
}

#define RUN(...)                                                                                   \
    run((const char *[]){"recurd-bench", "kernels", "--samples=1", "--device", device(),           \
                         __VA_ARGS__, NULL})

static double number(const json_t *object, const char *key)
{
    assert_true(json_is_number(json_object_get(object, key)));
    return json_number_value(json_object_get(object, key));
}

static int write_cases(void **unused)
{
    (void)unused;
    assert_non_null(mkdtemp(folder));
    snprintf(cases, sizeof cases, "%s/cases.csv", folder);
    FILE *file = fopen(cases, "w");
    assert_non_null(file);
    fputs("key_heads,value_heads,key_dim,lengths,peer_us\n"
          "2,8,,2x70+1,100\n1,2,60,130,\n1,4,,65,400\n",
          file);
    return fclose(file);
}

static int remove_cases(void **unused)
{
    (void)unused;
    return unlink(cases) || rmdir(folder);
}

static void every_case_is_timed_checked_and_held_against_its_peers(void **unused)
{
    (void)unused;
    assert_int_equal(RUN("--cases", cases, "--batches=3", "--layers=2", "--heads=1/2", "--l2norm",
                         "--stages", "--json"),
                     0);
    json_t *report = json_loads(bench.output, 0, NULL);
    const json_t *rows = json_object_get(report, "cases");
    assert_int_equal(json_array_size(rows), 4);
    for (size_t i = 0; i < 4; i++) {
        const json_t *row = json_array_get(rows, i);
        const double error = number(json_object_get(row, "check"), "output_error");
        assert_true(error > 0.001 && error < 0.008); /* bf16's own rounding is 0.0016 */
        assert_true(number(row, "time_us") > 0);
        assert_true(json_array_size(json_object_get(json_object_get(row, "profile"), "stages")) >
                    0);
    }
    assert_true(number(json_array_get(rows, 3), "layers") == 2);
    assert_true(number(report, "copy_gb_per_s") > 0);

    const json_t *peer = json_object_get(json_object_get(report, "speedups"), "peer");
    const double mean = sqrt(100 / number(json_array_get(rows, 0), "time_us") * 400 /
                             number(json_array_get(rows, 2), "time_us"));
    assert_true(fabs(number(peer, "geometric_mean") / mean - 1) < 1e-5);
    json_decref(report);
}

static void the_table_has_a_row_per_case_and_the_mean(void **unused)
{
    (void)unused;
    assert_int_equal(RUN("--cases", cases, "--check-heads=0"), 0);
    assert_contains(bench.output, "\n2/8     2x70+1 ");
    assert_contains(bench.output, "K=60 V=128\n");
    assert_contains(bench.output, "geometric mean speedup");
}

static void a_floor_is_the_longer_of_the_traffic_and_the_products(void **unused)
{
    (void)unused;
    assert_int_equal(RUN("--heads=1/2", "--lengths=65+1", "--batches=1", "--layers=1",
                         "--check-heads=0", "--tflops=0.001", "--json"),
                     0);
    json_t *report = json_loads(bench.output, 0, NULL);
    const json_t *prefill = json_array_get(json_object_get(report, "cases"), 0);
    const json_t *decode = json_array_get(json_object_get(report, "cases"), 1);
    const double operations = 3 * 2 * 20.0 * 64 * 64 * 64 * 2; /* 3 chunks of 2 heads */
    assert_true(fabs(number(prefill, "floor_us") / (operations * 1e-3) - 1) < 1e-5);
    const double share = number(decode, "gb_per_s") / number(report, "copy_gb_per_s");
    assert_true(fabs(number(decode, "floor_us") / number(decode, "time_us") / share - 1) < 1e-5);
    json_decref(report);
}

static void read_dumped(const char *tensor, void *to, size_t bytes)
{
    char path[sizeof folder + 32];
    snprintf(path, sizeof path, "%s/0.%s", folder, tensor);
    FILE *file = fopen(path, "rb");
    assert_non_null(file);
    assert_int_equal(fread(to, 1, bytes + 1, file), bytes);
    fclose(file);
    unlink(path);
}

static void a_dump_holds_a_head_of_each_kind_with_its_results(void **unused)
{
    (void)unused;
    assert_int_equal(RUN("--heads=4/8", "--lengths=1", "--key-dim=1", "--value-dim=1",
                         "--dtype=fp32", "--check-heads=2", "--dump", folder),
                     0);
    static const char *const names[] = {"q",           "k", "v", "g", "beta", "initial_state",
                                        "final_state", "o"};
    float dumped[COUNT(names)][3];
    for (size_t i = 0; i < COUNT(names); i++)
        read_dumped(names[i], dumped[i], 2 * sizeof(float));

    assert_true(dumped[3][0] == 0 && dumped[3][1] < 0);
    for (int head = 0; head < 2; head++) {
        const float k = dumped[1][head];
        const float decayed = expf(dumped[3][head]) * dumped[5][head];
        const float state = decayed + k * dumped[4][head] * (dumped[2][head] - decayed * k);
        assert_true(fabsf(dumped[6][head] - state) < 1e-5F);
        assert_true(fabsf(dumped[7][head] - state * dumped[0][head]) < 1e-5F);
    }
}

static void a_kernel_that_cannot_take_a_case_fails_that_row(void **unused)
{
    (void)unused;
    assert_int_equal(RUN("--lengths=5", "--dtype=fp32", "--kernel=hopper"), 1);
    assert_contains(bench.output, "FAILED: ");
}

static void a_bad_option_is_named(void **unused)
{
    (void)unused;
    static const char *const options[][2] = {
        {"--forgetting=3", "--forgetting: 3 is not"}, {"--tflops=0", "--tflops: 0 is not"},
        {"--kernel=fast", "no kernel \"fast\""},      {"--batches=1,x", "--batches: \"x\""},
        {"--lengths=8k", "lengths \"8k\""},           {"--colour", "--colour"},
        {"--cases=/", "/: Is a directory"},
    };
    for (size_t i = 0; i < COUNT(options); i++) {
        assert_int_equal(RUN(options[i][0]), 2);
        assert_contains(bench.output, options[i][1]);
    }
}

static void every_operator_and_a_whole_layer_are_checked(void **unused)
{
    (void)unused;
    assert_int_equal(RUN("--op=all", "--heads=2/4", "--lengths=70+3", "--batches=2", "--layers=2"),
                     0);
    assert_contains(bench.output, "gated_delta_product x2");
    assert_contains(bench.output, "rwkv7 K=64 V=64");
    assert_int_equal(RUN("--model=mamba2-2.7b", "--heads=1/4", "--lengths=70", "--batches=2",
                         "--layers=2", "--state-type=bf16"),
                     0);
    assert_contains(bench.output, "mamba2 K=128 V=64 conv=4 bf16 state");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_case_is_timed_checked_and_held_against_its_peers),
        cmocka_unit_test(the_table_has_a_row_per_case_and_the_mean),
        cmocka_unit_test(a_floor_is_the_longer_of_the_traffic_and_the_products),
        cmocka_unit_test(a_dump_holds_a_head_of_each_kind_with_its_results),
        cmocka_unit_test(a_kernel_that_cannot_take_a_case_fails_that_row),
        cmocka_unit_test(every_operator_and_a_whole_layer_are_checked),
        cmocka_unit_test(a_bad_option_is_named),
    };
    return cmocka_run_group_tests(tests, write_cases, remove_cases);
}
