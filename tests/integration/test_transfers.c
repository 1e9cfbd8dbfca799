/*
 * <recurd/transfer.h> from C: the lifetimes of its handles and threads, and what only C can get
 * wrong. tests/python/client/test_transfers.py has the layouts, the keys and the restarts.
 */
#include "kernels/device.h"
#include "tests/support/session.h"

#include <recurd/cache.h>
#include <recurd/transfer.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    TOKENS = 10,
    BLOCK_TOKENS = 4,
    BLOCKS = 6, /* the first half is put, and the second fetched */
    ROW = 64,
    TRANSFERS = 24
};

static const int32_t ids[TOKENS] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10};
static const int32_t target_blocks[] = {3, 4, 5};
static const int32_t target_slot = 1;

struct engine {
    recurd_client *client;
    recurd_model *model;
    recurd_tensor_set *tensors;
    size_t state_bytes;
    char *states; /* two slots */
    int32_t pages[BLOCKS * BLOCK_TOKENS][ROW];
};

static struct engine *engine_start(const struct session *session)
{
    const struct op_shape *shape = &session_small_shape;
    const int64_t k = shape->key_dim;
    const int64_t v = shape->value_dim;
    struct engine *self = calloc(1, sizeof *self);
    assert_non_null(self);
    assert_ok(recurd_connect(session->daemon.url, NULL, &self->client));
    self->model = session_define(self->client, shape, 1);
    self->state_bytes = session_state_bytes(shape);
    self->states = calloc(2, self->state_bytes);
    assert_non_null(self->states);
    for (size_t i = 0; i < self->state_bytes; i++)
        self->states[i] = (char)(i % 61);
    for (int32_t i = 0; i < TOKENS * ROW; i++)
        self->pages[i / ROW][i % ROW] = i + 1;

    const recurd_view states =
        RECURD_INIT(recurd_view, self->states, RECURD_F32, .rank = 4, {2, shape->value_heads, k, v},
                    {shape->value_heads * k * v, k * v, v, 1});
    const recurd_view pages =
        RECURD_INIT(recurd_view, self->pages, .element_bytes = sizeof(int32_t), 3,
                    {BLOCKS, BLOCK_TOKENS, ROW}, {(int64_t)BLOCK_TOKENS * ROW, ROW, 1});
    assert_ok(recurd_tensor_set_create(
        self->model,
        &RECURD_INIT(recurd_tensor_set_args, .states = &states, .pages = &pages, .page_count = 1),
        &self->tensors));
    return self;
}

static void engine_release_handles(struct engine *self)
{
    recurd_tensor_set_release(self->tensors);
    recurd_model_release(self->model);
    recurd_close(self->client);
}

static void engine_free(struct engine *self)
{
    free(self->states);
    free(self);
}

#define PREFIX(salt_) (&RECURD_INIT(recurd_prefix, ids, TOKENS, salt_))

static recurd_transfer *put(struct engine *engine, const char *salt)
{
    recurd_transfer *transfer = NULL;
    assert_ok(recurd_put(engine->model, PREFIX(salt),
                         &RECURD_INIT(recurd_selection, engine->tensors), NULL, &transfer));
    return transfer;
}

static recurd_transfer *fetch(struct engine *engine, const char *salt)
{
    recurd_transfer *transfer = NULL;
    assert_ok(recurd_fetch(engine->model, PREFIX(salt),
                           &RECURD_INIT(recurd_selection, engine->tensors, &target_slot, 1,
                                        target_blocks, COUNT(target_blocks)),
                           &transfer));
    return transfer;
}

static recurd_transfer *find_and_hold(struct engine *engine, const char *salt)
{
    recurd_transfer *transfer = NULL;
    assert_ok(recurd_find(&engine->model, 1, PREFIX(salt), RECURD_FIND_HOLD, &transfer));
    return transfer;
}

static int64_t finish(recurd_transfer *transfer)
{
    recurd_transfer_report report = RECURD_INIT(recurd_transfer_report, 0);
    assert_ok(recurd_transfer_wait(transfer, &report));
    assert_true(recurd_transfer_source_done(transfer));
    recurd_transfer_free(transfer);
    return report.position;
}

static void assert_fetched(const struct engine *engine)
{
    assert_memory_equal(engine->states + engine->state_bytes, engine->states, engine->state_bytes);
    assert_memory_equal(engine->pages[(ptrdiff_t)target_blocks[0] * BLOCK_TOKENS], engine->pages,
                        sizeof engine->pages / 2);
}

static void a_transfer_outlives_its_client_its_model_and_its_tensor_set(void **state)
{
    struct session *session = *state;
    struct engine *engine = engine_start(session);
    assert_int_equal(finish(put(engine, "outlives")), TOKENS);
    daemon_freeze(&session->daemon);
    recurd_transfer *found = find_and_hold(engine, "outlives");
    recurd_transfer *fetched = fetch(engine, "outlives");
    engine_release_handles(engine);
    assert_false(recurd_transfer_done(fetched, 1));
    daemon_thaw(&session->daemon);

    assert_int_equal(finish(found), TOKENS);
    assert_int_equal(finish(fetched), TOKENS);
    assert_fetched(engine);
    engine_free(engine);
}

