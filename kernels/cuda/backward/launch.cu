// Plans a backward pass on a GPU, queues its parts, and runs its set-up and its chain rules.
#include "kernels/cuda/backward/blocks.cuh"
#include "kernels/cuda/backward/judge.cuh"

#include "kernels/backward/chain_rules.h"

namespace recurd::gradients
{
namespace
{

constexpr int STAGE_THREADS = 128;

// Cutting makes the scans do two and a half times the work, so it pays only on a card that they
// would leave mostly idle, and for segments that are long beside their correction.
constexpr int IDLE_SHARE = 4;
constexpr int SCANS_PER_PROCESSOR = 2;
constexpr int LEAST_SEGMENT_ROWS = 512;
constexpr int MOST_SEGMENTS = 32;
constexpr int FORCED_SEGMENTS = 4;

constexpr int SUMS_PER_PROCESSOR = 4;

template <backward_stage STAGE, bool PLAIN>
__global__ void __launch_bounds__(STAGE_THREADS)
    run_stage(const __grid_constant__ backward_call call, unsigned items)
{
    const unsigned item = blockIdx.x * (STAGE_THREADS / TEAM_SIZE) + threadIdx.x / TEAM_SIZE;
    await_earlier_kernels();
    if (item < items)
        run_stage_item(&call, PLAIN, STAGE, item);
}

// Only the stages on keys have a shorter way for a plain call.
template <backward_stage STAGE>
void queue_stage(Queue &queue, const backward_call &call)
{
    constexpr bool ON_KEYS = STAGE == STAGE_NORMS || STAGE == STAGE_KEY_GRADIENTS;
    if (const unsigned items = unsigned(backward_stage_items(&call, STAGE)))
        queue.launch(call.plain ? run_stage<STAGE, ON_KEYS> : run_stage<STAGE, false>,
                     divide_up<unsigned>(items, STAGE_THREADS / TEAM_SIZE), STAGE_THREADS, 0, call,
                     items);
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

// As many as leave a block several sums to take, up to what their rounding allows.
int count_summed_heads(const device &gpu, const advance &forward)
{
    const op_shape &shape = forward.shape;
    const int64_t items =
        int64_t(forward.tokens) * forward.options.householders / CHUNK_ROWS * shape.value_heads;
    int count = MOST_SUMMED_HEADS;
    while (count > 1 && (shape.value_heads / shape.key_heads % count ||
                         items < count * SUMS_PER_PROCESSOR * gpu.info.processors))
        count--;
    return count;
}

// Returns the bytes of the workspace.
size_t describe(Pass &pass, const backward &backward, const struct backward_plan &plan,
                void *workspace)
{
    const op_shape &shape = backward.forward.shape;
    const size_t heads = size_t(backward.forward.sequences) * shape.value_heads;
    const bool hopper = plan.own.kernel == ADVANCE_KERNEL_HOPPER;
    backward_call &call = pass.call;
    carver all{static_cast<char *>(workspace)};
    pass = {};
    backward_describe(&call, &backward, &plan, &all);
    if (plan.own.kernel == ADVANCE_KERNEL_RECURRENT) {
        backward_place_exact_arrays(&call, &all);
        return all.used_bytes;
    }

    const size_t chunks = size_t(count_chunks(call, CHUNK_ROWS)) * shape.value_heads;
    pass.parts = call.parts <= 4 && !hopper ? 4 : call.parts <= 8 ? 8 : 16;
    pass.slices = hopper ? divide_up(shape.value_dim, Panel::SIDE) * Panel::BLOCKS
                         : divide_up(shape.value_dim, BLOCK);
    pass.segments = plan.segments;
    pass.spans = carve<Spans>(all, LEVELS);
    call.too_hard = call.delta ? carve<bool>(all, heads) : nullptr;

    // The fp32 kernels run after all that uses the rest, so the two share memory.
    carver exact = all;
    if (call.delta) {
        backward_place_exact_arrays(&call, &exact);
        pass.margins = carve<ChunkMargins>(all, chunks);
    }
    pass.records =
        carve<char>(all, chunks * (hopper ? HOPPER_RECORD_BYTES
                                          : CHUNK_BLOCKS * Record{pass.parts, call.delta}.bytes()));
    pass.states = carve<Tile>(all, chunks * 2 * pass.slices * pass.parts);
    if (plan.segments > 1)
        pass.cuts = carve<float>(all, heads * plan.segments * 2 * (pass.slices + pass.parts) *
                                          pass.parts * BLOCK * BLOCK);
    for (step_views *row = call.step; row < call.step + call.steps; row++)
        row->e = call.delta ? backward_carve_view(&all, call.tokens, shape.value_heads,
                                                  row->d_e.width, RECURD_BF16)
                            : row->v;
    return std::max(all.used_bytes, exact.used_bytes);
}

void queue_recurrence(Queue &queue, const Pass &pass, advance_kernel kernel)
{
    if (kernel == ADVANCE_KERNEL_HOPPER)
        differentiate_on_hopper(queue, pass);
    if (kernel == ADVANCE_KERNEL_PORTABLE) {
        prepare_blocks(queue, pass);
        scan_blocks(queue, pass);
        differentiate_chunks(queue, pass);
    }
    if (pass.margins)
        judge_heads(queue, pass);
    if (kernel == ADVANCE_KERNEL_RECURRENT || pass.margins)
        differentiate_exactly(queue, pass);
}

} // namespace
} // namespace recurd::gradients

using namespace recurd::gradients;

recurd_status gpu_backward_plan(const device *device, const backward *backward,
                                advance_kernel wanted, struct backward_plan *plan, error *error)
{
    const advance &forward = backward->forward;
    const char *objection =
        hopper_objection(*reinterpret_cast<const gpu_device *>(device), forward);
    if (wanted == ADVANCE_KERNEL_HOPPER && objection)
        return error_set(error, RECURD_UNSUPPORTED,
                         "the hopper kernel has no such backward pass: %s", objection);
    advance_kernel &kernel = plan->own.kernel = wanted;
    if (wanted == ADVANCE_KERNEL_AUTO)
        kernel = forward.inputs[OP_Q].dtype == RECURD_F32 ? ADVANCE_KERNEL_RECURRENT
                 : objection                              ? ADVANCE_KERNEL_PORTABLE
                                                          : ADVANCE_KERNEL_HOPPER;
    if (kernel != ADVANCE_KERNEL_RECURRENT)
        plan->segments = count_segments(*device, forward, plan->own.split);
    if (kernel == ADVANCE_KERNEL_HOPPER)
        plan->summed_heads = count_summed_heads(*device, forward);
    Pass pass;
    plan->own.context_parallel = plan->segments > 1;
    plan->own.workspace_bytes = describe(pass, *backward, *plan, nullptr);
    return RECURD_OK;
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
        queue_recurrence(queue, pass, plan->own.kernel);
        queue_stage<STAGE_HEAD_GRADIENTS>(queue, pass.call);
        queue_stage<STAGE_KEY_GRADIENTS>(queue, pass.call);
    }
    queue_stage<STAGE_PARAMETER_GRADIENTS>(queue, pass.call);
    return gpu_check(queue.result, "launch the backward pass", error);
}
