#include "server/commands/sequence_status.h"

#include "cache/ops/lease.h"
#include "server/request/request.h"
#include "server/server.h"

/* The request's state is each layer's progress, and then each layer's standing. */
static recurd_status read_progress(struct job *job, struct transfer *transfer)
{
    return transfer_read_progress(transfer, &job->sequence->slot, job->sequence->model->layer_count,
                                  job->request->state, &job->request->error);
}

struct job *survey_add(struct request *request, struct sequence *sequence,
                       void (*finish)(struct job *job))
{
    const size_t layer_bytes = sizeof(struct advance_progress) + sizeof(struct standing);
    if (!request_allocate(request, (size_t)sequence->model->layer_count * layer_bytes))
        return NULL;
    struct job *job = jobs_add(&request->server->jobs, request, sequence, JOB_EVERY_LAYER);
    if (job) {
        job->work = sequence->lease.phase == LEASE_HELD ? read_progress : NULL;
        job->finish = finish;
    }
    return job;
}

static bool has_read(const struct job *job)
{
    return job->work == read_progress && job->request->error.status == RECURD_OK;
}

const struct advance_progress *survey_progress(const struct job *job)
{
    return has_read(job) ? job->request->state : NULL;
}

struct wire_list survey_standings(const struct job *job)
{
    struct sequence *sequence = job->sequence;
    const int32_t count = sequence->model->layer_count;
    struct advance_progress *progress = job->request->state;
    struct standing *layers = (struct standing *)(progress + count);
    if (has_read(job) && sequence->lease.phase == LEASE_HELD)
        lease_observe(sequence, progress);
    for (int32_t layer = 0; layer < count; layer++)
        layers[layer] = sequence_standing(sequence, layer);
    return (struct wire_list){layers, (size_t)count, NULL};
}
