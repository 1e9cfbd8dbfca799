// Choosing a kernel and a split, and all that follows from the choice: workers, head groups,
// workspace.
#include "kernels/cuda/block16/entry.cuh"
#include "kernels/cuda/block16/sm90/entry.cuh"
#include "kernels/cuda/chunk64/sm90/entry.cuh"
#include "kernels/cuda/context_parallel/partition.cuh"
#include "kernels/cuda/conv/entry.cuh"
#include "kernels/cuda/decode/entry.cuh"
#include "kernels/cuda/dispatch/plan.cuh"
#include "kernels/cuda/recurrent/channel_decode.cuh"
#include "kernels/cuda/recurrent/entry.cuh"

#include <algorithm>

namespace recurd
{
namespace
{

// A chunked kernel spends as long on one token as on 64, which is about this many recurrent steps.
constexpr int SHORTEST_CHUNKED = 12;

// A commit takes the recurrent kernel, and must give a deterministic model the bits of a plain
// step.
int shortest_chunked(advance_choice choice)
{
    return choice.deterministic ? ADVANCE_MAX_DRAFT + 1 : SHORTEST_CHUNKED;
}

// Over all runs, so that costs and block numbers fit in an int.
constexpr int MOST_CHUNKS = INT32_MAX / MAX_SLICES;

// Leaves room to step past the last.
constexpr int MOST_ROWS = INT32_MAX - 1024;

constexpr size_t MAX_WORKSPACE_BYTES = size_t(40) << 20;

int head_group_for(const op_shape &shape)
{
    int head_group = 4;
    while (shape.value_heads / shape.key_heads % head_group != 0)
        head_group--;
    return head_group;
}

// In floats, keeping every matrix aligned for vector loads.
int matrix_stride(int rows, int columns)
{
    return divide_up(rows * columns, 64) * 64;
}

// A kernel that finds its own starts keeps M in its own order, padded.
int transition_stride(const Launch &launch)
{
    const int key_dim = launch.call.shape.key_dim;
    return launch.finds_starts ? matrix_stride(WIDEST, WIDEST)
                               : matrix_stride(key_dim, launch.diagonal ? 1 : key_dim);
}

size_t bytes_per_worker(const Launch &launch)
{
    const op_shape &shape = launch.call.shape;
    return sizeof(float) *
           (3 * size_t(matrix_stride(shape.key_dim, shape.value_dim)) + transition_stride(launch));
}

int workers_for(const gpu_device &gpu, const Launch &launch, const struct advance_plan &plan)
{
    const Call &call = launch.call;
    const int64_t limit =
        plan.context_parallel
            ? std::min<int64_t>(MAX_WORKERS, MAX_WORKSPACE_BYTES / bytes_per_worker(launch))
            : int64_t(call.sequences) * call.shape.value_heads;
    const Family &family = family_of(plan.kernel, call);
    const int workers = int(std::min<int64_t>(family.workers(gpu, launch), limit));
    return std::max(workers / launch.head_group, 1) * launch.head_group;
}

size_t lay_out(Launch &launch, void *memory)
{
    const op_shape &shape = launch.call.shape;
    const uintptr_t base = reinterpret_cast<uintptr_t>(memory);
    size_t used = divide_up<size_t>(sizeof(JobTable), 256) * 256;
    const auto take = [&](int stride) {
        const Matrices matrices{reinterpret_cast<float *>(base + used), stride};
        used += sizeof(float) * matrices.stride * launch.workers;
        return matrices;
    };
    const int state_stride = matrix_stride(shape.key_dim, shape.value_dim);
    launch.workspace = {static_cast<JobTable *>(memory), take(state_stride), take(state_stride),
                        take(transition_stride(launch)), take(state_stride)};
    return used;
}

// The device decides again from the true lengths, so where they are unknown this errs towards yes.
bool may_gain_from_cuts(const gpu_device &gpu, const Call &call, struct advance_plan plan)
{
    plan.context_parallel = true;
    const Launch launch = prepare_launch(gpu, call, plan, nullptr);
    const int longest = chunks_in(call.longest) + RUN_COST;
    const int per_team = call.shortest == call.longest
                             ? call.sequences * longest
                             : std::max(chunks_in(call.tokens) + RUN_COST, longest);
    const int total = per_team * (call.shape.value_heads / launch.head_group);
    const int head_groups = launch.workers / launch.head_group;
    return cost_of_cuts(total, longest, head_groups, launch.cut_costs) <
           saved_by_cuts(total, longest, head_groups);
}

bool fuses_conv(const Call &call, const struct advance_plan &plan)
{
    if (plan.decodes)
        return decode_can_convolve(call);
    return plan.kernel == ADVANCE_KERNEL_RECURRENT && !plan.context_parallel &&
           !(plan.defers && call.kept) && steps_can_convolve(call);
}

// With a gate per channel it takes a whole wave of blocks, and narrow keys gain only in the steps
// of channel_decode.cu.
bool gains_by_deferring(const gpu_device &gpu, const Call &call)
{
    if (!gates_channels(call.form))
        return deferring_pays(gpu, call);
    const op_shape &shape = call.shape;
    const int64_t blocks =
        int64_t(call.sequences) * shape.value_heads * divide_up(shape.value_dim, WIDEST);
    const int wave = shape.key_dim > SLICE ? 4 : 11;
    return (shape.key_dim > SLICE || can_decode_channels(call)) &&
           blocks > wave * gpu.base.info.processors;
}

// Deferred writes and the decode kernel sum in another order than the plain steps, so a
// deterministic advance avoids them.
void choose_step_form(const gpu_device &gpu, const Call &call, advance_choice choice,
                      struct advance_plan &plan)
{
    const bool must_defer = call.speculation == ADVANCE_PENDING_IN_RING;
    if (plan.kernel != ADVANCE_KERNEL_RECURRENT || plan.context_parallel ||
        (choice.deterministic && !must_defer))
        return;
    plan.decodes = can_decode(call);
    const bool wants_ring =
        must_defer || choice.always_defers || call.states.accepted || gains_by_deferring(gpu, call);
    plan.defers = call.states.ring && (plan.decodes || (wants_ring && can_defer(call)));
}

const char *objection(const gpu_device &gpu, Call call, advance_kernel kernel)
{
    use_convolved(call, nullptr);
    if (kernel == ADVANCE_KERNEL_CPU)
        return "the device is a GPU";
    if (kernel != ADVANCE_KERNEL_RECURRENT && call.kept)
        return "it cannot commit a draft";
    if (kernel != ADVANCE_KERNEL_RECURRENT && call.speculation != ADVANCE_CERTAIN)
        return "it cannot speculate";
    if (kernel != ADVANCE_KERNEL_RECURRENT && call.inputs[OP_Q].dtype == RECURD_F32)
        return "it takes fp16 or bf16, not fp32";
    if (kernel == ADVANCE_KERNEL_PORTABLE && gates_channels(call.form) &&
        (call.delta || call.form == Form::RANK_TWO) && call.shape.key_dim > MOST_ERASED_CHANNELS)
        return "it takes K up to 128 for kda and rwkv7";
    return kernel == ADVANCE_KERNEL_HOPPER ? hopper_objection(gpu, call) : nullptr;
}

advance_kernel fastest_kernel(const gpu_device &gpu, const Call &call, advance_choice choice)
{
    if (call.longest >= shortest_chunked(choice))
        for (const advance_kernel kernel : {ADVANCE_KERNEL_HOPPER, ADVANCE_KERNEL_PORTABLE})
            if (!objection(gpu, call, kernel))
                return kernel;
    return ADVANCE_KERNEL_RECURRENT;
}

// Whether the recurrent kernel takes a chunked batch's short sequences. That is one more launch,
// which a few of them do not repay.
bool sets_short_apart(const gpu_device &gpu, const Call &call, advance_choice choice)
{
    constexpr int FEW_WAVES = 4;
    const int64_t runs = int64_t(call.sequences - 1) * call.shape.value_heads;
    return call.shortest < shortest_chunked(choice) &&
           (choice.deterministic || runs > FEW_WAVES * gpu.base.info.processors);
}

} // namespace

// Without tokens there may be no tensors for the Hopper kernel to map, and states only need
// copying.
const Family &family_of(advance_kernel kernel, const Call &call)
{
    if (kernel == ADVANCE_KERNEL_RECURRENT)
        return RECURRENT;
    if (kernel == ADVANCE_KERNEL_HOPPER && call.tokens > 0)
        return is_for_channels(call) ? HOPPER_CHANNELS
               : call.delta          ? HOPPER_DELTA
                                     : HOPPER_ADDITIVE;
    return BLOCKWISE;
}

Launch prepare_launch(const gpu_device &gpu, const Call &call, const struct advance_plan &plan,
                      void *workspace, size_t *workspace_bytes)
{
    Launch launch = Launch::of(call);
    launch.pass = Pass::OUTPUTS;
    launch.split = plan.context_parallel ? plan.split : ADVANCE_SPLIT_OFF;
    launch.warms_up = plan.kernel != ADVANCE_KERNEL_RECURRENT;
    launch.short_below = plan.recurrent_below;
    const Family &family = family_of(plan.kernel, call);
    launch.diagonal = &family != &RECURRENT && !call.delta;
    launch.cut_costs = family.cut_costs;
    launch.finds_starts = family.finds_starts;
    launch.takes_brief_warmups = family.takes_brief_warmups;
    launch.slice_columns = family.slice_columns(call.shape);
    launch.deterministic = plan.deterministic;
    launch.defers = plan.defers;
    launch.decodes = plan.decodes;
    launch.fuses_conv = fuses_conv(call, plan);
    launch.head_group = head_group_for(call.shape);
    launch.workers = workers_for(gpu, launch, plan);
    size_t bytes = plan.context_parallel ? lay_out(launch, workspace) : 0;
    if (call.shape.conv_width > 0)
        for (const op_input input : {OP_Q, OP_K, OP_V})
            launch.first_channels[input] = op_conv_offset(&call.shape, &call.options, input);
    if (call.shape.conv_width > 0 && !launch.fuses_conv) {
        launch.convolved = reinterpret_cast<void *>(uintptr_t(workspace) + bytes);
        bytes +=
            size_t(call.tokens) * call.shape.conv_channels * element_bytes(call.inputs[OP_Q].dtype);
    }
    if (workspace_bytes)
        *workspace_bytes = bytes;
    return launch;
}

} // namespace recurd