/* The memory is freed as soon as the transfers are, so a sanitizer sees any later use of it. */
static void transfers_can_be_cancelled_and_freed_at_any_stage(void **state)
{
    struct engine *engine = engine_start(*state);
    recurd_transfer *(*const starts[])(struct engine *, const char *) = {put, fetch, find_and_hold};
    recurd_transfer *transfers[TRANSFERS];
    assert_ok(recurd_prepare_transfers(engine->model, engine->tensors));
    finish(put(engine, "stages"));
    for (size_t i = 0; i < TRANSFERS; i++)
        transfers[i] = starts[i % COUNT(starts)](engine, i % 4 ? "stages" : "other");
    for (size_t i = 0; i < TRANSFERS; i++) {
        recurd_transfer_done(transfers[i], i % 5 == 0);
        if (i % 2)
            recurd_transfer_cancel(transfers[i]);
        recurd_transfer_free(transfers[i]);
    }
    assert_int_equal(finish(fetch(engine, "stages")), TOKENS);
    engine_release_handles(engine);
    engine_free(engine);
}

static void a_call_that_is_refused_gives_no_transfer(void **state)
{
    struct engine *engine = engine_start(*state);
    recurd_model *model = engine->model;
    recurd_transfer *transfer = NULL;
    recurd_selection selection = RECURD_INIT(recurd_selection, engine->tensors, .start = 1);
    assert_fails(recurd_put(model, PREFIX(NULL), &selection, NULL, &transfer), RECURD_INVALID,
                 "stored whole");
    selection.snapshot = engine->states;
    assert_fails(recurd_fetch(model, PREFIX(NULL), &selection, &transfer), RECURD_INVALID,
                 "a snapshot serves only a put");
    selection.tensors = NULL;
    assert_fails(recurd_fetch(model, PREFIX(NULL), &selection, &transfer), RECURD_INVALID,
                 "no tensor set");
    assert_fails(recurd_fetch(model, PREFIX(NULL), NULL, &transfer), RECURD_INVALID, "is NULL");
    assert_fails(recurd_fetch(NULL, PREFIX(NULL), &selection, &transfer), RECURD_INVALID,
                 "a model is NULL");
    assert_fails(recurd_find(&model, 0, PREFIX(NULL), 0, &transfer), RECURD_INVALID, "0 models");
    assert_fails(recurd_find(&model, 1, PREFIX(NULL), 2, &transfer), RECURD_INVALID, "flags");
    assert_fails(
        recurd_find(&model, 1, &RECURD_INIT(recurd_prefix, .context_count = 1), 0, &transfer),
        RECURD_INVALID, "context is NULL");
    assert_null(transfer);
    engine_release_handles(engine);
    engine_free(engine);
}

static void note_fetched(void *bytes, const char *name, int64_t value)
{
    if (strcmp(name, "fetched_bytes") == 0)
        *(int64_t *)bytes = value;
}

static int64_t fetched_bytes(struct session *session)
{
    int64_t bytes = 0;
    assert_ok(recurd_stats(session->client, note_fetched, &bytes));
    return bytes;
}

static bool has_lent_it_all(struct session *session)
{
    return fetched_bytes(session) >
           (int64_t)(session_state_bytes(&session_small_shape) + sizeof(int32_t[TOKENS][ROW]));
}

/* The fetch has its loans, and waits for its stream, while other bytes take their places. */
static void a_fetch_whose_loans_have_moved_reads_its_parts_again(void **state)
{
    (void)state;
    char folder[] = "/tmp/recurd-loans-XXXXXX";
    assert_non_null(mkdtemp(folder));
    struct session *session = session_start(
        OPTIONS(ON_CPU, "--host-memory", "64K", "--max-sequences", "1", "--state-dir", folder));
    struct engine *engine = engine_start(session);
    struct engine *other = engine_start(session);
    struct device *device = NULL;
    struct device_stream *stream = NULL;
    struct error error;
    _Atomic uint32_t flag = 0;
    recurd_transfer *transfer = NULL;
    finish(put(engine, "lent"));
    assert_ok(device_open("cpu", &device, &error));
    assert_ok(device_stream_create(device, &stream, &error));
    assert_ok(device_flag_wait(stream, (const uint32_t *)&flag, 1, &error));
    assert_ok(
        recurd_fetch(engine->model, PREFIX("lent"),
                     &RECURD_INIT(recurd_selection, engine->tensors, &target_slot, 1, target_blocks,
                                  COUNT(target_blocks), .stream = stream->native),
                     &transfer));
    session_await(session, has_lent_it_all, "the loans");
    const int64_t lent_bytes = fetched_bytes(session);

    memset(other->states, 1, other->state_bytes);
    memset(other->pages, 1, sizeof other->pages);
    for (size_t put_bytes = 0; put_bytes < 256 << 10; put_bytes += other->state_bytes) {
        char salt[24];
        snprintf(salt, sizeof salt, "%zu", put_bytes);
        finish(put(other, salt));
    }
    flag = 1;
    finish(transfer);
    assert_fetched(engine);
    assert_int_equal(fetched_bytes(session), 2 * lent_bytes);

    device_stream_destroy(stream);
    device_close(device);
    engine_release_handles(engine);
    engine_release_handles(other);
    engine_free(engine);
    engine_free(other);
    session_stop(session);
    remove_tree(folder);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_transfer_outlives_its_client_its_model_and_its_tensor_set),
        cmocka_unit_test(transfers_can_be_cancelled_and_freed_at_any_stage),
        cmocka_unit_test(a_call_that_is_refused_gives_no_transfer),
        cmocka_unit_test(a_fetch_whose_loans_have_moved_reads_its_parts_again),
    };
    return cmocka_run_group_tests(tests, session_set_up, session_tear_down);
}
