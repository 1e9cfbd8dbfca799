#include "kernels/cpu/ring.h"

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/pane.h"

#include <math.h>
#include <string.h>

enum {
    MOST_KEYS = 128,
    DIM_MULTIPLE = 8,
    WIDTH = SWEEP_MAX_TILE_COLUMNS
};

/*
 * A head's part of a ring. With a gate per head, row r does S = e^gate S, and then
 * S += k (v + recall S'k)'. With one per channel it does S = diag(d) S + b (recall S'a)' + k v'.
 */
struct pending {
    alignas(16) int32_t rows;
    float gates[ADVANCE_MAX_PENDING_ROWS];
    float recalls[ADVANCE_MAX_PENDING_ROWS];
    alignas(16) float vectors[]; /* for each row: k, v, and then its channel vectors */
};

/* Only with a gate per channel. d is DECAY + WHOLE, as in a sweep. */
enum channel_vector {
    DECAY,
    WHOLE,
    VECTOR_A,
    VECTOR_B,
    CHANNEL_VECTORS
};

static bool gates_channels(const struct op_shape *shape)
{
    return op_describe(shape->kind)->channel_gates;
}

static ptrdiff_t row_floats(const struct op_shape *shape)
{
    return (ptrdiff_t)shape->key_dim * (gates_channels(shape) ? 1 + CHANNEL_VECTORS : 1) +
           shape->value_dim;
}

static size_t head_bytes(const struct op_shape *shape)
{
    return sizeof(struct pending) +
           ADVANCE_MAX_PENDING_ROWS * (size_t)row_floats(shape) * sizeof(float);
}

/* 0 for a layer that a GPU gives no ring either, so that a program behaves alike on both. */
size_t cpu_ring_bytes(const struct op_shape *shape)
{
    const bool suits = shape->key_dim <= MOST_KEYS && shape->key_dim % DIM_MULTIPLE == 0 &&
                       shape->value_dim % DIM_MULTIPLE == 0;
    return suits ? (size_t)shape->value_heads * head_bytes(shape) : 0;
}

static struct pending *pending_of(const struct advance *advance, int32_t slot, int32_t head)
{
    const struct advance_states *states = &advance->states;
    char *ring = slot_part(states, states->ring, states->ring_slot_bytes, slot);
    return (struct pending *)(ring + (size_t)head * head_bytes(&advance->shape));
}

static float *key_of(struct pending *pending, const struct op_shape *shape, ptrdiff_t row)
{
    return pending->vectors + row * row_floats(shape);
}

static float *channel_vector(float *key, const struct op_shape *shape, enum channel_vector which)
{
    return key + (ptrdiff_t)(1 + which) * shape->key_dim + shape->value_dim;
}

/* Of a token's steps only the first recalls, and only the last has values. Returns the recall. */
static float record_channels(const struct sweep_chunk *sweep, const struct op_shape *shape,
                             float *key)
{
    const struct sweep_step *first = &sweep->steps[0];
    const bool recalls = first->recall.probe >= 0;
    for (int32_t i = 0; i < shape->key_dim; i++) {
        channel_vector(key, shape, DECAY)[i] = sweep->decay.at[sweep->by_row ? i : 0];
        channel_vector(key, shape, WHOLE)[i] = sweep->whole.at[sweep->by_row ? i : 0];
        channel_vector(key, shape, VECTOR_A)[i] =
            recalls ? sweep->probes[first->recall.probe][i] : 0;
        channel_vector(key, shape, VECTOR_B)[i] = first->k.at[i];
    }
    return recalls ? first->recall.gain : 0;
}

