/*
 * Decides when a checked advance may go on, and turns it away if that takes too long.
 *
 * What is accepted cannot be taken back, so a lane is given only a few launches' worth of work at a
 * time. The rest waits here, where a refusal costs nothing: no tensor has been read, and no reply
 * allocated. Only a caller's oldest request is here, and callers are served by start-time fair
 * queueing, so each gets an equal share of the work whatever the size and number of its requests.
 */
#ifndef SERVER_REQUEST_ADMISSION_H
#define SERVER_REQUEST_ADMISSION_H

#include "server/sched/scheduler.h"

struct request;
struct server;

/* One caller's standing in each lane. Zero to begin with. */
struct admission_share {
    int64_t finish[LANE_COUNT]; /* in virtual time, of its latest request */
    int32_t admitted[LANE_COUNT];
};

/* A request's part. With no work, it never waits here. */
struct admission_pass {
    TAILQ_ENTRY(request) link;
    struct admission_share *share;
    enum lane_kind lane;
    int64_t work;  /* SCHEDULER_LAUNCH_WORK for each full launch */
    int64_t start; /* in virtual time */
    bool admitted;
};

struct admission_queue {
    TAILQ_HEAD(admission_list, request) waiting; /* by start */
    int64_t length;
    int64_t now;  /* virtual time: the start of the latest request that was admitted */
    int64_t load; /* of the requests that are admitted and unanswered */
    /* NULL, or was let in from here and is not accepted yet: its caller's next may be due first. */
    const struct admission_pass *entering;
};

struct admission {
    struct server *server;
    struct admission_queue queues[LANE_COUNT];
    uv_timer_t expiry;
    int64_t expiry_ns; /* when that timer is due */
};

void admission_init(struct admission *admission, struct server *server);

/* Adds a checked task to its request's work. */
void admission_weigh(struct request *request, const struct task *task, size_t rows);

/* If so, request_admit() follows later, perhaps with the request's error set. */
bool admission_holds(struct admission *admission, struct request *request);

/* Gives up the request's room in its lane, and takes it back without waiting. Both may repeat. */
void admission_leave(struct admission *admission, struct request *request);
void admission_enter(struct admission *admission, struct request *request);

/* Call it after scheduler_pump(). Returns whether any request went on. */
bool admission_pump(struct admission *admission);

/* RECURD_EXPIRED, in the request's error, once its deadline has passed. */
recurd_status admission_check_deadline(struct request *request);

#endif
