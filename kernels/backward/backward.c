#include "kernels/backward/backward.h"

#include "kernels/backend.h"
#include "kernels/backward/call.h"

/* The advance whose output, times the slope of silu(z), gives z's gradient. */
static struct advance without_z(const struct backward *backward)
{
    struct advance advance = backward->forward;
    advance.inputs[OP_Z] = (struct advance_tensor){0};
    advance.output = backward->d_inputs[OP_Z];
    advance.states.final = NULL;
    return advance;
}

static recurd_status check_forward(const struct advance *forward, struct error *error)
{
    const struct op_shape *shape = &forward->shape;
    const struct advance_states *states = &forward->states;
    if (shape->conv_width || shape->spare_bytes)
        return error_set(error, RECURD_UNSUPPORTED,
                         "a layer with a convolution or spare bytes has no backward pass");
    if (shape->state_type != RECURD_F32 || states->slots || states->slot_offsets ||
        states->has_null_slot || states->has_initial || states->ring || states->accepted ||
        states->slot_bytes != (int64_t)op_layout(shape).state.bytes || forward->speculation ||
        forward->kept || forward->chunk_states || forward->checkpoint_tokens)
        return error_set(error, RECURD_UNSUPPORTED,
                         "a backward pass takes one dense fp32 state for each sequence, and no "
                         "pool, draft, checkpoint or chunk states");
    if (((int64_t)forward->tokens + forward->sequences) * shape->value_heads * MAX_KEY_TENSORS >
        INT32_MAX)
        return error_set(error, RECURD_TOO_LARGE,
                         "%d tokens of %d heads are too many for one backward pass",
                         forward->tokens, shape->value_heads);
    return RECURD_OK;
}

/* Until they are given, the gradients are taken to be present, and aligned as they must be. */
static struct backward with_any_gradients(struct backward backward)
{
    void *aligned = backward_carve(&(struct carver){0}, 0);
    backward.d_output = aligned;
    for (int input = 0; input < OP_INPUT_COUNT; input++)
        backward.d_inputs[input] = aligned;
    return backward;
}

recurd_status backward_plan(const struct device *device, const struct backward *backward,
                            struct advance_choice choice, struct backward_plan *plan,
                            struct error *error)
{
    const struct backward any = with_any_gradients(*backward);
    const struct advance ungated = without_z(&any);
    *plan =
        (struct backward_plan){.own.split = choice.deterministic ? ADVANCE_SPLIT_OFF : choice.split,
                               .segments = 1,
                               .summed_heads = 1};
    const bool on_cpu = device->info.kind == DEVICE_CPU;
    /* Planning the advance checks its description and the choice. Only Hopper's limits differ. */
    struct advance_choice for_advance = choice;
    if (choice.kernel == ADVANCE_KERNEL_HOPPER && !on_cpu)
        for_advance.kernel = ADVANCE_KERNEL_AUTO;
    if (check_forward(&any.forward, error) ||
        advance_plan(device, &ungated, for_advance, &plan->ungated, error))
        return error->status;
    if (on_cpu) {
        plan->own.kernel = ADVANCE_KERNEL_CPU;
        plan->own.workspace_bytes = cpu_backward_workspace_bytes(&any, plan);
    }
#ifdef RECURD_WITH_CUDA
    if (!on_cpu && gpu_backward_plan(device, &any, choice.kernel, plan, error))
        return error->status;
#else
    if (!on_cpu)
        return error_set(error, RECURD_UNSUPPORTED,
                         "this build has no backward pass on a GPU; run deploy/build, or configure "
                         "with -DRECURD_GPU_GRADIENTS=ON");
#endif
    if (any.forward.inputs[OP_Z].data && plan->ungated.workspace_bytes > plan->own.workspace_bytes)
        plan->own.workspace_bytes = plan->ungated.workspace_bytes;
    return RECURD_OK;
}

recurd_status backward_launch(struct device_stream *stream, const struct backward *backward,
                              const struct backward_plan *plan, void *workspace,
                              struct error *error)
{
    const struct advance ungated = without_z(backward);
    if (backward->forward.inputs[OP_Z].data &&
        advance_launch(stream, &ungated, &plan->ungated, workspace, error))
        return error->status;
#ifdef RECURD_WITH_CUDA
    if (stream->device->info.kind == DEVICE_CUDA) {
        BACKEND_ENTER(stream->device);
        (void)backend;
        return gpu_backward(stream, backward, plan, workspace, error);
    }
#endif
    return cpu_backward(stream, backward, plan, workspace, error);
}
