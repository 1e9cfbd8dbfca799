#include "kernels/cpu/chunk.h"

#include "protocol/dtype.h"

#include <math.h>
#include <string.h>

static const double max_mild_gate = 0.5;

static const char *address(const struct advance_tensor *tensor, int32_t row, int64_t index)
{
    const int64_t element = row * tensor->token_stride + index;
    return (const char *)tensor->data + element * (int64_t)dtype_bytes(tensor->dtype);
}

static double load_scalar(const struct advance_tensor *tensor, int32_t row, int32_t head)
{
    float value;
    dtype_to_f32(tensor->dtype, address(tensor, row, head), &value, 1);
    return value;
}

/* A head's rows lie too far apart for the processor to see them coming. */
static void prefetch(const char *row, size_t bytes)
{
    for (size_t at = 0; at < bytes; at += CACHE_LINE_BYTES)
        __builtin_prefetch(row + at, 0, 2);
}

static void load_vector(const struct chunk_reader *reader, enum op_input input, int64_t index,
                        float *to, int32_t count)
{
    const struct advance_tensor *tensor = &reader->advance->inputs[input];
    if (reader->end - reader->next > SWEEP_TOKENS)
        prefetch(address(tensor, reader->next + SWEEP_TOKENS, index),
                 (size_t)count * dtype_bytes(tensor->dtype));
    dtype_to_f32(tensor->dtype, address(tensor, reader->next, index), to, (size_t)count);
}

/* Returns the factor that normalises the vector. It is applied to the gains, which is cheaper. */
static double load_key(const struct chunk_reader *reader, enum op_input input, float *to)
{
    const struct op_shape *shape = &reader->advance->shape;
    const int64_t key_head = reader->strip->head / (shape->value_heads / shape->key_heads);
    load_vector(reader, input, key_head * shape->key_dim, to, shape->key_dim);
    if (!reader->advance->options.qk_l2norm)
        return 1;
    double sum = reader->sweeper->dot(to, to, shape->key_dim);
    if (sum > 1e8) {
        /* So large a vector is normalised in place, lest its products overflow. */
        sum = 0;
        for (int32_t i = 0; i < shape->key_dim; i++)
            sum += (double)to[i] * to[i];
        for (int32_t i = 0; i < shape->key_dim; i++)
            to[i] = (float)(to[i] / sqrt(sum));
        return 1;
    }
    return 1 / sqrt(sum + 1e-6);
}

static double softplus(double x)
{
    return fmax(x, 0) + log1p(exp(-fabs(x)));
}

static double load_gate(const struct chunk_reader *reader)
{
    const struct advance_tensor *inputs = reader->advance->inputs;
    const int32_t head = reader->strip->head;
    if (!inputs[OP_G].data)
        return 0;
    const double g = load_scalar(&inputs[OP_G], reader->next, head);
    if (!reader->advance->options.gate_in_kernel)
        return g;
    const double bias = inputs[OP_DT_BIAS].data ? load_scalar(&inputs[OP_DT_BIAS], 0, head) : 0;
    return -exp(load_scalar(&inputs[OP_A_LOG], 0, head)) * softplus(g + bias);
}

static double load_beta(const struct chunk_reader *reader)
{
    const struct advance *advance = reader->advance;
    if (!advance->inputs[OP_BETA].data)
        return 1;
    const double beta = load_scalar(&advance->inputs[OP_BETA], reader->next, reader->strip->head);
    if (!advance->options.beta_sigmoid)
        return beta;
    return (advance->options.allow_neg_eigval ? 2 : 1) / (1 + exp(-beta));
}

/* What one token does, with q and k as loaded: S = e^gate S; S += k (write v - erase S'k)'. */
struct token_rule {
    double gate;
    double write;
    double erase;
    double query; /* o = query S'q */
};

static struct token_rule gated_delta_rule(const struct chunk_reader *reader, float *q, float *k)
{
    const double q_norm = load_key(reader, OP_Q, q);
    const double k_norm = load_key(reader, OP_K, k);
    const double beta = load_beta(reader);
    return (struct token_rule){
        .gate = load_gate(reader),
        .write = beta * k_norm,
        .erase = beta * k_norm * k_norm,
        .query = reader->advance->options.scale * q_norm,
    };
}

