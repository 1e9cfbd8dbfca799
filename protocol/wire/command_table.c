#include "protocol/wire/command_table.h"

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
    MUST(request_head, command, wire_text),
    MAY(request_head, deadline_ms, wire_int64));

RECORD(reply_head,
    MUST(reply_head, status, wire_text),
    MAY(reply_head, message, wire_text));

RECORD(hello_request,
    MUST(hello_request, version, wire_int32),
    MAY(hello_request, token, wire_text));

RECORD(hello_reply,
    MUST(hello_reply, version, wire_int32),
    MUST(hello_reply, max_message_bytes, wire_int64),
    MUST(hello_reply, max_in_flight, wire_int64),
    MUST(hello_reply, max_in_flight_bytes, wire_int64),
    MUST(hello_reply, max_advances, wire_int64),
    MUST(hello_reply, max_rows, wire_int64),
    MUST(hello_reply, max_id_bytes, wire_int64),
    MAY(hello_reply, tenant, wire_text));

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
    MUST(standing, changes, wire_int64),
    MAY(standing, drafted, wire_int32));

LIST(standings, WIRE_LIST, standing);
RECORD(open_reply,
    MUST(open_reply, epoch, wire_bits),
    MUST(open_reply, created, wire_bool),
    MUST(open_reply, layers, standings),
    MAY(open_reply, tier, wire_text));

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
    MAY(list_entry, lost, wire_bool),
    MAY(list_entry, tier, wire_text),
    MAY(list_entry, pinned, wire_bool),
    MAY(list_entry, drafted, wire_int32),
    MAY(list_entry, checkpoints, wire_int64),
    MAY(list_entry, saved, wire_optional));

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
    MAY(get_state_request, state_v_first, wire_bool),
    MAY(get_state_request, part, wire_text));

RECORD(get_state_reply,
    MUST(get_state_reply, state, wire_tensor),
    MUST(get_state_reply, position, wire_int64),
    MUST(get_state_reply, changes, wire_int64));

RECORD(set_state_request,
    MUST(set_state_request, sequence, claim),
    MUST(set_state_request, layer, wire_int32),
    MUST(set_state_request, state, wire_tensor),
    MAY(set_state_request, state_v_first, wire_bool),
    MAY(set_state_request, position, wire_optional),
    MAY(set_state_request, part, wire_text));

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
    MAY(advance_entry, output, shared_place),
    MAY(advance_entry, draft, wire_bool));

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
    MUST(layer_layout, definition, layer_definition),
    MAY(layer_layout, ring_offset, wire_int64),
    MAY(layer_layout, ring_bytes, wire_int64));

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

RECORD(payload,
    MAY(payload, data, wire_bytes),
    MAY(payload, parcel, wire_bits),
    MAY(payload, bytes, wire_int64));

RECORD(upload_request,
    MUST(upload_request, parcel, wire_bits),
    MUST(upload_request, bytes, wire_int64),
    MAY(upload_request, offset, wire_int64),
    MUST(upload_request, data, wire_bytes));

RECORD(download_request,
    MUST(download_request, parcel, wire_bits),
    MAY(download_request, offset, wire_int64),
    MUST(download_request, bytes, wire_int64));

RECORD(download_reply,
    MUST(download_reply, data, wire_bytes));

RECORD(discard_request,
    MUST(discard_request, parcel, wire_bits));

RECORD(attachment_spec,
    MUST(attachment_spec, name, wire_text),
    MUST(attachment_spec, dtype, wire_text),
    MUST(attachment_spec, shape, extents));

LIST(attachment_specs, WIRE_LIST, attachment_spec);
RECORD(cargo,
    MAY(cargo, tokens, wire_bytes),
    MAY(cargo, salt, wire_text),
    MAY(cargo, attachments, attachment_specs),
    MAY(cargo, payload, payload));

RECORD(checkpoint_request,
    MUST(checkpoint_request, sequence, claim),
    MAY(checkpoint_request, tether, wire_bits),
    MAY(checkpoint_request, at, wire_optional),
    MAY(checkpoint_request, cargo, cargo),
    MAY(checkpoint_request, durability, wire_text),
    MAY(checkpoint_request, publish, wire_bool));

RECORD(checkpoint_reply,
    MUST(checkpoint_reply, position, wire_int64),
    MAY(checkpoint_reply, declared, wire_bool));

RECORD(cargo_request,
    MUST(cargo_request, id, wire_text),
    MAY(cargo_request, epoch, wire_bits),
    MAY(cargo_request, at, wire_optional),
    MAY(cargo_request, tokens_only, wire_bool),
    MAY(cargo_request, tether, wire_bits),
    MAY(cargo_request, buffer, wire_int64));

RECORD(cargo_reply,
    MUST(cargo_reply, position, wire_int64),
    MAY(cargo_reply, cargo, cargo));

RECORD(checkpoint_entry,
    MUST(checkpoint_entry, position, wire_int64),
    MAY(checkpoint_entry, tier, wire_text),
    MAY(checkpoint_entry, saved, wire_bool),
    MAY(checkpoint_entry, declared, wire_bool),
    MAY(checkpoint_entry, has_tokens, wire_bool),
    MAY(checkpoint_entry, attachment_bytes, wire_int64));

