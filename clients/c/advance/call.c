/* Gathers a call's replies, and ends it. */
#include "clients/c/advance/call.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void free_call(recurd_call *call)
{
    free(call->rows);
    free(call->requests);
    free(call);
}

static void enrol_rows(struct call_advance *advance)
{
    const recurd_advance_args *args = &advance->args;
    for (size_t i = 0; i < args->sequence_count; i++) {
        recurd_sequence *sequence = args->sequences[i];
        if (args->statuses)
            args->statuses[i] = RECURD_OK;
        if (sequence) {
            sequence->references++;
            advance->rows[i] =
                (struct call_row){sequence, sequence->layers[args->layer].next_changes};
        }
    }
}

recurd_call *call_create(const recurd_advance_args *args, const struct outline *outlines,
                         size_t advance_count, size_t request_count)
{
    recurd_call *call = calloc(1, sizeof *call + advance_count * sizeof call->advances[0]);
    if (!call)
        return NULL;
    size_t row_count = args[0].sequence_count;
    for (size_t i = 1; i < advance_count; i++)
        row_count += args[i].sequence_count;
    call->rows = calloc(row_count, sizeof *call->rows);
    call->requests = calloc(request_count, sizeof *call->requests);
    if (!call->rows || !call->requests) {
        free_call(call);
        return NULL;
    }
    call->client = outlines[0].model->client;
    call->number = call->client->calls++;
    call->request_count = request_count;
    call->advance_count = advance_count;
    struct call_row *rows = call->rows;
    for (size_t i = 0; i < advance_count; rows += args[i++].sequence_count) {
        call->advances[i] =
            (struct call_advance){args[i], outlines[i].op.output,
                                  .report.requests = (int64_t)request_count, .rows = rows};
        enrol_rows(&call->advances[i]);
    }
    return call;
}

struct piece call_piece(const struct call_request *request, size_t advance)
{
    const struct call_advance *whole = &request->call->advances[advance];
    if (request->call->request_count > 1)
        return request->piece;
    return (struct piece){.rows = whole->args.sequence_count,
                          .tokens = (int32_t)whole->output.shape[0]};
}

static recurd_status take_output(const struct call_advance *advance, const struct piece *piece,
                                 const struct tensor *got, struct error *error)
{
    const struct tensor expected = tensor_rows(&advance->output, 0, piece->tokens);
    if (advance->args.path == RECURD_PATH_SHARED)
        return RECURD_OK;
    if (got->dtype != expected.dtype || !tensor_same_shape(got, &expected))
        return error_set(error, RECURD_MALFORMED, "the daemon sent an output of shape %s, not %s",
                         tensor_shape_text(got).text, tensor_shape_text(&expected).text);
    if (piece->tokens > 0)
        memcpy((char *)advance->args.output +
                   (size_t)piece->first_token * tensor_row_bytes(&expected),
               got->data, tensor_bytes(got));
    return RECURD_OK;
}

static void note_status(const struct call_advance *advance, size_t row, recurd_status status)
{
    if (advance->args.statuses && advance->args.statuses[row] == RECURD_OK)
        advance->args.statuses[row] = status;
}

/* A call from before the latest rewind confirms nothing past the point of that rewind. */
static void confirm(const recurd_call *call, struct call_row *row, size_t layer,
                    const struct standing *standing)
{
    struct cursor *cursor = &row->sequence->layers[layer];
    const bool outdated =
        call->number < cursor->rewound_at_call && standing->changes > cursor->rewound_to;
    const int64_t confirmed = outdated ? cursor->rewound_to : standing->changes;
    sequence_hear(row->sequence, layer, standing);
    if (confirmed > cursor->confirmed)
        cursor->confirmed = confirmed;
    if (standing->changes > row->reached)
        row->reached = standing->changes;
}

static void take_result(const recurd_call *call, struct call_advance *advance,
                        const struct piece *piece, const struct advance_result *result, bool repeat)
{
    const struct standing *standings = result->sequences.items;
    for (size_t i = 0; i < piece->rows; i++) {
        const size_t row = piece->first_row + i;
        if (advance->rows[row].sequence)
            confirm(call, &advance->rows[row], advance->args.layer, &standings[i]);
        if (standings[i].status)
            note_status(advance, row, error_status_named(standings[i].status));
        if (repeat)
            note_status(advance, row, RECURD_ALREADY_APPLIED);
    }
    if (result->kernel && piece->tokens > advance->kernel_tokens) {
        snprintf(advance->report.kernel, sizeof advance->report.kernel, "%s", result->kernel);
        advance->kernel_tokens = piece->tokens;
    }
}

