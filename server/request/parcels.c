#include "server/request/parcels.h"

#include "protocol/base/limits.h"
#include "protocol/base/size.h"
#include "server/request/request.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum {
    SWEEP_MS = 250,
    MAX_PARCELS = 4096
};

/* The daemon's own numbers have this bit, so that they never meet a caller's. */
#define GIVEN (UINT64_C(1) << 62)

struct parcel {
    LIST_ENTRY(parcel) link;
    uint32_t caller;
    uint64_t number;
    uint64_t expires_at_ms;
    char *data;
    size_t bytes;
    size_t filled;
    uv_work_t freeing;
};

static void free_data(uv_work_t *work)
{
    free(((struct parcel *)work->data)->data);
}

static void free_parcel(uv_work_t *work, int cancelled)
{
    (void)cancelled;
    free(work->data);
}

/* Unmapping much memory takes milliseconds. */
static void drop(struct parcels *parcels, struct parcel *parcel)
{
    LIST_REMOVE(parcel, link);
    parcels->bytes -= parcel->bytes;
    if (--parcels->count == 0)
        uv_timer_stop(&parcels->sweeper);
    parcel->freeing.data = parcel;
    uv_queue_work(parcels->sweeper.loop, &parcel->freeing, free_data, free_parcel);
}

static void drop_expired(struct parcels *parcels, uint64_t now_ms)
{
    for (struct parcel *parcel = LIST_FIRST(&parcels->all), *next; parcel; parcel = next) {
        next = LIST_NEXT(parcel, link);
        if (parcel->expires_at_ms <= now_ms ||
            !intake_is_connected(parcels->intake, parcel->caller))
            drop(parcels, parcel);
    }
}

static void on_sweep(uv_timer_t *timer)
{
    drop_expired(timer->data, uv_now(timer->loop));
}

void parcels_init(struct parcels *parcels, uv_loop_t *loop, const struct intake *intake)
{
    *parcels = (struct parcels){.intake = intake, .latest_number = GIVEN};
    uv_timer_init(loop, &parcels->sweeper);
    parcels->sweeper.data = parcels;
}

void parcels_destroy(struct parcels *parcels)
{
    drop_expired(parcels, UINT64_MAX);
}

static struct parcel *touch(const struct request *request, struct parcel *parcel)
{
    const struct services *services = request->services;
    parcel->expires_at_ms = uv_now(services->loop) + (uint64_t)services->options->reply_timeout_ms;
    return parcel;
}

static struct parcel *find(struct request *request, uint64_t number, struct error *error)
{
    struct parcel *parcel;
    LIST_FOREACH (parcel, &request->services->parcels->all, link)
        if (parcel->caller == request->caller && parcel->number == number)
            return touch(request, parcel);
    error_set(error, RECURD_NOT_FOUND,
              "this connection has no parcel %" PRIu64 "; it was used, or has expired", number);
    return NULL;
}

/* Returns NULL, with the request's error. The parcel has no data yet. */
static struct parcel *add(struct request *request, uint64_t number, size_t bytes)
{
    struct parcels *parcels = request->services->parcels;
    const size_t most = (size_t)request->services->options->host_buffer_bytes;
    drop_expired(parcels, uv_now(request->services->loop));
    if (bytes > most - parcels->bytes || parcels->count == MAX_PARCELS) {
        error_set(&request->error, RECURD_FULL,
                  "there is no room for a parcel of %s beside %" PRId64 " others of %s; raise "
                  "--host-buffer-memory",
                  size_text(bytes).text, parcels->count, size_text(parcels->bytes).text);
        return NULL;
    }
    struct parcel *parcel = malloc(sizeof *parcel);
    if (!parcel) {
        error_set(&request->error, RECURD_NO_MEMORY, "no memory for a parcel");
        return NULL;
    }
    *parcel = (struct parcel){.caller = request->caller, .number = number, .bytes = bytes};
    LIST_INSERT_HEAD(&parcels->all, parcel, link);
    parcels->bytes += bytes;
    if (parcels->count++ == 0)
        uv_timer_start(&parcels->sweeper, on_sweep, SWEEP_MS, SWEEP_MS);
    return touch(request, parcel);
}

static recurd_status check_piece(size_t bytes, struct error *error)
{
    if (bytes > LIMIT_PIECE_BYTES)
        return error_set(error, RECURD_TOO_LARGE,
                         "%zu bytes are too many for one message; move them as a parcel, in pieces "
                         "of at most %d",
                         bytes, LIMIT_PIECE_BYTES);
    return RECURD_OK;
}

static recurd_status copy_inline(struct wire_bytes given, void **data, struct error *error)
{
    if (given.length == 0)
        return RECURD_OK;
    if (check_piece(given.length, error))
        return error->status;
    *data = malloc(given.length);
    if (!*data)
        return error_set(error, RECURD_NO_MEMORY, "no memory for a payload");
    memcpy(*data, given.data, given.length);
    return RECURD_OK;
}

