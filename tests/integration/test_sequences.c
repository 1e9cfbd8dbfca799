/* Models, sequences, their states, and the pool that they share. */
#include "protocol/base/dtype.h"
#include "protocol/base/limits.h"
#include "tests/support/chunk.h"
#include "tests/support/session.h"

#include <stdio.h>
#include <stdlib.h>

static const struct op_shape *const small = &session_small_shape;

static recurd_status define(recurd_client *client, const char *revision, int32_t value_dim,
                            float a_log)
{
    const recurd_tensor parameter = {sizeof parameter, "A_log", RECURD_F32, 1, {1}, .data = &a_log};
    const recurd_layer layer = RECURD_INIT(recurd_layer, .op = "gated_delta_rule", .key_heads = 1,
                                           .value_heads = 1, .key_dim = 8, .value_dim = value_dim,
                                           .parameters = &parameter, .parameter_count = 1);
    recurd_model *model = NULL;
    const recurd_status status =
        recurd_define(client,
                      &RECURD_INIT(recurd_model_definition, .name = "named", .revision = revision,
                                   .layers = &layer, .layer_count = 1),
                      &model);
    recurd_model_release(model);
    return status;
}

static void test_a_name_stands_for_one_model_until_it_is_undefined(void **state)
{
    recurd_client *client = ((struct session *)*state)->client;
    assert_ok(define(client, "r1", 4, 1));
    assert_ok(define(client, "r1", 4, 1));
    assert_fails(define(client, "r2", 4, 1), RECURD_CONFLICT, "its revision is \"r1\", not \"r2\"");
    assert_fails(define(client, "r1", 5, 1), RECURD_CONFLICT, "1/1 heads of 8 x 4");
    assert_fails(define(client, "r1", 4, 2), RECURD_CONFLICT, "other parameters");

    recurd_model *model = NULL;
    recurd_sequence *sequence = NULL;
    recurd_layer layer = {.size = sizeof layer};
    assert_ok(recurd_find_model(client, "named", &model));
    assert_ok(recurd_model_layer(model, 0, &layer));
    assert_string_equal(recurd_model_revision(model), "r1");
    assert_int_equal(layer.value_dim, 4);

    assert_ok(recurd_open(model, "user", 0, &sequence));
    recurd_sequence_release(sequence);
    assert_fails(recurd_undefine(client, "named"), RECURD_CONFLICT, "in use");
    assert_ok(recurd_delete(client, "user"));
    assert_ok(recurd_undefine(client, "named"));
    assert_fails(recurd_open(model, "user", 0, &sequence), RECURD_NOT_FOUND, "no model \"named\"");
    assert_ok(define(client, "r2", 4, 1));
    assert_fails(recurd_open(model, "user", 0, &sequence), RECURD_CONFLICT, "revision \"r2\"");
    recurd_model_release(model);
}

static void test_a_state_outlives_its_caller(void **state)
{
    struct session *session = *state;
    struct chunk chunk = chunk_usual(small, RECURD_F32, 30, 1);
    recurd_client *client = NULL;
    recurd_sequence *sequence = NULL;
    assert_ok(recurd_connect(session->daemon.url, NULL, &client));
    recurd_model *model = session_define(client, small, 1);
    assert_fails(recurd_open(model, "kept", RECURD_OPEN_EXISTING, &sequence), RECURD_NOT_FOUND,
                 "kept");
    assert_ok(recurd_open(model, "kept", RECURD_OPEN_NEW, &sequence));
    assert_ok(chunk_advance(&chunk, sequence, (struct span){0, 20}));
    recurd_sequence_release(sequence);
    assert_fails(recurd_open(model, "kept", RECURD_OPEN_NEW, &sequence), RECURD_CONFLICT, "exists");
    recurd_model_release(model);
    model = session_define(client, small, 3);
    assert_fails(recurd_open(model, "kept", 0, &sequence), RECURD_CONFLICT, "belongs to model");
    recurd_model_release(model);
    recurd_close(client);

    sequence = session_open(session, small, 1, "kept");
    assert_int_equal(recurd_position(sequence, 0), 20);
    assert_ok(chunk_advance(&chunk, sequence, (struct span){20, 10}));
    chunk_verify(&chunk, (struct span){0, 30}, sequence, 0);
    chunk_free(&chunk);
}

