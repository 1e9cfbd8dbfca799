#include "protocol/command.h"

#include "protocol/dtype.h"
#include "protocol/text.h"

#include <inttypes.h>
#include <string.h>

struct request_head {
    const char *command;
};

struct reply_head {
    const char *status;
    const char *message;
};

/* A field's key is its member's name, and a record's type has the name of its struct. */
#define MUST(record, member, type)                                                                 \
    {                                                                                              \
#member, offsetof(struct record, member), &(type), true                                    \
    }
#define MAY(record, member, type)                                                                  \
    {                                                                                              \
#member, offsetof(struct record, member), &(type), false                                   \
    }
#define RECORD(record, ...)                                                                        \
    static const struct wire_field record##_fields[] = {__VA_ARGS__, {0}};                         \
    static const struct wire_type record = {WIRE_RECORD, sizeof(struct record), NULL,              \
                                            record##_fields}
#define LIST(name, kind, item)                                                                     \
    static const struct wire_type name = {kind, sizeof(struct wire_list), &(item), NULL}

static const struct wire_field no_fields[] = {{0}};
static const struct wire_type nothing = {WIRE_RECORD, 1, NULL, no_fields};

/* clang-format off */
LIST(offsets, WIRE_LIST, wire_int32);
LIST(extents, WIRE_LIST, wire_int64);
LIST(tensors, WIRE_LIST, wire_tensor);
LIST(named_tensors, WIRE_NAMED, wire_tensor);
LIST(named_numbers, WIRE_NAMED, wire_number);

RECORD(request_head,
    MUST(request_head, command, wire_text));

RECORD(reply_head,
    MUST(reply_head, status, wire_text),
    MAY(reply_head, message, wire_text));

RECORD(hello_request,
    MUST(hello_request, version, wire_int32));

RECORD(hello_reply,
    MUST(hello_reply, version, wire_int32),
    MUST(hello_reply, max_message_bytes, wire_int64),
    MUST(hello_reply, max_in_flight, wire_int64),
    MUST(hello_reply, max_in_flight_bytes, wire_int64),
    MUST(hello_reply, max_advances, wire_int64),
    MUST(hello_reply, max_rows, wire_int64),
    MUST(hello_reply, max_id_bytes, wire_int64));

RECORD(info_reply,
    MUST(info_reply, version, wire_text),
    MUST(info_reply, device, wire_text),
    MUST(info_reply, device_name, wire_text),
    MUST(info_reply, fallback_cause, wire_text),
    MUST(info_reply, uptime_ms, wire_int64),
    MUST(info_reply, connections, wire_int64),
    MUST(info_reply, models, wire_int64),
    MUST(info_reply, sequences, wire_int64),
    MUST(info_reply, max_sequences, wire_int64),
    MUST(info_reply, budget_bytes, wire_int64),
    MUST(info_reply, overhead_bytes, wire_int64),
    MUST(info_reply, slot_bytes, wire_int64),
    MUST(info_reply, free_bytes, wire_int64),
    MUST(info_reply, requests, wire_int64),
    MUST(info_reply, failures, wire_int64),
    MUST(info_reply, launches, wire_int64),
    MUST(info_reply, launched_rows, wire_int64),
    MUST(info_reply, tokens, wire_int64),
    MAY(info_reply, leases, wire_int64),
    MAY(info_reply, buffers, wire_int64),
    MAY(info_reply, device_buffer_bytes, wire_int64),
    MAY(info_reply, host_buffer_bytes, wire_int64),
    MAY(info_reply, mps, wire_bool));

RECORD(layer_definition,
    MUST(layer_definition, op, wire_text),
    MUST(layer_definition, key_heads, wire_int32),
    MUST(layer_definition, value_heads, wire_int32),
    MUST(layer_definition, key_dim, wire_int32),
    MUST(layer_definition, value_dim, wire_int32),
    MAY(layer_definition, parameters, named_tensors),
    MAY(layer_definition, num_householder, wire_int32),
    MAY(layer_definition, conv_width, wire_int32),
    MAY(layer_definition, spare_bytes, wire_int32),
    MAY(layer_definition, state_type, wire_text));

LIST(layer_definitions, WIRE_LIST, layer_definition);
RECORD(model_definition,
    MUST(model_definition, model, wire_text),
    MAY(model_definition, revision, wire_text),
    MUST(model_definition, layers, layer_definitions),
    MAY(model_definition, deterministic, wire_bool));

RECORD(model_request,
    MUST(model_request, model, wire_text));

RECORD(open_request,
    MUST(open_request, model, wire_text),
    MAY(open_request, revision, wire_text),
    MUST(open_request, id, wire_text),
    MAY(open_request, mode, wire_text));

RECORD(standing,
    MAY(standing, status, wire_text),
    MUST(standing, position, wire_int64),
    MUST(standing, changes, wire_int64));

LIST(standings, WIRE_LIST, standing);
RECORD(open_reply,
    MUST(open_reply, epoch, wire_bits),
    MUST(open_reply, created, wire_bool),
    MUST(open_reply, layers, standings));

RECORD(list_request,
    MAY(list_request, model, wire_text),
    MAY(list_request, cursor, wire_int64));

RECORD(list_entry,
    MUST(list_entry, id, wire_text),
    MUST(list_entry, model, wire_text),
    MUST(list_entry, position, wire_int64),
    MUST(list_entry, bytes, wire_int64),
    MUST(list_entry, whole, wire_bool),
    MUST(list_entry, poisoned, wire_bool),
    MAY(list_entry, leased, wire_bool),
    MAY(list_entry, lost, wire_bool));

LIST(list_entries, WIRE_LIST, list_entry);
RECORD(list_reply,
    MUST(list_reply, sequences, list_entries),
    MAY(list_reply, cursor, wire_optional));

RECORD(delete_request,
    MUST(delete_request, id, wire_text),
    MAY(delete_request, epoch, wire_bits));

RECORD(claim,
    MAY(claim, id, wire_text),
    MAY(claim, epoch, wire_bits),
    MAY(claim, changes, wire_optional),
    MAY(claim, position, wire_optional),
    MAY(claim, tag, wire_bits),
    MAY(claim, chained, wire_bool));

RECORD(get_state_request,
    MUST(get_state_request, id, wire_text),
    MAY(get_state_request, epoch, wire_bits),
    MUST(get_state_request, layer, wire_int32),
    MAY(get_state_request, state_v_first, wire_bool));

RECORD(get_state_reply,
    MUST(get_state_reply, state, wire_tensor),
    MUST(get_state_reply, position, wire_int64),
    MUST(get_state_reply, changes, wire_int64));

RECORD(set_state_request,
    MUST(set_state_request, sequence, claim),
    MUST(set_state_request, layer, wire_int32),
    MUST(set_state_request, state, wire_tensor),
    MAY(set_state_request, state_v_first, wire_bool),
    MAY(set_state_request, position, wire_optional));

RECORD(shared_place,
    MUST(shared_place, buffer, wire_int64),
    MAY(shared_place, offset, wire_int64));

RECORD(shared_tensor,
    MUST(shared_tensor, dtype, wire_text),
    MUST(shared_tensor, shape, extents),
    MUST(shared_tensor, buffer, wire_int64),
    MAY(shared_tensor, offset, wire_int64),
    MAY(shared_tensor, token_stride, wire_int64));

LIST(shared_tensors, WIRE_NAMED, shared_tensor);
LIST(claims, WIRE_LIST, claim);
RECORD(advance_entry,
    MUST(advance_entry, model, wire_text),
    MUST(advance_entry, layer, wire_int32),
    MUST(advance_entry, sequences, claims),
    MAY(advance_entry, cu_seqlens, offsets),
    MAY(advance_entry, inputs, named_tensors),
    MAY(advance_entry, options, named_numbers),
    MAY(advance_entry, kernel, wire_text),
    MAY(advance_entry, context_parallel, wire_text),
    MAY(advance_entry, shared_inputs, shared_tensors),
    MAY(advance_entry, output, shared_place));

RECORD(ready_signal,
    MUST(ready_signal, index, wire_int64),
    MUST(ready_signal, value, wire_int64),
    MAY(ready_signal, timeout_ms, wire_int64));

LIST(advance_entries, WIRE_LIST, advance_entry);
RECORD(advance_request,
    MUST(advance_request, advances, advance_entries),
    MAY(advance_request, tether, wire_bits),
    MAY(advance_request, ready, ready_signal));

RECORD(advance_result,
    MAY(advance_result, kernel, wire_text),
    MUST(advance_result, sequences, standings));

LIST(advance_results, WIRE_LIST, advance_result);
RECORD(advance_reply,
    MAY(advance_reply, outputs, tensors),
    MUST(advance_reply, results, advance_results));

RECORD(create_buffer_request,
    MUST(create_buffer_request, tether, wire_bits),
    MUST(create_buffer_request, memory, wire_text),
    MUST(create_buffer_request, bytes, wire_int64));

RECORD(create_buffer_reply,
    MUST(create_buffer_reply, buffer, wire_int64),
    MUST(create_buffer_reply, bytes, wire_int64),
    MUST(create_buffer_reply, device, wire_text),
    MUST(create_buffer_reply, descriptor, wire_bits));

RECORD(free_buffer_request,
    MUST(free_buffer_request, tether, wire_bits),
    MUST(free_buffer_request, buffer, wire_int64));

RECORD(attach_request,
    MUST(attach_request, tether, wire_bits),
    MUST(attach_request, model, wire_text),
    MAY(attach_request, revision, wire_text));

RECORD(layer_layout,
    MUST(layer_layout, progress_offset, wire_int64),
    MUST(layer_layout, state_offset, wire_int64),
    MUST(layer_layout, definition, layer_definition));

LIST(layer_layouts, WIRE_LIST, layer_layout);
RECORD(attach_reply,
    MUST(attach_reply, device, wire_text),
    MUST(attach_reply, layout_version, wire_int32),
    MUST(attach_reply, pool_bytes, wire_int64),
    MUST(attach_reply, slot_count, wire_int32),
    MUST(attach_reply, instance, wire_bits),
    MUST(attach_reply, layers, layer_layouts),
    MAY(attach_reply, deterministic, wire_bool));

RECORD(map_pool_request,
    MUST(map_pool_request, tether, wire_bits),
    MUST(map_pool_request, offset, wire_int64));

RECORD(map_pool_reply,
    MUST(map_pool_reply, bytes, wire_int64),
    MUST(map_pool_reply, descriptor, wire_bits));

RECORD(lease_request,
    MUST(lease_request, tether, wire_bits),
    MUST(lease_request, id, wire_text),
    MAY(lease_request, epoch, wire_bits),
    MAY(lease_request, instance, wire_bits));

RECORD(lease_reply,
    MUST(lease_reply, slot, wire_int32),
    MUST(lease_reply, offset, wire_int64),
    MUST(lease_reply, bytes, wire_int64),
    MUST(lease_reply, layers, standings));

static const struct {
    const char *name;
    const struct wire_type *request;
    const struct wire_type *reply;
} commands[COMMAND_COUNT] = {
    [COMMAND_HELLO]         = {"hello",         &hello_request,         &hello_reply},
    [COMMAND_PING]          = {"ping",          &nothing,               &nothing},
    [COMMAND_INFO]          = {"info",          &nothing,               &info_reply},
    [COMMAND_DEFINE]        = {"define",        &model_definition,      &nothing},
    [COMMAND_DESCRIBE]      = {"describe",      &model_request,         &model_definition},
    [COMMAND_UNDEFINE]      = {"undefine",      &model_request,         &nothing},
    [COMMAND_OPEN]          = {"open",          &open_request,          &open_reply},
    [COMMAND_LIST]          = {"list",          &list_request,          &list_reply},
    [COMMAND_DELETE]        = {"delete",        &delete_request,        &nothing},
    [COMMAND_GET_STATE]     = {"get_state",     &get_state_request,     &get_state_reply},
    [COMMAND_SET_STATE]     = {"set_state",     &set_state_request,     &standing},
    [COMMAND_ADVANCE]       = {"advance",       &advance_request,       &advance_reply},
    [COMMAND_CREATE_BUFFER] = {"create_buffer", &create_buffer_request, &create_buffer_reply},
    [COMMAND_FREE_BUFFER]   = {"free_buffer",   &free_buffer_request,   &nothing},
    [COMMAND_ATTACH]        = {"attach",        &attach_request,        &attach_reply},
    [COMMAND_MAP_POOL]      = {"map_pool",      &map_pool_request,      &map_pool_reply},
    [COMMAND_LEASE]         = {"lease",         &lease_request,         &lease_reply},
    [COMMAND_END_LEASE]     = {"end_lease",     &lease_request,         &lease_reply},
};
/* clang-format on */

const char *command_name(enum command command)
{
    return commands[command].name;
}

void command_write_request(struct wire_writer *writer, enum command command, const void *body)
{
    const struct request_head head = {commands[command].name};
    wire_write(writer, (struct wire_part){&request_head, &head},
               (struct wire_part){commands[command].request, body});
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
    wire_write(writer, (struct wire_part){commands[command].reply, body},
               (struct wire_part){&reply_head, &head});
}

recurd_status command_read_request(struct wire_document *document, enum command *command,
                                   const void **body, struct error *error)
{
    const void *head = NULL;
    if (wire_read(document, &request_head, NULL, &head, error))
        return error->status;
    const char *name = ((const struct request_head *)head)->command;

    for (size_t i = 0; i < COMMAND_COUNT; i++) {
        if (strcmp(name, commands[i].name) != 0)
            continue;
        *command = (enum command)i;
        if (wire_read(document, commands[i].request, &request_head, body, error))
            return error_wrap(error, "%s", name);
        return RECURD_OK;
    }
    error_set(error, RECURD_UNSUPPORTED, "there is no command \"%.64s\"", name);
    for (size_t i = 0; i < COMMAND_COUNT; i++)
        error_offer(error, i, commands[i].name);
    return RECURD_UNSUPPORTED;
}

recurd_status command_read_reply(struct wire_document *document, enum command command,
                                 const void **body, struct error *error)
{
    const void *value = NULL;
    *body = NULL;
    if (wire_read(document, &reply_head, NULL, &value, error) == RECURD_OK) {
        const struct reply_head *head = value;
        const recurd_status status = error_status_named(head->status);
        const recurd_status read = wire_read(document, commands[command].reply, NULL, body, error);
        if (status != RECURD_OK)
            return error_set(error, status, "%s", head->message ? head->message : head->status);
        if (read == RECURD_OK)
            return RECURD_OK;
    }
    error->status = RECURD_MALFORMED;
    return error_wrap(error, "the reply to %s is not recurd's", commands[command].name);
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
