// The gradients of q and k, a chunk at a time. With the names of chunk.cuh, and
//
//   dP = dO E',   dN = dE E',   X = W * (r_q dP) beta,   Y = -strictly_lower(W * (r_k dN) beta)
//
//   r_q dQ = read_q (dO S') + X K                                                   the query group
//   r_k dK = read_a (dE S') + write (E dS') + X' Q + (Y + Y') K                     the key group
//
// The gradients of g and beta need only sums along the rows and the columns of each group's Z,
//
//   W * (r_q dP * (Q K'))   and   -strictly_lower(W * (r_k dN * (K K')))
//
// and each row's dot products with the terms that come from the state.
#pragma once

#include "kernels/cuda/backward/sm90/gates.cuh"

namespace recurd::gradients::sm90
{

using KeyRows = float[PARTS][8]; // a warp's 16 rows of 128 channels

// Four warps' work on one item. Warp w has the rows of block w.
template <Side SIDE, bool DELTA>
class Group
{
  public:
    DEVICE Group(const Pass &pass, const Maps &maps, ChunkMemory &memory, const Item &item)
        : call(pass.call), map(WRITES ? maps.d_k : maps.d_q), memory(memory), item(item),
          factors(item.factors), keys(memory.keys[uniform(item.place_of_keys)]),
          findings(memory.exchange.of[SIDE]), warp(warp_index() % CHUNK_BLOCKS)
    {
    }

    DEVICE void run(unsigned turn, KeyRows &sum)
    {
        const unsigned bands = divide_up(call.shape.value_dim, Panel::SIDE);
#pragma unroll 1
        for (unsigned band = turn * bands; band != (turn + 1) * bands; band++) {
            memory.of_bands.await_full(band);
            take(memory.bands[band % 2]);
            memory.of_bands.release(band);
        }
        Blocks weighed = {};
        find_sums(weighed, turn);
        if (WRITES)
            add_transposes(weighed, turn);
        if (READS)
            add(weighed, keys.k);
        store(sum);
    }

  private:
    static constexpr bool READS = SIDE == QUERIES || DELTA, WRITES = SIDE == KEYS;
    using Blocks = Fragment[CHUNK_BLOCKS];

    // For a fragment's element `index`.
    DEVICE float of_row(const PerRow &numbers, int index) const
    {
        return numbers.of[warp * BLOCK + fragment_row(index)];
    }

    // r_q or -r_k
    DEVICE float reader_factor(int index) const
    {
        return WRITES ? -of_row(factors.key, index) : of_row(factors.q, index);
    }

    // Of the four lanes' shares in each of their two rows.
    DEVICE void store_row_sums(PerRow &to, const float (&shares)[2]) const
    {
        sum_apart<4>(shares,
                     [&](int i, float sum) { to.of[warp * BLOCK + fragment_row(2 * i)] = sum; });
    }

    DEVICE void pin_sums()
    {
        wgmma::pin<8 * PARTS>(*gradient);
        if (READS)
            wgmma::pin<32>(*d_pairs);
        if (READS && WRITES)
            wgmma::pin<8 * PARTS>(*d_a);
    }

    DEVICE void take(const Band &band)
    {
        using wgmma::Operand;
        const Operand reader(WRITES ? band.d_e : band.d_output), e(band.e),
            state(*band.state, sizeof(Panel)), d_state(*band.gradient, sizeof(Panel));
        pin_sums();
        wgmma::begin();
#pragma unroll
        for (int slice = 0; slice < Panel::BLOCKS; slice++) {
            if (READS) {
                wgmma::multiply_add<bf16>(WRITES ? *d_a : *gradient, reader.block_column(slice),
                                          state.block_row(slice));
                wgmma::multiply_transposed<bf16>(*d_pairs, reader.block_column(slice),
                                                 e.block_column(slice), true);
            }
            if (WRITES)
                wgmma::multiply_add<bf16>(*gradient, e.block_column(slice),
                                          d_state.block_row(slice));
        }
        wgmma::commit();
        add_through(band.state[SIDE], band.gradient[SIDE]);
        wgmma::wait();
        pin_sums();
    }

