#include "protocol/ops/op_form.h"

#include "protocol/base/dtype.h"

#include <inttypes.h>
#include <string.h>

static const char *const axis_nouns[OP_AXIS_COUNT] = {
    [OP_AXIS_TOKENS] = "tokens",
    [OP_AXIS_KEY_HEADS] = "key heads",
    [OP_AXIS_VALUE_HEADS] = "value heads",
    [OP_AXIS_KEY_DIM] = "key channels",
    [OP_AXIS_VALUE_DIM] = "value channels",
    [OP_AXIS_STEPS] = "steps",
    [OP_AXIS_CHANNELS] = "channels",
    [OP_AXIS_CONV_WIDTH] = "taps",
    [OP_AXIS_SPARE] = "spare elements",
};

const struct op_tensor_spec *op_form_leader(const struct op_call *call)
{
    const enum op_kind kind = call->shape.kind;
    return call->inputs[OP_PACKED].rank > 0 ? op_tensor(kind, OP_PACKED)
                                            : op_describe(kind)->tensors;
}

static bool has_merged_steps(const struct op_tensor_spec *spec, const struct tensor *given,
                             int32_t rank)
{
    return spec->axes[1] == OP_AXIS_STEPS && given->rank == rank - 1;
}

static recurd_status refuse_rank(const struct op_tensor_spec *spec, const struct tensor *given,
                                 int32_t rank, struct error *error)
{
    rank -= spec->axes[1] == OP_AXIS_STEPS;
    return error_set(error, RECURD_INVALID, "%s has the shape %s, but must have %d %s%s",
                     spec->name, tensor_shape_text(given).text, rank, rank == 1 ? "axis" : "axes",
                     given->rank == rank + 1 ? "; there is no batch axis" : "");
}

static recurd_status check_axes(const struct op_call *call, const struct op_tensor_spec *spec,
                                const struct tensor *expected, struct error *error)
{
    const struct tensor *given = &call->inputs[spec->input];
    if (given->rank != expected->rank)
        return refuse_rank(spec, given, expected->rank, error);
    for (int32_t axis = 0; axis < given->rank; axis++)
        if (given->shape[axis] != expected->shape[axis])
            return error_set(error, RECURD_INVALID, "%s has %" PRId64 " %s, but %s has %" PRId64,
                             spec->name, given->shape[axis], axis_nouns[spec->axes[axis]],
                             spec->axes[axis] == OP_AXIS_TOKENS ? op_form_leader(call)->name
                                                                : "the layer",
                             expected->shape[axis]);
    return RECURD_OK;
}

/* [T steps, ...] becomes [T, steps, ...]. */
static recurd_status part_steps(struct op_call *call, const struct op_tensor_spec *spec,
                                struct error *error)
{
    struct tensor *given = &call->inputs[spec->input];
    const int32_t steps = call->options.householders;
    if (given->shape[0] != call->tokens * steps)
        return error_set(error, RECURD_INVALID,
                         "%s has %" PRId64 " rows, but must have %" PRId64
                         ": num_householder is %d, and %s has %" PRId64 " tokens",
                         spec->name, given->shape[0], call->tokens * steps, steps,
                         op_form_leader(call)->name, call->tokens);
    if (steps > 1 && call->token_strides[spec->input] != 0)
        return error_set(error, RECURD_INVALID,
                         "%s has a stride, so it needs num_householder as its second axis",
                         spec->name);
    memmove(&given->shape[2], &given->shape[1], (size_t)(given->rank - 1) * sizeof *given->shape);
    given->rank++;
    given->shape[0] = call->tokens;
    given->shape[1] = steps;
    return RECURD_OK;
}

static recurd_status settle_tokens(struct op_call *call, const struct op_tensor_spec *spec,
                                   struct error *error)
{
    struct tensor *given = &call->inputs[spec->input];
    struct tensor expected = op_expect(spec, &call->shape, call->tokens);
    if (spec->input == OP_SPARE)
        expected.shape[1] = call->shape.spare_bytes / (int64_t)dtype_bytes(given->dtype);
    if ((has_merged_steps(spec, given, expected.rank) && part_steps(call, spec, error)) ||
        check_axes(call, spec, &expected, error))
        return error->status;
    return tensor_settle_stride(given, &call->token_strides[spec->input], error);
}

static struct tensor squeezed(const struct tensor *tensor)
{
    struct tensor result = {0};
    for (int32_t axis = 0; axis < tensor->rank; axis++)
        if (tensor->shape[axis] != 1)
            result.shape[result.rank++] = tensor->shape[axis];
    return result;
}

/* Gives `given` the expected shape if it has that, apart from axes of 1, or is that flattened. */
static bool reshape(struct tensor *given, const struct tensor *expected)
{
    const struct tensor ours = squeezed(given);
    const struct tensor theirs = squeezed(expected);
    if (expected->rank == 0 || tensor_elements(given) != tensor_elements(expected) ||
        (ours.rank > 1 && !tensor_same_shape(&ours, &theirs)))
        return false;
    given->rank = expected->rank;
    memcpy(given->shape, expected->shape, sizeof given->shape);
    return true;
}

