/*
 * Every command and every message of the protocol, each stated once. docs/reference/protocol.md
 * gives their meaning.
 *
 * This file is read twice: command.h makes a struct of each message, and command_table.c the table
 * from which the codec works. Include command.h, not this file.
 *
 *   MESSAGE(name, fields)   struct name, and a map whose keys are its members' names
 *   MUST(type, member)      a field that is always sent; the type is one of wire.h, or a message
 *   MAY(type, member)       a field that is left out while it is zero
 *   MUST_LIST, MAY_LIST     an array of the type, as a struct wire_list
 *   MUST_MAP, MAY_MAP       a map to the type from names that the sender chooses, likewise
 */
/* clang-format off */

/*
 * A row has a command's constant, its name, the right that its caller needs, and its messages. The
 * daemon serves it with `handle_NAME`.
 */
#define COMMANDS(X) \
    X(HELLO,         hello,         RIGHT_GREET,  hello_request,         hello_reply) \
    X(PING,          ping,          RIGHT_USE,    nothing,               nothing) \
    X(INFO,          info,          RIGHT_USE,    nothing,               info_reply) \
    X(DEFINE,        define,        RIGHT_USE,    model_definition,      nothing) \
    X(DESCRIBE,      describe,      RIGHT_USE,    model_request,         model_definition) \
    X(UNDEFINE,      undefine,      RIGHT_USE,    model_request,         nothing) \
    X(OPEN,          open,          RIGHT_USE,    open_request,          open_reply) \
    X(LIST,          list,          RIGHT_USE,    list_request,          list_reply) \
    X(DELETE,        delete,        RIGHT_USE,    delete_request,        nothing) \
    X(MODELS,        models,        RIGHT_USE,    nothing,               models_reply) \
    X(PREFIXES,      prefixes,      RIGHT_USE,    list_request,          prefixes_reply) \
    X(ERASE,         erase,         RIGHT_USE,    erase_request,         erase_reply) \
    X(BACKUP,        backup,        RIGHT_OWN,    backup_request,        backup_reply) \
    X(GET_STATE,     get_state,     RIGHT_USE,    get_state_request,     get_state_reply) \
    X(SET_STATE,     set_state,     RIGHT_USE,    set_state_request,     standing) \
    X(ADVANCE,       advance,       RIGHT_USE,    advance_request,       advance_reply) \
    X(CREATE_BUFFER, create_buffer, RIGHT_USE,    create_buffer_request, create_buffer_reply) \
    X(FREE_BUFFER,   free_buffer,   RIGHT_USE,    free_buffer_request,   nothing) \
    X(ATTACH,        attach,        RIGHT_ATTACH, attach_request,        attach_reply) \
    X(MAP_POOL,      map_pool,      RIGHT_ATTACH, map_pool_request,      map_pool_reply) \
    X(LEASE,         lease,         RIGHT_ATTACH, lease_request,         lease_reply) \
    X(END_LEASE,     end_lease,     RIGHT_USE,    lease_request,         lease_reply) \
    X(UPLOAD,        upload,        RIGHT_USE,    upload_request,        nothing) \
    X(DOWNLOAD,      download,      RIGHT_USE,    download_request,      download_reply) \
    X(DISCARD,       discard,       RIGHT_USE,    discard_request,       nothing) \
    X(CHECKPOINT,    checkpoint,    RIGHT_USE,    checkpoint_request,    checkpoint_reply) \
    X(SAVE,          save,          RIGHT_USE,    checkpoint_request,    checkpoint_reply) \
    X(CHECKPOINTS,   checkpoints,   RIGHT_USE,    cargo_request,         checkpoints_reply) \
    X(GET_CARGO,     get_cargo,     RIGHT_USE,    cargo_request,         cargo_reply) \
    X(FORK,          fork,          RIGHT_USE,    fork_request,          epoch_reply) \
    X(REWIND,        rewind,        RIGHT_USE,    rewind_request,        epoch_reply) \
    X(LOOKUP,        lookup,        RIGHT_USE,    lookup_request,        epoch_reply) \
    X(PIN,           pin,           RIGHT_USE,    pin_request,           nothing) \
    X(PREFETCH,      prefetch,      RIGHT_USE,    prefetch_request,      nothing) \
    X(OFFLOAD,       offload,       RIGHT_USE,    offload_request,       nothing) \
    X(EXPORT,        export,        RIGHT_USE,    export_request,        export_reply) \
    X(IMPORT,        import,        RIGHT_USE,    import_request,        epoch_reply) \
    X(LAYOUT,        layout,        RIGHT_USE,    model_request,         layout_reply) \
    X(MATCH,         match,         RIGHT_USE,    match_request,         match_reply) \
    X(GET_PART,      get_part,      RIGHT_USE,    part_request,          part_reply) \
    X(MAP_HOST,      map_host,      RIGHT_ATTACH, map_host_request,      map_pool_reply) \
    X(OFFER,         offer,         RIGHT_USE,    offer_request,         offer_reply) \
    X(PUT_PART,      put_part,      RIGHT_USE,    part_request,          nothing) \
    X(PUT,           put,           RIGHT_USE,    put_request,           nothing) \
    X(RELEASE,       release,       RIGHT_USE,    release_request,       nothing) \
    X(COMMIT,        commit,        RIGHT_USE,    commit_request,        advance_reply) \
    X(STATS,         stats,         RIGHT_USE,    nothing,               stats_reply) \
    X(METRICS,       metrics,       RIGHT_USE,    nothing,               metrics_reply)

