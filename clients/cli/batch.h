/*
 * The inputs of an advance, from a safetensors file and the command line. batch_read() packs the
 * tokens, infers the shape, applies the options and checks all of it without the daemon. A failure
 * names the file and the tensor or option.
 */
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

/*
 * `layer` is the shape of the layer to run on, or NULL if the file is to decide it. `batch` starts
 * as all zero, and needs batch_free() after a failure too.
 */
recurd_status batch_read(const struct arguments *args, const struct op_shape *layer,
                         struct batch *batch, struct error *error);
void batch_free(struct batch *batch);

/* [sequences, value_heads, K, V] in fp32, or with V before K; without data. */
struct tensor batch_states(const struct batch *batch);

#endif
