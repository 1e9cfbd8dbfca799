// A chunk of simple GLA or Mamba2, for a warp that has 16 columns of the state: O and S,
// transposed.
#pragma once

#include "kernels/cuda/chunk64/additive_careful.cuh"
#include "kernels/cuda/chunk64/sm90/outputs.cuh"
#include "kernels/cuda/chunk64/state.cuh"

namespace recurd::hopper
{

template <class T, bool HAS_OUTPUTS>
class AdditiveStep : public AdvancingWarp
{
  public:
    static constexpr bool HAS_DELTA = false, OUTPUTS = HAS_OUTPUTS;

    DEVICE AdditiveStep(const AdvancingWarp &self, const Maps &maps)
        : AdvancingWarp(self), output(shared.tiles[0].work, maps.o, barrier(), warp == 0)
    {
    }

    DEVICE void begin(const Job &job)
    {
        first_token = uniform(job.first_token);
        head = uniform(job.head);
        if constexpr (OUTPUTS)
            finish = OutputFinish<T>(launch.call, job, slice_column<false>() + warp * BLOCK);
        transition = 1;
    }

    DEVICE void take_chunk(int done, int tokens)
    {
        if (__builtin_expect(!take_plainly(done), false))
            take_carefully(min(CHUNK, tokens - done));
    }

    DEVICE void end(int done, int tokens) const
    {
        if constexpr (OUTPUTS)
            send(done, tokens - done);
        else
            store_transition();
    }

    FragmentState<T, DIM> state;

  private:
    DEVICE void send(int first, int rows) const
    {
        output.send(head, slice_column<false>(), {first_token + first, rows});
    }

    // There is room for all of the state as an operand, so its update starts while it is still
    // being read. Leaves the state as it was, and returns false, if the chunk needs care.
    DEVICE bool take_plainly(int done)
    {
        const ChunkFactors &factors = notes().factors;
        float o[8 * CHUNK_BLOCKS];
        Fragment s[KEY_BLOCKS], values[CHUNK_BLOCKS], written[CHUNK_BLOCKS];
        RangeWatch<T> range;

        if constexpr (OUTPUTS) {
#pragma unroll
            for (int c = 0; c < KEY_BLOCKS; c++)
                range.see(s[c] = state.operand(c));
            wgmma::pin(s);
            wgmma::begin();
#pragma unroll
            for (int c = 0; c < KEY_BLOCKS; c++)
                wgmma::multiply_transposed<T>(o, s[c], key_block(tiles().keys[0].q, c), c > 0);
            wgmma::commit();
            if (done > 0)
                send(done - CHUNK, CHUNK);
        }
#pragma unroll
        for (int j = 0; j < CHUNK_BLOCKS; j++)
            values[j] = tiles().v[0].block(j, warp).load_transposed();
        await(&Notes::ready);
        const ChunkFactors::Summary summary = factors.summary;
        const PerToken::Row write = factors.write.row();
#pragma unroll
        for (int j = 0; j < CHUNK_BLOCKS; j++)
            range.see(written[j] = pack_block<T>(
                          [&](int i) { return write.blocks[j][i] * element_of<T>(values[j], i); }));
        transition *= summary.decay;
        if (summary.careful || (IS_HALF<T> && barrier().any(range.overflowed()))) {
            wgmma::wait();
            return false;
        }

        state.scale(summary.decay);
        add_product<T>(state.s, written, tiles().key_rows());
        if constexpr (OUTPUTS) {
            const PerToken::Row query_read = factors.query_read.row();
            wgmma::wait<1>();
            wgmma::pin<32>(o);
            scale_columns(o, query_read);
            wgmma::pin<32>(o);
            multiply_by<T>(o, values, tiles().p, true);
            output.claim();
        }
        wgmma::wait();
        wgmma::pin<64>(state.s);
        if constexpr (OUTPUTS) {
            wgmma::pin<32>(o);
            finish.template apply<CHUNK_BLOCKS>(o, values, tiles(), warp);
            store_outputs<T>(output.panel, warp, o, launch.call.options.scale);
        }
        return true;
    }

    // If the job is a link's, M's diagonal.
    DEVICE void store_transition() const
    {
        static_assert(DIM == wgmma::GROUP);
        const Workspace &workspace = launch.workspace;
        const int link = workspace.offsets.find(notes().job.to, launch.workers);
        if (link >= 0 && blockIdx.y == 0 && int(threadIdx.x) < launch.call.shape.key_dim)
            workspace.transitions[link][threadIdx.x] = transition;
    }

    DEVICE void take_carefully(int rows)
    {
        output.claim();
#pragma unroll 1
        for (int block = 0; block * BLOCK < rows; block++) {
            const AdditiveBlock<T, DIM> tokens(tiles().keys, notes().factors, block);
            const Fragment v = tiles().v[0].block(block, opaque(warp)).load_transposed();
            wgmma::pin<64>(state.s);
            if constexpr (OUTPUTS) {
                float o[8];
                tokens.read(state, v, o);
#pragma unroll
                for (float &x : o)
                    x *= launch.call.options.scale;
                finish.template apply<1>(o, &v, tiles(), warp, block);
                output.panel.block(block, opaque(warp)).store_transposed(pack_floats<T>(o));
            }
            tokens.write(state, v);
            wgmma::pin<64>(state.s);
        }
        if (threadIdx.x == 0)
            count_careful_chunk(launch);
    }

    const OutputPanel output;
    OutputFinish<T> finish;
    int first_token, head;
    float transition; // the decay across the job so far
};

} // namespace recurd::hopper
