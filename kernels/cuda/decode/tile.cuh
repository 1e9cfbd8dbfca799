// 16 columns of a [V, K] state in a warp's registers. In memory they are one stretch.
//
// Eight neighbouring lanes share four columns, and each has 16 of their rows. The stretch comes
// through the warp's own buffer in shared memory, while the warp still works on the tile before.
#pragma once

#include "kernels/cuda/decode/params.cuh"

namespace recurd::decode
{

template <class Element>
class Tile
{
  public:
    static constexpr int ROWS = 16, COLUMNS = 4;
    static constexpr int ROW_LANES = K / ROWS; // that share a column
    static constexpr int BYTES = K * TILE_COLUMNS * sizeof(Element);

    // This lane's place among those that share its columns.
    DEVICE static int row_lane()
    {
        return lane_index() % ROW_LANES;
    }

    // In the tile.
    DEVICE static int first_column()
    {
        return lane_index() / ROW_LANES * COLUMNS;
    }

    // The column that this lane answers for. So does the lane four places on, which does not write
    // it.
    DEVICE static int own_column()
    {
        return first_column() + lane_index() % COLUMNS;
    }

    DEVICE static bool writes_column()
    {
        return row_lane() < COLUMNS;
    }

    // The x of the lane that has the same columns, and this place among their lanes.
    DEVICE static float from_row_lane(float x, int place)
    {
        return __shfl_sync(ALL_LANES, x, place, ROW_LANES);
    }

    // All four columns, from the lanes that answer for them.
    DEVICE static float4 gather(float own)
    {
        return {from_row_lane(own, 0), from_row_lane(own, 1), from_row_lane(own, 2),
                from_row_lane(own, 3)};
    }

    // This warp's.
    DEVICE static uint32_t buffer_of(const Params &params)
    {
        return shared_address(shared_memory()) + params.buffers_offset + threadIdx.x / WARP * BYTES;
    }

    // Starts to copy the tile from the block's column `column` on, if it has one, into the warp's
    // buffer. What the state lacks is zero.
    DEVICE static void order(const Params &params, const op_shape &shape, const Part &part,
                             const Sequence &sequence, int column)
    {
        if (column >= part.columns)
            return;
        const Stretch<Element> stretch(params, shape, part, params.initial, sequence.slot, column);
        const int count = sequence.is_fresh ? 0 : stretch.count;
        uint32_t buffer = buffer_of(params);
        const Element *from = stretch.data;
        const int first = lane_index() * RUN, left = count - first;
        buffer += lane_index() * sizeof(Run);
        from += first;
        if (__builtin_expect(count < K * TILE_COLUMNS, false)) {
#pragma unroll 1
            for (int i = 0; i < K * TILE_COLUMNS; i += WARP * RUN)
                copy_async<sizeof(Run)>(buffer + i * sizeof(Element), from + i, i < left);
        } else {
#pragma unroll
            for (int i = 0; i < K * TILE_COLUMNS; i += WARP * RUN)
                copy_async<sizeof(Run)>(buffer + i * sizeof(Element), from + i);
        }
    }

    // Sends a tile to L2.
    DEVICE static void prefetch_tile(const Stretch<Element> &stretch)
    {
        constexpr int LINE = 128 / sizeof(Element);
#pragma unroll
        for (int first = 0; first < K * TILE_COLUMNS; first += WARP * LINE)
            if (const int index = first + lane_index() * LINE; index < stretch.count)
                prefetch(stretch.data + index);
    }

    // Once the copies have been awaited. A row past `key_dim` gets another's elements, and a zero
    // of k.
    DEVICE void take(uint32_t buffer, int key_dim)
    {
        __syncwarp();
#pragma unroll
        for (int first = 0; first < ROWS; first += RUN) {
            const int index = first_column() * key_dim + (row(first) < key_dim ? row(first) : 0);
#pragma unroll
            for (int c = 0; c < COLUMNS; c++) {
                const Run run = shared_at<Run>(buffer + (index + c * key_dim) * sizeof(Element));
#pragma unroll
                for (int i = 0; i < RUN; i += 4) {
                    const float4 quad = load_quad(run.of + i);
#pragma unroll
                    for (int j = 0; j < 4; j++)
                        at(first + i + j, c) = (&quad.x)[j];
                }
            }
        }
        __syncwarp();
    }

