#include "server/sched/batch.h"

#include "protocol/base/clock.h"
#include "protocol/base/dtype.h"
#include "protocol/base/size.h"

#include <assert.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    ALIGNMENT = 256,
    IN_PLACE_BYTES = 256 << 10 /* up to here, two copies cost more than reading across the bus */
};

recurd_status batch_init(struct batch *batch, struct device *device, size_t staging_bytes,
                         size_t workspace_bytes, struct error *error)
{
    assert(staging_bytes % ALIGNMENT == 0);
    batch->device = device;
    batch->staging_bytes = staging_bytes;
    batch->workspace_bytes = workspace_bytes;
    void *pinned = NULL;
    void *local = NULL;
    const bool failed =
        device_alloc(device, DEVICE_MEMORY_PINNED, staging_bytes, &pinned, error) ||
        device_alloc(device, DEVICE_MEMORY_LOCAL, staging_bytes + workspace_bytes, &local, error) ||
        device_stream_create(device, &batch->stream, error) ||
        device_event_create(device, &batch->event, error) ||
        device_event_create(device, &batch->kernel_events[0], error) ||
        device_event_create(device, &batch->kernel_events[1], error);
    batch->pinned = pinned;
    batch->local = local;
    return failed ? error->status : RECURD_OK;
}

static void drop_pages(char *memory, size_t bytes)
{
    const size_t page_bytes = (size_t)sysconf(_SC_PAGESIZE);
    const size_t skipped = size_round_up((uintptr_t)memory, page_bytes) - (uintptr_t)memory;
    if (bytes > skipped)
        madvise(memory + skipped, (bytes - skipped) / page_bytes * page_bytes, MADV_DONTNEED);
}

void batch_trim(struct batch *batch)
{
    if (device_describe(batch->device)->kind != DEVICE_CPU)
        return;
    drop_pages(batch->pinned, batch->staging_bytes);
    drop_pages(batch->local, batch->staging_bytes);
}

void batch_destroy(struct batch *batch)
{
    device_stream_destroy(batch->stream);
    device_event_destroy(batch->event);
    device_event_destroy(batch->kernel_events[0]);
    device_event_destroy(batch->kernel_events[1]);
    device_free(batch->device, DEVICE_MEMORY_PINNED, batch->pinned);
    device_free(batch->device, DEVICE_MEMORY_LOCAL, batch->local);
}

static size_t place(size_t *end, size_t bytes)
{
    const size_t offset = *end;
    *end += size_round_up(bytes, ALIGNMENT);
    return offset;
}

size_t batch_parameter_bytes(const struct op_call *call, enum op_input input, int32_t rows)
{
    const struct tensor *given = &call->inputs[input];
    return op_call_is_per_sequence(call, input) ? (size_t)rows * tensor_row_bytes(given)
                                                : tensor_bytes(given);
}

void batch_write_parameter(const struct slice *slices, int32_t count, enum op_input input, char *to)
{
    const struct op_call *first = &slices[0].row->task->call;
    if (!op_call_is_per_sequence(first, input)) {
        memcpy(to, first->inputs[input].data, tensor_bytes(&first->inputs[input]));
        return;
    }
    for (int32_t i = 0; i < count; i++) {
        const struct row *row = slices[i].row;
        const struct tensor own = tensor_rows(&row->task->call.inputs[input], row->index, 1);
        to = mempcpy(to, own.data, tensor_bytes(&own));
    }
}

static struct batch_layout lay_out(const struct op_call *call, int32_t rows, int32_t tokens)
{
    const struct op_descriptor *op = op_describe(call->shape.kind);
    struct batch_layout layout = {0};
    place(&layout.end, ((size_t)rows + 1) * sizeof(int32_t));
    layout.slots = place(&layout.end, (size_t)rows * sizeof(int32_t));
    for (size_t i = 0; i < op->tensor_count; i++) {
        const enum op_input role = op->tensors[i].input;
        if (call->inputs[role].rank > 0)
            layout.inputs[role] =
                place(&layout.end, op_is_parameter(&op->tensors[i])
                                       ? batch_parameter_bytes(call, role, rows)
                                       : (size_t)tokens * tensor_row_bytes(&call->inputs[role]));
    }
    layout.flags = place(&layout.end, (size_t)rows * sizeof(int32_t));
    layout.output = place(&layout.end, (size_t)tokens * tensor_row_bytes(&call->output));
    return layout;
}

