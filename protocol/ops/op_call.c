/* Checks a call's arguments against its operator's descriptor, in clients and daemon alike. */
#include "protocol/base/dtype.h"
#include "protocol/ops/op_form.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>

void op_call_init(struct op_call *call, const struct op_shape *shape)
{
    *call = (struct op_call){.shape = *shape, .options = op_default_options(shape)};
}

recurd_status op_call_set_strided(struct op_call *call, const char *name,
                                  const struct tensor *tensor, int64_t stride, struct error *error)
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
    if (stride == (int64_t)tensor_row_elements(tensor))
        stride = 0;
    if (stride != 0 && op_is_parameter(spec))
        return error_set(error, RECURD_INVALID, "%s must be dense, but has a stride of %" PRId64,
                         name, stride);
    call->inputs[spec->input] = *tensor;
    call->token_strides[spec->input] = stride;
    return RECURD_OK;
}

recurd_status op_call_set_tensor(struct op_call *call, const char *name,
                                 const struct tensor *tensor, struct error *error)
{
    return op_call_set_strided(call, name, tensor, 0, error);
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
    } else if (spec->type == OP_OPTION_COUNT) {
        if (!(value >= 1 && value <= OP_MAX_HOUSEHOLDERS) || value != floor(value))
            return error_set(error, RECURD_INVALID, "%s is %g, but must be a whole number, 1 to %d",
                             name, value, OP_MAX_HOUSEHOLDERS);
        *(int32_t *)field = (int32_t)value;
    } else {
        if (spec->type == OP_OPTION_LIMIT && fabs(value) > FLT_MAX)
            value = copysign(FLT_MAX, value);
        if (isnan(value) || fabs(value) > FLT_MAX)
            return error_set(error, RECURD_INVALID, "%s is %g, but must be finite in fp32", name,
                             value);
        *(float *)field = (float)value;
    }
    return RECURD_OK;
}

recurd_status op_call_check(struct op_call *call, unsigned held, struct error *error)
{
    const struct op_descriptor *op = op_describe(call->shape.kind);
    const struct op_tensor_spec *leader = op_form_leader(call);
    const recurd_dtype main_type = call->inputs[leader->input].dtype;
    unsigned given = 0;
    for (unsigned input = 0; input < OP_INPUT_COUNT; input++)
        given |= call->inputs[input].rank > 0 ? 1U << input : 0;
    if (call->shape.householders == 0 && !call->shape.conv_width && call->options.householders > 1)
        call->shape.householders = call->options.householders;
    if (op_check_presence(&call->shape, &call->options, given, held, error) ||
        op_check_options(&call->shape, &call->options, error))
        return error->status;

    call->tokens = call->inputs[leader->input].shape[0];
    for (size_t i = 0; i < op->tensor_count; i++) {
        const struct op_tensor_spec *spec = &op->tensors[i];
        const struct tensor *input = &call->inputs[spec->input];
        if (input->rank == 0)
            continue;
        if (op_form_settle(call, spec, error))
            return error->status;
        if (spec->main_type && input->dtype != main_type)
            return error_set(error, RECURD_INVALID, "%s is %s, but must have the type of %s, %s",
                             spec->name, dtype_name(input->dtype), leader->name,
                             dtype_name(main_type));
    }
    if (call->tokens > INT32_MAX)
        return error_set(error, RECURD_TOO_LARGE, "%" PRId64 " tokens are more than the %d allowed",
                         call->tokens, INT32_MAX);

    call->output = op_expect(&op->output, &call->shape, call->tokens);
    call->output.dtype = main_type;
    return RECURD_OK;
}

recurd_status op_call_check_parameters(struct op_call *call, struct error *error)
{
    const struct op_descriptor *op = op_describe(call->shape.kind);
    for (size_t i = 0; i < op->tensor_count; i++) {
        const struct op_tensor_spec *spec = &op->tensors[i];
        if (call->inputs[spec->input].rank == 0)
            continue;
        if (!op_is_parameter(spec))
            return error_set(error, RECURD_INVALID, "%s is not a parameter: send it with each call",
                             spec->name);
        if (op_form_settle(call, spec, error))
            return error->status;
        if (op_call_is_per_sequence(call, spec->input))
            return error_set(error, RECURD_INVALID,
                             "%s has an axis of sequences: send it with each call", spec->name);
    }
    return RECURD_OK;
}

recurd_status op_call_hold(struct op_call *call, const char *const *names,
                           const struct tensor *tensors, size_t count, struct error *error)
{
    for (size_t i = 0; i < count; i++)
        if (op_call_set_tensor(call, names[i], &tensors[i], error))
            return error->status;
    return op_call_check_parameters(call, error);
}

bool op_call_is_per_sequence(const struct op_call *call, enum op_input input)
{
    return call->token_strides[input] != 0 &&
           op_tensor(call->shape.kind, input)->wide_axes[0] == OP_AXIS_SEQUENCES;
}

recurd_status op_call_check_sequences(const struct op_call *call, size_t sequences,
                                      struct error *error)
{
    for (enum op_input input = 0; input < OP_INPUT_COUNT; input++) {
        const int64_t rows = call->inputs[input].shape[0];
        if (op_call_is_per_sequence(call, input) && (size_t)rows != sequences)
            return error_set(error, RECURD_INVALID,
                             "%s has %" PRId64 " sequences, but the advance has %zu",
                             op_tensor(call->shape.kind, input)->name, rows, sequences);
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

size_t op_call_span_bytes(const struct op_call *call, enum op_input input)
{
    const struct tensor *given = &call->inputs[input];
    const int64_t stride = call->token_strides[input];
    return stride ? tensor_span_bytes(given, stride) : tensor_bytes(given);
}

size_t op_call_sequence_bytes(const struct op_call *call)
{
    size_t bytes = 0;
    for (enum op_input input = 0; input < OP_INPUT_COUNT; input++)
        if (op_call_is_per_sequence(call, input))
            bytes += tensor_row_bytes(&call->inputs[input]);
    return bytes;
}
