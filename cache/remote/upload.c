#include "cache/remote/upload.h"

#include "cache/ops/saving.h"
#include "cache/remote/exchange.h"
#include "cache/remote/publish.h"

enum {
    MOST_IN_BACKGROUND = 6, /* of the threads that send */
    RETRY_MS = 250,
    MOST_IDLE_SEEN = 256 /* in one tick */
};

static cache_op_step_fn *const no_steps[] = {NULL};

/*
 * The store keeps one state of a sequence, and without its attachments or pages that may be of no
 * use. So a hidden save replaces none that has them, and none at all unless it is whole. That does
 * not hold for the last upload before the copy here goes.
 */
static struct checkpoint *choose(const struct sequence *sequence, bool is_last)
{
    struct checkpoint *latest = checkpoint_latest_save(sequence);
    struct checkpoint *whole = NULL;
    if (is_last || !latest || latest->kind != CHECKPOINT_HIDDEN)
        return latest;
    for (struct checkpoint *each = latest; each; each = TAILQ_PREV(each, checkpoint_list, link)) {
        whole = !whole && each->saved && each->whole ? each : whole;
        if (each->saved && checkpoint_is_visible(each))
            return snapshot_has_cargo(each->snapshot) ? each : whole;
    }
    return whole ? whole : latest;
}

/* Sending */

/* The directory's memory is not trusted if a caller waits, or if the copy here is about to go. */
static recurd_status send_sequence(struct cache_op *op, struct error *error)
{
    struct exchange_state *self = exchange_of(op);
    const struct store_io *io = self->io;
    self->sent = !io->remembers(io->store, self->name, self->state.file);
    if (!self->sent && op->background && !self->used)
        return RECURD_OK;
    return io->save(io->store, self->name, &self->model, &self->state, error);
}

static void after_sending(struct cache_op *op)
{
    struct cache *cache = op->cache;
    const struct exchange_state *self = exchange_of(op);
    struct sequence *sequence = exchange_find(op);
    const recurd_status status = op->error.status;
    cache->counters.store_saves += status == RECURD_OK && self->sent;
    cache->counters.store_conflicts += status == RECURD_CONFLICT;
    if (status == RECURD_STORAGE && !cache->remote.writes_fail)
        cache_warn(cache, "an upload failed, and will be tried again: %s", op->error.message);
    cache->remote.writes_fail = status == RECURD_STORAGE;
    if (status == RECURD_OK && sequence)
        sequence->uploaded = self->edition;
    exchange_close_checkpoint(op);
}

static recurd_status start_sending(struct cache_op *op)
{
    struct exchange_state *self = exchange_of(op);
    struct sequence *sequence = exchange_find(op);
    if (exchange_await(op, IO_THREAD_SEND))
        return CACHE_WAIT;
    if (!sequence || sequence->model != op->model ||
        (self->epoch && sequence->epoch != self->epoch))
        return error_set(&op->error, RECURD_CONFLICT,
                         "it has since been deleted, rewound, or taken over by another owner");
    struct checkpoint *chosen = NULL; /* or it is the one that has been written out */
    if (!op->file) {
        chosen = choose(sequence, op->cache->remote.draining || self->used);
        sequence_enlist(sequence, LINK_UPLOAD, NULL);
        self->edition = chosen ? chosen->edition : 0;
    }
    const recurd_status status = exchange_open_checkpoint(op, chosen);
    if (status)
        return status;
    sequence->offered = true;
    return cache_op_call(op, (struct thread_call){IO_THREAD_SEND, send_sequence, after_sending});
}

static bool may_pass(recurd_status status)
{
    return status == RECURD_STORAGE || status == RECURD_BUSY || status == RECURD_NO_MEMORY ||
           status == RECURD_FULL || status == RECURD_DEVICE;
}

static void end_upload(struct cache_op *op)
{
    struct cache *cache = op->cache;
    struct remote *remote = &cache->remote;
    struct sequence *sequence = exchange_find(op);
    if (exchange_of(op)->uploads && may_pass(op->error.status)) {
        cache->counters.store_failed_saves++;
        remote->last_failure = op->error;
        remote->retry_at_ms = cache->now_ms + RETRY_MS;
        if (sequence)
            sequence_enlist(sequence, LINK_UPLOAD, &remote->owed);
    } else {
        remote->progress_ms = cache->now_ms;
        if (op->error.status && op->background && sequence)
            cache_warn(cache, "sequence \"%.128s\" stays as it is in the store: %s", sequence->id,
                       op->error.message);
    }
    remote->background_ops -= op->background;
    exchange_end(op);
}

/* Saves that a caller waits for */

static void on_saved(void *context, const struct cache_result *result)
{
    struct cache_op *op = context;
    struct exchange_state *self = exchange_of(op);
    cache_op_resume(op, result);
    if (result->failure) {
        self->uploads = false;
        return;
    }
    op->result.position = result->position;
    self->epoch = result->sequence->epoch;
    self->is_saved = true;
    if (self->publishes) {
        cache_op_set_checkpoint(op, result->checkpoint);
        self->prompt = prompt_retain(result->checkpoint->tokens);
    }
    exchange_lock(op, self->name);
    exchange_allow(op);
}

