#include "cache/remote/exchange.h"

#include "cache/objects/page.h"
#include "cache/ops/saving.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

static void release_state(struct cache_op *op)
{
    struct exchange_state *self = exchange_of(op);
    for (size_t i = 0; self->arriving && i < self->state.page_count; i++) {
        snapshot_release(op->cache, self->arriving[i].page);
        if (self->arriving[i].file)
            state_dir_rename(&op->cache->state_dir, self->arriving[i].file, FILE_GONE);
    }
    stored_close(&self->header);
    free(self->arriving);
    free(self->state.pages);
    prompt_release(self->prompt);
}

struct cache_op *exchange_start(struct cache *cache, const struct cache_op_plan *plan,
                                const char *tenant, struct model *model, const char *id,
                                const struct cache_args *args, struct error *error)
{
    struct exchange_state *self =
        cache->remote.op_count < EXCHANGE_MOST ? calloc(1, sizeof *self) : NULL;
    struct cache_op *op = self ? cache_op_start(cache, plan, NULL, args, error) : NULL;
    if (!op) {
        free(self);
        error_set(error, RECURD_BUSY, "%d requests already wait for the store",
                  cache->remote.op_count);
        return NULL;
    }
    op->state = self;
    self->io = &cache->io.remote;
    self->state = (struct store_state){&cache->io, -1};
    op->release_state = release_state;
    snprintf(self->tenant, sizeof self->tenant, "%s", tenant);
    snprintf(self->name, sizeof self->name, "%s/%s", tenant, id ? id : "");
    self->id = self->name + strlen(tenant) + 1;
    if (model) {
        op->model = model_retain(model);
        self->model = (struct store_model){model->name, model->revision};
    }
    return op;
}

/* Locks */

static uint64_t hash_of(const struct cache *cache, const char *name)
{
    return XXH3_64bits_withSeed(name, strlen(name), cache->hash_seed);
}

static struct exchange_state *last_in_line(const struct cache *cache, const char *name)
{
    struct table_link *link = table_first(&cache->remote.locks, hash_of(cache, name));
    for (; link; link = table_next(link)) {
        struct exchange_state *each = TABLE_ENTRY(link, struct exchange_state, lock_link);
        if (strcmp(each->lock, name) == 0)
            return each;
    }
    return NULL;
}

static void unlock(struct cache_op *op)
{
    struct exchange_state *self = exchange_of(op);
    if (self->behind)
        self->behind->blocked = false;
    else if (self->lock)
        table_remove(&op->cache->remote.locks, &self->lock_link);
    self->behind = NULL;
    self->lock = NULL;
    op->cache->remote.has_news = true;
}

void exchange_lock(struct cache_op *op, const char *name)
{
    struct exchange_state *self = exchange_of(op);
    struct table *locks = &op->cache->remote.locks;
    unlock(op);
    struct exchange_state *last = last_in_line(op->cache, name);
    if (last) {
        last->behind = self;
        table_remove(locks, &last->lock_link);
    }
    self->blocked = last != NULL;
    self->lock = name;
    table_add(locks, &self->lock_link, hash_of(op->cache, name));
}

recurd_status exchange_await(const struct cache_op *op, enum io_thread thread)
{
    const bool is_free = op->cache->queues[thread].running < io_thread_width(thread);
    return is_free && !exchange_of(op)->blocked ? RECURD_OK : CACHE_WAIT;
}

/* Callers */

void exchange_allow(struct cache_op *op)
{
    exchange_of(op)->optional = false;
    exchange_of(op)->deadline_ms = op->cache->now_ms + op->cache->config.store_timeout_ms;
}

void exchange_make_optional(struct cache_op *op, int64_t duration_ms)
{
    exchange_of(op)->optional = true;
    exchange_of(op)->deadline_ms = op->cache->now_ms + duration_ms;
}

/* If another request has begun to replace the copy here, this caller must not create a new one. */
static void let_go(struct cache_op *op, const struct error *failure)
{
    const struct exchange_state *self = exchange_of(op);
    const struct cache_args args = op->args;
    struct cache_result result = op->result;
    struct error error;
    result.failure = self->optional ? NULL : failure;
    if (failure && self->is_saved) {
        error = *failure;
        error_wrap(&error, "sequence \"%.128s\" is saved on the disk, but not in the store",
                   self->id);
        result.failure = &error;
    }
    if (self->optional && self->was_here && !exchange_find(op)) {
        error_set(&error, RECURD_BUSY, "sequence \"%.128s\" is moving; try again", self->id);
        result.failure = &error;
    }
    op->args.done = NULL;
    if (args.done)
        args.done(args.context, &result);
}

