// An advancing warp's part of a block with a gate per channel, on mma.sync. Its blocks are all
// transposed, like the state, and it leaves O in V's place.
#pragma once

#include "kernels/cuda/block16/stage.cuh"
#include "kernels/cuda/block16/state.cuh"

namespace recurd::blockwise
{

template <class C, bool CAREFUL, Form FORM>
class ChannelBlock
{
  public:
    using T = typename C::Element;

    DEVICE ChannelBlock(const Call &call, Stage<C::K, FORM> &stage, State<T, C::K> &state, int warp)
        : call(call), stage(stage), state(state), warp(warp)
    {
    }

    // Changes nothing, and returns false, if an operand overflows.
    template <class AnyScale>
    DEVICE bool take(AnyScale scale) const
    {
        Floats along_key = {}, o = {}, u = {};
        read_state(along_key, o);
        Fragment v = stage.tiles.v.block(warp).load_transposed();
        if (!scale.IS_ONE)
            v = pack_block<T>([&](int i) { return element_of<T>(v, i) * scale.down; });
        if constexpr (C::SOLVES)
            stage.notes.template solve<C, CAREFUL>(along_key, v, u);
        const Written<Operand, CAREFUL> written(u);
        RangeWatch<Operand> range;
        range.see(written.high);
        if (must_give_up(range, o, scale))
            return false;

        if constexpr (C::OUTPUTS) {
            stage.notes.template add_own_rows<C, CAREFUL>(o, v, u);
            __syncwarp();
            stage.tiles.v.block(warp).store_transposed(pack_block<T>([&](int i) {
                return o[i] * scale.up * stage.notes.template output_factor<C>(call.options, i);
            }));
        }
#pragma unroll
        for (int c = 0; c < C::KEY_BLOCKS; c++) {
            state.decay_block(c, stage.notes.decay[4 * c + lane_index() % 4]);
            if constexpr (C::DELTA)
                write(c, written, Part::DK, Part::DK_LOW);
            else
                write(c, values_operand<T, CAREFUL>(v), Part::DK, Part::DK_LOW);
            if constexpr (C::RANK_TWO)
                write(c, written, Part::DB, Part::DB_LOW);
        }
        return true;
    }

  private:
    using Operand = OperandType<T, CAREFUL>;

    // (E A) S and (E Q) S, in one pass over the state. An error in the second is not fed back, so
    // there a careful block needs the state's low part only for the sake of fp16's bound.
    DEVICE void read_state(Floats &along_key, Floats &o) const
    {
        pipelined<C::KEY_BLOCKS>(
            [&](int c) {
                return FragmentPair{C::SOLVES ? stage.right_operand(Part::EA, c) : Fragment{},
                                    C::OUTPUTS ? stage.right_operand(Part::EQ, c) : Fragment{}};
            },
            [&](int c, const FragmentPair &rows) {
                const Computed<T, CAREFUL> s(state.s + 8 * c);
                if (C::SOLVES && CAREFUL)
                    multiply_transposed<bf16>(along_key, s.high,
                                              stage.right_operand(Part::EA_LOW, c));
                if (C::SOLVES)
                    s.add_product(along_key, rows.first);
                if (C::OUTPUTS && IS_HALF<T>)
                    s.add_product(o, rows.second);
                else if (C::OUTPUTS)
                    multiply_transposed<T>(o, s.high, rows.second);
            });
    }

    // Adds x times some rows to 16 channels of the state.
    template <class Left>
    DEVICE void write(int c, const Left &x, Part high, Part low) const
    {
        if (CAREFUL)
            multiply_transposed<bf16>(state.s + 8 * c, x.high,
                                      stage.block(low, c).load_transposed());
        x.add_product(state.s + 8 * c, stage.block(high, c).load_transposed());
    }

    const Call &call;
    Stage<C::K, FORM> &stage;
    State<T, C::K> &state;
    const int warp;
};

} // namespace recurd::blockwise
