#include "kernels/reference/synth.h"

#include "kernels/reference/parallel.h"
#include "protocol/base/dtype.h"

#include <assert.h>
#include <math.h>
#include <pthread.h>
#include <string.h>

enum {
    QUANTILE_COUNT = 1 << 16,
    JOB_ELEMENTS = 1 << 17,
    WAVE_TOKENS = 300,
    /* Random streams besides one per input. */
    STREAM_STATE = OP_INPUT_COUNT,
    STREAM_BASIS
};

/* A tensor is [tokens, heads, dim]; a row is one head of one token. */
struct fill {
    const struct synth *synth;
    int stream;
    int64_t tokens;
    int64_t heads;
    int32_t dim;
    recurd_dtype dtype;
    char *to;
    int64_t token_stride;
};

/* A normal value is a look-up by 16 random bits, which fills gigabytes in a moment. */
static float quantiles[QUANTILE_COUNT];
static pthread_once_t quantiles_once = PTHREAD_ONCE_INIT;

/* Newton's method on the distribution function, outwards from the median. */
static void compute_quantiles(void)
{
    double x = 0;
    for (int i = QUANTILE_COUNT / 2; i < QUANTILE_COUNT; i++) {
        const double probability = (i + 0.5) / QUANTILE_COUNT;
        double step = 0;
        do {
            step = (probability - erfc(-x * M_SQRT1_2) / 2) * sqrt(2 * M_PI) * exp(x * x / 2);
            x += step;
        } while (fabs(step) > 1e-6);
        quantiles[i] = (float)x;
        quantiles[QUANTILE_COUNT - 1 - i] = (float)-x;
    }
}

/* SplitMix64, which can jump to any index. */
uint64_t synth_bits(uint64_t seed, uint64_t index)
{
    uint64_t x = seed + (index + 1) * 0x9e3779b97f4a7c15U;
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9U;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebU;
    return x ^ (x >> 31);
}

/* Fills `to` up to the next multiple of four. */
static void draw_normals(const struct synth *synth, int stream, int64_t row, float *to,
                         int32_t count)
{
    const uint64_t seed = synth_bits(synth_bits(synth->recipe.seed, stream), row);
    for (int32_t i = 0; i < count; i += 4) {
        const uint64_t bits = synth_bits(seed, i);
        for (int part = 0; part < 4; part++)
            to[i + part] = quantiles[(uint16_t)(bits >> (16 * part))];
    }
}

static void scale(float *x, int32_t count, float factor)
{
    for (int32_t i = 0; factor != 0 && i < count; i++)
        x[i] *= factor;
}

static void scale_to_unit_length(float *x, int32_t count)
{
    double squares = 0;
    for (int32_t i = 0; i < count; i++)
        squares += (double)x[i] * x[i];
    scale(x, count, (float)(1 / sqrt(squares)));
}

/* Turns the normal values in `key` into the weights of a mix of the head's basis. */
static void confine_key(const struct synth *synth, int64_t head, float *key)
{
    const int32_t rank = synth->recipe.key_rank;
    const int32_t dim = synth->shape.key_dim;
    float mix[OP_MAX_HEAD_DIM] = {0};
    for (int32_t vector = 0; vector < rank && vector < dim; vector++) {
        float basis[OP_MAX_HEAD_DIM];
        draw_normals(synth, STREAM_BASIS, head * rank + vector, basis, dim);
        for (int32_t i = 0; i < dim; i++)
            mix[i] += (rank == 1 ? 1 : key[vector]) * basis[i];
    }
    memcpy(key, mix, dim * sizeof *key);
}

static enum synth_gate gate_of(const struct synth *synth, int64_t head, int32_t channel,
                               int32_t channels)
{
    const char *gates = synth->recipe.gates;
    const enum synth_gate gate =
        gates ? (enum synth_gate)gates[head % strlen(gates)] : SYNTH_GATE_USUAL;
    if (gate == SYNTH_GATE_MIXED)
        return (enum synth_gate) "nosu"[channel % 4];
    if (gate == SYNTH_GATE_LAST)
        return channel == channels - 1 ? SYNTH_GATE_NEVER : SYNTH_GATE_USUAL;
    return gate;
}

static float sigmoid(float x)
{
    return 1 / (1 + expf(-x));
}

