// Planning a split advance on the device: how each cut gets its start state, and the jobs for that.
#include "kernels/cuda/context_parallel/entry.cuh"
#include "kernels/cuda/context_parallel/jobs.cuh"
#include "kernels/cuda/primitives/gates.cuh"

namespace recurd
{
namespace
{

constexpr int SCAN_WARPS = 8;
constexpr int LONGEST_WARMUP = 64;  // chunks
constexpr float FORGOTTEN = -11.5f; // a sum of gates that shrinks the past 100,000 times

// Only the previous worker can measure what a warmup drops, so it stays within that segment. It is
// also one job, while a summary can be shared out, so it must be short beside the segment.
DEVICE int warmup_limit(const Launch &launch, const Cut &cut)
{
    const Call &call = launch.call;
    if (!launch.warms_up || (!call.inputs[OP_G].data && !call.inputs[OP_RATE].data))
        return 0;
    const int segment = cut.chunk - cut.previous;
    return min(segment, min(max(8, segment / 4), LONGEST_WARMUP));
}

// Whether gates that sum to this over `back` chunks are too slow to forget within `limit`.
DEVICE bool falls_behind(float sum, int back, int limit)
{
    return 2 * sum * limit > FORGOTTEN * back;
}

// The whole block calls one of these two; thread 0 gets the result. Each warp sums a chunk at a
// time.
DEVICE void find_warmup(const Launch &launch, const Job &run, Cut &cut)
{
    __shared__ float sums[LONGEST_WARMUP];
    RowGates<Form::PER_HEAD> gates(launch.call, cut.head);
    gates.fetch_parameters();
    const int limit = warmup_limit(launch, cut), warp = warp_index();
    float sum = 0;
    for (int back = 0; back < limit;) {
        const int first = run.first_token + (cut.chunk - min(back + 1 + warp, limit)) * CHUNK;
        const Row early(first, lane_index(), 1), late(first, WARP + lane_index(), 1);
        const auto raw_early = gates.fetch(early), raw_late = gates.fetch(late);
        const float own =
            lane_sum(gates.convert(raw_early, early).g + gates.convert(raw_late, late).g);
        if (lane_index() == 0)
            sums[back + warp] = own;
        __syncthreads();
        for (const int end = min(back + SCAN_WARPS, limit); back < end;) {
            sum += sums[back++];
            if (sum <= FORGOTTEN) {
                cut.warmup = back;
                cut.decay = expf(sum);
                return;
            }
        }
        if (falls_behind(sum, back, limit))
            return;
    }
}

// A channel's gates, added up over some tokens.
class ChannelSums
{
  public:
    DEVICE ChannelSums(const Launch &launch, const Cut &cut, int channel)
        : tensor(launch.call.inputs[OP_G]), offset(launch.head_offset(OP_G, cut.head) + channel),
          parameter(launch, cut.sequence, cut.head), channel(channel), head(cut.head),
          call(launch.call)
    {
    }

    template <int TOKENS>
    DEVICE float from(int first_token) const
    {
        const Fetched<TOKENS> raw(tensor, first_token, offset, tensor.token_stride,
                                  [](int) { return true; });
        const Fetched<1> bias =
            fetch_element(parameter.tensor, parameter.row, parameter.offset + channel);
        const ChannelGates gates(call, head);
        float g[TOKENS], sum = 0;
#pragma unroll
        for (int i = 0; i < TOKENS; i++)
            g[i] = gates.transforms() ? raw[i] + bias[0] : raw[i];
        if (gates.transforms())
            gates.apply<true>(g);
#pragma unroll
        for (const float gate : g)
            sum += gate;
        return sum;
    }

