/*
 * What the store is asked before a sequence is opened, created or deleted, or a prefix is sought.
 * Taking a sequence over has this order:
 *
 *   look       whose is it?
 *   set aside  what only an older copy here has
 *   remove     that copy, for good, since it would otherwise count as the owner's
 *   take       the conditional write, and the download
 *   import     its pages follow, and the file becomes the sequence's save
 *
 * If the store does not answer, a request that could get an empty or an outdated sequence fails
 * with RECURD_STORAGE, unless the configuration lets it go on. The others wait briefly, and go on.
 */
#include "cache/objects/ledger.h"
#include "cache/remote/download.h"

#include <string.h>

enum {
    BRIEF_MS = 1000
};

static cache_op_step_fn *const no_steps[] = {NULL};

static void make_optional(struct cache_op *op)
{
    const int64_t check_ms = op->cache->config.store_check_ms;
    exchange_make_optional(op, check_ms ? check_ms : BRIEF_MS);
}

/* The start of each step that calls the store. It ends the operation if nobody needs the answer. */
static recurd_status await_store(struct cache_op *op, enum io_thread thread)
{
    const struct exchange_state *self = exchange_of(op);
    const bool gives_up = !op->args.done || (self->optional && op->cache->remote.reads_fail);
    if (gives_up && !self->blocked)
        return error_set(&op->error, RECURD_TIMEOUT, "nobody waits for the store");
    return exchange_await(op, thread);
}

static recurd_status start_looking(struct cache_op *op)
{
    const recurd_status status = await_store(op, IO_THREAD_ASK);
    return status ? status : exchange_look(op);
}

/* Opening */

static recurd_status take(struct cache_op *op, struct error *error)
{
    struct exchange_state *self = exchange_of(op);
    return self->io->take(self->io->store, self->name, &self->model, &self->state, error);
}

static void after_take(struct cache_op *op)
{
    if (op->error.status == RECURD_NOT_FOUND) /* it was deleted meanwhile */
        op->error.status = cache_op_turn_to(op, no_steps);
}

/* The room is checked first, so that a daemon does not take over what it cannot hold. */
static recurd_status start_taking(struct cache_op *op)
{
    const recurd_status status = await_store(op, IO_THREAD_FETCH);
    struct room wanted = ledger_slot_room(op->cache, op->model);
    wanted.disk_bytes = wanted.file_bytes;
    if (status || ledger_check(op->cache, op->model, wanted, (struct room){0}, &op->error))
        return status ? status : op->error.status;
    return download_start(op, (struct thread_call){IO_THREAD_FETCH, take, after_take});
}

static recurd_status decide(struct cache_op *op)
{
    static cache_op_step_fn *const taking[] = {start_taking, download_finish, NULL};
    static cache_op_step_fn *const replacing[] = {exchange_set_aside, exchange_remove_here,
                                                  start_looking, decide, NULL};
    if (exchange_find(op))
        return cache_op_turn_to(op,
                                exchange_is_outdated(op) && op->args.done ? replacing : no_steps);
    return cache_op_turn_to(op, exchange_of(op)->standing == STORE_ABSENT ? no_steps : taking);
}

static cache_op_step_fn *const opening_steps[] = {start_looking, decide, NULL};

/* The first look takes no lock, so that it does not wait for the sequence's own upload. */
static recurd_status after_check(struct cache_op *op)
{
    struct sequence *sequence = exchange_find(op);
    if (sequence && !exchange_is_outdated(op)) {
        sequence_touch(op->cache, sequence); /* so that it is not moved out as idle just now */
        return RECURD_OK;
    }
    exchange_allow(op);
    exchange_lock(op, exchange_of(op)->name);
    return cache_op_turn_to(op, opening_steps);
}

static cache_op_step_fn *const checking_steps[] = {start_looking, after_check, NULL};

/* Prefixes */

static size_t longest_here(const struct cache_op *op)
{
    const struct checkpoint *found =
        checkpoint_match(op->cache, op->model, exchange_of(op)->prompt);
    return found ? (size_t)found->position : 0;
}

static recurd_status match(struct cache_op *op, struct error *error)
{
    struct exchange_state *self = exchange_of(op);
    const struct store_prefix prefix = exchange_prefix(op);
    return self->io->match(self->io->store, &prefix, self->known_tokens, &self->match, error);
}

static recurd_status start_matching(struct cache_op *op)
{
    if (!exchange_of(op)->prompt || longest_here(op) == exchange_of(op)->prompt->count)
        return cache_op_turn_to(op, no_steps);
    exchange_of(op)->known_tokens = longest_here(op);
    if (!exchange_of(op)->optional)
        make_optional(op);
    const recurd_status status = await_store(op, IO_THREAD_ASK);
    return status
               ? status
               : cache_op_call(op, (struct thread_call){IO_THREAD_ASK, match, exchange_note_read});
}

static recurd_status lock_match(struct cache_op *op)
{
    if (longest_here(op) >= exchange_of(op)->match.token_count)
        return cache_op_turn_to(op, no_steps);
    exchange_make_optional(op, op->cache->config.store_timeout_ms);
    exchange_lock(op, exchange_of(op)->match.key);
    return RECURD_OK;
}

