/* Counts of values in buckets that end at 1, 2, 5, 10, 20, 50 ... units. Zero to begin with. */
#ifndef SERVER_OBSERVE_HISTOGRAM_H
#define SERVER_OBSERVE_HISTOGRAM_H

#include <stdint.h>

enum {
    HISTOGRAM_BOUNDS = 21,
    HISTOGRAM_TIME_UNIT_NS = 10000 /* so times go from 10 us to 50 s */
};

static const int64_t histogram_bounds[HISTOGRAM_BOUNDS] = {
    1,    2,     5,     10,    20,     50,     100,    200,     500,     1000,   2000,
    5000, 10000, 20000, 50000, 100000, 200000, 500000, 1000000, 2000000, 5000000};

struct histogram {
    int64_t counts[HISTOGRAM_BOUNDS + 1];
    int64_t sum;
};

static inline void histogram_add(struct histogram *histogram, int64_t value, int64_t unit)
{
    int bucket = 0;
    while (bucket < HISTOGRAM_BOUNDS && value > histogram_bounds[bucket] * unit)
        bucket++;
    histogram->counts[bucket]++;
    histogram->sum += value;
}

static inline void histogram_add_time(struct histogram *histogram, int64_t ns)
{
    histogram_add(histogram, ns, HISTOGRAM_TIME_UNIT_NS);
}

#endif
