#include "tests/integration/sample.h"
#include "tests/integration/tool.h"

#include <glob.h>
#include <limits.h>
#include <math.h>
#include <recurd/recurd.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define ADVANCE(...) CLI("advance", "--input", "in", "--output", "out", __VA_ARGS__)

static void save(struct sample_form form)
{
    sample_save(sample_make(form), "in");
}

static void assert_advanced(const struct tool_result *result)
{
    tool_output(result);
    sample_assert_results("in", "out");
    assert_int_equal(unlink("out"), 0);
}

static void ping_and_info_answer_plainly_and_in_json(void **state)
{
    (void)state;
    assert_contains(tool_output(CLI("ping")), "status\tok\n");
    assert_contains(tool_output(CLI("info")), "\nsequences\t0\n");
    assert_true(
        json_integer_value(json_object_get(tool_json(CLI("--json", "ping")), "round_trip_us")) > 0);
    assert_true(json_string_length(json_object_get(tool_json(CLI("info", "--json")), "device")) >
                0);
    assert_string_equal(tool_output(CLI("ls")), "");
    assert_string_equal(tool_output(CLI("ls", "--json")), "[]\n");
}

static void an_absent_daemon_is_named(void **state)
{
    (void)state;
    const struct tool_result *result = CLI("--url", "ipc://./nobody", "--json", "ping");
    tool_assert_failed(result, 1, "nobody");
    assert_contains(result->out, "\"status\": \"unavailable\"");
}

static void a_wrong_command_line_is_explained(void **state)
{
    (void)state;
    tool_assert_failed(CLI("--json"), 2, "no command");
    tool_assert_failed(CLI("list"), 2, "the choices are ping, info, ls");
    tool_assert_failed(CLI("ls", "--input", "x"), 2, "no option \"--input\"");
    tool_assert_failed(CLI("ls", "x"), 2, "\"x\" belongs to no option");
    tool_assert_failed(CLI("rm"), 2, "needs ID");
    tool_assert_failed(CLI("ping", "--url"), 2, "--url needs a value");
    tool_assert_failed(CLI("rm", "--froce", "a"), 2, "did you mean --force?");
    tool_assert_failed(CLI("undefine", "a", "b"), 2, "\"b\" too");
    tool_assert_failed(CLI("fork", "a", "b", "--at", "-1"), 2, "--at: \"-1\"");
    tool_assert_failed(CLI("ping", "--timeout", "soon"), 2, "\"soon\"");
    tool_assert_failed(CLI("advance", "--input", "in"), 2, "needs --output");
    assert_contains(tool_output(CLI("advance", "-h")), "--use-qk-l2norm-in-kernel");
}

static void the_published_vectors_match(void **state)
{
    (void)state;
    const char *folder = getenv("RECURD_VECTORS");
    if (!folder || !*folder) {
        skip_because("needs RECURD_VECTORS");
        return;
    }
    const char *const names[] = {"gated_delta_rule",
                                 "gated_delta_rule_grouped",
                                 "gated_delta_product",
                                 "kda",
                                 "simple_gla",
                                 "gla",
                                 "rwkv6",
                                 "rwkv7"};
    for (size_t i = 0; i < COUNT(names); i++) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s/%s.safetensors", folder, names[i]);
        tool_output(CLI("advance", "--input", path, "--output", "vector"));
        sample_assert_results(path, "vector");
    }
}

static void every_form_of_file_gives_results_of_that_form_and_leaves_nothing(void **state)
{
    (void)state;
    const struct sample_form forms[] = {
        {.dtype = RECURD_F32},
        {.dtype = RECURD_F16},
        {.dtype = RECURD_BF16, .batch_axis = 1},
        {.batch_axis = 3},
        {.bounds_type = "I32"},
        {.bounds_type = "I64", .batch_axis = 1, .no_initial_state = true},
        {.no_initial_state = true, .float64_gate = true},
    };
    const int64_t models = tool_daemon_figure("models");
    for (size_t i = 0; i < COUNT(forms); i++) {
        save(forms[i]);
        assert_advanced(ADVANCE("--json"));
    }
    assert_int_equal(tool_daemon_figure("sequences"), 0);
    assert_int_equal(tool_daemon_figure("models"), models);
}