static float shape_gate(const struct synth *synth, enum synth_gate gate, int64_t token,
                        float normal)
{
    const float divisor = synth->recipe.gate_divisor;
    const float usual = -log1pf(expf(-normal)) / (divisor != 0 ? divisor : 16);
    switch (gate) {
    case SYNTH_GATE_NEVER:
        return 0;
    case SYNTH_GATE_SLOWLY:
        return usual / 256;
    case SYNTH_GATE_AT_ONCE:
        return -100 * (1 + fabsf(normal));
    case SYNTH_GATE_RESETS:
        return normal > 2.5F ? -100 * normal : usual / 256;
    case SYNTH_GATE_POSITIVE:
        return -usual / 32;
    case SYNTH_GATE_WAVES:
        return token / WAVE_TOKENS % 2 ? 2 * usual : -2 * usual;
    case SYNTH_GATE_BOUNDED:
        return -0.6065307F * sigmoid(normal);
    default:
        return usual;
    }
}

static void make_gates(const struct synth *synth, int64_t token, int64_t head, float *row,
                       int32_t count)
{
    for (int32_t i = 0; i < count; i++) {
        if (synth->options.gate_in_kernel || synth->options.dt_softplus)
            row[i] *= row[i] * row[i]; /* wide enough to reach both asymptotes of softplus */
        else if (op_describe(synth->shape.kind)->step_gate)
            row[i] = log1pf(expf(row[i]));
        else
            row[i] = shape_gate(synth, gate_of(synth, head, i, count), token, row[i]);
    }
}

static void make_betas(const struct synth *synth, float *row, int32_t count)
{
    for (int32_t i = 0; i < count; i++)
        row[i] = synth->recipe.beta != 0       ? synth->recipe.beta
                 : synth->options.beta_sigmoid ? row[i]
                                               : sigmoid(row[i]);
    scale(row, count, synth->recipe.beta_scale);
}

static bool leaves_keys_raw(const struct synth *synth)
{
    return synth->options.qk_l2norm || synth->shape.conv_width > 0;
}

/* rwkv7's a, b and kk, in either form. All are made of one unit key and one rate. */
static void make_rank_two(const struct fill *fill, int64_t token, int64_t head, float *row)
{
    const struct synth *synth = fill->synth;
    float rate[OP_MAX_HEAD_DIM] = {0};
    draw_normals(synth, OP_A, token * fill->heads + head, rate, fill->dim);
    draw_normals(synth, OP_KK, token * fill->heads + head, row, fill->dim);
    make_betas(synth, rate, fill->dim);
    if (synth->recipe.key_rank > 0)
        confine_key(synth, head, row);
    scale_to_unit_length(row, fill->dim);
    for (int32_t i = 0; i < fill->dim; i++) {
        if (fill->stream == OP_B)
            row[i] *= rate[i];
        else if (fill->stream == OP_A)
            row[i] = synth->recipe.with & 1U << OP_KK ? rate[i] : -row[i];
    }
}

static void make_row(const struct fill *fill, int64_t token, int64_t head, float *row)
{
    const struct synth *synth = fill->synth;
    draw_normals(synth, fill->stream, token * fill->heads + head, row, fill->dim);
    switch (fill->stream) {
    case OP_Q:
        if (!leaves_keys_raw(synth))
            scale_to_unit_length(row, fill->dim);
        break;
    case OP_K:
        if (synth->recipe.key_rank > 0)
            confine_key(synth, head % synth->shape.key_heads, row);
        if (!leaves_keys_raw(synth))
            scale_to_unit_length(row, fill->dim);
        scale(row, fill->dim, synth->recipe.key_scale);
        break;
    case OP_V:
        scale(row, fill->dim, synth->recipe.value_scale);
        break;
    case OP_G:
        make_gates(synth, token, head, row, fill->dim);
        break;
    case OP_BETA:
        make_betas(synth, row, 1);
        break;
    case OP_A_LOG:
        row[0] = 2 * row[0] - 3;
        break;
    case OP_RATE: /* near the mean of the head's gates */
        row[0] = shape_gate(synth, gate_of(synth, head, 0, 1), 0, row[0] / 8 - 0.4F);
        break;
    case OP_A:
    case OP_B:
    case OP_KK:
        make_rank_two(fill, token, head, row);
        break;
    case OP_CONV_WEIGHT:
    case OP_CONV_BIAS:
        scale(row, fill->dim, 0.5F);
        break;
    case STREAM_STATE:
        scale(row, fill->dim, synth->recipe.state_scale);
        break;
    default:
        break;
    }
}

