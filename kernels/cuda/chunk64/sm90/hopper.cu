// The Hopper kernel's entry points and tensor maps. pipeline.cuh explains its roles.
#include "kernels/cuda/block16/sm90/entry.cuh"
#include "kernels/cuda/chunk64/sm90/additive.cuh"
#include "kernels/cuda/chunk64/sm90/additive_step.cuh"
#include "kernels/cuda/chunk64/sm90/advance.cuh"
#include "kernels/cuda/chunk64/sm90/chains.cuh"
#include "kernels/cuda/chunk64/sm90/delta.cuh"
#include "kernels/cuda/chunk64/sm90/entry.cuh"
#include "kernels/cuda/chunk64/sm90/load.cuh"
#include "kernels/cuda/chunk64/sm90/plan.cuh"
#include "kernels/cuda/chunk64/sm90/prepare.cuh"
#include "kernels/cuda/chunk64/sm90/tensor_map.cuh"

namespace recurd
{
namespace hopper
{
namespace
{

template <bool HAS_DELTA>
DEVICE void set_up(const Launch &launch, const Maps &maps, Shared &shared)
{
    if (threadIdx.x < STAGES) {
        Notes &notes = shared.notes[threadIdx.x];
        notes.loaded.init(1);
        notes.stage = threadIdx.x;
        notes.holds = Holds::NO_MORE;
        notes.ready.init(HAS_DELTA ? 4 + DIAGONAL_WARPS + 1 : 4);
        notes.announced.init(1);
        notes.scaled.init(1);
        notes.released.init(4 * ADVANCING_GROUPS<HAS_DELTA>);
    }
    if (HAS_DELTA && threadIdx.x == STAGES) {
        shared.order.posted.init(1);
        shared.order.taken.init(1);
        shared.state_landed.init(ADVANCING_WARPS);
    }
    if (threadIdx.x == WARP)
        for (const CUtensorMap *map : {&maps.k, &maps.q, &maps.v, &maps.o})
            prefetch_map(*map);
    fence_for_async_reads();
    __syncthreads();
    let_next_kernel_start();
    if (!HAS_DELTA || launch.split == ADVANCE_SPLIT_OFF || launch.pass != Pass::OUTPUTS)
        await_last_kernel(); // otherwise see plan.cuh
}

// A block of the repair pass cannot start before those of the outputs leave, so it does as little
// as it can to find that it is not needed.
DEVICE bool warmups_held(const Launch &launch)
{
    static_assert(THREADS<false> >= MAX_WORKERS);
    await_earlier_kernels();
    const Cut cut =
        int(threadIdx.x) < launch.workers ? launch.workspace.table->cuts[threadIdx.x] : Cut{};
    return __syncthreads_and(!cut.warmup || warmup_held(cut));
}

// The four groups share 512 registers a thread. Summaries need more of them than states do, and
// weighing for summaries needs fewer.
template <class T>
DEVICE void run_delta_roles(const Launch &launch, const Maps &maps, Shared &shared)
{
    const int group = warp_index() / 4, warp = warp_index() % 4;
    if (group < PANELS) {
        wgmma::take_registers<200>();
        SummaryRole<T> summaries({Cursor(shared), launch, group, warp});
        summaries.run();
        summaries.barrier().sync();
        wgmma::give_up_registers<192>();
        ChainRole chains(summaries);
        chains.run();
        chains.make_uniform();
        AdvanceRole<DeltaStep<T>>(chains, maps).run();
    } else if (group == PANELS) {
        wgmma::give_up_registers<72>();
        Cursor cursor(shared);
        weigh_summaries<T>(launch, cursor, warp);
        NamedBarrier{WEIGH_BARRIER, wgmma::GROUP}.sync();
        wgmma::take_registers<88>();
        cursor.make_uniform();
        weigh_share<T>(launch, cursor, warp);
    } else {
        wgmma::give_up_registers<40>();
        if (warp < DIAGONAL_WARPS)
            diagonal_role(Cursor(shared), warp);
        else if (warp == DIAGONAL_WARPS)
            LoadRole<T>(launch, maps, shared).run();
        else
            PlanRole(launch, shared).run();
    }
}

// The three groups share 504.
template <class T, bool OUTPUTS>
DEVICE void run_additive_roles(const Launch &launch, const Maps &maps, Shared &shared)
{
    static_assert(STAGES == 3, "a scaling warp for each");
    const int group = warp_index() / 4, warp = warp_index() % 4;
    if (group == 0) {
        wgmma::take_registers<248>();
        AdvanceRole<AdditiveStep<T, OUTPUTS>>({Cursor(shared), launch, 0, warp}, maps).run();
        await_stored_panels();
    } else {
        wgmma::give_up_registers<128>();
        if (group == 1)
            additive::weigh_role<T, OUTPUTS>(shared, warp);
        else if (warp == 3) // it shares a scheduler with the warp that has the most to weigh
            additive::announce_role<OUTPUTS>(launch, maps, shared);
        else
            additive::scale_role<T>(launch, shared.notes[warp]);
    }
}

template <class T, bool HAS_DELTA, bool OUTPUTS>
__global__ void __launch_bounds__(THREADS<HAS_DELTA>, 1)
    chunked(const __grid_constant__ Launch launch, const __grid_constant__ Maps maps)
{
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    extern __shared__ __align__(1024) unsigned char memory[];
    Shared &shared = *reinterpret_cast<Shared *>(memory);
    if (launch.pass == Pass::REPAIR ? warmups_held(launch) : !HAS_DELTA && skips_pass(launch))
        return;
    set_up<HAS_DELTA>(launch, maps, shared);
    if constexpr (HAS_DELTA)
        run_delta_roles<T>(launch, maps, shared);
    else
        run_additive_roles<T, OUTPUTS>(launch, maps, shared);
#else
    __trap(); // hopper_objection() keeps other cards away
#endif
}

// By fp16 or not, and by outputs or not. With a delta term, every launch has outputs.
template <bool HAS_DELTA>
constexpr void (*VARIANTS[2][2])(Launch, Maps) = {
    {chunked<bf16, HAS_DELTA, HAS_DELTA>, chunked<bf16, HAS_DELTA, true>},
    {chunked<half, HAS_DELTA, HAS_DELTA>, chunked<half, HAS_DELTA, true>}};

template <bool HAS_DELTA>
cudaError_t load(const gpu_device &)
{
    const auto &variants = VARIANTS<HAS_DELTA>;
    return load_kernels({variants[0][0], variants[0][1], variants[1][0], variants[1][1]},
                        sizeof(Shared));
}

template <bool HAS_DELTA>
int slice_columns(const op_shape &)
{
    return BLOCK_COLUMNS<HAS_DELTA>;
}

template <bool HAS_DELTA>
int workers(const gpu_device &gpu, const Launch &launch)
{
    return gpu.base.info.processors / launch.slices(launch.slice_columns);
}

template <bool HAS_DELTA>
void run(Queue &queue, const Launch &launch)
{
    const Call &call = launch.call;
    const op_shape &shape = call.shape;
    Maps maps{};
    const auto map = [&](CUtensorMap &map, const advance_tensor &tensor, int heads, int columns) {
        map_tokens(queue, map, tensor, {call.tokens, heads, columns}, CHUNK);
    };
    map(maps.q, call.inputs[OP_Q], shape.key_heads, shape.key_dim);
    map(maps.k, call.inputs[OP_K], shape.key_heads, shape.key_dim);
    map(maps.v, call.inputs[OP_V], shape.value_heads, shape.value_dim);
    map(maps.z, call.inputs[OP_Z], shape.value_heads, shape.value_dim);
    map(maps.o, {call.output, call.inputs[OP_Q].dtype, shape.value_heads * shape.value_dim},
        shape.value_heads, shape.value_dim);
    queue.launch(VARIANTS<HAS_DELTA>[call.inputs[OP_Q].dtype == RECURD_F16][launch.has_outputs()],
                 dim3(launch.workers, launch.slices(launch.slice_columns)), THREADS<HAS_DELTA>,
                 sizeof(Shared), launch, maps);
}

} // namespace
} // namespace hopper

const Family HOPPER_DELTA = {hopper::load<true>,          hopper::workers<true>, hopper::run<true>,
                             hopper::slice_columns<true>, {14, 0.55f},           true};

// Its chunks take about a third of the time.
const Family HOPPER_ADDITIVE = {hopper::load<false>,
                                hopper::workers<false>,
                                hopper::run<false>,
                                hopper::slice_columns<false>,
                                {3 * CutCosts().stages}};

bool hopper_runs_on(const gpu_device &gpu)
{
    return RECURD_WITH_HOPPER && gpu.base.info.compute_capability == 90 &&
           gpu.most_shared_bytes >= sizeof(hopper::Shared);
}

// With K up to 64, half of every product would be padding.
const char *hopper_shape_objection(const gpu_device &gpu, const Call &call)
{
    const op_shape &shape = call.shape;
    if (!gpu.runs_hopper)
        return "it needs a Hopper card and a build for sm_90a";
    if (is_for_channels(call))
        return channels_shape_objection(call);
    return shape.key_dim > Panel::SIDE && shape.key_dim <= hopper::DIM &&
                   (shape.key_dim | shape.value_dim) % 8 == 0
               ? nullptr
               : "it takes only K from 72 to 128, with K and V multiples of 8";
}

const char *hopper_objection(const gpu_device &gpu, const Call &call)
{
    if (const char *cause = hopper_shape_objection(gpu, call))
        return cause;
    uintptr_t addresses = reinterpret_cast<uintptr_t>(call.output);
    for (const op_input input :
         {OP_Q, OP_K, OP_V, gates_channels(call.form) ? OP_G : OP_Z, OP_A, OP_B, OP_KK})
        if (const advance_tensor &tensor = call.inputs[input]; tensor.data)
            addresses |= reinterpret_cast<uintptr_t>(tensor.data) |
                         (call.tokens > 1 ? element_bytes(tensor.dtype) * tensor.token_stride : 0);
    return addresses % 16 ? "it needs each token of the output, and of every input with a head's "
                            "channels or columns, aligned to 16 bytes"
                          : nullptr;
}

} // namespace recurd
