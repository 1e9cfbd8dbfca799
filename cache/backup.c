/*
 * The cache's part of a backup: an automatic save of every sequence that has changed, and then the
 * caller's copy of the state directory. A save that fails ends the backup, which would lack it.
 */
#include "cache/engine/sweep.h"
#include "cache/ops/saving.h"

#include <stdlib.h>

enum {
    MOST_AT_ONCE = 16
};

struct backup {
    cache_copy_fn *copy;
    int64_t cursor;
    int64_t under_way;
    uint64_t last_edition; /* of the checkpoints that the backup waits for */
    struct error failure;
};

static void on_saved(void *context, const struct cache_result *result)
{
    struct backup *self = context;
    self->under_way--;
    if (result->failure)
        self->failure = *result->failure;
}

static recurd_status save_sequences(struct cache_op *op)
{
    struct backup *self = op->state;
    const struct cache_args args = {on_saved, self};
    struct sequence *sequence = NULL;
    while (self->under_way < MOST_AT_ONCE && !self->failure.status &&
           (sequence = cache_next(op->cache, &self->cursor)))
        self->under_way += !sequence->temporary &&
                           !saving_start_automatic(op->cache, sequence, &args, &self->failure);
    return self->under_way > 0 ? CACHE_WAIT : (op->error = self->failure).status;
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
    static const struct cache_op_plan plan = {steps};
    if (!cache->config.has_state_dir)
        return error_set(error, RECURD_STORAGE,
                         "there is nothing to back up, since the daemon has no --state-dir");
    struct backup *self = calloc(1, sizeof *self);
    struct cache_op *op = self ? cache_op_start(cache, &plan, NULL, args, error) : NULL;
    if (!op) {
        free(self);
        return error_set(error, RECURD_NO_MEMORY, "no memory for a backup");
    }
    self->copy = copy;
    op->state = self;
    return RECURD_OK;
}
