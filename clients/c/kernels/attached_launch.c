/*
 * recurd_launch() plans one layer's kernels and queues them on the caller's stream, against the
 * daemon's pool. It sends nothing. A wrong argument is refused, and nothing is queued.
 */
#include "clients/c/kernels/attachment.h"
#include "clients/c/kernels/devices.h"
#include "clients/c/kernels/launch.h"
#include "kernels/choice.h"

#include <string.h>

static recurd_status bound_draft(recurd_launch_args *args, struct error *error)
{
    if (args->draft && args->kept)
        return error_set(error, RECURD_INVALID, "a launch is a draft or its commit, not both");
    if (!args->draft && !args->kept)
        return RECURD_OK;
    if (args->longest > ADVANCE_MAX_DRAFT)
        return error_set(error, RECURD_TOO_LARGE,
                         "a draft has at most %d tokens for each sequence, not %d",
                         ADVANCE_MAX_DRAFT, args->longest);
    args->longest = args->longest ? args->longest : ADVANCE_MAX_DRAFT;
    return RECURD_OK;
}

static recurd_status fill_defaults(const recurd_attachment *attachment, recurd_launch_args *args,
                                   struct error *error)
{
    if (!args->slots && args->sequence_count > 0)
        return error_set(error, RECURD_INVALID, "slots is missing");
    if (!args->workspace) {
        args->workspace = attachment->workspace;
        args->workspace_bytes = attachment->workspace_bytes;
    }
    if (args->cu_seqlens)
        return RECURD_OK;
    if (args->sequence_count > ATTACHMENT_MAX_STEPS)
        return error_set(error, RECURD_TOO_LARGE, "more than %d sequences need cu_seqlens",
                         ATTACHMENT_MAX_STEPS);
    args->cu_seqlens = attachment->steps;
    args->shortest = 1;
    args->longest = 1;
    return RECURD_OK;
}

static recurd_status plan_fastest(const recurd_attachment *attachment, recurd_launch_args *args,
                                  struct launch *launch, struct error *error)
{
    const struct attached_layer *layer = &attachment->layers[args->layer];
    *launch = (struct launch){
        .device = attachment->device,
        .advance = {.shape = layer->shape, .states = layer->states, .kept = args->kept},
        .choice.deterministic = attachment->deterministic};
    if (args->draft)
        advance_make_draft(&launch->advance.states);
    memcpy(launch->advance.inputs, layer->parameters, sizeof layer->parameters);
    if (fill_defaults(attachment, args, error) || bound_draft(args, error) ||
        launch_read(launch, args, error) || launch_plan(launch, error) ||
        choice_check_model(&launch->choice, error))
        return error->status;
    return RECURD_OK;
}

/*
 * Plans again if the fastest plan's workspace is too large: without context parallelism, unless
 * that was forced, and without deferring, since a deferred commit convolves in the workspace.
 */
static recurd_status fit_workspace(struct launch *launch, size_t bytes, struct error *error)
{
    if (launch->plan.workspace_bytes <= bytes || launch->choice.split == ADVANCE_SPLIT_ON)
        return RECURD_OK;
    launch->choice.deterministic |= launch->plan.defers;
    launch->choice.split = ADVANCE_SPLIT_OFF;
    return launch_plan(launch, error);
}

static recurd_status run(const recurd_attachment *attachment, recurd_launch_args *args,
                         struct error *error)
{
    struct launch launch;
    const bool steps = !args->cu_seqlens;
    if (plan_fastest(attachment, args, &launch, error) ||
        fit_workspace(&launch, args->workspace_bytes, error) ||
        launch_check_address(&launch, "slots", args->slots, sizeof *args->slots, error) ||
        launch_check_address(&launch, "kept", args->kept, sizeof *args->kept, error))
        return error->status;
    if (steps && launch.advance.tokens != launch.advance.sequences)
        return error_set(error, RECURD_INVALID,
                         "without cu_seqlens each of the %d sequences has one token, but the "
                         "inputs have %d",
                         launch.advance.sequences, launch.advance.tokens);
    if (args->kept && !args->output)
        launch.output_bytes = 0;
    launch.advance.states.slots = args->slots;
    return launch_queue(&launch, args, error);
}

static recurd_status read_args(const recurd_attachment *attachment, const recurd_launch_args *args,
                               recurd_launch_args *own)
{
    struct error error;
    if (!attachment)
        return client_refuse_null();
    if (devices_check_process(&error) ||
        sized_read(own, sizeof *own, args, "recurd_launch_args", &error) ||
        model_check_index(attachment->model, own->layer, &error))
        return client_fail(&error);
    return RECURD_OK;
}

static recurd_status fail(const recurd_attachment *attachment, size_t layer, struct error *error)
{
    error_wrap(error, "layer %zu of model \"%.128s\"", layer, attachment->model->name);
    return client_fail(error);
}

recurd_status recurd_launch(recurd_attachment *attachment, const recurd_launch_args *args)
{
    struct error error;
    recurd_launch_args own = {0};
    const recurd_status status = read_args(attachment, args, &own);
    if (status)
        return status;
    return run(attachment, &own, &error) ? fail(attachment, own.layer, &error) : RECURD_OK;
}

recurd_status recurd_launch_workspace_bytes(const recurd_attachment *attachment,
                                            const recurd_launch_args *args, size_t *bytes)
{
    struct error error;
    struct launch launch;
    recurd_launch_args own = {0};
    *bytes = 0;
    const recurd_status status = read_args(attachment, args, &own);
    if (status)
        return status;
    if (plan_fastest(attachment, &own, &launch, &error))
        return fail(attachment, own.layer, &error);
    if (launch.plan.workspace_bytes > own.workspace_bytes)
        *bytes = launch.plan.workspace_bytes;
    return RECURD_OK;
}
