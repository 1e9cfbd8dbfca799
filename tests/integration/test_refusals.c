/*
 * Bad requests, sent past librecurd's own checks. Each gets an error that names its cause, and
 * afterwards the sequence that it named and its neighbour go on as if it had never come.
 */
#include "protocol/base/limits.h"
#include "tests/support/peer.h"
#include "tests/support/session.h"

#include <math.h>
#include <stdlib.h>

enum {
    MAX_MESSAGE_BYTES = 1 << 20,
    PROMPT = 10,
    TOKENS = 14
};

struct scene {
    struct peer peer;
    recurd_model *model;
    struct chunk chunk;
    recurd_sequence *sequences[2];
    struct peer_advance good[2]; /* the next tokens of each */
};

static struct session *shared;

static int start_daemon(void **state)
{
    (void)state;
    shared = session_start(OPTIONS("--max-message-size", "1M"));
    return 0;
}

static int stop_daemon(void **state)
{
    (void)state;
    session_stop(shared);
    return 0;
}

static int set_up(void **state)
{
    struct scene *scene = test_calloc(1, sizeof *scene);
    *state = scene;
    scene->peer = peer_connect(shared->daemon.url);
    scene->model = session_define(shared->client, &session_small_shape, 1);
    scene->chunk = chunk_usual(&session_small_shape, RECURD_F32, TOKENS, 1);
    for (size_t i = 0; i < 2; i++) {
        scene->sequences[i] = session_open(shared, &session_small_shape, 1, NULL);
        assert_ok(chunk_advance(&scene->chunk, scene->sequences[i], (struct span){0, PROMPT}));
        peer_prepare(&scene->good[i], &scene->peer, scene->model,
                     recurd_sequence_id(scene->sequences[i]), &scene->chunk,
                     (struct span){PROMPT, TOKENS - PROMPT});
    }
    return 0;
}

static int verify_nothing_changed(void **state)
{
    struct scene *scene = *state;
    for (size_t i = 0; i < 2; i++) {
        assert_ok(chunk_advance(&scene->chunk, scene->sequences[i],
                                (struct span){PROMPT, TOKENS - PROMPT}));
        chunk_verify(&scene->chunk, (struct span){0, TOKENS}, scene->sequences[i], 0);
    }
    chunk_free(&scene->chunk);
    recurd_model_release(scene->model);
    peer_close(&scene->peer);
    test_free(scene);
    return 0;
}

/* The neighbour's advance is good and comes first, so it shows a request that was half applied. */
static recurd_status ask(struct scene *scene)
{
    const struct advance_entry entries[] = {scene->good[0].entry, scene->good[1].entry};
    return peer_ask_advance(&scene->peer, entries, COUNT(entries));
}

/* Spoils the second advance with `edit`, expects the refusal, and puts it back. */
#define assert_spoilt(scene, edit, status, cause)                                                  \
    do {                                                                                           \
        struct peer_advance *const bad = &(scene)->good[1];                                        \
        const struct peer_advance kept = *bad;                                                     \
        (edit);                                                                                    \
        assert_refused(&(scene)->peer, ask(scene), status, cause);                                 \
        *bad = kept;                                                                               \
    } while (0)

static void test_wrong_shapes_and_types(void **state)
{
    struct scene *scene = *state;
    assert_spoilt(scene, bad->inputs[OP_V].shape[1] = 1, RECURD_INVALID,
                  "v has 1 value heads, but the layer has 2");
    assert_spoilt(scene, bad->inputs[OP_K].shape[2] = 16, RECURD_INVALID,
                  "k has 16 key channels, but the layer has 32");
    assert_spoilt(scene, bad->inputs[OP_G].shape[0] = 3, RECURD_INVALID,
                  "g has 3 tokens, but q has 4");
    assert_spoilt(scene, bad->inputs[OP_BETA].rank = 1, RECURD_INVALID, "must have 2 axes");
    assert_spoilt(scene, bad->inputs[OP_K].dtype = RECURD_BF16, RECURD_INVALID,
                  "k is bf16, but must have the type of q, fp32");
    assert_spoilt(scene, bad->entry.inputs.count = 2, RECURD_INVALID, "needs v");
    assert_spoilt(scene, bad->names[OP_BETA] = "g", RECURD_INVALID, "g is given twice");
}

