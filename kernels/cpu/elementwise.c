/* What preparing a chunk does to whole vectors. A NaN always goes through. */
#include "kernels/cpu/lanes.h"

typedef int32_t integers __attribute__((vector_size(LANES * sizeof(int32_t))));
typedef uint32_t bits __attribute__((vector_size(LANES * sizeof(uint32_t))));

#define EACH_OF(count) for (int32_t i = 0; i < (count); i += LANES)
#define AT(x) (*(vector *)((x)->at + i))

INLINE vector all(float value)
{
    return value + (vector){0};
}

INLINE vector choose(integers condition, vector yes, vector no)
{
    return (vector)(((integers)yes & condition) | ((integers)no & ~condition));
}

/* e^x = power (1 + rest), where `power` is one of 2, and so `rest` is e^x - 1 for a small x. */
struct exponential {
    vector power;
    vector rest;
};

/* The power is 0 below fp32's normal range, and infinite from 2^127.5. */
INLINE struct exponential exponential_of(vector x)
{
    const float rounder = 0x1.8p23F; /* a sum with it has the nearest integer in its low bits */
    x = choose(x < -88.0F, all(-88.0F), choose(x > 89.0F, all(89.0F), x));
    const vector shifted = x * 0x1.715476p0F + rounder;
    const vector n = shifted - rounder;
    const vector r = (x - n * 0x1.62e4p-1F) - n * 0x1.7f7d1cp-20F; /* less n ln 2, in two parts */
    vector series = all(1.0F / 5040);
    static const float terms[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F};
#pragma GCC unroll 5
    for (size_t i = 0; i < sizeof terms / sizeof *terms; i++)
        series = series * r + terms[i];
    return (struct exponential){(vector)(((bits)shifted + 127) << 23), r + r * r * series};
}

INLINE vector exp_of(vector x)
{
    const struct exponential e = exponential_of(x);
    return e.power * (1 + e.rest);
}

INLINE float dot_of(const float *x, const float *y, int32_t count)
{
    vector sums[4] = {0};
    int32_t i = 0;
    for (; i + 4 * LANES <= count; i += 4 * LANES)
#pragma GCC unroll 4
        for (int j = 0; j < 4; j++)
            sums[j] += ((const vector *)(x + i))[j] * ((const vector *)(y + i))[j];
    for (; i + LANES <= count; i += LANES)
        sums[0] += *(const vector *)(x + i) * *(const vector *)(y + i);
    float rest = 0;
    for (; i < count; i++)
        rest += x[i] * y[i];
    return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3])) + rest;
}

static float dot(const float *x, const float *y, int32_t count)
{
    return dot_of(x, y, count);
}

static void overlaps(const struct sweep_chunk *chunk, const float *x, int32_t count, float *to)
{
    for (int32_t i = 0; i < chunk->count; i++)
        to[i] = dot_of(x, chunk->steps[i].k.at, count);
}

static void multiply(struct sweep_vector *x, const struct sweep_vector *by, int32_t count)
{
    EACH_OF (count)
        AT(x) *= AT(by);
}

static void add_product(struct sweep_vector *sum, const struct sweep_vector *x,
                        const struct sweep_vector *y, int32_t count)
{
    EACH_OF (count)
        AT(sum) += AT(x) * AT(y);
}

static void exponentiate(struct sweep_vector *x, int32_t count)
{
    EACH_OF (count)
        AT(x) = exp_of(AT(x));
}

/* max(x, 0) + ln(1 + e), where e = e^-|x|. That logarithm is 2 atanh(e / (2 + e)). */
static void softplus(struct sweep_vector *x, int32_t count)
{
    EACH_OF (count) {
        const integers positive = AT(x) > 0;
        const vector e = exp_of(choose(positive, -AT(x), AT(x)));
        const vector s = e / (2 + e);
        vector series = {0};
#pragma GCC unroll 8
        for (int odd = 15; odd > 0; odd -= 2)
            series = series * (s * s) + 2.0F / (float)odd;
        AT(x) = choose(positive, AT(x), all(0)) + s * series;
    }
}

static void sigmoid(struct sweep_vector *x, int32_t count)
{
    EACH_OF (count)
        AT(x) = 1 / (1 + exp_of(-AT(x)));
}

static void silu(struct sweep_vector *x, int32_t count)
{
    EACH_OF (count)
        AT(x) /= 1 + exp_of(-AT(x));
}

static void split_decay(struct sweep_vector *decay, struct sweep_vector *whole, int32_t count)
{
    EACH_OF (count) {
        const struct exponential e = exponential_of(AT(decay));
        const integers mild = e.power == 1;
        AT(decay) = choose(mild, e.rest, e.power * (1 + e.rest));
        AT(whole) = choose(mild, all(1), all(0));
    }
}

const struct elementwise FOR_ISA(elementwise) = {
    dot, overlaps, multiply, add_product, exponentiate, softplus, sigmoid, silu, split_decay};
