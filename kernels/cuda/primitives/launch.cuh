// What every kernel is given, and the records through which the stages of a split advance talk.
//
// A *run* is one value head of one sequence. Runs are laid end to end and shared out evenly among
// *workers* (partition.cuh). Where a share ends inside a run there is a *cut*, and the next worker
// needs the state at that point. These stages find it, use it and check it:
//
//   scan        per cut: do the gates before it erase all that came earlier?       split.cu
//   assign      list the jobs that find start states                               split.cu
//   starts      warmup: run those last chunks from zero. Otherwise summarise the
//               segment before the cut, in pieces, as S_end = M S_start + N        any kernel
//   correction  apply the summaries in order                                       correction.cu
//   outputs     every worker runs its share; the only stage if nothing is split    any kernel
//   repair      run again, uncut, a run whose warmup dropped too much              any kernel
//
// A kernel that `finds_starts` takes the starts and the correction into its launch for the outputs.
#pragma once

#include "kernels/cuda/primitives/forms.cuh"

namespace recurd
{

constexpr int CHUNK = ADVANCE_CHUNK_TOKENS;
constexpr int SLICE = 64;         // state columns that four warps hold
constexpr int WIDEST = 2 * SLICE; // that one thread block takes
constexpr int MAX_WORKERS = 288;  // of a split advance
constexpr int MAX_SLICES = OP_MAX_VALUE_DIM / SLICE;

// What decides where a kernel's runs are cut, in the time of one of its chunks.
struct CutCosts {
    int stages = 14;   // what a split adds: its plan, the starts of its stages, and one warmup
    float link = 0.6f; // of the correction
};

// Steep gates erase the past within this many tokens. A kernel that `takes_brief_warmups` runs
// them before its share, in the pass for the outputs, and the share before the cut checks them.
constexpr int BRIEF_WARMUP = 16;

// A deferred advance adds at most this many rows to a ring.
constexpr int MOST_DEFERRED_ROWS = ADVANCE_MAX_PENDING_ROWS;

// The recurrent kernel has room for this many at a time.
HOST_DEVICE constexpr int most_staged_rows(int key_dim)
{
    return key_dim <= 128 ? MOST_DEFERRED_ROWS : 4;
}

// Of one sequence.
inline int64_t most_rows(const Call &call)
{
    return int64_t(call.longest) * call.options.householders;
}

// M starts as this multiple of the identity, so that it can shrink far in fp16 operands.
constexpr float TRANSITION_SCALE = 256;

struct Cut {
    int sequence;
    int head;
    int chunk;     // where the worker's share begins; 0 if that is not inside a run
    int previous;  // where the segment before the cut begins
    int warmup;    // how many chunks erase the past; 0 if the cut is corrected instead
    float decay;   // by how much their gates shrink it
    bool is_brief; // the warmup is only the last tokens of its one chunk, and has no job

    // The evidence on a warmup. Sizes are the bits of the state's largest magnitude.
    uint32_t size_before; // of the true state where the warmup starts from zero
    uint32_t size_after;  // of the warmup's result
    int refuted; // a token in between expands the state, or the true one turned out to differ
};

// One head's state, or a matrix of the workspace, in global memory.
struct StateView {
    void *data; // may be null
    recurd_dtype dtype;
    bool v_first; // its rows in memory are the columns of S

    // In elements, from one row of S to the next (x), and from one column to the next (y).
    DEVICE int2 strides(Extent extent) const
    {
        return v_first ? int2{1, extent.rows} : int2{extent.columns, 1};
    }
};

// Consecutive tokens of one run.
struct Job {
    enum Kind : int {
        STATE,
        TRANSITION, // finds M: the state starts as the identity, and the values are zero
        BLANK,      // a padding slot: the inputs are ignored, and the outputs are zero
    };