static void judge_reads(struct cache *cache, const struct error *failure)
{
    if (failure && !cache->remote.reads_fail)
        cache_warn(cache, "the store is in doubt: %s", failure->message);
    cache->remote.reads_fail = failure != NULL;
}

void exchange_note_read(struct cache_op *op)
{
    judge_reads(op->cache, op->error.status == RECURD_STORAGE ? &op->error : NULL);
}

/* Letting a caller go may start operations, but ends none. */
void exchange_check_deadlines(struct cache *cache)
{
    struct error late;
    error_set(&late, RECURD_STORAGE, "the store did not answer in time; the daemon goes on trying");
    struct cache_op *op = NULL;
    TAILQ_FOREACH (op, &cache->remote.ops, link) {
        const int64_t deadline_ms = exchange_of(op)->deadline_ms;
        if (!op->args.done || deadline_ms == 0 || cache->now_ms < deadline_ms)
            continue;
        if (op->resting && op->call.on_complete == exchange_note_read)
            judge_reads(cache, &late);
        let_go(op, &late);
    }
}

static void close_file(struct cache_op *op)
{
    struct exchange_state *self = exchange_of(op);
    if (self->state.file >= 0)
        op->cache->io.close_handle(op->cache->io.context, self->state.file);
    self->state.file = -1;
}

/* The caller goes first, so that its request is accepted before the lock passes on. */
void exchange_end(struct cache_op *op)
{
    let_go(op, op->error.status ? &op->error : NULL);
    unlock(op);
    close_file(op);
}

/* A sweep may be renaming the file just now. */
recurd_status exchange_open_file(struct cache_op *op, const struct disk_file *file, bool creates)
{
    const struct cache_io *io = &op->cache->io;
    int *handle = &exchange_of(op)->state.file;
    const struct file_name name = state_dir_file_name(file->number, file->role);
    close_file(op);
    int failure = io->open_handle(io->context, name.text, creates, handle);
    if (failure == ENOENT && file->listed && file->swept_to < FILE_GONE)
        failure = io->open_handle(
            io->context, state_dir_file_name(file->number, file->swept_to).text, false, handle);
    return state_dir_failure(failure, creates ? "create" : "open", name.text, &op->error);
}

static recurd_status list_pages(struct cache_op *op)
{
    struct store_state *state = &exchange_of(op)->state;
    size_t count = 0;
    FOR_EACH_PAGE (page, op->filed)
        count++;
    free(state->pages);
    state->page_count = 0;
    state->pages = calloc(count + 1, sizeof *state->pages);
    if (!state->pages)
        return error_set(&op->error, RECURD_NO_MEMORY, "no memory for a list of pages");
    FOR_EACH_PAGE (page, op->filed) {
        if (!page_is_written(page))
            return error_set(&op->error, RECURD_NOT_FOUND, "a page is not on the disk any more");
        struct store_page *listed = &state->pages[state->page_count++];
        memcpy(listed->name, page_name_text(&page->page->name).text, sizeof listed->name);
        memcpy(listed->file, state_dir_file_name(LIST_FIRST(&page->files)->number, FILE_PAGE).text,
               sizeof listed->file);
    }
    return RECURD_OK;
}

static void on_copied(void *context, const struct cache_result *result)
{
    struct cache_op *op = context;
    cache_op_resume(op, result);
    op->file = result->file;
}

recurd_status exchange_open_checkpoint(struct cache_op *op, struct checkpoint *checkpoint)
{
    if (!op->file && !(checkpoint && checkpoint->file))
        return error_set(&op->error, RECURD_NOT_FOUND, "it has no save on the disk any more");
    if (!op->file)
        cache_op_keep_files(op, checkpoint->snapshot);
    if (!op->file && checkpoint->file->is_link) {
        const struct cache_args child = {on_copied, op};
        return cache_op_await_child(op,
                                    saving_start_copy(op->cache, checkpoint, &child, &op->error))
                   ? op->error.status
                   : CACHE_WAIT;
    }
    if (list_pages(op))
        return op->error.status;
    return exchange_open_file(op, op->file ? op->file : checkpoint->file, false);
}

