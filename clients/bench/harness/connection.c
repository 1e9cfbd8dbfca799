#include "clients/bench/harness/connection.h"

#include "protocol/base/size.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    ALIGNMENT = 256,
    TIMEOUT_MS = 30000
};

static enum load_path path_of(const struct connection *connection)
{
    return connection->inputs->load->path;
}

static size_t list_bytes(const struct connection *connection)
{
    return (2 * (size_t)connection->sequences + 1) * sizeof *connection->lists;
}

static recurd_status open_stream(struct connection *connection, struct inputs *inputs,
                                 const char *device, struct error *error)
{
    if ((!inputs->device && device_open(device, &inputs->device, error)) ||
        device_stream_create(inputs->device, &connection->stream, error))
        return error->status;
    return device_event_create(inputs->device, &connection->event, error);
}

static recurd_status allocate(struct connection *connection, struct inputs *inputs, size_t bytes,
                              struct error *error)
{
    const enum load_path path = path_of(connection);
    if (path == LOAD_INLINE) {
        connection->memory = malloc(bytes);
        return connection->memory ? RECURD_OK
                                  : error_set(error, RECURD_NO_MEMORY, "no memory for outputs");
    }
    if (path == LOAD_ATTACHED) {
        if (visit_check(recurd_attach(connection->model, NULL, &connection->attachment), error) ||
            open_stream(connection, inputs, recurd_attachment_device(connection->attachment),
                        error) ||
            device_alloc(inputs->device, DEVICE_MEMORY_LOCAL, list_bytes(connection),
                         (void **)&connection->device_lists, error))
            return error->status;
        return device_alloc(inputs->device, DEVICE_MEMORY_LOCAL, bytes,
                            (void **)&connection->memory, error);
    }
    const recurd_memory memory = path == LOAD_SHARED ? RECURD_MEMORY_HOST : RECURD_MEMORY_DEVICE;
    if (visit_check(recurd_buffer_create(connection->client, memory, bytes, &connection->buffer),
                    error))
        return error->status;
    connection->memory = recurd_buffer_data(connection->buffer);
    return path == LOAD_SHARED
               ? RECURD_OK
               : open_stream(connection, inputs, recurd_buffer_device(connection->buffer), error);
}

static recurd_status copy(struct connection *connection, void *to, const void *from, size_t bytes,
                          struct error *error)
{
    if (connection->stream)
        return device_copy(connection->stream, to, from, bytes, error);
    memcpy(to, from, bytes);
    return RECURD_OK;
}

/* Inline requests are made straight from the run's inputs. The other paths need a copy. */
static recurd_status place_tensors(struct connection *connection, struct inputs *inputs,
                                   int32_t tokens, struct error *error)
{
    const size_t rows = path_of(connection) == LOAD_INLINE ? 0 : (size_t)tokens + INPUTS_STARTS;
    const size_t output_bytes = size_round_up(tokens * inputs_output_row_bytes(inputs), ALIGNMENT);
    size_t bytes = output_bytes * (inputs->load->verify ? 2 : 1);
    size_t offsets[OP_INPUT_COUNT];
    for (int input = 0; input < OP_INPUT_COUNT; input++) {
        offsets[input] = bytes;
        bytes += size_round_up(rows * inputs_row_bytes(inputs, input), ALIGNMENT);
    }
    if (allocate(connection, inputs, bytes, error))
        return error->status;
    connection->outputs[0] = connection->memory;
    connection->outputs[1] = connection->memory + output_bytes;
    for (int input = 0; input < OP_INPUT_COUNT; input++) {
        const char *original = inputs->advance.inputs[input].data;
        const size_t copied = rows * inputs_row_bytes(inputs, input);
        connection->bases[input] = copied ? connection->memory + offsets[input] : original;
        if (copied &&
            copy(connection, connection->memory + offsets[input], original, copied, error))
            return error->status;
    }
    return connection_wait(connection, error);
}

recurd_status connection_open(struct connection *connection, struct inputs *inputs, const char *url,
                              int32_t sequences, int32_t tokens, struct error *error)
{
    connection->inputs = inputs;
    connection->sequences = sequences;
    connection->lists = calloc(1, list_bytes(connection));
    if (!connection->lists)
        return error_set(error, RECURD_NO_MEMORY, "no memory for %d sequences", sequences);
    const recurd_connect_options options = RECURD_INIT(
        recurd_connect_options, .deadline_ms = (int64_t)ceil(inputs->load->deadline_s * 1e3));
    if (visit_check(recurd_connect(url, &options, &connection->client), error) ||
        visit_check(recurd_find_model(connection->client, inputs->load->model, &connection->model),
                    error))
        return error->status;
    return place_tensors(connection, inputs, tokens, error);
}

