/* Shared buffers: their limits, their bounds, and the order of a caller's stream and the daemon's.
 */
#include "protocol/wire/tether.h"
#include "tests/support/peer.h"
#include "tests/support/route.h"
#include "tests/support/session.h"

#include <fcntl.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

enum {
    LAYERS = 24,
    ROUTE_BYTES = 4 << 20,
    TOKENS = 40
};

static const struct op_shape *const shape = &session_small_shape;
static const struct span whole = {0, TOKENS};

/* A staged call whose v is zero until its stream gets past a flag. */
struct held {
    struct route route;
    struct chunk chunk;
    struct chunk_call call;
    _Atomic uint32_t *flag;
};

static void hold(struct held *held, struct session *session)
{
    struct error error;
    struct route *route = &held->route;
    void *flag = NULL;
    *route = route_open(ROUTE_DEVICE_BUFFER, session->client, NULL, ROUTE_BYTES);
    assert_device(
        device_alloc(route->device, DEVICE_MEMORY_PINNED, sizeof(uint32_t), &flag, &error), error);
    held->flag = flag;
    atomic_store(held->flag, 0);
    held->chunk = chunk_usual(shape, RECURD_BF16, TOKENS, 1);
    chunk_prepare(&held->call, &held->chunk, session_open(session, shape, 1, NULL), whole);
    route_stage(route, &held->call);

    const size_t bytes = tensor_bytes(&held->chunk.call.inputs[OP_V]);
    void *late = route_put(route, NULL, bytes);
    route_copy(route, route_put(route, NULL, bytes), late, bytes); /* loads the copy's kernel */
    route_sync(route);
    assert_device(device_flag_wait(route->stream, flag, 1, &error), error);
    route_copy(route, late, held->call.inputs[OP_V].data, bytes);
    held->call.inputs[OP_V].data = late;
}

static void verify_and_close(struct held *held)
{
    route_copy(&held->route, held->chunk.output, held->call.args.output,
               held->call.args.output_bytes);
    route_sync(&held->route);
    chunk_verify(&held->chunk, whole, held->call.sequence, 0);
    device_free(held->route.device, DEVICE_MEMORY_PINNED, (void *)held->flag);
    route_close(&held->route);
    chunk_free(&held->chunk);
}

static void test_the_daemon_waits_for_a_callers_stream_and_serves_others(void **state)
{
    struct session *session = *state;
    struct session other = {0};
    assert_ok(recurd_connect(session->daemon.url, NULL, &other.client));
    struct held held;
    hold(&held, session);
    recurd_sequence *same = session_open(&other, shape, 1, recurd_sequence_id(held.call.sequence));
    recurd_sequence *own = session_open(&other, shape, 1, "another");

    recurd_call *call = NULL;
    const recurd_status submitted = recurd_submit(&held.call.args, &call);
    const recurd_status served = chunk_advance(&held.chunk, own, whole);
    const recurd_status asked = recurd_refresh(same);
    const bool early = recurd_call_done(call);
    atomic_store(held.flag, 1); /* before any assertion can leave the stream held */
    assert_ok(submitted);
    assert_ok(served);
    assert_ok(asked);
    assert_false(early);
    assert_int_equal(recurd_position(same, 0), 0);
    assert_ok(recurd_wait(call));
    verify_and_close(&held);
    recurd_sequence_release(same);
    recurd_sequence_release(own);
    recurd_close(other.client);
}

static void test_inputs_that_are_not_ready_in_time_change_nothing(void **state)
{
    struct session *session = *state;
    struct held held;
    hold(&held, session);
    recurd_set_timeout(session->client, 1000);
    const recurd_status late = recurd_advance(&held.call.args);
    recurd_set_timeout(session->client, 0);
    atomic_store(held.flag, 1);
    assert_fails(late, RECURD_NOT_READY, "nothing was done");
    assert_ok(recurd_advance(&held.call.args));
    verify_and_close(&held);
}

