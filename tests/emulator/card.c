/* The one card, and the kernels that nvcc's start-up code registers. The card is like an A10, which
 * has the least shared memory of any that recurd supports, or on request like an H100. */
#include "tests/emulator/streams.h"

#include <cuda.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    DEFAULT_PROCESSORS = 8,
    PROCESSOR_THREADS = 2048,
    DEFAULT_SHARED_BYTES = 48 << 10
};

static bool is_hopper(void)
{
    const char *card = getenv("RECURD_EMULATOR_CARD");
    if (card && *card && strcmp(card, "hopper") != 0)
        die("RECURD_EMULATOR_CARD is \"%s\", but must be \"hopper\" or empty", card);
    return card && *card;
}

/* Each block loses SHARED_START of these. */
static int processor_shared_bytes(void)
{
    return (is_hopper() ? 228 : 100) << 10;
}

struct image {
    const char *ptx;
    struct module *module;
};

struct kernel {
    struct kernel *next;
    const void *stub;
    const char *name;
    struct image *image;
    struct program *program;
    int allowed_shared_bytes; /* dynamic; -1 until it is set */
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct kernel *kernels;

static struct kernel *find(const void *stub, bool loaded)
{
    pthread_mutex_lock(&lock);
    struct kernel *kernel = kernels;
    while (kernel && kernel->stub != stub)
        kernel = kernel->next;
    if (!kernel)
        die("%p is not a kernel", stub);
    if (loaded && !kernel->image->module)
        kernel->image->module = module_scan(kernel->image->ptx);
    if (loaded && !kernel->program)
        kernel->program = module_load(kernel->image->module, kernel->name);
    pthread_mutex_unlock(&lock);
    return kernel;
}

static const char *objection(const struct kernel *kernel, const cudaLaunchConfig_t *config)
{
    const struct program *program = kernel->program;
    const dim3 blocks = config->gridDim, threads = config->blockDim;
    const uint64_t count = (uint64_t)threads.x * threads.y * threads.z;
    const size_t shared_end = program->shared_end + config->dynamicSmemBytes;
    if (!blocks.x || !blocks.y || !blocks.z || blocks.x > INT32_MAX || (blocks.y | blocks.z) >> 16)
        return "its grid is empty or too large";
    if (count == 0 || count > program->max_threads || threads.z > 64)
        return "its blocks have no threads or too many";
    if (program->shared_end > SHARED_START + DEFAULT_SHARED_BYTES)
        return "it declares more shared memory than ptxas allows";
    if (shared_end > (size_t)processor_shared_bytes())
        return "it needs more shared memory than a multiprocessor has";
    if (kernel->allowed_shared_bytes < 0
            ? shared_end > SHARED_START + DEFAULT_SHARED_BYTES
            : config->dynamicSmemBytes > (size_t)kernel->allowed_shared_bytes)
        return "it needs more shared memory than cudaFuncSetAttribute has allowed it";
    return NULL;
}

/* A Hopper card takes the PTX for 9.0a if an object has it, and otherwise that for 8.0. */
static const char *find_ptx(const char *binary, size_t bytes)
{
    static const char hopper[] = ".target sm_90a", ampere[] = ".target sm_80";
    const char *ptx = is_hopper() ? memmem(binary, bytes, hopper, strlen(hopper)) : NULL;
    return ptx ? ptx : memmem(binary, bytes, ampere, strlen(ampere));
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name,misc-unused-parameters) */
#pragma GCC diagnostic ignored "-Wunused-parameter"

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *stub, void **values)
{
    const struct kernel *kernel = find(stub, true);
    const struct program *program = kernel->program;
    const char *cause = objection(kernel, config);
    if (cause) {
        fprintf(stderr, "emulator: cannot launch %s: %s\n", kernel->name, cause);
        return cudaErrorInvalidConfiguration;
    }
    struct grid *grid = calloc(1, sizeof *grid + program->parameter_bytes);
    grid->program = program;
    grid->dynamic_shared_bytes = config->dynamicSmemBytes;
    memcpy(grid->blocks, &config->gridDim, sizeof grid->blocks);
    memcpy(grid->threads, &config->blockDim, sizeof grid->threads);
    for (int i = 0; i < program->parameter_count; i++)
        memcpy(grid->parameters + program->parameters[i].offset, values[i],
               program->parameters[i].bytes);
    const cudaError_t result = stream_launch(config->stream, grid);
    free(grid);
    return result;
}

cudaError_t cudaFuncSetAttribute(const void *stub, enum cudaFuncAttribute attribute, int value)
{
    if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize)
        return cudaSuccess;
    if (value < 0 || value > processor_shared_bytes() - SHARED_START)
        return cudaErrorInvalidValue;
    find(stub, false)->allowed_shared_bytes = value;
    return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *stub)
{
    *attributes = (struct cudaFuncAttributes){.ptxVersion = 80, .binaryVersion = 80};
    return cudaSuccess;
}