int32_t batch_capacity(const struct batch *batch, const struct task *task)
{
    const struct op_call *call = &task->call;
    const size_t padding = (size_t)(OP_INPUT_COUNT + 1) * ALIGNMENT;
    const size_t per_sequence = op_call_sequence_bytes(call); /* each has a token at least */
    const size_t fixed =
        lay_out(call, BATCH_MAX_SLICES, 0).end - BATCH_MAX_SLICES * per_sequence + padding;
    const size_t per_token =
        op_call_token_bytes(call) + per_sequence + tensor_row_bytes(&call->output);
    return batch->staging_bytes > fixed ? (int32_t)((batch->staging_bytes - fixed) / per_token) : 0;
}

bool batch_can_merge(const struct task *a, const struct task *b)
{
    if (a == b)
        return true;
    if (a->shared || b->shared || a->model != b->model || a->layer != b->layer ||
        a->draft != b->draft || a->choice.kernel != b->choice.kernel ||
        a->choice.split != b->choice.split ||
        !op_same_options(a->call.shape.kind, &a->call.options, &b->call.options))
        return false;

    const struct op_descriptor *op = op_describe(a->call.shape.kind);
    for (size_t i = 0; i < op->tensor_count; i++) {
        const struct tensor *ours = &a->call.inputs[op->tensors[i].input];
        const struct tensor *theirs = &b->call.inputs[op->tensors[i].input];
        if (ours->rank != theirs->rank || ours->dtype != theirs->dtype ||
            (op_is_parameter(&op->tensors[i]) &&
             !op_call_is_per_sequence(&a->call, op->tensors[i].input) &&
             !tensor_equal(ours, theirs)))
            return false;
    }
    return true;
}

void batch_clear(struct batch *batch)
{
    batch->slice_count = 0;
    batch->tokens = 0;
    batch->error.status = RECURD_OK;
}

void batch_add(struct batch *batch, struct row *row, int32_t tokens)
{
    assert(batch->slice_count < BATCH_MAX_SLICES && tokens > 0);
    batch->slices[batch->slice_count++] = (struct slice){row, tokens, false};
    batch->tokens += tokens;
}

/* Points the advance at a staging buffer. Both buffers are aligned alike, so a plan fits either. */
static void point_at(struct advance *advance, const struct task *task,
                     const struct batch_layout *layout, char *staging)
{
    const struct op_call *call = &task->call;
    advance->shape = call->shape;
    advance->options = call->options;
    for (size_t i = 0; i < OP_INPUT_COUNT; i++) {
        const struct tensor *input = &call->inputs[i];
        if (input->rank > 0)
            advance->inputs[i] = (struct advance_tensor){staging + layout->inputs[i], input->dtype,
                                                         call->token_strides[i]};
    }
    advance_unpack(advance);
    advance->output = staging + layout->output;
    advance->cu_seqlens = (const int32_t *)staging;
    advance->states.slots = (const int32_t *)(staging + layout->slots);
    advance->non_finite = (int32_t *)(staging + layout->flags);
    batch_apply_draft(advance, task);
}

void batch_apply_draft(struct advance *advance, const struct task *task)
{
    if (!task->draft)
        return;
    advance_make_draft(&advance->states);
    advance->non_finite = NULL;
}

static recurd_status plan_within(const struct batch *batch, const struct advance *advance,
                                 struct advance_choice choice, struct advance_plan *plan,
                                 struct error *error)
{
    if (advance_plan(batch->device, advance, choice, plan, error))
        return error->status;
    if (plan->workspace_bytes > batch->workspace_bytes)
        return error_set(error, RECURD_UNSUPPORTED,
                         "the %s kernel needs %s of workspace, but has %s; raise --device-memory",
                         advance_plan_name(plan), size_text(plan->workspace_bytes).text,
                         size_text(batch->workspace_bytes).text);
    return RECURD_OK;
}

