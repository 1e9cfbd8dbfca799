/*
 * An advance is checked against its operator, cut to fit the daemon's messages, and sent.
 *
 * A handle counts a change as soon as it is sent, so that the next can follow at once. If it turns
 * out not to have been applied, or may not have been, the count goes back when the user learns of
 * that, in recurd_wait(), and not before: until then, later calls must be refused too.
 */
#include "clients/c/client.h"
#include "clients/c/split.h"
#include "protocol/size.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct call_row {
    recurd_sequence *sequence; /* NULL for padding */
    int64_t first_changes;     /* what its first piece follows */
    bool unconfirmed;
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
    struct call_piece *pieces;
    size_t piece_count;
    struct call_row rows[];
};

/* What is needed only until the last piece has been sent. */
struct draft {
    const recurd_model *model;
    struct op_call op;
    struct advance_entry whole;
    const char *input_names[OP_INPUT_COUNT];
    struct tensor inputs[OP_INPUT_COUNT];
    const char *option_names[OP_MAX_OPTIONS];
    double options[OP_MAX_OPTIONS];
    struct claim *claims;
    int32_t *cu_seqlens; /* of a piece */
};

static recurd_status find_model(const recurd_advance_args *args, const recurd_model **model,
                                struct error *error)
{
    for (size_t i = 0; args->sequences && i < args->sequence_count; i++) {
        const recurd_model *own = args->sequences[i] ? args->sequences[i]->model : *model;
        if (*model && own->client != (*model)->client)
            return error_set(error, RECURD_INVALID, "the sequences belong to different clients");
        if (*model && own != *model && strcmp(own->name, (*model)->name) != 0)
            return error_set(error, RECURD_INVALID,
                             "the sequences belong to different models, \"%.128s\" and \"%.128s\"",
                             (*model)->name, own->name);
        if (own && model_check_index(own, args->layer, error))
            return error->status;
        *model = own;
    }
    return *model ? RECURD_OK
                  : error_set(error, RECURD_INVALID, "an advance needs at least one sequence");
}

static recurd_status read_arguments(const recurd_advance_args *args, struct draft *draft,
                                    struct error *error)
{
    op_call_init(&draft->op, &draft->model->layers[args->layer]);
    for (size_t i = 0; i < args->input_count; i++) {
        const char *name = NULL;
        struct tensor tensor;
        if (sized_read_tensor(args->inputs, i, &name, &tensor, error) ||
            op_call_set_tensor(&draft->op, name, &tensor, error))
            return error->status;
    }
    for (size_t i = 0; i < args->option_count; i++) {
        const recurd_option *option = &args->options[i];
        if (op_call_set_option(&draft->op, option->name ? option->name : "", option->value, error))
            return error->status;
    }
    /* Which parameters the model holds is for the daemon to check. */
    if (op_call_check(&draft->op, op_parameter_inputs(draft->op.shape.kind), error))
        return error->status;

    const size_t output_bytes = tensor_bytes(&draft->op.output);
    if (output_bytes > (args->output ? args->output_bytes : 0))
        return error_set(error, RECURD_INVALID, "the output takes %zu bytes, but has room for %zu",
                         output_bytes, args->output ? args->output_bytes : 0);
    return RECURD_OK;
}

/* Names the inputs, with these tokens of each, and the options that are not at their default. */
static void list_arguments(struct draft *draft, struct advance_entry *entry, int32_t first_token,
                           int32_t tokens)
{
    const struct op_descriptor *op = op_describe(draft->op.shape.kind);
    entry->inputs = (struct wire_list){draft->inputs, 0, draft->input_names};
    for (size_t i = 0; i < op->tensor_count; i++) {
        const struct tensor *given = &draft->op.inputs[op->tensors[i].input];
        if (given->rank == 0)
            continue;
        draft->input_names[entry->inputs.count] = op->tensors[i].name;
        draft->inputs[entry->inputs.count++] =
            op_is_parameter(&op->tensors[i]) ? *given : tensor_rows(given, first_token, tokens);
    }

    const struct op_options defaults = op_default_options(&draft->op.shape);
    entry->options = (struct wire_list){draft->options, 0, draft->option_names};
    for (size_t i = 0; i < op->option_count; i++) {
        const double value = op_option_value(&op->options[i], &draft->op.options);
        if (value == op_option_value(&op->options[i], &defaults))
            continue;
        draft->option_names[entry->options.count] = op->options[i].name;
        draft->options[entry->options.count++] = value;
    }
}

static recurd_status check_draft(const recurd_advance_args *args, struct draft *draft,
                                 struct error *error)
{
    const size_t rows = args->sequence_count;
    draft->whole = (struct advance_entry){
        .model = draft->model->name,
        .layer = (int32_t)args->layer,
        .sequences = {draft->claims, rows, NULL},
        .cu_seqlens = {args->cu_seqlens, args->cu_seqlens ? rows + 1 : 0, NULL},
        .kernel = args->kernel,
        .context_parallel = args->context_parallel,
    };
    for (size_t i = 0; i < rows; i++)
        draft->claims[i].id = args->sequences[i] ? args->sequences[i]->id : NULL;
    if (read_arguments(args, draft, error) ||
        command_check_lengths(&draft->whole, draft->op.tokens, error))
        return error_wrap(error, "layer %zu of model \"%.128s\"", args->layer, draft->model->name);
    return RECURD_OK;
}

