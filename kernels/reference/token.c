#include "kernels/reference/token.h"

#include "protocol/base/dtype.h"

#include <math.h>

/* An absent tensor gives `if_absent`. */
static void load(const struct advance_tensor *tensor, int64_t row, int64_t offset, int32_t count,
                 double *to, double if_absent)
{
    const int64_t first = row * tensor->token_stride + offset;
    float values[OP_MAX_HEAD_DIM];
    if (tensor->data)
        dtype_to_f32(tensor->dtype, (const char *)tensor->data + first * dtype_bytes(tensor->dtype),
                     values, count);
    for (int32_t i = 0; i < count; i++)
        to[i] = tensor->data ? values[i] : if_absent;
}

static double load_scalar(const struct advance_tensor *tensor, int64_t row, int64_t offset,
                          double if_absent)
{
    double value = 0;
    load(tensor, row, offset, 1, &value, if_absent);
    return value;
}

static double softplus(double x)
{
    return fmax(x, 0) + log1p(exp(-fabs(x)));
}

static double sigmoid(double x)
{
    return 1 / (1 + exp(-x));
}

static double rounded(double x, recurd_dtype dtype)
{
    float value = (float)x;
    float stored = 0;
    dtype_from_f32(dtype, &value, &stored, 1);
    dtype_to_f32(dtype, &stored, &value, 1);
    return value;
}

float token_raw_input(const struct token_source *source, int64_t index, int32_t channel)
{
    const struct advance *advance = source->advance;
    const struct op_shape *shape = &advance->shape;
    const int64_t before = advance->cu_seqlens[source->sequence] - index;
    if (before > 0)
        return source->window
                   ? source
                         ->window[(shape->conv_width - 1 - before) * shape->conv_channels + channel]
                   : 0;
    enum op_input owner = OP_Q;
    int32_t start = -1;
    for (enum op_input input = OP_Q; input <= OP_V; input++) {
        const int32_t offset = op_conv_offset(shape, &advance->options, input);
        if (offset <= channel && offset > start) {
            owner = input;
            start = offset;
        }
    }
    return (float)load_scalar(&advance->inputs[owner], index, channel - start, 0);
}

/* Some of a token's q, k or v, after the convolution if there is one. */
static void load_main(const struct token_source *source, enum op_input input, int64_t index,
                      int32_t offset, int32_t count, double *to)
{
    const struct advance *advance = source->advance;
    const struct advance_tensor *inputs = advance->inputs;
    const int32_t width = advance->shape.conv_width;
    if (width == 0) {
        load(&inputs[input], index, offset, count, to, 0);
        return;
    }
    const int32_t first = op_conv_offset(&advance->shape, &advance->options, input) + offset;
    load(&inputs[OP_CONV_BIAS], 0, first, count, to, 0);
    for (int32_t tap = 0; tap < width; tap++) {
        const int64_t from = index - (width - 1 - tap);
        const bool is_sent = from >= advance->cu_seqlens[source->sequence];
        double x[OP_MAX_HEAD_DIM];
        if (is_sent)
            load(&inputs[input], from, offset, count, x, 0);
        for (int32_t i = 0; i < count; i++)
            to[i] += (is_sent ? x[i] : token_raw_input(source, from, first + i)) *
                     load_scalar(&inputs[OP_CONV_WEIGHT], 0, (first + i) * width + tap, 0);
    }
    for (int32_t i = 0; i < count; i++)
        to[i] = rounded(to[i] * sigmoid(to[i]), inputs[input].dtype);
}

static int32_t key_offset(const struct token_source *source, int32_t step)
{
    const struct op_shape *shape = &source->advance->shape;
    const int32_t key_head = source->head / (shape->value_heads / shape->key_heads);
    return (step * shape->key_heads + key_head) * shape->key_dim;
}

static int32_t value_offset(const struct token_source *source, int32_t step)
{
    const struct op_shape *shape = &source->advance->shape;
    return (step * shape->value_heads + source->head) * shape->value_dim + source->first_column;
}

static void load_key(const struct token_source *source, enum op_input input, int64_t index,
                     int32_t step, double *to)
{
    const int32_t count = source->advance->shape.key_dim;
    load_main(source, input, index, key_offset(source, step), count, to);
    if (!source->advance->options.qk_l2norm)
        return;
    double squares = 1e-6;
    for (int32_t i = 0; i < count; i++)
        squares += to[i] * to[i];
    const double inverse_length = 1 / sqrt(squares);
    for (int32_t i = 0; i < count; i++)
        to[i] *= inverse_length;
}

