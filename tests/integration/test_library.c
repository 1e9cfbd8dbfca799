/* librecurd: pipelining, splitting, time-outs, a lost daemon, forks, and its arguments. */
#include "tests/support/chunk.h"
#include "tests/support/session.h"

#include <math.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

static const struct op_shape *const small = &session_small_shape;

static int set_up(void **state)
{
    *state = session_start(OPTIONS("--max-message-size", "64K", "--max-in-flight", "4"));
    return 0;
}

static recurd_call *submit(const struct chunk *chunk, recurd_sequence *sequence, struct span span)
{
    struct chunk_call arguments;
    recurd_call *call = NULL;
    chunk_prepare(&arguments, chunk, sequence, span);
    arguments.args.report = NULL;
    assert_ok(recurd_submit(&arguments.args, &call));
    return call;
}

static void test_pipelined_calls_run_in_order_and_are_awaited_in_any(void **state)
{
    struct chunk chunk = chunk_usual(small, RECURD_F32, 3020, 1);
    recurd_sequence *sequence = session_open(*state, small, 1, NULL);
    recurd_call *calls[40];
    struct span span = {0, 0};
    for (size_t i = 0; i < COUNT(calls); i++) {
        span = (struct span){span.first + span.count, i % 4 ? 1 : 299};
        calls[i] = submit(&chunk, sequence, span);
    }
    for (size_t i = COUNT(calls); i-- > 0;)
        assert_ok(recurd_wait(calls[i]));
    assert_int_equal(recurd_position(sequence, 0), 3020);
    chunk_verify(&chunk, (struct span){0, 3020}, sequence, 0);
    chunk_free(&chunk);
}

static void test_calls_behind_a_refused_one_are_refused(void **state)
{
    struct chunk chunk = chunk_usual(small, RECURD_F32, 12, 2);
    recurd_sequence *sequence = session_open(*state, small, 1, NULL);
    float *gate = &chunk_floats(&chunk, OP_G)[2];
    const float kept = *gate;
    *gate = NAN;
    recurd_call *calls[12];
    for (int32_t i = 0; i < 12; i++)
        calls[i] = submit(&chunk, sequence, (struct span){i, 1});
    assert_ok(recurd_wait(calls[0]));
    assert_fails(recurd_wait(calls[1]), RECURD_NON_FINITE, "g[0, 0] is NaN");

    /* Going on before the others have been awaited is safe too. */
    *gate = kept;
    assert_ok(chunk_advance(&chunk, sequence, (struct span){1, 5}));
    for (size_t i = 2; i < COUNT(calls); i++)
        assert_fails(recurd_wait(calls[i]), RECURD_STALE, "at position 1 ");
    assert_ok(chunk_advance(&chunk, sequence, (struct span){6, 6}));
    chunk_verify(&chunk, (struct span){0, 12}, sequence, 0);
    chunk_free(&chunk);
}

static void test_a_pipeline_does_not_land_on_another_writers_change(void **state)
{
    struct chunk chunk = chunk_usual(small, RECURD_F32, 3, 3);
    recurd_sequence *ours = session_open(*state, small, 1, "shared");
    recurd_sequence *theirs = session_open(*state, small, 1, "shared");
    assert_ok(chunk_advance(&chunk, theirs, (struct span){0, 1}));
    recurd_call *first = submit(&chunk, ours, (struct span){1, 1});
    recurd_call *second = submit(&chunk, ours, (struct span){2, 1}); /* its count would match */
    assert_fails(recurd_wait(first), RECURD_STALE, "at position 1");
    assert_fails(recurd_wait(second), RECURD_STALE, "at position 1");
    chunk_verify(&chunk, (struct span){0, 1}, ours, 0);
    chunk_free(&chunk);
}

