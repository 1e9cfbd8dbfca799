#include "clients/bench/harness/subcommand.h"

#include "protocol/base/dtype.h"

#include <stdlib.h>
#include <string.h>

enum {
    MAX_COUNT = 900000 /* the cache benchmark's daemon holds a million sequences */
};

recurd_status options_read_counts(const char *text, void *field, struct error *error)
{
    static const char separators[] = ",/: ";
    struct counts *counts = field;
    for (counts->count = 0; *text; text += strspn(text, separators)) {
        char *end;
        const long number = strtol(text, &end, 10);
        if (number < 1 || number > MAX_COUNT || !strchr(separators, *end))
            return error_set(error, RECURD_INVALID, "\"%.40s\" is not a whole number from 1 to %d",
                             text, MAX_COUNT);
        if (counts->count == OPTIONS_MAX_COUNTS)
            return error_set(error, RECURD_INVALID, "give at most %d numbers", OPTIONS_MAX_COUNTS);
        counts->values[counts->count++] = (int32_t)number;
        text = end;
    }
    return RECURD_OK;
}

recurd_status options_read_dtype(const char *text, void *field, struct error *error)
{
    if (!dtype_parse(text, field))
        return error_set(error, RECURD_INVALID, "\"%.40s\" is not bf16, fp16 or fp32", text);
    return RECURD_OK;
}

recurd_status options_read_preset(const char *text, void *field, struct error *error)
{
    return preset_find(text, field, error);
}

static recurd_status read_heads(const char *text, void *field, struct error *error)
{
    struct op_shape *shape = field;
    struct counts heads;
    if (options_read_counts(text, &heads, error))
        return error->status;
    if (heads.count < 1 || heads.count > 2)
        return error_set(error, RECURD_INVALID, "\"%.40s\" is not like 16/32, or 16", text);
    shape->key_heads = heads.values[0];
    shape->value_heads = heads.values[heads.count - 1];
    return RECURD_OK;
}

#define FIELD(member) FLAG_FIELD(struct options, member)

const struct flag options_flags[] = {
    {"heads", "K/V", FLAG_CUSTOM, FIELD(model.shape), .read = read_heads, .heading = "Layer sizes",
     .help = "key and value heads (the model's or the operator's, such as 16/32)"},
    {"key-dim", "N", FLAG_COUNT, FIELD(model.shape.key_dim), NULL, 1, OP_MAX_HEAD_DIM,
     "K (likewise, such as 128)"},
    {"value-dim", "N", FLAG_COUNT, FIELD(model.shape.value_dim), NULL, 1, OP_MAX_VALUE_DIM,
     "V (likewise)"},
    {"json", NULL, FLAG_SWITCH, FIELD(json), .help = "one JSON object instead of tables",
     .heading = "General"},
    {"help", NULL, FLAG_ACTION, FIELD(help), .help = "show this text"},
    {0},
};

struct op_shape options_shape(const struct options *options, struct op_shape usual)
{
    const struct op_shape *given = &options->model.shape;
    struct op_shape shape = options->preset.layers ? options->preset.shape : usual;
    shape.key_heads = given->key_heads ? given->key_heads : shape.key_heads;
    shape.value_heads = given->value_heads ? given->value_heads : shape.value_heads;
    shape.key_dim = given->key_dim ? given->key_dim : shape.key_dim;
    shape.value_dim = given->value_dim ? given->value_dim : shape.value_dim;
    shape.householders = given->householders ? given->householders : shape.householders;
    return shape;
}

recurd_status options_complete_model(struct options *options, int32_t layers, struct error *error)
{
    struct model *model = &options->model;
    model->shape = options_shape(options, (struct op_shape){OP_GATED_DELTA_RULE, 16, 32, 128, 128});
    model->shape.conv_channels = model->shape.conv_width ? op_channels(&model->shape) : 0;
    if (model->layers == 0)
        model->layers = options->preset.layers ? options->preset.layers : layers;
    if (model->layers > MODEL_MAX_LAYERS)
        return error_set(error, RECURD_INVALID, "give at most %d --layers", MODEL_MAX_LAYERS);
    return op_check_shape(&model->shape, error);
}
