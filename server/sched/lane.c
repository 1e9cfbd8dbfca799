#include "server/sched/lane.h"

#include "cache/cache.h"
#include "protocol/base/clock.h"
#include "protocol/base/dtype.h"
#include "protocol/base/size.h"
#include "protocol/ops/cut.h"

/*
 * After a step the loop stays awake for a moment, since a decode stream's next step is about to
 * arrive and waking costs more than its kernel.
 */
enum {
    STAY_AWAKE_NS = 300000,
    SUBMISSION_WAIT_MS = 60000
};

_Static_assert((int)CUT_CHUNK_TOKENS == (int)ADVANCE_CHUNK_TOKENS,
               "cuts must fall where the kernels' chunks end");

recurd_status lane_init(struct lane *lane, uv_loop_t *loop, struct device *device,
                        size_t staging_bytes, size_t workspace_bytes, struct error *error)
{
    TAILQ_INIT(&lane->waiting);
    uv_idle_init(loop, &lane->poller);
    lane->poller.data = lane;
    if (batch_init(&lane->batch, device, staging_bytes, workspace_bytes, error))
        return error->status;
    for (size_t i = 0; i < MAX_SUBMISSIONS; i++)
        if (submission_init(&lane->submissions[i], &lane->batch, i, error))
            return error->status;
    return worker_start(&lane->worker, loop, error);
}

void lane_destroy(struct lane *lane)
{
    worker_stop(&lane->worker);
    for (size_t i = 0; i < MAX_SUBMISSIONS; i++)
        device_event_destroy(lane->submissions[i].event);
    batch_destroy(&lane->batch);
}

/*
 * A launch's work is bounded, since a decode step may have to wait for it. The unit is one element
 * of a state taking in one token, and the bound is for each processor: about half a millisecond on
 * a multiprocessor, and a millisecond or two on a CPU thread.
 */
static int64_t work_bound(const struct lane *lane, enum advance_kernel kernel)
{
    const int log2_bound = kernel == ADVANCE_KERNEL_HOPPER     ? 27
                           : kernel == ADVANCE_KERNEL_PORTABLE ? 26
                                                               : 23;
    return (int64_t)device_describe(lane->batch.device)->processors << log2_bound;
}

/* A GPU convolves a prefill into the workspace. Half of that is left for a split. */
static size_t convolution_capacity(const struct lane *lane, const struct task *task)
{
    const size_t token_bytes =
        (size_t)task->call.shape.conv_channels * dtype_bytes(task->call.output.dtype);
    if (token_bytes == 0 || lane->batch.workspace_bytes == 0 || lane->kind == LANE_STEPS)
        return INT32_MAX;
    return lane->batch.workspace_bytes / 2 / token_bytes;
}

int32_t lane_launch_tokens(const struct lane *lane, const struct task *task,
                           enum advance_kernel kernel)
{
    const int32_t staged =
        task->shared ? submission_capacity(&lane->batch, task) : batch_capacity(&lane->batch, task);
    const size_t by_room = size_min((size_t)staged, convolution_capacity(lane, task));
    const struct tensor state = op_state(&task->call.shape);
    const size_t least = task->choice.deterministic ? CUT_DETERMINISTIC_TOKENS : CUT_CHUNK_TOKENS;
    const size_t by_work = (size_t)work_bound(lane, kernel) / tensor_elements(&state) /
                           (size_t)task->call.options.householders;
    const size_t tokens = size_min(by_work > least ? by_work : least, by_room);
    return (int32_t)(tokens > CUT_CHUNK_TOKENS ? tokens - tokens % CUT_CHUNK_TOKENS : tokens);
}

static void finish_row(struct lane *lane, struct row *row, const struct error *failure)
{
    struct sequence *sequence = row->sequence;
    const int32_t layer = row->task->layer;
    row->task->row_ended(row, failure);
    if (sequence)
        cache_return_ticket(lane->cache, sequence, layer);
}

