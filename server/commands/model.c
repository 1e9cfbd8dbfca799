/*
 * define, describe and undefine. A definition is checked and copied off the loop if it is large,
 * and is answered once its file is written. It is refused as `full` if all models together would
 * take more host memory than --host-buffer-memory.
 */
#include "cache/cache.h"
#include "protocol/base/size.h"
#include "server/commands/cache_request.h"
#include "server/observe/log.h"

enum {
    LEAST_MODEL_BYTES = 32 << 20 /* so that turning shared buffers off leaves room for models */
};

/* Defining a model again takes no room. */
static recurd_status check_room(struct request *request, size_t bytes)
{
    const struct model_definition *definition = request->body;
    const struct cache *cache = request->services->cache;
    struct model *model = NULL;
    struct error absent;
    if (cache_find_model(cache, request->tenant, definition->model, &model, &absent) == RECURD_OK)
        return RECURD_OK;
    size_t used = 0;
    LIST_FOREACH (model, &cache->models, link)
        used += model->host_bytes;
    const size_t option = (size_t)request->services->options->host_buffer_bytes;
    const size_t most = option > LEAST_MODEL_BYTES ? option : LEAST_MODEL_BYTES;
    if (used + bytes > most)
        return error_set(
            &request->error, RECURD_FULL,
            "model \"%.128s\" needs at least %s of host memory, but models take %s of %s "
            "already; undefine one, or raise --host-buffer-memory",
            definition->model, size_text(bytes).text, size_text(used).text, size_text(most).text);
    return RECURD_OK;
}

/* A model takes more than its message, so one that is far too large is refused without a copy. */
static recurd_status check_define(struct request *request)
{
    return check_room(request, nng_msg_len(request->message));
}

/* The request's state is the model, until the cache takes it. */
static recurd_status prepare_define(struct request *request)
{
    const struct model_definition *definition = request->body;
    struct model *model = NULL;
    if (model_create(request->tenant, definition, &model, &request->error))
        return error_wrap(&request->error, "model \"%.128s\"", definition->model);
    request->state = model;
    return RECURD_OK;
}

static void release_define(struct request *request)
{
    model_release(request->state);
}

/* A model works without its file, and its first save tries again. */
static void on_stored(void *context, const struct cache_result *result)
{
    if (result->failure)
        log_line(LOG_LEVEL_WARNING, "a model has no file yet: %s", result->failure->message);
    request_answer(context, NULL);
}

static recurd_status accept_define(struct request *request)
{
    struct model *model = request->state;
    if (check_room(request, model->host_bytes))
        return request->error.status;
    request->state = NULL;
    struct cache *cache = request->services->cache;
    if (cache_define(cache, model, &model, &request->error))
        return request->error.status;
    return cache_store_model(cache, model, &(struct cache_args){on_stored, request},
                             &request->error);
}

static recurd_status accept_describe(struct request *request)
{
    const struct model_request *named = request->body;
    struct model *model = NULL;
    if (cache_request_find_model(request, named->model, NULL, &model))
        return request->error.status;

    const size_t count = (size_t)model->layer_count;
    struct layer_definition *layers = request_allocate(request, count * sizeof *layers);
    if (!layers)
        return request->error.status;
    for (size_t i = 0; i < count; i++)
        layers[i] = model_describe_layer(&model->layers[i]);
    const struct model_definition reply = {
        model->name, model->revision, {layers, count, NULL}, model->deterministic};
    return request_answer(request, &reply);
}

static recurd_status accept_undefine(struct request *request)
{
    const struct model_request *named = request->body;
    struct model *model = NULL;
    if (cache_request_find_model(request, named->model, NULL, &model))
        return request->error.status;
    return cache_undefine(request->services->cache, model,
                          &(struct cache_args){cache_request_answer, request}, &request->error);
}

const struct handler handle_define = {.check = check_define,
                                      .prepare = prepare_define,
                                      .accept = accept_define,
                                      .release = release_define};
const struct handler handle_describe = {.accept = accept_describe};
const struct handler handle_undefine = {.accept = accept_undefine};
