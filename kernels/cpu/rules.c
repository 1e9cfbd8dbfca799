#include "kernels/cpu/rules.h"

#include "protocol/base/dtype.h"

#include <math.h>
#include <string.h>

static double softplus(double x)
{
    return fmax(x, 0) + log1p(exp(-fabs(x)));
}

/* Returns the factor that normalises the vector. It is applied to the gains, which is cheaper. */
static double load_key(const struct reader *reader, enum op_input input, int32_t step,
                       struct sweep_vector *key)
{
    const int32_t count = reader->advance->shape.key_dim;
    float *to = key->at;
    reader_vector(reader, input, step, key);
    if (!reader->advance->options.qk_l2norm)
        return 1;
    double sum = reader->math->dot(to, to, count);
    if (sum > 1e8) {
        /* So large a vector is normalised in place, lest its products overflow. */
        sum = 0;
        for (int32_t i = 0; i < count; i++)
            sum += (double)to[i] * to[i];
        for (int32_t i = 0; i < count; i++)
            to[i] = (float)(to[i] / sqrt(sum));
        return 1;
    }
    return 1 / sqrt(sum + 1e-6);
}

/* Sets the values to zero from a column on, up to a whole tile. */
static void pad_values(const struct reader *reader, struct sweep_step *step, int32_t from)
{
    const int32_t tile = SWEEP_MAX_TILE_COLUMNS;
    const int32_t end = (reader->strip.columns + tile - 1) / tile * tile;
    if (from < end)
        memset(step->values.at + from, 0, (size_t)(end - from) * sizeof(float));
}

/* Begins a step with the token's k and v, and returns the key's factor through `norm`. */
static struct sweep_step *load_step(const struct reader *reader, struct chunk *chunk,
                                    int32_t number, double *norm)
{
    struct sweep_step *step = chunk_step(chunk);
    *norm = load_key(reader, OP_K, number, &step->k);
    reader_vector(reader, OP_V, number, &step->values);
    pad_values(reader, step, reader->strip.columns);
    return step;
}

static double load_beta(const struct reader *reader, int32_t step)
{
    const struct op_options *options = &reader->advance->options;
    const double beta = reader_has(reader, OP_BETA) ? reader_scalar(reader, OP_BETA, step) : 1;
    return options->beta_sigmoid ? (options->allow_neg_eigval ? 2 : 1) / (1 + exp(-beta)) : beta;
}

static void finish_gates(const struct reader *reader, struct sweep_vector *gates)
{
    const int32_t count = reader->advance->shape.key_dim;
    const float bound = reader->advance->options.lower_bound;
    const float steepness = (float)exp(reader_scalar(reader, OP_A_LOG, 0));
    const float inner = bound != 0 ? steepness : 1;
    const float outer = bound != 0 ? bound : -steepness;
    struct sweep_vector bias;
    reader_parameter(reader, OP_DT_BIAS, &bias);
    for (int32_t i = 0; i < count; i++)
        gates->at[i] = inner * (gates->at[i] + bias.at[i]);
    (bound != 0 ? reader->math->sigmoid : reader->math->softplus)(gates, count);
    for (int32_t i = 0; i < count; i++)
        gates->at[i] *= outer;
}

static void decay(const struct reader *reader, struct chunk *chunk)
{
    const bool raw = reader->advance->options.gate_in_kernel;
    if (!reader_has(reader, OP_G)) {
        chunk_decay(chunk, reader_scalar(reader, OP_RATE, 0));
    } else if (op_describe(reader->advance->shape.kind)->channel_gates) {
        struct sweep_vector gates;
        reader_vector(reader, OP_G, 0, &gates);
        if (raw)
            finish_gates(reader, &gates);
        chunk_decay_rows(chunk, &gates);
    } else {
        const double g = reader_scalar(reader, OP_G, 0);
        chunk_decay(chunk, raw ? -exp(reader_scalar(reader, OP_A_LOG, 0)) *
                                     softplus(g + reader_scalar(reader, OP_DT_BIAS, 0))
                               : g);
    }
}

