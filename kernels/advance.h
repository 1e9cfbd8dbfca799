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
 * The convolution's last raw inputs: conv_width - 1 rows of conv_channels, oldest first. Element
 * (row, channel) of slot 0 lies row * row_stride + channel * channel_stride elements past a base.
 */
struct advance_windows {
    const void *initial; /* NULL starts from zero */
    void *final;         /* NULL discards; may equal `initial` */
    recurd_dtype dtype;
    int32_t row_stride;
    int32_t channel_stride;
    int64_t slot_bytes; /* from one slot to the next; 0 if they lie at the states' offsets */
};

/*
 * A pool of slots. Sequence i has slot `slots[i]`, and its data lies that slot's offset in bytes
 * past each of the bases. A slot outside [0, slot_count) marks padding, as do the null slot and a
 * negative offset: no state changes and the outputs are zero. No slot may appear twice in one
 * advance.
 *
 * A state is dense, of the shape's state_type, and aligned to 16 bytes if its rows are multiples of
 * 4 elements. A 16-bit one is widened when it is loaded, and rounded to nearest even when it is
 * stored, which is at most once per advance.
 */
struct advance_states {
    const void *initial; /* NULL starts from zero */
    void *final;         /* NULL discards; may equal `initial` */
    bool v_first;        /* a state is [value_heads, V, K], and not [value_heads, K, V] */
    struct advance_windows windows;
    struct advance_progress *progress; /* may be NULL */

    const int32_t *slots; /* NULL gives sequence i slot i */
    int32_t slots_stride; /* from one sequence's entry to the next; 0 counts as 1 */
    bool has_null_slot;
    int32_t null_slot;

    /*
     * [sequences] or NULL. A sequence whose entry is 0 starts from a zero state and window and an
     * empty ring, whatever its slot holds.
     */
    const uint8_t *has_initial;

    /*
     * The slot table; NULL places slots `slot_bytes` apart. Only copies may write it, since kernels
     * read it before those ahead of them have finished.
     */
    const int64_t *slot_offsets;
    int64_t slot_bytes;
    int32_t slot_count;

    void *spare;       /* NULL, or written if OP_SPARE is given and the sequence takes a token */
    int32_t *arrivals; /* may be NULL; lets a GPU fuse the convolution with any step */

    /*
     * NULL, or advance_caller_ring_bytes() of room, aligned to 16 and at first zero, in which a
     * step may leave its write to the state for later. The advance must then be in place, or a
     * draft. From then on the state is whole only to advances that have the ring, until
     * advance_fold(). Whoever replaces the state must zero the ring.
     */
    void *ring;
    int64_t ring_slot_bytes; /* from one slot's ring to the next; 0 if at the states' offsets */

    /*
     * [sequences] or NULL: how many tokens count, from 1, of each sequence's last advance, if that
     * was speculative (see enum advance_speculation). After any other advance it must be 1.
     */
    const int32_t *accepted;
};

/*
 * How an engine speculates without a commit: an advance leaves the means to go on from any of its
 * tokens, and `accepted` in the next one picks the token. Such an advance is in place, and has at
 * most ADVANCE_MAX_DRAFT tokens a sequence.
 *
 * Its window needs conv_width - 2 + longest rows. It leaves the old window without its oldest row,
 * and then all of its tokens; so the next advance reads its window from row accepted - 1. A
 * sequence without tokens is padding.
 */
enum advance_speculation {
    ADVANCE_CERTAIN,

    /*
     * Sequence i has the slots `slots[i * slots_stride + t]`. It starts from the one at t =
     * accepted - 1, and leaves the state after token t in the one at t, unless that is padding. The
     * one at t = 0 has its window, and says whether it is padding. There are no rings.
     */
    ADVANCE_SLOT_PER_TOKEN,

    /*
     * The tokens stay in the ring, pending. The next advance or fold takes in the first `accepted`
     * of them, or none without that array. A sequence has at most ADVANCE_MAX_PENDING_ROWS rows.
     */
    ADVANCE_PENDING_IN_RING
};

/* Points every base but `progress` and `ring` into slot 0's block, for an advance in place. */
void advance_point_at_block(struct advance_states *states, const struct op_shape *shape,
                            void *block);

/* Makes an advance a draft: it gives outputs, and changes no slot's meaning. */
void advance_make_draft(struct advance_states *states);

enum {
    ADVANCE_CHUNK_TOKENS = 64,
    ADVANCE_CARRIED_ROWS = 16,
    ADVANCE_MAX_DRAFT = 16,
    ADVANCE_MAX_PENDING_ROWS = 8
};

struct advance {
    struct op_shape shape;
    struct op_options options;
    struct advance_tensor inputs[OP_INPUT_COUNT];
    void *output; /* dense [tokens, value_heads, value_dim], of q's type; may be NULL with `kept` */
    struct advance_states states;

    /*
     * [sequences + 1], from 0 and never falling. An empty sequence's final state is its initial. It
     * may be NULL if `shortest` and `longest` are 1.
     */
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
     * NULL, or room for dense fp32 states in the layout of `states`. Each sequence leaves the one
     * before its tokens 0, 64, 128 and so on there, from number `first_chunks[i]`. Empty sequences
     * and padding leave none.
     */
    float *chunk_states;
    const int32_t *first_chunks;

    /*
     * Both [sequences], or NULL. If checkpoint_tokens[i] is a multiple of ADVANCE_CHUNK_TOKENS,
     * above 0 and below its length, sequence i also leaves its state and window after that many
     * tokens in slot checkpoint_slots[i] of the final pool, with an empty ring; unless either slot
     * is padding.
     */
    const int32_t *checkpoint_tokens;
    const int32_t *checkpoint_slots;

    enum advance_speculation speculation;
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
    bool deterministic;       /* likewise */
    bool decodes; /* the recurrent kernel takes its form for a few rows with a gate per head */
    bool defers;  /* the recurrent kernel leaves its writes in the rings */
    int32_t recurrent_below; /* shorter sequences take the recurrent kernel instead of `kernel` */
    size_t workspace_bytes;  /* local memory for one launch at a time; its contents do not matter */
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

/* The size of one slot's ring; 0 if the device cannot defer the writes of such a layer. */
size_t advance_caller_ring_bytes(const struct device *device, const struct op_shape *shape);

/*
 * The same for the daemon's pool, which has rings only where they save time and a fold rounds
 * nothing: on a GPU, for fp32 states.
 */
size_t advance_ring_bytes(const struct device *device, const struct op_shape *shape);

/*
 * Queues the folding of these sequences' rings, if they have any, into their states. With
 * `accepted`, each window also moves to row 0, so that the slot is as a plain advance leaves it.
 */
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
