/*
 * Requests other than advances that must wait for their turn on a sequence, and may then move bytes
 * to or from its slot on a worker.
 */
#ifndef SERVER_COMMANDS_LAYER_OP_H
#define SERVER_COMMANDS_LAYER_OP_H

#include "cache/cache.h"
#include "cache/memory/transfer.h"
#include "server/sched/worker.h"

struct job;
struct request;

typedef recurd_status job_work_fn(struct job *job, struct transfer *transfer);

enum {
    JOB_EVERY_LAYER = -1
};

struct job {
    TAILQ_ENTRY(job) link;
    struct request *request;   /* NULL for a chore */
    struct sequence *sequence; /* NULL if the job needs no turn */
    int32_t layer;

    bool needs_slot; /* the sequence is brought in first */
    bool halted;     /* that failed, with the request's error, and so `work` did not run */

    /* NULL, or runs on the worker once it is the job's turn. A failure fills the request's error.
     */
    job_work_fn *work;
    /* Runs on the loop, still in the job's turn, and answers the request. */
    void (*finish)(struct job *job);

    void *subject;           /* of a chore */
    int64_t position;        /* for `work` to hand to `finish` */
    struct receipt *awaited; /* a repeat waits for the first request's answer instead of a turn */
    uint64_t tickets[];
};

struct jobs {
    TAILQ_HEAD(, job) waiting;
    struct job *working;
    struct cache *cache;
    struct transfer transfer;
    struct worker worker;
};

/* The jobs must be destroyed even if this fails. */
recurd_status jobs_init(struct jobs *jobs, uv_loop_t *loop, struct device *device,
                        struct cache *cache, struct error *error);
void jobs_destroy(struct jobs *jobs);

/* Takes the tickets, and queues a job for the caller to complete. NULL, with the request's error.
 */
struct job *jobs_add(struct jobs *jobs, struct request *request, struct sequence *sequence,
                     int32_t layer);

/* Queues the answer to a request that repeats the one that made `receipt`. */
recurd_status jobs_add_repeat(struct jobs *jobs, struct request *request, struct receipt *receipt,
                              const struct sequence *sequence, int32_t layer);

/* Queues work that no request waits for. Returns false if there is no memory. */
bool jobs_add_chore(struct jobs *jobs, job_work_fn *work, void *subject);

static inline bool jobs_are_idle(const struct jobs *jobs)
{
    return TAILQ_EMPTY(&jobs->waiting) && !worker_is_busy(&jobs->worker);
}

/* Starts or finishes what can be. Returns whether anything finished. */
bool jobs_pump(struct jobs *jobs);

#endif
