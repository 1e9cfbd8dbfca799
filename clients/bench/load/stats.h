/* The latencies and counts that one stage's callers have seen. Any thread may add to them. */
#ifndef CLIENTS_BENCH_LOAD_STATS_H
#define CLIENTS_BENCH_LOAD_STATS_H

#include "clients/bench/harness/timing.h"

#include <pthread.h>

enum stats_wait {
    STATS_FIRST, /* from a turn's start until its prompt has passed every layer */
    STATS_STEP,  /* of one token of each of a caller's sequences through every layer */
    STATS_WAIT_COUNT
};

struct stats {
    pthread_mutex_t lock;
    struct hdr_histogram *all[STATS_WAIT_COUNT];
    struct hdr_histogram *recent[STATS_WAIT_COUNT];
    int64_t tokens[STATS_WAIT_COUNT]; /* of prompts and of steps, that passed every layer */
    int64_t earlier_tokens;           /* those that are not recent */
    json_t *counts;
};

void stats_init(struct stats *stats);
void stats_destroy(struct stats *stats);

/*
 * The next three do nothing if `stats` is NULL, as it is during a warm-up. `waited_ns` is negative
 * for tokens that end no wait, such as the first chunks of a prompt.
 */
void stats_add_tokens(struct stats *stats, enum stats_wait wait, int64_t tokens, int64_t waited_ns);

/* `group` is "tiers", "prefixes" or "saved_tokens". */
void stats_count(struct stats *stats, const char *group, const char *name, int64_t count);

/* Counts a failure by its status, and keeps the first message of each status. */
void stats_add_failure(struct stats *stats, const struct error *error);

/* The figures since the last such call, which was `seconds` ago. */
json_t *stats_take_recent(struct stats *stats, double seconds);

/* The figures of the whole stage, once its callers have ended. */
json_t *stats_report(struct stats *stats, double seconds);

#endif
