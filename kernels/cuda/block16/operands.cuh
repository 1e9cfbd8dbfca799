// The operands of a block's products, for both kernels of this folder.
//
// A plain block has them in the inputs' type. A CAREFUL one (margins.cuh) has most of them in a
// high and a low part, which comes close to fp32, and its triangles in bf16, which cannot overflow.
#pragma once

#include "kernels/cuda/block16/inverse.cuh"
#include "kernels/cuda/primitives/split_block.cuh"

namespace recurd::blockwise
{

enum class Rule {
    ADDITIVE, // no delta key
    DELTA,
    RANK_TWO,
};

// What a piece of code is for. Templates take it as C.
template <class T, int KEY_DIM, Rule RULE, bool HAS_OUTPUTS>
struct BlockCase {
    using Element = T;
    static constexpr int K = KEY_DIM, KEY_BLOCKS = K / BLOCK;
    static constexpr bool OUTPUTS = HAS_OUTPUTS;
    static constexpr bool DELTA = RULE == Rule::DELTA, RANK_TWO = RULE == Rule::RANK_TWO;
    static constexpr bool SOLVES = DELTA || RANK_TWO; // it has a delta key, and so an inverse
};

template <class T, bool CAREFUL>
using OperandType = std::conditional_t<CAREFUL, bf16, T>;

// The left operand of some products, in type T. It may be SPLIT in two parts.
template <class T, bool SPLIT>
struct LeftOperand : SplitBlock<T> {
    using SplitBlock<T>::SplitBlock;

    // sums += x y'
    DEVICE void add_product(float *sums, const Fragment &y) const
    {
        if (SPLIT)
            multiply_transposed<T>(sums, this->low, y);
        multiply_transposed<T>(sums, this->high, y);
    }
};

// The same for a block that is of type T already.
template <class T>
struct ExactOperand {
    Fragment high;

    DEVICE void add_product(float *sums, const Fragment &y) const
    {
        multiply_transposed<T>(sums, high, y);
    }
};

// What meets a triangle.
template <class T, bool CAREFUL>
using Computed = LeftOperand<OperandType<T, CAREFUL>, CAREFUL>;

template <class T, bool CAREFUL>
DEVICE auto values_operand(const Fragment &v)
{
    if constexpr (IS_HALF<T> && CAREFUL) {
        Floats x;
#pragma unroll
        for (int i = 0; i < 8; i++)
            x[i] = element_of<T>(v, i);
        return Computed<T, true>(x);
    } else {
        return ExactOperand<T>{v};
    }
}

// U, in the update. Rounding errors pile up in a state that is erased far more than it is written,
// as a huge initial one is. So in bf16 even a plain block takes both parts.
template <class T, bool CAREFUL>
using Written = LeftOperand<T, CAREFUL || !IS_HALF<T>>;

// A block's `COUNT` triangles and its inverse, as its preparing warp leaves them. The blocks that
// meet them are transposed, like the state.
template <int COUNT>
class PreparedTriangles
{
  public:
    // N, in U = (I - N)^-1 R, until the inverse is stored.
    DEVICE Triangle &to_invert()
    {
        return solved;
    }

    template <bool CAREFUL, class Operand>
    DEVICE void store(int index, const Floats &entries, RangeWatch<Operand> &range)
    {
        const SplitBlock<Operand> parts(entries);
        range.see(parts.high);
        triangles[index].high.store(parts.high);
        if (CAREFUL)
            triangles[index].low.store(parts.low);
    }

    // An error in the inverse would repeat from block to block, so a careful one has three parts.
    template <bool CAREFUL, class Operand>
    DEVICE void store_inverse(InverseRow row, RangeWatch<Operand> &range)
    {
        row.store_part(inverse, range);
        if constexpr (CAREFUL) {
            __syncwarp();
            for (RightOperand &part : rest_of_inverse)
                row.store_part(part, range);
        }
    }

    // sums += x times a triangle's transpose.
    template <bool CAREFUL, class Left>
    DEVICE void add_product(float *sums, const Left &x, int index) const
    {
        if (CAREFUL)
            multiply_transposed<bf16>(sums, x.high, triangles[index].low.load());
        x.add_product(sums, triangles[index].high.load());
    }

    // Turns R into U.
    template <class T, bool CAREFUL>
    DEVICE void solve(Floats &u) const
    {
        const Computed<T, CAREFUL> r(u);
        r.add_product(u, inverse.load());
        if constexpr (CAREFUL) {
            Floats rest = {}; // apart, so that the two chains of products overlap
            multiply_transposed<bf16>(rest, r.high, rest_of_inverse[1].load());
            multiply_transposed<bf16>(rest, r.high, rest_of_inverse[0].load());
#pragma unroll
            for (int i = 0; i < 8; i++)
                u[i] += rest[i];
        }
    }

  private:
    struct {
        RightOperand high, low;
    } triangles[COUNT];
    RightOperand inverse;
    union alignas(16) {
        Triangle solved;
        RightOperand rest_of_inverse[2];
    };
};

enum TriangleName {
    QUERY_KEY,
    QUERY_B,
    DELTA_K
};

} // namespace recurd::blockwise
