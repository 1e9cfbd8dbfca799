/* Models' handles: defining, finding and describing a model, and the presets. */
#include "clients/c/client.h"

#include "protocol/base/dtype.h"
#include "protocol/base/limits.h"
#include "protocol/models/preset.h"

#include <stdlib.h>
#include <string.h>

/* The parameters of a layer that is being defined. */
struct parameter_list {
    const char *names[OP_INPUT_COUNT];
    struct tensor tensors[OP_INPUT_COUNT];
};

void model_drop(recurd_model *model)
{
    if (--model->references > 0)
        return;
    model->client->references--;
    free(model->name);
    free(model->revision);
    free(model);
}

static recurd_status make_handle(recurd_client *client, const struct model_definition *definition,
                                 recurd_model **handle, struct error *error)
{
    const size_t count = definition->layers.count;
    recurd_model *model = calloc(1, sizeof *model + count * sizeof model->layers[0]);
    if (!model)
        return error_set(error, RECURD_NO_MEMORY, "no memory for a model's handle");
    model->client = client;
    model->client->references++;
    model->references = 1;
    model->deterministic = definition->deterministic;
    model->layer_count = count;
    model->name = strdup(definition->model);
    model->revision = strdup(definition->revision ? definition->revision : "");

    recurd_status status = RECURD_OK;
    if (!model->name || !model->revision)
        status = error_set(error, RECURD_NO_MEMORY, "no memory for a model's handle");
    const struct layer_definition *layers = definition->layers.items;
    for (size_t i = 0; i < count && status == RECURD_OK; i++)
        status = command_layer_shape(&layers[i], &model->layers[i], error);
    if (status)
        model_drop(model);
    else
        *handle = model;
    return status;
}

static recurd_status read_layer(const recurd_layer *array, size_t index,
                                struct layer_definition *layer, struct parameter_list *parameters,
                                struct error *error)
{
    recurd_layer given;
    if (sized_read_element(&given, sizeof given, array, index, "recurd_layer", error))
        return error->status;
    *layer = (struct layer_definition){
        .op = given.op ? given.op : "",
        .key_heads = given.key_heads,
        .value_heads = given.value_heads,
        .key_dim = given.key_dim,
        .value_dim = given.value_dim,
        .parameters = {parameters->tensors, given.parameter_count, parameters->names},
        .num_householder = given.num_householder,
        .conv_width = given.conv_width,
        .spare_bytes = given.spare_bytes,
        .state_type = given.state_type == RECURD_BF16 ? dtype_name(RECURD_BF16) : NULL,
    };
    if (given.state_type != RECURD_F32 && given.state_type != RECURD_BF16)
        return error_set(error, RECURD_INVALID, "state_type must be fp32 or bf16");
    if (given.parameter_count > OP_INPUT_COUNT)
        return error_set(error, RECURD_INVALID, "no operator has %zu parameters",
                         given.parameter_count);
    for (size_t i = 0; i < given.parameter_count; i++)
        if (sized_read_tensor(given.parameters, i, &parameters->names[i], &parameters->tensors[i],
                              NULL, error))
            return error->status;
    struct op_shape shape;
    return command_layer_shape(layer, &shape, error);
}

static recurd_status define(recurd_client *client, const recurd_model_definition *given,
                            recurd_model **model, struct error *error)
{
    const size_t count = given->layer_count;
    if (count == 0 || count > LIMIT_LAYERS)
        return error_set(error, RECURD_INVALID, "a model has 1 to %d layers, not %zu", LIMIT_LAYERS,
                         count);
    struct layer_definition *layers = calloc(count, sizeof *layers);
    struct parameter_list *parameters = calloc(count, sizeof *parameters);
    if (!layers || !parameters) {
        free(layers);
        free(parameters);
        return error_set(error, RECURD_NO_MEMORY, "no memory for %zu layers", count);
    }

    recurd_status status = RECURD_OK;
    for (size_t i = 0; i < count && status == RECURD_OK; i++)
        if (read_layer(given->layers, i, &layers[i], &parameters[i], error))
            status = error_wrap(error, "layer %zu", i);
    const struct model_definition definition = {given->name ? given->name : "",
                                                given->revision,
                                                {layers, count, NULL},
                                                given->deterministic};
    if (status == RECURD_OK)
        status = client_ask(client, COMMAND_DEFINE, &definition, error)
                     ? make_handle(client, &definition, model, error)
                     : error->status;
    free(layers);
    free(parameters);
    return status;
}

