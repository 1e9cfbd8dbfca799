#include "protocol/wire/command.h"

#include "protocol/base/dtype.h"
#include "protocol/base/text.h"

#include <inttypes.h>
#include <string.h>

const char *command_name(enum command command)
{
    return command_table[command].name;
}

void command_write_request(struct wire_writer *writer, enum command command, const void *body)
{
    command_write_timed_request(writer, command, body, 0);
}

void command_write_timed_request(struct wire_writer *writer, enum command command, const void *body,
                                 int64_t deadline_ms)
{
    const struct request_head head = {command_table[command].name, deadline_ms};
    wire_write(writer, (struct wire_part){&wire_request_head, &head},
               (struct wire_part){command_table[command].request, body});
}

void command_write_reply(struct wire_writer *writer, enum command command, const void *body,
                         const struct error *failure)
{
    struct error printable;
    struct reply_head head = {error_status_name(RECURD_OK), NULL};
    if (failure) {
        printable = *failure;
        text_make_printable(printable.message);
        head = (struct reply_head){error_status_name(printable.status), printable.message};
    }
    wire_write(writer, (struct wire_part){command_table[command].reply, body},
               (struct wire_part){&wire_reply_head, &head});
}

recurd_status command_read_request(struct wire_document *document, enum command *command,
                                   const void **body, int64_t *deadline_ms, struct error *error)
{
    const void *head = NULL;
    if (wire_read(document, &wire_request_head, NULL, &head, error))
        return error->status;
    const char *name = ((const struct request_head *)head)->command;
    *deadline_ms = ((const struct request_head *)head)->deadline_ms;

    for (size_t i = 0; i < COMMAND_COUNT; i++) {
        if (strcmp(name, command_table[i].name) != 0)
            continue;
        *command = (enum command)i;
        if (wire_read(document, command_table[i].request, &wire_request_head, body, error))
            return error_wrap(error, "%s", name);
        return RECURD_OK;
    }
    error_set(error, RECURD_UNSUPPORTED, "there is no command \"%.64s\"", name);
    for (size_t i = 0; i < COMMAND_COUNT; i++)
        error_offer(error, i, command_table[i].name);
    return RECURD_UNSUPPORTED;
}

recurd_status command_read_reply(struct wire_document *document, enum command command,
                                 const void **body, struct error *error)
{
    const void *value = NULL;
    *body = NULL;
    if (wire_read(document, &wire_reply_head, NULL, &value, error) == RECURD_OK) {
        const struct reply_head *head = value;
        const recurd_status status = error_status_named(head->status);
        const recurd_status read =
            wire_read(document, command_table[command].reply, NULL, body, error);
        if (status != RECURD_OK)
            return error_set(error, status, "%s", head->message ? head->message : head->status);
        if (read == RECURD_OK)
            return RECURD_OK;
    }
    error->status = RECURD_MALFORMED;
    return error_wrap(error, "the reply to %s is not recurd's", command_table[command].name);
}

recurd_status command_layer_shape(const struct layer_definition *layer, struct op_shape *shape,
                                  struct error *error)
{
    *shape = (struct op_shape){.key_heads = layer->key_heads,
                               .value_heads = layer->value_heads,
                               .key_dim = layer->key_dim,
                               .value_dim = layer->value_dim,
                               .householders = layer->num_householder,
                               .conv_width = layer->conv_width,
                               .spare_bytes = layer->spare_bytes};
    shape->conv_channels = shape->conv_width ? op_channels(shape) : 0;
    if (layer->state_type && !dtype_parse(layer->state_type, &shape->state_type))
        return error_set(error, RECURD_INVALID, "state_type is \"%.64s\", but must be fp32 or bf16",
                         layer->state_type);
    return op_find(layer->op, &shape->kind, error) ? error->status : op_check_shape(shape, error);
}

