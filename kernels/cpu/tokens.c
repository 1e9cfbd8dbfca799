#include "kernels/cpu/tokens.h"

#include "protocol/dtype.h"

#include <math.h>
#include <string.h>

enum {
    PREFETCH_TOKENS = 4, /* a head's rows are too far apart for the processor to see them coming */
    CACHE_LINE_BYTES = 64
};

/* W is at most e^8 times the state, which costs it little of fp32's range and no precision. */
static const double max_pending_gate = 8;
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

static void load_vector(const struct token_reader *reader, enum op_input input, int64_t index,
                        float *to, int32_t count)
{
    const struct advance_tensor *tensor = &reader->advance->inputs[input];
    if (reader->end - reader->next > PREFETCH_TOKENS) {
        const char *ahead = address(tensor, reader->next + PREFETCH_TOKENS, index);
        for (size_t at = 0; at < (size_t)count * dtype_bytes(tensor->dtype); at += CACHE_LINE_BYTES)
            __builtin_prefetch(ahead + at);
    }
    dtype_to_f32(tensor->dtype, address(tensor, reader->next, index), to, (size_t)count);
}

/* Returns the factor that normalises the vector. It is applied to the gains, which is cheaper. */
static double load_key(const struct token_reader *reader, enum op_input input, float *to)
{
    const struct op_shape *shape = &reader->advance->shape;
    const int64_t key_head = reader->strip->head / (shape->value_heads / shape->key_heads);
    load_vector(reader, input, key_head * shape->key_dim, to, shape->key_dim);
    if (!reader->advance->options.qk_l2norm)
        return 1;
    double sum = reader->sweeper->sum_squares(to, shape->key_dim);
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

static double load_gate(const struct token_reader *reader)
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

static double load_beta(const struct token_reader *reader)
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

static struct token_rule gated_delta_rule(const struct token_reader *reader, float *q, float *k)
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

static struct token_rule (*const rules[OP_KIND_COUNT])(const struct token_reader *, float *,
                                                       float *) = {
    [OP_GATED_DELTA_RULE] = gated_delta_rule,
};

/* Restates a rule for W = S / c. The decay is folded into W when it is large, and at the end. */
static void defer_decay(struct token_reader *reader, struct token_rule rule,
                        struct sweep_token *token)
{
    const double gate = reader->pending_gate + rule.gate;
    const double decay = exp(gate);
    const bool folds = !(fabs(gate) <= max_pending_gate) || reader->next + 1 == reader->end;
    const double owed = folds ? 1 : decay;
    reader->pending_gate = folds ? 0 : gate;
    token->value_gain = (float)(rule.write / owed);
    token->read_gain = (float)(folds ? rule.erase * decay : rule.erase);
    token->output_gain = (float)(rule.query * owed);
    if (!folds || gate == 0)
        token->fold = SWEEP_FOLD_NONE;
    else
        token->fold = fabs(gate) <= max_mild_gate ? SWEEP_FOLD_MILD : SWEEP_FOLD_STEEP;
    token->decay = (float)(token->fold == SWEEP_FOLD_MILD ? expm1(gate) : decay);
}

void tokens_read(struct token_reader *reader, struct token_block *block)
{
    const struct op_shape *shape = &reader->advance->shape;
    const struct strip *strip = reader->strip;
    const int32_t tile = reader->sweeper->tile_columns;
    const int32_t padded = (strip->columns + tile - 1) / tile * tile;
    const int32_t left = reader->end - reader->next;
    block->first = reader->next;
    block->count = left < TOKENS_PER_BLOCK ? left : TOKENS_PER_BLOCK;
    for (ptrdiff_t t = 0; t < block->count; t++, reader->next++) {
        float *q = block->q + t * shape->key_dim;
        float *k = block->k + t * shape->key_dim;
        float *values = block->values + t * padded;
        load_vector(reader, OP_V, (int64_t)strip->head * shape->value_dim + strip->column, values,
                    strip->columns);
        memset(values + strip->columns, 0, (size_t)(padded - strip->columns) * sizeof *values);
        block->tokens[t] = (struct sweep_token){.q = q, .k = k, .values = values};
        defer_decay(reader, rules[shape->kind](reader, q, k), &block->tokens[t]);
    }
}

void *tokens_output(const struct advance *advance, const struct strip *strip, int32_t row)
{
    const int64_t head = (int64_t)row * advance->shape.value_heads + strip->head;
    const int64_t element = head * advance->shape.value_dim + strip->column;
    return (char *)advance->output + element * (int64_t)dtype_bytes(advance->inputs[OP_Q].dtype);
}

void tokens_write(const struct token_reader *reader, const struct token_block *block)
{
    for (int32_t t = 0; t < block->count; t++)
        dtype_from_f32(reader->advance->inputs[OP_Q].dtype, block->tokens[t].values,
                       tokens_output(reader->advance, reader->strip, block->first + t),
                       (size_t)reader->strip->columns);
}
