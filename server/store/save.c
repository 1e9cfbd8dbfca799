/*
 * Saves that go on to the store. An upload takes the sequence's latest save on the
 * disk when its turn comes, so saves that pile up behind a slow store become one.
 */
#include "server/store/save.h"

#include "server/io/tiers.h"
#include "server/request/request.h"
#include "server/store/tier.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

/* The descriptor keeps the bytes, whatever becomes of the name. A sweep may be renaming it now. */
static recurd_status open_file(struct store_job *job, const struct checkpoint *checkpoint)
{
    const struct disk_file *disk_file = checkpoint ? checkpoint->disk_file : NULL;
    if (!disk_file)
        return error_set(&job->error, RECURD_NOT_FOUND, "it has no save on the disk any more");
    const int folder = job->services->tiers->dir.folder;
    const struct file_name name = state_dir_file_name(disk_file->number, disk_file->role);
    job->file = openat(folder, name.text, O_RDONLY | O_CLOEXEC);
    if (job->file < 0 && disk_file->listed && disk_file->swept_to < FILE_GONE)
        job->file = openat(folder, state_dir_file_name(disk_file->number, disk_file->swept_to).text,
                           O_RDONLY | O_CLOEXEC);
    return state_dir_failure(job->file < 0 ? errno : 0, "open", name.text, &job->error);
}

struct store_job *store_upload_job(struct services *services, const struct sequence *sequence,
                                   struct error *error)
{
    struct store_job *job =
        store_job_create(services, sequence->model->tenant, sequence->model, sequence->id, error);
    if (job) {
        job->epoch = sequence->epoch;
        store_job_lock(job, job->name);
    }
    return job;
}

void store_owe(struct store_tier *tier, struct sequence *sequence)
{
    sequence->owed_to_store = true;
    tier->is_owed = true;
    tier->owed_cursor = 0;
}

recurd_status store_before_upload(struct store_job *job)
{
    const struct sequence *sequence = store_job_find(job);
    if (!sequence || sequence->epoch != job->epoch)
        return error_set(&job->error, RECURD_CONFLICT,
                         "it has since been deleted, rewound, or taken over by another owner");
    return open_file(job, checkpoint_latest_save(sequence));
}

recurd_status store_upload(struct store_job *job)
{
    if (job->skips_known && store_has_file(job->store, job->name, job->file))
        return RECURD_OK;
    return store_save(job->store, job->name, &job->stored_model, job->file, &job->error);
}

bool store_may_pass(recurd_status status)
{
    return status == RECURD_STORAGE || status == RECURD_BUSY || status == RECURD_NO_MEMORY;
}

void store_count_upload(struct store_job *job)
{
    struct store_tier *tier = job->services->store;
    struct sequence *sequence = store_job_find(job);
    const recurd_status status = job->error.status;
    tier->saves += status == RECURD_OK;
    tier->conflicts += status == RECURD_CONFLICT;
    tier->failed_saves += store_may_pass(status);
    if (store_may_pass(status) && sequence)
        store_owe(tier, sequence);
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
    store_count_upload(job);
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

void store_after_save(struct request *request, const struct cache_result *saved)
{
    static const struct store_step uploading = {STORE_SENDING, store_before_upload, store_upload,
                                                after_upload};
    const struct checkpoint_request *body = request->body;
    const bool uploads = body->durability && strcmp(body->durability, "store") == 0;
    struct error error;
    struct store_job *job = NULL;
    request->saved_position = saved->position;
    if (saved->declared)
        error_set(&error, RECURD_INVALID, "it has yet to reach that position; save it again then");
    else if (body->publish && !saved->checkpoint->tokens)
        error_set(&error, RECURD_INVALID, "only a checkpoint with tokens can be published");
    else if (!(job = store_upload_job(request->services, saved->sequence, &error)) && uploads)
        store_owe(request->services->store, saved->sequence);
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
