/* Checks a call's arguments against its operator's descriptor, in clients and daemon alike. */
#include "protocol/dtype.h"
#include "protocol/op.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>

static const char *const axis_nouns[] = {
    [OP_AXIS_TOKENS] = "tokens",
    [OP_AXIS_KEY_HEADS] = "key heads",
    [OP_AXIS_VALUE_HEADS] = "value heads",
    [OP_AXIS_KEY_DIM] = "key channels",
    [OP_AXIS_VALUE_DIM] = "value channels",
};

void op_call_init(struct op_call *call, const struct op_shape *shape)
{
    *call = (struct op_call){.shape = *shape, .options = op_default_options(shape)};
}

recurd_status op_call_set_tensor(struct op_call *call, const char *name,
                                 const struct tensor *tensor, struct error *error)
{
    const struct op_tensor_spec *spec = NULL;
    if (op_find_tensor(call->shape.kind, name, &spec, error))
        return error->status;
    if (call->inputs[spec->input].rank > 0)
        return error_set(error, RECURD_INVALID, "%s is given twice", name);
    if (tensor_check(tensor, error))
        return error_wrap(error, "%s", name);
    if (!tensor->data && tensor_elements(tensor) > 0)
        return error_set(error, RECURD_INVALID, "%s has no data", name);
    call->inputs[spec->input] = *tensor;
    return RECURD_OK;
}

recurd_status op_call_set_option(struct op_call *call, const char *name, double value,
                                 struct error *error)
{
    const struct op_option_spec *spec = NULL;
    if (op_find_option(call->shape.kind, name, &spec, error))
        return error->status;

    void *field = (char *)&call->options + spec->offset;
    if (spec->type == OP_OPTION_FLAG) {
        if (value != 0 && value != 1)
            return error_set(error, RECURD_INVALID, "%s is %g, but must be true or false", name,
                             value);
        *(bool *)field = value == 1;
    } else {
        if (isnan(value) || fabs(value) > FLT_MAX)
            return error_set(error, RECURD_INVALID, "%s is %g, but must be finite in fp32", name,
                             value);
        *(float *)field = (float)value;
    }
    return RECURD_OK;
}

static recurd_status check_shape(const struct op_call *call, const struct op_tensor_spec *spec,
                                 struct error *error)
{
    const struct tensor *given = &call->inputs[spec->input];
    const struct tensor expected = op_expect(spec, &call->shape, call->tokens);
    if (given->rank != expected.rank)
        return error_set(error, RECURD_INVALID, "%s has the shape %s, but must have %d %s%s",
                         spec->name, tensor_shape_text(given).text, expected.rank,
                         expected.rank == 1 ? "axis" : "axes",
                         given->rank == expected.rank + 1 ? "; there is no batch axis" : "");

    for (int32_t axis = 0; axis < given->rank; axis++) {
        const bool tokens = spec->axes[axis] == OP_AXIS_TOKENS;
        if (given->shape[axis] != expected.shape[axis])
            return error_set(error, RECURD_INVALID, "%s has %" PRId64 " %s, but %s has %" PRId64,
                             spec->name, given->shape[axis], axis_nouns[spec->axes[axis]],
                             tokens ? op_describe(call->shape.kind)->tensors[0].name : "the layer",
                             expected.shape[axis]);
    }
    return RECURD_OK;
}

static recurd_status check_flag(const struct op_call *call, const struct op_option_spec *flag,
                                unsigned present, struct error *error)
{
    const struct op_descriptor *op = op_describe(call->shape.kind);
    for (size_t i = 0; i < op->tensor_count; i++)
        if (flag->needs_inputs & ~present & 1U << op->tensors[i].input)
            return error_set(error, RECURD_INVALID, "%s needs %s%s", flag->name,
                             op->tensors[i].name,
                             op_is_parameter(&op->tensors[i]) ? ", in the call or the model" : "");

    const struct op_option_spec *needed = NULL;
    if (!flag->needs_option)
        return RECURD_OK;
    if (op_find_option(call->shape.kind, flag->needs_option, &needed, error))
        return error->status;
    if (op_option_value(needed, &call->options) == 0)
        return error_set(error, RECURD_INVALID, "%s needs %s", flag->name, needed->name);
    return RECURD_OK;
}

