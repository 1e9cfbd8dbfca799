/*
 * The calls that give a sequence a new epoch: fork, rewind, lookup and import. Each sets a handle
 * from its reply. A handle that was made for a call that fails is dropped again.
 */
#include "clients/c/cache/prefix.h"
#include "clients/c/connection/parcel.h"

#include <assert.h>
#include <inttypes.h>

/* Where a call has left a sequence. */
struct placement {
    recurd_sequence *sequence; /* NULL for a look-up that only looks */
    int64_t position;
};

/* `reply` is NULL after a failure. */
static recurd_status take_reply(struct placement *placed, const struct epoch_reply *reply,
                                struct error *error)
{
    if (!reply)
        return error->status;
    placed->position = reply->position;
    return placed->sequence ? sequence_begin_epoch(placed->sequence, reply->epoch, &reply->layers,
                                                   reply->tier, error)
                            : RECURD_OK;
}

/* Ends a public call that may have made a handle. */
static recurd_status finish(recurd_client *client, const struct placement *placed,
                            recurd_status status, recurd_sequence **sequence,
                            const struct error *error)
{
    if (placed->sequence && status)
        sequence_drop(placed->sequence);
    else if (sequence)
        *sequence = placed->sequence;
    return client_leave(client, status, error);
}

static recurd_status ask_to_fork(recurd_sequence *sequence, const char *id,
                                 const recurd_fork_options *given, struct placement *placed,
                                 struct error *error)
{
    recurd_fork_options options = {0};
    struct fork_request request = {.id = id};
    if ((given && sized_read(&options, sizeof options, given, "recurd_fork_options", error)) ||
        sequence_read_position(options.at, &request.at, error) ||
        sequence_hold(sequence, options.stream, &request.sequence, &request.tether, error) ||
        sequence_create(sequence->model, id, &placed->sequence, error))
        return error->status;
    request.temporary = options.temporary;
    request.sequence.tag = placed->sequence->tag;
    if (take_reply(placed, client_ask(sequence->model->client, COMMAND_FORK, &request, error),
                   error))
        return error->status;
    if (!options.at)
        sequence_hear_position(sequence, placed->position);
    return RECURD_OK;
}

recurd_status recurd_fork(recurd_sequence *sequence, const char *id,
                          const recurd_fork_options *options, recurd_sequence **branch)
{
    struct error error;
    struct placement placed = {0};
    *branch = NULL;
    recurd_status status = client_enter(sequence_client(sequence));
    if (status)
        return status;
    status = ask_to_fork(sequence, id, options, &placed, &error);
    return finish(sequence_client(sequence), &placed, status, branch, &error);
}

/* A rewind claims no count of changes, so that it can follow an advance of unknown outcome. */
static recurd_status ask_to_rewind(struct placement *placed, int64_t position, struct error *error)
{
    const recurd_sequence *sequence = placed->sequence;
    const struct rewind_request request = {
        {.id = sequence->id, .epoch = sequence->epoch, .tag = sequence->tag}, position};
    if (position < 0)
        return error_set(error, RECURD_INVALID, "cannot rewind to position %" PRId64, position);
    client_settle_all(sequence->model->client);
    return take_reply(placed, client_ask(sequence->model->client, COMMAND_REWIND, &request, error),
                      error);
}

recurd_status recurd_rewind(recurd_sequence *sequence, int64_t position, int64_t *reached)
{
    struct error error;
    struct placement placed = {sequence, 0};
    recurd_status status = client_enter(sequence_client(sequence));
    if (status)
        return status;
    status = ask_to_rewind(&placed, position, &error);
    if (reached)
        *reached = placed.position;
    return client_leave(sequence_client(sequence), status, &error);
}

/* Makes the handle, and finds the epoch of the sequence that is to give way, if any. */
static recurd_status prepare_handle(recurd_model *model, const char *id, uint32_t flags,
                                    struct placement *placed, struct error *error)
{
    if (sequence_create(model, id, &placed->sequence, error))
        return error->status;
    const recurd_status status = flags & RECURD_REPLACE
                                     ? sequence_open(placed->sequence, RECURD_OPEN_EXISTING, error)
                                     : RECURD_OK;
    return status == RECURD_NOT_FOUND ? RECURD_OK : status;
}

static recurd_status ask_to_look(recurd_model *model, const char *id, const struct prefix *prefix,
                                 uint32_t flags, struct placement *placed, struct error *error)
{
    struct lookup_request request = {.model = model->name,
                                     .revision = model->revision,
                                     .tokens = prefix->tokens,
                                     .salt = prefix->salt,
                                     .context = prefix->context,
                                     .id = id};
    client_settle_all(model->client);
    if (client_check_flags(flags, RECURD_REPLACE | RECURD_TEMPORARY, error) ||
        (id && prepare_handle(model, id, flags, placed, error)))
        return error->status;
    request.temporary = flags & RECURD_TEMPORARY;
    if (placed->sequence) {
        request.replaces = placed->sequence->epoch;
        request.tag = placed->sequence->tag;
    }
    return take_reply(placed, client_ask(model->client, COMMAND_LOOKUP, &request, error), error);
}

recurd_status recurd_lookup(recurd_model *model, const char *id, const recurd_prefix *prefix,
                            uint32_t flags, recurd_sequence **sequence, int64_t *matched)
{
    struct error error;
    struct placement placed = {0};
    if (sequence)
        *sequence = NULL;
    if (!model || (id && !sequence))
        return client_refuse_null();
    recurd_status status = client_enter(model->client);
    if (status)
        return status;
    struct prefix own;
    if (prefix_read(prefix, &own, &error) || ask_to_look(model, id, &own, flags, &placed, &error))
        status = error.status;
    prefix_free(&own);
    if (matched)
        *matched = placed.position;
    return finish(model->client, &placed, status, sequence, &error);
}

static recurd_status ask_to_import(recurd_model *model, const char *id, struct span file,
                                   uint32_t flags, struct placement *placed, struct error *error)
{
    recurd_client *client = model->client;
    if (!file.data && file.bytes > 0)
        return error_set(error, RECURD_INVALID, "the file's bytes are NULL");
    client_settle_all(client);
    if (client_check_flags(flags, RECURD_REPLACE, error) ||
        prepare_handle(model, id, flags, placed, error))
        return error->status;
    assert(placed->sequence);
    struct import_request request = {model->name, model->revision, id,
                                     .replaces = placed->sequence->epoch,
                                     .tag = placed->sequence->tag};
    return take_reply(placed,
                      parcel_ask(client, COMMAND_IMPORT, &request, &request.file, &file, 1, error),
                      error);
}

recurd_status recurd_import(recurd_model *model, const char *id, const void *file, size_t bytes,
                            uint32_t flags, recurd_sequence **sequence)
{
    struct error error;
    struct placement placed = {0};
    *sequence = NULL;
    if (!model)
        return client_refuse_null();
    recurd_status status = client_enter(model->client);
    if (status)
        return status;
    status = ask_to_import(model, id, (struct span){(void *)file, bytes}, flags, &placed, &error);
    return finish(model->client, &placed, status, sequence, &error);
}
