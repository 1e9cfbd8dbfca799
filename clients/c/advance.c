/*
 * Sends an advance in as many pieces as the daemon's messages need, and gathers their replies.
 *
 * A handle counts a change as soon as it is sent, so that the next can follow at once. If it turns
 * out not to have been applied, or may not have been, the count goes back when the user learns of
 * that, in recurd_wait(), and not before: until then, later calls must be refused too.
 */
#include "clients/c/outline.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct call_row {
    recurd_sequence *sequence; /* NULL for padding */
    int64_t first_changes;     /* what its first piece follows */
};

struct call_piece {
    struct piece piece;
    struct pending pending;
    recurd_call *call;
    bool confirmed; /* the daemon said where each of its rows stands */
};

struct recurd_call {
    recurd_client *client;
    uint64_t number;
    recurd_advance_args args; /* only its results may be used after the submit */
    struct tensor output;
    recurd_advance_report report;
    int32_t kernel_tokens;
    bool unconfirmed; /* in any piece: then every row goes back, so that all can be sent again */
    struct call_piece *pieces;
    size_t piece_count;
    struct call_row rows[];
};

static recurd_status take_output(const struct call_piece *part, const struct wire_list *outputs,
                                 struct error *error)
{
    const struct tensor *whole = &part->call->output;
    const struct tensor expected = tensor_rows(whole, 0, part->piece.tokens);
    const struct tensor *got = outputs->items;
    if (got->dtype != expected.dtype || !tensor_same_shape(got, &expected))
        return error_set(error, RECURD_MALFORMED, "the daemon sent an output of shape %s, not %s",
                         tensor_shape_text(got).text, tensor_shape_text(&expected).text);
    if (part->piece.tokens > 0)
        memcpy((char *)part->call->args.output +
                   (size_t)part->piece.first_token * tensor_row_bytes(whole),
               got->data, tensor_bytes(got));
    return RECURD_OK;
}

static void note_status(recurd_call *call, size_t row, recurd_status status)
{
    if (call->args.statuses && call->args.statuses[row] == RECURD_OK)
        call->args.statuses[row] = status;
}

static recurd_status on_advanced(void *context, const void *body, struct error *error)
{
    struct call_piece *part = context;
    recurd_call *call = part->call;
    const struct advance_reply *reply = body;
    const struct advance_result *result = reply->results.items;
    const bool repeat = error->status == RECURD_ALREADY_APPLIED;
    if (reply->results.count != 1 || result->sequences.count != part->piece.rows ||
        reply->outputs.count != (repeat ? 0 : 1))
        return error_set(error, RECURD_MALFORMED, "the daemon's reply does not match the request");
    if (!repeat && take_output(part, &reply->outputs, error))
        return error->status;

    const struct standing *standings = result->sequences.items;
    for (size_t i = 0; i < part->piece.rows; i++) {
        const size_t row = part->piece.first_row + i;
        if (call->rows[row].sequence)
            sequence_hear(call->rows[row].sequence, call->args.layer, &standings[i]);
        if (standings[i].status)
            note_status(call, row, error_status_named(standings[i].status));
        if (repeat)
            note_status(call, row, RECURD_ALREADY_APPLIED);
    }
    if (result->kernel && part->piece.tokens > call->kernel_tokens) {
        snprintf(call->report.kernel, sizeof call->report.kernel, "%s", result->kernel);
        call->kernel_tokens = part->piece.tokens;
    }
    part->confirmed = true;
    return RECURD_OK;
}

static void send_piece(struct call_piece *part, struct outline *outline)
{
    const struct piece *piece = &part->piece;
    recurd_call *call = part->call;
    struct advance_entry entry = outline->whole;
    entry.sequences = (struct wire_list){outline->claims + piece->first_row, piece->rows, NULL};
    entry.cu_seqlens =
        (struct wire_list){outline->cu_seqlens, piece->rows > 1 ? piece->rows + 1 : 0, NULL};
    for (size_t i = 0; i < piece->rows; i++) {
        const size_t row = piece->first_row + i;
        recurd_sequence *sequence = call->rows[row].sequence;
        outline->cu_seqlens[i + 1] =
            command_row_start(&outline->whole, outline->op.tokens, row + 1) - piece->first_token;
        if (sequence) {
            outline->claims[row] = sequence_claim(sequence, call->args.layer);
            sequence->layers[call->args.layer].next_changes++;
        }
    }
    outline_list_arguments(outline, &entry, piece->first_token, piece->tokens);
    part->pending =
        (struct pending){.command = COMMAND_ADVANCE, .on_reply = on_advanced, .context = part};
    client_send(call->client, &part->pending, &(struct advance_request){{&entry, 1, NULL}});
}

static void send_pieces(recurd_call *call, struct outline *outline, const struct split *split)
{
    struct piece piece = {0};
    const struct error *unsent = NULL;
    for (struct call_piece *part = call->pieces; split_next(split, &piece); part++) {
        part->piece = piece;
        part->call = call;
        if (unsent) {
            part->pending.error = *unsent;
            continue;
        }
        send_piece(part, outline);
        if (!part->pending.exchange)
            unsent = &part->pending.error;
    }
}

