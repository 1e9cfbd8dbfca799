/*
 * Checks advances, and sends them: one in as many pieces as it needs, or several together. A
 * mistake that the library can see fails the submit, before anything is sent; call.h gathers the
 * replies, and with them every later failure.
 */
#include "clients/c/advance/call.h"
#include "clients/c/kernels/devices.h"
#include "protocol/base/limits.h"

#include <stdlib.h>

/* What is needed only until the last request has been sent. Each array has `count` elements. */
struct sending {
    size_t count;
    bool may_split;
    recurd_advance_args *args;
    struct outline *outlines;
    struct advance_entry *entries;

    struct advance_request request;
    const recurd_buffer *buffer; /* any that it uses, or NULL */
    void *stream;
};

static struct advance_entry claim_piece(const struct call_advance *advance, struct outline *outline,
                                        struct piece piece)
{
    struct advance_entry entry = outline->whole;
    entry.sequences = (struct wire_list){outline->claims + piece.first_row, piece.rows, NULL};
    entry.cu_seqlens =
        (struct wire_list){outline->cu_seqlens, piece.rows > 1 ? piece.rows + 1 : 0, NULL};
    for (size_t i = 0; i < piece.rows; i++) {
        const size_t row = piece.first_row + i;
        recurd_sequence *sequence = advance->rows[row].sequence;
        outline->cu_seqlens[i + 1] =
            command_row_start(&outline->whole, outline->op.tokens, row + 1) - piece.first_token;
        if (sequence) {
            outline->claims[row] = sequence_claim(sequence, advance->args.layer);
            advance->rows[row].last_changes = ++sequence->layers[advance->args.layer].next_changes;
        }
    }
    outline_list_arguments(outline, &entry, piece);
    return entry;
}

static recurd_status check_chains(const struct call_request *request, struct error *error)
{
    for (size_t i = 0; i < request->call->advance_count; i++) {
        const struct call_advance *advance = &request->call->advances[i];
        const struct piece piece = call_piece(request, i);
        for (size_t row = piece.first_row; row < piece.first_row + piece.rows; row++)
            if (advance->rows[row].sequence &&
                sequence_check_chain(advance->rows[row].sequence, advance->args.layer, error))
                return error->status;
    }
    return RECURD_OK;
}

/* A request that is not sent is counted all the same, so that those behind it are refused. */
static void send_requests(recurd_call *call, struct sending *self, const struct split *split)
{
    struct piece piece = {0};
    const struct error *unsent = NULL;
    self->request.advances = (struct wire_list){self->entries, self->count, NULL};
    for (size_t r = 0; r < call->request_count; r++) {
        struct call_request *request = &call->requests[r];
        if (call->request_count > 1)
            split_next(split, &piece);
        request->piece = piece;
        request->call = call;
        request->pending = (struct pending){
            .command = COMMAND_ADVANCE, .on_reply = call_take_reply, .context = request};
        if (!unsent && check_chains(request, &request->pending.error))
            unsent = &request->pending.error;
        for (size_t i = 0; i < self->count; i++)
            self->entries[i] =
                claim_piece(&call->advances[i], &self->outlines[i], call_piece(request, i));
        if (!unsent && client_send(call->client, &request->pending, &self->request))
            unsent = &request->pending.error;
        if (unsent)
            request->pending.error = *unsent;
    }
}

static recurd_status check_all(struct sending *self, struct error *error)
{
    for (size_t i = 0; i < self->count; i++) {
        const struct outline *outline = &self->outlines[i];
        void *stream = self->args[i].stream;
        if (outline_check(&self->args[i], &self->outlines[i], error))
            return error->status;
        if (stream && self->stream && stream != self->stream)
            return error_set(error, RECURD_INVALID, "the advances name different streams");
        if (outline->buffer && self->buffer && outline->buffer->tether != self->buffer->tether)
            return error_set(error, RECURD_INVALID,
                             "the buffers are from before and after a restart of the daemon");
        self->stream = stream ? stream : self->stream;
        self->buffer = outline->buffer ? outline->buffer : self->buffer;
    }
    return RECURD_OK;
}

static recurd_status plan_split(const recurd_client *client, struct outline *outline,
                                struct split *split, size_t *pieces, struct error *error)
{
    *split = outline_plan_split(client, outline);
    struct piece piece = {0};
    for (split_next(split, &piece); split_next(split, &piece);)
        ++*pieces;
    if (*pieces == 1)
        return RECURD_OK;
    if (outline->model->deterministic && split_check_deterministic(split, error))
        return error->status;
    return outline_check_finite(outline, error);
}

