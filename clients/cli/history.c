/* The commands on a sequence's past: save, fork, rewind and history. */
#include "clients/cli/arguments.h"
#include "clients/cli/handle.h"
#include "clients/cli/print.h"

static json_t *describe(const recurd_sequence *sequence, json_int_t position)
{
    return json_pack("{s:o, s:I}", "id", print_string(recurd_sequence_id(sequence)), "position",
                     position);
}

static recurd_status save_one(struct invocation *invocation, const char *id,
                              const recurd_checkpoint_options *options, struct error *error)
{
    recurd_sequence *sequence = NULL;
    int64_t position = 0;
    if (handle_open(invocation, id, &sequence, error))
        return error->status;
    const recurd_status status = command_check(recurd_save(sequence, options, &position), error);
    if (status == RECURD_OK)
        json_array_append_new(invocation->result, describe(sequence, position));
    recurd_sequence_release(sequence);
    return status;
}

/* It goes on past a failure. The last one is its result; earlier ones are printed. */
static recurd_status save(struct invocation *invocation, struct error *error)
{
    int64_t at = -1;
    if (arguments_count(arguments_value(invocation, "at"), "--at", &at, error))
        return error->status;
    const recurd_checkpoint_options options =
        RECURD_INIT(recurd_checkpoint_options, .at = at < 0 ? NULL : &at,
                    .durability = arguments_value(invocation, "durability"),
                    .publish = arguments_switch(invocation, "publish"));
    recurd_status failure = RECURD_OK;
    invocation->result = json_array();
    const char *id;
    for (size_t i = 0; (id = arguments_operand(invocation, i)); i++) {
        struct error own;
        if (save_one(invocation, id, &options, &own) == RECURD_OK)
            continue;
        if (failure)
            print_error(error, false);
        *error = own;
        failure = own.status;
    }
    return failure;
}

static recurd_status fork_sequence(struct invocation *invocation, struct error *error)
{
    int64_t at = -1;
    recurd_sequence *sequence = NULL;
    recurd_sequence *branch = NULL;
    if (arguments_count(arguments_value(invocation, "at"), "--at", &at, error) ||
        handle_open(invocation, arguments_operand(invocation, 0), &sequence, error))
        return error->status;
    const recurd_fork_options options = RECURD_INIT(recurd_fork_options, .at = at < 0 ? NULL : &at);
    const recurd_status status = command_check(
        recurd_fork(sequence, arguments_operand(invocation, 1), &options, &branch), error);
    if (status == RECURD_OK)
        invocation->result = describe(branch, handle_position(branch));
    recurd_sequence_release(branch);
    recurd_sequence_release(sequence);
    return status;
}

static recurd_status rewind_sequence(struct invocation *invocation, struct error *error)
{
    int64_t position = 0;
    recurd_sequence *sequence = NULL;
    if (arguments_count(arguments_operand(invocation, 1), "the position", &position, error) ||
        handle_open(invocation, arguments_operand(invocation, 0), &sequence, error))
        return error->status;
    const recurd_status status = command_check(recurd_rewind(sequence, position, &position), error);
    if (status == RECURD_OK)
        invocation->result = describe(sequence, position);
    recurd_sequence_release(sequence);
    return status;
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

static recurd_status list_checkpoints(struct invocation *invocation, struct error *error)
{
    recurd_sequence *sequence = NULL;
    if (handle_open(invocation, arguments_operand(invocation, 0), &sequence, error))
        return error->status;
    invocation->result = json_array();
    const recurd_status status =
        command_check(recurd_list_checkpoints(sequence, add_checkpoint, invocation->result), error);
    recurd_sequence_release(sequence);
    return status;
}

const struct command command_save = {
    .name = "save",
    .operands = "ID...",
    .summary = "Make checkpoints that survive a kill or a power cut",
    .flags =
        (const struct flag[]){
            {"at", "POSITION", .help = "save the checkpoint there, not the sequence as it is"},
            {"durability", "LEVEL", .help = "disk (the default) or store"},
            {"publish", NULL, .help = "offer it to other daemons as a prefix; it needs token ids"},
            HANDLE_MODEL_FLAG,
            {0}},
    .run = save,
};

const struct command command_fork = {
    .name = "fork",
    .operands = "ID NEW_ID",
    .least_operands = 2,
    .most_operands = 2,
    .summary = "Make a branch of a sequence",
    .flags = (const struct flag[]){{"at", "POSITION", .help = "branch from the checkpoint there"},
                                   HANDLE_MODEL_FLAG,
                                   {0}},
    .run = fork_sequence,
};

const struct command command_rewind = {
    .name = "rewind",
    .operands = "ID POSITION",
    .least_operands = 2,
    .most_operands = 2,
    .summary = "Go back to the latest checkpoint at or before a position, or else to 0",
    .flags = (const struct flag[]){HANDLE_MODEL_FLAG, {0}},
    .run = rewind_sequence,
};

const struct command command_history = {
    .name = "history",
    .operands = "ID",
    .most_operands = 1,
    .summary = "List a sequence's checkpoints",
    .flags = (const struct flag[]){HANDLE_MODEL_FLAG, {0}},
    .run = list_checkpoints,
};
