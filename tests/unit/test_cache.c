/* The cache's bookkeeping: extents, receipts and the life of a deleted sequence. */
#include "cache/cache.h"
#include "kernels/reference/synth.h"
#include "tests/support/testing.h"

#include <stdlib.h>

enum {
    RANGE = 500,
    MOST_TAKEN = 40
};

/* The lowest place with this many free units in a row, or RANGE. */
static size_t first_fit(const bool *used, size_t units)
{
    for (size_t at = 0, run = 0; at < RANGE; at++) {
        run = used[at] ? 0 : run + 1;
        if (run == units)
            return at + 1 - units;
    }
    return RANGE;
}

static void test_extents_agree_with_a_plain_map(void **state)
{
    (void)state;
    struct extents extents;
    struct error error;
    struct extent taken[MOST_TAKEN] = {0};
    bool used[RANGE] = {0};
    size_t free_units = RANGE;
    assert_int_equal(extents_init(&extents, (struct extent){0, RANGE}, MOST_TAKEN, &error),
                     RECURD_OK);
    for (uint64_t step = 0; step < 20000; step++) {
        struct extent *extent = &taken[synth_bits(1, step) % MOST_TAKEN];
        if (extent->bytes > 0) {
            extents_give_back(&extents, *extent);
            memset(used + extent->offset, false, extent->bytes);
            free_units += extent->bytes;
            extent->bytes = 0;
        } else {
            const size_t units = 1 + synth_bits(2, step) % 50;
            const size_t expected = first_fit(used, units);
            assert_int_equal(extents_take(&extents, units, extent) ? extent->offset : RANGE,
                             expected);
            memset(used + extent->offset, true, extent->bytes);
            free_units -= extent->bytes;
        }
        assert_int_equal(extents.free_bytes, free_units);
    }
    extents_destroy(&extents);
}

static void test_the_oldest_replies_make_room_for_new_ones(void **state)
{
    (void)state;
    struct receipt_book book;
    struct receipt *receipts[3];
    receipt_book_init(&book, 250);
    for (size_t i = 0; i < COUNT(receipts); i++) {
        receipts[i] = receipt_create(&book, i);
        receipt_answer(receipts[i], malloc(100), 100);
    }
    assert_true(receipts[0]->answered && !receipts[0]->reply);
    assert_true(receipts[1]->reply && receipts[2]->reply);
    assert_int_equal(book.kept_bytes, 200);
    for (size_t i = 0; i < COUNT(receipts); i++)
        receipt_release(receipts[i]);
    assert_int_equal(book.kept_bytes, 0);
}

static int64_t stopped_clock(void *context)
{
    (void)context;
    return 0;
}

static void test_a_deleted_sequence_keeps_its_slot_until_its_work_is_done(void **state)
{
    (void)state;
    struct device *device = NULL;
    struct cache cache;
    struct model *model = NULL;
    struct sequence *old = NULL;
    struct sequence *anew = NULL;
    struct error error;
    const struct layer_definition layer = {"gated_delta_rule", 1, 1, 3, 5, {0}};
    assert_int_equal(device_open("cpu", &device, &error), RECURD_OK);
    assert_int_equal(cache_init(&cache, device, &(struct cache_config){4 << 20, 1},
                                &(struct cache_io){.now_ms = stopped_clock}, &error),
                     RECURD_OK);
    assert_int_equal(
        model_create("", &(struct model_definition){"m", NULL, .layers = {&layer, 1, NULL}}, &model,
                     &error),
        RECURD_OK);
    assert_int_equal(cache_define(&cache, model, &model, &error), RECURD_OK);
    assert_int_equal(cache_create(&cache, model, "a", &old, &error), RECURD_OK);
    const uint64_t epoch = old->epoch;

    sequence_take_ticket(old, 0);
    cache_delete(&cache, old);
    assert_int_equal(cache_find(&cache, "", "a", &anew, &error), RECURD_NOT_FOUND);
    assert_null(cache_next(&cache, &(int64_t){0}));
    assert_int_equal(cache_create(&cache, model, "a", &anew, &error), RECURD_FULL);
    assert_int_equal(cache_undefine(&cache, model, NULL, &error), RECURD_CONFLICT);

    cache_return_ticket(&cache, old, 0);
    assert_int_equal(cache_create(&cache, model, "a", &anew, &error), RECURD_OK);
    assert_true(anew->epoch != epoch);
    cache_destroy(&cache);
    device_close(device);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_extents_agree_with_a_plain_map),
        cmocka_unit_test(test_the_oldest_replies_make_room_for_new_ones),
        cmocka_unit_test(test_a_deleted_sequence_keeps_its_slot_until_its_work_is_done),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