/* A scalar costs about as much as 32 elements of a vector. */
static int64_t tokens_per_job(const struct fill *fill)
{
    return 1 + JOB_ELEMENTS / (fill->heads * (fill->dim + 32));
}

static void fill_tokens(const void *context, int64_t job)
{
    const struct fill *fill = context;
    const int64_t first = job * tokens_per_job(fill);
    const int64_t end = first + tokens_per_job(fill);
    float row[OP_MAX_VALUE_DIM] = {0};
    for (int64_t token = first; token < end && token < fill->tokens; token++) {
        for (int64_t head = 0; head < fill->heads; head++) {
            const int64_t offset = token * fill->token_stride + head * fill->dim;
            make_row(fill, token, head, row);
            dtype_from_f32(fill->dtype, row, fill->to + offset * dtype_bytes(fill->dtype),
                           fill->dim);
        }
    }
}

static void run_fill(const struct fill *fill)
{
    pthread_once(&quantiles_once, compute_quantiles);
    parallel_for((fill->tokens + tokens_per_job(fill) - 1) / tokens_per_job(fill), fill_tokens,
                 fill);
}

unsigned synth_inputs(const struct synth *synth)
{
    const struct op_descriptor *op = op_describe(synth->shape.kind);
    unsigned wanted = 1U << OP_G | 1U << OP_BETA | synth->recipe.with;
    if (synth->options.gate_in_kernel || synth->options.dt_softplus)
        wanted |= 1U << OP_A_LOG | 1U << OP_DT_BIAS;
    if (synth->shape.conv_width > 0)
        wanted |= 1U << OP_CONV_WEIGHT | 1U << OP_CONV_BIAS;
    if (synth->shape.spare_bytes > 0)
        wanted |= 1U << OP_SPARE;
    wanted &= ~synth->recipe.without;

    unsigned inputs = 0;
    for (const struct op_tensor_spec *spec = op->tensors; spec < op->tensors + op->tensor_count;
         spec++)
        if ((spec->required || wanted & 1U << spec->input) && !(wanted & spec->replaced_by))
            inputs |= 1U << spec->input;
    return inputs;
}

int64_t synth_width(const struct op_shape *shape, enum op_input input)
{
    const struct op_tensor_spec *spec = op_tensor(shape->kind, input);
    if (!spec)
        return 0;
    const struct tensor token = op_expect(spec, shape, 1);
    return (int64_t)tensor_elements(&token);
}

/* The length of a row: of the last axis, if that is one head's. */
static int32_t dim_of(const struct op_shape *shape, enum op_input input)
{
    const struct op_tensor_spec *spec = op_tensor(shape->kind, input);
    const enum op_axis last = spec->axes[op_expect(spec, shape, 1).rank - 1];
    return last == OP_AXIS_KEY_DIM     ? shape->key_dim
           : last == OP_AXIS_VALUE_DIM ? shape->value_dim
                                       : 1;
}

static void fill_input(const struct synth *synth, enum op_input input, recurd_dtype dtype, void *to,
                       int64_t tokens, int64_t token_stride)
{
    const int32_t dim = dim_of(&synth->shape, input);
    const int64_t heads = synth_width(&synth->shape, input) / dim;
    assert(heads > 0);
    run_fill(&(struct fill){.synth = synth,
                            .stream = (int)input,
                            .tokens = tokens,
                            .heads = heads,
                            .dim = dim,
                            .dtype = dtype,
                            .to = to,
                            .token_stride = token_stride});
}

void synth_input(const struct synth *synth, enum op_input input, recurd_dtype dtype, void *to,
                 int64_t tokens, int64_t token_stride)
{
    if (input == OP_PACKED) {
        for (enum op_input part = OP_Q; part <= OP_V; part++) {
            const size_t first = (size_t)op_conv_offset(&synth->shape, &synth->options, part);
            fill_input(synth, part, dtype, (char *)to + first * dtype_bytes(dtype), tokens,
                       token_stride);
        }
    } else {
        fill_input(synth, input, dtype, to, tokens, token_stride);
    }
}

void synth_states(const struct synth *synth, float *to, int64_t sequences)
{
    const struct op_shape *shape = &synth->shape;
    run_fill(&(struct fill){.synth = synth,
                            .stream = STREAM_STATE,
                            .tokens = sequences * shape->value_heads,
                            .heads = shape->key_dim,
                            .dim = shape->value_dim,
                            .dtype = RECURD_F32,
                            .to = (char *)to,
                            .token_stride = (int64_t)shape->key_dim * shape->value_dim});
}