recurd_status batch_plan_advance(const struct batch *batch, const struct advance *advance,
                                 struct advance_choice choice, struct advance_plan *plan,
                                 struct error *error)
{
    if (plan_within(batch, advance, choice, plan, error) == RECURD_OK)
        return RECURD_OK;
    if (choice.split == ADVANCE_SPLIT_ON || choice.deterministic)
        return error->status;
    choice.split = ADVANCE_SPLIT_OFF;
    if (plan_within(batch, advance, choice, plan, error) == RECURD_OK)
        return RECURD_OK;
    if (choice.kernel != ADVANCE_KERNEL_AUTO)
        return error->status;
    choice.kernel = ADVANCE_KERNEL_RECURRENT;
    return plan_within(batch, advance, choice, plan, error);
}

struct advance batch_sample(const struct batch *batch, const struct cache *cache,
                            const struct task *task, int32_t tokens)
{
    const struct batch_layout layout = lay_out(&task->call, 1, tokens);
    struct advance advance = {.states = cache_states(cache, &task->model->layers[task->layer]),
                              .sequences = 1,
                              .tokens = tokens,
                              .shortest = tokens,
                              .longest = tokens};
    point_at(&advance, task, &layout, batch->local);
    return advance;
}

void batch_measure(struct advance *advance, const struct slice *slices, int32_t count)
{
    advance->sequences = count;
    advance->tokens = 0;
    advance->shortest = advance->longest = slices[0].tokens;
    for (int32_t i = 0; i < count; i++) {
        const int32_t tokens = slices[i].tokens;
        advance->tokens += tokens;
        advance->shortest = tokens < advance->shortest ? tokens : advance->shortest;
        advance->longest = tokens > advance->longest ? tokens : advance->longest;
    }
}

bool batch_suits_in_place(const struct advance_plan *plan, size_t bytes)
{
    return bytes <= IN_PLACE_BYTES && !plan->context_parallel &&
           (plan->kernel == ADVANCE_KERNEL_RECURRENT || plan->kernel == ADVANCE_KERNEL_CPU);
}

static recurd_status plan_slices(struct batch *batch, const struct cache *cache,
                                 struct advance_choice choice)
{
    const struct task *task = batch->slices[0].row->task;
    struct advance *advance = &batch->advance;
    *advance = (struct advance){.states = cache_states(cache, &task->model->layers[task->layer])};
    batch_measure(advance, batch->slices, batch->slice_count);
    batch->layout = lay_out(&task->call, batch->slice_count, batch->tokens);
    assert(batch->layout.end <= batch->staging_bytes);
    point_at(advance, task, &batch->layout, batch->local);
    batch->error.status = batch_plan_advance(batch, advance, choice, &batch->plan, &batch->error);
    return batch->error.status;
}

recurd_status batch_plan(struct batch *batch, const struct cache *cache)
{
    const struct task *task = batch->slices[0].row->task;
    if (plan_slices(batch, cache, task->choice) && batch->slice_count > 1) {
        batch->slice_count = 1;
        batch->tokens = batch->slices[0].tokens;
        plan_slices(batch, cache, task->choice);
    }
    /* A forced split was checked on the longest slice, and a remainder may be too short. */
    if (batch->error.status && task->choice.split == ADVANCE_SPLIT_ON)
        plan_slices(batch, cache,
                    (struct advance_choice){task->choice.kernel, .split = ADVANCE_SPLIT_OFF});
    if (batch->error.status)
        return batch->error.status;

    batch->in_place = batch_suits_in_place(&batch->plan, batch->layout.end);
    batch->advance.steered_from_host = batch->in_place;
    if (batch->in_place)
        point_at(&batch->advance, task, &batch->layout, batch->pinned);
    return RECURD_OK;
}

