/*
 * What goes to the store, and what leaves it. An upload takes the sequence's latest save on the
 * disk when its turn comes, so saves that pile up behind a slow store become one.
 */
#include "server/log.h"
#include "server/request.h"
#include "server/server.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

enum {
    BACKGROUND_JOBS = 2 * STORE_TRANSFERS,
    IDLE_SEQUENCES_SEEN = 256 /* at a time */
};

/* The descriptor keeps the bytes, whatever becomes of the name. A sweep may be renaming it now. */
static recurd_status open_file(struct store_job *job, const struct checkpoint *checkpoint)
{
    const struct record *record = checkpoint ? checkpoint->record : NULL;
    if (!record)
        return error_set(&job->error, RECURD_NOT_FOUND, "it has no save on the disk any more");
    const int folder = job->server->tiers.dir.folder;
    const struct record_name name = folder_name(record->number, record->role);
    job->file = openat(folder, name.text, O_RDONLY | O_CLOEXEC);
    if (job->file < 0 && record->listed && record->swept_to < RECORD_GONE)
        job->file = openat(folder, folder_name(record->number, record->swept_to).text,
                           O_RDONLY | O_CLOEXEC);
    return folder_failure(job->file < 0 ? errno : 0, "open", name.text, &job->error);
}

static struct store_job *start(struct server *server, const struct sequence *sequence,
                               struct error *error)
{
    struct store_job *job =
        store_job_create(server, sequence->model->tenant, sequence->model, sequence->id, error);
    if (job) {
        job->epoch = sequence->epoch;
        store_job_lock(job, job->name);
    }
    return job;
}

static void owe(struct store_tier *tier, struct sequence *sequence)
{
    sequence->owed_to_store = true;
    tier->is_owed = true;
    tier->owed_cursor = 0;
}

/* Saves */

static recurd_status before_upload(struct store_job *job)
{
    const struct sequence *sequence = store_job_find(job);
    if (!sequence || sequence->epoch != job->epoch)
        return error_set(&job->error, RECURD_CONFLICT,
                         "it has since been deleted, rewound, or taken over by another owner");
    return open_file(job, checkpoint_latest_save(sequence));
}

static recurd_status upload(struct store_job *job)
{
    if (job->skips_known && store_has_file(job->store, job->name, job->file))
        return RECURD_OK;
    return store_save(job->store, job->name, &job->stored_model, job->file, &job->error);
}

static bool may_pass(recurd_status status)
{
    return status == RECURD_STORAGE || status == RECURD_BUSY || status == RECURD_NO_MEMORY;
}

static void count_upload(struct store_job *job)
{
    struct store_tier *tier = &job->server->store;
    struct sequence *sequence = store_job_find(job);
    const recurd_status status = job->error.status;
    tier->saves += status == RECURD_OK;
    tier->conflicts += status == RECURD_CONFLICT;
    tier->failed_saves += may_pass(status);
    if (may_pass(status) && sequence)
        owe(tier, sequence);
}

static recurd_status before_publish(struct store_job *job)
{
    return open_file(job, job->checkpoint);
}

static recurd_status publish(struct store_job *job)
{
    const struct store_prefix prefix = store_job_prefix(job);
    return store_publish(job->store, &prefix, job->file, &job->error);
}

static const struct store_step publishing = {STORE_SENDING, before_publish, publish, store_job_end};

static void after_upload(struct store_job *job)
{
    count_upload(job);
    if (job->error.status || !job->checkpoint) {
        store_job_end(job);
        return;
    }
    close(job->file);
    job->file = -1;
    store_job_run(job, &publishing);
}

static void answer_save(struct request *request, const struct error *failure)
{
    const struct checkpoint_request *body = request->body;
    if (failure) {
        request->error = *failure;
        error_wrap(&request->error,
                   "sequence \"%.128s\" is saved on the disk, but not in the store",
                   body->sequence.id);
    }
    request_conclude(request, &(struct checkpoint_reply){request->saved_position});
}

