// From K K' and Q K' to P and the matrix that is to be inverted. Four warps take 16 rows each, and
// hold their rows of both products as accumulators.
#pragma once

#include "kernels/cuda/chunk64/chunk.cuh"

namespace recurd
{

// Of a warp's 16 tokens, the even lanes of quad r have number r, and the odd ones r + 8.
DEVICE int diagonal_token(int warp)
{
    return warp * BLOCK + lane_index() / 4 + lane_index() % 2 * 8;
}

// That token's entry on the diagonal of a product.
DEVICE float diagonal_of(const float *product, int warp)
{
    const int row = lane_index() / 4, holder = row * 4 + row / 2;
    float upper = 0, lower = 0;
#pragma unroll
    for (int block = 0; block < CHUNK_BLOCKS; block++) {
        const float *own = product + 8 * block;
        upper = block != warp ? upper : row % 2 ? own[1] : own[0];
        lower = block != warp ? lower : row % 2 ? own[7] : own[6];
    }
    upper = __shfl_sync(ALL_LANES, upper, holder);
    lower = __shfl_sync(ALL_LANES, lower, holder);
    return lane_index() % 2 ? lower : upper;
}

// Fills in a token's factors, from the squares of its norms.
template <class T>
DEVICE void scale_token(ChunkFactors &factors, const op_options &options, int token, float key_norm,
                        float query_norm)
{
    const float sum = factors.gate_sum[token], total = factors.gate_sum[CHUNK - 1];
    const float beta = factors.beta[token];
    float key_scale = 1, query_scale = 1, key_log = 0;
    if (options.qk_l2norm) {
        key_scale = rsqrtf(key_norm + L2NORM_EPSILON);
        key_log = __log2f(key_scale);
        query_scale = rsqrtf(query_norm + L2NORM_EPSILON);
    }
    const float output = SCALES_LAST<T> ? query_scale : query_scale * options.scale;
    factors.rows[token] = {sum + key_log, __fdividef(output, key_scale)};
    factors.column_log[token] = sum - (key_log + __log2f(fabsf(beta)));
    factors.key_read[token] = fast_exp2(sum) * key_scale;
    factors.query_read[token] = fast_exp2(sum) * output;
    factors.write[token] = fast_exp2(total - sum) * beta * key_scale;
    if (token == 0)
        factors.summary.decay = fast_exp2(total);
}

// The same for this warp's tokens, whose norms are placed as by diagonal_of().
template <class T>
DEVICE void scale_tokens(ChunkFactors &factors, const op_options &options, int warp, float key_norm,
                         float query_norm)
{
    if (lane_index() % 4 < 2)
        scale_token<T>(factors, options, diagonal_token(warp), key_norm, query_norm);
}

// A warp's rows of W, with zeros above the diagonal. Every warp takes all four blocks: they wait
// for the last one anyway, and code without branches is shorter and runs faster.
class Weights
{
  public:
    // Loads are slow beside wgmma, so this makes the first ones early, if the factors are `there`.
    DEVICE Weights(const ChunkFactors &factors, const OwnRows &own, bool there = true)
        : factors(&factors), row(own.row), quad(own.quad)
    {
        if (!there)
            return;
        logs[0] = factors.rows[row].x;
        logs[1] = factors.rows[row + 8].x;
        first_columns = factors.column_log.of_block(0, quad);
    }

    DEVICE void find(float *w, int block) const
    {
        const PerToken::Columns columns =
            block == 0 ? first_columns : factors->column_log.of_block(block, quad);
        const int slack = row - 2 * quad;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const bool above = block * BLOCK + (i & 1) + (i & 4) * 2 - (i & 2) * 4 > slack;
            w[i] = fast_exp2(above ? -INFINITY : logs[i / 2 % 2] - columns[i]);
        }
    }

    DEVICE void find(float *w) const
    {
#pragma unroll
        for (int block = 0; block < CHUNK_BLOCKS; block++)
            find(w + 8 * block, block);
    }

    // W leaves out the sign of beta, since a negative one makes a chunk careful.
    DEVICE void sign(float *w, int block) const
    {
#pragma unroll
        for (int i = 0; i < 8; i++)
            w[i] = copysignf(w[i], factors->beta[block * BLOCK + 2 * quad + (i & 1) + (i & 4) * 2]);
    }

    // Stores a block of N = -W * (K K'), in fp16.
    DEVICE static void store_keys(BlockAddress first, int block, const float *w, const float *kk)
    {
        moved(first, block).store(pack_block<half>([&](int i) {
            return -w[i] * kk[8 * block + i];
        }));
    }

    // Turns W into P's weights.
    DEVICE void scale_for_queries(float *w) const
    {
        const float scales[] = {factors->rows[row].y, factors->rows[row + 8].y};
#pragma unroll
        for (int i = 0; i < 8 * CHUNK_BLOCKS; i++)
            w[i] *= scales[i / 2 % 2];
    }

    // Stores P, and returns whether this lane's part of it overflowed.
    template <class T>
    DEVICE bool store_queries(BlockAddress first, const float *w, const float *qk) const
    {
        RangeWatch<T> range;
#pragma unroll
        for (int block = 0; block < CHUNK_BLOCKS; block++) {
            const Fragment weighted =
                pack_block<T>([&](int i) { return w[8 * block + i] * qk[8 * block + i]; });
            range.see(weighted);
            moved(first, block).store(weighted);
        }
        return range.overflowed();
    }

  private:
    const ChunkFactors *factors;
    int row, quad;
    float logs[2] = {};
    PerToken::Columns first_columns = {};
};

} // namespace recurd
