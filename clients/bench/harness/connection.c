#include "clients/bench/harness/connection.h"

#include "clients/bench/harness/program.h"
#include "protocol/base/size.h"

#include <stdlib.h>
#include <string.h>

enum {
    ALIGNMENT = 256
};

static size_t list_bytes(const struct connection *connection)
{
    return (2 * (size_t)connection->sequence_count + 1) * sizeof *connection->lists;
}

static recurd_status open_queue(struct connection *connection, const char *device,
                                struct error *error)
{
    if (session_open_device(connection->session, device, error))
        return error->status;
    return queue_open(&connection->queue, connection->session->device, error);
}

static recurd_status allocate(struct connection *connection, size_t bytes, struct error *error)
{
    const enum path path = connection->path;
    if (path == PATH_INLINE) {
        connection->outputs = malloc(bytes);
        return connection->outputs ? RECURD_OK
                                   : error_set(error, RECURD_NO_MEMORY, "no memory for outputs");
    }
    if (path == PATH_SHARED || path == PATH_SHARED_DEVICE) {
        const recurd_memory kind = path == PATH_SHARED ? RECURD_MEMORY_HOST : RECURD_MEMORY_DEVICE;
        if (check_call(recurd_buffer_create(connection->client, kind, bytes, &connection->buffer),
                       error))
            return error->status;
        connection->outputs = recurd_buffer_data(connection->buffer);
        return path == PATH_SHARED
                   ? RECURD_OK
                   : open_queue(connection, recurd_buffer_device(connection->buffer), error);
    }
    const char *device = connection->session->daemon.device;
    if (path == PATH_ATTACHED) {
        if (check_call(recurd_attach(connection->model, NULL, &connection->attachment), error))
            return error->status;
        device = recurd_attachment_device(connection->attachment);
    }
    if (open_queue(connection, device, error))
        return error->status;
    if (path == PATH_ATTACHED)
        connection->device_lists = queue_alloc(&connection->queue, NULL, list_bytes(connection));
    connection->outputs = queue_alloc(&connection->queue, NULL, bytes);
    return connection_wait(connection, error);
}

static void copy(struct connection *connection, void *to, const void *from, size_t bytes)
{
    if (connection->queue.stream)
        queue_copy(&connection->queue, to, from, bytes);
    else
        memcpy(to, from, bytes);
}

/* Inline requests are made straight from the session's inputs. The other paths need a copy. */
static recurd_status place_tensors(struct connection *connection, struct error *error)
{
    const struct inputs *inputs = &connection->session->inputs;
    const size_t tokens = connection->max_tokens;
    const size_t rows = connection->path == PATH_INLINE ? 0 : tokens + INPUTS_STARTS;
    connection->output_stride = size_round_up(tokens * inputs->output_row_bytes, ALIGNMENT);
    size_t bytes = connection->output_count * connection->output_stride;
    size_t offsets[OP_INPUT_COUNT];
    for (int input = 0; input < OP_INPUT_COUNT; input++) {
        offsets[input] = bytes;
        bytes += size_round_up(rows * inputs_row_bytes(inputs, input), ALIGNMENT);
    }
    if (allocate(connection, bytes, error))
        return error->status;
    for (int input = 0; input < OP_INPUT_COUNT; input++) {
        const char *original = inputs->advance.inputs[input].data;
        const size_t copied = rows * inputs_row_bytes(inputs, input);
        connection->inputs[input] = copied ? connection->outputs + offsets[input] : original;
        if (copied)
            copy(connection, connection->outputs + offsets[input], original, copied);
    }
    return connection_wait(connection, error);
}

recurd_status connection_open(struct connection *connection, const char *url, struct error *error)
{
    connection->sequences = program_alloc(connection->sequence_count, sizeof(recurd_sequence *));
    connection->slots = program_alloc(connection->sequence_count, sizeof *connection->slots);
    connection->lists = program_alloc(1, list_bytes(connection));
    const recurd_connect_options options =
        RECURD_INIT(recurd_connect_options, .deadline_ms = connection->deadline_ms);
    const char *model = connection->session->name;
    if (check_call(recurd_connect(url, &options, &connection->client), error) ||
        check_call(recurd_find_model(connection->client, model, &connection->model), error))
        return error->status;
    return place_tensors(connection, error);
}

void connection_close(struct connection *connection)
{
    const struct device_stream *stream = connection->queue.stream;
    connection_release(connection);
    if (connection->attachment)
        recurd_detach(connection->attachment, stream ? stream->native : NULL);
    queue_close(&connection->queue);
    if (connection->buffer)
        recurd_buffer_free(connection->buffer);
    if (connection->path == PATH_INLINE)
        free(connection->outputs);
    recurd_model_release(connection->model);
    recurd_close(connection->client);
    free(connection->sequences);
    free(connection->slots);
    free(connection->lists);
}

