/* Every choice that a simulation makes comes from here, so that its seed replays it. */
#ifndef TESTS_SIM_RNG_H
#define TESTS_SIM_RNG_H

#include "kernels/reference/synth.h"

struct dice {
    uint64_t seed;
    uint64_t throws;
};

static inline int32_t dice_below(struct dice *dice, int64_t bound)
{
    return (int32_t)(synth_bits(dice->seed, dice->throws++) % (uint64_t)bound);
}

static inline bool dice_one_in(struct dice *dice, int64_t count)
{
    return dice_below(dice, count) == 0;
}

#endif
