// Which tokens a worker runs in each pass, where their states lie, and what it reports afterwards.
#pragma once

#include "kernels/cuda/context_parallel/partition.cuh"
#include "kernels/cuda/primitives/slots.cuh"

namespace recurd
{

// A whole run, without its tokens. `slot` is the offset of its sequence's slot. A PLAIN
// launch, here and below, is known to have initial states for all, and to leave only final ones.
template <bool PLAIN = false>
DEVICE Job state_of(const Launch &launch, int sequence, int head, int64_t slot)
{
    const Call &call = launch.call;
    Job job{};
    job.head = head;
    job.sequence = sequence;
    job.checkpoint_chunk = -1;
    job.kind = slot == PADDING ? Job::BLANK : Job::STATE;
    job.ends_run = slot != PADDING;
    if (PLAIN || launch.has_initial(sequence))
        job.from = head_state(launch, call.states.initial, slot, head);
    job.to = head_state(launch, call.states.final, slot, head);
    return job;
}

template <bool PLAIN = false>
DEVICE Job with_tokens(const Launch &launch, Job job, int first_token, int tokens)
{
    const Call &call = launch.call;
    job.first_token = first_token;
    job.tokens = tokens;
    if (PLAIN)
        return job;
    if (job.kind != Job::BLANK && call.chunk_states && tokens > 0 && launch.has_outputs())
        job.chunk_states = call.chunk_states +
                           call.first_chunks[job.sequence] * launch.chunk_stride() +
                           job.head * call.shape.key_dim * call.shape.value_dim;
    if (job.kind != Job::BLANK && launch.has_outputs())
        if (const Checkpoint checkpoint(launch, job.sequence); checkpoint.tokens > 0)
            job.checkpoint_chunk = checkpoint.tokens / CHUNK;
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

// Whether the job leaves any state besides its last.
DEVICE bool leaves_states(const Job &job)
{
    return job.chunk_states || job.checkpoint_chunk >= 0;
}

// Calls store(view) on each place that is to get the state after the job's first `tokens`.
template <class Store>
DEVICE void leave_states(const Launch &launch, const Job &job, int tokens, Store store)
{
    const bool starts_chunk = tokens % CHUNK == 0;
    int64_t slot = PADDING;
    if (starts_chunk && tokens / CHUNK == job.checkpoint_chunk)
        slot = Checkpoint(launch, job.sequence).offset;
    else if (launch.has_slot_per_token() && tokens > 0 && job.kind != Job::BLANK)
        slot = token_slot_offset(launch, job.sequence, tokens - 1);
#pragma unroll 1
    for (int turn = starts_chunk && job.chunk_states ? 0 : 1; turn < 1 + (slot != PADDING); turn++)
        store(turn == 0
                  ? StateView{job.chunk_states + tokens / CHUNK * launch.chunk_stride(), RECURD_F32,
                              launch.call.states.v_first}
                  : launch.view(head_state(launch, launch.call.states.final, slot, job.head)));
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
    const Call &call = launch.call;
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
            const Partition partition(launch, launch.split != ADVANCE_SPLIT_OFF &&
                                                  !launch.workspace.table->drops_cuts);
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
        return next_in_table(job, first);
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
        Cut &cut = launch.workspace.table->cuts[successor];
        const void *from = overwrites_origin(job) ? launch.workspace.origins[successor] : job.from;
        job = segment_of(job, 0, end.chunk);
        job.from = from;
        job.warmup = cut.warmup ? &cut : nullptr;
        job.warmup_chunk = end.chunk - cut.warmup - at.chunk;
    }

    DEVICE void start_at_cut(Job &job) const
    {
        job.warms_up =
            launch.takes_brief_warmups && launch.workspace.table->cuts[worker()].is_brief;
        job.start_in_workspace(
            job.kind == Job::BLANK || job.warms_up ? nullptr : launch.workspace.starts[worker()]);
        job.checkpoint_chunk -= at.chunk;
        if (job.chunk_states)
            job.chunk_states += at.chunk * launch.chunk_stride();
        job.first_token += at.chunk * CHUNK;
        job.tokens -= at.chunk * CHUNK;
    }

    // The worker at a run's first cut checks all of that run's cuts.
    DEVICE bool find_repair(Job &job) const
    {
        const Cut *cuts = launch.workspace.table->cuts;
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
    DEVICE bool next_in_table(Job &job, bool first) const
    {
        JobTable &table = *launch.workspace.table;
        const bool only_warmups = launch.pass == Pass::WARMUPS;
        int index = worker();
        if (!first) {
            if (lane_index() == 0)
                index = launch.workers + atomicAdd(&table.jobs_taken[only_warmups][blockIdx.y], 1);
            index = __shfl_sync(ALL_LANES, index, 0);
        }
        if (only_warmups)
            index += table.summaries;
        if (index >= table.summaries + (launch.pass == Pass::SUMMARIES ? 0 : table.warmups))
            return false;
        job = table.jobs[index];
        return true;
    }

    const Launch &launch;
    Place at{};
    Place end{};
    bool started = false;
};

// Whether a pass that only cuts need has nothing to do, because there are none. All threads call
// this first, and return if so. One block's wait is then enough to keep the stream in order.
DEVICE bool skips_pass(const Launch &launch)
{
    if (launch.pass == Pass::OUTPUTS || uniform(Partition(launch).may_cut()))
        return false;
    let_next_kernel_start();
    if (blockIdx.x == 0)
        await_last_kernel();
    return true;
}

// A block's job and the rest of its queue, in shared memory so that they take no registers. One
// warp updates both.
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
