/*
 * A clean stop: first every sequence as it is, then the checkpoints while there is room, and last
 * the drain to the store. A sequence that cannot be saved does not hold up the others. It is
 * tried once more, and the stop then ends with the first such failure.
 */
#include "cache/engine/sweep.h"
#include "cache/objects/history.h"
#include "cache/ops/saving.h"
#include "cache/remote/upload.h"

#include <stdlib.h>

enum {
    MOST_AT_ONCE = 32
};

struct stop {
    int64_t cursor;
    struct children sequences;
    struct children written; /* the saves of checkpoints, which may fail */
    bool is_retrying;
    size_t count;
    struct checkpoint *checkpoints[]; /* still to be written, each with a reference */
};

static recurd_status await_the_others(struct cache_op *op)
{
    const bool alone = TAILQ_FIRST(&op->cache->ops) == op && !TAILQ_NEXT(op, link);
    return alone ? RECURD_OK : CACHE_WAIT;
}

static void prepare(struct cache *cache, struct sequence *sequence)
{
    history_abandon_all_declared(cache, sequence);
    sequence->pinned = false;
    history_note_fixed(cache, sequence);
    if (sequence->faulty_layers > 0 || (sequence->backing && snapshot_is_lost(sequence->backing))) {
        const struct checkpoint *save = checkpoint_latest_save(sequence);
        cache_warn(cache, "sequence \"%.128s\" is poisoned or lost, and %s", sequence->id,
                   save ? "goes back to its last save" : "was never saved");
        history_abandon_after(cache, sequence, save);
    } else if (sequence->lease.phase != LEASE_NONE) {
        cache_warn(cache, "sequence \"%.128s\" is leased, and %s", sequence->id,
                   checkpoint_latest_whole(sequence) ? "goes back to its last checkpoint"
                                                     : "has no checkpoint to save");
    }
}

/* Saves that lacked room may find it once the others have retired their older files. */
static bool starts_retry(struct stop *stop)
{
    if (stop->sequences.failed == 0 || stop->is_retrying)
        return false;
    *stop = (struct stop){.is_retrying = true};
    return true;
}

static recurd_status save_sequences(struct cache_op *op)
{
    struct stop *stop = op->state;
    struct children *saves = &stop->sequences;
    const struct cache_args args = {children_note, saves};
    while (saves->under_way < (stop->is_retrying ? 1 : MOST_AT_ONCE)) {
        struct sequence *sequence = cache_next(op->cache, &stop->cursor);
        struct error error;
        if (!sequence && (saves->under_way > 0 || !starts_retry(stop)))
            return saves->under_way > 0 ? CACHE_WAIT : RECURD_OK;
        if (!sequence || sequence->temporary)
            continue;
        if (!stop->is_retrying)
            prepare(op->cache, sequence);
        if (saving_start_automatic(op->cache, sequence, &args, &error))
            children_note_failure(saves, &error);
        else
            saves->under_way++;
    }
    return CACHE_WAIT;
}

/* The checkpoint that a sequence holds matters most, and then the prefixes. */
static int rank(const struct checkpoint *checkpoint)
{
    return checkpoint->held ? 2 : checkpoint_is_indexed(checkpoint);
}

static void gather(struct stop *stop, const struct checkpoint_list *list, int wanted_rank)
{
    struct checkpoint *each = NULL;
    TAILQ_FOREACH (each, list, link) {
        if (rank(each) == wanted_rank && !each->file && checkpoint_is_visible(each)) {
            each->references++;
            stop->checkpoints[stop->count++] = each;
        }
    }
}

/* The last of them are written first. */
static recurd_status gather_checkpoints(struct cache_op *op)
{
    struct cache *cache = op->cache;
    struct stop *stop = realloc(op->state, sizeof *stop + (size_t)cache->checkpoint_count *
                                                              sizeof(struct checkpoint *));
    if (!stop)
        return RECURD_OK;
    op->state = stop;
    for (int wanted_rank = 0; wanted_rank <= 2; wanted_rank++) {
        int64_t cursor = 0;
        for (const struct sequence *each; (each = cache_next(cache, &cursor)) != NULL;)
            if (checkpoint_latest_save(each)) {
                gather(stop, &each->retired, wanted_rank);
                gather(stop, &each->checkpoints, wanted_rank);
            }
        gather(stop, &cache->orphans, wanted_rank);
    }
    return RECURD_OK;
}

static recurd_status save_checkpoints(struct cache_op *op)
{
    struct stop *stop = op->state;
    const struct cache_args args = {children_note, &stop->written};
    while (stop->count > 0 && stop->written.under_way < MOST_AT_ONCE) {
        struct checkpoint *next = stop->checkpoints[--stop->count];
        const enum file_role role = next->owner  ? FILE_KEPT
                                    : next->home ? FILE_RETIRED
                                                 : FILE_PREFIX;
        struct error error;
        stop->written.under_way +=
            next->listed && !saving_start_checkpoint(op->cache, next, role, &args, &error);
        checkpoint_release(op->cache, next);
    }
    return stop->written.under_way > 0 ? CACHE_WAIT : RECURD_OK;
}

/* A failure to save says more than one to upload, so it takes that one's place. */
static void end(struct cache_op *op)
{
    const struct stop *stop = op->state;
    if (stop->sequences.failed == 0)
        return;
    op->error = stop->sequences.failure;
    error_wrap(&op->error, "sequences that were not saved: %lld; the first",
               (long long)stop->sequences.failed);
}

recurd_status cache_stop(struct cache *cache, const struct cache_args *args, struct error *error)
{
    static cache_op_step_fn *const waiting[] = {await_the_others, NULL};
    static cache_op_step_fn *const saving[] = {
        await_the_others, save_sequences, gather_checkpoints, save_checkpoints,
        sweep_durably,    upload_drain,   sweep_names,        NULL};
    static const struct cache_op_plan plans[] = {{waiting},
                                                 {saving, end, .state_bytes = sizeof(struct stop)}};
    if (!cache_op_start(cache, &plans[cache->config.has_state_dir], NULL, args, error))
        return error->status;
    cache->stopping = true;
    return RECURD_OK;
}
