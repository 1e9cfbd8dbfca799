// A chunk of the gated delta rule, for a warp that has 16 columns of the state: U, O and S, all
// transposed.
#pragma once

#include "kernels/cuda/chunk64/sm90/careful.cuh"
#include "kernels/cuda/chunk64/state.cuh"

namespace recurd::hopper
{

template <class T>
class DeltaStep : public AdvancingWarp
{
  public:
    static constexpr bool HAS_DELTA = true, OUTPUTS = true;

    DEVICE DeltaStep(const AdvancingWarp &self, const Maps &)
        : AdvancingWarp(self),
          values_offset(opaque(tiles().v[group].block(0, warp).own - shared_address(&tiles())))
    {
    }

    DEVICE void begin(const Job &)
    {
    }

    DEVICE void take_chunk(int, int)
    {
        if (__builtin_expect(!take_plainly(), false))
            take_carefully();
    }

    DEVICE void end(int, int)
    {
    }

    FragmentState<T, DIM> state;

  private:
    // Starts (K S)' and (Q S)', a half of the state at a time.
    DEVICE void read_state(float *ks, float *qs)
    {
#pragma unroll
        for (int panel = 0; panel < PANELS; panel++) {
            const KeyPanels &keys = tiles().keys[panel];
            Fragment s[Panel::BLOCKS];
            if (panel > 0) {
                keep_order();
                wgmma::wait();
            }
#pragma unroll
            for (int c = 0; c < Panel::BLOCKS; c++)
                s[c] = state.operand(panel * Panel::BLOCKS + c);
            wgmma::pin(s);
            wgmma::begin();
#pragma unroll
            for (int c = 0; c < Panel::BLOCKS; c++) {
                const bool adds = panel + c > 0;
                wgmma::multiply_transposed<T>(ks, s[c], key_block(keys.k, c), adds);
                wgmma::multiply_transposed<T>(qs, s[c], key_block(keys.q, c), adds);
            }
            wgmma::commit();
        }
    }

    // Between starting a product and waiting for it stands work that does not need it. Leaves the
    // state as it was, and returns false, if the chunk needs care.
    DEVICE bool take_plainly()
    {
        const ChunkFactors &factors = notes().factors;
        float ks[8 * CHUNK_BLOCKS], qs[8 * CHUNK_BLOCKS], u[8 * CHUNK_BLOCKS];
        Fragment plain[CHUNK_BLOCKS], written[CHUNK_BLOCKS];

        await(&Notes::ready);
        const ChunkFactors::Summary summary = factors.summary;
        if (summary.careful)
            return false;
        read_state(ks, qs);
        const PerToken::Row key_read = factors.key_read.row();
        wgmma::wait();
        wgmma::pin<32>(ks);
        wgmma::pin<32>(qs);
#pragma unroll
        for (int j = 0; j < CHUNK_BLOCKS; j++)
            plain[j] = own_values(j).load_transposed();
#pragma unroll
        for (int j = 0; j < CHUNK_BLOCKS; j++)
            plain[j] = residual<T>(plain[j], key_read.blocks[j], ks + 8 * j);
        const PerToken::Row query_read = factors.query_read.row();
        multiply_by<T>(u, plain, tiles().t, false);
        wgmma::update<32>(qs, [&] {
            scale_columns(qs, query_read);
            if constexpr (!IS_HALF<T>) // fp16 can still overflow below, and need the old state
                state.scale(summary.decay);
        });
        const PerToken::Row write = factors.write.row();
        wgmma::wait();
        wgmma::pin<32>(u);

        RangeWatch<T> range;
#pragma unroll
        for (int j = 0; j < CHUNK_BLOCKS; j++) {
            range.see(plain[j] = pack_floats<T>(u + 8 * j));
            range.see(written[j] = pack_scaled<T>(u + 8 * j, write.blocks[j]));
        }
        if constexpr (IS_HALF<T>) {
            if (uniform(barrier().any(range.overflowed())))
                return false;
            state.scale(factors.summary.decay);
        }

        multiply_by<T>(qs, plain, tiles().p, true);
        add_product<T>(state.s, written, tiles().key_rows());
        wgmma::wait<1>();
        wgmma::pin<32>(qs);
        __syncwarp();
#pragma unroll
        for (int j = 0; j < CHUNK_BLOCKS; j++)
            store_outputs<T>(own_values(j), qs + 8 * j, launch.call.options.scale);
        fence_for_async_reads();
        wgmma::wait();
        wgmma::pin<64>(state.s);
        return true;
    }

