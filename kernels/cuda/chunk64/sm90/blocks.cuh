// wgmma on one or two 16 x 16 blocks of a panel.
#pragma once

#include "kernels/cuda/chunk64/sm90/wgmma.cuh"

namespace recurd::wgmma
{

DEVICE Operand block_of(const Panel &panel, int block_row, int block_column)
{
    return Operand(panel).block_row(block_row).block_column(block_column);
}

// clang-format off
#define SUMS(mode, i) mode(d[i]), mode(d[i + 1]), mode(d[i + 2]), mode(d[i + 3]), \
                      mode(d[i + 4]), mode(d[i + 5]), mode(d[i + 6]), mode(d[i + 7])
#define TYPED(type, mode, adds, operands, flags, ...) \
    asm volatile("wgmma.mma_async.sync.aligned.m64n16k16.f32." type "." type \
                 " {%0, %1, %2, %3, %4, %5, %6, %7}, " operands ", %8, " adds ", 1, 1, " flags ";" \
                 : SUMS(mode, 0) \
                 : "l"(b.bits()), "n"(int(!TRANSPOSED)), __VA_ARGS__)
#define WGMMA(...) \
    if constexpr (IS_HALF<T>) TYPED("f16", __VA_ARGS__); else TYPED("bf16", __VA_ARGS__)
#define SET_OR_ADD(...) \
    if (adds) { WGMMA("+f", "1", __VA_ARGS__); } else { WGMMA("=f", "0", __VA_ARGS__); }

// d = a b or, if `adds`, d += a b. If TRANSPOSED, b' stands for b.
template <class T, bool TRANSPOSED = false>
DEVICE void multiply_block(float *d, const Fragment &a, Operand b, bool adds)
{
    SET_OR_ADD("{%10, %11, %12, %13}", "%9", "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]),
               "r"(a.pairs[3]))
}

// The same with a in shared memory.
template <class T, bool TRANSPOSED = false>
DEVICE void multiply_block(float *d, Operand a, Operand b, bool adds)
{
    SET_OR_ADD("%10", "0, %9", "l"(a.bits()))
}

#undef SET_OR_ADD
#undef TYPED
#undef WGMMA

#define WGMMA(mode, adds) \
    asm volatile("wgmma.mma_async.sync.aligned.m64n32k16.f32.f16.f16 {%0, %1, %2, %3, %4, %5, %6, " \
                 "%7, %8, %9, %10, %11, %12, %13, %14, %15}, {%16, %17, %18, %19}, %20, " adds \
                 ", 1, 1, 1;" \
                 : SUMS(mode, 0), SUMS(mode, 8) \
                 : "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3]), "l"(b.bits()))

// d = a b or, if `adds`, d += a b, where b is two blocks side by side, in fp16.
DEVICE void multiply_pair(float *d, const Fragment &a, Operand b, bool adds)
{
    if (adds) WGMMA("+f", "1"); else WGMMA("=f", "0");
}

#undef WGMMA
#undef SUMS
// clang-format on

// Runs the products that `start` issues on these operands, and waits for COUNT sums.
template <int COUNT, int OPERANDS, class Start>
DEVICE void complete(float *sums, Fragment (&operands)[OPERANDS], Start start)
{
    pin(operands);
    begin();
    start();
    commit();
    wait();
    pin<COUNT>(sums);
}

// Changes sums between two products. Behind a condition, which here always holds, ptxas leaves them
// in their registers; otherwise it may want a second set.
template <int COUNT, class Change>
DEVICE void update(float *sums, Change change)
{
    pin<COUNT>(sums);
    if (blockIdx.z < gridDim.z) {
        change();
        pin<COUNT>(sums);
    }
}

} // namespace recurd::wgmma
