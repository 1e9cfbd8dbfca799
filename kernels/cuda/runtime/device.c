/* The device table on the CUDA runtime: memory, streams, events and graphs. */
#include "kernels/backend_table.h"
#include "kernels/cuda/runtime/gpu.h"

#include <stdio.h>
#include <stdlib.h>

struct gpu_event {
    struct device_event base;
    cudaEvent_t handle;
};

struct gpu_graph {
    struct device_graph base;
    cudaGraphExec_t handle;
};

static cudaEvent_t event_handle(const struct device_event *event)
{
    return ((const struct gpu_event *)event)->handle;
}

/*
 * The runtime works in whichever context is current. Unlike cudaSetDevice(), a push and a pop can
 * also restore a thread that had none. If the push fails, so does the call that follows it.
 */
static void enter(const struct device *device)
{
    const struct gpu_device *gpu = (const struct gpu_device *)device;
    gpu->driver.push_context(gpu->context);
}

static void leave(const struct device *device)
{
    CUcontext left;
    ((const struct gpu_device *)device)->driver.pop_context(&left);
}

static recurd_status gpu_alloc(struct device *device, enum device_memory where, size_t bytes,
                               void **memory, struct error *error)
{
    (void)device;
    if (where == DEVICE_MEMORY_LOCAL)
        return gpu_check(cudaMalloc(memory, bytes), "allocate GPU memory", error);
    return gpu_check(cudaHostAlloc(memory, bytes, cudaHostAllocMapped | cudaHostAllocPortable),
                     "pin host memory", error);
}

static void gpu_free(struct device *device, enum device_memory where, void *memory)
{
    (void)device;
    if (where == DEVICE_MEMORY_LOCAL)
        cudaFree(memory);
    else
        cudaFreeHost(memory);
}

/* Pages that are mapped only for reading are refused unless the call says so. */
static recurd_status gpu_pin(struct device *device, void *memory, size_t bytes, struct error *error)
{
    const unsigned flags = cudaHostRegisterMapped | cudaHostRegisterPortable;
    cudaError_t result = cudaHostRegister(memory, bytes, flags);
    if (result != cudaSuccess && result != cudaErrorMemoryAllocation) {
        (void)cudaGetLastError();
        result = cudaHostRegister(memory, bytes, flags | cudaHostRegisterReadOnly);
    }
    if (gpu_check(result, "pin host memory", error))
        return error->status;
    void *on_gpu = NULL;
    if (cudaHostGetDevicePointer(&on_gpu, memory, 0) == cudaSuccess && on_gpu == memory)
        return RECURD_OK;
    cudaHostUnregister(memory);
    return error_set(error, RECURD_UNSUPPORTED,
                     "%s cannot reach host memory at the host's addresses", device->info.id);
}

static void gpu_unpin(struct device *device, void *memory)
{
    (void)device;
    cudaHostUnregister(memory);
}

static struct device_place gpu_locate(const struct device *device, const void *address)
{
    struct cudaPointerAttributes found;
    if (cudaPointerGetAttributes(&found, address) != cudaSuccess ||
        found.type == cudaMemoryTypeUnregistered)
        return (struct device_place){false, "host memory"};
    if (found.type == cudaMemoryTypeHost)
        return (struct device_place){found.devicePointer == address, "pinned host memory"};
    if (found.type == cudaMemoryTypeManaged)
        return (struct device_place){true, "managed memory"};
    struct device_place place = {.reachable =
                                     found.device == ((const struct gpu_device *)device)->index};
    snprintf(place.name, sizeof place.name, "cuda:%d", found.device);
    return place;
}

static recurd_status gpu_stream_create(struct device_stream *stream, struct error *error)
{
    cudaStream_t handle = NULL;
    const cudaError_t result = cudaStreamCreateWithFlags(&handle, cudaStreamNonBlocking);
    stream->native = handle;
    return gpu_check(result, "create a stream", error);
}

static void gpu_stream_destroy(struct device_stream *stream)
{
    cudaStreamSynchronize(stream->native);
    cudaStreamDestroy(stream->native);
}

/* The legacy stream answers with an error while a stream that it would wait for is recording. */
static bool gpu_stream_is_recording(const struct device_stream *stream)
{
    enum cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    return cudaStreamIsCapturing(stream->native, &capture) == cudaErrorStreamCaptureImplicit ||
           capture != cudaStreamCaptureStatusNone;
}