struct search {
    const char *id;
    recurd_sequence_info found; /* without its strings */
    int matches;
    int visits;
};

static bool visit(void *context, const recurd_sequence_info *info)
{
    struct search *search = context;
    search->visits++;
    if (strcmp(info->id, search->id) == 0) {
        search->found = *info;
        search->matches++;
    }
    return true;
}

static void test_any_text_is_an_id(void **state)
{
    struct session *session = *state;
    char longest[LIMIT_ID_BYTES + 2] = {0};
    for (size_t i = 0; i < LIMIT_ID_BYTES; i++)
        longest[i] = "\xc3\xa9"[i % 2];
    const char *const ids[] = {"../a/b", "a\nb\x1b[0m", "%s%n", " ", "\xf0\x9f\x92\xac", longest};
    for (size_t i = 0; i < COUNT(ids); i++) {
        struct search search = {.id = ids[i]};
        session_open(session, small, 1, ids[i]);
        assert_ok(recurd_list(session->client, NULL, visit, &search));
        assert_int_equal(search.matches, 1);
        assert_ok(recurd_delete(session->client, ids[i]));
        assert_fails(recurd_delete(session->client, ids[i]), RECURD_NOT_FOUND, "no sequence");
        assert_null(strpbrk(recurd_last_error(), "\n\x1b"));
    }

    recurd_model *model = session_define(session->client, small, 1);
    recurd_sequence *sequence = NULL;
    longest[LIMIT_ID_BYTES] = 'x';
    assert_fails(recurd_open(model, longest, 0, &sequence), RECURD_INVALID, "1 to 1024 bytes");
    assert_fails(recurd_open(model, "", 0, &sequence), RECURD_INVALID, "1 to 1024 bytes");
    assert_fails(recurd_open(model, "\xff", 0, &sequence), RECURD_INVALID, "not UTF-8");
    recurd_model_release(model);
}

static void test_a_listing_spans_pages_and_tells_what_is_whole(void **state)
{
    struct session *session = *state;
    recurd_sequence *last = NULL;
    for (int i = 0; i < LIMIT_LIST_PAGE + 10; i++)
        last = session_open(session, small, 2, NULL);
    recurd_model *model = session_define(session->client, small, 2);
    struct chunk chunk = chunk_usual(small, RECURD_F32, 5, 2);
    for (size_t layer = 0; layer < 2; layer++) {
        struct chunk_call call;
        chunk_prepare(&call, &chunk, last, (struct span){0, 5});
        call.args.layer = layer;
        assert_ok(recurd_advance(&call.args));

        struct search search = {.id = recurd_sequence_id(last)};
        assert_ok(recurd_list(session->client, recurd_model_name(model), visit, &search));
        assert_int_equal(search.visits, LIMIT_LIST_PAGE + 10);
        assert_int_equal(search.matches, 1);
        assert_int_equal(search.found.whole, layer == 1);
        assert_int_equal(search.found.position, layer == 1 ? 5 : 0);
    }
    recurd_model_release(model);
    chunk_free(&chunk);
}

static void verify_layouts(struct session *session, int32_t key_dim, int32_t value_dim)
{
    const struct op_shape shape = {OP_GATED_DELTA_RULE, 1, 2, key_dim, value_dim};
    recurd_sequence *sequence = session_open(session, &shape, 1, NULL);
    const size_t count = 2 * (size_t)key_dim * (size_t)value_dim;
    float k_first[128];
    float v_first[128];
    float got[128];
    uint16_t halves[128];
    for (int32_t i = 0; i < (int32_t)count; i++) {
        const int32_t head = i / (key_dim * value_dim);
        k_first[i] = (float)i;
        v_first[(head * value_dim + i % value_dim) * key_dim + i / value_dim % key_dim] = (float)i;
    }

    recurd_tensor given = {sizeof given,   NULL, RECURD_F32, 3, {2, key_dim, value_dim},
                           .data = k_first};
    assert_ok(recurd_set_state(sequence, 0, 0, &given, 479));
    assert_ok(recurd_get_state(sequence, 0, RECURD_STATE_V_FIRST, got, count));
    assert_memory_equal(got, v_first, count * sizeof(float));

    dtype_from_f32(RECURD_BF16, v_first, halves, count);
    given = (recurd_tensor){sizeof given,  NULL, RECURD_BF16, 3, {2, value_dim, key_dim},
                            .data = halves};
    assert_ok(recurd_set_state(sequence, 0, RECURD_STATE_V_FIRST, &given, -1));
    assert_ok(recurd_get_state(sequence, 0, 0, got, count));
    assert_memory_equal(got, k_first, count * sizeof(float));
    assert_int_equal(session_position(sequence, 0), 479);
    if (key_dim != value_dim)
        assert_fails(recurd_set_state(sequence, 0, 0, &given, -1), RECURD_INVALID, "K, V]");
}

