#include "server/commands/sequence_status.h"

#include "server/request/work.h"

static recurd_status read_progress(struct request *request)
{
    const struct sequence *sequence = request->task.sequence;
    const int32_t count = sequence->model->layer_count;
    struct advance_progress *progress = request_array(request, (size_t)count, sizeof *progress);
    if (progress && !transfer_read_progress(work_transfer(request), &sequence->slot, count,
                                            progress, &request->error))
        ((struct sequence_status *)request->state)->progress = progress;
    return request->error.status;
}

recurd_status sequence_status_add(struct request *request, struct sequence *sequence,
                                  bool needs_slot, request_finish_fn *finish)
{
    struct sequence_status *self = request_allocate(
        request, sizeof *self + (size_t)sequence->model->layer_count * sizeof *self->layers);
    if (!self)
        return request->error.status;
    self->tier = sequence_tier(sequence);
    return work_in_turn(request, (struct cache_task){sequence, EVERY_LAYER, needs_slot},
                        sequence->lease.phase == LEASE_HELD ? read_progress : NULL, finish);
}

struct wire_list sequence_status_standings(const struct request *request)
{
    struct sequence_status *self = request->state;
    struct sequence *sequence = request->task.sequence;
    if (self->progress && sequence->lease.phase == LEASE_HELD)
        lease_observe(sequence, self->progress);
    for (int32_t layer = 0; layer < sequence->model->layer_count; layer++)
        self->layers[layer] = sequence_standing(sequence, layer);
    return (struct wire_list){self->layers, (size_t)sequence->model->layer_count, NULL};
}
