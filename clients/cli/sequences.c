/* The commands on sequences: rm, save, history, rewind and fork. */
#include "clients/cli/command.h"
#include "clients/cli/print.h"

#include <inttypes.h>

recurd_status command_rm(struct invocation *invocation, struct error *error)
{
    invocation->result = json_array();
    for (const char **id = invocation->args.operands.items; *id; id++) {
        struct error own;
        if (!command_check(recurd_delete(invocation->client, *id), &own))
            json_array_append_new(invocation->result,
                                  json_pack("{s:o}", "deleted", print_string(*id)));
        else if (own.status != RECURD_NOT_FOUND || !invocation->args.force)
            print_keep_failure(error, &own);
    }
    return error->status;
}

static json_t *describe(const char *id, json_int_t position)
{
    return json_pack("{s:o, s:I}", "id", print_string(id), "position", position);
}

recurd_status command_save(struct invocation *invocation, struct error *error)
{
    const struct arguments *args = &invocation->args;
    const recurd_checkpoint_options options =
        RECURD_INIT(recurd_checkpoint_options, .at = args->at < 0 ? NULL : &args->at,
                    .durability = args->durability, .publish = args->publish, .share = args->share);
    invocation->result = json_array();
    for (const char **id = args->operands.items; *id; id++) {
        struct error own;
        int64_t position = 0;
        if (command_open(invocation, *id, &own) ||
            command_check(recurd_save(invocation->sequence, &options, &position), &own))
            print_keep_failure(error, &own);
        else
            json_array_append_new(invocation->result, describe(*id, position));
    }
    return error->status;
}

static bool add_checkpoint(void *rows, const recurd_checkpoint_info *info)
{
    json_array_append_new(
        rows, json_pack("{s:I, s:o, s:b, s:b, s:b, s:I}", "position", (json_int_t)info->position,
                        "tier", print_string(info->tier), "saved", info->saved, "declared",
                        info->declared, "has_tokens", info->has_tokens, "attachment_bytes",
                        (json_int_t)info->attachment_bytes));
    return true;
}

recurd_status command_history(struct invocation *invocation, struct error *error)
{
    if (command_open(invocation, invocation->args.operands.items[0], error))
        return error->status;
    invocation->result = json_array();
    return command_check(
        recurd_list_checkpoints(invocation->sequence, add_checkpoint, invocation->result), error);
}

static bool note_earliest(void *earliest, const recurd_checkpoint_info *info)
{
    if (!info->declared)
        *(int64_t *)earliest = info->position;
    return info->declared;
}

/* Without a checkpoint to go to, the daemon would empty the sequence. Only position 0 asks that. */
recurd_status command_rewind(struct invocation *invocation, struct error *error)
{
    static const struct flag operand = {
        .kind = FLAG_COUNT, .bytes = sizeof(int64_t), .most = COMMAND_MAX_COUNT};
    const char *id = invocation->args.operands.items[0];
    int64_t position = 0;
    int64_t earliest = INT64_MAX;
    if (flag_set(&operand, invocation->args.operands.items[1], &position, error))
        return error_wrap(error, "the position");
    if (command_open(invocation, id, error) ||
        command_check(recurd_list_checkpoints(invocation->sequence, note_earliest, &earliest),
                      error))
        return error->status;
    if (position > 0 && position < earliest)
        return error_set(error, RECURD_NOT_FOUND,
                         "\"%.128s\" has no checkpoint at or before %" PRId64 ", and is unchanged; "
                         "history lists its checkpoints, and a rewind to 0 discards all its tokens",
                         id, position);
    if (command_check(recurd_rewind(invocation->sequence, position, &position), error))
        return error->status;
    invocation->result = describe(id, position);
    return RECURD_OK;
}

recurd_status command_fork(struct invocation *invocation, struct error *error)
{
    const struct arguments *args = &invocation->args;
    const recurd_fork_options options =
        RECURD_INIT(recurd_fork_options, .at = args->at < 0 ? NULL : &args->at);
    recurd_sequence *branch = NULL;
    if (command_open(invocation, args->operands.items[0], error) ||
        command_check(recurd_fork(invocation->sequence, args->operands.items[1], &options, &branch),
                      error))
        return error->status;
    int64_t least = INT64_MAX; /* the position of the layer that is furthest behind */
    for (size_t layer = 0; recurd_position(branch, layer) >= 0; layer++)
        least = recurd_position(branch, layer) < least ? recurd_position(branch, layer) : least;
    invocation->result = describe(args->operands.items[1], least);
    recurd_sequence_release(branch);
    return RECURD_OK;
}
