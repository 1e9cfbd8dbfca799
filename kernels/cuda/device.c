/* The device table on the CUDA runtime: memory, streams, events and graphs. */
#include "kernels/cuda/gpu.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum {
    OLDEST_CAPABILITY = 80,
    DRIVER_API_VERSION = 12000
};

struct gpu_event {
    struct device_event base;
    cudaEvent_t handle;
};

struct gpu_graph {
    struct device_graph base;
    cudaGraphExec_t handle;
};

static cudaStream_t stream_handle(const struct device_stream *stream)
{
    return ((const struct gpu_stream *)stream)->handle;
}

static cudaEvent_t event_handle(const struct device_event *event)
{
    return ((const struct gpu_event *)event)->handle;
}

recurd_status gpu_check(cudaError_t result, const char *action, struct error *error)
{
    if (result == cudaSuccess)
        return RECURD_OK;
    (void)cudaGetLastError(); /* or a later, innocent call would report it again */
    return error_set(error, result == cudaErrorMemoryAllocation ? RECURD_NO_MEMORY : RECURD_DEVICE,
                     "cannot %s: %s", action, cudaGetErrorString(result));
}

recurd_status gpu_check_driver(const struct gpu_device *gpu, CUresult result, const char *action,
                               struct error *error)
{
    if (result == CUDA_SUCCESS)
        return RECURD_OK;
    const char *cause = NULL;
    gpu->driver.error_string(result, &cause);
    return error_set(error, result == CUDA_ERROR_OUT_OF_MEMORY ? RECURD_NO_MEMORY : RECURD_DEVICE,
                     "cannot %s: %s", action, cause ? cause : "unknown driver error");
}

recurd_status gpu_select(const struct device *device, struct error *error)
{
    return gpu_check(cudaSetDevice(((const struct gpu_device *)device)->index), "select the GPU",
                     error);
}

static recurd_status gpu_alloc(struct device *device, enum device_memory where, size_t bytes,
                               void **memory, struct error *error)
{
    if (gpu_select(device, error))
        return error->status;
    if (where == DEVICE_MEMORY_LOCAL)
        return gpu_check(cudaMalloc(memory, bytes), "allocate GPU memory", error);
    return gpu_check(cudaHostAlloc(memory, bytes, cudaHostAllocMapped | cudaHostAllocPortable),
                     "pin host memory", error);
}

static void gpu_free(struct device *device, enum device_memory where, void *memory)
{
    cudaSetDevice(((struct gpu_device *)device)->index);
    if (where == DEVICE_MEMORY_LOCAL)
        cudaFree(memory);
    else
        cudaFreeHost(memory);
}

static recurd_status stream_create(struct device *device, struct device_stream **created,
                                   struct error *error)
{
    struct gpu_stream *stream = calloc(1, sizeof *stream);
    if (!stream)
        return error_set(error, RECURD_NO_MEMORY, "no memory for a stream");
    if (gpu_select(device, error) ||
        gpu_check(cudaStreamCreateWithFlags(&stream->handle, cudaStreamNonBlocking),
                  "create a stream", error)) {
        free(stream);
        return error->status;
    }
    stream->base.device = device;
    *created = &stream->base;
    return RECURD_OK;
}

static void stream_destroy(struct device_stream *stream)
{
    cudaStreamSynchronize(stream_handle(stream));
    cudaStreamDestroy(stream_handle(stream));
    free(stream);
}

static recurd_status copy(struct device_stream *stream, void *to, const void *from, size_t bytes,
                          struct error *error)
{
    if (gpu_select(stream->device, error))
        return error->status;
    return gpu_check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_handle(stream)),
                     "queue a copy", error);
}

static recurd_status fill(struct device_stream *stream, void *to, uint8_t byte, size_t bytes,
                          struct error *error)
{
    if (gpu_select(stream->device, error))
        return error->status;
    return gpu_check(cudaMemsetAsync(to, byte, bytes, stream_handle(stream)), "queue a fill",
                     error);
}

