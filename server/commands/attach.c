/*
 * attach, map_pool and map_host: what a caller needs to run the kernels on the pool itself, or to
 * read the host tier. `attach` describes a model's slots, and the others send a descriptor over the
 * tether. All fail once that tether has closed.
 */
#include "protocol/base/limits.h"
#include "server/net/tethers.h"
#include "server/request/work.h"

#include <unistd.h>

struct parameter_list {
    const char *names[OP_INPUT_COUNT];
    struct tensor tensors[OP_INPUT_COUNT];
};

static struct wire_list list_parameters(const struct model_layer *layer,
                                        struct parameter_list *list)
{
    const struct op_descriptor *op = op_describe(layer->shape.kind);
    size_t count = 0;
    for (size_t i = 0; i < op->tensor_count; i++) {
        if (layer->held & 1U << op->tensors[i].input) {
            list->names[count] = op->tensors[i].name;
            list->tensors[count++] = layer->parameters[op->tensors[i].input];
        }
    }
    return (struct wire_list){list->tensors, count, list->names};
}

static recurd_status accept_attach(struct request *request)
{
    const struct attach_request *attach = request->body;
    const struct services *services = request->services;
    struct error *error = &request->error;
    struct model *model = NULL;
    if (!tethers_find(services->tethers, attach->tether, error) ||
        cache_find_model(services->cache, request->tenant, attach->model, &model, error) ||
        model_check_revision(model, attach->revision, error))
        return error->status;

    const size_t count = (size_t)model->layer_count;
    struct layer_layout *layers =
        request_allocate(request, count * (sizeof *layers + sizeof(struct parameter_list)));
    if (!layers)
        return error->status;
    struct parameter_list *parameters = (struct parameter_list *)(layers + count);
    for (size_t i = 0; i < count; i++) {
        const struct model_layer *layer = &model->layers[i];
        layers[i] = (struct layer_layout){(int64_t)layer->progress_offset,
                                          (int64_t)layer->state_offset, model_describe_layer(layer),
                                          (int64_t)layer->ring_offset, (int64_t)layer->ring_bytes};
        layers[i].definition.parameters = list_parameters(layer, &parameters[i]);
    }
    const struct attach_reply reply = {
        .device = device_describe(services->device)->uuid,
        .layout_version = model->ring_bytes > 0 ? POOL_LAYOUT_WITH_RINGS : POOL_LAYOUT_VERSION,
        .pool_bytes = (int64_t)services->cache->pool.reserved_bytes,
        .slot_count = services->cache->pool.slot_count,
        .instance = model->instance,
        .layers = {layers, count, NULL},
        .deterministic = model->deterministic,
    };
    return request_answer(request, &reply);
}

static recurd_status export_block(struct request *request)
{
    const struct map_pool_request *map = request->body;
    return pool_export(work_transfer(request)->pool, (size_t)map->offset, request->state,
                       &request->error);
}

static void finish_map(struct request *request)
{
    const struct map_pool_request *map = request->body;
    const struct device_block *block = request->state;
    struct error *error = &request->error;
    if (error->status) {
        request_refuse(request);
        return;
    }
    struct map_pool_reply reply = {.bytes = (int64_t)block->bytes};
    struct tether *tether = tethers_find(request->services->tethers, map->tether, error);
    if (tether)
        tether_pass(tether, block->descriptor, &reply.descriptor, error);
    close(block->descriptor);
    request_conclude(request, &reply);
}

static recurd_status accept_map(struct request *request)
{
    const struct map_pool_request *map = request->body;
    struct services *services = request->services;
    if (!tethers_find(services->tethers, map->tether, &request->error) ||
        !request_allocate(request, sizeof(struct device_block)))
        return request->error.status;
    return work_in_turn(request, (struct cache_task){0}, export_block, finish_map);
}

static recurd_status accept_map_host(struct request *request)
{
    const struct map_host_request *map = request->body;
    const struct host *host = &request->services->cache->host;
    struct error *error = &request->error;
    if (!host->is_shared)
        return error_set(error, RECURD_UNSUPPORTED,
                         "only a daemon on the CPU, with no --token-file, lends its host memory");
    struct map_pool_reply reply = {.bytes = (int64_t)host->bytes};
    struct tether *tether = tethers_find(request->services->tethers, map->tether, error);
    if (!tether || tether_pass(tether, host->descriptor, &reply.descriptor, error))
        return error->status;
    return request_answer(request, &reply);
}

const struct handler handle_attach = {.accept = accept_attach};
const struct handler handle_map_pool = {.accept = accept_map};
const struct handler handle_map_host = {.accept = accept_map_host};
