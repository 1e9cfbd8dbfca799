/* A clean stop: first every sequence as it is, and then, while there is room, the checkpoints. */
#include "cache/ops/capture.h"
#include "cache/ops/saving.h"
#include "cache/ops/scheduled_checkpoint.h"

#include <stdlib.h>

enum {
    MOST_AT_ONCE = 32
};

/* Followed in memory by the checkpoints that are still to be written, each with a reference. */
struct stop {
    int64_t cursor;
    int64_t under_way;
    int64_t unsaved;
    struct error first_failure;
    size_t count;
    struct checkpoint *checkpoints[];
};

static recurd_status await_the_others(struct cache_op *op)
{
    const bool alone = TAILQ_FIRST(&op->cache->ops) == op && !TAILQ_NEXT(op, link);
    return alone ? RECURD_OK : CACHE_WAIT;
}

static void note_failure(struct stop *stop, const struct error *failure)
{
    if (stop->unsaved++ == 0)
        stop->first_failure = *failure;
}

static void on_sequence_saved(void *context, const struct cache_result *result)
{
    struct stop *stop = context;
    stop->under_way--;
    if (result->failure)
        note_failure(stop, result->failure);
}

static void on_checkpoint_saved(void *context, const struct cache_result *result)
{
    (void)result;
    ((struct stop *)context)->under_way--;
}

static struct checkpoint *with_drafts(struct cache *cache, struct sequence *sequence,
                                      struct error *error)
{
    const int32_t layers = sequence->model->layer_count;
    if (residency_seal(cache, sequence, error))
        return NULL;
    struct state_draft *drafts = calloc((size_t)layers, sizeof *drafts);
    struct checkpoint *made =
        drafts ? checkpoint_create(cache, sequence->backing, NULL, error) : NULL;
    if (!made) {
        free(drafts);
        error_set(error, RECURD_NO_MEMORY, "no memory to save sequence \"%.128s\"", sequence->id);
        return NULL;
    }
    for (int32_t layer = 0; layer < layers; layer++)
        drafts[layer] = sequence_take_draft(cache, sequence, layer);
    made->drafts = drafts;
    made->whole = false;
    checkpoint_list(cache, made, sequence);
    made->references--;
    return made;
}

/* A poisoned state is never saved, and a leased slot may hold half of a step. */
static recurd_status choose(struct cache *cache, struct sequence *sequence,
                            struct checkpoint **chosen, struct error *error)
{
    scheduled_checkpoint_abandon_all(cache, sequence);
    if (sequence->faulty_layers > 0 || (sequence->backing && snapshot_is_lost(sequence->backing))) {
        struct checkpoint *save = checkpoint_latest_save(sequence);
        cache_warn(cache, "sequence \"%.128s\" is poisoned or lost, and %s", sequence->id,
                   save ? "goes back to its last save" : "was never saved");
        residency_abandon_after(cache, sequence, save);
        residency_reset(cache, sequence, NULL);
        return RECURD_OK;
    }
    if (sequence->lease.phase != LEASE_NONE) {
        *chosen = checkpoint_before(sequence, INT64_MAX);
        cache_warn(cache, "sequence \"%.128s\" is leased, and %s", sequence->id,
                   *chosen ? "goes back to its last checkpoint" : "has no checkpoint to save");
        return RECURD_OK;
    }
    sequence->pinned = false;
    budget_note_fixed(cache, sequence);
    const bool new_drafts = sequence->drafted_layers > 0 &&
                            !(sequence->clean_checkpoint && !sequence->clean_checkpoint->whole);
    *chosen =
        new_drafts ? with_drafts(cache, sequence, error) : capture_clean(cache, sequence, error);
    return *chosen ? RECURD_OK : error->status;
}

static recurd_status save_sequences(struct cache_op *op)
{
    struct cache *cache = op->cache;
    struct stop *stop = op->state;
    const struct cache_args args = {on_sequence_saved, stop};
    while (stop->under_way < MOST_AT_ONCE) {
        struct sequence *sequence = cache_next(cache, &stop->cursor);
        struct checkpoint *chosen = NULL;
        struct error error;
        if (!sequence)
            return stop->under_way > 0 ? CACHE_WAIT : RECURD_OK;
        const recurd_status status = choose(cache, sequence, &chosen, &error);
        if (status == RECURD_OK && (!chosen || chosen->saved))
            continue;
        if (status || saving_start_checkpoint(cache, chosen, FILE_AUTO, &args, &error))
            note_failure(stop, &error);
        else
            stop->under_way++;
    }
    return CACHE_WAIT;
}

static void gather(struct stop *stop, const struct checkpoint_list *list, bool indexed)
{
    struct checkpoint *each = NULL;
    TAILQ_FOREACH (each, list, link) {
        if (each->indexed == indexed && !each->disk_file && !each->inherited && each->whole) {
            each->references++;
            stop->checkpoints[stop->count++] = each;
        }
    }
}

/* The last are written first, and those are the prefixes. */
static recurd_status gather_checkpoints(struct cache_op *op)
{
    struct cache *cache = op->cache;
    struct stop *stop = realloc(op->state, sizeof *stop + (size_t)cache->checkpoint_count *
                                                              sizeof(struct checkpoint *));
    if (!stop)
        return RECURD_OK;
    op->state = stop;
    for (int indexed = 0; indexed < 2; indexed++) {
        int64_t cursor = 0;
        for (const struct sequence *each; (each = cache_next(cache, &cursor)) != NULL;)
            if (checkpoint_latest_save(each))
                gather(stop, &each->checkpoints, indexed);
    }
    gather(stop, &cache->orphans, true);
    return RECURD_OK;
}

static recurd_status save_checkpoints(struct cache_op *op)
{
    struct stop *stop = op->state;
    const struct cache_args args = {on_checkpoint_saved, stop};
    while (stop->count > 0 && stop->under_way < MOST_AT_ONCE) {
        struct checkpoint *next = stop->checkpoints[--stop->count];
        const enum file_role role = next->owner ? FILE_KEPT : FILE_PREFIX;
        struct error error;
        stop->under_way +=
            next->listed && !saving_start_checkpoint(op->cache, next, role, &args, &error);
        checkpoint_release(op->cache, next);
    }
    return stop->under_way > 0 ? CACHE_WAIT : RECURD_OK;
}

static recurd_status report(struct cache_op *op)
{
    const struct stop *stop = op->state;
    if (stop->unsaved == 0)
        return RECURD_OK;
    op->error = stop->first_failure;
    return error_wrap(&op->error, "sequences that were not saved: %lld; the first",
                      (long long)stop->unsaved);
}

recurd_status cache_stop(struct cache *cache, const struct cache_args *args, struct error *error)
{
    static cache_op_step_fn *const waiting[] = {await_the_others, NULL};
    static cache_op_step_fn *const saving[] = {await_the_others,
                                               save_sequences,
                                               gather_checkpoints,
                                               save_checkpoints,
                                               state_dir_sweep_durably,
                                               report,
                                               NULL};
    static const struct cache_op_plan plans[] = {{waiting}, {saving}};
    struct stop *stop = calloc(1, sizeof *stop);
    struct cache_op *op =
        stop ? cache_op_start(cache, &plans[cache->state_dir.present], NULL, args, error) : NULL;
    if (!op) {
        free(stop);
        return error_set(error, RECURD_NO_MEMORY, "no memory to save the sequences");
    }
    op->state = stop;
    cache->stopping = true;
    return RECURD_OK;
}
