// The Hopper kernel's correction: h <- M h + N along each chain of summaries.
//
// The links depend on one another, so a block claims a strip of only 16 columns of h. Its pace is
// then set by how fast M arrives. The advancing groups therefore take the links in turn, and one
// loads its next M into registers while the other multiplies. h passes between them through the
// panels of a stage, as a high and a low bf16 part.
//
// A chain waits for the warmups only if one of them found its root.
#pragma once

#include "kernels/cuda/chunk64/sm90/summary.cuh"

namespace recurd::hopper
{

class ChainRole : public AdvancingWarp
{
  public:
    DEVICE explicit ChainRole(const AdvancingWarp &self)
        : AdvancingWarp(self), table(*launch.workspace.table)
    {
    }

    // Returns once the state at every cut is there.
    DEVICE void run()
    {
        if (await_stage() != Holds::CHAINS)
            return;
        await(&Notes::ready);
        follow_chains();
        fence_for_async_reads();
        release();
    }

  private:
    DEVICE void follow_chains() const
    {
        const int jobs = uniform(table.summaries + table.warmups * ONE_WARMUP);
        const int chains = uniform(table.chain_count);
        const int columns = min(launch.call.shape.value_dim - slice_column<true>(), DIM);
        const int per_chain = divide_up(columns, BLOCK), strips = chains * per_chain;
        for (int strip; (strip = claim_strip()) < strips;) {
            const Chain chain = table.chains[strip / per_chain];
            const int end_link = end_of(chain);
            await_count(progress(launch).jobs_done, jobs,
                        chain.root_in_workspace ? ~0 : ONE_WARMUP - 1);
            follow(chain, end_link, slice_column<true>() + strip % per_chain * BLOCK);
            count_done(progress(launch).strips_done, 1);
        }
        await_count(progress(launch).jobs_done, jobs);
        await_count(progress(launch).strips_done, strips);
    }

    DEVICE static void sync_both()
    {
        NamedBarrier{BOTH_GROUPS_BARRIER, PANELS * wgmma::GROUP}.sync();
    }

    // Which a group passes once its input is there.
    DEVICE static NamedBarrier turn_of(int group)
    {
        return {LINK_BARRIERS + group, PANELS * wgmma::GROUP};
    }

    DEVICE int end_of(const Chain &chain) const
    {
        for (int first = chain.first_link;; first += WARP) {
            const int link = min(first + lane_index(), MAX_WORKERS - 1);
            if (const unsigned lasts = __ballot_sync(ALL_LANES, table.links[link].last))
                return uniform(first + __ffs(lasts));
        }
    }

    DEVICE int claim_strip() const
    {
        if (threadIdx.x == 0)
            shared.strip = atomicAdd(&progress(launch).strips_taken, 1);
        sync_both();
        return uniform(shared.strip);
    }

    DEVICE static void await_count(const int &counter, int pieces, int mask = ~0)
    {
        if (warp_index() == 0)
            await_done(counter, pieces, mask);
        sync_both();
    }

    // A warp has the same block row of each panel.
    DEVICE int block_row(int panel) const
    {
        return panel * Panel::BLOCKS + warp;
    }

    // Of the input of group `reader`.
    DEVICE BlockAddress h(int reader, int block_row, bool low) const
    {
        return tiles().v[block_row / Panel::BLOCKS].block(block_row % Panel::BLOCKS,
                                                          2 * reader + low);
    }

    // Calls visit(x, row, column) on the first of each pair in this lane that lies in the state.
    template <class Visit>
    DEVICE void for_each_pair(float (&sums)[PANELS][8], int first_column, Visit visit) const
    {
        const op_shape &shape = launch.call.shape;
        const int own_row = opaque(warp * BLOCK + fragment_row(0));
        const int own_column = opaque(first_column + fragment_column(0));
#pragma unroll
        for (int i = 0; i < 8 * PANELS; i += 2) {
            const int row = own_row + i / 8 * Panel::SIDE + (i & 2) * 4;
            const int column = own_column + (i & 4) * 2;
            if (row < shape.key_dim && column < shape.value_dim)
                visit(&sums[i / 8][i % 8], row, column);
        }
    }

    DEVICE void hand_over(const float (&sums)[PANELS][8]) const
    {
#pragma unroll
        for (int panel = 0; panel < PANELS; panel++) {
            const SplitBlock<bf16> split(sums[panel]);
            tiles().v[panel].block(warp, 2 * (1 - group)).store(split.high);
            tiles().v[panel].block(warp, 2 * (1 - group) + 1).store(split.low);
        }
        turn_of(1 - group).arrive();
    }

    DEVICE void hand_over_root(const Chain &chain, int first_column) const
    {
        const op_shape &shape = launch.call.shape;
        const StateView root = launch.view(chain.root, chain.root_in_workspace);
        const int2 strides = root.strides({shape.key_dim, shape.value_dim});
        float sums[PANELS][8] = {};
        if (root.data)
            with_type(root.data, root.dtype, [&](const auto *elements) {
                for_each_pair(sums, first_column, [&](float *x, int row, int column) {
                    x[0] = elements[row * strides.x + column * strides.y];
                    x[1] = elements[row * strides.x + (column + 1) * strides.y];
                });
            });
        hand_over(sums);
    }

    DEVICE void follow(const Chain &chain, int end_link, int first_column) const
    {
        if (group == 1)
            hand_over_root(chain, first_column);
#pragma unroll 1
        for (int link = uniform(chain.first_link) + group; link < end_link; link += PANELS)
            take_link(link, first_column, link + 1 < end_link);
    }

    DEVICE void take_link(int link, int first_column, bool goes_on) const
    {
        const int value_dim = launch.call.shape.value_dim;
        StoredTransition &stored = StoredTransition::of(launch, link);
        Fragment high[PANELS][KEY_BLOCKS], low[PANELS][KEY_BLOCKS];
        float sums[PANELS][8] = {};
        float *const result = table.links[link].result;
        const float *offset = in_global(launch.workspace.offsets[link]);
        for_each_pair(sums, first_column, [&](float *x, int row, int column) {
            const float2 pair = reinterpret_cast<const float2 &>(offset[row * value_dim + column]);
            x[0] = pair.x;
            x[1] = pair.y;
        });
#pragma unroll
        for (int c = 0; c < KEY_BLOCKS; c++)
#pragma unroll
            for (int panel = 0; panel < PANELS; panel++) {
                high[panel][c] = stored.load(block_row(panel), c, false);
                low[panel][c] = stored.load(block_row(panel), c, true);
            }

        turn_of(group).sync();
#pragma unroll
        for (int c = 0; c < KEY_BLOCKS; c++) {
            const Fragment h_high = h(group, c, false).load_transposed();
            const Fragment h_low = h(group, c, true).load_transposed();
#pragma unroll
            for (int panel = 0; panel < PANELS; panel++) {
                multiply_transposed<bf16>(sums[panel], high[panel][c], h_high);
                multiply_transposed<bf16>(sums[panel], low[panel][c], h_high);
                multiply_transposed<bf16>(sums[panel], high[panel][c], h_low);
            }
        }
        if (goes_on)
            hand_over(sums);
        if (result)
            for_each_pair(sums, first_column, [&](float *x, int row, int column) {
                reinterpret_cast<float2 &>(in_global(result)[row * value_dim + column]) = {x[0],
                                                                                           x[1]};
            });
    }

    const JobTable &table;
};

} // namespace recurd::hopper