recurd_status recurd_define(recurd_client *client, const recurd_model_definition *definition,
                            recurd_model **model)
{
    struct error error;
    recurd_model_definition given;
    *model = NULL;
    if (sized_read(&given, sizeof given, definition, "recurd_model_definition", &error))
        return client_fail(&error);
    const recurd_status status = client_enter(client);
    if (status)
        return status;
    return client_leave(client, define(client, &given, model, &error), &error);
}

recurd_status recurd_find_model(recurd_client *client, const char *name, recurd_model **model)
{
    struct error error;
    *model = NULL;
    const recurd_status status = client_enter(client);
    if (status)
        return status;
    const struct model_definition *found =
        client_ask(client, COMMAND_DESCRIBE, &(struct model_request){name}, &error);
    return client_leave(client, found ? make_handle(client, found, model, &error) : error.status,
                        &error);
}

recurd_status recurd_undefine(recurd_client *client, const char *name)
{
    return client_run(client, COMMAND_UNDEFINE, &(struct model_request){name}, NULL);
}

const char *recurd_model_name(const recurd_model *model)
{
    return model->name;
}

const char *recurd_model_revision(const recurd_model *model)
{
    return model->revision;
}

bool recurd_model_deterministic(const recurd_model *model)
{
    return model->deterministic;
}

size_t recurd_model_layer_count(const recurd_model *model)
{
    return model->layer_count;
}

recurd_status model_check_index(const recurd_model *model, size_t layer, struct error *error)
{
    if (layer >= model->layer_count)
        return error_set(error, RECURD_INVALID,
                         "there is no layer %zu: model \"%.128s\" has layers 0 to %zu", layer,
                         model->name, model->layer_count - 1);
    return RECURD_OK;
}

static recurd_status report_layer(const struct op_shape *shape, recurd_layer *layer,
                                  struct error *error)
{
    const recurd_layer own = {
        .op = op_describe(shape->kind)->name,
        .key_heads = shape->key_heads,
        .value_heads = shape->value_heads,
        .key_dim = shape->key_dim,
        .value_dim = shape->value_dim,
        .num_householder = shape->householders,
        .conv_width = shape->conv_width,
        .spare_bytes = shape->spare_bytes,
        .state_type = shape->state_type,
    };
    return sized_write(layer, &own, sizeof own, "recurd_layer", error);
}

recurd_status recurd_model_layer(const recurd_model *model, size_t index, recurd_layer *layer)
{
    struct error error;
    if (model_check_index(model, index, &error) ||
        report_layer(&model->layers[index], layer, &error))
        return client_fail(&error);
    return RECURD_OK;
}

void recurd_model_release(recurd_model *model)
{
    if (!model || client_enter(model->client))
        return;
    recurd_client *client = model->client;
    model_drop(model);
    client_leave(client, RECURD_OK, NULL);
}

const char *recurd_preset_name(size_t index)
{
    return preset_name(index);
}

recurd_status recurd_preset(const char *source, uint32_t flags, recurd_layer *layer, size_t *count)
{
    struct error error;
    struct preset preset;
    if (preset_find(source ? source : "", &preset, &error))
        return client_fail(&error);
    const struct op_shape shape = flags & RECURD_PRESET_BARE ? preset_bare(&preset) : preset.shape;
    *count = (size_t)preset.layers;
    return report_layer(&shape, layer, &error) ? client_fail(&error) : RECURD_OK;
}
