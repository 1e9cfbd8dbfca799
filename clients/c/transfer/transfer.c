/*
 * The asynchronous calls of <recurd/transfer.h>. A call copies and checks its arguments, and hands
 * the transfer to a worker, which records how it ended. The caller and the worker each have a
 * reference, so a caller can let go of a transfer for which a slow daemon has yet to answer.
 */
#include "clients/c/transfer/holds.h"
#include "clients/c/transfer/parts.h"
#include "clients/c/transfer/workers.h"
#include "protocol/base/clock.h"
#include "protocol/base/limits.h"

#include <stdlib.h>
#include <string.h>

enum {
    SOURCE_POLL_MS = 1
};

typedef recurd_status transfer_fn(recurd_transfer *transfer, recurd_client *client,
                                  struct error *error);

struct recurd_transfer {
    struct task task; /* first, so that one's address is the other's */
    atomic_int references;
    struct transfer_workers *workers; /* the caller's reference */
    transfer_fn *perform;
    int64_t start_ns;

    struct checkpoint_key key;
    struct selection selection; /* all zero for a find */
    struct put_request put;
    bool wants_hold;
    uint64_t source; /* the hold from which a sequence's pages are read */

    /* The worker's until `done`. */
    recurd_transfer_report report;
    struct error error;
    uint64_t hold;

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t ended;
    bool done;
    bool cancelled;
};

static void drop(recurd_transfer *self)
{
    if (atomic_fetch_sub(&self->references, 1) > 1)
        return;
    const struct model_choice *models = self->key.models.items;
    for (size_t i = 0; i < self->key.models.count; i++) {
        free((char *)models[i].model);
        free((char *)models[i].revision);
    }
    free((void *)models);
    free((char *)self->put.durability);
    prefix_free(&self->key.prefix);
    selection_free(&self->selection);
    pthread_cond_destroy(&self->ended);
    pthread_mutex_destroy(&self->lock);
    free(self);
}

/* Returns whether it had been cancelled by then. */
static bool finish(recurd_transfer *self, recurd_status status)
{
    selection_close(&self->selection);
    self->error.status = status;
    self->report.elapsed_us = (clock_now_ns() - self->start_ns) / 1000;
    pthread_mutex_lock(&self->lock);
    self->done = true;
    const bool cancelled = self->cancelled;
    pthread_cond_broadcast(&self->ended);
    pthread_mutex_unlock(&self->lock);
    return cancelled;
}

static void release_hold(struct task *task, recurd_client *client)
{
    recurd_transfer *self = (recurd_transfer *)task;
    holds_release(client, self->hold);
    drop(self);
}

static void run(struct task *task, recurd_client *client)
{
    recurd_transfer *self = (recurd_transfer *)task;
    const recurd_status status = self->perform(self, client, &self->error);
    /* A hold whose reply came too late has no known number, and ends only with its connection. */
    if (status == RECURD_TIMEOUT)
        client_disconnect(client);
    if (finish(self, status))
        release_hold(task, client);
    else
        drop(self);
}

static recurd_status perform_put(recurd_transfer *self, recurd_client *client, struct error *error)
{
    return holds_put(client, &self->key, &self->selection, self->put, &self->report, error);
}

static recurd_status perform_fetch(recurd_transfer *self, recurd_client *client,
                                   struct error *error)
{
    return holds_fetch(client, &self->key, &self->selection, &self->report, error);
}

static recurd_status perform_fetch_pages(recurd_transfer *self, recurd_client *client,
                                         struct error *error)
{
    self->report.position = self->selection.position;
    return holds_read(client, NULL, self->source, &self->selection, &self->report, error);
}

static recurd_status perform_find(recurd_transfer *self, recurd_client *client, struct error *error)
{
    return holds_find(client, &self->key, self->wants_hold ? &self->hold : NULL, &self->report,
                      error);
}

static recurd_status perform_prepare(recurd_transfer *self, recurd_client *client,
                                     struct error *error)
{
    const struct model_choice *model = self->key.models.items;
    return parts_prepare(client, model->model, self->selection.tensors, error);
}

static recurd_status copy_models(recurd_transfer *self, recurd_model *const *models, size_t count,
                                 struct error *error)
{
    struct model_choice *copies = calloc(count, sizeof *copies);
    self->key.models = (struct wire_list){copies, copies ? count : 0};
    bool has_memory = copies && (self->workers = transfer_workers_of(models[0]->client));
    for (size_t i = 0; has_memory && i < count; i++) {
        copies[i] = (struct model_choice){strdup(models[i]->name), strdup(models[i]->revision)};
        has_memory = copies[i].model && copies[i].revision;
    }
    return has_memory ? RECURD_OK : error_set(error, RECURD_NO_MEMORY, "no memory for a transfer");
}

