/*
 * checkpoint, save, checkpoints and get_cargo. Token ids are copied off the loop, and attachments
 * travel in the message, in a parcel or in the caller's buffer. Malformed cargo is refused here;
 * the cache says whether the sequence is whole and has room.
 */
#include "cache/cache.h"
#include "protocol/formats/cargo.h"
#include "server/commands/cache_request.h"
#include "server/request/holds.h"
#include "server/request/parcels.h"

#include <stdlib.h>
#include <string.h>

static recurd_status prepare_checkpoint(struct request *request)
{
    const struct cargo *cargo = &((const struct checkpoint_request *)request->body)->cargo;
    if (cargo->paging.page_tokens || (cargo->hold && cargo->tokens.length > 0))
        return error_set(&request->error, RECURD_INVALID,
                         "pages come as the hold of an offer, which stands for the tokens too");
    if (cargo->tokens.length == 0 && cargo->context.count > 0)
        return error_set(&request->error, RECURD_INVALID, "a context needs the tokens beside it");
    if (cargo->tokens.length == 0)
        return RECURD_OK;
    request->tokens =
        cache_request_read_prompt(request, cargo->tokens, cargo->salt, &cargo->context);
    return request->error.status;
}

/* The request's state is the list of attachments, from malloc(). */
static void release_checkpoint(struct request *request)
{
    free(request->state);
}

static recurd_status take_attachments(struct request *request, struct cache_args *args)
{
    const struct cargo *cargo = &((const struct checkpoint_request *)request->body)->cargo;
    struct safetensors_entry *entries = NULL;
    if (parcels_take(request, &cargo->payload, &request->payload, &args->attachments.bytes) ||
        cargo_read_specs(&cargo->attachments, NULL, args->attachments.bytes, &entries,
                         &request->error))
        return request->error.status;
    args->data = request->payload;
    args->attachments.entries = request->state = entries;
    args->attachments.count = cargo->attachments.count;
    return RECURD_OK;
}

static recurd_status take_offer(struct request *request, const struct sequence *sequence,
                                struct cache_args *args)
{
    const uint64_t number = ((const struct checkpoint_request *)request->body)->cargo.hold;
    if (!number)
        return RECURD_OK;
    args->hold = holds_find(request, number, true);
    if (!args->hold)
        return request->error.status;
    args->tokens = request->tokens = prompt_retain(args->hold->tokens);
    return sequence_check_model(sequence, args->hold->model, &request->error);
}

static void on_checkpoint(void *context, const struct cache_result *result)
{
    request_conclude(cache_request_note(context, result),
                     &(struct checkpoint_reply){result->position, result->declared});
}

static recurd_status read_durability(struct request *request, bool *uploads)
{
    const struct checkpoint_request *body = request->body;
    const char *level = body->durability ? body->durability : "disk";
    *uploads = strcmp(level, "store") == 0;
    if (!*uploads && strcmp(level, "disk") != 0)
        return error_set(&request->error, RECURD_INVALID,
                         "the durability \"%.64s\" is not disk or store", level);
    if ((*uploads || body->publish) && request->command != COMMAND_SAVE)
        return error_set(&request->error, RECURD_INVALID, "only a save can go to the store");
    return RECURD_OK;
}

static recurd_status accept_checkpoint(struct request *request)
{
    const struct checkpoint_request *body = request->body;
    struct cache *cache = request->services->cache;
    struct cache_args args = {on_checkpoint, request, body->at, request->tokens, body->share};
    struct sequence *sequence = NULL;
    bool uploads = false;
    if (read_durability(request, &uploads) ||
        cache_request_find_claimed(request, &body->sequence, body->tether, &sequence) ||
        take_offer(request, sequence, &args) || take_attachments(request, &args))
        return request->error.status;
    if (uploads || body->publish)
        return cache_save_to_store(cache, sequence, uploads, body->publish, &args, &request->error);
    return request->command == COMMAND_SAVE
               ? cache_save(cache, sequence, &args, &request->error)
               : cache_checkpoint(cache, sequence, &args, &request->error);
}

static struct checkpoint_entry describe(const struct checkpoint *checkpoint)
{
    const struct snapshot *snapshot = checkpoint->snapshot;
    return (struct checkpoint_entry){
        .position = checkpoint->position,
        .tier = tier_name(snapshot_tier(snapshot, TIER_DEVICE)),
        .saved = checkpoint->saved != 0,
        .declared = checkpoint->unfilled > 0,
        .has_tokens = checkpoint->tokens != NULL,
        .attachment_bytes = (int64_t)snapshot->attachments.bytes,
        .page_bytes = snapshot->paging.token_bytes * checkpoint->position,
    };
}

