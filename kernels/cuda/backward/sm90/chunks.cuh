// The gradients of q, k, g and beta, a chunk at a time. With the names of chunk.cuh, and
//
//   dP = dO E',   dN = dE E',   X = W * (r_q dP) beta,   Y = -strictly_lower(W * (r_k dN) beta)
//
//   r_q dQ = read_q (dO S') + X K                                                   the query group
//   r_k dK = read_a (dE S') + write (E dS') + X' Q + (Y + Y') K                     the key group
//
// The gates' gradient needs only sums along the rows and the columns of
//
//   Z = W * (r_q dP * (Q K') - strictly_lower(r_k dN * (K K')))
//
// and each row's dot products with the terms that come from the state.
#pragma once

#include "kernels/cuda/backward/sm90/items.cuh"

namespace recurd::gradients::sm90
{

// What the two groups of four warps pass to each other.
struct Exchange {
    Panel x_transposed, y_symmetric;
    PerRow columns[CHUNK_BLOCKS]; // of Z below the diagonal, by block of rows
    PerRow diagonal;
    PerRow queries;              // Z beta along a row below the diagonal, and q . read_q (dO S')
    PerRow reads;                // k . read_a (dE S')
    PerRow writes;               // k . write (E dS'), without beta
    float through[CHUNK_BLOCKS]; // shares of S . dS
};

struct ChunkMemory {
    Feed feed;
    Exchange exchange;
};

using KeyRows = float[PARTS][8]; // a warp's 16 rows of 128 channels

// What both groups do with an item. Warp w of each has the rows of block w.
class ItemRows
{
  protected:
    DEVICE ItemRows(const Pass &pass, ChunkMemory &memory, int index, int turn)
        : call(pass.call), item(memory.feed.items[index]), keys(memory.feed.keys[turn % 2]),
          factors(memory.feed.factors[turn % 2]), exchange(memory.exchange),
          warp(warp_index() % CHUNK_BLOCKS)
    {
    }

    // For a fragment's element `index`.
    DEVICE float of_row(const PerRow &numbers, int index) const
    {
        return numbers.of[warp * BLOCK + fragment_row(index)];
    }

    // Of the four lanes' shares.
    DEVICE void store_row_sum(PerRow &to, int index, float share) const
    {
        const float sum = lane_sum<1, 4>(share);
        if (lane_index() % 4 == 0)
            to.of[warp * BLOCK + fragment_row(index)] = sum;
    }

    DEVICE void load_rows(Fragment (&blocks)[CHUNK_BLOCKS], const Panel &panel) const
    {
#pragma unroll
        for (int block = 0; block < CHUNK_BLOCKS; block++)
            blocks[block] = panel.block(warp, block).load();
        wgmma::pin(blocks);
    }

    // Calls visit(part, i, x) for the lane's elements x of q or k.
    template <class Visit>
    DEVICE void for_each_element(const Panel *panels, Visit visit) const
    {
#pragma unroll
        for (int part = 0; part < PARTS; part++) {
            const Fragment block = panels[part / 4].block(warp, part % 4).load();
#pragma unroll
            for (int i = 0; i < 8; i++)
                visit(part, i, element_of<bf16>(block, i));
        }
    }

    // Waits for the last products, and adds rows(i) times `gradient` to the heads' sum. It passes
    // through the place of q or k, where an exact head's gradient is already.
    template <class Factor>
    DEVICE void store(KeyRows &gradient, Factor factor, Panel *panels, ViewOfStep member) const
    {
        constexpr int STRIDE = WARP / 8;
        const int row = warp * BLOCK + lane_index() / 8, unit = lane_index() % 8;
        piece rows = item.chunk;
        rows.count = min(rows.count, (warp + 1) * BLOCK);
        const RowWalk<STRIDE> walk(call, member, rows, item.head / call.summed_heads, row,
                                   unit * 8);
        uint4 earlier[BLOCK / STRIDE][KEY_PANELS];
#pragma unroll
        for (int i = 0; i < BLOCK / STRIDE * KEY_PANELS; i++)
            earlier[i / 2][i % 2] =
                item.adds && walk.has(i / 2, i % 2) ? *walk.at(i / 2, i % 2) : uint4{};
        const float own[] = {factor(0), factor(2)};
        wgmma::wait();
        wgmma::pin<8 * PARTS>(*gradient);
        NamedBarrier{0, ITEM_THREADS}.meet();
        if (!item.is_exact)
#pragma unroll
            for (int part = 0; part < PARTS; part++)
                panels[part / 4].block(warp, part % 4).store(pack_block<bf16>([&](int i) {
                    return gradient[part][i] * own[i / 2 % 2];
                }));
        __syncwarp();
#pragma unroll
        for (int i = 0; i < BLOCK / STRIDE * KEY_PANELS; i++) {
            uint4 sum = panels[i % 2].unit(row + i / 2 * STRIDE, unit);
#pragma unroll
            for (int pair = 0; pair < 4; pair++)
                reinterpret_cast<__nv_bfloat162 *>(&sum)[pair] +=
                    reinterpret_cast<const __nv_bfloat162 *>(&earlier[i / 2][i % 2])[pair];
            if (walk.has(i / 2, i % 2))
                *walk.at(i / 2, i % 2) = sum;
        }
    }

