/* Local and pinned memory are both the heap. An arena is a memfd, mapped as far as it is backed. */
#include "kernels/cpu/cpu.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    ALIGNMENT_BYTES = 256
};

struct cpu_arena {
    struct device_arena base;
    int memfd;
};

recurd_status cpu_alloc(struct device *device, enum device_memory where, size_t bytes,
                        void **memory, struct error *error)
{
    (void)device;
    (void)where;
    if (posix_memalign(memory, ALIGNMENT_BYTES, bytes))
        return error_set(error, RECURD_NO_MEMORY, "cannot allocate %zu bytes", bytes);
    return RECURD_OK;
}

void cpu_free(struct device *device, enum device_memory where, void *memory)
{
    (void)device;
    (void)where;
    free(memory);
}

recurd_status cpu_arena_create(struct device *device, size_t reserved_bytes,
                               struct device_arena **arena, struct error *error)
{
    struct cpu_arena *self = malloc(sizeof *self);
    if (!self)
        return error_set(error, RECURD_NO_MEMORY, "no memory for an arena");
    void *base =
        mmap(NULL, reserved_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    self->base =
        (struct device_arena){.device = device, .base = base, .reserved_bytes = reserved_bytes};
    self->memfd =
        base == MAP_FAILED ? -1 : memfd_create("recurd-arena", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    /* A process that is handed the descriptor can neither shrink the file nor stop it growing. */
    if (self->memfd < 0 || fcntl(self->memfd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL) != 0) {
        error_set(error, RECURD_NO_MEMORY, "cannot reserve an arena of %zu bytes: %s",
                  reserved_bytes, strerror(errno));
        cpu_arena_destroy(&self->base);
        return RECURD_NO_MEMORY;
    }
    *arena = &self->base;
    return RECURD_OK;
}

/* The pages are taken here, so that a shortage is an error now and not a signal in a kernel. */
recurd_status cpu_arena_grow(struct device_arena *arena, size_t backed_bytes, struct error *error)
{
    const int memfd = ((struct cpu_arena *)arena)->memfd;
    const off_t offset = (off_t)arena->backed_bytes;
    const size_t bytes = backed_bytes - arena->backed_bytes;
    int failure;
    do
        failure = posix_fallocate(memfd, offset, (off_t)bytes);
    while (failure == EINTR);
    if (!failure && mmap((char *)arena->base + offset, bytes, PROT_READ | PROT_WRITE,
                         MAP_SHARED | MAP_FIXED, memfd, offset) == MAP_FAILED)
        failure = errno;
    if (failure)
        return error_set(error, RECURD_NO_MEMORY, "cannot grow an arena to %zu bytes: %s",
                         backed_bytes, strerror(failure));
    return RECURD_OK;
}

void cpu_arena_destroy(struct device_arena *arena)
{
    struct cpu_arena *self = (struct cpu_arena *)arena;
    if (arena->base != MAP_FAILED)
        munmap(arena->base, arena->reserved_bytes);
    if (self->memfd >= 0)
        close(self->memfd);
    free(self);
}
