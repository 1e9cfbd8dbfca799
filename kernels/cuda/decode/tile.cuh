// Eight columns of a [V, K] state in a warp's registers. In memory they are one stretch.
//
// Each half of the warp has four columns, and each of its lanes eight of their rows.
#pragma once

#include "kernels/cuda/decode/params.cuh"

namespace recurd::decode
{

constexpr int LANE_ROWS = 8, LANE_COLUMNS = 4;
constexpr int ROW_LANES = K / LANE_ROWS; // that share a column

// This lane's place among those that share its columns.
DEVICE int row_lane()
{
    return threadIdx.x % ROW_LANES;
}

// Among the columns of a page.
DEVICE int first_lane_column()
{
    return threadIdx.x / ROW_LANES * LANE_COLUMNS;
}

// The one of its columns for which a lane gets the sums. Three other lanes get them too.
DEVICE int own_column()
{
    return first_lane_column() + threadIdx.x % LANE_COLUMNS;
}

DEVICE bool writes_own_column()
{
    return row_lane() < LANE_COLUMNS;
}

// The x of the lane that has the same columns, and this place among their lanes.
DEVICE float from_row_lane(float x, int place)
{
    return __shfl_sync(ALL_LANES, x, place, ROW_LANES);
}

// All four of a lane's columns, from the lanes that own them.
DEVICE float4 gather(float own)
{
    return {from_row_lane(own, 0), from_row_lane(own, 1), from_row_lane(own, 2),
            from_row_lane(own, 3)};
}

// The sum over the lanes, in this lane's own column. In two rounds it gives the others away.
DEVICE float total(const float4 &x)
{
    const auto trade = [](int bit, float even, float odd) {
        const bool is_odd = threadIdx.x & bit;
        return (is_odd ? odd : even) + __shfl_xor_sync(ALL_LANES, is_odd ? even : odd, bit);
    };
    return lane_sum<LANE_COLUMNS, ROW_LANES>(trade(2, trade(1, x.x, x.y), trade(1, x.z, x.w)));
}

// A lane moves 16 bytes of a column at once. The first row of its quad `i`, of two:
template <class Element>
DEVICE int quad_row(int i)
{
    return sizeof(Element) == 4 ? (i * ROW_LANES + row_lane()) * 4 : row_lane() * LANE_ROWS + i * 4;
}

// The channels of a key or a query that meet a lane's rows.
template <class Element>
struct Channels {
    float4 quads[2];

    DEVICE explicit Channels(const float *all)
        : quads{load_quad(all + quad_row<Element>(0)), load_quad(all + quad_row<Element>(1))}
    {
    }

    DEVICE float operator[](int row) const
    {
        return (&quads[row / 4].x)[row % 4];
    }

    // Over all channels.
    DEVICE float dot(const Channels &other) const
    {
        float4 sums{};
        add_products(sums, quads[0], other.quads[0]);
        add_products(sums, quads[1], other.quads[1]);
        return lane_sum<1, ROW_LANES>(sum_of(sums));
    }
};

// A lane's part of the block's band, in a slot.
template <class Element>
class LaneBand
{
  public:
    static constexpr int COLUMN_PIECES = LANE_ROWS * sizeof(Element) / PIECE_BYTES;

    DEVICE LaneBand(const Params &params, const Part &part)
        : key_dim(params.shape.key_dim), columns(opaque(part.columns - first_lane_column())),
          offset(opaque((part.first_value + first_lane_column()) * key_dim + quad_row<Element>(0)))
    {
    }

    // Whether the lane has columns in the tile from the block's column `first` on.
    DEVICE bool has(int first) const
    {
        return first < columns;
    }

    // Calls visit(column, piece of the column, its address, whether it exists) for such a tile.
    template <class Visit>
    DEVICE void for_each_piece(const void *state, int first, Visit visit) const
    {
        const Element *column = static_cast<const Element *>(state) + (offset + first * key_dim);
#pragma unroll
        for (int c = 0; c < LANE_COLUMNS; c++, column += key_dim)
#pragma unroll
            for (int i = 0; i < COLUMN_PIECES; i++)
                visit(c, i, in_global(reinterpret_cast<const uint4 *>(column)) + i * ROW_LANES,
                      has(first) && quad_row<Element>(i) < key_dim);
    }