recurd_status gpu_plan(const device *device, const advance *given, advance_choice choice,
                       struct advance_plan *plan, error *error)
{
    using namespace recurd;
    const gpu_device &gpu = *reinterpret_cast<const gpu_device *>(device);
    const Call call(*given);
    if ((int64_t(chunks_in(call.tokens)) + 2 * int64_t(call.sequences)) * call.shape.value_heads >
            MOST_CHUNKS ||
        int64_t(call.tokens) * call.options.householders > MOST_ROWS)
        return error_set(error, RECURD_UNSUPPORTED,
                         "%d sequences, %d tokens and %d heads are too many for one launch",
                         call.sequences, call.tokens, call.shape.value_heads);
    plan->kernel = choice.kernel;
    if (choice.kernel == ADVANCE_KERNEL_AUTO) {
        plan->kernel = fastest_kernel(gpu, call, choice);
        if (plan->kernel != ADVANCE_KERNEL_RECURRENT && sets_short_apart(gpu, call, choice))
            plan->recurrent_below = shortest_chunked(choice);
    } else if (const char *cause = objection(gpu, call, choice.kernel)) {
        return error_set(error, RECURD_UNSUPPORTED, "the %s kernel cannot run this: %s",
                         advance_kernel_name(choice.kernel), cause);
    }
    if (choice.deterministic && choice.kernel == ADVANCE_KERNEL_AUTO &&
        plan->kernel == ADVANCE_KERNEL_PORTABLE && !hopper_shape_objection(gpu, call))
        return error_set(error, RECURD_UNSUPPORTED,
                         "a deterministic advance cannot change kernels, and the hopper kernel "
                         "cannot run this: %s",
                         hopper_objection(gpu, call));
    const bool is_short = call.kept || call.speculation != ADVANCE_CERTAIN;
    if (is_short && choice.split == ADVANCE_SPLIT_ON)
        return error_set(error, RECURD_UNSUPPORTED, "a %s cannot be context parallel",
                         call.kept ? "commit" : "speculative advance");
    plan->context_parallel = choice.split == ADVANCE_SPLIT_ON ||
                             (choice.split == ADVANCE_SPLIT_AUTO && !choice.deterministic &&
                              !is_short && may_gain_from_cuts(gpu, call, *plan));
    choose_step_form(gpu, call, choice, *plan);
    if (call.speculation == ADVANCE_PENDING_IN_RING && call.tokens > 0 && !plan->defers)
        return error_set(error, RECURD_UNSUPPORTED,
                         "a draft in rings needs each token of q, k and v aligned to 4 elements");
    prepare_launch(gpu, call, *plan, nullptr, &plan->workspace_bytes);
    return RECURD_OK;
}