static void test_a_long_batch_is_split_to_the_announced_limit(void **state)
{
    static const int32_t cu_seqlens[] = {0, 0, 1, 1001, 1001, 1100, 1200, 1700, 1703, 1703};
    recurd_sequence *sequences[COUNT(cu_seqlens) - 1];
    for (size_t i = 0; i < COUNT(sequences); i++)
        sequences[i] = i == 7 ? NULL : session_open(*state, small, 1, NULL);
    struct chunk chunk = chunk_usual(small, RECURD_F32, 1703, 4);
    struct chunk_call call;
    chunk_prepare(&call, &chunk, NULL, (struct span){0, 1703});
    call.args.sequences = sequences;
    call.args.sequence_count = COUNT(sequences);
    call.args.cu_seqlens = cu_seqlens;

    /* A NaN in the last piece is found before the first is sent. */
    float *beta = &chunk_floats(&chunk, OP_BETA)[2 * 1699];
    const float kept = *beta;
    *beta = NAN;
    assert_fails(recurd_advance(&call.args), RECURD_NON_FINITE, "beta[1699, 0]");
    *beta = kept;

    assert_ok(recurd_advance(&call.args));
    assert_in_range(call.report.requests, 11, 16);
    for (size_t i = 0; i < COUNT(sequences); i++)
        if (sequences[i])
            chunk_verify(&chunk, (struct span){cu_seqlens[i], cu_seqlens[i + 1] - cu_seqlens[i]},
                         sequences[i], 0);
    chunk_free(&chunk);
}

static void test_a_split_call_that_failed_in_part_is_safe_to_make_again(void **state)
{
    struct chunk chunk = chunk_usual(small, RECURD_F32, 200, 8);
    recurd_sequence *sequences[] = {session_open(*state, small, 1, NULL),
                                    session_open(*state, small, 1, "moved")};
    assert_ok(chunk_advance(&chunk, session_open(*state, small, 1, "moved"), (struct span){0, 0}));
    recurd_status statuses[2];
    struct chunk_call call;
    chunk_prepare(&call, &chunk, NULL, (struct span){0, 200});
    call.args.sequences = sequences;
    call.args.sequence_count = 2;
    call.args.cu_seqlens = (const int32_t[]){0, 100, 200};
    call.args.statuses = statuses;
    assert_fails(recurd_advance(&call.args), RECURD_STALE, "moved");
    assert_int_equal(statuses[0], RECURD_OK);
    assert_int_equal(statuses[1], RECURD_STALE);

    assert_ok(recurd_refresh(sequences[1]));
    assert_ok(recurd_advance(&call.args));
    chunk_verify(&chunk, (struct span){0, 100}, sequences[0], 0);
    chunk_verify(&chunk, (struct span){100, 100}, sequences[1], 0);
    chunk_free(&chunk);
}

static void test_after_a_time_out_the_call_can_be_made_again_or_the_position_asked(void **state)
{
    struct session *session = *state;
    struct chunk chunk = chunk_usual(small, RECURD_F32, 9, 5);
    recurd_sequence *retried = session_open(session, small, 1, NULL);
    recurd_sequence *asked = session_open(session, small, 1, NULL);
    daemon_freeze(&session->daemon);
    recurd_set_timeout(session->client, 50);
    recurd_client *late = NULL;
    const recurd_status statuses[] = {
        chunk_advance(&chunk, retried, (struct span){0, 4}),
        chunk_advance(&chunk, asked, (struct span){0, 4}),
        recurd_connect(session->daemon.url, &RECURD_INIT(recurd_connect_options, .timeout_ms = 50),
                       &late),
    };
    recurd_set_timeout(session->client, 0);
    daemon_thaw(&session->daemon);
    for (size_t i = 0; i < COUNT(statuses); i++)
        assert_int_equal(statuses[i], RECURD_TIMEOUT);

    assert_ok(chunk_advance(&chunk, retried, (struct span){0, 4}));
    chunk_verify(&chunk, (struct span){0, 4}, retried, 0);
    assert_fails(chunk_advance(&chunk, asked, (struct span){4, 5}), RECURD_STALE, "at position 4");
    assert_int_equal(session_position(asked, 0), 4);
    assert_ok(chunk_advance(&chunk, asked, (struct span){4, 5}));
    chunk_verify(&chunk, (struct span){0, 9}, asked, 0);
    chunk_free(&chunk);
}

static void test_a_request_is_not_sent_again_to_a_restarted_daemon(void **state)
{
    (void)state;
    struct session *session = session_start(OPTIONS(ON_CPU));
    struct chunk chunk = chunk_usual(small, RECURD_F32, 1, 6);
    recurd_sequence *sequence = session_open(session, small, 1, NULL);
    daemon_freeze(&session->daemon);
    recurd_call *call = submit(&chunk, sequence, (struct span){0, 1});
    assert_false(recurd_call_done(call));
    daemon_kill(&session->daemon);
    assert_fails(recurd_wait(call), RECURD_DISCONNECTED, "the outcome is unknown");
    assert_fails(recurd_ping(session->client), RECURD_UNAVAILABLE, "is recurd running?");

    daemon_restart(&session->daemon, OPTIONS(ON_CPU));
    assert_int_equal(session_info(session).requests, 2); /* the greeting, and this */
    assert_fails(chunk_advance(&chunk, sequence, (struct span){0, 1}), RECURD_NOT_FOUND,
                 "no model");
    chunk_free(&chunk);
    session_stop(session);
}

