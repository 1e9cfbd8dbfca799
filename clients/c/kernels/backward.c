/*
 * recurd_ops_backward() reads its advance as recurd_ops_advance() does, plans, checks the
 * gradients' addresses and queues the kernels. A refused call queues nothing.
 */
#include "kernels/backward/backward.h"

#include "clients/c/client.h"
#include "clients/c/kernels/caller_pool.h"
#include "clients/c/kernels/ops.h"
#include "clients/c/sized.h"

struct request {
    recurd_backward_args args;
    recurd_ops_args forward;
    struct launch launch;
    struct backward backward;
    struct backward_plan plan;
};

static recurd_status plan(const recurd_backward_args *given, struct request *request,
                          struct error *error)
{
    struct launch *launch = &request->launch;
    if (sized_read(&request->args, sizeof request->args, given, "recurd_backward_args", error) ||
        ops_read(request->args.forward, &request->forward, launch, error))
        return error->status;
    request->backward = (struct backward){.forward = launch->advance,
                                          .d_output = request->args.output_gradient,
                                          .d_final = request->args.final_state_gradients,
                                          .d_initial = request->args.initial_state_gradients};
    return backward_plan(launch->device, &request->backward, launch->choice, &request->plan, error);
}

static recurd_status check_gradient(const struct launch *launch, const char *name,
                                    const void *address, struct error *error)
{
    if (!address)
        return error_set(error, RECURD_INVALID, "the gradient of %s is missing", name);
    return launch_check_address(launch, "it", address, BACKWARD_ALIGNMENT, error)
               ? error_wrap(error, "the gradient of %s", name)
               : RECURD_OK;
}

static recurd_status read_input_gradient(struct request *request, size_t index, struct error *error)
{
    const struct op_tensor_spec *spec = NULL;
    const char *name = NULL;
    struct tensor input;
    if (sized_read_tensor(request->forward.inputs, index, &name, &input, &(int64_t){0}, error) ||
        op_find_tensor(request->launch.advance.shape.kind, name, &spec, error))
        return error->status;
    if (spec->input == OP_PACKED)
        return error_set(error, RECURD_UNSUPPORTED, "%s has no backward pass; give its three parts",
                         name);
    void *gradient = request->args.input_gradients ? request->args.input_gradients[index] : NULL;
    request->backward.d_inputs[spec->input] = gradient;
    return tensor_elements(&input) ? check_gradient(&request->launch, name, gradient, error)
                                   : RECURD_OK;
}

static recurd_status queue(struct request *request, struct error *error)
{
    const struct backward *backward = &request->backward;
    const recurd_launch_args common = ops_common_part(&request->forward);
    struct launch *launch = &request->launch;
    struct device_stream stream;
    for (size_t i = 0; i < request->forward.input_count; i++)
        if (read_input_gradient(request, i, error))
            return error->status;
    if (!backward->forward.cu_seqlens && backward->forward.sequences > 0)
        return error_set(error, RECURD_INVALID, "cu_seqlens is missing");
    if (!common.workspace && request->plan.own.workspace_bytes > 0)
        return error_set(error, RECURD_INVALID, "the workspace of %zu bytes is missing",
                         request->plan.own.workspace_bytes);
    if ((launch->output_bytes && check_gradient(launch, "the output", backward->d_output, error)) ||
        launch_check_address(launch, "final_state_gradients", backward->d_final, sizeof(float),
                             error) ||
        launch_check_address(launch, "initial_state_gradients", backward->d_initial, sizeof(float),
                             error))
        return error->status;
    launch->plan = request->plan.own;
    launch->output_bytes = 0;
    if (caller_pool_check(launch, &request->forward, error) ||
        launch_ready(launch, &common, &stream, error))
        return error->status;
    return backward_launch(&stream, backward, &request->plan, common.workspace, error);
}

recurd_status recurd_ops_backward_workspace_bytes(const recurd_backward_args *args, size_t *bytes)
{
    struct error error;
    struct request request = {0};
    if (!bytes)
        return client_refuse_null();
    *bytes = 0;
    if (plan(args, &request, &error))
        return client_fail(&error);
    *bytes = request.plan.own.workspace_bytes;
    return RECURD_OK;
}

recurd_status recurd_ops_backward(const recurd_backward_args *args)
{
    struct error error;
    struct request request = {0};
    return plan(args, &request, &error) || queue(&request, &error) ? client_fail(&error)
                                                                   : RECURD_OK;
}