static void test_a_state_goes_in_and_out_in_both_layouts(void **state)
{
    verify_layouts(*state, 6, 10);
    verify_layouts(*state, 8, 8);
}

static void test_a_state_moves_to_another_daemon_and_goes_on(void **state)
{
    struct session *other = session_start(NULL);
    struct chunk chunk = chunk_usual(small, RECURD_BF16, 150, 3);
    recurd_sequence *here = session_open(*state, small, 1, NULL);
    recurd_sequence *there = session_open(other, small, 1, NULL);
    assert_ok(chunk_advance(&chunk, here, (struct span){0, 100}));
    float *moved = session_state(here, small, 0);
    const recurd_tensor given = {sizeof given, NULL, RECURD_F32, 3, {2, 32, 16}, .data = moved};
    assert_ok(recurd_set_state(there, 0, 0, &given, recurd_position(here, 0)));
    free(moved);

    assert_ok(chunk_advance(&chunk, here, (struct span){100, 50}));
    assert_ok(chunk_advance(&chunk, there, (struct span){100, 50}));
    chunk_verify(&chunk, (struct span){0, 150}, there, 0);
    session_assert_same_state(here, there, small);
    chunk_free(&chunk);
    session_stop(other);
}

static void test_a_reused_slot_is_bit_equal_to_a_fresh_one(void **state)
{
    struct session *single = session_start(OPTIONS("--max-sequences", "1"));
    const struct synth_recipe runaway = {.seed = 4, .key_scale = 100, .value_scale = 1e30F};
    struct chunk huge = chunk_make(small, RECURD_F32, 100, &runaway, NULL);
    assert_fails(chunk_advance(&huge, session_open(single, small, 1, "old"), (struct span){0, 100}),
                 RECURD_POISONED, "old");
    recurd_model *model = session_define(single->client, small, 1);
    recurd_sequence *refused = NULL;
    assert_fails(recurd_open(model, "new", 0, &refused), RECURD_FULL, "--max-sequences");
    assert_ok(recurd_delete(single->client, "old"));

    struct chunk on_reused = chunk_usual(small, RECURD_F32, 1, 5);
    struct chunk on_fresh = chunk_usual(small, RECURD_F32, 1, 5);
    recurd_sequence *reused = session_open(single, small, 1, "new");
    recurd_sequence *fresh = session_open(*state, small, 1, NULL);
    assert_ok(chunk_advance(&on_reused, reused, (struct span){0, 1}));
    assert_ok(chunk_advance(&on_fresh, fresh, (struct span){0, 1}));
    assert_memory_equal(on_reused.output, on_fresh.output, tensor_bytes(&on_fresh.call.output));
    session_assert_same_state(reused, fresh, small);
    chunk_verify(&on_reused, (struct span){0, 1}, reused, 0);

    recurd_model_release(model);
    chunk_free(&huge);
    chunk_free(&on_reused);
    chunk_free(&on_fresh);
    session_stop(single);
}

/* Opens "fill-0", "fill-1", ... until the pool is full, and returns how many fit. */
static int fill(struct session *session, const struct op_shape *shape, size_t layers)
{
    recurd_model *model = session_define(session->client, shape, layers);
    recurd_status status = RECURD_OK;
    int count = -1;
    while (status == RECURD_OK) {
        char id[32];
        recurd_sequence *sequence = NULL;
        snprintf(id, sizeof id, "fill-%d", ++count);
        status = recurd_open(model, id, RECURD_OPEN_NEW, &sequence);
        recurd_sequence_release(sequence);
    }
    assert_fails(status, RECURD_FULL, "--device-memory");
    recurd_model_release(model);
    return count;
}

