/*
 * Local and pinned memory are both the heap. An arena is a memfd, mapped as far as it is backed.
 * A shortage of memory is an error at once, and so is a descriptor that could shrink.
 */
#include "kernels/cpu/cpu.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    ALIGNMENT_BYTES = 256
};

struct cpu_arena {
    struct device_arena base;
    int memfd; /* -1 until the arena grows */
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

recurd_status cpu_pin(struct device *device, void *memory, size_t bytes, struct error *error)
{
    (void)device;
    if (msync(memory, bytes, MS_ASYNC) != 0) /* does nothing, but fails where nothing is mapped */
        return error_set(error, RECURD_INVALID, "cannot pin host memory: it is not mapped");
    return RECURD_OK;
}

void cpu_unpin(struct device *device, void *memory)
{
    (void)device;
    (void)memory;
}

struct device_place cpu_locate(const struct device *device, const void *address)
{
    (void)device;
    (void)address;
    return (struct device_place){true, "host memory"};
}

recurd_status cpu_arena_create(struct device *device, size_t reserved_bytes,
                               struct device_arena **arena, struct error *error)
{
    struct cpu_arena *self = malloc(sizeof *self);
    if (!self)
        return error_set(error, RECURD_NO_MEMORY, "no memory for an arena");
    void *base =
        mmap(NULL, reserved_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (base == MAP_FAILED) {
        error_set(error, RECURD_NO_MEMORY, "cannot reserve an arena of %zu bytes: %s",
                  reserved_bytes, strerror(errno));
        free(self);
        return RECURD_NO_MEMORY;
    }
    *self =
        (struct cpu_arena){{.device = device, .base = base, .reserved_bytes = reserved_bytes}, -1};
    *arena = &self->base;
    return RECURD_OK;
}

/*
 * Returns an errno value. A process that is handed the descriptor can neither shrink the file nor
 * stop it growing.
 */
static int create_file(struct cpu_arena *arena)
{
    const int memfd = memfd_create("recurd-arena", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (memfd < 0)
        return errno;
    if (fcntl(memfd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL) != 0) {
        const int failure = errno;
        close(memfd);
        return failure;
    }
    arena->memfd = memfd;
    return 0;
}

/* Returns an errno value. Offsets in the file are offsets in the arena. */
static int map_next(const struct device_arena *arena, int memfd, size_t bytes)
{
    const void *mapped =
        mmap((char *)arena->base + arena->backed_bytes, bytes, PROT_READ | PROT_WRITE,
             MAP_SHARED | MAP_FIXED, memfd, (off_t)arena->backed_bytes);
    return mapped == MAP_FAILED ? errno : 0;
}

/* The pages are taken here, so that a shortage is an error now and not a signal in a kernel. */
recurd_status cpu_arena_grow(struct device_arena *arena, size_t backed_bytes, struct error *error)
{
    struct cpu_arena *self = (struct cpu_arena *)arena;
    const size_t bytes = backed_bytes - arena->backed_bytes;
    int failure = self->memfd < 0 ? create_file(self) : 0;
    if (!failure) {
        do
            failure = posix_fallocate(self->memfd, (off_t)arena->backed_bytes, (off_t)bytes);
        while (failure == EINTR);
    }
    if (!failure)
        failure = map_next(arena, self->memfd, bytes);
    if (failure)
        return error_set(error, RECURD_NO_MEMORY, "cannot grow an arena to %zu bytes: %s",
                         backed_bytes, strerror(failure));
    return RECURD_OK;
}

/* All that is backed beyond the offset makes one block. */
recurd_status cpu_arena_export(struct device_arena *arena, struct device_block *block,
                               struct error *error)
{
    block->descriptor = fcntl(((struct cpu_arena *)arena)->memfd, F_DUPFD_CLOEXEC, 0);
    if (block->descriptor < 0)
        return error_set(error, RECURD_NO_MEMORY, "cannot export memory: %s", strerror(errno));
    block->bytes = arena->backed_bytes - block->offset;
    return RECURD_OK;
}

/* Touching a mapping past the end of its file raises a signal, so the file must stay this long. */
recurd_status cpu_arena_import(struct device_arena *arena, const struct device_block *block,
                               struct error *error)
{
    const int seals = fcntl(block->descriptor, F_GET_SEALS);
    struct stat file;
    if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstat(block->descriptor, &file) != 0 ||
        (size_t)file.st_size < block->offset + block->bytes)
        return error_set(error, RECURD_INVALID,
                         "cannot import memory: descriptor %d is not a sealed file of %zu bytes",
                         block->descriptor, block->offset + block->bytes);
    const int failure = map_next(arena, block->descriptor, block->bytes);
    if (failure)
        return error_set(error, RECURD_NO_MEMORY, "cannot import memory: %s", strerror(failure));
    return RECURD_OK;
}

void cpu_arena_destroy(struct device_arena *arena)
{
    struct cpu_arena *self = (struct cpu_arena *)arena;
    munmap(arena->base, arena->reserved_bytes);
    if (self->memfd >= 0)
        close(self->memfd);
    free(self);
}
