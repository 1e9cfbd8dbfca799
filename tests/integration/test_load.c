/* recurd-bench load: what it counts, checks and leaves behind. How fast anything is, is not tested.
 */
#include "clients/bench/load/caller.h"
#include "tests/integration/tool.h"

#include <string.h>

#define SMALL "--heads", "2/4", "--key-dim", "32", "--value-dim", "48"

static void assert_nothing_is_left(void)
{
    assert_int_equal(tool_daemon_figure("sequences"), 0);
    assert_int_equal(tool_daemon_figure("models"), 0);
}

static void assert_ordered(const json_t *latency)
{
    assert_true(visit_figure(latency, "p50") > 0);
    assert_true(visit_figure(latency, "p50") <= visit_figure(latency, "p99"));
    assert_true(visit_figure(latency, "p99") <= visit_figure(latency, "max"));
}

static void streams_are_verified_and_counted(void **state)
{
    (void)state;
    const int64_t tokens_before = tool_daemon_figure("tokens");
    const json_t *report =
        tool_json(LOAD(SMALL, "--json", "--verify", "--requests", "20", "--decode-streams", "3",
                       "--batch", "2", "--prefill-streams", "2", "--prefill-tokens", "100"));
    const json_t *decode = json_object_get(report, "decode");
    const json_t *prefill = json_object_get(report, "prefill");
    const json_t *verified = json_object_get(report, "verified");
    assert_true(visit_figure(decode, "requests") == 3 * 20);
    assert_true(visit_figure(decode, "tokens") == 3 * 20 * 2);
    assert_true(visit_figure(prefill, "tokens") == 2 * 20 * 100);
    assert_ordered(json_object_get(decode, "latency_us"));
    assert_ordered(json_object_get(prefill, "latency_us"));
    assert_true(visit_figure(verified, "output_error") > 0);
    assert_true(visit_figure(verified, "output_error") <= visit_figure(verified, "output_bound"));

    const double reported = visit_figure(decode, "tokens") + visit_figure(prefill, "tokens") +
                            visit_figure(verified, "outputs") / (4 * 48);
    assert_int_equal(tool_daemon_figure("tokens") - tokens_before, (int64_t)reported);
    assert_nothing_is_left();
}

static void the_table_has_a_row_for_each_kind_that_ran(void **state)
{
    (void)state;
    const char *table = tool_output(LOAD(SMALL, "--seconds", "0.05", "--prefill-streams", "0"));
    assert_true(strstr(table, "p99.9") && strstr(table, "\ndecode") && !strstr(table, "prefill"));
}

static void overhead_is_measured_with_the_bytes_of_a_real_request(void **state)
{
    (void)state;
    const json_t *report =
        tool_json(LOAD(SMALL, "--json", "--overhead", "--requests", "150", "--seconds", "0.05"));
    const double tensor_bytes = 2 * (2 * 2 * 32 + 4 * 48);
    assert_true(visit_figure(report, "samples") == 150);
    assert_in_range(visit_figure(report, "request_bytes"), tensor_bytes, tensor_bytes + 1024);
    assert_in_range(visit_figure(report, "reply_bytes"), 2 * 4 * 48, tensor_bytes);
    assert_ordered(json_object_get(report, "request_us"));
    assert_ordered(json_object_get(report, "echo_us"));
    assert_ordered(json_object_get(report, "kernel_us"));
    assert_true(visit_figure(report, "ratio") > 0);
    assert_true(json_is_real(json_object_get(report, "idle_cpu_percent")));
    assert_nothing_is_left();
}

static void mistakes_are_explained(void **state)
{
    (void)state;
    tool_assert_failed(LOAD("--batch", "0"), 2, "--batch");
    tool_assert_failed(LOAD("--seconds", "-1"), 2, "--seconds");
    tool_assert_failed(LOAD("--heads", "3/4"), 2, "multiple");
    tool_assert_failed(LOAD("--fast"), 2, "--fast is not an option");
    tool_assert_failed(LOAD("--decode-streams=0", "--prefill-streams=0"), 2, "stream");
    tool_assert_failed(LOAD("--url", "ipc://./nobody", "--overhead"), 1, "nobody");
    tool_assert_failed(
        LOAD("--heads", "1024", "--key-dim", "256", "--value-dim", "256", "--layers", "256"), 1,
        "GiB");
    assert_nothing_is_left();
}

static void verifying_notices_a_state_that_took_an_extra_token(void **state)
{
    (void)state;
    const struct load load = {
        .shape = {OP_GATED_DELTA_RULE, 1, 1, 16, 16}, .layers = 1, .model = "astray"};
    const recurd_layer layer = RECURD_INIT(recurd_layer, .op = "gated_delta_rule", .key_heads = 1,
                                           .value_heads = 1, .key_dim = 16, .value_dim = 16);
    const recurd_model_definition definition = RECURD_INIT(
        recurd_model_definition, .name = load.model, .layers = &layer, .layer_count = 1);
    recurd_client *client;
    recurd_model *model;
    assert_int_equal(recurd_connect(NULL, NULL, &client), RECURD_OK);
    assert_int_equal(recurd_define(client, &definition, &model), RECURD_OK);

    struct caller caller = {0};
    struct error error;
    assert_false(caller_open(&caller, &load, NULL, 0, 1, 8, &error) ||
                 caller_advance(&caller, 0, 8, &error) || caller_check_outputs(&caller, &error) ||
                 caller_check_states(&caller, &error) || caller_advance(&caller, 0, 1, &error));
    assert_int_not_equal(caller_check_states(&caller, &error), RECURD_OK);
    assert_int_equal(caller_advance(&caller, 0, 1, &error), RECURD_OK);
    assert_int_not_equal(caller_check_outputs(&caller, &error), RECURD_OK);
    assert_non_null(strstr(error.message, "the outputs of layer 0"));

    caller_close(&caller, client);
    assert_int_equal(recurd_undefine(client, load.model), RECURD_OK);
    recurd_model_release(model);
    recurd_close(client);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(streams_are_verified_and_counted),
        cmocka_unit_test(the_table_has_a_row_for_each_kind_that_ran),
        cmocka_unit_test(overhead_is_measured_with_the_bytes_of_a_real_request),
        cmocka_unit_test(mistakes_are_explained),
        cmocka_unit_test(verifying_notices_a_state_that_took_an_extra_token),
    };
    return cmocka_run_group_tests(tests, tool_set_up, tool_tear_down);
}
