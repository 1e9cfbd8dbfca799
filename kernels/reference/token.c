#include "kernels/reference/token.h"

#include "protocol/base/dtype.h"

#include <math.h>
#include <string.h>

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

/* The adjoints of the steps above. */

struct adjoint {
    const struct token_source *source;
    int64_t index;
    double *const *d_inputs;
};

/* Some of the token's elements of an input, or of a parameter, and the place of their gradients. */
struct elements {
    double x[OP_MAX_HEAD_DIM];
    double *d;
    double unused[OP_MAX_HEAD_DIM]; /* `d`, if the input is absent */
};

static void find(const struct adjoint *adjoint, enum op_input input, int32_t offset, int32_t count,
                 struct elements *found)
{
    const struct advance *advance = adjoint->source->advance;
    const struct advance_tensor *tensor = &advance->inputs[input];
    int64_t row = input == OP_BONUS ? adjoint->source->sequence : 0;
    int64_t dense_stride = tensor->token_stride;
    if (tensor->data && !op_is_parameter(op_tensor(advance->shape.kind, input))) {
        const struct tensor token =
            op_expect(op_tensor(advance->shape.kind, input), &advance->shape, 1);
        row = adjoint->index;
        dense_stride = (int64_t)tensor_elements(&token);
    }
    load(tensor, row, offset, count, found->x, 0);
    found->d = tensor->data ? adjoint->d_inputs[input] + row * dense_stride + offset
                            : memset(found->unused, 0, count * sizeof(double));
}

static void add_plain(const struct adjoint *adjoint, enum op_input input, int32_t offset,
                      int32_t count, const double *d)
{
    struct elements to;
    find(adjoint, input, offset, count, &to);
    for (int32_t i = 0; i < count; i++)
        to.d[i] += d[i];
}

static void add_key(const struct adjoint *adjoint, enum op_input input, int32_t step,
                    const double *d)
{
    const struct advance *advance = adjoint->source->advance;
    const int32_t count = advance->shape.key_dim;
    struct elements key;
    find(adjoint, input, key_offset(adjoint->source, step), count, &key);
    double squares = 1e-6;
    double along = 0;
    for (int32_t i = 0; i < count; i++) {
        squares += key.x[i] * key.x[i];
        along += key.x[i] * d[i];
    }
    for (int32_t i = 0; i < count; i++)
        key.d[i] +=
            advance->options.qk_l2norm ? (d[i] - key.x[i] * along / squares) / sqrt(squares) : d[i];
}

static void add_beta(const struct adjoint *adjoint, int32_t step, double d)
{
    const struct advance *advance = adjoint->source->advance;
    struct elements beta;
    find(adjoint, OP_BETA, step * advance->shape.value_heads + adjoint->source->head, 1, &beta);
    if (advance->options.beta_sigmoid)
        d *= (advance->options.allow_neg_eigval ? 2 : 1) * sigmoid(beta.x[0]) * sigmoid(-beta.x[0]);
    beta.d[0] += d;
}

static void add_gates(const struct adjoint *adjoint, const double *d, int32_t count)
{
    const struct op_options *options = &adjoint->source->advance->options;
    const int32_t head = adjoint->source->head;
    struct elements g;
    struct elements bias;
    struct elements a_log;
    find(adjoint, OP_G, head * count, count, &g);
    find(adjoint, OP_DT_BIAS, head * count, count, &bias);
    find(adjoint, OP_A_LOG, head, 1, &a_log);
    add_plain(adjoint, OP_RATE, head, 1, d);
    const double steepness = exp(a_log.x[0]);
    for (int32_t i = 0; i < count; i++) {
        const double x = g.x[i] + bias.x[i];
        double d_x = d[i];
        if (options->gate_in_kernel) {
            const bool bounded = options->lower_bound != 0;
            d_x *= steepness * (bounded ? options->lower_bound * sigmoid(steepness * x) *
                                              sigmoid(-steepness * x)
                                        : -sigmoid(x));
            a_log.d[0] += bounded ? d_x * x : -d[i] * steepness * softplus(x);
            bias.d[i] += d_x;
        }
        g.d[i] += d_x;
    }
}