struct layer_definition command_describe_layer(const struct op_shape *shape)
{
    return (struct layer_definition){
        .op = op_describe(shape->kind)->name,
        .key_heads = shape->key_heads,
        .value_heads = shape->value_heads,
        .key_dim = shape->key_dim,
        .value_dim = shape->value_dim,
        .num_householder = shape->householders,
        .conv_width = shape->conv_width,
        .spare_bytes = shape->spare_bytes,
        .state_type = shape->state_type == RECURD_F32 ? NULL : dtype_name(shape->state_type),
    };
}

recurd_status command_layer_part(const struct op_shape *shape, const char *name, bool v_first,
                                 struct layer_part *part, struct error *error)
{
    const struct op_layout layout = op_layout(shape);
    if (!name || strcmp(name, "state") == 0) {
        *part = (struct layer_part){op_state(shape), layout.state.offset, .is_state = true,
                                    .v_first = v_first};
        part->shape.shape[1] = v_first ? shape->value_dim : shape->key_dim;
        part->shape.shape[2] = v_first ? shape->key_dim : shape->value_dim;
        return RECURD_OK;
    }
    const bool spare = strcmp(name, "spare") == 0;
    if (!spare && strcmp(name, "window") != 0)
        return error_set(error, RECURD_INVALID, "the part \"%.64s\" is not state, window or spare",
                         name);
    if (v_first)
        return error_set(error, RECURD_INVALID, "only a state has the layout state_v_first");
    if ((spare ? layout.spare : layout.window).bytes == 0)
        return error_set(error, RECURD_INVALID, "the layer has no %s",
                         spare ? "spare bytes" : "convolution, and so no window");
    const struct tensor words = {RECURD_F32, 1, {shape->spare_bytes / (int32_t)sizeof(float)}};
    const struct tensor window = {RECURD_F32, 2, {shape->conv_width - 1, shape->conv_channels}};
    *part = (struct layer_part){spare ? words : window,
                                (spare ? layout.spare : layout.window).offset, .is_spare = spare};
    return RECURD_OK;
}

recurd_status command_check_lengths(const struct advance_entry *advance, int64_t tokens,
                                    struct error *error)
{
    const size_t rows = advance->sequences.count;
    const int32_t *cu_seqlens = advance->cu_seqlens.items;
    if (rows == 0)
        return error_set(error, RECURD_INVALID, "an advance needs at least one sequence");
    if (rows == 1 && advance->cu_seqlens.count == 0)
        return RECURD_OK;

    if (advance->cu_seqlens.count == 0)
        return error_set(error, RECURD_INVALID,
                         "%zu sequences need cu_seqlens: where each one's tokens start, and then "
                         "their total",
                         rows);
    if (advance->cu_seqlens.count != rows + 1)
        return error_set(error, RECURD_INVALID,
                         "cu_seqlens has %zu entries, but needs %zu: one more than the sequences",
                         advance->cu_seqlens.count, rows + 1);
    if (cu_seqlens[0] != 0)
        return error_set(error, RECURD_INVALID, "cu_seqlens starts at %d, not 0", cu_seqlens[0]);
    for (size_t i = 0; i < rows; i++)
        if (cu_seqlens[i + 1] < cu_seqlens[i])
            return error_set(error, RECURD_INVALID, "cu_seqlens falls from %d to %d at entry %zu",
                             cu_seqlens[i], cu_seqlens[i + 1], i + 1);
    if (cu_seqlens[rows] != tokens)
        return error_set(error, RECURD_INVALID,
                         "cu_seqlens ends at %d, but the tensors have %" PRId64 " tokens",
                         cu_seqlens[rows], tokens);
    return RECURD_OK;
}

int32_t command_row_start(const struct advance_entry *advance, int64_t tokens, size_t index)
{
    if (advance->cu_seqlens.count > 0)
        return ((const int32_t *)advance->cu_seqlens.items)[index];
    return index == 0 ? 0 : (int32_t)tokens;
}
