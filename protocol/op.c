/* The table of operators, and what can be read straight from it. */
#include "protocol/op.h"

#include <math.h>
#include <string.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define OPTION(field) offsetof(struct op_options, field)
#define PER_KEY_HEAD OP_AXIS_TOKENS, OP_AXIS_KEY_HEADS
#define PER_VALUE_HEAD OP_AXIS_TOKENS, OP_AXIS_VALUE_HEADS

static const struct op_tensor_spec gated_delta_rule_tensors[] = {
    {"q", OP_Q, .axes = {PER_KEY_HEAD, OP_AXIS_KEY_DIM}, .required = true, .main_type = true},
    {"k", OP_K, .axes = {PER_KEY_HEAD, OP_AXIS_KEY_DIM}, .required = true, .main_type = true},
    {"v", OP_V, .axes = {PER_VALUE_HEAD, OP_AXIS_VALUE_DIM}, .required = true, .main_type = true},
    {"g", OP_G, .axes = {PER_VALUE_HEAD}},
    {"beta", OP_BETA, .axes = {PER_VALUE_HEAD}},
    {"A_log", OP_A_LOG, .axes = {OP_AXIS_VALUE_HEADS}},
    {"dt_bias", OP_DT_BIAS, .axes = {OP_AXIS_VALUE_HEADS}},
};

static const struct op_option_spec gated_delta_rule_options[] = {
    {"scale", OP_OPTION_NUMBER, .offset = OPTION(scale)},
    {"use_qk_l2norm_in_kernel", OP_OPTION_FLAG, .offset = OPTION(qk_l2norm)},
    {"use_gate_in_kernel", OP_OPTION_FLAG, .offset = OPTION(gate_in_kernel),
     .needs_inputs = 1U << OP_G | 1U << OP_A_LOG},
    {"use_beta_sigmoid_in_kernel", OP_OPTION_FLAG, .offset = OPTION(beta_sigmoid),
     .needs_inputs = 1U << OP_BETA},
    {"allow_neg_eigval", OP_OPTION_FLAG, .offset = OPTION(allow_neg_eigval),
     .needs_option = "use_beta_sigmoid_in_kernel"},
};

static const struct op_descriptor descriptors[OP_KIND_COUNT] = {
    [OP_GATED_DELTA_RULE] =
        {
            .name = "gated_delta_rule",
            .tensors = gated_delta_rule_tensors,
            .tensor_count = COUNT(gated_delta_rule_tensors),
            .options = gated_delta_rule_options,
            .option_count = COUNT(gated_delta_rule_options),
            .output = {"o", .axes = {PER_VALUE_HEAD, OP_AXIS_VALUE_DIM}, .main_type = true},
        },
};

const struct op_descriptor *op_describe(enum op_kind kind)
{
    return &descriptors[kind];
}

recurd_status op_find(const char *name, enum op_kind *kind, struct error *error)
{
    for (size_t i = 0; i < OP_KIND_COUNT; i++) {
        if (strcmp(name, descriptors[i].name) == 0) {
            *kind = (enum op_kind)i;
            return RECURD_OK;
        }
    }
    error_set(error, RECURD_INVALID, "there is no operator \"%.64s\"", name);
    for (size_t i = 0; i < OP_KIND_COUNT; i++)
        error_offer(error, i, descriptors[i].name);
    return RECURD_INVALID;
}

static const struct op_tensor_spec *tensor_named(const struct op_descriptor *op, const char *name)
{
    for (size_t i = 0; i < op->tensor_count; i++)
        if (strcmp(name, op->tensors[i].name) == 0)
            return &op->tensors[i];
    return NULL;
}

recurd_status op_find_tensor(enum op_kind kind, const char *name,
                             const struct op_tensor_spec **spec, struct error *error)
{
    const struct op_descriptor *op = op_describe(kind);
    *spec = tensor_named(op, name);
    if (*spec)
        return RECURD_OK;
    error_set(error, RECURD_INVALID, "%s has no tensor \"%.64s\"", op->name, name);
    for (size_t i = 0; i < op->tensor_count; i++)
        error_offer(error, i, op->tensors[i].name);
    return RECURD_INVALID;
}