static void load_step(const struct token_source *source, int64_t index, int32_t number,
                      struct token_step *step)
{
    const struct advance *advance = source->advance;
    load_key(source, OP_K, index, number, step->k);
    load_main(source, OP_V, index, value_offset(source, number), source->columns, step->v);
    step->beta = load_scalar(&advance->inputs[OP_BETA], index,
                             number * advance->shape.value_heads + source->head, 1);
    if (advance->options.beta_sigmoid)
        step->beta = (advance->options.allow_neg_eigval ? 2 : 1) * sigmoid(step->beta);
}

static void load_decay(const struct token_source *source, int64_t index, double *decay)
{
    const struct advance *advance = source->advance;
    const struct advance_tensor *inputs = advance->inputs;
    const int32_t rows = advance->shape.key_dim;
    const int32_t count = op_describe(advance->shape.kind)->channel_gates ? rows : 1;
    const double bound = advance->options.lower_bound;
    const double steepness = exp(load_scalar(&inputs[OP_A_LOG], 0, source->head, 0));
    double bias[OP_MAX_HEAD_DIM];
    load(&inputs[OP_DT_BIAS], 0, source->head * count, count, bias, 0);
    load(&inputs[OP_G], index, source->head * count, count, decay,
         load_scalar(&inputs[OP_RATE], 0, source->head, 0));
    for (int32_t i = 0; i < count; i++) {
        if (advance->options.gate_in_kernel)
            decay[i] = bound != 0 ? bound * sigmoid(steepness * (decay[i] + bias[i]))
                                  : -steepness * softplus(decay[i] + bias[i]);
        decay[i] = exp(decay[i]);
    }
    for (int32_t i = count; i < rows; i++)
        decay[i] = decay[0];
}

static void finish_mamba2(const struct token_source *source, int64_t index, struct token *token)
{
    const struct advance_tensor *inputs = source->advance->inputs;
    const struct op_options *options = &source->advance->options;
    double step = load_scalar(&inputs[OP_G], index, source->head, 0) +
                  load_scalar(&inputs[OP_DT_BIAS], 0, source->head, 0);
    step =
        fmin(fmax(options->dt_softplus ? softplus(step) : step, options->dt_min), options->dt_max);
    const double decay = exp(step * load_scalar(&inputs[OP_RATE], 0, source->head, 0));
    for (int32_t i = 0; i < source->advance->shape.key_dim; i++)
        token->decay[i] = decay;

    const struct advance_tensor *skip = &inputs[OP_SKIP];
    load(&inputs[OP_Z], index, value_offset(source, 0), source->columns, token->gain, 1);
    for (int32_t i = 0; i < source->columns; i++) {
        const int32_t at = skip->token_stride ? value_offset(source, 0) + i : source->head;
        token->skip[i] = load_scalar(skip, 0, at, 0) * token->steps[0].v[i];
        token->steps[0].v[i] *= step;
        if (inputs[OP_Z].data)
            token->gain[i] *= sigmoid(token->gain[i]);
    }
}

static void finish_rwkv7(const struct token_source *source, int64_t index, struct token *token)
{
    const struct advance_tensor *inputs = source->advance->inputs;
    const int32_t offset = key_offset(source, 0);
    const int32_t count = source->advance->shape.key_dim;
    double kk[OP_MAX_HEAD_DIM];
    double ka[OP_MAX_HEAD_DIM];
    load(&inputs[OP_A], index, offset, count, token->a, 0);
    load(&inputs[OP_B], index, offset, count, token->b, 0);
    load(&inputs[OP_KK], index, offset, count, kk, 0);
    load(&inputs[OP_KA], 0, offset, count, ka, 0);
    for (int32_t i = 0; inputs[OP_KK].data && i < count; i++) {
        const double rate = token->a[i];
        token->a[i] = -kk[i];
        token->b[i] = kk[i] * rate;
        token->steps[0].k[i] *= 1 + (rate - 1) * ka[i];
    }
}

void token_load(const struct token_source *source, int64_t index, struct token *token)
{
    const struct advance *advance = source->advance;
    const struct op_shape *shape = &advance->shape;
    load_key(source, OP_Q, index, 0, token->q);
    for (int32_t step = 0; step == 0 || step < advance->options.householders; step++)
        load_step(source, index, step, &token->steps[step]);
    load_decay(source, index, token->decay);
    for (int32_t i = 0; i < source->columns; i++) {
        token->skip[i] = 0;
        token->gain[i] = 1;
    }
    if (op_describe(shape->kind)->step_gate)
        finish_mamba2(source, index, token);
    if (op_describe(shape->kind)->reads_first)
        load(&advance->inputs[OP_BONUS], source->sequence, source->head * shape->key_dim,
             shape->key_dim, token->bonus, 0);
    if (op_describe(shape->kind)->rank_two)
        finish_rwkv7(source, index, token);
}
