/* erase. It needs a condition, and refuses an empty one, which an unset variable would give. */
#include "server/commands/cache_request.h"

static void on_erased(void *context, const struct cache_result *result)
{
    struct request *request = cache_request_note(context, result);
    const struct cache_erased *erased = request->state;
    request_conclude(request, &(struct erase_reply){erased->sequences, erased->prefixes,
                                                    erased->published_prefixes});
}

static bool is_empty(const char *condition)
{
    return condition && !*condition;
}

static recurd_status accept_erase(struct request *request)
{
    const struct erase_request *body = request->body;
    if (!(body->model || body->salt || body->id_prefix) || is_empty(body->model) ||
        is_empty(body->salt) || is_empty(body->id_prefix))
        return error_set(&request->error, RECURD_INVALID,
                         "erase needs a model, a salt or an id prefix, and none may be empty");
    const struct cache_filter filter = {request->tenant, body->model, body->salt, body->id_prefix};
    struct cache_erased *erased = request_allocate(request, sizeof *erased);
    if (!erased)
        return request->error.status;
    return cache_erase(request->services->cache, &filter, erased,
                       &(struct cache_args){on_erased, request}, &request->error);
}

const struct handler handle_erase = {.accept = accept_erase};