/* The fields that every request, and every reply, has beside those of its command. */
MESSAGE(request_head,
    MUST(text, command)
    MAY(int64, deadline_ms))

MESSAGE(reply_head,
    MUST(text, status)
    MAY(text, message))

/* The daemon */

MESSAGE(hello_request,
    MUST(int32, version)
    MAY(text, token))

MESSAGE(hello_reply,
    MUST(int32, version)
    MUST(int64, max_message_bytes)
    MUST(int64, max_in_flight)
    MUST(int64, max_in_flight_bytes)
    MUST(int64, max_advances)
    MUST(int64, max_rows)
    MUST(int64, max_id_bytes)
    MAY(text, tenant))

MESSAGE(info_reply,
    MUST(text, version)
    MUST(text, device)
    MUST(text, device_name)
    MUST(text, fallback_cause)
    MUST(int64, uptime_ms)
    MUST(int64, connections)
    MUST(int64, models)
    MUST(int64, sequences)
    MUST(int64, max_sequences)
    MUST(int64, budget_bytes)
    MUST(int64, overhead_bytes)
    MUST(int64, slot_bytes)
    MUST(int64, free_bytes)
    MUST(int64, requests)
    MUST(int64, failures)
    MUST(int64, launches)
    MUST(int64, launched_rows)
    MUST(int64, tokens)
    MAY(int64, leases)
    MAY(int64, buffers)
    MAY(int64, device_buffer_bytes)
    MAY(int64, host_buffer_bytes)
    MAY(bool, mps))

/* Models */

MESSAGE(layer_definition,
    MUST(text, op)
    MUST(int32, key_heads)
    MUST(int32, value_heads)
    MUST(int32, key_dim)
    MUST(int32, value_dim)
    MAY_MAP(tensor, parameters)
    MAY(int32, num_householder)
    MAY(int32, conv_width)
    MAY(int32, spare_bytes)
    MAY(text, state_type)) /* NULL is fp32 */

/* The request of `define`, and the reply of `describe`. */
MESSAGE(model_definition,
    MUST(text, model)
    MAY(text, revision)
    MUST_LIST(layer_definition, layers)
    MAY(bool, deterministic))

/* The request of `describe` and of `undefine`. */
MESSAGE(model_request,
    MUST(text, model))

/* Sequences and their layers */

MESSAGE(open_request,
    MUST(text, model)
    MAY(text, revision)
    MUST(text, id)
    MAY(text, mode)
    MAY(bool, temporary)) /* if this creates the sequence, it goes when the connection closes */

/* Where one layer of one sequence stands. The reply of `set_state`, and part of others. */
MESSAGE(standing,
    MAY(text, status)
    MUST(int64, position)
    MUST(int64, changes)
    MAY(int32, drafted)) /* tokens that wait for a commit */