LIST(checkpoint_entries, WIRE_LIST, checkpoint_entry);
RECORD(checkpoints_reply,
    MUST(checkpoints_reply, checkpoints, checkpoint_entries));

RECORD(fork_request,
    MUST(fork_request, sequence, claim),
    MAY(fork_request, tether, wire_bits),
    MUST(fork_request, id, wire_text),
    MAY(fork_request, at, wire_optional));

RECORD(rewind_request,
    MUST(rewind_request, sequence, claim),
    MUST(rewind_request, position, wire_int64));

RECORD(lookup_request,
    MUST(lookup_request, model, wire_text),
    MAY(lookup_request, revision, wire_text),
    MAY(lookup_request, tokens, wire_bytes),
    MAY(lookup_request, salt, wire_text),
    MAY(lookup_request, id, wire_text),
    MAY(lookup_request, replaces, wire_bits),
    MAY(lookup_request, tag, wire_bits));

RECORD(epoch_reply,
    MAY(epoch_reply, epoch, wire_bits),
    MUST(epoch_reply, position, wire_int64),
    MAY(epoch_reply, layers, standings),
    MAY(epoch_reply, tier, wire_text));

RECORD(pin_request,
    MUST(pin_request, id, wire_text),
    MAY(pin_request, epoch, wire_bits),
    MUST(pin_request, pinned, wire_bool));

LIST(texts, WIRE_LIST, wire_text);
RECORD(prefetch_request,
    MUST(prefetch_request, ids, texts),
    MAY(prefetch_request, wait, wire_bool));

RECORD(offload_request,
    MUST(offload_request, id, wire_text),
    MAY(offload_request, epoch, wire_bits),
    MUST(offload_request, tier, wire_text));

RECORD(export_request,
    MUST(export_request, sequence, claim),
    MAY(export_request, tether, wire_bits),
    MAY(export_request, at, wire_optional),
    MAY(export_request, state_v_first, wire_bool),
    MAY(export_request, dtype, wire_text));

RECORD(export_reply,
    MUST(export_reply, position, wire_int64),
    MUST(export_reply, file, payload));

RECORD(import_request,
    MUST(import_request, model, wire_text),
    MAY(import_request, revision, wire_text),
    MUST(import_request, id, wire_text),
    MUST(import_request, file, payload),
    MAY(import_request, replaces, wire_bits),
    MAY(import_request, tag, wire_bits));

RECORD(commit_entry,
    MUST(commit_entry, sequence, claim),
    MUST(commit_entry, tokens, wire_int32));

LIST(commit_entries, WIRE_LIST, commit_entry);
RECORD(commit_request,
    MUST(commit_request, commits, commit_entries));

LIST(named_counts, WIRE_NAMED, wire_int64);
RECORD(stats_reply,
    MUST(stats_reply, counters, named_counts));

RECORD(metrics_reply,
    MUST(metrics_reply, samples, named_numbers));

const struct command_spec command_table[COMMAND_COUNT] = {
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
    [COMMAND_UPLOAD]        = {"upload",        &upload_request,        &nothing},
    [COMMAND_DOWNLOAD]      = {"download",      &download_request,      &download_reply},
    [COMMAND_DISCARD]       = {"discard",       &discard_request,       &nothing},
    [COMMAND_CHECKPOINT]    = {"checkpoint",    &checkpoint_request,    &checkpoint_reply},
    [COMMAND_SAVE]          = {"save",          &checkpoint_request,    &checkpoint_reply},
    [COMMAND_CHECKPOINTS]   = {"checkpoints",   &cargo_request,         &checkpoints_reply},
    [COMMAND_GET_CARGO]     = {"get_cargo",     &cargo_request,         &cargo_reply},
    [COMMAND_FORK]          = {"fork",          &fork_request,          &epoch_reply},
    [COMMAND_REWIND]        = {"rewind",        &rewind_request,        &epoch_reply},
    [COMMAND_LOOKUP]        = {"lookup",        &lookup_request,        &epoch_reply},
    [COMMAND_PIN]           = {"pin",           &pin_request,           &nothing},
    [COMMAND_PREFETCH]      = {"prefetch",      &prefetch_request,      &nothing},
    [COMMAND_OFFLOAD]       = {"offload",       &offload_request,       &nothing},
    [COMMAND_EXPORT]        = {"export",        &export_request,        &export_reply},
    [COMMAND_IMPORT]        = {"import",        &import_request,        &epoch_reply},
    [COMMAND_COMMIT]        = {"commit",        &commit_request,        &advance_reply},
    [COMMAND_STATS]         = {"stats",         &nothing,               &stats_reply},
    [COMMAND_METRICS]       = {"metrics",       &nothing,               &metrics_reply},
};
/* clang-format on */

const struct wire_type *const command_request_head = &request_head;
const struct wire_type *const command_reply_head = &reply_head;
const struct wire_type *const command_advance_entry = &advance_entry;
