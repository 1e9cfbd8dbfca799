/* A problem placed on the device, where one kernel after another is tried on it. */
#ifndef TESTS_KERNELS_TRIAL_H
#define TESTS_KERNELS_TRIAL_H

#include "tests/kernels/problem.h"
#include "tests/kernels/rig.h"

enum trial_buffer {
    /* The inputs come first, in the order of enum op_input. */
    BUFFER_OUTPUT = OP_INPUT_COUNT,
    BUFFER_INITIAL,
    BUFFER_FINAL,
    BUFFER_CU_SEQLENS,
    BUFFER_SLOTS,
    BUFFER_SLOT_OFFSETS,
    BUFFER_FLAGS,
    BUFFER_CHUNK_STATES,
    BUFFER_FIRST_CHUNKS,
    BUFFER_KEPT,
    BUFFER_HAS_INITIAL,
    BUFFER_ACCEPTED,
    BUFFER_CHECKPOINT_TOKENS,
    BUFFER_CHECKPOINT_SLOTS,
    BUFFER_WORKSPACE,
    BUFFER_COUNT
};

/* What a launch leaves behind, copied to the host. */
struct trial_results {
    char *output;
    char *pool;
    int32_t *flags;
    char *chunk_states;
};

struct trial {
    struct rig *rig;
    struct problem problem;
    struct advance advance; /* with device addresses */
    struct buffer buffers[BUFFER_COUNT];
    int32_t *cu_seqlens; /* these three as uploaded before a launch */
    int32_t *slots;
    int32_t *flags;
    struct trial_results first;
    struct trial_results again;
    struct trial_pass {
        bool v_first;
        struct advance_plan plan;
    } passes[2 * VARIANT_COUNT]; /* the runs that have passed */
    int pass_count;
};

enum trial_outcome {
    TRIAL_SKIPPED,
    TRIAL_PASSED,
    TRIAL_FAILED
};

struct trial_verdict {
    enum trial_outcome outcome;
    char line[400];
};

void trial_create(struct trial *trial, struct rig *rig, const struct kernel_case *source,
                  enum op_kind kind, recurd_dtype dtype);
void trial_destroy(struct trial *trial);

/* A new trial has [K, V] states. */
void trial_set_layout(struct trial *trial, bool v_first);

struct trial_verdict trial_run(struct trial *trial, struct advance_choice choice);

#endif
