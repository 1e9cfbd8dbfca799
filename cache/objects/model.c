#include "cache/objects/model.h"

#include "cache/memory/pool.h"
#include "kernels/advance.h"
#include "protocol/base/dtype.h"
#include "protocol/base/limits.h"
#include "protocol/base/size.h"

#include <stdlib.h>
#include <string.h>

enum {
    HEADER_FIXED_BYTES = 1024,
    HEADER_TENSOR_BYTES = 192
};

static recurd_status keep_parameters(struct model_layer *layer, const struct op_call *call,
                                     struct error *error)
{
    for (unsigned input = 0; input < OP_INPUT_COUNT; input++) {
        const struct tensor *given = &call->inputs[input];
        if (given->rank == 0)
            continue;
        float *values = malloc(tensor_elements(given) * sizeof *values);
        if (!values)
            return error_set(error, RECURD_NO_MEMORY, "no memory for the parameters");
        dtype_to_f32(given->dtype, given->data, values, tensor_elements(given));
        layer->parameters[input] = *given;
        layer->parameters[input].dtype = RECURD_F32;
        layer->parameters[input].data = values;
        layer->held |= 1U << input;
    }
    return RECURD_OK;
}

static recurd_status define_layer(struct model_layer *layer, const struct layer_definition *given,
                                  struct error *error)
{
    if (command_layer_shape(given, &layer->shape, error))
        return error->status;

    struct op_call call;
    op_call_init(&call, &layer->shape);
    const struct wire_list *named = &given->parameters;
    if (op_call_hold(&call, named->names, named->items, named->count, error) ||
        op_call_check_finite(&call, error))
        return error->status;
    return keep_parameters(layer, &call, error);
}

static void lay_out_slot(struct model *model)
{
    const size_t record_bytes = sizeof(struct advance_progress);
    size_t offset = size_round_up((size_t)model->layer_count * record_bytes, POOL_ALIGNMENT);
    for (int32_t i = 0; i < model->layer_count; i++) {
        struct model_layer *layer = &model->layers[i];
        layer->progress_offset = (size_t)i * record_bytes;
        layer->state_offset = offset;
        offset += size_round_up(op_layout(&layer->shape).bytes, POOL_ALIGNMENT);
    }
    model->slot_bytes = offset;
}

static void bound_header(struct model *model)
{
    model->header_bytes = HEADER_FIXED_BYTES + 2 * (strlen(model->name) + strlen(model->revision));
    for (int32_t i = 0; i < model->layer_count; i++) {
        const struct op_shape *shape = &model->layers[i].shape;
        const size_t parts = 1U + (shape->conv_width > 0) + (shape->spare_bytes > 0);
        model->header_bytes += 2 * parts * HEADER_TENSOR_BYTES; /* each may have padding */
    }
}

static recurd_status keep_definition(struct model *model, const struct model_definition *definition,
                                     struct error *error)
{
    struct wire_writer writer = {0};
    command_write_request(&writer, COMMAND_DEFINE, definition);
    writer = (struct wire_writer){malloc(writer.length), .capacity = writer.length};
    if (!writer.buffer)
        return error_set(error, RECURD_NO_MEMORY, "no memory for the model");
    command_write_request(&writer, COMMAND_DEFINE, definition);
    model->definition = (struct wire_bytes){writer.buffer, writer.length};
    model->host_bytes = writer.length + (size_t)model->layer_count * sizeof model->layers[0];
    for (int32_t i = 0; i < model->layer_count; i++)
        for (size_t input = 0; input < OP_INPUT_COUNT; input++)
            if (model->layers[i].held & 1U << input)
                model->host_bytes += tensor_bytes(&model->layers[i].parameters[input]);
    return RECURD_OK;
}

static recurd_status fill(struct model *model, const struct model_definition *definition,
                          struct error *error)
{
    model->deterministic = definition->deterministic;
    model->name = strdup(definition->model);
    model->revision = strdup(definition->revision ? definition->revision : "");
    if (!model->tenant || !model->name || !model->revision)
        return error_set(error, RECURD_NO_MEMORY, "no memory for the model");
    if (model->name[0] == '\0' || strlen(model->name) > LIMIT_NAME_BYTES)
        return error_set(error, RECURD_INVALID, "a model's name has 1 to %d bytes, not %zu",
                         LIMIT_NAME_BYTES, strlen(model->name));
    if (strlen(model->revision) > LIMIT_NAME_BYTES)
        return error_set(error, RECURD_INVALID, "a revision has at most %d bytes, not %zu",
                         LIMIT_NAME_BYTES, strlen(model->revision));

    const struct layer_definition *layers = definition->layers.items;
    for (int32_t i = 0; i < model->layer_count; i++)
        if (define_layer(&model->layers[i], &layers[i], error))
            return error_wrap(error, "layer %d", i);
    lay_out_slot(model);
    bound_header(model);
    return keep_definition(model, definition, error);
}