recurd_status connection_lease(struct connection *connection, int32_t index, struct error *error)
{
    if (!connection->attachment)
        return RECURD_OK;
    return check_call(recurd_lease(connection->attachment, connection->sequences[index],
                                   &connection->slots[index]),
                      error);
}

/* A failure does not keep the later leases from being ended. */
recurd_status connection_end_leases(struct connection *connection, struct error *error)
{
    recurd_status status = RECURD_OK;
    for (int32_t i = 0; connection->attachment && i < connection->sequence_count; i++) {
        if (!connection->sequences[i])
            continue;
        const recurd_status ended = recurd_end_lease(
            connection->attachment, connection->sequences[i], connection->queue.stream->native);
        status = status ? status : check_call(ended, error);
    }
    return status;
}

void connection_release(struct connection *connection)
{
    for (int32_t i = 0; connection->sequences && i < connection->sequence_count; i++) {
        recurd_sequence_release(connection->sequences[i]);
        connection->sequences[i] = NULL;
    }
}

/* The lists go to the device only when they change, as in an engine whose batch stays the same. */
static void update_lists(struct connection *connection, int32_t first, int32_t count)
{
    int32_t *ends = connection->lists + 1;
    int32_t *slots = ends + connection->sequence_count;
    bool changed = false;
    for (int32_t i = 0; i < count; i++) {
        changed |= ends[i] != (i + 1) * connection->length;
        changed |= slots[i] != connection->slots[first + i];
        ends[i] = (i + 1) * connection->length;
        slots[i] = connection->slots[first + i];
    }
    if (changed && connection->device_lists)
        copy(connection, connection->device_lists, connection->lists, list_bytes(connection));
}

void connection_select(struct connection *connection, int32_t first, int32_t count, int32_t length,
                       int32_t row)
{
    const struct inputs *inputs = &connection->session->inputs;
    size_t input_count = 0;
    for (int input = 0; input < OP_INPUT_COUNT; input++) {
        const size_t row_bytes = inputs_row_bytes(inputs, input);
        if (row_bytes)
            connection->tensors[input_count++] = inputs_tensor(
                inputs, input, connection->inputs[input] + row * row_bytes, count * length);
    }
    connection->length = length;
    update_lists(connection, first, count);
    connection->request = RECURD_INIT(
        recurd_advance_args, .sequences = connection->sequences + first, .sequence_count = count,
        .cu_seqlens = connection->lists, .inputs = connection->tensors, .input_count = input_count,
        .options = &inputs_l2norm_option, .option_count = inputs->advance.options.qk_l2norm,
        .output_bytes = inputs->output_row_bytes * count * length,
        .path = connection->buffer ? RECURD_PATH_SHARED : RECURD_PATH_INLINE);
}

recurd_advance_args connection_request(const struct connection *connection, int32_t layer,
                                       int32_t output)
{
    recurd_advance_args request = connection->request;
    request.layer = layer;
    request.output = connection->outputs + output * connection->output_stride;
    return request;
}

recurd_status connection_send(struct connection *connection, int32_t layer, int32_t output,
                              struct error *error)
{
    const recurd_advance_args request = connection_request(connection, layer, output);
    if (!connection->attachment)
        return check_call(recurd_advance(&request), error);
    const recurd_launch_args launch = RECURD_INIT(
        recurd_launch_args, .layer = layer, .cu_seqlens = connection->device_lists,
        .slots = connection->device_lists + connection->sequence_count + 1,
        .sequence_count = request.sequence_count, .shortest = connection->length,
        .longest = connection->length, .inputs = request.inputs, .input_count = request.input_count,
        .options = request.options, .option_count = request.option_count, .output = request.output,
        .output_bytes = request.output_bytes, .stream = connection->queue.stream->native);
    return check_call(recurd_launch(connection->attachment, &launch), error);
}

recurd_status connection_wait(struct connection *connection, struct error *error)
{
    return connection->queue.stream ? queue_wait(&connection->queue, error) : RECURD_OK;
}

recurd_status connection_fetch(struct connection *connection, int32_t output, int32_t sequence,
                               void *to, struct error *error)
{
    const size_t bytes = connection->length * connection->session->inputs.output_row_bytes;
    copy(connection, to,
         connection->outputs + output * connection->output_stride + sequence * bytes, bytes);
    return connection_wait(connection, error);
}
