#include "kernels/cpu/chunk.h"

#include <math.h>
#include <string.h>

static const double max_mild_gate = 0.5;

void chunk_begin(struct chunk *chunk, const struct reader *reader)
{
    chunk->sweep.by_row = false;
    chunk->sweep.count = 0;
    chunk->sweep.probe_count = 0;
    chunk->math = reader->math;
    chunk->rows = reader->advance->shape.key_dim;
    chunk->gate = 0;
    chunk->of_state = 1;
}

struct sweep_step *chunk_step(struct chunk *chunk)
{
    struct sweep_step *step = &chunk->sweep.steps[chunk->sweep.count];
    step->recall.probe = -1;
    step->query.probe = -1;
    chunk->recall_gains[chunk->sweep.count] = 0;
    return step;
}

void chunk_decay(struct chunk *chunk, double gate)
{
    const double decay = exp(gate);
    chunk->gate += gate;
    chunk->of_state *= decay;
    for (int32_t i = 0; i < chunk->sweep.count; i++)
        chunk->of_write[i] *= decay;
}

/* Until the chunk ends, `sweep.decay` sums the gates. */
void chunk_decay_rows(struct chunk *chunk, struct sweep_vector *gates)
{
    struct sweep_chunk *sweep = &chunk->sweep;
    const int32_t rows = chunk->rows;
    for (int32_t i = 0; !sweep->by_row && i < rows; i++) {
        sweep->decay.at[i] = 0;
        chunk->of_rows.at[i] = 1;
    }
    sweep->by_row = true;
    for (int32_t i = 0; i < rows; i++)
        sweep->decay.at[i] += gates->at[i];
    chunk->math->exp(gates, rows);
    chunk->math->multiply(&chunk->of_rows, gates, rows);
    for (int32_t i = 0; i < sweep->count; i++)
        chunk->math->multiply(&sweep->steps[i].k, gates, rows);
}

void chunk_read(struct chunk *chunk, struct sweep_read *read, const struct sweep_vector *x,
                double gain)
{
    struct sweep_chunk *sweep = &chunk->sweep;
    chunk->math->overlaps(sweep, x->at, chunk->rows, read->mix);
    for (int32_t i = 0; i < sweep->count; i++)
        read->mix[i] = (float)(gain * chunk->of_write[i] * read->mix[i]);
    read->gain = (float)(gain * chunk->of_state);
    if (sweep->by_row) {
        struct sweep_vector *decayed = chunk_probe(chunk);
        if (x != decayed)
            memcpy(decayed->at, x->at, (size_t)chunk->rows * sizeof *x->at);
        chunk->math->multiply(decayed, &chunk->of_rows, chunk->rows);
        x = decayed;
    }
    read->probe = sweep->probe_count++;
    sweep->probes[read->probe] = x->at;
}

void chunk_recall_key(struct chunk *chunk, double gain)
{
    struct sweep_step *step = &chunk->sweep.steps[chunk->sweep.count];
    chunk->recall_gains[chunk->sweep.count] = (float)gain;
    chunk_read(chunk, &step->recall, &step->k, gain);
}

void chunk_write(struct chunk *chunk, double value_gain)
{
    chunk->sweep.steps[chunk->sweep.count].value_gain = (float)value_gain;
    chunk->of_write[chunk->sweep.count++] = 1;
}

void chunk_end(struct chunk *chunk)
{
    struct sweep_chunk *sweep = &chunk->sweep;
    for (int32_t i = 0; i < sweep->count; i++)
        sweep->steps[i].carry = (float)chunk->of_write[i];
    if (sweep->by_row) {
        chunk->math->split_decay(&sweep->decay, &sweep->whole, chunk->rows);
        return;
    }
    const bool mild = fabs(chunk->gate) <= max_mild_gate;
    sweep->decay.at[0] = (float)(mild ? expm1(chunk->gate) : chunk->of_state);
    sweep->whole.at[0] = mild;
}