    const backward_call &call;
    const Item &item;
    Keys &keys;
    const RowFactors &factors;
    Exchange &exchange;
    const int warp;
};

template <bool DELTA>
class QueryGroup : ItemRows
{
  public:
    DEVICE QueryGroup(const Pass &pass, ChunkMemory &memory, int index, int turn)
        : ItemRows(pass, memory, index, turn)
    {
    }

    template <class Meanwhile>
    DEVICE void take(Band &band, Meanwhile meanwhile)
    {
        Fragment d_output[CHUNK_BLOCKS];
        load_rows(d_output, band.d_output);
        pin_sums();
        wgmma::begin();
        add_product(*d_q, d_output, band.state);
#pragma unroll
        for (int slice = 0; slice < Panel::BLOCKS; slice++) {
            const wgmma::Operand e = wgmma::Operand(band.e).block_column(slice);
            wgmma::multiply_transposed<bf16>(*d_p, d_output[slice], e, true);
            if (DELTA)
                wgmma::multiply_transposed<bf16>(*d_n, wgmma::Operand(band.d_e).block_column(slice),
                                                 e, true);
        }
        wgmma::commit();
        meanwhile();
        wgmma::wait();
        pin_sums();
    }

    DEVICE void finish()
    {
        float qk[CHUNK_BLOCKS][8], kk[CHUNK_BLOCKS][8], row_sums[2] = {};
        wgmma::begin();
        multiply_keys(*qk, keys.q, keys.k);
        if (DELTA)
            multiply_keys(*kk, keys.k, keys.k);
        wgmma::commit();
        const auto read = [&](int index) {
            return fast_exp2(of_row(factors.gate_sum, index)) * of_row(factors.q, index);
        };
        const float reads[] = {read(0), read(2)};
        for_each_element(keys.q, [&](int part, int i, float q) {
            d_q[part][i] *= reads[i / 2 % 2];
            row_sums[i / 2 % 2] += q * d_q[part][i];
        });
        wgmma::wait();
        wgmma::pin<32>(*qk);
        if (DELTA)
            wgmma::pin<32>(*kk);

        Fragment x[CHUNK_BLOCKS] = {};
#pragma unroll
        for (int block = 0; block < CHUNK_BLOCKS; block++)
            if (block <= warp)
                x[block] = weigh(block, qk[block], kk[block], row_sums);
#pragma unroll
        for (int i = 0; i < 2; i++)
            store_row_sum(exchange.queries, 2 * i, row_sums[i]);
        share_copies(ITEM_THREADS);

        wgmma::pin(x);
        wgmma::pin<8 * PARTS>(*d_q);
        wgmma::begin();
        add_product(*d_q, x, keys.k);
        wgmma::commit();
        if (warp == 0)
            store_factor_gradients();
        const auto unscaled = [&](int index) {
            const float factor = of_row(factors.q, index);
            return factor == 0 ? 0 : __fdividef(call.options.scale, factor);
        };
        store(d_q, unscaled, keys.q, &step_views::summed_d_q);
    }

  private:
    DEVICE void pin_sums()
    {
        wgmma::pin<8 * PARTS>(*d_q);
        wgmma::pin<32>(*d_p);
        if (DELTA)
            wgmma::pin<32>(*d_n);
    }

