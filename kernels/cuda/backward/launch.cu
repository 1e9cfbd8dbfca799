// Plans a backward pass on a GPU, queues its parts, and runs its set-up and its chain rules.
#include "kernels/cuda/backward/blocks.cuh"

#include "kernels/backward/chain_rules.h"

namespace recurd::gradients
{
namespace
{

constexpr int STAGE_WARPS = 4;

// Cutting makes the scans do two and a half times the work, so it pays only on a card that they
// would leave mostly idle, and for segments that are long beside their correction.
constexpr int IDLE_SHARE = 4;
constexpr int SCANS_PER_PROCESSOR = 2;
constexpr int LEAST_SEGMENT_ROWS = 512;
constexpr int MOST_SEGMENTS = 32;
constexpr int FORCED_SEGMENTS = 4;

template <backward_stage STAGE>
__global__ void __launch_bounds__(STAGE_WARPS *WARP)
    run_stage(const __grid_constant__ backward_call call, unsigned items)
{
    const unsigned item = blockIdx.x * STAGE_WARPS + warp_index();
    await_earlier_kernels();
    if (item < items)
        run_stage_item(&call, STAGE, item);
}

template <backward_stage STAGE>
void queue_stage(Queue &queue, const backward_call &call)
{
    if (const unsigned items = unsigned(backward_stage_items(&call, STAGE)))
        queue.launch(run_stage<STAGE>, divide_up<unsigned>(items, STAGE_WARPS), STAGE_WARPS * WARP,
                     0, call, items);
}

int count_segments(const device &gpu, const advance &forward, advance_split split)
{
    const int64_t scans = int64_t(std::max(forward.sequences, 1)) * forward.shape.value_heads * 2 *
                          divide_up(forward.shape.value_dim, Panel::SIDE);
    const int processors = gpu.info.processors;
    const int64_t filling =
        std::min<int64_t>({SCANS_PER_PROCESSOR * processors / scans,
                           forward.longest / LEAST_SEGMENT_ROWS, MOST_SEGMENTS});
    if (split == ADVANCE_SPLIT_ON)
        return std::max(int(filling), FORCED_SEGMENTS);
    const bool pays = scans * IDLE_SHARE <= processors && filling >= FORCED_SEGMENTS;
    return split == ADVANCE_SPLIT_AUTO && pays ? int(filling) : 1;
}

template <class Item>
Item *carve(carver &from, size_t count)
{
    return static_cast<Item *>(backward_carve(&from, count * sizeof(Item)));
}

// Returns the bytes of the workspace.
size_t describe(Pass &pass, const backward &backward, const struct backward_plan &plan,
                void *workspace)
{
    const bool chunked = plan.own.kernel == ADVANCE_KERNEL_PORTABLE;
    const op_shape &shape = backward.forward.shape;
    const size_t heads = size_t(backward.forward.sequences) * shape.value_heads;
    backward_call &call = pass.call;
    carver all{static_cast<char *>(workspace)}, shared{};
    pass = {};
    if (chunked && op_describe(shape.kind)->delta)
        pass.margins = carve<long long>(all, 2 * heads);
    backward_describe(&call, &backward, chunked, &all, &shared);
    if (!chunked)
        return all.used_bytes;

    const size_t chunks = size_t(count_chunks(call, CHUNK_ROWS)) * shape.value_heads;
    pass.parts = call.parts <= 4 ? 4 : call.parts <= 8 ? 8 : 16;
    pass.slices = divide_up(shape.value_dim, BLOCK);
    pass.segments = plan.segments;
    pass.spans = carve<Spans>(shared, LEVELS);
    pass.records =
        carve<char>(shared, chunks * CHUNK_BLOCKS * Record{pass.parts, call.delta}.bytes());
    pass.states = carve<Tile>(shared, chunks * 2 * pass.slices * pass.parts);
    if (plan.segments > 1)
        pass.cuts = carve<float>(shared, heads * plan.segments * (2 * pass.slices + pass.parts) *
                                             pass.parts * BLOCK * BLOCK);
    for (int step = 0; call.delta && step < call.steps; step++)
        call.step[step].e = backward_carve_view(&shared, call.tokens, shape.value_heads,
                                                call.step[step].d_e.width, RECURD_BF16);
    return call.delta ? std::max(all.used_bytes, shared.used_bytes) : shared.used_bytes;
}

void queue_recurrence(Queue &queue, const Pass &pass)
{
    if (pass.parts) {
        prepare_blocks(queue, pass);
        scan_blocks(queue, pass);
        differentiate_chunks(queue, pass);
    }
    if (!pass.parts || pass.margins)
        differentiate_exactly(queue, pass);
}

} // namespace
} // namespace recurd::gradients

using namespace recurd::gradients;

void gpu_backward_plan(const device *device, const backward *backward, struct backward_plan *plan)
{
    Pass pass;
    if (plan->own.kernel == ADVANCE_KERNEL_PORTABLE)
        plan->segments = count_segments(*device, backward->forward, plan->own.split);
    plan->own.context_parallel = plan->segments > 1;
    plan->own.workspace_bytes = describe(pass, *backward, *plan, nullptr);
}

recurd_status gpu_backward(device_stream *stream, const backward *backward,
                           const struct backward_plan *plan, void *workspace, error *error)
{
    recurd::Queue queue(stream);
    Pass pass;
    describe(pass, *backward, *plan, workspace);
    queue_stage<STAGE_CLEAR>(queue, pass.call);
    if (pass.call.sequences > 0) {
        queue_stage<STAGE_NORMS>(queue, pass.call);
        queue_stage<STAGE_TERMS>(queue, pass.call);
        queue_recurrence(queue, pass);
        queue_stage<STAGE_HEAD_GRADIENTS>(queue, pass.call);
        queue_stage<STAGE_KEY_GRADIENTS>(queue, pass.call);
    }
    queue_stage<STAGE_PARAMETER_GRADIENTS>(queue, pass.call);
    return gpu_check(queue.result, "launch the backward pass", error);
}
