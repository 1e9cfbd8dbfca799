// 16-bit matrices in shared memory, and the 16 x 16 blocks of them that a warp holds in registers.
//
// Of a block, lane 4 r + c holds rows r and r + 8, and in each the columns 2 c, 2 c + 1, 2 c + 8
// and 2 c + 9. As floats these come in the order that mma.sync and wgmma use for accumulators:
//
//   index    0        1          2           3             4          5          6 and 7
//   place    r, 2c    r, 2c+1    r+8, 2c     r+8, 2c+1     r, 2c+8    r, 2c+9    r+8, 2c+8 and 2c+9
//
// Packing neighbours gives the left operand of the next product, so chains stay in registers.
#pragma once

#include "kernels/cuda/primitives/elements.cuh"

namespace recurd
{

constexpr int BLOCK = 16;

DEVICE int fragment_row(int index)
{
    return lane_index() / 4 + (index & 2) * 4;
}

DEVICE int fragment_column(int index)
{
    return lane_index() % 4 * 2 + (index & 1) + (index & 4) * 2;
}

struct Fragment {
    uint32_t pairs[4];
};

// A block from value(0) to value(7).
template <class T, class Value>
DEVICE Fragment pack_block(Value value)
{
    return {pack<T>(value(0), value(1)), pack<T>(value(2), value(3)), pack<T>(value(4), value(5)),
            pack<T>(value(6), value(7))};
}

template <class T>
DEVICE Fragment pack_floats(const float *values)
{
    return pack_block<T>([&](int i) { return values[i]; });
}

template <class T>
DEVICE float element_of(const Fragment &block, int index)
{
    const float2 pair = unpack<T>(block.pairs[index / 2]);
    return index % 2 ? pair.y : pair.x;
}

// Notices fp16 blocks that overflowed. bf16 has the range of fp32, so for it this does nothing.
template <class T>
class RangeWatch
{
  public:
    DEVICE void see(const Fragment &block)
    {
        if constexpr (IS_HALF<T>) {
#pragma unroll
            for (const uint32_t &pair : block.pairs) // 0 x is NaN just when x is not finite
                zero = __hfma2(reinterpret_cast<const half2 &>(pair), half2{}, zero);
        }
    }

    DEVICE bool overflowed() const
    {
        return IS_HALF<T> && !__hbeq2(zero, zero);
    }

  private:
    half2 zero{};
};

DEVICE uint32_t shared_address(const void *pointer)
{
    return uint32_t(__cvta_generic_to_shared(pointer));
}

template <class Item>
DEVICE Item &shared_at(uint32_t address)
{
    return *static_cast<Item *>(__cvta_shared_to_generic(address));
}

// Starts a copy of 4, 8 or 16 bytes into shared memory.
template <int BYTES>
DEVICE void copy_async(uint32_t to, const void *from)
{
    if constexpr (BYTES == 16)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
    else
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(from), "n"(BYTES)
                     : "memory");
}

// The same, but it reads nothing and writes zeros unless the bytes are `present`.
template <int BYTES>
DEVICE void copy_async(uint32_t to, const void *from, bool present)
{
    const int bytes = present ? BYTES : 0;
    if constexpr (BYTES == 16)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                     "r"(bytes)
                     : "memory");
    else
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from),
                     "n"(BYTES), "r"(bytes)
                     : "memory");
}

// Waits for all of this thread's copies.
DEVICE void await_copies()
{
    asm volatile("cp.async.wait_all;" ::: "memory");
}

