#include "clients/c/kernels/attachment.h"

#include "clients/c/kernels/devices.h"
#include "protocol/base/dtype.h"
#include "protocol/base/limits.h"
#include "protocol/base/size.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    ALIGNMENT = 256,
    CONVOLVED_TOKENS = 8192,
    DEFAULT_WORKSPACE_BYTES = 48 << 20
};

static recurd_status await(recurd_attachment *self, struct device_stream *stream,
                           struct error *error)
{
    const int64_t timeout_ms = self->model->client->timeout_ms;
    if (device_event_record(self->event, stream, error))
        return error->status;
    return device_event_wait(
        self->event, timeout_ms < 0 || timeout_ms > INT32_MAX ? INT32_MAX : (int)timeout_ms, error);
}

recurd_status attachment_check_daemon(const recurd_attachment *attachment, struct error *error)
{
    if (tether_is_cut(attachment->tether))
        return error_set(error, RECURD_UNAVAILABLE,
                         "the daemon that gave this attachment has stopped, and its leases are "
                         "gone; detach");
    return RECURD_OK;
}

recurd_status attachment_await(recurd_attachment *attachment, void *native_stream,
                               struct error *error)
{
    struct device_stream stream;
    if (device_stream_borrow(attachment->device, native_stream, &stream, error))
        return error->status;
    if (device_stream_is_recording(&stream))
        return error_set(error, RECURD_INVALID,
                         "the stream is capturing a graph, and cannot be waited for");
    if (await(attachment, &stream, error))
        return error_wrap(error, "the stream has not finished, so the daemon was not asked");
    return RECURD_OK;
}

/* The CPU's NULL stream copies inside the call. A GPU has read pageable memory when it returns. */
recurd_status attachment_upload(recurd_attachment *attachment, void *to, const void *from,
                                size_t bytes, struct error *error)
{
    struct device_stream at_once;
    struct device_stream *stream = attachment->stream ? attachment->stream : &at_once;
    if ((!attachment->stream && device_stream_borrow(attachment->device, NULL, &at_once, error)) ||
        device_copy(stream, to, from, bytes, error))
        return error->status;
    return attachment->stream ? await(attachment, stream, error) : RECURD_OK;
}

static recurd_status map_next_block(recurd_attachment *self, struct error *error)
{
    const struct map_pool_request request = {self->tether->token,
                                             (int64_t)device_arena_backed_bytes(self->pool)};
    const struct map_pool_reply *reply =
        client_ask(self->model->client, COMMAND_MAP_POOL, &request, error);
    if (!reply)
        return error->status;
    struct device_block block = {.offset = device_arena_backed_bytes(self->pool),
                                 .bytes = (size_t)reply->bytes};
    if (tether_take(self->tether, reply->descriptor, &block.descriptor, error))
        return error->status;
    const recurd_status status = device_arena_import(self->pool, &block, error);
    close(block.descriptor);
    return status;
}

recurd_status attachment_map(recurd_attachment *attachment, size_t bytes, struct error *error)
{
    while (device_arena_backed_bytes(attachment->pool) < bytes)
        if (map_next_block(attachment, error))
            return error_wrap(error, "cannot map the pool");
    return RECURD_OK;
}

/* What is uploaded once: built on the host, with the same offsets as on the device. */
struct constants {
    char *host;
    size_t used;
};

static size_t place(struct constants *constants, size_t bytes)
{
    const size_t offset = constants->used;
    constants->used += size_round_up(bytes, ALIGNMENT);
    return offset;
}

static size_t constants_bytes(const struct attach_reply *reply)
{
    struct constants constants = {0};
    place(&constants, (size_t)reply->slot_count * sizeof(int64_t));
    place(&constants, (ATTACHMENT_MAX_STEPS + 1) * sizeof(int32_t));
    const struct layer_layout *layers = reply->layers.items;
    for (size_t i = 0; i < reply->layers.count; i++) {
        const struct wire_list *parameters = &layers[i].definition.parameters;
        for (size_t p = 0; p < parameters->count; p++)
            place(&constants, tensor_bytes((const struct tensor *)parameters->items + p));
    }
    return constants.used;
}