recurd_status cache_save_to_store(struct cache *cache, struct sequence *sequence, bool uploads,
                                  bool publishes, const struct cache_args *args,
                                  struct error *error)
{
    static cache_op_step_fn *const steps[] = {start_sending, publish_checkpoint, NULL};
    static const struct cache_op_plan plans[] = {{steps + 1, end_upload, .is_remote = true},
                                                 {steps, end_upload, .is_remote = true}};
    if (!cache->io.remote.store)
        return error_set(error, RECURD_STORAGE, "the daemon has no --store");
    struct cache_op *op = exchange_start(cache, &plans[uploads], sequence->model->tenant,
                                         sequence->model, sequence->id, NULL, error);
    if (!op)
        return error->status;
    struct cache_args child = *args;
    child.share |= publishes;
    child.done = on_saved;
    child.context = op;
    if (cache_op_await_child(op, cache_save(cache, sequence, &child, error)))
        return error->status;
    op->args = *args;
    exchange_of(op)->uploads = uploads;
    exchange_of(op)->publishes = publishes;
    return RECURD_OK;
}

/* The background */

static struct cache_op *start_background(struct cache *cache, const struct sequence *sequence,
                                         cache_op_step_fn *const *steps)
{
    static const struct cache_op_plan plan = {no_steps, end_upload, .is_remote = true};
    const struct remote *remote = &cache->remote;
    const int32_t most = remote->draining ? io_thread_width(IO_THREAD_SEND) : MOST_IN_BACKGROUND;
    struct error too_many;
    if (remote->background_ops >= most || cache->now_ms < remote->retry_at_ms ||
        (remote->reads_fail && !remote->draining))
        return NULL;
    struct cache_op *op = exchange_start(cache, &plan, sequence->model->tenant, sequence->model,
                                         sequence->id, NULL, &too_many);
    if (!op)
        return NULL;
    cache_op_turn_to(op, steps);
    exchange_lock(op, exchange_of(op)->name);
    exchange_of(op)->uploads = true;
    op->background = true;
    cache->remote.background_ops++;
    return op;
}

static bool is_uploaded(const struct cache *cache, const struct sequence *sequence)
{
    const struct checkpoint *chosen = choose(sequence, cache->remote.draining);
    return !chosen || chosen->edition == sequence->uploaded || sequence->temporary;
}

/* An upload that was ahead in the line may have done the work, or the sequence may have gone. */
static recurd_status check_owed(struct cache_op *op)
{
    const struct sequence *sequence = exchange_find(op);
    if (exchange_await(op, IO_THREAD_SEND))
        return CACHE_WAIT;
    return !sequence || is_uploaded(op->cache, sequence) ? cache_op_turn_to(op, no_steps)
                                                         : RECURD_OK;
}

static bool has_given_up(const struct cache *cache)
{
    const struct remote *remote = &cache->remote;
    return remote->last_failure.status &&
           cache->now_ms - remote->progress_ms >= cache->config.store_timeout_ms;
}

bool upload_start_owed(struct cache *cache)
{
    static cache_op_step_fn *const steps[] = {check_owed, start_sending, NULL};
    bool changed = false;
    if (cache->stopping && (!cache->remote.draining || has_given_up(cache)))
        return false;
    for (struct sequence *sequence; (sequence = TAILQ_FIRST(&cache->remote.owed)); changed = true) {
        if (!is_uploaded(cache, sequence) && !start_background(cache, sequence, steps))
            break;
        sequence_enlist(sequence, LINK_UPLOAD, NULL);
    }
    return changed;
}

/* Idle sequences */

static recurd_status check_still_idle(struct cache_op *op)
{
    const struct sequence *sequence = exchange_find(op);
    if (exchange_of(op)->blocked)
        return CACHE_WAIT;
    const bool is_idle = sequence && sequence->used == exchange_of(op)->used &&
                         sequence->tickets_out == 0 && !sequence->fixed && !op->cache->stopping;
    return is_idle ? RECURD_OK : cache_op_turn_to(op, no_steps);
}

static recurd_status save_idle(struct cache_op *op)
{
    const struct cache_args child = {cache_op_resume, op};
    return cache_op_await_child(
        op, saving_start_automatic(op->cache, exchange_find(op), &child, &op->error));
}

/* The copy here may go only if its very state is in the store, or is no longer the sequence's. */
static recurd_status check_sent(struct cache_op *op)
{
    const struct sequence *sequence = exchange_find(op);
    const struct checkpoint *clean = sequence->clean_checkpoint;
    const bool may_go = exchange_is_outdated(op) || (clean && clean->edition == sequence->uploaded);
    return may_go ? RECURD_OK : cache_op_turn_to(op, no_steps);
}