// Closes a group of this thread's copies.
DEVICE void commit_copies()
{
    asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int LAST>
DEVICE void await_groups_but()
{
    asm volatile("cp.async.wait_group %0;" ::"n"(LAST) : "memory");
}

// A block in shared memory. Lane l has the address of row l % 16, from column l / 16 * 8.
struct BlockAddress {
    uint32_t own;

    // The same block with its rows in the opposite order.
    DEVICE BlockAddress upside_down() const
    {
        return {__shfl_xor_sync(ALL_LANES, own, BLOCK - 1)};
    }

    DEVICE Fragment load() const
    {
        Fragment f;
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(f.pairs[0]), "=r"(f.pairs[1]), "=r"(f.pairs[2]), "=r"(f.pairs[3])
                     : "r"(own)
                     : "memory");
        return f;
    }

    DEVICE Fragment load_transposed() const
    {
        Fragment f;
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %2, %1, %3}, [%4];"
                     : "=r"(f.pairs[0]), "=r"(f.pairs[1]), "=r"(f.pairs[2]), "=r"(f.pairs[3])
                     : "r"(own)
                     : "memory");
        return f;
    }

    DEVICE void store(const Fragment &f) const
    {
#if __CUDA_ARCH__ >= 900
        asm volatile(
            "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};" ::"r"(f.pairs[0]),
            "r"(f.pairs[1]), "r"(f.pairs[2]), "r"(f.pairs[3]), "r"(own)
            : "memory");
#else
        __syncwarp(); // the block may be one that the warp has just loaded
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const uint32_t row = __shfl_sync(ALL_LANES, own, 8 * i + lane_index() / 4);
            shared_at<uint32_t>(row + lane_index() % 4 * 4) = f.pairs[i];
        }
#endif
    }

    DEVICE void store_transposed(const Fragment &f) const
    {
#if __CUDA_ARCH__ >= 900
        asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%4], {%0, %2, %1, %3};" ::"r"(
                         f.pairs[0]),
                     "r"(f.pairs[1]), "r"(f.pairs[2]), "r"(f.pairs[3]), "r"(own)
                     : "memory");
#else
        const auto flip = [](uint32_t quarter) {
            asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(quarter));
            return quarter;
        };
        store({flip(f.pairs[0]), flip(f.pairs[2]), flip(f.pairs[1]), flip(f.pairs[3])});
#endif
    }
};

// 64 x 64 elements. A row's eight 16-byte units are permuted by the row's low three bits, which
// spreads every access over the banks, and is what TMA and wgmma know as the 128-byte swizzle.
struct alignas(1024) Panel {
    static constexpr int SIDE = 64;
    static constexpr int BLOCKS = SIDE / BLOCK;
    uint4 units[SIDE * 8];

    DEVICE uint4 &unit(int row, int index)
    {
        return shared_at<uint4>(address(row, index * 16));
    }

    DEVICE uint16_t &element(int row, int column)
    {
        return shared_at<uint16_t>(address(row, column * 2));
    }

    DEVICE BlockAddress block(int block_row, int block_column) const
    {
        const uint32_t lane = lane_index();
        return {(address(lane % 16, lane / 16 * 16) ^ block_column * 32) + block_row * BLOCK * 128};
    }

    // By `threads` threads, of which this is number `thread`.
    DEVICE void clear(int thread, int threads)
    {
        for (int i = thread; i < SIDE * 8; i += threads)
            units[i] = {};
    }

  private:
    // The panel's alignment lets the permutation come last, so that a loop over the columns keeps
    // one address in a register, and not one for each.
    DEVICE uint32_t address(uint32_t row, uint32_t byte) const
    {
        return (shared_address(this) + row * 128 + row % 8 * 16) ^ byte;
    }
};

// d += a b, where b has 16 rows and 8 columns, and comes as the two quarters of its transpose.
template <class T>
DEVICE void multiply_narrow(float *d, const Fragment &a, uint32_t b_upper, uint32_t b_lower)
{
#define RECURD_MMA(type)                                                                           \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, "           \
        "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                            \
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                           \
        : "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3]), "r"(b_upper),        \
          "r"(b_lower))
    if constexpr (IS_HALF<T>)
        RECURD_MMA("f16");
    else
        RECURD_MMA("bf16");
#undef RECURD_MMA
}

// sums += a b'.
template <class T>
DEVICE void multiply_transposed(float *sums, const Fragment &a, const Fragment &b)
{
    multiply_narrow<T>(sums, a, b.pairs[0], b.pairs[2]);
    multiply_narrow<T>(sums + 4, a, b.pairs[1], b.pairs[3]);
}

} // namespace recurd
