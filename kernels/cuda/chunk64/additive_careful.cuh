// 16 tokens of simple GLA or Mamba2 on mma.sync, for a chunk in which an fp16 operand would
// overflow, or one of Mamba2's steps is negative.
//
// With G the running sum of the gates from the block's start, and w_j what token j writes with:
//
//   o_i = e^(G_i) S'q_i + sum over j <= i of e^(G_i - G_j) w_j (q_i.k_j) v_j
//   S   = e^(G_15) S + sum over j of e^(G_15 - G_j) w_j k_j v_j'
#pragma once

#include "kernels/cuda/chunk64/chunk.cuh"
#include "kernels/cuda/primitives/fragment_state.cuh"
#include "kernels/cuda/primitives/split_block.cuh"

namespace recurd
{

template <class T, int K>
class AdditiveBlock
{
  public:
    DEVICE AdditiveBlock(const KeyPanels *panels, const ChunkFactors &factors, int block)
        : panels(panels), factors(factors), block(block)
    {
    }

    // This warp's block of O' before `scale`, from its block of V'.
    DEVICE void read(const FragmentState<T, K> &state, const Fragment &v, float (&o)[8]) const
    {
        const Range<T> range(state.size());
        float qk[8] = {}, qs[8] = {}, values[8];
#pragma unroll
        for (int c = 0; c < K / BLOCK; c++) {
            const Fragment q = address(&KeyPanels::q, c).load();
            multiply_transposed<T>(qk, q, address(&KeyPanels::k, c).load());
            multiply_transposed<T>(qs, SplitBlock<T>(state.s + 8 * c, range.down).high, q);
        }
#pragma unroll
        for (int e = 0; e < 8; e++) {
            const int i = fragment_row(e), j = fragment_column(e);
            qk[e] = i < j ? 0 : fast_exp2(log(i) - log(j)) * beta(j) * qk[e];
            o[e] = fast_exp2(log(j)) * range.up * qs[e];
            values[e] = element_of<T>(v, e);
        }

        // In bf16, which cannot overflow.
        const SplitBlock<bf16> left(values), right(qk);
        multiply_transposed<bf16>(o, left.low, right.high);
        multiply_transposed<bf16>(o, left.high, right.low);
        multiply_transposed<bf16>(o, left.high, right.high);
    }

    DEVICE void write(FragmentState<T, K> &state, const Fragment &v) const
    {
        float written[8];
#pragma unroll
        for (int e = 0; e < 8; e++) {
            const int j = fragment_column(e);
            written[e] = fast_exp2(log(BLOCK - 1) - log(j)) * beta(j) * element_of<T>(v, e);
        }
        const Range<T> range(largest_magnitude<8>([&](int e) { return written[e]; }));
        const SplitBlock<T> split(written, range.down);
        state.scale(fast_exp2(log(BLOCK - 1)) * range.down);
#pragma unroll
        for (int c = 0; c < K / BLOCK; c++) {
            const Fragment k = address(&KeyPanels::k, c).load_transposed();
            multiply_transposed<T>(state.s + 8 * c, split.low, k);
            multiply_transposed<T>(state.s + 8 * c, split.high, k);
        }
        state.scale(range.up);
    }

  private:
    // Of the channels from 16 c on.
    DEVICE BlockAddress address(Panel KeyPanels::*which, int c) const
    {
        return (panels[c / Panel::BLOCKS].*which).block(block, c % Panel::BLOCKS);
    }

    // G, to base 2.
    DEVICE float log(int token) const
    {
        const int first = block * BLOCK;
        return factors.gate_sum[first + token] - (block > 0 ? factors.gate_sum[first - 1] : 0);
    }

    DEVICE float beta(int token) const
    {
        return factors.beta[block * BLOCK + token];
    }

    const KeyPanels *const panels;
    const ChunkFactors &factors;
    const int block;
};

} // namespace recurd