/* Strips of a head share all but v, so only the first writes the rest. */
void ring_record(const struct reader *reader, const struct chunk *chunk)
{
    const struct op_shape *shape = &reader->advance->shape;
    const struct strip *strip = &reader->strip;
    struct pending *pending = pending_of(reader->advance, reader->member.slot, strip->head);
    const int32_t rows = gates_channels(shape) ? 1 : chunk->sweep.count;
    const int32_t first_row = (reader->next - 1 - reader->member.first) * rows;
    for (int32_t i = 0; i < rows && first_row + i < ADVANCE_MAX_PENDING_ROWS; i++) {
        const struct sweep_step *step = &chunk->sweep.steps[chunk->sweep.count - rows + i];
        const int32_t row = first_row + i;
        float *k = key_of(pending, shape, row);
        for (int32_t column = 0; column < strip->columns; column++)
            k[shape->key_dim + strip->column + column] = step->value_gain * step->values.at[column];
        if (strip->column > 0)
            continue;
        memcpy(k, step->k.at, (size_t)shape->key_dim * sizeof *k);
        pending->gates[row] = i == 0 ? (float)chunk->gate : 0;
        pending->recalls[row] = gates_channels(shape) ? record_channels(&chunk->sweep, shape, k)
                                                      : chunk->recall_gains[i];
        pending->rows = row + 1;
    }
}

static void replay(struct pending *pending, const struct op_shape *shape, int32_t row,
                   int32_t first_column, int32_t columns, float tile[][WIDTH])
{
    const float *k = key_of(pending, shape, row);
    const float *v = k + shape->key_dim + first_column;
    const double decay = exp((double)pending->gates[row]);
    double u[WIDTH] = {0};
    for (int32_t key = 0; pending->recalls[row] != 0 && key < shape->key_dim; key++)
        for (int32_t i = 0; i < columns; i++)
            u[i] += (double)k[key] * tile[key][i];
    for (int32_t i = 0; i < columns; i++)
        u[i] = v[i] + pending->recalls[row] * decay * u[i];
    for (int32_t key = 0; key < shape->key_dim; key++)
        for (int32_t i = 0; i < columns; i++)
            tile[key][i] = (float)(decay * tile[key][i] + k[key] * u[i]);
}

static void replay_channels(struct pending *pending, const struct op_shape *shape, int32_t row,
                            int32_t first_column, int32_t columns, float tile[][WIDTH])
{
    float *k = key_of(pending, shape, row);
    const float *v = k + shape->key_dim + first_column;
    const float *a = channel_vector(k, shape, VECTOR_A), *b = channel_vector(k, shape, VECTOR_B);
    double w[WIDTH] = {0};
    for (int32_t key = 0; pending->recalls[row] != 0 && key < shape->key_dim; key++)
        for (int32_t i = 0; i < columns; i++)
            w[i] += (double)pending->recalls[row] * a[key] * tile[key][i];
    for (int32_t key = 0; key < shape->key_dim; key++) {
        const double decay =
            (double)channel_vector(k, shape, DECAY)[key] + channel_vector(k, shape, WHOLE)[key];
        for (int32_t i = 0; i < columns; i++)
            tile[key][i] = (float)(decay * tile[key][i] + b[key] * w[i] + (double)k[key] * v[i]);
    }
}

void ring_settle(const struct advance *advance, int32_t sequence, int32_t head)
{
    const struct op_shape *shape = &advance->shape;
    const struct advance_states *states = &advance->states;
    const struct member member = slot_member(advance, sequence);
    if (member.slot < 0)
        return;
    struct pending *pending = pending_of(advance, member.slot, head);
    int32_t rows =
        member.has_initial ? member.accepted * op_default_options(shape).householders : 0;
    rows = rows < pending->rows ? rows : pending->rows;
    rows = rows < ADVANCE_MAX_PENDING_ROWS ? rows : ADVANCE_MAX_PENDING_ROWS;
    pending->rows = 0;

    /* A draft stores no state, so a new sequence's is cleared here for the advance after it. */
    const bool clears = !member.has_initial && advance->speculation == ADVANCE_PENDING_IN_RING;
    const struct pane state =
        pane_of_head(shape, shape->state_type, states->v_first,
                     slot_part(states, states->initial, 0, member.slot), head);
    float tile[MOST_KEYS][WIDTH];
    for (int32_t column = 0; (clears || rows > 0) && column < shape->value_dim; column += WIDTH) {
        const struct pane pane = pane_narrow(state, column, WIDTH);
        if (clears)
            memset(tile, 0, sizeof tile);
        else
            pane_load(&pane, *tile, WIDTH);
        for (int32_t row = 0; row < rows; row++)
            (gates_channels(shape) ? replay_channels : replay)(pending, shape, row, column,
                                                               pane.columns, tile);
        pane_store(&pane, *tile, WIDTH);
    }
}
