/*
 * A submission is launches of shared tasks, queued together and awaited through one event. Kernels
 * read and write device buffers where they are, so a lane can have several submissions in flight.
 * A launch that cannot be planned or queued fails alone; a failed event fails them all.
 *
 * A submission borrows the stream, the workspace and the staging buffer of its lane's batch, which
 * is idle meanwhile:
 *
 *   pinned   control 0 | control 1 | control 2
 *   local    control 0 | control 1 | control 2 | tensors of host buffers, on their way | workspace
 *
 * The control area holds each launch's cu_seqlens, slots, non-finite flags and parameters, so a
 * caller cannot change what steers a kernel. Loop thread only.
 */
#ifndef SERVER_SCHED_SUBMISSION_H
#define SERVER_SCHED_SUBMISSION_H

#include "server/sched/batch.h"

enum {
    MAX_SUBMISSIONS = 3, /* of one lane */
    SUBMISSION_MAX_LAUNCHES = 64
};

/* Neighbouring rows of one task. */
struct launch {
    struct task *task;
    struct slice *slices;
    int32_t slice_count;
    int32_t first_row; /* among the task's, like the next */
    int32_t first_token;
    int32_t tokens;

    size_t control_offset;
    const int32_t *non_finite;
    bool staged; /* tensors in host buffers are copied, rather than reached across the bus */
    struct advance advance;
    struct advance_plan plan;
    struct error error; /* its status is RECURD_OK unless the launch has failed */
};

struct submission {
    const struct batch *batch;
    struct device_event *event;
    size_t control_start; /* in the staging buffer */
    size_t control_end;

    struct slice slices[BATCH_MAX_SLICES];
    int32_t slice_count;
    struct launch launches[SUBMISSION_MAX_LAUNCHES];
    int32_t launch_count;
    int64_t queued_ns;
    struct error error; /* of the submission as a whole */
};

/* Creates the event, which its lane destroys. */
recurd_status submission_init(struct submission *submission, const struct batch *batch,
                              size_t index, struct error *error);

/* How many of the task's tokens one launch can take. */
int32_t submission_capacity(const struct batch *batch, const struct task *task);

/* Describes `tokens` of a shared task as one row, for planning only. */
struct advance submission_sample(const struct batch *batch, const struct cache *cache,
                                 struct task *task, int32_t tokens);

void submission_clear(struct submission *submission);

/* The latest launch, if the row's next token follows it; or NULL. */
const struct launch *submission_neighbour(const struct submission *submission,
                                          const struct row *row);

/* Adds to that launch if `joins`, and else begins another. Returns false if there is no room. */
bool submission_add(struct submission *submission, struct row *row, int32_t tokens, bool joins);

/* Plans and queues every launch, and then the event. Fails only if the event will never come. */
recurd_status submission_submit(struct submission *submission, const struct cache *cache);

#endif
