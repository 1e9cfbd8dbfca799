/* The cache's figures, by name: for the `stats` command and for metrics. Loop thread only. */
#ifndef CACHE_STATS_H
#define CACHE_STATS_H

#include "cache/cache.h"

struct stat_entry {
    const char *name; /* static, like the help */
    const char *help;
    bool counts_up; /* since the start; the others are gauges */
    int64_t value;
};

enum {
    STATS_COUNT = 32
};

struct stats {
    struct stat_entry entries[STATS_COUNT];
};

struct stats stats_gather(const struct cache *cache);

#endif
