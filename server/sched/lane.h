/*
 * A lane is a queue of rows, and the stream that runs them in order of arrival.
 *
 * Inline rows run one batch at a time, and those that arrive meanwhile are merged into the next.
 * Shared rows run in submissions, several of which may be in flight at once. Both use the same
 * buffers, so one kind waits for the other to end. A long row runs in slices, and goes to the back
 * between them. A launch that fails poisons its rows' layers. Loop thread only.
 */
#ifndef SERVER_SCHED_LANE_H
#define SERVER_SCHED_LANE_H

#include "server/observe/histogram.h"
#include "server/sched/submission.h"
#include "server/sched/worker.h"

/* What all lanes have run since the start. Padding is not counted. */
struct launch_counts {
    int64_t launches;
    int64_t rows;
    int64_t tokens;
};

struct lane {
    enum lane_kind kind;
    struct cache *cache;
    struct launch_counts *launched;
    bool may_spin; /* the loop may poll, rather than sleep */

    TAILQ_HEAD(, row) waiting;
    struct batch batch;
    bool busy;      /* with the batch */
    bool owes_trim; /* of its buffers, once nothing runs in them */

    struct submission submissions[MAX_SUBMISSIONS]; /* a ring */
    size_t oldest_submission;
    size_t in_flight_submissions;

    struct histogram kernel_time;
    struct histogram transfer_time;
    struct histogram launch_rows;
    struct histogram launch_tokens;
    int64_t completed_ns; /* when the latest submission ended */

    uint64_t awake_until_ns;
    uv_idle_t poller;     /* awaits a small batch, which the loop packs and launches itself */
    struct worker worker; /* runs a large one, and awaits submissions that are not polled */
};

/* The first group of fields must be set. The lane must be destroyed even if this fails. */
recurd_status lane_init(struct lane *lane, uv_loop_t *loop, struct device *device,
                        size_t staging_bytes, size_t workspace_bytes, struct error *error);
void lane_destroy(struct lane *lane);

/* How many of a task's tokens one launch of `kernel` may take, by its buffers and its work. */
int32_t lane_launch_tokens(const struct lane *lane, const struct task *task,
                           enum advance_kernel kernel);

/* Starts what there is room for. Returns whether any row ended. */
bool lane_pump(struct lane *lane);

#endif
