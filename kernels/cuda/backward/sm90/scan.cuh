// The scans, a chunk at a time. With the state transposed, and the factors of chunk.cuh on columns:
//
//   forwards     E'  = (V' + (S' K') read_a) T'
//                S'  = decay S' + (E' write) K
//   backwards    dE' = (dO' P + (dS' K') write) T
//                dS' = decay dS' + (dO' read_q) Q + (dE' read_a) K
//
// Where keys span few directions, dS grows in the others, and dS' K' is a small difference of large
// terms. So with a delta term, dS is read as a high and a low part.
#pragma once

#include "kernels/cuda/backward/segment.cuh"
#include "kernels/cuda/backward/sm90/chunk.cuh"

namespace recurd::gradients::sm90
{

// Two blocks of two stages share a multiprocessor. A block that has it alone looks further ahead.
constexpr int FEW_STAGES = 2, MANY_STAGES = 4;

// Results leave through the stage: the state in the place of q, and E or dE in that of the values.
struct ScanStage {
    Keys keys;
    Panel values; // V or dO
    ScanRecord record;
    AsyncBarrier loaded;
};

template <bool BACKWARDS, bool DELTA>
class Scan
{
  public:
    DEVICE Scan(Segment<PARTS, false> &segment, const Maps &maps)
        : segment(segment), maps(maps), warp(segment.slice % BAND_SLICES),
          chunks(divide_up(segment.rows.count, CHUNK_ROWS))
    {
    }

    // Warp 0 starts all copies. With many stages, it does not wait for the last step's stores.
    DEVICE void run(ScanStage *stages, int stage_count)
    {
        const int ahead = stage_count / 2;
        const auto load_for = [&](int step) {
            if (warp > 0 || step >= chunks)
                return;
            if (stage_count == MANY_STAGES)
                await_stores_but_last();
            else
                await_stored_panels();
            load(stages[step & (stage_count - 1)], chunk_at(step));
        };
#pragma unroll 1
        for (int step = 0; step < ahead; step++)
            load_for(step);
        segment.start();
#pragma unroll 1
        for (int step = 0; step < chunks; step++) {
            ScanStage &stage = stages[step & (stage_count - 1)];
            stage.loaded.wait((step & stage_count) != 0);
            take(stage, [&] { load_for(step + ahead); });
            __syncthreads();
            if (warp == 0 && !segment.summarises && elected())
                store(stage, chunk_at(step));
        }
        segment.finish();
        await_stored_panels();
    }

  private:
    static constexpr bool READS = BACKWARDS || DELTA, WRITES = !BACKWARDS || DELTA;
    using Blocks = Fragment[CHUNK_BLOCKS];
    using Parts = Fragment[PARTS];

    DEVICE int chunk_at(int step) const
    {
        return BACKWARDS ? chunks - 1 - step : step;
    }

    DEVICE piece rows_of(int chunk) const
    {
        return {segment.sequence, segment.rows.first + chunk * CHUNK_ROWS,
                segment.rows.count - chunk * CHUNK_ROWS};
    }

    DEVICE void load(ScanStage &stage, int chunk) const
    {
        constexpr int FIRST = DELTA ? 0 : offsetof(ScanRecord, factors),
                      END = BACKWARDS ? sizeof(ScanRecord) : offsetof(ScanRecord, p);
        const ScanRecord &record =
            ChunkRecord::find(segment.pass, segment.first_chunk + chunk, segment.head).scan;
        piece rows = rows_of(chunk);
        if (elected()) {
            load_keys(stage.keys.k, maps.k, rows, key_head, stage.loaded);
            if (BACKWARDS)
                load_keys(stage.keys.q, maps.q, rows, key_head, stage.loaded);
            load_bytes(reinterpret_cast<char *>(&stage.record) + FIRST,
                       reinterpret_cast<const char *>(&record) + FIRST, END - FIRST, stage.loaded);
            rows.count *= segment.scanned != MAP;
            (BACKWARDS ? maps.d_output : maps.v)
                .load(stage.values, rows, segment.head, segment.first_column, stage.loaded);
        }
        stage.loaded.arrive_as_warp();
    }

    DEVICE void store(const ScanStage &stage, int chunk) const
    {
        store_bytes(state_band(segment.pass, segment.first_chunk + chunk, segment.head, BACKWARDS,
                               segment.first_column),
                    stage.keys.q, sizeof stage.keys.q);
        if (READS)
            (BACKWARDS ? maps.d_e : maps.e)
                .store(stage.values.units, rows_of(chunk), segment.head, segment.first_column);
        commit_stores();
    }

    // Starts read = S' K', or adds to it.
    DEVICE static void start_reading(float *read, Parts &state, const Panel *keys, bool adds)
    {
        wgmma::pin(state);
        wgmma::begin();
#pragma unroll
        for (int part = 0; part < PARTS; part++)
            wgmma::multiply_transposed<bf16>(read, state[part],
                                             wgmma::Operand(keys[part / 4]).block_column(part % 4),
                                             adds || part > 0);
        wgmma::commit();
    }

