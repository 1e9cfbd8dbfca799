/* Streams, events and graphs. Each stream is a thread that does its tasks in order. */
#include "tests/emulator/streams.h"

#include <cuda.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum {
    POLL_US = 200
};

struct task {
    struct task *next;
    enum {
        LAUNCH, /* the grid is the payload */
        COPY,   /* from the payload, if there is one */
        FILL,
        WRITE_FLAG,
        AWAIT_FLAG,
        RECORD
    } kind;
    void *to;
    const void *from;
    size_t bytes;
    uint32_t value;
    size_t payload_bytes;
    _Alignas(struct grid) char payload[];
};

/* Also a stream's queue. */
struct CUgraph_st {
    struct task *first, *last;
};

struct CUstream_st {
    struct CUstream_st *next;
    struct CUgraph_st queue, *recording;
    uint64_t queued, done;
    bool started, destroyed;
};

struct CUevent_st {
    int pending;
    bool destroyed;
    struct timespec time;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static struct CUstream_st default_stream; /* heads the list of streams, which are never unlinked */

static cudaStream_t resolve(cudaStream_t stream)
{
    return (uintptr_t)stream <= 2 ? &default_stream : stream;
}

static void append(struct CUgraph_st *list, const struct task *task, const void *payload)
{
    struct task *copy = malloc(sizeof *copy + task->payload_bytes);
    *copy = *task;
    copy->next = NULL;
    if (payload)
        memcpy(copy->payload, payload, task->payload_bytes);
    *(list->first ? &list->last->next : &list->first) = copy;
    list->last = copy;
}

static void perform(const struct task *task)
{
    if (task->kind == LAUNCH)
        grid_run((const struct grid *)task->payload);
    else if (task->kind == COPY)
        memmove(task->to, task->payload_bytes ? task->payload : task->from, task->bytes);
    else if (task->kind == FILL)
        memset(task->to, (int)task->value, task->bytes);
    else if (task->kind == WRITE_FLAG)
        __atomic_store_n((uint32_t *)task->to, task->value, __ATOMIC_SEQ_CST);
    else if (task->kind == AWAIT_FLAG)
        while ((int32_t)(__atomic_load_n((uint32_t *)task->to, __ATOMIC_SEQ_CST) - task->value) < 0)
            usleep(POLL_US);
}

static void *serve(void *argument)
{
    cudaStream_t stream = argument;
    pthread_mutex_lock(&lock);
    while (stream->queue.first || !stream->destroyed) {
        struct task *task = stream->queue.first;
        if (!task) {
            pthread_cond_wait(&changed, &lock);
            continue;
        }
        pthread_mutex_unlock(&lock);
        perform(task);
        pthread_mutex_lock(&lock);
        if (task->kind == RECORD) {
            cudaEvent_t event = task->to;
            clock_gettime(CLOCK_MONOTONIC, &event->time);
            if (--event->pending == 0 && event->destroyed)
                free(event);
        }
        stream->queue.first = task->next;
        stream->done++;
        free(task);
        pthread_cond_broadcast(&changed);
    }
    pthread_mutex_unlock(&lock);
    return NULL;
}

static void start(cudaStream_t stream)
{
    pthread_t thread;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if (pthread_create(&thread, NULL, serve, stream) != 0)
        die("cannot start a thread for a stream");
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_detach(thread);
    stream->started = true;
}

static cudaError_t submit(cudaStream_t stream, const struct task *task, const void *payload)
{
    stream = resolve(stream);
    pthread_mutex_lock(&lock);
    append(stream->recording ? stream->recording : &stream->queue, task, payload);
    if (!stream->recording) {
        stream->queued++;
        if (task->kind == RECORD)
            ((cudaEvent_t)task->to)->pending++;
        if (!stream->started)
            start(stream);
        pthread_cond_broadcast(&changed);
    }
    pthread_mutex_unlock(&lock);
    return cudaSuccess;
}

/* Call it with the lock held. */
static void drain(cudaStream_t stream)
{
    for (const uint64_t queued = stream->queued; stream->done < queued;)
        pthread_cond_wait(&changed, &lock);
}

/* Null unless the device can reach all the bytes. */
static void *reachable(uint64_t address, size_t bytes)
{
    return range_holds(allocation_find(address), address, bytes) ? allocation_on_host(address)
                                                                 : NULL;
}

cudaError_t stream_launch(cudaStream_t stream, const struct grid *grid)
{
    const size_t bytes = sizeof *grid + grid->program->parameter_bytes;
    return submit(stream, &(struct task){.kind = LAUNCH, .payload_bytes = bytes}, grid);
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name,misc-unused-parameters) */
#pragma GCC diagnostic ignored "-Wunused-parameter"

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags)
{
    *stream = calloc(1, sizeof **stream);
    pthread_mutex_lock(&lock);
    (*stream)->next = default_stream.next;
    default_stream.next = *stream;
    pthread_mutex_unlock(&lock);
    return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream)
{
    pthread_mutex_lock(&lock);
    stream->destroyed = true;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream)
{
    pthread_mutex_lock(&lock);
    drain(resolve(stream));
    pthread_mutex_unlock(&lock);
    return resolve(stream)->recording ? cudaErrorStreamCaptureUnsupported : cudaSuccess;
}

