// The blockwise kernel's entry points, of which a small file compiles those of each form.
// stage.cuh explains the kernel.
#pragma once

#include "kernels/cuda/block16/advance.cuh"
#include "kernels/cuda/block16/prepare.cuh"

namespace recurd::blockwise
{

// A state of more than 128 rows takes all the registers that a thread can have.
HOST_DEVICE constexpr int most_threads(int key_dim)
{
    return key_dim <= 128 ? 512 : 256;
}

template <class T, int K, Form FORM>
__global__ void __launch_bounds__(most_threads(K)) run_blocks(const __grid_constant__ Launch launch)
{
    extern __shared__ __align__(16) unsigned char memory[];
    auto &header = *reinterpret_cast<Header<K, FORM> *>(memory);
    const Roles roles(launch);
    const int warp = warp_index(), stage = warp - roles.advancing;
    if constexpr (gates_channels(FORM))
        if (warp == 0)
            header.spans.make();
    await_earlier_kernels();

    // Each role has a loop of its own, so that neither holds registers for the other.
    const NamedBarrier all{0, int(blockDim.x)};
    if (stage < 0) {
        while (all.meet(), all.meet(), header.has_job)
            Advancer<T, K, FORM>(launch, header, roles, warp).run(all);
        return;
    }
    if (stage == 0)
        header.current.open(launch);
    for (;;) {
        all.meet();
        if (stage == 0)
            if (const bool found = header.current.move_on(launch); lane_index() == 0)
                header.has_job = found;
        all.meet();
        if (!header.has_job)
            return;
        describe_job<K, FORM>(launch, header, stage, roles.stages);
        all.meet();
        Preparer<T, K, FORM>(launch, header, stage).run(roles);
    }
}

struct Variant {
    int key_dim;
    size_t header_bytes;
    int (*stage_bytes)(bool has_delta);
    void (*fp16)(Launch);
    void (*bf16)(Launch);
};

// By rising key_dim.
using Variants = std::initializer_list<Variant>;

template <int K, Form FORM>
constexpr Variant VARIANT = {K, sizeof(Header<K, FORM>), Stage<K, FORM>::bytes,
                             run_blocks<half, K, FORM>, run_blocks<bf16, K, FORM>};

extern const Variants PER_HEAD, PER_CHANNEL, RANK_TWO;

} // namespace recurd::blockwise
