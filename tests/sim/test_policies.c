/* What the cache chooses to keep, move and save, on a simulated machine whose clock is told. */
#include "tests/sim/rig.h"
#include "tests/support/testing.h"

#include <stdio.h>

enum {
    FILE_BYTES = 12 << 10 /* of the model's state */
};

static struct rig rig;

static int set_up(void **state)
{
    (void)state;
    rig_create(&rig);
    return 0;
}

static int tear_down(void **state)
{
    (void)state;
    machine_destroy(rig.machine);
    return 0;
}

static void pass_time(int64_t ms)
{
    rig.machine->now_ms += ms;
    cache_tick(rig.cache);
    rig_settle(&rig);
}

/* Leaves a checkpoint that no sequence refers to, under `count` ids that begin with `first`. */
static void leave_prefix(int32_t first, int64_t count)
{
    struct cache_args args = rig.plain;
    args.tokens = prompt_create(rig.history.tokens, (size_t)count, NULL, &rig.error);
    args.tokens->run->ids[0] = first;
    args.share = true;
    struct sequence *sequence = rig_open(&rig, "prompt");
    rig_advance(&rig, sequence, count);
    rig_finish(&rig, cache_checkpoint(rig.cache, sequence, &args, &rig.error));
    rig_finish(&rig, cache_remove(rig.cache, sequence, &rig.plain, &rig.error));
    prompt_release(args.tokens);
}

static int64_t matched(int32_t first, int64_t count)
{
    struct prompt *prompt = prompt_create(rig.history.tokens, (size_t)count, NULL, &rig.error);
    prompt->run->ids[0] = first;
    const struct checkpoint *found = checkpoint_match(rig.cache, rig.model, prompt);
    assert_true(!found || found->tokens->ids[0] == first);
    prompt_release(prompt);
    return found ? found->position : 0;
}

static void test_a_look_up_is_not_fooled_when_every_hash_collides(void **state)
{
    (void)state;
    rig.machine->hashes_collide = true;
    rig_boot(&rig);
    for (int32_t first = 1; first <= 5; first++) {
        leave_prefix(first, 4);
        leave_prefix(first, 10 * first);
    }
    for (int32_t first = 1; first <= 5; first++) {
        assert_int_equal(matched(first, 90), 10 * first);
        assert_int_equal(matched(first, 10 * first - 1), 4);
        assert_int_equal(matched(first, 3), 0);
    }
    assert_int_equal(matched(6, 90), 0);
}

static void test_the_cheapest_and_the_longest_unused_checkpoints_are_evicted(void **state)
{
    (void)state;
    rig.machine->config.has_state_dir = false;
    rig_boot(&rig);
    leave_prefix(1, 90);
    pass_time(3600000);
    leave_prefix(2, 80);
    leave_prefix(3, 8);
    leave_prefix(4, 40);

    rig_open(&rig, "a");
    assert_true(!matched(1, 90) && matched(2, 90) && matched(3, 90) && matched(4, 90));
    rig_open(&rig, "b");
    assert_true(matched(2, 90) && !matched(3, 90) && matched(4, 90));
    rig_open(&rig, "c");
    assert_true(matched(2, 90) && !matched(4, 90));
}

static void test_the_latest_checkpoint_has_room_reserved_and_earlier_ones_give_way(void **state)
{
    (void)state;
    rig.machine->config.has_state_dir = false;
    rig_boot(&rig);
    struct sequence *sequence = rig_open(&rig, "a");
    for (int64_t position = 1; position <= 3; position++) {
        rig_advance(&rig, sequence, position);
        rig_finish(&rig, cache_checkpoint(rig.cache, sequence, &rig.plain, &rig.error));
    }
    rig_advance(&rig, sequence, 4);
    rig_open(&rig, "b");
    rig_open(&rig, "c");
    assert_int_equal(cache_create(rig.cache, rig.model, "d", &(struct sequence *){0}, &rig.error),
                     RECURD_FULL);
    assert_int_equal(sequence->checkpoint_count, 1);
    assert_non_null(checkpoint_at(sequence, 3));
}