void connection_close(struct connection *connection)
{
    if (connection->attachment)
        recurd_detach(connection->attachment,
                      connection->stream ? connection->stream->native : NULL);
    device_stream_destroy(connection->stream);
    device_event_destroy(connection->event);
    if (connection->buffer) {
        recurd_buffer_free(connection->buffer);
    } else if (connection->device_lists) {
        device_free(connection->inputs->device, DEVICE_MEMORY_LOCAL, connection->memory);
        device_free(connection->inputs->device, DEVICE_MEMORY_LOCAL, connection->device_lists);
    } else {
        free(connection->memory);
    }
    if (connection->model)
        recurd_model_release(connection->model);
    if (connection->client)
        recurd_close(connection->client);
    free(connection->lists);
}

recurd_status connection_lease(struct connection *connection, recurd_sequence *handle,
                               int32_t *slot, struct error *error)
{
    if (!connection->attachment)
        return RECURD_OK;
    return visit_check(recurd_lease(connection->attachment, handle, slot), error);
}

recurd_status connection_end_lease(struct connection *connection, recurd_sequence *handle,
                                   struct error *error)
{
    if (!connection->attachment)
        return RECURD_OK;
    return visit_check(recurd_end_lease(connection->attachment, handle, connection->stream->native),
                       error);
}

static void set_list(struct connection *connection, int32_t index, int32_t value)
{
    connection->lists_changed |= connection->lists[index] != value;
    connection->lists[index] = value;
}

static recurd_status launch(struct connection *connection, const struct connection_pass *pass,
                            const recurd_advance_args *request, struct error *error)
{
    for (int32_t i = 0; i < pass->count; i++)
        set_list(connection, connection->sequences + 1 + i, pass->slots[i]);
    if (connection->lists_changed && copy(connection, connection->device_lists, connection->lists,
                                          list_bytes(connection), error))
        return error->status;
    connection->lists_changed = false;
    const recurd_launch_args args = RECURD_INIT(
        recurd_launch_args, .layer = request->layer, .cu_seqlens = connection->device_lists,
        .slots = connection->device_lists + connection->sequences + 1,
        .sequence_count = pass->count, .shortest = pass->length, .longest = pass->length,
        .inputs = request->inputs, .input_count = request->input_count, .options = request->options,
        .option_count = request->option_count, .output = request->output,
        .output_bytes = request->output_bytes, .stream = connection->stream->native);
    return visit_check(recurd_launch(connection->attachment, &args), error);
}

recurd_status connection_send(struct connection *connection, const struct connection_pass *pass,
                              int32_t layer, int32_t row, bool keep_outputs, struct error *error)
{
    const struct inputs *inputs = connection->inputs;
    const int32_t tokens = pass->count * pass->length;
    for (int32_t i = 1; i <= pass->count; i++)
        set_list(connection, i, i * pass->length);
    recurd_tensor tensors[OP_INPUT_COUNT];
    const recurd_advance_args args = RECURD_INIT(
        recurd_advance_args, .layer = layer, .sequences = pass->handles,
        .sequence_count = pass->count, .cu_seqlens = connection->lists, .inputs = tensors,
        .input_count = inputs_describe(inputs, connection->bases, row, tokens, tensors),
        .options = inputs->options, .option_count = inputs->option_count,
        .output = connection->outputs[keep_outputs],
        .output_bytes = tokens * inputs_output_row_bytes(inputs),
        .path = connection->buffer ? RECURD_PATH_SHARED : RECURD_PATH_INLINE);
    return connection->attachment ? launch(connection, pass, &args, error)
                                  : visit_check(recurd_advance(&args), error);
}

recurd_status connection_wait(struct connection *connection, struct error *error)
{
    if (!connection->stream)
        return RECURD_OK;
    if (device_event_record(connection->event, connection->stream, error))
        return error->status;
    return device_event_wait(connection->event, TIMEOUT_MS, error);
}

recurd_status connection_fetch(struct connection *connection, void *to, size_t bytes,
                               struct error *error)
{
    if (copy(connection, to, connection->outputs[1], bytes, error))
        return error->status;
    return connection_wait(connection, error);
}
