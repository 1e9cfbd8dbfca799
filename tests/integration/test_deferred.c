/*
 * Deferred writes through the daemon: whatever reads, copies or replaces a state takes its ring
 * into account. On the CPU nothing is deferred, and the same calls must give the same results.
 */
#include "tests/integration/batch_fixture.h"

#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    GUESSES = 4,
    PAST_A_FOLD = 18 /* steps */
};

static struct {
    char folder[64];
    struct session *session;
    struct batch_fixture *batch;
    struct route inline_route;
    bool lacks_workspace;
} rig;

#define DAEMON_OPTIONS "--device-memory", "1G", "--host-memory", "128M", "--state-dir", rig.folder

static int set_up(void **state)
{
    (void)state;
    memset(&rig, 0, sizeof rig);
    snprintf(rig.folder, sizeof rig.folder, "/tmp/recurd-test-XXXXXX");
    assert_non_null(mkdtemp(rig.folder));
    rig.session = session_start(OPTIONS(DAEMON_OPTIONS));
    rig.batch = batch_open(rig.session, false);
    return 0;
}

static int tear_down(void **state)
{
    (void)state;
    batch_close(rig.batch);
    session_stop(rig.session);
    DIR *folder = opendir(rig.folder);
    for (const struct dirent *entry; folder && (entry = readdir(folder)) != NULL;)
        unlinkat(dirfd(folder), entry->d_name, 0);
    if (folder)
        closedir(folder);
    return rmdir(rig.folder);
}

/* Afterwards every ring holds something. */
static void march(int32_t steps)
{
    batch_advance(rig.batch, &rig.inline_route, steps);
}

static struct route open_route(enum route_kind kind)
{
    return route_open(kind, rig.session->client, rig.batch->model, BATCH_ROUTE_BYTES);
}

static void test_steps_and_drafts_are_deferred_on_each_route_to_the_daemon(void **state)
{
    (void)state;
    struct batch_fixture *batch = rig.batch;
    for (enum route_kind kind = 0; kind < ROUTE_ATTACHED; kind++) {
        struct route route = open_route(kind);
        recurd_sequence *sequences[BATCH_MOST_MEMBERS];
        int32_t kept[BATCH_MOST_MEMBERS];
        batch_advance(batch, &route, PAST_A_FOLD / ROUTE_ATTACHED);
        batch_send(batch, &route, GUESSES, true);
        batch_verify_as(batch, (int32_t)kind, batch->members[kind].sequence,
                        batch->members[kind].position);
        for (int32_t i = 0; i < batch->count; i++) {
            sequences[i] = batch->members[i].sequence;
            kept[i] = (i + 1 + (int32_t)kind) % (GUESSES + 1);
            batch->members[i].position += kept[i];
        }
        assert_ok(recurd_commit(sequences, kept, (size_t)batch->count));
        route_close(&route);
    }
    batch_verify(batch);
}

static recurd_sequence *fork_of(recurd_sequence *sequence, const char *id, void *stream)
{
    recurd_sequence *branch = NULL;
    assert_ok(
        recurd_fork(sequence, id, &RECURD_INIT(recurd_fork_options, .stream = stream), &branch));
    return branch;
}

static recurd_sequence *through_a_file(recurd_sequence *sequence, const char *id, void *stream)
{
    recurd_sequence *copy = NULL;
    void *file = NULL;
    size_t bytes = 0;
    assert_ok(recurd_export(sequence, &RECURD_INIT(recurd_export_options, .stream = stream), &file,
                            &bytes));
    assert_ok(recurd_import(rig.batch->model, id, file, bytes, 0, &copy));
    recurd_file_free(file);
    return copy;
}

/* An attachment lies where the rings would. */
static void checkpoint_with_cargo(recurd_sequence *sequence, void *stream)
{
    static char cargo[1 << 20];
    memset(cargo, 1, sizeof cargo);
    const recurd_blob blob =
        RECURD_INIT(recurd_blob, .name = "kv", .data = cargo, .bytes = sizeof cargo);
    assert_ok(recurd_checkpoint(sequence,
                                &RECURD_INIT(recurd_checkpoint_options, .attachments = &blob,
                                             .attachment_count = 1, .stream = stream),
                                NULL));
}

