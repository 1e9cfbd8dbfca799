#include "kernels/reference/synth.h"

#include "kernels/reference/parallel.h"
#include "protocol/dtype.h"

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

static float shape_gate(const struct synth *synth, int64_t token, int64_t head, float normal)
{
    /* Wide enough to reach both asymptotes of softplus. */
    if (synth->options.gate_in_kernel)
        return normal * normal * normal;

    const char *gates = synth->recipe.gates;
    const float usual = -log1pf(expf(-normal)) / 16;
    switch (gates ? gates[head % strlen(gates)] : SYNTH_GATE_USUAL) {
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
    default:
        return usual;
    }
}

static float shape_beta(const struct synth *synth, float normal)
{
    if (synth->recipe.beta != 0)
        return synth->recipe.beta;
    return synth->options.beta_sigmoid ? normal : 1 / (1 + expf(-normal));
}

static void make_row(const struct fill *fill, int64_t token, int64_t head, float *row)
{
    const struct synth *synth = fill->synth;
    draw_normals(synth, fill->stream, token * fill->heads + head, row, fill->dim);
    switch (fill->stream) {
    case OP_Q:
        if (!synth->options.qk_l2norm)
            scale_to_unit_length(row, fill->dim);
        break;
    case OP_K:
        if (synth->recipe.key_rank > 0)
            confine_key(synth, head, row);
        if (!synth->options.qk_l2norm)
            scale_to_unit_length(row, fill->dim);
        scale(row, fill->dim, synth->recipe.key_scale);
        break;
    case OP_V:
        scale(row, fill->dim, synth->recipe.value_scale);
        break;
    case OP_G:
        row[0] = shape_gate(synth, token, head, row[0]);
        break;
    case OP_BETA:
        row[0] = shape_beta(synth, row[0]);
        scale(row, 1, synth->recipe.beta_scale);
        break;
    case OP_A_LOG:
        row[0] = 2 * row[0] - 3;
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
    float row[OP_MAX_HEAD_DIM] = {0};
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

static int32_t heads_of(const struct op_shape *shape, enum op_input input)
{
    return input == OP_Q || input == OP_K ? shape->key_heads : shape->value_heads;
}

static int32_t dim_of(const struct op_shape *shape, enum op_input input)
{
    if (input == OP_Q || input == OP_K)
        return shape->key_dim;
    return input == OP_V ? shape->value_dim : 1;
}

int64_t synth_width(const struct op_shape *shape, enum op_input input)
{
    return (int64_t)heads_of(shape, input) * dim_of(shape, input);
}

void synth_input(const struct synth *synth, enum op_input input, recurd_dtype dtype, void *to,
                 int64_t tokens, int64_t token_stride)
{
    run_fill(&(struct fill){.synth = synth,
                            .stream = (int)input,
                            .tokens = tokens,
                            .heads = heads_of(&synth->shape, input),
                            .dim = dim_of(&synth->shape, input),
                            .dtype = dtype,
                            .to = to,
                            .token_stride = token_stride});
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
