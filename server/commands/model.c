/* define, describe and undefine. */
#include "cache/disk/model_file.h"
#include "server/commands/cache_request.h"
#include "server/observe/log.h"

/* A model works without its file, and its first save tries again. */
static void on_stored(void *context, const struct cache_result *result)
{
    if (result->failure)
        log_line(LOG_LEVEL_WARNING, "a model has no file yet: %s", result->failure->message);
    request_answer(context, NULL);
}

static recurd_status accept_define(struct request *request)
{
    const struct model_definition *definition = request->body;
    struct model *model = NULL;
    if (model_create(request->tenant, definition, &model, &request->error))
        return error_wrap(&request->error, "model \"%.128s\"", definition->model);
    struct cache *cache = request->services->cache;
    if (cache_define(cache, model, &model, &request->error))
        return request->error.status;
    if (!cache->state_dir.present || model_file_is_stored(model))
        return request_answer(request, NULL);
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

const struct handler handle_define = {.accept = accept_define};
const struct handler handle_describe = {.accept = accept_describe};
const struct handler handle_undefine = {.accept = accept_undefine};
