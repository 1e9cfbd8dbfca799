// Whether a chunk of the delta rule can be trusted to 16-bit operands.
#pragma once

#include "kernels/cuda/primitives/tiles.cuh"

namespace recurd
{

// A thread's share of a margin counts up to a limit, so one that is at least this far down decides.
constexpr float MARGIN_UNIT = 2048, MOST_MARGIN = 32, LEAST_MARGIN = -8192;

// Rounding adds noise in proportion to the energy that a chunk writes. For unit keys and values of
// unit variance, with b = beta |k|^2 and t the sum of squares of T's row off the diagonal, a token
// writes b^2 (1 + t), and adds to the state only that less 2 b t. Two things can go wrong:
//
//  - cancellation: most of what is written is taken back within the chunk, as with repeated keys;
//  - build-up: the state sheds old noise at the rate b (2 - b), which near b = 2 is too slow
//    without help from the gates.
//
// Both limits are linear in t, so every thread adds its share to two margins. They are set where a
// simulation in bf16 reaches an error of 0.007.
class Margins
{
  public:
    DEVICE void add_token(float b, float gate)
    {
        cancellation += KEPT * b * b;
        build_up += MOST_BUILD_UP * (b * (2 - b) - SHED_PER_GATE * gate) - b * b;
    }

    // For entries of that token's row.
    DEVICE void add_squares(float b, float t)
    {
        cancellation += (KEPT * b - 2) * b * t;
        build_up -= b * b * t;
    }

    // The warp's sums of both, in fixed point so that they have no order. NaN counts as the worst.
    DEVICE int2 sums() const
    {
        const auto sum = [](float share) {
            const float limited = fminf(fmaxf(share, LEAST_MARGIN), MOST_MARGIN);
            return __reduce_add_sync(ALL_LANES, __float2int_ru(limited * MARGIN_UNIT));
        };
        return {sum(cancellation), sum(build_up)};
    }

    // By a whole warp.
    DEVICE void add_to(int (&margins)[2]) const
    {
        const int2 own = sums();
        if (lane_index() == 0) {
            atomicAdd(&margins[0], own.x);
            atomicAdd(&margins[1], own.y);
        }
    }

    // By a whole warp that has all the shares. NaN counts as the worst.
    DEVICE bool hold() const
    {
        const float first = lane_sum(cancellation), second = lane_sum(build_up);
        return first >= 0 && second >= 0;
    }

  private:
    static constexpr float MOST_CANCELLATION = 6;
    static constexpr float KEPT = 1 - 1 / MOST_CANCELLATION;
    static constexpr float MOST_BUILD_UP = 3.5f;
    // 2 ln 2 for each of 16 dimensions that keys may span.
    static constexpr float SHED_PER_GATE = 22;

    float cancellation = 0;
    float build_up = 0;
};

} // namespace recurd
