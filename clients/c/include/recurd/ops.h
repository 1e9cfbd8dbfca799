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
 * How an advance leaves the means to go on from any of its tokens. `num_accepted_tokens` in the
 * sequence's next advance or fold picks the token. A draft is in place, its `conv_states` need
 * width - 2 + longest rows, and a sequence without tokens is padding to it.
 */
typedef enum recurd_draft {
    RECURD_DRAFT_NONE = 0,

    /*
     * vLLM's form, for up to 16 tokens. Sequence i has the slots state_indices[i * index_stride +
     * t]. It starts from the one at t = num_accepted_tokens[i] - 1, and leaves the state after
     * token t in the one at t. Its window stays with the one at t = 0.
     */
    RECURD_DRAFT_SLOT_PER_TOKEN = 1,

    /* Up to 8 / num_householder tokens wait in the sequence's ring. */
    RECURD_DRAFT_IN_RINGS = 2
} recurd_draft;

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
     * Outputs past the last sequence are left as they are. It may be NULL if both bounds are 1.
     */
    const int32_t *cu_seqlens;
    size_t sequence_count;
    int32_t shortest; /* bounds on the lengths, which help to pick the kernel; 0 if unknown */
    int32_t longest;

    /*
     * Each [state_count, value_heads, K, V] of `state_type`. On a GPU a state is aligned to 16
     * bytes if its last axis is a multiple of 4. With spare among the inputs, or conv_weight and no
     * `conv_states`, each is state_count blocks instead, laid out as recurd_ops_layout() says.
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

    recurd_dtype state_type;

    /* 0 follows from the inputs. Packed ones, mixed_qkv or xBC, need all but key_heads. */
    int32_t key_heads;
    int32_t value_heads;
    int32_t key_dim;
    int32_t value_dim;

    /* The rest describes an engine's own pool. */

    int64_t state_stride_bytes; /* from one slot to the next; 0 is dense */
    bool state_v_first;         /* every state, a chunk's too, is [value_heads, V, K] */
    bool has_null_index;        /* a sequence with the index `null_index` is padding */
    int32_t null_index;
    int32_t index_stride; /* from one sequence's entry of state_indices to the next; 0 means 1 */

    /* NULL, or [sequence_count]. Where it is 0, the state, window and ring may hold anything. */
    const uint8_t *has_initial_state;

    /* NULL, or the convolution's last inputs, oldest first: [state_count, conv_rows, channels]. */
    void *conv_states;
    recurd_dtype conv_type;
    int32_t conv_rows;       /* at least the convolution's width - 1 */
    int64_t conv_strides[3]; /* of those axes, in elements */

    /*
     * NULL, or `ring_bytes` for each slot, aligned to 16 and at first zero, where a step may leave
     * its write for later. The advance must be in place. A state is then whole only together with
     * its ring, until recurd_ops_fold(). Rings of a layer that has no use for them are ignored.
     */
    void *rings;
    size_t ring_bytes;        /* at least what recurd_ops_ring_bytes() gives */
    size_t ring_stride_bytes; /* 0 means `ring_bytes` */
    bool always_defer;        /* even in a batch that is too small to gain by it */

    recurd_draft draft;

    /* NULL, or [sequence_count]: the tokens kept of each one's last draft; 1 after anything else.
     */
    const int32_t *num_accepted_tokens;

    /*
     * Both NULL, or [sequence_count]. If checkpoint_tokens[i] is a multiple of 64, above 0 and
     * below its length, sequence i also leaves its state and window after that many tokens in the
     * slot checkpoint_indices[i] of the final states, with an empty ring.
     */
    const int32_t *checkpoint_tokens;
    const int32_t *checkpoint_indices;

    /* For the calls that have no inputs to show them. */
    int32_t num_householder;
    int32_t conv_width;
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
 * need be set yet, if the output will be aligned to 16 bytes. A call with a convolution or an
 * engine's pool needs all but the output and the workspace.
 */
RECURD_API recurd_status recurd_ops_workspace_bytes(const recurd_ops_args *args, size_t *bytes);

/*
 * Queues the kernels. It allocates no device memory and does not wait for a GPU, so it can be
 * captured in a CUDA graph. A refused call queues nothing. Inputs are not scanned for NaNs.
 */
RECURD_API recurd_status recurd_ops_advance(const recurd_ops_args *args);

/*
 * The size of one slot's ring, or 0 if such a layer's writes are never deferred. It reads the op,
 * the device, the state type, the four sizes and num_householder.
 */
RECURD_API recurd_status recurd_ops_ring_bytes(const recurd_ops_args *args, size_t *bytes);

/*
 * Queues the folding of the sequences' rings into `final_states`, which are then whole. With
 * `num_accepted_tokens` it takes in that much of each draft, and moves `conv_states` to match;
 * without, it drops a draft. It reads what the function above does, conv_width, the stream and
 * what describes the sequences' slots, and can be captured like an advance.
 */
RECURD_API recurd_status recurd_ops_fold(const recurd_ops_args *args);

/*
 * The backward pass of an advance: the gradients of its inputs and initial states, from those of
 * its output and final states. It needs nothing that the advance computed.
 */
typedef struct recurd_backward_args {
    size_t size;

    /*
     * The advance, with `cu_seqlens` and one dense fp32 state for each sequence: no packed inputs,
     * convolution, pool or chunk states. Its output and final states are not used. Its stream,
     * workspace, choice of kernel and report are those of the backward pass.
     */
    const recurd_ops_args *forward;

    const void *output_gradient;        /* like the output, and aligned to 16 bytes */
    const float *final_state_gradients; /* like the states; NULL is zero */

    /*
     * [input_count]. Each receives the gradient of that input: dense, of its shape and type, and
     * aligned to 16 bytes. That of a token past the last sequence is zero.
     */
    void *const *input_gradients;
    float *initial_state_gradients; /* like the states; NULL discards them */
} recurd_backward_args;

/* It reads only `forward`. The workspace grows with the tokens. */
RECURD_API recurd_status recurd_ops_backward_workspace_bytes(const recurd_backward_args *args,
                                                             size_t *bytes);

/* Queues the kernels, and can be captured, like an advance. A repeated call gives the same bits. */
RECURD_API recurd_status recurd_ops_backward(const recurd_backward_args *args);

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
