/*
 * A queue of rows, and the stream that runs them in order of arrival.
 *
 * Inline rows run one batch at a time, and those that arrive meanwhile are merged into the next.
 * Shared rows run in flights, several of which may be queued at once. Both use the same buffers, so
 * one kind waits for the other to end. A long row runs in slices, and goes to the back between
 * them.
 */
#ifndef SERVER_SCHED_LANE_H
#define SERVER_SCHED_LANE_H

#include "server/observe/histogram.h"
#include "server/sched/submission.h"
#include "server/sched/worker.h"

struct scheduler;

struct lane {
    struct scheduler *scheduler;
    TAILQ_HEAD(, row) waiting;
    struct batch batch;
    bool busy;      /* with the batch */
    bool owes_trim; /* of its buffers, once nothing runs in them */

    struct submission submissions[MAX_SUBMISSIONS]; /* a ring */
    size_t oldest_submission;
    size_t in_flight_submissions;
    bool polls_submissions;

    struct histogram kernel_time;
    struct histogram transfer_time;
    struct histogram launch_rows;
    struct histogram launch_tokens;
    int64_t completed_ns; /* the latest submission */

    uint64_t awake_until_ns;
    uv_idle_t poller;     /* awaits a small batch, which the loop packs and launches itself */
    struct worker worker; /* runs a large one, and awaits submissions that are not polled */
};

/* The lane must be destroyed even if this fails. */
recurd_status lane_init(struct lane *lane, uv_loop_t *loop, struct device *device,
                        size_t staging_bytes, size_t workspace_bytes, struct error *error);
void lane_destroy(struct lane *lane);

/* How many of a task's tokens the lane's buffers hold, and how many one launch may take. */
int32_t lane_capacity(const struct lane *lane, const struct task *task);
int32_t lane_launch_tokens(const struct lane *lane, const struct task *task);

/* Starts what there is room for. Returns whether any row ended. */
bool lane_pump(struct lane *lane);

#endif
