/*
 * match, offer, put and release: whole checkpoints that no sequence stands behind. Token ids are
 * copied, and pages are named, off the loop if the message is large. A hit that cannot be promised
 * room is a miss, and an offer that cannot is `full`.
 */
#include "server/request/holds.h"

#include "server/commands/cache_request.h"
#include "server/commands/comparison.h"

#include <stdlib.h>
#include <string.h>

struct matching {
    size_t consulted; /* how many of the models the store has been asked about */
};

static recurd_status prepare_match(struct request *request)
{
    const struct match_request *body = request->body;
    struct matching *self = request_allocate(request, sizeof *self);
    if (!self)
        return request->error.status;
    if (body->models.count == 0 || body->models.count > LIMIT_RANKS)
        return error_set(&request->error, RECURD_INVALID, "a match names 1 to %d models, not %zu",
                         LIMIT_RANKS, body->models.count);
    request->tokens = cache_request_read_prompt(request, body->tokens, body->salt, &body->context);
    return request->tokens ? RECURD_OK : request->error.status;
}

static recurd_status find_rank(struct request *request, size_t rank, struct model **model)
{
    const struct model_choice *choices =
        ((const struct match_request *)request->body)->models.items;
    return cache_request_find_model(request, choices[rank].model, choices[rank].revision, model);
}

static recurd_status find_ranks(struct request *request, struct model **models)
{
    const struct match_request *body = request->body;
    for (size_t rank = 0; rank < body->models.count; rank++)
        if (find_rank(request, rank, &models[rank]))
            return request->error.status;
    return RECURD_OK;
}

static void on_consulted(void *context, const struct cache_result *result);

static bool consult_store(struct request *request)
{
    const struct match_request *body = request->body;
    struct matching *self = request->state;
    const struct cache_args args = {on_consulted, request, .tokens = request->tokens};
    struct store_query query = {STORE_FOR_LOOKUP, .tenant = request->tenant};
    while (request->error.status == RECURD_OK && self->consulted < body->models.count)
        if (!find_rank(request, self->consulted++, &query.model) &&
            cache_consult_store(request->services->cache, &query, &args, &request->error))
            return true;
    return false;
}

static void on_consulted(void *context, const struct cache_result *result)
{
    struct request *request = cache_request_note(context, result);
    request->found_in_store |= result->found_in_store;
    if (!consult_store(request))
        request_resume(request);
}

static bool fetch_for_match(struct request *request)
{
    const struct match_request *body = request->body;
    struct model *models[LIMIT_RANKS];
    return !find_ranks(request, models) &&
           comparison_fetch(
               request, (struct comparison_args){models, body->models.count, true, consult_store});
}

static struct match_reply describe_hit(const struct request *request,
                                       struct checkpoint *const *found, size_t count)
{
    enum tier slowest = TIER_DEVICE;
    for (size_t i = 0; i < count; i++) {
        const enum tier tier = snapshot_slowest_tier(found[i]->snapshot);
        slowest = tier > slowest ? tier : slowest;
    }
    return (struct match_reply){found[0]->position,
                                request->found_in_store ? "store" : tier_name(slowest),
                                found[0]->snapshot->paging};
}

static recurd_status accept_match(struct request *request)
{
    const struct match_request *body = request->body;
    const size_t count = body->models.count;
    struct cache *cache = request->services->cache;
    struct model *models[LIMIT_RANKS];
    struct checkpoint *found[LIMIT_RANKS];
    if (find_ranks(request, models))
        return request->error.status;
    const struct paging *paging = body->paging.page_tokens ? &body->paging : NULL;
    struct hold *hold = NULL;
    struct error no_room;
    if (cache_match(cache, models, count, request->tokens, paging, found) == 0 ||
        (body->hold && !(hold = hold_hit(cache, found, count, &no_room))))
        return request_answer(request, &(struct match_reply){0});
    struct match_reply reply = describe_hit(request, found, count);
    if (hold && holds_add(request, hold, &reply.hold))
        return request->error.status;
    return request_answer(request, &reply);
}

