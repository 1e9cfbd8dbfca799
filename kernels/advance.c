/* The checks that hold for every back end, so that a kernel may trust the shapes it is given. */
#include "kernels/advance.h"

#include "kernels/backend.h"
#include "protocol/base/dtype.h"

#include <inttypes.h>

static const struct {
    const char *plain;
    const char *context_parallel;
} kernel_names[ADVANCE_KERNEL_COUNT] = {
    [ADVANCE_KERNEL_AUTO] = {"auto", "auto+cp"},
    [ADVANCE_KERNEL_CPU] = {"cpu", "cpu+cp"},
    [ADVANCE_KERNEL_RECURRENT] = {"recurrent", "recurrent+cp"},
    [ADVANCE_KERNEL_PORTABLE] = {"portable", "portable+cp"},
    [ADVANCE_KERNEL_HOPPER] = {"hopper", "hopper+cp"},
};

const char *advance_kernel_name(enum advance_kernel kernel)
{
    return (unsigned)kernel < ADVANCE_KERNEL_COUNT ? kernel_names[kernel].plain : "unknown";
}

const char *advance_plan_name(const struct advance_plan *plan)
{
    if (plan->defers)
        return "recurrent+ring";
    if (plan->context_parallel && (unsigned)plan->kernel < ADVANCE_KERNEL_COUNT)
        return kernel_names[plan->kernel].context_parallel;
    return advance_kernel_name(plan->kernel);
}

void advance_point_at_block(struct advance_states *states, const struct op_shape *shape,
                            void *block)
{
    const struct op_layout layout = op_layout(shape);
    char *base = block;
    states->initial = states->final = base;
    void *window = layout.window.bytes ? base + layout.window.offset : NULL;
    states->windows = (struct advance_windows){window, window, RECURD_F32, shape->conv_channels, 1};
    states->spare = layout.spare.bytes ? base + layout.spare.offset : NULL;
    states->arrivals = layout.arrivals.bytes ? (int32_t *)(base + layout.arrivals.offset) : NULL;
}

void advance_make_draft(struct advance_states *states)
{
    states->final = NULL;
    states->windows.final = NULL;
    states->spare = NULL;
    states->progress = NULL;
}

void advance_unpack(struct advance *advance)
{
    const struct advance_tensor packed = advance->inputs[OP_PACKED];
    if (!packed.data)
        return;
    for (enum op_input input = OP_Q; input <= OP_V; input++) {
        const size_t first = (size_t)op_conv_offset(&advance->shape, &advance->options, input);
        advance->inputs[input] = packed;
        advance->inputs[input].data = (const char *)packed.data + first * dtype_bytes(packed.dtype);
    }
    advance->inputs[OP_PACKED] = (struct advance_tensor){0};
}

static recurd_status check_input(const struct advance *advance, const struct op_tensor_spec *spec,
                                 struct error *error)
{
    const struct op_descriptor *op = op_describe(advance->shape.kind);
    const struct advance_tensor *tensor = &advance->inputs[spec->input];
    const recurd_dtype main_type = advance->inputs[op->tensors[0].input].dtype;
    if (spec->input == OP_PACKED)
        return error_set(error, RECURD_INVALID, "%s has not been unpacked", spec->name);
    if ((unsigned)tensor->dtype > RECURD_BF16)
        return error_set(error, RECURD_INVALID, "%s has the unknown type %d", spec->name,
                         (int)tensor->dtype);
    if (spec->main_type && tensor->dtype != main_type)
        return error_set(error, RECURD_INVALID, "%s is %s, but %s is %s", spec->name,
                         dtype_name(tensor->dtype), op->tensors[0].name, dtype_name(main_type));
    if ((uintptr_t)tensor->data % dtype_bytes(tensor->dtype))
        return error_set(error, RECURD_INVALID, "%s is not aligned to its elements", spec->name);
    if (op_is_parameter(spec) || advance->tokens <= 1)
        return RECURD_OK;
    const struct tensor token = op_expect(spec, &advance->shape, 1);
    if (tensor->token_stride < (int64_t)tensor_elements(&token))
        return error_set(error, RECURD_INVALID,
                         "%s has a token stride of %" PRId64 ", but %zu elements a token",
                         spec->name, tensor->token_stride, tensor_elements(&token));
    return RECURD_OK;
}

