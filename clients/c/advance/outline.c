#include "clients/c/advance/outline.h"

#include "protocol/base/dtype.h"
#include "protocol/base/size.h"

#include <stdlib.h>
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

static recurd_status check_inline(const recurd_client *client, const char *name, const void *data,
                                  struct error *error)
{
    const recurd_buffer *buffer = buffer_find(client, data);
    if (buffer && buffer_is_on_gpu(buffer))
        return error_set(error, RECURD_INVALID,
                         "%s is on %s, but the inline path takes host memory; set the path", name,
                         recurd_buffer_device(buffer));
    return RECURD_OK;
}

static recurd_status find_place(struct outline *outline, const char *name, const void *data,
                                size_t bytes, struct shared_place *place, struct error *error)
{
    const recurd_buffer *buffer = buffer_find(outline->model->client, data);
    if (!buffer)
        return error_set(error, RECURD_INVALID,
                         "%s is in none of this client's buffers, as the shared path needs", name);
    const size_t offset = (size_t)((const char *)data - buffer->data);
    if (offset > buffer->bytes || bytes > buffer->bytes - offset)
        return error_set(error, RECURD_INVALID,
                         "%s takes %zu bytes from offset %zu, but its buffer has %zu", name, bytes,
                         offset, buffer->bytes);
    if (!outline->buffer)
        outline->buffer = buffer;
    if (buffer->tether != outline->buffer->tether)
        return error_set(error, RECURD_INVALID,
                         "%s and the output are in buffers from before and after a restart of the "
                         "daemon",
                         name);
    *place = (struct shared_place){buffer->number, (int64_t)offset};
    return RECURD_OK;
}

static recurd_status place_input(struct outline *outline, const struct op_tensor_spec *spec,
                                 struct error *error)
{
    const recurd_client *client = outline->model->client;
    const struct tensor *input = &outline->op.inputs[spec->input];
    const int64_t stride = outline->op.token_strides[spec->input];
    if (outline->buffer && (!op_is_parameter(spec) || buffer_find(client, input->data)))
        return find_place(outline, spec->name, input->data,
                          op_call_span_bytes(&outline->op, spec->input),
                          &outline->places[spec->input], error);
    if (stride != 0 && stride != (int64_t)tensor_row_elements(input))
        return error_set(error, RECURD_INVALID,
                         "%s has a token stride, but must be dense to travel inline", spec->name);
    return check_inline(client, spec->name, input->data, error);
}

static recurd_status place_tensors(const recurd_advance_args *args, struct outline *outline,
                                   struct error *error)
{
    const size_t output_bytes = tensor_bytes(&outline->op.output);
    if (output_bytes > (args->output ? args->output_bytes : 0))
        return error_set(error, RECURD_INVALID, "the output takes %zu bytes, but has room for %zu",
                         output_bytes, args->output ? args->output_bytes : 0);
    if (args->path != RECURD_PATH_INLINE && args->path != RECURD_PATH_SHARED)
        return error_set(error, RECURD_INVALID, "there is no path %d", (int)args->path);
    if (args->path == RECURD_PATH_INLINE && args->stream)
        return error_set(error, RECURD_INVALID, "only the shared path takes a stream");
    if (args->path == RECURD_PATH_SHARED
            ? find_place(outline, "the output", args->output, output_bytes, &outline->output, error)
            : check_inline(outline->model->client, "the output", args->output, error))
        return error->status;

    const struct op_descriptor *op = op_describe(outline->op.shape.kind);
    for (size_t i = 0; i < op->tensor_count; i++)
        if (outline->op.inputs[op->tensors[i].input].rank > 0 &&
            place_input(outline, &op->tensors[i], error))
            return error->status;
    return RECURD_OK;
}

static recurd_status read_arguments(const recurd_advance_args *args, struct outline *outline,
                                    struct error *error)
{
    op_call_init(&outline->op, &outline->model->layers[args->layer]);
    if (sized_read_inputs(args->inputs, args->input_count, &outline->op, error) ||
        sized_read_options(args->options, args->option_count, &outline->op, error))
        return error->status;
    /* Which parameters the model holds is for the daemon to check. */
    if (op_call_check(&outline->op, op_parameter_inputs(outline->op.shape.kind), error) ||
        op_call_check_sequences(&outline->op, args->sequence_count, error))
        return error->status;
    return place_tensors(args, outline, error);
}

