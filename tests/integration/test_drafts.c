/* Drafts through librecurd: on each route to the daemon, and in a graph that commits by itself. */
#include "tests/support/route.h"
#include "tests/support/session.h"

enum {
    ROUTE_BYTES = 1 << 20,
    GUESSES = 4,
    BATCH = 3,
    ROUNDS = 20
};

static const struct op_shape *const shape = &session_small_shape;

static void draft_and_commit(struct session *session, recurd_model *model, struct route *route,
                             int32_t kept)
{
    struct chunk chunk = chunk_usual(shape, RECURD_BF16, GUESSES + 1, (uint64_t)kept);
    recurd_sequence *sequence = session_open_in(session, model, NULL);
    struct chunk_call call;
    chunk_prepare(&call, &chunk, sequence, (struct span){0, GUESSES});
    call.args.draft = true;
    assert_ok(route_advance(route, &call));
    assert_int_equal(session_position(sequence, 0), 0);
    assert_int_equal(recurd_drafted(sequence, 0), GUESSES);
    assert_fails(chunk_advance(&chunk, sequence, (struct span){0, 1}), RECURD_NOT_WHOLE, "draft");

    assert_ok(recurd_commit(&sequence, &kept, 1));
    assert_int_equal(recurd_drafted(sequence, 0), 0);
    assert_ok(chunk_advance(&chunk, sequence, (struct span){kept, 1}));
    chunk_verify(&chunk, (struct span){0, kept + 1}, sequence, 0);
    chunk_free(&chunk);
}

static void test_any_part_of_a_draft_is_committed_on_each_route_to_the_daemon(void **state)
{
    struct session *session = *state;
    recurd_model *model = session_define(session->client, shape, 1);
    for (enum route_kind kind = 0; kind < ROUTE_ATTACHED; kind++) {
        struct route route = route_open(kind, session->client, model, ROUTE_BYTES);
        for (int32_t kept = 0; kept <= GUESSES; kept++)
            draft_and_commit(session, model, &route, kept);
        route_close(&route);
    }
    recurd_model_release(model);
}

static struct device_graph *capture(struct route *route, recurd_launch_args args,
                                    const int32_t *kept)
{
    struct error error;
    struct device_graph *graph = NULL;
    args.draft = true;
    args.kept = kept;
    assert_fails(recurd_launch(route->attachment, &args), RECURD_INVALID, "not both");
    args.kept = NULL;
    args.longest = 17;
    assert_fails(recurd_launch(route->attachment, &args), RECURD_TOO_LARGE, "at most 16");
    args.longest = 0;

    route_sync(route);
    assert_device(device_graph_begin(route->stream, &error), error);
    assert_ok(recurd_launch(route->attachment, &args));
    args.draft = false;
    args.kept = kept;
    args.output = NULL;
    args.output_bytes = 0;
    assert_ok(recurd_launch(route->attachment, &args));
    assert_device(device_graph_end(route->stream, &graph, &error), error);
    return graph;
}

static void test_a_graph_drafts_and_commits_with_counts_on_the_device(void **state)
{
    static int32_t counts[ROUNDS][BATCH];
    const int32_t starts[BATCH + 1] = {0, GUESSES, 2 * GUESSES, 3 * GUESSES};
    struct session *session = *state;
    recurd_model *model = session_define_deterministic(session->client, shape, 1);
    struct route route = route_open(ROUTE_ATTACHED, session->client, model, ROUTE_BYTES);
    struct chunk chunk = chunk_usual(shape, RECURD_BF16, BATCH * GUESSES, 1);
    recurd_sequence *sequences[BATCH];
    recurd_sequence *twins[BATCH];
    int32_t slots[BATCH];
    for (size_t i = 0; i < BATCH; i++) {
        sequences[i] = session_open_in(session, model, NULL);
        twins[i] = session_open_in(session, model, NULL);
        assert_ok(recurd_lease(route.attachment, sequences[i], &slots[i]));
    }
    struct chunk_call call;
    chunk_prepare(&call, &chunk, NULL, (struct span){0, BATCH * GUESSES});
    route_stage(&route, &call);
    recurd_launch_args args = route_launch_args(&route, &call.args);
    args.slots = route_put(&route, slots, sizeof slots);
    args.cu_seqlens = route_put(&route, starts, sizeof starts);
    args.sequence_count = BATCH;
    int32_t *kept = route_put(&route, NULL, sizeof counts[0]);
    struct device_graph *graph = capture(&route, args, kept);

    for (int32_t round = 0; round < ROUNDS; round++) {
        struct error error;
        for (int32_t i = 0; i < BATCH; i++) {
            counts[round][i] = (round * (i + 1) + i) % (GUESSES + 1);
            assert_ok(chunk_advance(&chunk, twins[i], (struct span){starts[i], counts[round][i]}));
        }
        route_copy(&route, kept, counts[round], sizeof counts[round]);
        assert_device(device_graph_launch(graph, route.stream, &error), error);
    }

    /* The fork waits for the replays, which may still be queued. */
    recurd_sequence *branch = NULL;
    assert_ok(recurd_fork(sequences[0], "branch",
                          &RECURD_INIT(recurd_fork_options, .stream = route_stream(&route)),
                          &branch));
    session_assert_same_state(branch, twins[0], shape);
    for (size_t i = 0; i < BATCH; i++) {
        assert_ok(recurd_end_lease(route.attachment, sequences[i], route_stream(&route)));
        assert_int_equal(recurd_position(sequences[i], 0), recurd_position(twins[i], 0));
        session_assert_same_state(sequences[i], twins[i], shape);
    }
    recurd_sequence_release(branch);
    device_graph_destroy(graph);
    route_close(&route);
    chunk_free(&chunk);
    recurd_model_release(model);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_any_part_of_a_draft_is_committed_on_each_route_to_the_daemon),
        cmocka_unit_test(test_a_graph_drafts_and_commits_with_counts_on_the_device),
    };
    return cmocka_run_group_tests(tests, session_set_up, session_tear_down);
}
