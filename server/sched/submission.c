#include "server/sched/submission.h"

#include "protocol/base/dtype.h"
#include "protocol/base/size.h"
#include "server/request/buffers.h"

enum {
    ALIGNMENT = 256,
    CONTROL_ALIGNMENT = 16,
    MIN_CONTROL_BYTES = 32 << 10,
    CONTROL_DIVISOR = 64 /* of the staging buffer */
};

/* Offsets from the start of a launch's part of the control area. cu_seqlens comes first. */
struct control_layout {
    size_t slots;
    size_t flags;
    size_t parameters[OP_INPUT_COUNT];
    size_t end;
};

static size_t control_bytes(const struct batch *batch)
{
    const size_t share = size_round_up(batch->staging_bytes / CONTROL_DIVISOR, ALIGNMENT);
    return share > MIN_CONTROL_BYTES ? share : MIN_CONTROL_BYTES;
}

recurd_status submission_init(struct submission *submission, const struct batch *batch,
                              size_t index, struct error *error)
{
    submission->batch = batch;
    submission->control_start = index * control_bytes(batch);
    return device_event_create(batch->device, &submission->event, error);
}

static bool is_in_control(const struct task *task, size_t input)
{
    return task->call.inputs[input].rank > 0 && !task->buffers[input];
}

static bool is_on_host(const struct buffer *buffer)
{
    return buffer && !buffer->memory.on_device;
}

static struct control_layout lay_out_control(const struct task *task, int32_t rows)
{
    const size_t list_bytes =
        size_round_up(((size_t)rows + 1) * sizeof(int32_t), CONTROL_ALIGNMENT);
    struct control_layout layout = {
        .slots = list_bytes, .flags = 2 * list_bytes, .end = 3 * list_bytes};
    for (size_t i = 0; i < OP_INPUT_COUNT; i++) {
        layout.parameters[i] = layout.end;
        if (is_in_control(task, i))
            layout.end +=
                size_round_up(batch_parameter_bytes(&task->call, i, rows), CONTROL_ALIGNMENT);
    }
    return layout;
}

static bool has_tokens(const struct task *task, size_t input)
{
    return task->call.inputs[input].rank > 0 &&
           !(op_parameter_inputs(task->call.shape.kind) & 1U << input);
}

static size_t stride_bytes(const struct task *task, size_t input)
{
    return (size_t)task->call.token_strides[input] * dtype_bytes(task->call.inputs[input].dtype);
}

/* What one token takes in the staging buffer. Strided tensors keep their gaps there. */
static size_t staged_token_bytes(const struct task *task)
{
    size_t bytes = is_on_host(task->output_buffer) ? tensor_row_bytes(&task->call.output) : 0;
    for (size_t i = 0; i < OP_INPUT_COUNT; i++)
        if (has_tokens(task, i) && is_on_host(task->buffers[i]))
            bytes += stride_bytes(task, i);
    return bytes;
}

int32_t submission_capacity(const struct batch *batch, const struct task *task)
{
    const size_t fixed =
        MAX_SUBMISSIONS * control_bytes(batch) + (size_t)(OP_INPUT_COUNT + 1) * ALIGNMENT;
    if (batch->staging_bytes < fixed || lay_out_control(task, 1).end > control_bytes(batch))
        return 0;
    const size_t token_bytes = staged_token_bytes(task);
    return token_bytes > 0 ? (int32_t)((batch->staging_bytes - fixed) / token_bytes) : INT32_MAX;
}

void submission_clear(struct submission *submission)
{
    submission->control_end = submission->control_start;
    submission->slice_count = 0;
    submission->launch_count = 0;
    submission->error.status = RECURD_OK;
}

const struct launch *submission_neighbour(const struct submission *submission,
                                          const struct row *row)
{
    if (submission->launch_count == 0)
        return NULL;
    const struct launch *latest = &submission->launches[submission->launch_count - 1];
    const bool follows =
        latest->task == row->task && latest->first_token + latest->tokens == row->start + row->done;
    const bool skips_parameters = op_call_sequence_bytes(&row->task->call) > 0 &&
                                  row->index != latest->first_row + latest->slice_count;
    return follows && !skips_parameters ? latest : NULL;
}