static void end_row(struct lane *lane, struct row *row, const struct error *failure)
{
    if (row->sequence)
        row->sequence->layers[row->task->layer].changes++;
    finish_row(lane, row, failure);
}

/* Later rows must not build on a state that is wrong, or that lacks some of this row's tokens. */
static void poison_row(struct lane *lane, struct row *row, const struct error *cause)
{
    if (row->sequence)
        sequence_set_fault(row->sequence, row->task->layer, RECURD_POISONED);
    end_row(lane, row, cause);
}

/* The row's state could not be brought to the device. Unless the row has begun, nothing changed. */
static void halt_row(struct lane *lane, struct row *row, const struct error *cause)
{
    if (row->done > 0) {
        poison_row(lane, row, cause);
        return;
    }
    sequence_withdraw_change(lane->cache, row->sequence, row->task->layer, &row->change);
    finish_row(lane, row, cause);
}

static void end_slice(struct lane *lane, const struct slice *slice, const struct advance_plan *plan)
{
    struct row *row = slice->row;
    row->done += slice->tokens;
    if (row->sequence) {
        if (row->task->draft)
            sequence_touch(lane->cache, row->sequence);
        else
            cache_note_advance(lane->cache, row->sequence, row->task->layer, slice->tokens);
        lane->launched->rows++;
        lane->launched->tokens += slice->tokens;
    }
    if (slice->tokens > row->task->kernel_tokens) {
        row->task->kernel = advance_plan_name(plan);
        row->task->kernel_tokens = slice->tokens;
    }

    struct error failure;
    if (slice->state_non_finite) {
        error_set(&failure, RECURD_POISONED,
                  "the state turned non-finite; are the keys normalised? Set the state, or delete "
                  "the sequence");
        poison_row(lane, row, &failure);
    } else if (row->done < row->tokens) {
        TAILQ_INSERT_TAIL(&lane->waiting, row, link);
    } else if (row->output_non_finite) {
        error_set(&failure, RECURD_NON_FINITE,
                  "an output overflowed its type; the state is finite, and took every token");
        end_row(lane, row, &failure);
    } else {
        end_row(lane, row, NULL);
    }
}

static void count_launch(struct lane *lane, const struct slice *slices, int32_t count,
                         int64_t started_ns)
{
    int64_t tokens = 0;
    for (int32_t i = 0; i < count; i++) {
        int64_t *first_ns = slices[i].row->task->started_ns;
        if (first_ns && *first_ns == 0)
            *first_ns = started_ns;
        tokens += slices[i].tokens;
    }
    histogram_add(&lane->launch_rows, count, 1);
    histogram_add(&lane->launch_tokens, tokens, 1);
}

static void end_launch(struct lane *lane, const struct slice *slices, int32_t count,
                       const struct advance_plan *plan, const struct error *result)
{
    lane->launched->launches += result->status == RECURD_OK;
    for (int32_t i = 0; i < count; i++) {
        if (result->status)
            poison_row(lane, slices[i].row, result);
        else
            end_slice(lane, &slices[i], plan);
    }
}

static void end_batch(void *context)
{
    struct lane *lane = context;
    const struct batch *batch = &lane->batch;
    if (batch->error.status == RECURD_OK) {
        count_launch(lane, batch->slices, batch->slice_count, batch->started_ns);
        histogram_add_time(&lane->kernel_time, batch->kernel_ns);
        histogram_add_time(&lane->transfer_time, batch->transfer_ns);
    }
    end_launch(lane, batch->slices, batch->slice_count, &batch->plan, &batch->error);
    lane->busy = false;
}