static void flags_override_the_metadata(void **state)
{
    (void)state;
    struct sample *sample = sample_make((struct sample_form){.state_v_first = true});
    sample->op = "something else";
    sample->options = "{\"scale\": 3, \"use_gate_in_kernel\": true, \"allow_neg_eigval\": 1, "
                      "\"use_beta_sigmoid_in_kernel\": null, \"output_final_state\": true}";
    sample_save(sample, "in");
    assert_advanced(ADVANCE("--op", "gated_delta_rule", "--scale=0.5", "--use_qk_l2norm_in_kernel",
                            "--no-use-gate-in-kernel", "--allow-neg-eigval", "False",
                            "--state-v-first"));
}

static void a_named_sequence_goes_on_until_it_is_restarted(void **state)
{
    (void)state;
    save((struct sample_form){.tokens = 10});
    assert_advanced(ADVANCE("--sequence", "chat"));
    save((struct sample_form){.first = 10, .tokens = 14});
    const struct tool_result *result = ADVANCE("--sequence", "chat");
    assert_contains(result->out, "position\t24\n");
    assert_contains(result->err, "--restart");
    assert_advanced(result);

    save((struct sample_form){.no_initial_state = true, .tokens = 5});
    tool_assert_failed(ADVANCE("--sequence", "chat", "--restart", "--kernel", "warp"), 1, "warp");
    assert_contains(tool_output(CLI("ls")), "\t24\t");
    assert_advanced(ADVANCE("--sequence", "chat", "--restart"));
    assert_contains(tool_output(CLI("ls")), "\t5\t");
    assert_string_equal(tool_output(CLI("rm", "chat")), "chat\n");
}

static void a_rewind_with_no_earlier_checkpoint_changes_nothing(void **state)
{
    (void)state;
    save((struct sample_form){.tokens = 10});
    assert_advanced(ADVANCE("--sequence", "chat"));
    tool_assert_failed(CLI("rewind", "chat", "7"), 1, "no checkpoint at or before 7");
    tool_assert_failed(CLI("rewind", "chat", "200"), 1, "no checkpoint at or before 200");
    assert_contains(tool_output(CLI("ls")), "\t10\t");
    assert_contains(tool_output(CLI("rewind", "chat", "0")), "position\t0\n");
    tool_output(CLI("rm", "chat"));
}

static void a_sequence_of_another_program_is_advanced_in_its_own_model(void **state)
{
    (void)state;
    recurd_layer layers[2];
    for (int i = 0; i < 2; i++)
        layers[i] = RECURD_INIT(recurd_layer, .op = "gated_delta_rule", .key_heads = 2,
                                .value_heads = 4, .key_dim = 12, .value_dim = 10 + 10 * i);
    const recurd_model_definition definition =
        RECURD_INIT(recurd_model_definition, .name = "two", .layers = layers, .layer_count = 2);
    recurd_client *client;
    recurd_model *model;
    recurd_sequence *sequence;
    assert_int_equal(recurd_connect(NULL, NULL, &client), RECURD_OK);
    assert_int_equal(recurd_define(client, &definition, &model), RECURD_OK);
    assert_int_equal(recurd_open(model, "theirs", 0, &sequence), RECURD_OK);
    save((struct sample_form){0});
    tool_assert_failed(ADVANCE("--sequence", "theirs"), 1, "--layer from 0 to 1");
    tool_assert_failed(ADVANCE("--sequence", "theirs", "--layer", "0"), 1, "12 x 10");
    assert_advanced(ADVANCE("--sequence", "theirs", "--layer", "1"));
    assert_advanced(ADVANCE("--model", "two", "--layer", "1"));
    assert_int_equal(recurd_refresh(sequence), RECURD_OK);
    assert_int_equal(recurd_position(sequence, 1), SAMPLE_TOKENS);
    assert_int_equal(json_array_size(tool_json(CLI("--json", "ls", "--model", "two"))), 1);
    tool_output(CLI("rm", "theirs"));
    recurd_sequence_release(sequence);
    recurd_model_release(model);
    recurd_close(client);
}

