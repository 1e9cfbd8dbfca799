#include "server/scheduler.h"

#include "cache/transfer.h"
#include "protocol/size.h"
#include "server/request.h"

enum {
    STEP_TOKENS = 16, /* a longer row is a prefill */
    CHUNK_TOKENS = 64 /* slices end where the chunked kernels' chunks do */
};

/*
 * After a small batch the loop stays awake for a moment, since a decode stream's next step is about
 * to arrive and waking costs more than its kernel. That pays only with a core to spare.
 */
enum {
    STAY_AWAKE_NS = 300000,
    SPARE_CORE_FROM = 4
};

/* A buffer takes the budget over `divisor`, up to `most_bytes`. */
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

/*
 * A launch's work is bounded, since a decode step may have to wait for it. The unit is one element
 * of a state taking in one token, and the bound is for each processor: about half a millisecond on
 * a multiprocessor, with or without tensor cores, and a millisecond or two on a CPU thread.
 */
static int64_t work_bound(const struct device_info *device, const struct task *task)
{
    const bool tensor_cores =
        task->call.output.dtype != RECURD_F32 && task->choice.kernel != ADVANCE_KERNEL_RECURRENT;
    const int shift = device->kind == DEVICE_CPU ? 23 : tensor_cores ? 26 : 24;
    return (int64_t)device->processors << shift;
}

static int32_t batch_tokens(const struct lane *lane, const struct task *task)
{
    const struct tensor state = op_state(&task->call.shape);
    const size_t by_work =
        (size_t)work_bound(lane->scheduler->device, task) / tensor_elements(&state);
    const size_t tokens = size_min(by_work > CHUNK_TOKENS ? by_work : CHUNK_TOKENS,
                                   (size_t)batch_capacity(&lane->batch, task));
    return (int32_t)(tokens > CHUNK_TOKENS ? tokens - tokens % CHUNK_TOKENS : tokens);
}

/* Slices of equal length, so that the last is not too short for context parallelism. */
static int32_t next_slice(int32_t left, int32_t most)
{
    if (left <= most)
        return left;
    const size_t slices = ((size_t)left + (size_t)most - 1) / (size_t)most;
    const size_t even = size_round_up(((size_t)left + slices - 1) / slices, CHUNK_TOKENS);
    return (int32_t)size_min(even, (size_t)most);
}

static bool is_forced(const struct task *task)
{
    return task->choice.kernel != ADVANCE_KERNEL_AUTO || task->choice.split == ADVANCE_SPLIT_ON;
}

/* A forced chunked kernel or split may need the larger workspace. */
static enum lane_kind lane_for(const struct scheduler *scheduler, const struct task *task,
                               int32_t tokens)
{
    const bool chunked = task->choice.kernel == ADVANCE_KERNEL_PORTABLE ||
                         task->choice.kernel == ADVANCE_KERNEL_HOPPER ||
                         task->choice.split == ADVANCE_SPLIT_ON;
    const bool step = !chunked && tokens <= STEP_TOKENS &&
                      tokens <= batch_capacity(&scheduler->lanes[LANE_STEPS].batch, task);
    return step ? LANE_STEPS : LANE_PREFILLS;
}

recurd_status scheduler_check(const struct scheduler *scheduler, const struct task *task,
                              int32_t longest, struct error *error)
{
    const struct lane *lane = &scheduler->lanes[lane_for(scheduler, task, longest)];
    const int32_t most = batch_tokens(lane, task);
    if (most == 0)
        return error_set(error, RECURD_TOO_LARGE,
                         "one token does not fit the staging buffer of %s; raise --device-memory",
                         size_text(lane->batch.staging_bytes).text);
    if (!is_forced(task) || longest == 0)
        return RECURD_OK;
    return batch_check_choice(&lane->batch, scheduler->cache, task, next_slice(longest, most),
                              error);
}

void scheduler_add(struct scheduler *scheduler, struct row *row)
{
    struct lane *lane = &scheduler->lanes[lane_for(scheduler, row->task, row->tokens)];
    row->ticket = sequence_take_ticket(row->sequence, row->task->layer);
    TAILQ_INSERT_TAIL(&lane->waiting, row, link);
}

