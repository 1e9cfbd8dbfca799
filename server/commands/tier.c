/*
 * pin, prefetch, offload and stats. None changes a state. Each move is refused as full if its tier
 * cannot take the sequence, and a prefetch checks all of its sequences before it starts any.
 */
#include "cache/cache.h"
#include "protocol/base/limits.h"
#include "server/commands/cache_request.h"

#include <string.h>

static recurd_status accept_pin(struct request *request)
{
    const struct pin_request *body = request->body;
    struct sequence *sequence = NULL;
    if (cache_request_find(request, body->id, body->epoch, &sequence))
        return request->error.status;
    return cache_pin(request->services->cache, sequence, body->pinned,
                     &(struct cache_args){cache_request_answer, request}, &request->error);
}

static void on_prefetched(void *context, const struct cache_result *result)
{
    struct request *request = cache_request_note(context, result);
    size_t *left = request->state;
    if (--*left == 0)
        request_conclude(request, NULL);
}

static recurd_status accept_prefetch(struct request *request)
{
    const struct prefetch_request *body = request->body;
    const char *const *ids = body->ids.items;
    struct cache *cache = request->services->cache;
    struct sequence *sequence = NULL;
    if (body->ids.count > LIMIT_ROWS)
        return error_set(&request->error, RECURD_TOO_LARGE,
                         "the request has %zu sequences, but the limit is %d", body->ids.count,
                         LIMIT_ROWS);
    for (size_t i = 0; i < body->ids.count; i++)
        if (cache_request_find(request, ids[i], 0, &sequence) ||
            cache_check_reach(cache, sequence, &request->error))
            return request->error.status;
    size_t *left = request_allocate(request, sizeof *left);
    if (!left)
        return request->error.status;

    const struct cache_args args = {body->wait ? on_prefetched : NULL, request};
    for (size_t i = 0; i < body->ids.count; i++)
        if (!cache_request_find(request, ids[i], 0, &sequence) &&
            !cache_prefetch(cache, sequence, &args, &request->error))
            *left += body->wait;
    if (*left == 0)
        request_conclude(request, NULL);
    return RECURD_OK;
}

static recurd_status accept_offload(struct request *request)
{
    const struct offload_request *body = request->body;
    const char *name = body->tier ? body->tier : "";
    const enum tier tier = strcmp(name, tier_name(TIER_HOST)) == 0 ? TIER_HOST : TIER_DISK;
    struct sequence *sequence = NULL;
    if (strcmp(name, tier_name(tier)) != 0)
        return error_set(&request->error, RECURD_INVALID, "the tier \"%.64s\" is not host or disk",
                         name);
    if (cache_request_find(request, body->id, body->epoch, &sequence))
        return request->error.status;
    return cache_offload(request->services->cache, sequence, tier,
                         &(struct cache_args){cache_request_answer, request}, &request->error);
}

static recurd_status accept_stats(struct request *request)
{
    struct stat_entry entries[CACHE_MAX_STATS];
    const size_t count = cache_stats(request->services->cache, entries);
    const char *names[CACHE_MAX_STATS];
    int64_t values[CACHE_MAX_STATS];
    for (size_t i = 0; i < count; i++) {
        names[i] = entries[i].name;
        values[i] = entries[i].value;
    }
    return request_answer(request, &(struct stats_reply){{values, count, names}});
}

const struct handler handle_pin = {.accept = accept_pin};
const struct handler handle_prefetch = {.accept = accept_prefetch};
const struct handler handle_offload = {.accept = accept_offload};
const struct handler handle_stats = {.accept = accept_stats};
