#include "server/commands/sequence_status.h"

#include "cache/cache.h"
#include "server/commands/layer_op.h"
#include "server/request/request.h"

/* The request's state is each layer's progress, and then each layer's standing. */
static recurd_status read_progress(struct layer_op *op, struct transfer *transfer)
{
    return transfer_read_progress(transfer, &op->task.sequence->slot,
                                  op->task.sequence->model->layer_count, op->request->state,
                                  &op->request->error);
}

struct layer_op *sequence_status_add(struct request *request, struct sequence *sequence,
                                     void (*finish)(struct layer_op *op))
{
    const size_t layer_bytes = sizeof(struct advance_progress) + sizeof(struct standing);
    if (!request_allocate(request, (size_t)sequence->model->layer_count * layer_bytes))
        return NULL;
    return layer_op_start(request, sequence, EVERY_LAYER,
                          sequence->lease.phase == LEASE_HELD ? read_progress : NULL, finish);
}

static bool has_read(const struct layer_op *op)
{
    return op->work == read_progress && op->request->error.status == RECURD_OK;
}

const struct advance_progress *sequence_status_progress(const struct layer_op *op)
{
    return has_read(op) ? op->request->state : NULL;
}

struct wire_list sequence_status_standings(const struct layer_op *op)
{
    struct sequence *sequence = op->task.sequence;
    const int32_t count = sequence->model->layer_count;
    struct advance_progress *progress = op->request->state;
    struct standing *layers = (struct standing *)(progress + count);
    if (has_read(op) && sequence->lease.phase == LEASE_HELD)
        lease_observe(sequence, progress);
    for (int32_t layer = 0; layer < count; layer++)
        layers[layer] = sequence_standing(sequence, layer);
    return (struct wire_list){layers, (size_t)count, NULL};
}
