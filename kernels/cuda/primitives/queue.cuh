// Loading and launching kernels. Each kernel's folder has an entry.cuh for the host to call.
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
        if (shared_bytes > gpu.most_shared_bytes)
            note(cudaErrorInvalidConfiguration);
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
    int (*slice_columns)(const op_shape &); // of the state, that one block takes
    CutCosts cut_costs = {};
    bool finds_starts = false; // see launch.cuh for these two
    bool takes_brief_warmups = false;
};

} // namespace recurd