  private:
    const advance_tensor &tensor;
    const int offset;
    const ChannelParameter parameter;
    const int channel, head;
    const Call &call;
};

// Every channel must forget. The threads sum as many chunks at a time as there are enough of them
// for, and give up once a channel is too far behind to do so.
DEVICE void find_channel_warmup(const Launch &launch, const Job &run, Cut &cut)
{
    static_assert(SCAN_WARPS * WARP >= OP_MAX_HEAD_DIM);
    __shared__ float sums[SCAN_WARPS * WARP];
    const int limit = warmup_limit(launch, cut), key_dim = launch.call.shape.key_dim;
    const int channel = threadIdx.x % key_dim, at_once = SCAN_WARPS * WARP / key_dim;
    const int end = run.first_token + cut.chunk * CHUNK;
    const ChannelSums gates(launch, cut, channel);
    if (launch.takes_brief_warmups && limit > 0 &&
        __syncthreads_and(gates.from<BRIEF_WARMUP>(end - BRIEF_WARMUP) <= FORGOTTEN)) {
        cut.warmup = 1;
        cut.decay = expf(FORGOTTEN);
        cut.is_brief = true;
        return;
    }
    float sum = 0;
    for (int back = 0; back < limit;) {
        const int own_back = min(back + 1 + int(threadIdx.x) / key_dim, limit);
        sums[threadIdx.x] = gates.from<CHUNK>(end - own_back * CHUNK);
        __syncthreads();
        for (int part = 0; part < at_once && back < limit; part++) {
            sum += sums[part * key_dim + channel];
            back++;
            if (!__syncthreads_or(!(sum <= FORGOTTEN))) {
                cut.warmup = back;
                cut.decay = expf(FORGOTTEN);
                return;
            }
            if (__syncthreads_or(falls_behind(sum, back, limit)))
                return;
        }
    }
}

DEVICE void keep_origin(const Launch &launch, const Job &run)
{
    const op_shape &shape = launch.call.shape;
    const int bytes = shape.key_dim * shape.value_dim * element_bytes(shape.state_type);
    const auto copy = [&](auto unit) {
        using Unit = decltype(unit);
        const Unit *__restrict__ from = static_cast<const Unit *>(run.from);
        Unit *__restrict__ to = reinterpret_cast<Unit *>(launch.workspace.origins[blockIdx.x]);
#pragma unroll 16
        for (int i = threadIdx.x; i < bytes / int(sizeof(Unit)); i += SCAN_WARPS * WARP)
            to[i] = from[i];
    };
    if ((uintptr_t(run.from) | bytes) % sizeof(uint4) == 0)
        copy(uint4{});
    else
        copy(uint16_t{});
}

// One block per worker.
__global__ void __launch_bounds__(SCAN_WARPS *WARP, 2)
    cp_scan(const __grid_constant__ Launch launch)
{
    await_last_kernel();
    let_next_kernel_start(); // so the later stages may read the lengths before they wait
    const int worker = blockIdx.x, head_group = worker / launch.head_group;
    const Partition partition(launch);
    const Place place = partition.may_cut() ? partition.start_of(head_group) : Place{};
    Cut cut{};
    if (place.chunk > 0) {
        const Place before = partition.start_of(head_group - 1);
        const int head = place.team * launch.head_group + worker % launch.head_group;
        const Job run = whole_run(launch, place.sequence, head);
        if (run.kind != Job::BLANK) {
            cut = {place.sequence, head, place.chunk, before.same_run(place) ? before.chunk : 0};
            if (launch.call.form == Form::PER_HEAD)
                find_warmup(launch, run, cut);
            else
                find_channel_warmup(launch, run, cut);
            if (cut.previous == 0 && overwrites_origin(run))
                keep_origin(launch, run);
        }
    }
    if (threadIdx.x == 0)
        launch.workspace.table->cuts[worker] = cut;
}

// A corrected cut's segment, in pieces. A run's first piece starts from the initial state and so
// needs one job; any other is a link in a chain and needs two, for M and N, unless M is diagonal.
// For a kernel that finds its own starts, every piece is a link, with one job.
struct Pieces {
    int count = 0;
    int roots = 0;
    int jobs_per_link;

    DEVICE Pieces(const Launch &launch, const Cut &cut, int length)
        : jobs_per_link(launch.diagonal || launch.finds_starts ? 1 : 2)
    {
        if (cut.chunk > 0 && !cut.warmup) {
            count = divide_up(cut.chunk - cut.previous, length);
            roots = cut.previous == 0 && !launch.finds_starts;
        }
    }

    DEVICE int links() const
    {
        return count - roots;
    }

