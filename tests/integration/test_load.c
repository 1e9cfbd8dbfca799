/* recurd-bench load: what it counts, checks and leaves behind. How fast anything is, is not tested.
 */
#include "clients/bench/load/caller.h"
#include "protocol/base/text_file.h"
#include "tests/integration/tool.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define SMALL "--heads", "2/4", "--key-dim", "32", "--value-dim", "48"

static void assert_nothing_is_left(void)
{
    assert_int_equal(tool_daemon_figure("sequences"), 0);
    assert_int_equal(tool_daemon_figure("models"), 0);
}

static void assert_ordered(const json_t *latency)
{
    assert_true(report_figure(latency, "p50") > 0);
    assert_true(report_figure(latency, "p50") <= report_figure(latency, "p99"));
    assert_true(report_figure(latency, "p99") <= report_figure(latency, "max"));
}

static void assert_verified(const json_t *report)
{
    assert_true(report_figure(report, "verified/output_error") > 0);
    assert_true(report_figure(report, "verified/output_error") <=
                report_figure(report, "verified/output_bound"));
    assert_nothing_is_left();
}

static void write_file(const char *path, const char *text)
{
    FILE *file = fopen(path, "we");
    assert_non_null(file);
    fputs(text, file);
    assert_int_equal(fclose(file), 0);
}

static void streams_are_verified_and_counted(void **state)
{
    (void)state;
    const int64_t tokens_before = tool_daemon_figure("tokens");
    const json_t *report =
        tool_json(LOAD(SMALL, "--json", "--verify", "--requests", "20", "--decode-streams", "3",
                       "--batch", "2", "--prefill-streams", "2", "--prefill-tokens", "100"));
    assert_true(report_figure(report, "decode_tokens") == 3 * 20 * 2);
    assert_true(report_figure(report, "prefill_tokens") == 2 * 20 * 100);
    assert_true(report_figure(report, "verified/outputs") == (3 * (64 + 16 + 20) + 2 * 2100) * 48);
    assert_ordered(json_object_get(report, "step_us"));
    assert_ordered(json_object_get(report, "first_output_us"));
    assert_verified(report);
    assert_int_equal(tool_daemon_figure("tokens") - tokens_before,
                     2 * (3 * 2 * (64 + 16 + 20) + 2 * 2100));
}

static void each_kind_of_preset_runs_on_every_path(void **state)
{
    (void)state;
    static const char *const paths[] = {"inline", "shared", "shared-device", "attached"};
    static const char *const presets[] = {"qwen3.5-9b", "kimi-linear-48b", "mamba2-2.7b",
                                          "rwkv6-7b", "rwkv7-2.9b"};
    for (size_t i = 0; i < COUNT(presets); i++)
        for (size_t path = 0; path < COUNT(paths); path++)
            assert_verified(tool_json(LOAD("--model", presets[i], "--path", paths[path], "--heads",
                                           "2", "--layers", "2", "--json", "--verify", "--requests",
                                           "2", "--decode-streams", "1", "--batch", "2",
                                           "--prompt-tokens", "9", "--prefill-tokens", "70")));
}

static void a_chat_shares_its_prefix_and_resumes_its_conversations(void **state)
{
    (void)state;
    static const char *const paths[] = {"inline", "attached"};
    for (size_t i = 0; i < COUNT(paths); i++) {
        const json_t *report = tool_json(
            LOAD(SMALL, "--json", "--verify", "--workload", "chat", "--path", paths[i], "--callers",
                 "1", "--conversations", "3", "--turns", "2", "--requests", "3", "--idle", "0",
                 "--prefix-tokens", "300", "--prompt-tokens", "10", "--reply-tokens", "4"));
        assert_true(report_figure(report, "prefixes/misses") == 1);
        assert_true(report_figure(report, "prefixes/hits") == 2);
        assert_true(report_figure(report, "prefill_tokens") == 300 + 3 * 10);
        assert_true(report_figure(report, "decode_tokens") == 3 * 4);
        assert_verified(report);
    }
    const json_t *report = tool_json(
        LOAD(SMALL, "--json", "--verify", "--workload", "chat", "--callers", "1", "--conversations",
             "1", "--turns", "3", "--requests", "6", "--idle", "100ms", "--prefix-tokens", "0"));
    assert_true(report_figure(report, "tiers/new") == 2 &&
                report_figure(report, "tiers/device") == 4);
    assert_true(report_figure(report, "seconds") > 4 * 0.05);
    assert_verified(report);
}

