/*
 * Opens the back end that a device's name chooses, checks the arguments that every back end would,
 * and dispatches through its table. A bad argument is RECURD_INVALID; other failures are its own.
 */
#include "kernels/device.h"

#include "kernels/backend.h"

#include <ctype.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#ifdef RECURD_WITH_CUDA
#define WITHOUT_A_GPU RECURD_DEVICE
#else
#define WITHOUT_A_GPU RECURD_UNSUPPORTED
#endif

/* RECURD_NOT_FOUND if this build, or this process, has no GPU at all. */
static recurd_status open_cuda(const char *uuid, int index, struct device **device,
                               struct error *error)
{
#ifdef RECURD_WITH_CUDA
    return backend_open_cuda(uuid, index, device, error);
#else
    (void)uuid;
    (void)index;
    (void)device;
    return error_set(error, RECURD_NOT_FOUND, "this build has no CUDA back end");
#endif
}

/* A GPU that is there and cannot be opened is an error, not a reason to take the CPU. */
static recurd_status open_auto(struct device **device, struct error *error)
{
    struct error cause;
    const recurd_status opened = open_cuda(NULL, 0, device, &cause);
    if (opened == RECURD_OK)
        return RECURD_OK;
    if (opened != RECURD_NOT_FOUND)
        return error_set(error, opened,
                         "cannot use the GPU: %s; to run without it, choose the device \"cpu\"",
                         cause.message);
    const recurd_status status = backend_open_cpu(device, error);
    if (status == RECURD_OK) {
        struct device_info *info = &(*device)->info;
        snprintf(info->fallback_cause, sizeof info->fallback_cause, "%.*s",
                 (int)sizeof info->fallback_cause - 1, cause.message);
    }
    return status;
}

/* N of "cuda:N", 0 for "cuda", and -1 for anything else. */
static int cuda_index(const char *spec)
{
    static const char prefix[] = "cuda:";
    if (strcasecmp(spec, "cuda") == 0)
        return 0;
    if (strncasecmp(spec, prefix, sizeof prefix - 1) != 0)
        return -1;
    const char *digits = spec + sizeof prefix - 1;
    char *end;
    const long index = strtol(digits, &end, 10);
    return isdigit((unsigned char)*digits) && !*end && index < INT_MAX ? (int)index : -1;
}

static bool is_uuid(const char *spec)
{
    return strncasecmp(spec, "GPU-", strlen("GPU-")) == 0;
}

recurd_status device_check_spec(const char *spec, struct error *error)
{
    if (strcasecmp(spec, "auto") == 0 || strcasecmp(spec, "cpu") == 0 || is_uuid(spec) ||
        cuda_index(spec) >= 0)
        return RECURD_OK;
    return error_set(error, RECURD_INVALID, "unknown device \"%s\": use auto, cpu or cuda:N", spec);
}

recurd_status device_open(const char *spec, struct device **device, struct error *error)
{
    *device = NULL;
    if (device_check_spec(spec, error))
        return error->status;
    if (strcasecmp(spec, "auto") == 0)
        return open_auto(device, error);
    if (strcasecmp(spec, "cpu") == 0)
        return backend_open_cpu(device, error);
    const recurd_status status = is_uuid(spec) ? open_cuda(spec, 0, device, error)
                                               : open_cuda(NULL, cuda_index(spec), device, error);
    if (status == RECURD_NOT_FOUND) /* to callers, that status means a model or a sequence */
        return error->status = WITHOUT_A_GPU;
    return status;
}

void device_close(struct device *device)
{
    if (device)
        device->backend->close(device);
}

const struct device_info *device_describe(const struct device *device)
{
    return &device->info;
}

recurd_status device_alloc(struct device *device, enum device_memory where, size_t bytes,
                           void **memory, struct error *error)
{
    *memory = NULL;
    /* An empty tensor still gets an address, since NULL means an absent one. */
    BACKEND_ENTER(device);
    return backend->alloc(device, where, bytes ? bytes : 1, memory, error);
}

void device_free(struct device *device, enum device_memory where, void *memory)
{
    if (!memory)
        return;
    BACKEND_ENTER(device);
    backend->free(device, where, memory);
}

