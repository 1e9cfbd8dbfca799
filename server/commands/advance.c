/*
 * advance. Its tasks are checked against their operators, its inputs are scanned, and its reply is
 * allocated. Then every row is promised and queued, or none is. The reply goes when the last row
 * ends, with a standing for each, which has a status if that row failed after it was accepted.
 */
#include "kernels/choice.h"
#include "protocol/base/limits.h"
#include "server/commands/draft.h"
#include "server/commands/task_shared.h"
#include "server/net/tethers.h"
#include "server/request/buffers.h"
#include "server/request/work.h"
#include "server/sched/scheduler.h"

#include <stdlib.h>
#include <string.h>

/* What a reply may grow by, once its outcome is known. */
enum {
    SPARE_PER_TASK = 48,
    SPARE_PER_ROW = 64
};

/* The request's state. The first group of arrays is by task, and the second by row. */
struct advancing {
    struct request *request;
    size_t task_count;
    size_t row_count;
    size_t rows_left;

    struct task *tasks;
    struct tensor *outputs;
    void **holes;
    struct advance_result *results;

    struct row *rows;
    const struct claim **claims;
    struct standing *standings;
};

static struct advancing *allocate(struct request *request, size_t tasks, size_t rows)
{
    struct advancing *self = request_allocate(request, sizeof *self);
    if (!self)
        return NULL;
    *self = (struct advancing){
        .request = request,
        .tasks = request_array(request, tasks, sizeof(struct task)),
        .outputs = request_array(request, tasks, sizeof(struct tensor)),
        .holes = request_array(request, tasks, sizeof(void *)),
        .results = request_array(request, tasks, sizeof(struct advance_result)),
        .rows = request_array(request, rows, sizeof(struct row)),
        .claims = request_array(request, rows, sizeof(struct claim *)),
        .standings = request_array(request, rows, sizeof(struct standing)),
    };
    return request->error.status ? NULL : self;
}

static void answer(struct advancing *self)
{
    for (size_t i = 0; i < self->task_count; i++)
        self->results[i].kernel = self->tasks[i].kernel;
    const struct wire_list results = {self->results, self->task_count, NULL};
    const struct advance_reply reply = {{self->outputs, self->task_count, NULL}, results};
    const struct advance_reply brief = {.results = results};
    request_answer_change(self->request, &reply, &brief);
}

static void on_row_ended(struct row *row, const struct error *failure)
{
    struct advancing *self = row->task->owner;
    task_note_end(row, failure, &self->standings[row - self->rows], &self->request->error);
    if (--self->rows_left == 0)
        answer(self);
}

static recurd_status read_tensors(const struct request *request, struct task *task,
                                  const struct advance_entry *entry, struct error *error)
{
    const struct model_layer *layer = &task->model->layers[task->layer];
    op_call_init(&task->call, &layer->shape);
    task->shared = entry->output.buffer != 0;
    if (!task->shared && entry->shared_inputs.count > 0)
        return error_set(error, RECURD_INVALID, "shared_inputs need an output in a buffer");
    if (!task->shared)
        return task_read_call(task, entry, error);

    const struct advance_request *body = request->body;
    const struct tether *tether = tethers_find(request->services->tethers, body->tether, error);
    if (!tether || task_share_inputs(task, tether, entry, error) ||
        task_read_call(task, entry, error))
        return error->status;
    return task_share_output(task, tether, entry, error);
}

static void add_rows(struct advancing *self, struct task *task, const struct advance_entry *entry)
{
    const struct claim *claims = entry->sequences.items;
    self->results[task - self->tasks].sequences =
        (struct wire_list){&self->standings[self->row_count], entry->sequences.count, NULL};
    for (size_t i = 0; i < entry->sequences.count; i++) {
        const int32_t start = command_row_start(entry, task->call.tokens, i);
        const int32_t tokens = command_row_start(entry, task->call.tokens, i + 1) - start;
        self->claims[self->row_count] = &claims[i];
        self->rows[self->row_count++] =
            (struct row){.task = task, .index = (int32_t)i, .start = start, .tokens = tokens};
        if ((claims[i].id || task->shared) && tokens > task->longest)
            task->longest = tokens;
    }
}

static recurd_status wrap_task(struct error *error, const struct task *task)
{
    return error_wrap(error, "layer %d of model \"%.128s\"", task->layer, task->model->name);
}

