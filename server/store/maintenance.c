/* Uploads that no request waits for: those that failed, idle sequences, and the drain. */
#include "server/observe/log.h"
#include "server/request/services.h"
#include "server/store/save.h"
#include "server/store/tier.h"

enum {
    BACKGROUND_JOBS = 2 * STORE_TRANSFERS,
    IDLE_SEQUENCES_SEEN = 256 /* at a time */
};

static void end_background(struct store_job *job)
{
    struct services *services = job->services;
    struct store_tier *tier = services->store;
    const bool failed = store_may_pass(job->error.status);
    if (failed && tier->is_draining && !tier->drain_failure.status)
        tier->drain_failure = job->error;
    tier->background_jobs--;
    store_job_end(job);
    if (!failed)
        store_catch_up(services);
}

static void after_owed(struct store_job *job)
{
    store_count_upload(job);
    if (job->error.status && job->error.status != RECURD_CONFLICT &&
        !store_may_pass(job->error.status))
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
    return store_before_upload(job);
}

static void upload_owed(struct services *services)
{
    static const struct store_step uploading = {STORE_SENDING, before_owed, store_upload,
                                                after_owed};
    struct store_tier *tier = services->store;
    while (tier->is_owed && tier->background_jobs < BACKGROUND_JOBS &&
           !tier->drain_failure.status) {
        struct sequence *sequence = cache_next(services->cache, &tier->owed_cursor);
        tier->is_owed = sequence != NULL;
        if (!sequence || !sequence->owed_to_store)
            continue;
        struct error too_many;
        struct store_job *job = store_upload_job(services, sequence, &too_many);
        if (!job) {
            store_owe(tier, sequence);
            return;
        }
        sequence->owed_to_store = false;
        job->skips_known = true;
        tier->background_jobs++;
        store_job_run(job, &uploading);
    }
}

static void on_moved_out(void *context, const struct cache_result *result)
{
    (void)result;
    end_background(context);
}

/* A copy that another daemon has superseded goes too. One that was used meanwhile stays. */
static void after_idle(struct store_job *job)
{
    struct sequence *sequence = store_job_find(job);
    const bool is_safe =
        !job->error.status || (job->error.status == RECURD_CONFLICT && job->file >= 0);
    store_count_upload(job);
    if (!is_safe || !sequence || sequence->used != job->used || sequence->tickets_out > 0 ||
        job->services->stopping ||
        cache_remove(job->services->cache, sequence, &(struct cache_args){on_moved_out, job},
                     &job->error))
        end_background(job);
}

static void on_idle_saved(void *context, const struct cache_result *result)
{
    static const struct store_step uploading = {STORE_SENDING, store_before_upload, store_upload,
                                                after_idle};
    struct store_job *job = context;
    job->used = result->sequence->used;
    if (result->failure)
        end_background(job);
    else
        store_job_run(job, &uploading);
}

/* Looking at a sequence counts as a use, so one that must stay is not looked at again for a while.
 */
static void move_out_idle(struct services *services)
{
    struct cache *cache = services->cache;
    const int64_t after_ms = services->options->store_after_ms;
    for (int seen = 0; after_ms > 0 && !services->stopping && seen < IDLE_SEQUENCES_SEEN &&
                       services->store->background_jobs < BACKGROUND_JOBS;
         seen++) {
        struct sequence *sequence = TAILQ_FIRST(&cache->by_use);
        if (!sequence || cache->now_ms - sequence->used_ms < after_ms)
            return;
        cache_touch(cache, sequence);
        struct error error;
        struct store_job *job = !sequence->fixed && sequence_will_be_whole(sequence)
                                    ? store_upload_job(services, sequence, &error)
                                    : NULL;
        if (job && cache_save(cache, sequence, &(struct cache_args){on_idle_saved, job}, &error))
            store_job_end(job);
        else
            services->store->background_jobs += job != NULL;
    }
}

void store_catch_up(struct services *services)
{
    if (!services->stopping || services->store->is_draining)
        upload_owed(services);
    move_out_idle(services);
}

void store_begin_drain(struct services *services)
{
    struct store_tier *tier = services->store;
    if (!tier->is_open || !services->options->store_drain)
        return;
    tier->is_draining = true;
    int64_t cursor = 0;
    for (struct sequence *each; (each = cache_next(services->cache, &cursor));)
        if (checkpoint_latest_save(each))
            store_owe(tier, each);
    upload_owed(services);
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
