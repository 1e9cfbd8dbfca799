/* How CUDA calls and queued work have ended, as statuses. */
#include "kernels/cuda/runtime/gpu.h"
#include "protocol/base/clock.h"

#include <sched.h>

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

recurd_status gpu_poll(cudaEvent_t event, bool *done, struct error *error)
{
    const cudaError_t result = cudaEventQuery(event);
    *done = result == cudaSuccess;
    return result == cudaErrorNotReady ? RECURD_OK : gpu_check(result, "finish GPU work", error);
}

recurd_status gpu_wait(cudaEvent_t event, int timeout_ms, struct error *error)
{
    const int64_t deadline_ms = clock_now_ns() / 1000000 + timeout_ms;
    for (;;) {
        bool done = false;
        const recurd_status status = gpu_poll(event, &done, error);
        if (status || done)
            return status;
        if (clock_now_ns() / 1000000 > deadline_ms)
            return error_set(error, RECURD_TIMEOUT, "the GPU is still busy after %d ms",
                             timeout_ms);
        sched_yield();
    }
}