void store_after_save(struct request *request, const struct outcome *saved)
{
    static const struct store_step uploading = {STORE_SENDING, before_upload, upload, after_upload};
    const struct checkpoint_request *body = request->body;
    const bool uploads = body->durability && strcmp(body->durability, "store") == 0;
    struct error error;
    struct store_job *job = NULL;
    request->saved_position = saved->position;
    if (saved->declared)
        error_set(&error, RECURD_INVALID, "it has yet to reach that position; save it again then");
    else if (body->publish && !saved->checkpoint->tokens)
        error_set(&error, RECURD_INVALID, "only a checkpoint with tokens can be published");
    else if (!(job = start(request->server, saved->sequence, &error)) && uploads)
        owe(&request->server->store, saved->sequence);
    if (!job) {
        answer_save(request, &error);
        return;
    }
    if (body->publish) {
        job->checkpoint = (struct checkpoint *)saved->checkpoint;
        job->checkpoint->references++;
        job->prompt = prompt_retain(job->checkpoint->tokens);
    }
    store_job_serve(job, request, answer_save);
    store_job_run(job, uploads ? &uploading : &publishing);
}

/* Uploads that no request waits for */

static void end_background(struct store_job *job)
{
    struct server *server = job->server;
    struct store_tier *tier = &server->store;
    const bool failed = may_pass(job->error.status);
    if (failed && tier->is_draining && !tier->drain_failure.status)
        tier->drain_failure = job->error;
    tier->background_jobs--;
    store_job_end(job);
    if (!failed)
        store_catch_up(server);
}

static void after_owed(struct store_job *job)
{
    count_upload(job);
    if (job->error.status && job->error.status != RECURD_CONFLICT && !may_pass(job->error.status))
        log_line(LOG_LEVEL_WARNING, "sequence \"%.128s\" is not in the store: %s", job->id,
                 job->error.message);
    end_background(job);
}

/* What is owed is the latest save, whatever has happened since. */
static recurd_status before_owed(struct store_job *job)
{
    const struct sequence *sequence = store_job_find(job);
    if (sequence && sequence->model == job->model)
        job->epoch = sequence->epoch;
    return before_upload(job);
}

static void upload_owed(struct server *server)
{
    static const struct store_step uploading = {STORE_SENDING, before_owed, upload, after_owed};
    struct store_tier *tier = &server->store;
    while (tier->is_owed && tier->background_jobs < BACKGROUND_JOBS &&
           !tier->drain_failure.status) {
        struct sequence *sequence = cache_next(&server->cache, &tier->owed_cursor);
        tier->is_owed = sequence != NULL;
        if (!sequence || !sequence->owed_to_store)
            continue;
        struct error too_many;
        struct store_job *job = start(server, sequence, &too_many);
        if (!job) {
            owe(tier, sequence);
            return;
        }
        sequence->owed_to_store = false;
        job->skips_known = true;
        tier->background_jobs++;
        store_job_run(job, &uploading);
    }
}

static void on_moved_out(void *context, const struct outcome *outcome)
{
    (void)outcome;
    end_background(context);
}

/* A copy that another daemon has superseded goes too. One that was used meanwhile stays. */
static void after_idle(struct store_job *job)
{
    struct sequence *sequence = store_job_find(job);
    const bool is_safe =
        !job->error.status || (job->error.status == RECURD_CONFLICT && job->file >= 0);
    count_upload(job);
    if (!is_safe || !sequence || sequence->used != job->used || sequence->tickets_out > 0 ||
        job->server->stopping ||
        cache_remove(&job->server->cache, sequence, &(struct order){on_moved_out, job},
                     &job->error))
        end_background(job);
}

static void on_idle_saved(void *context, const struct outcome *outcome)
{
    static const struct store_step uploading = {STORE_SENDING, before_upload, upload, after_idle};
    struct store_job *job = context;
    job->used = outcome->sequence->used;
    if (outcome->failure)
        end_background(job);
    else
        store_job_run(job, &uploading);
}