static void a_chat_stores_each_tokens_kv_once(void **state)
{
    (void)state;
    write_file("config.json",
               "{\"model_type\": \"qwen3_5\", \"num_hidden_layers\": 8, \"head_dim\": 256,"
               "\"num_attention_heads\": 8, \"num_key_value_heads\": 2,"
               "\"linear_num_key_heads\": 1, \"linear_num_value_heads\": 1,"
               "\"linear_key_head_dim\": 16, \"linear_value_head_dim\": 16}");
    const json_t *report = tool_json(LOAD(
        "--model", "config.json", "--json", "--verify", "--workload", "chat", "--callers", "1",
        "--conversations", "4", "--turns", "3", "--requests", "8", "--idle", "0", "--prefix-tokens",
        "512", "--prompt-tokens", "62", "--reply-tokens", "2", "--page-tokens", "64"));
    const double token_bytes = 2 * 2 * 2 * 256 * 2;
    const double kv_bytes = (512 + 8 * 64) * token_bytes;
    assert_true(report_figure(report, "kv_bytes") == token_bytes);
    assert_in_range(report_figure(report, "peak_held_bytes"), kv_bytes, 1.2 * kv_bytes);
    assert_true(report_figure(report, "saved_tokens/prefix") == 3 * 512);
    assert_true(report_figure(report, "saved_tokens/history") == 4 * (512 + 64));
    assert_verified(report);
    assert_int_equal(remove("config.json"), 0);
}

static void a_thousand_connections_decode_at_once(void **state)
{
    (void)state;
    const json_t *report =
        tool_json(LOAD("--heads", "1", "--key-dim", "16", "--value-dim", "16", "--layers", "1",
                       "--json", "--verify", "--workload", "decode", "--decode-streams", "1000",
                       "--requests", "4", "--prompt-tokens", "0"));
    assert_true(report_figure(report, "peak_sequences") == 1000);
    assert_true(report_figure(report, "verified/outputs") == 1000 * (16 + 4) * 16);
    assert_verified(report);
}

static void prefills_are_compared_with_their_absence(void **state)
{
    (void)state;
    const json_t *report = tool_json(LOAD(SMALL, "--json", "--compare-alone", "--requests", "5"));
    const json_t *alone = json_array_get(json_object_get(report, "stages"), 0);
    assert_true(report_figure(alone, "prefill_tokens") == 0);
    assert_true(report_figure(report, "prefill_tokens") == 5 * 256);
    const double added_us =
        report_figure(report, "step_us/p99") - report_figure(alone, "step_us/p99");
    assert_true(fabs(report_figure(report, "added_p99_us") - added_us) < 10);
}

static void the_table_has_a_row_for_each_kind_that_ran(void **state)
{
    (void)state;
    const char *table = tool_output(LOAD(SMALL, "--seconds", "50ms", "--workload", "decode"));
    assert_true(strstr(table, "p99.9") && strstr(table, "\nstep") && !strstr(table, "\nfirst"));
    const struct tool_result *watched = tool_run(
        true, (const char *const[]){"recurd-bench", "load", SMALL, "--requests", "1", NULL});
    assert_contains(tool_output(watched), "\nfirst output");
}

/* All arrive within a microsecond, so the last has waited for all the others. */
static void an_open_loop_times_turns_from_their_arrival(void **state)
{
    (void)state;
    const json_t *report = tool_json(LOAD(SMALL, "--json", "--workload", "decode", "--rate", "1e9",
                                          "--decode-streams", "1", "--requests", "1000"));
    const double mean_step_us = 1e6 * report_figure(report, "seconds") / 1000;
    assert_true(report_figure(report, "step_us/max") > 100 * mean_step_us);

    report = tool_json(
        LOAD(SMALL, "--json", "--workload", "decode", "--rate", "1e6", "--seconds", "0.2"));
    assert_in_range(report_figure(report, "turns") + report_figure(report, "unserved"), 195000,
                    205000);
    assert_true(report_figure(report, "unserved") > 0);
}

static void a_sweep_brackets_the_highest_rate(void **state)
{
    (void)state;
    const json_t *report = tool_json(LOAD(SMALL, "--json", "--workload", "decode", "--sweep",
                                          "--target", "1m", "--seconds", "0.2"));
    const json_t *stages = json_object_get(report, "stages");
    const double rate = report_figure(report, "sweep/rate");
    assert_int_equal(json_array_size(stages), 8);
    assert_true(rate > 0 && rate == report_figure(report, "rate"));
    for (size_t i = 1; i < 7; i++) {
        const json_t *stage = json_array_get(stages, i);
        assert_int_equal(json_is_true(json_object_get(stage, "meets_targets")),
                         report_figure(stage, "rate") <= rate);
    }
    assert_true(report_figure(report, "sweep/overload_goodput_share") > 0);
    tool_assert_failed(LOAD(SMALL, "--sweep", "--target", "1ns", "--seconds", "20ms"), 1,
                       "no rate");
    assert_nothing_is_left();
}