static recurd_status check_task(struct advancing *self, struct task *task,
                                const struct advance_entry *entry, struct error *error)
{
    struct services *services = self->request->services;
    *task = (struct task){
        .layer = entry->layer, .draft = entry->draft, .row_ended = on_row_ended, .owner = self};
    if (cache_find_model(services->cache, self->request->tenant, entry->model, &task->model, error))
        return error->status;
    model_enter_request(task->model);
    task->choice.deterministic = task->model->deterministic;
    if (model_check_layer(task->model, task->layer, error))
        return error->status;
    if (read_tensors(self->request, task, entry, error) ||
        choice_read(entry->kernel, entry->context_parallel, &task->choice, error) ||
        choice_check_model(&task->choice, error) ||
        command_check_lengths(entry, task->call.tokens, error) ||
        op_call_check_sequences(&task->call, entry->sequences.count, error))
        return wrap_task(error, task);
    add_rows(self, task, entry);
    if (draft_check_lengths(task, entry, error) ||
        scheduler_check(services->scheduler, task, error))
        return wrap_task(error, task);
    task->started_ns = &self->request->started_ns;
    admission_weigh(&self->request->admission, task, entry->sequences.count);
    self->outputs[task - self->tasks] =
        tensor_rows(&task->call.output, 0, task->shared ? 0 : task->call.tokens);
    return RECURD_OK;
}

static recurd_status check(struct request *request)
{
    const struct advance_request *body = request->body;
    const struct wire_list *advances = &body->advances;
    const struct advance_entry *entries = advances->items;
    struct error *error = &request->error;
    size_t rows = 0;
    for (size_t i = 0; i < advances->count; i++)
        rows += entries[i].sequences.count;
    if (advances->count == 0)
        return error_set(error, RECURD_INVALID, "advances is empty");
    if (advances->count > LIMIT_ADVANCES || rows > LIMIT_ROWS)
        return error_set(error, RECURD_TOO_LARGE,
                         "the request has %zu advances and %zu sequences, but the limits are %d "
                         "and %d",
                         advances->count, rows, LIMIT_ADVANCES, LIMIT_ROWS);

    struct advancing *self = allocate(request, advances->count, rows);
    if (!self)
        return error->status;
    for (size_t i = 0; i < advances->count; i++)
        if (check_task(self, &self->tasks[self->task_count++], &entries[i], error))
            return error->status;
    return input_fence_expect(&request->fence, body->tether, &body->ready, error);
}

/* Copies the drafts of the shared tasks if there is a `transfer`, and else of the inline ones. */
static recurd_status copy_drafts(struct advancing *self, struct transfer *transfer)
{
    for (size_t i = 0; i < self->row_count; i++) {
        struct row *row = &self->rows[i];
        if (row->task->draft && row->task->shared == (transfer != NULL) && self->claims[i]->id &&
            row->tokens > 0 && draft_copy(row, transfer, &self->request->error))
            return self->request->error.status;
    }
    return RECURD_OK;
}

static recurd_status copy_shared_drafts(struct request *request)
{
    return copy_drafts(request->state, &request->services->buffers->transfer);
}

static bool fetch(struct request *request)
{
    const struct advancing *self = request->state;
    bool wanted = false;
    for (size_t i = 0; i < self->task_count; i++)
        wanted |= self->tasks[i].draft && self->tasks[i].shared;
    if (wanted)
        work_on_buffers(request, copy_shared_drafts, request_resume);
    return wanted;
}

/*
 * Padding is not looked at: an engine leaves whatever it likes there. Nor are shared inputs, which
 * may not be ready, and which their caller could change afterwards.
 */
static recurd_status prepare(struct request *request)
{
    struct advancing *self = request->state;
    for (size_t i = 0; i < self->row_count; i++) {
        const struct row *row = &self->rows[i];
        const char *id = self->claims[i]->id;
        if (id && !row->task->shared &&
            op_call_check_tokens_finite(&row->task->call, row->start, row->tokens, &request->error))
            return error_wrap(&request->error, "layer %d of sequence \"%.128s\"", row->task->layer,
                              id);
    }

    const struct advance_reply reply = {{self->outputs, self->task_count, NULL},
                                        {self->results, self->task_count, NULL}};
    const size_t spare_bytes =
        REQUEST_FAILURE_BYTES + self->task_count * SPARE_PER_TASK + self->row_count * SPARE_PER_ROW;
    if (request_make_reply(request, &reply, spare_bytes, self->holes))
        return request->error.status;
    for (size_t i = 0; i < self->task_count; i++)
        if (!self->tasks[i].shared)
            self->tasks[i].output = self->holes[i];
    for (size_t i = 0; i < self->row_count; i++) {
        const struct row *row = &self->rows[i];
        const size_t token_bytes = tensor_row_bytes(&row->task->call.output);
        if (!self->claims[i]->id && !row->task->shared)
            memset((char *)row->task->output + (size_t)row->start * token_bytes, 0,
                   (size_t)row->tokens * token_bytes);
    }
    return copy_drafts(self, NULL);
}