/* The daemon's time-out is half the client's, so the caller learns that nothing was done. */
static recurd_status signal_readiness(const recurd_client *client, struct sending *self,
                                      struct error *error)
{
    struct device *device = NULL;
    if (!self->buffer)
        return RECURD_OK;
    self->request.tether = self->buffer->tether->token;
    if (!self->stream)
        return RECURD_OK;
    self->request.ready.timeout_ms =
        client->timeout_ms < 0 ? LIMIT_READY_TIMEOUT_MS : client->timeout_ms / 2 + 1;
    if (devices_get(self->buffer->daemon_device, &device, error))
        return error_wrap(error, "this process cannot use the daemon's device");
    if (device_describe(device)->kind == DEVICE_CPU && self->stream == RECURD_DEFAULT_STREAM)
        return error_set(error, RECURD_INVALID,
                         "the stream is CUDA's, but the daemon is on the CPU; wait for the stream, "
                         "and name none");
    return tether_signal(self->buffer->tether, device, self->stream, &self->request.ready, error);
}

static recurd_status start_call(recurd_client *client, struct sending *self, recurd_call **started,
                                struct error *error)
{
    struct split split = {0};
    size_t request_count = 1;
    if (check_all(self, error) || client_ensure_link(client, error) ||
        (self->may_split && plan_split(client, self->outlines, &split, &request_count, error)) ||
        signal_readiness(client, self, error))
        return error->status;
    recurd_call *call = call_create(self->args, self->outlines, self->count, request_count);
    if (!call)
        return error_set(error, RECURD_NO_MEMORY, "no memory for a call");
    if (self->buffer && self->stream) {
        call->signalled = self->buffer->tether;
        call->signalled->references++;
    }
    send_requests(call, self, &split);
    *started = call;
    return RECURD_OK;
}

/* Returns NULL, with the error set, unless the advances have one client. It needs no lock. */
static recurd_client *read_all(struct sending *self, const recurd_advance_args *given,
                               struct error *error)
{
    recurd_client *client = NULL;
    for (size_t i = 0; i < self->count; i++)
        if (sized_read_element(&self->args[i], sizeof self->args[i], given, i,
                               "recurd_advance_args", error))
            return NULL;
    for (size_t i = 0; i < self->count; i++) {
        const recurd_advance_args *args = &self->args[i];
        if (outline_find_model(args, &self->outlines[i].model, error) ||
            (args->report &&
             sized_write(args->report, &(recurd_advance_report){0}, sizeof(recurd_advance_report),
                         "recurd_advance_report", error)))
            return NULL;
        if (client && client != self->outlines[i].model->client) {
            error_set(error, RECURD_INVALID, "the advances belong to different clients");
            return NULL;
        }
        client = self->outlines[i].model->client;
    }
    return client;
}

static recurd_status read_and_start(struct sending *self, const recurd_advance_args *given,
                                    recurd_call **call)
{
    struct error error;
    recurd_client *client = read_all(self, given, &error);
    recurd_status status = client ? client_enter(client) : client_fail(&error);
    if (client && status == RECURD_OK)
        status = client_leave(client, start_call(client, self, call, &error), &error);
    for (size_t i = 0; i < self->count; i++) {
        const recurd_advance_args *args = &self->args[i];
        outline_release(&self->outlines[i]);
        for (size_t row = 0; status && args->statuses && row < args->sequence_count; row++)
            args->statuses[row] = status;
    }
    return status;
}

recurd_status recurd_submit(const recurd_advance_args *args, recurd_call **call)
{
    recurd_advance_args own = {0};
    struct outline outline = {0};
    struct advance_entry entry;
    struct sending sending = {
        .count = 1, .may_split = true, .args = &own, .outlines = &outline, .entries = &entry};
    *call = NULL;
    return read_and_start(&sending, args, call);
}

recurd_status recurd_submit_many(const recurd_advance_args *args, size_t count, recurd_call **call)
{
    struct error error;
    *call = NULL;
    if (count == 0 || count > LIMIT_ADVANCES) {
        error_set(&error, RECURD_INVALID, "a request has 1 to %d advances, not %zu", LIMIT_ADVANCES,
                  count);
        return client_fail(&error);
    }
    struct sending sending = {
        .count = count,
        .args = calloc(count, sizeof *sending.args),
        .outlines = calloc(count, sizeof *sending.outlines),
        .entries = calloc(count, sizeof *sending.entries),
    };
    recurd_status status = RECURD_OK;
    if (sending.args && sending.outlines && sending.entries) {
        status = read_and_start(&sending, args, call);
    } else {
        error_set(&error, RECURD_NO_MEMORY, "no memory for a call");
        status = client_fail(&error);
    }
    free(sending.args);
    free(sending.outlines);
    free(sending.entries);
    return status;
}

recurd_status recurd_advance(const recurd_advance_args *args)
{
    recurd_call *call = NULL;
    const recurd_status status = recurd_submit(args, &call);
    /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): the wait frees it, unless a fork came between */
    return call ? recurd_wait(call) : status;
}