static void let_go(recurd_transfer *self)
{
    struct transfer_workers *workers = self->workers;
    drop(self);
    transfer_workers_drop(workers);
}

static recurd_status check_models(recurd_model *const *models, size_t count, struct error *error)
{
    if (!models || count == 0 || count > LIMIT_RANKS)
        return error_set(error, RECURD_INVALID, "there are %zu models, but must be 1 to %d",
                         models ? count : 0, LIMIT_RANKS);
    for (size_t i = 0; i < count; i++)
        if (!models[i])
            return error_set(error, RECURD_INVALID, "a model is NULL");
    return RECURD_OK;
}

/* NULL is a failure. */
static recurd_transfer *create(recurd_model *const *models, size_t count, enum task_kind kind,
                               transfer_fn *perform, struct error *error)
{
    if (link_check_process(error) || check_models(models, count, error))
        return NULL;
    recurd_transfer *self = calloc(1, sizeof *self);
    if (!self) {
        error_set(error, RECURD_NO_MEMORY, "no memory for a transfer");
        return NULL;
    }
    self->task =
        (struct task){.kind = kind, .timeout_ms = models[0]->client->timeout_ms, .run = run};
    self->perform = perform;
    self->start_ns = clock_now_ns();
    atomic_init(&self->references, 1);
    pthread_mutex_init(&self->lock, NULL);
    pthread_cond_init(&self->ended, NULL);
    if (!copy_models(self, models, count, error))
        return self;
    let_go(self);
    return NULL;
}

static recurd_status hand_over(recurd_transfer *self, bool is_urgent, struct error *error)
{
    atomic_fetch_add(&self->references, 1);
    const recurd_status status =
        transfer_workers_submit(self->workers, &self->task, is_urgent, error);
    if (status)
        atomic_fetch_sub(&self->references, 1);
    return status;
}

/* Ends a public call. Unless it has `failed`, `*transfer` receives `self`, which is then queued. */
static recurd_status submit(recurd_transfer *self, bool failed, recurd_transfer **transfer,
                            struct error *error)
{
    *transfer = failed || hand_over(self, false, error) ? NULL : self;
    if (*transfer)
        return RECURD_OK;
    if (self)
        let_go(self);
    return client_fail(error);
}

static recurd_status select_checkpoint(recurd_transfer *self, const recurd_model *model,
                                       const recurd_prefix *prefix, const recurd_selection *given,
                                       struct error *error)
{
    const bool is_put = self->task.kind == TASK_PUT;
    if (prefix_read(prefix, &self->key.prefix, error) ||
        selection_read(&self->selection, given, model, is_put ? STRIDED_GATHER : STRIDED_SCATTER,
                       prefix_length(&self->key.prefix), error))
        return error->status;
    if (is_put && self->selection.tensors->layer_count == 0)
        return error_set(error, RECURD_INVALID, "a put needs a tensor set with states");
    return RECURD_OK;
}

static recurd_status read_put_options(recurd_transfer *self, const recurd_put_options *given,
                                      struct error *error)
{
    recurd_put_options options = {0};
    if (given && sized_read(&options, sizeof options, given, "recurd_put_options", error))
        return error->status;
    self->put.publish = options.publish;
    if (options.durability && !(self->put.durability = strdup(options.durability)))
        return error_set(error, RECURD_NO_MEMORY, "no memory for a transfer");
    return RECURD_OK;
}

recurd_status recurd_put(recurd_model *model, const recurd_prefix *prefix,
                         const recurd_selection *selection, const recurd_put_options *options,
                         recurd_transfer **transfer)
{
    struct error error;
    recurd_transfer *self = create(&model, 1, TASK_PUT, perform_put, &error);
    const bool failed = !self || read_put_options(self, options, &error) ||
                        select_checkpoint(self, model, prefix, selection, &error);
    return submit(self, failed, transfer, &error);
}

recurd_status recurd_fetch(recurd_model *model, const recurd_prefix *prefix,
                           const recurd_selection *selection, recurd_transfer **transfer)
{
    struct error error;
    recurd_transfer *self = create(&model, 1, TASK_FETCH, perform_fetch, &error);
    const bool failed = !self || select_checkpoint(self, model, prefix, selection, &error);
    return submit(self, failed, transfer, &error);
}

