// A band of a [K, V] state, passing once through a thread block in whole rows. The threads form
// groups that each span the band, four columns to a thread, and the groups take runs of four rows
// in turn.
#pragma once

#include "kernels/cuda/recurrent/lane_state.cuh"

#include <algorithm>

namespace recurd::recurrent
{

template <class Element>
class StateStream
{
  public:
    static constexpr int RUN = 4;
    static constexpr int DEPTH = 3; // runs in flight
    using Run = float4[RUN];

    // Afterwards its buffer takes two quads of each thread for each staged row.
    static constexpr size_t bytes(int rows)
    {
        return std::max(DEPTH * RUN, 2 * rows) * sizeof(float4) * THREADS;
    }

    // K and V are multiples of 4.
    DEVICE StateStream(const Launch &launch, const Job &job, Band band, void *memory)
        : buffer(static_cast<float4 *>(memory)), span_bits(band.width > SLICE ? 5 : 4),
          row_bytes(launch.call.shape.value_dim * sizeof(Element)),
          rows(job.from && column() < band.width ? launch.call.shape.key_dim : 0),
          next(static_cast<char *>(const_cast<void *>(job.from)) +
               (RUN * group() * row_bytes + (band.first + column()) * sizeof(Element)))
    {
    }

    DEVICE int groups() const
    {
        return THREADS >> span_bits;
    }

    DEVICE int group() const
    {
        return threadIdx.x >> span_bits;
    }

    // In the band, the first of this thread's.
    DEVICE int column() const
    {
        return (threadIdx.x - (group() << span_bits)) * 4;
    }

    DEVICE bool has_columns() const
    {
        return rows > 0;
    }

    DEVICE void start()
    {
#pragma unroll
        for (int stage = 0; stage < DEPTH; stage++)
            order(RUN * (stage * groups() + group()), &own(RUN * stage));
    }

    // Calls visit(run, its first row) on this thread's runs.
    template <class Visit>
    DEVICE void for_each_run(Visit visit)
    {
        const int stride = RUN * groups();
        float4 *stage = &own(0);
#pragma unroll 1
        for (int row = RUN * group(); row < rows; row += stride) {
            await_groups_but<DEPTH - 1>();
            Run run;
#pragma unroll
            for (int i = 0; i < RUN; i++)
                run[i] = load_quad(reinterpret_cast<const Element *>(stage + i * THREADS));
            order(row + DEPTH * stride, stage);
            visit(run, row);
            stage = stage == &own((DEPTH - 1) * RUN) ? &own(0) : stage + RUN * THREADS;
        }
        await_copies();
    }

    // The run that is being visited.
    DEVICE void write_back(const Run &run) const
    {
        char *first = next - (DEPTH + 1) * RUN * groups() * row_bytes;
#pragma unroll
        for (uint32_t i = 0; i < RUN; i++)
            store_quad(reinterpret_cast<Element *>(in_global(first) + uint64_t(row_bytes) * i),
                       run[i]);
    }

    // One of this thread's quads in the buffer.
    DEVICE float4 &own(int index) const
    {
        return buffer[index * THREADS + threadIdx.x];
    }

    // The sum of what the groups have there for a column.
    DEVICE float total(int index, int column) const
    {
        const float *shares = &buffer[index * THREADS].x + column;
        const auto sum_of_four = [](const float *x) {
            return (x[0] + x[WIDEST]) + (x[2 * WIDEST] + x[3 * WIDEST]);
        };
        return groups() == 4 ? sum_of_four(shares)
                             : sum_of_four(shares) + sum_of_four(shares + SLICE);
    }

  private:
    DEVICE void order(int row, float4 *stage)
    {
        if (row < rows)
#pragma unroll
            for (uint32_t i = 0; i < RUN; i++)
                copy_async<4 * sizeof(Element)>(shared_address(stage + i * THREADS),
                                                next + uint64_t(row_bytes) * i);
        commit_copies();
        next += RUN * groups() * row_bytes;
    }

    float4 *const buffer;
    const int span_bits; // of the number of threads in a group
    const uint32_t row_bytes;
    const int rows; // that this thread has a part of
    char *next;     // the run to order
};

} // namespace recurd::recurrent
