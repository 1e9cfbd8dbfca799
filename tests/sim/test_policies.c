/* What the cache chooses to keep, move and save, on a simulated machine whose clock is told. */
#include "cache/engine/maintenance.h"
#include "cache/engine/residency.h"
#include "tests/sim/machine.h"
#include "tests/sim/plain.h"
#include "tests/support/testing.h"

#include <stdio.h>

enum {
    FILE_BYTES = 12 << 10 /* of the model's state */
};

static struct {
    struct machine *machine;
    struct cache *cache;
    struct model *model;
    struct history history; /* that every sequence follows */
    struct error error;
} rig;

static void on_done(void *context, const struct cache_result *result)
{
    (void)context;
    rig.error = result->failure ? *result->failure : (struct error){0};
}

static const struct cache_args plainly = {on_done};

static void settle(void)
{
    while (cache_pump(rig.cache) || machine_step(rig.machine)) {
    }
}

/* Takes what an operation's start returned. */
static void finish(recurd_status status)
{
    settle();
    if (status || rig.error.status)
        fail_msg("%s", rig.error.message);
}

static void boot(void)
{
    machine_kill(rig.machine);
    drive_lose_power(&rig.machine->drive);
    assert_false(machine_boot(rig.machine, &rig.error) ||
                 cache_define(rig.cache, plain_create_model("", "m", 1), &rig.model, &rig.error));
}

static int set_up(void **state)
{
    (void)state;
    memset(&rig, 0, sizeof rig);
    rig.machine = machine_create(1);
    rig.cache = &rig.machine->cache;
    plain_extend(&rig.history, PLAIN_MAX_TOKENS, &rig.machine->rng);
    return 0;
}

static int tear_down(void **state)
{
    (void)state;
    machine_destroy(rig.machine);
    return 0;
}

static struct sequence *find(const char *id)
{
    struct sequence *sequence = NULL;
    cache_find(rig.cache, "", id, &sequence, &(struct error){0});
    return sequence;
}

static struct sequence *open_sequence(const char *id)
{
    struct sequence *sequence = find(id);
    const bool created = !sequence;
    if (created)
        assert_int_equal(cache_create(rig.cache, rig.model, id, &sequence, &rig.error), RECURD_OK);
    finish(cache_open(rig.cache, sequence, created, &plainly, &rig.error));
    return sequence;
}

static void advance_to(struct sequence *sequence, int64_t position)
{
    for (int32_t layer = 0; layer < PLAIN_LAYERS; layer++) {
        const int64_t from = sequence->layers[layer].position;
        recurd_status status = RECURD_OK;
        sequence_take_ticket(sequence, layer);
        while ((status = residency_ready(rig.cache, sequence, layer, &rig.error)) == CACHE_WAIT)
            settle();
        if (status)
            fail_msg("%s", rig.error.message);
        char *slot = rig.cache->pool.base + sequence->slot.extent.offset;
        assert_true(plain_layer_matches(&rig.history, from, rig.model, layer, slot));
        plain_fill_layer(&rig.history, position, rig.model, layer, slot);
        residency_note_advance(rig.cache, sequence, layer, (int32_t)(position - from));
        cache_return_ticket(rig.cache, sequence, layer);
    }
    settle();
}

static void pass_time(int64_t ms)
{
    rig.machine->now_ms += ms;
    maintenance_tick(rig.cache);
    settle();
}

/* Leaves a checkpoint that no sequence refers to, under `count` ids that begin with `first`. */
static void leave_prefix(int32_t first, int64_t count)
{
    struct cache_args args = {on_done};
    args.tokens = prompt_create(rig.history.tokens, (size_t)count, NULL, &rig.error);
    args.tokens->ids[0] = first;
    struct sequence *sequence = open_sequence("prompt");
    advance_to(sequence, count);
    finish(cache_checkpoint(rig.cache, sequence, &args, &rig.error));
    finish(cache_remove(rig.cache, sequence, &plainly, &rig.error));
    prompt_release(args.tokens);
}

static int64_t matched(int32_t first, int64_t count)
{
    struct prompt *prompt = prompt_create(rig.history.tokens, (size_t)count, NULL, &rig.error);
    prompt->ids[0] = first;
    const struct checkpoint *found = prefixes_find(&rig.cache->prefixes, rig.model, prompt);
    assert_true(!found || found->tokens->ids[0] == first);
    prompt_release(prompt);
    return found ? found->position : 0;
}

static void test_a_look_up_is_not_fooled_when_every_hash_collides(void **state)
{
    (void)state;
    boot();
    rig.cache->prefixes.hash_mask = 0;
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
    boot();
    leave_prefix(1, 90);
    pass_time(3600000);
    leave_prefix(2, 80);
    leave_prefix(3, 8);
    leave_prefix(4, 40);

    open_sequence("a");
    assert_true(!matched(1, 90) && matched(2, 90) && matched(3, 90) && matched(4, 90));
    open_sequence("b");
    assert_true(matched(2, 90) && !matched(3, 90) && matched(4, 90));
    open_sequence("c");
    assert_true(matched(2, 90) && !matched(4, 90));
}

