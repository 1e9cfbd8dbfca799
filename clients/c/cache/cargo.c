/*
 * Reads back a checkpoint's token ids and attachments. The reply lists them; the attachments' bytes
 * then come as a payload, or were written into the caller's shared buffer. A failure frees all that
 * was allocated, here and in the daemon.
 */
#include "protocol/formats/cargo.h"

#include "clients/c/connection/buffer.h"
#include "clients/c/connection/parcel.h"
#include "protocol/base/size.h"

#include <stdlib.h>
#include <string.h>

enum {
    ALIGNMENT = 64
};

struct held_cargo {
    recurd_cargo cargo; /* first, so that one's address is the other's */
    struct payload payload;
    struct safetensors_entry *entries; /* owns the names */
    int32_t *tokens;
    recurd_blob *blobs;
    const recurd_blob **pointers;
    struct span *spans;
    char *data;
    const recurd_buffer *buffer; /* that takes the attachments; may be NULL */
};

void recurd_cargo_free(recurd_cargo *cargo)
{
    struct held_cargo *self = (struct held_cargo *)cargo;
    if (!self)
        return;
    free(self->entries);
    free(self->tokens);
    free(self->blobs);
    free((void *)self->pointers);
    free(self->spans);
    free(self->data);
    free(self);
}

static void place_blobs(struct held_cargo *self)
{
    char *next = self->buffer ? self->buffer->data : self->data;
    for (size_t i = 0; i < self->cargo.attachment_count; i++) {
        const struct safetensors_entry *entry = &self->entries[i];
        self->blobs[i] = RECURD_INIT(recurd_blob, .name = entry->name, .dtype = entry->type,
                                     .rank = entry->rank, .data = next, .bytes = entry->bytes);
        memcpy(self->blobs[i].shape, entry->shape, sizeof entry->shape);
        self->pointers[i] = &self->blobs[i];
        self->spans[i] = (struct span){next, entry->bytes};
        next += size_round_up(entry->bytes, self->buffer ? 1 : ALIGNMENT);
    }
}

static recurd_status take_payload(struct held_cargo *self, const struct payload *payload,
                                  size_t *bytes, struct error *error)
{
    *bytes = self->buffer ? (size_t)payload->bytes : parcel_bytes(payload);
    if (!self->buffer)
        return parcel_keep(payload, &self->payload, error);
    if (*bytes > self->buffer->bytes)
        return error_set(error, RECURD_INVALID,
                         "the attachments have %zu bytes, but the buffer has %zu", *bytes,
                         self->buffer->bytes);
    return RECURD_OK;
}

static recurd_status on_cargo(void *context, const void *body, struct error *error)
{
    struct held_cargo *self = context;
    const struct cargo_reply *reply = body;
    const struct wire_bytes tokens = reply->cargo.tokens;
    const size_t count = reply->cargo.attachments.count;
    size_t bytes = 0;
    if (take_payload(self, &reply->cargo.payload, &bytes, error) ||
        cargo_check_tokens(tokens, -1, error) ||
        cargo_read_specs(&reply->cargo.attachments, NULL, bytes, &self->entries, error))
        return error->status;

    self->tokens = malloc(tokens.length + 1);
    self->blobs = calloc(count + 1, sizeof *self->blobs);
    self->pointers = (const recurd_blob **)calloc(count + 1, sizeof(recurd_blob *));
    self->spans = calloc(count + 1, sizeof *self->spans);
    const size_t own_bytes = self->buffer ? 0 : size_round_up(bytes, ALIGNMENT);
    self->data = aligned_alloc(ALIGNMENT, own_bytes + (count + 1) * ALIGNMENT);
    if (!self->tokens || !self->blobs || !self->pointers || !self->spans || !self->data)
        return error_set(error, RECURD_NO_MEMORY, "no memory for %s of attachments",
                         size_text(bytes).text);
    if (tokens.length > 0)
        memcpy(self->tokens, tokens.data, tokens.length);
    self->cargo = (recurd_cargo){reply->position, tokens.length > 0 ? self->tokens : NULL,
                                 tokens.length / sizeof(int32_t), self->pointers, count};
    place_blobs(self);
    return RECURD_OK;
}

static recurd_status fetch(recurd_sequence *sequence, int64_t position, uint32_t flags,
                           const recurd_buffer *buffer, recurd_cargo **cargo, struct error *error)
{
    recurd_client *client = sequence->model->client;
    if (buffer && buffer->client != client)
        return error_set(error, RECURD_INVALID,
                         "the sequence and the buffer belong to different clients");
    if (client_check_flags(flags, RECURD_CARGO_TOKENS_ONLY, error))
        return error->status;
    struct held_cargo *self = calloc(1, sizeof *self);
    if (!self)
        return error_set(error, RECURD_NO_MEMORY, "no memory for a checkpoint's cargo");
    client_settle_all(client);
    self->buffer = buffer;
    const struct cargo_request request = {.id = sequence->id,
                                          .epoch = sequence->epoch,
                                          .at = {position >= 0, position},
                                          .tokens_only = flags != 0,
                                          .tether = buffer ? buffer->tether->token : 0,
                                          .buffer = buffer ? buffer->number : 0};
    recurd_status status = client_ask(client, COMMAND_GET_CARGO, &request, on_cargo, self, error);
    if (status == RECURD_OK && !buffer)
        status = parcel_receive(client, &self->payload, self->spans, self->cargo.attachment_count,
                                error);
    parcel_end(client, &self->payload, status);
    if (status)
        recurd_cargo_free(&self->cargo);
    else
        *cargo = &self->cargo;
    return status;
}

static recurd_status get(recurd_sequence *sequence, int64_t position, uint32_t flags,
                         const recurd_buffer *buffer, recurd_cargo **cargo)
{
    struct error error;
    const recurd_status status = client_enter(sequence_client(sequence));
    if (status)
        return status;
    return client_leave(sequence_client(sequence),
                        fetch(sequence, position, flags, buffer, cargo, &error), &error);
}

recurd_status recurd_get_cargo(recurd_sequence *sequence, int64_t position, uint32_t flags,
                               recurd_cargo **cargo)
{
    *cargo = NULL;
    return get(sequence, position, flags, NULL, cargo);
}

recurd_status recurd_get_cargo_into(recurd_sequence *sequence, int64_t position,
                                    recurd_buffer *buffer, recurd_cargo **cargo)
{
    *cargo = NULL;
    return buffer ? get(sequence, position, 0, buffer, cargo) : client_refuse_null();
}
