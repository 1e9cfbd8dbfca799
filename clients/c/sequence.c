/*
 * Sequences' handles: opening and refreshing, and the claims that a handle makes. A handle
 * that has fallen behind gets RECURD_STALE until it is refreshed.
 */
#include "clients/c/client.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

recurd_status sequence_create(recurd_model *model, const char *id, recurd_sequence **sequence,
                              struct error *error)
{
    recurd_sequence *self = calloc(1, sizeof *self + model->layer_count * sizeof self->layers[0]);
    char *own_id = strdup(id ? id : "");
    if (!self || !own_id) {
        free(self);
        free(own_id);
        error_set(error, RECURD_NO_MEMORY, "no memory for a sequence's handle");
        return RECURD_NO_MEMORY;
    }
    self->model = model;
    model->references++;
    self->references = 1;
    self->id = own_id;
    if (getentropy(&self->tag, sizeof self->tag) != 0)
        self->tag = (uintptr_t)self;
    *sequence = self;
    return RECURD_OK;
}

void sequence_drop(recurd_sequence *sequence)
{
    if (--sequence->references > 0)
        return;
    model_drop(sequence->model);
    free(sequence->id);
    free(sequence);
}

static recurd_status check_confirmed(const recurd_sequence *sequence, size_t layer,
                                     struct error *error)
{
    if (sequence->layers[layer].next_changes > sequence->layers[layer].confirmed)
        return error_set(
            error, RECURD_STALE,
            "stale position: layer %zu of sequence \"%.128s\" did not take the request "
            "that this one follows",
            layer, sequence->id);
    return RECURD_OK;
}

recurd_status sequence_check_chain(recurd_sequence *sequence, size_t layer, struct error *error)
{
    const struct cursor *cursor = &sequence->layers[layer];
    if (cursor->next_changes <= cursor->confirmed ||
        (cursor->next_changes > cursor->doubted && cursor->next_changes > cursor->changes))
        return RECURD_OK;
    client_settle_all(sequence->model->client);
    return check_confirmed(sequence, layer, error);
}

recurd_status sequence_check_settled(const recurd_sequence *sequence, struct error *error)
{
    for (size_t layer = 0; layer < sequence->model->layer_count; layer++)
        if (check_confirmed(sequence, layer, error))
            return error->status;
    return RECURD_OK;
}

struct claim sequence_claim(const recurd_sequence *sequence, size_t layer)
{
    const struct cursor *cursor = &sequence->layers[layer];
    return (struct claim){
        .id = sequence->id,
        .epoch = sequence->epoch,
        .changes = {true, cursor->next_changes},
        .tag = sequence->tag,
        .chained = cursor->next_changes > cursor->first_changes,
    };
}

void sequence_hear(recurd_sequence *sequence, size_t layer, const struct standing *standing)
{
    struct cursor *cursor = &sequence->layers[layer];
    if (standing->changes > cursor->changes) {
        cursor->changes = standing->changes;
        cursor->position = standing->position;
        cursor->drafted = standing->drafted;
    }
}

recurd_status sequence_adopt(recurd_sequence *sequence, const struct wire_list *standings,
                             struct error *error)
{
    const struct standing *layers = standings->items;
    if (standings->count != sequence->model->layer_count)
        return error_set(error, RECURD_CONFLICT,
                         "model \"%.128s\" was defined anew, with %zu layers; find it again",
                         sequence->model->name, standings->count);
    for (size_t i = 0; i < standings->count; i++)
        sequence->layers[i] = (struct cursor){.position = layers[i].position,
                                              .changes = layers[i].changes,
                                              .drafted = layers[i].drafted,
                                              .first_changes = layers[i].changes,
                                              .confirmed = layers[i].changes,
                                              .next_changes = layers[i].changes,
                                              .rewound_at_call = sequence_client(sequence)->calls};
    sequence->tag++;
    return RECURD_OK;
}

recurd_status sequence_begin_epoch(recurd_sequence *sequence, uint64_t epoch,
                                   const struct wire_list *standings, const char *tier,
                                   struct error *error)
{
    if (sequence_adopt(sequence, standings, error))
        return error->status;
    sequence->epoch = epoch;
    snprintf(sequence->tier, sizeof sequence->tier, "%s", tier ? tier : "");
    return RECURD_OK;
}

recurd_status sequence_open(recurd_sequence *sequence, uint32_t flags, struct error *error)
{
    const recurd_model *model = sequence->model;
    const char *mode = flags & RECURD_OPEN_EXISTING ? "existing"
                       : flags & RECURD_OPEN_NEW    ? "new"
                                                    : NULL;
    const struct open_request request = {model->name, model->revision, sequence->id, mode,
                                         flags & RECURD_TEMPORARY};
    const struct open_reply *reply = client_ask(model->client, COMMAND_OPEN, &request, error);
    return reply ? sequence_begin_epoch(sequence, reply->epoch, &reply->layers, reply->tier, error)
                 : error->status;
}

static recurd_status open_handle(recurd_model *model, const char *id, uint32_t flags,
                                 recurd_sequence **sequence, struct error *error)
{
    if ((flags & ~(uint32_t)RECURD_TEMPORARY) > RECURD_OPEN_NEW)
        return error_set(
            error, RECURD_INVALID,
            "the flags are %u, but must be 0, RECURD_OPEN_EXISTING or RECURD_OPEN_NEW, "
            "with or without RECURD_TEMPORARY",
            flags);
    recurd_sequence *self = NULL;
    if (sequence_create(model, id, &self, error))
        return error->status;
    const recurd_status status = sequence_open(self, flags, error);
    if (status)
        sequence_drop(self);
    else
        *sequence = self;
    return status;
}

recurd_status recurd_open(recurd_model *model, const char *id, uint32_t flags,
                          recurd_sequence **sequence)
{
    *sequence = NULL;
    if (!model)
        return client_refuse_null();
    struct error error;
    recurd_client *client = model->client;
    const recurd_status status = client_enter(client);
    if (status)
        return status;
    return client_leave(client, open_handle(model, id, flags, sequence, &error), &error);
}

recurd_status recurd_refresh(recurd_sequence *sequence)
{
    struct error error;
    recurd_client *client = sequence_client(sequence);
    const recurd_status status = client_enter(client);
    if (status)
        return status;
    client_settle_all(client);
    return client_leave(client, sequence_open(sequence, RECURD_OPEN_EXISTING, &error), &error);
}

void recurd_sequence_release(recurd_sequence *sequence)
{
    recurd_client *client = sequence_client(sequence);
    if (!sequence || client_enter(client))
        return;
    sequence_drop(sequence);
    client_leave(client, RECURD_OK, NULL);
}

const char *recurd_sequence_id(const recurd_sequence *sequence)
{
    return sequence->id;
}

int64_t recurd_position(const recurd_sequence *sequence, size_t layer)
{
    recurd_client *client = sequence_client(sequence);
    if (client_enter(client))
        return -1;
    const int64_t position =
        layer < sequence->model->layer_count ? sequence->layers[layer].position : -1;
    client_leave(client, RECURD_OK, NULL);
    return position;
}

recurd_status recurd_delete(recurd_client *client, const char *id)
{
    return client_run(client, COMMAND_DELETE, &(struct delete_request){.id = id}, NULL);
}