static void test_idle_sequences_are_deleted_with_their_saves_unless_pinned(void **state)
{
    (void)state;
    rig.machine->config.delete_after_ms = 1000;
    rig_boot(&rig);
    rig_finish(&rig, cache_save(rig.cache, rig_open(&rig, "idle"), &rig.plain, &rig.error));
    rig_finish(&rig, cache_pin(rig.cache, rig_open(&rig, "pinned"), true, &rig.plain, &rig.error));
    rig_open(&rig, "busy");
    pass_time(999);
    rig_advance(&rig, rig_find(&rig, "busy"), 1);
    assert_non_null(rig_find(&rig, "idle"));
    pass_time(1);
    assert_true(!rig_find(&rig, "idle") && rig_find(&rig, "pinned") && rig_find(&rig, "busy"));
    rig_boot(&rig);
    assert_null(rig_find(&rig, "idle"));
}

static void test_timed_saves_follow_changes_and_push_out_none_that_was_asked_for(void **state)
{
    (void)state;
    rig.machine->config.save_interval_ms = 1000;
    rig_boot(&rig);
    struct sequence *sequence = rig_open(&rig, "a");
    rig_advance(&rig, sequence, 1);
    rig_finish(&rig, cache_save(rig.cache, sequence, &rig.plain, &rig.error));
    for (int64_t position = 2; position <= 6; position++) {
        rig_advance(&rig, sequence, position);
        pass_time(999);
        assert_int_equal(checkpoint_latest_save(sequence)->position, position - 1);
        pass_time(1);
    }
    pass_time(5000);
    assert_int_equal(rig.cache->counters.saves, 6);
    rig_boot(&rig);
    sequence = rig_find(&rig, "a");
    assert_int_equal(sequence->checkpoint_count, 3);
    assert_true(checkpoint_at(sequence, 1) && checkpoint_at(sequence, 5) &&
                checkpoint_at(sequence, 6));
}

static void test_a_busy_sequence_is_saved_every_minute_and_one_at_rest_in_seconds(void **state)
{
    (void)state;
    rig.machine->config.auto_save = true;
    rig_boot(&rig);
    struct sequence *sequence = rig_open(&rig, "a");
    for (int64_t second = 1; second <= PLAIN_MAX_TOKENS; second++) {
        rig_advance(&rig, sequence, second);
        pass_time(1000);
        const struct checkpoint *save = checkpoint_latest_save(sequence);
        assert_true(second - (save ? save->position : 0) < 60);
    }
    assert_int_equal(rig.cache->counters.saves, 2);
    pass_time(5000);
    assert_int_equal(sequence->checkpoint_count, 1);
    rig_boot(&rig);
    assert_int_equal(rig_find(&rig, "a")->layers[0].position, PLAIN_MAX_TOKENS);
}

static void note_saves(void *context, const struct cache_result *result)
{
    assert_null(result->failure);
    *(int64_t *)context = rig.cache->counters.written_bytes / FILE_BYTES;
}

static void test_a_save_that_was_asked_for_overtakes_automatic_ones(void **state)
{
    (void)state;
    rig.machine->config.auto_save = true;
    rig.machine->config.max_slots = 16;
    rig_boot(&rig);
    rig_finish(&rig, cache_store_model(rig.cache, rig.model, &rig.plain, &rig.error));
    for (char id[] = "a"; id[0] <= 'l'; id[0]++)
        rig_advance(&rig, rig_open(&rig, id), 1);
    struct sequence *asking = rig_open(&rig, "asking");
    rig.machine->now_ms += 5000;
    cache_tick(rig.cache);
    while (rig.cache->counters.written_bytes == 0)
        if (!cache_pump(rig.cache))
            machine_step(rig.machine);

    int64_t files_before = 0;
    rig_finish(&rig, cache_save(rig.cache, asking, &(struct cache_args){note_saves, &files_before},
                                &rig.error));
    assert_in_range(files_before, 1, 8);
    assert_int_equal(rig.cache->counters.saves, 13);
}

static void test_a_sequence_that_is_never_idle_yields_its_slot(void **state)
{
    (void)state;
    rig.machine->config.max_slots = 1;
    rig_boot(&rig);
    struct sequence *greedy = rig_open(&rig, "greedy");
    struct sequence *other = rig_open(&rig, "other");
    sequence_take_ticket(greedy, 0);
    assert_int_equal(cache_prefetch(rig.cache, other, &rig.plain, &rig.error), RECURD_OK);
    rig_settle(&rig);
    sequence_take_ticket(greedy, 0);
    cache_return_ticket(rig.cache, greedy, 0);
    rig_settle(&rig);
    assert_true(other->resident && !greedy->resident && greedy->tickets_out == 1);
}