    // One block of X, which it returns, and of Y and Z.
    DEVICE Fragment weigh(int block, const float (&qk)[8], const float (&kk)[8],
                          float (&row_sums)[2]) const
    {
        const auto sums = factors.gate_sum.columns(block), key = factors.key.columns(block),
                   beta = factors.beta.columns(block);
        float x[8], y[8], columns[4] = {}, diagonal[2] = {};
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const int below = below_diagonal(warp, block, i);
            const float weight = fast_exp2(of_row(factors.gate_sum, i) - sums[i]) * key[i];
            const float by_query = below >= 0 ? d_p[block][i] * weight * of_row(factors.q, i) : 0;
            const float by_key =
                DELTA && below > 0 ? -d_n[block][i] * weight * of_row(factors.key, i) : 0;
            const float z = by_query * qk[i] + (DELTA ? by_key * kk[i] : 0),
                        strict = below > 0 ? z : 0;
            x[i] = by_query * beta[i];
            y[i] = by_key * beta[i];
            diagonal[i / 2 % 2] += z - strict;
            row_sums[i / 2 % 2] += strict * beta[i];
            columns[i % 2 + i / 4 * 2] += strict;
        }
        const Fragment packed = pack_floats<bf16>(x);
        exchange.x_transposed.block(block, warp).store_transposed(packed);
        if (DELTA)
            store_symmetric(pack_floats<bf16>(y), block);
        if (block == warp) {
            store_row_sum(exchange.diagonal, 0, diagonal[0]);
            store_row_sum(exchange.diagonal, 2, diagonal[1]);
        }
        store_column_sums(columns, block);
        return packed;
    }

    DEVICE void store_symmetric(Fragment y, int block) const
    {
        if (block == warp) {
            const Fragment mirror = transposed(y);
#pragma unroll
            for (int i = 0; i < 4; i++)
                y.pairs[i] |= mirror.pairs[i];
        } else {
            exchange.y_symmetric.block(block, warp).store_transposed(y);
        }
        exchange.y_symmetric.block(warp, block).store(y);
    }

    // Over the eight lanes that have the same four columns. In each round a lane gives half away.
    DEVICE void store_column_sums(const float (&shares)[4], int block) const
    {
        const bool far = lane_index() & 16, odd = lane_index() & 8;
        const auto trade = [](bool upper, float low, float high, int bit) {
            return (upper ? high : low) + __shfl_xor_sync(ALL_LANES, upper ? low : high, bit);
        };
        const float half = trade(odd, trade(far, shares[0], shares[2], 16),
                                 trade(far, shares[1], shares[3], 16), 8);
        const float sum = lane_sum<4, 8>(half);
        if (!(lane_index() & 4))
            exchange.columns[warp].of[block * BLOCK + fragment_column(odd + 4 * far)] = sum;
    }

    // A gate gets the reads from its row on, and the writes before it. By one warp, two rows to a
    // lane.
    DEVICE void store_factor_gradients() const
    {
        float d_beta[2], reads[2], writes[2];
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const int row = 2 * lane_index() + i;
            float column = 0;
#pragma unroll
            for (const PerRow &share : exchange.columns)
                column += share.of[row];
            d_beta[i] = column + exchange.diagonal.of[row] + exchange.writes.of[row];
            reads[i] =
                exchange.queries.of[row] + exchange.reads.of[row] - factors.beta.of[row] * column;
            writes[i] = factors.beta.of[row] * exchange.writes.of[row];
        }
        const auto before = [](float x) {
            const float sum = __shfl_up_sync(ALL_LANES, running_sum(x), 1);
            return lane_index() > 0 ? sum : 0;
        };
        const auto mirrored = [](float x) { return __shfl_xor_sync(ALL_LANES, x, WARP - 1); };
        const float through = (exchange.through[0] + exchange.through[1]) +
                              (exchange.through[2] + exchange.through[3]);
        const float others = fast_exp2(factors.gate_sum.of[CHUNK_ROWS - 1]) * through +
                             before(writes[0] + writes[1]) +
                             mirrored(before(mirrored(reads[0] + reads[1]))) + reads[1];
#pragma unroll
        for (int i = 0; i < 2; i++)
            if (const int row = item.chunk.first + 2 * lane_index() + i;
                row < item.chunk.first + item.chunk.count)
                *factor_gradients_at(&call, row, item.head, 0) =
                    item.is_exact
                        ? sum_parts(&call, row, item.head, call.parts)
                        : factor_gradients{others + (i ? writes[0] : reads[0]), d_beta[i]};
    }

    KeyRows d_q = {};
    float d_p[CHUNK_BLOCKS][8] = {}, d_n[CHUNK_BLOCKS][8] = {};
};

template <bool DELTA>
class KeyGroup : ItemRows
{
  public:
    DEVICE KeyGroup(const Pass &pass, ChunkMemory &memory, int index, int turn)
        : ItemRows(pass, memory, index, turn)
    {
    }

