/* Reads a strip's share of an advance's tensors in fp32, token by token, through the convolution.
 */
#ifndef KERNELS_CPU_READER_H
#define KERNELS_CPU_READER_H

#include "kernels/advance.h"
#include "kernels/cpu/sweep.h"

/* Some value columns of one head of one sequence: the unit of work of a thread. */
struct strip {
    int32_t sequence;
    int32_t head;
    int32_t column; /* the first; a multiple of the tile's width */
    int32_t columns;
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
    int32_t first; /* packed rows */
    int32_t next;
    int32_t end;
    const float *window; /* NULL is zero */
    struct filter filters[OP_V + 1][OP_MAX_HOUSEHOLDERS];
};

/* Where a sequence's slot lies past each base; negative for padding. */
int64_t reader_slot_offset(const struct advance *advance, int32_t sequence);

/* The packed row after the last that a sequence takes. */
int32_t reader_end(const struct advance *advance, int32_t sequence);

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

/* Likewise its key channels, or its value columns ... */
void reader_vector(const struct reader *reader, enum op_input input, int32_t step,
                   struct sweep_vector *to);

/* ... and those of a parameter. */
void reader_parameter(const struct reader *reader, enum op_input input, struct sweep_vector *to);

/* A head's rows lie too far apart for the processor to see them coming. */
static inline void reader_prefetch(const char *row, size_t bytes)
{
    for (size_t at = 0; at < bytes; at += CACHE_LINE_BYTES)
        __builtin_prefetch(row + at, 0, 2);
}

#endif