/* What a plan depends on. */
static recurd_status check_description(const struct advance *advance, struct error *error)
{
    if ((unsigned)advance->shape.kind >= OP_KIND_COUNT)
        return error_set(error, RECURD_INVALID, "unknown operator %d", (int)advance->shape.kind);
    if (op_check_kernel_shape(&advance->shape, error))
        return error->status;
    if (advance->sequences < 0 || advance->tokens < 0)
        return error_set(error, RECURD_INVALID, "an advance cannot have %d sequences and %d tokens",
                         advance->sequences, advance->tokens);
    if (advance->shortest < 0 || advance->shortest > advance->longest)
        return error_set(error, RECURD_INVALID, "sequences cannot be from %d to %d tokens long",
                         advance->shortest, advance->longest);
    if (advance->kept && advance->longest > ADVANCE_MAX_DRAFT)
        return error_set(error, RECURD_INVALID, "a draft has at most %d tokens, not %d",
                         ADVANCE_MAX_DRAFT, advance->longest);
    if (op_check_options(&advance->shape, &advance->options, error))
        return error->status;

    unsigned given = 0;
    for (enum op_input input = 0; input < OP_INPUT_COUNT; input++) {
        if (!advance->inputs[input].data)
            continue;
        const struct op_tensor_spec *spec = op_tensor(advance->shape.kind, input);
        if (!spec)
            return error_set(error, RECURD_INVALID, "%s has no tensor in role %d",
                             op_describe(advance->shape.kind)->name, (int)input);
        if (check_input(advance, spec, error))
            return error->status;
        given |= 1U << input;
    }
    if (advance->tokens == 0)
        return RECURD_OK;
    return op_check_presence(&advance->shape, &advance->options, given, 0, error);
}

static recurd_status check_launch(const struct advance *advance, const struct advance_plan *plan,
                                  const void *workspace, struct error *error)
{
    if (check_description(advance, error))
        return error->status;
    if (advance->sequences == 0)
        return RECURD_OK;
    if (!advance->cu_seqlens && (advance->shortest != 1 || advance->longest != 1))
        return error_set(error, RECURD_INVALID, "cu_seqlens is missing");
    if (!advance->output && !advance->kept && advance->tokens > 0)
        return error_set(error, RECURD_INVALID, "the output is missing");
    if (advance->chunk_states && !advance->first_chunks)
        return error_set(error, RECURD_INVALID, "chunk states need each sequence's first chunk");
    if (advance->checkpoint_tokens && (!advance->checkpoint_slots || !advance->states.final))
        return error_set(error, RECURD_INVALID, "checkpoints need their slots, and a final pool");
    if (!workspace && plan->workspace_bytes > 0)
        return error_set(error, RECURD_INVALID, "the plan needs a workspace of %zu bytes",
                         plan->workspace_bytes);
    return RECURD_OK;
}

static recurd_status check_ring(const struct device *device, const struct advance *advance,
                                struct error *error)
{
    const struct advance_states *states = &advance->states;
    if (!states->ring)
        return RECURD_OK;
    if (advance_caller_ring_bytes(device, &advance->shape) == 0)
        return error_set(error, RECURD_INVALID, "such a layer has no ring on this device");
    if (!states->initial || (states->final && states->final != states->initial))
        return error_set(error, RECURD_INVALID, "an advance with rings must be in place");
    return RECURD_OK;
}