recurd_status model_create(const char *tenant, const struct model_definition *definition,
                           struct model **model, struct error *error)
{
    const size_t layers = definition->layers.count;
    if (layers == 0 || layers > LIMIT_LAYERS)
        return error_set(error, RECURD_INVALID, "a model has 1 to %d layers, not %zu", LIMIT_LAYERS,
                         layers);
    struct model *created = calloc(1, sizeof *created + layers * sizeof created->layers[0]);
    if (!created)
        return error_set(error, RECURD_NO_MEMORY, "no memory for the model");
    created->layer_count = (int32_t)layers;
    created->references = 1;
    created->tenant = strdup(tenant);
    if (fill(created, definition, error)) {
        model_release(created);
        return error->status;
    }
    *model = created;
    return RECURD_OK;
}

struct model *model_retain(struct model *model)
{
    model->references++;
    return model;
}

void model_release(struct model *model)
{
    if (!model || --model->references > 0)
        return;
    for (int32_t i = 0; i < model->layer_count; i++)
        for (size_t input = 0; input < OP_INPUT_COUNT; input++)
            free((void *)model->layers[i].parameters[input].data);
    free((void *)model->definition.data);
    free(model->tenant);
    free(model->name);
    free(model->revision);
    free(model);
}

static bool same_parameters(const struct model_layer *a, const struct model_layer *b)
{
    for (size_t input = 0; input < OP_INPUT_COUNT; input++)
        if (!tensor_equal(&a->parameters[input], &b->parameters[input]))
            return false;
    return true;
}

static recurd_status find_difference(const struct model *defined, const struct model *offered,
                                     struct error *error)
{
    if (strcmp(defined->revision, offered->revision) != 0)
        return error_set(error, RECURD_CONFLICT, "its revision is \"%.64s\", not \"%.64s\"",
                         defined->revision, offered->revision);
    if (defined->deterministic != offered->deterministic)
        return error_set(error, RECURD_CONFLICT, "it is %sdeterministic",
                         defined->deterministic ? "" : "not ");
    if (defined->layer_count != offered->layer_count)
        return error_set(error, RECURD_CONFLICT, "its layer count is %d, not %d",
                         defined->layer_count, offered->layer_count);
    for (int32_t i = 0; i < defined->layer_count; i++) {
        const struct op_shape *shape = &defined->layers[i].shape;
        if (!op_same_shape(shape, &offered->layers[i].shape))
            return error_set(error, RECURD_CONFLICT,
                             "its layer %d is %s with %d/%d heads of %d x %d, conv_width %d, "
                             "spare_bytes %d, num_householder %d and a %s state",
                             i, op_describe(shape->kind)->name, shape->key_heads,
                             shape->value_heads, shape->key_dim, shape->value_dim,
                             shape->conv_width, shape->spare_bytes, shape->householders,
                             dtype_name(shape->state_type));
        if (!same_parameters(&defined->layers[i], &offered->layers[i]))
            return error_set(error, RECURD_CONFLICT, "its layer %d has other parameters", i);
    }
    return RECURD_OK;
}

recurd_status model_check_same(const struct model *defined, const struct model *offered,
                               struct error *error)
{
    if (find_difference(defined, offered, error))
        return error_wrap(error, "a different model is called \"%.128s\" already", defined->name);
    return RECURD_OK;
}

recurd_status model_check_revision(const struct model *model, const char *revision,
                                   struct error *error)
{
    if (revision && strcmp(revision, model->revision) != 0)
        return error_set(error, RECURD_CONFLICT,
                         "model \"%.128s\" has revision \"%.64s\", not \"%.64s\"", model->name,
                         model->revision, revision);
    return RECURD_OK;
}

struct layer_definition model_describe_layer(const struct model_layer *layer)
{
    return command_describe_layer(&layer->shape);
}

recurd_status model_describe_slot(const struct model *model, const int64_t *positions,
                                  const struct state_draft *drafts, struct state_slot *slot,
                                  struct error *error)
{
    const size_t count = (size_t)model->layer_count;
    struct state_layer *layers = calloc(count, sizeof *layers);
    *slot = (struct state_slot){model->name, model->revision, layers, count, model->slot_bytes};
    if (!layers)
        return error_set(error, RECURD_NO_MEMORY, "no memory to describe a state");
    for (size_t i = 0; i < count; i++)
        layers[i] = (struct state_layer){model->layers[i].shape, model->layers[i].state_offset,
                                         positions ? positions[i] : 0,
                                         drafts ? drafts[i] : (struct state_draft){0}};
    return RECURD_OK;
}

recurd_status model_check_layer(const struct model *model, int32_t layer, struct error *error)
{
    if (layer >= model->layer_count)
        return error_set(error, RECURD_INVALID,
                         "there is no layer %d: model \"%.128s\" has layers 0 to %d", layer,
                         model->name, model->layer_count - 1);
    return RECURD_OK;
}
