// Which tokens a worker runs in each pass, where their states lie, and what it reports afterwards.
#pragma once

#include "kernels/cuda/context_parallel/partition.cuh"
#include "kernels/cuda/primitives/elements.cuh"

namespace recurd
{

constexpr int64_t PADDING = -1;

// In bytes, or PADDING.
DEVICE int64_t offset_of_slot(const advance_states &states, int slot)
{
    if (slot < 0 || slot >= states.slot_count)
        return PADDING;
    return states.slot_offsets ? states.slot_offsets[slot] : slot * states.slot_bytes;
}

DEVICE int64_t slot_offset(const Launch &launch, int sequence)
{
    return offset_of_slot(launch.call.states, launch.slot(sequence));
}

template <class T>
HOST_DEVICE T *in_slot(T *base, int64_t offset_bytes)
{
    return reinterpret_cast<T *>(reinterpret_cast<uintptr_t>(base) + offset_bytes);
}

// What the compiler cannot tell of an address that was computed, or chosen among several.
template <class T>
DEVICE T *in_global(T *pointer)
{
    __builtin_assume(__isGlobal(pointer));
    return pointer;
}

// Without its tokens.
DEVICE Job state_of(const Launch &launch, int sequence, int head, int64_t slot)
{
    const advance &call = launch.call;
    Job job{};
    job.head = head;
    job.sequence = sequence;
    const int within = head * call.shape.key_dim * call.shape.value_dim;
    job.kind = slot == PADDING ? Job::BLANK : Job::STATE;
    job.ends_run = slot != PADDING;
    const int64_t state = slot + within * element_bytes(call.shape.state_type);
    if (slot != PADDING && call.states.initial)
        job.from = in_slot(call.states.initial, state);
    if (slot != PADDING && call.states.final)
        job.to = in_slot(call.states.final, state);
    return job;
}

DEVICE Job with_tokens(const Launch &launch, Job job, int first_token, int tokens)
{
    const advance &call = launch.call;
    job.first_token = first_token;
    job.tokens = tokens;
    if (job.kind != Job::BLANK && call.chunk_states && tokens > 0 && launch.has_outputs())
        job.chunk_states = call.chunk_states +
                           call.first_chunks[job.sequence] * launch.chunk_stride() +
                           job.head * call.shape.key_dim * call.shape.value_dim;
    return job;
}

DEVICE Job whole_run(const Launch &launch, int sequence, int head)
{
    const int first_token = launch.first_token(sequence), tokens = launch.length(sequence);
    return with_tokens(launch, state_of(launch, sequence, head, slot_offset(launch, sequence)),
                       first_token, tokens);
}

// Chunks [begin, end) of a run, from zero and to nowhere.
DEVICE Job segment_of(Job run, int begin, int end)
{
    run.from = run.to = nullptr;
    run.first_token += begin * CHUNK;
    run.tokens = (end - begin) * CHUNK;
    run.ends_run = false;
    return run;
}

// Calls use() on a job's `from` or `to`, as a pointer to the type that it has.
template <bool MAY_BE_BF16 = true, class Void, class Use>
DEVICE void with_state_type(const Launch &launch, Void *state, Use use)
{
    constexpr bool CONSTANT = std::is_const_v<Void>;
    if (MAY_BE_BF16 && launch.is_bf16(state))
        use(static_cast<std::conditional_t<CONSTANT, const bf16, bf16> *>(state));
    else
        use(static_cast<std::conditional_t<CONSTANT, const float, float> *>(state));
}

// Where the state before this row goes, if anywhere.
DEVICE float *chunk_state_before(const Launch &launch, const Job &job, Row row)
{
    const unsigned passed = row.token - job.first_token;
    if (__builtin_expect(!job.chunk_states, true) || row.step > 0 || passed % CHUNK > 0)
        return nullptr;
    return job.chunk_states + passed / CHUNK * launch.chunk_stride();
}

// A cut run's last segment may finish before its first begins, and a repair starts over after both.
DEVICE bool overwrites_origin(const Job &run)
{
    return run.from && run.from == run.to;
}

// One thread of the grid calls this for each run that is advanced.
DEVICE void count_tokens(const Launch &launch, const Job &run, int64_t slot)
{
    advance_progress *progress = launch.call.states.progress;
    if (run.head > 0 || slot == PADDING || !progress)
        return;
    // Atomic only because that needs no answer from memory.
    atomicAdd(reinterpret_cast<unsigned long long *>(&in_slot(progress, slot)->position),
              run.tokens);
}

// `size` is the largest magnitude in this thread's part of the state. Whole warps call these two.
DEVICE void record_size(uint32_t *record, float size)
{
    const uint32_t largest = __reduce_max_sync(ALL_LANES, __float_as_uint(size));
    if (lane_index() == 0)
        atomicMax(record, largest);
}

DEVICE void report_end(const Launch &launch, const Job &job, float size)
{
    const advance &call = launch.call;
    if (job.warmup && !launch.has_outputs())
        record_size(&job.warmup->size_after, size);
    if (!job.ends_run || isfinite(size))
        return;
    const int sequence = opaque(job.sequence);
    if (call.non_finite)
        call.non_finite[sequence] = 1;
    if (call.states.progress)
        in_slot(call.states.progress, slot_offset(launch, sequence))->non_finite = 1;
}

// A warmup drops the earlier state, which its tokens would have multiplied by their gates and by
// matrices I - beta k k'. Unless one of those expands, at most decay * size_before is missing. A
// kernel that has no such bound compares the states at the cut instead, and leaves size_before 0.
DEVICE bool warmup_held(const Cut &cut)
{
    constexpr float TOLERANCE = 1.0f / 1024;
    return !cut.refuted && cut.decay * __uint_as_float(cut.size_before) <=
                               TOLERANCE * __uint_as_float(cut.size_after);
}

// Hands one warp the jobs of its block: worker blockIdx.x, slice blockIdx.y.
class JobQueue
{
  public:
    struct Bookmark {
        Place at;
        Place end;
        bool started;
    };

