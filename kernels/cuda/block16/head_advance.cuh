// An advancing warp's part of a block with a gate per head. Its blocks are all transposed, like the
// state, and it leaves O in V's place.
#pragma once

#include "kernels/cuda/block16/stage.cuh"
#include "kernels/cuda/block16/state.cuh"

namespace recurd::blockwise
{

template <class C, bool CAREFUL>
class HeadBlock
{
  public:
    using T = typename C::Element;

    DEVICE HeadBlock(const Call &call, const Header<C::K, Form::PER_HEAD> &header,
                     Stage<C::K, Form::PER_HEAD> &stage, State<T, C::K> &state, int warp)
        : call(call), skip(header.parameters + warp * BLOCK), stage(stage), state(state), warp(warp)
    {
    }

    // Changes nothing, and returns false, if an operand overflows.
    template <class AnyScale>
    DEVICE bool take(AnyScale scale) const
    {
        const HeadNotes &notes = stage.notes;
        Floats along_key = {}, o = {}, u;
        read_state(along_key, o);
        const Fragment v = stage.tiles.v.block(warp).load_transposed();
#pragma unroll
        for (int i = 0; i < 8; i++)
            u[i] = element_of<T>(v, i) * scale.down -
                   (C::DELTA ? notes.erase.across(i) * along_key[i] : 0);
        if (C::DELTA)
            notes.triangles.solve<T, CAREFUL>(u);
        const Computed<T, CAREFUL> unweighted(u);
#pragma unroll
        for (int i = 0; i < 8; i++)
            u[i] *= notes.write.across(i);
        const std::conditional_t<C::DELTA, Written<T, CAREFUL>, LeftOperand<T, false>> written(u);
        RangeWatch<T> range;
        range.see(written.high);
        if (!CAREFUL)
            range.see(unweighted.high);
        if (must_give_up(range, o, scale))
            return false;

        if (C::OUTPUTS) {
#pragma unroll
            for (int i = 0; i < 8; i++)
                o[i] *= notes.query.across(i);
            notes.triangles.add_product<CAREFUL>(o, unweighted, QUERY_KEY);
            leave_outputs(o, v, scale.up);
        }
        const float decay = notes.decay;
#pragma unroll
        for (int c = 0; c < C::KEY_BLOCKS; c++) {
            state.decay_block(c, {decay, decay, decay, decay});
            written.add_product(state.s + 8 * c, stage.tiles.k.block(c).load_transposed());
        }
        return true;
    }

  private:
    // K S and Q S, in one pass over the state. An error in the second is not fed back, so the high
    // part is enough there.
    DEVICE void read_state(Floats &along_key, Floats &o) const
    {
        pipelined<C::KEY_BLOCKS>(
            [&](int c) {
                return FragmentPair{C::DELTA ? stage.tiles.k.right_operand(c) : Fragment{},
                                    C::OUTPUTS ? stage.tiles.q.right_operand(c) : Fragment{}};
            },
            [&](int c, const FragmentPair &rows) {
                const LeftOperand<T, CAREFUL> s(state.s + 8 * c);
                if (C::DELTA)
                    s.add_product(along_key, rows.first);
                if (C::OUTPUTS)
                    multiply_transposed<T>(o, s.high, rows.second);
            });
    }

    DEVICE void leave_outputs(Floats &o, const Fragment &v, float factor) const
    {
#pragma unroll
        for (float &x : o)
            x = x * factor * call.options.scale;
        if (call.inputs[OP_SKIP].data) {
#pragma unroll
            for (int i = 0; i < 8; i++)
                o[i] += skip[fragment_row(i)] * element_of<T>(v, i);
        }
        if (call.inputs[OP_Z].data) {
            const Fragment z = stage.tiles.z.block(warp).load_transposed();
#pragma unroll
            for (int i = 0; i < 8; i++)
                o[i] *= silu(element_of<T>(z, i));
        }
        __syncwarp();
        stage.tiles.v.block(warp).store_transposed(pack_floats<T>(o));
    }

    const Call &call;
    const float *skip; // Mamba2's D
    Stage<C::K, Form::PER_HEAD> &stage;
    State<T, C::K> &state;
    const int warp;
};

} // namespace recurd::blockwise
