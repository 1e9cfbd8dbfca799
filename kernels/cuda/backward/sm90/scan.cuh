// The scans, a chunk at a time. With the state transposed, and the factors of chunk.cuh on columns:
//
//   forwards     E'  = (V' + (S' K') read_a) T'
//                S'  = decay S' + (E' write) K
//   backwards    dE' = (dO' P + (dS' K') write) T
//                dS' = decay dS' + (dO' read_q) Q + (dE' read_a) K
#pragma once

#include "kernels/cuda/backward/segment.cuh"
#include "kernels/cuda/backward/sm90/chunk.cuh"

namespace recurd::gradients::sm90
{

// Two blocks of two stages share a multiprocessor. A block that has it alone looks further ahead.
constexpr int FEW_STAGES = 2, MANY_STAGES = 4;

struct ScanStage {
    Keys keys;
    Panel values; // V or dO, and then E or dE
    Triangle p, solver;
    ScanFactors factors;
};

template <bool BACKWARDS, bool DELTA>
class Scan
{
  public:
    DEVICE explicit Scan(Segment<PARTS, false> &segment)
        : segment(segment), call(segment.call), warp(segment.slice % BAND_SLICES),
          chunks(divide_up(segment.rows.count, CHUNK_ROWS))
    {
    }

    DEVICE void run(ScanStage *stages, int stage_count)
    {
        const auto fetch_ahead = [&](int done) {
            if (done < chunks)
                fetch(stages[done & (stage_count - 1)], chunk_at(done));
            commit_copies();
        };
#pragma unroll 1
        for (int done = 0; done < stage_count - 1; done++)
            fetch_ahead(done);
        segment.start();
#pragma unroll 1
        for (int done = 0; done < chunks; done++) {
            if (stage_count == MANY_STAGES)
                await_groups_but<MANY_STAGES - 2>();
            else
                await_groups_but<FEW_STAGES - 2>();
            share_copies(THREADS);
            step(stages[done & (stage_count - 1)], chunk_at(done),
                 [&] { fetch_ahead(done + stage_count - 1); });
        }
    }

  private:
    static constexpr bool READS = BACKWARDS || DELTA, WRITES = !BACKWARDS || DELTA;
    using Blocks = Fragment[CHUNK_BLOCKS];

    DEVICE int chunk_at(int done) const
    {
        return BACKWARDS ? chunks - 1 - done : done;
    }

    DEVICE piece rows_of(int chunk) const
    {
        return {segment.sequence, segment.rows.first + chunk * CHUNK_ROWS,
                segment.rows.count - chunk * CHUNK_ROWS};
    }

    DEVICE void fetch(ScanStage &stage, int chunk) const
    {
        const ChunkRecord &record =
            ChunkRecord::find(segment.pass, segment.first_chunk + chunk, segment.head);
        piece rows = rows_of(chunk);
        fetch_rows<THREADS, KEY_PANELS>(stage.keys.k, call, &step_views::b, rows, key_head);
        if (BACKWARDS) {
            fetch_rows<THREADS, KEY_PANELS>(stage.keys.q, call, &step_views::q, rows, key_head);
            fetch_item<THREADS>(stage.p, record.p);
        }
        if (DELTA)
            fetch_item<THREADS>(stage.solver, record.solver);
        fetch_item<THREADS>(stage.factors, record.scan);
        rows.count *= segment.scanned != MAP;
        fetch_rows<THREADS, 1>(&stage.values, call,
                               BACKWARDS ? &step_views::d_output : &step_views::v, rows,
                               segment.head, segment.first_column);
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

    // Through the warp's own columns of `values`, so that every store has whole sectors.
    DEVICE void store_found(const Blocks &found, Panel &values, int chunk) const
    {
#pragma unroll
        for (int block = 0; block < CHUNK_BLOCKS; block++)
            values.block(block, warp).store_transposed(found[block]);
        __syncwarp();
        const int row = lane_index() / 2, unit = 2 * warp + lane_index() % 2;
        const RowWalk<BLOCK> walk(call, BACKWARDS ? &step_views::d_e : &step_views::e,
                                  rows_of(chunk), segment.head, row,
                                  segment.first_column + unit * 8);
#pragma unroll
        for (int block = 0; block < CHUNK_BLOCKS; block++)
            if (const uint4 bits = values.unit(block * BLOCK + row, unit); walk.has(block, 0))
                *walk.at(block, 0) = bits;
    }

    template <class Meanwhile>
    DEVICE void step(ScanStage &stage, int chunk, Meanwhile meanwhile)
    {
        Fragment packed[PARTS];
        Blocks given, found, outputs, written;
        float read[CHUNK_BLOCKS][8], x[CHUNK_BLOCKS][8] = {};
        const float decay = stage.factors.decay;
#pragma unroll
        for (int part = 0; part < PARTS; part++) {
            packed[part] = pack_floats<bf16>(segment.state[part]);
#pragma unroll
            for (float &element : segment.state[part])
                element *= decay;
        }
        wgmma::pin<8 * PARTS>(*segment.state);
        if (READS) {
            wgmma::pin(packed);
            wgmma::begin();
#pragma unroll
            for (int part = 0; part < PARTS; part++)
                wgmma::multiply_transposed<bf16>(
                    *read, packed[part],
                    wgmma::Operand(stage.keys.k[part / 4]).block_column(part % 4), part > 0);
            wgmma::commit();
        }
#pragma unroll
        for (int block = 0; block < CHUNK_BLOCKS; block++)
            given[block] = stage.values.block(block, warp).load_transposed();
        const auto given_at = [&](int block, int i) { return element_of<bf16>(given[block], i); };
        if (BACKWARDS)
            write(outputs, given_at, stage.factors.read_q, stage.keys.q);
        meanwhile();
        segment.keep(packed, chunk);
#pragma unroll
        for (int block = 0; block < CHUNK_BLOCKS; block++)
#pragma unroll
            for (int earlier = 0; BACKWARDS && earlier <= block; earlier++)
                multiply(x[earlier], given[block],
                         stage.p.block(block, earlier).in_shared().load_transposed());

        if (READS) {
            wgmma::wait();
            wgmma::pin<32>(*read);
        }
#pragma unroll
        for (int block = 0; block < CHUNK_BLOCKS; block++) {
            const auto factors =
                (BACKWARDS ? stage.factors.write : stage.factors.read_a).columns(block);
#pragma unroll
            for (int i = 0; i < 8; i++) {
                const float own = BACKWARDS ? x[block][i] : given_at(block, i);
                x[block][i] = READS ? fmaf(read[block][i], factors[i], own) : own;
            }
        }
        substitute(x, stage.solver, found);
        if (WRITES)
            write(
                written, [&](int block, int i) { return x[block][i]; },
                BACKWARDS ? stage.factors.read_a : stage.factors.write, stage.keys.k);
        if (READS && !segment.summarises)
            store_found(found, stage.values, chunk);
        wgmma::wait();
        wgmma::pin<8 * PARTS>(*segment.state);
    }

    Segment<PARTS, false> &segment;
    const backward_call &call;
    const int warp, chunks, key_head = segment.head / call.group;
};

template <bool DELTA>
DEVICE void run_scan(const Pass &pass, bool summarises, ScanStage *stages, int stage_count)
{
    Segment<PARTS, false> segment(pass, summarises);
    if (pass.is_exact(segment.sequence, segment.head))
        return;
    if (segment.backwards)
        Scan<true, DELTA>(segment).run(stages, stage_count);
    else
        Scan<false, DELTA>(segment).run(stages, stage_count);
    segment.finish();
}

} // namespace recurd::gradients::sm90