static struct split plan_split(const recurd_client *client, struct draft *draft)
{
    enum {
        SLACK_BYTES = 256 /* for lengths and shapes that take more bytes than zero does */
    };
    struct advance_entry bare = draft->whole;
    bare.sequences.count = 0;
    bare.cu_seqlens.count = 0;
    list_arguments(draft, &bare, 0, 0);
    struct wire_writer writer = {0};
    command_write_request(&writer, COMMAND_ADVANCE, &(struct advance_request){{&bare, 1, NULL}});

    const size_t max_bytes = (size_t)client->limits.max_message_bytes;
    return (struct split){
        .whole = &draft->whole,
        .tokens = (int32_t)draft->op.tokens,
        .token_bytes = op_call_token_bytes(&draft->op),
        .room_bytes = max_bytes - size_min(max_bytes, writer.length + SLACK_BYTES),
        .max_rows = (size_t)client->limits.max_rows,
    };
}

/* The daemon would find these only piece by piece, with the earlier ones already applied. */
static recurd_status check_finite(const struct draft *draft, struct error *error)
{
    const struct advance_entry *whole = &draft->whole;
    for (size_t i = 0; i < whole->sequences.count; i++) {
        const int32_t start = command_row_start(whole, draft->op.tokens, i);
        const int32_t tokens = command_row_start(whole, draft->op.tokens, i + 1) - start;
        if (draft->claims[i].id && op_call_check_tokens_finite(&draft->op, start, tokens, error))
            return error_wrap(error, "layer %d of sequence \"%.128s\"", whole->layer,
                              draft->claims[i].id);
    }
    return RECURD_OK;
}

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

static void send_piece(struct call_piece *part, struct draft *draft)
{
    const struct piece *piece = &part->piece;
    recurd_call *call = part->call;
    struct advance_entry entry = draft->whole;
    entry.sequences = (struct wire_list){draft->claims + piece->first_row, piece->rows, NULL};
    entry.cu_seqlens =
        (struct wire_list){draft->cu_seqlens, piece->rows > 1 ? piece->rows + 1 : 0, NULL};
    for (size_t i = 0; i < piece->rows; i++) {
        const size_t row = piece->first_row + i;
        recurd_sequence *sequence = call->rows[row].sequence;
        draft->cu_seqlens[i + 1] =
            command_row_start(&draft->whole, draft->op.tokens, row + 1) - piece->first_token;
        if (sequence) {
            draft->claims[row] = sequence_claim(sequence, call->args.layer);
            sequence->layers[call->args.layer].next_changes++;
        }
    }
    list_arguments(draft, &entry, piece->first_token, piece->tokens);
    part->pending =
        (struct pending){.command = COMMAND_ADVANCE, .on_reply = on_advanced, .context = part};
    client_send(call->client, &part->pending, &(struct advance_request){{&entry, 1, NULL}});
}

static void send_pieces(recurd_call *call, struct draft *draft, const struct split *split)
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
        send_piece(part, draft);
        if (!part->pending.exchange)
            unsent = &part->pending.error;
    }
}

static recurd_status start_call(recurd_client *client, const recurd_advance_args *args,
                                struct draft *draft, recurd_call **started, struct error *error)
{
    if (check_draft(args, draft, error) || client_ensure_link(client, error))
        return error->status;
    const struct split split = plan_split(client, draft);
    size_t piece_count = 1;
    struct piece piece = {0};
    for (split_next(&split, &piece); split_next(&split, &piece);)
        piece_count++;
    if (piece_count > 1 && check_finite(draft, error))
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
                          draft->op.output,
                          .report.requests = (int64_t)piece_count,
                          .pieces = pieces,
                          .piece_count = piece_count};
    for (size_t i = 0; i < args->sequence_count; i++) {
        recurd_sequence *sequence = args->sequences[i];
        if (args->statuses)
            args->statuses[i] = RECURD_OK;
        if (sequence) {
            sequence->references++;
            call->rows[i] =
                (struct call_row){sequence, sequence->layers[args->layer].next_changes, false};
        }
    }
    send_pieces(call, draft, &split);
    *started = call;
    return RECURD_OK;
}

static recurd_status submit(const recurd_advance_args *args, recurd_call **call)
{
    struct error error;
    struct draft draft = {0};
    if (find_model(args, &draft.model, &error) ||
        (args->report &&
         sized_write(args->report, &(recurd_advance_report){0}, sizeof(recurd_advance_report),
                     "recurd_advance_report", &error)))
        return client_fail(&error);
    recurd_client *client = draft.model->client;
    recurd_status status = client_enter(client);
    if (status)
        return status;

    draft.claims = calloc(args->sequence_count, sizeof *draft.claims);
    draft.cu_seqlens = calloc(args->sequence_count + 1, sizeof *draft.cu_seqlens);
    status = draft.claims && draft.cu_seqlens
                 ? start_call(client, args, &draft, call, &error)
                 : error_set(&error, RECURD_NO_MEMORY, "no memory for a call");
    free(draft.claims);
    free(draft.cu_seqlens);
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
    if (client_enter(call ? call->client : NULL))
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
        for (size_t row = 0; !part->confirmed && row < part->piece.rows; row++) {
            call->rows[part->piece.first_row + row].unconfirmed = true;
            note_status(call, part->piece.first_row + row, status);
        }
    }
    return error->status;
}

recurd_status recurd_wait(recurd_call *call)
{
    recurd_client *client = call ? call->client : NULL;
    recurd_status status = client_enter(client);
    if (status)
        return status;

    struct error error;
    status = settle_call(call, &error);
    for (size_t i = 0; i < call->args.sequence_count; i++) {
        const struct call_row *row = &call->rows[i];
        if (row->sequence && row->unconfirmed)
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
    return status ? status : recurd_wait(call);
}