typedef struct token_rule rule_fn(const struct chunk_reader *reader, float *q, float *k);

static rule_fn *const rules[OP_KIND_COUNT] = {
    [OP_GATED_DELTA_RULE] = gated_delta_rule,
};

static void load_values(const struct chunk_reader *reader, float *values)
{
    const struct strip *strip = reader->strip;
    const int32_t tile = reader->sweeper->tile_columns;
    const int64_t index = (int64_t)strip->head * reader->advance->shape.value_dim + strip->column;
    load_vector(reader, OP_V, index, values, strip->columns);
    if (strip->columns % tile)
        memset(values + strip->columns, 0, (size_t)(tile - strip->columns % tile) * sizeof *values);
}

void chunk_read(struct chunk_reader *reader, struct sweep_chunk *chunk)
{
    const struct op_shape *shape = &reader->advance->shape;
    const int32_t left = reader->end - reader->next;
    double gate = 0;
    double of_state = 1;            /* the share that is left of the state before the chunk, */
    double of_update[SWEEP_TOKENS]; /* and of what each token has written since */
    chunk->count = left < SWEEP_TOKENS ? left : SWEEP_TOKENS;
    for (int32_t t = 0; t < chunk->count; t++, reader->next++) {
        struct sweep_token *token = &chunk->tokens[t];
        load_values(reader, token->values);
        const struct token_rule rule = rules[shape->kind](reader, token->q, token->k);
        const double decay = exp(rule.gate);
        gate += rule.gate;
        of_state *= decay;
        token->value_gain = (float)rule.write;
        token->read_gain = (float)(-rule.erase * of_state);
        token->output_gain = (float)(rule.query * of_state);
        for (int32_t i = 0; i < t; i++) {
            of_update[i] *= decay;
            const double overlap =
                reader->sweeper->dot(token->k, chunk->tokens[i].k, shape->key_dim);
            token->read_mix[i] = (float)(-rule.erase * of_update[i] * overlap);
        }
        of_update[t] = 1;
        for (int32_t i = 0; i <= t; i++) {
            const double overlap =
                reader->sweeper->dot(token->q, chunk->tokens[i].k, shape->key_dim);
            token->output_mix[i] = (float)(rule.query * of_update[i] * overlap);
        }
    }
    for (int32_t t = 0; t < chunk->count; t++)
        chunk->tokens[t].carry = (float)of_update[t];
    chunk->mild = fabs(gate) <= max_mild_gate;
    chunk->decay = (float)(chunk->mild ? expm1(gate) : of_state);
}

static recurd_dtype output_type(const struct chunk_reader *reader)
{
    return reader->advance->inputs[OP_Q].dtype;
}

static char *output_row(const struct chunk_reader *reader, int32_t row)
{
    const struct advance *advance = reader->advance;
    const int64_t head = (int64_t)row * advance->shape.value_heads + reader->strip->head;
    const int64_t element = head * advance->shape.value_dim + reader->strip->column;
    return (char *)advance->output + element * (int64_t)dtype_bytes(output_type(reader));
}

void chunk_write(const struct chunk_reader *reader, const struct sweep_chunk *chunk)
{
    const size_t columns = (size_t)reader->strip->columns;
    for (int32_t t = 0; t < chunk->count; t++) {
        if (t < reader->end - reader->next)
            prefetch(output_row(reader, reader->next + t),
                     columns * dtype_bytes(output_type(reader)));
        dtype_from_f32(output_type(reader), chunk->tokens[t].values,
                       output_row(reader, reader->next - chunk->count + t), columns);
    }
}

void chunk_clear_outputs(const struct chunk_reader *reader)
{
    for (int32_t row = reader->next; row < reader->end; row++)
        memset(output_row(reader, row), 0,
               (size_t)reader->strip->columns * dtype_bytes(output_type(reader)));
}