static void rewind_to(struct member *member, int32_t position)
{
    int64_t reached = -1;
    assert_ok(recurd_rewind(member->sequence, position, &reached));
    assert_int_equal(reached, position);
    member->position = position;
}

static void test_every_copy_of_a_state_holds_its_deferred_writes(void **state)
{
    (void)state;
    struct batch_fixture *batch = rig.batch;
    struct member *members = batch->members;
    const int64_t declared = 3;
    assert_ok(recurd_checkpoint(members[0].sequence,
                                &RECURD_INIT(recurd_checkpoint_options, .at = &declared), NULL));
    march(3);
    assert_ok(recurd_checkpoint(members[1].sequence, NULL, NULL));
    checkpoint_with_cargo(members[2].sequence, NULL);
    assert_ok(recurd_offload(members[3].sequence, "host"));
    assert_ok(recurd_offload(members[4].sequence, "disk"));
    batch_replace(&members[5], through_a_file(members[5].sequence, "of-a-slot", NULL));
    assert_ok(recurd_checkpoint(members[6].sequence, NULL, NULL));
    batch_replace(&members[6], through_a_file(members[6].sequence, "of-an-image", NULL));
    recurd_sequence *branch = fork_of(members[7].sequence, "branch", NULL);
    batch_send_alone(batch, 8, 1);
    batch_send_alone(batch, 9, 40);
    march(2);

    batch_verify_as(batch, 7, branch, 3);
    recurd_sequence_release(branch);
    for (int32_t i = 0; i < 3; i++)
        rewind_to(&members[i], 3);
    march(1);
    batch_verify(batch);
}

static void test_saves_and_a_clean_stop_hold_the_deferred_writes(void **state)
{
    (void)state;
    struct batch_fixture *batch = rig.batch;
    struct daemon *daemon = &rig.session->daemon;
    march(3);
    for (int32_t i = 0; i < batch->count; i++)
        assert_ok(recurd_save(batch->members[i].sequence, NULL, NULL));
    daemon_kill(daemon);
    daemon_restart(daemon, OPTIONS(DAEMON_OPTIONS));
    batch_reopen(batch);
    march(2);

    /* The files have no rings in them, so a daemon without any reads them too. */
    kill(daemon->process.pid, SIGTERM);
    assert_int_equal(process_wait(&daemon->process), 0);
    daemon_restart(daemon, OPTIONS(DAEMON_OPTIONS, "--defer-writes=no"));
    batch_reopen(batch);
    batch->defers = false;
    march(1);
    batch_verify(batch);
}

static void test_a_state_that_is_replaced_leaves_no_writes_behind(void **state)
{
    (void)state;
    struct batch_fixture *batch = rig.batch;
    struct member *members = batch->members;
    march(3);
    rewind_to(&members[0], 0);
    recurd_sequence *successor = NULL;
    assert_ok(recurd_delete(rig.session->client, "member-1"));
    assert_ok(recurd_open(batch->model, "successor", 0, &successor));
    batch_replace(&members[1], successor);
    members[1].position = 0;

    /* The same state again, but from a fork, so that its own ring is still full. */
    recurd_sequence *twin = fork_of(members[2].sequence, "twin", NULL);
    const struct op_shape *shape = &batch->shape;
    for (size_t layer = 0; layer < BATCH_LAYERS; layer++) {
        float *same = session_state(twin, shape, layer);
        const recurd_tensor given =
            RECURD_INIT(recurd_tensor, .rank = 3, .data = same,
                        .shape = {shape->value_heads, shape->key_dim, shape->value_dim});
        assert_ok(recurd_set_state(members[2].sequence, layer, 0, &given, -1));
        free(same);
    }
    recurd_sequence_release(twin);
    march(1);
    batch_verify(batch);
}

/* A graph that takes `tokens` in every layer; as a draft and its commit, if there are counts. */
struct replay {
    struct route *route;
    struct drill drills[BATCH_LAYERS];
    struct device_graph *graphs[2]; /* the second commits */
    int32_t *kept;
};

static void lease_all(struct route *route, int32_t **slots)
{
    int32_t leased[BATCH_MOST_MEMBERS];
    for (int32_t i = 0; i < rig.batch->count; i++)
        assert_ok(recurd_lease(route->attachment, rig.batch->members[i].sequence, &leased[i]));
    *slots = route_put(route, leased, sizeof leased);
    route_sync(route);
}