/* o = scale S'q, as the output of `step`. */
static void answer(const struct reader *reader, struct chunk *chunk, struct sweep_step *step)
{
    if (!reader->advance->output)
        return;
    struct sweep_vector *q = chunk_probe(chunk);
    const double norm = load_key(reader, OP_Q, 0, q);
    chunk_read(chunk, &step->query, q, reader->advance->options.scale * norm);
}

/* S += k (gain v)', and then the output. */
static void write_and_answer(const struct reader *reader, struct chunk *chunk, double gain)
{
    double norm;
    struct sweep_step *step = load_step(reader, chunk, 0, &norm);
    chunk_write(chunk, gain * norm);
    answer(reader, chunk, step);
}

/* S = decay S + k v' */
static void gated_sum(const struct reader *reader, struct chunk *chunk)
{
    decay(reader, chunk);
    write_and_answer(reader, chunk, 1);
}

/* S = decay S; then for each step, S += k (beta (v - S'k))' */
static void delta_rule(const struct reader *reader, struct chunk *chunk)
{
    struct sweep_step *step = NULL;
    int32_t number = 0;
    decay(reader, chunk);
    do {
        double norm;
        step = load_step(reader, chunk, number, &norm);
        const double gain = load_beta(reader, number) * norm;
        chunk_recall_key(chunk, -gain * norm);
        chunk_write(chunk, gain);
    } while (++number < reader->advance->options.householders);
    answer(reader, chunk, step);
}

/* S = e^(d A) S + B (d x)' */
static void step_sum(const struct reader *reader, struct chunk *chunk)
{
    const struct op_options *options = &reader->advance->options;
    double d = reader_scalar(reader, OP_G, 0) + reader_scalar(reader, OP_DT_BIAS, 0);
    d = options->dt_softplus ? softplus(d) : d;
    d = d < options->dt_min ? options->dt_min : d > options->dt_max ? options->dt_max : d;
    chunk_decay(chunk, d * reader_scalar(reader, OP_RATE, 0));
    write_and_answer(reader, chunk, d);
}

/* o = scale (S + diag(u) k v')' r; then S = decay S + k v' */
static void read_then_write(const struct reader *reader, struct chunk *chunk)
{
    double norm;
    struct sweep_step *step = load_step(reader, chunk, 0, &norm);
    if (reader->advance->output) {
        const float scale = reader->advance->options.scale;
        struct sweep_vector *r = chunk_probe(chunk);
        struct sweep_vector bonus;
        reader_vector(reader, OP_Q, 0, r);
        reader_parameter(reader, OP_BONUS, &bonus);
        reader->math->multiply(&bonus, &step->k, chunk->rows);
        step->query.mix[chunk->sweep.count] =
            scale * reader->math->dot(r->at, bonus.at, chunk->rows);
        chunk_read(chunk, &step->query, r, scale);
    }
    decay(reader, chunk);
    chunk_write(chunk, 1);
}

/* S = decay S + b (a'S) + k v', in two steps. */
static void rank_two(const struct reader *reader, struct chunk *chunk)
{
    const bool from_rate = reader_has(reader, OP_KK);
    struct sweep_vector *a = chunk_probe(chunk);
    struct sweep_step *step = chunk_step(chunk);
    struct sweep_vector rate;
    reader_vector(reader, from_rate ? OP_KK : OP_A, 0, a);
    reader_vector(reader, from_rate ? OP_A : OP_B, 0, &step->k);
    if (from_rate) {
        memcpy(rate.at, step->k.at, (size_t)chunk->rows * sizeof(float));
        reader->math->multiply(&step->k, a, chunk->rows);
    }
    pad_values(reader, step, 0);
    chunk_read(chunk, &step->recall, a, from_rate ? -1 : 1);
    decay(reader, chunk);
    chunk_write(chunk, 0);

    double norm;
    step = load_step(reader, chunk, 0, &norm);
    if (from_rate && reader_has(reader, OP_KA)) {
        struct sweep_vector ka;
        reader_parameter(reader, OP_KA, &ka);
        for (int32_t i = 0; i < chunk->rows; i++)
            step->k.at[i] *= 1 + (rate.at[i] - 1) * ka.at[i];
    }
    chunk_write(chunk, 1);
    answer(reader, chunk, step);
}

