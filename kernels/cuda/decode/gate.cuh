// Staging the gates for the decode kernel. One warp does it, with a lane for each number of each
// row, so that all of them come in one load. The formulas are those of RowGates, without branches.
#pragma once

#include "kernels/cuda/decode/params.cuh"

namespace recurd::decode
{

static_assert(SCALARS * MOST_DEFERRED_ROWS <= WARP);

class Gates
{
  public:
    DEVICE explicit Gates(const GateParams &params)
        : params(params), source(params.sources[lane_index() % SCALARS])
    {
    }

    DEVICE void locate(const Part &part, const Sequence &sequence)
    {
        const int width = source.dtype == RECURD_F32 ? 2 : 1;
        first = opaque(static_cast<const uint16_t *>(source.data) +
                       (source.offset(sequence.row(own_row())) + part.head) * width);
        halves = opaque(source.data && own_row() < sequence.rows ? width : 0);
    }

    // Starts the load.
    DEVICE void order()
    {
        low = halves > 0 ? in_global(first)[0] : 0;
        high = halves > 1 ? in_global(first)[1] : 0;
    }

    DEVICE void stage(const Sequence &sequence) const
    {
        const float own = bits_to_float(opaque(high) << 16 | opaque(low), source.dtype);
        const auto of = [&](Scalar which) { return __shfl_sync(ALL_LANES, own, which, SCALARS); };
        const float sum = of(GATE) + of(BIAS), rate = of(RATE), raw_beta = of(BETA);
        const float x = params.softplus ? softplus(sum) : sum;
        const float size = x < params.dt_min   ? params.dt_min
                           : x > params.dt_max ? params.dt_max
                                               : x;
        const float from_rate = -expf(rate) * x;
        const float g = params.step_gate ? size * rate : params.has_log_rate ? from_rate : x + rate;
        const float squashed = params.beta_limit * fast_sigmoid(raw_beta);
        const float beta = params.beta_limit ? squashed : params.sources[BETA].data ? raw_beta : 1;
        const Row row = sequence.row(own_row());
        const float log = row.step == 0 ? g : 0;
        const StagedGate gate{Decay::of(log), params.step_gate ? size : beta, log,
                              row.is_last ? row.token - sequence.first_token : -1};
        if (lane_index() % SCALARS == 0 && own_row() < sequence.rows)
            staged_row(own_row()).gate = gate;
    }

  private:
    DEVICE static int own_row()
    {
        return lane_index() / SCALARS;
    }

    const GateParams &params;
    const Source source;
    const uint16_t *first; // of the 16-bit halves of this lane's number
    int halves;
    int low, high;
};

} // namespace recurd::decode
