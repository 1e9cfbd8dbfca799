#include "clients/c/transfer/parts.h"

#include "clients/c/connection/parcel.h"
#include "clients/c/transfer/staging.h"
#include "protocol/base/size.h"

#include <limits.h>

enum {
    RUN_BYTES = 16 << 20, /* a third of a millisecond on the bus, which hides a request */
    LEAST_DEPTH = 3,      /* one part in the daemon, one queued on the device, and one running */
    ALIGNMENT = 4096
};

/* How a tensor set's transfers are cut. The staging has the state, and then `depth` runs. */
struct plan {
    struct reply layout; /* all zero if no state moves */
    size_t state_bytes;
    int64_t run_pages;
    size_t run_bytes;
    int64_t depth;
};

struct mover {
    recurd_client *client;
    struct selection *selection;
    struct parts_args args;
    struct plan plan;
    int64_t count; /* of parts */
    struct staging *staging;
    struct pending pendings[STAGING_MOST_PARTS];
};

struct part {
    struct part_request request;
    size_t bytes;
    char *data; /* in the staging memory */
    struct pending *pending;
    struct device_event *event;
};

static recurd_status make_plan(recurd_client *client, const char *model,
                               const recurd_tensor_set *tensors, struct plan *plan,
                               struct error *error)
{
    const size_t page_bytes = (size_t)(tensors->paging.page_tokens * tensors->paging.token_bytes);
    *plan = (struct plan){.run_pages = 1, .depth = STAGING_MOST_PARTS};
    if (page_bytes > 0 && page_bytes < RUN_BYTES)
        plan->run_pages = (int64_t)(RUN_BYTES / page_bytes);
    plan->run_bytes = size_round_up((size_t)plan->run_pages * page_bytes, ALIGNMENT);
    while (plan->depth > LEAST_DEPTH &&
           (size_t)plan->depth * plan->run_bytes > (size_t)STAGING_MOST_PARTS * RUN_BYTES)
        plan->depth--;
    if (!model)
        return RECURD_OK;
    /* A daemon that was restarted on another device may lay out its slots differently. */
    const struct layout_reply *layout =
        client_ask(client, COMMAND_LAYOUT, &(struct model_request){model}, error);
    if (!layout)
        return error->status;
    plan->state_bytes = size_round_up((size_t)layout->bytes, ALIGNMENT);
    plan->layout = client_keep_reply(client);
    return RECURD_OK;
}

/* For a transfer of so many runs. A lone one takes only its own room, which is `pages_bytes`. */
static struct staging_need need_of(const struct plan *plan, struct device *device, int64_t runs,
                                   size_t pages_bytes)
{
    const size_t runs_bytes = (size_t)plan->depth * plan->run_bytes;
    if (runs > 1)
        pages_bytes = size_min((size_t)runs * plan->run_bytes, runs_bytes);
    return (struct staging_need){
        .device = device,
        .bytes = plan->state_bytes + pages_bytes,
        .most_bytes = plan->state_bytes + runs_bytes,
        .part_bytes = plan->state_bytes > plan->run_bytes ? plan->state_bytes : plan->run_bytes};
}

static size_t bytes_of_pages(const struct selection *selection, int64_t first, int64_t end)
{
    const struct paging *paging = &selection->tensors->paging;
    const size_t last = size_min((size_t)(end * paging->page_tokens), (size_t)selection->position);
    return end > first
               ? (last - (size_t)(first * paging->page_tokens)) * (size_t)paging->token_bytes
               : 0;
}

