/* Commits drafts on the inline and shared paths: one request, for all its sequences or none. */
#include "clients/c/client.h"

#include <stdlib.h>

static recurd_status commit(recurd_sequence *const *sequences, const int32_t *counts, size_t count,
                            struct commit_entry *entries, struct error *error)
{
    recurd_client *client = sequences[0]->model->client;
    client_settle_all(client);
    for (size_t i = 0; i < count; i++) {
        if (!sequences[i] || sequences[i]->model->client != client)
            return error_set(error, RECURD_INVALID,
                             "a sequence is NULL, or they belong to different clients");
        if (counts[i] < 0)
            return error_set(error, RECURD_INVALID,
                             "cannot commit %d tokens of sequence \"%.128s\"", counts[i],
                             sequences[i]->id);
        entries[i] = (struct commit_entry){sequence_claim_whole(sequences[i]), counts[i]};
    }
    const struct commit_request request = {{entries, count}};
    const recurd_status status =
        client_ask(client, COMMAND_COMMIT, &request, error) ? RECURD_OK : error->status;

    /* A commit that failed after it was accepted also says where each sequence stands. */
    const struct advance_reply *reply = client->reply.body;
    if (!reply)
        return status;
    if (reply->results.count != count)
        return error_set(error, RECURD_MALFORMED, "the daemon's reply does not match the request");
    const struct advance_result *results = reply->results.items;
    for (size_t i = 0; i < count; i++)
        if (sequence_adopt(sequences[i], &results[i].sequences, error))
            return error->status;
    return status;
}

recurd_status recurd_commit(recurd_sequence *const *sequences, const int32_t *counts, size_t count)
{
    struct error error;
    if (count == 0)
        return RECURD_OK;
    if (!sequences || !counts || !sequences[0])
        return client_refuse_null();
    recurd_client *client = sequence_client(sequences[0]);
    recurd_status status = client_enter(client);
    if (status)
        return status;
    struct commit_entry *entries = calloc(count, sizeof *entries);
    status = entries ? commit(sequences, counts, count, entries, &error)
                     : error_set(&error, RECURD_NO_MEMORY, "no memory for a commit");
    free(entries);
    return client_leave(client, status, &error);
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
