/* Ending drafts on the inline and shared paths. */
#include "clients/c/client.h"

#include <stdlib.h>

struct commit_call {
    recurd_sequence *const *sequences;
    const int32_t *counts;
    size_t count;
};

static recurd_status on_committed(void *context, const void *body, struct error *error)
{
    const struct commit_call *call = context;
    const struct wire_list *list = &((const struct advance_reply *)body)->results;
    const struct advance_result *results = list->items;
    if (list->count != call->count)
        return error_set(error, RECURD_MALFORMED, "the daemon's reply does not match the request");
    for (size_t i = 0; i < call->count; i++)
        if (sequence_adopt(call->sequences[i], &results[i].sequences, error))
            return error->status;
    return RECURD_OK;
}

static recurd_status claim_all(const recurd_client *client, const struct commit_call *call,
                               struct commit_entry *entries, struct error *error)
{
    for (size_t i = 0; i < call->count; i++) {
        const recurd_sequence *sequence = call->sequences[i];
        if (sequence_client(sequence) != client)
            return error_set(error, RECURD_INVALID,
                             "a sequence is NULL, or they belong to different clients");
        if (call->counts[i] < 0)
            return error_set(error, RECURD_INVALID,
                             "cannot commit %d tokens of sequence \"%.128s\"", call->counts[i],
                             sequence->id);
        entries[i] = (struct commit_entry){sequence_claim_whole(sequence), call->counts[i]};
    }
    return RECURD_OK;
}

static recurd_status ask(recurd_client *client, struct commit_call *call, struct error *error)
{
    struct commit_entry *entries = calloc(call->count, sizeof *entries);
    if (!entries)
        return error_set(error, RECURD_NO_MEMORY, "no memory for a commit");
    client_settle_all(client);
    const struct commit_request request = {{entries, call->count}};
    const recurd_status status =
        claim_all(client, call, entries, error)
            ? error->status
            : client_ask(client, COMMAND_COMMIT, &request, on_committed, call, error);
    free(entries);
    return status;
}

recurd_status recurd_commit(recurd_sequence *const *sequences, const int32_t *counts, size_t count)
{
    struct error error;
    if (count == 0)
        return RECURD_OK;
    if (!sequences || !counts)
        return client_refuse_null();
    recurd_client *client = sequence_client(sequences[0]);
    const recurd_status status = client_enter(client);
    if (status)
        return status;
    return client_leave(
        client, ask(client, &(struct commit_call){sequences, counts, count}, &error), &error);
}

int32_t recurd_drafted(const recurd_sequence *sequence, size_t layer)
{
    recurd_client *client = sequence_client(sequence);
    if (client_enter(client))
        return -1;
    const int32_t drafted =
        layer < sequence->model->layer_count ? sequence->layers[layer].drafted : -1;
    client_leave(client, RECURD_OK, NULL);
    return drafted;
}