static void empty(struct session *session, int count)
{
    for (int i = 0; i < count; i++) {
        char id[32];
        snprintf(id, sizeof id, "fill-%d", i);
        assert_ok(recurd_delete(session->client, id));
    }
}

static void test_a_full_pool_drops_nothing_and_leaks_nothing(void **state)
{
    (void)state;
    const struct op_shape shape = {OP_GATED_DELTA_RULE, 2, 4, 128, 128};
    struct session *session = session_start(OPTIONS("--device-memory", "16 MiB"));
    struct chunk chunk = chunk_usual(&shape, RECURD_BF16, 3000, 6); /* several staging buffers */
    recurd_sequence *resident = session_open(session, &shape, 1, NULL);
    assert_ok(chunk_advance(&chunk, resident, (struct span){0, 10}));
    const recurd_daemon_info before = session_info(session);

    const int fitted = fill(session, &shape, 3);
    const recurd_daemon_info full = session_info(session);
    assert_int_equal(full.sequences, fitted + 1);
    assert_int_equal(full.overhead_bytes + full.slot_bytes + full.free_bytes, 16 << 20);
    assert_true(full.slot_bytes >= (3 * fitted + 1) * (int64_t)session_state_bytes(&shape));
    assert_true(full.slot_bytes > 8 << 20);
    assert_ok(chunk_advance(&chunk, resident, (struct span){10, 2990}));

    /* What one model gives back, another of a different size can use, and the other way round. */
    empty(session, fitted);
    const int larger = fill(session, &shape, 7);
    assert_true(larger >= fitted * 3 / 7);
    empty(session, larger);
    assert_int_equal(session_info(session).free_bytes, before.free_bytes);
    assert_int_equal(fill(session, &shape, 3), fitted);
    chunk_verify(&chunk, (struct span){0, 3000}, resident, 0);
    chunk_free(&chunk);
    session_stop(session);
}

/* It takes up to 11 GiB, so on the CPU it runs only if RECURD_TEST_LARGE is set. */
static void test_a_slot_past_2_to_the_31_elements_is_its_own(void **state)
{
    if (!session_on_gpu(*state) && !getenv("RECURD_TEST_LARGE"))
        skip_because("needs a GPU");
    const struct op_shape shape = {OP_GATED_DELTA_RULE, 16, 48, 128, 128};
    struct session *session = session_start(OPTIONS("--device-memory", "11G"));
    struct chunk chunk = chunk_usual(&shape, RECURD_BF16, 71, 7);
    recurd_sequence *first = session_open(session, &shape, 48, NULL);
    recurd_sequence *last = NULL;
    for (int i = 1; i < 57; i++)
        last = session_open(session, &shape, 48, NULL);
    const struct span spans[] = {{0, 70}, {70, 1}};
    for (size_t i = 0; i < COUNT(spans); i++) {
        struct chunk_call call;
        chunk_prepare(&call, &chunk, last, spans[i]);
        call.args.layer = 47;
        assert_ok(recurd_advance(&call.args));
    }
    chunk_verify(&chunk, (struct span){0, 71}, last, 47);
    for (size_t layer = 0; layer < 48; layer++)
        chunk_verify(&chunk, (struct span){0, 0}, first, layer);
    chunk_free(&chunk);
    session_stop(session);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_name_stands_for_one_model_until_it_is_undefined),
        cmocka_unit_test(test_a_state_outlives_its_caller),
        cmocka_unit_test(test_any_text_is_an_id),
        cmocka_unit_test(test_a_listing_spans_pages_and_tells_what_is_whole),
        cmocka_unit_test(test_a_state_goes_in_and_out_in_both_layouts),
        cmocka_unit_test(test_a_state_moves_to_another_daemon_and_goes_on),
        cmocka_unit_test(test_a_reused_slot_is_bit_equal_to_a_fresh_one),
        cmocka_unit_test(test_a_full_pool_drops_nothing_and_leaks_nothing),
        cmocka_unit_test(test_a_slot_past_2_to_the_31_elements_is_its_own),
    };
    return cmocka_run_group_tests(tests, session_set_up, session_tear_down);
}