static void a_trace_is_replayed_whole_and_in_order(void **state)
{
    (void)state;
    write_file("<b>.csv", "time_ms,conversation,input_tokens,output_tokens\n"
                          "0,a,300,5\n0,a,10,0\n1,b,0,7\n2,a,1,1\n250,,20,3\n");
    const json_t *report =
        tool_json(LOAD(SMALL, "--json", "--verify", "--trace", "<b>.csv", "--html", "report.html"));
    assert_true(report_figure(report, "prefill_tokens") == 331);
    assert_true(report_figure(report, "decode_tokens") == 16);
    assert_true(report_figure(report, "seconds") >= 0.25);
    assert_true(report_figure(report, "tiers/new") == 3);
    assert_verified(report);

    char *page;
    struct error error;
    assert_int_equal(text_file_read("report.html", 1 << 20, &page, &error), RECURD_OK);
    assert_contains(page, "&#60;b&#62;.csv");
    assert_contains(page, "<svg");
    assert_true(!strstr(page, "<script") && !strstr(page, "://") && !strstr(page, "nan"));
    free(page);
    assert_true(remove("<b>.csv") == 0 && remove("report.html") == 0);
}

static void overhead_is_measured_with_the_bytes_of_a_real_request(void **state)
{
    (void)state;
    const json_t *report =
        tool_json(LOAD(SMALL, "--json", "--overhead", "--requests", "150", "--seconds", "0.05"));
    const double tensor_bytes = 2 * (2 * 2 * 32 + 4 * 48);
    assert_true(report_figure(report, "samples") == 150);
    assert_in_range(report_figure(report, "request_bytes"), tensor_bytes, tensor_bytes + 1024);
    assert_in_range(report_figure(report, "reply_bytes"), 2 * 4 * 48, tensor_bytes);
    assert_ordered(json_object_get(report, "request_us"));
    assert_ordered(json_object_get(report, "echo_us"));
    assert_ordered(json_object_get(report, "kernel_us"));
    assert_true(report_figure(report, "ratio") > 0);
    assert_true(json_is_real(json_object_get(report, "idle_cpu_percent")));
    assert_nothing_is_left();
}

static void mistakes_are_explained(void **state)
{
    (void)state;
    tool_assert_failed(LOAD("--batch", "0"), 2, "--batch");
    tool_assert_failed(LOAD("--seconds", "-1"), 2, "--seconds");
    tool_assert_failed(LOAD("--heads", "3/4"), 2, "multiple");
    tool_assert_failed(LOAD("--path", "pigeon"), 2, "inline|shared");
    tool_assert_failed(LOAD("--sweep"), 2, "--target");
    tool_assert_failed(LOAD("--trace", "absent.csv"), 2, "absent.csv");
    tool_assert_failed(LOAD("--html", "absent/report.html"), 1, "cannot write absent/report.html");
    tool_assert_failed(LOAD("--fast"), 2, "no option \"--fast\"");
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
    const struct load load = {.options.model = {{OP_GATED_DELTA_RULE, 1, 1, 16, 16}, .layers = 1},
                              .prefill_tokens = 16,
                              .verify = true};
    struct session session = {load.options.model};
    struct caller caller = {&load, CALLER_PREFILLS};
    const struct turn turn = {0};
    struct error error;
    inputs_generate(&session.inputs, &session.model, load.prefill_tokens, true);
    assert_false(session_connect(&session, NULL, &error) || session_define(&session, &error) ||
                 caller_open(&caller, &session, NULL, &error) ||
                 caller_take_turn(&caller, &turn, &error));
    connection_select(&caller.connection, 0, 1, 1, 0);
    assert_int_equal(connection_send(&caller.connection, 0, 0, &error), RECURD_OK);
    assert_int_not_equal(caller_take_turn(&caller, &turn, &error), RECURD_OK);
    assert_true(caller.is_wrong);
    assert_contains(error.message, "layer 0, head 0, position 16");

    caller_close(&caller, true);
    session_close(&session, true);
    assert_nothing_is_left();
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(streams_are_verified_and_counted),
        cmocka_unit_test(the_table_has_a_row_for_each_kind_that_ran),
        cmocka_unit_test(each_kind_of_preset_runs_on_every_path),
        cmocka_unit_test(a_chat_shares_its_prefix_and_resumes_its_conversations),
        cmocka_unit_test(a_chat_stores_each_tokens_kv_once),
        cmocka_unit_test(a_thousand_connections_decode_at_once),
        cmocka_unit_test(prefills_are_compared_with_their_absence),
        cmocka_unit_test(an_open_loop_times_turns_from_their_arrival),
        cmocka_unit_test(a_sweep_brackets_the_highest_rate),
        cmocka_unit_test(a_trace_is_replayed_whole_and_in_order),
        cmocka_unit_test(overhead_is_measured_with_the_bytes_of_a_real_request),
        cmocka_unit_test(mistakes_are_explained),
        cmocka_unit_test(verifying_notices_a_state_that_took_an_extra_token),
    };
    return cmocka_run_group_tests(tests, tool_set_up, tool_tear_down);
}
