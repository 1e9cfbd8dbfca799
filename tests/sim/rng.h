/* Every choice that a simulation makes comes from here, so that its seed replays it. */
#ifndef TESTS_SIM_RNG_H
#define TESTS_SIM_RNG_H

#include "kernels/reference/synth.h"

struct rng {
    uint64_t seed;
    uint64_t throws;
};

static inline int32_t rng_below(struct rng *rng, int64_t bound)
{
    return (int32_t)(synth_bits(rng->seed, rng->throws++) % (uint64_t)bound);
}

static inline bool rng_one_in(struct rng *rng, int64_t count)
{
    return rng_below(rng, count) == 0;
}

#endif