/* Returns how many there was room for. Each is at the position of its number. */
static int fill_every_tier(void)
{
    for (int count = 0;; count++) {
        char id[16];
        struct sequence *sequence = NULL;
        snprintf(id, sizeof id, "%d", count + 1);
        if (cache_create(rig.cache, rig.model, id, &sequence, &(struct error){0}))
            return count;
        rig_advance(&rig, sequence, count + 1);
    }
}

static void advance_all(int count, int64_t tokens)
{
    for (int number = 1; number <= count; number++) {
        char id[16];
        snprintf(id, sizeof id, "%d", number);
        rig_advance(&rig, rig_open(&rig, id), number + tokens);
    }
}

static void test_a_full_cache_goes_on_also_after_a_stop_that_exceeded_the_disk(void **state)
{
    (void)state;
    rig.machine->config.host_bytes = 20 << 10;
    rig.machine->config.disk_bytes = 10 * FILE_BYTES + MODEL_FILES * IO_ALIGNMENT;
    rig_boot(&rig);
    const int count = fill_every_tier();
    assert_int_equal(count, 4 + 3 + 10 - 1);
    advance_all(count, 1);
    advance_all(count, 2);
    assert_true(drive_used_bytes(&rig.machine->drive) <= rig.machine->config.disk_bytes);

    const int64_t written_bytes = rig.cache->counters.written_bytes;
    rig_finish(&rig, cache_stop(rig.cache, &rig.plain, &rig.error));
    assert_true(rig.cache->counters.written_bytes - written_bytes <= (4 + 3) * FILE_BYTES);
    rig_boot(&rig);
    assert_int_equal(rig.cache->sequence_count, count);
    assert_int_equal(rig.cache->counters.read_bytes, 0);
    advance_all(count, 3);
    advance_all(count, 4);
}

static void test_a_file_that_rots_under_a_running_daemon_costs_only_what_it_held(void **state)
{
    (void)state;
    rig_boot(&rig);
    struct sequence *sequence = rig_open(&rig, "a");
    const uint64_t epoch = sequence->epoch;
    rig_advance(&rig, sequence, 5);
    rig_finish(&rig, cache_save(rig.cache, sequence, &rig.plain, &rig.error));
    rig_advance(&rig, sequence, 9);
    rig_finish(&rig, cache_offload(rig.cache, sequence, TIER_DISK, &rig.plain, &rig.error));
    const uint64_t number = LIST_FIRST(&sequence->backing->files)->number;
    drive_find(&rig.machine->drive, state_dir_file_name(number, FILE_SCRATCH).text)->data[5000] ^=
        1;

    assert_int_equal(cache_prefetch(rig.cache, sequence, &rig.plain, &rig.error), RECURD_OK);
    rig_settle(&rig);
    assert_int_equal(rig.error.status, RECURD_DAMAGED);
    assert_contains(rig.error.message, "back at position 5");
    assert_non_null(
        drive_find(&rig.machine->drive, state_dir_file_name(number, FILE_DAMAGED).text));
    assert_true(sequence->epoch != epoch);
    rig_advance(&rig, sequence, 9);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_a_look_up_is_not_fooled_when_every_hash_collides),
        TEST(test_the_cheapest_and_the_longest_unused_checkpoints_are_evicted),
        TEST(test_the_latest_checkpoint_has_room_reserved_and_earlier_ones_give_way),
        TEST(test_idle_sequences_are_deleted_with_their_saves_unless_pinned),
        TEST(test_timed_saves_follow_changes_and_push_out_none_that_was_asked_for),
        TEST(test_a_busy_sequence_is_saved_every_minute_and_one_at_rest_in_seconds),
        TEST(test_a_save_that_was_asked_for_overtakes_automatic_ones),
        TEST(test_a_sequence_that_is_never_idle_yields_its_slot),
        TEST(test_a_full_cache_goes_on_also_after_a_stop_that_exceeded_the_disk),
        TEST(test_a_file_that_rots_under_a_running_daemon_costs_only_what_it_held),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
