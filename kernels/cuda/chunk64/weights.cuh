// From K K' and Q K' to P and the matrix that is to be inverted. Four warps take 16 rows each, and
// hold their rows of both products as accumulators.
#pragma once

#include "kernels/cuda/chunk64/chunk.cuh"

namespace recurd
{

// The diagonal of a block: lanes 4 r and 4 r + 1 get the entries r and r + 8.
DEVICE float diagonal_of(const float *block)
{
    const int row = lane_index() / 4, holder = row * 4 + row / 2;
    const float upper = __shfl_sync(ALL_LANES, row % 2 ? block[1] : block[0], holder);
    const float lower = __shfl_sync(ALL_LANES, row % 2 ? block[7] : block[6], holder);
    return lane_index() % 2 ? lower : upper;
}

// |q|^2 of this warp's rows, placed as by diagonal_of().
template <class T, int PANELS>
DEVICE float query_norms(KeyPanels (&keys)[PANELS], int warp)
{
    float qq[8] = {};
#pragma unroll
    for (int block = 0; block < PANELS * Panel::BLOCKS; block++) {
        const Fragment q = keys[block / Panel::BLOCKS].q.block(warp, block % Panel::BLOCKS).load();
        multiply_transposed<T>(qq, q, q);
    }
    return diagonal_of(qq);
}

// Fills in a token's factors, from the squares of its norms. Returns its strength.
template <class T>
DEVICE float scale_token(ChunkFactors &factors, const op_options &options, int token,
                         float key_norm, float query_norm)
{
    const float sum = factors.gate_sum[token], total = factors.gate_sum[CHUNK - 1];
    const float beta = factors.beta[token];
    float key_scale = 1, query_scale = 1, key_log = 0;
    if (options.qk_l2norm) {
        key_scale = rsqrtf(key_norm + L2NORM_EPSILON);
        key_log = __log2f(key_scale);
        query_scale = rsqrtf(query_norm + L2NORM_EPSILON);
    }
    const float strength = beta * key_norm * key_scale * key_scale;
    const float output = SCALES_LAST<T> ? query_scale : query_scale * options.scale;
    factors.key_scale[token] = key_scale;
    factors.query_scale[token] = query_scale;
    factors.strength[token] = strength;
    factors.rows[token] = {sum + key_log, __fdividef(output, key_scale)};
    factors.column_log[token] = sum - (key_log + __log2f(beta));
    factors.key_read[token] = fast_exp2(sum) * key_scale;
    factors.query_read[token] = fast_exp2(sum) * output;
    factors.write[token] = fast_exp2(total - sum) * beta * key_scale;
    if (token == 0)
        factors.summary.decay = fast_exp2(total);
    return strength;
}

// The same for this warp's tokens. `warmup` is told if one of them expands the state.
template <class T>
DEVICE void scale_tokens(ChunkFactors &factors, const op_options &options, int warp,
                         const float *kk, float query_norm, Cut *warmup)
{
    float own[8] = {};
#pragma unroll
    for (int block = 0; block < CHUNK_BLOCKS; block++)
#pragma unroll
        for (const int i : {0, 1, 6, 7})
            own[i] = block == warp ? kk[8 * block + i] : own[i];
    const float key_norm = diagonal_of(own);
    if (lane_index() % 4 >= 2)
        return;

    const int token = warp * BLOCK + lane_index() / 4 + lane_index() % 2 * 8;
    const float strength = scale_token<T>(factors, options, token, key_norm, query_norm);
    if (warmup && !(strength >= 0 && strength <= 2.0001f))
        warmup->refuted = true;
}

// Calls use(block, w) on the blocks of W in this warp's rows. Those above the diagonal are left
// out: in shared memory they are cleared once and stay zero.
template <class Use>
DEVICE void for_each_weight(const ChunkFactors &factors, int warp, Use use)
{
    const int row = warp * BLOCK + fragment_row(0);
    const float row_logs[] = {factors.rows[row].x, factors.rows[row + 8].x};
    PerToken::Columns next_logs = factors.column_log.of_block(0);
#pragma unroll
    for (int block = 0; block < CHUNK_BLOCKS; block++) {
        if (block > warp)
            break;
        const PerToken::Columns column_logs = next_logs;
        if (block + 1 < CHUNK_BLOCKS)
            next_logs = factors.column_log.of_block(block + 1);
        float w[8];
#pragma unroll
        for (int i = 0; i < 8; i++)
            w[i] = fast_exp2(row_logs[i / 2 % 2] - column_logs[i]);
        use(block, w);
    }
}

// Stores the fp16 matrix N = -W * (K K'), of which only the strictly lower part means anything.
DEVICE void store_weighted_keys(Panel &n, const ChunkFactors &factors, int warp, const float *kk)
{
    for_each_weight(factors, warp, [&](int block, const float *w) {
        n.block(warp, block).store(pack_block<half>([&](int i) {
            return -w[i] * kk[8 * block + i];
        }));
    });
}

// Stores P.
template <class T>
DEVICE void store_weighted_queries(Panel &p, ChunkFactors &factors, int warp, const float *qk)
{
    const int row = warp * BLOCK + fragment_row(0), slack = fragment_row(0) - fragment_column(0);
    const float row_scales[] = {factors.rows[row].y, factors.rows[row + 8].y};
    const uint32_t lower_triangle = slack > 0 ? 0xffffffff : slack == 0 ? 0xffff : 0;
    RangeWatch<T> range;
    for_each_weight(factors, warp, [&](int block, const float *w) {
        Fragment weighted =
            pack_block<T>([&](int i) { return w[i] * row_scales[i / 2 % 2] * qk[8 * block + i]; });
        if (block == warp)
            weighted = {weighted.pairs[0] & lower_triangle, weighted.pairs[1], 0,
                        weighted.pairs[3] & lower_triangle};
        range.see(weighted);
        p.block(warp, block).store(weighted);
    });
    if constexpr (IS_HALF<T>)
        factors.summary.demand_care_if(range.overflowed());
}

} // namespace recurd
