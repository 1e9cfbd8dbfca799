#include "server/request/handover.h"

#include "protocol/base/limits.h"
#include "server/request/request.h"
#include "server/server.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

struct handover {
    uv_loop_t *loop;
    uint64_t tether;
    int descriptor;
    void *data;
    size_t bytes;
    uv_work_t freeing;
};

static void unmap(uv_work_t *work)
{
    const struct handover *self = work->data;
    munmap(self->data, self->bytes);
    close(self->descriptor);
}

static void forget(uv_work_t *work, int cancelled)
{
    (void)cancelled;
    free(work->data);
}

/* No page is touched here, so it takes no time. */
struct handover *handover_create(struct request *request, uint64_t tether, size_t bytes)
{
    struct server *server = request->server;
    struct error absent;
    if (bytes <= LIMIT_PIECE_BYTES || bytes > (size_t)server->options.host_buffer_bytes ||
        !tethers_find(&server->tethers, tether, &absent))
        return NULL;
    struct handover *self = malloc(sizeof *self);
    const int descriptor = self ? memfd_create("recurd-handover", MFD_CLOEXEC) : -1;
    void *data = descriptor >= 0 && ftruncate(descriptor, (off_t)bytes) == 0
                     ? mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0)
                     : MAP_FAILED;
    if (self && data != MAP_FAILED) {
        *self = (struct handover){&server->loop, tether, descriptor, data, bytes, {.data = self}};
        return self;
    }
    if (descriptor >= 0)
        close(descriptor);
    free(self);
    return NULL;
}

void *handover_data(const struct handover *handover)
{
    return handover->data;
}

recurd_status handover_give(const struct handover *handover, struct request *request,
                            struct payload *payload)
{
    struct error *error = &request->error;
    struct tether *tether = tethers_find(&request->server->tethers, handover->tether, error);
    *payload = (struct payload){.bytes = (int64_t)handover->bytes};
    return tether ? tether_pass(tether, handover->descriptor, &payload->descriptor, error)
                  : error->status;
}

/* Unmapping much memory takes milliseconds. */
void handover_destroy(struct handover *handover)
{
    uv_queue_work(handover->loop, &handover->freeing, unmap, forget);
}