static void end_row(struct scheduler *scheduler, struct row *row, const struct error *failure)
{
    struct sequence *sequence = row->sequence;
    const int32_t layer = row->task->layer;
    sequence->layers[layer].changes++;
    row->task->row_ended(row, failure);
    cache_return_ticket(scheduler->cache, sequence, layer);
}

/* Later rows must not build on a state that is wrong, or that lacks some of this row's tokens. */
static void poison_row(struct scheduler *scheduler, struct row *row, const struct error *cause)
{
    sequence_set_poisoned(row->sequence, row->task->layer, true);
    end_row(scheduler, row, cause);
}

static void end_slice(struct lane *lane, const struct slice *slice)
{
    struct scheduler *scheduler = lane->scheduler;
    struct row *row = slice->row;
    row->done += slice->tokens;
    row->sequence->layers[row->task->layer].position += slice->tokens;
    if (slice->tokens > row->task->kernel_tokens) {
        row->task->kernel = advance_plan_name(&lane->batch.plan);
        row->task->kernel_tokens = slice->tokens;
    }

    struct error failure;
    if (slice->state_non_finite) {
        error_set(&failure, RECURD_POISONED,
                  "the state turned non-finite; are the keys normalised? Set the state, or delete "
                  "the sequence");
        poison_row(scheduler, row, &failure);
    } else if (row->done < row->tokens) {
        TAILQ_INSERT_TAIL(&lane->waiting, row, link);
    } else if (row->output_non_finite) {
        error_set(&failure, RECURD_NON_FINITE,
                  "an output overflowed its type; the state is finite, and took every token");
        end_row(scheduler, row, &failure);
    } else {
        end_row(scheduler, row, NULL);
    }
}

static void end_batch(void *context)
{
    struct lane *lane = context;
    struct scheduler *scheduler = lane->scheduler;
    const struct batch *batch = &lane->batch;
    if (batch->error.status == RECURD_OK) {
        scheduler->launches++;
        scheduler->launched_rows += batch->slice_count;
        scheduler->tokens += batch->tokens;
    }
    for (int32_t i = 0; i < batch->slice_count; i++) {
        if (batch->error.status)
            poison_row(scheduler, batch->slices[i].row, &batch->error);
        else
            end_slice(lane, &batch->slices[i]);
    }
    lane->busy = false;
}

static void run_on_worker(void *context)
{
    struct batch *batch = &((struct lane *)context)->batch;
    batch->error.status =
        transfer_await(batch->stream, batch->event, batch_launch(batch), &batch->error);
    if (batch->error.status == RECURD_OK)
        batch_unpack(batch);
}

static void on_poll(uv_idle_t *poller)
{
    struct lane *lane = poller->data;
    struct batch *batch = &lane->batch;
    if (!lane->busy || worker_is_busy(&lane->worker)) {
        if (uv_hrtime() >= lane->awake_until_ns)
            uv_idle_stop(poller);
        return;
    }
    struct error later;
    bool done = false;
    if (device_event_poll(batch->event, &done, batch->error.status ? &later : &batch->error))
        done = true;
    if (!done)
        return;
    if (batch->error.status == RECURD_OK)
        batch_unpack(batch);
    end_batch(lane);
    lane->awake_until_ns = uv_hrtime() + lane->scheduler->stay_awake_ns;
}

static void run_on_loop(struct lane *lane)
{
    struct batch *batch = &lane->batch;
    struct error later;
    struct error *report = batch_launch(batch) ? &later : &batch->error;
    if (device_event_record(batch->event, batch->stream, report)) {
        end_batch(lane);
        return;
    }
    uv_idle_start(&lane->poller, on_poll);
    on_poll(&lane->poller);
}

/* Ends a row in its turn that needs no launch. */
static bool end_unlaunched(struct lane *lane, struct row *row)
{
    const bool poisoned = row->sequence->layers[row->task->layer].poisoned;
    if (!poisoned && row->tokens > 0)
        return false;
    struct error failure;
    error_set(&failure, RECURD_POISONED, "an earlier request poisoned the state");
    TAILQ_REMOVE(&lane->waiting, row, link);
    end_row(lane->scheduler, row, poisoned ? &failure : NULL);
    return true;
}