static struct part part_at(struct mover *self, int64_t index)
{
    const struct plan *plan = &self->plan;
    const struct layout_reply *layout = plan->layout.body;
    const recurd_buffer *buffer = self->staging->buffer;
    const int64_t run = index - (layout != NULL);
    size_t offset = 0;
    struct part part = {.request = {.hold = self->args.hold},
                        .pending = &self->pendings[index % plan->depth],
                        .event = self->staging->events[index % plan->depth]};
    if (layout && index == 0) {
        part.request.state = true;
        part.bytes = (size_t)layout->bytes;
    } else {
        const int64_t first = self->args.first_page + run * plan->run_pages;
        const int64_t left = self->args.end_page - first;
        part.request.first = first;
        part.request.count = left < plan->run_pages ? left : plan->run_pages;
        part.bytes = bytes_of_pages(self->selection, first, first + part.request.count);
        offset = plan->state_bytes + (size_t)(run % plan->depth) * plan->run_bytes;
    }
    part.data = self->staging->data + offset;
    if (buffer) {
        part.request.tether = buffer->tether->token;
        part.request.place = (struct shared_place){buffer->number, (int64_t)offset};
    }
    return part;
}

/* Queues the part's gather or scatter, its copy over the bus if it needs one, and its event. */
static recurd_status queue_copies(struct mover *self, const struct part *part, struct error *error)
{
    struct selection *selection = self->selection;
    struct device_stream *stream = self->staging->stream;
    char *scratch = self->staging->scratch;
    char *dense = scratch ? scratch : part->data;
    const bool gathers = selection->direction == STRIDED_GATHER;
    if (selection_enter(selection, error) ||
        (scratch && !gathers && device_copy(stream, scratch, part->data, part->bytes, error)) ||
        (part->request.state
             ? selection_queue_state(selection, stream, self->plan.layout.body, dense, error)
             : selection_queue_pages(selection, stream, part->request.first, part->request.count,
                                     dense, error)) ||
        (scratch && gathers && device_copy(stream, part->data, scratch, part->bytes, error)))
        return error->status;
    return device_event_record(part->event, stream, error);
}

/* There is no time limit, since the caller must never get its tensors back under a running copy. */
static recurd_status await_copies(struct device_event *event, struct error *error)
{
    return device_event_wait(event, INT_MAX, error);
}

/* Before a wait for the daemon: lets the copies finish, and gives the tensors back meanwhile. */
static recurd_status step_out(struct mover *self, struct error *error)
{
    for (int64_t i = 0; i < self->plan.depth; i++)
        if (await_copies(self->staging->events[i], error))
            return error->status;
    selection_leave(self->selection);
    return RECURD_OK;
}

/* Waits first for the copies that use the part's memory. */
static recurd_status send_part(struct mover *self, int64_t index, struct error *error)
{
    recurd_client *client = self->client;
    const struct part part = part_at(self, index);
    const bool gathers = self->selection->direction == STRIDED_GATHER;
    if (await_copies(part.event, error) ||
        (client->in_flight_count >= client->limits.max_in_flight && step_out(self, error)))
        return error->status;
    *part.pending = (struct pending){.command = gathers ? COMMAND_PUT_PART : COMMAND_GET_PART};
    if (client_send(client, part.pending, &part.request))
        *error = part.pending->error;
    return part.pending->error.status;
}

static recurd_status await_reply(struct mover *self, struct pending *pending, struct error *error)
{
    if (pending->exchange && !link_is_answered(pending->exchange) && step_out(self, error))
        return error->status;
    if (client_settle(self->client, pending))
        *error = pending->error;
    return pending->error.status;
}

/* A part is sent while the next is gathered. */
static recurd_status write_shared(struct mover *self, struct error *error)
{
    for (int64_t i = 0; i < self->count; i++) {
        const struct part part = part_at(self, i);
        if (await_reply(self, part.pending, error) || queue_copies(self, &part, error) ||
            (i > 0 && send_part(self, i - 1, error)))
            return error->status;
    }
    if (step_out(self, error))
        return error->status;
    selection_close(self->selection);
    return send_part(self, self->count - 1, error);
}

/* Requests stay one short of the depth, so that the device has work while one is sent. */
static recurd_status read_shared(struct mover *self, struct error *error)
{
    int64_t asked = 0;
    for (int64_t i = 0; i < self->count; i++) {
        for (; asked < self->count && asked < i + self->plan.depth - 1; asked++)
            if (send_part(self, asked, error))
                return error->status;
        const struct part part = part_at(self, i);
        if (await_reply(self, part.pending, error) || queue_copies(self, &part, error))
            return error->status;
    }
    return step_out(self, error);
}