/* All of Mamba2's inputs but B and C. */
static void add_mamba2(const struct adjoint *adjoint, const struct token *d, double d_gate)
{
    const struct token_source *source = adjoint->source;
    const struct op_options *options = &source->advance->options;
    const bool wide = source->advance->inputs[OP_SKIP].token_stride > 0;
    struct elements dt;
    struct elements bias;
    struct elements rate;
    struct elements x;
    struct elements z;
    struct elements skip;
    find(adjoint, OP_G, source->head, 1, &dt);
    find(adjoint, OP_DT_BIAS, source->head, 1, &bias);
    find(adjoint, OP_RATE, source->head, 1, &rate);
    find(adjoint, OP_V, value_offset(source, 0), source->columns, &x);
    find(adjoint, OP_Z, value_offset(source, 0), source->columns, &z);
    find(adjoint, OP_SKIP, wide ? value_offset(source, 0) : source->head,
         wide ? source->columns : 1, &skip);
    const double biased = dt.x[0] + bias.x[0];
    const double unclamped = options->dt_softplus ? softplus(biased) : biased;
    const double step = fmin(fmax(unclamped, options->dt_min), options->dt_max);
    double d_step = d_gate * rate.x[0];
    rate.d[0] += d_gate * step;
    for (int32_t i = 0; i < source->columns; i++) {
        d_step += d->steps[0].v[i] * x.x[i];
        x.d[i] += d->steps[0].v[i] * step + d->skip[i] * skip.x[wide ? i : 0];
        skip.d[wide ? i : 0] += d->skip[i] * x.x[i];
        z.d[i] += d->gain[i] * sigmoid(z.x[i]) * (1 + z.x[i] * sigmoid(-z.x[i]));
    }
    d_step *= step != unclamped ? 0 : options->dt_softplus ? sigmoid(biased) : 1;
    dt.d[0] += d_step;
    bias.d[0] += d_step;
}

/* RWKV-7's k, a, kk and ka, in the form with kk. */
static void add_unit_keys(const struct adjoint *adjoint, const struct token *d)
{
    const int32_t offset = key_offset(adjoint->source, 0);
    const int32_t count = adjoint->source->advance->shape.key_dim;
    struct elements k;
    struct elements rate;
    struct elements kk;
    struct elements ka;
    find(adjoint, OP_K, offset, count, &k);
    find(adjoint, OP_A, offset, count, &rate);
    find(adjoint, OP_KK, offset, count, &kk);
    find(adjoint, OP_KA, offset, count, &ka);
    for (int32_t i = 0; i < count; i++) {
        const double d_k = d->steps[0].k[i];
        k.d[i] += d_k * (1 + (rate.x[i] - 1) * ka.x[i]);
        rate.d[i] += d_k * k.x[i] * ka.x[i] + d->b[i] * kk.x[i];
        kk.d[i] += d->b[i] * rate.x[i] - d->a[i];
        ka.d[i] += d_k * k.x[i] * (rate.x[i] - 1);
    }
}

void token_add_gradients(const struct token_source *source, int64_t index, const struct token *d,
                         double *const *d_inputs)
{
    const struct advance *advance = source->advance;
    const struct op_descriptor *op = op_describe(advance->shape.kind);
    const struct adjoint adjoint = {source, index, d_inputs};
    const int32_t rows = advance->shape.key_dim;
    double d_head_gate = 0;
    for (int32_t row = 0; row < rows; row++)
        d_head_gate += d->decay[row];
    add_key(&adjoint, OP_Q, 0, d->q);
    add_plain(&adjoint, OP_BONUS, source->head * rows, rows, d->bonus);
    if (advance->inputs[OP_KK].data) {
        add_unit_keys(&adjoint, d);
    } else {
        add_plain(&adjoint, OP_A, key_offset(source, 0), rows, d->a);
        add_plain(&adjoint, OP_B, key_offset(source, 0), rows, d->b);
        for (int32_t step = 0; step < advance->options.householders; step++)
            add_key(&adjoint, OP_K, step, d->steps[step].k);
    }
    if (op->step_gate) {
        add_mamba2(&adjoint, d, d_head_gate);
        return;
    }
    add_gates(&adjoint, op->channel_gates ? d->decay : &d_head_gate, op->channel_gates ? rows : 1);
    for (int32_t step = 0; step < advance->options.householders; step++) {
        add_plain(&adjoint, OP_V, value_offset(source, step), source->columns, d->steps[step].v);
        add_beta(&adjoint, step, d->steps[step].beta);
    }
}
