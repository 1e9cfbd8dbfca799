/* A layer's shape, and the sizes that follow from it. */
#include "protocol/base/dtype.h"
#include "protocol/base/size.h"
#include "protocol/ops/op.h"

enum {
    PART_ALIGNMENT = 16
};

static int32_t steps_of(const struct op_shape *shape)
{
    return shape->householders > 0 ? shape->householders : 1;
}

static recurd_status check_extras(const struct op_shape *shape, struct error *error)
{
    if (shape->householders > 1 && op_tensor(shape->kind, OP_K)->axes[1] != OP_AXIS_STEPS)
        return error_set(error, RECURD_INVALID, "%s has no num_householder",
                         op_describe(shape->kind)->name);
    if (shape->conv_width < 0 || shape->conv_width == 1 || shape->conv_width > OP_MAX_CONV_WIDTH)
        return error_set(error, RECURD_INVALID, "conv_width is %d, but must be 0, or 2 to %d",
                         shape->conv_width, OP_MAX_CONV_WIDTH);
    if (shape->conv_channels != (shape->conv_width ? op_channels(shape) : 0))
        return error_set(error, RECURD_INVALID, "the convolution has %d channels, not the %d given",
                         shape->conv_width ? op_channels(shape) : 0, shape->conv_channels);
    if (shape->spare_bytes < 0 || shape->spare_bytes > OP_MAX_SPARE_BYTES || shape->spare_bytes % 4)
        return error_set(error, RECURD_INVALID,
                         "spare_bytes is %d, but must be a multiple of 4 from 0 to %d",
                         shape->spare_bytes, OP_MAX_SPARE_BYTES);
    if ((unsigned)shape->state_type > RECURD_BF16)
        return error_set(error, RECURD_INVALID, "state_type is the unknown type %d",
                         (int)shape->state_type);
    return RECURD_OK;
}

recurd_status op_check_kernel_shape(const struct op_shape *shape, struct error *error)
{
    const struct {
        const char *name;
        int32_t value;
        int32_t most;
    } fields[] = {
        {"key_heads", shape->key_heads, OP_MAX_HEADS},
        {"value_heads", shape->value_heads, OP_MAX_HEADS},
        {"key_dim", shape->key_dim, OP_MAX_HEAD_DIM},
        {"value_dim", shape->value_dim, OP_MAX_VALUE_DIM},
        {"num_householder", shape->householders ? shape->householders : 1, OP_MAX_HOUSEHOLDERS},
    };
    for (size_t i = 0; i < sizeof fields / sizeof *fields; i++)
        if (fields[i].value < 1 || fields[i].value > fields[i].most)
            return error_set(error, RECURD_INVALID, "%s is %d, but must be 1 to %d", fields[i].name,
                             fields[i].value, fields[i].most);
    if (shape->value_heads % shape->key_heads != 0)
        return error_set(error, RECURD_INVALID,
                         "value_heads is %d, but must be a multiple of key_heads, which is %d",
                         shape->value_heads, shape->key_heads);
    return check_extras(shape, error);
}

recurd_status op_check_shape(const struct op_shape *shape, struct error *error)
{
    if (shape->state_type == RECURD_F16)
        return error_set(error, RECURD_INVALID, "state_type must be fp32 or bf16");
    return op_check_kernel_shape(shape, error);
}

bool op_same_shape(const struct op_shape *a, const struct op_shape *b)
{
    return a->kind == b->kind && a->key_heads == b->key_heads && a->value_heads == b->value_heads &&
           a->key_dim == b->key_dim && a->value_dim == b->value_dim &&
           a->householders == b->householders && a->conv_width == b->conv_width &&
           a->spare_bytes == b->spare_bytes && a->state_type == b->state_type;
}

/* Unsigned, because it is also taken of shapes that are yet to be checked. */
int32_t op_channels(const struct op_shape *shape)
{
    const uint32_t keys = (uint32_t)shape->key_heads * (uint32_t)shape->key_dim;
    const uint32_t values = (uint32_t)shape->value_heads * (uint32_t)shape->value_dim;
    return (int32_t)(keys + (uint32_t)steps_of(shape) * (keys + values));
}

int32_t op_conv_offset(const struct op_shape *shape, const struct op_options *options,
                       enum op_input input)
{
    const int32_t keys = shape->key_heads * shape->key_dim;
    const int32_t values = shape->value_heads * shape->value_dim;
    if (op_describe(shape->kind)->tensors[0].input == OP_V) /* packed as v, k, q */
        return input == OP_V ? 0 : input == OP_K ? values : values + keys;
    return input == OP_Q ? 0 : input == OP_K ? keys : keys + options->householders * keys;
}

static struct tensor tensor_of(const enum op_axis *axes, const struct op_shape *shape, int64_t rows)
{
    const int64_t extents[OP_AXIS_COUNT] = {
        [OP_AXIS_TOKENS] = rows,
        [OP_AXIS_KEY_HEADS] = shape->key_heads,
        [OP_AXIS_VALUE_HEADS] = shape->value_heads,
        [OP_AXIS_KEY_DIM] = shape->key_dim,
        [OP_AXIS_VALUE_DIM] = shape->value_dim,
        [OP_AXIS_STEPS] = steps_of(shape),
        [OP_AXIS_CHANNELS] = op_channels(shape),
        [OP_AXIS_CONV_WIDTH] = shape->conv_width,
        [OP_AXIS_SPARE] = shape->spare_bytes / (int32_t)sizeof(float),
        [OP_AXIS_SEQUENCES] = rows,
    };
    struct tensor tensor = {.dtype = RECURD_F32};
    for (; tensor.rank < TENSOR_MAX_RANK && axes[tensor.rank] != OP_AXIS_NONE; tensor.rank++)
        tensor.shape[tensor.rank] = extents[axes[tensor.rank]];
    return tensor;
}

struct tensor op_expect(const struct op_tensor_spec *spec, const struct op_shape *shape,
                        int64_t tokens)
{
    return tensor_of(spec->axes, shape, tokens);
}

struct tensor op_expect_wide(const struct op_tensor_spec *spec, const struct op_shape *shape,
                             int64_t sequences)
{
    return tensor_of(spec->wide_axes, shape, sequences);
}

struct tensor op_state(const struct op_shape *shape)
{
    return (struct tensor){
        RECURD_F32, 3, {shape->value_heads, shape->key_dim, shape->value_dim}, 0};
}

static struct op_part append(size_t *end, size_t bytes)
{
    const struct op_part part = {*end, bytes};
    *end += size_round_up(bytes, PART_ALIGNMENT);
    return part;
}

struct op_layout op_layout(const struct op_shape *shape)
{
    const struct tensor state = op_state(shape);
    const size_t past = shape->conv_width ? (size_t)shape->conv_width - 1 : 0;
    struct op_layout layout = {0};
    layout.state = append(&layout.bytes, tensor_elements(&state) * dtype_bytes(shape->state_type));
    layout.window = append(&layout.bytes, past * (size_t)shape->conv_channels * sizeof(float));
    layout.spare = append(&layout.bytes, (size_t)shape->spare_bytes);
    layout.arrivals = append(&layout.bytes, past ? (size_t)shape->key_heads * sizeof(int32_t) : 0);
    return layout;
}
