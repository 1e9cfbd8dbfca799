/*
 * What the store is asked before a sequence is opened or made. Taking one over has this order:
 *
 *   look    whose is it?
 *   remove  an older copy here, for good, since it would otherwise count as the owner's
 *   take    the conditional write, and the download
 *   adopt   the file becomes the sequence's save
 *
 * Mistakes in a request are left for its handler to name.
 */
#include "server/log.h"
#include "server/request.h"
#include "server/server.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>

static struct model *find_model(const struct request *request, const char *name,
                                const char *revision)
{
    struct model *model = NULL;
    struct error unknown;
    return !request->server->store.is_open ||
                   cache_find_model(&request->server->cache, request->tenant, name, &model,
                                    &unknown) ||
                   model_check_revision(model, revision, &unknown)
               ? NULL
               : model;
}

static struct sequence *find_sequence(const struct request *request, const char *id)
{
    struct sequence *sequence = NULL;
    struct error absent;
    cache_find(&request->server->cache, request->tenant, id, &sequence, &absent);
    return sequence;
}

static bool is_id(const char *id)
{
    return id && *id && strlen(id) <= LIMIT_ID_BYTES;
}

static struct store_job *start(struct request *request, struct model *model, const char *id)
{
    struct store_job *job =
        store_job_create(request->server, request->tenant, model, id, &request->error);
    if (job)
        store_job_serve(job, request, store_job_resume);
    return job;
}

static recurd_status check_wanted(struct store_job *job)
{
    return job->request ? RECURD_OK : error_set(&job->error, RECURD_TIMEOUT, "nobody waits");
}

/* Files on their way in */

static recurd_status make_file(struct store_job *job)
{
    struct server *server = job->server;
    if (check_wanted(job) ||
        adoption_reserve(&server->cache, job->model, !job->prompt, &job->record, &job->error))
        return job->error.status;
    job->file_name = folder_name(job->record->number, RECORD_SCRATCH);
    return RECURD_OK;
}