MESSAGE(open_reply,
    MUST(bits, epoch)
    MUST(bool, created)
    MUST_LIST(standing, layers)
    MAY(text, tier)) /* where it lay */

/* The request of `list` and of `prefixes`. */
MESSAGE(list_request,
    MAY(text, model)
    MAY(int64, cursor)
    MAY(text, salt)
    MAY(text, id_prefix))

MESSAGE(list_entry,
    MUST(text, id)
    MUST(text, model)
    MUST(int64, position)
    MUST(int64, bytes)
    MUST(bool, whole)
    MUST(bool, poisoned)
    MAY(bool, leased)
    MAY(bool, lost)
    MAY(text, tier)       /* the fastest that holds it: "device", "host", "disk" or "store" */
    MAY(bool, pinned)
    MAY(int32, drafted)   /* the most of any layer */
    MAY(int64, checkpoints)
    MAY(optional, saved)  /* the position of its latest save */
    MAY(int64, held_bytes)
    MAY(int64, idle_ms))

MESSAGE(list_reply,
    MUST_LIST(list_entry, sequences)
    MAY(optional, cursor))

MESSAGE(delete_request,
    MUST(text, id)
    MAY(bits, epoch))

MESSAGE(model_entry,
    MUST(text, name)
    MUST(text, revision)
    MUST(int32, layers)
    MUST(int64, state_bytes)
    MUST(int64, sequences)
    MAY(bool, deterministic))

MESSAGE(models_reply,
    MUST_LIST(model_entry, models))

MESSAGE(shared_prefix,
    MUST(text, model)
    MUST(text, salt)
    MUST(int64, position)
    MUST(int64, bytes)
    MUST(text, tier)
    MUST(int64, idle_ms))

MESSAGE(prefixes_reply,
    MUST_LIST(shared_prefix, prefixes)
    MAY(optional, cursor))

MESSAGE(erase_request,
    MAY(text, model)
    MAY(text, salt)
    MAY(text, id_prefix))

MESSAGE(erase_reply,
    MUST(int64, sequences)
    MUST(int64, prefixes)
    MUST(int64, published_prefixes))

/* Without a number it begins a backup. Each reply has the next piece of its files. */
MESSAGE(backup_request,
    MAY(int64, backup))

MESSAGE(backup_reply,
    MUST(int64, backup)
    MAY(text, file) /* absent once all have been sent */
    MAY(int64, offset)
    MAY(bytes, data))

/* Where the caller believes one layer of a sequence to stand. Without an id it is padding. */
MESSAGE(claim,
    MAY(text, id)
    MAY(bits, epoch)
    MAY(optional, changes)
    MAY(optional, position)
    MAY(bits, tag)      /* tells one writer's requests from another's that are otherwise the same */
    MAY(bool, chained)) /* the previous change must have had this tag */

MESSAGE(get_state_request,
    MUST(text, id)
    MAY(bits, epoch)
    MUST(int32, layer)
    MAY(bool, state_v_first)
    MAY(text, part)) /* "state", the default, "window" or "spare" */

MESSAGE(get_state_reply,
    MUST(tensor, state)
    MUST(int64, position)
    MUST(int64, changes))

MESSAGE(set_state_request,
    MUST(claim, sequence)
    MUST(int32, layer)
    MUST(tensor, state)
    MAY(bool, state_v_first)
    MAY(optional, position)
    MAY(text, part))

/* Advances */

/* A place in one of the caller's buffers. No buffer has the number 0. */
MESSAGE(shared_place,
    MUST(int64, buffer)
    MAY(int64, offset))

MESSAGE(shared_tensor,
    MUST(text, dtype)
    MUST_LIST(int64, shape)
    MUST(int64, buffer)
    MAY(int64, offset)
    MAY(int64, token_stride))

MESSAGE(advance_entry,
    MUST(text, model)
    MUST(int32, layer)
    MUST_LIST(claim, sequences)
    MAY_LIST(int32, cu_seqlens)
    MAY_MAP(tensor, inputs)
    MAY_MAP(number, options)
    MAY(text, kernel)
    MAY(text, context_parallel)
    MAY_MAP(shared_tensor, shared_inputs)
    MAY(shared_place, output) /* if there is one, the advance takes the shared path */
    MAY(bool, draft))         /* the states stay as they are until a commit */

