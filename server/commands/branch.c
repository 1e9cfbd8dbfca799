/*
 * fork, rewind and lookup. Each gives a sequence a new epoch and keeps a receipt, so that a repeat
 * gets the first answer. A new id is first checked against the store. A stale claim, an id that is
 * taken, or a lack of room refuses the request.
 */
#include "server/commands/cache_request.h"
#include "server/commands/comparison.h"
#include "server/request/temporaries.h"

static bool fetch_for_fork(struct request *request)
{
    const struct fork_request *body = request->body;
    return cache_request_consult_store(request, (struct store_query){STORE_FOR_BRANCH, body->id},
                                       NULL);
}

static recurd_status accept_fork(struct request *request)
{
    const struct fork_request *body = request->body;
    const struct cache_args args = {cache_request_answer_epoch, request, body->at};
    struct cache *cache = request->services->cache;
    struct sequence *sequence = NULL;
    struct sequence *branch = cache_request_repeated(request, body->id);
    if (branch)
        return cache_request_answer_again(request, branch);
    if (cache_request_find_claimed(request, &body->sequence, body->tether, &sequence) ||
        cache_request_find_replaced(request, sequence->model, body->id, 0, &branch) ||
        request_issue_receipt(request) ||
        cache_create(cache, sequence->model, body->id, &branch, &request->error) ||
        cache_fork(cache, sequence, branch, &args, &request->error))
        return request->error.status;
    if (body->temporary)
        temporaries_add(request, branch);
    return cache_request_keep_receipt(request, branch);
}

static recurd_status accept_rewind(struct request *request)
{
    const struct rewind_request *body = request->body;
    const struct cache_args args = {cache_request_answer_epoch, request, {true, body->position}};
    struct sequence *sequence = cache_request_repeated(request, body->sequence.id);
    if (sequence)
        return cache_request_answer_again(request, sequence);
    if (body->sequence.epoch == 0)
        return error_set(&request->error, RECURD_INVALID,
                         "a rewind needs the epoch that open reported");
    if (cache_request_find_claimed(request, &body->sequence, 0, &sequence) ||
        request_issue_receipt(request) ||
        cache_rewind(request->services->cache, sequence, &args, &request->error))
        return request->error.status;
    return cache_request_keep_receipt(request, sequence);
}

static recurd_status prepare_lookup(struct request *request)
{
    const struct lookup_request *body = request->body;
    struct cache_args *args = request_allocate(request, sizeof *args);
    if (!args)
        return request->error.status;
    *args = (struct cache_args){cache_request_answer_epoch, request};
    args->tokens = request->tokens =
        cache_request_read_prompt(request, body->tokens, body->salt, &body->context);
    return args->tokens ? RECURD_OK : request->error.status;
}

static bool consult_for_lookup(struct request *request)
{
    const struct lookup_request *body = request->body;
    struct store_query query = {STORE_FOR_LOOKUP, body->id};
    return !cache_request_find_model(request, body->model, body->revision, &query.model) &&
           cache_request_consult_store(request, query, request->tokens);
}

static bool fetch_for_lookup(struct request *request)
{
    const struct lookup_request *body = request->body;
    struct model *model = NULL;
    return !cache_request_find_model(request, body->model, body->revision, &model) &&
           comparison_fetch(request,
                            (struct comparison_args){&model, 1, !body->id, consult_for_lookup});
}

static recurd_status only_look(struct request *request, const struct model *model)
{
    const struct checkpoint *found =
        checkpoint_match(request->services->cache, model, request->tokens);
    struct epoch_reply reply = {0};
    if (found)
        reply =
            (struct epoch_reply){.position = found->position,
                                 .tier = tier_name(snapshot_tier(found->snapshot, TIER_DEVICE))};
    return request_answer(request, &reply);
}

static recurd_status accept_lookup(struct request *request)
{
    const struct lookup_request *body = request->body;
    struct cache *cache = request->services->cache;
    struct model *model = NULL;
    struct sequence *sequence = cache_request_repeated(request, body->id);
    if (sequence)
        return cache_request_answer_again(request, sequence);
    if (cache_request_find_model(request, body->model, body->revision, &model))
        return request->error.status;
    if (!body->id)
        return only_look(request, model);

    const bool created = body->replaces == 0;
    if (cache_request_find_replaced(request, model, body->id, body->replaces, &sequence) ||
        request_issue_receipt(request) ||
        (created && cache_create(cache, model, body->id, &sequence, &request->error)) ||
        cache_look_up(cache, sequence, created, request->state, &request->error))
        return request->error.status;
    if (created && body->temporary)
        temporaries_add(request, sequence);
    return cache_request_keep_receipt(request, sequence);
}

const struct handler handle_fork = {
    .fetch = fetch_for_fork, .accept = accept_fork, .changes_state = true};
const struct handler handle_rewind = {.accept = accept_rewind, .changes_state = true};
const struct handler handle_lookup = {.prepare = prepare_lookup,
                                      .fetch = fetch_for_lookup,
                                      .accept = accept_lookup,
                                      .changes_state = true};