static recurd_status create_file(struct store_job *job)
{
    job->file = openat(job->server->tiers.dir.folder, job->file_name.text,
                       O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    return folder_failure(job->file < 0 ? errno : 0, "create", job->file_name.text, &job->error);
}

static void end_opening(struct store_job *job)
{
    if (job->error.status)
        error_wrap(&job->error, "cannot open sequence \"%.128s\" from the store", job->id);
    store_job_end(job);
}

static void end_bringing(struct store_job *job)
{
    if (job->prompt && job->error.status && job->error.status != RECURD_TIMEOUT)
        log_line(LOG_LEVEL_WARNING, "a published prefix is not used: %s", job->error.message);
    end_opening(job);
}

static void on_adopted(void *context, const struct outcome *outcome)
{
    struct store_job *job = context;
    struct store_tier *tier = &job->server->store;
    if (outcome->failure)
        job->error = *outcome->failure;
    else if (job->prompt)
        tier->prefix_hits++;
    else
        tier->takeovers++;
    if (!outcome->failure && job->request)
        job->request->found_in_store = true;
    end_bringing(job);
}

static void adopt(struct store_job *job)
{
    const struct order order = {on_adopted, job};
    if (job->error.status ||
        cache_adopt(&job->server->cache, job->model, job->prompt ? NULL : job->id, job->record,
                    &order, &job->error))
        end_bringing(job);
    else
        job->record = NULL;
}

/* Opening */

static recurd_status take(struct store_job *job)
{
    if (create_file(job))
        return job->error.status;
    return store_take(job->store, job->name, &job->stored_model, job->file, &job->error);
}

static void after_take(struct store_job *job)
{
    if (job->error.status != RECURD_NOT_FOUND) {
        adopt(job);
        return;
    }
    job->error.status = RECURD_OK; /* it was deleted meanwhile */
    store_job_end(job);
}

static recurd_status before_look(struct store_job *job)
{
    job->is_here = store_job_find(job) != NULL;
    return check_wanted(job);
}

/* What is noted about an id that is not here is of a copy that has gone. */
static recurd_status look(struct store_job *job)
{
    if (!job->is_here)
        notes_forget(&job->store->notes, job->name);
    return store_look(job->store, job->name, job->model && !job->prompt ? &job->stored_model : NULL,
                      &job->standing, &job->error);
}

static void after_look(struct store_job *job);
static const struct store_step looking = {STORE_ASKING, before_look, look, after_look};

static void on_removed(void *context, const struct outcome *outcome)
{
    struct store_job *job = context;
    if (!outcome->failure) {
        store_job_run(job, &looking);
        return;
    }
    job->error = *outcome->failure;
    end_opening(job);
}

static bool is_outdated(const struct store_job *job)
{
    return job->standing == STORE_FOREIGN || job->standing == STORE_DELETED;
}

static void after_look(struct store_job *job)
{
    static const struct store_step taking = {STORE_FETCHING, make_file, take, after_take};
    struct sequence *sequence = store_job_find(job);
    if (job->error.status || !job->request ||
        (sequence ? !is_outdated(job) : job->standing == STORE_ABSENT))
        end_opening(job);
    else if (!sequence)
        store_job_run(job, &taking);
    else if (cache_remove(&job->server->cache, sequence, &(struct order){on_removed, job},
                          &job->error))
        end_bringing(job);
}

static recurd_status check(struct store_job *job)
{
    return store_look(job->store, job->name, NULL, &job->standing, &job->error);
}

/* If another request has begun to replace the copy here, this one must not create a new one. */
static void resume_if_here(struct request *request, const struct error *failure)
{
    const char *id = ((const struct open_request *)request->body)->id;
    if (!find_sequence(request, id))
        error_set(&request->error, RECURD_BUSY, "sequence \"%.128s\" is moving; try again", id);
    store_job_resume(request, failure);
}

/* The check takes no lock, so that it does not wait for the sequence's own upload. */
static void after_check(struct store_job *job)
{
    if (!job->request || (store_job_find(job) && (job->error.status || !is_outdated(job)))) {
        store_job_end(job);
        return;
    }
    job->is_optional = false;
    store_job_serve(job, job->request, store_job_resume);
    store_job_lock(job, job->name);
    store_job_run(job, &looking);
}

bool store_before_open(struct request *request)
{
    static const struct store_step checking = {STORE_ASKING, check_wanted, check, after_check};
    const struct open_request *open = request->body;
    struct model *model = find_model(request, open->model, open->revision);
    if (!model || !is_id(open->id))
        return false;
    if (open->mode && strcmp(open->mode, "new") == 0)
        return store_before_creation(request, open->id);
    const struct sequence *here = find_sequence(request, open->id);
    if (here && here->model != model)
        return false;
    struct store_job *job = start(request, model, open->id);
    if (!job)
        return false;
    if (here) {
        job->let_go = resume_if_here;
        store_job_make_optional(job);
    } else {
        store_job_lock(job, job->name);
    }
    store_job_run(job, here ? &checking : &looking);
    return true;
}

/* Prefixes */

static recurd_status match(struct store_job *job)
{
    const struct store_prefix prefix = store_job_prefix(job);
    return store_match(job->store, &prefix, &job->match, &job->error);
}

static size_t longest_here(const struct store_job *job)
{
    const struct checkpoint *found =
        prefixes_find(&job->server->cache.prefixes, job->model, job->prompt);
    return found ? (size_t)found->position : 0;
}

/* Another look-up may have brought it while this one waited for the lock. */
static recurd_status before_fetch(struct store_job *job)
{
    if (longest_here(job) >= job->match.token_count)
        return error_set(&job->error, RECURD_TIMEOUT, "it is here already");
    return make_file(job);
}

static recurd_status fetch(struct store_job *job)
{
    if (create_file(job))
        return job->error.status;
    return store_fetch(job->store, job->match.key, job->match.bytes, job->file, &job->error);
}

static void after_match(struct store_job *job)
{
    static const struct store_step fetching = {STORE_FETCHING, before_fetch, fetch, adopt};
    if (job->error.status || !job->request || longest_here(job) >= job->match.token_count) {
        store_job_end(job);
        return;
    }
    store_job_allow(job, job->server->options.store_timeout_ms);
    store_job_lock(job, job->match.key);
    store_job_run(job, &fetching);
}

static void match_or_end(struct store_job *job)
{
    static const struct store_step matching = {STORE_ASKING, check_wanted, match, after_match};
    if (job->prompt && longest_here(job) < job->prompt->count) {
        store_job_make_optional(job);
        store_job_run(job, &matching);
    } else {
        store_job_end(job);
    }
}

/* New ids. If the store cannot be asked, the first save to it settles whose the id is. */

static void after_claim(struct store_job *job)
{
    if (job->error.status) {
        store_job_end(job);
    } else if (job->is_here || job->standing == STORE_ABSENT) {
        match_or_end(job);
    } else {
        job->is_optional = false;
        error_set(&job->error, RECURD_CONFLICT, "sequence \"%.128s\" exists already, in the store",
                  job->id);
        store_job_end(job);
    }
}

static bool claim(struct store_job *job)
{
    static const struct store_step claiming = {STORE_ASKING, before_look, look, after_claim};
    if (job) {
        store_job_lock(job, job->name);
        store_job_run(job, &claiming);
        if (job->blockers == 0) /* or else that id may be on its way here */
            store_job_make_optional(job);
    }
    return job != NULL;
}

bool store_before_creation(struct request *request, const char *id)
{
    return request->server->store.is_open && is_id(id) && !find_sequence(request, id) &&
           claim(start(request, NULL, id));
}

bool store_before_lookup(struct request *request, struct prompt *prompt)
{
    const struct lookup_request *body = request->body;
    struct model *model = find_model(request, body->model, body->revision);
    if (!model || (body->id && !is_id(body->id)))
        return false;
    const bool creates = body->id && !find_sequence(request, body->id);
    const struct checkpoint *found = prefixes_find(&request->server->cache.prefixes, model, prompt);
    if (!creates && (size_t)(found ? found->position : 0) == prompt->count)
        return false;
    struct store_job *job = start(request, model, body->id);
    if (!job)
        return false;
    job->prompt = prompt_retain(prompt);
    if (creates)
        return claim(job);
    match_or_end(job);
    return true;
}