static void test_a_forked_child_gets_an_error_rather_than_an_abort(void **state)
{
    struct session *session = *state;
    const pid_t child = fork();
    if (child == 0) {
        recurd_client *fresh = NULL;
        const bool told = recurd_ping(session->client) == RECURD_FORKED &&
                          recurd_connect(session->daemon.url, NULL, &fresh) == RECURD_FORKED &&
                          strstr(recurd_last_error(), "forked");
        recurd_close(session->client);
        _exit(told ? 0 : 1);
    }
    int status = -1;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    assert_ok(recurd_ping(session->client));
}

static void test_wrong_arguments_are_named(void **state)
{
    struct chunk chunk = chunk_usual(small, RECURD_F32, 2, 7);
    recurd_sequence *sequence = session_open(*state, small, 1, NULL);
    struct chunk_call call;
    chunk_prepare(&call, &chunk, sequence, (struct span){0, 2});
    const struct chunk_call good = call;

    call.args.output_bytes--;
    assert_fails(recurd_advance(&call.args), RECURD_INVALID, "the output takes 256 bytes");
    call = good;
    call.args.size = 0;
    assert_fails(recurd_advance(&call.args), RECURD_INVALID, "sizeof(recurd_advance_args)");
    call = good;
    call.inputs[OP_V].data = NULL;
    assert_fails(recurd_advance(&call.args), RECURD_INVALID, "v has no data");
    call = good;
    call.args.layer = 1;
    assert_fails(recurd_advance(&call.args), RECURD_INVALID, "no layer 1");
    call = good;
    call.sequence = NULL;
    assert_fails(recurd_advance(&call.args), RECURD_INVALID, "at least one sequence");
    assert_fails(recurd_ping(NULL), RECURD_INVALID, "NULL");
    assert_fails(recurd_get_state(sequence, 0, 0, (float[1]){0}, 1), RECURD_INVALID, "room for 1");
    assert_int_equal(session_position(sequence, 0), 0);
    chunk_free(&chunk);
}

static void test_structs_of_older_and_newer_headers_work(void **state)
{
    struct session *session = *state;
    recurd_daemon_info older = {.size = offsetof(recurd_daemon_info, uptime_ms), .models = -7};
    assert_ok(recurd_info(session->client, &older));
    assert_string_equal(older.version, recurd_version());
    assert_int_equal(older.models, -7);

    struct {
        recurd_connect_options known;
        int64_t unknown;
    } newer = {{.size = sizeof newer}, 1};
    recurd_client *client = NULL;
    assert_fails(recurd_connect(session->daemon.url, &newer.known, &client), RECURD_UNSUPPORTED,
                 "too old");
    newer.unknown = 0;
    assert_ok(recurd_connect(session->daemon.url, &newer.known, &client));
    recurd_close(client);
}

static void test_the_example_reads_back_what_it_wrote(void **state)
{
    static struct process example;
    setenv("RECURD_URL", ((struct session *)*state)->daemon.url, 1);
    process_start(&example, OPTIONS("example_stream"));
    unsetenv("RECURD_URL");
    assert_int_equal(process_wait(&example), 0);
    assert_contains(example.output, "position 2: 2 7 1 8\n");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_pipelined_calls_run_in_order_and_are_awaited_in_any),
        cmocka_unit_test(test_calls_behind_a_refused_one_are_refused),
        cmocka_unit_test(test_a_pipeline_does_not_land_on_another_writers_change),
        cmocka_unit_test(test_a_long_batch_is_split_to_the_announced_limit),
        cmocka_unit_test(test_a_split_call_that_failed_in_part_is_safe_to_make_again),
        cmocka_unit_test(test_after_a_time_out_the_call_can_be_made_again_or_the_position_asked),
        cmocka_unit_test(test_a_request_is_not_sent_again_to_a_restarted_daemon),
        cmocka_unit_test(test_a_forked_child_gets_an_error_rather_than_an_abort),
        cmocka_unit_test(test_wrong_arguments_are_named),
        cmocka_unit_test(test_structs_of_older_and_newer_headers_work),
        cmocka_unit_test(test_the_example_reads_back_what_it_wrote),
    };
    return cmocka_run_group_tests(tests, set_up, session_tear_down);
}
