#include "cache/memory/host.h"

#include "kernels/cpu/huge_pages.h"
#include "protocol/base/size.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

enum {
    BLOCK_BYTES = HUGE_PAGES_BLOCK_BYTES,
    MOST_AHEAD_BYTES = 8 * BLOCK_BYTES,
    LEAST_EXTENT_BYTES = 512,
    MOST_EXTENTS = 1 << 22
};

/* Each has its own lock, so that several threads can take their blocks' pages side by side. */
struct host_block {
    pthread_mutex_t lock;
    bool pinned;
};

static size_t block_count(const struct host *host)
{
    return size_round_up(host->bytes, BLOCK_BYTES) / BLOCK_BYTES;
}

/* The last seal leaves this mapping as the only one that can write. */
static void *map_shared(struct host *host, size_t bytes)
{
    const int seals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL | F_SEAL_FUTURE_WRITE;
    struct rlimit file_size;
    if (getrlimit(RLIMIT_FSIZE, &file_size) != 0 || file_size.rlim_cur < bytes)
        return MAP_FAILED; /* or ftruncate() would raise a signal */
    const int memfd = memfd_create("recurd-host", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (memfd < 0)
        return MAP_FAILED;
    void *base = ftruncate(memfd, (off_t)bytes) == 0
                     ? huge_pages_map(memfd, bytes, PROT_READ | PROT_WRITE)
                     : MAP_FAILED;
    host->descriptor = memfd;
    host->is_shared = base != MAP_FAILED && fcntl(memfd, F_ADD_SEALS, seals) == 0;
    if (host->is_shared)
        return base;
    if (base != MAP_FAILED)
        munmap(base, bytes);
    close(memfd);
    return MAP_FAILED;
}

recurd_status host_init(struct host *host, struct device *device, size_t bytes, bool shared,
                        struct error *error)
{
    *host = (struct host){.device = device};
    if (bytes == 0)
        return RECURD_OK;
    void *base = shared ? map_shared(host, bytes) : MAP_FAILED;
    if (base == MAP_FAILED)
        base = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (base == MAP_FAILED)
        return error_set(error, RECURD_NO_MEMORY, "cannot reserve %s of host memory: %s",
                         size_text(bytes).text, strerror(errno));
    madvise(base, bytes, MADV_HUGEPAGE);
    host->base = base;
    host->bytes = bytes;
    host->blocks = calloc(block_count(host), sizeof *host->blocks);
    if (!host->blocks)
        return error_set(error, RECURD_NO_MEMORY, "no memory to keep track of host memory");
    for (size_t i = 0; i < block_count(host); i++)
        pthread_mutex_init(&host->blocks[i].lock, NULL);
    host->takes_left = size_min(bytes / LEAST_EXTENT_BYTES, MOST_EXTENTS);
    return extents_init(&host->extents, (struct extent){0, bytes}, host->takes_left, error);
}

void host_destroy(struct host *host)
{
    for (size_t i = 0; host->blocks && i < block_count(host); i++)
        if (host->blocks[i].pinned)
            device_unpin(host->device, host->base + i * BLOCK_BYTES);
    free(host->blocks);
    if (host->base)
        munmap(host->base, host->bytes);
    if (host->is_shared)
        close(host->descriptor);
    extents_destroy(&host->extents);
}

bool host_take(struct host *host, size_t bytes, struct extent *extent)
{
    if (host->takes_left == 0 || !extents_take(&host->extents, bytes, extent))
        return false;
    host->takes_left--;
    if (extent->offset + bytes > host->reached_bytes)
        host->reached_bytes = extent->offset + bytes;
    return true;
}

void host_give_back(struct host *host, struct extent extent)
{
    extents_give_back(&host->extents, extent);
    host->takes_left++;
}

/* Private memory beside the CPU gets its huge pages as it is written, so pinning it is free. */
static bool takes_pages_first(const struct host *host)
{
    return host->is_shared || device_describe(host->device)->kind != DEVICE_CPU;
}

/* The lead is at most half of what there is, so a daemon that holds little takes little. */
bool host_next_to_pin(struct host *host, size_t stored_bytes, struct extent *block)
{
    const size_t reached = host->reached_bytes;
    const size_t lead = size_min((reached + stored_bytes) / 2, MOST_AHEAD_BYTES);
    const size_t end = size_min(reached + lead - lead % BLOCK_BYTES, host->bytes);
    if (host->ahead_bytes < reached)
        host->ahead_bytes = size_round_up(reached, BLOCK_BYTES);
    if (host->ahead_bytes >= end || !takes_pages_first(host))
        return false;
    *block =
        (struct extent){host->ahead_bytes, size_min(BLOCK_BYTES, host->bytes - host->ahead_bytes)};
    host->ahead_bytes += BLOCK_BYTES;
    return true;
}

/*
 * A GPU's driver would fault the pages in itself, but under a lock that a launch on another thread
 * may need. Nothing has been put in them yet.
 */
static recurd_status pin_block(const struct host *host, size_t offset, struct error *error)
{
    const size_t page_bytes = (size_t)sysconf(_SC_PAGESIZE);
    const size_t bytes = size_min(BLOCK_BYTES, size_round_up(host->bytes, page_bytes) - offset);
    char *block = host->base + offset;
    if (host->is_shared)
        huge_pages_fill(block, bytes);
    for (size_t at = 0; takes_pages_first(host) && at < bytes; at += page_bytes)
        block[at] = 0;
    return device_pin(host->device, block, bytes, error);
}

recurd_status host_pin(struct host *host, struct extent extent, struct error *error)
{
    bool pinned = true;
    for (size_t i = extent.offset / BLOCK_BYTES;
         pinned && i * BLOCK_BYTES < extent.offset + extent.bytes; i++) {
        struct host_block *block = &host->blocks[i];
        pthread_mutex_lock(&block->lock);
        pinned = block->pinned = block->pinned || !pin_block(host, i * BLOCK_BYTES, error);
        pthread_mutex_unlock(&block->lock);
    }
    return pinned ? RECURD_OK : error->status;
}

size_t host_run_bytes(const struct host *host, const void *address, size_t bytes)
{
    const uintptr_t offset = (uintptr_t)address - (uintptr_t)host->base;
    return offset < host->bytes ? size_min(bytes, BLOCK_BYTES - offset % BLOCK_BYTES) : bytes;
}