void exchange_close_checkpoint(struct cache_op *op)
{
    close_file(op);
    cache_op_discard_file(op);
    cache_op_keep_files(op, NULL);
}

struct sequence *exchange_find(const struct cache_op *op)
{
    struct sequence *sequence = NULL;
    struct error absent;
    cache_find(op->cache, exchange_of(op)->tenant, exchange_of(op)->id, &sequence, &absent);
    return sequence;
}

struct store_prefix exchange_prefix(const struct cache_op *op)
{
    const struct exchange_state *self = exchange_of(op);
    return (struct store_prefix){self->tenant,      self->model,         self->prompt->salt,
                                 self->prompt->ids, self->prompt->count, self->prompt->context};
}

/* Steps */

/* What is remembered about an id that is neither here nor there is of a copy that has gone. */
static recurd_status look(struct cache_op *op, struct error *error)
{
    struct exchange_state *self = exchange_of(op);
    const struct store_io *io = self->io;
    if (io->look(io->store, self->name, self->creates || !self->lock ? NULL : &self->model,
                 &self->standing, error))
        return error->status;
    if (!self->is_here && (self->standing == STORE_ABSENT || self->standing == STORE_DELETED)) {
        io->forget(io->store, self->name);
        self->standing = STORE_ABSENT;
    }
    return RECURD_OK;
}

/* Without the lock, the sequence may be on its way here. */
recurd_status exchange_look(struct cache_op *op)
{
    if (exchange_await(op, IO_THREAD_ASK))
        return CACHE_WAIT;
    exchange_of(op)->is_here = exchange_find(op) != NULL || !exchange_of(op)->lock;
    return cache_op_call(op, (struct thread_call){IO_THREAD_ASK, look, exchange_note_read});
}

static recurd_status remove_objects(struct cache_op *op, struct error *error)
{
    const struct exchange_state *self = exchange_of(op);
    const recurd_status status =
        self->io->remove(self->io->store, self->name, self->is_here, error);
    if (status && status != RECURD_NOT_FOUND)
        error_wrap(error, "cannot delete sequence \"%.128s\" from the store", self->id);
    return status;
}

static void after_removal(struct cache_op *op)
{
    struct sequence *sequence = exchange_find(op);
    op->result.found_in_store = op->error.status == RECURD_OK;
    if (op->error.status == RECURD_NOT_FOUND)
        op->error.status = RECURD_OK;
    if (!sequence)
        return;
    sequence->uploaded = 0;
    sequence_enlist(sequence, LINK_UPLOAD, &op->cache->remote.owed);
}

recurd_status exchange_remove_there(struct cache_op *op)
{
    if (exchange_await(op, IO_THREAD_ASK))
        return CACHE_WAIT;
    exchange_of(op)->is_here = exchange_find(op) != NULL;
    return cache_op_call(op, (struct thread_call){IO_THREAD_ASK, remove_objects, after_removal});
}

static bool has_news(const struct sequence *sequence)
{
    if (sequence->clean_checkpoint)
        return sequence->clean_checkpoint->edition != sequence->uploaded;
    bool changed = sequence->checkpoint_count > 0;
    for (int32_t layer = 0; layer < sequence->model->layer_count; layer++)
        changed |= sequence->layers[layer].promised.changes > 0;
    return changed;
}

static recurd_status check_running(struct cache_op *op)
{
    return op->cache->stopping ? error_set(&op->error, RECURD_UNAVAILABLE, "the daemon is stopping")
                               : RECURD_OK;
}

recurd_status exchange_set_aside(struct cache_op *op)
{
    struct sequence *sequence = exchange_find(op);
    if (!sequence || exchange_of(op)->standing != STORE_FOREIGN || !has_news(sequence))
        return RECURD_OK;
    if (check_running(op) || sequence_check_unleased(sequence, &op->error))
        return op->error.status;
    const struct cache_args child = {cache_op_resume, op};
    return cache_op_await_child(op, saving_set_aside(op->cache, sequence, &child, &op->error));
}

recurd_status exchange_remove_here(struct cache_op *op)
{
    struct sequence *sequence = exchange_find(op);
    const struct cache_args child = {cache_op_resume, op};
    if (!sequence || check_running(op))
        return op->error.status;
    return cache_op_await_child(op, cache_remove(op->cache, sequence, &child, &op->error));
}
