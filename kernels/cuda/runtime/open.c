/* Finds the driver and a GPU, and joins the GPU's primary context. */
#include "kernels/cuda/runtime/gpu.h"
#include "kernels/no_gpu.h"

#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum {
    OLDEST_CAPABILITY = 80,
    LEAST_SHARED_BYTES = 99 << 10, /* for a block, at compute capability 8.6, 8.9 and 12.0 */
    DRIVER_API_VERSION = 12000 /* selects the _v2 forms of the context, UUID and flag functions */
};

static recurd_status find_driver(struct gpu_driver *driver, struct error *error)
{
    const struct {
        const char *name;
        void *function;
    } entries[] = {
        {"cuGetErrorString", &driver->error_string},
        {"cuDeviceGet", &driver->get_card},
        {"cuDeviceGetUuid", &driver->get_uuid},
        {"cuDeviceGetAttribute", &driver->get_attribute},
        {"cuDevicePrimaryCtxRetain", &driver->retain_context},
        {"cuCtxPushCurrent", &driver->push_context},
        {"cuCtxPopCurrent", &driver->pop_context},
        {"cuMemGetAllocationGranularity", &driver->granularity},
        {"cuMemAddressReserve", &driver->reserve},
        {"cuMemAddressFree", &driver->unreserve},
        {"cuMemCreate", &driver->create},
        {"cuMemRelease", &driver->release},
        {"cuMemMap", &driver->map},
        {"cuMemUnmap", &driver->unmap},
        {"cuMemSetAccess", &driver->set_access},
        {"cuMemExportToShareableHandle", &driver->export_handle},
        {"cuMemImportFromShareableHandle", &driver->import_handle},
        {"cuStreamWriteValue32", &driver->write_flag},
        {"cuStreamWaitValue32", &driver->wait_for_flag},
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

static bool has_device_files(void)
{
    glob_t files;
    const bool found = glob("/dev/nvidia[0-9]*", GLOB_NOSORT, NULL, &files) == 0;
    globfree(&files);
    return found;
}

/* RECURD_NOT_FOUND only if there is no GPU for this process. A stub library is no driver. */
static recurd_status count_gpus(int *count, struct error *error)
{
    const cudaError_t result = cudaGetDeviceCount(count);
    if (result == cudaSuccess && *count > 0)
        return RECURD_OK;
    const bool works = result == cudaSuccess || result == cudaErrorNoDevice;
    struct no_gpu found = {.runtime_version = CUDART_VERSION,
                           .failure = works ? NULL : cudaGetErrorString(result),
                           .has_device_files = has_device_files(),
                           .visible_devices = getenv("CUDA_VISIBLE_DEVICES")};
    if (result != cudaErrorStubLibrary)
        cudaDriverGetVersion(&found.driver_version);
    return no_gpu_explain(&found, error);
}

/* Takes the GPU with this index, without making a context on it. The UUID is nvidia-smi's. */
static recurd_status identify(struct gpu_device *gpu, int index, CUdevice *card,
                              struct error *error)
{
    CUuuid uuid;
    if (gpu_check_driver(gpu, gpu->driver.get_card(card, index), "find a GPU", error) ||
        gpu_check_driver(gpu, gpu->driver.get_uuid(&uuid, *card), "identify a GPU", error))
        return error->status;
    gpu->index = index;
    char *text = gpu->base.info.uuid;
    size_t used = 0;
    for (size_t i = 0; i < sizeof uuid.bytes; i++) {
        const char *before = i == 0 ? "GPU-" : i >= 4 && i <= 10 && i % 2 == 0 ? "-" : "";
        used += (size_t)snprintf(text + used, sizeof gpu->base.info.uuid - used, "%s%02x", before,
                                 (unsigned char)uuid.bytes[i]);
    }
    return RECURD_OK;
}

static recurd_status find_gpu(struct gpu_device *gpu, const char *uuid, int index, CUdevice *card,
                              struct error *error)
{
    int count = 0;
    recurd_status status = count_gpus(&count, error);
    if (status == RECURD_OK)
        status = find_driver(&gpu->driver, error);
    if (status)
        return status;
    if (!uuid && index >= count)
        return error_set(error, RECURD_DEVICE, "there is no cuda:%d; this machine has %d GPU%s",
                         index, count, count == 1 ? "" : "s");
    if (!uuid)
        return identify(gpu, index, card, error);
    for (int i = 0; i < count; i++) {
        if (identify(gpu, i, card, error))
            return error->status;
        if (strcasecmp(gpu->base.info.uuid, uuid) == 0)
            return RECURD_OK;
    }
    return error_set(error, RECURD_DEVICE, "this process cannot see %s; check CUDA_VISIBLE_DEVICES",
                     uuid);
}

/* A driver too old to know the attribute counts as having no MPS. */
static bool uses_mps(const struct gpu_device *gpu, CUdevice card)
{
    int enabled = 0;
    return gpu->driver.get_attribute(&enabled, CU_DEVICE_ATTRIBUTE_MPS_ENABLED, card) ==
               CUDA_SUCCESS &&
           enabled;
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
    const char *small = getenv("RECURD_TEST_SMALL_GPU");
    gpu->most_shared_bytes =
        small && strcmp(small, "1") == 0 ? LEAST_SHARED_BYTES : card.sharedMemPerBlockOptin;
    gpu->l2_bytes = (size_t)card.l2CacheSize;
    snprintf(info->id, sizeof info->id, "cuda:%d", gpu->index);
    snprintf(info->name, sizeof info->name, "%.*s", (int)sizeof info->name - 1, card.name);
    if (info->compute_capability < OLDEST_CAPABILITY)
        return error_set(error, RECURD_UNSUPPORTED,
                         "%s has compute capability %d.%d, and 8.0 or later is needed", info->name,
                         card.major, card.minor);
    return RECURD_OK;
}

/* The first use of a GPU may come during a capture, whose strict modes forbid loading kernels. */
static recurd_status prepare(struct gpu_device *gpu, CUdevice card, struct error *error)
{
    if (gpu_check_driver(gpu, gpu->driver.retain_context(&gpu->context, card), "open the GPU",
                         error))
        return error->status;
    BACKEND_ENTER(&gpu->base);
    (void)backend;
    enum cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
    const bool failed = describe(gpu, error) ||
                        gpu_arena_block_bytes(gpu, &gpu->base.info.block_bytes, error) ||
                        gpu_load_kernels(gpu, error);
    cudaThreadExchangeStreamCaptureMode(&mode);
    return failed ? error->status : RECURD_OK;
}

recurd_status backend_open_cuda(const char *uuid, int index, struct device **device,
                                struct error *error)
{
    struct gpu_device *gpu = calloc(1, sizeof *gpu);
    if (!gpu)
        return error_set(error, RECURD_NO_MEMORY, "no memory for a device");
    gpu->base.backend = &gpu_backend;
    CUdevice card = 0;
    recurd_status status = find_gpu(gpu, uuid, index, &card, error);
    if (status == RECURD_OK)
        status = prepare(gpu, card, error);
    if (status) {
        free(gpu);
        return status;
    }
    gpu->base.info.mps = uses_mps(gpu, card);
    *device = &gpu->base;
    return RECURD_OK;
}
