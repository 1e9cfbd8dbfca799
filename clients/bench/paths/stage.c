#include "clients/bench/paths/stage.h"

#include "kernels/reference/accuracy.h"
#include "kernels/reference/reference.h"
#include "kernels/reference/synth.h"
#include "protocol/base/dtype.h"

#include <stdlib.h>

enum {
    TIMEOUT_MS = 30000
};

recurd_status stage_open(struct stage *stage, const char *url, struct error *error)
{
    visit_begin(stage->name);
    if (visit_check(recurd_connect(url, NULL, &stage->client), error) ||
        visit_define(stage->client, stage->name, &stage->shape, stage->layers, &stage->model,
                     error) ||
        visit_check(recurd_attach(stage->model, NULL, &stage->attachment), error) ||
        device_open(recurd_attachment_device(stage->attachment), &stage->device, error) ||
        device_stream_create(stage->device, &stage->stream, error))
        return error->status;
    return device_event_create(stage->device, &stage->event, error);
}

void stage_close(struct stage *stage)
{
    if (stage->attachment)
        recurd_detach(stage->attachment, stage->stream ? stage->stream->native : NULL);
    if (stage->model) {
        recurd_model_release(stage->model);
        recurd_undefine(stage->client, stage->name);
    }
    recurd_close(stage->client);
    device_event_destroy(stage->event);
    device_stream_destroy(stage->stream);
    device_close(stage->device);
    for (int input = 0; input < STAGE_INPUTS; input++)
        free((void *)stage->inputs[input].data);
}

recurd_status stage_generate(struct stage *stage, int32_t tokens, struct error *error)
{
    const struct synth synth = {.shape = stage->shape,
                                .options = op_default_options(&stage->shape)};
    for (int input = 0; input < STAGE_INPUTS; input++) {
        const recurd_dtype dtype = input <= OP_V ? stage->dtype : RECURD_F32;
        const int64_t width = synth_width(&stage->shape, input);
        void *data = malloc(tokens * width * dtype_bytes(dtype));
        if (!data)
            return error_set(error, RECURD_NO_MEMORY, "no memory for %d tokens", tokens);
        synth_input(&synth, input, dtype, data, tokens, width);
        stage->inputs[input] = (struct advance_tensor){data, dtype, width};
    }
    return RECURD_OK;
}

recurd_status stage_wait(struct stage *stage, struct error *error)
{
    if (device_event_record(stage->event, stage->stream, error))
        return error->status;
    return device_event_wait(stage->event, TIMEOUT_MS, error);
}

recurd_status stage_copy(struct stage *stage, void *to, const void *from, size_t bytes,
                         struct error *error)
{
    if (device_copy(stage->stream, to, from, bytes, error))
        return error->status;
    return stage_wait(stage, error);
}

recurd_status stage_check(const struct stage *stage, int32_t first_token, int32_t tokens,
                          int rounds, const char *outputs, double *relative_error,
                          struct error *error)
{
    const struct op_shape *shape = &stage->shape;
    const int32_t head = shape->value_heads - 1;
    const size_t width = shape->value_dim;
    double *state = calloc((shape->key_dim + (size_t)tokens) * width, sizeof *state);
    if (!state)
        return error_set(error, RECURD_NO_MEMORY, "no memory to check %d tokens", tokens);
    const struct reference_result want = {.heads = &head,
                                          .head_count = 1,
                                          .states = state,
                                          .outputs = state + shape->key_dim * width};
    struct advance advance = {.shape = *shape,
                              .options = op_default_options(shape),
                              .cu_seqlens = (const int32_t[]){0, tokens},
                              .sequences = 1};
    for (int input = 0; input < STAGE_INPUTS; input++) {
        struct advance_tensor *tensor = &advance.inputs[input];
        *tensor = stage->inputs[input];
        tensor->data = (const char *)tensor->data +
                       first_token * tensor->token_stride * dtype_bytes(tensor->dtype);
    }
    for (int round = 0; round < rounds; round++)
        reference_advance(&advance, &want);

    struct accuracy accuracy = {0};
    for (size_t token = 0; token < (size_t)tokens; token++)
        accuracy_add(&accuracy, stage->dtype,
                     outputs +
                         (token * shape->value_heads + head) * width * dtype_bytes(stage->dtype),
                     want.outputs + token * width, width);
    free(state);
    *relative_error = accuracy_error(&accuracy);
    const double bound = accuracy_bounds(stage->dtype, false).output;
    if (!accuracy_within(&accuracy, bound))
        return error_set(error, RECURD_INVALID, "the outputs are off by %.2g, and the bound is %g",
                         *relative_error, bound);
    return RECURD_OK;
}
