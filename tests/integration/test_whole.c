/* The commands on whole sequences, as they are on the wire: their repeats, and their parcels. */
#include "protocol/base/limits.h"
#include "tests/support/peer.h"
#include "tests/support/session.h"

#include <stdlib.h>

static const struct op_shape *const shape = &session_small_shape;
static const int32_t ids[] = {5, 6, 7, 8};

/* A sequence at position 3, with a checkpoint of ids there. */
struct scene {
    struct session *session;
    struct peer peer;
    struct chunk chunk;
    recurd_model *model;
    recurd_sequence *sequence;
    struct claim claim;
};

static int set_scene(void **state)
{
    struct scene *scene = calloc(1, sizeof *scene);
    scene->session = session_start(OPTIONS(ON_CPU, "--host-buffer-memory", "1M"));
    scene->peer = peer_connect(scene->session->daemon.url);
    scene->chunk = chunk_usual(shape, RECURD_F32, 8, 1);
    scene->model = session_define(scene->session->client, shape, 1);
    scene->sequence = session_open_in(scene->session, scene->model, "trunk");
    assert_ok(chunk_advance(&scene->chunk, scene->sequence, (struct span){0, 3}));
    assert_ok(recurd_checkpoint(
        scene->sequence, &RECURD_INIT(recurd_checkpoint_options, .tokens = ids, .token_count = 3),
        NULL));
    const struct open_request open = {recurd_model_name(scene->model), .id = "trunk"};
    assert_int_equal(peer_ask(&scene->peer, COMMAND_OPEN, &open), RECURD_OK);
    scene->claim =
        (struct claim){"trunk", ((const struct open_reply *)scene->peer.body)->epoch, {true, 1}};
    *state = scene;
    return 0;
}

static int clear_scene(void **state)
{
    struct scene *scene = *state;
    peer_close(&scene->peer);
    chunk_free(&scene->chunk);
    recurd_model_release(scene->model);
    session_stop(scene->session);
    free(scene);
    return 0;
}

/* The request leaves `id` at position 3. Its repeat must not undo the token that follows. */
static void assert_applied_once(struct scene *scene, enum command command, const void *body,
                                const char *id)
{
    assert_refused(&scene->peer, peer_ask(&scene->peer, command, body), RECURD_OK, "");
    recurd_sequence *sequence = session_open_in(scene->session, scene->model, id);
    assert_ok(chunk_advance(&scene->chunk, sequence, (struct span){3, 1}));

    struct peer other = peer_connect(scene->session->daemon.url);
    assert_refused(&other, peer_ask(&other, command, body), RECURD_OK, "");
    assert_int_equal(other.reply.length, scene->peer.reply.length);
    assert_memory_equal(other.reply.data, scene->peer.reply.data, other.reply.length);
    chunk_verify(&scene->chunk, (struct span){0, 4}, sequence, 0);
    peer_close(&other);
}

static void test_a_fork_a_lookup_an_import_and_a_rewind_are_applied_once(void **state)
{
    struct scene *scene = *state;
    const char *model = recurd_model_name(scene->model);
    void *file = NULL;
    size_t bytes = 0;
    assert_ok(recurd_export(scene->sequence, NULL, &file, &bytes));
    struct fork_request fork = {scene->claim, .id = "branch"};
    assert_applied_once(scene, COMMAND_FORK, &fork, "branch");
    fork.sequence.tag++;
    assert_refused(&scene->peer, peer_ask(&scene->peer, COMMAND_FORK, &fork), RECURD_CONFLICT,
                   "branch");
    assert_applied_once(scene, COMMAND_LOOKUP,
                        &(struct lookup_request){model, .tokens = {ids, sizeof ids}, .id = "found"},
                        "found");
    assert_applied_once(scene, COMMAND_IMPORT,
                        &(struct import_request){model, .id = "moved", .file = {{file, bytes}}},
                        "moved");
    assert_applied_once(scene, COMMAND_REWIND, &(struct rewind_request){scene->claim, 3}, "trunk");
    recurd_file_free(file);
}

static void test_a_late_repeat_of_a_replacement_is_stale(void **state)
{
    struct scene *scene = *state;
    const struct lookup_request lookup = {recurd_model_name(scene->model), .id = "trunk",
                                          .replaces = scene->claim.epoch};
    assert_int_equal(peer_ask(&scene->peer, COMMAND_LOOKUP, &lookup), RECURD_OK);
    assert_ok(recurd_refresh(scene->sequence));
    assert_ok(recurd_rewind(scene->sequence, 0, NULL));
    assert_refused(&scene->peer, peer_ask(&scene->peer, COMMAND_LOOKUP, &lookup), RECURD_STALE,
                   "trunk");
}

