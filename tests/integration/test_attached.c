/* Leases, and graphs that are replayed on them. */
#include "tests/support/route.h"
#include "tests/support/session.h"

#include <stdio.h>
#include <stdlib.h>

enum {
    LAYERS = 3,
    ROUTE_BYTES = 1 << 20,
    REPLAYS = 1000,
    BATCH = 6,
    SEQUENCES = 8
};

static const struct op_shape *const shape = &session_small_shape;

static struct device_graph *capture_step(struct route *route, const struct chunk_call *call,
                                         const int32_t *slots)
{
    struct error error;
    struct device_graph *graph = NULL;
    recurd_launch_args args = route_launch_args(route, &call->args);
    args.slots = slots;
    args.sequence_count = BATCH;
    route_sync(route);
    assert_device(device_graph_begin(route->stream, &error), error);
    for (args.layer = 0; args.layer < LAYERS; args.layer++)
        assert_ok(recurd_launch(route->attachment, &args));
    assert_device(device_graph_end(route->stream, &graph, &error), error);
    return graph;
}

/* Row r of a replay feeds token r to a sequence, or is padding. No sequence comes twice. */
static int sequence_in(int replay, int row)
{
    const int sequence = (replay * 5 + row * 3) % SEQUENCES;
    return (replay / 7 + row * sequence) % 4 == 0 ? -1 : sequence;
}

/* The same tokens, one by one and inline. */
static void check_against_a_twin(struct session *session, recurd_model *model,
                                 const struct chunk *chunk, recurd_sequence *sequence, int index)
{
    recurd_sequence *twin = session_open_in(session, model, NULL);
    for (int replay = 0; replay < REPLAYS; replay++)
        for (int row = 0; row < BATCH; row++)
            if (sequence_in(replay, row) == index)
                assert_ok(chunk_advance(chunk, twin, (struct span){row, 1}));
    session_assert_same_state(sequence, twin, shape);
}

static void test_positions_are_right_after_a_thousand_replays(void **state)
{
    struct session *session = *state;
    recurd_model *model = session_define_deterministic(session->client, shape, LAYERS);
    struct route route = route_open(ROUTE_ATTACHED, session->client, model, ROUTE_BYTES);
    struct chunk chunk = chunk_usual(shape, RECURD_BF16, BATCH, 1);
    struct chunk_call call;
    chunk_prepare(&call, &chunk, NULL, (struct span){0, BATCH});
    route_stage(&route, &call);
    int32_t *slots = route_put(&route, NULL, BATCH * sizeof *slots);
    struct device_graph *graph = capture_step(&route, &call, slots); /* before any lease */

    recurd_sequence *sequences[SEQUENCES];
    int32_t leased[SEQUENCES];
    for (size_t i = 0; i < SEQUENCES; i++) {
        sequences[i] = session_open_in(session, model, NULL);
        assert_ok(recurd_lease(route.attachment, sequences[i], &leased[i]));
    }
    static int32_t schedule[REPLAYS][BATCH];
    int64_t taken[SEQUENCES] = {0};
    const int64_t requests = session_info(session).requests;
    for (int replay = 0; replay < REPLAYS; replay++) {
        struct error error;
        for (int row = 0; row < BATCH; row++) {
            const int index = sequence_in(replay, row);
            schedule[replay][row] = index < 0 ? -1 : leased[index];
            if (index >= 0)
                taken[index]++;
        }
        route_copy(&route, slots, schedule[replay], sizeof schedule[replay]);
        assert_device(device_graph_launch(graph, route.stream, &error), error);
    }
    route_sync(&route);
    assert_int_equal(session_info(session).requests, requests + 1);

    assert_int_equal(session_listed(session, recurd_sequence_id(sequences[0])).position, taken[0]);
    assert_int_equal(session_position(sequences[1], LAYERS - 1), taken[1]);
    for (size_t i = 0; i < SEQUENCES; i++) {
        assert_ok(recurd_end_lease(route.attachment, sequences[i], route_stream(&route)));
        for (size_t layer = 0; layer < LAYERS; layer++)
            assert_int_equal(recurd_position(sequences[i], layer), taken[i]);
    }
    check_against_a_twin(session, model, &chunk, sequences[3], 3);
    device_graph_destroy(graph);
    route_close(&route);
    chunk_free(&chunk);
    recurd_model_release(model);
}

