/*
 * Finds and makes shared checkpoints that no sequence stands behind. A put fails if a part is
 * missing or has been lost, or if it is to wait for a disk that cannot take it. In that last case
 * look-ups still find it, for as long as memory holds it.
 */
#include "cache/ops/capture.h"
#include "cache/ops/saving.h"

enum {
    MOST_HEIRS_OF_TURN = 2 /* its reply, and the next prompt if that has rewritten the reply */
};

int64_t cache_match(struct cache *cache, struct model *const *models, size_t count,
                    const struct prompt *tokens, const struct paging *paging,
                    struct checkpoint **found)
{
    size_t most = tokens->count;
    for (size_t i = 0, agreed = 0; agreed < count; i = (i + 1) % count) {
        found[i] = checkpoint_match_paged(cache, models[i], tokens, most, paging);
        if (!found[i]) {
            cache->counters.prefix_misses++;
            return 0;
        }
        agreed = found[i]->tokens->count == most ? agreed + 1 : 1;
        most = found[i]->tokens->count;
    }
    return (int64_t)most;
}

/* The state that was put at the longest shorter start of a prefix's tokens; or NULL. */
static struct checkpoint *find_parent(const struct cache *cache, const struct checkpoint *prefix)
{
    const struct snapshot *state = prefix->snapshot;
    struct checkpoint *found = checkpoint_match_paged(cache, state->model, prefix->tokens,
                                                      prefix->tokens->count - 1, &state->paging);
    return found && found->snapshot->was_put && !found->home ? found : NULL;
}

/*
 * A conversation leaves a state at each turn, and goes on from one of its last two. The one before
 * those hands its worth on and is the first to go, unless several conversations branch from it.
 */
static void supersede(struct cache *cache, const struct checkpoint *made)
{
    struct checkpoint *parent = find_parent(cache, made);
    if (!parent)
        return;
    if (++parent->snapshot->heirs > MOST_HEIRS_OF_TURN && parent->snapshot->cost == 0)
        parent->snapshot->cost = parent->position;
    struct checkpoint *before = find_parent(cache, parent);
    if (!before || before->snapshot->heirs > MOST_HEIRS_OF_TURN)
        return;
    parent->snapshot->cost += before->snapshot->cost;
    before->snapshot->cost = 0;
    snapshot_mark_cold(cache, before->snapshot);
}

static recurd_status create_orphan(struct cache_op *op)
{
    struct cache *cache = op->cache;
    const struct hold *hold = op->hold;
    struct snapshot *state = hold->held[hold->page_count];
    if (hold_link_pages(cache, hold, &op->error))
        return op->error.status;
    if (!state)
        return error_set(&op->error, RECURD_INVALID, "the state has not been put");
    if (hold_last_page(hold) && !state->below)
        snapshot_set_below(cache, state, hold_last_page(hold));
    if (snapshot_is_lost(state) || !page_all_there(state))
        return error_set(&op->error, RECURD_DAMAGED, "its file was damaged; offer it again");

    struct prompt *tokens = checkpoint_share_orphan_tokens(cache, hold->model, hold->tokens);
    struct checkpoint *made = checkpoint_create(cache, state, tokens, &op->error);
    prompt_release(tokens);
    if (!made)
        return op->error.status;
    made->shared = true;
    checkpoint_list(cache, made, NULL);
    checkpoint_index(cache, made);
    if (checkpoint_is_indexed(made))
        cache_op_set_checkpoint(op, made);
    else
        checkpoint_drop(cache, made);
    checkpoint_release(cache, made);
    if (op->checkpoint)
        supersede(cache, op->checkpoint);
    cache->counters.puts++;
    return RECURD_OK;
}

static recurd_status enlist(struct cache_op *op)
{
    const struct hold *hold = op->hold;
    if (hold->model->undefined)
        return error_set(&op->error, RECURD_NOT_FOUND, "its model has been undefined");
    cache_op_set_checkpoint(
        op, checkpoint_find_orphan(op->cache, hold->model, hold->tokens, &hold->paging));
    if (!op->checkpoint && create_orphan(op))
        return op->error.status;
    if (op->snapshot)
        snapshot_touch(op->cache, op->snapshot);
    op->result.position = (int64_t)hold->tokens->count;
    return RECURD_OK;
}

static recurd_status write_soon(struct cache_op *op)
{
    if (op->checkpoint && !op->checkpoint->file && op->cache->config.has_state_dir)
        checkpoint_set_unwritten(op->cache, op->checkpoint, true);
    return RECURD_OK;
}

static recurd_status write_now(struct cache_op *op)
{
    const struct cache_args child = {cache_op_resume, op};
    if (!op->checkpoint || capture_check_intact(op))
        return op->error.status;
    if (op->checkpoint->saving)
        return CACHE_WAIT;
    if (op->checkpoint->file)
        return RECURD_OK;
    return cache_op_await_child(
        op, saving_start_checkpoint(op->cache, op->checkpoint, FILE_PREFIX, &child, &op->error));
}

recurd_status cache_put(struct cache *cache, enum put_durability durability,
                        const struct cache_args *args, struct error *error)
{
    static cache_op_step_fn *const steps[][3] = {[PUT_IN_MEMORY] = {enlist},
                                                 [PUT_SOON] = {enlist, write_soon},
                                                 [PUT_ON_DISK] = {enlist, write_now}};
    static const struct cache_op_plan plans[] = {{steps[0]}, {steps[1]}, {steps[2]}};
    if (durability == PUT_ON_DISK && !cache->config.has_state_dir)
        return error_set(error, RECURD_STORAGE,
                         "nothing can be saved, since the daemon has no --state-dir");
    return cache_op_started(cache_op_start(cache, &plans[durability], NULL, args, error), error);
}