static recurd_status check_offer(struct request *request)
{
    const struct offer_request *body = request->body;
    if (cache_request_enter_model(request, body->model, body->revision))
        return request->error.status;
    if (body->tokens.length == 0)
        return error_set(&request->error, RECURD_INVALID, "an offer needs at least one token");
    return paging_check(&body->paging, body->tokens.length / sizeof(int32_t), &request->error);
}

/* The request's state is the names of the pages, from malloc(), until the hold takes them. */
static recurd_status prepare_offer(struct request *request)
{
    const struct offer_request *body = request->body;
    request->tokens = cache_request_read_prompt(request, body->tokens, body->salt, &body->context);
    if (request->tokens)
        request->state =
            page_names(request->model, request->tokens, &body->paging, &request->error);
    return request->error.status;
}

static recurd_status accept_offer(struct request *request)
{
    const struct offer_request *body = request->body;
    struct hold *hold = hold_offer(request->services->cache, request->model, request->tokens,
                                   &body->paging, request->state, &request->error);
    request->state = NULL;
    if (!hold)
        return request->error.status;
    struct offer_reply reply = {.present = (int64_t)hold_leading_pages(hold),
                                .stored = hold->held[hold->page_count] != NULL};
    return holds_add(request, hold, &reply.hold) ? request->error.status
                                                 : request_answer(request, &reply);
}

static void release_offer(struct request *request)
{
    free(request->state);
}

static void publish(void *context, const struct cache_result *result)
{
    struct request *request = cache_request_note(context, result);
    const char *level = ((const struct put_request *)request->body)->durability;
    const struct hold *hold = request->hold;
    const struct cache_args args = {cache_request_answer, request};
    const bool waits = level && strcmp(level, "disk") == 0;
    if (result->failure ||
        cache_publish(request->services->cache, hold->model, hold->tokens, waits ? &args : NULL,
                      &request->error) ||
        !waits)
        request_conclude(request, NULL);
}

static recurd_status accept_put(struct request *request)
{
    const struct put_request *body = request->body;
    const char *level = body->durability;
    const struct cache_args args = {body->publish ? publish : cache_request_answer, request,
                                    .hold = holds_find(request, body->hold, true)};
    if (!args.hold)
        return request->error.status;
    if (level && strcmp(level, "memory") != 0 && strcmp(level, "disk") != 0)
        return error_set(&request->error, RECURD_INVALID,
                         "the durability \"%.64s\" is not memory or disk", level);
    if (body->publish && !request->services->cache->io.remote.store)
        return error_set(&request->error, RECURD_STORAGE, "the daemon has no --store");
    request->hold = body->publish ? hold_retain(args.hold) : NULL;
    const enum put_durability durability = !level                       ? PUT_SOON
                                           : strcmp(level, "disk") == 0 ? PUT_ON_DISK
                                                                        : PUT_IN_MEMORY;
    return cache_put(request->services->cache, durability, &args, &request->error);
}

static recurd_status accept_release(struct request *request)
{
    const struct release_request *body = request->body;
    const struct hold *hold = body->borrowed ? holds_find(request, body->hold, false) : NULL;
    if (request->error.status)
        return request->error.status;
    if (hold && !cache_loans_stayed(hold))
        return error_set(&request->error, RECURD_STALE,
                         "a part has left host memory since it was lent; get the parts again");
    holds_release(request, body->hold);
    return request_answer(request, NULL);
}

const struct handler handle_match = {
    .prepare = prepare_match, .fetch = fetch_for_match, .accept = accept_match};
const struct handler handle_offer = {.check = check_offer,
                                     .prepare = prepare_offer,
                                     .accept = accept_offer,
                                     .release = release_offer};
const struct handler handle_put = {.accept = accept_put};
const struct handler handle_release = {.accept = accept_release};