/* The inputs are ready once this one of the tether's signals holds the value, which is not 0. */
MESSAGE(ready_signal,
    MUST(int64, index)
    MUST(int64, value)
    MAY(int64, timeout_ms))

MESSAGE(advance_request,
    MUST_LIST(advance_entry, advances)
    MAY(bits, tether)
    MAY(ready_signal, ready))

MESSAGE(advance_result,
    MAY(text, kernel)
    MUST_LIST(standing, sequences))

/* The outputs are written first, so their place in a message does not depend on the outcome. */
MESSAGE(advance_reply,
    MAY_LIST(tensor, outputs)
    MUST_LIST(advance_result, results))

/* Shared buffers, the pool and leases */

MESSAGE(create_buffer_request,
    MUST(bits, tether)
    MUST(text, memory)
    MUST(int64, bytes))

MESSAGE(create_buffer_reply,
    MUST(int64, buffer)
    MUST(int64, bytes)      /* to map */
    MUST(text, device)      /* "cpu", or the GPU's UUID; that of the daemon, also for host memory */
    MUST(bits, descriptor)) /* the number under which it was sent over the tether */

MESSAGE(free_buffer_request,
    MUST(bits, tether)
    MUST(int64, buffer))

MESSAGE(attach_request,
    MUST(bits, tether)
    MUST(text, model)
    MAY(text, revision))

MESSAGE(layer_layout,
    MUST(int64, progress_offset)
    MUST(int64, state_offset)
    MUST(layer_definition, definition)
    MAY(int64, ring_offset)
    MAY(int64, ring_bytes)) /* 0 if the layer has no ring */

MESSAGE(attach_reply,
    MUST(text, device)
    MUST(int32, layout_version)
    MUST(int64, pool_bytes)
    MUST(int32, slot_count)
    MUST(bits, instance) /* tells the model from a later one of its name */
    MUST_LIST(layer_layout, layers)
    MAY(bool, deterministic))

MESSAGE(map_pool_request,
    MUST(bits, tether)
    MUST(int64, offset))

MESSAGE(map_pool_reply,
    MUST(int64, bytes)
    MUST(bits, descriptor))

/* The request of `lease` and of `end_lease`. */
MESSAGE(lease_request,
    MUST(bits, tether)
    MUST(text, id)
    MAY(bits, epoch)
    MAY(bits, instance))

/* The reply of `lease` and of `end_lease`. */
MESSAGE(lease_reply,
    MUST(int32, slot)
    MUST(int64, offset)
    MUST(int64, bytes)
    MUST_LIST(standing, layers))

/* Parcels */

/* Bytes in the message itself, or in a parcel: a piece of the daemon's memory of any size. */
MESSAGE(payload,
    MAY(bytes, data)
    MAY(bits, parcel)
    MAY(int64, bytes)) /* of the parcel, or of what was written into a shared buffer */

/* The first upload under a number, which the caller chooses, makes the parcel. */
MESSAGE(upload_request,
    MUST(bits, parcel)
    MUST(int64, bytes) /* of the whole parcel */
    MAY(int64, offset)
    MUST(bytes, data))

MESSAGE(download_request,
    MUST(bits, parcel)
    MAY(int64, offset)
    MUST(int64, bytes))

MESSAGE(download_reply,
    MUST(bytes, data))

MESSAGE(discard_request,
    MUST(bits, parcel))

/*
 * Whole sequences
 *
 * A `sequence` here is a claim on every layer at once: its `changes` is the sum over the layers,
 * and all but its id is optional. A command that gives a sequence a new epoch is a repeat if the
 * same bytes gave it the present one; a `tag` tells two such requests apart.
 */

/* A tensor that travels with a checkpoint. Its type is spelt as in safetensors: "BF16", "U8". */
MESSAGE(attachment_spec,
    MUST(text, name)
    MUST(text, dtype)
    MUST_LIST(int64, shape))

/* What shaped the state besides the ids of these tokens, such as an image's hash. */
MESSAGE(context_range,
    MAY(int64, start)
    MAY(int64, end) /* 0 means that it does not end */
    MUST(bytes, value))