recurd_status parcels_take(struct request *request, const struct payload *payload, void **data,
                           size_t *bytes)
{
    struct error *error = &request->error;
    *data = NULL;
    *bytes = payload->data.length;
    if (!payload->parcel)
        return copy_inline(payload->data, data, error);
    if (payload->data.length > 0)
        return error_set(error, RECURD_INVALID, "a payload has data or a parcel, not both");
    struct parcel *parcel = find(request, payload->parcel, error);
    if (!parcel)
        return error->status;
    if (parcel->filled < parcel->bytes)
        return error_set(error, RECURD_INVALID, "only %zu of the parcel's %zu bytes were uploaded",
                         parcel->filled, parcel->bytes);
    *data = parcel->data;
    *bytes = parcel->bytes;
    parcel->data = NULL;
    drop(request->services->parcels, parcel);
    return RECURD_OK;
}

recurd_status parcels_give(struct request *request, void *data, size_t bytes,
                           struct payload *payload)
{
    *payload = (struct payload){0};
    if (bytes <= LIMIT_PIECE_BYTES) {
        request->payload = data;
        payload->data = (struct wire_bytes){data, bytes};
        return RECURD_OK;
    }
    struct parcel *parcel = add(request, ++request->services->parcels->latest_number, bytes);
    if (!parcel) {
        free(data);
        return request->error.status;
    }
    parcel->data = data;
    parcel->filled = bytes;
    *payload = (struct payload){.parcel = parcel->number, .bytes = (int64_t)bytes};
    return RECURD_OK;
}

static struct parcel *begin_upload(struct request *request, const struct upload_request *upload)
{
    if (upload->parcel == 0 || upload->parcel >= GIVEN || upload->bytes == 0) {
        error_set(&request->error, RECURD_INVALID,
                  "a parcel has at least one byte, and a number from 1 to 2^62 - 1");
        return NULL;
    }
    struct parcel *parcel = add(request, upload->parcel, (size_t)upload->bytes);
    if (!parcel)
        return NULL;
    parcel->data = malloc(parcel->bytes);
    if (parcel->data)
        return parcel;
    error_set(&request->error, RECURD_NO_MEMORY, "no memory for a parcel of %s",
              size_text(parcel->bytes).text);
    drop(request->services->parcels, parcel);
    return NULL;
}

/* Pieces come in order, so no byte that the caller did not send is ever read. */
static recurd_status accept_upload(struct request *request)
{
    const struct upload_request *upload = request->body;
    struct error *error = &request->error;
    const size_t offset = (size_t)upload->offset;
    if (check_piece(upload->data.length, error))
        return error->status;
    if (offset + upload->data.length > (size_t)upload->bytes)
        return error_set(error, RECURD_INVALID,
                         "the piece ends past the parcel's %" PRId64 " bytes", upload->bytes);
    struct error absent;
    struct parcel *parcel = find(request, upload->parcel, offset == 0 ? &absent : error);
    if (!parcel && offset == 0)
        parcel = begin_upload(request, upload);
    if (!parcel)
        return error->status;
    if ((size_t)upload->bytes != parcel->bytes || offset > parcel->filled)
        return error_set(error, RECURD_INVALID,
                         "the parcel has %zu bytes, and its next piece starts at %zu",
                         parcel->bytes, parcel->filled);
    if (upload->data.length > 0)
        memcpy(parcel->data + offset, upload->data.data, upload->data.length);
    if (offset + upload->data.length > parcel->filled)
        parcel->filled = offset + upload->data.length;
    return request_answer(request, NULL);
}

static recurd_status accept_download(struct request *request)
{
    const struct download_request *download = request->body;
    const size_t offset = (size_t)download->offset;
    const size_t bytes = (size_t)download->bytes;
    const struct parcel *parcel = find(request, download->parcel, &request->error);
    if (!parcel || check_piece(bytes, &request->error))
        return request->error.status;
    if (offset + bytes > parcel->filled)
        return error_set(&request->error, RECURD_INVALID,
                         "the piece ends past the parcel's %zu bytes", parcel->filled);
    return request_answer(request, &(struct download_reply){{parcel->data + offset, bytes}});
}

static recurd_status accept_discard(struct request *request)
{
    const struct discard_request *discard = request->body;
    struct error absent;
    struct parcel *parcel = find(request, discard->parcel, &absent);
    if (parcel)
        drop(request->services->parcels, parcel);
    return request_answer(request, NULL);
}

const struct handler handle_upload = {.accept = accept_upload};
const struct handler handle_download = {.accept = accept_download};
const struct handler handle_discard = {.accept = accept_discard};