    // Multiplies by T', or backwards by T: a block at a time, each of which feeds the later ones.
    DEVICE static void substitute(float (&x)[CHUNK_BLOCKS][8], Triangle &solver, Blocks &found)
    {
        const auto load = [&](int later, int earlier) {
            return BACKWARDS ? solver.block(earlier, later).in_shared().load_transposed()
                             : solver.block(later, earlier).in_shared().load();
        };
#pragma unroll
        for (int done = 0; done < CHUNK_BLOCKS; done++) {
            const int block = BACKWARDS ? CHUNK_BLOCKS - 1 - done : done;
            found[block] = pack_floats<bf16>(x[block]);
            if constexpr (DELTA) {
#pragma unroll
                for (float &sum : x[block])
                    sum = 0;
                multiply(x[block], found[block], load(block, block));
                found[block] = pack_floats<bf16>(x[block]);
#pragma unroll
                for (int later = 0; later < CHUNK_BLOCKS; later++)
                    if (BACKWARDS ? later < block : later > block)
                        multiply(x[later], found[block], load(later, block));
            }
        }
    }

    // Starts S' += (value(block, i) factors) keys.
    template <class Value>
    DEVICE void write(Blocks &weighted, Value value, const PerRow &factors, const Panel *keys)
    {
#pragma unroll
        for (int block = 0; block < CHUNK_BLOCKS; block++) {
            const auto own = factors.columns(block);
            weighted[block] = pack_block<bf16>([&](int i) { return value(block, i) * own[i]; });
        }
        wgmma::pin(weighted);
        wgmma::begin();
        add_product(*segment.state, weighted, keys);
        wgmma::commit();
    }

    DEVICE void stage_results(ScanStage &stage, const Parts &state, const Blocks &found) const
    {
        if (BACKWARDS)
            __syncthreads(); // no warp's product reads q any more
#pragma unroll
        for (int part = 0; part < PARTS; part++)
            stage.keys.q[part / 4].block(warp, part % 4).store(state[part]);
        __syncwarp();
#pragma unroll
        for (int block = 0; READS && block < CHUNK_BLOCKS; block++)
            stage.values.block(block, warp).store_transposed(found[block]);
        fence_for_async_reads();
    }

    // Calls meanwhile() once its first products have started.
    template <class Meanwhile>
    DEVICE void take(ScanStage &stage, Meanwhile meanwhile)
    {
        auto &state = segment.state;
        const ScanFactors &factors = stage.record.factors;
        Parts high, low;
        Blocks given, found, outputs, written;
        float x[CHUNK_BLOCKS][8];
#pragma unroll
        for (int part = 0; part < PARTS; part++)
            high[part] = pack_floats<bf16>(state[part]);
        if (READS)
            start_reading(*x, high, stage.keys.k, false);
        if (BACKWARDS && DELTA) {
#pragma unroll
            for (int part = 0; part < PARTS; part++)
                low[part] = pack_block<bf16>(
                    [&](int i) { return state[part][i] - element_of<bf16>(high[part], i); });
            start_reading(*x, low, stage.keys.k, true);
        }
        const float decay = factors.decay;
#pragma unroll
        for (int i = 0; i < 8 * PARTS; i++)
            state[i / 8][i % 8] *= decay;
        wgmma::pin<8 * PARTS>(*state);
#pragma unroll
        for (int block = 0; block < CHUNK_BLOCKS; block++)
            given[block] = stage.values.block(block, warp).load_transposed();
        const auto given_at = [&](int block, int i) { return element_of<bf16>(given[block], i); };
        if (BACKWARDS)
            write(outputs, given_at, factors.read_q, stage.keys.q);
        meanwhile();

        if (READS) {
            wgmma::wait();
            wgmma::pin<32>(*x);
        }
#pragma unroll
        for (int block = 0; block < CHUNK_BLOCKS; block++) {
            const auto own = (BACKWARDS ? factors.write : factors.read_a).columns(block);
#pragma unroll
            for (int i = 0; i < 8; i++)
                x[block][i] = BACKWARDS ? x[block][i] * own[i]
                              : DELTA   ? fmaf(x[block][i], own[i], given_at(block, i))
                                        : given_at(block, i);
        }
#pragma unroll
        for (int block = CHUNK_BLOCKS - 1; BACKWARDS && block >= 0; block--)
#pragma unroll
            for (int earlier = block; earlier >= 0; earlier--)
                multiply(x[earlier], given[block],
                         stage.record.p.block(block, earlier).in_shared().load_transposed());
        substitute(x, stage.record.solver, found);
        if (WRITES)
            write(
                written, [&](int block, int i) { return x[block][i]; },
                BACKWARDS ? factors.read_a : factors.write, stage.keys.k);
        if (!segment.summarises)
            stage_results(stage, high, found);
        wgmma::wait();
        wgmma::pin<8 * PARTS>(*state);
    }

    Segment<PARTS, false> &segment;
    const Maps &maps;
    const int warp, chunks, key_head = segment.head / segment.call.group;
};

template <bool DELTA>
DEVICE void run_scan(const Pass &pass, const Maps &maps, bool summarises, ScanStage *stages,
                     int stage_count)
{
    if (threadIdx.x < stage_count)
        stages[threadIdx.x].loaded.init(1);
    fence_for_async_reads();
    __syncthreads();
    Segment<PARTS, false> segment(pass, summarises);
    if (segment.backwards)
        Scan<true, DELTA>(segment, maps).run(stages, stage_count);
    else
        Scan<false, DELTA>(segment, maps).run(stages, stage_count);
}

} // namespace recurd::gradients::sm90