bool submission_add(struct submission *submission, struct row *row, int32_t tokens, bool joins)
{
    if (submission->slice_count == BATCH_MAX_SLICES ||
        (!joins && submission->launch_count == SUBMISSION_MAX_LAUNCHES))
        return false;
    struct launch *launch = &submission->launches[submission->launch_count - joins];
    if (!joins)
        *launch = (struct launch){.task = row->task,
                                  .slices = &submission->slices[submission->slice_count],
                                  .first_row = row->index,
                                  .first_token = row->start + row->done,
                                  .control_offset = submission->control_end};
    const size_t end =
        launch->control_offset + lay_out_control(row->task, launch->slice_count + 1).end;
    if (end > submission->control_start + control_bytes(submission->batch))
        return false;

    submission->control_end = end;
    submission->launch_count += !joins;
    submission->slices[submission->slice_count++] = (struct slice){row, tokens, false};
    launch->slice_count++;
    launch->tokens += tokens;
    return true;
}

/* The launch's tokens of a tensor, where the caller has them. */
static char *in_buffer(const struct launch *launch, const void *data, size_t token_bytes)
{
    return (char *)data + (size_t)launch->first_token * token_bytes;
}

static char *in_staging(const struct launch *launch, char **staging, size_t token_bytes)
{
    char *place = *staging;
    *staging += size_round_up((size_t)launch->tokens * token_bytes, ALIGNMENT);
    return place;
}

/* `control` is either twin of the staging buffer. The flags always lie in the pinned one. */
static void point(struct launch *launch, const struct batch *batch, char *control)
{
    const struct task *task = launch->task;
    const struct control_layout layout = lay_out_control(task, launch->slice_count);
    struct advance *advance = &launch->advance;
    char *staging = batch->local + MAX_SUBMISSIONS * control_bytes(batch);
    control += launch->control_offset;
    for (size_t i = 0; i < OP_INPUT_COUNT; i++) {
        const struct tensor *input = &task->call.inputs[i];
        const struct buffer *buffer = task->buffers[i];
        const void *data = is_in_control(task, i) ? control + layout.parameters[i] : input->data;
        if (has_tokens(task, i))
            data = launch->staged && is_on_host(buffer)
                       ? in_staging(launch, &staging, stride_bytes(task, i))
                       : in_buffer(launch, data, stride_bytes(task, i));
        else if (buffer && op_call_is_per_sequence(&task->call, i))
            data = tensor_rows(input, launch->first_row, 1).data;
        advance->inputs[i] =
            (struct advance_tensor){data, input->dtype, task->call.token_strides[i]};
    }
    advance_unpack(advance);
    const size_t output_bytes = tensor_row_bytes(&task->call.output);
    advance->output = launch->staged && is_on_host(task->output_buffer)
                          ? in_staging(launch, &staging, output_bytes)
                          : in_buffer(launch, task->output, output_bytes);
    advance->cu_seqlens = (const int32_t *)control;
    advance->states.slots = (const int32_t *)(control + layout.slots);
    advance->non_finite = (int32_t *)(batch->pinned + launch->control_offset + layout.flags);
    launch->non_finite = advance->non_finite;
    batch_apply_draft(advance, task);
}

static void describe(struct launch *launch, const struct batch *batch, const struct cache *cache)
{
    const struct task *task = launch->task;
    launch->advance = (struct advance){
        .shape = task->call.shape,
        .options = task->call.options,
        .states = cache_states(cache, &task->model->layers[task->layer]),
    };
    batch_measure(&launch->advance, launch->slices, launch->slice_count);
    launch->staged = true;
    point(launch, batch, batch->local);
}

struct advance submission_sample(const struct batch *batch, const struct cache *cache,
                                 struct task *task, int32_t tokens)
{
    struct slice slice = {.tokens = tokens};
    struct launch launch = {.task = task, .slices = &slice, .slice_count = 1, .tokens = tokens};
    describe(&launch, batch, cache);
    return launch.advance;
}

