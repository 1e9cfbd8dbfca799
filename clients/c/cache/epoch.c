/* The calls that give a sequence a new epoch: fork, rewind, lookup and import. */
#include "clients/c/connection/parcel.h"

#include <assert.h>
#include <inttypes.h>

struct arrival {
    recurd_sequence *sequence; /* NULL for a look-up that only looks */
    int64_t position;
};

static recurd_status on_arrived(void *context, const void *body, struct error *error)
{
    struct arrival *arrival = context;
    const struct epoch_reply *reply = body;
    arrival->position = reply->position;
    return arrival->sequence ? sequence_begin_epoch(arrival->sequence, reply->epoch, &reply->layers,
                                                    reply->tier, error)
                             : RECURD_OK;
}

/* Ends a public call that may have made a handle. */
static recurd_status hand_over(recurd_client *client, const struct arrival *arrival,
                               recurd_status status, recurd_sequence **sequence,
                               const struct error *error)
{
    if (arrival->sequence && status)
        sequence_drop(arrival->sequence);
    else if (sequence)
        *sequence = arrival->sequence;
    return client_leave(client, status, error);
}

static recurd_status ask_to_fork(recurd_sequence *sequence, const char *id,
                                 const recurd_fork_options *given, struct arrival *arrival,
                                 struct error *error)
{
    recurd_fork_options options = {0};
    struct fork_request request = {.id = id};
    if ((given && sized_read(&options, sizeof options, given, "recurd_fork_options", error)) ||
        sequence_read_position(options.at, &request.at, error) ||
        sequence_hold(sequence, options.stream, &request.sequence, &request.tether, error) ||
        sequence_create(sequence->model, id, &arrival->sequence, error))
        return error->status;
    request.temporary = options.temporary;
    request.sequence.tag = arrival->sequence->tag;
    if (client_ask(sequence->model->client, COMMAND_FORK, &request, on_arrived, arrival, error))
        return error->status;
    if (!options.at)
        sequence_hear_position(sequence, arrival->position);
    return RECURD_OK;
}

recurd_status recurd_fork(recurd_sequence *sequence, const char *id,
                          const recurd_fork_options *options, recurd_sequence **branch)
{
    struct error error;
    struct arrival arrival = {0};
    *branch = NULL;
    recurd_status status = client_enter(sequence_client(sequence));
    if (status)
        return status;
    status = ask_to_fork(sequence, id, options, &arrival, &error);
    return hand_over(sequence_client(sequence), &arrival, status, branch, &error);
}

/* It claims no count of changes, since it is also the way on from an advance of unknown outcome. */
static recurd_status ask_to_rewind(struct arrival *arrival, int64_t position, struct error *error)
{
    const recurd_sequence *sequence = arrival->sequence;
    const struct rewind_request request = {
        {.id = sequence->id, .epoch = sequence->epoch, .tag = sequence->tag}, position};
    if (position < 0)
        return error_set(error, RECURD_INVALID, "cannot rewind to position %" PRId64, position);
    client_settle_all(sequence->model->client);
    return client_ask(sequence->model->client, COMMAND_REWIND, &request, on_arrived, arrival,
                      error);
}

recurd_status recurd_rewind(recurd_sequence *sequence, int64_t position, int64_t *reached)
{
    struct error error;
    struct arrival arrival = {sequence, 0};
    recurd_status status = client_enter(sequence_client(sequence));
    if (status)
        return status;
    status = ask_to_rewind(&arrival, position, &error);
    if (reached)
        *reached = arrival.position;
    return client_leave(sequence_client(sequence), status, &error);
}

/* Makes the handle, and finds the epoch of the sequence that is to give way, if any. */
static recurd_status make_way(recurd_model *model, const char *id, uint32_t flags,
                              struct arrival *arrival, struct error *error)
{
    if (sequence_create(model, id, &arrival->sequence, error))
        return error->status;
    const recurd_status status = flags & RECURD_REPLACE
                                     ? sequence_open(arrival->sequence, RECURD_OPEN_EXISTING, error)
                                     : RECURD_OK;
    return status == RECURD_NOT_FOUND ? RECURD_OK : status;
}

static recurd_status ask_to_look(recurd_model *model, const char *id, const recurd_prefix *given,
                                 uint32_t flags, struct arrival *arrival, struct error *error)
{
    recurd_prefix prefix;
    struct lookup_request request = {.model = model->name, .revision = model->revision, .id = id};
    client_settle_all(model->client);
    if (client_check_flags(flags, RECURD_REPLACE | RECURD_TEMPORARY, error) ||
        sized_read(&prefix, sizeof prefix, given, "recurd_prefix", error) ||
        sequence_read_tokens(prefix.tokens, prefix.token_count, &request.tokens, error) ||
        (id && make_way(model, id, flags, arrival, error)))
        return error->status;
    request.salt = prefix.salt;
    request.temporary = flags & RECURD_TEMPORARY;
    if (arrival->sequence) {
        request.replaces = arrival->sequence->epoch;
        request.tag = arrival->sequence->tag;
    }
    return client_ask(model->client, COMMAND_LOOKUP, &request, on_arrived, arrival, error);
}

recurd_status recurd_lookup(recurd_model *model, const char *id, const recurd_prefix *prefix,
                            uint32_t flags, recurd_sequence **sequence, int64_t *matched)
{
    struct error error;
    struct arrival arrival = {0};
    if (sequence)
        *sequence = NULL;
    if (!model || (id && !sequence))
        return client_refuse_null();
    recurd_status status = client_enter(model->client);
    if (status)
        return status;
    status = ask_to_look(model, id, prefix, flags, &arrival, &error);
    if (matched)
        *matched = arrival.position;
    return hand_over(model->client, &arrival, status, sequence, &error);
}

static recurd_status ask_to_import(recurd_model *model, const char *id, struct span file,
                                   uint32_t flags, struct arrival *arrival, struct error *error)
{
    recurd_client *client = model->client;
    if (!file.data && file.bytes > 0)
        return error_set(error, RECURD_INVALID, "the file's bytes are NULL");
    client_settle_all(client);
    if (client_check_flags(flags, RECURD_REPLACE, error) ||
        make_way(model, id, flags, arrival, error))
        return error->status;
    assert(arrival->sequence);
    struct import_request request = {model->name, model->revision, id,
                                     .replaces = arrival->sequence->epoch,
                                     .tag = arrival->sequence->tag};
    const recurd_status status =
        parcel_send(client, &file, 1, &request.file, error)
            ? error->status
            : client_ask(client, COMMAND_IMPORT, &request, on_arrived, arrival, error);
    parcel_end(client, &request.file, status);
    return status;
}

recurd_status recurd_import(recurd_model *model, const char *id, const void *file, size_t bytes,
                            uint32_t flags, recurd_sequence **sequence)
{
    struct error error;
    struct arrival arrival = {0};
    *sequence = NULL;
    if (!model)
        return client_refuse_null();
    recurd_status status = client_enter(model->client);
    if (status)
        return status;
    status = ask_to_import(model, id, (struct span){(void *)file, bytes}, flags, &arrival, &error);
    return hand_over(model->client, &arrival, status, sequence, &error);
}