recurd_status op_call_check(struct op_call *call, unsigned held, struct error *error)
{
    const struct op_descriptor *op = op_describe(call->shape.kind);
    const struct tensor *first = &call->inputs[op->tensors[0].input];
    call->tokens = first->shape[0];

    unsigned present = held;
    for (size_t i = 0; i < op->tensor_count; i++) {
        const struct op_tensor_spec *spec = &op->tensors[i];
        const struct tensor *given = &call->inputs[spec->input];
        if (given->rank == 0) {
            if (spec->required && !(held & 1U << spec->input))
                return error_set(error, RECURD_INVALID, "%s needs %s", op->name, spec->name);
            continue;
        }
        if (check_shape(call, spec, error))
            return error->status;
        if (spec->main_type && given->dtype != first->dtype)
            return error_set(error, RECURD_INVALID, "%s is %s, but must have the type of %s, %s",
                             spec->name, dtype_name(given->dtype), op->tensors[0].name,
                             dtype_name(first->dtype));
        present |= 1U << spec->input;
    }
    if (call->tokens > INT32_MAX)
        return error_set(error, RECURD_TOO_LARGE, "%" PRId64 " tokens are more than the %d allowed",
                         call->tokens, INT32_MAX);

    for (size_t i = 0; i < op->option_count; i++)
        if (op_option_value(&op->options[i], &call->options) != 0 &&
            check_flag(call, &op->options[i], present, error))
            return error->status;

    call->output = op_expect(&op->output, &call->shape, call->tokens);
    call->output.dtype = first->dtype;
    return RECURD_OK;
}

recurd_status op_call_check_parameters(const struct op_call *call, struct error *error)
{
    const struct op_descriptor *op = op_describe(call->shape.kind);
    for (size_t i = 0; i < op->tensor_count; i++) {
        const struct op_tensor_spec *spec = &op->tensors[i];
        if (call->inputs[spec->input].rank == 0)
            continue;
        if (!op_is_parameter(spec))
            return error_set(error, RECURD_INVALID, "%s is not a parameter: send it with each call",
                             spec->name);
        if (check_shape(call, spec, error))
            return error->status;
    }
    return RECURD_OK;
}

recurd_status op_call_check_tokens_finite(const struct op_call *call, int64_t first, int64_t count,
                                          struct error *error)
{
    const struct op_descriptor *op = op_describe(call->shape.kind);
    for (size_t i = 0; i < op->tensor_count; i++) {
        const struct op_tensor_spec *spec = &op->tensors[i];
        const struct tensor *given = &call->inputs[spec->input];
        if (given->rank == 0)
            continue;
        if (op_is_parameter(spec)
                ? tensor_check_finite(given, spec->name, error)
                : tensor_check_rows_finite(given, first, count, spec->name, error))
            return error->status;
    }
    return RECURD_OK;
}

recurd_status op_call_check_finite(const struct op_call *call, struct error *error)
{
    return op_call_check_tokens_finite(call, 0, call->tokens, error);
}

size_t op_call_token_bytes(const struct op_call *call)
{
    const struct op_descriptor *op = op_describe(call->shape.kind);
    size_t bytes = 0;
    for (size_t i = 0; i < op->tensor_count; i++) {
        const struct tensor *given = &call->inputs[op->tensors[i].input];
        if (given->rank > 0 && !op_is_parameter(&op->tensors[i]))
            bytes += tensor_row_bytes(given);
    }
    return bytes;
}

recurd_status op_call_infer_shape(const struct op_call *call, struct op_shape *shape,
                                  struct error *error)
{
    const struct op_descriptor *op = op_describe(call->shape.kind);
    struct op_shape found = {.kind = call->shape.kind};
    int32_t *const fields[] = {
        [OP_AXIS_KEY_HEADS] = &found.key_heads,
        [OP_AXIS_VALUE_HEADS] = &found.value_heads,
        [OP_AXIS_KEY_DIM] = &found.key_dim,
        [OP_AXIS_VALUE_DIM] = &found.value_dim,
    };
    for (size_t i = 0; i < op->tensor_count; i++) {
        const struct op_tensor_spec *spec = &op->tensors[i];
        const struct tensor *given = &call->inputs[spec->input];
        if (!spec->required)
            continue;
        if (given->rank == 0)
            return error_set(error, RECURD_INVALID, "%s needs %s", op->name, spec->name);
        if (given->rank != op_expect(spec, &found, 0).rank)
            return check_shape(call, spec, error);
        for (int32_t axis = 0; axis < given->rank; axis++) {
            int32_t *field = fields[spec->axes[axis]];
            if (field && *field == 0)
                *field = given->shape[axis] < INT32_MAX ? (int32_t)given->shape[axis] : INT32_MAX;
        }
    }
    *shape = found;
    return op_check_shape(shape, error);
}
