#include "server/commands/layer_op.h"

#include "cache/engine/residency.h"
#include "server/request/request.h"

#include <inttypes.h>
#include <stdlib.h>

recurd_status layer_ops_init(struct layer_ops *layer_ops, uv_loop_t *loop, struct device *device,
                             struct cache *cache, struct error *error)
{
    *layer_ops = (struct layer_ops){.cache = cache};
    TAILQ_INIT(&layer_ops->waiting);
    if (transfer_init(&layer_ops->transfer, device, &cache->pool, error))
        return error->status;
    return worker_start(&layer_ops->worker, loop, error);
}

void layer_ops_destroy(struct layer_ops *layer_ops)
{
    worker_stop(&layer_ops->worker);
    transfer_destroy(&layer_ops->transfer);
}

static int32_t ticket_count(const struct sequence *sequence, int32_t layer)
{
    if (!sequence)
        return 0;
    return layer == EVERY_LAYER ? sequence->model->layer_count : 1;
}

static int32_t ticket_layer(const struct layer_op *op, int32_t ticket)
{
    return op->layer == EVERY_LAYER ? ticket : op->layer;
}

struct layer_op *layer_ops_add(struct layer_ops *layer_ops, struct request *request,
                               struct sequence *sequence, int32_t layer)
{
    const int32_t tickets = ticket_count(sequence, layer);
    struct layer_op *op = calloc(1, sizeof *op + (size_t)tickets * sizeof op->tickets[0]);
    if (!op) {
        error_set(&request->error, RECURD_NO_MEMORY, "no memory to queue the request");
        return NULL;
    }
    op->request = request;
    op->sequence = sequence;
    op->layer = layer;
    for (int32_t i = 0; i < tickets; i++)
        op->tickets[i] = sequence_take_ticket(sequence, ticket_layer(op, i));
    TAILQ_INSERT_TAIL(&layer_ops->waiting, op, link);
    return op;
}

static void finish_repeat(struct layer_op *op)
{
    request_answer_again(op->request, op->awaited);
    receipt_release(op->awaited);
}

recurd_status layer_ops_add_repeat(struct layer_ops *layer_ops, struct request *request,
                                   struct receipt *receipt, const struct sequence *sequence,
                                   int32_t layer)
{
    struct layer_op *op = layer_ops_add(layer_ops, request, NULL, layer);
    if (!op)
        return request->error.status;
    op->awaited = receipt_retain(receipt);
    op->finish = finish_repeat;
    error_set(&request->error, RECURD_ALREADY_APPLIED,
              "the request was applied already, and its reply is no longer kept; layer %d of "
              "sequence \"%.128s\" is at position %" PRId64,
              layer, sequence->id, sequence->layers[layer].promised.position);
    return RECURD_OK;
}

static bool is_ready(const struct layer_op *op)
{
    for (int32_t i = ticket_count(op->sequence, op->layer) - 1; i >= 0; i--)
        if (!sequence_is_serving(op->sequence, ticket_layer(op, i), op->tickets[i]))
            return false;
    return !op->awaited || op->awaited->answered;
}

static bool awaits_slot(struct layer_ops *layer_ops, struct layer_op *op)
{
    recurd_status status = RECURD_OK;
    const int32_t layers = op->needs_slot ? ticket_count(op->sequence, op->layer) : 0;
    for (int32_t i = 0; i < layers && status == RECURD_OK; i++)
        status = residency_ready(layer_ops->cache, op->sequence, ticket_layer(op, i),
                                 &op->request->error);
    op->halted = status != RECURD_OK && status != CACHE_WAIT;
    return status == CACHE_WAIT;
}

static void finish(struct layer_ops *layer_ops, struct layer_op *op)
{
    const int32_t tickets = ticket_count(op->sequence, op->layer);
    op->finish(op);
    for (int32_t i = 0; i < tickets; i++)
        cache_return_ticket(layer_ops->cache, op->sequence, ticket_layer(op, i));
    free(op);
}

static void work(void *context)
{
    struct layer_ops *layer_ops = context;
    struct layer_op *op = layer_ops->working;
    op->request->error.status = op->work(op, &layer_ops->transfer);
}

static void on_worked(void *context)
{
    struct layer_ops *layer_ops = context;
    finish(layer_ops, layer_ops->working);
}

bool layer_ops_pump(struct layer_ops *layer_ops)
{
    bool finished = false;
    for (struct layer_op *op = TAILQ_FIRST(&layer_ops->waiting), *next; op; op = next) {
        next = TAILQ_NEXT(op, link);
        if ((op->work && worker_is_busy(&layer_ops->worker)) || !is_ready(op) ||
            awaits_slot(layer_ops, op))
            continue;
        TAILQ_REMOVE(&layer_ops->waiting, op, link);
        if (op->work && !op->halted) {
            layer_ops->working = op;
            worker_run(&layer_ops->worker, work, on_worked, layer_ops);
        } else {
            finish(layer_ops, op);
            finished = true;
        }
    }
    return finished;
}
