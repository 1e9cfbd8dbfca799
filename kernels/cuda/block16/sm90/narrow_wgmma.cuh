// The shapes of wgmma that a block of 16 rows needs, in bf16 and with the left operand in
// registers.
#pragma once

#include "kernels/cuda/chunk64/sm90/wgmma.cuh"

namespace recurd::wgmma
{

// clang-format off
#define SUMS_16(mode, i) mode(d[i]), mode(d[i + 1]), mode(d[i + 2]), mode(d[i + 3]), \
                         mode(d[i + 4]), mode(d[i + 5]), mode(d[i + 6]), mode(d[i + 7])
#define SUMS_32(mode, i) SUMS_16(mode, i), SUMS_16(mode, i + 8)
#define NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NAMES_32 NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define WGMMA(n, mode, adds, operands) \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 {" NAMES_##n "}, " \
                 operands ", " adds ", 1, 1, 0;" : SUMS_##n(mode, 0) \
                 : "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3]), "l"(b.bits()))
#define SET_OR_ADD(n, operands) \
    if (adds) WGMMA(n, "+f", "1", operands); else WGMMA(n, "=f", "0", operands)

// d = a b' or, if `adds`, d += a b', where b has 16 or 32 rows.
template <int ROWS>
DEVICE void multiply_rows(float *d, const Fragment &a, Operand b, bool adds)
{
    if constexpr (ROWS == 16) {
        SET_OR_ADD(16, "{%8, %9, %10, %11}, %12");
    } else {
        SET_OR_ADD(32, "{%16, %17, %18, %19}, %20");
    }
}

#undef SUMS_16
#undef SUMS_32
#undef NAMES_16
#undef NAMES_32
#undef WGMMA
#undef SET_OR_ADD
// clang-format on

} // namespace recurd::wgmma
