/*
 * Turns accepted rows into launches. Short rows and long rows have a lane each, with its own stream
 * and buffers, so that a decode step never queues behind a prefill's copies.
 *
 * A task that could never run, for lack of staging room or because a forced kernel cannot take it,
 * fails scheduler_check() before it is accepted. Loop thread only.
 */
#ifndef SERVER_SCHED_SCHEDULER_H
#define SERVER_SCHED_SCHEDULER_H

#include "server/sched/lane.h"

enum {
    SCHEDULER_LAUNCH_WORK = 1 << 16
};

struct scheduler {
    struct lane lanes[LANE_COUNT];
    bool may_spin; /* the device is a GPU, and the host has a core to spare */
    struct launch_counts launched;
};

/* Takes a share of the budget for buffers. The scheduler must be destroyed even if this fails. */
recurd_status scheduler_init(struct scheduler *scheduler, uv_loop_t *loop, struct device *device,
                             struct cache *cache, size_t budget_bytes, struct error *error);
void scheduler_destroy(struct scheduler *scheduler);
size_t scheduler_device_bytes(const struct scheduler *scheduler);

/* Checks that a task can run, and notes how many of its tokens a launch may take. */
recurd_status scheduler_check(const struct scheduler *scheduler, struct task *task,
                              struct error *error);

/* The work of a task that can run, in SCHEDULER_LAUNCH_WORK for each full launch, and its lane. */
int64_t scheduler_weigh(const struct task *task, size_t rows, enum lane_kind *lane);

/* Queues a row whose change has been promised, and takes its ticket; or shared padding. */
void scheduler_add(struct scheduler *scheduler, struct row *row);

/* Starts what each lane has room for. Returns whether any row ended. */
bool scheduler_pump(struct scheduler *scheduler);

#endif
