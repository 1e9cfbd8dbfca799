/* Arenas on the driver's virtual memory: one reserved range, and one exportable block per growth.
 */
#include "kernels/cuda/gpu.h"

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
    if (gpu_select(device, error) ||
        gpu_check_driver(gpu, gpu->driver.reserve(&arena->address, reserved_bytes, 0, 0, 0),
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

static CUresult map_block(const struct gpu_device *gpu, struct block *block)
{
    const struct gpu_driver *driver = &gpu->driver;
    const CUmemAllocationProp properties = block_properties(gpu);
    const CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};

    CUresult result = driver->create(&block->handle, block->bytes, &properties, 0);
    if (result != CUDA_SUCCESS)
        return result;
    result = driver->map(block->address, block->bytes, 0, block->handle, 0);
    if (result == CUDA_SUCCESS) {
        result = driver->set_access(block->address, block->bytes, &access, 1);
        if (result != CUDA_SUCCESS)
            driver->unmap(block->address, block->bytes);
    }
    if (result != CUDA_SUCCESS)
        driver->release(block->handle);
    return result;
}

recurd_status gpu_arena_grow(struct device_arena *base, size_t backed_bytes, struct error *error)
{
    struct gpu_arena *arena = (struct gpu_arena *)base;
    const struct gpu_device *gpu = (const struct gpu_device *)base->device;
    struct block *block = malloc(sizeof *block);
    if (!block)
        return error_set(error, RECURD_NO_MEMORY, "no memory to grow an arena");
    *block = (struct block){
        .earlier = arena->latest,
        .address = arena->address + base->backed_bytes,
        .bytes = backed_bytes - base->backed_bytes,
    };
    if (gpu_select(base->device, error) ||
        gpu_check_driver(gpu, map_block(gpu, block), "map more GPU memory", error)) {
        free(block);
        return error->status;
    }
    arena->latest = block;
    return RECURD_OK;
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
