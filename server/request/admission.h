/*
 * Decides when a checked advance may go on to its lane.
 *
 * What is accepted cannot be taken back, so a lane is given only a few launches' worth of work at a
 * time. The rest waits here, where a refusal costs nothing: no tensor has been read, and no reply
 * allocated. Only a caller's oldest request is here, and callers are served by start-time fair
 * queueing, so each gets an equal share of the work whatever the size and number of its requests.
 * A request that waits for too long is handed back as timed out. Loop thread only.
 */
#ifndef SERVER_REQUEST_ADMISSION_H
#define SERVER_REQUEST_ADMISSION_H

#include "server/sched/scheduler.h"

/* One caller's standing in each lane. Zero to begin with. */
struct admission_share {
    int64_t finish[LANE_COUNT]; /* in virtual time, of its latest request */
    int32_t admitted[LANE_COUNT];
};

/* A request's standing. Zero to begin with; a request without work never waits here. */
struct admission_pass {
    TAILQ_ENTRY(admission_pass) link;
    struct admission_share *share;
    enum lane_kind lane;
    int64_t work;  /* SCHEDULER_LAUNCH_WORK for each full launch */
    int64_t start; /* in virtual time */
    int64_t until_ns;
    bool admitted;
    bool timed_out;
};

TAILQ_HEAD(admission_list, admission_pass);

struct admission_queue {
    struct admission_list waiting; /* by start */
    int64_t length;
    int64_t now;  /* virtual time: the start of the latest request that was admitted */
    int64_t load; /* of the requests that are admitted and unanswered */
    /* NULL, or admitted after a wait and not yet accepted; its caller's next may be due first. */
    const struct admission_pass *entering;
};

struct admission {
    const struct scheduler *scheduler;
    struct admission_queue queues[LANE_COUNT];
    struct admission_list released; /* admitted or timed out, and not yet handed back */
    uv_timer_t expiry;
    int64_t expiry_ns; /* when that timer is due */
};

void admission_init(struct admission *admission, uv_loop_t *loop,
                    const struct scheduler *scheduler);

/* Adds a checked task of `rows` rows to its request's work. */
void admission_weigh(struct admission_pass *pass, const struct task *task, size_t rows);

/* Admits a request, or queues it until `until_ns` at most and returns true. */
bool admission_must_wait(struct admission *admission, struct admission_pass *pass,
                         struct admission_share *share, int64_t until_ns);

/* Admits the waiting requests that the lanes now have room for. */
void admission_choose(struct admission *admission);

/* Hands back a request whose wait is over, or returns NULL. */
struct admission_pass *admission_next(struct admission *admission);

/* Gives up the request's room in its lane, and takes it back without waiting. Both may repeat. */
void admission_leave(struct admission *admission, struct admission_pass *pass);
void admission_enter(struct admission *admission, struct admission_pass *pass);

#endif