  private:
    const int key_dim, columns, offset;
};

template <class Element>
class Tile
{
  public:
    using Band = LaneBand<Element>;

    static constexpr int PIECES = LANE_COLUMNS * Band::COLUMN_PIECES; // of a lane

    // Starts to copy a tile to the lane's pieces from `room` on. What the state lacks is zero.
    DEVICE static void order(uint32_t room, const Band &band, const void *state, int first,
                             bool is_present)
    {
        band.for_each_piece(state, first, [&](int c, int i, const uint4 *at, bool exists) {
            copy_async<PIECE_BYTES>(piece(room, c, i), at, exists && is_present);
        });
    }

    // Once the copies have been awaited.
    DEVICE explicit Tile(uint32_t room)
    {
#pragma unroll
        for (int c = 0; c < LANE_COLUMNS; c++) {
            Column column;
#pragma unroll
            for (int i = 0; i < Band::COLUMN_PIECES; i++)
                column.pieces[i] = shared_at<uint4>(piece(room, c, i));
#pragma unroll
            for (int row = 0; row < LANE_ROWS; row += 4) {
                const float4 quad = load_quad(column.from(row));
#pragma unroll
                for (int j = 0; j < 4; j++)
                    at(row + j, c) = (&quad.x)[j];
            }
        }
    }

    DEVICE void store(const Band &band, void *state, int first)
    {
        Column columns[LANE_COLUMNS];
#pragma unroll
        for (int c = 0; c < LANE_COLUMNS; c++)
#pragma unroll
            for (int row = 0; row < LANE_ROWS; row += 4)
                store_quad(columns[c].from(row),
                           {at(row, c), at(row + 1, c), at(row + 2, c), at(row + 3, c)});
        band.for_each_piece(state, first, [&](int c, int i, const uint4 *at, bool exists) {
            if (exists)
                __stwb(const_cast<uint4 *>(at), columns[c].pieces[i]);
        });
    }

    // S'k and S'q in this lane's own column.
    DEVICE float2 times(const Channels<Element> &k, const Channels<Element> &q) const
    {
        float4 with_k{}, with_q{};
#pragma unroll
        for (int i = 0; i < LANE_ROWS; i++) {
            add_scaled(with_k, rows[i], k[i]);
            add_scaled(with_q, rows[i], q[i]);
        }
        return {total(with_k), total(with_q)};
    }

    // S = d S + key u', where `u` has this lane's columns.
    DEVICE void update(Decay decay, const Channels<Element> &key, const float4 &u)
    {
#pragma unroll
        for (int i = 0; i < LANE_ROWS; i++) {
            const float4 s = rows[i], added = scaled(u, key[i]);
            rows[i] = {decay(s.x, added.x), decay(s.y, added.y), decay(s.z, added.z),
                       decay(s.w, added.w)};
        }
    }

    DEVICE void shrink(Decay decay)
    {
#pragma unroll
        for (float4 &s : rows)
            s = {decay(s.x), decay(s.y), decay(s.z), decay(s.w)};
    }

    // S += key u'
    DEVICE void add(const Channels<Element> &key, const float4 &u)
    {
#pragma unroll
        for (int i = 0; i < LANE_ROWS; i++)
            add_scaled(rows[i], u, key[i]);
    }

  private:
    // A lane's rows of a column, as they are in memory.
    struct Column {
        uint4 pieces[Band::COLUMN_PIECES];

        DEVICE Element *from(int row)
        {
            return reinterpret_cast<Element *>(pieces) + row;
        }
    };

    DEVICE static uint32_t piece(uint32_t room, int column, int i)
    {
        return room + (column * Band::COLUMN_PIECES + i) * THREADS * PIECE_BYTES;
    }

    DEVICE float &at(int row, int column)
    {
        return (&rows[row].x)[column];
    }

    float4 rows[LANE_ROWS];
};

} // namespace recurd::decode