static void test_many_advances_travel_in_one_request_and_fail_as_one(void **state)
{
    struct session *session = *state;
    recurd_sequence *sequence = session_open(session, shape, LAYERS, NULL);
    struct route route = route_open(ROUTE_DEVICE_BUFFER, session->client, NULL, ROUTE_BYTES);
    struct chunk chunks[LAYERS];
    struct chunk_call calls[LAYERS];
    recurd_advance_args args[LAYERS];
    for (size_t i = 0; i < LAYERS; i++) {
        chunks[i] = chunk_usual(shape, RECURD_BF16, TOKENS, i);
        chunk_prepare(&calls[i], &chunks[i], sequence, whole);
        if (i > 0) /* and the first is inline */
            route_stage(&route, &calls[i]);
        args[i] = calls[i].args;
        args[i].layer = i;
    }
    recurd_call *call = NULL;
    args[LAYERS - 1].kernel = "none";
    assert_ok(recurd_submit_many(args, LAYERS, &call));
    assert_fails(recurd_wait(call), RECURD_INVALID, "no kernel \"none\"");

    args[LAYERS - 1].kernel = NULL;
    const recurd_daemon_info before = session_info(session);
    assert_ok(recurd_submit_many(args, LAYERS, &call));
    assert_ok(recurd_wait(call));
    const recurd_daemon_info after = session_info(session);
    assert_int_equal(after.requests - before.requests, 2);
    assert_int_equal(after.launches - before.launches, LAYERS);
    for (size_t i = 0; i < LAYERS; i++) {
        if (i > 0)
            route_copy(&route, chunks[i].output, args[i].output, args[i].output_bytes);
        route_sync(&route);
        chunk_verify(&chunks[i], whole, sequence, i);
        chunk_free(&chunks[i]);
    }
    route_close(&route);
}

static void test_pipelined_calls_keep_their_order_and_outlive_their_buffer(void **state)
{
    struct session *session = *state;
    recurd_sequence *sequence = session_open(session, shape, 1, NULL);
    struct route route = route_open(ROUTE_HOST_BUFFER, session->client, NULL, ROUTE_BYTES);
    struct chunk chunk = chunk_usual(shape, RECURD_F32, 20 * TOKENS, 2);
    recurd_call *calls[40];
    struct span span = {0};
    for (size_t i = 0; i < COUNT(calls); i++) {
        struct chunk_call call;
        span = (struct span){span.first + span.count, i % 2 ? 1 : TOKENS - 1};
        chunk_prepare(&call, &chunk, sequence, span);
        call.args.report = NULL;
        if (i % 3)
            route_stage(&route, &call);
        assert_ok(recurd_submit(&call.args, &calls[i]));
    }
    route_close(&route);
    for (size_t i = 0; i < COUNT(calls); i++)
        assert_ok(recurd_wait(calls[i]));

    struct accuracy of_outputs;
    struct accuracy of_state;
    float *reached = session_state(sequence, shape, 0);
    chunk_compare(&chunk, (struct span){0, 20 * TOKENS}, reached, &of_outputs, &of_state);
    assert_true(accuracy_within(&of_state, accuracy_bounds(RECURD_F32, false).state));
    assert_int_equal(session_info(session).buffers, 0);
    free(reached);
    chunk_free(&chunk);
}