recurd_status call_take_reply(void *request, const void *body, struct error *error)
{
    struct call_request *self = request;
    recurd_call *call = self->call;
    const struct advance_reply *reply = body;
    const struct advance_result *results = reply->results.items;
    const struct tensor *outputs = reply->outputs.items;
    const bool repeat = error->status == RECURD_ALREADY_APPLIED;
    bool matches = reply->results.count == call->advance_count &&
                   reply->outputs.count == (repeat ? 0 : call->advance_count);
    for (size_t i = 0; matches && i < call->advance_count; i++)
        matches = results[i].sequences.count == call_piece(self, i).rows;
    if (!matches)
        return error_set(error, RECURD_MALFORMED, "the daemon's reply does not match the request");

    for (size_t i = 0; i < call->advance_count; i++) {
        const struct piece piece = call_piece(self, i);
        if (!repeat && take_output(&call->advances[i], &piece, &outputs[i], error))
            return error->status;
        take_result(call, &call->advances[i], &piece, &results[i], repeat);
    }
    self->confirmed = true;
    return RECURD_OK;
}

bool recurd_call_done(recurd_call *call)
{
    if (!call || client_enter(call->client))
        return true;
    bool done = true;
    for (size_t i = 0; done && i < call->request_count; i++) {
        struct link_exchange *exchange = call->requests[i].pending.exchange;
        done = !exchange || link_is_answered(exchange);
    }
    client_leave(call->client, RECURD_OK, NULL);
    return done;
}

static void take_back(const recurd_call *call, const struct call_row *row, size_t layer,
                      bool unknown)
{
    struct cursor *cursor = &row->sequence->layers[layer];
    if (unknown && row->last_changes > cursor->doubted)
        cursor->doubted = row->last_changes;
    if (call->number < cursor->rewound_at_call && row->first_changes >= cursor->rewound_to)
        return;
    cursor->next_changes = row->first_changes;
    if (cursor->confirmed > row->first_changes)
        cursor->confirmed = row->first_changes;
    cursor->rewound_to = row->first_changes;
    cursor->rewound_at_call = call->client->calls;
}

/* `error` keeps the first failure. */
static void settle_request(struct call_request *request, struct error *error)
{
    const recurd_call *call = request->call;
    const recurd_status status = client_settle(call->client, &request->pending);
    if (status && error->status == RECURD_OK)
        *error = request->pending.error;
    for (size_t i = 0; !request->confirmed && i < call->advance_count; i++) {
        const struct piece piece = call_piece(request, i);
        for (size_t row = 0; row < piece.rows; row++)
            note_status(&call->advances[i], piece.first_row + row, status);
    }
}

/*
 * If any request is unconfirmed, every row goes back, so that all can be sent again. So does a row
 * whose change the daemon has withdrawn.
 */
static void end_advance(const recurd_call *call, const struct call_advance *advance, bool confirmed,
                        bool unknown, struct error *error)
{
    for (size_t i = 0; i < advance->args.sequence_count; i++) {
        const struct call_row *row = &advance->rows[i];
        if (row->sequence && (!confirmed || row->reached < row->last_changes))
            take_back(call, row, advance->args.layer, unknown);
        if (row->sequence)
            sequence_drop(row->sequence);
    }
    if (advance->args.report)
        sized_write(advance->args.report, &advance->report, sizeof advance->report,
                    "recurd_advance_report", error);
}

recurd_status recurd_wait(recurd_call *call)
{
    if (!call)
        return client_refuse_null();
    recurd_client *client = call->client;
    const recurd_status status = client_enter(client);
    if (status)
        return status;

    struct error error;
    error.status = RECURD_OK;
    bool confirmed = true;
    bool unknown = false; /* a request that is unconfirmed may have been applied */
    for (size_t i = 0; i < call->request_count; i++) {
        settle_request(&call->requests[i], &error);
        const recurd_status outcome = call->requests[i].pending.error.status;
        confirmed &= call->requests[i].confirmed;
        unknown |= client_outcome_is_unknown(outcome) || outcome == RECURD_ALREADY_APPLIED;
    }
    for (size_t i = 0; i < call->advance_count; i++)
        end_advance(call, &call->advances[i], confirmed, unknown, &error);
    if (call->signalled)
        call->signalled->signals_unseen -= confirmed;
    tether_drop(call->signalled);
    free_call(call);
    return client_leave(client, error.status, &error);
}