    template <class Meanwhile>
    DEVICE void take(Band &band, Meanwhile meanwhile)
    {
        Fragment e[CHUNK_BLOCKS], d_e[CHUNK_BLOCKS];
        load_rows(e, band.e);
        if (DELTA)
            load_rows(d_e, band.d_e);
        pin_sums();
        wgmma::begin();
        add_product(*d_k, e, band.gradient);
        if (DELTA)
            add_product(*d_a, d_e, band.state);
        wgmma::commit();
        meanwhile();
#pragma unroll
        for (int first = 0; first < KEY_PANELS * Panel::SIDE * 8; first += wgmma::GROUP) {
            const auto unit = [&](const Panel *panels) {
                const uint4 bits =
                    panels[first / 512].units[first % 512 + threadIdx.x % wgmma::GROUP];
                return Fragment{bits.x, bits.y, bits.z, bits.w};
            };
            const Fragment state = unit(band.state), gradient = unit(band.gradient);
#pragma unroll
            for (int i = 0; i < 8; i++)
                through[i % 2] += element_of<bf16>(state, i) * element_of<bf16>(gradient, i);
        }
        wgmma::wait();
        pin_sums();
    }

    DEVICE void finish()
    {
        float reads[2], writes[2], betas[2], read_dots[2] = {}, write_dots[2] = {};
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const float sum = of_row(factors.gate_sum, 2 * i), key = of_row(factors.key, 2 * i);
            reads[i] = -fast_exp2(sum) * key;
            writes[i] = fast_exp2(factors.gate_sum.of[CHUNK_ROWS - 1] - sum) * key;
            betas[i] = of_row(factors.beta, 2 * i) * writes[i];
        }
        for_each_element(keys.k, [&](int part, int i, float k) {
            write_dots[i / 2 % 2] += k * d_k[part][i];
            d_k[part][i] *= betas[i / 2 % 2];
            if (DELTA) {
                read_dots[i / 2 % 2] += k * d_a[part][i];
                d_k[part][i] += d_a[part][i] * reads[i / 2 % 2];
            }
        });
#pragma unroll
        for (int i = 0; i < 2; i++) {
            store_row_sum(exchange.reads, 2 * i, reads[i] * read_dots[i]);
            store_row_sum(exchange.writes, 2 * i, writes[i] * write_dots[i]);
        }
        if (const float sum = lane_sum(through[0] + through[1]); lane_index() == 0)
            exchange.through[warp] = sum;
        share_copies(ITEM_THREADS);

        Fragment x[CHUNK_BLOCKS], y[CHUNK_BLOCKS];
        load_rows(x, exchange.x_transposed);
        if (DELTA)
            load_rows(y, exchange.y_symmetric);
        wgmma::pin<8 * PARTS>(*d_k);
        wgmma::begin();
        add_product(*d_k, x, keys.q);
        if (DELTA)
            add_product(*d_k, y, keys.k);
        wgmma::commit();
        store(
            d_k, [&](int index) { return __fdividef(1, of_row(factors.key, index)); }, keys.k,
            &step_views::summed_d_b);
    }

  private:
    DEVICE void pin_sums()
    {
        wgmma::pin<8 * PARTS>(*d_k);
        if (DELTA)
            wgmma::pin<8 * PARTS>(*d_a);
    }

    KeyRows d_k = {}, d_a = {};
    float through[2] = {};
};

template <class Group, bool DELTA>
DEVICE void take_items(const Pass &pass, ChunkMemory &memory, Feeder<DELTA> &feeder)
{
#pragma unroll 1
    for (int index = feeder.next(-1), turn = 0; memory.feed.items[index].chunk.count > 0;
         index = feeder.next(index), turn++) {
        Group group(pass, memory, index, turn);
        feeder.for_each_band(index, turn,
                             [&](Band &band, auto meanwhile) { group.take(band, meanwhile); });
        group.finish();
    }
}

template <bool DELTA>
DEVICE void run_chunks(const Pass &pass, ChunkMemory &memory)
{
    // What lies on the wrong side of the diagonal is never written again.
    memory.exchange.x_transposed.clear(threadIdx.x, ITEM_THREADS);
    memory.exchange.columns[threadIdx.x / CHUNK_ROWS].of[threadIdx.x % CHUNK_ROWS] = 0;
    Feeder<DELTA> feeder(pass, memory.feed);
    if (warp_index() < CHUNK_BLOCKS)
        take_items<QueryGroup<DELTA>>(pass, memory, feeder);
    else
        take_items<KeyGroup<DELTA>>(pass, memory, feeder);
}

} // namespace recurd::gradients::sm90
