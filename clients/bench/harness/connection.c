#include "clients/bench/harness/connection.h"

#include "protocol/base/size.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    ALIGNMENT = 256,
    TIMEOUT_MS = 30000
};

static enum load_path path_of(const struct conduit *conduit)
{
    return conduit->inputs->load->path;
}

static size_t list_bytes(const struct conduit *conduit)
{
    return (2 * (size_t)conduit->sequences + 1) * sizeof *conduit->lists;
}

static recurd_status open_stream(struct conduit *conduit, struct inputs *inputs, const char *device,
                                 struct error *error)
{
    if ((!inputs->device && device_open(device, &inputs->device, error)) ||
        device_stream_create(inputs->device, &conduit->stream, error))
        return error->status;
    return device_event_create(inputs->device, &conduit->event, error);
}

static recurd_status allocate(struct conduit *conduit, struct inputs *inputs, size_t bytes,
                              struct error *error)
{
    const enum load_path path = path_of(conduit);
    if (path == LOAD_INLINE) {
        conduit->memory = malloc(bytes);
        return conduit->memory ? RECURD_OK
                               : error_set(error, RECURD_NO_MEMORY, "no memory for outputs");
    }
    if (path == LOAD_ATTACHED) {
        if (visit_check(recurd_attach(conduit->model, NULL, &conduit->attachment), error) ||
            open_stream(conduit, inputs, recurd_attachment_device(conduit->attachment), error) ||
            device_alloc(inputs->device, DEVICE_MEMORY_LOCAL, list_bytes(conduit),
                         (void **)&conduit->device_lists, error))
            return error->status;
        return device_alloc(inputs->device, DEVICE_MEMORY_LOCAL, bytes, (void **)&conduit->memory,
                            error);
    }
    const recurd_memory memory = path == LOAD_SHARED ? RECURD_MEMORY_HOST : RECURD_MEMORY_DEVICE;
    if (visit_check(recurd_buffer_create(conduit->client, memory, bytes, &conduit->buffer), error))
        return error->status;
    conduit->memory = recurd_buffer_data(conduit->buffer);
    return path == LOAD_SHARED
               ? RECURD_OK
               : open_stream(conduit, inputs, recurd_buffer_device(conduit->buffer), error);
}

static recurd_status copy(struct conduit *conduit, void *to, const void *from, size_t bytes,
                          struct error *error)
{
    if (conduit->stream)
        return device_copy(conduit->stream, to, from, bytes, error);
    memcpy(to, from, bytes);
    return RECURD_OK;
}

/* Inline requests are made straight from the run's inputs. The other paths need a copy. */
static recurd_status place_tensors(struct conduit *conduit, struct inputs *inputs, int32_t tokens,
                                   struct error *error)
{
    const size_t rows = path_of(conduit) == LOAD_INLINE ? 0 : (size_t)tokens + INPUTS_STARTS;
    const size_t output_bytes = size_round_up(tokens * inputs_output_row_bytes(inputs), ALIGNMENT);
    size_t bytes = output_bytes * (inputs->load->verify ? 2 : 1);
    size_t offsets[OP_INPUT_COUNT];
    for (int input = 0; input < OP_INPUT_COUNT; input++) {
        offsets[input] = bytes;
        bytes += size_round_up(rows * inputs_row_bytes(inputs, input), ALIGNMENT);
    }
    if (allocate(conduit, inputs, bytes, error))
        return error->status;
    conduit->outputs[0] = conduit->memory;
    conduit->outputs[1] = conduit->memory + output_bytes;
    for (int input = 0; input < OP_INPUT_COUNT; input++) {
        const char *original = inputs->advance.inputs[input].data;
        const size_t copied = rows * inputs_row_bytes(inputs, input);
        conduit->bases[input] = copied ? conduit->memory + offsets[input] : original;
        if (copied && copy(conduit, conduit->memory + offsets[input], original, copied, error))
            return error->status;
    }
    return conduit_wait(conduit, error);
}

recurd_status conduit_open(struct conduit *conduit, struct inputs *inputs, const char *url,
                           int32_t sequences, int32_t tokens, struct error *error)
{
    conduit->inputs = inputs;
    conduit->sequences = sequences;
    conduit->lists = calloc(1, list_bytes(conduit));
    if (!conduit->lists)
        return error_set(error, RECURD_NO_MEMORY, "no memory for %d sequences", sequences);
    const recurd_connect_options options = RECURD_INIT(
        recurd_connect_options, .deadline_ms = (int64_t)ceil(inputs->load->deadline_s * 1e3));
    if (visit_check(recurd_connect(url, &options, &conduit->client), error) ||
        visit_check(recurd_find_model(conduit->client, inputs->load->model, &conduit->model),
                    error))
        return error->status;
    return place_tensors(conduit, inputs, tokens, error);
}

