/*
 * The kernels alone: no daemon, and the caller's own tensors, states and stream.
 *
 * The conventions of <recurd/recurd.h> hold. Any number of threads may call at once. The first call
 * that names a device opens it for the life of the process; a child forked after that gets
 * RECURD_FORKED. A GPU is used through its primary context, and the thread's current GPU stays as
 * it was.
 */
#ifndef RECURD_OPS_H
#define RECURD_OPS_H

#include <recurd/recurd.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The distance between the states that `chunk_states` receives. */
#define RECURD_OPS_CHUNK_TOKENS 64

/*
 * Head counts and sizes follow from the inputs. The tensors' data, the int32 arrays, the states,
 * the output and the workspace are on the device, and are touched only when the kernels run.
 */
typedef struct recurd_ops_args {
    size_t size;
    const char *op;     /* "gated_delta_rule" */
    const char *device; /* "cpu" or "cuda:N" */

    /* A cudaStream_t, NULL being the default one. On the CPU it is NULL, and the call does the
     * work. */
    void *stream;

    const recurd_tensor *inputs;
    size_t input_count;
    const recurd_option *options;
    size_t option_count;

    /*
     * [sequence_count + 1]: from 0, never falling, and at most T, which only the CPU can check.
     * Outputs past the last sequence are left as they are.
     */
    const int32_t *cu_seqlens;
    size_t sequence_count;
    int32_t shortest; /* bounds on the lengths, which help to pick the kernel; 0 if unknown */
    int32_t longest;

    /* Each [state_count, value_heads, K, V], aligned to 16 bytes if V is a multiple of 4. */
    const float *initial_states; /* NULL starts from zero */
    float *final_states;         /* NULL discards them; may be `initial_states` */
    size_t state_count;          /* 0 means sequence_count */

    /*
     * [sequence_count], or NULL to give sequence i state i. None may appear twice. One outside
     * [0, state_count) is padding: its outputs are zero, and it leaves no state of any kind.
     */
    const int32_t *state_indices;

    /*
     * NULL, or [chunks, value_heads, K, V]. Sequence i leaves its states before its tokens 0, 64,
     * 128 and so on there, from number `first_chunks[i]`: ceil(length / 64) of them.
     */
    float *chunk_states;
    const int32_t *first_chunks;

    void *output; /* receives [T, value_heads, V], dense and of q's type */
    size_t output_bytes;

    const char *kernel;           /* NULL or "auto", "cpu", "recurrent", "portable", "hopper" */
    const char *context_parallel; /* NULL or "auto", "on", "off" */
    bool deterministic;           /* a sequence's bits do not depend on the rest of the batch */

    /* Aligned to 256 bytes, with any contents. It serves one stream at a time. */
    void *workspace;
    size_t workspace_bytes;

    recurd_advance_report *report; /* may be NULL */
} recurd_ops_args;

/*
 * The workspace that recurd_ops_advance() needs for these arguments: often none, and never over
 * 48 MiB. Only the op, the device, the inputs, the options, the count and bounds of the sequences
 * and the choice of kernel need be set yet, if the output will be aligned to 16 bytes.
 */
RECURD_API recurd_status recurd_ops_workspace_bytes(const recurd_ops_args *args, size_t *bytes);

/*
 * Queues the kernels. It allocates no device memory and does not wait for a GPU, so it can be
 * captured in a CUDA graph. A refused call queues nothing. Inputs are not scanned for NaNs.
 */
RECURD_API recurd_status recurd_ops_advance(const recurd_ops_args *args);

#ifdef __cplusplus
}
#endif

#endif
