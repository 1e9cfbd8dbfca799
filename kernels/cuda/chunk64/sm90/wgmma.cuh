// wgmma: four warps multiply 64 rows by a matrix in shared memory, asynchronously.
#pragma once

#include "kernels/cuda/primitives/tiles.cuh"

namespace recurd::wgmma
{

constexpr int GROUP = 4 * WARP;

// Describes swizzled panels to the tensor cores.
class Operand
{
  public:
    // `next_panel_bytes` leads to the following 64 columns, for use with multiply_add().
    DEVICE explicit Operand(const Panel &panel, int next_panel_bytes = 0)
        : low(shared_address(&panel) >> 4 | next_panel_bytes >> 4 << 16)
    {
    }

    DEVICE Operand block_column(int index) const
    {
        return moved(index * BLOCK * 2);
    }

    DEVICE Operand block_row(int index) const
    {
        return moved(index * BLOCK * 128);
    }

    DEVICE Operand moved(int bytes) const
    {
        Operand result = *this;
        result.low += bytes >> 4;
        return result;
    }

    DEVICE uint64_t bits() const
    {
        constexpr uint64_t EIGHT_ROWS = 8 * 128 >> 4, SWIZZLE_128 = 1;
        return SWIZZLE_128 << 62 | EIGHT_ROWS << 32 | low;
    }

  private:
    uint32_t low;
};

// The compiler does not know that products run on after their instruction. This pins the values of
// registers to a point in the program, before begin() or after wait().
template <int COUNT>
DEVICE void pin(float *values)
{
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        asm volatile("" : "+f"(values[i])::"memory");
}

template <int COUNT>
DEVICE void pin(Fragment (&blocks)[COUNT])
{
#pragma unroll
    for (int i = 0; i < 4 * COUNT; i++)
        asm volatile("" : "+r"(blocks[i / 4].pairs[i % 4])::"memory");
}

DEVICE void begin()
{
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

DEVICE void commit()
{
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Until at most the last PENDING commits are still running.
template <int PENDING = 0>
DEVICE void wait()
{
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

template <int REGISTERS>
DEVICE void take_registers()
{
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
DEVICE void give_up_registers()
{
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// clang-format off
#define SUMS_8(mode, i) mode(d[i]), mode(d[i + 1]), mode(d[i + 2]), mode(d[i + 3]), \
                        mode(d[i + 4]), mode(d[i + 5]), mode(d[i + 6]), mode(d[i + 7])
#define SUMS_64(mode) SUMS_8(mode, 0), SUMS_8(mode, 8), SUMS_8(mode, 16), SUMS_8(mode, 24)
#define SUMS_128(mode) SUMS_64(mode), SUMS_8(mode, 32), SUMS_8(mode, 40), SUMS_8(mode, 48), \
                       SUMS_8(mode, 56)
#define NAMES_64 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, " \
                 "%17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_128 NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, " \
                  "%45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, " \
                  "%60, %61, %62, %63"
#define TYPED(type, n, mode, adds, operands, flags, ...) \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type \
                 " {" NAMES_##n "}, " operands ", " adds ", 1, 1, " flags ";" \
                 : SUMS_##n(mode) : __VA_ARGS__)
#define WGMMA(...) \
    if constexpr (IS_HALF<T>) TYPED("f16", __VA_ARGS__); else TYPED("bf16", __VA_ARGS__)
#define SET_OR_ADD(n, ...) \
    if (adds) { WGMMA(n, "+f", "1", __VA_ARGS__); } else { WGMMA(n, "=f", "0", __VA_ARGS__); }
#define FROM_REGISTERS "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3]), \
                       "l"(b.bits())

// d = a b' or, if `adds`, d += a b', where b has 64 rows.
template <class T>
DEVICE void multiply_transposed(float *d, const Fragment &a, Operand b, bool adds)
{
    SET_OR_ADD(64, "{%32, %33, %34, %35}, %36", "0", FROM_REGISTERS)
}

// The same with a in shared memory.
template <class T>
DEVICE void multiply_transposed(float *d, Operand a, Operand b, bool adds)
{
    SET_OR_ADD(64, "%32, %33", "0, 0", "l"(a.bits()), "l"(b.bits()))
}

// d = a b or, if `adds`, d += a b, where b has 64 columns.
template <class T>
DEVICE void multiply(float *d, const Fragment &a, Operand b, bool adds)
{
    SET_OR_ADD(64, "{%32, %33, %34, %35}, %36", "1", FROM_REGISTERS)
}

// The same with a in shared memory.
template <class T>
DEVICE void multiply(float *d, Operand a, Operand b, bool adds)
{
    SET_OR_ADD(64, "%32, %33", "0, 1", "l"(a.bits()), "l"(b.bits()))
}

// d += a b, where b has 128 columns, in two panels.
template <class T>
DEVICE void multiply_add(float *d, const Fragment &a, Operand b)
{
    WGMMA(128, "+f", "1", "{%64, %65, %66, %67}, %68", "1", FROM_REGISTERS);
}

// The same with a in shared memory.
template <class T>
DEVICE void multiply_add(float *d, Operand a, Operand b)
{
    WGMMA(128, "+f", "1", "%64, %65", "0, 1", "l"(a.bits()), "l"(b.bits()));
}

#undef SUMS_8
#undef SUMS_64
#undef SUMS_128
#undef NAMES_64
#undef NAMES_128
#undef TYPED
#undef WGMMA
#undef SET_OR_ADD
#undef FROM_REGISTERS
// clang-format on

} // namespace recurd::wgmma
