#include "clients/c/transfer/reading.h"

#include "clients/c/transfer/host_tier.h"

struct reading {
    struct mover *mover;
    struct host_tier *tier; /* may be NULL */
    bool has_borrowed;
    bool has_skipped; /* a loan, which could not be reached */
};

/* The state, or one page, of a part. */
static struct part piece_of(const struct mover *mover, struct part part, size_t index)
{
    if (!part.request.state) {
        const int64_t page = part.request.first += (int64_t)index;
        part.request.count = 1;
        part.bytes = mover_bytes_of_pages(mover->selection, page, page + 1);
    }
    return part;
}

/* A GPU first gathers the loans in its scratch. The CPU scatters each from where it lies. */
static recurd_status queue_loans(struct reading *self, const struct part *part,
                                 struct wire_list list, struct error *error)
{
    const struct mover *mover = self->mover;
    const struct loan *loans = list.items;
    struct device_stream *stream = part->lane->stream;
    char *scratch = part->lane->scratch;
    if (!mover->borrows || list.count != (size_t)(part->request.state + part->request.count))
        return error_set(error, RECURD_MALFORMED, "the daemon lent other parts than were wanted");
    if (selection_enter(mover->selection, error))
        return error->status;
    self->has_borrowed = true;
    for (size_t i = 0, offset = 0; i < list.count; offset += (size_t)loans[i++].bytes) {
        const struct part piece = piece_of(mover, *part, i);
        if ((size_t)loans[i].bytes != piece.bytes)
            return error_set(error, RECURD_MALFORMED, "the daemon lent %zu bytes, not %zu",
                             (size_t)loans[i].bytes, piece.bytes);
        char *lent = host_tier_reach(self->tier, loans[i]);
        self->has_skipped |= !lent;
        if (lent && (scratch ? host_tier_copy(self->tier, stream, scratch + offset, loans[i], error)
                             : mover_queue_kernel(mover, &piece, lent, error)))
            return error->status;
    }
    if (scratch && mover_queue_kernel(mover, part, scratch, error))
        return error->status;
    return device_event_record(part->event, stream, error);
}

/* Without loans, the release can follow the last request at once: parts under way still finish. */
static void release_early(struct mover *mover)
{
    recurd_client *client = mover->client;
    if (mover->borrows || mover->is_released ||
        client->in_flight_count >= client->limits.max_in_flight)
        return;
    mover->release = (struct pending){.command = COMMAND_RELEASE};
    mover->is_released =
        !client_send(client, &mover->release, &(struct release_request){mover->args.hold});
}

/*
 * Requests stay short of the depth, so that the device has work while one is sent. A loan is
 * answered at once, so the device then gets half of the depth.
 */
static recurd_status read_parts(struct reading *self, struct error *error)
{
    struct mover *mover = self->mover;
    int64_t asked = 0;
    bool was_lent = false;
    for (int64_t i = 0; i < mover->count; i++) {
        const int64_t ahead = was_lent ? (mover->plan.depth + 1) / 2 : mover->plan.depth - 1;
        for (; asked < mover->count && asked < i + ahead; asked++)
            if (mover_send(mover, asked, error))
                return error->status;
        if (asked == mover->count)
            release_early(mover);
        const struct part part = mover_part(mover, i);
        if (mover_await_reply(mover, part.pending, error))
            return error->status;
        const struct wire_list loans = ((const struct part_reply *)part.reply->body)->loans;
        was_lent = loans.count > 0;
        if (was_lent ? queue_loans(self, &part, loans, error)
                     : mover_queue_copies(mover, &part, error))
            return error->status;
    }
    return mover_step_out(mover, error);
}

/* RECURD_STALE unless the daemon says that the borrowed bytes have stayed in their places. */
static recurd_status confirm_loans(const struct reading *self, struct error *error)
{
    struct mover *mover = self->mover;
    const struct release_request request = {mover->args.hold, .borrowed = true};
    if (self->has_skipped)
        return RECURD_STALE;
    mover->is_released = client_ask(mover->client, COMMAND_RELEASE, &request, error);
    return mover->is_released ? RECURD_OK : error->status;
}

recurd_status reading_run(struct mover *mover, struct error *error)
{
    const recurd_buffer *buffer = mover->staging->buffer;
    struct reading self = {mover};
    if (!buffer_is_on_gpu(buffer))
        self.tier = host_tier_obtain(mover->client, buffer->tether, mover->staging->device);
    mover->borrows = self.tier != NULL;
    recurd_status status = read_parts(&self, error);
    if (!status && self.has_borrowed && (status = confirm_loans(&self, error)) == RECURD_STALE) {
        mover->borrows = false;
        status = read_parts(&self, error);
    }
    return status;
}
