/* The arguments of an advance, taken from a safetensors file and the command line, and checked. */
#ifndef CLIENTS_CLI_BATCH_H
#define CLIENTS_CLI_BATCH_H

#include "clients/cli/command.h"
#include "protocol/formats/safetensors.h"
#include "protocol/ops/op.h"

enum {
    BATCH_MAX_SEQUENCES = 65536
};

struct batch {
    struct op_call call; /* over packed tokens, whatever the file's form */
    int32_t sequences;
    int32_t *cu_seqlens;
    struct tensor initial_states; /* [sequences, ...], or of rank 0 if the file has none */
    bool state_v_first;

    /* The form in which results go back. */
    int64_t batch_axis; /* the extent of the axis before the tokens, or 0 if there is none */
    bool states_have_axis;

    /* What the tensors point into. */
    void *bytes;
    struct safetensors file;
};

/* `batch` starts as all zero, and needs batch_free() after a failure too. */
recurd_status batch_read(const struct invocation *invocation, const char *path, struct batch *batch,
                         struct error *error);
void batch_free(struct batch *batch);

/* [sequences, value_heads, K, V] in fp32, or with V before K; without data. */
struct tensor batch_states(const struct batch *batch);

#endif