static recurd_status start_call(recurd_client *client, const recurd_advance_args *args,
                                struct outline *outline, recurd_call **started, struct error *error)
{
    if (outline_check(args, outline, error) || client_ensure_link(client, error))
        return error->status;
    const struct split split = outline_plan_split(client, outline);
    size_t piece_count = 1;
    struct piece piece = {0};
    for (split_next(&split, &piece); split_next(&split, &piece);)
        piece_count++;
    if (piece_count > 1 && outline_check_finite(outline, error))
        return error->status;

    recurd_call *call = calloc(1, sizeof *call + args->sequence_count * sizeof call->rows[0]);
    struct call_piece *pieces = calloc(piece_count, sizeof *pieces);
    if (!call || !pieces) {
        free(call);
        free(pieces);
        return error_set(error, RECURD_NO_MEMORY, "no memory for a call");
    }
    *call = (recurd_call){client,
                          client->calls++,
                          *args,
                          outline->op.output,
                          .report.requests = (int64_t)piece_count,
                          .pieces = pieces,
                          .piece_count = piece_count};
    for (size_t i = 0; i < args->sequence_count; i++) {
        recurd_sequence *sequence = args->sequences[i];
        if (args->statuses)
            args->statuses[i] = RECURD_OK;
        if (sequence) {
            sequence->references++;
            call->rows[i] = (struct call_row){sequence, sequence->layers[args->layer].next_changes};
        }
    }
    send_pieces(call, outline, &split);
    *started = call;
    return RECURD_OK;
}

static recurd_status submit(const recurd_advance_args *args, recurd_call **call)
{
    struct error error;
    struct outline outline = {0};
    if (outline_find_model(args, &outline.model, &error) ||
        (args->report &&
         sized_write(args->report, &(recurd_advance_report){0}, sizeof(recurd_advance_report),
                     "recurd_advance_report", &error)))
        return client_fail(&error);
    recurd_client *client = outline.model->client;
    recurd_status status = client_enter(client);
    if (status)
        return status;

    outline.claims = calloc(args->sequence_count, sizeof *outline.claims);
    outline.cu_seqlens = calloc(args->sequence_count + 1, sizeof *outline.cu_seqlens);
    status = outline.claims && outline.cu_seqlens
                 ? start_call(client, args, &outline, call, &error)
                 : error_set(&error, RECURD_NO_MEMORY, "no memory for a call");
    free(outline.claims);
    free(outline.cu_seqlens);
    return client_leave(client, status, &error);
}

recurd_status recurd_submit(const recurd_advance_args *args, recurd_call **call)
{
    struct error error;
    recurd_advance_args own;
    *call = NULL;
    if (sized_read(&own, sizeof own, args, "recurd_advance_args", &error))
        return client_fail(&error);
    const recurd_status status = submit(&own, call);
    for (size_t i = 0; status && own.statuses && i < own.sequence_count; i++)
        own.statuses[i] = status;
    return status;
}

bool recurd_call_done(recurd_call *call)
{
    if (!call || client_enter(call->client))
        return true;
    bool done = true;
    for (size_t i = 0; done && i < call->piece_count; i++) {
        struct link_exchange *exchange = call->pieces[i].pending.exchange;
        done = !exchange || link_is_answered(exchange);
    }
    client_leave(call->client, RECURD_OK, NULL);
    return done;
}

static void take_back(const recurd_call *call, const struct call_row *row)
{
    struct cursor *cursor = &row->sequence->layers[call->args.layer];
    if (call->number < cursor->rewound_at_call && row->first_changes >= cursor->rewound_to)
        return;
    cursor->next_changes = row->first_changes;
    cursor->rewound_to = row->first_changes;
    cursor->rewound_at_call = call->client->calls;
}

static recurd_status settle_call(recurd_call *call, struct error *error)
{
    error->status = RECURD_OK;
    for (size_t i = 0; i < call->piece_count; i++) {
        struct call_piece *part = &call->pieces[i];
        const recurd_status status = client_settle(call->client, &part->pending);
        if (status && error->status == RECURD_OK)
            *error = part->pending.error;
        for (size_t row = 0; !part->confirmed && row < part->piece.rows; row++)
            note_status(call, part->piece.first_row + row, status);
        call->unconfirmed |= !part->confirmed;
    }
    return error->status;
}

recurd_status recurd_wait(recurd_call *call)
{
    if (!call)
        return client_refuse_null();
    recurd_client *client = call->client;
    recurd_status status = client_enter(client);
    if (status)
        return status;

    struct error error;
    status = settle_call(call, &error);
    for (size_t i = 0; i < call->args.sequence_count; i++) {
        const struct call_row *row = &call->rows[i];
        if (row->sequence && call->unconfirmed)
            take_back(call, row);
        if (row->sequence)
            sequence_drop(row->sequence);
    }
    if (call->args.report && sized_write(call->args.report, &call->report, sizeof call->report,
                                         "recurd_advance_report", &error))
        status = error.status;
    free(call->pieces);
    free(call);
    return client_leave(client, status, &error);
}

recurd_status recurd_advance(const recurd_advance_args *args)
{
    recurd_call *call = NULL;
    const recurd_status status = recurd_submit(args, &call);
    /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): the wait frees it, unless a fork came between */
    return call ? recurd_wait(call) : status;
}
