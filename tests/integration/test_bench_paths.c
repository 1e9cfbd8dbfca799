/* recurd-bench paths: what it reports, checks and leaves behind, but not how fast anything is. */
#include "clients/bench/harness/report.h"
#include "tests/integration/tool.h"

#include <math.h>
#include <stdlib.h>

#define PATHS(...)                                                                                 \
    tool_run(false,                                                                                \
             (const char *const[]){"recurd-bench", "paths", "--layers", "3", "--heads", "2/4",     \
                                   "--key-dim", "32", "--value-dim", "48", __VA_ARGS__, NULL})

static void every_route_is_timed_and_checked_and_leaves_nothing(void **state)
{
    (void)state;
    const json_t *report = tool_json(
        PATHS("--url", getenv("RECURD_URL"), "--batches", "3", "--prefill-tokens", "70", "--json"));
    const json_t *row = json_array_get(json_object_get(report, "decode"), 0);
    const char *const keys[] = {"inline",   "shared_host",    "shared_device",
                                "attached", "attached_graph", "private_graph"};
    assert_true(report_figure(row, "batch") == 3);
    for (size_t i = 0; i < COUNT(keys); i++)
        assert_true(report_figure(row, keys[i]) > 0);
    const double ratio = report_figure(row, "attached_graph") / report_figure(row, "private_graph");
    assert_true(fabs(report_figure(row, "ratio") / ratio - 1) < 1e-4);

    const json_t *prefill = json_object_get(report, "prefill");
    assert_true(report_figure(json_object_get(prefill, "pipelined"), "ratio") > 0);
    assert_true(report_figure(json_object_get(prefill, "one_request"), "ratio") > 0);
    const json_t *replays = json_object_get(report, "replays");
    assert_true(json_is_true(json_object_get(replays, "positions_right")));
    assert_true(report_figure(replays, "position") > 1000);
    assert_true(report_figure(report, "output_error") > 0);
    assert_true(json_is_boolean(json_object_get(report, "mps")));

    const char *const held[] = {"sequences", "models", "leases"};
    for (size_t i = 0; i < COUNT(held); i++)
        assert_int_equal(tool_daemon_figure(held[i]), 0);
}

static void it_starts_a_daemon_of_its_own(void **state)
{
    (void)state;
    const int64_t launches = tool_daemon_figure("launches");
    const char *table =
        tool_output(PATHS("--device", "cpu", "--batches", "1", "--prefill-tokens", "0"));
    assert_contains(table, "MPS is not in use");
    assert_contains(table, "\nattached over private");
    assert_null(strstr(table, "prefill"));
    assert_int_equal(tool_daemon_figure("launches"), launches);
}

static void mistakes_are_explained(void **state)
{
    (void)state;
    tool_assert_failed(PATHS("--batches", "1,0"), 2, "--batches");
    tool_assert_failed(PATHS("--url", "ipc://./nobody", "--device", "cpu"), 2, "--device");
    tool_assert_failed(PATHS("--url", "ipc://./nobody"), 1, "nobody");
    tool_assert_failed(PATHS("--device", "tpu"), 1, "tpu");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_route_is_timed_and_checked_and_leaves_nothing),
        cmocka_unit_test(it_starts_a_daemon_of_its_own),
        cmocka_unit_test(mistakes_are_explained),
    };
    return cmocka_run_group_tests(tests, tool_set_up, tool_tear_down);
}
