#include "cache/remote/publish.h"

#include "cache/ops/saving.h"

enum {
    MOST_UNASKED = 64,
    MOST_PUBLISHING = 4 /* of those at once, since each keeps its checkpoint from eviction */
};

static recurd_status send_prefix(struct cache_op *op, struct error *error)
{
    const struct exchange_state *self = exchange_of(op);
    const struct store_prefix prefix = exchange_prefix(op);
    return self->io->publish(self->io->store, &prefix, &self->state, error);
}

static void after_sending(struct cache_op *op)
{
    op->cache->counters.store_publications += op->error.status == RECURD_OK;
    exchange_close_checkpoint(op);
}

recurd_status publish_checkpoint(struct cache_op *op)
{
    if (!op->checkpoint || exchange_await(op, IO_THREAD_SEND))
        return op->checkpoint ? CACHE_WAIT : RECURD_OK;
    const recurd_status status = exchange_open_checkpoint(op, op->checkpoint);
    return status ? status
                  : cache_op_call(op,
                                  (struct thread_call){IO_THREAD_SEND, send_prefix, after_sending});
}

static recurd_status leave_queue(struct cache_op *op)
{
    struct remote *remote = &op->cache->remote;
    const struct exchange_state *self = exchange_of(op);
    if (self->is_unasked && remote->reads_fail)
        return error_set(&op->error, RECURD_STORAGE, "the store is in doubt");
    if (self->is_unasked && remote->publishing == MOST_PUBLISHING)
        return CACHE_WAIT;
    struct checkpoint *found = checkpoint_match(op->cache, op->model, self->prompt);
    found =
        found && found->tokens->count == self->prompt->count ? checkpoint_shared_twin(found) : NULL;
    if (!found)
        return error_set(&op->error, RECURD_NOT_FOUND, "it has been evicted or erased");
    cache_op_set_checkpoint(op, found);
    remote->publishing += self->is_unasked;
    return RECURD_OK;
}

static recurd_status write_files(struct cache_op *op)
{
    struct checkpoint *checkpoint = op->checkpoint;
    const struct cache_args child = {cache_op_resume, op};
    if (checkpoint->saving)
        return CACHE_WAIT;
    if (checkpoint->file || !checkpoint->listed || checkpoint->home)
        return RECURD_OK;
    return cache_op_await_child(
        op, saving_start_checkpoint(op->cache, checkpoint, FILE_PREFIX, &child, &op->error));
}

static void end(struct cache_op *op)
{
    struct cache *cache = op->cache;
    cache->remote.unasked_publications -= exchange_of(op)->is_unasked;
    cache->remote.publishing -= exchange_of(op)->is_unasked && op->checkpoint;
    if (op->error.status) {
        cache->counters.store_failed_publications++;
        error_wrap(&op->error, "the checkpoint is stored, but not published");
    }
    exchange_end(op);
}

recurd_status cache_publish(struct cache *cache, struct model *model, struct prompt *tokens,
                            const struct cache_args *args, struct error *error)
{
    static cache_op_step_fn *const steps[] = {leave_queue, write_files, publish_checkpoint, NULL};
    static const struct cache_op_plan plan = {steps, end, .is_remote = true};
    struct cache_op *op = NULL;
    if (args || cache->remote.unasked_publications < MOST_UNASKED)
        op = exchange_start(cache, &plan, model->tenant, model, NULL, args, error);
    if (!op) {
        cache->counters.store_failed_publications++;
        return args ? error->status : RECURD_OK;
    }
    exchange_of(op)->prompt = prompt_retain(tokens);
    exchange_of(op)->is_unasked = !args;
    cache->remote.unasked_publications += !args;
    exchange_allow(op);
    return RECURD_OK;
}
