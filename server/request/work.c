#include "server/request/work.h"

#include "server/io/tiers.h"
#include "server/request/buffers.h"

#include <inttypes.h>

static void run_work(void *context)
{
    struct request *request = context;
    request->error.status = request->work(request);
}

static void run_finish(void *context)
{
    struct request *request = context;
    request->finish(request);
}

static void run_in_pool(uv_work_t *job)
{
    run_work(job->data);
}

static void finish_after_pool(uv_work_t *job, int cancelled)
{
    (void)cancelled;
    run_finish(job->data);
}

void work_in_pool(struct request *request, request_work_fn *work, request_finish_fn *finish)
{
    request->work = work;
    request->finish = finish;
    uv_queue_work(request->services->loop, &request->job, run_in_pool, finish_after_pool);
}

void work_on_buffers(struct request *request, request_work_fn *work, request_finish_fn *finish)
{
    request->work = work;
    request->finish = finish;
    request->chore = (struct chore){run_work, run_finish, request};
    worker_queue(&request->services->buffers->worker, &request->chore);
}

static void finish_turn(void *context, const struct cache_result *result)
{
    struct request *request = context;
    if (result->failure)
        request->error = *result->failure;
    request->finish(request);
}

recurd_status work_in_turn(struct request *request, struct cache_task task, request_work_fn *work,
                           request_finish_fn *finish)
{
    request->work = work;
    request->finish = finish;
    request->task = task;
    request->task.work = work ? run_work : NULL;
    return cache_start_task(request->services->cache, &request->task,
                            &(struct cache_args){finish_turn, request}, &request->error);
}

struct transfer *work_transfer(const struct request *request)
{
    return &request->services->tiers->transfers[io_first_worker(IO_THREAD_SLOT)];
}

static void finish_repeat(struct request *request)
{
    struct receipt *first = request->task.awaited;
    request_answer_again(request, first);
    receipt_release(first);
}

recurd_status work_repeat(struct request *request, struct receipt *receipt,
                          const struct sequence *sequence, int32_t layer)
{
    if (work_in_turn(request, (struct cache_task){.awaited = receipt}, NULL, finish_repeat))
        return request->error.status;
    receipt_retain(receipt);
    error_set(&request->error, RECURD_ALREADY_APPLIED,
              "the request was applied already, and its reply is no longer kept; layer %d of "
              "sequence \"%.128s\" is at position %" PRId64,
              layer, sequence->id, sequence->layers[layer].promised.position);
    return RECURD_OK;
}
