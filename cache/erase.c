/*
 * Erases all that matches a filter. It waits for what was accepted before, deletes the sequences
 * here as `delete` does, has the store remove what only it holds, and last drops the shared
 * prefixes, since both deleting a sequence and a look-up in the store can leave one.
 *
 * After a failure it deletes no further sequence, but still drops the prefixes here.
 */
#include "cache/engine/sweep.h"
#include "cache/remote/exchange.h"

#include <string.h>

enum {
    MOST_AT_ONCE = 32 /* deletions, which share their syncs of the directory */
};

struct deletion {
    struct cache_op *op;         /* NULL while this is unused */
    char id[LIMIT_ID_BYTES + 1]; /* the sequence may go while the store is asked */
};

struct erasing {
    struct cache_filter filter;
    struct cache_erased *erased;
    int64_t cursor;
    struct error failure;
    struct deletion deletions[MOST_AT_ONCE];
};

/* Sequences */

static void on_deleted(void *context, const struct cache_result *result)
{
    struct deletion *deletion = context;
    struct erasing *self = deletion->op->state;
    deletion->op = NULL;
    if (result->failure)
        self->failure = *result->failure;
    else
        self->erased->sequences++;
}

static void delete_here(void *context, const struct cache_result *in_store)
{
    struct deletion *deletion = context;
    struct cache *cache = deletion->op->cache;
    const struct erasing *self = deletion->op->state;
    struct sequence *sequence = NULL;
    struct error error;
    if (in_store->failure ||
        cache_find(cache, self->filter.tenant, deletion->id, &sequence, &error))
        on_deleted(deletion, in_store);
    else if (cache_remove(cache, sequence, &(struct cache_args){on_deleted, deletion}, &error))
        on_deleted(deletion, &(struct cache_result){&error});
}

static void start_deletion(struct cache_op *op, struct deletion *deletion, const char *id)
{
    const struct erasing *self = op->state;
    const struct store_query query = {STORE_FOR_DELETE, id, .tenant = self->filter.tenant};
    struct error error = {0};
    deletion->op = op;
    memcpy(deletion->id, id, strlen(id) + 1);
    if (!cache_consult_store(op->cache, &query, &(struct cache_args){delete_here, deletion},
                             &error))
        delete_here(deletion, &(struct cache_result){error.status ? &error : NULL});
}

static struct sequence *next_match(const struct cache *cache, const struct cache_filter *filter,
                                   int64_t *cursor)
{
    struct sequence *sequence = cache_next(cache, cursor);
    while (sequence && !cache_filter_has_sequence(filter, sequence))
        sequence = cache_next(cache, cursor);
    return sequence;
}

static recurd_status delete_sequences(struct cache_op *op)
{
    struct erasing *self = op->state;
    bool waits = false;
    for (struct deletion *each = self->deletions; each < self->deletions + MOST_AT_ONCE; each++) {
        const struct sequence *sequence = NULL;
        while (!each->op && !self->failure.status &&
               (sequence = next_match(op->cache, &self->filter, &self->cursor)))
            start_deletion(op, each, sequence->id);
        waits |= each->op != NULL;
    }
    return waits ? CACHE_WAIT : (op->error = self->failure).status;
}

/* The store. These are steps of a child, whose context is the erasing operation. */

static recurd_status scan(struct cache_op *child, struct error *error)
{
    const struct erasing *self = ((const struct cache_op *)child->args.context)->state;
    const struct store_io *io = exchange_of(child)->io;
    return io->erase(io->store, &self->filter, self->erased, error);
}

static recurd_status start_scan(struct cache_op *child)
{
    return cache_op_call(child, (struct thread_call){IO_THREAD_SEND, scan});
}

static recurd_status run_in_store(struct cache_op *op, cache_op_step_fn *const *steps)
{
    static const struct cache_op_plan plan = {NULL, exchange_end, .is_remote = true};
    if (!op->cache->io.remote.store)
        return RECURD_OK;
    const struct cache_args args = {cache_op_resume, op};
    struct cache_op *child = exchange_start(op->cache, &plan, "", NULL, NULL, &args, &op->error);
    return child ? cache_op_await_child(op, cache_op_turn_to(child, steps)) : CACHE_WAIT;
}

static recurd_status erase_in_store(struct cache_op *op)
{
    static cache_op_step_fn *const steps[] = {cache_op_await_earlier, start_scan, NULL};
    return run_in_store(op, steps);
}

static recurd_status await_downloads(struct cache_op *op)
{
    static cache_op_step_fn *const steps[] = {cache_op_await_earlier, NULL};
    return run_in_store(op, steps);
}

/* Prefixes */

static recurd_status drop_prefixes(struct cache_op *op)
{
    const struct erasing *self = op->state;
    for (struct checkpoint *each = TAILQ_FIRST(&op->cache->orphans), *next; each; each = next) {
        next = TAILQ_NEXT(each, link);
        if (cache_filter_has_prefix(&self->filter, each)) {
            checkpoint_drop(op->cache, each);
            self->erased->prefixes++;
        }
    }
    state_dir_erase_overtaken(&op->cache->state_dir, &self->filter, NULL);

    /* Pages that a hold still keeps must not be offered as present. Their salt is not known. */
    struct model *model = NULL;
    if (!self->filter.salt && !self->filter.id_prefix &&
        !cache_find_model(op->cache, self->filter.tenant, self->filter.model, &model,
                          &(struct error){0}))
        page_forget_names(op->cache, model);
    return RECURD_OK;
}

static void end(struct cache_op *op)
{
    if (op->error.status == RECURD_OK)
        return;
    drop_prefixes(op);
    error_wrap(&op->error, "only a part may be erased; erase again");
}

recurd_status cache_erase(struct cache *cache, const struct cache_filter *filter,
                          struct cache_erased *erased, const struct cache_args *args,
                          struct error *error)
{
    static cache_op_step_fn *const steps[] = {cache_op_await_earlier,
                                              delete_sequences,
                                              erase_in_store,
                                              await_downloads,
                                              drop_prefixes,
                                              sweep_durably,
                                              NULL};
    static const struct cache_op_plan plan = {steps, end, .state_bytes = sizeof(struct erasing)};
    const struct sequence *leased = NULL;
    LIST_FOREACH (leased, &cache->leased, lease.link)
        if (cache_filter_has_sequence(filter, leased))
            return sequence_check_unleased(leased, error);
    struct cache_op *op = cache_op_start(cache, &plan, NULL, args, error);
    if (!op)
        return error->status;
    struct erasing *self = op->state;
    self->filter = *filter;
    self->erased = erased;
    return RECURD_OK;
}
