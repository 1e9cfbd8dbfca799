/* A case for one operator and type, in host memory: its inputs, and what float64 makes of them. */
#ifndef TESTS_KERNELS_PROBLEM_H
#define TESTS_KERNELS_PROBLEM_H

#include "kernels/reference/lengths.h"
#include "tests/kernels/cases.h"
#include "tests/kernels/pool.h"

struct problem_input {
    char *memory; /* NULL if absent; NaN wherever it holds no value */
    size_t bytes;
    size_t offset_bytes; /* of the first element */
};

/* A state that the advance must leave. */
struct problem_state {
    int32_t sequence;
    int32_t slot;
    int32_t tokens; /* that it has taken in */
    double *want;   /* in the pool's layout */
};

struct problem {
    const struct kernel_case *source;
    recurd_dtype dtype;
    struct lengths lengths;
    int32_t *kept;              /* [sequences], or NULL unless the case is a draft */
    int32_t *accepted;          /* likewise, unless it has a slot for each token */
    int32_t *checkpoint_tokens; /* likewise, unless it leaves checkpoints */
    struct advance advance;     /* the shape, options, inputs and lengths, with host addresses */
    struct problem_input inputs[OP_INPUT_COUNT];
    size_t state_elements; /* per sequence */
    size_t output_bytes;

    struct pool pool;
    int32_t columns; /* slots for each sequence: its own, and its checkpoint's or its tokens' */
    int32_t *slots;  /* [sequences, columns] */
    uint8_t *has_initial; /* [sequences], or NULL if all have one */
    char *initial_pool;
    char *final_pool; /* before the launch */
    char *want_pool;  /* after it, but for the bytes of `states` */

    int32_t *first_chunks;     /* [sequences + 1]; padding has room too, which must stay unused */
    size_t chunk_states_bytes; /* 0 unless the case asks for them */

    double *want_chunk_states;
    struct problem_state *states;
    int32_t state_count;
    double *want_outputs;
};

void problem_create(struct problem *problem, const struct kernel_case *source, enum op_kind kind,
                    recurd_dtype dtype);

/* Only the lengths and `advance`, with its inputs. Returns what made them. */
struct synth problem_create_inputs(struct problem *problem, const struct kernel_case *source,
                                   enum op_kind kind, recurd_dtype dtype);
void problem_destroy(struct problem *problem);

/* Lengths from a case, which are known to be well formed. */
struct lengths problem_parse_lengths(const char *text);

/* Whether the case has any of `flags`. */
bool problem_has(const struct problem *problem, unsigned flags);

/* Whether its slots have progress records, which an engine's lack. */
bool problem_has_progress(const struct problem *problem);

size_t problem_output_width(const struct problem *problem);
int32_t problem_length(const struct problem *problem, int32_t sequence);

/* The tokens that end up in its state: of a draft, those that are kept. */
int32_t problem_taken(const struct problem *problem, int32_t sequence);

bool problem_is_padding(const struct problem *problem, int32_t sequence);
bool problem_turns_non_finite(const struct problem *problem, int32_t sequence);

/* Transposes every state that the problem holds or expects, if that changes its layout. */
void problem_set_layout(struct problem *problem, bool v_first);

#endif
