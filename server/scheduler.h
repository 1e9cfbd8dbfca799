/*
 * Turns accepted rows into launches.
 *
 * Short rows and long rows have a lane each, with its own stream and buffers, so that a decode step
 * never queues behind a prefill's copies. A lane runs one batch at a time; rows that arrive
 * meanwhile are merged into the next. A long row runs in slices, and goes to the back between them.
 */
#ifndef SERVER_SCHEDULER_H
#define SERVER_SCHEDULER_H

#include "server/batch.h"
#include "server/worker.h"

enum lane_kind {
    LANE_STEPS,
    LANE_PREFILLS,
    LANE_COUNT
};

struct lane {
    struct scheduler *scheduler;
    TAILQ_HEAD(, row) waiting;
    struct batch batch;
    bool busy;
    uint64_t awake_until_ns;
    uv_idle_t poller;     /* awaits a small batch, which the loop packs and launches itself */
    struct worker worker; /* runs a large one */
};

struct scheduler {
    const struct device_info *device;
    struct cache *cache;
    struct lane lanes[LANE_COUNT];
    uint64_t stay_awake_ns;
    int64_t launches;
    int64_t launched_rows;
    int64_t tokens;
};

/* Takes a share of the budget for buffers. The scheduler must be destroyed even if this fails. */
recurd_status scheduler_init(struct scheduler *scheduler, uv_loop_t *loop, struct device *device,
                             struct cache *cache, size_t budget_bytes, struct error *error);
void scheduler_destroy(struct scheduler *scheduler);
size_t scheduler_device_bytes(const struct scheduler *scheduler);

/* Whether a task whose longest row has this many tokens can run. */
recurd_status scheduler_check(const struct scheduler *scheduler, const struct task *task,
                              int32_t longest, struct error *error);

/* Queues a row whose change has been promised, and takes its ticket. */
void scheduler_add(struct scheduler *scheduler, struct row *row);

/* Starts a batch on each idle lane. Returns whether any row ended. */
bool scheduler_pump(struct scheduler *scheduler);

#endif
