/* A device that is held up or broken, and more callers and work than the daemon can take. */
#include "tests/operations/faults.h"
#include "tests/support/chunk.h"
#include "tests/support/session.h"

#include <poll.h>
#include <recurd/cache.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

enum {
    LAUNCH_TOKENS = 128, /* of this shape, on one thread */
    LANE_CALLERS = 8,    /* who fill a lane with a launch each */
    MAX_CALLS = 48,
    UNLIMITED = 1 << 30,
    PATIENCE_MS = 60000
};

static const struct op_shape shape = {OP_GATED_DELTA_RULE, 1, 4, 128, 128};
static struct faults *faults;

static int share_faults(void **state)
{
    (void)state;
    char path[64];
    const int file = memfd_create("faults", 0); /* each daemon inherits it */
    assert_int_equal(ftruncate(file, sizeof *faults), 0);
    faults = mmap(NULL, sizeof *faults, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    snprintf(path, sizeof path, "/proc/self/fd/%d", file);
    setenv(FAULTS_VARIABLE, path, 1);
    setenv("RECURD_CPU_THREADS", "1", 1);
    return faults == MAP_FAILED;
}

static struct session *start_faulty(uint32_t permitted, const char *const *options)
{
    faults->launches = 0;
    faults->permitted = permitted;
    faults->fault = FAULT_NONE;
    struct session *session = test_calloc(1, sizeof *session);
    session->daemon.program = "recurd-faulty";
    daemon_start(&session->daemon, options);
    assert_ok(recurd_connect(session->daemon.url, NULL, &session->client));
    return session;
}

/* A connection of its own, with one sequence that it advances without waiting. */
struct caller {
    recurd_client *client;
    recurd_sequence *sequence;
    struct chunk chunk;
    int32_t sent_tokens;
    recurd_call *calls[MAX_CALLS];
    struct chunk_call *arguments;
    size_t count;
};

static struct caller caller_open(const struct session *session, const struct op_shape *of,
                                 int32_t tokens)
{
    static uint64_t serial;
    char id[32];
    snprintf(id, sizeof id, "caller-%d", (int)++serial);
    struct caller caller = {.chunk = chunk_usual(of, RECURD_BF16, tokens, serial),
                            .arguments = calloc(MAX_CALLS, sizeof *caller.arguments)};
    /* Its last call waits for all the others, which is long under a sanitizer. */
    const recurd_connect_options options =
        RECURD_INIT(recurd_connect_options, .timeout_ms = 3 * (int64_t)PATIENCE_MS);
    assert_ok(recurd_connect(session->daemon.url, &options, &caller.client));
    recurd_model *model = session_define(caller.client, of, 1);
    assert_ok(recurd_open(model, id, 0, &caller.sequence));
    recurd_model_release(model);
    return caller;
}

static void caller_send(struct caller *caller, size_t calls, int32_t tokens)
{
    for (; calls > 0; calls--, caller->sent_tokens += tokens) {
        struct chunk_call *arguments = &caller->arguments[caller->count];
        chunk_prepare(arguments, &caller->chunk, caller->sequence,
                      (struct span){caller->sent_tokens, tokens});
        assert_ok(recurd_submit(&arguments->args, &caller->calls[caller->count++]));
    }
}

static void caller_wait(struct caller *caller)
{
    for (size_t i = 0; i < caller->count; i++)
        assert_ok(recurd_wait(caller->calls[i]));
    caller->count = 0;
}

static void caller_verify_and_close(struct caller *caller)
{
    caller_wait(caller);
    chunk_verify(&caller->chunk, (struct span){0, caller->sent_tokens}, caller->sequence, 0);
    recurd_sequence_release(caller->sequence);
    recurd_close(caller->client);
    chunk_free(&caller->chunk);
    free(caller->arguments);
}

struct sample {
    const char *name;
    double value;
};

static void pick(void *context, const char *name, double value)
{
    struct sample *sample = context;
    if (strcmp(name, sample->name) == 0)
        sample->value = value;
}

static void await_metric(struct session *session, const char *name, double value)
{
    struct sample sample = {name, -1};
    for (int ms = 0; sample.value != value && ms < PATIENCE_MS; ms += 5, poll(NULL, 0, 5))
        assert_ok(recurd_metrics(session->client, pick, &sample));
    if (sample.value != value)
        fail_msg("%s is %g, not %g", name, sample.value, value);
}

/* One more caller finds the lane full, is refused, and can then send the very same again. */
static void refuse_and_retry(const char *const *options, int64_t deadline_ms, recurd_status status,
                             const char *cause)
{
    struct session *session = start_faulty(0, options);
    struct caller callers[LANE_CALLERS];
    for (size_t i = 0; i < LANE_CALLERS; i++) {
        callers[i] = caller_open(session, &shape, LAUNCH_TOKENS);
        caller_send(&callers[i], 1, LAUNCH_TOKENS);
        assert_ok(recurd_ping(callers[i].client)); /* a caller's requests are accepted in order */
    }
    struct caller late = caller_open(session, &shape, LAUNCH_TOKENS);
    recurd_set_deadline(late.client, deadline_ms);
    assert_fails(chunk_advance(&late.chunk, late.sequence, (struct span){0, LAUNCH_TOKENS}), status,
                 cause);
    assert_int_equal(session_position(late.sequence, 0), 0);

    faults->permitted = UNLIMITED;
    for (size_t i = 0; i < LANE_CALLERS; i++)
        caller_verify_and_close(&callers[i]);
    recurd_set_deadline(late.client, PATIENCE_MS);
    caller_send(&late, 1, LAUNCH_TOKENS);
    caller_verify_and_close(&late);
    session_stop(session);
}

static void test_a_request_that_misses_its_deadline_changes_nothing(void **state)
{
    (void)state;
    refuse_and_retry(NULL, 50, RECURD_EXPIRED, "deadline of 50 ms");
}

static void test_a_request_that_waits_too_long_is_busy(void **state)
{
    (void)state;
    refuse_and_retry(OPTIONS("--max-queue-time", "50ms"), 0, RECURD_BUSY, "--max-queue-time");
}

/* By how many tokens the first caller is ahead, after this many launches in all. */
static int64_t lead_after(struct session *session, uint32_t launches, const struct caller *first,
                          const struct caller *second)
{
    faults->permitted = launches;
    await_metric(session, "recurd_batch_tokens_count{lane=\"prefill\"}", launches);
    return session_listed(session, recurd_sequence_id(first->sequence)).position -
           session_listed(session, recurd_sequence_id(second->sequence)).position;
}

static void share_between_two(const struct op_shape *of)
{
    struct session *session = start_faulty(0, OPTIONS("--max-queue-time", "1h"));
    struct caller large = caller_open(session, of, MAX_CALLS * LAUNCH_TOKENS);
    struct caller small = caller_open(session, of, MAX_CALLS * LAUNCH_TOKENS / 2);
    caller_send(&large, MAX_CALLS, LAUNCH_TOKENS);
    await_metric(session, "recurd_open_requests", MAX_CALLS + 1);
    caller_send(&small, MAX_CALLS, LAUNCH_TOKENS / 2);
    await_metric(session, "recurd_open_requests", 2 * MAX_CALLS + 1);

    /* Once the first caller's head start is spent, 30 launches by turns would add 960 tokens to it.
     */
    const int64_t head_start = lead_after(session, 30, &large, &small);
    assert_in_range(llabs(lead_after(session, 60, &large, &small) - head_start), 0,
                    2 * LAUNCH_TOKENS);

    faults->permitted = UNLIMITED;
    caller_verify_and_close(&large);
    caller_verify_and_close(&small);
    session_stop(session);
}

static void test_callers_get_equal_work_whatever_their_requests_size(void **state)
{
    (void)state;
    share_between_two(&shape);
    /* The same work in messages so large that they are prepared off the loop. */
    share_between_two(&(struct op_shape){OP_GATED_DELTA_RULE, 16, 16, 64, 64});
}

static void test_a_full_queue_refuses_the_greedy_at_once_and_takes_the_modest(void **state)
{
    (void)state;
    static const char *const limits[][2] = {{"--max-queued-requests", "3"},
                                            {"--max-queued-size", "700K"}};
    for (size_t i = 0; i < COUNT(limits); i++) {
        struct session *session = start_faulty(0, OPTIONS(limits[i][0], limits[i][1]));
        struct caller greedy = caller_open(session, &shape, 4 * LAUNCH_TOKENS);
        struct caller modest = caller_open(session, &shape, LAUNCH_TOKENS);
        caller_send(&greedy, 3, LAUNCH_TOKENS);
        assert_fails(chunk_advance(&greedy.chunk, greedy.sequence,
                                   (struct span){greedy.sent_tokens, LAUNCH_TOKENS}),
                     RECURD_BUSY, limits[i][0]);
        caller_send(&modest, 1, LAUNCH_TOKENS);
        await_metric(session, "recurd_open_requests", 5);
        faults->permitted = UNLIMITED;
        caller_verify_and_close(&greedy);
        caller_verify_and_close(&modest);
        session_stop(session);
    }
}

static void test_1000_connections_decode_at_once(void **state)
{
    (void)state;
    enum {
        CALLERS = 1000,
        STEPS = 4
    };
    struct rlimit files;
    assert_int_equal(getrlimit(RLIMIT_NOFILE, &files), 0);
    files.rlim_cur = files.rlim_max;
    if (files.rlim_max < 2 * CALLERS || setrlimit(RLIMIT_NOFILE, &files) != 0)
        skip_because("needs a limit of 2,000 open files");
    struct session *session = session_start(OPTIONS("--slow-request", "off"));
    static struct caller callers[CALLERS];
    for (size_t i = 0; i < CALLERS; i++)
        callers[i] = caller_open(session, &session_small_shape, STEPS);
    assert_int_equal(session_info(session).connections, CALLERS + 1);
    for (int step = 0; step < STEPS; step++) {
        daemon_freeze(&session->daemon); /* so that all are in flight together */
        for (size_t i = 0; i < CALLERS; i++)
            caller_send(&callers[i], 1, 1);
        daemon_thaw(&session->daemon);
        for (size_t i = 0; i < CALLERS; i++)
            caller_wait(&callers[i]);
    }
    for (size_t i = 0; i < CALLERS; i++)
        caller_verify_and_close(&callers[i]);
    session_stop(session);
}

static void test_a_failed_launch_is_survived_but_a_lost_device_is_not(void **state)
{
    (void)state;
    struct session *session = start_faulty(UNLIMITED, NULL);
    struct chunk chunk = chunk_usual(&shape, RECURD_BF16, 1, 1);
    recurd_sequence *sequences[3];
    for (size_t i = 0; i < COUNT(sequences); i++)
        sequences[i] = session_open(session, &shape, 1, NULL);
    faults->fault = FAULT_LAUNCHES;
    assert_fails(chunk_advance(&chunk, sequences[0], (struct span){0, 1}), RECURD_DEVICE, "broke");
    faults->fault = FAULT_NONE;
    assert_ok(chunk_advance(&chunk, sequences[1], (struct span){0, 1}));

    faults->fault = FAULT_LOST;
    assert_int_not_equal(chunk_advance(&chunk, sequences[2], (struct span){0, 1}), RECURD_OK);
    assert_int_equal(process_wait(&session->daemon.process), 3);
    assert_contains(session->daemon.process.output, "the device is lost (the test broke");
    chunk_free(&chunk);
    session_stop(session);
}

static void test_an_idle_daemon_notices_a_lost_device_and_its_saves_stand(void **state)
{
    (void)state;
    char folder[] = "/tmp/recurd-test-XXXXXX";
    const char *const *options = OPTIONS("--state-dir", mkdtemp(folder));
    struct session *session = start_faulty(UNLIMITED, options);
    struct chunk chunk = chunk_usual(&shape, RECURD_BF16, 8, 1);
    recurd_sequence *sequence = session_open(session, &shape, 1, NULL);
    assert_ok(chunk_advance(&chunk, sequence, (struct span){0, 5}));
    assert_ok(recurd_save(sequence, NULL, NULL));
    assert_ok(chunk_advance(&chunk, sequence, (struct span){5, 3}));
    faults->fault = FAULT_LOST;
    assert_int_equal(process_wait(&session->daemon.process), 3);

    faults->fault = FAULT_NONE;
    daemon_restart(&session->daemon, options);
    assert_ok(recurd_refresh(sequence));
    chunk_verify(&chunk, (struct span){0, 5}, sequence, 0);
    chunk_free(&chunk);
    session_stop(session);
    assert_int_equal(remove_tree(folder), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_request_that_misses_its_deadline_changes_nothing),
        cmocka_unit_test(test_a_request_that_waits_too_long_is_busy),
        cmocka_unit_test(test_callers_get_equal_work_whatever_their_requests_size),
        cmocka_unit_test(test_a_full_queue_refuses_the_greedy_at_once_and_takes_the_modest),
        cmocka_unit_test(test_1000_connections_decode_at_once),
        cmocka_unit_test(test_a_failed_launch_is_survived_but_a_lost_device_is_not),
        cmocka_unit_test(test_an_idle_daemon_notices_a_lost_device_and_its_saves_stand),
    };
    return cmocka_run_group_tests(tests, share_faults, NULL);
}