static void test_buffers_and_slots_share_the_budget(void **state)
{
    (void)state;
    static const struct op_shape large = {OP_GATED_DELTA_RULE, 16, 16, 256, 256}; /* 4 MiB */
    struct session *session =
        session_start(OPTIONS(ON_CPU, "--device-memory", "16M", "--host-buffer-memory", "1M"));
    recurd_buffer *buffers[2];
    assert_fails(recurd_buffer_create(session->client, RECURD_MEMORY_HOST, 2 << 20, buffers),
                 RECURD_FULL, "--host-buffer-memory");
    assert_fails(recurd_buffer_create(session->client, RECURD_MEMORY_DEVICE, 16 << 20, buffers),
                 RECURD_FULL, "--device-memory");
    assert_fails(recurd_buffer_create(session->client, RECURD_MEMORY_HOST, 0, buffers),
                 RECURD_INVALID, "0 bytes");
    assert_ok(recurd_buffer_create(session->client, RECURD_MEMORY_HOST, 1 << 20, &buffers[0]));
    assert_ok(recurd_buffer_create(session->client, RECURD_MEMORY_DEVICE, 10 << 20, &buffers[1]));
    const recurd_daemon_info info = session_info(session);
    assert_int_equal(info.host_buffer_bytes, 1 << 20);
    assert_int_equal(info.device_buffer_bytes, 10 << 20);
    assert_int_equal(info.overhead_bytes + info.slot_bytes + info.free_bytes +
                         info.device_buffer_bytes,
                     info.budget_bytes);

    recurd_model *model = session_define(session->client, &large, 1);
    recurd_sequence *refused = NULL;
    assert_fails(recurd_open(model, "a", 0, &refused), RECURD_FULL, "free a device buffer");
    recurd_buffer_free(buffers[1]);
    session_open_in(session, model, "a");
    assert_fails(recurd_buffer_create(session->client, RECURD_MEMORY_DEVICE, 10 << 20, &buffers[1]),
                 RECURD_FULL, "never shrinks");
    recurd_buffer_free(buffers[0]);
    recurd_model_release(model);
    session_stop(session);
}

static void test_tcp_is_told_that_it_has_only_the_inline_path(void **state)
{
    (void)state;
    struct session *session = session_start(OPTIONS(ON_CPU, "--listen", "tcp://127.0.0.1:0"));
    recurd_model *model = session_define(session->client, shape, 1);
    recurd_buffer *buffer = NULL;
    recurd_attachment *attachment = NULL;
    assert_fails(recurd_buffer_create(session->client, RECURD_MEMORY_HOST, 1, &buffer),
                 RECURD_UNSUPPORTED, "ipc://");
    assert_fails(recurd_attach(model, NULL, &attachment), RECURD_UNSUPPORTED, "ipc://");
    recurd_model_release(model);
    session_stop(session);
}

/* A tether made by hand, to send what librecurd would have refused. */
static int dial_tether(const char *url, uint64_t *token)
{
    struct error error;
    struct address address;
    struct sockaddr_un name;
    assert_false(address_parse(url, &address, &error) || tether_address(&address, &name, &error));
    struct pollfd tether = {socket(AF_UNIX, SOCK_SEQPACKET, 0), .events = POLLIN};
    assert_int_equal(connect(tether.fd, (const struct sockaddr *)&name, sizeof name), 0);
    assert_int_equal(tether_send(tether.fd, (struct tether_packet){1, -1}), 0);
    assert_int_equal(poll(&tether, 1, 20000), 1);
    struct tether_packet greeting;
    assert_int_equal(tether_receive(tether.fd, &greeting), 0);
    close(greeting.descriptor);
    *token = greeting.number;
    return tether.fd;
}

static int64_t create_sealed(struct peer *peer, int tether, uint64_t token, int64_t bytes)
{
    assert_ok(peer_ask(peer, COMMAND_CREATE_BUFFER,
                       &(struct create_buffer_request){token, "host", bytes}));
    struct tether_packet packet;
    assert_int_equal(tether_receive(tether, &packet), 0);
    assert_int_equal(ftruncate(packet.descriptor, 0), -1);
    close(packet.descriptor);
    return ((const struct create_buffer_reply *)peer->body)->buffer;
}