static void end_submission(struct lane *lane, const struct submission *submission)
{
    /* A submission runs from when it was queued, or from when the one before it ended. */
    const int64_t started_ns =
        submission->queued_ns > lane->completed_ns ? submission->queued_ns : lane->completed_ns;
    lane->completed_ns = clock_now_ns();
    histogram_add_time(&lane->kernel_time, lane->completed_ns - started_ns);
    for (int32_t i = 0; i < submission->launch_count; i++) {
        const struct launch *launch = &submission->launches[i];
        count_launch(lane, launch->slices, launch->slice_count, started_ns);
        for (int32_t row = 0; row < launch->slice_count; row++)
            launch->slices[row].state_non_finite = launch->non_finite[row] != 0;
        end_launch(lane, launch->slices, launch->slice_count, &launch->plan,
                   submission->error.status ? &submission->error : &launch->error);
    }
}

static void complete_oldest(void *context)
{
    struct lane *lane = context;
    end_submission(lane, &lane->submissions[lane->oldest_submission]);
    lane->oldest_submission = (lane->oldest_submission + 1) % MAX_SUBMISSIONS;
    lane->in_flight_submissions--;
}

static void await_oldest(void *context)
{
    struct lane *lane = context;
    struct submission *submission = &lane->submissions[lane->oldest_submission];
    do
        submission->error.status =
            device_event_wait(submission->event, SUBMISSION_WAIT_MS, &submission->error);
    while (submission->error.status == RECURD_TIMEOUT);
}

static void run_on_worker(void *context)
{
    struct batch *batch = &((struct lane *)context)->batch;
    batch->error.status =
        transfer_await(batch->stream, batch->event, batch_launch(batch), &batch->error);
    if (batch->error.status == RECURD_OK)
        batch_unpack(batch);
}

/* `result` keeps its first failure. */
static bool is_over(struct device_event *event, struct error *result)
{
    struct error later;
    bool done = false;
    return device_event_poll(event, &done, result->status ? &later : result) || done;
}

/* A step is over too soon to be worth a worker's wake-up. */
static bool polls_submissions(const struct lane *lane)
{
    return lane->may_spin || lane->kind == LANE_STEPS;
}

static void on_poll(uv_idle_t *poller)
{
    struct lane *lane = poller->data;
    struct batch *batch = &lane->batch;
    struct submission *submission = &lane->submissions[lane->oldest_submission];
    if (lane->busy && !worker_is_busy(&lane->worker)) {
        if (!is_over(batch->event, &batch->error))
            return;
        if (batch->error.status == RECURD_OK)
            batch_unpack(batch);
        end_batch(lane);
    } else if (lane->in_flight_submissions > 0 && polls_submissions(lane)) {
        if (!is_over(submission->event, &submission->error))
            return;
        complete_oldest(lane);
    } else {
        if (uv_hrtime() >= lane->awake_until_ns)
            uv_idle_stop(poller);
        return;
    }
    if (lane->may_spin)
        lane->awake_until_ns = uv_hrtime() + STAY_AWAKE_NS;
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

/* Whether a row can be launched now. A row that needs no launch, or can have none, ends. */
static bool is_due(struct lane *lane, struct row *row, bool *ended)
{
    struct sequence *sequence = row->sequence;
    const int32_t layer = row->task->layer;
    if (sequence && !sequence_is_serving(sequence, layer, row->ticket))
        return false;
    struct error failure;
    recurd_status status = RECURD_OK;
    const bool poisoned = sequence && sequence->layers[layer].fault && !sequence->halt;
    if (poisoned)
        status = error_set(&failure, RECURD_POISONED, "an earlier request poisoned the state");
    else if (sequence && (row->tokens > 0 || sequence->halt))
        status = cache_ready_slot(lane->cache, sequence, layer, &failure);
    if (status == CACHE_WAIT || (status == RECURD_OK && row->tokens > 0))
        return status == RECURD_OK;
    TAILQ_REMOVE(&lane->waiting, row, link);
    if (status && !poisoned)
        halt_row(lane, row, &failure);
    else
        end_row(lane, row, status ? &failure : NULL);
    *ended = true;
    return false;
}

/* Up to its end, or to a declared checkpoint. */
static int32_t tokens_ahead(const struct row *row)
{
    const int32_t left = row->tokens - row->done;
    return row->sequence && !row->task->draft ? cache_cut(row->sequence, row->task->layer, left)
                                              : left;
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
        if (!is_due(lane, row, &ended))
            continue;
        const int32_t left = tokens_ahead(row);
        if (batch->slice_count == 0) {
            if (row->task->shared)
                break;
            most = row->task->launch_tokens[lane->kind];
            batch_add(batch, row, cut_next(left, most));
        } else if (left <= most - batch->tokens &&
                   batch_can_merge(batch->slices[0].row->task, row->task)) {
            batch_add(batch, row, left);
        }
        if (batch->slice_count == BATCH_MAX_SLICES || (most > 0 && batch->tokens == most))
            break;
    }
    return ended;
}

