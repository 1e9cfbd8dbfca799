/*
 * Reads back a checkpoint's token ids, context and attachments. The reply lists them; the
 * attachments' bytes then come as a payload, or were written into the caller's shared buffer. A
 * failure frees all that was allocated.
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

/* Its arrays, and the salt, lie in the reply's document. */
struct held_cargo {
    recurd_cargo cargo; /* first, so that one's address is the other's */
    struct reply reply;
    struct safetensors_entry *entries; /* owns the names */
    char *data;                        /* of the attachments, unless they lie in a buffer */
};

void recurd_cargo_free(recurd_cargo *cargo)
{
    struct held_cargo *self = (struct held_cargo *)cargo;
    if (!self)
        return;
    reply_free(self->reply);
    free(self->entries);
    free(self->data);
    free(self);
}

/* Describes the reply's cargo, and downloads the attachments unless they are in `buffer`. */
static recurd_status unpack(recurd_client *client, struct held_cargo *self,
                            const recurd_buffer *buffer, struct error *error)
{
    const struct cargo_reply *reply = self->reply.body;
    const struct cargo *given = &reply->cargo;
    const size_t count = given->attachments.count;
    const size_t bytes = buffer ? (size_t)given->payload.bytes : parcel_bytes(&given->payload);
    if (buffer && bytes > buffer->bytes)
        return error_set(error, RECURD_INVALID,
                         "the attachments have %zu bytes, but the buffer has %zu", bytes,
                         buffer->bytes);
    if (cargo_check_tokens(given->tokens, -1, error) ||
        cargo_read_specs(&given->attachments, NULL, bytes, &self->entries, error))
        return error->status;

    struct wire_document *document = self->reply.document;
    int32_t *tokens = wire_allocate(document, given->tokens.length);
    recurd_blob *blobs = wire_allocate(document, count * sizeof *blobs);
    const recurd_blob **pointers = wire_allocate(document, count * sizeof(recurd_blob *));
    struct span *spans = wire_allocate(document, count * sizeof *spans);
    recurd_context *context = wire_allocate(document, given->context.count * sizeof *context);
    self->data = aligned_alloc(ALIGNMENT, (buffer ? 0 : size_round_up(bytes, ALIGNMENT)) +
                                              (count + 1) * ALIGNMENT);
    if (!tokens || !blobs || !pointers || !spans || !context || !self->data)
        return error_set(error, RECURD_NO_MEMORY, "no memory for %s of attachments",
                         size_text(bytes).text);
    self->cargo = (recurd_cargo){.position = reply->position,
                                 .token_count = given->tokens.length / sizeof *tokens,
                                 .attachments = pointers,
                                 .attachment_count = count,
                                 .salt = given->salt ? given->salt : "",
                                 .context = context,
                                 .context_count = given->context.count};
    for (size_t i = 0; i < given->context.count; i++) {
        const struct context_range *range = (const struct context_range *)given->context.items + i;
        context[i] =
            (recurd_context){range->start, range->end, range->value.data, range->value.length};
    }
    if (given->tokens.length > 0)
        self->cargo.tokens = memcpy(tokens, given->tokens.data, given->tokens.length);

    char *next = buffer ? buffer->data : self->data;
    for (size_t i = 0; i < count; i++) {
        const struct safetensors_entry *entry = &self->entries[i];
        blobs[i] = RECURD_INIT(recurd_blob, .name = entry->name, .dtype = entry->type,
                               .rank = entry->rank, .data = next, .bytes = entry->bytes);
        memcpy(blobs[i].shape, entry->shape, sizeof entry->shape);
        pointers[i] = &blobs[i];
        spans[i] = (struct span){next, entry->bytes};
        next += size_round_up(entry->bytes, buffer ? 1 : ALIGNMENT);
    }
    return buffer ? RECURD_OK : parcel_receive(client, &given->payload, spans, count, error);
}

static recurd_status fetch(recurd_sequence *sequence, int64_t position, uint32_t flags,
                           const recurd_buffer *buffer, recurd_cargo **cargo, struct error *error)
{
    recurd_client *client = sequence->model->client;
    if (buffer && buffer->client != client)
        return error_set(error, RECURD_INVALID,
                         "the sequence and the buffer belong to different clients");
    client_settle_all(client);
    const struct cargo_request request = {.id = sequence->id,
                                          .epoch = sequence->epoch,
                                          .at = {position >= 0, position},
                                          .tokens_only = flags != 0,
                                          .tether = buffer ? buffer->tether->token : 0,
                                          .buffer = buffer ? buffer->number : 0};
    if (client_check_flags(flags, RECURD_CARGO_TOKENS_ONLY, error) ||
        !client_ask(client, COMMAND_GET_CARGO, &request, error))
        return error->status;
    struct held_cargo *self = calloc(1, sizeof *self);
    if (!self)
        return error_set(error, RECURD_NO_MEMORY, "no memory for a checkpoint's cargo");
    self->reply = client_keep_reply(client);
    const recurd_status status = unpack(client, self, buffer, error);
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