    DEVICE int jobs() const
    {
        return roots + jobs_per_link * links();
    }
};

// Each warp's `own`, in the lane of its number, and 0 in the other lanes.
DEVICE int of_each_warp(int own)
{
    __shared__ int numbers[MAX_WORKERS / WARP];
    __syncthreads();
    if (lane_index() == 0)
        numbers[threadIdx.x / WARP] = own;
    __syncthreads();
    return lane_index() < MAX_WORKERS / WARP ? numbers[lane_index()] : 0;
}

DEVICE int block_max(int x)
{
    return __reduce_max_sync(ALL_LANES, of_each_warp(__reduce_max_sync(ALL_LANES, x)));
}

DEVICE int block_total(int x)
{
    return __reduce_add_sync(ALL_LANES, of_each_warp(__reduce_add_sync(ALL_LANES, x)));
}

struct BlockSum {
    int before; // over the threads before this one
    int total;
};

DEVICE BlockSum block_sum(int x)
{
    const int totals = of_each_warp(__reduce_add_sync(ALL_LANES, x));
    const int earlier = lane_index() < int(threadIdx.x / WARP) ? totals : 0;
    return {__reduce_add_sync(ALL_LANES, earlier) + running_sum(x) - x,
            __reduce_add_sync(ALL_LANES, totals)};
}

// A worker, in parts that up to six warmups can share.
constexpr int WHOLE_WORKER = 60;

// The parts of a worker that a cut takes, with pieces of this length. A kernel that finds its own
// starts runs warmups for as long as the pieces and then the chain take, at a chunk more for each.
DEVICE int worker_parts(const Launch &launch, const Cut &cut, int length, int furthest_cut)
{
    if (!cut.warmup || !launch.finds_starts)
        return WHOLE_WORKER * Pieces(launch, cut, length).jobs();
    const float time = length + 2 + __fdividef(launch.cut_costs.link * furthest_cut, length);
    return WHOLE_WORKER / min(max(int(__fdividef(time, cut.warmup + 1)), 1), 6);
}

// The shortest pieces whose jobs all run at once, unless the chain would then cost more than that
// saves: a run of n chunks wants sqrt(n x a link's cost).
DEVICE int piece_length(const Launch &launch, const Cut &cut)
{
    const int chunks = Pieces(launch, cut, 1).jobs();
    const int longest_segment = block_max(chunks ? cut.chunk - cut.previous : 1);
    const int furthest_cut = block_max(chunks ? cut.chunk : 1);
    int length = max(divide_up(block_total(chunks), launch.workers),
                     int(sqrtf(launch.cut_costs.link * furthest_cut)) + 1);
    while (length < longest_segment &&
           block_total(worker_parts(launch, cut, length, furthest_cut)) >
               WHOLE_WORKER * launch.workers)
        length += divide_up(length, 16);
    return min(length, longest_segment);
}

DEVICE void list_summaries(const Launch &launch, int worker, const Cut &cut, const Job &run,
                           Pieces pieces, int first_job, int first_link)
{
    const Workspace &workspace = launch.workspace;
    Job *jobs = workspace.table->jobs + first_job;
    const int segment = cut.chunk - cut.previous;
    for (int piece = 0, begin = cut.previous; piece < pieces.count; piece++) {
        const int end = begin + (segment + piece) / pieces.count;
        Job job = segment_of(run, begin, end);
        begin = end;
        if (piece < pieces.roots) {
            job.from = run.from;
            job.end_in_workspace(workspace.starts[worker]);
            *jobs++ = job;
            continue;
        }
        const int link = first_link + piece - pieces.roots;
        workspace.table->links[link] = {end == cut.chunk ? workspace.starts[worker] : nullptr,
                                        false};
        job.end_in_workspace(workspace.offsets[link]);
        *jobs++ = job;
        if (pieces.jobs_per_link == 1)
            continue;
        job.end_in_workspace(workspace.transitions[link]);
        job.kind = Job::TRANSITION;
        *jobs++ = job;
    }
}

// Of the chain whose first link lies before `cut`.
DEVICE Chain chain_from(const Launch &launch, int worker, const Cut &cut, const Job &run)
{
    const Workspace &workspace = launch.workspace;
    if (cut.previous > 0)
        return {workspace.starts[worker - launch.head_group], true};
    if (!launch.finds_starts)
        return {workspace.starts[worker], true};
    return {overwrites_origin(run) ? workspace.origins[worker] : run.from, false};
}

// A chain goes on through each later cut of its run, as long as those have links too.
DEVICE void list_chains(const Launch &launch, int worker, const Cut &cut, const Job &run, int links,
                        int first_link)
{
    __shared__ int links_at[MAX_WORKERS];
    __shared__ bool continues[MAX_WORKERS];
    const int self = threadIdx.x;
    links_at[self] = links;
    __syncthreads();
    continues[self] = links > 0 && cut.previous > 0 && links_at[self - 1] > 0;
    const bool leads = links > 0 && !continues[self];
    const BlockSum chains = block_sum(leads);

    JobTable &table = *launch.workspace.table;
    if (leads) {
        Chain &chain = table.chains[chains.before];
        chain = chain_from(launch, worker, cut, run);
        chain.first_link = first_link;
    }
    if (links > 0 && (self + 1 == MAX_WORKERS || !continues[self + 1]))
        table.links[first_link + links - 1].last = true;
    if (self == 0)
        table.chain_count = chains.total;
}

// Whether the next cut of the run is corrected, and so needs the state at this worker's.
DEVICE bool roots_chain(const Launch &launch, int worker)
{
    const int successor = worker + launch.head_group;
    const Cut *cuts = launch.workspace.table->cuts;
    return successor < launch.workers && cuts[successor].previous > 0 && !cuts[successor].warmup;
}

// One thread per worker, in an order that makes the cuts of one run neighbours.
__global__ void __launch_bounds__(MAX_WORKERS) cp_assign(const __grid_constant__ Launch launch)
{
    let_next_kernel_start();
    const Partition partition(launch);
    await_last_kernel();
    JobTable &table = *launch.workspace.table;
    if (threadIdx.x < MAX_SLICES) {
        table.jobs_taken[0][threadIdx.x] = table.jobs_taken[1][threadIdx.x] = 0;
        table.progress[threadIdx.x] = {};
    }
    const int self = threadIdx.x, head_groups = launch.workers / launch.head_group;
    const int worker = self % head_groups * launch.head_group + self / head_groups;
    const Cut cut = self < launch.workers && partition.may_cut() ? table.cuts[worker] : Cut{};
    const bool needs_jobs = __syncthreads_or(cut.chunk > 0 && !cut.is_brief);
    const int length = needs_jobs ? piece_length(launch, cut) : 0;
    const bool drops_cuts = !partition.may_cut() || !partition.affords(length);
    if (self == 0)
        table.drops_cuts = drops_cuts;
    if (launch.counters && cut.chunk > 0 && !drops_cuts)
        atomicAdd(cut.warmup ? &launch.counters->warmed_up : &launch.counters->corrected, 1);
    if (drops_cuts || !needs_jobs) {
        if (drops_cuts && self < launch.workers)
            table.cuts[worker] = {};
        if (self == 0)
            table.summaries = table.warmups = table.chain_count = 0;
        return;
    }
    const Job run = whole_run(launch, cut.sequence, cut.head);

    const bool has_warmup_job = cut.warmup && (!cut.is_brief || roots_chain(launch, worker));
    const Pieces pieces(launch, cut, length);
    const BlockSum summaries = block_sum(pieces.jobs());
    const BlockSum warmups = block_sum(has_warmup_job);
    const int first_link = block_sum(pieces.links()).before;
    list_summaries(launch, worker, cut, run, pieces, summaries.before, first_link);
    list_chains(launch, worker, cut, run, pieces.links(), first_link);
    if (has_warmup_job) {
        table.cuts[worker].is_brief = false;
        Job job = segment_of(run, cut.chunk - cut.warmup, cut.chunk);
        job.end_in_workspace(launch.workspace.starts[worker]);
        job.warmup = &table.cuts[worker];
        table.jobs[summaries.total + warmups.before] = job;
    }
    if (self == 0) {
        table.summaries = summaries.total;
        table.warmups = warmups.total;
    }
}

} // namespace

bool kernels_await_each_other()
{
    cudaFuncAttributes attributes{};
    return cudaFuncGetAttributes(&attributes, cp_assign) == cudaSuccess &&
           attributes.ptxVersion >= 90;
}

cudaError_t load_split()
{
    return load_kernels({cp_scan, cp_assign});
}

void run_cp_scan(Queue &queue, const Launch &launch)
{
    queue.launch(cp_scan, launch.workers, SCAN_WARPS * WARP, 0, launch);
}

void run_cp_assign(Queue &queue, const Launch &launch)
{
    queue.launch(cp_assign, 1, MAX_WORKERS, 0, launch);
}

} // namespace recurd
