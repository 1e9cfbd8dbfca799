/* Making, saving and listing checkpoints. */
#include "clients/c/connection/parcel.h"
#include "protocol/base/limits.h"
#include "protocol/formats/cargo.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A request's attachments. Each array has `count` elements. */
struct freight {
    size_t count;
    recurd_blob *blobs;
    struct attachment_spec *specs;
    struct span *spans;
};

static recurd_status read_blob(struct freight *freight, const recurd_blob *given, size_t index,
                               struct error *error)
{
    _Static_assert(RECURD_BLOB_MAX_RANK == SAFETENSORS_MAX_RANK, "shapes are copied whole");
    recurd_blob *blob = &freight->blobs[index];
    if (sized_read_element(blob, sizeof *blob, given, index, "recurd_blob", error))
        return error->status;
    if (!blob->name || (!blob->data && blob->bytes > 0))
        return error_set(error, RECURD_INVALID, "attachment %zu has no name, or no data", index);
    if (!blob->dtype)
        *blob =
            RECURD_INIT(recurd_blob, .name = blob->name, .dtype = "U8", .rank = 1,
                        .shape = {(int64_t)blob->bytes}, .data = blob->data, .bytes = blob->bytes);
    struct safetensors_entry entry = {.type = blob->dtype, .rank = blob->rank};
    memcpy(entry.shape, blob->shape, sizeof entry.shape);
    if (blob->rank < 0 || blob->rank > RECURD_BLOB_MAX_RANK)
        return error_set(error, RECURD_INVALID, "attachment \"%.64s\" has the rank %d", blob->name,
                         blob->rank);
    if (safetensors_measure(&entry, error))
        return error_wrap(error, "attachment \"%.64s\"", blob->name);
    if (entry.bytes != blob->bytes)
        return error_set(error, RECURD_INVALID,
                         "attachment \"%.64s\" has %zu bytes, but its type and shape take %zu",
                         blob->name, blob->bytes, entry.bytes);
    freight->specs[index] =
        (struct attachment_spec){blob->name, blob->dtype, {blob->shape, (size_t)blob->rank}};
    freight->spans[index] = (struct span){(void *)blob->data, blob->bytes};
    return RECURD_OK;
}

static recurd_status read_freight(struct freight *freight, const recurd_checkpoint_options *options,
                                  struct error *error)
{
    const size_t count = options->attachment_count;
    if (count > LIMIT_ATTACHMENTS)
        return error_set(error, RECURD_TOO_LARGE, "%zu attachments are more than the limit of %d",
                         count, LIMIT_ATTACHMENTS);
    *freight = (struct freight){count, calloc(count + 1, sizeof *freight->blobs),
                                calloc(count + 1, sizeof *freight->specs),
                                calloc(count + 1, sizeof *freight->spans)};
    if (!freight->blobs || !freight->specs || !freight->spans)
        return error_set(error, RECURD_NO_MEMORY, "no memory for the list of attachments");
    for (size_t i = 0; i < count; i++)
        if (read_blob(freight, options->attachments, i, error))
            return error->status;
    return RECURD_OK;
}

static recurd_status on_made(void *context, const void *body, struct error *error)
{
    (void)error;
    *(int64_t *)context = ((const struct checkpoint_reply *)body)->position;
    return RECURD_OK;
}

static recurd_status ask(recurd_sequence *sequence, enum command command,
                         const recurd_checkpoint_options *options, const struct freight *freight,
                         int64_t *position, struct error *error)
{
    recurd_client *client = sequence->model->client;
    struct checkpoint_request request = {
        .cargo = {.salt = options->salt, .attachments = {freight->specs, freight->count}},
        .durability = options->durability,
        .publish = options->publish,
    };
    if (sequence_read_position(options->at, &request.at, error) ||
        sequence_read_tokens(options->tokens, options->token_count, &request.cargo.tokens, error) ||
        sequence_hold(sequence, options->stream, &request.sequence, &request.tether, error))
        return error->status;
    const recurd_status status =
        parcel_send(client, freight->spans, freight->count, &request.cargo.payload, error)
            ? error->status
            : client_ask(client, command, &request, on_made, position, error);
    parcel_end(client, &request.cargo.payload, status);
    if (status == RECURD_OK && !options->at)
        sequence_hear_position(sequence, *position);
    return status;
}

static recurd_status make(recurd_sequence *sequence, enum command command,
                          const recurd_checkpoint_options *given, int64_t *position)
{
    struct error error;
    recurd_checkpoint_options options = {0};
    struct freight freight = {0};
    int64_t reached = 0;
    recurd_status status = client_enter(sequence_client(sequence));
    if (status)
        return status;
    if ((given &&
         sized_read(&options, sizeof options, given, "recurd_checkpoint_options", &error)) ||
        read_freight(&freight, &options, &error) ||
        ask(sequence, command, &options, &freight, &reached, &error))
        status = error.status;
    free(freight.blobs);
    free(freight.specs);
    free(freight.spans);
    if (position)
        *position = reached;
    return client_leave(sequence_client(sequence), status, &error);
}

recurd_status recurd_checkpoint(recurd_sequence *sequence, const recurd_checkpoint_options *options,
                                int64_t *position)
{
    return make(sequence, COMMAND_CHECKPOINT, options, position);
}

recurd_status recurd_save(recurd_sequence *sequence, const recurd_checkpoint_options *options,
                          int64_t *position)
{
    return make(sequence, COMMAND_SAVE, options, position);
}

/* Copied, so that the visitor runs without the lock and may use the client. */
struct listing {
    recurd_checkpoint_info *entries;
    size_t count;
};

static recurd_status on_listed(void *context, const void *body, struct error *error)
{
    struct listing *listing = context;
    const struct wire_list *list = &((const struct checkpoints_reply *)body)->checkpoints;
    const struct checkpoint_entry *entries = list->items;
    listing->entries = calloc(list->count + 1, sizeof *listing->entries);
    if (!listing->entries)
        return error_set(error, RECURD_NO_MEMORY, "no memory for the listing");
    for (; listing->count < list->count; listing->count++) {
        const struct checkpoint_entry *entry = &entries[listing->count];
        recurd_checkpoint_info *info = &listing->entries[listing->count];
        *info =
            RECURD_INIT(recurd_checkpoint_info, .position = entry->position, .saved = entry->saved,
                        .declared = entry->declared, .has_tokens = entry->has_tokens,
                        .attachment_bytes = entry->attachment_bytes);
        snprintf(info->tier, sizeof info->tier, "%s", entry->tier ? entry->tier : "");
    }
    return RECURD_OK;
}

recurd_status recurd_list_checkpoints(recurd_sequence *sequence, recurd_checkpoint_fn *visit,
                                      void *context)
{
    struct listing listing = {0};
    struct cargo_request request = {0};
    const recurd_status status = sequence_run(sequence, COMMAND_CHECKPOINTS, &request, &request.id,
                                              &request.epoch, on_listed, &listing);
    for (size_t i = 0; status == RECURD_OK && i < listing.count; i++)
        if (!visit(context, &listing.entries[i]))
            break;
    free(listing.entries);
    return status;
}
