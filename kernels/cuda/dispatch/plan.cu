// Choosing a kernel and a split, and all that follows from the choice: workers, head groups,
// workspace.
#include "kernels/cuda/context_parallel/partition.cuh"
#include "kernels/cuda/primitives/kernels.cuh"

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

// Those that are stored of M.
int transition_columns(const Launch &launch)
{
    return launch.diagonal ? 1 : launch.call.shape.key_dim;
}

size_t bytes_per_worker(const Launch &launch)
{
    const op_shape &shape = launch.call.shape;
    return sizeof(float) * (3 * size_t(matrix_stride(shape.key_dim, shape.value_dim)) +
                            matrix_stride(shape.key_dim, transition_columns(launch)));
}

int workers_for(const gpu_device &gpu, const Launch &launch, const struct advance_plan &plan)
{
    const advance &call = launch.call;
    const int64_t limit =
        plan.context_parallel
            ? std::min<int64_t>(MAX_WORKERS, MAX_WORKSPACE_BYTES / bytes_per_worker(launch))
            : int64_t(call.sequences) * call.shape.value_heads;
    const Family &family = family_of(plan.kernel, call.shape);
    const int workers = int(std::min<int64_t>(family.workers(gpu, launch), limit));
    return std::max(workers / launch.head_group, 1) * launch.head_group;
}

size_t lay_out(Launch &launch, void *memory)
{
    const op_shape &shape = launch.call.shape;
    const uintptr_t base = reinterpret_cast<uintptr_t>(memory);
    size_t used = divide_up<size_t>(sizeof(Agenda), 256) * 256;
    const auto take = [&](int columns) {
        const Matrices matrices{reinterpret_cast<float *>(base + used),
                                matrix_stride(shape.key_dim, columns)};
        used += sizeof(float) * matrices.stride * launch.workers;
        return matrices;
    };
    launch.workspace = {static_cast<Agenda *>(memory), take(shape.value_dim), take(shape.value_dim),
                        take(transition_columns(launch)), take(shape.value_dim)};
    return used;
}

// The device decides again from the true lengths, so where they are unknown this errs towards yes.
bool may_gain_from_cuts(const gpu_device &gpu, const advance &call, struct advance_plan plan)
{
    plan.context_parallel = true;
    const Launch launch = prepare_launch(gpu, call, plan, nullptr);
    const int longest = chunks_in(call.longest) + RUN_COST;
    const int per_team = call.shortest == call.longest
                             ? call.sequences * longest
                             : std::max(chunks_in(call.tokens) + RUN_COST, longest);
    return cutting_pays(per_team * (call.shape.value_heads / launch.head_group), longest,
                        launch.workers / launch.head_group, launch.stages_cost);
}

// Only a step whose rows are staged at once: every block would repeat the work on q and k. A
// deferred commit has few blocks.
bool fuses_conv(const advance &call, const struct advance_plan &plan)
{
    const bool shares_window = call.shape.conv_width > 0 && call.states.windows.final;
    return plan.kernel == ADVANCE_KERNEL_RECURRENT && !plan.context_parallel &&
           !(plan.defers && call.kept) && most_rows(call) <= most_staged_rows(call.shape.key_dim) &&
           (call.states.arrivals || !shares_window);
}

bool can_defer(const advance &call, const struct advance_plan &plan)
{
    return call.states.ring && plan.kernel == ADVANCE_KERNEL_RECURRENT && !plan.context_parallel &&
           !call.chunk_states && most_rows(call) <= MOST_DEFERRED_ROWS;
}

const char *objection(const gpu_device &gpu, advance call, advance_kernel kernel)
{
    use_convolved(call, nullptr);
    if (kernel == ADVANCE_KERNEL_CPU)
        return "the device is a GPU";
    if (kernel != ADVANCE_KERNEL_RECURRENT && call.kept)
        return "it cannot commit a draft";
    if (kernel != ADVANCE_KERNEL_RECURRENT && call.inputs[OP_Q].dtype == RECURD_F32)
        return "it takes fp16 or bf16, not fp32";
    return kernel == ADVANCE_KERNEL_HOPPER ? hopper_objection(gpu, call) : nullptr;
}

