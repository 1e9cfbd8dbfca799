#include "tests/sim/rig.h"

#include "tests/support/testing.h"

static void on_done(void *context, const struct cache_result *result)
{
    struct rig *rig = context;
    rig->error = result->failure ? *result->failure : (struct error){0};
}

void rig_create(struct rig *rig)
{
    *rig = (struct rig){machine_create(1), .plain = {on_done, rig}};
    rig->cache = &rig->machine->cache;
    plain_extend(&rig->history, PLAIN_MAX_TOKENS, &rig->machine->rng);
}

void rig_settle(struct rig *rig)
{
    while (cache_pump(rig->cache) || machine_step(rig->machine)) {
    }
}

void rig_finish(struct rig *rig, recurd_status started)
{
    rig_settle(rig);
    if (started || rig->error.status)
        fail_msg("%s", rig->error.message);
}

void rig_boot(struct rig *rig)
{
    machine_kill(rig->machine);
    drive_lose_power(&rig->machine->drive);
    assert_false(
        machine_boot(rig->machine, &rig->error) ||
        cache_define(rig->cache, plain_create_model("", "m", 1), &rig->model, &rig->error));
}

struct sequence *rig_find(const struct rig *rig, const char *id)
{
    struct sequence *sequence = NULL;
    cache_find(rig->cache, "", id, &sequence, &(struct error){0});
    return sequence;
}

struct sequence *rig_open(struct rig *rig, const char *id)
{
    struct sequence *sequence = rig_find(rig, id);
    const bool created = !sequence;
    if (created)
        assert_int_equal(cache_create(rig->cache, rig->model, id, &sequence, &rig->error),
                         RECURD_OK);
    sequence_touch(rig->cache, sequence);
    rig_finish(rig, cache_open(rig->cache, sequence, created, &rig->plain, &rig->error));
    return sequence;
}

void rig_advance(struct rig *rig, struct sequence *sequence, int64_t position)
{
    for (int32_t layer = 0; layer < PLAIN_LAYERS; layer++) {
        const int64_t from = sequence->layers[layer].position;
        recurd_status status = RECURD_OK;
        sequence_take_ticket(sequence, layer);
        while ((status = cache_ready_slot(rig->cache, sequence, layer, &rig->error)) == CACHE_WAIT)
            rig_settle(rig);
        if (status)
            fail_msg("%s", rig->error.message);
        char *slot = rig->cache->pool.base + sequence->slot.extent.offset;
        assert_true(plain_layer_matches(&rig->history, from, rig->model, layer, slot));
        plain_fill_layer(&rig->history, position, rig->model, layer, slot);
        cache_note_advance(rig->cache, sequence, layer, (int32_t)(position - from));
        cache_return_ticket(rig->cache, sequence, layer);
    }
    rig_settle(rig);
}