    DEVICE JobQueue(const Launch &launch, const Bookmark &mark)
        : launch(launch), at(mark.at), end(mark.end), started(mark.started)
    {
    }

    DEVICE Bookmark bookmark() const
    {
        return {at, end, started};
    }

    DEVICE explicit JobQueue(const Launch &launch) : launch(launch)
    {
        if (launch.pass == Pass::OUTPUTS) {
            const Partition partition(launch);
            at = partition.start_of(worker() / launch.head_group);
            end = partition.start_of(worker() / launch.head_group + 1);
        }
    }

    DEVICE bool next(Job &job)
    {
        const bool first = !started;
        started = true;
        if (launch.pass == Pass::OUTPUTS)
            return next_in_share(job);
        if (launch.pass == Pass::REPAIR)
            return first && find_repair(job);
        return next_on_agenda(job, first);
    }

  private:
    DEVICE static int worker()
    {
        return blockIdx.x;
    }

    DEVICE bool next_in_share(Job &job)
    {
        for (; at.before(end); at = {at.sequence + 1, 0, 0}) {
            job = whole_run(launch, at.sequence,
                            at.team * launch.head_group + worker() % launch.head_group);
            if (job.tokens < launch.short_below)
                continue;
            if (at.chunk == 0 && blockIdx.y == 0 && lane_index() == 0)
                count_tokens(launch, job, slot_offset(launch, job.sequence));
            if (at.same_run(end))
                stop_at_cut(job);
            if (at.chunk > 0)
                start_at_cut(job);
            at = at.next_run(launch.call.shape.value_heads / launch.head_group);
            return true;
        }
        return false;
    }

    DEVICE void stop_at_cut(Job &job) const
    {
        const int successor = worker() + launch.head_group;
        Cut &cut = launch.workspace.agenda->cuts[successor];
        const void *from = overwrites_origin(job) ? launch.workspace.origins[successor] : job.from;
        job = segment_of(job, 0, end.chunk);
        job.from = from;
        job.warmup = cut.warmup ? &cut : nullptr;
        job.warmup_chunk = end.chunk - cut.warmup - at.chunk;
    }

    DEVICE void start_at_cut(Job &job) const
    {
        job.from = job.kind == Job::BLANK ? nullptr : launch.workspace.starts[worker()];
        if (job.chunk_states)
            job.chunk_states += at.chunk * launch.chunk_stride();
        job.first_token += at.chunk * CHUNK;
        job.tokens -= at.chunk * CHUNK;
    }

    // The worker at a run's first cut checks all of that run's cuts.
    DEVICE bool find_repair(Job &job) const
    {
        const Cut *cuts = launch.workspace.agenda->cuts;
        const Cut first = cuts[worker()];
        bool failed = false;
        for (int other = lane_index(); other < launch.workers; other += WARP) {
            const Cut cut = cuts[other];
            failed |= cut.warmup && cut.sequence == first.sequence && cut.head == first.head &&
                      !warmup_held(cut);
        }
        if (!__any_sync(ALL_LANES, failed) || first.chunk == 0 || first.previous > 0)
            return false;
        job = whole_run(launch, first.sequence, first.head);
        if (overwrites_origin(job))
            job.from = launch.workspace.origins[worker()];
        return true;
    }

    // Who takes which job depends on timing, but no result does.
    DEVICE bool next_on_agenda(Job &job, bool first) const
    {
        Agenda &agenda = *launch.workspace.agenda;
        const bool only_warmups = launch.pass == Pass::WARMUPS;
        int index = worker();
        if (!first) {
            if (lane_index() == 0)
                index = launch.workers + atomicAdd(&agenda.jobs_taken[only_warmups][blockIdx.y], 1);
            index = __shfl_sync(ALL_LANES, index, 0);
        }
        if (only_warmups)
            index += agenda.summaries;
        if (index >= agenda.summaries + (launch.pass == Pass::SUMMARIES ? 0 : agenda.warmups))
            return false;
        job = agenda.jobs[index];
        return true;
    }

    const Launch &launch;
    Place at{};
    Place end{};
    bool started = false;
};

// A block's job, in shared memory, where the rest of its queue takes no registers. One warp keeps
// it.
struct CurrentJob {
    Job job;
    JobQueue::Bookmark rest;

    DEVICE void open(const Launch &launch)
    {
        const JobQueue queue(launch);
        if (lane_index() == 0)
            rest = queue.bookmark();
    }

    // To the next job that has columns in this block's slice, if there is one.
    DEVICE bool move_on(const Launch &launch)
    {
        JobQueue queue(launch, rest);
        Job next;
        do {
            if (!queue.next(next))
                return false;
        } while (int(blockIdx.y) * launch.slice_columns >= launch.columns(next));
        __syncwarp();
        if (lane_index() == 0) {
            job = next;
            rest = queue.bookmark();
        }
        return true;
    }
};

// For a kernel whose warps all work alike.
template <class Run>
DEVICE void for_each_job(const Launch &launch, CurrentJob &current, Run run)
{
    if (threadIdx.x < WARP)
        current.open(launch);
    for (;;) {
        __syncthreads();
        if (!__syncthreads_or(threadIdx.x < WARP && current.move_on(launch)))
            return;
        run(current.job);
    }
}

} // namespace recurd