static void test_the_daemon_checks_every_offset_itself(void **state)
{
    enum {
        BYTES = 1 << 16,
        APART = 8192
    };
    struct session *session = *state;
    struct peer peer = peer_connect(session->daemon.url);
    uint64_t tokens[2];
    const int tethers[] = {dial_tether(session->daemon.url, &tokens[0]),
                           dial_tether(session->daemon.url, &tokens[1])};
    const int64_t own = create_sealed(&peer, tethers[0], tokens[0], BYTES);
    const int64_t anothers = create_sealed(&peer, tethers[1], tokens[1], BYTES);
    recurd_model *model = session_define(session->client, shape, 1);
    struct chunk chunk = chunk_usual(shape, RECURD_F32, 2, 3);
    struct peer_advance advance;
    peer_prepare(&advance, &peer, model, "by hand", &chunk, (struct span){0, 2});

    struct shared_tensor inputs[OP_V + 1];
    for (int64_t i = OP_Q; i <= OP_V; i++)
        inputs[i] = (struct shared_tensor){
            "fp32", {advance.inputs[i].shape, 3, NULL}, own, .offset = i * APART};
    advance.entry.inputs.count = 0;
    advance.entry.shared_inputs = (struct wire_list){inputs, COUNT(inputs), advance.names};
    const struct {
        int64_t *field;
        int64_t value;
        recurd_status status;
        const char *cause;
    } mistakes[] = {
        {&inputs[OP_V].offset, BYTES - 4, RECURD_INVALID, "do not fit buffer"},
        {&inputs[OP_V].offset, INT64_MAX - 3, RECURD_INVALID, "do not fit buffer"},
        {&inputs[OP_K].offset, 2, RECURD_INVALID, "not aligned to fp32"},
        {&inputs[OP_Q].token_stride, BYTES / 4, RECURD_INVALID, "do not fit buffer"},
        {&inputs[OP_Q].token_stride, INT64_MAX, RECURD_INVALID, "token stride"},
        {&inputs[OP_Q].buffer, anothers, RECURD_NOT_FOUND, "no buffer"},
        {&advance.entry.output.offset, BYTES - 4, RECURD_INVALID, "the output: its"},
        {&advance.entry.output.offset, APART + 4, RECURD_INVALID, "overlaps k"},
    };
    advance.entry.output = (struct shared_place){own, BYTES / 2};
    struct advance_request request = {{&advance.entry, 1, NULL}, .tether = tokens[0]};
    for (size_t i = 0; i < COUNT(mistakes); i++) {
        const int64_t right = *mistakes[i].field;
        *mistakes[i].field = mistakes[i].value;
        assert_refused(&peer, peer_ask(&peer, COMMAND_ADVANCE, &request), mistakes[i].status,
                       mistakes[i].cause);
        *mistakes[i].field = right;
    }
    request.ready = (struct ready_signal){TETHER_SIGNALS, .value = 1};
    assert_refused(&peer, peer_ask(&peer, COMMAND_ADVANCE, &request), RECURD_INVALID, "index");
    request.ready = (struct ready_signal){0};
    assert_ok(peer_ask(&peer, COMMAND_ADVANCE, &request));
    assert_int_equal(session_listed(session, "by hand").position, 2);

    close(tethers[0]);
    close(tethers[1]);
    peer_close(&peer);
    chunk_free(&chunk);
    recurd_model_release(model);
}

static void test_a_file_at_the_tethers_path_is_left_alone(void **state)
{
    (void)state;
    struct session *session = session_start(OPTIONS(ON_CPU));
    char path[128];
    daemon_kill(&session->daemon);
    snprintf(path, sizeof path, "%s/socket.fds", session->daemon.folder);
    assert_int_equal(unlink(path), 0);
    close(open(path, O_CREAT | O_WRONLY, 0600));

    struct process *second = &session->daemon.process;
    process_start(second, OPTIONS("recurd", ON_CPU, "--listen", session->daemon.url));
    assert_int_equal(process_wait(second), 1);
    assert_contains(second->output, "something else is there");
    assert_int_equal(access(path, F_OK), 0);
    session_stop(session);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_the_daemon_waits_for_a_callers_stream_and_serves_others),
        cmocka_unit_test(test_inputs_that_are_not_ready_in_time_change_nothing),
        cmocka_unit_test(test_many_advances_travel_in_one_request_and_fail_as_one),
        cmocka_unit_test(test_pipelined_calls_keep_their_order_and_outlive_their_buffer),
        cmocka_unit_test(test_buffers_and_slots_share_the_budget),
        cmocka_unit_test(test_tcp_is_told_that_it_has_only_the_inline_path),
        cmocka_unit_test(test_the_daemon_checks_every_offset_itself),
        cmocka_unit_test(test_a_file_at_the_tethers_path_is_left_alone),
    };
    return cmocka_run_group_tests(tests, session_set_up, session_tear_down);
}
