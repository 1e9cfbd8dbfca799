/* Many callers at once, and callers that stall, flood or die. None holds up another. */
#include "tests/support/peer.h"
#include "tests/support/session.h"

#include <dirent.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static const struct op_shape *const small = &session_small_shape;

enum {
    PATIENCE_S = 60
};

static void verify_a_stream_goes_on(struct session *session)
{
    struct chunk chunk = chunk_usual(small, RECURD_F32, 20, 1);
    recurd_sequence *sequence = session_open(session, small, 1, NULL);
    for (int32_t token = 0; token < 20; token++)
        assert_ok(chunk_advance(&chunk, sequence, (struct span){token, 1}));
    chunk_verify(&chunk, (struct span){0, 20}, sequence, 0);
    chunk_free(&chunk);
}

struct stream {
    pthread_t thread;
    recurd_sequence *sequence;
    struct chunk chunk;
    int32_t prompt;
    recurd_status status;
};

static void *run_stream(void *argument)
{
    struct stream *stream = argument;
    struct span span = {0, stream->prompt};
    for (; !stream->status && span.first < stream->chunk.call.tokens;
         span = (struct span){span.first + span.count, 1})
        stream->status = chunk_advance(&stream->chunk, stream->sequence, span);
    return NULL;
}

static void test_63_callers_prefill_and_decode_at_once(void **state)
{
    struct session *session = *state;
    static struct stream streams[63];
    for (size_t i = 0; i < COUNT(streams); i++) {
        struct stream *stream = &streams[i];
        char id[32];
        snprintf(id, sizeof id, "stream-%zu", i);
        recurd_client *client = NULL;
        assert_ok(recurd_connect(session->daemon.url, NULL, &client));
        recurd_model *model = session_define(client, small, 1);
        assert_ok(recurd_open(model, id, 0, &stream->sequence));
        recurd_model_release(model);
        recurd_close(client); /* the sequence's handle keeps the connection */
        stream->prompt = i % 4 == 0 ? 50 * (int32_t)i : (int32_t)i;
        stream->chunk =
            chunk_usual(small, i % 3 ? RECURD_BF16 : RECURD_F32, stream->prompt + 40, i);
        stream->chunk.call.options.scale = i % 2 ? 1 : 0.5F;
    }
    for (size_t i = 0; i < COUNT(streams); i++)
        assert_int_equal(pthread_create(&streams[i].thread, NULL, run_stream, &streams[i]), 0);
    for (size_t i = 0; i < COUNT(streams); i++) {
        struct stream *stream = &streams[i];
        pthread_join(stream->thread, NULL);
        assert_int_equal(stream->status, RECURD_OK);
        chunk_verify(&stream->chunk, (struct span){0, stream->prompt + 40}, stream->sequence, 0);
        recurd_sequence_release(stream->sequence);
        chunk_free(&stream->chunk);
    }
}

static void test_peers_that_leave_or_stall_before_the_handshake(void **state)
{
    struct session *session = *state;
    const int silent = peer_dial(session->daemon.url);
    for (int i = 0; i < 5; i++) {
        const int fd = peer_dial(session->daemon.url);
        if (i % 2)
            assert_int_equal(send(fd, "GET / HTTP/1.1\r\n", 16, MSG_NOSIGNAL), 16);
        close(fd);
    }
    struct peer late = peer_connect(session->daemon.url);
    assert_int_equal(peer_ask(&late, COMMAND_PING, NULL), RECURD_OK);
    peer_close(&late);
    close(silent);
}

/* Asks for a state that no socket's buffer holds, `count` times, and reads nothing. */
static struct peer stall(struct session *session, int count)
{
    const struct op_shape large = {OP_GATED_DELTA_RULE, 8, 8, 256, 256};
    const struct get_state_request get = {
        .id = recurd_sequence_id(session_open(session, &large, 1, NULL))};
    const struct bytes request = peer_encode(COMMAND_GET_STATE, &get);
    const struct peer peer = peer_connect(session->daemon.url);
    while (count > 0 && peer_send(&peer, request))
        count--;
    free(request.data);
    return peer;
}

static void assert_hung_up_on(const struct peer *peer)
{
    struct pollfd hang_up = {.fd = peer->fd, .events = POLLRDHUP};
    assert_int_equal(poll(&hang_up, 1, PATIENCE_S * 1000), 1);
}

static void test_a_caller_that_stops_reading_holds_up_no_one(void **state)
{
    struct peer stalled = stall(*state, 10);
    verify_a_stream_goes_on(*state);
    for (int i = 0; i < 10; i++)
        assert_int_equal(peer_receive(&stalled, COMMAND_GET_STATE), RECURD_OK);
    peer_close(&stalled);
}

static void test_a_caller_that_never_reads_is_disconnected(void **state)
{
    (void)state;
    struct session *session = session_start(OPTIONS(ON_CPU, "--reply-timeout", "200ms"));
    struct peer stalled = stall(session, 3);
    assert_hung_up_on(&stalled);
    assert_non_null(process_await_line(&session->daemon.process, "stopped reading"));
    verify_a_stream_goes_on(session);
    peer_close(&stalled);
    session_stop(session);
}

