#include "cache/ops/plan.h"

#include "cache/engine/evict.h"
#include "cache/objects/ledger.h"
#include "protocol/base/size.h"

const struct attachments *plan_attachments(const struct cache_op *op)
{
    return op->checkpoint && op->args.attachments.count == 0 ? &op->snapshot->attachments
                                                             : &op->args.attachments;
}

/* Pages belong to their tokens, so other tokens end them. */
struct snapshot *plan_last_page(const struct cache_op *op)
{
    const struct prompt *tokens = op->args.tokens;
    if (hold_last_page(op->hold) || !op->checkpoint || !op->snapshot->below)
        return hold_last_page(op->hold);
    return !tokens || prompt_equal(tokens, op->checkpoint->tokens) ? op->snapshot->below : NULL;
}

const struct paging *plan_paging(const struct cache_op *op)
{
    static const struct paging none;
    if (hold_last_page(op->hold))
        return &op->hold->paging;
    return plan_last_page(op) ? &op->snapshot->paging : &none;
}

bool plan_keeps_snapshot(const struct cache_op *op)
{
    return op->checkpoint && op->args.attachments.count == 0 &&
           plan_last_page(op) == op->snapshot->below;
}

bool plan_changes_cargo(const struct cache_op *op)
{
    const struct cache_args *args = &op->args;
    return !plan_keeps_snapshot(op) || (args->share && !op->checkpoint->shared) ||
           (args->tokens && !prompt_equal(args->tokens, op->checkpoint->tokens));
}

struct disk_file *plan_find_file(const struct checkpoint *checkpoint)
{
    struct disk_file *file = LIST_FIRST(&checkpoint->snapshot->files);
    while (file && (file->edition != checkpoint->edition || file->doubtful))
        file = LIST_NEXT(file, siblings);
    return file;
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
    const struct attachments *attached = plan_attachments(op);
    const struct paging *paging = plan_paging(op);
    const struct prompt *tokens =
        op->args.tokens || !op->checkpoint ? op->args.tokens : op->checkpoint->tokens;
    const size_t token_bytes = prompt_file_bytes(tokens, paging->page_tokens > 0);
    return (struct planned_size){op->sequence->model->slot_bytes + attached->bytes,
                                 attachments_header_bytes(attached) + page_header_bytes(paging) +
                                     token_bytes,
                                 token_bytes, attached->count};
}

static bool moves_hold(const struct cache_op *op)
{
    const struct checkpoint *held = op->sequence->held;
    return !held || !op->checkpoint || held->serial <= op->checkpoint->serial;
}

static recurd_status plan_checkpoint(struct cache_op *op)
{
    const struct planned_size size = measure(op);
    if (plan_keeps_snapshot(op) &&
        (!moves_hold(op) || op->snapshot->claim.bytes + op->snapshot->claim.disk_bytes > 0))
        return RECURD_OK;
    struct room wanted = ledger_room(op->cache, op->sequence->model, size.bytes, size.extra_bytes);
    if (plan_last_page(op))
        ledger_add(&wanted, snapshot_holding_room(op->cache, plan_last_page(op)));
    if (cache_op_claim(op, wanted,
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
    if (!retired || retired->snapshot->attachments.count != size.attachment_count ||
        !paging_equal(&retired->snapshot->paging, plan_paging(op)))
        return ledger_file_bytes(op->sequence->model, size.bytes + size.extra_bytes);
    const size_t old_bytes = retired->snapshot->bytes +
                             prompt_file_bytes(retired->tokens, retired->snapshot->below != NULL);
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

/* Pages that no save has needed so far change their claims for room on the disk. */
static void plan_pages(const struct snapshot *last, struct room *wanted, struct room *freed)
{
    for (const struct snapshot *page = last; page && page->asked_saves == 0; page = page->below) {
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
    struct room wanted = {.disk_bytes = bytes};
    cache_op_keep_files(op, plan_last_page(op));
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
    if (op->checkpoint && op->checkpoint->saved == FILE_SAVE && plan_changes_cargo(op))
        op->role = FILE_SAVE; /* what replaces a save must be one too */
    return op->role == FILE_SAVE ? plan_save(op) : plan_checkpoint(op);
}