recurd_status recurd_fetch_pages(recurd_sequence *sequence, int64_t position,
                                 const recurd_selection *selection, recurd_transfer **transfer)
{
    struct error error;
    recurd_client *client = sequence_client(sequence);
    *transfer = NULL;
    recurd_status status = client_enter(client);
    if (status)
        return status;
    recurd_transfer *self = create(&sequence->model, 1, TASK_FETCH, perform_fetch_pages, &error);
    const bool failed = !self || holds_select_pages(sequence, position, selection, &self->selection,
                                                    &self->source, &error);
    const uint64_t hold = self ? self->source : 0;
    status = submit(self, failed, transfer, &error);
    if (status)
        holds_release(client, hold);
    return client_leave(client, status, &error);
}

recurd_status recurd_find(recurd_model *const *models, size_t model_count,
                          const recurd_prefix *prefix, uint32_t flags, recurd_transfer **transfer)
{
    struct error error;
    recurd_transfer *self = create(models, model_count, TASK_FIND, perform_find, &error);
    const bool failed = !self || client_check_flags(flags, RECURD_FIND_HOLD, &error) ||
                        prefix_read(prefix, &self->key.prefix, &error);
    if (self)
        self->wants_hold = flags & RECURD_FIND_HOLD;
    return submit(self, failed, transfer, &error);
}

recurd_status recurd_prepare_transfers(recurd_model *model, recurd_tensor_set *tensors)
{
    recurd_status status = tensors ? RECURD_OK : client_refuse_null();
    for (enum task_kind kind = TASK_PUT; tensors && !status && kind <= TASK_FETCH; kind++) {
        struct error error;
        recurd_transfer *transfer = create(&model, 1, kind, perform_prepare, &error);
        if (transfer) {
            atomic_fetch_add(&tensors->references, 1);
            transfer->selection.tensors = tensors;
        }
        status = submit(transfer, !transfer, &transfer, &error);
        if (!status)
            status = recurd_transfer_wait(transfer, NULL);
        recurd_transfer_free(transfer);
    }
    return status;
}

/* In a forked child, which has no workers, a transfer counts as ended. */
static bool is_usable(const recurd_transfer *transfer)
{
    struct error ignored;
    return transfer && !link_check_process(&ignored);
}

bool recurd_transfer_done(recurd_transfer *transfer, int64_t timeout_ms)
{
    if (!is_usable(transfer))
        return true;
    const int64_t end_ns =
        clock_now_ns() +
        (timeout_ms < 0 || timeout_ms > INT32_MAX ? INT64_MAX / 2 : timeout_ms * 1000000);
    const struct timespec deadline = {end_ns / 1000000000, end_ns % 1000000000};
    pthread_mutex_lock(&transfer->lock);
    for (bool is_late = timeout_ms == 0; !transfer->done && !is_late;)
        is_late =
            pthread_cond_clockwait(&transfer->ended, &transfer->lock, CLOCK_MONOTONIC, &deadline);
    const bool done = transfer->done;
    pthread_mutex_unlock(&transfer->lock);
    return done;
}

bool recurd_transfer_source_done(recurd_transfer *transfer)
{
    return !is_usable(transfer) || selection_is_over(&transfer->selection);
}

void recurd_transfer_cancel(recurd_transfer *transfer)
{
    if (!is_usable(transfer))
        return;
    pthread_mutex_lock(&transfer->lock);
    const bool is_first = !transfer->cancelled;
    const bool done = transfer->done;
    transfer->cancelled = true;
    pthread_mutex_unlock(&transfer->lock);
    selection_close(&transfer->selection);
    if (is_first && done && transfer->hold) {
        struct error ignored;
        transfer->task.run = release_hold;
        hand_over(transfer, true, &ignored);
    } else if (is_first && !done && !transfer->source /* which its worker must release */ &&
               transfer_workers_withdraw(transfer->workers, &transfer->task)) {
        finish(transfer,
               error_set(&transfer->error, RECURD_CANCELLED, "the transfer was cancelled"));
        atomic_fetch_sub(&transfer->references, 1); /* the worker's */
    }
}

recurd_status recurd_transfer_wait(recurd_transfer *transfer, recurd_transfer_report *report)
{
    struct error error;
    if (!transfer)
        return client_refuse_null();
    if (link_check_process(&error))
        return client_fail(&error);
    recurd_transfer_done(transfer, -1);
    if (transfer->error.status)
        return client_fail(&transfer->error);
    if (report && sized_write(report, &transfer->report, sizeof transfer->report,
                              "recurd_transfer_report", &error))
        return client_fail(&error);
    return RECURD_OK;
}

void recurd_transfer_free(recurd_transfer *transfer)
{
    if (!is_usable(transfer))
        return;
    if (transfer->task.kind == TASK_FIND)
        recurd_transfer_cancel(transfer);
    while (!selection_is_over(&transfer->selection))
        recurd_transfer_done(transfer, SOURCE_POLL_MS);
    let_go(transfer);
}
