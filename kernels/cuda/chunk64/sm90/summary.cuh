// The Hopper kernel's summaries: M and N of S_end = M S_start + N, in one pass over a job's chunks.
//
// The pass runs from the last chunk to the first, so M is always the map from the present chunk's
// end to the job's. In the terms of chunk.cuh:
//
//   Y = M K' diag(W_63j) T
//   N = N + Y V
//   M = e^(G_63) M - Y diag(e^G) K
//
// Only M feeds on itself, so this costs little more than one state does going forward. But nothing
// ever erases an error in N. Where the keys span few directions, M K' is the small difference of
// large terms for as long as the job lasts, so M enters that product as a high and a low part.
//
// A warmup is the same job, of which only N is kept.
#pragma once

#include "kernels/cuda/chunk64/sm90/careful.cuh"
#include "kernels/cuda/chunk64/sm90/progress.cuh"
#include "kernels/cuda/chunk64/state.cuh"
#include "kernels/cuda/context_parallel/jobs.cuh"

namespace recurd::hopper
{

// M in the workspace: each block as the two bf16 fragments of each lane.
struct StoredTransition {
    uint4 parts[KEY_BLOCKS][KEY_BLOCKS][2][WARP];

    DEVICE static StoredTransition &of(const Launch &launch, int link)
    {
        return *in_global(reinterpret_cast<StoredTransition *>(launch.workspace.transitions[link]));
    }

    DEVICE Fragment load(int block_row, int block_column, bool low) const
    {
        const uint4 unit = parts[block_row][block_column][low][lane_index()];
        return {unit.x, unit.y, unit.z, unit.w};
    }

    DEVICE void store(int block_row, int block_column, const SplitBlock<bf16> &split)
    {
#pragma unroll
        for (const bool low : {false, true}) {
            const uint32_t *pairs = (low ? split.low : split.high).pairs;
            parts[block_row][block_column][low][lane_index()] = {pairs[0], pairs[1], pairs[2],
                                                                 pairs[3]};
        }
    }
};

// A warp has 16 rows of M and of N, both times TRANSITION_SCALE.
template <class T>
class SummaryRole : public AdvancingWarp
{
  public:
    DEVICE explicit SummaryRole(const AdvancingWarp &self) : AdvancingWarp(self)
    {
    }

    // Until the first chunk that has outputs.
    DEVICE void run()
    {
        int warmups = 0;
        while (await_stage() == Holds::SUMMARY) {
            start();
            for (int left = uniform(notes().job.tokens);; left -= CHUNK) {
                if (__builtin_expect(!take_plainly(), false))
                    take_carefully();
                if (left == CHUNK)
                    break;
                move_on();
            }
            warmups += finish();
        }
        if (warmups > 0)
            count_done(progress(launch).jobs_done, warmups * ONE_WARMUP);
    }

  private:
    DEVICE int block_row() const
    {
        return group * Panel::BLOCKS + warp;
    }

    DEVICE void start()
    {
        const int row = opaque(block_row() * BLOCK + fragment_row(0) - fragment_column(0));
#pragma unroll
        for (int i = 0; i < 8 * KEY_BLOCKS; i++) {
            const int column = i / 8 * BLOCK + (i & 1) + (i & 4) * 2 - (i & 2) * 4;
            m.s[i] = column == row ? TRANSITION_SCALE : 0;
            n.s[i] = 0;
        }
        wgmma::pin<64>(m.s);
        wgmma::pin<64>(n.s);
    }

    // Starts x = M K'. There are registers for only three operands at a time.
    DEVICE void read_keys(float *x)
    {
#pragma unroll
        for (int c = 0; c < KEY_BLOCKS; c++) {
            wgmma::pin<8>(m.s + 8 * c);
            const SplitBlock<T> split(m.s + 8 * c);
#pragma unroll
            for (const bool low : {false, true}) {
                Fragment part[] = {low ? split.low : split.high};
                if (c > 0)
                    wgmma::wait<1>();
                if (c > 0 && low)
                    keep_order();
                wgmma::pin(part);
                wgmma::begin();
                wgmma::multiply_transposed<T>(x, *part, key_block(tiles().keys[0].k, c),
                                              c + low > 0);
                wgmma::commit();
            }
        }
    }

