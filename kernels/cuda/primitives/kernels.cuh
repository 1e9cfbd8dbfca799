// The kernels as the host sees them.
#pragma once

#include "kernels/cuda/primitives/launch.cuh"

#include <initializer_list>

namespace recurd
{

// Where launches go. The first failure sticks, so that a series of them is checked once.
class Queue
{
  public:
    explicit Queue(const device_stream *stream)
        : gpu(*reinterpret_cast<const gpu_device *>(stream->device)),
          stream(static_cast<cudaStream_t>(stream->native))
    {
    }

    template <class... Parameters>
    void launch(void (*kernel)(Parameters...), dim3 blocks, int threads, size_t shared_bytes,
                const Parameters &...parameters)
    {
        cudaLaunchAttribute overlap{};
        overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
        overlap.val.programmaticStreamSerializationAllowed = 1;
        const cudaLaunchConfig_t config{blocks, dim3(threads), shared_bytes,
                                        stream, &overlap,      gpu.overlaps_launches};
        if (result == cudaSuccess)
            result = cudaLaunchKernelEx(&config, kernel, parameters...);
    }

    void note(cudaError_t outcome)
    {
        if (result == cudaSuccess)
            result = outcome;
    }

    const gpu_device &gpu;
    const cudaStream_t stream;
    cudaError_t result = cudaSuccess;
};

// Loads kernels, and allows them this much dynamic shared memory.
template <class Kernel>
cudaError_t load_kernels(std::initializer_list<Kernel> kernels, size_t shared_bytes = 0)
{
    for (const Kernel kernel : kernels)
        if (const cudaError_t result = cudaFuncSetAttribute(
                kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, int(shared_bytes)))
            return result;
    return cudaSuccess;
}

// The first of a kernel's variants, listed by rising key_dim, that is large enough.
template <class Variant>
const Variant &variant_for(const Variant *variants, const Launch &launch)
{
    while (variants->key_dim < launch.call.shape.key_dim)
        variants++;
    return *variants;
}

// A kernel that can run the jobs of any pass.
struct Family {
    cudaError_t (*load)(const gpu_device &);
    int (*workers)(const gpu_device &, const Launch &); // how many fill the card
    void (*run)(Queue &, const Launch &);
    int stages_cost = STAGES_COST; // in its own chunks
};

extern const Family RECURRENT;
extern const Family PORTABLE;  // "portable", for is_plain_delta_rule()
extern const Family BLOCKWISE; // "portable", for all else
extern const Family HOPPER_DELTA;
extern const Family HOPPER_ADDITIVE; // without a delta term

int blockwise_slice_columns(const op_shape &shape);

// Convolves into the workspace, and makes that the launch's q, k and v. Also keeps the spare bytes.
cudaError_t load_conv();
void run_conv(Queue &queue, Launch &launch);
void use_convolved(advance &call, void *convolved);

// The recurrent kernel on whole runs, a block for each slice: the short ones if there is a limit.
cudaError_t load_steps();
void run_steps(Queue &queue, Launch launch);

// The same with deferred writes, or their commit; and the folding of those into the states.
cudaError_t load_deferred();
bool deferring_pays(const gpu_device &gpu, const advance &call);
void run_deferred(Queue &queue, const Launch &launch);
void run_fold(Queue &queue, Launch launch);

// Why the Hopper kernel cannot take this advance, or null.
const char *hopper_objection(const gpu_device &gpu, const advance &call);
bool hopper_takes(const gpu_device &gpu, const op_shape &shape); // given aligned 16-bit tensors
bool hopper_is_built();

// Whether the code that this card runs was compiled to wait for earlier kernels.
bool kernels_await_each_other();

cudaError_t load_split();
void run_cp_scan(Queue &queue, const Launch &launch);
void run_cp_assign(Queue &queue, const Launch &launch);

cudaError_t load_key_update();

cudaError_t load_chain();
void run_chain(Queue &queue, const Launch &launch);

// Fills in everything that follows from a plan. `workspace` may be null, to learn only its size.
Launch prepare_launch(const gpu_device &gpu, const advance &call, const struct advance_plan &plan,
                      void *workspace, size_t *workspace_bytes = nullptr);
const Family &family_of(advance_kernel kernel, const op_shape &shape);

} // namespace recurd