cudaError_t cudaDeviceSynchronize(void)
{
    pthread_mutex_lock(&lock);
    for (cudaStream_t stream = &default_stream; stream; stream = stream->next)
        drain(stream);
    pthread_mutex_unlock(&lock);
    return cudaSuccess;
}

/* Host memory that is not pinned is read, or written, before this returns. */
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind,
                            cudaStream_t stream)
{
    const uint64_t target = (uintptr_t)to, source = (uintptr_t)from;
    const bool reads_late = reachable(source, bytes), writes_late = reachable(target, bytes);
    if (bytes && ((source & WINDOW_MASK && !reads_late) || (target & WINDOW_MASK && !writes_late)))
        return cudaErrorInvalidValue;
    const bool recorded = resolve(stream)->recording;
    const struct task task = {.kind = COPY,
                              .to = allocation_on_host(target),
                              .from = allocation_on_host(source),
                              .bytes = bytes,
                              .payload_bytes = reads_late || recorded ? 0 : bytes};
    submit(stream, &task, task.from);
    return writes_late || recorded ? cudaSuccess : cudaStreamSynchronize(stream);
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind)
{
    const cudaError_t result = cudaMemcpyAsync(to, from, bytes, kind, NULL);
    return result ? result : cudaStreamSynchronize(NULL);
}

cudaError_t cudaMemsetAsync(void *to, int byte, size_t bytes, cudaStream_t stream)
{
    const struct task task = {
        .kind = FILL, .to = reachable((uintptr_t)to, bytes), .bytes = bytes, .value = byte};
    return !bytes ? cudaSuccess : task.to ? submit(stream, &task, NULL) : cudaErrorInvalidValue;
}

static CUresult submit_flag(CUstream stream, CUdeviceptr flag, struct task task)
{
    task.to = reachable(flag, sizeof task.value);
    if (!task.to || flag % sizeof task.value)
        return CUDA_ERROR_INVALID_VALUE;
    submit(stream, &task, NULL);
    return CUDA_SUCCESS;
}

CUresult cuStreamWriteValue32(CUstream stream, CUdeviceptr flag, cuuint32_t value, unsigned flags)
{
    return submit_flag(stream, flag, (struct task){.kind = WRITE_FLAG, .value = value});
}

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr flag, cuuint32_t value, unsigned flags)
{
    return submit_flag(stream, flag, (struct task){.kind = AWAIT_FLAG, .value = value});
}

cudaError_t cudaEventCreate(cudaEvent_t *event)
{
    *event = calloc(1, sizeof **event);
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event)
{
    pthread_mutex_lock(&lock);
    event->destroyed = true;
    if (event->pending == 0)
        free(event);
    pthread_mutex_unlock(&lock);
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream)
{
    return submit(stream, &(struct task){.kind = RECORD, .to = event}, NULL);
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags)
{
    return cudaEventRecord(event, stream);
}

/* Callers poll in a tight loop, which would take a core from the kernels. */
cudaError_t cudaEventQuery(cudaEvent_t event)
{
    pthread_mutex_lock(&lock);
    const bool pending = event->pending;
    pthread_mutex_unlock(&lock);
    if (pending)
        usleep(POLL_US);
    return pending ? cudaErrorNotReady : cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float *elapsed_ms, cudaEvent_t first, cudaEvent_t last)
{
    if (cudaEventQuery(first) || cudaEventQuery(last))
        return cudaErrorNotReady;
    *elapsed_ms = (float)(last->time.tv_sec - first->time.tv_sec) * 1e3F +
                  (float)(last->time.tv_nsec - first->time.tv_nsec) / 1e6F;
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode)
{
    if (resolve(stream) == &default_stream || stream->recording)
        return cudaErrorStreamCaptureUnsupported;
    stream->recording = calloc(1, sizeof *stream->recording);
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status)
{
    *status =
        resolve(stream)->recording ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph)
{
    *graph = resolve(stream)->recording;
    resolve(stream)->recording = NULL;
    return *graph ? cudaSuccess : cudaErrorIllegalState;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *replay, cudaGraph_t graph,
                                 unsigned long long flags)
{
    cudaGraph_t copy = calloc(1, sizeof *copy);
    for (const struct task *task = graph->first; task; task = task->next)
        append(copy, task, task->payload);
    *replay = (cudaGraphExec_t)copy;
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t replay, cudaStream_t stream)
{
    for (const struct task *task = ((cudaGraph_t)replay)->first; task; task = task->next)
        submit(stream, task, task->payload);
    return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph)
{
    while (graph->first) {
        struct task *task = graph->first;
        graph->first = task->next;
        free(task);
    }
    free(graph);
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t replay)
{
    return cudaGraphDestroy((cudaGraph_t)replay);
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name,misc-unused-parameters) */