    // Each group takes half of the channels.
    DEVICE void add_through(const Panel &state, const Panel &d_state)
    {
        static_assert(KEY_PANELS == SIDES);
#pragma unroll
        for (int first = 0; first < Panel::SIDE * 8; first += wgmma::GROUP) {
            const auto unit = [&](const Panel &panel) {
                const uint4 bits = panel.units[first + threadIdx.x % wgmma::GROUP];
                return Fragment{bits.x, bits.y, bits.z, bits.w};
            };
            const Fragment left = unit(state), right = unit(d_state);
#pragma unroll
            for (int i = 0; i < 8; i++) {
                const float term = element_of<bf16>(left, i) * element_of<bf16>(right, i);
                through += term;
                squares += DELTA ? term * term : 0;
            }
        }
    }

    // Gives the terms from the state their factors, and finds their dot products with q or k.
    DEVICE void scale_rows(float (&read_dots)[2], float (&write_dots)[2])
    {
        float reads[2], writes[2], betas[2];
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const float sum = of_row(factors.gate_sum, 2 * i);
            reads[i] = fast_exp2(sum) * reader_factor(2 * i);
            writes[i] =
                fast_exp2(factors.gate_sum.of[CHUNK_ROWS - 1] - sum) * of_row(factors.key, 2 * i);
            betas[i] = of_row(factors.beta, 2 * i) * writes[i];
        }
#pragma unroll
        for (int part = 0; part < PARTS; part++) {
            const Fragment own = (WRITES ? keys.k : keys.q)[part / 4].block(warp, part % 4).load();
#pragma unroll
            for (int i = 0; i < 8; i++) {
                const int row = i / 2 % 2;
                const float x = element_of<bf16>(own, i);
                (WRITES ? write_dots : read_dots)[row] += x * gradient[part][i];
                gradient[part][i] *= WRITES ? betas[row] : reads[row];
                if (READS && WRITES) {
                    read_dots[row] += x * d_a[part][i];
                    gradient[part][i] += d_a[part][i] * reads[row];
                }
            }
        }
#pragma unroll
        for (int i = 0; i < 2; i++) {
            read_dots[i] *= reads[i];
            write_dots[i] *= writes[i];
        }
    }

    // Fills the group's findings, and `weighed` with the warp's rows of X or Y.
    DEVICE void find_sums(Blocks &weighed, unsigned turn)
    {
        float overlaps[CHUNK_BLOCKS][8], read_dots[2] = {}, write_dots[2] = {};
        if (READS) {
            wgmma::begin();
            multiply_keys(*overlaps, WRITES ? keys.k : keys.q, keys.k);
            wgmma::commit();
        }
        scale_rows(read_dots, write_dots);
        sum_together(through, squares);
        memory.exchange.free.wait(~turn % 2);
        if (READS) {
            wgmma::wait();
            wgmma::pin<32>(*overlaps);
            weigh(overlaps, weighed, read_dots);
            store_row_sums(findings.reads, read_dots);
        }
        if (WRITES)
            store_row_sums(memory.exchange.writes, write_dots);
        if (lane_index() == 0) {
            findings.through[warp] = through;
            findings.squares[warp] = squares;
        }
        memory.exchange.full.arrive_as_warp();
    }

