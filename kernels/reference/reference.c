#include "kernels/reference/reference.h"

#include "kernels/reference/parallel.h"
#include "protocol/dtype.h"

#include <math.h>
#include <string.h>

#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__)
#define ALSO_FOR_AVX2 __attribute__((target_clones("avx2", "default")))
#else
#define ALSO_FOR_AVX2
#endif

/* Value columns never mix, so a job takes a strip of them that fits the first-level cache. */
enum {
    STRIP_COLUMNS = 32
};

struct job {
    const struct advance *advance;
    const struct reference_result *result;
    int32_t strips;
};

struct strip {
    int32_t head;
    int32_t first_column;
    int32_t columns;
};

struct token {
    double q[OP_MAX_HEAD_DIM];
    double k[OP_MAX_HEAD_DIM];
    double v[STRIP_COLUMNS];
    double decay;
    double beta;
};

static void load(const struct advance_tensor *tensor, int64_t token, int64_t offset, int32_t count,
                 double *to)
{
    const int64_t first = token * tensor->token_stride + offset;
    float values[OP_MAX_HEAD_DIM];
    dtype_to_f32(tensor->dtype, (const char *)tensor->data + first * dtype_bytes(tensor->dtype),
                 values, count);
    for (int32_t i = 0; i < count; i++)
        to[i] = values[i];
}

static double load_scalar(const struct advance_tensor *tensor, int64_t token, int32_t head,
                          double if_absent)
{
    double value = if_absent;
    if (tensor->data)
        load(tensor, token, head, 1, &value);
    return value;
}

static void normalize(double *x, int32_t count)
{
    double squares = 1e-6;
    for (int32_t i = 0; i < count; i++)
        squares += x[i] * x[i];
    const double inverse_length = 1 / sqrt(squares);
    for (int32_t i = 0; i < count; i++)
        x[i] *= inverse_length;
}

static double softplus(double x)
{
    return fmax(x, 0) + log1p(exp(-fabs(x)));
}

static void load_token(const struct advance *advance, int64_t index, struct strip strip,
                       struct token *token)
{
    const struct op_shape *shape = &advance->shape;
    const struct op_options *options = &advance->options;
    const struct advance_tensor *inputs = advance->inputs;
    const int64_t key_head = strip.head / (shape->value_heads / shape->key_heads);

    load(&inputs[OP_Q], index, key_head * shape->key_dim, shape->key_dim, token->q);
    load(&inputs[OP_K], index, key_head * shape->key_dim, shape->key_dim, token->k);
    load(&inputs[OP_V], index, (int64_t)strip.head * shape->value_dim + strip.first_column,
         strip.columns, token->v);
    if (options->qk_l2norm) {
        normalize(token->q, shape->key_dim);
        normalize(token->k, shape->key_dim);
    }

    double gate = load_scalar(&inputs[OP_G], index, strip.head, 0);
    if (options->gate_in_kernel)
        gate = -exp(load_scalar(&inputs[OP_A_LOG], 0, strip.head, 0)) *
               softplus(gate + load_scalar(&inputs[OP_DT_BIAS], 0, strip.head, 0));
    token->decay = exp(gate);

    token->beta = load_scalar(&inputs[OP_BETA], index, strip.head, 1);
    if (options->beta_sigmoid)
        token->beta = (options->allow_neg_eigval ? 2 : 1) / (1 + exp(-token->beta));
}

/* S = e^g S;  S += k (beta (v - S'k))';  read = S'q */
ALSO_FOR_AVX2 static void delta_step(double (*restrict state)[STRIP_COLUMNS], int32_t rows,
                                     const struct token *restrict token, double *restrict read)
{
    double recalled[STRIP_COLUMNS] = {0};
    for (int32_t row = 0; row < rows; row++)
        for (int column = 0; column < STRIP_COLUMNS; column++)
            recalled[column] += token->k[row] * state[row][column];

    double update[STRIP_COLUMNS];
    for (int column = 0; column < STRIP_COLUMNS; column++)
        update[column] = token->beta * (token->v[column] - token->decay * recalled[column]);

    double sum[STRIP_COLUMNS] = {0};
    for (int32_t row = 0; row < rows; row++) {
        for (int column = 0; column < STRIP_COLUMNS; column++) {
            state[row][column] = token->decay * state[row][column] + token->k[row] * update[column];
            sum[column] += token->q[row] * state[row][column];
        }
    }
    memcpy(read, sum, sizeof sum);
}

static int64_t chunks_before(const struct advance *advance, int64_t sequence)
{
    int64_t chunks = 0;
    for (const int32_t *bounds = advance->cu_seqlens; sequence > 0; sequence--, bounds++)
        chunks += (bounds[1] - bounds[0] + ADVANCE_CHUNK_TOKENS - 1) / ADVANCE_CHUNK_TOKENS;
    return chunks;
}

static void store(double (*state)[STRIP_COLUMNS], const struct op_shape *shape, struct strip strip,
                  double *matrices, int64_t index)
{
    double *to = matrices + index * shape->key_dim * shape->value_dim + strip.first_column;
    for (int32_t row = 0; row < shape->key_dim; row++, to += shape->value_dim)
        memcpy(to, state[row], strip.columns * sizeof(double));
}

static void run_strip(const void *context, int64_t index)
{
    const struct job *job = context;
    const struct advance *advance = job->advance;
    const struct reference_result *result = job->result;
    const int32_t rows = advance->shape.key_dim;
    const int64_t width = advance->shape.value_dim;
    const int64_t matrix = index / job->strips;
    const int64_t sequence = matrix / result->head_count;
    const int32_t place = (int32_t)(matrix % result->head_count);

    struct strip strip = {.head = result->heads ? result->heads[place] : place,
                          .first_column = (int32_t)(index % job->strips) * STRIP_COLUMNS};
    strip.columns = (int32_t)(width - strip.first_column);
    if (strip.columns > STRIP_COLUMNS)
        strip.columns = STRIP_COLUMNS;

    const double *stored = result->states + matrix * rows * width + strip.first_column;
    _Alignas(64) double state[OP_MAX_HEAD_DIM][STRIP_COLUMNS] = {{0}};
    for (int32_t row = 0; row < rows; row++)
        memcpy(state[row], stored + row * width, strip.columns * sizeof(double));

    struct token token = {0};
    int64_t chunk = result->chunk_states ? chunks_before(advance, sequence) : 0;
    for (int64_t t = advance->cu_seqlens[sequence]; t < advance->cu_seqlens[sequence + 1]; t++) {
        if (result->chunk_states && (t - advance->cu_seqlens[sequence]) % ADVANCE_CHUNK_TOKENS == 0)
            store(state, &advance->shape, strip, result->chunk_states,
                  chunk++ * result->head_count + place);
        double read[STRIP_COLUMNS];
        load_token(advance, t, strip, &token);
        delta_step(state, rows, &token, read);
        double *output = result->outputs + (t * result->head_count + place) * width;
        for (int32_t column = 0; column < strip.columns; column++)
            output[strip.first_column + column] = advance->options.scale * read[column];
    }
    store(state, &advance->shape, strip, result->states, matrix);
}

void reference_advance(const struct advance *advance, const struct reference_result *result)
{
    const struct job job = {advance, result,
                            (advance->shape.value_dim + STRIP_COLUMNS - 1) / STRIP_COLUMNS};
    parallel_for((int64_t)advance->sequences * result->head_count * job.strips, run_strip, &job);
}
