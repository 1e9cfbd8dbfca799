/* Sends chunks to a model by any of the paths, as a caller with a stream of its own would. */
#ifndef TESTS_SUPPORT_ROUTE_H
#define TESTS_SUPPORT_ROUTE_H

#include "kernels/device.h"
#include "tests/support/chunk.h"
#include "tests/support/testing.h"

enum route_kind {
    ROUTE_INLINE,
    ROUTE_HOST_BUFFER,
    ROUTE_DEVICE_BUFFER,
    ROUTE_ATTACHED,
    ROUTE_KIND_COUNT
};

struct route {
    enum route_kind kind;
    recurd_buffer *buffer;
    recurd_attachment *attachment;
    struct device *device; /* NULL for the first two kinds, like the next two */
    struct device_stream *stream;
    struct device_event *event;

    char *memory; /* where tensors are put, one after another */
    size_t bytes;
    size_t used;
};

#define assert_device(call, error)                                                                 \
    do {                                                                                           \
        if (call)                                                                                  \
            fail_msg("%s: %s", #call, (error).message);                                            \
    } while (0)

const char *route_name(enum route_kind kind);

/* `bytes` is the room for tensors. */
struct route route_open(enum route_kind kind, recurd_client *client, recurd_model *model,
                        size_t bytes);
void route_close(struct route *route);

/* The route's stream as librecurd takes it, or NULL. */
void *route_stream(const struct route *route);
void route_sync(const struct route *route);

/* Queued on the stream, if there is one. */
void route_copy(const struct route *route, void *to, const void *from, size_t bytes);

/* Takes room, and copies into it unless `from` is NULL. */
void *route_put(struct route *route, const void *from, size_t bytes);

/* Moves a call's inputs and output onto the route, and sets its path and stream. */
void route_stage(struct route *route, struct chunk_call *call);

/* The same call for an attachment, without slots or cu_seqlens. */
recurd_launch_args route_launch_args(const struct route *route, const recurd_advance_args *args);

/* Runs a staged call to its end. On the attached path its sequences are leased meanwhile. */
recurd_status route_run(struct route *route, const recurd_advance_args *args);

/* Stages a call in fresh room, runs it, and brings the outputs back to where it had them. */
recurd_status route_advance(struct route *route, struct chunk_call *call);

#endif