    // The warp's rows of X or Y, and the sums of Z. Every warp takes all four blocks, since without
    // branches their latencies overlap.
    DEVICE void weigh(const float (&overlaps)[CHUNK_BLOCKS][8], Blocks &weighed,
                      float (&row_sums)[2]) const
    {
        const float own_sums[] = {of_row(factors.gate_sum, 0), of_row(factors.gate_sum, 2)},
                    own_factors[] = {reader_factor(0), reader_factor(2)};
        float columns[CHUNK_BLOCKS][4] = {}, own_token[4] = {}, diagonal[2] = {};
#pragma unroll
        for (int block = 0; block < CHUNK_BLOCKS; block++) {
            const auto sums = factors.gate_sum.columns(block), key = factors.key.columns(block),
                       beta = factors.beta.columns(block);
            weighed[block] = pack_block<bf16>([&](int i) {
                const int half = i / 2 % 2, place = i % 2 + i / 4 * 2;
                // The element's column is `offset` past the lane's first, from which the row and
                // the first row of its token are counted too.
                const int row = warp * BLOCK + fragment_row(i),
                          offset = block * BLOCK + i % 2 + i / 4 * 8;
                const int below = row - fragment_column(0),
                          past_gate = (row & -call.steps) - fragment_column(0);
                const float weighted =
                    d_pairs[block][i] * own_factors[half] * fast_exp2(own_sums[half] - sums[i]);
                const float pair = below >= offset + WRITES ? weighted : 0,
                            x = pair * (key[i] * beta[i]);
                if (past_gate > offset) {
                    row_sums[half] += x * overlaps[block][i];
                    columns[block][place] += pair * overlaps[block][i];
                } else {
                    own_token[place] += pair * overlaps[block][i];
                }
                if (WRITES && half == i / 4 && below == offset)
                    diagonal[half] = d_pairs[block][i];
                return x;
            });
        }
#pragma unroll
        for (int block = 0; block < CHUNK_BLOCKS; block++) {
            store_column_sums(findings.columns[warp], block, columns[block]);
            if (block <= warp)
                findings.weighed.block(warp, block).in_shared().store(weighed[block]);
        }
        store_column_sums(findings.own_token, warp, own_token);
        if (WRITES)
            store_row_sums(memory.exchange.diagonal, diagonal);
    }

    // Over the eight lanes that have the same four columns. In each round a lane gives half away.
    DEVICE void store_column_sums(PerRow &to, int block, const float (&shares)[4]) const
    {
        const bool far = lane_index() & 16, odd = lane_index() & 8;
        const auto trade = [](bool upper, float low, float high, int bit) {
            return (upper ? high : low) + __shfl_xor_sync(ALL_LANES, upper ? low : high, bit);
        };
        const float half = trade(odd, trade(far, shares[0], shares[2], 16),
                                 trade(far, shares[1], shares[3], 16), 8);
        const float sum = lane_sum<4, 8>(half);
        if (!(lane_index() & 4))
            to.of[block * BLOCK + fragment_column(odd + 4 * far)] = sum;
    }

    // Starts to add X' Q, and turns Y into Y + Y'.
    DEVICE void add_transposes(Blocks &y, unsigned turn)
    {
        Exchange &exchange = memory.exchange;
        Blocks x = {};
        exchange.full.wait(turn % 2);
#pragma unroll
        for (int block = 0; block < CHUNK_BLOCKS; block++) {
            if (block < warp)
                continue;
            const auto mirror = [&](Side side) {
                return exchange.of[side].weighed.block(block, warp).in_shared().load_transposed();
            };
            x[block] = mirror(QUERIES);
            const Fragment upper = DELTA ? mirror(KEYS) : Fragment{};
#pragma unroll
            for (int i = 0; i < 4; i++)
                y[block].pairs[i] |= upper.pairs[i];
        }
        exchange.free.arrive_as_warp();
        wgmma::pin(y);
        wgmma::pin<8 * PARTS>(*gradient);
        add(x, keys.q);
    }

    // Starts gradient += left right.
    DEVICE void add(Blocks &left, const Panel *right)
    {
        wgmma::pin(left);
        if (!WRITES)
            wgmma::pin<8 * PARTS>(*gradient);
        wgmma::begin();
        add_product(*gradient, left, right);
        wgmma::commit();
    }

