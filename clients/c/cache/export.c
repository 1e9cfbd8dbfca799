/* Fetches a state file from the daemon, into memory that becomes the caller's. */
#include "clients/c/connection/parcel.h"
#include "protocol/base/size.h"

#include <stdlib.h>

static recurd_status ask(recurd_sequence *sequence, const recurd_export_options *given,
                         struct span *file, struct error *error)
{
    recurd_client *client = sequence->model->client;
    recurd_export_options options = {0};
    if (given && sized_read(&options, sizeof options, given, "recurd_export_options", error))
        return error->status;
    struct export_request request = {.state_v_first = options.state_v_first,
                                     .dtype = options.dtype};
    if (sequence_read_position(options.at, &request.at, error) ||
        sequence_hold(sequence, options.stream, &request.sequence, &request.tether, error))
        return error->status;
    const struct export_reply *reply = client_ask(client, COMMAND_EXPORT, &request, error);
    if (!reply)
        return error->status;
    *file = (struct span){malloc(parcel_bytes(&reply->file) + 1), parcel_bytes(&reply->file)};
    if (!file->data)
        return error_set(error, RECURD_NO_MEMORY, "no memory for a file of %s",
                         size_text(file->bytes).text);
    return parcel_receive(client, &reply->file, file, 1, error);
}

recurd_status recurd_export(recurd_sequence *sequence, const recurd_export_options *options,
                            void **file, size_t *bytes)
{
    struct error error;
    struct span whole = {0};
    *file = NULL;
    *bytes = 0;
    recurd_status status = client_enter(sequence_client(sequence));
    if (status)
        return status;
    status = ask(sequence, options, &whole, &error);
    if (status) {
        free(whole.data);
    } else {
        *file = whole.data;
        *bytes = whole.bytes;
    }
    return client_leave(sequence_client(sequence), status, &error);
}

void recurd_file_free(void *file)
{
    free(file);
}
