/* What the callers of one stage have seen. Any thread may add to it. */
#ifndef CLIENTS_BENCH_LOAD_STATS_H
#define CLIENTS_BENCH_LOAD_STATS_H

#include "clients/bench/harness/latency.h"

#include <pthread.h>

enum tally_wait {
    TALLY_FIRST, /* from a turn's start until its prompt has passed every layer */
    TALLY_STEP,  /* of one token of each of a caller's sequences through every layer */
    TALLY_WAIT_COUNT
};

/* "first_output_us" and "step_us" */
extern const char *const tally_keys[TALLY_WAIT_COUNT];

struct tally {
    pthread_mutex_t lock;
    struct hdr_histogram *all[TALLY_WAIT_COUNT];
    struct hdr_histogram *recent[TALLY_WAIT_COUNT];
    int64_t tokens[TALLY_WAIT_COUNT]; /* of prompts and of steps, that passed every layer */
    int64_t earlier_tokens;
    json_t *counts;
};

/* It needs destroying after a failure too. */
recurd_status tally_init(struct tally *tally, struct error *error);
void tally_destroy(struct tally *tally);

/* `waited_ns` is negative for tokens that end no wait, such as the first chunks of a prompt. */
void tally_pass(struct tally *tally, enum tally_wait wait, int64_t tokens, int64_t waited_ns);

/* `group` is "tiers", "prefixes" or "errors". */
void tally_count(struct tally *tally, const char *group, const char *name);

/* Keeps the first such failure's words. */
void tally_failure(struct tally *tally, const struct error *error);

/* The figures since the last such call, `seconds` ago. */
json_t *tally_take_recent(struct tally *tally, double seconds);

json_t *tally_report(struct tally *tally, double seconds);

#endif
