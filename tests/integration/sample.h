/* Input files for `recurd-cli advance`, each with the results that float64 gives for it. */
#ifndef TESTS_INTEGRATION_SAMPLE_H
#define TESTS_INTEGRATION_SAMPLE_H

#include "protocol/formats/safetensors.h"

#include <stdbool.h>

enum {
    SAMPLE_TOKENS = 24,
    SAMPLE_MAX_ENTRIES = 10
};

/* All zero is one sequence in fp32, with an initial state, and a scale of 0.5 in the metadata. */
struct sample_form {
    recurd_dtype dtype;
    int32_t batch_axis;
    const char *bounds_type; /* "I32" or "I64" adds cu_seqlens, for sequences of 10, 0 and 14 */
    bool no_initial_state;
    bool state_v_first;
    bool float64_gate;
    int32_t first; /* with `tokens`, writes only that part of the one sequence */
    int32_t tokens;
};

/* A test may change these before it saves them. There is one sample at a time. */
struct sample {
    struct safetensors_entry entries[SAMPLE_MAX_ENTRIES];
    size_t count;
    const char *op; /* NULL leaves it out of the metadata, like the next */
    const char *options;
};

struct sample *sample_make(struct sample_form form);
struct safetensors_entry *sample_entry(struct sample *sample, const char *name);
void sample_save(const struct sample *sample, const char *path);

/* Asserts that `result` holds the o and final_state of `expected`: the same shapes, and in bounds.
 */
void sample_assert_results(const char *expected, const char *result);

#endif
