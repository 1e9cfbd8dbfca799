// KDA's fused steps on its gates, in the fewest instructions.
#pragma once

#include "kernels/cuda/block16/block.cuh"
#include "kernels/cuda/primitives/gates.cuh"

namespace recurd::blockwise
{

// Turns the inputs of a block's gates into logarithms to base 2.
class GateTransform
{
  public:
    DEVICE GateTransform(const op_options &options, float rate)
    {
        slope = -float(M_LOG2E) * rate;
        unit = __fdividef(float(M_LN2), fmaxf(options.lower_bound, -1e30f));
    }

    // These take a lane's elements of a block with a row for each channel.

    DEVICE static void plain(Floats &g)
    {
#pragma unroll
        for (float &x : g)
            x = limited(float(M_LOG2E) * x);
    }

    // `biases` are those of the block's channels.
    DEVICE void bounded(Floats &g, const float *biases) const
    {
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const float odds = fast_exp2(fmaf(g[i], slope, slope * biases[fragment_row(i)]));
            asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(g[i]) : "f"(fmaf(odds, unit, unit)));
        }
    }

    DEVICE void unbounded(Floats &g, const float *biases) const
    {
#pragma unroll
        for (int i = 0; i < 8; i++)
            g[i] = limited(slope * fast_softplus(g[i] + biases[fragment_row(i)]));
    }

  private:
    DEVICE static float limited(float log)
    {
        asm("max.NaN.f32 %0, %0, %1;" : "+f"(log) : "f"(LOWEST_LOG));
        return log;
    }

    float slope, unit;
};

} // namespace recurd::blockwise