/* How bytes that belong to tokens are cut into pages. Only the last page may be shorter. */
MESSAGE(paging,
    MAY(int32, page_tokens) /* 0 if there are no pages */
    MAY(int64, token_bytes)
    MAY(text, layout))      /* the caller's own account of the bytes */

/* What a checkpoint carries besides the state. */
MESSAGE(cargo,
    MAY(bytes, tokens)     /* little-endian int32_t, one for each position */
    MAY(text, salt)
    MAY_LIST(attachment_spec, attachments)
    MAY(payload, payload)  /* their bytes, one after another */
    MAY_LIST(context_range, context)
    MAY(paging, paging)    /* only in a reply */
    MAY(bits, hold))       /* an offer, in place of tokens; in a reply, a hold on the checkpoint */

/*
 * The request of `checkpoint` and of `save`. An `at` that lies ahead declares the checkpoint. One
 * that names a checkpoint adds to it: tokens or attachments that are given replace those it had.
 */
MESSAGE(checkpoint_request,
    MUST(claim, sequence)
    MAY(bits, tether)     /* of the lease's holder, whose work on the slot is over */
    MAY(optional, at)
    MAY(cargo, cargo)
    MAY(text, durability) /* of a save: "disk", the default, or "store" */
    MAY(bool, share)      /* a checkpoint with tokens stays when its sequence is deleted */
    MAY(bool, publish))   /* a save with tokens goes to the store, as a prefix for other daemons */

MESSAGE(checkpoint_reply,
    MUST(int64, position)
    MAY(bool, declared)) /* it is filled as the layers pass the position */

/* The request of `checkpoints` and of `get_cargo`, whose reply is a struct cargo_reply. */
MESSAGE(cargo_request,
    MUST(text, id)
    MAY(bits, epoch)
    MAY(optional, at)   /* absent means the latest checkpoint */
    MAY(bool, tokens_only)
    MAY(bits, tether)
    MAY(int64, buffer)  /* 0, or the tether's buffer into which the attachments are written */
    MAY(bool, hold))

MESSAGE(cargo_reply,
    MUST(int64, position)
    MAY(cargo, cargo))

MESSAGE(checkpoint_entry,
    MUST(int64, position)
    MAY(text, tier) /* the fastest that holds it: "device", "host", "disk" or "store" */
    MAY(bool, saved)
    MAY(bool, declared)
    MAY(bool, has_tokens)
    MAY(int64, attachment_bytes)
    MAY(int64, page_bytes))

MESSAGE(checkpoints_reply,
    MUST_LIST(checkpoint_entry, checkpoints)) /* by position */

MESSAGE(fork_request,
    MUST(claim, sequence)
    MAY(bits, tether)
    MUST(text, id)    /* of the branch, which must not exist */
    MAY(optional, at) /* the position of one of the sequence's checkpoints */
    MAY(bool, temporary))

/* Goes back to the latest checkpoint at or before `position`, or else to the start. */
MESSAGE(rewind_request,
    MUST(claim, sequence) /* must have the epoch */
    MUST(int64, position))

/* Creates `id` at the longest checkpoint that `tokens` begins with. Without an id, only looks. */
MESSAGE(lookup_request,
    MUST(text, model)
    MAY(text, revision)
    MAY(bytes, tokens)
    MAY(text, salt)
    MAY(text, id)
    MAY(bits, replaces) /* the epoch of a sequence of that id, which then gives way */
    MAY(bits, tag)
    MAY(bool, temporary)
    MAY_LIST(context_range, context))

/* The reply of `fork`, `rewind`, `lookup` and `import`: where the sequence now stands. */
MESSAGE(epoch_reply,
    MAY(bits, epoch)
    MUST(int64, position)
    MAY_LIST(standing, layers)
    MAY(text, tier)) /* where a checkpoint that `lookup` found lay */

MESSAGE(pin_request,
    MUST(text, id)
    MAY(bits, epoch)
    MUST(bool, pinned))

MESSAGE(prefetch_request,
    MUST_LIST(text, ids)
    MAY(bool, wait)) /* answer once they are on the device, not at once */

/* Answers once the sequence is in `tier`, "host" or "disk", and in no faster one. */
MESSAGE(offload_request,
    MUST(text, id)
    MAY(bits, epoch)
    MUST(text, tier))

