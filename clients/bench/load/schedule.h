/*
 * Which turn comes next, and when.
 *
 * In a closed loop a turn starts when a caller asks for one. In an open loop turns arrive whether
 * or not a caller is free, and each is timed from its arrival, so that a stall counts against every
 * turn that it delays. Any thread may take turns and give them back. Nothing here fails.
 */
#ifndef CLIENTS_BENCH_LOAD_SCHEDULE_H
#define CLIENTS_BENCH_LOAD_SCHEDULE_H

#include "clients/bench/harness/verifier.h"
#include "clients/bench/load/settings.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/queue.h>

/* Only the caller that serves one of its turns may touch a conversation. */
struct conversation {
    uint64_t number;  /* not 0, and unique in the run */
    bool exists;      /* in the daemon, as far as is known */
    int64_t position; /* of every layer */
    struct verifier verifier;

    /* These belong to the schedule. */
    int32_t turns_done;
    int64_t due_ns;
    TAILQ_ENTRY(conversation) link;
};

struct turn {
    struct conversation *conversation; /* NULL in a stream */
    int32_t input_tokens;
    int32_t output_tokens;
    bool is_last;
    int64_t start_ns;
};

struct schedule {
    const struct load *load;
    double rate; /* 0 for a closed loop */
    double idle_s;

    pthread_mutex_t lock;
    pthread_cond_t ended;
    pthread_cond_t returned; /* a conversation has become idle, or has ended */
    atomic_bool is_over;
    int64_t start_ns;
    int64_t end_ns;
    int64_t arrival_ns; /* of the next turn, in an open loop */
    int64_t claimed;    /* turns that callers have taken or wait for */
    int64_t started;
    int64_t dropped;
    uint64_t draws; /* of random numbers */

    TAILQ_HEAD(conversations, conversation) idle; /* in the order in which they are due */
    int64_t alive;
    struct conversation **traced; /* by the trace's numbers; NULL unless begun and not over */
};

uint64_t conversation_new_number(void);

void schedule_init(struct schedule *schedule, const struct load *load, double rate, double idle_s);

/* Frees the idle conversations. Their sequences must have been deleted first. */
void schedule_destroy(struct schedule *schedule);

void schedule_start(struct schedule *schedule);

/* Wakes the callers that wait for a turn. Turns under way should then end early. */
void schedule_end(struct schedule *schedule);

/* Waits for the next turn, and returns false if there will be none. */
bool schedule_next(struct schedule *schedule, struct turn *turn);

/* Gives a turn's conversation back. It is freed after its last turn, if its sequence is gone. */
void schedule_return(struct schedule *schedule, const struct turn *turn);

/* About how many turns arrived before the end that no caller got to in time. */
int64_t schedule_unserved(const struct schedule *schedule);

#endif