/* Looking at a sequence counts as a use, so one that must stay is not looked at again for a while.
 */
static void move_out_idle(struct server *server)
{
    struct cache *cache = &server->cache;
    const int64_t after_ms = server->options.store_after_ms;
    for (int seen = 0; after_ms > 0 && !server->stopping && seen < IDLE_SEQUENCES_SEEN &&
                       server->store.background_jobs < BACKGROUND_JOBS;
         seen++) {
        struct sequence *sequence = TAILQ_FIRST(&cache->by_use);
        if (!sequence || cache->now_ms - sequence->used_ms < after_ms)
            return;
        cache_touch(cache, sequence);
        struct error error;
        struct store_job *job = !sequence->fixed && sequence_will_be_whole(sequence)
                                    ? start(server, sequence, &error)
                                    : NULL;
        if (job && cache_save(cache, sequence, &(struct order){on_idle_saved, job}, &error))
            store_job_end(job);
        else
            server->store.background_jobs += job != NULL;
    }
}

void store_catch_up(struct server *server)
{
    if (!server->stopping || server->store.is_draining)
        upload_owed(server);
    move_out_idle(server);
}

void store_begin_drain(struct server *server)
{
    struct store_tier *tier = &server->store;
    if (!tier->is_open || !server->options.store_drain)
        return;
    tier->is_draining = true;
    int64_t cursor = 0;
    for (struct sequence *each; (each = cache_next(&server->cache, &cursor));)
        if (checkpoint_latest_save(each))
            owe(tier, each);
    upload_owed(server);
}

bool store_is_draining(const struct store_tier *tier)
{
    return tier->is_draining && tier->background_jobs > 0;
}

recurd_status store_check_drained(const struct store_tier *tier, struct error *error)
{
    if (!tier->drain_failure.status && !store_is_draining(tier))
        return RECURD_OK;
    *error = tier->drain_failure;
    if (!error->status)
        error_set(error, RECURD_TIMEOUT, "there was no time");
    return error_wrap(error, "every sequence is saved on the disk, but not all are in the store");
}

/* Deleting */

static recurd_status before_removal(struct store_job *job)
{
    const struct sequence *sequence = store_job_find(job);
    job->is_here = sequence != NULL;
    if (!job->request)
        return error_set(&job->error, RECURD_TIMEOUT, "nobody waits");
    return sequence && (sequence_check_epoch(sequence, job->epoch, &job->error) ||
                        sequence_check_unleased(sequence, &job->error))
               ? job->error.status
               : RECURD_OK;
}

static recurd_status remove_objects(struct store_job *job)
{
    const recurd_status status = store_remove(job->store, job->name, job->is_here, &job->error);
    if (status && status != RECURD_NOT_FOUND)
        error_wrap(&job->error, "cannot delete sequence \"%.128s\" from the store", job->id);
    return status;
}

static void after_removal(struct store_job *job)
{
    if (job->request)
        job->request->found_in_store = job->error.status == RECURD_OK;
    if (job->error.status == RECURD_NOT_FOUND)
        job->error.status = RECURD_OK;
    store_job_end(job);
}

bool store_before_delete(struct request *request)
{
    static const struct store_step removing = {STORE_ASKING, before_removal, remove_objects,
                                               after_removal};
    const struct delete_request *body = request->body;
    if (!request->server->store.is_open || !body->id || strlen(body->id) > LIMIT_ID_BYTES)
        return false;
    struct store_job *job =
        store_job_create(request->server, request->tenant, NULL, body->id, &request->error);
    if (job) {
        job->epoch = body->epoch;
        store_job_serve(job, request, store_job_resume);
        store_job_lock(job, job->name);
        store_job_run(job, &removing);

        /* One that has never been in the store does not depend on it. */
        const struct sequence *here = store_job_find(job);
        if (here && job->blockers == 0 && !here->owed_to_store &&
            !notes_know(&job->store->notes, job->name))
            store_job_make_optional(job);
    }
    return job != NULL;
}