static struct device_graph *capture_launches(const struct route *route,
                                             const recurd_launch_args *args)
{
    struct device_graph *graph = NULL;
    struct error error;
    route_sync(route);
    assert_device(device_graph_begin(route->stream, &error), error);
    for (size_t layer = 0; layer < BATCH_LAYERS; layer++)
        assert_ok(recurd_launch(route->attachment, &args[layer]));
    assert_device(device_graph_end(route->stream, &graph, &error), error);
    return graph;
}

static void capture(struct replay *self, struct route *route, const int32_t *slots, int32_t tokens)
{
    recurd_launch_args args[BATCH_LAYERS];
    *self = (struct replay){.route = route};
    for (size_t layer = 0; layer < BATCH_LAYERS; layer++) {
        struct drill *drill = &self->drills[layer];
        drill_begin(drill, rig.batch, layer, tokens);
        route_stage(route, &drill->call);
        args[layer] = route_launch_args(route, &drill->call.args);
        args[layer].slots = slots;
        args[layer].cu_seqlens = route_put(route, drill->cu_seqlens, sizeof drill->cu_seqlens);
        args[layer].longest = tokens;
        args[layer].draft = tokens > 1;
    }
    self->graphs[0] = capture_launches(route, args);
    if (tokens == 1)
        return;
    recurd_advance_report report = {.size = sizeof report};
    self->kept = route_put(route, NULL, BATCH_MOST_MEMBERS * sizeof *self->kept);
    for (size_t layer = 0; layer < BATCH_LAYERS; layer++) {
        args[layer].draft = false;
        args[layer].kept = self->kept;
        args[layer].output = NULL;
        args[layer].output_bytes = 0;
        args[layer].report = &report;
    }
    self->graphs[1] = capture_launches(route, args);
    if (rig.batch->defers && !rig.lacks_workspace)
        assert_string_equal(report.kernel, "recurrent+ring");
}

static void replay(struct replay *self)
{
    const struct op_descriptor *op = op_describe(rig.batch->shape.kind);
    struct error error;
    for (struct drill *drill = self->drills; drill < self->drills + BATCH_LAYERS; drill++) {
        const recurd_tensor *staged = drill->call.inputs;
        drill_gather(drill, rig.batch);
        for (size_t i = 0; i < op->tensor_count; i++) {
            const struct tensor *input = &drill->chunk.call.inputs[op->tensors[i].input];
            if (input->rank > 0)
                route_copy(self->route, (void *)staged++->data, input->data, tensor_bytes(input));
        }
    }
    assert_device(device_graph_launch(self->graphs[0], self->route->stream, &error), error);
    for (struct drill *drill = self->drills; drill < self->drills + BATCH_LAYERS; drill++) {
        route_copy(self->route, drill->chunk.output, drill->call.args.output,
                   drill->call.args.output_bytes);
        route_sync(self->route);
        drill_scatter(drill, rig.batch);
    }
    for (int32_t i = 0; !self->kept && i < rig.batch->count; i++)
        rig.batch->members[i].position++;
}

static void commit(struct replay *self, int32_t round)
{
    int32_t kept[BATCH_MOST_MEMBERS] = {0};
    struct error error;
    for (int32_t i = 0; i < rig.batch->count; i++) {
        kept[i] = (i + round) % (GUESSES + 1);
        rig.batch->members[i].position += kept[i];
    }
    route_copy(self->route, self->kept, kept, sizeof kept);
    assert_device(device_graph_launch(self->graphs[1], self->route->stream, &error), error);
    route_sync(self->route);
}

static void discard(struct replay *self)
{
    for (size_t i = 0; i < 2 && self->graphs[i]; i++)
        device_graph_destroy(self->graphs[i]);
    for (size_t layer = 0; layer < BATCH_LAYERS; layer++)
        chunk_free(&self->drills[layer].chunk);
}

