/* The checks that hold for every back end, so that a kernel may trust the shapes it is given. */
#include "kernels/advance.h"

#include "kernels/backend.h"
#include "protocol/dtype.h"

#include <inttypes.h>
#include <math.h>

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
    if (plan->context_parallel && (unsigned)plan->kernel < ADVANCE_KERNEL_COUNT)
        return kernel_names[plan->kernel].context_parallel;
    return advance_kernel_name(plan->kernel);
}

/* Each 1 << op_input that an option in force depends on. */
static unsigned needed_by_options(const struct op_descriptor *op, const struct op_options *options)
{
    unsigned inputs = 0;
    for (size_t i = 0; i < op->option_count; i++)
        if (op_option_value(&op->options[i], options) != 0)
            inputs |= op->options[i].needs_inputs;
    return inputs;
}

static recurd_status check_input(const struct advance *advance, const struct op_tensor_spec *spec,
                                 struct error *error)
{
    const struct op_descriptor *op = op_describe(advance->shape.kind);
    const struct advance_tensor *tensor = &advance->inputs[spec->input];
    const recurd_dtype main_type = advance->inputs[op->tensors[0].input].dtype;
    if (!tensor->data) {
        const bool needed =
            spec->required || needed_by_options(op, &advance->options) & 1U << spec->input;
        if (needed && advance->tokens > 0)
            return error_set(error, RECURD_INVALID, "%s is missing", spec->name);
        return RECURD_OK;
    }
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
    if (op_check_shape(&advance->shape, error))
        return error->status;
    if (advance->sequences < 0 || advance->tokens < 0)
        return error_set(error, RECURD_INVALID, "an advance cannot have %d sequences and %d tokens",
                         advance->sequences, advance->tokens);
    if (advance->shortest < 0 || advance->shortest > advance->longest)
        return error_set(error, RECURD_INVALID, "sequences cannot be from %d to %d tokens long",
                         advance->shortest, advance->longest);
    if (!isfinite(advance->options.scale))
        return error_set(error, RECURD_INVALID, "scale is not finite");
    const struct op_descriptor *op = op_describe(advance->shape.kind);
    for (size_t i = 0; i < op->tensor_count; i++)
        if (check_input(advance, &op->tensors[i], error))
            return error->status;
    return RECURD_OK;
}

static recurd_status check_launch(const struct advance *advance, const struct advance_plan *plan,
                                  const void *workspace, struct error *error)
{
    if (check_description(advance, error))
        return error->status;
    if (advance->sequences == 0)
        return RECURD_OK;
    if (!advance->cu_seqlens)
        return error_set(error, RECURD_INVALID, "cu_seqlens is missing");
    if (!advance->output && advance->tokens > 0)
        return error_set(error, RECURD_INVALID, "the output is missing");
    if (advance->chunk_states && !advance->first_chunks)
        return error_set(error, RECURD_INVALID, "chunk states need each sequence's first chunk");
    if (!workspace && plan->workspace_bytes > 0)
        return error_set(error, RECURD_INVALID, "the plan needs a workspace of %zu bytes",
                         plan->workspace_bytes);
    return RECURD_OK;
}

recurd_status advance_plan(const struct device *device, const struct advance *advance,
                           struct advance_choice choice, struct advance_plan *plan,
                           struct error *error)
{
    *plan = (struct advance_plan){.split = choice.split};
    if ((unsigned)choice.kernel >= ADVANCE_KERNEL_COUNT ||
        (unsigned)choice.split > ADVANCE_SPLIT_ON)
        return error_set(error, RECURD_INVALID, "unknown kernel %d or split %d", (int)choice.kernel,
                         (int)choice.split);
    if (choice.deterministic && choice.split == ADVANCE_SPLIT_ON)
        return error_set(error, RECURD_INVALID,
                         "a deterministic advance cannot be context parallel");
    if (check_description(advance, error))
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
