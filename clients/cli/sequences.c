/* The commands on sequences: ls, rm, save, history, rewind and fork. */
#include "clients/cli/command.h"
#include "clients/cli/print.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static bool add_sequence(void *rows, const recurd_sequence_info *info)
{
    json_array_append_new(
        rows, json_pack("{s:o, s:o, s:I, s:I, s:b, s:b, s:b, s:b, s:n, s:o, s:b, s:i, s:I, s:o}",
                        "id", print_string(info->id), "model", print_string(info->model),
                        "position", (json_int_t)info->position, "bytes", (json_int_t)info->bytes,
                        "whole", info->whole, "poisoned", info->poisoned, "leased", info->leased,
                        "lost", info->lost, "deterministic", "tier", print_string(info->tier),
                        "pinned", info->pinned, "drafted", info->drafted, "checkpoints",
                        (json_int_t)info->checkpoints, "saved",
                        info->saved < 0 ? json_null() : json_integer(info->saved)));
    return true;
}

static int by_id(const void *left, const void *right)
{
    return strcmp(json_string_value(json_object_get(*(json_t *const *)left, "id")),
                  json_string_value(json_object_get(*(json_t *const *)right, "id")));
}

static void sort_by_id(json_t *rows)
{
    const size_t count = json_array_size(rows);
    json_t **sorted = (json_t **)print_allocate((count + 1) * sizeof(json_t *));
    for (size_t i = 0; i < count; i++)
        sorted[i] = json_incref(json_array_get(rows, i));
    qsort((void *)sorted, count, sizeof(json_t *), by_id);
    for (size_t i = 0; i < count; i++)
        json_array_set_new(rows, i, sorted[i]);
    free((void *)sorted);
}

/* Asks once for each model. One that has been undefined since the listing is left as null. */
static recurd_status mark_deterministic(recurd_client *client, json_t *rows, struct error *error)
{
    json_t *known = json_object();
    recurd_status status = RECURD_OK;
    for (size_t i = 0; i < json_array_size(rows) && !status; i++) {
        json_t *row = json_array_get(rows, i);
        const char *name = json_string_value(json_object_get(row, "model"));
        json_t *answer = json_object_get(known, name);
        if (!answer) {
            recurd_model *model = NULL;
            const recurd_status found = recurd_find_model(client, name, &model);
            status = found == RECURD_NOT_FOUND ? RECURD_OK : command_check(found, error);
            answer = found ? json_null() : json_boolean(recurd_model_deterministic(model));
            json_object_set(known, name, answer);
            recurd_model_release(model);
        }
        json_object_set(row, "deterministic", answer);
    }
    json_decref(known);
    return status;
}

recurd_status command_ls(struct invocation *invocation, struct error *error)
{
    json_t *rows = invocation->result = json_array();
    if (command_check(recurd_list(invocation->client, invocation->args.model, add_sequence, rows),
                      error))
        return error->status;
    sort_by_id(rows);
    return mark_deterministic(invocation->client, rows, error);
}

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
