/* The commands that manage models: presets, define and undefine. */
#include "clients/cli/arguments.h"
#include "clients/cli/print.h"
#include "protocol/base/dtype.h"
#include "protocol/base/limits.h"

#include <stdlib.h>
#include <string.h>

/* As --bare and --state-type have it. */
static recurd_status read_preset(const struct invocation *invocation, const char *source,
                                 recurd_layer *layer, size_t *count, struct error *error)
{
    const uint32_t flags = arguments_switch(invocation, "bare") ? RECURD_PRESET_BARE : 0;
    const char *type = arguments_value(invocation, "state-type");
    *layer = (recurd_layer){.size = sizeof *layer};
    if (command_check(recurd_preset(source, flags, layer, count), error))
        return error->status;
    if (type && (!dtype_parse(type, &layer->state_type) || layer->state_type == RECURD_F16))
        return error_set(error, RECURD_INVALID,
                         "--state-type is \"%.64s\", but must be fp32 or bf16", type);
    return RECURD_OK;
}

static void add_row(json_t *rows, const char *name, const recurd_layer *layer, size_t count)
{
    const size_t elements = (size_t)layer->value_heads * layer->key_dim * layer->value_dim;
    const size_t bytes = count * elements * dtype_bytes(layer->state_type);
    json_array_append_new(rows, json_pack("{s:o, s:s, s:I, s:i, s:i, s:i, s:i, s:i, s:i, s:I}",
                                          "model", print_string(name), "op", layer->op, "layers",
                                          (json_int_t)count, "key_heads", layer->key_heads,
                                          "value_heads", layer->value_heads, "key_dim",
                                          layer->key_dim, "value_dim", layer->value_dim,
                                          "conv_width", layer->conv_width, "spare_bytes",
                                          layer->spare_bytes, "state_bytes", (json_int_t)bytes));
}

static recurd_status presets(struct invocation *invocation, struct error *error)
{
    const char *source = arguments_value(invocation, "from");
    invocation->result = json_array();
    for (size_t i = 0; source ? i == 0 : recurd_preset_name(i) != NULL; i++) {
        const char *name = source ? source : recurd_preset_name(i);
        recurd_layer layer;
        size_t count;
        if (read_preset(invocation, name, &layer, &count, error))
            return error->status;
        add_row(invocation->result, name, &layer, count);
    }
    return RECURD_OK;
}

/* Appends the layers of each --from, or else of the preset that has the model's name. */
static recurd_status gather(struct invocation *invocation, recurd_model_definition *definition,
                            recurd_layer *layers, struct error *error)
{
    const bool has_sources = arguments_value(invocation, "from");
    for (size_t i = 0; i < invocation->count; i++) {
        const struct argument *argument = &invocation->arguments[i];
        if (has_sources ? !argument->name || strcmp(argument->name, "from") != 0
                        : argument->name != NULL)
            continue;
        recurd_layer layer;
        size_t count;
        if (read_preset(invocation, argument->value, &layer, &count, error))
            return has_sources ? error->status : error_wrap(error, "there is no --from");
        if (definition->layer_count + count > LIMIT_LAYERS)
            return error_set(error, RECURD_INVALID, "a model has at most %d layers", LIMIT_LAYERS);
        add_row(invocation->result, definition->name, &layer, count);
        while (count-- > 0)
            layers[definition->layer_count++] = layer;
    }
    return RECURD_OK;
}

static recurd_status find_name(const struct invocation *invocation, const char **name,
                               struct error *error)
{
    *name = NULL;
    for (size_t i = 0; i < invocation->count; i++) {
        if (invocation->arguments[i].name)
            continue;
        if (*name)
            return error_set(error, RECURD_INVALID, "%s takes one NAME, but also got \"%.64s\"",
                             invocation->command->name, invocation->arguments[i].value);
        *name = invocation->arguments[i].value;
    }
    return RECURD_OK;
}

static recurd_status define(struct invocation *invocation, struct error *error)
{
    recurd_layer *layers = calloc(LIMIT_LAYERS, sizeof *layers);
    if (!layers)
        return error_set(error, RECURD_NO_MEMORY, "no memory for a model's layers");
    recurd_model_definition definition =
        RECURD_INIT(recurd_model_definition, .layers = layers,
                    .revision = arguments_value(invocation, "revision"),
                    .deterministic = arguments_switch(invocation, "deterministic"));
    recurd_model *model = NULL;
    invocation->result = json_array();
    const bool failed =
        find_name(invocation, &definition.name, error) ||
        gather(invocation, &definition, layers, error) ||
        command_check(recurd_define(invocation->client, &definition, &model), error);
    recurd_model_release(model);
    free(layers);
    return failed ? error->status : RECURD_OK;
}

static recurd_status undefine(struct invocation *invocation, struct error *error)
{
    const char *name;
    if (find_name(invocation, &name, error) ||
        command_check(recurd_undefine(invocation->client, name), error))
        return error->status;
    invocation->result = json_pack("{s:o}", "undefined", print_string(name));
    return RECURD_OK;
}

#define LAYER_FLAGS                                                                                \
    {"bare", NULL, .help = "leave out the convolution and the spare bytes"},                       \
    {                                                                                              \
        "state-type", "TYPE", .help = "fp32 (the default) or bf16"                                 \
    }

const struct command command_presets = {
    .name = "presets",
    .summary = "List the known models, or show the layers of a config.json",
    .flags =
        (const struct flag[]){
            {"from", "SOURCE", .help = "a known model, a config.json or its folder"},
            LAYER_FLAGS,
            {0},
        },
    .offline = true,
    .run = presets,
};

const struct command command_define = {
    .name = "define",
    .operands = "NAME",
    .summary = "Define a model from a known one, or from a config.json",
    .flags =
        (const struct flag[]){
            {"from", "SOURCE",
             .help = "a known model, a config.json or its folder (default: NAME); several add up"},
            {"revision", "TEXT", .help = "tells one set of weights from another"},
            {"deterministic", NULL, .help = "make results bit-equal whatever the batch"},
            LAYER_FLAGS,
            {0},
        },
    .run = define,
};

const struct command command_undefine = {
    .name = "undefine",
    .operands = "NAME",
    .summary = "Forget a model that has no sequences",
    .run = undefine,
};
