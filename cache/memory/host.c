#include "cache/memory/host.h"

#include "protocol/base/size.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    BLOCK_BYTES = 32 << 20,
    LEAST_EXTENT_BYTES = 512,
    MOST_EXTENTS = 1 << 22
};

recurd_status host_init(struct host *host, struct device *device, size_t bytes, struct error *error)
{
    *host = (struct host){.device = device, .pinning = PTHREAD_MUTEX_INITIALIZER};
    if (bytes == 0)
        return RECURD_OK;
    void *base = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (base == MAP_FAILED)
        return error_set(error, RECURD_NO_MEMORY, "cannot reserve %s of host memory: %s",
                         size_text(bytes).text, strerror(errno));
    madvise(base, bytes, MADV_HUGEPAGE);
    host->base = base;
    host->bytes = bytes;
    host->takes_left = size_min(bytes / LEAST_EXTENT_BYTES, MOST_EXTENTS);
    return extents_init(&host->extents, (struct extent){0, bytes}, host->takes_left, error);
}

void host_destroy(struct host *host)
{
    for (size_t offset = 0; offset < host->pinned_bytes; offset += BLOCK_BYTES)
        device_unpin(host->device, host->base + offset);
    if (host->base)
        munmap(host->base, host->bytes);
    extents_destroy(&host->extents);
}

bool host_take(struct host *host, size_t bytes, struct extent *extent)
{
    if (host->takes_left == 0 || !extents_take(&host->extents, bytes, extent))
        return false;
    host->takes_left--;
    return true;
}

void host_give_back(struct host *host, struct extent extent)
{
    extents_give_back(&host->extents, extent);
    host->takes_left++;
}

/*
 * A GPU's driver would fault the pages in itself, but under a lock that a launch on another thread
 * may need. Nothing has been put in them yet.
 */
static void fault_in(const struct host *host, size_t bytes, size_t page_bytes)
{
    if (device_describe(host->device)->kind == DEVICE_CPU)
        return;
    for (size_t offset = 0; offset < bytes; offset += page_bytes)
        host->base[host->pinned_bytes + offset] = 0;
}

recurd_status host_pin(struct host *host, size_t end, struct error *error)
{
    const size_t page_bytes = (size_t)sysconf(_SC_PAGESIZE);
    const size_t mapped_bytes = size_round_up(host->bytes, page_bytes);
    recurd_status status = RECURD_OK;
    pthread_mutex_lock(&host->pinning);
    while (status == RECURD_OK && host->pinned_bytes < end) {
        const size_t bytes = size_min(BLOCK_BYTES, mapped_bytes - host->pinned_bytes);
        fault_in(host, bytes, page_bytes);
        status = device_pin(host->device, host->base + host->pinned_bytes, bytes, error);
        if (status == RECURD_OK)
            host->pinned_bytes += bytes;
    }
    pthread_mutex_unlock(&host->pinning);
    return status;
}

size_t host_run_bytes(const struct host *host, const void *address, size_t bytes)
{
    const uintptr_t offset = (uintptr_t)address - (uintptr_t)host->base;
    return offset < host->bytes ? size_min(bytes, BLOCK_BYTES - offset % BLOCK_BYTES) : bytes;
}