/* Only the oldest row is cut, so where a row is cut depends on its own length alone. */
static bool form_batch(struct lane *lane)
{
    struct batch *batch = &lane->batch;
    bool ended = false;
    int32_t most = 0;
    batch_clear(batch);
    for (struct row *row = TAILQ_FIRST(&lane->waiting), *next; row; row = next) {
        next = TAILQ_NEXT(row, link);
        if (!sequence_is_serving(row->sequence, row->task->layer, row->ticket))
            continue;
        const int32_t left = row->tokens - row->done;
        if (end_unlaunched(lane, row)) {
            ended = true;
        } else if (batch->slice_count == 0) {
            most = batch_tokens(lane, row->task);
            batch_add(batch, row, next_slice(left, most));
        } else if (left <= most - batch->tokens &&
                   batch_can_merge(batch->slices[0].row->task, row->task)) {
            batch_add(batch, row, left);
        }
        if (batch->slice_count == BATCH_MAX_SLICES || (most > 0 && batch->tokens == most))
            break;
    }
    return ended;
}

static bool pump_lane(struct lane *lane)
{
    struct batch *batch = &lane->batch;
    const bool ended = form_batch(lane);
    if (batch->slice_count == 0)
        return ended;

    const recurd_status planned = batch_plan(batch, lane->scheduler->cache);
    for (int32_t i = 0; i < batch->slice_count; i++)
        TAILQ_REMOVE(&lane->waiting, batch->slices[i].row, link);
    lane->busy = true;
    if (planned != RECURD_OK)
        end_batch(lane);
    else if (batch->layout.end <= REQUEST_SMALL_BYTES)
        run_on_loop(lane);
    else
        worker_run(&lane->worker, run_on_worker, end_batch, lane);
    return ended || !lane->busy;
}

bool scheduler_pump(struct scheduler *scheduler)
{
    bool ended = false;
    for (size_t i = 0; i < LANE_COUNT; i++)
        if (!scheduler->lanes[i].busy)
            ended |= pump_lane(&scheduler->lanes[i]);
    return ended;
}

static size_t take_share(struct share share, size_t budget_bytes)
{
    return size_round_up(size_min(budget_bytes / share.divisor, share.most_bytes), 4096);
}

recurd_status scheduler_init(struct scheduler *scheduler, uv_loop_t *loop, struct device *device,
                             struct cache *cache, size_t budget_bytes, struct error *error)
{
    *scheduler = (struct scheduler){.device = device_describe(device), .cache = cache};
    const bool gpu = scheduler->device->kind != DEVICE_CPU;
    scheduler->stay_awake_ns =
        gpu && uv_available_parallelism() >= SPARE_CORE_FROM ? STAY_AWAKE_NS : 0;
    for (size_t i = 0; i < LANE_COUNT; i++) {
        struct lane *lane = &scheduler->lanes[i];
        lane->scheduler = scheduler;
        TAILQ_INIT(&lane->waiting);
        uv_idle_init(loop, &lane->poller);
        lane->poller.data = lane;
        if (batch_init(&lane->batch, device, take_share(shares[i].staging, budget_bytes),
                       gpu ? take_share(shares[i].workspace, budget_bytes) : 0, error) ||
            worker_start(&lane->worker, loop, error))
            return error->status;
    }
    return RECURD_OK;
}

void scheduler_destroy(struct scheduler *scheduler)
{
    for (size_t i = 0; i < LANE_COUNT; i++) {
        worker_stop(&scheduler->lanes[i].worker);
        batch_destroy(&scheduler->lanes[i].batch);
    }
}

size_t scheduler_device_bytes(const struct scheduler *scheduler)
{
    size_t bytes = 0;
    for (size_t i = 0; i < LANE_COUNT; i++)
        bytes +=
            scheduler->lanes[i].batch.staging_bytes + scheduler->lanes[i].batch.workspace_bytes;
    return bytes;
}