static recurd_status take_ring(const recurd_attachment *self, struct attached_layer *layer,
                               const struct layer_layout *given, struct error *error)
{
    if (given->ring_bytes == 0)
        return RECURD_OK;
    const size_t bytes = advance_ring_bytes(self->device, &layer->shape);
    if ((size_t)given->ring_bytes != bytes)
        return error_set(error, RECURD_UNSUPPORTED,
                         "the daemon's rings take %" PRId64 " bytes, but this library's %zu; use "
                         "the daemon's own librecurd, or start it with --defer-writes=no",
                         given->ring_bytes, bytes);
    layer->states.ring = (char *)device_arena_base(self->pool) + given->ring_offset;
    return RECURD_OK;
}

static recurd_status take_layer(recurd_attachment *self, struct attached_layer *layer,
                                const struct layer_layout *given, struct constants *constants,
                                struct error *error)
{
    char *pool = device_arena_base(self->pool);
    layer->states = (struct advance_states){
        .progress = (struct advance_progress *)(pool + given->progress_offset),
        .slot_offsets = self->slot_table,
        .slot_count = self->slot_count,
    };
    struct op_call held = {0};
    const struct wire_list *named = &given->definition.parameters;
    if (command_layer_shape(&given->definition, &held.shape, error) ||
        op_call_hold(&held, named->names, named->items, named->count, error))
        return error->status;
    layer->shape = held.shape;
    advance_point_at_block(&layer->states, &layer->shape, pool + given->state_offset);
    if (take_ring(self, layer, given, error))
        return error->status;

    for (size_t input = 0; input < OP_INPUT_COUNT; input++) {
        const struct tensor *values = &held.inputs[input];
        if (values->rank == 0)
            continue;
        const size_t offset = place(constants, tensor_bytes(values));
        memcpy(constants->host + offset, values->data, tensor_bytes(values));
        layer->parameters[input] = (struct advance_tensor){self->memory + offset, values->dtype,
                                                           held.token_strides[input]};
    }
    return RECURD_OK;
}

static recurd_status fill_memory(recurd_attachment *self, const struct attach_reply *reply,
                                 struct constants *constants, struct error *error)
{
    const size_t table_bytes = (size_t)self->slot_count * sizeof(int64_t);
    self->slot_table = (int64_t *)(self->memory + place(constants, table_bytes));
    memset(constants->host, 0xff, table_bytes); /* -1 in every entry */
    const size_t steps = place(constants, (ATTACHMENT_MAX_STEPS + 1) * sizeof(int32_t));
    self->steps = (const int32_t *)(self->memory + steps);
    for (int32_t i = 0; i <= ATTACHMENT_MAX_STEPS; i++)
        ((int32_t *)(constants->host + steps))[i] = i;

    const struct layer_layout *layers = reply->layers.items;
    for (size_t i = 0; i < reply->layers.count; i++)
        if (take_layer(self, &self->layers[i], &layers[i], constants, error))
            return error->status;
    self->workspace = self->memory + constants->used;
    return attachment_upload(self, self->memory, constants->host, constants->used, error);
}

/* A GPU convolves a prefill into the workspace. */
static size_t convolution_bytes(const recurd_model *model)
{
    int32_t channels = 0;
    for (size_t i = 0; i < model->layer_count; i++)
        if (model->layers[i].conv_channels > channels)
            channels = model->layers[i].conv_channels;
    return (size_t)channels * CONVOLVED_TOKENS * dtype_bytes(RECURD_BF16);
}

