/*
 * Making, saving and listing checkpoints. Attachments are checked here, and then sent as the
 * request's payload. Pages that the daemon lacks go first, into a hold. A refusal leaves the
 * sequence's checkpoints as they were.
 */
#include "clients/c/connection/parcel.h"
#include "clients/c/transfer/holds.h"
#include "protocol/base/limits.h"
#include "protocol/formats/cargo.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A request's attachments. Each array has `count` elements. */
struct blob_list {
    size_t count;
    recurd_blob *blobs;
    struct attachment_spec *specs;
    struct span *spans;
};

static recurd_status read_blob(struct blob_list *list, const recurd_blob *given, size_t index,
                               struct error *error)
{
    _Static_assert(RECURD_BLOB_MAX_RANK == SAFETENSORS_MAX_RANK, "shapes are copied whole");
    recurd_blob *blob = &list->blobs[index];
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
    list->specs[index] =
        (struct attachment_spec){blob->name, blob->dtype, {blob->shape, (size_t)blob->rank}};
    list->spans[index] = (struct span){(void *)blob->data, blob->bytes};
    return RECURD_OK;
}

static recurd_status read_blob_list(struct blob_list *list,
                                    const recurd_checkpoint_options *options, struct error *error)
{
    const size_t count = options->attachment_count;
    if (count > LIMIT_ATTACHMENTS)
        return error_set(error, RECURD_TOO_LARGE, "%zu attachments are more than the limit of %d",
                         count, LIMIT_ATTACHMENTS);
    *list = (struct blob_list){count, calloc(count + 1, sizeof *list->blobs),
                               calloc(count + 1, sizeof *list->specs),
                               calloc(count + 1, sizeof *list->spans)};
    if (!list->blobs || !list->specs || !list->spans)
        return error_set(error, RECURD_NO_MEMORY, "no memory for the list of attachments");
    for (size_t i = 0; i < count; i++)
        if (read_blob(list, options->attachments, i, error))
            return error->status;
    return RECURD_OK;
}

/* `cargo` has the tokens, or the hold that stands for them. */
static recurd_status ask(recurd_sequence *sequence, enum command command,
                         const recurd_checkpoint_options *options, struct cargo cargo,
                         const struct blob_list *list, int64_t *position, struct error *error)
{
    recurd_client *client = sequence->model->client;
    struct checkpoint_request request = {
        .cargo = cargo,
        .durability = options->durability,
        .share = options->share != 0,
        .publish = options->publish,
    };
    request.cargo.attachments = (struct wire_list){list->specs, list->count};
    if (sequence_read_position(options->at, &request.at, error) ||
        sequence_hold(sequence, options->stream, &request.sequence, &request.tether, error))
        return error->status;
    const struct checkpoint_reply *reply = parcel_ask(
        client, command, &request, &request.cargo.payload, list->spans, list->count, error);
    if (!reply)
        return error->status;
    *position = reply->position;
    if (!options->at)
        sequence_hear_position(sequence, *position);
    return RECURD_OK;
}

/* The caller frees the prefix and releases the cargo's hold, also after a failure. */
static recurd_status prepare_cargo(recurd_sequence *sequence,
                                   const recurd_checkpoint_options *options, struct prefix *prefix,
                                   struct cargo *cargo, struct error *error)
{
    const recurd_prefix given =
        RECURD_INIT(recurd_prefix, options->tokens, options->token_count, options->salt,
                    options->context, options->context_count);
    if (prefix_read(&given, prefix, error))
        return error->status;
    if (options->pages)
        return holds_send_pages(sequence->model, prefix, options->pages, &cargo->hold, error);
    *cargo =
        (struct cargo){.tokens = prefix->tokens, .salt = prefix->salt, .context = prefix->context};
    return RECURD_OK;
}

static recurd_status make(recurd_sequence *sequence, enum command command,
                          const recurd_checkpoint_options *given, int64_t *position)
{
    struct error error;
    recurd_checkpoint_options options = {0};
    struct blob_list list = {0};
    struct prefix prefix = {0};
    struct cargo cargo = {0};
    int64_t reached = 0;
    recurd_status status = client_enter(sequence_client(sequence));
    if (status)
        return status;
    if ((given &&
         sized_read(&options, sizeof options, given, "recurd_checkpoint_options", &error)) ||
        read_blob_list(&list, &options, &error) ||
        prepare_cargo(sequence, &options, &prefix, &cargo, &error) ||
        ask(sequence, command, &options, cargo, &list, &reached, &error))
        status = error.status;
    holds_release(sequence_client(sequence), cargo.hold);
    prefix_free(&prefix);
    free(list.blobs);
    free(list.specs);
    free(list.spans);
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

recurd_status recurd_list_checkpoints(recurd_sequence *sequence, recurd_checkpoint_fn *visit,
                                      void *context)
{
    struct reply reply = {0};
    struct cargo_request request = {0};
    const recurd_status status =
        sequence_run(sequence, COMMAND_CHECKPOINTS, &request, &request.id, &request.epoch, &reply);
    const struct checkpoints_reply *body = reply.body;
    for (size_t i = 0; body && i < body->checkpoints.count; i++) {
        const struct checkpoint_entry *entry =
            (const struct checkpoint_entry *)body->checkpoints.items + i;
        recurd_checkpoint_info info = RECURD_INIT(
            recurd_checkpoint_info, .position = entry->position, .saved = entry->saved,
            .declared = entry->declared, .has_tokens = entry->has_tokens,
            .attachment_bytes = entry->attachment_bytes, .page_bytes = entry->page_bytes);
        snprintf(info.tier, sizeof info.tier, "%s", entry->tier ? entry->tier : "");
        if (!visit(context, &info))
            break;
    }
    reply_free(reply);
    return status;
}