static recurd_status fetch(struct cache_op *op, struct error *error)
{
    struct exchange_state *self = exchange_of(op);
    return self->io->fetch(self->io->store, &self->match, &self->state, error);
}

/* Another look-up may have brought the prefix while this one waited for the lock. */
static recurd_status start_fetching(struct cache_op *op)
{
    const recurd_status status = await_store(op, IO_THREAD_FETCH);
    if (status || longest_here(op) >= exchange_of(op)->match.token_count)
        return status ? status : cache_op_turn_to(op, no_steps);
    return download_start(op, (struct thread_call){IO_THREAD_FETCH, fetch});
}

/* New ids */

static recurd_status check_absent(struct cache_op *op)
{
    struct exchange_state *self = exchange_of(op);
    if (self->is_here || self->standing == STORE_ABSENT)
        return RECURD_OK;
    self->optional = false;
    return error_set(&op->error, RECURD_CONFLICT,
                     "sequence \"%.128s\" exists already, in the store", self->id);
}

static cache_op_step_fn *const creating_steps[] = {
    start_looking, check_absent, start_matching, lock_match, start_fetching, download_finish, NULL};

/* Deleting. The store goes first, so that a failure deletes nothing here. */

static recurd_status start_removal(struct cache_op *op)
{
    struct exchange_state *self = exchange_of(op);
    const struct sequence *sequence = exchange_find(op);
    const recurd_status status = await_store(op, IO_THREAD_ASK);
    if (status || (sequence && (sequence_check_epoch(sequence, self->epoch, &op->error) ||
                                sequence_check_unleased(sequence, &op->error))))
        return status ? status : op->error.status;
    return exchange_remove_there(op);
}

static cache_op_step_fn *const deleting_steps[] = {start_removal, NULL};

static void end(struct cache_op *op)
{
    const struct exchange_state *self = exchange_of(op);
    if (op->error.status && op->error.status != RECURD_TIMEOUT && self->match.token_count > 0)
        cache_warn(op->cache, "a published prefix is not used: %s", op->error.message);
    else if (op->error.status && op->model && !self->prompt && !self->creates)
        error_wrap(&op->error, "cannot open sequence \"%.128s\" from the store", self->id);
    exchange_end(op);
}

/* Mistakes in a request are left for its own handler to name. NULL means nothing to ask. */
static cache_op_step_fn *const *choose_steps(const struct cache *cache,
                                             const struct store_query *query,
                                             const struct sequence *here,
                                             const struct prompt *prompt)
{
    if (query->id ? !*query->id || strlen(query->id) > LIMIT_ID_BYTES : !prompt)
        return NULL;
    if (query->purpose == STORE_FOR_DELETE)
        return deleting_steps;
    if (query->purpose == STORE_FOR_OPEN)
        return !here ? opening_steps : here->model == query->model ? checking_steps : NULL;
    if (query->id && !here)
        return creating_steps;
    const struct checkpoint *found = prompt ? checkpoint_match(cache, query->model, prompt) : NULL;
    return prompt && (size_t)(found ? found->position : 0) < prompt->count ? creating_steps + 2
                                                                           : NULL;
}

/* An id that is locked may be on its way here, and one that is remembered is in the store. */
static bool can_do_without(const struct cache_op *op, enum store_purpose purpose,
                           const struct sequence *here)
{
    const struct exchange_state *self = exchange_of(op);
    const bool is_allowed = op->cache->config.store_check_ms > 0;
    if (purpose == STORE_FOR_OPEN)
        return here && is_allowed;
    if (self->blocked || self->io->remembers(self->io->store, self->name, -1))
        return false;
    if (purpose == STORE_FOR_DELETE)
        return here && !here->offered;
    return purpose == STORE_FOR_BRANCH || is_allowed;
}

bool cache_consult_store(struct cache *cache, const struct store_query *query,
                         const struct cache_args *args, struct error *error)
{
    static const struct cache_op_plan plan = {no_steps, end, .is_remote = true};
    struct sequence *here = NULL;
    struct error absent;
    if (!cache->io.remote.store)
        return false;
    if (query->id)
        cache_find(cache, query->tenant, query->id, &here, &absent);
    cache_op_step_fn *const *steps = choose_steps(cache, query, here, args->tokens);
    struct cache_op *op =
        steps ? exchange_start(cache, &plan, query->tenant, query->model, query->id, args, error)
              : NULL;
    if (!op)
        return false;
    struct exchange_state *self = exchange_of(op);
    cache_op_turn_to(op, steps);
    self->prompt = prompt_retain(args->tokens);
    self->epoch = query->epoch;
    self->creates = steps == creating_steps;
    self->was_here = steps == checking_steps;
    if (self->creates || steps == opening_steps || steps == deleting_steps)
        exchange_lock(op, self->name);
    exchange_allow(op);
    if (can_do_without(op, query->purpose, here))
        make_optional(op);
    return true;
}