void conduit_close(struct conduit *conduit)
{
    if (conduit->attachment)
        recurd_detach(conduit->attachment, conduit->stream ? conduit->stream->native : NULL);
    device_stream_destroy(conduit->stream);
    device_event_destroy(conduit->event);
    if (conduit->buffer) {
        recurd_buffer_free(conduit->buffer);
    } else if (conduit->device_lists) {
        device_free(conduit->inputs->device, DEVICE_MEMORY_LOCAL, conduit->memory);
        device_free(conduit->inputs->device, DEVICE_MEMORY_LOCAL, conduit->device_lists);
    } else {
        free(conduit->memory);
    }
    if (conduit->model)
        recurd_model_release(conduit->model);
    if (conduit->client)
        recurd_close(conduit->client);
    free(conduit->lists);
}

recurd_status conduit_lease(struct conduit *conduit, recurd_sequence *handle, int32_t *slot,
                            struct error *error)
{
    if (!conduit->attachment)
        return RECURD_OK;
    return visit_check(recurd_lease(conduit->attachment, handle, slot), error);
}

recurd_status conduit_end_lease(struct conduit *conduit, recurd_sequence *handle,
                                struct error *error)
{
    if (!conduit->attachment)
        return RECURD_OK;
    return visit_check(recurd_end_lease(conduit->attachment, handle, conduit->stream->native),
                       error);
}

static void set_list(struct conduit *conduit, int32_t index, int32_t value)
{
    conduit->lists_changed |= conduit->lists[index] != value;
    conduit->lists[index] = value;
}

static recurd_status launch(struct conduit *conduit, const struct conduit_pass *pass,
                            const recurd_advance_args *request, struct error *error)
{
    for (int32_t i = 0; i < pass->count; i++)
        set_list(conduit, conduit->sequences + 1 + i, pass->slots[i]);
    if (conduit->lists_changed &&
        copy(conduit, conduit->device_lists, conduit->lists, list_bytes(conduit), error))
        return error->status;
    conduit->lists_changed = false;
    const recurd_launch_args args = RECURD_INIT(
        recurd_launch_args, .layer = request->layer, .cu_seqlens = conduit->device_lists,
        .slots = conduit->device_lists + conduit->sequences + 1, .sequence_count = pass->count,
        .shortest = pass->length, .longest = pass->length, .inputs = request->inputs,
        .input_count = request->input_count, .options = request->options,
        .option_count = request->option_count, .output = request->output,
        .output_bytes = request->output_bytes, .stream = conduit->stream->native);
    return visit_check(recurd_launch(conduit->attachment, &args), error);
}

recurd_status conduit_send(struct conduit *conduit, const struct conduit_pass *pass, int32_t layer,
                           int32_t row, bool keep_outputs, struct error *error)
{
    const struct inputs *inputs = conduit->inputs;
    const int32_t tokens = pass->count * pass->length;
    for (int32_t i = 1; i <= pass->count; i++)
        set_list(conduit, i, i * pass->length);
    recurd_tensor tensors[OP_INPUT_COUNT];
    const recurd_advance_args args =
        RECURD_INIT(recurd_advance_args, .layer = layer, .sequences = pass->handles,
                    .sequence_count = pass->count, .cu_seqlens = conduit->lists, .inputs = tensors,
                    .input_count = inputs_describe(inputs, conduit->bases, row, tokens, tensors),
                    .options = inputs->options, .option_count = inputs->option_count,
                    .output = conduit->outputs[keep_outputs],
                    .output_bytes = tokens * inputs_output_row_bytes(inputs),
                    .path = conduit->buffer ? RECURD_PATH_SHARED : RECURD_PATH_INLINE);
    return conduit->attachment ? launch(conduit, pass, &args, error)
                               : visit_check(recurd_advance(&args), error);
}

recurd_status conduit_wait(struct conduit *conduit, struct error *error)
{
    if (!conduit->stream)
        return RECURD_OK;
    if (device_event_record(conduit->event, conduit->stream, error))
        return error->status;
    return device_event_wait(conduit->event, TIMEOUT_MS, error);
}

recurd_status conduit_fetch(struct conduit *conduit, void *to, size_t bytes, struct error *error)
{
    if (copy(conduit, to, conduit->outputs[1], bytes, error))
        return error->status;
    return conduit_wait(conduit, error);
}