/* Registers are taken to allow just the blocks that __launch_bounds__ asks for. */
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *stub,
                                                                   int threads, size_t shared_bytes,
                                                                   unsigned flags)
{
    const struct program *program = find(stub, true)->program;
    const int by_shared = (int)(processor_shared_bytes() / (program->shared_end + shared_bytes));
    const int by_threads =
        program->min_blocks ? (int)program->min_blocks : PROCESSOR_THREADS / threads;
    *blocks = by_shared < by_threads ? by_shared : by_threads;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *card, int index)
{
    const char *text = getenv("RECURD_EMULATOR_PROCESSORS");
    const long processors = text && *text ? strtol(text, NULL, 10) : DEFAULT_PROCESSORS;
    if (processors < 1 || processors > 1024)
        die("RECURD_EMULATOR_PROCESSORS is \"%s\", but must be from 1 to 1024", text);
    *card = (struct cudaDeviceProp){
        .name = "emulator",
        .major = is_hopper() ? 9 : 8,
        .minor = is_hopper() ? 0 : 6,
        .multiProcessorCount = (int)processors,
        .sharedMemPerMultiprocessor = processor_shared_bytes(),
        .l2CacheSize = 4 << 20,
        .sharedMemPerBlockOptin = processor_shared_bytes() - SHARED_START,
    };
    return cudaSuccess;
}

const char *cudaGetErrorString(cudaError_t result)
{
    static _Thread_local char text[32];
    snprintf(text, sizeof text, "CUDA error %d", result);
    return result == cudaErrorMemoryAllocation ? "out of memory" : text;
}

static CUresult unsupported(void)
{
    return CUDA_ERROR_NOT_SUPPORTED;
}

/* cuda.h gives some functions a suffix. One that is missing here fails only when it is called. */
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *found)
{
    char suffixed[128];
    snprintf(suffixed, sizeof suffixed, "%s_v2", name);
    Dl_info self;
    dladdr(&lock, &self);
    void *library = dlopen(self.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
    if (!(*function = dlsym(library, name)) && !(*function = dlsym(library, suffixed)))
        *(CUresult(**)(void))function = unsupported;
    *found = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}

/* clang-format off */
#define ANSWER(answer) { answer; return 0; }
cudaError_t cudaGetLastError(void) ANSWER()
cudaError_t cudaDriverGetVersion(int *version) ANSWER(*version = CUDA_VERSION)
cudaError_t cudaGetDeviceCount(int *count) ANSWER(*count = 1)
cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) ANSWER()
CUresult cuGetErrorString(CUresult result, const char **text) ANSWER(*text = cudaGetErrorString((cudaError_t)result))
CUresult cuDeviceGet(CUdevice *card, int index) ANSWER(*card = index)
CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice card) ANSWER(*uuid = (CUuuid){"recurd emulator"})
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice card) ANSWER(*context = NULL)
CUresult cuCtxPushCurrent(CUcontext context) ANSWER()
CUresult cuCtxPopCurrent(CUcontext *context) ANSWER(*context = NULL)
/* clang-format on */

/* What the code that nvcc generates calls. */
/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
#pragma GCC diagnostic ignored "-Wmissing-prototypes"

            struct image *__cudaRegisterFatBinary(const uint64_t *const *wrapper)
{
    const uint64_t *binary = wrapper[1];
    struct image *image = calloc(1, sizeof *image);
    image->ptx = find_ptx((const char *)(binary + 2), binary[1]);
    if (!image->ptx)
        die("a CUDA object holds no plain PTX for 8.0; configure the build with RECURD_EMULATOR");
    return image;
}

void __cudaRegisterFunction(struct image *image, const void *stub, const char *name)
{
    struct kernel *kernel = malloc(sizeof *kernel);
    pthread_mutex_lock(&lock);
    *kernel = (struct kernel){kernels, stub, name, image, NULL, -1};
    kernels = kernel;
    pthread_mutex_unlock(&lock);
}

/* clang-format off */
int __cudaRegisterFatBinaryEnd(void) ANSWER()
int __cudaUnregisterFatBinary(void) ANSWER()
int __cudaRegisterVar(void) ANSWER()
int __cudaInitModule(void) ANSWER()
#define REFUSE(name) void name(void) { die("launch kernels through cudaLaunchKernelEx"); }
REFUSE(__cudaGetKernel) REFUSE(__cudaLaunchKernel) REFUSE(__cudaPopCallConfiguration)
    /* clang-format on */
    /* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
    /* NOLINTEND(readability-inconsistent-declaration-parameter-name,misc-unused-parameters) */
