#include "cache/ops/scheduled_checkpoint.h"

#include "cache/engine/copy.h"
#include "cache/engine/evict.h"
#include "cache/objects/history.h"
#include "cache/objects/ledger.h"
#include "protocol/base/size.h"

#include <inttypes.h>

int32_t cache_cut(const struct sequence *sequence, int32_t layer, int32_t tokens)
{
    const int64_t position = sequence->layers[layer].position;
    const struct checkpoint *next = TAILQ_FIRST(&sequence->scheduled_checkpoints);
    while (next && next->position <= position)
        next = TAILQ_NEXT(next, link);
    return next && next->position - position < tokens ? (int32_t)(next->position - position)
                                                      : tokens;
}

static void complete(struct cache *cache, struct sequence *sequence, struct checkpoint *declared)
{
    history_withdraw(cache, sequence, declared);
    declared->serial = declared->edition = cache_next_serial(cache);
    snapshot_touch(cache, declared->snapshot);
    checkpoint_list(cache, declared, sequence);
    checkpoint_index(cache, declared);
    checkpoint_hold(cache, declared);
    checkpoint_release(cache, declared);
}

static recurd_status copy_layer(struct cache_op *op)
{
    const struct sequence *sequence = op->sequence;
    const struct model_layer *layer = &sequence->model->layers[op->layer];
    const char *from = op->cache->pool.base + sequence->slot.extent.offset;
    char *to = snapshot_address(op->cache, op->snapshot);
    const size_t bytes = size_round_up(op_layout(&layer->shape).bytes, POOL_ALIGNMENT);
    if (sequence_check_layer_sound(sequence, op->layer, &op->error))
        return op->error.status;
    return copy_spans(
        op,
        (struct io_request){.reads_slot = true,
                            .spans = {{to + layer->state_offset, from + layer->state_offset, bytes},
                                      {to + layer->progress_offset, from + layer->progress_offset,
                                       sizeof(struct advance_progress)}}});
}

static void end_copy(struct cache_op *op)
{
    struct sequence *sequence = op->sequence;
    struct checkpoint *declared = op->checkpoint;
    sequence->layers[op->layer].owes = false;
    sequence->owing_layers--;
    if (declared->unfilled > 0 && op->error.status)
        history_abandon_declared(op->cache, sequence, declared);
    else if (declared->unfilled > 0 && --declared->unfilled == 0)
        complete(op->cache, sequence, declared);
}

static bool start_copy(struct cache *cache, struct sequence *sequence, int32_t layer,
                       struct checkpoint *declared)
{
    static cache_op_step_fn *const steps[] = {copy_layer, NULL};
    static const struct cache_op_plan plan = {steps, end_copy};
    struct error error;
    struct cache_op *op = cache_op_start(cache, &plan, sequence, NULL, &error);
    if (!op)
        return false;
    cache_op_set_checkpoint(op, declared);
    op->layer = layer;
    sequence->layers[layer].owes = true;
    sequence->owing_layers++;
    return true;
}

void scheduled_checkpoint_note_advance(struct cache *cache, struct sequence *sequence,
                                       int32_t layer, int32_t tokens)
{
    const int64_t position = sequence->layers[layer].position;
    for (struct checkpoint *each = TAILQ_FIRST(&sequence->scheduled_checkpoints), *next; each;
         each = next) {
        next = TAILQ_NEXT(each, link);
        const bool reached = position - tokens < each->position && each->position <= position;
        if (reached && (each->position < position || !start_copy(cache, sequence, layer, each)))
            history_abandon_declared(cache, sequence, each);
    }
}

/* The first declared checkpoint at or after the position in the args; or NULL. */
static struct checkpoint *find_place(const struct cache_op *op, int32_t *count)
{
    struct checkpoint *found = NULL;
    struct checkpoint *each = NULL;
    TAILQ_FOREACH (each, &op->sequence->scheduled_checkpoints, link) {
        ++*count;
        if (!found && each->position >= op->args.at.value)
            found = each;
    }
    return found;
}

static recurd_status check(struct cache_op *op)
{
    const struct sequence *sequence = op->sequence;
    const int64_t position = op->args.at.value;
    int32_t count = 0;
    const struct checkpoint *next = find_place(op, &count);
    const bool again = next && next->position == position;
    if (op->leased)
        return error_set(&op->error, RECURD_LEASED,
                         "sequence \"%.128s\" is leased, so its holder must stop at position "
                         "%" PRId64 " and checkpoint there",
                         sequence->id, position);
    if (!again && count == CHECKPOINT_MOST_DECLARED)
        return error_set(&op->error, RECURD_TOO_LARGE,
                         "sequence \"%.128s\" has %d declared checkpoints, which is the limit",
                         sequence->id, CHECKPOINT_MOST_DECLARED);
    op->snapshot = snapshot_create(op->cache, sequence->model, &op->args.attachments, &op->error);
    if (!op->snapshot)
        return op->error.status;
    const struct room wanted = snapshot_room(op->cache, op->snapshot);
    if (wanted.disk_bytes > 0)
        return ledger_refuse(op->cache, op->snapshot->bytes, &op->error);
    return cache_op_claim(op, wanted, again ? next->snapshot->claim : (struct room){0});
}

/* Runs as the snapshot gets its place, before an eviction could move it down. */
static void declare(struct cache_op *op)
{
    if (op->error.status)
        return;
    struct cache *cache = op->cache;
    struct sequence *sequence = op->sequence;
    struct snapshot *snapshot = op->snapshot;
    for (int32_t layer = 0; layer < snapshot->model->layer_count; layer++)
        snapshot->positions[layer] = op->args.at.value;
    struct prompt *tokens = checkpoint_share_tokens(sequence, op->args.tokens);
    struct checkpoint *declared = checkpoint_create(cache, snapshot, tokens, &op->error);
    prompt_release(tokens);
    if (!declared)
        return;
    declared->shared = op->args.share;
    struct checkpoint *next = find_place(op, &(int32_t){0});
    history_declare(cache, sequence, declared, next);
    if (next && next->position == declared->position)
        history_abandon_declared(cache, sequence, next);
    op->result.position = declared->position;
    op->result.declared = true;
}

/* The snapshot cannot move until it is filled, so on the device it must leave a slot free. */
static recurd_status take_room(struct cache_op *op)
{
    struct cache *cache = op->cache;
    struct snapshot *snapshot = op->snapshot;
    const struct model *model = snapshot->model;
    const bool apart = !op->sequence->fixed;
    const size_t device_bytes = snapshot_device_bytes(snapshot);
    const bool on_host = cache->host.bytes >= 2 * snapshot->bytes;
    if (!on_host && ledger_check_device(cache, device_bytes + apart * model_device_bytes(model),
                                        1 + apart, &op->error))
        return op->error.status;
    struct place place;
    recurd_status status = RECURD_FULL;
    if (!on_host)
        status = evict_and_take(op, TIER_DEVICE, device_bytes, NULL, EFFORT_EVICT, &place);
    if (status == RECURD_FULL)
        status = evict_and_take(op, TIER_HOST, snapshot->bytes, NULL, EFFORT_PROMISED, &place);
    if (status)
        return status;
    char *to = place_address(cache, place);
    return copy_spans(op, (struct io_request){.on_complete = declare,
                                              .has_place = true,
                                              .place = place,
                                              .target = snapshot,
                                              .spans = {{to, NULL, model->layers[0].state_offset},
                                                        {to + model->slot_bytes, op->args.data,
                                                         snapshot->attachments.bytes}}});
}

cache_op_step_fn *const scheduled_checkpoint_steps[] = {check, take_room, NULL};