    // Leaves M and N as they were, and returns false, if the chunk needs care.
    DEVICE bool take_plainly()
    {
        const ChunkFactors &factors = notes().factors;
        float x[8 * CHUNK_BLOCKS], y[8 * CHUNK_BLOCKS];
        Fragment erased[CHUNK_BLOCKS];

        read_keys(x);
        await(&Notes::ready);
        const ChunkFactors::Summary summary = factors.summary;
        wgmma::wait();
        wgmma::pin<32>(x);
        if (uniform(summary.careful))
            return false;

        // Nor is there room for this operand beside its product, or for Y beside what it erases.
        // They take the place of Q in turn.
        const PerToken::Row write = factors.write.row();
        Panel &operand = tiles().keys[group].q;
        const BlockAddress own{uint32_t(opaque(operand.block(warp, 0).own))};
#pragma unroll
        for (int j = 0; j < CHUNK_BLOCKS; j++)
            moved(own, j).store(pack_scaled<T>(x + 8 * j, write.blocks[j]));
        fence_for_async_reads();
        barrier().sync();
        wgmma::begin();
#pragma unroll
        for (int j = 0; j < CHUNK_BLOCKS; j++)
            wgmma::multiply<T>(y, wgmma::Operand(operand).block_column(j),
                               wgmma::Operand(tiles().t).block_row(j), j > 0);
        wgmma::commit();
        if constexpr (!IS_HALF<T>) // fp16 can still overflow below, and need the old M
            m.scale(summary.decay);
        const PerToken::Row read = factors.key_read.row();
        wgmma::wait();
        wgmma::pin<32>(y);

        RangeWatch<T> range;
#pragma unroll
        for (int j = 0; j < CHUNK_BLOCKS; j++) {
            const Fragment plain = pack_floats<T>(y + 8 * j);
            range.see(plain);
            moved(own, j).store(plain);
            range.see(erased[j] =
                          pack_block<T>([&](int i) { return -read.blocks[j][i] * y[8 * j + i]; }));
        }
        if constexpr (IS_HALF<T>) {
            if (uniform(barrier().any(range.overflowed())))
                return false;
            m.scale(factors.summary.decay);
        }

        wgmma::pin<64>(n.s);
        add_product<T>(m.s, erased, tiles().key_rows());
        fence_for_async_reads();
        barrier().sync();
#pragma unroll
        for (int j = 0; j < CHUNK_BLOCKS; j++)
            wgmma::multiply_add<T>(n.s, wgmma::Operand(operand).block_column(j),
                                   tiles().value_rows().block_row(j));
        wgmma::commit();
        wgmma::wait();
        wgmma::pin<64>(m.s);
        wgmma::pin<64>(n.s);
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

    // Without SPLIT, T is the plain one.
    template <bool SPLIT>
    DEVICE void take_in_parts()
    {
        const ChunkFactors &factors = notes().factors;
        const Range<T> range(m.size());
        float x[8 * CHUNK_BLOCKS];
        rescale<T, 64>(m.s, range.down);
        read_keys(x);
        wgmma::wait();
        wgmma::pin<32>(x);
        rescale<T, 32>(x, range.up);
        m.scale(range.up * factors.summary.decay);
        wgmma::update<32>(x, [&] { scale_columns(x, factors.write.row()); });
        wgmma::pin<64>(m.s);
        wgmma::pin<64>(n.s);

        SplitInPanel split{tiles().keys[group].q, barrier(), opaque(warp)};
        const SplitWeights weights(tiles(), true);
#pragma unroll
        for (int block = CHUNK_BLOCKS - 1; block >= 0; block--) {
            float y[8];
            if constexpr (SPLIT) {
                weights.solve_block<true>(y, split.of<bf16>(x + 8 * block), block);
                if (block > 0)
                    weights.spread<true>(x, split.of<bf16>(y), SplitWeights::INVERSE, block);
                if constexpr (IS_HALF<T>)
                    wgmma::wait();
            } else {
                solve_in_range<true>(split, y, x, tiles().t, block);
            }
            const PerToken::Columns read = factors.key_read.of_block(block);
            add_rows(
                split, n, y, [](int) { return 1; }, tiles().value_rows().block_row(block));
            add_rows(
                split, m, y, [&](int i) { return -read[i]; }, tiles().key_rows().block_row(block));
            wgmma::wait<1>();
            if constexpr (SPLIT)
                wgmma::pin<32>(x);
        }
        wgmma::wait();
        wgmma::pin<64>(m.s);
        wgmma::pin<64>(n.s);
    }

    // Returns whether the job was a warmup. Every slice stores the same M.
    DEVICE bool finish()
    {
        float *const to = static_cast<float *>(notes().job.to);
        Cut *const warmup = notes().job.warmup;
        release();
        n.scale(1 / TRANSITION_SCALE);
        store_offset(to);
        if (uniform(warmup != nullptr)) {
            record_size(&warmup->size_after, n.size());
            return true;
        }
        StoredTransition &stored =
            StoredTransition::of(launch, launch.workspace.offsets.find(to, launch.workers));
#pragma unroll
        for (int c = 0; c < KEY_BLOCKS; c++)
            stored.store(block_row(), c, SplitBlock<bf16>(m.s + 8 * c, 1 / TRANSITION_SCALE));
        count_done(progress(launch).jobs_done, 1);
        return false;
    }

    // K and V are multiples of 8.
    DEVICE void store_offset(float *matrix) const
    {
        const op_shape &shape = launch.call.shape;
        const int first_row = opaque(block_row()) * BLOCK;
        const int columns = opaque(shape.value_dim) - slice_column<true>();
#pragma unroll
        for (int side = 0; side < 2; side++) {
            const int row = first_row + fragment_row(2 * side);
            float *first = in_global(matrix) + row * shape.value_dim + slice_column<true>() +
                           fragment_column(0);
#pragma unroll
            for (int i = 2 * side; i < 8 * KEY_BLOCKS; i += 4)
                if (row < shape.key_dim && i / 4 * 8 < columns)
                    reinterpret_cast<float2 &>(first[i / 4 * 8]) = {n.s[i], n.s[i + 1]};
        }
    }

    FragmentState<T, DIM> m, n;
};

} // namespace recurd::hopper
