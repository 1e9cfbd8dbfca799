/*
 * Reads a strip's share of an advance's tensors in fp32, token by token, through the convolution.
 * The advance has been checked, so nothing here fails.
 */
#ifndef KERNELS_CPU_READER_H
#define KERNELS_CPU_READER_H

#include "kernels/cpu/slot.h"
#include "kernels/cpu/sweep.h"

/* Some value columns of one head of one sequence: the unit of work of a thread. */
struct strip {
    int32_t sequence;
    int32_t head;
    int32_t column;  /* the first; a multiple of the tile's width */
    int32_t columns; /* at most OP_MAX_HEAD_DIM */
};

/* The convolution of one of a token's vectors. */
struct filter {
    struct sweep_vector taps[OP_MAX_CONV_WIDTH];
    struct sweep_vector bias;
};

struct reader {
    const struct advance *advance;
    const struct elementwise *math;
    struct strip strip;
    int32_t key_head;
    struct member member;
    int32_t next; /* the packed row to read */
    struct filter filters[OP_V + 1][OP_MAX_HOUSEHOLDERS];
};

void reader_open(struct reader *reader, const struct advance *advance, const struct strip *strip,
                 const struct elementwise *math);

static inline bool reader_has(const struct reader *reader, enum op_input input)
{
    return reader->advance->inputs[input].data != NULL;
}

/* `count` elements from `index` in a row of a tensor; zeros if it is absent. */
void reader_load(const struct advance_tensor *tensor, int64_t row, int64_t index, float *to,
                 int32_t count);

/* The strip's head's element of a tensor, for a step of the next token; 0 if it is absent. */
double reader_scalar(const struct reader *reader, enum op_input input, int32_t step);

/* The same for the head's key channels, or the strip's value columns. */
void reader_vector(const struct reader *reader, enum op_input input, int32_t step,
                   struct sweep_vector *to);

/* The same for a parameter. */
void reader_parameter(const struct reader *reader, enum op_input input, struct sweep_vector *to);

/* A head's rows lie too far apart for the hardware prefetcher. */
static inline void reader_prefetch(const char *row, size_t bytes)
{
    for (size_t at = 0; at < bytes; at += CACHE_LINE_BYTES)
        __builtin_prefetch(row + at, 0, 2);
}

#endif