/* A checkpoint hides the earlier ones at or past its position, since no rewind would reach them. */
static void on_listed(void *context, const struct cache_result *result)
{
    struct request *request = cache_request_note(context, result);
    const struct sequence *sequence = result->sequence;
    const size_t most = (size_t)sequence->checkpoint_count + CHECKPOINT_MOST_DECLARED;
    struct checkpoint_entry *entries = request_allocate(request, most * sizeof *entries);
    size_t count = 0;
    const struct checkpoint *each = NULL;
    TAILQ_FOREACH (each, &sequence->checkpoints, link) {
        while (checkpoint_is_visible(each) && count > 0 &&
               entries[count - 1].position >= each->position)
            count--;
        if (entries && checkpoint_is_visible(each))
            entries[count++] = describe(each);
    }
    TAILQ_FOREACH (each, &sequence->scheduled_checkpoints, link)
        if (entries)
            entries[count++] = describe(each);
    request_conclude(request, &(struct checkpoints_reply){{entries, count, NULL}});
}

static recurd_status accept_checkpoints(struct request *request)
{
    const struct cargo_request *body = request->body;
    struct sequence *sequence = NULL;
    if (cache_request_find(request, body->id, body->epoch, &sequence))
        return request->error.status;
    return cache_open(request->services->cache, sequence, false,
                      &(struct cache_args){on_listed, request}, &request->error);
}

/* Attachments are read straight into the caller's buffer, if it named one that is large enough. */
static void *make_room(void *context, size_t bytes)
{
    const struct buffer *buffer = ((const struct request *)context)->buffer;
    return buffer && bytes <= buffer->memory.bytes ? buffer->memory.data : NULL;
}

static recurd_status report_buffer(struct request *request, const struct cache_result *result,
                                   struct payload *payload)
{
    const size_t bytes = result->checkpoint->snapshot->attachments.bytes;
    payload->bytes = (int64_t)bytes;
    if (!result->data)
        return RECURD_OK;
    free(result->data);
    return error_set(&request->error, RECURD_INVALID,
                     "the attachments have %zu bytes, but the buffer has %zu", bytes,
                     request->buffer->memory.bytes);
}

static recurd_status pack_tokens(struct request *request, const struct prompt *tokens,
                                 struct cargo *cargo)
{
    struct context_range *ranges =
        request_array(request, tokens->context.count + 1, sizeof *ranges);
    if (!ranges)
        return request->error.status;
    for (size_t i = 0; i < tokens->context.count; i++)
        ranges[i] = cargo_range(&tokens->context.spans[i]);
    cargo->tokens = (struct wire_bytes){tokens->ids, tokens->count * sizeof(int32_t)};
    cargo->salt = tokens->salt[0] ? tokens->salt : NULL;
    cargo->context = (struct wire_list){ranges, tokens->context.count, NULL};
    return RECURD_OK;
}

static recurd_status pack_attachments(struct request *request, const struct cache_result *result,
                                      struct cargo *cargo)
{
    const struct cargo_request *body = request->body;
    const struct attachments *attached = &result->checkpoint->snapshot->attachments;
    if (body->tokens_only || attached->count == 0)
        return RECURD_OK;
    struct attachment_spec *specs = request_array(request, attached->count, sizeof *specs);
    if (!specs) {
        free(result->data);
        return request->error.status;
    }
    for (size_t i = 0; i < attached->count; i++)
        specs[i] = cargo_spec(&attached->entries[i]);
    cargo->attachments = (struct wire_list){specs, attached->count, NULL};
    if (request->buffer)
        return report_buffer(request, result, &cargo->payload);
    return parcels_give(request, result->data, attached->bytes, &cargo->payload);
}

static recurd_status pack_cargo(struct request *request, const struct cache_result *result,
                                struct cargo *cargo)
{
    struct checkpoint *checkpoint = result->checkpoint;
    cargo->paging = checkpoint->snapshot->paging;
    if (pack_attachments(request, result, cargo) ||
        (checkpoint->tokens && pack_tokens(request, checkpoint->tokens, cargo)))
        return request->error.status;
    if (!((const struct cargo_request *)request->body)->hold)
        return RECURD_OK;
    struct hold *hold = hold_hit(request->services->cache, &checkpoint, 1, &request->error);
    return hold ? holds_add(request, hold, &cargo->hold) : request->error.status;
}

static void on_cargo(void *context, const struct cache_result *result)
{
    struct request *request = cache_request_note(context, result);
    struct cargo_reply reply = {result->position};
    if (!result->failure)
        pack_cargo(request, result, &reply.cargo);
    request_conclude(request, &reply);
}

static recurd_status accept_get_cargo(struct request *request)
{
    const struct cargo_request *body = request->body;
    struct sequence *sequence = NULL;
    if (cache_request_find(request, body->id, body->epoch, &sequence) ||
        (body->buffer &&
         !(request->buffer = cache_request_take_buffer(request, body->tether, body->buffer))))
        return request->error.status;
    return cache_read_cargo(request->services->cache, sequence, !body->tokens_only,
                            &(struct cache_args){on_cargo, request, body->at, .room = make_room},
                            &request->error);
}

const struct handler handle_checkpoint = {
    .prepare = prepare_checkpoint, .accept = accept_checkpoint, .release = release_checkpoint};
const struct handler handle_save = {
    .prepare = prepare_checkpoint, .accept = accept_checkpoint, .release = release_checkpoint};
const struct handler handle_checkpoints = {.accept = accept_checkpoints};
const struct handler handle_get_cargo = {.accept = accept_get_cargo};
