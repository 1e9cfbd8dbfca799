/* Arenas on the driver's virtual memory: one reserved range, and one exportable block per growth.
 */
#include "kernels/cuda/runtime/gpu.h"

#include <fcntl.h>
#include <stdlib.h>

struct block {
    struct block *earlier;
    CUmemGenericAllocationHandle handle;
    CUdeviceptr address;
    size_t bytes;
};

struct gpu_arena {
    struct device_arena base;
    CUdeviceptr address;
    struct block *latest;
};

static CUmemAllocationProp block_properties(const struct gpu_device *gpu)
{
    return (CUmemAllocationProp){
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
        .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = gpu->index},
    };
}

recurd_status gpu_arena_block_bytes(const struct gpu_device *gpu, size_t *bytes,
                                    struct error *error)
{
    const CUmemAllocationProp properties = block_properties(gpu);
    return gpu_check_driver(
        gpu, gpu->driver.granularity(bytes, &properties, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED),
        "query the GPU's page size", error);
}

recurd_status gpu_arena_create(struct device *device, size_t reserved_bytes,
                               struct device_arena **created, struct error *error)
{
    const struct gpu_device *gpu = (const struct gpu_device *)device;
    struct gpu_arena *arena = calloc(1, sizeof *arena);
    if (!arena)
        return error_set(error, RECURD_NO_MEMORY, "no memory for an arena");
    if (gpu_check_driver(gpu, gpu->driver.reserve(&arena->address, reserved_bytes, 0, 0, 0),
                         "reserve GPU addresses", error)) {
        free(arena);
        return error->status;
    }
    arena->base = (struct device_arena){
        .device = device,
        .base = (void *)arena->address, /* NOLINT(performance-no-int-to-ptr): the driver's type */
        .reserved_bytes = reserved_bytes,
    };
    *created = &arena->base;
    return RECURD_OK;
}

static CUresult map_block(const struct gpu_device *gpu, const struct block *block)
{
    const struct gpu_driver *driver = &gpu->driver;
    const CUmemAccessDesc access = {block_properties(gpu).location,
                                    CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUresult result = driver->map(block->address, block->bytes, 0, block->handle, 0);
    if (result != CUDA_SUCCESS)
        return result;
    result = driver->set_access(block->address, block->bytes, &access, 1);
    if (result != CUDA_SUCCESS)
        driver->unmap(block->address, block->bytes);
    return result;
}

/* Maps an allocation after the last block. The handle is the arena's, even if that fails. */
static recurd_status append(struct gpu_arena *arena, CUmemGenericAllocationHandle handle,
                            size_t bytes, struct error *error)
{
    const struct gpu_device *gpu = (const struct gpu_device *)arena->base.device;
    struct block *block = malloc(sizeof *block);
    CUresult result = CUDA_ERROR_OUT_OF_MEMORY;
    if (block) {
        *block =
            (struct block){arena->latest, handle, arena->address + arena->base.backed_bytes, bytes};
        result = map_block(gpu, block);
    }
    if (result == CUDA_SUCCESS) {
        arena->latest = block;
    } else {
        gpu->driver.release(handle);
        free(block);
    }
    return gpu_check_driver(gpu, result, "map more GPU memory", error);
}

recurd_status gpu_arena_grow(struct device_arena *base, size_t backed_bytes, struct error *error)
{
    const struct gpu_device *gpu = (const struct gpu_device *)base->device;
    const CUmemAllocationProp properties = block_properties(gpu);
    const size_t bytes = backed_bytes - base->backed_bytes;
    CUmemGenericAllocationHandle handle = 0;
    if (gpu_check_driver(gpu, gpu->driver.create(&handle, bytes, &properties, 0),
                         "allocate more GPU memory", error))
        return error->status;
    return append((struct gpu_arena *)base, handle, bytes, error);
}

recurd_status gpu_arena_export(struct device_arena *base, struct device_block *exported,
                               struct error *error)
{
    const struct gpu_arena *arena = (const struct gpu_arena *)base;
    const struct gpu_device *gpu = (const struct gpu_device *)base->device;
    const struct block *block = arena->latest;
    while (block && block->address != arena->address + exported->offset)
        block = block->earlier;
    if (!block)
        return error_set(error, RECURD_INVALID, "no block starts at %zu", exported->offset);
    if (gpu_check_driver(gpu,
                         gpu->driver.export_handle(&exported->descriptor, block->handle,
                                                   CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0),
                         "export GPU memory", error))
        return error->status;
    fcntl(exported->descriptor, F_SETFD, FD_CLOEXEC);
    exported->bytes = block->bytes;
    return RECURD_OK;
}

recurd_status gpu_arena_import(struct device_arena *base, const struct device_block *imported,
                               struct error *error)
{
    const struct gpu_device *gpu = (const struct gpu_device *)base->device;
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): the driver takes the number in a pointer */
    void *descriptor = (void *)(intptr_t)imported->descriptor;
    CUmemGenericAllocationHandle handle = 0;
    if (gpu_check_driver(gpu,
                         gpu->driver.import_handle(&handle, descriptor,
                                                   CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR),
                         "import GPU memory", error))
        return error->status;
    return append((struct gpu_arena *)base, handle, imported->bytes, error);
}

void gpu_arena_destroy(struct device_arena *base)
{
    struct gpu_arena *arena = (struct gpu_arena *)base;
    const struct gpu_driver *driver = &((const struct gpu_device *)base->device)->driver;
    while (arena->latest) {
        struct block *block = arena->latest;
        arena->latest = block->earlier;
        driver->unmap(block->address, block->bytes);
        driver->release(block->handle);
        free(block);
    }
    driver->unreserve(arena->address, base->reserved_bytes);
    free(arena);
}