static void test_unknown_names(void **state)
{
    struct scene *scene = *state;
    const struct wire_list option = {&(double){1}, 1, (const char *const[]){"use_l2norm"}};
    assert_spoilt(scene, bad->entry.model = "nobody", RECURD_NOT_FOUND, "no model \"nobody\"");
    assert_spoilt(scene, bad->claim.id = "nobody", RECURD_NOT_FOUND, "no sequence \"nobody\"");
    assert_spoilt(scene, bad->claim.id = NULL, RECURD_INVALID, "has no id");
    assert_spoilt(scene, bad->entry.layer = 1, RECURD_INVALID, "no layer 1");
    assert_spoilt(scene, bad->names[OP_G] = "gk", RECURD_INVALID,
                  "no tensor \"gk\"; the choices are q, k, v, g, beta");
    assert_spoilt(scene, bad->entry.options = option, RECURD_INVALID, "no option \"use_l2norm\"");
    assert_spoilt(scene, bad->entry.kernel = "fast", RECURD_INVALID, "no kernel \"fast\"");
    assert_spoilt(scene, bad->entry.context_parallel = "yes", RECURD_INVALID, "auto, on or off");

    const struct layer_definition layer = {"attention", 1, 1, 8, 8, {0}};
    const struct model_definition definition = {"new", NULL, .layers = {&layer, 1, NULL}};
    assert_refused(&scene->peer, peer_ask(&scene->peer, COMMAND_DEFINE, &definition),
                   RECURD_INVALID, "layer 0: there is no operator \"attention\"");
    assert_refused(&scene->peer, peer_ask(&scene->peer, COMMAND_HELLO, &(struct hello_request){0}),
                   RECURD_UNSUPPORTED, "version 0");
}

static void test_a_sequence_of_another_model(void **state)
{
    struct scene *scene = *state;
    recurd_model *other = session_define(shared->client, &session_small_shape, 2);
    assert_spoilt(scene, bad->entry.model = recurd_model_name(other), RECURD_CONFLICT,
                  "belongs to model");
    recurd_model_release(other);
}