static void list_input(struct outline *outline, struct advance_entry *entry,
                       const struct op_tensor_spec *spec, struct piece piece)
{
    const struct tensor *whole = &outline->op.inputs[spec->input];
    const struct shared_place place = outline->places[spec->input];
    const int64_t stride = outline->op.token_strides[spec->input];
    const bool by_row = op_call_is_per_sequence(&outline->op, spec->input);
    const int64_t first = by_row                  ? (int64_t)piece.first_row
                          : op_is_parameter(spec) ? 0
                                                  : piece.first_token;
    const int64_t count = by_row                  ? (int64_t)piece.rows
                          : op_is_parameter(spec) ? whole->shape[0]
                                                  : piece.tokens;
    const struct tensor part = tensor_rows(whole, first, count);
    if (place.buffer == 0) {
        outline->input_names[entry->inputs.count] = spec->name;
        outline->inputs[entry->inputs.count++] = part;
        return;
    }
    const size_t index = entry->shared_inputs.count++;
    outline->shared_names[index] = spec->name;
    outline->shared_shapes[index] = part;
    outline->shared_inputs[index] = (struct shared_tensor){
        .dtype = dtype_name(part.dtype),
        .shape = {outline->shared_shapes[index].shape, (size_t)part.rank, NULL},
        .buffer = place.buffer,
        .offset = place.offset + first * stride * (int64_t)dtype_bytes(part.dtype),
        .token_stride = stride,
    };
}

void outline_list_arguments(struct outline *outline, struct advance_entry *entry,
                            struct piece piece)
{
    const struct op_descriptor *op = op_describe(outline->op.shape.kind);
    entry->inputs = (struct wire_list){outline->inputs, 0, outline->input_names};
    entry->shared_inputs = (struct wire_list){outline->shared_inputs, 0, outline->shared_names};
    for (size_t i = 0; i < op->tensor_count; i++)
        if (outline->op.inputs[op->tensors[i].input].rank > 0)
            list_input(outline, entry, &op->tensors[i], piece);
    entry->output = outline->output;
    if (outline->buffer)
        entry->output.offset += piece.first_token * (int64_t)tensor_row_bytes(&outline->op.output);

    entry->options = (struct wire_list){outline->options, 0, outline->option_names};
    entry->options.count =
        op_list_options(&outline->model->layers[entry->layer], &outline->op.options,
                        outline->option_names, outline->options);
}

recurd_status outline_check(const recurd_advance_args *args, struct outline *outline,
                            struct error *error)
{
    const size_t rows = args->sequence_count;
    outline->claims = calloc(rows, sizeof *outline->claims);
    outline->cu_seqlens = calloc(rows + 1, sizeof *outline->cu_seqlens);
    if (!outline->claims || !outline->cu_seqlens)
        return error_set(error, RECURD_NO_MEMORY, "no memory for a call");
    outline->whole = (struct advance_entry){
        .model = outline->model->name,
        .layer = (int32_t)args->layer,
        .sequences = {outline->claims, rows, NULL},
        .cu_seqlens = {args->cu_seqlens, args->cu_seqlens ? rows + 1 : 0, NULL},
        .kernel = args->kernel,
        .context_parallel = args->context_parallel,
        .draft = args->draft,
    };
    for (size_t i = 0; i < rows; i++)
        outline->claims[i].id = args->sequences[i] ? args->sequences[i]->id : NULL;
    if (read_arguments(args, outline, error) ||
        command_check_lengths(&outline->whole, outline->op.tokens, error))
        return error_wrap(error, "layer %zu of model \"%.128s\"", args->layer,
                          outline->model->name);
    return RECURD_OK;
}

void outline_release(struct outline *outline)
{
    free(outline->claims);
    free(outline->cu_seqlens);
}

struct split outline_plan_split(const recurd_client *client, struct outline *outline)
{
    enum {
        SLACK_BYTES = 256 /* for lengths and shapes that take more bytes than zero does */
    };
    struct advance_entry bare = outline->whole;
    bare.sequences.count = 0;
    bare.cu_seqlens.count = 0;
    outline_list_arguments(outline, &bare, (struct piece){0});
    struct wire_writer writer = {0};
    command_write_request(&writer, COMMAND_ADVANCE,
                          &(struct advance_request){.advances = {&bare, 1, NULL}});

    const size_t max_bytes = (size_t)client->limits.max_message_bytes;
    return (struct split){
        .whole = &outline->whole,
        .tokens = (int32_t)outline->op.tokens,
        .token_bytes = outline->buffer ? 0 : op_call_token_bytes(&outline->op),
        .sequence_bytes = op_call_sequence_bytes(&outline->op),
        .room_bytes = max_bytes - size_min(max_bytes, writer.length + SLACK_BYTES),
        .max_rows = (size_t)client->limits.max_rows,
    };
}

recurd_status outline_check_finite(const struct outline *outline, struct error *error)
{
    const struct advance_entry *whole = &outline->whole;
    for (size_t i = 0; !outline->buffer && i < whole->sequences.count; i++) {
        const int32_t start = command_row_start(whole, outline->op.tokens, i);
        const int32_t tokens = command_row_start(whole, outline->op.tokens, i + 1) - start;
        if (outline->claims[i].id &&
            op_call_check_tokens_finite(&outline->op, start, tokens, error))
            return error_wrap(error, "layer %d of sequence \"%.128s\"", whole->layer,
                              outline->claims[i].id);
    }
    return RECURD_OK;
}