/* Each look is a round trip, so this waits on the daemon rather than on a clock. */
static void await_requests(struct session *session, int64_t others)
{
    const time_t deadline = time(NULL) + PATIENCE_S;
    for (int64_t looks = 1; session_info(session).requests - looks < others; looks++)
        assert_true(time(NULL) < deadline);
}

static void test_a_flood_is_answered_busy_and_then_cut_off(void **state)
{
    (void)state;
    /* nng 1.11 can leak a reply whose pipe is closed between two of its writes, as here. */
    setenv("LSAN_OPTIONS", "detect_leaks=0", 1);
    struct session *session = session_start(OPTIONS(ON_CPU, "--max-in-flight", "2"));
    unsetenv("LSAN_OPTIONS");
    const int64_t before = session_info(session).requests;
    struct peer eager = stall(session, 10);
    await_requests(session, before + 2 + 10); /* a define and an open come first */
    int busy = 0;
    for (int i = 0; i < 10; i++) {
        const recurd_status status = peer_receive(&eager, COMMAND_GET_STATE);
        busy += status == RECURD_BUSY;
        assert_true(status == RECURD_OK || status == RECURD_BUSY);
    }
    assert_in_range(busy, 5, 6);

    struct peer flood = stall(session, 10000);
    assert_hung_up_on(&flood);
    verify_a_stream_goes_on(session);
    peer_close(&eager);
    peer_close(&flood);
    session_stop(session);
}

static int count_descriptors(pid_t pid)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd", pid);
    struct dirent **entries = NULL;
    const int count = scandir(path, &entries, NULL, NULL);
    assert_true(count > 0);
    for (int i = 0; i < count; i++)
        free(entries[i]);
    free(entries);
    return count;
}

/* A child takes over the connection, sends this much of the request, and is killed. */
static void send_and_die(struct peer *peer, struct bytes request, size_t length)
{
    const pid_t child = fork();
    if (child == 0) {
        peer_send_part(peer, request, length);
        raise(SIGKILL);
    }
    peer_close(peer);
    int status = 0;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_true(WIFSIGNALED(status));
}

static void test_callers_killed_in_mid_request_leave_nothing_behind(void **state)
{
    struct session *session = *state;
    const int32_t tokens = 1000;
    struct chunk chunk = chunk_usual(small, RECURD_F32, tokens, 2);
    recurd_model *model = session_define(session->client, small, 1);
    recurd_sequence *victim = session_open(session, small, 1, "victim");
    const recurd_daemon_info before = session_info(session);
    const int descriptors = count_descriptors(session->daemon.process.pid);

    for (size_t round = 0; round < 100; round++) {
        struct peer peer = peer_connect(session->daemon.url);
        struct peer_advance advance;
        peer_prepare(&advance, &peer, model, "victim", &chunk, (struct span){0, tokens});
        const struct bytes request = peer_encode_advance(&advance.entry, 1);
        send_and_die(&peer, request, round % 2 ? request.length : request.length * round / 100);
        free(request.data);
    }
    verify_a_stream_goes_on(session);

    const time_t deadline = time(NULL) + PATIENCE_S;
    while (session_info(session).connections > before.connections ||
           count_descriptors(session->daemon.process.pid) > descriptors)
        assert_true(time(NULL) < deadline);
    const int64_t position = session_position(victim, 0);
    assert_int_equal(position % tokens, 0);
    assert_true(position <= 50 * (int64_t)tokens);
    assert_ok(recurd_delete(session->client, "victim")); /* the stream's slot takes its place */
    assert_int_equal(session_info(session).slot_bytes, before.slot_bytes);
    recurd_model_release(model);
    chunk_free(&chunk);
}

static void test_connections_past_the_limit_are_turned_away(void **state)
{
    (void)state;
    struct session *session = session_start(OPTIONS(ON_CPU, "--max-connections", "1"));
    recurd_client *second = NULL;
    assert_fails(recurd_connect(session->daemon.url, NULL, &second), RECURD_UNAVAILABLE,
                 "--max-connections");
    verify_a_stream_goes_on(session);
    session_stop(session);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_63_callers_prefill_and_decode_at_once),
        cmocka_unit_test(test_peers_that_leave_or_stall_before_the_handshake),
        cmocka_unit_test(test_a_caller_that_stops_reading_holds_up_no_one),
        cmocka_unit_test(test_a_caller_that_never_reads_is_disconnected),
        cmocka_unit_test(test_a_flood_is_answered_busy_and_then_cut_off),
        cmocka_unit_test(test_callers_killed_in_mid_request_leave_nothing_behind),
        cmocka_unit_test(test_connections_past_the_limit_are_turned_away),
    };
    return cmocka_run_group_tests(tests, session_set_up, session_tear_down);
}