recurd_status device_pin(struct device *device, void *memory, size_t bytes, struct error *error)
{
    const size_t page_bytes = (size_t)sysconf(_SC_PAGESIZE);
    if (bytes == 0 || bytes % page_bytes || (uintptr_t)memory % page_bytes)
        return error_set(error, RECURD_INVALID,
                         "cannot pin %zu bytes at %p: they are not whole pages", bytes, memory);
    BACKEND_ENTER(device);
    return backend->pin(device, memory, bytes, error);
}

void device_unpin(struct device *device, void *memory)
{
    if (!memory)
        return;
    BACKEND_ENTER(device);
    backend->unpin(device, memory);
}

struct device_place device_locate(const struct device *device, const void *address)
{
    BACKEND_ENTER(device);
    return backend->locate(device, address);
}

static recurd_status check_blocks(const struct device *device, size_t bytes, struct error *error)
{
    if (bytes % device->info.block_bytes == 0)
        return RECURD_OK;
    return error_set(error, RECURD_INVALID,
                     "an arena's size must be a multiple of %zu bytes, and %zu is not",
                     device->info.block_bytes, bytes);
}

recurd_status device_arena_create(struct device *device, size_t reserved_bytes,
                                  struct device_arena **arena, struct error *error)
{
    *arena = NULL;
    if (reserved_bytes == 0)
        return error_set(error, RECURD_INVALID, "an arena must reserve at least one block");
    if (check_blocks(device, reserved_bytes, error))
        return error->status;
    BACKEND_ENTER(device);
    return backend->arena_create(device, reserved_bytes, arena, error);
}

recurd_status device_arena_grow(struct device_arena *arena, size_t backed_bytes,
                                struct error *error)
{
    if (check_blocks(arena->device, backed_bytes, error))
        return error->status;
    if (backed_bytes > arena->reserved_bytes)
        return error_set(error, RECURD_INVALID, "an arena that reserved %zu bytes cannot hold %zu",
                         arena->reserved_bytes, backed_bytes);
    if (backed_bytes <= arena->backed_bytes)
        return RECURD_OK;
    if (arena->imported)
        return error_set(error, RECURD_INVALID, "an arena of imported blocks cannot grow");
    BACKEND_ENTER(arena->device);
    const recurd_status status = backend->arena_grow(arena, backed_bytes, error);
    if (status == RECURD_OK)
        arena->backed_bytes = backed_bytes;
    return status;
}

void *device_arena_base(const struct device_arena *arena)
{
    return arena->base;
}

size_t device_arena_backed_bytes(const struct device_arena *arena)
{
    return arena->backed_bytes;
}

recurd_status device_arena_export(struct device_arena *arena, size_t offset,
                                  struct device_block *block, struct error *error)
{
    *block = (struct device_block){.descriptor = -1, .offset = offset};
    if (arena->imported)
        return error_set(error, RECURD_INVALID, "imported blocks cannot be exported");
    if (offset >= arena->backed_bytes || offset % arena->device->info.block_bytes)
        return error_set(error, RECURD_INVALID, "no block starts at %zu in an arena of %zu bytes",
                         offset, arena->backed_bytes);
    BACKEND_ENTER(arena->device);
    return backend->arena_export(arena, block, error);
}

recurd_status device_arena_import(struct device_arena *arena, const struct device_block *block,
                                  struct error *error)
{
    if (arena->backed_bytes > 0 && !arena->imported)
        return error_set(error, RECURD_INVALID, "an arena that has grown cannot import blocks");
    if (check_blocks(arena->device, block->bytes, error))
        return error->status;
    if (block->offset != arena->backed_bytes || block->bytes == 0 ||
        block->bytes > arena->reserved_bytes - arena->backed_bytes)
        return error_set(error, RECURD_INVALID,
                         "a block of %zu bytes at %zu does not continue an arena that has %zu of "
                         "its %zu bytes",
                         block->bytes, block->offset, arena->backed_bytes, arena->reserved_bytes);
    BACKEND_ENTER(arena->device);
    const recurd_status status = backend->arena_import(arena, block, error);
    if (status == RECURD_OK) {
        arena->backed_bytes += block->bytes;
        arena->imported = true;
    }
    return status;
}

void device_arena_destroy(struct device_arena *arena)
{
    if (!arena)
        return;
    BACKEND_ENTER(arena->device);
    backend->arena_destroy(arena);
}