static void pack_input(struct batch *batch, const struct op_tensor_spec *spec)
{
    const struct tensor *first = &batch->slices[0].row->task->call.inputs[spec->input];
    char *to = batch->pinned + batch->layout.inputs[spec->input];
    if (first->rank == 0)
        return;
    if (op_is_parameter(spec)) {
        batch_write_parameter(batch->slices, batch->slice_count, spec->input, to);
        return;
    }
    for (int32_t i = 0; i < batch->slice_count; i++) {
        const struct row *row = batch->slices[i].row;
        const struct tensor part = tensor_rows(&row->task->call.inputs[spec->input],
                                               row->start + row->done, batch->slices[i].tokens);
        to = mempcpy(to, part.data, tensor_bytes(&part));
    }
}

void batch_write_steering(const struct slice *slices, int32_t count, int32_t *cu_seqlens,
                          int32_t *slots, int32_t *flags)
{
    cu_seqlens[0] = 0;
    for (int32_t i = 0; i < count; i++) {
        const struct sequence *sequence = slices[i].row->sequence;
        cu_seqlens[i + 1] = cu_seqlens[i] + slices[i].tokens;
        slots[i] = sequence ? sequence->slot.index : -1;
        flags[i] = 0;
    }
}

static void pack(struct batch *batch)
{
    batch_write_steering(batch->slices, batch->slice_count, (int32_t *)batch->pinned,
                         (int32_t *)(batch->pinned + batch->layout.slots),
                         (int32_t *)(batch->pinned + batch->layout.flags));
    const struct op_descriptor *op = op_describe(batch->advance.shape.kind);
    for (size_t i = 0; i < op->tensor_count; i++)
        pack_input(batch, &op->tensors[i]);
}

recurd_status batch_launch(struct batch *batch)
{
    const struct batch_layout *layout = &batch->layout;
    struct error *error = &batch->error;
    batch->started_ns = clock_now_ns();
    pack(batch);
    batch->packed_ns = clock_now_ns();
    if (!batch->in_place &&
        (device_copy(batch->stream, batch->local, batch->pinned, layout->output, error) ||
         device_event_record(batch->kernel_events[0], batch->stream, error)))
        return error->status;
    if (advance_launch(batch->stream, &batch->advance, &batch->plan,
                       batch->local + batch->staging_bytes, error))
        return error->status;
    if (batch->in_place)
        return RECURD_OK;
    if (device_event_record(batch->kernel_events[1], batch->stream, error))
        return error->status;
    return device_copy(batch->stream, batch->pinned + layout->flags, batch->local + layout->flags,
                       layout->end - layout->flags, error);
}

/* A batch that runs in place has no copies, so the host's clock times it, without two events. */
static int64_t measure_kernel(const struct batch *batch)
{
    struct error ignored;
    double elapsed_us = 0;
    if (batch->in_place || device_event_elapsed(batch->kernel_events[0], batch->kernel_events[1],
                                                &elapsed_us, &ignored))
        return clock_now_ns() - batch->packed_ns;
    return (int64_t)(elapsed_us * 1000);
}

void batch_unpack(struct batch *batch)
{
    batch->kernel_ns = measure_kernel(batch);
    const int32_t *flags = (const int32_t *)(batch->pinned + batch->layout.flags);
    const char *from = batch->pinned + batch->layout.output;
    for (int32_t i = 0; i < batch->slice_count; i++) {
        struct slice *slice = &batch->slices[i];
        struct row *row = slice->row;
        const struct tensor *output = &row->task->call.output;
        const size_t token_bytes = tensor_row_bytes(output);
        const size_t elements = (size_t)slice->tokens * tensor_row_elements(output);
        slice->state_non_finite = flags[i] != 0;
        if (row->task->output) {
            memcpy((char *)row->task->output + (size_t)(row->start + row->done) * token_bytes, from,
                   (size_t)slice->tokens * token_bytes);
            row->output_non_finite |=
                dtype_find_non_finite(output->dtype, from, elements) < elements;
        }
        from += (size_t)slice->tokens * token_bytes;
    }
    const int64_t elapsed_ns = clock_now_ns() - batch->started_ns;
    batch->transfer_ns = elapsed_ns > batch->kernel_ns ? elapsed_ns - batch->kernel_ns : 0;
}