    // As in careful.cuh.
    DEVICE void take_carefully()
    {
        if (!IS_HALF<T> || uniform(notes().factors.summary.careful))
            take_in_parts<true>();
        else if constexpr (IS_HALF<T>)
            take_in_parts<false>();
    }

    // R and O take the place of (K S)' and (Q S)'. Without SPLIT, T and P are the plain ones.
    template <bool SPLIT>
    DEVICE void take_in_parts()
    {
        const ChunkFactors &factors = notes().factors;
        float r[8 * CHUNK_BLOCKS], o[8 * CHUNK_BLOCKS];
        const Range<T> range(state.size());
        rescale<T, 64>(state.s, range.down);
        read_exactly(r, o);
        rescale<T, 32>(r, range.up);
        rescale<T, 32>(o, range.up);
        wgmma::update<32>(r, [&] {
#pragma unroll
            for (int j = 0; j < CHUNK_BLOCKS; j++) {
                const Fragment v = own_values(j).load_transposed();
                const PerToken::Columns read = factors.key_read.of_block(j);
#pragma unroll
                for (int i = 0; i < 8; i++)
                    r[8 * j + i] = element_of<T>(v, i) - read[i] * r[8 * j + i];
            }
        });
        wgmma::update<32>(o, [&] { scale_columns(o, factors.query_read.row()); });
        state.scale(range.up * factors.summary.decay);
        wgmma::pin<64>(state.s);
        __syncwarp();

        const SplitInRegisters split;
        const SplitWeights weights(tiles(), false);
#pragma unroll
        for (int block = 0; block < CHUNK_BLOCKS; block++) {
            const PerToken::Columns write = factors.write.of_block(block);
            float u[8];
            if constexpr (SPLIT) {
                weights.solve_block<false>(u, split.of<bf16>(r + 8 * block), block);
                const Parts<Fragment> parts = split.of<bf16>(u);
                if (block + 1 < CHUNK_BLOCKS)
                    weights.spread<false>(r, parts, SplitWeights::INVERSE, block);
                weights.spread<false>(o, parts, SplitWeights::OUTPUTS, block);
                if constexpr (IS_HALF<T>)
                    wgmma::wait();
            } else {
                solve_in_range<false>(split, u, r, tiles().t, block);
                add_in_parts<T, 32>(split, o, u, [&](const Fragment &part) {
                    wgmma::multiply_transposed<T>(o, part, wgmma::block_of(tiles().p, 0, block),
                                                  true);
                });
            }
            wgmma::wait<1>();
            add_rows(
                split, state, u, [&](int i) { return write[i]; },
                tiles().key_rows().block_row(block));
            wgmma::wait<1>();
            wgmma::pin<32>(r);
            wgmma::pin<32>(o);
            store_outputs<T>(own_values(block), o + 8 * block, launch.call.options.scale);
        }
        fence_for_async_reads();
        wgmma::wait();
        wgmma::pin<64>(state.s);
        if (threadIdx.x == 0)
            count_careful_chunk(launch);
    }

    // (K S)' and (Q S)'. An error in the second is not fed back, so the high part is enough there.
    DEVICE void read_exactly(float *ks, float *qs)
    {
        read_state(ks, qs);
#pragma unroll
        for (int panel = 0; panel < PANELS; panel++) {
            float *const half_state = state.s + panel * 8 * Panel::BLOCKS;
            Fragment low[Panel::BLOCKS];
            wgmma::wait();
            keep_order();
            wgmma::pin<32>(half_state);
#pragma unroll
            for (int c = 0; c < Panel::BLOCKS; c++)
                low[c] = SplitBlock<T>(half_state + 8 * c).low;
            multiply_by<T>(ks, low, tiles().keys[panel].k, true);
        }
        wgmma::wait();
    }

    // A warp leaves its outputs in their place, for the loading warp to send.
    DEVICE BlockAddress own_values(int block) const
    {
        return {shared_address(&tiles()) + values_offset + block * BLOCK * 128};
    }

    const uint32_t values_offset; // of this lane's part of the first block, within a stage
};

} // namespace recurd::hopper
