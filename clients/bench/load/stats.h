/* What the callers of one stage have seen. Any thread may add to it. */
#ifndef CLIENTS_BENCH_LOAD_STATS_H
#define CLIENTS_BENCH_LOAD_STATS_H

#include "clients/bench/harness/latency.h"

#include <pthread.h>

enum stats_wait {
    STATS_FIRST, /* from a turn's start until its prompt has passed every layer */
    STATS_STEP,  /* of one token of each of a caller's sequences through every layer */
    STATS_WAIT_COUNT
};

/* "first_output_us" and "step_us" */
extern const char *const stats_keys[STATS_WAIT_COUNT];

struct stage_stats {
    pthread_mutex_t lock;
    struct hdr_histogram *all[STATS_WAIT_COUNT];
    struct hdr_histogram *recent[STATS_WAIT_COUNT];
    int64_t tokens[STATS_WAIT_COUNT]; /* of prompts and of steps, that passed every layer */
    int64_t earlier_tokens;
    json_t *counts;
};

/* It needs destroying after a failure too. */
recurd_status stats_init(struct stage_stats *stats, struct error *error);
void stats_destroy(struct stage_stats *stats);

/* `waited_ns` is negative for tokens that end no wait, such as the first chunks of a prompt. */
void stats_pass(struct stage_stats *stats, enum stats_wait wait, int64_t tokens, int64_t waited_ns);

/* `group` is "tiers", "prefixes" or "errors". */
void stats_count(struct stage_stats *stats, const char *group, const char *name);

/* Keeps the first such failure's words. */
void stats_failure(struct stage_stats *stats, const struct error *error);

/* The figures since the last such call, `seconds` ago. */
json_t *stats_take_recent(struct stage_stats *stats, double seconds);

json_t *stats_report(struct stage_stats *stats, double seconds);

#endif