static recurd_status settle_parameter(struct op_call *call, const struct op_tensor_spec *spec,
                                      struct error *error)
{
    struct tensor *given = &call->inputs[spec->input];
    const struct tensor expected = op_expect(spec, &call->shape, 0);
    const struct tensor wide = op_expect_wide(spec, &call->shape, given->shape[0]);
    if (reshape(given, &expected)) {
        call->token_strides[spec->input] = 0;
        return RECURD_OK;
    }
    if (reshape(given, &wide)) {
        call->token_strides[spec->input] = (int64_t)tensor_row_elements(given);
        return RECURD_OK;
    }
    if (given->rank == expected.rank)
        return check_axes(call, spec, &expected, error);
    return error_set(error, RECURD_INVALID, "%s has the shape %s, but the layer's is %s",
                     spec->name, tensor_shape_text(given).text, tensor_shape_text(&expected).text);
}

recurd_status op_form_settle(struct op_call *call, const struct op_tensor_spec *spec,
                             struct error *error)
{
    const bool convolves = spec->input == OP_CONV_WEIGHT || spec->input == OP_CONV_BIAS;
    if ((convolves && !call->shape.conv_width) ||
        (spec->input == OP_SPARE && !call->shape.spare_bytes))
        return error_set(error, RECURD_INVALID, "%s is given, but the layer's %s is 0", spec->name,
                         convolves ? "conv_width" : "spare_bytes");
    return op_is_parameter(spec) ? settle_parameter(call, spec, error)
                                 : settle_tokens(call, spec, error);
}

static int32_t narrow(int64_t extent)
{
    return extent < INT32_MAX ? (int32_t)extent : INT32_MAX;
}

static recurd_status infer_from(const struct op_tensor_spec *spec, const struct tensor *given,
                                struct op_shape *found, struct error *error)
{
    int32_t *const fields[OP_AXIS_COUNT] = {
        [OP_AXIS_KEY_HEADS] = &found->key_heads,
        [OP_AXIS_VALUE_HEADS] = &found->value_heads,
        [OP_AXIS_KEY_DIM] = &found->key_dim,
        [OP_AXIS_VALUE_DIM] = &found->value_dim,
    };
    const int32_t rank = op_expect(spec, found, 0).rank;
    if (given->rank != rank && !has_merged_steps(spec, given, rank))
        return refuse_rank(spec, given, rank, error);
    for (int32_t axis = 1; axis < given->rank; axis++) {
        int32_t *field = fields[spec->axes[axis + rank - given->rank]];
        if (field && *field == 0)
            *field = narrow(given->shape[axis]);
    }
    return RECURD_OK;
}

/* Packed channels are those of q, and then of k and v for each step. */
static recurd_status infer_key_heads(const struct op_call *call, struct op_shape *found,
                                     struct error *error)
{
    const struct tensor *packed = &call->inputs[OP_PACKED];
    const int64_t channels = packed->shape[packed->rank - 1];
    const int64_t steps = found->householders ? found->householders : 1;
    struct op_shape smallest = *found;
    smallest.key_heads = 1;
    smallest.conv_width = 0;
    if (op_check_kernel_shape(&smallest, error))
        return error->status;
    const int64_t keys = channels - steps * found->value_heads * found->value_dim;
    const int64_t per_head = (1 + steps) * found->key_dim;
    if (keys <= 0 || keys % per_head)
        return error_set(
            error, RECURD_INVALID,
            "%s has %" PRId64
            " channels, which no count of key heads gives with %d value heads, K = %d and V = %d",
            op_form_leader(call)->name, channels, found->value_heads, found->key_dim,
            found->value_dim);
    found->key_heads = narrow(keys / per_head);
    return RECURD_OK;
}

recurd_status op_call_infer_shape(const struct op_call *call, struct op_shape *shape,
                                  struct error *error)
{
    const struct op_descriptor *op = op_describe(call->shape.kind);
    const struct tensor *weight = &call->inputs[OP_CONV_WEIGHT];
    const struct tensor *spare = &call->inputs[OP_SPARE];
    const bool packed = call->inputs[OP_PACKED].rank > 0;
    struct op_shape found = call->shape;
    if (packed && !(found.value_heads && found.key_dim && found.value_dim))
        return error_set(error, RECURD_INVALID, "%s does not show the head counts and sizes",
                         op_form_leader(call)->name);
    for (size_t i = 0; i < op->tensor_count && !packed; i++) {
        const struct op_tensor_spec *spec = &op->tensors[i];
        if (spec->input > OP_V)
            continue;
        if (call->inputs[spec->input].rank == 0)
            return error_set(error, RECURD_INVALID, "%s needs %s", op->name, spec->name);
        if (infer_from(spec, &call->inputs[spec->input], &found, error))
            return error->status;
    }
    if (found.householders == 0 && call->options.householders > 1)
        found.householders = call->options.householders;
    if (packed && found.key_heads == 0 && infer_key_heads(call, &found, error))
        return error->status;
    if (found.conv_width == 0 && weight->rank > 0)
        found.conv_width = narrow(weight->shape[weight->rank - 1]);
    if (found.spare_bytes == 0 && spare->rank > 0)
        found.spare_bytes = narrow((int64_t)tensor_row_bytes(spare));
    found.conv_channels = found.conv_width ? op_channels(&found) : 0;
    *shape = found;
    return op_check_kernel_shape(shape, error);
}