    const void *from;     // or zero, if null; Launch::source() gives its view
    void *to;             // may be null; Launch::destination() gives its view
    float *chunk_states;  // where the state before the first chunk goes, or null
    Cut *warmup;          // the cut whose warmup this job performs or measures, or null
    int warmup_chunk;     // counted from the job's start: before which chunk to measure
    int checkpoint_chunk; // likewise, before which one the checkpoint lies; negative if none does
    int first_token;
    int tokens;
    int head;
    int sequence;
    Kind kind;
    bool ends_run;
    bool from_workspace; // and is therefore fp32 [K, V], whatever a slot's state is
    bool to_workspace;
    bool warms_up; // it starts from zero, BRIEF_WARMUP tokens early

    DEVICE void start_in_workspace(const float *state)
    {
        from = state;
        from_workspace = true;
    }

    DEVICE void end_in_workspace(float *state)
    {
        to = state;
        to_workspace = true;
    }
};

// The summary of a piece of a run. Link i has matrices i of `transitions` and `offsets`.
struct Link {
    float *result; // where the state after it goes; null in the middle of a segment
    int last;      // of its chain; otherwise link i + 1 follows
};

struct Chain {
    const void *root;       // the state before the first link, or null for zero
    bool root_in_workspace; // as it always is, unless the kernel finds_starts
    int first_link;
};

struct JobTable {
    Cut cuts[MAX_WORKERS];
    Job jobs[3 * MAX_WORKERS]; // the summaries, then the warmups
    Chain chains[MAX_WORKERS];
    Link links[MAX_WORKERS];
    int summaries;
    int warmups;
    int chain_count;
    bool drops_cuts; // their summaries would cost more than they save
    int jobs_taken[2][MAX_SLICES];

    // By which the blocks of a kernel that finds_starts share out that work and wait for it.
    struct Progress {
        int jobs_taken, jobs_done;
        int strips_taken, strips_done;
    } progress[MAX_SLICES];
};

struct Matrices {
    float *first;
    int stride;

    DEVICE float *operator[](int index) const
    {
        return first + int64_t(index) * stride;
    }

    // Which of the first `count` begins at `matrix`, or -1.
    DEVICE int find(const void *matrix, int count) const
    {
        const uint64_t offset = uintptr_t(matrix) - uintptr_t(first);
        return offset < sizeof(float) * stride * count ? int(offset / sizeof(float)) / stride : -1;
    }
};

// Each array has room for one matrix per worker, and they follow one another.
struct Workspace {
    JobTable *table;
    Matrices starts; // the state at each cut
    Matrices
        origins; // at a run's first cut, the bytes of its initial state, if that is overwritten
    Matrices transitions; // M
    Matrices offsets;     // N
};

// Counted for profiles only.
struct Counters {
    int warmed_up;
    int corrected;
    int careful_chunks;
};

enum class Pass : int {
    OUTPUTS,
    REPAIR,
    STARTS,
    SUMMARIES, // a profile runs these two halves of STARTS apart
    WARMUPS,
};

struct Launch {
    Call call;
    Pass pass;
    advance_split split; // OFF unless there is a workspace
    bool warms_up;       // the kernel can vouch for a warmup; the recurrent one is always exact
    bool diagonal;       // so is M, and the job that finds N writes that diagonal too
    bool finds_starts;   // see above; one job then finds both M and N
    bool takes_brief_warmups;
    bool deterministic; // a token's bits must not depend on how its sequence is sent
    bool fuses_conv;    // the recurrent kernel does the work of conv.cuh itself
    bool defers;        // the recurrent kernel leaves its writes in the rings
    bool decodes;       // the recurrent kernel takes the form of decode.cu
    int workers;
    int head_group;    // value heads of one key head that run abreast, and so share q and k in L2
    int short_below;   // shorter sequences are left to a launch of the recurrent kernel
    int slice_columns; // of the blocks that take jobs
    int first_channels[3]; // of q, k and v, in the convolution
    void *convolved;       // [tokens, conv_channels], unless that is fused
    int group;             // the value heads of one key head
    int group_inverse;     // in units of 2^-20, rounded up
    CutCosts cut_costs;
    Workspace workspace;
    Counters *counters; // may be null

