/*
 * create_buffer and free_buffer. A buffer takes its room on the loop, is allocated on a worker, and
 * then joins its tether. If any step fails, the room is given back.
 */
#include "protocol/base/limits.h"
#include "server/net/tethers.h"
#include "server/request/buffers.h"
#include "server/request/work.h"

#include <string.h>
#include <unistd.h>

/* The request's state is the buffer's descriptor, or -1. */
static recurd_status back_buffer(struct request *request)
{
    return buffer_back(&request->buffer->memory, &request->services->buffers->transfer,
                       request->state, &request->error);
}

static void finish_create(struct request *request)
{
    const struct create_buffer_request *create = request->body;
    const int descriptor = *(const int *)request->state;
    struct error *error = &request->error;
    struct create_buffer_reply reply = {.buffer = request->buffer->number,
                                        .bytes = (int64_t)request->buffer->memory.bytes,
                                        .device = device_describe(request->services->device)->uuid};
    struct tether *tether =
        error->status ? NULL : tethers_find(request->services->tethers, create->tether, error);
    if (tether && !tether_pass(tether, descriptor, &reply.descriptor, error))
        tether_add_buffer(tether, request->buffer);
    if (descriptor >= 0)
        close(descriptor);
    request_conclude(request, &reply);
}

static recurd_status accept_create(struct request *request)
{
    const struct create_buffer_request *create = request->body;
    struct services *services = request->services;
    struct error *error = &request->error;
    const bool on_device = strcmp(create->memory, "device") == 0;
    if (!on_device && strcmp(create->memory, "host") != 0)
        return error_set(error, RECURD_INVALID, "the memory \"%.64s\" is neither host nor device",
                         create->memory);
    if (create->bytes == 0)
        return error_set(error, RECURD_INVALID, "a buffer has at least 1 byte");
    const struct tether *tether = tethers_find(services->tethers, create->tether, error);
    if (!tether)
        return error->status;
    if (tether->buffer_count >= LIMIT_BUFFERS)
        return error_set(error, RECURD_FULL, "this caller has %d buffers already; free one",
                         LIMIT_BUFFERS);

    int *descriptor = request_allocate(request, sizeof *descriptor);
    if (!descriptor || buffers_reserve(services->buffers, on_device, (size_t)create->bytes,
                                       &request->buffer, error))
        return error->status;
    *descriptor = -1;
    work_on_buffers(request, back_buffer, finish_create);
    return RECURD_OK;
}

static recurd_status accept_free(struct request *request)
{
    const struct free_buffer_request *target = request->body;
    struct error *error = &request->error;
    struct tether *tether = tethers_find(request->services->tethers, target->tether, error);
    struct buffer *buffer = tether ? tether_find_buffer(tether, target->buffer, error) : NULL;
    if (!buffer)
        return error->status;
    tether_remove_buffer(tether, buffer);
    return request_answer(request, NULL);
}

const struct handler handle_create_buffer = {.accept = accept_create};
const struct handler handle_free_buffer = {.accept = accept_free};