static recurd_status write_inline(struct mover *self, struct part *part, struct error *error)
{
    if (queue_copies(self, part, error) || step_out(self, error) ||
        !parcel_ask(self->client, COMMAND_PUT_PART, &part->request, &part->request.payload,
                    &(struct span){part->data, part->bytes}, 1, error))
        return error->status;
    return RECURD_OK;
}

static recurd_status read_inline(struct mover *self, const struct part *part, struct error *error)
{
    const struct part_reply *reply =
        client_ask(self->client, COMMAND_GET_PART, &part->request, error);
    if (!reply)
        return error->status;
    const struct payload payload = reply->payload;
    if (parcel_bytes(&payload) != part->bytes)
        return error_set(error, RECURD_MALFORMED, "the daemon sent a part of %zu bytes, not %zu",
                         parcel_bytes(&payload), part->bytes);
    if (parcel_receive(self->client, &payload, &(struct span){part->data, part->bytes}, 1, error) ||
        queue_copies(self, part, error))
        return error->status;
    return step_out(self, error);
}

static recurd_status move_all(struct mover *self, struct error *error)
{
    const bool gathers = self->selection->direction == STRIDED_GATHER;
    if (self->staging->buffer)
        return gathers ? write_shared(self, error) : read_shared(self, error);
    for (int64_t i = 0; i < self->count; i++) {
        struct part part = part_at(self, i);
        if (gathers ? write_inline(self, &part, error) : read_inline(self, &part, error))
            return error->status;
    }
    return RECURD_OK;
}

static recurd_status run(struct mover *self, struct error *error)
{
    recurd_status status = move_all(self, error);
    struct error ignored;
    struct device_event *last = self->staging->events[0];
    /* A failure may have come between a copy and its event. */
    if (status && !await_copies(last, &ignored) &&
        !device_event_record(last, self->staging->stream, &ignored))
        await_copies(last, &ignored);
    selection_close(self->selection);
    selection_leave(self->selection);

    bool is_unknown = false;
    for (int64_t i = 0; i < self->plan.depth; i++) {
        const recurd_status outcome = client_settle(self->client, &self->pendings[i]);
        is_unknown |= client_outcome_is_unknown(outcome);
        if (outcome && !status) {
            *error = self->pendings[i].error;
            status = outcome;
        }
    }
    if (is_unknown)
        staging_discard(self->client);
    return status;
}

recurd_status parts_move(recurd_client *client, struct selection *selection, struct parts_args args,
                         recurd_transfer_report *report, struct error *error)
{
    struct mover self = {.client = client, .selection = selection, .args = args};
    if (client_ensure_link(client, error))
        return error->status;
    const int64_t pages = args.end_page > args.first_page ? args.end_page - args.first_page : 0;
    const size_t pages_bytes = bytes_of_pages(selection, args.first_page, args.end_page);
    recurd_status status = make_plan(client, args.model, selection->tensors, &self.plan, error);
    const int64_t runs = (pages + self.plan.run_pages - 1) / self.plan.run_pages;
    self.count = (args.model != NULL) + runs;
    if (!status && self.count > 0 &&
        (staging_obtain(client, need_of(&self.plan, selection->tensors->device, runs, pages_bytes),
                        &self.staging, error) ||
         run(&self, error)))
        status = error->status;
    selection_close(selection);
    if (!status) {
        const struct layout_reply *layout = self.plan.layout.body;
        report->pages += pages;
        report->bytes += (int64_t)pages_bytes + (layout ? layout->bytes : 0);
    }
    reply_free(self.plan.layout);
    return status;
}

recurd_status parts_prepare(recurd_client *client, const char *model,
                            const recurd_tensor_set *tensors, struct error *error)
{
    struct plan plan;
    struct staging *staging = NULL;
    if (make_plan(client, tensors->layer_count > 0 ? model : NULL, tensors, &plan, error))
        return error->status;
    reply_free(plan.layout);
    return staging_obtain(client, need_of(&plan, tensors->device, plan.depth, 0), &staging, error);
}
