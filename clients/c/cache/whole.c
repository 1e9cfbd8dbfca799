/*
 * What the calls on a whole sequence have in common: each first waits for the requests in flight,
 * and for a lease's stream, and then claims every layer at once.
 */
#include "clients/c/kernels/attachment.h"

#include <inttypes.h>

/* It has a tag of its own, so that no later claim is chained to a commit of unknown outcome. */
struct claim sequence_claim_whole(const recurd_sequence *sequence)
{
    struct claim claim = {sequence->id, sequence->epoch, {true, 0}, .tag = ~sequence->tag};
    for (size_t i = 0; i < sequence->model->layer_count; i++)
        claim.changes.value += sequence->layers[i].next_changes;
    return claim;
}

recurd_status sequence_hold(recurd_sequence *sequence, void *stream, struct claim *claim,
                            uint64_t *tether, struct error *error)
{
    client_settle_all(sequence->model->client);
    *claim = sequence_claim_whole(sequence);
    if (!sequence->holder)
        return RECURD_OK;
    *tether = sequence->holder->tether->token;
    return attachment_check_daemon(sequence->holder, error)
               ? error->status
               : attachment_await(sequence->holder, stream, error);
}

void sequence_hear_position(recurd_sequence *sequence, int64_t position)
{
    for (size_t i = 0; i < sequence->model->layer_count; i++)
        sequence->layers[i].position = position;
}

recurd_status sequence_run(recurd_sequence *sequence, enum command command, const void *body,
                           const char **id, uint64_t *epoch, struct reply *kept)
{
    recurd_client *client = sequence_client(sequence);
    const recurd_status status = client_enter(client);
    if (status)
        return status;
    *id = sequence->id;
    *epoch = sequence->epoch;
    client_settle_all(client);
    client_leave(client, RECURD_OK, NULL);
    return client_run(client, command, body, kept);
}

recurd_status sequence_read_position(const int64_t *given, struct wire_optional *position,
                                     struct error *error)
{
    if (given && *given < 0)
        return error_set(error, RECURD_INVALID, "there is no position %" PRId64, *given);
    *position = (struct wire_optional){given != NULL, given ? *given : 0};
    return RECURD_OK;
}