/* A lease's holder is a program of its own, since this one cannot use librecurd after a fork. */
static void lease_and_vanish(void)
{
    recurd_client *client;
    recurd_model *model;
    recurd_sequence *sequence;
    recurd_attachment *attachment;
    int32_t slot;
    _exit(recurd_connect(NULL, NULL, &client) || recurd_find_model(client, "exact", &model) ||
          recurd_open(model, "orphan", 0, &sequence) || recurd_attach(model, NULL, &attachment) ||
          recurd_lease(attachment, sequence, &slot));
}

static void leases_losses_and_deterministic_models_are_shown(void **state)
{
    (void)state;
    const recurd_layer layer = RECURD_INIT(recurd_layer, .op = "gated_delta_rule", .key_heads = 1,
                                           .value_heads = 1, .key_dim = 4, .value_dim = 4);
    const recurd_model_definition definition =
        RECURD_INIT(recurd_model_definition, .name = "exact", .layers = &layer, .layer_count = 1,
                    .deterministic = true);
    recurd_client *client;
    recurd_model *model;
    recurd_sequence *sequence;
    recurd_attachment *attachment;
    int32_t slot;
    assert_int_equal(recurd_connect(NULL, NULL, &client), RECURD_OK);
    assert_int_equal(recurd_define(client, &definition, &model), RECURD_OK);
    assert_int_equal(recurd_open(model, "held", 0, &sequence), RECURD_OK);
    assert_int_equal(recurd_attach(model, NULL, &attachment), RECURD_OK);
    assert_int_equal(recurd_lease(attachment, sequence, &slot), RECURD_OK);
    assert_int_equal(tool_daemon_figure("lost_sequences"), 0);
    tool_output(tool_run(false, (const char *const[]){"test_cli", "--lease-and-vanish", NULL}));
    for (int asked = 0; tool_daemon_figure("lost_sequences") != 1; asked++)
        assert_in_range(asked, 0, 2000);

    assert_int_equal(tool_daemon_figure("leases"), 1);
    assert_true(json_is_boolean(json_object_get(tool_json(CLI("info", "--json")), "mps")));
    assert_contains(tool_output(CLI("ls")), "\ttrue\tfalse\ttrue\t");
    const json_t *orphan = json_array_get(tool_json(CLI("ls", "--json")), 1);
    assert_true(json_is_false(json_object_get(orphan, "leased")));
    assert_true(json_is_true(json_object_get(orphan, "lost")));
    assert_int_equal(recurd_detach(attachment, NULL), RECURD_OK);
    tool_output(CLI("rm", "held", "orphan"));
    recurd_sequence_release(sequence);
    recurd_model_release(model);
    recurd_close(client);
}

static void ids_are_listed_as_text_and_removed_one_by_one(void **state)
{
    (void)state;
    const char *odd = "-a\tb\n\033[2J\\\xe2\x80\xa8%s";
    save((struct sample_form){.bounds_type = "I32"});
    tool_assert_failed(ADVANCE("--sequence", "one"), 1, "it has 3");
    tool_assert_failed(ADVANCE("--sequence=a", "--sequence=b", "--sequence=a"), 1, "given twice");
    assert_advanced(ADVANCE("--sequence", "zo\xc3\xab", "--sequence", "b", "--sequence", odd));

    const char *plain = tool_output(CLI("ls"));
    assert_ptr_equal(strstr(plain, "-a\\tb\\n\\x1b[2J\\\\\\xe2\\x80\\xa8%s\t"), plain);
    assert_contains(plain, "\nzo\xc3\xab\tgated_delta_rule-2x4x12x20\t10\t");
    const char *table =
        tool_output(tool_run(true, (const char *const[]){"recurd-cli", "ls", NULL}));
    assert_true(strstr(table, "POSITION") && strstr(table, "KiB") && !strpbrk(table, "\t\033"));
    const json_t *first = json_array_get(tool_json(CLI("ls", "--json")), 0);
    assert_string_equal(json_string_value(json_object_get(first, "id")), odd);
    assert_true(json_is_false(json_object_get(first, "deterministic")));

    tool_assert_failed(CLI("rm", "b", "missing", "--", odd), 1, "missing");
    assert_string_equal(tool_output(CLI("rm", "--force", "b", "zo\xc3\xab")), "zo\xc3\xab\n");
    assert_int_equal(tool_daemon_figure("sequences"), 0);
}