/* Records the reader's next token in the chunk, by the form that the descriptor gives. */
static void take_token(const struct op_descriptor *op, const struct reader *reader,
                       struct chunk *chunk)
{
    if (op->rank_two)
        rank_two(reader, chunk);
    else if (op->delta)
        delta_rule(reader, chunk);
    else if (op->reads_first)
        read_then_write(reader, chunk);
    else if (op->step_gate)
        step_sum(reader, chunk);
    else
        gated_sum(reader, chunk);
}

int32_t rules_steps(const struct advance *advance)
{
    return op_describe(advance->shape.kind)->rank_two ? 2 : advance->options.householders;
}

void rules_prepare(struct reader *reader, int32_t end, struct chunk *chunk)
{
    const int32_t last_start = SWEEP_STEPS - rules_steps(reader->advance);
    chunk_begin(chunk, reader);
    for (; reader->next < end && chunk->sweep.count <= last_start; reader->next++)
        take_token(op_describe(reader->advance->shape.kind), reader, chunk);
    chunk_end(chunk);
}

static int32_t first_column(const struct reader *reader)
{
    return reader->strip.head * reader->advance->shape.value_dim + reader->strip.column;
}

static recurd_dtype output_type(const struct reader *reader)
{
    return reader->advance->inputs[OP_Q].dtype;
}

static char *output_row(const struct reader *reader, int64_t row)
{
    const struct op_shape *shape = &reader->advance->shape;
    const int64_t element = row * shape->value_heads * shape->value_dim + first_column(reader);
    return (char *)reader->advance->output + element * (int64_t)dtype_bytes(output_type(reader));
}

/* o = (o + D x) silu(z), where the operator has Mamba2's D or z. */
static void finish_output(const struct reader *reader, int32_t row, struct sweep_step *step)
{
    const struct advance_tensor *inputs = reader->advance->inputs;
    const int32_t columns = reader->strip.columns;
    struct sweep_vector factors;
    if (reader_has(reader, OP_SKIP) && inputs[OP_SKIP].token_stride) {
        reader_parameter(reader, OP_SKIP, &factors);
        reader->math->add_product(&step->outputs, &factors, &step->values, columns);
    } else if (reader_has(reader, OP_SKIP)) {
        const float skip = (float)reader_scalar(reader, OP_SKIP, 0);
        for (int32_t i = 0; i < columns; i++)
            step->outputs.at[i] += skip * step->values.at[i];
    }
    if (reader_has(reader, OP_Z)) {
        reader_load(&inputs[OP_Z], row, first_column(reader), factors.at, columns);
        reader->math->silu(&factors, columns);
        reader->math->multiply(&step->outputs, &factors, columns);
    }
}

void rules_store_outputs(const struct reader *reader, struct chunk *chunk)
{
    const size_t columns = (size_t)reader->strip.columns;
    const int32_t steps = rules_steps(reader->advance);
    const int32_t tokens = chunk->sweep.count / steps;
    for (int32_t t = 0; reader->advance->output && t < tokens; t++) {
        struct sweep_step *step = &chunk->sweep.steps[(t + 1) * steps - 1];
        const int32_t row = reader->next - tokens + t;
        if (t < reader->member.end - reader->next)
            reader_prefetch(output_row(reader, reader->next + t),
                            columns * dtype_bytes(output_type(reader)));
        finish_output(reader, row, step);
        dtype_from_f32(output_type(reader), step->outputs.at, output_row(reader, row), columns);
    }
}

void rules_clear_outputs(const struct reader *reader)
{
    for (int32_t row = reader->member.first; reader->advance->output && row < reader->member.end;
         row++)
        memset(output_row(reader, row), 0,
               (size_t)reader->strip.columns * dtype_bytes(output_type(reader)));
}
