/*
 * Advancing one layer of many sequences by their packed tokens.
 *
 * Choosing is apart from running: advance_plan() looks at shapes, types and alignment, never at
 * device memory, so one plan serves every replay of a graph. Pointers in `struct advance` are
 * addresses that the device can reach; the structs themselves are copied by the call.
 */
#ifndef KERNELS_ADVANCE_H
#define KERNELS_ADVANCE_H

#include "kernels/device.h"
#include "protocol/ops/op.h"

/*
 * `token_stride` counts the elements from one token to the next; a token's steps and heads are
 * dense. A parameter's is 0, unless it has its wide form: then it counts those of one row.
 */
struct advance_tensor {
    const void *data; /* NULL if absent; aligned to its element, and faster at 16 bytes */
    recurd_dtype dtype;
    int64_t token_stride;
};

/* What a slot records about a layer. Kernels keep it, so that replays of a graph count. */
struct advance_progress {
    int64_t position;   /* tokens taken in */
    int32_t non_finite; /* set, and never cleared, when the state turns infinite or NaN */
    int32_t reserved;
};

/*
 * Where the parts of `struct op_layout` are. States are aligned to 16 bytes if their rows are; a
 * bf16 one is widened when it is loaded and rounded to nearest even when it is stored, once per
 * advance. Sequence i has slot `slots[i]`, and its data lies that slot's offset in bytes past each
 * of the bases. A slot outside [0, slot_count) marks padding, as does a negative offset: no state
 * changes and the outputs are zero. No slot may appear twice in one advance.
 */
struct advance_states {
    const void *initial;               /* NULL starts from zero */
    void *final;                       /* NULL discards; may equal `initial` */
    struct advance_progress *progress; /* may be NULL */
    const int32_t *slots;              /* NULL gives sequence i slot i */

    /*
     * The slot table; NULL places slots `slot_bytes` apart. Only copies may write it, since kernels
     * read it before those ahead of them have finished.
     */
    const int64_t *slot_offsets;
    int64_t slot_bytes;
    int32_t slot_count;

    const float *initial_window; /* the convolution's raw inputs; NULL as for the state */
    float *final_window;
    void *spare;       /* NULL, or written if OP_SPARE is given and the sequence takes a token */
    int32_t *arrivals; /* may be NULL; lets a GPU fuse the convolution with a step */

    /*
     * NULL, or advance_ring_bytes() of room, aligned to 16 and at first zero, in which a step may
     * leave its write to the state for later. The advance must then be in place, or a draft. From
     * then on the state is whole only to advances that have the ring, until advance_fold(). Whoever
     * replaces the state must zero the ring.
     */
    void *ring;
};

/* Points every base but `progress` and `ring` into slot 0's block, for an advance in place. */
void advance_point_at_block(struct advance_states *states, const struct op_shape *shape,
                            void *block);

/* Makes an advance a draft: it gives outputs, and changes no slot's meaning. */
void advance_make_draft(struct advance_states *states);

enum {
    ADVANCE_CHUNK_TOKENS = 64,
    ADVANCE_CARRIED_ROWS = 16,
    ADVANCE_MAX_DRAFT = 16
};

struct advance {
    struct op_shape shape;
    struct op_options options;
    struct advance_tensor inputs[OP_INPUT_COUNT];
    void *output; /* dense [tokens, value_heads, value_dim], of q's type; may be NULL with `kept` */
    struct advance_states states;

    /* [sequences + 1], from 0 and never falling. An empty sequence's final state is its initial. */
    const int32_t *cu_seqlens;
    int32_t sequences;
    int32_t tokens;   /* rows in each tensor: at least cu_seqlens[sequences] */
    int32_t shortest; /* no sequence is shorter; 0 if unknown */
    int32_t longest;  /* no sequence is longer; `tokens` if unknown */

    /*
     * cu_seqlens and the slots are in pinned memory, and hold their values already. Those of up to
     * ADVANCE_CARRIED_ROWS sequences then travel with the launch, and are not read across the bus.
     */
    bool steered_from_host;

    /*
     * [sequences] or NULL. Sequence i takes only its first min(kept[i], length) tokens, which
     * commits that much of a draft. `longest` must be at most ADVANCE_MAX_DRAFT.
     */
    const int32_t *kept;

    /* [sequences] or NULL. An entry becomes 1 if that final state is not finite. */
    int32_t *non_finite;

