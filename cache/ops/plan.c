#include "cache/ops/plan.h"

#include "cache/engine/evict.h"
#include "cache/objects/ledger.h"
#include "protocol/base/size.h"

struct disk_file *plan_find_file(const struct checkpoint *checkpoint)
{
    struct disk_file *file = LIST_FIRST(&checkpoint->snapshot->files);
    while (file && (file->edition != checkpoint->edition || file->doubtful))
        file = LIST_NEXT(file, siblings);
    return file;
}

/* The checkpoint that the operation will end up with. */
static struct checkpoint *planned(const struct cache_op *op)
{
    return op->successor ? op->successor : op->checkpoint;
}

static bool moves_hold(const struct cache_op *op)
{
    const struct checkpoint *held = op->sequence->held;
    return !held || !op->checkpoint || held->serial <= op->checkpoint->serial;
}

static recurd_status plan_checkpoint(struct cache_op *op)
{
    const struct snapshot *snapshot = planned(op)->snapshot;
    if (snapshot == op->snapshot && !moves_hold(op))
        return RECURD_OK;
    if (cache_op_claim(op, snapshot_holding_room(op->cache, snapshot),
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

static size_t data_bytes(const struct checkpoint *checkpoint)
{
    const struct snapshot *snapshot = checkpoint->snapshot;
    return size_round_up(snapshot->bytes + prompt_file_bytes(checkpoint->tokens, snapshot->below),
                         IO_ALIGNMENT);
}

/* A bound on the header could refuse a save that fits, so a similar save's own header is used. */
static size_t estimate_file(const struct checkpoint *checkpoint, const struct checkpoint *retired)
{
    const struct snapshot *snapshot = checkpoint->snapshot;
    if (!retired || retired->snapshot->attachments.count != snapshot->attachments.count ||
        !paging_equal(&retired->snapshot->paging, &snapshot->paging))
        return snapshot_file_bytes(snapshot);
    return retired->file->bytes - data_bytes(retired) + data_bytes(checkpoint);
}

static size_t retired_bytes(const struct checkpoint *retired)
{
    return retired ? retired->file->bytes + snapshot_own_pages_claim(retired->snapshot).disk_bytes
                   : 0;
}

/*
 * A save that retires another may exceed the budget by that file, until it has been removed. If the
 * file system itself is full, the older save goes first instead, provided that a later one stands.
 */
static bool reserve_file(struct cache_op *op, size_t bytes, struct checkpoint *retired)
{
    struct cache *cache = op->cache;
    const size_t freed = retired_bytes(retired);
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

/* Pages that no save has needed so far change their claims for room on the disk. */
static void plan_pages(const struct snapshot *state, struct room *wanted, struct room *freed)
{
    FOR_EACH_PAGE (page, state) {
        if (page->asked_saves > 0)
            break;
        wanted->disk_bytes +=
            page_is_written(page) ? snapshot_disk_bytes(page) : snapshot_file_bytes(page);
        ledger_add(freed, page->claim);
    }
}

/* Files are numbered in the order of the saves, so an older file cannot serve a new save. */
static recurd_status plan_save(struct cache_op *op)
{
    struct cache *cache = op->cache;
    struct sequence *sequence = op->sequence;
    const struct disk_file *file = op->successor ? NULL : plan_find_file(op->checkpoint);
    if (file && file->number < sequence->save_number)
        file = NULL;
    if (file && file->wanted == FILE_SAVE) {
        op->file_number = file->number;
        return RECURD_OK;
    }
    struct checkpoint *retired = find_retired(op);
    const size_t bytes = file ? file->bytes : estimate_file(planned(op), retired);
    struct room freed = moves_hold(op) ? checkpoint_held_room(sequence) : (struct room){0};
    freed.disk_bytes += retired_bytes(retired);
    struct room wanted = {.disk_bytes = bytes};
    cache_op_keep_files(op, planned(op)->snapshot);
    plan_pages(op->filed, &wanted, &freed);
    const size_t unwritten = (file ? 0 : bytes) + page_unwritten_bytes(op->filed);
    ledger_measure_disk(cache);
    recurd_status status = cache_op_claim(op, wanted, freed);
    if (status == RECURD_OK && unwritten > 0 && !reserve_file(op, unwritten, retired))
        status = ledger_refuse_file(cache, unwritten, &op->error);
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
    if (op->successor && op->checkpoint && op->checkpoint->saved == FILE_SAVE)
        op->role = FILE_SAVE; /* what replaces a save must be one too */
    return op->role == FILE_SAVE ? plan_save(op) : plan_checkpoint(op);
}
