/* The commands that manage models: presets, define and undefine. */
#include "clients/cli/command.h"
#include "clients/cli/print.h"
#include "protocol/base/dtype.h"
#include "protocol/base/limits.h"

/* Reads a source as --bare and --state-type ask, and adds a row for it to the result. */
static recurd_status add_preset(struct invocation *invocation, const char *name, const char *source,
                                recurd_layer *layer, size_t *count, struct error *error)
{
    const uint32_t flags = invocation->args.bare ? RECURD_PRESET_BARE : 0;
    *layer = (recurd_layer){.size = sizeof *layer};
    if (command_check(recurd_preset(source, flags, layer, count), error))
        return error->status;
    layer->state_type = invocation->args.state_type;
    const size_t elements = (size_t)layer->value_heads * layer->key_dim * layer->value_dim;
    const size_t bytes = *count * elements * dtype_bytes(layer->state_type);
    json_array_append_new(
        invocation->result,
        json_pack("{s:o, s:s, s:I, s:i, s:i, s:i, s:i, s:i, s:i, s:I}", "model", print_string(name),
                  "op", layer->op, "layers", (json_int_t)*count, "key_heads", layer->key_heads,
                  "value_heads", layer->value_heads, "key_dim", layer->key_dim, "value_dim",
                  layer->value_dim, "conv_width", layer->conv_width, "spare_bytes",
                  layer->spare_bytes, "state_bytes", (json_int_t)bytes));
    return RECURD_OK;
}

recurd_status command_presets(struct invocation *invocation, struct error *error)
{
    const struct words *sources = &invocation->args.sources;
    const char *name;
    invocation->result = json_array();
    for (size_t i = 0; (name = sources->count ? sources->items[i] : recurd_preset_name(i)); i++)
        if (add_preset(invocation, name, name, &(recurd_layer){0}, &(size_t){0}, error))
            return error->status;
    return RECURD_OK;
}

/* The layers are those of each --from, or else of the preset that has the model's name. */
recurd_status command_define(struct invocation *invocation, struct error *error)
{
    static recurd_layer layers[LIMIT_LAYERS];
    const struct arguments *args = &invocation->args;
    const struct words *sources = args->sources.count ? &args->sources : &args->operands;
    recurd_model_definition definition =
        RECURD_INIT(recurd_model_definition, .name = args->operands.items[0], .layers = layers,
                    .revision = args->revision, .deterministic = args->deterministic);
    invocation->result = json_array();
    for (const char **source = sources->items; *source; source++) {
        recurd_layer layer;
        size_t count;
        if (add_preset(invocation, definition.name, *source, &layer, &count, error))
            return args->sources.count ? error->status : error_wrap(error, "there is no --from");
        if (definition.layer_count + count > LIMIT_LAYERS)
            return error_set(error, RECURD_INVALID, "a model has at most %d layers", LIMIT_LAYERS);
        while (count-- > 0)
            layers[definition.layer_count++] = layer;
    }
    return command_check(recurd_define(invocation->client, &definition, &invocation->model), error);
}

recurd_status command_undefine(struct invocation *invocation, struct error *error)
{
    const char *name = invocation->args.operands.items[0];
    invocation->result = json_pack("{s:o}", "undefined", print_string(name));
    return command_check(recurd_undefine(invocation->client, name), error);
}