advance_kernel fastest_kernel(const gpu_device &gpu, const advance &call, advance_choice choice)
{
    if (call.longest >= shortest_chunked(choice))
        for (const advance_kernel kernel : {ADVANCE_KERNEL_HOPPER, ADVANCE_KERNEL_PORTABLE})
            if (!objection(gpu, call, kernel))
                return kernel;
    return ADVANCE_KERNEL_RECURRENT;
}

} // namespace

const Family &family_of(advance_kernel kernel, const op_shape &shape)
{
    if (kernel == ADVANCE_KERNEL_RECURRENT)
        return RECURRENT;
    if (kernel == ADVANCE_KERNEL_HOPPER)
        return has_delta_key(shape.kind) ? HOPPER_DELTA : HOPPER_ADDITIVE;
    return is_plain_delta_rule(shape) ? PORTABLE : BLOCKWISE;
}

Launch prepare_launch(const gpu_device &gpu, const advance &call, const struct advance_plan &plan,
                      void *workspace, size_t *workspace_bytes)
{
    Launch launch = Launch::of(call);
    launch.pass = Pass::OUTPUTS;
    launch.split = plan.context_parallel ? plan.split : ADVANCE_SPLIT_OFF;
    launch.warms_up = plan.kernel != ADVANCE_KERNEL_RECURRENT;
    launch.short_below = plan.recurrent_below;
    const Family &family = family_of(plan.kernel, call.shape);
    launch.diagonal = &family != &RECURRENT && !has_delta_key(call.shape.kind);
    launch.stages_cost = family.stages_cost;
    launch.slice_columns = &family == &BLOCKWISE ? blockwise_slice_columns(call.shape) : SLICE;
    launch.defers = plan.defers;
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

recurd_status gpu_plan(const device *device, const advance *call, advance_choice choice,
                       struct advance_plan *plan, error *error)
{
    using namespace recurd;
    const gpu_device &gpu = *reinterpret_cast<const gpu_device *>(device);
    if ((int64_t(chunks_in(call->tokens)) + 2 * int64_t(call->sequences)) *
                call->shape.value_heads >
            MOST_CHUNKS ||
        int64_t(call->tokens) * call->options.householders > MOST_ROWS)
        return error_set(error, RECURD_UNSUPPORTED,
                         "%d sequences, %d tokens and %d heads are too many for one launch",
                         call->sequences, call->tokens, call->shape.value_heads);
    plan->kernel = choice.kernel;
    if (choice.kernel == ADVANCE_KERNEL_AUTO) {
        plan->kernel = fastest_kernel(gpu, *call, choice);
        if (plan->kernel != ADVANCE_KERNEL_RECURRENT && call->shortest < shortest_chunked(choice))
            plan->recurrent_below = shortest_chunked(choice);
    } else if (const char *cause = objection(gpu, *call, choice.kernel)) {
        return error_set(error, RECURD_UNSUPPORTED, "the %s kernel cannot run this: %s",
                         advance_kernel_name(choice.kernel), cause);
    }
    if (choice.deterministic && choice.kernel == ADVANCE_KERNEL_AUTO &&
        plan->kernel == ADVANCE_KERNEL_PORTABLE && hopper_takes(gpu, call->shape))
        return error_set(error, RECURD_UNSUPPORTED,
                         "a deterministic advance cannot change kernels, and the hopper kernel "
                         "cannot run this: %s",
                         hopper_objection(gpu, *call));
    if (call->kept && choice.split == ADVANCE_SPLIT_ON)
        return error_set(error, RECURD_UNSUPPORTED, "a commit cannot be context parallel");
    plan->context_parallel = choice.split == ADVANCE_SPLIT_ON ||
                             (choice.split == ADVANCE_SPLIT_AUTO && !choice.deterministic &&
                              !call->kept && may_gain_from_cuts(gpu, *call, *plan));
    plan->defers = can_defer(*call, *plan) && !choice.deterministic &&
                   (choice.always_defers || deferring_pays(gpu, *call));
    prepare_launch(gpu, *call, *plan, nullptr, &plan->workspace_bytes);
    return RECURD_OK;
}
