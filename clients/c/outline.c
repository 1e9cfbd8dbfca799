#include "clients/c/outline.h"

#include "protocol/size.h"

#include <string.h>

recurd_status outline_find_model(const recurd_advance_args *args, const recurd_model **model,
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

static recurd_status read_arguments(const recurd_advance_args *args, struct outline *outline,
                                    struct error *error)
{
    op_call_init(&outline->op, &outline->model->layers[args->layer]);
    for (size_t i = 0; i < args->input_count; i++) {
        const char *name = NULL;
        struct tensor tensor;
        if (sized_read_tensor(args->inputs, i, &name, &tensor, error) ||
            op_call_set_tensor(&outline->op, name, &tensor, error))
            return error->status;
    }
    for (size_t i = 0; i < args->option_count; i++) {
        const recurd_option *option = &args->options[i];
        if (op_call_set_option(&outline->op, option->name ? option->name : "", option->value,
                               error))
            return error->status;
    }
    /* Which parameters the model holds is for the daemon to check. */
    if (op_call_check(&outline->op, op_parameter_inputs(outline->op.shape.kind), error))
        return error->status;

    const size_t output_bytes = tensor_bytes(&outline->op.output);
    if (output_bytes > (args->output ? args->output_bytes : 0))
        return error_set(error, RECURD_INVALID, "the output takes %zu bytes, but has room for %zu",
                         output_bytes, args->output ? args->output_bytes : 0);
    return RECURD_OK;
}

void outline_list_arguments(struct outline *outline, struct advance_entry *entry,
                            int32_t first_token, int32_t tokens)
{
    const struct op_descriptor *op = op_describe(outline->op.shape.kind);
    entry->inputs = (struct wire_list){outline->inputs, 0, outline->input_names};
    for (size_t i = 0; i < op->tensor_count; i++) {
        const struct tensor *given = &outline->op.inputs[op->tensors[i].input];
        if (given->rank == 0)
            continue;
        outline->input_names[entry->inputs.count] = op->tensors[i].name;
        outline->inputs[entry->inputs.count++] =
            op_is_parameter(&op->tensors[i]) ? *given : tensor_rows(given, first_token, tokens);
    }

    const struct op_options defaults = op_default_options(&outline->op.shape);
    entry->options = (struct wire_list){outline->options, 0, outline->option_names};
    for (size_t i = 0; i < op->option_count; i++) {
        const double value = op_option_value(&op->options[i], &outline->op.options);
        if (value == op_option_value(&op->options[i], &defaults))
            continue;
        outline->option_names[entry->options.count] = op->options[i].name;
        outline->options[entry->options.count++] = value;
    }
}

recurd_status outline_check(const recurd_advance_args *args, struct outline *outline,
                            struct error *error)
{
    const size_t rows = args->sequence_count;
    outline->whole = (struct advance_entry){
        .model = outline->model->name,
        .layer = (int32_t)args->layer,
        .sequences = {outline->claims, rows, NULL},
        .cu_seqlens = {args->cu_seqlens, args->cu_seqlens ? rows + 1 : 0, NULL},
        .kernel = args->kernel,
        .context_parallel = args->context_parallel,
    };
    for (size_t i = 0; i < rows; i++)
        outline->claims[i].id = args->sequences[i] ? args->sequences[i]->id : NULL;
    if (read_arguments(args, outline, error) ||
        command_check_lengths(&outline->whole, outline->op.tokens, error))
        return error_wrap(error, "layer %zu of model \"%.128s\"", args->layer,
                          outline->model->name);
    return RECURD_OK;
}

struct split outline_plan_split(const recurd_client *client, struct outline *outline)
{
    enum {
        SLACK_BYTES = 256 /* for lengths and shapes that take more bytes than zero does */
    };
    struct advance_entry bare = outline->whole;
    bare.sequences.count = 0;
    bare.cu_seqlens.count = 0;
    outline_list_arguments(outline, &bare, 0, 0);
    struct wire_writer writer = {0};
    command_write_request(&writer, COMMAND_ADVANCE, &(struct advance_request){{&bare, 1, NULL}});

    const size_t max_bytes = (size_t)client->limits.max_message_bytes;
    return (struct split){
        .whole = &outline->whole,
        .tokens = (int32_t)outline->op.tokens,
        .token_bytes = op_call_token_bytes(&outline->op),
        .room_bytes = max_bytes - size_min(max_bytes, writer.length + SLACK_BYTES),
        .max_rows = (size_t)client->limits.max_rows,
    };
}

recurd_status outline_check_finite(const struct outline *outline, struct error *error)
{
    const struct advance_entry *whole = &outline->whole;
    for (size_t i = 0; i < whole->sequences.count; i++) {
        const int32_t start = command_row_start(whole, outline->op.tokens, i);
        const int32_t tokens = command_row_start(whole, outline->op.tokens, i + 1) - start;
        if (outline->claims[i].id &&
            op_call_check_tokens_finite(&outline->op, start, tokens, error))
            return error_wrap(error, "layer %d of sequence \"%.128s\"", whole->layer,
                              outline->claims[i].id);
    }
    return RECURD_OK;
}
