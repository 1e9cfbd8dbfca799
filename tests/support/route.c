#include "tests/support/route.h"

#include "protocol/base/dtype.h"
#include "protocol/base/size.h"
#include "tests/support/session.h"

enum {
    WAIT_MS = 30000,
    MAX_SEQUENCES = 128
};

const char *route_name(enum route_kind kind)
{
    static const char *const names[] = {"inline", "host buffer", "device buffer", "attached"};
    return names[kind];
}

static void open_stream(struct route *route, const char *device)
{
    struct error error;
    assert_device(device_open(device, &route->device, &error), error);
    assert_device(device_stream_create(route->device, &route->stream, &error), error);
    assert_device(device_event_create(route->device, &route->event, &error), error);
}

struct route route_open(enum route_kind kind, recurd_client *client, recurd_model *model,
                        size_t bytes)
{
    struct route route = {.kind = kind, .bytes = bytes};
    if (kind == ROUTE_ATTACHED) {
        struct error error;
        void *memory = NULL;
        assert_ok(recurd_attach(model, NULL, &route.attachment));
        open_stream(&route, recurd_attachment_device(route.attachment));
        assert_device(device_alloc(route.device, DEVICE_MEMORY_LOCAL, bytes, &memory, &error),
                      error);
        route.memory = memory;
    } else if (kind != ROUTE_INLINE) {
        assert_ok(recurd_buffer_create(
            client, kind == ROUTE_HOST_BUFFER ? RECURD_MEMORY_HOST : RECURD_MEMORY_DEVICE, bytes,
            &route.buffer));
        route.memory = recurd_buffer_data(route.buffer);
        if (kind == ROUTE_DEVICE_BUFFER)
            open_stream(&route, recurd_buffer_device(route.buffer));
    }
    return route;
}

void route_close(struct route *route)
{
    route_sync(route);
    assert_ok(recurd_detach(route->attachment, route_stream(route)));
    recurd_buffer_free(route->buffer);
    if (!route->device)
        return;
    if (route->kind == ROUTE_ATTACHED)
        device_free(route->device, DEVICE_MEMORY_LOCAL, route->memory);
    device_event_destroy(route->event);
    device_stream_destroy(route->stream);
    device_close(route->device);
}

void *route_stream(const struct route *route)
{
    return route->stream ? route->stream->native : NULL;
}

void route_sync(const struct route *route)
{
    struct error error;
    if (!route->stream)
        return;
    assert_device(device_event_record(route->event, route->stream, &error), error);
    assert_device(device_event_wait(route->event, WAIT_MS, &error), error);
}

void route_copy(const struct route *route, void *to, const void *from, size_t bytes)
{
    struct error error;
    if (route->stream)
        assert_device(device_copy(route->stream, to, from, bytes, &error), error);
    else
        memcpy(to, from, bytes);
}

void *route_put(struct route *route, const void *from, size_t bytes)
{
    char *place = route->memory + route->used;
    route->used += size_round_up(bytes, 256);
    assert_true(route->used <= route->bytes);
    if (from)
        route_copy(route, place, from, bytes);
    return place;
}

void route_stage(struct route *route, struct chunk_call *call)
{
    if (route->kind == ROUTE_INLINE)
        return;
    for (size_t i = 0; i < call->args.input_count; i++) {
        recurd_tensor *input = &call->inputs[i];
        size_t bytes = dtype_bytes(input->dtype);
        for (int32_t axis = 0; axis < input->rank; axis++)
            bytes *= (size_t)input->shape[axis];
        input->data = route_put(route, input->data, bytes);
    }
    call->args.output = route_put(route, call->args.output, call->args.output_bytes);
    call->args.path = RECURD_PATH_SHARED;
    call->args.stream = route_stream(route);
}

recurd_launch_args route_launch_args(const struct route *route, const recurd_advance_args *args)
{
    return RECURD_INIT(
        recurd_launch_args, .layer = args->layer, .sequence_count = args->sequence_count,
        .inputs = args->inputs, .input_count = args->input_count, .options = args->options,
        .option_count = args->option_count, .kernel = args->kernel,
        .context_parallel = args->context_parallel, .output = args->output,
        .output_bytes = args->output_bytes, .stream = route_stream(route), .report = args->report);
}

recurd_status route_run(struct route *route, const recurd_advance_args *args)
{
    if (route->kind != ROUTE_ATTACHED)
        return recurd_advance(args);

    const size_t count = args->sequence_count;
    const int32_t alone[] = {0, (int32_t)args->inputs[0].shape[0]};
    int32_t slots[MAX_SEQUENCES];
    assert_true(count <= MAX_SEQUENCES);
    for (size_t i = 0; i < count; i++) {
        slots[i] = -1;
        if (args->sequences[i])
            assert_ok(recurd_lease(route->attachment, args->sequences[i], &slots[i]));
    }
    recurd_launch_args launch = route_launch_args(route, args);
    launch.slots = route_put(route, slots, count * sizeof slots[0]);
    launch.cu_seqlens = route_put(route, args->cu_seqlens ? args->cu_seqlens : alone,
                                  (count + 1) * sizeof(int32_t));
    recurd_status status = recurd_launch(route->attachment, &launch);
    for (size_t i = 0; i < count; i++) {
        const recurd_status ended =
            args->sequences[i]
                ? recurd_end_lease(route->attachment, args->sequences[i], route_stream(route))
                : RECURD_OK;
        status = status ? status : ended;
    }
    route_sync(route);
    return status;
}

recurd_status route_advance(struct route *route, struct chunk_call *call)
{
    void *output = call->args.output;
    route->used = 0;
    route_stage(route, call);
    const recurd_status status = route_run(route, &call->args);
    if (route->kind != ROUTE_INLINE)
        route_copy(route, output, call->args.output, call->args.output_bytes);
    route_sync(route);
    return status;
}