static void test_the_latest_checkpoint_has_room_reserved_and_earlier_ones_give_way(void **state)
{
    (void)state;
    rig.machine->config.has_state_dir = false;
    boot();
    struct sequence *sequence = open_sequence("a");
    for (int64_t position = 1; position <= 3; position++) {
        advance_to(sequence, position);
        finish(cache_checkpoint(rig.cache, sequence, &plainly, &rig.error));
    }
    advance_to(sequence, 4);
    open_sequence("b");
    open_sequence("c");
    assert_int_equal(cache_create(rig.cache, rig.model, "d", &(struct sequence *){0}, &rig.error),
                     RECURD_FULL);
    assert_int_equal(sequence->checkpoint_count, 1);
    assert_non_null(checkpoint_at(sequence, 3));
}

static void test_idle_sequences_are_deleted_with_their_saves_unless_pinned(void **state)
{
    (void)state;
    rig.machine->config.delete_after_ms = 1000;
    boot();
    finish(cache_save(rig.cache, open_sequence("idle"), &plainly, &rig.error));
    finish(cache_pin(rig.cache, open_sequence("pinned"), true, &plainly, &rig.error));
    open_sequence("busy");
    pass_time(999);
    advance_to(find("busy"), 1);
    assert_non_null(find("idle"));
    pass_time(1);
    assert_true(!find("idle") && find("pinned") && find("busy"));
    boot();
    assert_null(find("idle"));
}

static void test_timed_saves_follow_changes_and_push_out_none_that_was_asked_for(void **state)
{
    (void)state;
    rig.machine->config.save_interval_ms = 1000;
    boot();
    struct sequence *sequence = open_sequence("a");
    advance_to(sequence, 1);
    finish(cache_save(rig.cache, sequence, &plainly, &rig.error));
    for (int64_t position = 2; position <= 6; position++) {
        advance_to(sequence, position);
        pass_time(999);
        assert_int_equal(checkpoint_latest_save(sequence)->position, position - 1);
        pass_time(1);
    }
    pass_time(5000);
    assert_int_equal(rig.cache->counters.saves, 6);
    boot();
    sequence = find("a");
    assert_int_equal(sequence->checkpoint_count, 3);
    assert_true(checkpoint_at(sequence, 1) && checkpoint_at(sequence, 5) &&
                checkpoint_at(sequence, 6));
}

static void test_a_sequence_that_is_never_idle_yields_its_slot(void **state)
{
    (void)state;
    rig.machine->config.max_slots = 1;
    boot();
    struct sequence *greedy = open_sequence("greedy");
    struct sequence *other = open_sequence("other");
    sequence_take_ticket(greedy, 0);
    assert_int_equal(cache_prefetch(rig.cache, other, &plainly, &rig.error), RECURD_OK);
    settle();
    sequence_take_ticket(greedy, 0);
    cache_return_ticket(rig.cache, greedy, 0);
    settle();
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
        advance_to(sequence, count + 1);
    }
}

static void advance_all(int count, int64_t tokens)
{
    for (int number = 1; number <= count; number++) {
        char id[16];
        snprintf(id, sizeof id, "%d", number);
        advance_to(open_sequence(id), number + tokens);
    }
}

static void test_a_full_cache_goes_on_also_after_a_stop_that_exceeded_the_disk(void **state)
{
    (void)state;
    rig.machine->config.host_bytes = 20 << 10;
    rig.machine->disk_bytes = 10 * FILE_BYTES + MODEL_FILES * IO_ALIGNMENT;
    boot();
    const int count = fill_every_tier();
    assert_int_equal(count, 4 + 3 + 10 - 1);
    advance_all(count, 1);
    advance_all(count, 2);
    assert_true(drive_used_bytes(&rig.machine->drive) <= rig.machine->disk_bytes);

    const int64_t written_bytes = rig.cache->counters.written_bytes;
    finish(cache_stop(rig.cache, &plainly, &rig.error));
    assert_true(rig.cache->counters.written_bytes - written_bytes <= (4 + 3) * FILE_BYTES);
    boot();
    assert_int_equal(rig.cache->sequence_count, count);
    assert_int_equal(rig.cache->counters.read_bytes, 0);
    advance_all(count, 3);
    advance_all(count, 4);
}

static void test_a_file_that_rots_under_a_running_daemon_costs_only_what_it_held(void **state)
{
    (void)state;
    boot();
    struct sequence *sequence = open_sequence("a");
    const uint64_t epoch = sequence->epoch;
    advance_to(sequence, 5);
    finish(cache_save(rig.cache, sequence, &plainly, &rig.error));
    advance_to(sequence, 9);
    finish(cache_offload(rig.cache, sequence, TIER_DISK, &plainly, &rig.error));
    const uint64_t number = LIST_FIRST(&sequence->backing->disk_files)->number;
    drive_find(&rig.machine->drive, state_dir_file_name(number, FILE_SCRATCH).text)->data[5000] ^=
        1;

    assert_int_equal(cache_prefetch(rig.cache, sequence, &plainly, &rig.error), RECURD_OK);
    settle();
    assert_int_equal(rig.error.status, RECURD_DAMAGED);
    assert_contains(rig.error.message, "back at position 5");
    assert_non_null(
        drive_find(&rig.machine->drive, state_dir_file_name(number, FILE_DAMAGED).text));
    assert_true(sequence->epoch != epoch);
    advance_to(sequence, 9);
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
        TEST(test_a_sequence_that_is_never_idle_yields_its_slot),
        TEST(test_a_full_cache_goes_on_also_after_a_stop_that_exceeded_the_disk),
        TEST(test_a_file_that_rots_under_a_running_daemon_costs_only_what_it_held),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