/* Returns whether the launch reads the control area's local twin. */
static bool plan(struct launch *launch, const struct batch *batch, const struct cache *cache)
{
    struct advance_choice choice = launch->task->choice;
    struct error *error = &launch->error;
    describe(launch, batch, cache);
    error->status = batch_plan_advance(batch, &launch->advance, choice, &launch->plan, error);
    if (error->status && choice.split == ADVANCE_SPLIT_ON) { /* a remainder may be too short */
        choice.split = ADVANCE_SPLIT_OFF;
        error->status = batch_plan_advance(batch, &launch->advance, choice, &launch->plan, error);
    }
    if (error->status)
        return false;
    const size_t staged_bytes = (size_t)launch->tokens * staged_token_bytes(launch->task);
    launch->staged = !batch_suits_in_place(&launch->plan, staged_bytes);

    /* A copy between two launches idles the GPU, so a small step reads its parameters in place. */
    const struct control_layout layout = lay_out_control(launch->task, launch->slice_count);
    const size_t read_bytes = (layout.end - layout.parameters[0]) * (size_t)launch->slice_count;
    const bool far_to_read = launch->staged || !batch_suits_in_place(&launch->plan, read_bytes);
    const bool copied =
        launch->slice_count > ADVANCE_CARRIED_ROWS || (read_bytes > 0 && far_to_read);
    launch->advance.steered_from_host = !copied;
    point(launch, batch, copied ? batch->local : batch->pinned);
    return copied;
}

static void write_control(const struct launch *launch, char *pinned)
{
    const struct task *task = launch->task;
    const struct control_layout layout = lay_out_control(task, launch->slice_count);
    char *control = pinned + launch->control_offset;
    batch_write_steering(launch->slices, launch->slice_count, (int32_t *)control,
                         (int32_t *)(control + layout.slots), (int32_t *)(control + layout.flags));
    for (size_t i = 0; i < OP_INPUT_COUNT; i++)
        if (is_in_control(task, i))
            batch_write_parameter(launch->slices, launch->slice_count, i,
                                  control + layout.parameters[i]);
}

static recurd_status stage_inputs(struct launch *launch, const struct batch *batch)
{
    char *staging = batch->local + MAX_SUBMISSIONS * control_bytes(batch);
    const struct task *task = launch->task;
    for (size_t i = 0; i < OP_INPUT_COUNT; i++) {
        const struct buffer *buffer = task->buffers[i];
        if (!has_tokens(task, i) || !is_on_host(buffer))
            continue;
        const struct tensor part = tensor_rows(&task->call.inputs[i], 0, launch->tokens);
        if (device_copy(batch->stream, in_staging(launch, &staging, stride_bytes(task, i)),
                        in_buffer(launch, part.data, stride_bytes(task, i)),
                        tensor_span_bytes(&part, task->call.token_strides[i]), &launch->error))
            return launch->error.status;
    }
    return RECURD_OK;
}

static recurd_status queue(struct launch *launch, const struct batch *batch)
{
    const struct task *task = launch->task;
    if ((launch->staged && stage_inputs(launch, batch)) ||
        advance_launch(batch->stream, &launch->advance, &launch->plan,
                       batch->local + batch->staging_bytes, &launch->error))
        return launch->error.status;
    if (!launch->staged || !is_on_host(task->output_buffer))
        return RECURD_OK;
    const size_t token_bytes = tensor_row_bytes(&task->call.output);
    return device_copy(batch->stream, in_buffer(launch, task->output, token_bytes),
                       launch->advance.output, (size_t)launch->tokens * token_bytes,
                       &launch->error);
}

recurd_status submission_submit(struct submission *submission, const struct cache *cache)
{
    const struct batch *batch = submission->batch;
    bool copy_control = false;
    for (int32_t i = 0; i < submission->launch_count; i++) {
        copy_control |= plan(&submission->launches[i], batch, cache);
        write_control(&submission->launches[i], batch->pinned);
    }
    const size_t start = submission->control_start;
    if (copy_control && device_copy(batch->stream, batch->local + start, batch->pinned + start,
                                    submission->control_end - start, &submission->error))
        return submission->error.status;
    for (int32_t i = 0; i < submission->launch_count; i++)
        if (submission->launches[i].error.status == RECURD_OK)
            submission->launches[i].error.status = queue(&submission->launches[i], batch);
    return device_event_record(submission->event, batch->stream, &submission->error);
}
