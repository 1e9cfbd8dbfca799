/* A case for one operator and in one type, in host memory: its inputs, and what float64 makes of
 * them. */
#ifndef TESTS_KERNELS_PROBLEM_H
#define TESTS_KERNELS_PROBLEM_H

#include "kernels/reference/lengths.h"
#include "tests/kernels/cases.h"

struct problem_input {
    char *memory; /* NULL if absent; NaN wherever it holds no value */
    size_t bytes;
    size_t offset_bytes; /* of the first element */
};

struct problem {
    const struct kernel_case *source;
    recurd_dtype dtype;
    struct lengths lengths;
    int32_t *kept;          /* [sequences], or NULL unless the case is a draft */
    struct advance advance; /* the shape, options, inputs and lengths, with host addresses */
    struct problem_input inputs[OP_INPUT_COUNT];
    size_t state_elements; /* per sequence */
    size_t output_bytes;

    /* A slot is a layer's block and, in a pool, a progress record and a gap. */
    struct op_layout layout;
    int32_t slot_count;
    size_t slot_bytes;
    size_t progress_offset;
    size_t pool_bytes;
    int32_t *slots;        /* [sequences] */
    int64_t *slot_offsets; /* [slot_count] */
    char *initial_pool;
    char *final_pool; /* before the launch */

    int32_t *first_chunks;     /* [sequences + 1]; padding has room too, which must stay unused */
    size_t chunk_states_bytes; /* 0 unless the case asks for them */

    double *want_chunk_states;
    float *want_windows;
    double *want_states;
    double *want_outputs;
};

void problem_create(struct problem *problem, const struct kernel_case *source, enum op_kind kind,
                    recurd_dtype dtype);
void problem_destroy(struct problem *problem);

/* Lengths from a case, which are known to be well formed. */
struct lengths problem_parse_lengths(const char *text);

/* Whether the case has any of `flags`. */
bool problem_has(const struct problem *problem, unsigned flags);

size_t problem_output_width(const struct problem *problem);
int32_t problem_length(const struct problem *problem, int32_t sequence);

/* The tokens that end up in its state: of a draft, those that are kept. */
int32_t problem_taken(const struct problem *problem, int32_t sequence);

bool problem_is_padding(const struct problem *problem, int32_t sequence);
bool problem_turns_non_finite(const struct problem *problem, int32_t sequence);

/* Where in a pool the slot of a sequence that is not padding begins. */
size_t problem_slot_offset(const struct problem *problem, int32_t sequence);

/* Puts into a sequence's slot the window and the spare bytes that it must end with. */
void problem_expect_leftovers(const struct problem *problem, int32_t sequence, char *slot);

#endif
