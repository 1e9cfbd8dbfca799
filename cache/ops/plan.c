#include "cache/ops/plan.h"

#include "cache/engine/evict.h"
#include "cache/objects/ledger.h"
#include "protocol/base/size.h"

bool plan_changes_cargo(const struct cache_op *op)
{
    const struct cache_args *args = &op->args;
    return !op->checkpoint || args->attachments.count > 0 ||
           (args->share && !op->checkpoint->shared) ||
           (args->tokens && !prompt_equal(args->tokens, op->checkpoint->tokens));
}

struct disk_file *plan_find_file(const struct checkpoint *checkpoint)
{
    struct disk_file *file = LIST_FIRST(&checkpoint->snapshot->files);
    while (file && (file->edition != checkpoint->edition || file->doubtful))
        file = LIST_NEXT(file, siblings);
    return file;
}

static bool keeps_snapshot(const struct cache_op *op)
{
    return op->checkpoint && op->args.attachments.count == 0;
}

/* The size of the checkpoint that the operation will end up with. */
struct planned_size {
    size_t bytes;
    size_t extra_bytes; /* a bound on what its tokens and names add to its file */
    size_t token_bytes;
    size_t attachment_count;
};

static struct planned_size measure(const struct cache_op *op)
{
    const struct attachments *attached =
        keeps_snapshot(op) ? &op->snapshot->attachments : &op->args.attachments;
    const struct prompt *tokens =
        op->args.tokens || !op->checkpoint ? op->args.tokens : op->checkpoint->tokens;
    const size_t token_bytes = tokens ? tokens->count * sizeof(int32_t) : 0;
    return (struct planned_size){op->sequence->model->slot_bytes + attached->bytes,
                                 attachments_header_bytes(attached) + token_bytes, token_bytes,
                                 attached->count};
}

static bool moves_hold(const struct cache_op *op)
{
    const struct checkpoint *held = op->sequence->held;
    return !held || !op->checkpoint || held->serial <= op->checkpoint->serial;
}

static recurd_status plan_checkpoint(struct cache_op *op)
{
    const struct planned_size size = measure(op);
    if (keeps_snapshot(op) &&
        (!moves_hold(op) || op->snapshot->claim.bytes + op->snapshot->claim.disk_bytes > 0))
        return RECURD_OK;
    if (cache_op_claim(op,
                       ledger_room(op->cache, op->sequence->model, size.bytes, size.extra_bytes),
                       moves_hold(op) ? checkpoint_held_room(op->sequence) : (struct room){0}))
        return error_wrap(&op->error, "cannot checkpoint sequence \"%.128s\"", op->sequence->id);
    return RECURD_OK;
}

/* The save that this one will replace or push out, if that frees its file; or NULL. */
static struct checkpoint *find_retired(const struct cache_op *op)
{
    struct checkpoint *retired = op->checkpoint && op->checkpoint->saved == FILE_SAVE
                                     ? op->checkpoint
                                     : checkpoint_next_retired(op->cache, op->sequence);
    return retired && retired->snapshot->asked_saves == 1 && op->sequence->saves_under_way == 0
               ? retired
               : NULL;
}

/* A bound on the header could refuse a save that fits, so a similar save's own header is used. */
static size_t estimate_file(const struct cache_op *op, const struct checkpoint *retired)
{
    const struct planned_size size = measure(op);
    if (!retired || retired->snapshot->attachments.count != size.attachment_count)
        return ledger_file_bytes(op->sequence->model, size.bytes + size.extra_bytes);
    const size_t old_bytes =
        retired->snapshot->bytes + (retired->tokens ? retired->tokens->count * sizeof(int32_t) : 0);
    return retired->file->bytes - size_round_up(old_bytes, IO_ALIGNMENT) +
           size_round_up(size.bytes + size.token_bytes, IO_ALIGNMENT);
}

/*
 * A save that retires another may exceed the budget by that file, until it has been removed. If the
 * file system itself is full, the older save goes first instead, provided that a later one stands.
 */
static bool reserve_file(struct cache_op *op, size_t bytes, struct checkpoint *retired)
{
    struct cache *cache = op->cache;
    const size_t freed = retired ? retired->file->bytes : 0;
    const size_t limit = ledger_disk_limit(cache);
    const size_t raised = size_min(limit + freed, cache->ledger.disk_capacity_bytes);
    if (evict_reserve_disk(op, bytes, limit, op->snapshot, EFFORT_EVICT) ||
        evict_reserve_disk(op, bytes, raised, op->snapshot, EFFORT_PROMISED))
        return true;
    if (!retired || retired == checkpoint_latest_save(op->sequence) ||
        retired->snapshot->references > 1 ||
        !evict_reserve_disk(op, bytes, limit + freed, op->snapshot, EFFORT_PROMISED))
        return false;
    op->disk_limit = limit;
    checkpoint_drop(cache, retired);
    return true;
}

/* Saves under way count their room twice, and keep files that may give way afterwards. */
static bool is_behind_saves(const struct cache_op *op)
{
    const struct cache_op *earlier = TAILQ_FIRST(&op->cache->ops);
    while (earlier != op && !earlier->counted)
        earlier = TAILQ_NEXT(earlier, link);
    return earlier != op;
}

/* Files are numbered in the order of the saves, so an older file cannot serve a new save. */
static recurd_status plan_save(struct cache_op *op)
{
    struct cache *cache = op->cache;
    struct sequence *sequence = op->sequence;
    const struct disk_file *file = plan_changes_cargo(op) ? NULL : plan_find_file(op->checkpoint);
    if (file && file->number < sequence->save_number)
        file = NULL;
    if (file && file->wanted == FILE_SAVE) {
        op->file_number = file->number;
        return RECURD_OK;
    }
    struct checkpoint *retired = find_retired(op);
    const size_t bytes = file ? file->bytes : estimate_file(op, retired);
    struct room freed = moves_hold(op) ? checkpoint_held_room(sequence) : (struct room){0};
    freed.disk_bytes += retired ? retired->file->bytes : 0;
    ledger_measure_disk(cache);
    recurd_status status = cache_op_claim(op, (struct room){.disk_bytes = bytes}, freed);
    if (status == RECURD_OK && !file && !reserve_file(op, bytes, retired))
        status = ledger_refuse_file(cache, bytes, &op->error);
    if (status) {
        cache_op_release_room(op);
        return is_behind_saves(op) ? CACHE_WAIT : status;
    }
    op->number_is_free = !file;
    op->file_number = sequence->save_number =
        file ? file->number : ++cache->state_dir.latest_number;
    return RECURD_OK;
}

recurd_status plan_room(struct cache_op *op)
{
    if (op->branch) /* a fork's checkpoint is not held, but its branch stands on it */
        return cache_op_claim(
            op, op->snapshot ? snapshot_standing_room(op->cache, op->snapshot) : (struct room){0},
            (struct room){0});
    if (op->checkpoint && op->checkpoint->saved == FILE_SAVE && plan_changes_cargo(op))
        op->role = FILE_SAVE; /* what replaces a save must be one too */
    return op->role == FILE_SAVE ? plan_save(op) : plan_checkpoint(op);
}
