#include "server/commands/layer_op.h"

#include "server/io/tiers.h"
#include "server/request/request.h"

#include <inttypes.h>
#include <stdlib.h>

static recurd_status run_work(struct cache_task *task, struct error *error)
{
    (void)error;
    struct layer_op *op = (struct layer_op *)task;
    struct request *request = op->request;
    request->error.status =
        op->work(op, &request->services->tiers->transfers[io_first_worker(IO_THREAD_SLOT)]);
    return RECURD_OK;
}

static void run_finish(struct cache_task *task, const struct error *failure)
{
    struct layer_op *op = (struct layer_op *)task;
    if (failure)
        op->request->error = *failure;
    op->finish(op);
    free(op);
}

struct layer_op *layer_op_start(struct request *request, struct sequence *sequence, int32_t layer,
                                layer_op_work_fn *work, layer_op_finish_fn *finish)
{
    struct layer_op *op = malloc(sizeof *op);
    if (op)
        *op = (struct layer_op){
            {sequence, layer, .work = work ? run_work : NULL, .finish = run_finish},
            request,
            work,
            finish};
    if (op && cache_start_task(request->services->cache, &op->task, &request->error) == RECURD_OK)
        return op;
    free(op);
    error_set(&request->error, RECURD_NO_MEMORY, "no memory to queue the request");
    return NULL;
}

static void finish_repeat(struct layer_op *op)
{
    request_answer_again(op->request, op->task.awaited);
    receipt_release(op->task.awaited);
}

recurd_status layer_op_repeat(struct request *request, struct receipt *receipt,
                              const struct sequence *sequence, int32_t layer)
{
    struct layer_op *op = layer_op_start(request, NULL, layer, NULL, finish_repeat);
    if (!op)
        return request->error.status;
    op->task.awaited = receipt_retain(receipt);
    error_set(&request->error, RECURD_ALREADY_APPLIED,
              "the request was applied already, and its reply is no longer kept; layer %d of "
              "sequence \"%.128s\" is at position %" PRId64,
              layer, sequence->id, sequence->layers[layer].promised.position);
    return RECURD_OK;
}