    /*
     * NULL, or room for dense fp32 states. Each sequence leaves the one before its tokens 0, 64,
     * 128 and so on there, from number `first_chunks[i]`. Empty sequences and padding leave none.
     */
    float *chunk_states;
    const int32_t *first_chunks;
};

/* Replaces OP_PACKED, if it is among the inputs, by strided views of q, k and v. */
void advance_unpack(struct advance *advance);

enum advance_kernel {
    ADVANCE_KERNEL_AUTO,
    ADVANCE_KERNEL_CPU,       /* "cpu" */
    ADVANCE_KERNEL_RECURRENT, /* "recurrent": token by token in fp32; any type and shape */
    ADVANCE_KERNEL_PORTABLE,  /* "portable": chunked, mma.sync; 16-bit types, any shape */
    ADVANCE_KERNEL_HOPPER,    /* "hopper": chunked, wgmma and TMA; 16-bit types, some shapes */
    ADVANCE_KERNEL_COUNT
};

/* Whether long sequences are cut into segments that run at once. */
enum advance_split {
    ADVANCE_SPLIT_AUTO,
    ADVANCE_SPLIT_OFF,
    ADVANCE_SPLIT_ON
};

/* All zero leaves everything to the planner. */
struct advance_choice {
    enum advance_kernel kernel;
    enum advance_split split;

    /*
     * A sequence's results depend only on its own tokens and state: nothing is split, and its own
     * length picks its kernel. They also stay the same if its tokens come in several advances, each
     * but the last a multiple of ADVANCE_CHUNK_TOKENS long, and the last at least that.
     */
    bool deterministic;

    bool always_defers; /* where the rings allow it, even if the batch is too small to gain */
};

struct advance_plan {
    enum advance_kernel kernel;
    bool context_parallel;
    enum advance_split split; /* as chosen */
    bool defers;              /* the recurrent kernel leaves its writes in the rings */
    int32_t recurrent_below;  /* shorter sequences take the recurrent kernel instead of `kernel` */
    size_t workspace_bytes; /* local memory for one launch at a time; its contents do not matter */
};

/* RECURD_UNSUPPORTED, with the cause, if a forced kernel or split cannot take this advance. */
recurd_status advance_plan(const struct device *device, const struct advance *advance,
                           struct advance_choice choice, struct advance_plan *plan,
                           struct error *error);

/* Queues the kernels. It neither allocates device memory nor waits. */
recurd_status advance_launch(struct device_stream *stream, const struct advance *advance,
                             const struct advance_plan *plan, void *workspace, struct error *error);

enum {
    ADVANCE_MAX_STAGES = 10
};

/* What a launch did, for benchmarks and tests. */
struct advance_profile {
    struct {
        const char *name; /* static */
        double elapsed_us;
    } stages[ADVANCE_MAX_STAGES];
    int32_t stage_count;
    int32_t warmed_up;      /* segments that found their start state by warmup */
    int32_t corrected;      /* segments that got it by h0 correction */
    int32_t careful_chunks; /* ill-conditioned chunks that took the precise branch */
};

/* Launches like advance_launch(), waits at most `timeout_ms`, and says what happened. */
recurd_status advance_profile(struct device_stream *stream, const struct advance *advance,
                              const struct advance_plan *plan, void *workspace, int timeout_ms,
                              struct advance_profile *profile, struct error *error);

/* 0 if the device never defers the writes of such a layer. */
size_t advance_ring_bytes(const struct device *device, const struct op_shape *shape);

/* Queues the folding of these sequences' rings, if they have any, into their states. */
recurd_status advance_fold(struct device_stream *stream, const struct op_shape *shape,
                           const struct advance_states *states, int32_t sequences,
                           struct error *error);

/* RWKV-7's key update alone, in fp32: k (1 + (rate - 1) ka). */
struct key_update {
    struct advance_tensor k;    /* [tokens, channels] */
    struct advance_tensor rate; /* likewise, of any type */
    struct advance_tensor ka;   /* [channels], of any type */
    void *output;               /* dense [tokens, channels], of k's type; may be a dense `k` */
    int64_t tokens;
    int32_t channels;
};

/* Queues it, like advance_launch(). */
recurd_status advance_update_keys(struct device_stream *stream, const struct key_update *update,
                                  struct error *error);

const char *advance_kernel_name(enum advance_kernel kernel);

/* The kernel's name, with "+cp" if it is context parallel or "+ring" if it defers. It is static. */
const char *advance_plan_name(const struct advance_plan *plan);

#endif