    // Adds the gradient to the heads' sum, and stores that after the last of them. With a delta
    // term there are no registers to keep the sum in, so it waits in shared memory.
    DEVICE void store(KeyRows &sum)
    {
        Panel *sums = WRITES ? memory.sums.k : memory.sums.q;
        const BlockAddress own = map.in_order_of_stores(sums->block(warp, 0));
        const auto place = [&](int part) {
            return BlockAddress{(own.own ^ part % 4 * 32) + part / 4 * int(sizeof(Panel))};
        };
        if (item.begins_sum) {
#pragma unroll
            for (int i = 0; i < 8 * PARTS; i++)
                sum[i / 8][i % 8] = 0;
        } else if (DELTA) {
#pragma unroll
            for (int part = 0; part < PARTS; part++) {
                const Fragment earlier = place(part).load();
#pragma unroll
                for (int i = 0; i < 8; i++)
                    sum[part][i] = element_of<bf16>(earlier, i);
            }
        }
        float unscaled[2];
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const float factor = reader_factor(2 * i);
            unscaled[i] = factor == 0 ? 0 : __fdividef(WRITES ? -1 : call.options.scale, factor);
        }
        await_stored_panels();
        __syncwarp();
        wgmma::wait();
        wgmma::pin<8 * PARTS>(*gradient);
#pragma unroll
        for (int i = 0; i < 8 * PARTS; i++)
            sum[i / 8][i % 8] += gradient[i / 8][i % 8] * unscaled[i / 2 % 2];
        if (DELTA || item.ends_sum)
#pragma unroll
            for (int part = 0; part < PARTS; part++)
                place(part).store(pack_floats<bf16>(sum[part]));
        const piece rows{0, item.chunk.first + warp * BLOCK, item.chunk.count - warp * BLOCK};
        if (!item.ends_sum || rows.count <= 0)
            return;
        fence_for_async_reads();
        __syncwarp();
        if (elected()) {
            for (int panel = 0; panel * Panel::SIDE < call.shape.key_dim; panel++)
                map.store(sums[panel].units + warp * BLOCK * 8, rows, item.head / call.summed_heads,
                          panel * Panel::SIDE);
            commit_stores();
        }
    }

    const backward_call &call;
    const RowMap &map;
    ChunkMemory &memory;
    const Item &item;
    const RowFactors &factors;
    const Keys &keys;
    Findings &findings;
    const int warp;
    KeyRows gradient = {};               // begins as dO S', or as E dS'
    KeyRows d_a = {};                    // dE S'
    float d_pairs[CHUNK_BLOCKS][8] = {}; // dP or dN
    float through = 0, squares = 0;
};

constexpr int CHUNK_THREADS = (SIDES + 1) * wgmma::GROUP;

template <Side SIDE, bool DELTA>
DEVICE void run_group(const Pass &pass, const Maps &maps, ChunkMemory &memory)
{
    KeyRows sum = {};
    memory.for_each_item([&](const Item &item, unsigned turn) {
        Group<SIDE, DELTA>(pass, maps, memory, item).run(turn, sum);
    });
    await_stored_panels();
}

// The three groups share 504 registers a thread.
template <bool DELTA>
DEVICE void run_chunks(const Pass &pass, const Maps &maps, ChunkMemory &memory)
{
    const int group = warp_index() / 4, warp = warp_index() % 4;
    if (threadIdx.x == 0)
        memory.init();
    fence_for_async_reads();
    __syncthreads();
    await_earlier_kernels();
    if (group == QUERIES) {
        wgmma::take_registers<DELTA ? 200 : 240>();
        run_group<QUERIES, DELTA>(pass, maps, memory);
    } else if (group == KEYS) {
        wgmma::take_registers<DELTA ? 248 : 208>();
        run_group<KEYS, DELTA>(pass, maps, memory);
    } else {
        wgmma::give_up_registers<56>();
        if (warp == 0)
            Loader<DELTA>(pass, maps, memory).run();
        else if (warp == 1)
            memory.for_each_item([&](const Item &item, unsigned turn) {
                differentiate_gates<DELTA>(pass, memory.exchange, item, turn);
            });
    }
}

} // namespace recurd::gradients::sm90
