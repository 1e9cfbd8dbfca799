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

/* A tensor or an option that an operator takes. Its strings last for good. */
typedef struct recurd_operand {
    size_t size;
    const char *op;
    const char *name;

    /*
     * A tensor with a row for each token is the "query", the "key", the "value", all three "packed"
     * or another "input". A learned tensor is a "parameter". An option is a "flag", a "number" or a
     * "count".
     */
    const char *role;
    bool main_type; /* it has the query's type */
    bool per_step;  /* it has num_householder rows for each token */
} recurd_operand;

/* Returns false to stop the listing. */
typedef bool recurd_operand_fn(void *context, const recurd_operand *operand);

/* Visits the operands of every operator. */
RECURD_API void recurd_ops_describe(recurd_operand_fn *visit, void *context);

/* The distance between the states that `chunk_states` receives. */
#define RECURD_OPS_CHUNK_TOKENS 64

/*
 * Head counts and sizes follow from the inputs. The tensors' data, the int32 arrays, the states,
 * the output and the workspace are on the device, and are touched only when the kernels run.
 */
typedef struct recurd_ops_args {
    size_t size;
    const char *op;     /* "gated_delta_rule", "kda", "mamba2", "rwkv7", ... */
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

    /*
     * Each [state_count, value_heads, K, V] of `state_type`, aligned to 16 bytes if V is a multiple
     * of 4. With conv_weight or spare among the inputs, each is state_count blocks instead, laid
     * out as recurd_ops_layout() says.
     */
    const void *initial_states; /* NULL starts from zero */
    void *final_states;         /* NULL discards them; may be `initial_states` */
    size_t state_count;         /* 0 means sequence_count */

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

    recurd_dtype state_type; /* RECURD_F32 or RECURD_BF16 */

    /* 0 unless the inputs are packed, as mixed_qkv or xBC, which does not show them. */
    int32_t key_heads;
    int32_t value_heads;
    int32_t key_dim;
    int32_t value_dim;
} recurd_ops_args;

/* Where the parts of one sequence's block lie, in bytes. Its state comes first. */
typedef struct recurd_ops_block {
    size_t size;
    size_t bytes;         /* from one block to the next */
    size_t window_offset; /* the convolution's last inputs: fp32 [width - 1, channels] */
    size_t spare_offset;
} recurd_ops_block;

/* It reads the same arguments as the next function. */
RECURD_API recurd_status recurd_ops_layout(const recurd_ops_args *args, recurd_ops_block *block);

/*
 * The workspace that recurd_ops_advance() needs for these arguments: often none, and never over
 * 48 MiB but for a convolution, which may need room for a copy of q, k and v. Only the op, the
 * device, the inputs, the options, the count and bounds of the sequences and the choice of kernel
 * need be set yet (and with a convolution, `final_states`), if the output will be aligned to 16
 * bytes.
 */
RECURD_API recurd_status recurd_ops_workspace_bytes(const recurd_ops_args *args, size_t *bytes);

/*
 * Queues the kernels. It allocates no device memory and does not wait for a GPU, so it can be
 * captured in a CUDA graph. A refused call queues nothing. Inputs are not scanned for NaNs.
 */
RECURD_API recurd_status recurd_ops_advance(const recurd_ops_args *args);

typedef struct recurd_key_update_args {
    size_t size;
    const char *device; /* as in recurd_ops_args, like the next */
    void *stream;
    const recurd_tensor *k;  /* [T, ...] */
    const recurd_tensor *a;  /* the in-context rate: of k's shape, and any type */
    const recurd_tensor *ka; /* dense, with as many elements as one token of k */
    void *output;            /* receives k's shape and type, dense; may be a dense k */
    size_t output_bytes;
} recurd_key_update_args;

/* Queues RWKV-7's key update on its own: k (1 + (a - 1) ka), computed in fp32. */
RECURD_API recurd_status recurd_ops_update_keys(const recurd_key_update_args *args);

#ifdef __cplusplus
}
#endif

#endif
