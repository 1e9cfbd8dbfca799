// The last steps of the outputs of simple GLA and Mamba2, and their way out.
#pragma once

#include "kernels/cuda/chunk64/sm90/pipeline.cuh"

namespace recurd::hopper
{

// A group's outputs leave through one panel. Each step has a barrier, so the steps are apart, to be
// taken while the tensor cores are busy.
class OutputPanel
{
  public:
    DEVICE OutputPanel(Panel &panel, const CUtensorMap &map, NamedBarrier barrier, bool leads)
        : panel(panel), map(map), barrier(barrier), leads(leads)
    {
    }

    // After this it may be written.
    DEVICE void claim() const
    {
        if (leads)
            await_stored_panels();
        barrier.sync();
    }

    DEVICE void send(int head, int column, TokenSpan span) const
    {
        fence_for_async_reads();
        barrier.sync();
        if (leads && elected())
            store_panel(panel, map, head, column, span);
    }

    Panel &panel;

  private:
    const CUtensorMap &map;
    const NamedBarrier barrier;
    const bool leads; // this warp
};

// Mamba2's (o + D x) silu(z), for one warp's columns.
template <class T>
class OutputFinish
{
  public:
    OutputFinish() = default;

    DEVICE OutputFinish(const Call &call, const Job &job, int first_column)
        : has_skip(call.inputs[OP_SKIP].data && job.kind == Job::STATE),
          has_z(call.inputs[OP_Z].data)
    {
#pragma unroll
        for (int side = 0; side < 2; side++) {
            const int column = first_column + fragment_row(2 * side);
            skips[side] = fetch_skip<1>(call, job.head, column, call.shape.value_dim - column)[0];
        }
    }

    // To COUNT blocks of O' from number `first` on, beside those of V'.
    template <int COUNT>
    DEVICE void apply(float *o, const Fragment *v, Tiles &tiles, int warp, int first = 0) const
    {
        if (has_skip)
#pragma unroll
            for (int i = 0; i < 8 * COUNT; i++)
                o[i] += skips[i / 2 % 2] * element_of<T>(v[i / 8], i % 8);
        if (has_z)
#pragma unroll
            for (int j = 0; j < COUNT; j++) {
                const Fragment z = tiles.z().block(first + j, warp).load_transposed();
#pragma unroll
                for (int i = 0; i < 8; i++)
                    o[8 * j + i] *= silu(element_of<T>(z, i));
            }
    }

  private:
    bool has_skip = false, has_z = false;
    float skips[2] = {};
};

} // namespace recurd::hopper
