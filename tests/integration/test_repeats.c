/* A request is applied at most once, however often and over whatever connection it comes. */
#include "cache/objects/sequence.h"
#include "tests/support/peer.h"
#include "tests/support/session.h"

#include <stdlib.h>

static const struct op_shape *const small = &session_small_shape;

struct scene {
    struct peer peer;
    struct chunk chunk;
    recurd_sequence *sequence;
    struct bytes request; /* the sequence's first, with all of the chunk */
    struct peer_advance advance;
    recurd_model *model;
};

static void set_scene(struct scene *scene, struct session *session, int32_t tokens)
{
    scene->peer = peer_connect(session->daemon.url);
    scene->chunk = chunk_usual(small, RECURD_F32, tokens, 1);
    scene->sequence = session_open(session, small, 1, NULL);
    scene->model = session_define(session->client, small, 1);
    peer_prepare(&scene->advance, &scene->peer, scene->model, recurd_sequence_id(scene->sequence),
                 &scene->chunk, (struct span){0, tokens});
    scene->request = peer_encode_advance(&scene->advance.entry, 1);
}

static void clear_scene(struct scene *scene)
{
    peer_close(&scene->peer);
    chunk_free(&scene->chunk);
    recurd_model_release(scene->model);
    free(scene->request.data);
}

static recurd_status repeat(struct peer *peer, struct bytes request)
{
    assert_true(peer_send(peer, request));
    return peer_receive(peer, COMMAND_ADVANCE);
}

static void keep_output(struct scene *scene)
{
    const struct tensor *output = ((const struct advance_reply *)scene->peer.body)->outputs.items;
    memcpy(scene->chunk.output, output->data, tensor_bytes(output));
}

static void test_a_repeat_gets_the_first_reply_on_any_connection(void **state)
{
    struct session *session = *state;
    struct scene scene;
    set_scene(&scene, session, 3);
    assert_int_equal(repeat(&scene.peer, scene.request), RECURD_OK);
    keep_output(&scene);

    struct peer other = peer_connect(session->daemon.url);
    assert_int_equal(repeat(&other, scene.request), RECURD_OK);
    assert_int_equal(other.reply.length, scene.peer.reply.length);
    assert_memory_equal(other.reply.data, scene.peer.reply.data, other.reply.length);
    chunk_verify(&scene.chunk, (struct span){0, 3}, scene.sequence, 0);
    peer_close(&other);
    clear_scene(&scene);
}

static void test_a_repeat_of_a_long_prefill_waits_and_gets_the_position(void **state)
{
    struct scene scene;
    set_scene(&scene, *state, 4000);
    assert_true(peer_send(&scene.peer, scene.request));
    assert_int_equal(repeat(&scene.peer, scene.request), RECURD_OK);
    keep_output(&scene);

    assert_refused(&scene.peer, peer_receive(&scene.peer, COMMAND_ADVANCE), RECURD_ALREADY_APPLIED,
                   "too large to keep");
    const struct advance_result *result =
        ((const struct advance_reply *)scene.peer.body)->results.items;
    assert_int_equal(((const struct standing *)result->sequences.items)->position, 4000);
    chunk_verify(&scene.chunk, (struct span){0, 4000}, scene.sequence, 0);
    clear_scene(&scene);
}

static void test_an_old_repeat_is_answered_and_an_ancient_one_is_stale(void **state)
{
    struct scene scene;
    set_scene(&scene, *state, 1);
    for (int64_t change = 0; change < SEQUENCE_RECEIPTS; change++) {
        scene.advance.claim.changes.value = change;
        assert_int_equal(peer_ask_advance(&scene.peer, &scene.advance.entry, 1), RECURD_OK);
        assert_int_equal(repeat(&scene.peer, scene.request), RECURD_OK);
    }
    scene.advance.claim.changes.value++;
    assert_int_equal(peer_ask_advance(&scene.peer, &scene.advance.entry, 1), RECURD_OK);
    assert_refused(&scene.peer, repeat(&scene.peer, scene.request), RECURD_STALE, "at position 9");
    assert_int_equal(session_position(scene.sequence, 0), SEQUENCE_RECEIPTS + 1);
    clear_scene(&scene);
}

static void test_a_repeat_does_not_reach_a_sequence_made_anew(void **state)
{
    struct session *session = *state;
    struct scene scene;
    set_scene(&scene, session, 2);
    assert_int_equal(repeat(&scene.peer, scene.request), RECURD_OK);
    const char *id = recurd_sequence_id(scene.sequence);
    assert_ok(recurd_delete(session->client, id));
    recurd_sequence *anew = session_open(session, small, 1, id);

    assert_refused(&scene.peer, repeat(&scene.peer, scene.request), RECURD_STALE, "another epoch");
    const struct delete_request stale = {id, scene.advance.claim.epoch};
    assert_refused(&scene.peer, peer_ask(&scene.peer, COMMAND_DELETE, &stale), RECURD_STALE,
                   "another epoch");
    assert_int_equal(session_position(anew, 0), 0);
    clear_scene(&scene);
}

static void test_a_repeated_set_state_does_not_undo_what_followed(void **state)
{
    static const float zeros[2 * 32 * 16];
    struct scene scene;
    set_scene(&scene, *state, 5);
    const struct set_state_request set = {
        scene.advance.claim, .state = {RECURD_F32, 3, {2, 32, 16}, zeros}, .position = {true, 0}};
    assert_int_equal(peer_ask(&scene.peer, COMMAND_SET_STATE, &set), RECURD_OK);
    assert_ok(recurd_refresh(scene.sequence));
    assert_ok(chunk_advance(&scene.chunk, scene.sequence, (struct span){0, 5}));

    assert_int_equal(peer_ask(&scene.peer, COMMAND_SET_STATE, &set), RECURD_OK);
    chunk_verify(&scene.chunk, (struct span){0, 5}, scene.sequence, 0);
    clear_scene(&scene);
}

static void test_the_same_tokens_from_another_handle_are_no_repeat(void **state)
{
    struct chunk chunk = chunk_usual(small, RECURD_F32, 4, 2);
    recurd_sequence *first = session_open(*state, small, 1, "contested");
    recurd_sequence *second = session_open(*state, small, 1, "contested");
    assert_ok(chunk_advance(&chunk, first, (struct span){0, 2}));
    assert_fails(chunk_advance(&chunk, second, (struct span){0, 2}), RECURD_STALE, "at position 2");
    assert_ok(recurd_refresh(second));
    assert_ok(chunk_advance(&chunk, second, (struct span){2, 2}));
    chunk_verify(&chunk, (struct span){0, 4}, first, 0);
    chunk_free(&chunk);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_repeat_gets_the_first_reply_on_any_connection),
        cmocka_unit_test(test_a_repeat_of_a_long_prefill_waits_and_gets_the_position),
        cmocka_unit_test(test_an_old_repeat_is_answered_and_an_ancient_one_is_stale),
        cmocka_unit_test(test_a_repeat_does_not_reach_a_sequence_made_anew),
        cmocka_unit_test(test_a_repeated_set_state_does_not_undo_what_followed),
        cmocka_unit_test(test_the_same_tokens_from_another_handle_are_no_repeat),
    };
    return cmocka_run_group_tests(tests, session_set_up, session_tear_down);
}