/* A failure must leave an earlier output as it was, and neither a draft nor a sequence. */
static void assert_refused(const struct sample *sample, const char *cause)
{
    struct stat before;
    struct stat after;
    glob_t drafts;
    if (sample)
        sample_save(sample, "in");
    fclose(fopen("out", "w"));
    assert_int_equal(stat("out", &before), 0);
    tool_assert_failed(ADVANCE("--sequence", "new"), 1, cause);
    assert_int_equal(stat("out", &after), 0);
    assert_true(after.st_ino == before.st_ino && after.st_size == 0);
    assert_int_equal(glob(".recurd-*", 0, NULL, &drafts), GLOB_NOMATCH);
    assert_int_equal(tool_daemon_figure("sequences"), 0);
}

static void a_file_with_wrong_contents_is_refused_with_its_cause(void **state)
{
    (void)state;
    const struct sample_form usual = {0};
    struct sample *sample = sample_make(usual);
    sample->op = NULL;
    assert_refused(sample, "--op");
    sample_make(usual)->options = "{'scale': 1}";
    assert_refused(sample, "not a JSON object");
    sample_make(usual)->options = "{\"scael\": 1}";
    assert_refused(sample, "no option \"scael\"");
    sample_make(usual)->options = "{\"use_gate_in_kernel\": true}";
    assert_refused(sample, "needs A_log");
    sample_entry(sample_make(usual), "g")->name = "gk";
    assert_refused(sample, "no tensor \"gk\"");
    sample_entry(sample_make(usual), "beta")->type = "I32";
    assert_refused(sample, "beta is I32");
    ((float *)sample_entry(sample_make(usual), "v")->data)[21] = NAN;
    assert_refused(sample, "v[0, 1, 1] is NaN");
    assert_refused(sample_make((struct sample_form){.state_v_first = true}), "--state-v-first");
    ((int32_t *)sample_entry(sample_make((struct sample_form){.bounds_type = "I32"}), "cu_seqlens")
         ->data)[1] = 99;
    assert_refused(sample, "cu_seqlens falls at index 2");
}

static void a_damaged_file_or_a_bad_path_is_refused_with_its_cause(void **state)
{
    (void)state;
    save((struct sample_form){0});
    tool_assert_failed(CLI("advance", "--input", "in", "--output", "./in"), 1, "is the input too");
    tool_assert_failed(CLI("advance", "--input", "in", "--output", "no/such", "--sequence", "s"), 1,
                       "cannot write no/such");
    tool_assert_failed(CLI("advance", "--input", ".", "--output", "out"), 1, "Is a directory");
    assert_int_equal(truncate("in", 3000), 0);
    assert_refused(NULL, "truncated");
    assert_int_equal(unlink("in"), 0);
    assert_refused(NULL, "cannot read in: No such file");
}

int main(int argc, char **argv)
{
    if (argc == 2 && strcmp(argv[1], "--lease-and-vanish") == 0)
        lease_and_vanish();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ping_and_info_answer_plainly_and_in_json),
        cmocka_unit_test(an_absent_daemon_is_named),
        cmocka_unit_test(a_wrong_command_line_is_explained),
        cmocka_unit_test(the_published_vectors_match),
        cmocka_unit_test(every_form_of_file_gives_results_of_that_form_and_leaves_nothing),
        cmocka_unit_test(flags_override_the_metadata),
        cmocka_unit_test(a_named_sequence_goes_on_until_it_is_restarted),
        cmocka_unit_test(a_rewind_with_no_earlier_checkpoint_changes_nothing),
        cmocka_unit_test(a_sequence_of_another_program_is_advanced_in_its_own_model),
        cmocka_unit_test(leases_losses_and_deterministic_models_are_shown),
        cmocka_unit_test(ids_are_listed_as_text_and_removed_one_by_one),
        cmocka_unit_test(a_file_with_wrong_contents_is_refused_with_its_cause),
        cmocka_unit_test(a_damaged_file_or_a_bad_path_is_refused_with_its_cause),
    };
    return cmocka_run_group_tests(tests, tool_set_up, tool_tear_down);
}
