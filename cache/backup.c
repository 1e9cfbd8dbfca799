/*
 * The cache's part of a backup: an automatic save of every sequence that has changed, and then the
 * caller's copy of the state directory. A save that fails ends the backup, which would lack it.
 */
#include "cache/engine/sweep.h"
#include "cache/ops/saving.h"

enum {
    MOST_AT_ONCE = 16
};

struct backup {
    cache_copy_fn *copy;
    int64_t cursor;
    struct children saves;
    uint64_t last_edition; /* of the checkpoints that the backup waits for */
};

static recurd_status save_sequences(struct cache_op *op)
{
    struct backup *self = op->state;
    const struct cache_args args = {children_note, &self->saves};
    struct sequence *sequence = NULL;
    while (self->saves.under_way < MOST_AT_ONCE && !self->saves.failure.status &&
           (sequence = cache_next(op->cache, &self->cursor)))
        self->saves.under_way +=
            !sequence->temporary &&
            !saving_start_automatic(op->cache, sequence, &args, &self->saves.failure);
    return children_await(op, &self->saves);
}

/* save_sequences() passes over a checkpoint that another operation was saving already. */
static recurd_status await_other_saves(struct cache_op *op)
{
    struct backup *self = op->state;
    const struct cache_op *each = NULL;
    if (self->last_edition == 0)
        self->last_edition = op->cache->latest_serial;
    TAILQ_FOREACH (each, &op->cache->ops, link)
        if (each->counted && each->checkpoint->edition <= self->last_edition)
            return CACHE_WAIT;
    return RECURD_OK;
}

static recurd_status copy_files(struct cache_op *op, struct error *error)
{
    return ((const struct backup *)op->state)->copy(op->args.context, error);
}

static recurd_status start_copy(struct cache_op *op)
{
    return cache_op_call(op, (struct thread_call){IO_THREAD_DISK, copy_files});
}

recurd_status cache_back_up(struct cache *cache, cache_copy_fn *copy, const struct cache_args *args,
                            struct error *error)
{
    static cache_op_step_fn *const steps[] = {save_sequences, await_other_saves, sweep_names,
                                              start_copy, NULL};
    static const struct cache_op_plan plan = {steps, .state_bytes = sizeof(struct backup)};
    if (!cache->config.has_state_dir)
        return error_set(error, RECURD_STORAGE,
                         "there is nothing to back up, since the daemon has no --state-dir");
    struct cache_op *op = cache_op_start(cache, &plan, NULL, args, error);
    if (!op)
        return error->status;
    ((struct backup *)op->state)->copy = copy;
    return RECURD_OK;
}