static void test_a_graph_defers_and_its_holder_copies_whole_states(void **state)
{
    (void)state;
    struct batch_fixture *batch = rig.batch;
    struct member *members = batch->members;
    struct route route = open_route(ROUTE_ATTACHED);
    void *stream = route_stream(&route);
    struct replay steps;
    int32_t *slots = NULL;
    march(2);
    lease_all(&route, &slots);
    capture(&steps, &route, slots, 1);
    for (int32_t step = 2; step < PAST_A_FOLD; step++)
        replay(&steps);

    recurd_sequence *copies[] = {fork_of(members[0].sequence, "branch", stream),
                                 through_a_file(members[1].sequence, "imported", stream)};
    checkpoint_with_cargo(members[2].sequence, stream);
    assert_ok(recurd_save(members[3].sequence,
                          &RECURD_INIT(recurd_checkpoint_options, .stream = stream), NULL));
    replay(&steps);
    discard(&steps);
    route_close(&route);

    for (int32_t i = 0; i < 2; i++) {
        batch_verify_as(batch, i, copies[i], PAST_A_FOLD);
        recurd_sequence_release(copies[i]);
        rewind_to(&members[2 + i], PAST_A_FOLD);
    }
    assert_ok(recurd_offload(members[3].sequence, "disk"));
    march(1);
    batch_verify(batch);
}

static void draft_in_graphs(struct route *route, int32_t rounds)
{
    struct batch_fixture *batch = rig.batch;
    struct replay drafts;
    int32_t *slots = NULL;
    march(1);
    lease_all(route, &slots);
    capture(&drafts, route, slots, GUESSES);
    for (int32_t round = 0; round < rounds; round++) {
        replay(&drafts);
        commit(&drafts, round);
    }

    /* A copy has what was committed, and the draft can still be. */
    replay(&drafts);
    const int32_t position = batch->members[1].position;
    recurd_sequence *branch = fork_of(batch->members[1].sequence, "branch", route_stream(route));
    commit(&drafts, 1);
    discard(&drafts);
    route_close(route);
    batch_verify_as(batch, 1, branch, position);
    recurd_sequence_release(branch);
    batch_verify(batch);
}

static void test_graphs_draft_into_the_rings_and_commit_there(void **state)
{
    (void)state;
    struct route route = open_route(ROUTE_ATTACHED);
    draft_in_graphs(&route, 6);
}

static void test_a_deferred_draft_is_committed_without_a_workspace(void **state)
{
    (void)state;
    struct route route = open_route(ROUTE_ATTACHED);
    assert_ok(recurd_detach(route.attachment, route_stream(&route)));
    assert_ok(recurd_attach(rig.batch->model,
                            &RECURD_INIT(recurd_attach_options, .workspace_bytes = -1),
                            &route.attachment));
    rig.lacks_workspace = true;
    draft_in_graphs(&route, 1);
}

/* What the members take on the device once they have all been advanced. */
static int64_t footprint(bool deterministic, bool may_defer)
{
    struct session *session = session_start(
        OPTIONS("--device-memory", "1G", may_defer ? "--defer-writes" : "--defer-writes=no"));
    struct batch_fixture *batch = batch_open(session, deterministic);
    batch->defers &= may_defer;
    batch_advance(batch, &rig.inline_route, 1);
    const recurd_daemon_info info = session_info(session);
    assert_int_equal(info.overhead_bytes + info.slot_bytes + info.free_bytes, info.budget_bytes);
    batch_close(batch);
    session_stop(session);
    return info.slot_bytes;
}

static void test_only_slots_that_may_defer_pay_for_rings(void **state)
{
    (void)state;
    const int64_t bare = footprint(false, false);
    assert_int_equal(footprint(true, false), bare);
    assert_int_equal(footprint(false, true) > bare, rig.batch->defers);
}

#define WITH_A_BATCH(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        WITH_A_BATCH(test_steps_and_drafts_are_deferred_on_each_route_to_the_daemon),
        WITH_A_BATCH(test_every_copy_of_a_state_holds_its_deferred_writes),
        WITH_A_BATCH(test_saves_and_a_clean_stop_hold_the_deferred_writes),
        WITH_A_BATCH(test_a_state_that_is_replaced_leaves_no_writes_behind),
        WITH_A_BATCH(test_a_graph_defers_and_its_holder_copies_whole_states),
        WITH_A_BATCH(test_graphs_draft_into_the_rings_and_commit_there),
        WITH_A_BATCH(test_a_deferred_draft_is_committed_without_a_workspace),
        WITH_A_BATCH(test_only_slots_that_may_defer_pay_for_rings),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