static void test_a_lease_keeps_everyone_else_out(void **state)
{
    struct session *session = *state;
    recurd_model *model = session_define(session->client, shape, LAYERS);
    recurd_sequence *sequence = session_open_in(session, model, "held");
    recurd_sequence *bystander = session_open_in(session, model, "held");
    recurd_attachment *holder = NULL;
    recurd_attachment *rival = NULL;
    assert_ok(recurd_attach(model, NULL, &holder));
    assert_ok(
        recurd_attach(model, &RECURD_INIT(recurd_attach_options, .workspace_bytes = -1), &rival));
    struct chunk chunk = chunk_usual(shape, RECURD_F32, 9, 2);
    struct chunk_call call;
    recurd_call *earlier = NULL;
    int32_t slots[2];
    chunk_prepare(&call, &chunk, sequence, (struct span){0, 5});
    assert_ok(recurd_submit(&call.args, &earlier));
    assert_ok(recurd_lease(holder, sequence, &slots[0]));
    assert_int_equal(recurd_position(sequence, 0), 5);
    assert_ok(recurd_wait(earlier));
    assert_ok(recurd_lease(holder, sequence, &slots[1]));
    assert_int_equal(slots[0], slots[1]);

    float values[2 * 32 * 16] = {0};
    const recurd_tensor zeros =
        RECURD_INIT(recurd_tensor, .rank = 3, .shape = {2, 32, 16}, .data = values);
    assert_fails(recurd_lease(rival, bystander, &slots[1]), RECURD_LEASED, "end the lease first");
    assert_fails(recurd_end_lease(rival, bystander, NULL), RECURD_INVALID, "is not leased through");
    assert_fails(chunk_advance(&chunk, sequence, (struct span){5, 4}), RECURD_LEASED, "held");
    assert_fails(recurd_get_state(sequence, 0, 0, values, COUNT(values)), RECURD_LEASED, "held");
    assert_fails(recurd_set_state(sequence, 0, 0, &zeros, 0), RECURD_LEASED, "held");
    assert_fails(recurd_delete(session->client, "held"), RECURD_LEASED, "held");
    assert_fails(recurd_lease(holder, session_open(session, shape, 1, NULL), &slots[1]),
                 RECURD_CONFLICT, "not the one that was attached");
    assert_true(session_listed(session, "held").leased);
    assert_ok(recurd_refresh(bystander));

    assert_ok(recurd_detach(holder, NULL));
    assert_int_equal(session_info(session).leases, 0);
    assert_fails(chunk_advance(&chunk, bystander, (struct span){5, 4}), RECURD_STALE, "changes");
    assert_ok(chunk_advance(&chunk, sequence, (struct span){5, 4}));
    chunk_verify(&chunk, (struct span){0, 9}, sequence, 0);
    assert_ok(recurd_detach(rival, NULL));
    chunk_free(&chunk);
    recurd_model_release(model);
}

static void test_a_slot_that_is_not_leased_is_padding(void **state)
{
    struct session *session = *state;
    recurd_model *model = session_define(session->client, shape, LAYERS);
    recurd_sequence *sequence = session_open_in(session, model, NULL);
    struct route route = route_open(ROUTE_ATTACHED, session->client, model, ROUTE_BYTES);
    int32_t slots[] = {0, INT32_MAX, 1000};
    assert_ok(recurd_lease(route.attachment, sequence, &slots[0]));
    assert_ok(recurd_end_lease(route.attachment, sequence, route_stream(&route)));

    struct chunk chunk = chunk_usual(shape, RECURD_F32, COUNT(slots), 3);
    struct chunk_call call;
    chunk_prepare(&call, &chunk, NULL, (struct span){0, COUNT(slots)});
    route_stage(&route, &call);
    recurd_launch_args args = route_launch_args(&route, &call.args);
    assert_fails(recurd_launch(route.attachment, &args), RECURD_INVALID, "slots is missing");
    args.slots = route_put(&route, slots, sizeof slots);
    assert_fails(recurd_launch(route.attachment, &args), RECURD_INVALID, "the inputs have 3");
    args.sequence_count = COUNT(slots);
    assert_ok(recurd_launch(route.attachment, &args));
    route_copy(&route, chunk.output, args.output, args.output_bytes);
    route_sync(&route);
    for (size_t i = 0; i < args.output_bytes; i++)
        assert_int_equal(chunk.output[i], 0);

    assert_ok(chunk_advance(&chunk, sequence, (struct span){0, 3}));
    chunk_verify(&chunk, (struct span){0, 3}, sequence, 0);
    route_close(&route);
    chunk_free(&chunk);
    recurd_model_release(model);
}

/* Each of these slots needs a block of its own, which the attachment maps as it goes. */
static void test_a_pool_of_leased_slots_is_full(void **state)
{
    (void)state;
    static const struct op_shape large = {OP_GATED_DELTA_RULE, 8, 8, 256, 256};
    struct session *session = session_start(OPTIONS("--device-memory", "24M"));
    recurd_model *model = session_define(session->client, &large, 1);
    struct route route = route_open(ROUTE_ATTACHED, session->client, model, ROUTE_BYTES);
    recurd_sequence *sequences[16];
    size_t count = 0;
    recurd_status opened = RECURD_OK;
    for (; count < COUNT(sequences); count++) {
        char id[32];
        int32_t slot = -1;
        snprintf(id, sizeof id, "%zu", count);
        opened = recurd_open(model, id, 0, &sequences[count]);
        if (opened)
            break;
        assert_ok(recurd_lease(route.attachment, sequences[count], &slot));
    }
    assert_fails(opened, RECURD_FULL, "the pool is full");
    assert_in_range(count, 4, 11);
    assert_int_equal(session_info(session).leases, count);

    struct chunk chunk = chunk_usual(&large, RECURD_BF16, 2, 4);
    for (size_t i = 0; i < count; i++) {
        struct chunk_call call;
        chunk_prepare(&call, &chunk, sequences[i], (struct span){0, 2});
        assert_ok(route_advance(&route, &call));
        chunk_verify(&chunk, (struct span){0, 2}, sequences[i], 0);
        recurd_sequence_release(sequences[i]);
    }
    assert_ok(recurd_delete(session->client, "0"));
    session_open_in(session, model, NULL);
    route_close(&route);
    chunk_free(&chunk);
    recurd_model_release(model);
    session_stop(session);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_positions_are_right_after_a_thousand_replays),
        cmocka_unit_test(test_a_lease_keeps_everyone_else_out),
        cmocka_unit_test(test_a_slot_that_is_not_leased_is_padding),
        cmocka_unit_test(test_a_pool_of_leased_slots_is_full),
    };
    return cmocka_run_group_tests(tests, session_set_up, session_tear_down);
}