MESSAGE(export_request,
    MUST(claim, sequence)
    MAY(bits, tether)
    MAY(optional, at) /* a checkpoint's position; absent means the sequence as it is */
    MAY(bool, state_v_first)
    MAY(text, dtype)) /* absent keeps each layer's own */

MESSAGE(export_reply,
    MUST(int64, position)
    MUST(payload, file))

MESSAGE(import_request,
    MUST(text, model)
    MAY(text, revision)
    MUST(text, id)
    MUST(payload, file)
    MAY(bits, replaces)
    MAY(bits, tag))

/*
 * Whole checkpoints and their pages
 *
 * A hold keeps what it names from eviction, until it is released or its connection closes. Any
 * connection of the tenant may use it.
 */

/* Where a layer's parts lie in a slot. The offset of a part that the layer lacks means nothing. */
MESSAGE(layer_offsets,
    MUST(int64, state_offset)
    MUST(int64, window_offset)
    MUST(int64, spare_offset))

MESSAGE(layout_reply,
    MUST(int64, bytes)
    MUST_LIST(layer_offsets, layers))

MESSAGE(model_choice,
    MUST(text, model)
    MAY(text, revision))

/* Finds the longest start of `tokens` at which every one of the models has a checkpoint. */
MESSAGE(match_request,
    MUST_LIST(model_choice, models)
    MAY(bytes, tokens)
    MAY(text, salt)
    MAY_LIST(context_range, context)
    MAY(paging, paging) /* if there is one, other checkpoints do not count */
    MAY(bool, hold))

MESSAGE(match_reply,
    MUST(int64, position) /* 0 for a miss */
    MAY(text, tier)       /* the slowest that any part must come from */
    MAY(paging, paging)   /* of the first model's checkpoint */
    MAY(bits, hold))

/* Begins to store a checkpoint, or only its pages. */
MESSAGE(offer_request,
    MUST(text, model)
    MAY(text, revision)
    MUST(bytes, tokens)
    MAY(text, salt)
    MAY_LIST(context_range, context)
    MAY(paging, paging))

MESSAGE(offer_reply,
    MUST(bits, hold)
    MUST(int64, present) /* that many pages, from the first on, need not be sent */
    MAY(bool, stored))   /* a `put` would add nothing but its durability */

/* The request of `get_part` and of `put_part`: the slot if `state` is set, and then pages. */
MESSAGE(part_request,
    MUST(bits, hold)
    MAY(int32, rank) /* the model's place in the list of a `match` */
    MAY(bool, state)
    MAY(int64, first)
    MAY(int64, count)
    MAY(bits, tether)
    MAY(shared_place, place)
    MAY(ready_signal, ready)
    MAY(payload, payload) /* of a `put_part` without a place */
    MAY(bool, borrow))    /* of a `get_part`, by a caller that has mapped the host tier */

/* Where a slot or a page lies in the host tier. */
MESSAGE(loan,
    MUST(int64, offset)
    MUST(int64, bytes))

MESSAGE(part_reply,
    MAY(payload, payload)
    MAY_LIST(loan, loans)) /* if there are any, nothing was copied */

MESSAGE(map_host_request,
    MUST(bits, tether))

/* Makes an offer whose parts have all been put a shared checkpoint. */
MESSAGE(put_request,
    MUST(bits, hold)
    MAY(text, durability) /* "memory" or "disk"; if absent, the disk follows in the background */
    MAY(bool, publish))

MESSAGE(release_request,
    MUST(bits, hold)
    MAY(bool, borrowed)) /* refuse with `stale`, and keep the hold, if a loan may have moved */

/* Drafts */

/* Keeps the first `tokens` of every layer's draft. The claim must have its epoch and changes. */
MESSAGE(commit_entry,
    MUST(claim, sequence)
    MUST(int32, tokens))

/* Its reply has no outputs, and one result for each entry, with a standing for each layer. */
MESSAGE(commit_request,
    MUST_LIST(commit_entry, commits))

/* Counters and metrics */

MESSAGE(stats_reply,
    MUST_MAP(int64, counters))

MESSAGE(metrics_reply,
    MUST_MAP(number, samples))