static recurd_status check_speculation(const struct advance *advance, struct error *error)
{
    const struct advance_states *states = &advance->states;
    if (advance->speculation == ADVANCE_CERTAIN)
        return RECURD_OK;
    if (!states->final || states->final != states->initial || advance->kept ||
        advance->chunk_states || advance->checkpoint_tokens)
        return error_set(error, RECURD_INVALID,
                         "a speculative advance must be in place, and leave no checkpoint");
    if (advance->longest > ADVANCE_MAX_DRAFT)
        return error_set(error, RECURD_INVALID, "a draft has at most %d tokens, not %d",
                         ADVANCE_MAX_DRAFT, advance->longest);
    if (advance->speculation == ADVANCE_SLOT_PER_TOKEN) {
        if (states->ring)
            return error_set(error, RECURD_INVALID, "a draft with a slot a token takes no rings");
        if (!states->slots || states->slots_stride < advance->longest)
            return error_set(error, RECURD_INVALID, "a draft of %d tokens needs that many slots",
                             advance->longest);
        return RECURD_OK;
    }
    if (!states->ring)
        return error_set(error, RECURD_INVALID, "a draft needs rings, or a slot for each token");
    if (advance->longest * advance->options.householders > ADVANCE_MAX_PENDING_ROWS)
        return error_set(error, RECURD_INVALID, "a ring holds a draft of at most %d tokens, not %d",
                         ADVANCE_MAX_PENDING_ROWS / advance->options.householders,
                         advance->longest);
    return RECURD_OK;
}

recurd_status advance_plan(const struct device *device, const struct advance *advance,
                           struct advance_choice choice, struct advance_plan *plan,
                           struct error *error)
{
    *plan = (struct advance_plan){.split = choice.split, .deterministic = choice.deterministic};
    if ((unsigned)choice.kernel >= ADVANCE_KERNEL_COUNT ||
        (unsigned)choice.split > ADVANCE_SPLIT_ON)
        return error_set(error, RECURD_INVALID, "unknown kernel %d or split %d", (int)choice.kernel,
                         (int)choice.split);
    if (choice.deterministic && choice.split == ADVANCE_SPLIT_ON)
        return error_set(error, RECURD_INVALID,
                         "a deterministic advance cannot be context parallel");
    if (check_description(advance, error) || check_ring(device, advance, error) ||
        check_speculation(advance, error))
        return error->status;
    BACKEND_ENTER(device);
    return backend->plan(device, advance, choice, plan, error);
}

recurd_status advance_launch(struct device_stream *stream, const struct advance *advance,
                             const struct advance_plan *plan, void *workspace, struct error *error)
{
    const recurd_status status = check_launch(advance, plan, workspace, error);
    if (status || advance->sequences == 0)
        return status;
    BACKEND_ENTER(stream->device);
    return backend->launch(stream, advance, plan, workspace, error);
}

recurd_status advance_profile(struct device_stream *stream, const struct advance *advance,
                              const struct advance_plan *plan, void *workspace, int timeout_ms,
                              struct advance_profile *profile, struct error *error)
{
    *profile = (struct advance_profile){0};
    const recurd_status status = check_launch(advance, plan, workspace, error);
    if (status || advance->sequences == 0)
        return status;
    BACKEND_ENTER(stream->device);
    return backend->profile(stream, advance, plan, workspace, timeout_ms, profile, error);
}

size_t advance_caller_ring_bytes(const struct device *device, const struct op_shape *shape)
{
    return device->backend->ring_bytes ? device->backend->ring_bytes(shape) : 0;
}

size_t advance_ring_bytes(const struct device *device, const struct op_shape *shape)
{
    /* With a gate per channel, narrow keys gain only in small heads without a convolution. */
    const bool saves = !op_describe(shape->kind)->channel_gates || shape->key_dim > 64 ||
                       (shape->value_dim <= 64 && shape->conv_width == 0);
    const bool suits = saves && device->info.kind == DEVICE_CUDA && shape->state_type == RECURD_F32;
    return suits ? advance_caller_ring_bytes(device, shape) : 0;
}

recurd_status advance_fold(struct device_stream *stream, const struct op_shape *shape,
                           const struct advance_states *states, int32_t sequences,
                           struct error *error)
{
    const struct advance advance = {.shape = *shape, .states = *states, .sequences = sequences};
    if (!states->ring || sequences == 0)
        return RECURD_OK;
    if (check_ring(stream->device, &advance, error))
        return error->status;
    BACKEND_ENTER(stream->device);
    return backend->fold(stream, &advance, error);
}

recurd_status advance_update_keys(struct device_stream *stream, const struct key_update *update,
                                  struct error *error)
{
    if (update->tokens == 0 || update->channels == 0)
        return RECURD_OK;
    BACKEND_ENTER(stream->device);
    return backend->update_keys(stream, update, error);
}
