/* Taking and ending leases, with the attachment's slot table kept in step; and detaching. */
#include "clients/c/kernels/attachment.h"

#include <stdlib.h>
#include <string.h>

struct lease_call {
    recurd_attachment *attachment;
    recurd_sequence *sequence;
    bool answered;
    struct lease_reply reply; /* without its layers */
};

static recurd_status ask(struct lease_call *call, enum command command, struct error *error)
{
    const recurd_attachment *attachment = call->attachment;
    recurd_client *client = attachment->model->client;
    if (attachment_check_daemon(attachment, error))
        return error->status;
    const struct lease_request request = {attachment->tether->token, call->sequence->id,
                                          call->sequence->epoch, attachment->instance};
    client_settle_all(client);
    if (command == COMMAND_LEASE && sequence_check_settled(call->sequence, error))
        return error->status;
    const recurd_status status =
        client_ask(client, command, &request, error) ? RECURD_OK : error->status;
    call->answered = client->reply.body != NULL;
    if (call->answered)
        call->reply = *(const struct lease_reply *)client->reply.body;
    return call->answered && sequence_adopt(call->sequence, &call->reply.layers, error)
               ? error->status
               : status;
}

static struct held_lease *find(const recurd_attachment *attachment, const recurd_sequence *sequence)
{
    struct held_lease *lease = LIST_FIRST(&attachment->leases);
    while (lease && strcmp(lease->sequence->id, sequence->id) != 0)
        lease = LIST_NEXT(lease, link);
    return lease;
}

static void forget(struct held_lease *lease)
{
    LIST_REMOVE(lease, link);
    lease->sequence->holder = NULL;
    sequence_drop(lease->sequence);
    free(lease);
}

static recurd_status set_entry(recurd_attachment *attachment, int32_t slot, int64_t offset,
                               struct error *error)
{
    return attachment_upload(attachment, attachment->slot_table + slot, &offset, sizeof offset,
                             error);
}

/* Until the daemon confirms, the lease stays on the list, so that this can be tried again. */
static recurd_status end(recurd_attachment *attachment, struct held_lease *lease,
                         recurd_sequence *sequence, struct error *error)
{
    if (lease->slot >= 0 && set_entry(attachment, lease->slot, -1, error))
        return error->status;
    lease->slot = -1;
    struct lease_call call = {attachment, .sequence = sequence};
    const recurd_status status = ask(&call, COMMAND_END_LEASE, error);
    if (call.answered)
        forget(lease);
    return status;
}

static recurd_status open_slot(recurd_attachment *attachment, struct held_lease *lease,
                               const struct lease_reply *reply, struct error *error)
{
    if (reply->slot >= attachment->slot_count)
        return error_set(error, RECURD_MALFORMED, "the daemon leased slot %d of %d", reply->slot,
                         attachment->slot_count);
    if (attachment_map(attachment, (size_t)reply->offset + (size_t)reply->bytes, error))
        return error->status;
    lease->slot = reply->slot;
    return set_entry(attachment, reply->slot, reply->offset, error);
}

static recurd_status take(recurd_attachment *attachment, recurd_sequence *sequence, int32_t *slot,
                          struct error *error)
{
    struct held_lease *lease = find(attachment, sequence);
    const bool fresh = !lease;
    if (fresh) {
        lease = malloc(sizeof *lease);
        if (!lease)
            return error_set(error, RECURD_NO_MEMORY, "no memory for a lease");
        *lease = (struct held_lease){.sequence = sequence, .slot = -1};
        sequence->references++;
        LIST_INSERT_HEAD(&attachment->leases, lease, link);
    }
    struct lease_call call = {attachment, .sequence = sequence};
    if (ask(&call, COMMAND_LEASE, error) == RECURD_OK &&
        open_slot(attachment, lease, &call.reply, error) == RECURD_OK) {
        *slot = lease->slot;
        lease->sequence->holder = attachment;
        return RECURD_OK;
    }
    struct error later;
    if (fresh && call.answered)
        end(attachment, lease, sequence, &later);
    else if (fresh && !client_outcome_is_unknown(error->status))
        forget(lease);
    return error->status;
}

static recurd_status give_back(recurd_attachment *attachment, recurd_sequence *sequence,
                               void *stream, struct error *error)
{
    struct held_lease *lease = find(attachment, sequence);
    if (!lease)
        return error_set(error, RECURD_INVALID,
                         "sequence \"%.128s\" is not leased through this attachment", sequence->id);
    if (attachment_await(attachment, stream, error))
        return error->status;
    return end(attachment, lease, sequence, error);
}

/* Returns the first failure. After one time-out the others would only time out too. */
static recurd_status end_all(recurd_attachment *attachment, struct error *error)
{
    error->status = RECURD_OK;
    for (struct held_lease *lease = LIST_FIRST(&attachment->leases), *next; lease; lease = next) {
        next = LIST_NEXT(lease, link);
        struct error failure;
        const recurd_status status = end(attachment, lease, lease->sequence, &failure);
        if (status && error->status == RECURD_OK)
            *error = failure;
        if (status == RECURD_TIMEOUT)
            break;
    }
    return error->status;
}

static recurd_status enter(const recurd_attachment *attachment, const recurd_sequence *sequence)
{
    struct error error;
    if (sequence->model->client == attachment->model->client)
        return client_enter(attachment->model->client);
    error_set(&error, RECURD_INVALID,
              "the sequence and the attachment belong to different clients");
    return client_fail(&error);
}

recurd_status recurd_lease(recurd_attachment *attachment, recurd_sequence *sequence, int32_t *slot)
{
    struct error error;
    *slot = -1;
    if (!attachment || !sequence)
        return client_refuse_null();
    const recurd_status status = enter(attachment, sequence);
    if (status)
        return status;
    return client_leave(attachment->model->client, take(attachment, sequence, slot, &error),
                        &error);
}

recurd_status recurd_end_lease(recurd_attachment *attachment, recurd_sequence *sequence,
                               void *stream)
{
    struct error error;
    if (!attachment || !sequence)
        return client_refuse_null();
    const recurd_status status = enter(attachment, sequence);
    if (status)
        return status;
    return client_leave(attachment->model->client, give_back(attachment, sequence, stream, &error),
                        &error);
}

recurd_status recurd_detach(recurd_attachment *attachment, void *stream)
{
    struct error error;
    if (!attachment)
        return RECURD_OK;
    recurd_client *client = attachment->model->client;
    recurd_status status = client_enter(client);
    if (status)
        return status;
    const bool at_rest = attachment_await(attachment, stream, &error) == RECURD_OK;
    status = at_rest ? end_all(attachment, &error) : error.status;
    for (struct held_lease *lease = LIST_FIRST(&attachment->leases), *next; lease; lease = next) {
        next = LIST_NEXT(lease, link);
        forget(lease);
    }
    attachment_destroy(attachment, at_rest);
    return client_leave(client, status, &error);
}