    // Stands in for cu_seqlens and the slots, if those were known to the host.
    struct {
        bool present;
        int32_t cu_seqlens[ADVANCE_CARRIED_ROWS + 1];
        int32_t slots[ADVANCE_CARRIED_ROWS];
    } carried;

    // With nothing planned.
    static Launch of(const Call &call)
    {
        Launch launch{};
        launch.call = call;
        launch.group = call.shape.value_heads / call.shape.key_heads;
        launch.group_inverse = divide_up(1 << 20, launch.group);
        return launch;
    }

    DEVICE int first_token(int sequence) const
    {
        return carried.present   ? carried.cu_seqlens[sequence]
               : call.cu_seqlens ? call.cu_seqlens[sequence]
                                 : sequence * call.longest;
    }

    DEVICE int length(int sequence) const
    {
        return first_token(sequence + 1) - first_token(sequence);
    }

    // How many of its tokens a sequence takes. Only the recurrent kernel is ever given a limit.
    DEVICE int taken(int sequence) const
    {
        return call.kept ? max(0, min(call.kept[sequence], length(sequence))) : length(sequence);
    }

    DEVICE int slot(int sequence) const
    {
        return !call.states.slots ? sequence
               : carried.present  ? carried.slots[sequence]
                                  : call.states.slots[sequence * call.states.slots_stride];
    }

    DEVICE bool has_initial(int sequence) const
    {
        return !call.states.has_initial || call.states.has_initial[sequence];
    }

    // How many tokens of the sequence's last, speculative advance count.
    DEVICE int accepted(int sequence) const
    {
        const int32_t *counts = call.states.accepted;
        return counts ? max(1, min(counts[sequence], int(ADVANCE_MAX_DRAFT))) : 1;
    }

    HOST_DEVICE bool speculates() const
    {
        return call.speculation != ADVANCE_CERTAIN;
    }

    HOST_DEVICE bool has_slot_per_token() const
    {
        return call.speculation == ADVANCE_SLOT_PER_TOKEN;
    }

    HOST_DEVICE bool has_outputs() const
    {
        return pass <= Pass::REPAIR;
    }

    DEVICE int key_head(int value_head) const
    {
        static_assert(OP_MAX_HEADS * OP_MAX_HEADS <= 1 << 20, "so that this is exact");
        return value_head * group_inverse >> 20;
    }

    // Within a token's part of `input`, where a value head's channels begin.
    DEVICE int head_offset(op_input input, int head, int step = 0) const
    {
        const op_shape &shape = call.shape;
        return input == OP_V || input == OP_Z ? (step * shape.value_heads + head) * shape.value_dim
               : input == OP_G                ? head * shape.key_dim
               : input == OP_K ? (step * shape.key_heads + key_head(head)) * shape.key_dim
                               : key_head(head) * shape.key_dim;
    }

    DEVICE int columns(const Job &job) const
    {
        return job.kind == Job::TRANSITION ? call.shape.key_dim : call.shape.value_dim;
    }

    DEVICE StateView view(const void *state, bool in_workspace = false) const
    {
        return {const_cast<void *>(state), in_workspace ? RECURD_F32 : call.shape.state_type,
                !in_workspace && call.states.v_first};
    }

    DEVICE StateView source(const Job &job) const
    {
        return view(job.from, job.from_workspace);
    }

    DEVICE StateView destination(const Job &job) const
    {
        return view(job.to, job.to_workspace);
    }

    // From one of a job's chunk states to the next.
    DEVICE int64_t chunk_stride() const
    {
        return int64_t(call.shape.value_heads) * call.shape.key_dim * call.shape.value_dim;
    }

    // Columns never mix, so a kernel may give each slice of them its own blocks.
    HOST_DEVICE int slices(int columns = SLICE) const
    {
        const op_shape &shape = call.shape;
        const bool wider = !has_outputs() && !diagonal && shape.key_dim > shape.value_dim;
        return divide_up(wider ? shape.key_dim : shape.value_dim, columns);
    }
};

} // namespace recurd
