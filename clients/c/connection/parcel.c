#include "clients/c/connection/parcel.h"

#include "protocol/base/limits.h"
#include "protocol/base/size.h"

#include <stdlib.h>
#include <string.h>

enum {
    WINDOW = 8,          /* pieces in flight */
    ENVELOPE_BYTES = 256 /* of an upload, besides its data */
};

struct transit {
    recurd_client *client;
    const struct payload *payload;
    enum command command;
    struct pending pendings[WINDOW];
    struct span pieces[WINDOW];
};

static size_t piece_bytes(const recurd_client *client)
{
    return size_min(LIMIT_PIECE_BYTES, (size_t)client->limits.max_message_bytes - ENVELOPE_BYTES);
}

static recurd_status on_piece(void *context, const void *body, struct error *error)
{
    const struct span *piece = context;
    const struct wire_bytes *data = &((const struct download_reply *)body)->data;
    if (data->length != piece->bytes)
        return error_set(error, RECURD_MALFORMED, "the daemon sent a piece of %zu bytes, not %zu",
                         data->length, piece->bytes);
    memcpy(piece->data, data->data, piece->bytes);
    return RECURD_OK;
}

static recurd_status send_piece(struct transit *self, size_t turn, struct span piece, size_t offset)
{
    const struct payload *payload = self->payload;
    struct pending *pending = &self->pendings[turn];
    self->pieces[turn] = piece;
    *pending = (struct pending){.command = self->command, .context = &self->pieces[turn]};
    if (self->command == COMMAND_UPLOAD)
        return client_send(
            self->client, pending,
            &(struct upload_request){
                payload->parcel, payload->bytes, (int64_t)offset, {piece.data, piece.bytes}});
    pending->on_reply = on_piece;
    return client_send(
        self->client, pending,
        &(struct download_request){payload->parcel, (int64_t)offset, (int64_t)piece.bytes});
}

static recurd_status move(struct transit *self, const struct span *spans, size_t count,
                          struct error *error)
{
    const size_t most = piece_bytes(self->client);
    size_t turn = 0;
    size_t offset = 0;
    bool failed = false;
    for (const struct span *span = spans; span < spans + count; span++) {
        for (size_t done = 0; !failed && done < span->bytes; done += most) {
            const struct span piece = {(char *)span->data + done,
                                       size_min(most, span->bytes - done)};
            failed = client_settle(self->client, &self->pendings[turn]) ||
                     send_piece(self, turn, piece, offset);
            turn = (turn + !failed) % WINDOW;
            offset += piece.bytes;
        }
    }
    error->status = RECURD_OK;
    for (size_t i = 0; i < WINDOW; i++) {
        struct pending *pending = &self->pendings[(turn + i) % WINDOW];
        if (client_settle(self->client, pending) && error->status == RECURD_OK)
            *error = pending->error;
    }
    return error->status;
}

static recurd_status gather(const struct span *spans, size_t count, size_t bytes,
                            struct payload *payload, struct error *error)
{
    if (bytes == 0)
        return RECURD_OK;
    char *to = malloc(bytes);
    if (!to)
        return error_set(error, RECURD_NO_MEMORY, "no memory for a payload");
    payload->data = (struct wire_bytes){to, bytes};
    for (size_t i = 0; i < count; i++)
        if (spans[i].bytes > 0)
            to = mempcpy(to, spans[i].data, spans[i].bytes);
    return RECURD_OK;
}

static recurd_status send_payload(recurd_client *client, const struct span *spans, size_t count,
                                  struct payload *payload, struct error *error)
{
    size_t bytes = 0;
    for (size_t i = 0; i < count; i++)
        bytes += spans[i].bytes;
    if (client_ensure_link(client, error))
        return error->status;
    if (bytes <= piece_bytes(client) / 2)
        return gather(spans, count, bytes, payload, error);
    *payload = (struct payload){.parcel = ++client->parcels, .bytes = (int64_t)bytes};
    return move(&(struct transit){client, payload, COMMAND_UPLOAD}, spans, count, error);
}

static void discard(recurd_client *client, uint64_t parcel, recurd_status outcome)
{
    struct error ignored;
    if (parcel && !client_daemon_is_gone(outcome))
        client_ask(client, COMMAND_DISCARD, &(struct discard_request){parcel}, &ignored);
}

const void *parcel_ask(recurd_client *client, enum command command, const void *body,
                       struct payload *payload, const struct span *spans, size_t count,
                       struct error *error)
{
    const void *reply = send_payload(client, spans, count, payload, error)
                            ? NULL
                            : client_ask(client, command, body, error);
    free((void *)payload->data.data);
    if (!reply) /* a request that succeeds uses its parcel up */
        discard(client, payload->parcel, error->status);
    return reply;
}

size_t parcel_bytes(const struct payload *payload)
{
    return payload->parcel ? (size_t)payload->bytes : payload->data.length;
}

recurd_status parcel_receive(recurd_client *client, const struct payload *payload,
                             const struct span *spans, size_t count, struct error *error)
{
    if (payload->parcel) {
        const recurd_status status =
            move(&(struct transit){client, payload, COMMAND_DOWNLOAD}, spans, count, error);
        discard(client, payload->parcel, status);
        return status;
    }
    size_t offset = 0;
    for (size_t i = 0; i < count; offset += spans[i++].bytes)
        if (spans[i].bytes > 0)
            memcpy(spans[i].data, (const char *)payload->data.data + offset, spans[i].bytes);
    return RECURD_OK;
}
