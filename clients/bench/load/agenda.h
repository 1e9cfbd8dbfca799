/*
 * Which turn comes next, and when. In an open loop turns arrive whether or not a caller is free,
 * and each is timed from its arrival, so that a stall counts against every turn that it delays.
 */
#ifndef CLIENTS_BENCH_LOAD_AGENDA_H
#define CLIENTS_BENCH_LOAD_AGENDA_H

#include "clients/bench/load/verifier.h"

#include <pthread.h>
#include <sys/queue.h>

/* Only the caller that serves one of its turns may touch it. */
struct conversation {
    uint64_t number;  /* not 0, and unique in the run */
    bool exists;      /* in the daemon, as far as is known */
    int64_t position; /* of every layer */
    struct verifier verifier;

    /* The agenda's. */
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

TAILQ_HEAD(conversations, conversation);

struct agenda {
    const struct load *load;
    double rate; /* 0 for a closed loop */
    double idle_s;

    pthread_mutex_t lock;
    pthread_cond_t ended;
    pthread_cond_t returned;
    atomic_bool is_over;
    int64_t start_ns;
    int64_t end_ns;
    int64_t arrival_ns; /* of the next turn, in an open loop */
    int64_t claimed;    /* turns that callers have taken or wait for */
    int64_t started;
    int64_t dropped;
    uint64_t draws;

    struct conversations idle; /* a chat's by when they are due; a trace's in no order */
    int64_t alive;
    struct conversation **traced; /* by the trace's numbers; NULL unless begun and not over */
};

uint64_t conversation_new_number(void);

/* It needs destroying after a failure too. */
recurd_status agenda_init(struct agenda *agenda, const struct load *load, double rate,
                          double idle_s, struct error *error);

/* Frees the idle conversations. Whoever has them in the daemon removes them first. */
void agenda_destroy(struct agenda *agenda);

void agenda_start(struct agenda *agenda);

/* Wakes those who wait. Turns under way should then end early. */
void agenda_end(struct agenda *agenda);

/* Waits for the next turn, and returns false if there will be none. */
bool agenda_next(struct agenda *agenda, struct turn *turn);

/* Gives a turn's conversation back. It is freed if that was its last turn, and it is gone. */
void agenda_return(struct agenda *agenda, const struct turn *turn);

/* About how many turns arrived before the end that no caller got to in time. */
int64_t agenda_unserved(const struct agenda *agenda);

#endif