static recurd_status event_create(struct device *device, struct device_event **created,
                                  struct error *error)
{
    struct gpu_event *event = calloc(1, sizeof *event);
    if (!event)
        return error_set(error, RECURD_NO_MEMORY, "no memory for an event");
    if (gpu_select(device, error) ||
        gpu_check(cudaEventCreate(&event->handle), "create an event", error)) {
        free(event);
        return error->status;
    }
    event->base.device = device;
    *created = &event->base;
    return RECURD_OK;
}

static void event_destroy(struct device_event *event)
{
    cudaEventDestroy(event_handle(event));
    free(event);
}

static recurd_status event_record(struct device_event *event, struct device_stream *stream,
                                  struct error *error)
{
    return gpu_check(cudaEventRecord(event_handle(event), stream_handle(stream)), "record an event",
                     error);
}

static recurd_status poll_handle(cudaEvent_t event, bool *done, struct error *error)
{
    const cudaError_t result = cudaEventQuery(event);
    *done = result == cudaSuccess;
    return result == cudaErrorNotReady ? RECURD_OK : gpu_check(result, "finish GPU work", error);
}

static recurd_status event_poll(struct device_event *event, bool *done, struct error *error)
{
    return poll_handle(event_handle(event), done, error);
}

static int64_t now_ms(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

recurd_status gpu_wait(cudaEvent_t event, int timeout_ms, struct error *error)
{
    const int64_t deadline_ms = now_ms() + timeout_ms;
    for (;;) {
        bool done = false;
        const recurd_status status = poll_handle(event, &done, error);
        if (status || done)
            return status;
        if (now_ms() > deadline_ms)
            return error_set(error, RECURD_TIMEOUT, "the GPU is still busy after %d ms",
                             timeout_ms);
        sched_yield();
    }
}

static recurd_status event_wait(struct device_event *event, int timeout_ms, struct error *error)
{
    return gpu_wait(event_handle(event), timeout_ms, error);
}

static recurd_status event_elapsed(struct device_event *start, struct device_event *end,
                                   double *elapsed_us, struct error *error)
{
    float elapsed_ms = 0;
    const cudaError_t result =
        cudaEventElapsedTime(&elapsed_ms, event_handle(start), event_handle(end));
    *elapsed_us = (double)elapsed_ms * 1e3;
    return gpu_check(result, "time two events", error);
}

static recurd_status graph_begin(struct device_stream *stream, struct error *error)
{
    return gpu_check(cudaStreamBeginCapture(stream_handle(stream), cudaStreamCaptureModeRelaxed),
                     "begin a graph", error);
}

static recurd_status graph_end(struct device_stream *stream, struct device_graph **created,
                               struct error *error)
{
    cudaGraph_t recorded = NULL;
    if (gpu_check(cudaStreamEndCapture(stream_handle(stream), &recorded), "end a graph", error))
        return error->status;
    struct gpu_graph *graph = calloc(1, sizeof *graph);
    const cudaError_t result =
        graph ? cudaGraphInstantiate(&graph->handle, recorded, 0) : cudaErrorMemoryAllocation;
    cudaGraphDestroy(recorded);
    if (result != cudaSuccess) {
        free(graph);
        return gpu_check(result, "instantiate a graph", error);
    }
    graph->base.device = stream->device;
    *created = &graph->base;
    return RECURD_OK;
}

static recurd_status graph_launch(struct device_graph *graph, struct device_stream *stream,
                                  struct error *error)
{
    return gpu_check(cudaGraphLaunch(((struct gpu_graph *)graph)->handle, stream_handle(stream)),
                     "launch a graph", error);
}

static void graph_destroy(struct device_graph *graph)
{
    cudaGraphExecDestroy(((struct gpu_graph *)graph)->handle);
    free(graph);
}

static void gpu_close(struct device *device)
{
    free(device);
}

static const struct backend gpu_backend = {
    .close = gpu_close,
    .alloc = gpu_alloc,
    .free = gpu_free,
    .arena_create = gpu_arena_create,
    .arena_grow = gpu_arena_grow,
    .arena_destroy = gpu_arena_destroy,
    .stream_create = stream_create,
    .stream_destroy = stream_destroy,
    .copy = copy,
    .fill = fill,
    .event_create = event_create,
    .event_destroy = event_destroy,
    .event_record = event_record,
    .event_poll = event_poll,
    .event_wait = event_wait,
    .event_elapsed = event_elapsed,
    .graph_begin = graph_begin,
    .graph_end = graph_end,
    .graph_launch = graph_launch,
    .graph_destroy = graph_destroy,
    .plan = gpu_plan,
    .launch = gpu_launch,
    .profile = gpu_profile,
};

static recurd_status find_driver(struct gpu_driver *driver, struct error *error)
{
    const struct {
        const char *name;
        void *function;
    } entries[] = {
        {"cuGetErrorString", &driver->error_string},
        {"cuMemGetAllocationGranularity", &driver->granularity},
        {"cuMemAddressReserve", &driver->reserve},
        {"cuMemAddressFree", &driver->unreserve},
        {"cuMemCreate", &driver->create},
        {"cuMemRelease", &driver->release},
        {"cuMemMap", &driver->map},
        {"cuMemUnmap", &driver->unmap},
        {"cuMemSetAccess", &driver->set_access},
        {"cuTensorMapEncodeTiled", &driver->encode_tensor_map},
    };
    for (size_t i = 0; i < sizeof entries / sizeof *entries; i++) {
        enum cudaDriverEntryPointQueryResult found = cudaDriverEntryPointSymbolNotFound;
        cudaGetDriverEntryPointByVersion(entries[i].name, entries[i].function, DRIVER_API_VERSION,
                                         cudaEnableDefault, &found);
        if (found != cudaDriverEntryPointSuccess)
            return error_set(error, RECURD_DEVICE, "the NVIDIA driver has no %s; update it",
                             entries[i].name);
    }
    return RECURD_OK;
}

static recurd_status find_gpu(int index, struct error *error)
{
    int driver_version = 0;
    cudaDriverGetVersion(&driver_version);
    if (driver_version == 0)
        return error_set(error, RECURD_DEVICE, "no NVIDIA driver is installed");
    int count = 0;
    if (gpu_check(cudaGetDeviceCount(&count), "find a GPU", error))
        return error->status;
    if (index >= count)
        return error_set(error, RECURD_DEVICE, "there is no cuda:%d; this machine has %d GPU%s",
                         index, count, count == 1 ? "" : "s");
    return RECURD_OK;
}

static recurd_status describe(struct gpu_device *gpu, struct error *error)
{
    struct device_info *info = &gpu->base.info;
    struct cudaDeviceProp card;
    size_t total_bytes = 0;
    if (gpu_check(cudaGetDeviceProperties(&card, gpu->index), "query the GPU", error) ||
        gpu_check(cudaMemGetInfo(&info->free_bytes, &total_bytes), "query GPU memory", error))
        return error->status;
    info->kind = DEVICE_CUDA;
    info->processors = card.multiProcessorCount;
    info->compute_capability = card.major * 10 + card.minor;
    snprintf(info->id, sizeof info->id, "cuda:%d", gpu->index);
    snprintf(info->name, sizeof info->name, "%.*s", (int)sizeof info->name - 1, card.name);
    if (info->compute_capability < OLDEST_CAPABILITY)
        return error_set(error, RECURD_UNSUPPORTED,
                         "%s has compute capability %d.%d, and 8.0 or later is needed", info->name,
                         card.major, card.minor);
    return RECURD_OK;
}

recurd_status backend_open_cuda(int index, struct device **device, struct error *error)
{
    if (find_gpu(index, error))
        return error->status;
    struct gpu_device *gpu = calloc(1, sizeof *gpu);
    if (!gpu)
        return error_set(error, RECURD_NO_MEMORY, "no memory for a device");
    gpu->base.backend = &gpu_backend;
    gpu->index = index;
    if (gpu_select(&gpu->base, error) || describe(gpu, error) || find_driver(&gpu->driver, error) ||
        gpu_arena_block_bytes(gpu, &gpu->base.info.block_bytes, error) ||
        gpu_load_kernels(gpu, error)) {
        free(gpu);
        return error->status;
    }
    *device = &gpu->base;
    return RECURD_OK;
}