static bool pump_batch(struct lane *lane)
{
    struct batch *batch = &lane->batch;
    const bool ended = form_batch(lane);
    if (batch->slice_count == 0)
        return ended;

    const recurd_status planned = batch_plan(batch, lane->cache);
    for (int32_t i = 0; i < batch->slice_count; i++)
        TAILQ_REMOVE(&lane->waiting, batch->slices[i].row, link);
    lane->busy = true;
    if (planned != RECURD_OK)
        end_batch(lane);
    else if (batch->layout.end <= LOOP_MAX_BYTES)
        run_on_loop(lane);
    else
        worker_run(&lane->worker, run_on_worker, end_batch, lane);
    return ended || !lane->busy;
}

/* A submission takes about one launch's work, which bounds the wait of the next request. */
static bool form_submission(struct lane *lane, struct submission *submission)
{
    bool ended = false;
    double load = 0;
    submission_clear(submission);
    for (struct row *row = TAILQ_FIRST(&lane->waiting), *next; row; row = next) {
        next = TAILQ_NEXT(row, link);
        if (!is_due(lane, row, &ended))
            continue;
        if (!row->task->shared)
            break;
        const int32_t most = row->task->launch_tokens[lane->kind];
        const int32_t tokens = cut_next(tokens_ahead(row), most);
        const struct launch *neighbour = submission_neighbour(submission, row);
        const bool joins = neighbour && tokens <= most - neighbour->tokens;
        load += (double)tokens / most;
        if ((!joins && load > 1 && submission->launch_count > 0) ||
            !submission_add(submission, row, tokens, joins))
            break;
        TAILQ_REMOVE(&lane->waiting, row, link);
    }
    return ended;
}

static bool pump_submissions(struct lane *lane)
{
    bool ended = false;
    while (lane->in_flight_submissions < MAX_SUBMISSIONS) {
        struct submission *submission =
            &lane->submissions[(lane->oldest_submission + lane->in_flight_submissions) %
                               MAX_SUBMISSIONS];
        ended |= form_submission(lane, submission);
        if (submission->launch_count == 0)
            break;
        submission->queued_ns = clock_now_ns();
        if (submission_submit(submission, lane->cache) == RECURD_OK) {
            lane->in_flight_submissions++;
        } else {
            end_submission(lane, submission);
            ended = true;
        }
    }
    if (lane->in_flight_submissions > 0 && polls_submissions(lane))
        uv_idle_start(&lane->poller, on_poll);
    else if (lane->in_flight_submissions > 0 && !worker_is_busy(&lane->worker))
        worker_run(&lane->worker, await_oldest, complete_oldest, lane);
    return ended;
}

bool lane_pump(struct lane *lane)
{
    if (lane->busy)
        return false;
    if (lane->owes_trim && lane->in_flight_submissions == 0) {
        batch_trim(&lane->batch);
        lane->owes_trim = false;
    }
    const bool ended = pump_submissions(lane);
    return (lane->in_flight_submissions == 0 && pump_batch(lane)) || ended;
}