static void test_a_commit_is_applied_once_and_a_late_checkpoint_is_stale(void **state)
{
    struct scene *scene = *state;
    struct chunk_call call;
    chunk_prepare(&call, &scene->chunk, scene->sequence, (struct span){3, 4});
    call.args.draft = true;
    assert_ok(recurd_advance(&call.args));
    struct commit_entry entry = {scene->claim, 0};
    const struct commit_request commit = {{&entry, 1}};
    assert_refused(&scene->peer, peer_ask(&scene->peer, COMMAND_COMMIT, &commit), RECURD_STALE, "");
    entry.sequence.changes.value++;
    assert_applied_once(scene, COMMAND_COMMIT, &commit, "trunk");
    assert_refused(
        &scene->peer,
        peer_ask(&scene->peer, COMMAND_CHECKPOINT, &(struct checkpoint_request){scene->claim}),
        RECURD_STALE, "trunk");
}

static void test_a_parcel_is_whole_before_it_is_used_and_has_one_owner(void **state)
{
    static const char piece[LIMIT_PIECE_BYTES + 1] = "abcdefgh";
    struct scene *scene = *state;
    struct peer *peer = &scene->peer;
    struct peer other = peer_connect(scene->session->daemon.url);
    const struct attachment_spec spec = {"note", "U8", {&(int64_t){8}, 1}};
    const struct checkpoint_request checkpoint = {
        scene->claim, .cargo = {.attachments = {&spec, 1}, .payload = {.parcel = 7}}};
#define UPLOAD(...) peer_ask(peer, COMMAND_UPLOAD, &(struct upload_request){__VA_ARGS__})
    assert_refused(peer, UPLOAD(7, 8, 4, {piece + 4, 4}), RECURD_NOT_FOUND, "no parcel 7");
    assert_refused(peer, UPLOAD(7, 2 << 20, 0, {piece, 4}), RECURD_FULL, "--host-buffer-memory");
    assert_refused(peer, UPLOAD(7, 1 << 20, 0, {piece, sizeof piece}), RECURD_TOO_LARGE, "pieces");
    assert_refused(peer, UPLOAD(7, 8, 0, {piece, 4}), RECURD_OK, "");
    assert_refused(peer, UPLOAD(7, 8, 5, {piece + 5, 3}), RECURD_INVALID, "starts at 4");
    assert_refused(peer, UPLOAD(7, 8, 4, {piece + 4, 5}), RECURD_INVALID, "past");
    assert_refused(peer, peer_ask(peer, COMMAND_DOWNLOAD, &(struct download_request){7, 0, 8}),
                   RECURD_INVALID, "past");
    assert_refused(peer, peer_ask(peer, COMMAND_CHECKPOINT, &checkpoint), RECURD_INVALID,
                   "only 4 of");
    assert_refused(peer, UPLOAD(7, 8, 4, {piece + 4, 4}), RECURD_OK, "");
    assert_refused(&other, peer_ask(&other, COMMAND_CHECKPOINT, &checkpoint), RECURD_NOT_FOUND,
                   "no parcel 7");
    assert_refused(peer, peer_ask(peer, COMMAND_CHECKPOINT, &checkpoint), RECURD_OK, "");

    recurd_cargo *cargo = NULL;
    assert_ok(recurd_get_cargo(scene->sequence, -1, 0, &cargo));
    assert_true(cargo->position == 3 && cargo->attachment_count == 1);
    assert_memory_equal(cargo->attachments[0]->data, piece, 8);
    assert_memory_equal(cargo->tokens, ids, 3 * sizeof *ids);
    recurd_cargo_free(cargo);

    assert_refused(peer, UPLOAD(8, 1 << 20, 0, {piece, 4}), RECURD_OK, "");
    assert_refused(peer, UPLOAD(9, 1, 0, {piece, 1}), RECURD_FULL, "1 others");
    assert_int_equal(peer_ask(peer, COMMAND_DISCARD, &(struct discard_request){8}), RECURD_OK);
    assert_refused(peer, UPLOAD(9, 1, 0, {piece, 1}), RECURD_OK, "");
    peer_close(&other);
}

static bool has_room_for_a_parcel(struct session *session)
{
    struct peer peer = peer_connect(session->daemon.url);
    const recurd_status status =
        peer_ask(&peer, COMMAND_UPLOAD, &(struct upload_request){1, 1 << 20, 0, {"x", 1}});
    peer_close(&peer);
    return status == RECURD_OK;
}

static void test_a_parcel_that_its_caller_left_behind_expires(void **state)
{
    (void)state;
    struct session *session =
        session_start(OPTIONS(ON_CPU, "--host-buffer-memory", "1M", "--reply-timeout", "200ms"));
    assert_true(has_room_for_a_parcel(session));
    session_await(session, has_room_for_a_parcel, "the parcel to expire");
    session_stop(session);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_scene, clear_scene)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_a_fork_a_lookup_an_import_and_a_rewind_are_applied_once),
        TEST(test_a_late_repeat_of_a_replacement_is_stale),
        TEST(test_a_commit_is_applied_once_and_a_late_checkpoint_is_stale),
        TEST(test_a_parcel_is_whole_before_it_is_used_and_has_one_owner),
        cmocka_unit_test(test_a_parcel_that_its_caller_left_behind_expires),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
