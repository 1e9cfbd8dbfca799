#include "cache/memory/buffer.h"

#include "protocol/base/size.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* The pages are taken here, so that a shortage is an error now and not a signal later. */
static int fill_and_seal(int memfd, size_t bytes)
{
    int failure;
    do
        failure = posix_fallocate(memfd, 0, (off_t)bytes);
    while (failure == EINTR);
    if (!failure && fcntl(memfd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0)
        failure = errno;
    return failure;
}

recurd_status buffer_map_sealed(size_t bytes, void **data, int *descriptor, struct error *error)
{
    const int memfd = memfd_create("recurd-shared", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    int failure = memfd < 0 ? errno : fill_and_seal(memfd, bytes);
    if (!failure) {
        void *mapped = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memfd, 0);
        if (mapped != MAP_FAILED) {
            *data = mapped;
            *descriptor = memfd;
            return RECURD_OK;
        }
        failure = errno;
    }
    if (memfd >= 0)
        close(memfd);
    return error_set(error, RECURD_NO_MEMORY, "cannot get %s of shared memory: %s",
                     size_text(bytes).text, strerror(failure));
}

static recurd_status back_on_host(struct buffer_memory *memory, struct device *device,
                                  int *descriptor, struct error *error)
{
    void *data = NULL;
    if (buffer_map_sealed(memory->bytes, &data, descriptor, error))
        return error->status;
    memory->data = data;
    memory->pinned = device_pin(device, data, memory->bytes, error) == RECURD_OK;
    return memory->pinned ? RECURD_OK : error->status;
}

recurd_status buffer_back(struct buffer_memory *memory, struct transfer *transfer, int *descriptor,
                          struct error *error)
{
    struct device *device = transfer->stream->device;
    if (!memory->on_device)
        return back_on_host(memory, device, descriptor, error);

    struct device_block block;
    if (device_arena_create(device, memory->bytes, &memory->arena, error) ||
        device_arena_grow(memory->arena, memory->bytes, error))
        return error->status;
    memory->data = device_arena_base(memory->arena);
    const recurd_status queued =
        device_fill(transfer->stream, memory->data, 0, memory->bytes, error);
    if (transfer_await(transfer->stream, transfer->event, queued, error) ||
        device_arena_export(memory->arena, 0, &block, error))
        return error->status;
    *descriptor = block.descriptor;
    return RECURD_OK;
}

void buffer_release(struct buffer_memory *memory, struct device *device)
{
    if (memory->pinned)
        device_unpin(device, memory->data);
    if (memory->arena)
        device_arena_destroy(memory->arena);
    else if (memory->data)
        munmap(memory->data, memory->bytes);
}