recurd_status op_find_option(enum op_kind kind, const char *name,
                             const struct op_option_spec **spec, struct error *error)
{
    const struct op_descriptor *op = op_describe(kind);
    for (size_t i = 0; i < op->option_count; i++) {
        if (strcmp(name, op->options[i].name) == 0) {
            *spec = &op->options[i];
            return RECURD_OK;
        }
    }
    if (tensor_named(op, name))
        return error_set(error, RECURD_INVALID, "%s must be a tensor, not a number or a flag",
                         name);
    error_set(error, RECURD_INVALID, "%s has no option \"%.64s\"", op->name, name);
    for (size_t i = 0; i < op->option_count; i++)
        error_offer(error, i, op->options[i].name);
    return RECURD_INVALID;
}

unsigned op_parameter_inputs(enum op_kind kind)
{
    const struct op_descriptor *op = op_describe(kind);
    unsigned inputs = 0;
    for (size_t i = 0; i < op->tensor_count; i++)
        if (op_is_parameter(&op->tensors[i]))
            inputs |= 1U << op->tensors[i].input;
    return inputs;
}

recurd_status op_check_shape(const struct op_shape *shape, struct error *error)
{
    const struct {
        const char *name;
        int32_t value;
        int32_t most;
    } fields[] = {
        {"key_heads", shape->key_heads, OP_MAX_HEADS},
        {"value_heads", shape->value_heads, OP_MAX_HEADS},
        {"key_dim", shape->key_dim, OP_MAX_HEAD_DIM},
        {"value_dim", shape->value_dim, OP_MAX_HEAD_DIM},
    };
    for (size_t i = 0; i < COUNT(fields); i++)
        if (fields[i].value < 1 || fields[i].value > fields[i].most)
            return error_set(error, RECURD_INVALID, "%s is %d, but must be 1 to %d", fields[i].name,
                             fields[i].value, fields[i].most);
    if (shape->value_heads % shape->key_heads != 0)
        return error_set(error, RECURD_INVALID,
                         "value_heads is %d, but must be a multiple of key_heads, which is %d",
                         shape->value_heads, shape->key_heads);
    return RECURD_OK;
}

bool op_same_shape(const struct op_shape *a, const struct op_shape *b)
{
    return a->kind == b->kind && a->key_heads == b->key_heads && a->value_heads == b->value_heads &&
           a->key_dim == b->key_dim && a->value_dim == b->value_dim;
}

struct tensor op_expect(const struct op_tensor_spec *spec, const struct op_shape *shape,
                        int64_t tokens)
{
    const int64_t extents[] = {
        [OP_AXIS_TOKENS] = tokens,
        [OP_AXIS_KEY_HEADS] = shape->key_heads,
        [OP_AXIS_VALUE_HEADS] = shape->value_heads,
        [OP_AXIS_KEY_DIM] = shape->key_dim,
        [OP_AXIS_VALUE_DIM] = shape->value_dim,
    };
    struct tensor tensor = {.dtype = RECURD_F32};
    for (; tensor.rank < TENSOR_MAX_RANK && spec->axes[tensor.rank] != OP_AXIS_NONE; tensor.rank++)
        tensor.shape[tensor.rank] = extents[spec->axes[tensor.rank]];
    return tensor;
}

struct tensor op_state(const struct op_shape *shape)
{
    return (struct tensor){
        RECURD_F32, 3, {shape->value_heads, shape->key_dim, shape->value_dim}, 0};
}

struct op_options op_default_options(const struct op_shape *shape)
{
    return (struct op_options){.scale = shape->key_dim > 0 ? (float)(1 / sqrt(shape->key_dim)) : 1};
}

double op_option_value(const struct op_option_spec *spec, const struct op_options *options)
{
    const void *field = (const char *)options + spec->offset;
    if (spec->type == OP_OPTION_FLAG)
        return *(const bool *)field;
    return *(const float *)field;
}

bool op_same_options(enum op_kind kind, const struct op_options *a, const struct op_options *b)
{
    const struct op_descriptor *op = op_describe(kind);
    for (size_t i = 0; i < op->option_count; i++)
        if (op_option_value(&op->options[i], a) != op_option_value(&op->options[i], b))
            return false;
    return true;
}