    // Only the first `count` elements exist.
    DEVICE void store(Element *to, int key_dim, int count)
    {
        const int left = first_column() * key_dim < count ? key_dim : 0;
        to += first_column() * key_dim + row(0);
#pragma unroll
        for (int c = 0; c < COLUMNS; c++, to += key_dim)
#pragma unroll
            for (int first = 0; first < ROWS; first += RUN) {
                Run run;
#pragma unroll
                for (int i = first; i < first + RUN; i += 4)
                    store_quad(run.of + (i - first),
                               {at(i, c), at(i + 1, c), at(i + 2, c), at(i + 3, c)});
                if (row(first) < left)
                    __stwb(reinterpret_cast<uint4 *>(to + first * ROW_LANES),
                           reinterpret_cast<const uint4 &>(run));
            }
    }

    // S'k and S'q in this lane's own column, and its share of k.q.
    struct Products {
        float along_key, along_q, overlap;
    };

    DEVICE Products multiply(const float *key, const float *query) const
    {
        float4 along_key{}, along_q{}, overlap{};
#pragma unroll
        for (int first = 0; first < ROWS; first += 4) {
            const float4 k = load_quad(key + row(first)), q = load_quad(query + row(first));
            add_products(overlap, k, q);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                add_scaled(along_key, rows[first + i], (&k.x)[i]);
                add_scaled(along_q, rows[first + i], (&q.x)[i]);
            }
        }
        return {total(along_key), total(along_q), sum_of(overlap)};
    }

    // S = d S + key u', where `key` has all K channels, and `u` this lane's columns.
    DEVICE void update(Decay decay, const float *key, const float4 &u)
    {
        for_each_row(key, [&](float4 &s, float k) {
            s = {decay(s.x, k * u.x), decay(s.y, k * u.y), decay(s.z, k * u.z),
                 decay(s.w, k * u.w)};
        });
    }

    DEVICE void shrink(Decay decay)
    {
#pragma unroll
        for (float4 &s : rows)
            s = {decay(s.x), decay(s.y), decay(s.z), decay(s.w)};
    }

    // S += key u'
    DEVICE void add(const float *key, const float4 &u)
    {
        for_each_row(key, [&](float4 &s, float k) { add_scaled(s, u, k); });
    }

    // The largest magnitude.
    DEVICE float size() const
    {
        return largest_magnitude<ROWS * COLUMNS>([&](int i) { return (&rows[i / 4].x)[i % 4]; });
    }

  private:
    // A lane moves 16 bytes of a column at once.
    static constexpr int RUN = 16 / sizeof(Element);
    using Run = Neighbours<Element, RUN>;

    DEVICE static int row(int i)
    {
        return i / RUN * RUN * ROW_LANES + row_lane() * RUN + i % RUN;
    }

    DEVICE float &at(int i, int c)
    {
        return (&rows[i].x)[c];
    }

    // The sum over the lanes, in this lane's own column. In two rounds it gives the others away.
    DEVICE static float total(const float4 &x)
    {
        const auto trade = [](int bit, float even, float odd) {
            const bool is_odd = lane_index() & bit;
            return (is_odd ? odd : even) + __shfl_xor_sync(ALL_LANES, is_odd ? even : odd, bit);
        };
        return lane_sum<COLUMNS, ROW_LANES>(trade(2, trade(1, x.x, x.y), trade(1, x.z, x.w)));
    }

    template <class Visit>
    DEVICE void for_each_row(const float *channels, Visit visit)
    {
#pragma unroll
        for (int first = 0; first < ROWS; first += 4) {
            const float4 quad = load_quad(channels + row(first));
#pragma unroll
            for (int i = 0; i < 4; i++)
                visit(rows[first + i], (&quad.x)[i]);
        }
    }

    float4 rows[ROWS];
};

} // namespace recurd::decode