static recurd_status open_device(recurd_attachment *self, const struct attach_reply *reply,
                                 struct error *error)
{
    if (devices_get(reply->device, &self->device, error))
        return error_wrap(error, "this process cannot use the daemon's device");
    const bool gpu = device_describe(self->device)->kind != DEVICE_CPU;
    if (!gpu || (reply->deterministic && convolution_bytes(self->model) == 0))
        self->workspace_bytes = 0;
    void *memory = NULL;
    const bool failed =
        (gpu && device_stream_create(self->device, &self->stream, error)) ||
        device_event_create(self->device, &self->event, error) ||
        device_arena_create(self->device, (size_t)reply->pool_bytes, &self->pool, error) ||
        device_alloc(self->device, DEVICE_MEMORY_LOCAL,
                     constants_bytes(reply) + self->workspace_bytes, &memory, error);
    self->memory = memory;
    return failed ? error->status : RECURD_OK;
}

static recurd_status ask_to_attach(recurd_attachment *self, struct error *error)
{
    const struct attach_request request = {self->tether->token, self->model->name,
                                           self->model->revision};
    const struct attach_reply *reply =
        client_ask(self->model->client, COMMAND_ATTACH, &request, error);
    if (!reply)
        return error->status;
    if (reply->layout_version != POOL_LAYOUT_VERSION &&
        reply->layout_version != POOL_LAYOUT_WITH_RINGS)
        return error_set(
            error, RECURD_UNSUPPORTED,
            "the daemon's slots have layout %d, but this library's kernels know %d and %d",
            reply->layout_version, POOL_LAYOUT_VERSION, POOL_LAYOUT_WITH_RINGS);
    if (reply->layers.count != self->model->layer_count)
        return error_set(error, RECURD_CONFLICT,
                         "model \"%.128s\" was defined anew, with %zu layers; find it again",
                         self->model->name, reply->layers.count);
    self->deterministic = reply->deterministic;
    self->slot_count = reply->slot_count;
    self->instance = reply->instance;
    if (open_device(self, reply, error))
        return error->status;

    struct constants constants = {.host = calloc(1, constants_bytes(reply))};
    self->layers = calloc(self->model->layer_count, sizeof *self->layers);
    const recurd_status status =
        constants.host && self->layers
            ? fill_memory(self, reply, &constants, error)
            : error_set(error, RECURD_NO_MEMORY, "no memory for an attachment");
    free(constants.host);
    return status;
}

void attachment_destroy(recurd_attachment *self, bool at_rest)
{
    if (self->stream)
        device_stream_destroy(self->stream);
    if (self->event && at_rest)
        device_event_destroy(self->event);
    if (self->pool && at_rest)
        device_arena_destroy(self->pool);
    if (self->memory && at_rest)
        device_free(self->device, DEVICE_MEMORY_LOCAL, self->memory);
    tether_drop(self->tether);
    model_drop(self->model);
    free(self->layers);
    free(self);
}

static recurd_status attach(recurd_model *model, const recurd_attach_options *given,
                            recurd_attachment **attachment, struct error *error)
{
    recurd_client *client = model->client;
    recurd_attach_options options = {0};
    if (given && sized_read(&options, sizeof options, given, "recurd_attach_options", error))
        return error->status;
    recurd_attachment *self = calloc(1, sizeof *self);
    if (!self)
        return error_set(error, RECURD_NO_MEMORY, "no memory for an attachment");
    self->model = model;
    model->references++;
    if (options.workspace_bytes >= 0)
        self->workspace_bytes = options.workspace_bytes
                                    ? (size_t)options.workspace_bytes
                                    : DEFAULT_WORKSPACE_BYTES + convolution_bytes(model);

    if (client_ensure_link(client, error) ||
        tether_connect(&client->address, client->timeout_ms, &self->tether, error) ||
        ask_to_attach(self, error)) {
        attachment_destroy(self, true);
        return error->status;
    }
    *attachment = self;
    return RECURD_OK;
}

recurd_status recurd_attach(recurd_model *model, const recurd_attach_options *options,
                            recurd_attachment **attachment)
{
    struct error error;
    *attachment = NULL;
    if (!model)
        return client_refuse_null();
    recurd_client *client = model->client;
    const recurd_status status = client_enter(client);
    if (status)
        return status;
    return client_leave(client, attach(model, options, attachment, &error), &error);
}

const char *recurd_attachment_device(const recurd_attachment *attachment)
{
    return device_describe(attachment->device)->id;
}
