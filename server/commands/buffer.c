/*
 * create_buffer and free_buffer. A buffer takes its room on the loop, is allocated on a worker, and
 * then joins its tether. If any step fails, the room is given back.
 */
#include "protocol/base/limits.h"
#include "server/net/tethers.h"
#include "server/request/buffers.h"
#include "server/request/request.h"

#include <string.h>
#include <unistd.h>

struct creation {
    struct buffer *buffer;
    int descriptor;
    struct chore backing;
};

static void back_buffer(void *context)
{
    struct request *request = context;
    struct creation *creation = request->state;
    request->error.status =
        buffer_back(&creation->buffer->memory, &creation->buffer->buffers->transfer,
                    &creation->descriptor, &request->error);
}

static void finish_create(void *context)
{
    struct request *request = context;
    const struct create_buffer_request *create = request->body;
    const struct creation *creation = request->state;
    struct error *error = &request->error;
    struct create_buffer_reply reply = {.buffer = creation->buffer->number,
                                        .bytes = (int64_t)creation->buffer->memory.bytes,
                                        .device = device_describe(request->services->device)->uuid};
    struct tether *tether =
        error->status ? NULL : tethers_find(request->services->tethers, create->tether, error);
    if (!tether || tether_pass(tether, creation->descriptor, &reply.descriptor, error)) {
        request_refuse(request);
        return;
    }
    tether_add_buffer(tether, creation->buffer);
    request_answer(request, &reply);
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

    struct creation *creation = request_allocate(request, sizeof *creation);
    if (!creation)
        return error->status;
    creation->descriptor = -1;
    if (buffers_reserve(services->buffers, on_device, (size_t)create->bytes, &creation->buffer,
                        error))
        return error->status;
    creation->backing = (struct chore){back_buffer, finish_create, request};
    worker_queue(&services->buffers->worker, &creation->backing);
    return RECURD_OK;
}

static void release_creation(struct request *request)
{
    const struct creation *creation = request->state;
    if (creation->descriptor >= 0)
        close(creation->descriptor);
    if (creation->buffer)
        buffer_drop(creation->buffer);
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

const struct handler handle_create_buffer = {.accept = accept_create, .release = release_creation};
const struct handler handle_free_buffer = {.accept = accept_free};
