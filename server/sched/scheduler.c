#include "server/sched/scheduler.h"

#include "protocol/base/limits.h"
#include "protocol/base/size.h"
#include "protocol/ops/cut.h"

enum {
    STEP_TOKENS = 16, /* a longer row is a prefill */
    STATE_TOKENS = 8, /* reading and writing a row's state costs about as much as these */
    SPARE_CORE_FROM = 4
};

/* A lane's buffer takes 1 / `divisor` of the device budget, up to `most_bytes`. */
struct share {
    size_t divisor;
    size_t most_bytes;
};

static const struct {
    struct share staging;
    struct share workspace; /* on a GPU */
} shares[LANE_COUNT] = {
    [LANE_STEPS] = {{32, 16 << 20}, {256, 2 << 20}},
    [LANE_PREFILLS] = {{8, 128 << 20}, {8, 64 << 20}},
};

static bool restricts_planner(const struct task *task)
{
    return task->choice.kernel != ADVANCE_KERNEL_AUTO || task->choice.split == ADVANCE_SPLIT_ON ||
           task->choice.deterministic;
}

/* A forced chunked kernel or split may need the larger workspace. */
static enum lane_kind lane_for(const struct task *task, int32_t tokens)
{
    if (tokens == 0)
        return LANE_STEPS;
    const bool chunked = task->choice.kernel == ADVANCE_KERNEL_PORTABLE ||
                         task->choice.kernel == ADVANCE_KERNEL_HOPPER ||
                         task->choice.split == ADVANCE_SPLIT_ON;
    const bool step =
        !chunked && tokens <= STEP_TOKENS && tokens <= task->launch_tokens[LANE_STEPS];
    return step ? LANE_STEPS : LANE_PREFILLS;
}

/* Plans `tokens` of a task as if they were a launch of their own. */
static recurd_status plan_alone(const struct lane *lane, struct task *task, int32_t tokens,
                                struct advance_choice choice, struct advance_plan *plan,
                                struct error *error)
{
    const struct advance advance = task->shared
                                       ? submission_sample(&lane->batch, lane->cache, task, tokens)
                                       : batch_sample(&lane->batch, lane->cache, task, tokens);
    return batch_plan_advance(&lane->batch, &advance, choice, plan, error);
}

/*
 * Asks the planner which kernel the task's longest row gets, since that bounds a launch's work. One
 * chunk is long enough for any kernel. A task that cannot be planned gets the lowest bound.
 */
static enum advance_kernel find_kernel(const struct lane *lane, struct task *task)
{
    struct advance_plan plan;
    struct error reported_later;
    struct advance_choice unsplit = task->choice;
    unsplit.split = ADVANCE_SPLIT_OFF;
    const int32_t tokens = task->longest < CUT_CHUNK_TOKENS ? task->longest : CUT_CHUNK_TOKENS;
    return plan_alone(lane, task, tokens, unsplit, &plan, &reported_later) ? ADVANCE_KERNEL_AUTO
                                                                           : plan.kernel;
}

/* Returns the lane of the longest row. Steps are not planned: a chunked kernel gains them little.
 */
static const struct lane *bound_launches(const struct scheduler *scheduler, struct task *task)
{
    const struct lane *steps = &scheduler->lanes[LANE_STEPS];
    const struct lane *prefills = &scheduler->lanes[LANE_PREFILLS];
    task->launch_tokens[LANE_STEPS] = lane_launch_tokens(steps, task, ADVANCE_KERNEL_AUTO);
    if (lane_for(task, task->longest) == LANE_STEPS)
        return steps;
    task->launch_tokens[LANE_PREFILLS] =
        lane_launch_tokens(prefills, task, find_kernel(prefills, task));
    return prefills;
}

recurd_status scheduler_check(const struct scheduler *scheduler, struct task *task,
                              struct error *error)
{
    const struct lane *lane = bound_launches(scheduler, task);
    const int32_t most = task->launch_tokens[lane->kind];
    if (most == 0)
        return error_set(error, RECURD_TOO_LARGE,
                         "one token does not fit the staging buffer of %s; raise --device-memory",
                         size_text(lane->batch.staging_bytes).text);
    if (task->draft && task->longest > most && most < LIMIT_DRAFT_TOKENS)
        return error_set(error, RECURD_TOO_LARGE,
                         "a draft cannot be cut, and the staging buffer holds %d tokens; raise "
                         "--device-memory",
                         most);
    if (task->choice.deterministic && task->longest > most && most < CUT_DETERMINISTIC_TOKENS)
        return error_set(error, RECURD_TOO_LARGE,
                         "a deterministic model's chunk is cut into slices of at least %d tokens, "
                         "but the staging buffer holds %d; raise --device-memory",
                         CUT_DETERMINISTIC_TOKENS, most);
    if (!restricts_planner(task) || task->longest == 0)
        return RECURD_OK;
    struct advance_plan plan;
    return plan_alone(lane, task, cut_next(task->longest, most), task->choice, &plan, error);
}

int64_t scheduler_weigh(const struct task *task, size_t rows, enum lane_kind *lane)
{
    *lane = lane_for(task, task->longest);
    return (task->call.tokens + STATE_TOKENS * (int64_t)rows) * SCHEDULER_LAUNCH_WORK /
           task->launch_tokens[*lane];
}

/* A shared task's rows stay together, since neighbours make one launch. */
void scheduler_add(struct scheduler *scheduler, struct row *row)
{
    const struct task *task = row->task;
    struct lane *lane =
        &scheduler->lanes[lane_for(task, task->shared ? task->longest : row->tokens)];
    if (row->sequence)
        row->ticket = sequence_take_ticket(row->sequence, task->layer);
    TAILQ_INSERT_TAIL(&lane->waiting, row, link);
}

bool scheduler_pump(struct scheduler *scheduler)
{
    bool ended = false;
    for (size_t i = 0; i < LANE_COUNT; i++)
        ended |= lane_pump(&scheduler->lanes[i]);
    return ended;
}

static size_t take_share(struct share share, size_t budget_bytes)
{
    return size_round_up(size_min(budget_bytes / share.divisor, share.most_bytes), 4096);
}

recurd_status scheduler_init(struct scheduler *scheduler, uv_loop_t *loop, struct device *device,
                             struct cache *cache, size_t budget_bytes, struct error *error)
{
    const bool gpu = device_describe(device)->kind != DEVICE_CPU;
    *scheduler = (struct scheduler){0};
    scheduler->may_spin = gpu && uv_available_parallelism() >= SPARE_CORE_FROM;
    for (size_t i = 0; i < LANE_COUNT; i++) {
        struct lane *lane = &scheduler->lanes[i];
        *lane = (struct lane){(enum lane_kind)i, cache, &scheduler->launched, scheduler->may_spin};
        if (lane_init(lane, loop, device, take_share(shares[i].staging, budget_bytes),
                      gpu ? take_share(shares[i].workspace, budget_bytes) : 0, error))
            return error->status;
    }
    return RECURD_OK;
}

void scheduler_destroy(struct scheduler *scheduler)
{
    for (size_t i = 0; i < LANE_COUNT; i++)
        lane_destroy(&scheduler->lanes[i]);
}

size_t scheduler_device_bytes(const struct scheduler *scheduler)
{
    size_t bytes = 0;
    for (size_t i = 0; i < LANE_COUNT; i++)
        bytes +=
            scheduler->lanes[i].batch.staging_bytes + scheduler->lanes[i].batch.workspace_bytes;
    return bytes;
}
