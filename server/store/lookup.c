/* What the store is asked before a prefix is sought, or a sequence is made. */
#include "server/request/request.h"
#include "server/store/arrival.h"
#include "server/store/tier.h"

/* Prefixes */

static recurd_status match(struct store_job *job)
{
    const struct store_prefix prefix = store_job_prefix(job);
    return store_match(job->store, &prefix, &job->match, &job->error);
}

static size_t longest_here(const struct store_job *job)
{
    const struct checkpoint *found =
        prefixes_find(&job->services->cache->prefixes, job->model, job->prompt);
    return found ? (size_t)found->position : 0;
}

/* Another look-up may have brought it while this one waited for the lock. */
static recurd_status before_fetch(struct store_job *job)
{
    if (longest_here(job) >= job->match.token_count)
        return error_set(&job->error, RECURD_TIMEOUT, "it is here already");
    return arrival_reserve_file(job);
}

static recurd_status fetch(struct store_job *job)
{
    if (arrival_create_file(job))
        return job->error.status;
    return store_fetch(job->store, job->match.key, job->match.bytes, job->file, &job->error);
}

static void after_match(struct store_job *job)
{
    static const struct store_step fetching = {STORE_FETCHING, before_fetch, fetch, arrival_import};
    if (job->error.status || !job->request || longest_here(job) >= job->match.token_count) {
        store_job_end(job);
        return;
    }
    store_job_allow(job, job->services->options->store_timeout_ms);
    store_job_lock(job, job->match.key);
    store_job_run(job, &fetching);
}

static void match_or_end(struct store_job *job)
{
    static const struct store_step matching = {STORE_ASKING, arrival_check_wanted, match,
                                               after_match};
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
    static const struct store_step claiming = {STORE_ASKING, arrival_before_look, arrival_look,
                                               after_claim};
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
    return request->services->store->is_open && arrival_is_id(id) &&
           !arrival_find_sequence(request, id) && claim(arrival_start(request, NULL, id));
}

bool store_before_lookup(struct request *request, struct prompt *prompt)
{
    const struct lookup_request *body = request->body;
    struct model *model = arrival_find_model(request, body->model, body->revision);
    if (!model || (body->id && !arrival_is_id(body->id)))
        return false;
    const bool creates = body->id && !arrival_find_sequence(request, body->id);
    const struct checkpoint *found =
        prefixes_find(&request->services->cache->prefixes, model, prompt);
    if (!creates && (size_t)(found ? found->position : 0) == prompt->count)
        return false;
    struct store_job *job = arrival_start(request, model, body->id);
    if (!job)
        return false;
    job->prompt = prompt_retain(prompt);
    if (creates)
        return claim(job);
    match_or_end(job);
    return true;
}
