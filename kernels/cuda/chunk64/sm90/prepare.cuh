// The roles of the Hopper kernel that find a chunk's P and T, ahead of the state.
#pragma once

#include "kernels/cuda/chunk64/sm90/careful.cuh"
#include "kernels/cuda/chunk64/sm90/inverse.cuh"
#include "kernels/cuda/chunk64/weights.cuh"

namespace recurd::hopper
{

// |q|^2 of this warp's rows, placed as by diagonal_of().
template <class T>
DEVICE float query_norms(const Tiles &tiles, int warp)
{
    float qq[8 * CHUNK_BLOCKS];
    wgmma::begin();
    multiply_keys<T>(qq, tiles.keys[0].q, tiles.keys[0].q);
    wgmma::wait();
    wgmma::pin<32>(qq);
    return diagonal_of(qq, warp);
}

// If the job is a warmup, tells it of a token that expands the state.
DEVICE void check_warmup(const Notes &notes, const op_options &options, int warp, float key_norm)
{
    const float beta = notes.factors.beta[diagonal_token(warp)];
    const float strength = options.qk_l2norm ? beta : beta * key_norm;
    if (!(strength >= 0 && strength <= 2.0001f) && notes.job.warmup)
        notes.job.warmup->refuted = true;
}

// Stores N, and P if there are outputs. The diagonal warps work meanwhile. Returns whether this
// lane's part of P overflowed.
template <class T, bool OUTPUTS>
DEVICE bool weigh_chunk(const op_options &options, const Cursor &cursor, int warp,
                        const OwnRows &own)
{
    Tiles &tiles = cursor.tiles();
    const KeyPanels &keys = tiles.keys[0];
    ChunkFactors &factors = cursor.notes().factors;
    const float query_norm = OUTPUTS && options.qk_l2norm ? query_norms<T>(tiles, opaque(warp)) : 1;
    float w[8 * CHUNK_BLOCKS], kk[8 * CHUNK_BLOCKS], qk[8 * CHUNK_BLOCKS];
    Weights weights(factors, own, !options.qk_l2norm);
    wgmma::begin();
    multiply_keys<T>(kk, keys.k, keys.k);
    if (!OUTPUTS || options.qk_l2norm) {
        wgmma::wait();
        wgmma::pin<32>(kk);
        const float key_norm = diagonal_of(kk, opaque(warp));
        if (!OUTPUTS)
            check_warmup(cursor.notes(), options, warp, key_norm);
        if (options.qk_l2norm) {
            scale_tokens<T>(factors, options, opaque(warp), key_norm, query_norm);
            NamedBarrier{WEIGH_BARRIER, wgmma::GROUP}.sync();
            weights = Weights(factors, own);
        }
    }

    // Without outputs there are registers for only one block of W at a time.
    if constexpr (OUTPUTS) {
        weights.find(w);
        wgmma::pin<32>(w);
        wgmma::wait();
        wgmma::pin<32>(kk);
    }
    const BlockAddress first = own.first_block(tiles.work);
#pragma unroll
    for (int block = 0; block < CHUNK_BLOCKS; block++) {
        if (!OUTPUTS)
            weights.find(w + 8 * block, block);
        weights.store_keys(first, block, w + 8 * block, kk);
    }
    inverse_barrier(WEIGHED_BARRIER).arrive();
    if constexpr (OUTPUTS) {
        wgmma::begin();
        multiply_keys<T>(qk, keys.q, keys.k);
        cursor.keep_order();
        weights.scale_for_queries(w);
        wgmma::pin<32>(w);
        wgmma::wait();
        wgmma::pin<32>(qk);
        return weights.store_queries<T>(own.first_block(tiles.p), w, qk);
    }
    return false;
}

// The same again, for careful.cuh.
template <class T, bool OUTPUTS>
DEVICE void weigh_carefully(const Cursor &cursor, int warp, const OwnRows &own)
{
    const KeyPanels &keys = cursor.tiles().keys[0];
    ChunkFactors &factors = cursor.notes().factors;
    const SplitWeights split(cursor.tiles(), !OUTPUTS);
    const Weights weights(factors, own);
    float w[8 * CHUNK_BLOCKS], kk[8 * CHUNK_BLOCKS], qk[8 * CHUNK_BLOCKS];
    const bool has_signs = __any_sync(
        ALL_LANES, fminf(factors.beta[lane_index()], factors.beta[WARP + lane_index()]) < 0);
    const auto find = [&](int block) {
        weights.find(w + 8 * block, block);
        if (has_signs)
            weights.sign(w + 8 * block, block);
    };
    const auto store = [&](SplitWeights::Matrix matrix, int block, const float *dots, float sign) {
        float x[8];
#pragma unroll
        for (int i = 0; i < 8; i++) // nothing above the diagonal may matter, even if it is NaN
            x[i] = w[8 * block + i] == 0 ? 0 : sign * w[8 * block + i] * dots[8 * block + i];
        split.store(matrix, warp, block, x);
    };

    wgmma::begin();
    multiply_keys<T>(kk, keys.k, keys.k);
    cursor.keep_order();
    if constexpr (OUTPUTS) {
#pragma unroll
        for (int block = 0; block < CHUNK_BLOCKS; block++)
            find(block);
        wgmma::pin<32>(w);
    }
    wgmma::wait();
    wgmma::pin<32>(kk);
#pragma unroll
    for (int block = 0; block < CHUNK_BLOCKS; block++) {
        if (!OUTPUTS)
            find(block);
        store(SplitWeights::INVERSE, block, kk, -1);
    }
    inverse_barrier(CAREFUL_BARRIER).arrive();

    if constexpr (OUTPUTS) {
        wgmma::begin();
        multiply_keys<T>(qk, keys.q, keys.k);
        cursor.keep_order();
        weights.scale_for_queries(w);
        wgmma::wait();
        wgmma::pin<32>(qk);
#pragma unroll
        for (int block = 0; block < CHUNK_BLOCKS; block++)
            store(SplitWeights::OUTPUTS, block, qk, 1);
    }
    if (warp == 0 && lane_index() == 0)
        factors.summary.careful = true;
    fence_for_async_reads();
}

template <class T, bool OUTPUTS>
DEVICE void prepare_chunk(const Launch &launch, const Cursor &cursor, int warp, const OwnRows &own)
{
    Tiles &tiles = cursor.tiles();
    ChunkFactors &factors = cursor.notes().factors;
    Margins margins;
    if (weigh_chunk<T, OUTPUTS>(launch.call.options, cursor, warp, own))
        margins.add_token(NAN, 0);
    fence_for_async_reads();
    complete_inverse<T>(tiles, factors, warp, own, margins);
    factors.verdict.give(warp, margins);
    fence_for_async_reads();
    if (needs_care(factors))
        weigh_carefully<T, OUTPUTS>(cursor.afresh(), opaque(warp), own);
}

template <class T>
DEVICE void weigh_summaries(const Launch &launch, Cursor &cursor, int warp)
{
    const OwnRows own(cursor.tiles().t, warp);
    for (; cursor.await_stage() == Holds::SUMMARY; cursor.leave(&Notes::ready))
        prepare_chunk<T, false>(launch, cursor, warp, own);
}

template <class T>
DEVICE void weigh_share(const Launch &launch, Cursor &cursor, int warp)
{
    const OwnRows own(cursor.tiles().t, warp);
    for (Holds holds; (holds = cursor.await_stage()) > Holds::NO_MORE; cursor.leave(&Notes::ready))
        if (holds >= Holds::CHUNK)
            prepare_chunk<T, true>(launch, cursor, warp, own);
}

DEVICE void diagonal_role(Cursor cursor, int warp)
{
    for (Holds holds; (holds = cursor.await_stage()) > Holds::NO_MORE;
         cursor.leave(&Notes::ready)) {
        if (holds < Holds::SUMMARY)
            continue;
        begin_inverse(cursor.tiles(), cursor.notes().factors, warp);
        if (!needs_care(cursor.notes().factors))
            continue;
        inverse_barrier(CAREFUL_BARRIER).sync();
        SplitWeights(cursor.tiles(), holds < Holds::CHUNK)
            .store_diagonal(opaque(warp * WARP + lane_index()));
        fence_for_async_reads();
    }
}

} // namespace recurd::hopper
