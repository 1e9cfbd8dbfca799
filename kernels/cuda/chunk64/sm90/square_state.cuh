// The short ways in and out for the most common state: 128 x 128 in fp32, in either layout.
//
// Shared memory leaves so little L1 that only a few loads are in flight at a time, and those hold
// up the other roles' accesses to shared memory. So such a state comes through a stage, in bulk
// copies.
#pragma once

#include "kernels/cuda/chunk64/sm90/pipeline.cuh"
#include "kernels/cuda/primitives/fragment_state.cuh"

namespace recurd::hopper
{

DEVICE bool is_square(const Launch &launch, const StateView &state)
{
    const op_shape &shape = launch.call.shape;
    return state.data && state.dtype == RECURD_F32 && shape.key_dim == DIM &&
           shape.value_dim == DIM;
}

// One thread calls this. The source may be what other blocks of this launch have stored.
DEVICE void load_bytes(uint32_t to, const void *from, int bytes, AsyncBarrier &landed)
{
    asm volatile("fence.proxy.async.global;\n"
                 "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1], %2, [%3];" ::"r"(to),
                 "l"(from), "r"(bytes), "r"(landed.address())
                 : "memory");
}

// All advancing warps call this. `warp` counts through both groups, here and below.
template <class T>
DEVICE void load_square(FragmentState<T, DIM> &state, const StateView &from, const Cursor &cursor,
                        int warp)
{
    // A copy takes two rows. The gap after them is against bank conflicts.
    constexpr int ROW = DIM * sizeof(float), PITCH = 2 * ROW + 32,
                  COPIES = DIM / 2 / ADVANCING_WARPS;
    const uint32_t room = shared_address(&cursor.tiles());
    AsyncBarrier &landed = cursor.shared.state_landed;
    const uint32_t parity = cursor.notes().state_parity;
    if (elected()) {
        landed.expect_bytes(COPIES * 2 * ROW);
#pragma unroll 1
        for (int pair = warp * COPIES; pair < (warp + 1) * COPIES; pair++)
            load_bytes(room + pair * PITCH, static_cast<const float *>(from.data) + pair * 2 * DIM,
                       2 * ROW, landed);
    }
    landed.arrive_as_warp();
    landed.wait(parity);

    const unsigned lane = opaque(threadIdx.x) % unsigned(WARP), column = warp * BLOCK + lane / 4;
    if (from.v_first) {
        const uint32_t first = room + column / 2 * PITCH + column % 2 * ROW + lane % 4 * 8;
#pragma unroll
        for (int i = 0; i < 8 * KEY_BLOCKS; i += 2) {
            const float2 pair = shared_at<float2>(first + (i & 2) * 2 * PITCH + i / 4 * 32);
            state.s[i] = pair.x;
            state.s[i + 1] = pair.y;
        }
    } else {
        const uint32_t first = room + lane % 4 * PITCH + column * 4;
#pragma unroll
        for (int i = 0; i < 8 * KEY_BLOCKS; i++)
            state.s[i] = shared_at<float>(first + i / 4 * 4 * PITCH + (i & 1) * ROW + (i & 2) * 16);
    }
    fence_for_async_reads(); // an arrival can overtake these loads, and TMA then overwrite them
}

template <class T>
DEVICE void store_square(const FragmentState<T, DIM> &state, const StateView &to, int warp)
{
    if (!to.v_first)
        return state.store_square(to, warp * BLOCK);
    const unsigned lane = opaque(threadIdx.x) % unsigned(WARP);
    float2 *const first = in_global(static_cast<float2 *>(to.data)) +
                          ((warp * BLOCK + lane / 4) * DIM / 2 + lane % 4);
#pragma unroll
    for (int i = 0; i < 8 * KEY_BLOCKS; i += 2)
        first[(i & 2) * 4 * DIM / 2 + i / 4 * 4] = {state.s[i], state.s[i + 1]};
}

} // namespace recurd::hopper
