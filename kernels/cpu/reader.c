#include "kernels/cpu/reader.h"

#include "protocol/base/dtype.h"

#include <string.h>

enum {
    PREFETCH_TOKENS = 8
};

/* Some elements of a token's row of a tensor. */
struct span {
    int32_t index;
    int32_t count;
};

static const char *address(const struct advance_tensor *tensor, int64_t row, int64_t index)
{
    const int64_t element = row * tensor->token_stride + index;
    return (const char *)tensor->data + element * (int64_t)dtype_bytes(tensor->dtype);
}

void reader_load(const struct advance_tensor *tensor, int64_t row, int64_t index, float *to,
                 int32_t count)
{
    if (tensor->data)
        dtype_to_f32(tensor->dtype, address(tensor, row, index), to, (size_t)count);
    else
        memset(to, 0, (size_t)count * sizeof *to);
}

static struct span span_of(const struct reader *reader, enum op_input input, int32_t step)
{
    const struct op_shape *shape = &reader->advance->shape;
    const struct strip *strip = &reader->strip;
    const int32_t head = step * shape->value_heads + strip->head;
    switch (input) {
    case OP_V:
    case OP_SKIP:
        return (struct span){head * shape->value_dim + strip->column, strip->columns};
    case OP_G:
    case OP_DT_BIAS:
    case OP_BONUS:
        return (struct span){head * shape->key_dim, shape->key_dim};
    default:
        return (struct span){(step * shape->key_heads + reader->key_head) * shape->key_dim,
                             shape->key_dim};
    }
}

static int32_t first_channel(const struct reader *reader, enum op_input input, struct span span)
{
    return op_conv_offset(&reader->advance->shape, &reader->advance->options, input) + span.index;
}

static void load_filter(struct reader *reader, enum op_input input, int32_t step)
{
    const struct advance *advance = reader->advance;
    const int32_t width = advance->shape.conv_width;
    const struct span span = span_of(reader, input, step);
    const int32_t channel = first_channel(reader, input, span);
    struct filter *filter = &reader->filters[input][step];
    float weights[OP_MAX_HEAD_DIM * OP_MAX_CONV_WIDTH];
    reader_load(&advance->inputs[OP_CONV_BIAS], 0, channel, filter->bias.at, span.count);
    reader_load(&advance->inputs[OP_CONV_WEIGHT], 0, channel * width, weights, span.count * width);
    for (int32_t tap = 0; tap < width; tap++)
        for (int32_t i = 0; i < span.count; i++)
            filter->taps[tap].at[i] = weights[i * width + tap];
}

void reader_open(struct reader *reader, const struct advance *advance, const struct strip *strip,
                 const struct elementwise *math)
{
    const struct op_shape *shape = &advance->shape;
    reader->advance = advance;
    reader->math = math;
    reader->strip = *strip;
    reader->key_head = strip->head / (shape->value_heads / shape->key_heads);
    reader->member = slot_member(advance, strip->sequence);
    reader->next = reader->member.first;
    if (shape->conv_width == 0 || reader->member.slot < 0 || reader->next == reader->member.end)
        return;
    load_filter(reader, OP_Q, 0);
    for (int32_t step = 0; step < advance->options.householders; step++) {
        load_filter(reader, OP_K, step);
        load_filter(reader, OP_V, step);
    }
}

static void load_ahead(const struct reader *reader, enum op_input input, int32_t row,
                       struct span span, struct sweep_vector *to)
{
    const struct advance_tensor *tensor = &reader->advance->inputs[input];
    if (tensor->data && row == reader->next && reader->member.end - row > PREFETCH_TOKENS)
        reader_prefetch(address(tensor, row + PREFETCH_TOKENS, span.index),
                        (size_t)span.count * dtype_bytes(tensor->dtype));
    reader_load(tensor, row, span.index, to->at, span.count);
}

static void convolve(const struct reader *reader, enum op_input input, int32_t step,
                     struct sweep_vector *to)
{
    const struct op_shape *shape = &reader->advance->shape;
    const struct filter *filter = &reader->filters[input][step];
    const struct span span = span_of(reader, input, step);
    const int32_t past = shape->conv_width - 1;
    struct sweep_vector x;
    memcpy(to->at, filter->bias.at, (size_t)span.count * sizeof *to->at);
    for (int32_t tap = 0; tap <= past; tap++) {
        const int32_t row = reader->next - past + tap;
        if (row >= reader->member.first)
            load_ahead(reader, input, row, span, &x);
        else
            slot_read_window(reader->advance, &reader->member, past - (reader->member.first - row),
                             first_channel(reader, input, span), x.at, span.count);
        reader->math->add_product(to, &filter->taps[tap], &x, span.count);
    }
    reader->math->silu(to, span.count);

    const recurd_dtype dtype = reader->advance->inputs[input].dtype;
    dtype_from_f32(dtype, to->at, x.at, (size_t)span.count);
    dtype_to_f32(dtype, x.at, to->at, (size_t)span.count);
}

void reader_vector(const struct reader *reader, enum op_input input, int32_t step,
                   struct sweep_vector *to)
{
    if (input <= OP_V && reader->advance->shape.conv_width > 0)
        convolve(reader, input, step, to);
    else
        load_ahead(reader, input, reader->next, span_of(reader, input, step), to);
}

void reader_parameter(const struct reader *reader, enum op_input input, struct sweep_vector *to)
{
    const struct span span = span_of(reader, input, 0);
    reader_load(&reader->advance->inputs[input], input == OP_BONUS ? reader->strip.sequence : 0,
                span.index, to->at, span.count);
}

double reader_scalar(const struct reader *reader, enum op_input input, int32_t step)
{
    float value;
    reader_load(&reader->advance->inputs[input],
                input == OP_G || input == OP_BETA ? reader->next : 0,
                step * reader->advance->shape.value_heads + reader->strip.head, &value, 1);
    return value;
}
