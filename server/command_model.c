/* define, describe and undefine. */
#include "server/request.h"
#include "server/server.h"

static recurd_status accept_define(struct request *request)
{
    const struct model_definition *definition = request->body;
    struct model *model = NULL;
    if (model_create(definition, &model, &request->error))
        return error_wrap(&request->error, "model \"%.128s\"", definition->model);
    if (cache_define(&request->server->cache, model, &request->error))
        return request->error.status;
    return request_answer(request, NULL);
}

static recurd_status accept_describe(struct request *request)
{
    const struct model_request *named = request->body;
    struct model *model = NULL;
    if (cache_find_model(&request->server->cache, named->model, &model, &request->error))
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
    if (cache_undefine(&request->server->cache, named->model, &request->error))
        return request->error.status;
    return request_answer(request, NULL);
}

const struct handler handle_define = {.accept = accept_define};
const struct handler handle_describe = {.accept = accept_describe};
const struct handler handle_undefine = {.accept = accept_undefine};
