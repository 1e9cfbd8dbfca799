/* The runtime's memory calls, and the driver's virtual memory, whose handles are memfds. */
#include "tests/emulator/allocations.h"

#include "tests/emulator/block.h"
#include "tests/emulator/streams.h"

#include <cuda.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define CAPACITY (16ULL << 30)
#define GRANULE (2U << 20)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct range *ranges;
static int range_count;

char *allocation_on_host(uint64_t address)
{
    return (char *)(address & ~DEVICE_WINDOW); /* NOLINT(performance-no-int-to-ptr) */
}

static uint64_t add(uint64_t start, size_t bytes)
{
    pthread_mutex_lock(&lock);
    *APPEND(ranges, range_count) = (struct range){start, bytes, allocation_on_host(start)};
    pthread_mutex_unlock(&lock);
    return start;
}

/* Like the real calls, waits for the work that may still use the memory. */
static bool withdraw(uint64_t start)
{
    cudaDeviceSynchronize();
    pthread_mutex_lock(&lock);
    int i = 0;
    while (i < range_count && ranges[i].start != start)
        i++;
    const bool found = i < range_count;
    if (found)
        ranges[i] = ranges[--range_count];
    pthread_mutex_unlock(&lock);
    return found;
}

struct range allocation_find(uint64_t address)
{
    struct range found = {0};
    pthread_mutex_lock(&lock);
    for (int i = 0; i < range_count; i++) {
        if (!found.bytes && range_holds(ranges[i], address, 1)) {
            found = ranges[i];
            i = -1;
        } else if (found.bytes && ranges[i].start == found.start + found.bytes) {
            found.bytes += ranges[i].bytes;
            i = -1;
        }
    }
    pthread_mutex_unlock(&lock);
    return found;
}

static uint64_t create(uint64_t window, size_t bytes, int fill)
{
    void *memory = NULL;
    if (bytes > CAPACITY || posix_memalign(&memory, 256, bytes + 1) != 0)
        return 0;
    return add(window | (uintptr_t)memset(memory, fill, bytes), bytes);
}

uint64_t allocation_create(size_t bytes, int fill)
{
    return create(DEVICE_WINDOW, bytes, fill);
}

static cudaError_t allocate(void **memory, uint64_t window, size_t bytes)
{
    const uint64_t address = create(window, bytes, POISON);
    memcpy(memory, &address, sizeof address);
    return address ? cudaSuccess : cudaErrorMemoryAllocation;
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name,misc-unused-parameters) */
#pragma GCC diagnostic ignored "-Wunused-parameter"

cudaError_t cudaMalloc(void **memory, size_t bytes)
{
    return allocate(memory, DEVICE_WINDOW, bytes);
}

cudaError_t cudaHostAlloc(void **memory, size_t bytes, unsigned flags)
{
    return allocate(memory, 0, bytes);
}

cudaError_t cudaFree(void *memory)
{
    if (memory && !withdraw((uintptr_t)memory))
        die("%p is freed, but is not allocated", memory);
    free(allocation_on_host((uintptr_t)memory));
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void *memory)
{
    return cudaFree(memory);
}

cudaError_t cudaHostRegister(void *memory, size_t bytes, unsigned flags)
{
    if (allocation_find((uintptr_t)memory).bytes)
        return cudaErrorHostMemoryAlreadyRegistered;
    add((uintptr_t)memory, bytes);
    return cudaSuccess;
}

cudaError_t cudaHostUnregister(void *memory)
{
    return withdraw((uintptr_t)memory) ? cudaSuccess : cudaErrorHostMemoryNotRegistered;
}

cudaError_t cudaHostGetDevicePointer(void **on_device, void *memory, unsigned flags)
{
    *on_device = memory;
    return allocation_find((uintptr_t)memory).bytes ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *found, const void *address)
{
    *found = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered};
    if (allocation_find((uintptr_t)address).bytes) {
        found->type =
            (uintptr_t)address & DEVICE_WINDOW ? cudaMemoryTypeDevice : cudaMemoryTypeHost;
        found->devicePointer = (void *)address;
    }
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes)
{
    *free_bytes = *total_bytes = CAPACITY;
    return cudaSuccess;
}

CUresult cuMemGetAllocationGranularity(size_t *bytes, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags flags)
{
    *bytes = GRANULE;
    return CUDA_SUCCESS;
}

static void *reserve(void *at, size_t bytes)
{
    return mmap(at, bytes, PROT_NONE,
                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0), -1, 0);
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t bytes, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags)
{
    if (bytes % GRANULE)
        return CUDA_ERROR_INVALID_VALUE;
    const void *memory = reserve(NULL, bytes);
    *address = DEVICE_WINDOW | (uintptr_t)memory;
    return memory == MAP_FAILED ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t bytes)
{
    return munmap(allocation_on_host(address), bytes) ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes,
                     const CUmemAllocationProp *properties, unsigned long long flags)
{
    if (bytes % GRANULE)
        return CUDA_ERROR_INVALID_VALUE;
    const int file = memfd_create("emulated GPU memory", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    char poison[1 << 16];
    memset(poison, POISON, sizeof poison);
    for (size_t done = 0; done < bytes; done += sizeof poison)
        if (bytes > CAPACITY || write(file, poison, sizeof poison) != sizeof poison) {
            close(file);
            return CUDA_ERROR_OUT_OF_MEMORY;
        }
    fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK);
    *handle = file;
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle)
{
    return close((int)handle) ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags)
{
    return lseek((int)handle, 0, SEEK_END) != (off_t)bytes ||
                   mmap(allocation_on_host(address), bytes, PROT_READ | PROT_WRITE,
                        MAP_SHARED | MAP_FIXED, (int)handle, 0) == MAP_FAILED
               ? CUDA_ERROR_INVALID_VALUE
               : CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t bytes, const CUmemAccessDesc *access,
                        size_t count)
{
    add(address, bytes);
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t bytes)
{
    withdraw(address);
    reserve(allocation_on_host(address), bytes);
    return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void *descriptor, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags)
{
    *(int *)descriptor = dup((int)handle);
    return *(int *)descriptor < 0 ? CUDA_ERROR_OPERATING_SYSTEM : CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *descriptor,
                                        CUmemAllocationHandleType type)
{
    if (fcntl((int)(intptr_t)descriptor, F_GET_SEALS) != F_SEAL_SHRINK)
        return CUDA_ERROR_INVALID_VALUE;
    const int file = fcntl((int)(intptr_t)descriptor, F_DUPFD_CLOEXEC, 0);
    *handle = file;
    return file < 0 ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name,misc-unused-parameters) */