static void test_lengths_that_do_not_add_up(void **state)
{
    struct scene *scene = *state;
    struct peer_advance *good = &scene->good[1];
    const struct claim twice[] = {good->claim, good->claim};
    good->entry.sequences = (struct wire_list){twice, 2, NULL};
    assert_spoilt(scene, bad->entry.sequences.count = 0, RECURD_INVALID, "at least one sequence");
    assert_refused(&scene->peer, ask(scene), RECURD_INVALID, "2 sequences need cu_seqlens");

    static const struct {
        int32_t cu_seqlens[3];
        const char *cause;
    } cases[] = {
        {{1, 2, 4}, "starts at 1"},
        {{0, 5, 4}, "falls from 5 to 4"},
        {{0, 2, 5}, "ends at 5"},
        {{0, -1, 4}, "a negative integer"},
        {{0, 2, 4}, "in one advance twice"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        good->entry.cu_seqlens = (struct wire_list){cases[i].cu_seqlens, 3, NULL};
        assert_refused(&scene->peer, ask(scene), RECURD_INVALID, cases[i].cause);
    }
}

static void test_a_stale_position(void **state)
{
    struct scene *scene = *state;
    const char *where = "is at position 10 after 1 changes";
    assert_spoilt(scene, bad->claim.changes.value = 0, RECURD_STALE, where);
    assert_spoilt(scene, bad->claim.changes.value = 2, RECURD_STALE, where);
    assert_spoilt(scene, (bad->claim.position = (struct wire_optional){true, 9}), RECURD_STALE,
                  where);
    assert_spoilt(scene, bad->claim.chained = true, RECURD_STALE, "one of its own");
    assert_spoilt(scene, bad->claim.epoch ^= 2, RECURD_STALE, "another epoch");
    assert_spoilt(scene, bad->claim.changes.present = false, RECURD_INVALID, "needs the epoch");
}

static void test_non_finite_inputs(void **state)
{
    struct scene *scene = *state;
    float values[2 * 32 * 16] = {[2 * 16 + 16 + 5] = NAN};
    const float gates[4 * 2] = {[7] = -INFINITY};
    const struct wire_list scale = {&(double){1e300}, 1, (const char *const[]){"scale"}};
    assert_spoilt(scene, bad->inputs[OP_V].data = values, RECURD_NON_FINITE, "v[1, 1, 5] is NaN");
    assert_contains(scene->peer.error.message, recurd_sequence_id(scene->sequences[1]));
    assert_spoilt(scene, bad->inputs[OP_G].data = gates, RECURD_NON_FINITE, "g[3, 1] is infinite");
    assert_spoilt(scene, bad->entry.options = scale, RECURD_INVALID, "scale is 1e+300");

    const recurd_tensor given = {sizeof given, NULL, RECURD_F32, 3, {2, 32, 16}, .data = values};
    assert_fails(recurd_set_state(scene->sequences[0], 0, 0, &given, 0), RECURD_NON_FINITE,
                 "state[0, 3, 5] is NaN");
}

static recurd_status ask_bytes(struct peer *peer, const char *data, size_t length)
{
    const bool sent = peer_send(peer, (struct bytes){(char *)data, length});
    return sent ? peer_receive(peer, COMMAND_PING) : RECURD_DISCONNECTED;
}

static void test_truncated_and_malformed_messages(void **state)
{
    struct scene *scene = *state;
    struct peer *peer = &scene->peer;
    struct bytes request = peer_encode_advance(&scene->good[0].entry, 1);
    for (size_t length = 0; length < request.length; length += 7)
        assert_refused(peer, ask_bytes(peer, request.data, length), RECURD_MALFORMED, "truncated");

    char *longer = test_calloc(1, request.length + 1);
    memcpy(longer, request.data, request.length);
    assert_refused(peer, ask_bytes(peer, longer, request.length + 1), RECURD_MALFORMED, "trailing");
    assert_refused(peer, ask_bytes(peer, "\xdd\xff\xff\xff\xff", 5), RECURD_MALFORMED, "truncated");
    assert_refused(peer, ask_bytes(peer, "\x90", 1), RECURD_MALFORMED, "is a msgpack map");
    assert_refused(peer,
                   ask_bytes(peer,
                             "\x81\xa7"
                             "command"
                             "\xa4"
                             "frob",
                             14),
                   RECURD_UNSUPPORTED, "no command \"frob\"");
    test_free(longer);
    free(request.data);
}

static void test_oversized_messages(void **state)
{
    struct scene *scene = *state;
    struct peer *peer = &scene->peer;
    assert_int_equal(peer_ask(peer, COMMAND_HELLO, &(struct hello_request){PROTOCOL_VERSION}),
                     RECURD_OK);
    assert_int_equal(((const struct hello_reply *)peer->body)->max_message_bytes,
                     MAX_MESSAGE_BYTES);

    char *zeros = test_calloc(3, MAX_MESSAGE_BYTES);
    assert_refused(peer, ask_bytes(peer, zeros, MAX_MESSAGE_BYTES + 1), RECURD_TOO_LARGE,
                   "the limit is 1048576");
    assert_int_equal(peer_ask(peer, COMMAND_PING, NULL), RECURD_OK);
    assert_int_equal(ask_bytes(peer, zeros, 3 * (size_t)MAX_MESSAGE_BYTES), RECURD_DISCONNECTED);
    test_free(zeros);
}

static void test_a_token_or_a_state_too_large_for_the_limits(void **state)
{
    (void)state;
    const struct op_shape vast = {OP_GATED_DELTA_RULE, 8, 8, 256, 256};
    recurd_sequence *sequence = session_open(shared, &vast, 1, NULL);
    float *values = test_calloc(1, session_state_bytes(&vast));
    const recurd_tensor given = {sizeof given, NULL, RECURD_F32, 3, {8, 256, 256}, .data = values};
    assert_fails(recurd_get_state(sequence, 0, 0, values, SIZE_MAX), RECURD_TOO_LARGE,
                 "--max-message-size");
    assert_fails(recurd_set_state(sequence, 0, 0, &given, 0), RECURD_TOO_LARGE,
                 "--max-message-size");
    test_free(values);

    const struct op_shape broad = {OP_GATED_DELTA_RULE, 512, 512, 256, 1};
    struct chunk chunk = chunk_usual(&broad, RECURD_F32, 2, 2);
    assert_fails(chunk_advance(&chunk, session_open(shared, &broad, 1, NULL), (struct span){0, 2}),
                 RECURD_TOO_LARGE, "--max-message-size");
    chunk_free(&chunk);
}

#define refusal(test) cmocka_unit_test_setup_teardown(test, set_up, verify_nothing_changed)

int main(void)
{
    const struct CMUnitTest tests[] = {
        refusal(test_wrong_shapes_and_types),
        refusal(test_unknown_names),
        refusal(test_a_sequence_of_another_model),
        refusal(test_lengths_that_do_not_add_up),
        refusal(test_a_stale_position),
        refusal(test_non_finite_inputs),
        refusal(test_truncated_and_malformed_messages),
        refusal(test_oversized_messages),
        refusal(test_a_token_or_a_state_too_large_for_the_limits),
    };
    return cmocka_run_group_tests(tests, start_daemon, stop_daemon);
}
