#include "clients/c/transfer/parts.h"

#include "clients/c/connection/parcel.h"
#include "clients/c/transfer/reading.h"
#include "protocol/base/size.h"

enum {
    RUN_BYTES = 16 << 20, /* a third of a millisecond on the bus, which hides a request */
    LEAST_DEPTH = 3,      /* one part in the daemon, one queued on the device, and one running */
    ALIGNMENT = 4096
};

static struct plan make_plan(const struct layout_reply *layout, const recurd_tensor_set *tensors)
{
    const size_t page_bytes = (size_t)(tensors->paging.page_tokens * tensors->paging.token_bytes);
    struct plan plan = {.run_pages = 1, .depth = STAGING_MOST_PARTS};
    if (layout)
        plan.state_bytes = size_round_up((size_t)layout->bytes, ALIGNMENT);
    if (page_bytes > 0 && page_bytes < RUN_BYTES)
        plan.run_pages = (int64_t)(RUN_BYTES / page_bytes);
    plan.run_bytes = size_round_up((size_t)plan.run_pages * page_bytes, ALIGNMENT);
    while (plan.depth > LEAST_DEPTH &&
           (size_t)plan.depth * plan.run_bytes > (size_t)STAGING_MOST_PARTS * RUN_BYTES)
        plan.depth--;
    return plan;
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
        .part_bytes = {plan->state_bytes > plan->run_bytes ? plan->state_bytes : plan->run_bytes,
                       plan->run_bytes}};
}

/* A part is sent while the next is gathered. */
static recurd_status write_shared(struct mover *self, struct error *error)
{
    for (int64_t i = 0; i < self->count; i++) {
        const struct part part = mover_part(self, i);
        if (mover_await_reply(self, part.pending, error) ||
            mover_queue_copies(self, &part, error) || (i > 0 && mover_send(self, i - 1, error)))
            return error->status;
    }
    if (mover_step_out(self, error))
        return error->status;
    selection_close(self->selection);
    return mover_send(self, self->count - 1, error);
}

static recurd_status write_inline(struct mover *self, struct part *part, struct error *error)
{
    if (mover_queue_copies(self, part, error) || mover_step_out(self, error) ||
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
        mover_queue_copies(self, part, error))
        return error->status;
    return mover_step_out(self, error);
}

static recurd_status move_all(struct mover *self, struct error *error)
{
    const bool gathers = self->selection->direction == STRIDED_GATHER;
    if (self->staging->buffer)
        return gathers ? write_shared(self, error) : reading_run(self, error);
    for (int64_t i = 0; i < self->count; i++) {
        struct part part = mover_part(self, i);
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
    for (int i = 0; status && i < STAGING_LANES; i++)
        if (!mover_await_copies(last, &ignored) &&
            !device_event_record(last, self->staging->lanes[i].stream, &ignored))
            mover_await_copies(last, &ignored);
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
        reply_free(self->replies[i]);
    }
    client_settle(self->client, &self->release);
    if (is_unknown)
        staging_discard(self->client);
    return status;
}

recurd_status parts_move(recurd_client *client, struct selection *selection, struct parts_args args,
                         recurd_transfer_report *report, struct error *error)
{
    struct mover self = {client, selection, args, make_plan(args.layout, selection->tensors)};
    const int64_t pages = args.end_page > args.first_page ? args.end_page - args.first_page : 0;
    const size_t pages_bytes = mover_bytes_of_pages(selection, args.first_page, args.end_page);
    const int64_t runs = (pages + self.plan.run_pages - 1) / self.plan.run_pages;
    self.count = (args.layout != NULL) + runs;
    recurd_status status = client_ensure_link(client, error);
    if (!status && self.count > 0 &&
        (staging_obtain(client, need_of(&self.plan, selection->tensors->device, runs, pages_bytes),
                        &self.staging, error) ||
         run(&self, error)))
        status = error->status;
    selection_close(selection);
    if (selection->direction == STRIDED_SCATTER && !self.is_released)
        client_ask(client, COMMAND_RELEASE, &(struct release_request){args.hold},
                   &(struct error){0});
    if (!status) {
        report->pages += pages;
        report->bytes += (int64_t)pages_bytes + (args.layout ? args.layout->bytes : 0);
    }
    return status;
}

recurd_status parts_prepare(recurd_client *client, const char *model,
                            const recurd_tensor_set *tensors, struct error *error)
{
    const struct layout_reply *layout = NULL;
    struct staging *staging = NULL;
    if (tensors->layer_count > 0 &&
        !(layout = client_ask(client, COMMAND_LAYOUT, &(struct model_request){model}, error)))
        return error->status;
    const struct plan plan = make_plan(layout, tensors);
    return staging_obtain(client, need_of(&plan, tensors->device, plan.depth, 0), &staging, error);
}