static recurd_status gpu_copy(struct device_stream *stream, void *to, const void *from,
                              size_t bytes, struct error *error)
{
    return gpu_check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream->native),
                     "queue a copy", error);
}

static recurd_status gpu_fill(struct device_stream *stream, void *to, uint8_t byte, size_t bytes,
                              struct error *error)
{
    return gpu_check(cudaMemsetAsync(to, byte, bytes, stream->native), "queue a fill", error);
}

/* By default the write comes after a fence over the whole system. */
static recurd_status gpu_flag_write(struct device_stream *stream, uint32_t *flag, uint32_t value,
                                    struct error *error)
{
    const struct gpu_device *gpu = (const struct gpu_device *)stream->device;
    return gpu_check_driver(gpu,
                            gpu->driver.write_flag(stream->native, (uintptr_t)flag, value,
                                                   CU_STREAM_WRITE_VALUE_DEFAULT),
                            "queue a write to a flag", error);
}

static recurd_status gpu_flag_wait(struct device_stream *stream, const uint32_t *flag,
                                   uint32_t value, struct error *error)
{
    const struct gpu_device *gpu = (const struct gpu_device *)stream->device;
    return gpu_check_driver(
        gpu,
        gpu->driver.wait_for_flag(stream->native, (uintptr_t)flag, value, CU_STREAM_WAIT_VALUE_GEQ),
        "queue a wait for a flag", error);
}

static recurd_status gpu_event_create(struct device *device, struct device_event **created,
                                      struct error *error)
{
    struct gpu_event *event = calloc(1, sizeof *event);
    if (!event)
        return error_set(error, RECURD_NO_MEMORY, "no memory for an event");
    if (gpu_check(cudaEventCreate(&event->handle), "create an event", error)) {
        free(event);
        return error->status;
    }
    event->base.device = device;
    *created = &event->base;
    return RECURD_OK;
}

static void gpu_event_destroy(struct device_event *event)
{
    cudaEventDestroy(event_handle(event));
    free(event);
}

static recurd_status gpu_event_record(struct device_event *event, struct device_stream *stream,
                                      struct error *error)
{
    return gpu_check(cudaEventRecord(event_handle(event), stream->native), "record an event",
                     error);
}

static recurd_status gpu_event_poll(struct device_event *event, bool *done, struct error *error)
{
    return gpu_poll(event_handle(event), done, error);
}

static recurd_status gpu_event_wait(struct device_event *event, int timeout_ms, struct error *error)
{
    return gpu_wait(event_handle(event), timeout_ms, error);
}

static recurd_status gpu_event_elapsed(struct device_event *start, struct device_event *end,
                                       double *elapsed_us, struct error *error)
{
    float elapsed_ms = 0;
    const cudaError_t result =
        cudaEventElapsedTime(&elapsed_ms, event_handle(start), event_handle(end));
    *elapsed_us = (double)elapsed_ms * 1e3;
    return gpu_check(result, "time two events", error);
}

static recurd_status gpu_graph_begin(struct device_stream *stream, struct error *error)
{
    return gpu_check(cudaStreamBeginCapture(stream->native, cudaStreamCaptureModeRelaxed),
                     "begin a graph", error);
}

static recurd_status gpu_graph_end(struct device_stream *stream, struct device_graph **created,
                                   struct error *error)
{
    cudaGraph_t recorded = NULL;
    if (gpu_check(cudaStreamEndCapture(stream->native, &recorded), "end a graph", error))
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

static recurd_status gpu_graph_launch(struct device_graph *graph, struct device_stream *stream,
                                      struct error *error)
{
    return gpu_check(cudaGraphLaunch(((struct gpu_graph *)graph)->handle, stream->native),
                     "launch a graph", error);
}

static void gpu_graph_destroy(struct device_graph *graph)
{
    cudaGraphExecDestroy(((struct gpu_graph *)graph)->handle);
    free(graph);
}

/* The context stays, as it would for the runtime, since other code may have come to rely on it. */
static void gpu_close(struct device *device)
{
    free(device);
}

const struct backend gpu_backend = {
    .enter = enter, .leave = leave, BACKEND_ENTRIES(BACKEND_INITIALISER, gpu)};
