#include "clients/c/transfer/mover.h"

#include "protocol/base/size.h"

#include <limits.h>

size_t mover_bytes_of_pages(const struct selection *selection, int64_t first, int64_t end)
{
    const struct paging *paging = &selection->tensors->paging;
    const size_t last = size_min((size_t)(end * paging->page_tokens), (size_t)selection->position);
    return end > first
               ? (last - (size_t)(first * paging->page_tokens)) * (size_t)paging->token_bytes
               : 0;
}

struct part mover_part(struct mover *self, int64_t index)
{
    const struct plan *plan = &self->plan;
    const struct layout_reply *layout = self->args.layout;
    const recurd_buffer *buffer = self->staging->buffer;
    const int64_t run = index - (layout != NULL);
    size_t offset = 0;
    struct part part = {.request = {.hold = self->args.hold, .borrow = self->borrows},
                        .pending = &self->pendings[index % plan->depth],
                        .reply = &self->replies[index % plan->depth],
                        .event = self->staging->events[index % plan->depth],
                        .lane = &self->staging->lanes[index % STAGING_LANES]};
    if (layout && index == 0) {
        part.request.state = true;
        part.bytes = (size_t)layout->bytes;
    } else {
        const int64_t first = self->args.first_page + run * plan->run_pages;
        const int64_t left = self->args.end_page - first;
        part.request.first = first;
        part.request.count = left < plan->run_pages ? left : plan->run_pages;
        part.bytes = mover_bytes_of_pages(self->selection, first, first + part.request.count);
        offset = plan->state_bytes + (size_t)(run % plan->depth) * plan->run_bytes;
    }
    part.data = self->staging->data + offset;
    if (buffer) {
        part.request.tether = buffer->tether->token;
        part.request.place = (struct shared_place){buffer->number, (int64_t)offset};
    }
    return part;
}

recurd_status mover_queue_kernel(const struct mover *self, const struct part *part, char *dense,
                                 struct error *error)
{
    struct device_stream *stream = part->lane->stream;
    return part->request.state
               ? selection_queue_state(self->selection, stream, self->args.layout, dense, error)
               : selection_queue_pages(self->selection, stream, part->request.first,
                                       part->request.count, dense, error);
}

recurd_status mover_queue_copies(struct mover *self, const struct part *part, struct error *error)
{
    struct device_stream *stream = part->lane->stream;
    char *scratch = part->lane->scratch;
    const bool gathers = self->selection->direction == STRIDED_GATHER;
    if (selection_enter(self->selection, error) ||
        (scratch && !gathers && device_copy(stream, scratch, part->data, part->bytes, error)) ||
        mover_queue_kernel(self, part, scratch ? scratch : part->data, error) ||
        (scratch && gathers && device_copy(stream, part->data, scratch, part->bytes, error)))
        return error->status;
    return device_event_record(part->event, stream, error);
}

recurd_status mover_await_copies(struct device_event *event, struct error *error)
{
    return device_event_wait(event, INT_MAX, error);
}

recurd_status mover_step_out(struct mover *self, struct error *error)
{
    for (int64_t i = 0; i < self->plan.depth; i++)
        if (mover_await_copies(self->staging->events[i], error))
            return error->status;
    selection_leave(self->selection);
    return RECURD_OK;
}

recurd_status mover_send(struct mover *self, int64_t index, struct error *error)
{
    recurd_client *client = self->client;
    const struct part part = mover_part(self, index);
    const bool gathers = self->selection->direction == STRIDED_GATHER;
    if (mover_await_copies(part.event, error) ||
        (client->in_flight_count >= client->limits.max_in_flight && mover_step_out(self, error)))
        return error->status;
    reply_free(*part.reply);
    *part.reply = (struct reply){0};
    *part.pending = (struct pending){.command = gathers ? COMMAND_PUT_PART : COMMAND_GET_PART,
                                     .reply = part.reply};
    if (client_send(client, part.pending, &part.request))
        *error = part.pending->error;
    return part.pending->error.status;
}

recurd_status mover_await_reply(struct mover *self, struct pending *pending, struct error *error)
{
    if (pending->exchange && !link_is_answered(pending->exchange) && mover_step_out(self, error))
        return error->status;
    if (client_settle(self->client, pending))
        *error = pending->error;
    return pending->error.status;
}