recurd_status device_stream_create(struct device *device, struct device_stream **stream,
                                   struct error *error)
{
    *stream = NULL;
    struct device_stream *self = malloc(sizeof *self);
    if (!self)
        return error_set(error, RECURD_NO_MEMORY, "no memory for a stream");
    *self = (struct device_stream){.device = device};
    BACKEND_ENTER(device);
    const recurd_status status = backend->stream_create(self, error);
    if (status)
        free(self);
    else
        *stream = self;
    return status;
}

void device_stream_destroy(struct device_stream *stream)
{
    if (!stream)
        return;
    BACKEND_ENTER(stream->device);
    backend->stream_destroy(stream);
    free(stream);
}

recurd_status device_stream_borrow(struct device *device, void *native,
                                   struct device_stream *stream, struct error *error)
{
    *stream = (struct device_stream){device, native};
    if (!device->backend->stream_check)
        return RECURD_OK;
    BACKEND_ENTER(device);
    return backend->stream_check(stream, error);
}

bool device_stream_is_recording(const struct device_stream *stream)
{
    BACKEND_ENTER(stream->device);
    return backend->stream_is_recording(stream);
}

recurd_status device_copy(struct device_stream *stream, void *to, const void *from, size_t bytes,
                          struct error *error)
{
    BACKEND_ENTER(stream->device);
    return bytes ? backend->copy(stream, to, from, bytes, error) : RECURD_OK;
}

recurd_status device_fill(struct device_stream *stream, void *to, uint8_t byte, size_t bytes,
                          struct error *error)
{
    BACKEND_ENTER(stream->device);
    return bytes ? backend->fill(stream, to, byte, bytes, error) : RECURD_OK;
}

static recurd_status check_flag(const uint32_t *flag, struct error *error)
{
    if (!flag || (uintptr_t)flag % sizeof *flag)
        return error_set(error, RECURD_INVALID, "a flag cannot be at %p", (const void *)flag);
    return RECURD_OK;
}

recurd_status device_flag_write(struct device_stream *stream, uint32_t *flag, uint32_t value,
                                struct error *error)
{
    if (check_flag(flag, error))
        return error->status;
    BACKEND_ENTER(stream->device);
    return backend->flag_write(stream, flag, value, error);
}

recurd_status device_flag_wait(struct device_stream *stream, const uint32_t *flag, uint32_t value,
                               struct error *error)
{
    if (check_flag(flag, error))
        return error->status;
    BACKEND_ENTER(stream->device);
    return backend->flag_wait(stream, flag, value, error);
}

recurd_status device_event_create(struct device *device, struct device_event **event,
                                  struct error *error)
{
    *event = NULL;
    BACKEND_ENTER(device);
    return backend->event_create(device, event, error);
}

void device_event_destroy(struct device_event *event)
{
    if (!event)
        return;
    BACKEND_ENTER(event->device);
    backend->event_destroy(event);
}

recurd_status device_event_record(struct device_event *event, struct device_stream *stream,
                                  struct error *error)
{
    BACKEND_ENTER(event->device);
    return backend->event_record(event, stream, error);
}

recurd_status device_event_poll(struct device_event *event, bool *done, struct error *error)
{
    BACKEND_ENTER(event->device);
    return backend->event_poll(event, done, error);
}

recurd_status device_event_wait(struct device_event *event, int timeout_ms, struct error *error)
{
    BACKEND_ENTER(event->device);
    return backend->event_wait(event, timeout_ms, error);
}

recurd_status device_event_elapsed(struct device_event *start, struct device_event *end,
                                   double *elapsed_us, struct error *error)
{
    BACKEND_ENTER(start->device);
    return backend->event_elapsed(start, end, elapsed_us, error);
}

recurd_status device_graph_begin(struct device_stream *stream, struct error *error)
{
    BACKEND_ENTER(stream->device);
    return backend->graph_begin(stream, error);
}

recurd_status device_graph_end(struct device_stream *stream, struct device_graph **graph,
                               struct error *error)
{
    *graph = NULL;
    BACKEND_ENTER(stream->device);
    return backend->graph_end(stream, graph, error);
}

recurd_status device_graph_launch(struct device_graph *graph, struct device_stream *stream,
                                  struct error *error)
{
    BACKEND_ENTER(graph->device);
    return backend->graph_launch(graph, stream, error);
}

void device_graph_destroy(struct device_graph *graph)
{
    if (!graph)
        return;
    BACKEND_ENTER(graph->device);
    backend->graph_destroy(graph);
}
