// The entry points of the Hopper kernel for gates per channel, of which a small file compiles those
// of each rule. stage.cuh explains the kernel.
#pragma once

#include "kernels/cuda/block16/sm90/advance.cuh"
#include "kernels/cuda/block16/sm90/load.cuh"
#include "kernels/cuda/block16/sm90/prepare.cuh"

namespace recurd::channels
{

template <class C>
DEVICE void set_up(const Maps &maps, Shared<C> &shared)
{
    if (threadIdx.x < C::STAGES) {
        shared.ready[threadIdx.x].init(1);
        shared.released[threadIdx.x].init(C::ADVANCING);
    }
    if (threadIdx.x < C::LOAD_BARRIERS)
        shared.loaded[threadIdx.x].init(1);
    if (threadIdx.x < C::PREPARING)
        shared.reloaded[threadIdx.x].init(1);
    if (threadIdx.x == WARP)
        for (const CUtensorMap *map : {&maps.g, &maps.k, &maps.q, &maps.v})
            prefetch_map(*map);
    if (warp_index() == 2)
        shared.spans.make();
    fence_for_async_reads();
    __syncthreads();
    await_earlier_kernels();
}

// Every thread starts with 128.
template <int REGISTERS>
DEVICE void set_registers()
{
    if constexpr (REGISTERS > 128)
        wgmma::take_registers<REGISTERS>();
    else
        wgmma::give_up_registers<REGISTERS>();
}

template <class C>
__global__ void __launch_bounds__(C::THREADS, C::RESIDENT)
    run_blocks(const __grid_constant__ Launch launch, const __grid_constant__ Maps maps)
{
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    extern __shared__ __align__(1024) unsigned char memory[];
    Shared<C> &shared = *reinterpret_cast<Shared<C> *>(memory);
    if (skips_pass(launch))
        return;
    set_up(maps, shared);
    constexpr int ADVANCING_REGISTERS = C::PANELS == 1 ? 104 : 144;
    const int warp = warp_index();
    if (warp < C::ADVANCING) {
        set_registers<ADVANCING_REGISTERS>();
        Advancer<C>(launch, shared, warp).run();
    } else {
        set_registers<256 - ADVANCING_REGISTERS>();
        if (warp - C::ADVANCING < C::PREPARING)
            Preparer<C>(launch, maps, shared, warp - C::ADVANCING).run();
        else
            Loader<C>(launch, maps, shared).run();
    }
#else
    __trap(); // hopper_objection() keeps other cards away
#endif
}

struct Instance {
    int key_dim;
    int threads;
    int resident;
    struct {
        void (*function)(Launch, Maps);
        size_t shared_bytes;
    } kernels[2]; // without outputs, and with them
};

template <int K, Rule RULE, class Without = Case<K, RULE, false>, class With = Case<K, RULE, true>>
constexpr Instance INSTANCE = {
    K,
    With::THREADS,
    With::RESIDENT,
    {{run_blocks<Without>, sizeof(Shared<Without>)}, {run_blocks<With>, sizeof(Shared<With>)}}};

extern const Instance NARROW_ADDITIVE, WIDE_ADDITIVE, WIDE_DELTA, NARROW_RANK_TWO;

} // namespace recurd::channels