static recurd_status find_sequence(struct advancing *self, size_t index, struct error *error)
{
    struct row *row = &self->rows[index];
    const struct claim *claim = self->claims[index];
    if (!claim->id && (claim->epoch != 0 || claim->changes.present))
        return error_set(error, RECURD_INVALID, "a sequence has no id; padding is nil or {}");
    if (!claim->id)
        return RECURD_OK;
    const struct cache *cache = self->request->services->cache;
    if (cache_find(cache, self->request->tenant, claim->id, &row->sequence, error))
        return error->status;
    return sequence_check_model(row->sequence, row->task->model, error);
}

static recurd_status promise_row(struct advancing *self, size_t index, struct error *error)
{
    struct row *row = &self->rows[index];
    const struct request *request = self->request;
    const int32_t taken = row->task->draft ? 0 : row->tokens;
    const struct sequence_layer *layer = &row->sequence->layers[row->task->layer];
    const uint64_t task_serial =
        request->serial * LIMIT_ADVANCES + (uint64_t)(row->task - self->tasks);
    if (!sequence_list_once(row->sequence, row->task->layer, task_serial))
        return error_set(error, RECURD_INVALID, "sequence \"%.128s\" is in one advance twice",
                         row->sequence->id);
    if (sequence_check_claim(row->sequence, row->task->layer, self->claims[index], error) ||
        sequence_check_sound(row->sequence, error) ||
        cache_check_reach(request->services->cache, row->sequence, error) ||
        sequence_check_position(row->sequence, row->task->layer, row->tokens, error) ||
        draft_hand_over(row, request->services->cache,
                        (size_t)request->services->options->host_buffer_bytes, error))
        return error->status;
    row->change.before =
        sequence_promise(row->sequence, row->task->layer, layer->promised.position + taken,
                         self->claims[index]->tag);
    return RECURD_OK;
}

/* A request may name one layer of one sequence twice, so each row is checked after the last. */
static recurd_status promise_all(struct advancing *self, struct error *error)
{
    size_t promised = 0;
    while (promised < self->row_count &&
           (!self->rows[promised].sequence || promise_row(self, promised, error) == RECURD_OK))
        promised++;
    if (promised == self->row_count)
        return RECURD_OK;

    while (promised-- > 0) {
        struct row *row = &self->rows[promised];
        if (!row->sequence)
            continue;
        sequence_restore_promise(row->sequence, row->task->layer, row->change.before);
        if (row->task->draft && row->tokens > 0)
            sequence_swap_draft(self->request->services->cache, row->sequence, row->task->layer,
                                &row->change);
    }
    return error->status;
}

static recurd_status accept_advance(struct request *request)
{
    struct advancing *self = request->state;
    struct services *services = request->services;
    for (size_t i = 0; i < self->row_count; i++) {
        const struct row *row = &self->rows[i];
        if (find_sequence(self, i, &request->error))
            return request->error.status;
        struct receipt *first = !row->sequence
                                    ? NULL
                                    : sequence_find_receipt(row->sequence, row->task->layer,
                                                            self->claims[i], request->digest);
        if (first)
            return work_repeat(request, first, row->sequence, row->task->layer);
    }
    if (request_issue_receipt(request) || promise_all(self, &request->error))
        return request->error.status;

    for (size_t i = 0; i < self->row_count; i++) {
        struct row *row = &self->rows[i];
        if (!row->sequence && !row->task->shared)
            continue;
        if (row->sequence)
            sequence_keep_receipt(row->sequence, row->task->layer, row->change.before.changes,
                                  request->receipt);
        scheduler_add(services->scheduler, row);
        self->rows_left++;
    }
    if (self->rows_left == 0)
        answer(self);
    return RECURD_OK;
}

static void release(struct request *request)
{
    const struct advancing *self = request->state;
    for (size_t i = 0; i < self->task_count; i++) {
        task_release_buffers(&self->tasks[i]);
        if (self->tasks[i].model)
            model_leave_request(self->tasks[i].model);
    }
    for (size_t i = 0; i < self->row_count; i++)
        free((void *)self->rows[i].change.draft.data);
}

const struct handler handle_advance = {.check = check,
                                       .prepare = prepare,
                                       .fetch = fetch,
                                       .accept = accept_advance,
                                       .release = release,
                                       .changes_state = true};