/* A copy that another daemon has taken over or deleted goes without an upload. */
static recurd_status send_if_ours(struct cache_op *op)
{
    return exchange_is_outdated(op) ? RECURD_OK : start_sending(op);
}

/* Looking at a sequence counts as a use, so one that must stay is left alone for a while. */
static void move_out_idle(struct cache *cache)
{
    static cache_op_step_fn *const steps[] = {
        check_still_idle,     save_idle,  exchange_look,      send_if_ours,
        check_still_idle,     check_sent, exchange_set_aside, check_still_idle,
        exchange_remove_here, NULL};
    for (int seen = 0; seen < MOST_IDLE_SEEN; seen++) {
        struct sequence *sequence = TAILQ_FIRST(&cache->by_use);
        if (!sequence || cache->now_ms - sequence->used_ms < cache->config.store_after_ms)
            return;
        const bool stays =
            sequence->fixed || sequence->temporary || !sequence_will_be_whole(sequence);
        struct cache_op *op = stays ? NULL : start_background(cache, sequence, steps);
        if (!stays && !op)
            return;
        sequence_touch(cache, sequence);
        if (op)
            exchange_of(op)->used = sequence->used;
    }
}

static recurd_status count_expiration(struct cache_op *op)
{
    op->cache->counters.expirations++;
    return RECURD_OK;
}

bool upload_expire(struct cache *cache, struct sequence *sequence)
{
    static cache_op_step_fn *const steps[] = {check_still_idle, exchange_remove_there,
                                              check_still_idle, exchange_remove_here,
                                              count_expiration, NULL};
    struct cache_op *op = start_background(cache, sequence, steps);
    if (op) {
        sequence_touch(cache, sequence);
        exchange_of(op)->used = sequence->used;
    }
    return op != NULL;
}

/* Chores */

static recurd_status probe(struct cache_op *op, struct error *error)
{
    const struct store_io *io = exchange_of(op)->io;
    return io->probe(io->store, &(bool){false}, error);
}

static recurd_status sweep(struct cache_op *op, struct error *error)
{
    struct exchange_state *self = exchange_of(op);
    return self->io->sweep(self->io->store, &self->swept, error);
}

static recurd_status start_chore(struct cache_op *op)
{
    if (op->cache->remote.reads_fail)
        return cache_op_call(op, (struct thread_call){IO_THREAD_ASK, probe, exchange_note_read});
    op->cache->remote.sweep_at_ms = op->cache->now_ms + op->cache->config.store_sweep_ms;
    return cache_op_call(op, (struct thread_call){IO_THREAD_SEND, sweep});
}

static void end_chore(struct cache_op *op)
{
    op->cache->counters.store_swept += exchange_of(op)->swept;
    op->cache->remote.chore_at_ms = op->cache->now_ms + RETRY_MS;
    exchange_end(op);
}

void upload_tick(struct cache *cache)
{
    static cache_op_step_fn *const steps[] = {start_chore, NULL};
    static const struct cache_op_plan plan = {steps, end_chore, .is_remote = true};
    struct remote *remote = &cache->remote;
    struct error too_many;
    exchange_check_deadlines(cache);
    remote->has_news |= remote->op_count > 0; /* one may wait for the disk, which sends none */
    if (cache->stopping)
        return;
    if (cache->now_ms >= remote->chore_at_ms &&
        (remote->reads_fail || cache->now_ms >= remote->sweep_at_ms) &&
        exchange_start(cache, &plan, "", NULL, NULL, NULL, &too_many))
        remote->chore_at_ms = INT64_MAX;
    if (cache->config.store_after_ms > 0)
        move_out_idle(cache);
}

/* The drain */

recurd_status cache_explain_unfinished_stop(const struct cache *cache, struct error *error)
{
    const struct remote *remote = &cache->remote;
    if (!remote->draining)
        return error_set(error, RECURD_TIMEOUT, "stopped before every sequence was saved");
    *error = remote->last_failure;
    if (!error->status)
        error_set(error, RECURD_TIMEOUT, "there was no time");
    return error_wrap(error, "every sequence is saved on the disk, but not all are in the store");
}

recurd_status upload_drain(struct cache_op *op)
{
    struct cache *cache = op->cache;
    struct remote *remote = &cache->remote;
    if (!cache->io.remote.store || !cache->config.store_drains)
        return RECURD_OK;
    int64_t cursor = 0;
    for (struct sequence *each; !remote->draining && (each = cache_next(cache, &cursor));)
        sequence_enlist(each, LINK_UPLOAD, &remote->owed);
    if (!remote->draining) {
        remote->draining = true;
        remote->progress_ms = cache->now_ms;
        remote->last_failure.status = RECURD_OK;
    }
    if (remote->background_ops + remote->unasked_publications > 0 ||
        (!TAILQ_EMPTY(&remote->owed) && !has_given_up(cache)))
        return CACHE_WAIT;
    return TAILQ_EMPTY(&remote->owed) ? RECURD_OK
                                      : cache_explain_unfinished_stop(cache, &op->error);
}
