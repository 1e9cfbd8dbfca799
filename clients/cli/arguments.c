#include "clients/cli/arguments.h"

#include "clients/cli/print.h"
#include "protocol/base/dtype.h"
#include "protocol/base/limits.h"
#include "protocol/ops/op.h"
#include "settings/command_line.h"

#include <assert.h>
#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define FIELD(name) FLAG_FIELD(struct arguments, name)
#define DAY_MS 8.64e7

enum {
    MAX_OP_FLAGS = 128
};

/* Each list has room for every word of the command line. */
static recurd_status add_word(const char *text, void *field, struct error *error)
{
    (void)error;
    struct words *words = field;
    words->items[words->count++] = text;
    return RECURD_OK;
}

static recurd_status read_state_type(const char *text, void *field, struct error *error)
{
    if (!dtype_parse(text, field) || *(recurd_dtype *)field == RECURD_F16)
        return error_set(error, RECURD_INVALID, "\"%.64s\" is not fp32 or bf16", text);
    return RECURD_OK;
}

/* clang-format off */
#define TEXT(name, placeholder, field, text) {name, placeholder, FLAG_TEXT, FIELD(field), .help = (text)}
#define SWITCH(name, field, text) {name, NULL, FLAG_SWITCH, FIELD(field), .help = (text)}
#define LIST(name, placeholder, field, text) \
    {name, placeholder, FLAG_CUSTOM, FIELD(field), .help = (text), .read = add_word}
#define AT(text) {"at", "POSITION", FLAG_COUNT, FIELD(at), NULL, 0, COMMAND_MAX_COUNT, text}
#define ITS_MODEL TEXT("model", "NAME", model, "its model, which saves a search among many")
#define OF_MODEL TEXT("model", "NAME", model, "only those of this model")
#define WITH_SALT TEXT("salt", "TEXT", salt, "only those stored under this salt")
#define WITH_ID_PREFIX TEXT("id-prefix", "TEXT", id_prefix, "only sequences whose id begins so")
#define BARE SWITCH("bare", bare, "leave out the convolution and the spare bytes")
#define STATE_TYPE {"state-type", "TYPE", FLAG_CUSTOM, FIELD(state_type), "fp32", \
                    .help = "fp32 or bf16, for a new model", .read = read_state_type}
#define FLAGS(...) (const struct flag[]){__VA_ARGS__, {0}}
/* clang-format on */

static const struct flag global_flags[] = {
    {"url", "URL", FLAG_TEXT, FIELD(url), .heading = "Flags of every command",
     .help = "the daemon's address (default RECURD_URL, or the daemon's default)"},
    TEXT("token-file", "FILE", connect.token_file,
         "holds the token (default RECURD_TOKEN or RECURD_TOKEN_FILE)"),
    TEXT("tls-ca", "FILE", connect.tls_ca,
         "the authorities that tls:// trusts (default RECURD_TLS_CA)"),
    SWITCH("json", json, "print the result, or the error, as JSON"),
    {"timeout", "SECONDS", FLAG_MILLISECONDS, FIELD(connect.timeout_ms), "30", 1e-3, 3650 * DAY_MS,
     "how long to wait for each reply"},
    {"help", NULL, FLAG_ACTION, FIELD(help), .help = "describe the program, or a command"},
    {"version", NULL, FLAG_ACTION, FIELD(version), .help = "print the version"},
    {0},
};

static const struct flag advance_flags[] = {
    TEXT("input", "FILE", input, "a safetensors file of inputs, or - for standard input"),
    TEXT("output", "FILE", output, "where to write o and final_state"),
    LIST("sequence", "ID", sequences,
         "advance this sequence and keep it; once for each in the file"),
    SWITCH("restart", restart, "first set it back to position 0 and initial_state, or zero"),
    TEXT("model", "NAME", model, "the model of a new sequence (default: the file's shape)"),
    {"layer", "N", FLAG_COUNT, FIELD(layer), NULL, 0, LIMIT_LAYERS - 1,
     "which layer, if the model has several"},
    TEXT("op", "NAME", op, "the operator (default: op in the file's metadata)"),
    STATE_TYPE,
    TEXT("kernel", "NAME", kernel, "force a kernel, such as cpu, recurrent or hopper"),
    TEXT("context-parallel", "WHEN", context_parallel, "auto, on or off"),
    {0},
};

static const struct cli_command commands[] = {
    {"ping", command_ping, "Check that the daemon answers"},
    {"info", command_info, "Show the daemon's device, memory and counters"},
    {"ls", command_ls, "List the sequences", FLAGS(OF_MODEL, WITH_SALT, WITH_ID_PREFIX)},
    {"models", command_models, "List the models that are defined"},
    {"prefixes", command_prefixes, "List the shared prefixes", FLAGS(OF_MODEL, WITH_SALT)},
    {"rm", command_rm, "Delete sequences",
     FLAGS(SWITCH("force", force, "pass over ids that do not exist")), "ID...", 1, SIZE_MAX},
    {"erase", command_erase,
     "Delete all sequences and shared prefixes that match, in the store too",
     FLAGS(OF_MODEL, WITH_SALT, WITH_ID_PREFIX)},
    {"backup", command_backup, "Save every sequence, and copy the state directory to a new folder",
     NULL, "DIR", 1, 1},
    {"advance", command_advance,
     "Run the tokens of a safetensors file, and write the outputs and the state", advance_flags},
    {"presets", command_presets, "List the known models, or show the layers of a config.json",
     FLAGS(LIST("from", "SOURCE", sources, "a known model, a config.json or its folder"), BARE,
           STATE_TYPE),
     .offline = true},
    {"define", command_define, "Define a model from a known one, or from a config.json",
     FLAGS(LIST("from", "SOURCE", sources,
                "a known model, a config.json or its folder (default NAME); several add up"),
           TEXT("revision", "TEXT", revision, "tells one set of weights from another"),
           SWITCH("deterministic", deterministic, "make results bit-equal whatever the batch"),
           BARE, STATE_TYPE),
     "NAME", 1, 1},
    {"undefine", command_undefine, "Forget a model that has no sequences", NULL, "NAME", 1, 1},
    {"save", command_save, "Make checkpoints that survive a kill or a power cut",
     FLAGS(AT("save the checkpoint there, not the sequence as it is"),
           TEXT("durability", "LEVEL", durability, "disk (the default) or store"),
           SWITCH("share", share, "keep it as a prefix when the sequence is deleted"),
           SWITCH("publish", publish, "offer it to other daemons as a prefix; it needs token ids"),
           ITS_MODEL),
     "ID...", 1, SIZE_MAX},
    {"history", command_history, "List a sequence's checkpoints", FLAGS(ITS_MODEL), "ID", 1, 1},
    {"rewind", command_rewind,
     "Go back to the latest checkpoint at or before a position, or with 0 to the start",
     FLAGS(ITS_MODEL), "ID POSITION", 2, 2},
    {"fork", command_fork, "Make a branch of a sequence",
     FLAGS(AT("branch from the checkpoint there"), ITS_MODEL), "ID NEW_ID", 2, 2},
    {"export", command_export, "Write a sequence to a safetensors file",
     FLAGS(AT("the checkpoint there, not the sequence as it is"),
           SWITCH("state-v-first", state_v_first, "states as [heads, V, K], not [heads, K, V]"),
           TEXT("dtype", "TYPE", dtype, "fp32, fp16 or bf16 (default: as they are, bit for bit)"),
           ITS_MODEL),
     "ID FILE", 2, 2},
    {"import", command_import,
     "Create a sequence from such a file, by default under the id that it had",
     FLAGS(SWITCH("replace", replace, "replace a sequence that has that id"),
           TEXT("model", "NAME", model, "refuse a file of any other model")),
     "FILE [ID]", 1, 2},
    {"check", command_check_files, "Check state files, or all in a state directory, with no daemon",
     NULL, "PATH...", 1, SIZE_MAX, .offline = true},
    {"stats", command_stats, "Show what each tier holds, and the cache's counters"},
    {"top", command_top, "Watch rates, latencies, batches and tiers",
     FLAGS({"interval", "SECONDS", FLAG_MILLISECONDS, FIELD(interval_ms), "1", 10, DAY_MS,
            "between two screens"},
           {"count", "N", FLAG_COUNT, FIELD(count), NULL, 0, COMMAND_MAX_COUNT,
            "screens, or 0 for no end (default 0 on a terminal, else 1)"})},
    {"metrics", command_metrics, "Show every metric, as /metrics does"},
    {"doctor", command_doctor,
     "Check the socket, driver, MPS, disk and limits, and name the remedies", .offline = true},
    {0},
};

/* The operators' options as flags of `advance`. They have no field: see set_op_option(). */
static const struct flag *op_flags(void)
{
    static struct flag flags[MAX_OP_FLAGS] = {
        {"state_v_first", NULL, FLAG_SWITCH, .help = "states are [heads, V, K], not [heads, K, V]",
         .heading = "Options that override the file's (--no-NAME clears a switch)"}};
    struct flag *flag = &flags[1];
    for (int kind = 0; kind < OP_KIND_COUNT; kind++) {
        const struct op_descriptor *op = op_describe((enum op_kind)kind);
        for (size_t i = 0; i < op->option_count; i++) {
            const bool is_switch = op->options[i].type == OP_OPTION_FLAG;
            assert(flag + 1 < flags + MAX_OP_FLAGS);
            *flag++ = (struct flag){op->options[i].name,
                                    is_switch ? NULL : "NUMBER",
                                    is_switch ? FLAG_SWITCH : FLAG_NUMBER,
                                    0,
                                    sizeof(double),
                                    .least = -INFINITY,
                                    .most = INFINITY,
                                    .heading = i == 0 ? op->name : NULL};
        }
    }
    return flags;
}

/* JSON has no infinity, but the largest double means the same to an operator. */
static recurd_status set_op_option(const struct command_line *line, json_t *options,
                                   struct error *error)
{
    bool on = false;
    double number = 0;
    if (flag_set(line->flag, line->value, line->flag->placeholder ? (void *)&number : &on, error))
        return error->status;
    json_object_set_new(options, line->flag->name,
                        json_real(on ? 1 : fmax(-DBL_MAX, fmin(number, DBL_MAX))));
    return RECURD_OK;
}

/* Lists a command's own flags, and then those of every command. */
static void list_flags(const struct cli_command *command, struct arguments *args,
                       struct flag_group groups[4])
{
    if (command && command->flags)
        *groups++ = (struct flag_group){command->flags, args};
    if (command && command->flags == advance_flags)
        *groups++ = (struct flag_group){op_flags(), NULL};
    *groups = (struct flag_group){global_flags, args};
}

static recurd_status choose_command(const char *word, struct invocation *invocation,
                                    struct error *error)
{
    for (const struct cli_command *command = commands; command->name; command++) {
        if (strcmp(word, command->name) == 0) {
            invocation->command = command;
            return command_line_set_defaults(
                (struct flag_group[]){{command->flags, &invocation->args}, {0}}, error);
        }
    }
    error_set(error, RECURD_INVALID, "there is no command \"%.64s\"", word);
    for (size_t i = 0; commands[i].name; i++)
        error_offer(error, i, commands[i].name);
    return RECURD_INVALID;
}

static recurd_status take(const struct command_line *line, struct invocation *invocation,
                          struct error *error)
{
    struct arguments *args = &invocation->args;
    if (line->flag && (line->target ? flag_set(line->flag, line->value, args, error)
                                    : set_op_option(line, args->op_options, error)))
        return error_wrap(error, "--%s", line->flag->name);
    if (line->flag || !line->value)
        return RECURD_OK;
    if (invocation->command)
        return add_word(line->value, &args->operands, error);
    if (strcmp(line->value, "help") != 0)
        return choose_command(line->value, invocation, error);
    args->help = true;
    return RECURD_OK;
}

static recurd_status check_complete(const struct cli_command *command, const struct arguments *args,
                                    struct error *error)
{
    if (!command)
        return error_set(error, RECURD_INVALID, "no command was given");
    if (args->operands.count < command->least_operands)
        return error_set(error, RECURD_INVALID, "%s needs %s", command->name, command->operands);
    if (args->operands.count > command->most_operands)
        return error_set(error, RECURD_INVALID, "%s takes %s, but got \"%.64s\" too", command->name,
                         command->operands, args->operands.items[command->most_operands]);
    if (command->flags == advance_flags && !(args->input && args->output))
        return error_set(error, RECURD_INVALID, "advance needs --%s FILE",
                         args->input ? "output" : "input");
    return RECURD_OK;
}

recurd_status arguments_parse(int argc, char **argv, struct invocation *invocation,
                              struct error *error)
{
    struct arguments *args = &invocation->args;
    const size_t room = (size_t)argc + 1;
    const char **lists = (const char **)print_allocate(3 * room * sizeof *lists);
    *args = (struct arguments){.connect.size = sizeof args->connect,
                               .operands = {lists},
                               .sequences = {lists + room},
                               .sources = {lists + 2 * room},
                               .op_options = json_object()};
    args->at = args->layer = args->count = -1;

    struct flag_group groups[4] = {{global_flags, args}};
    if (command_line_set_defaults(groups, error))
        return error->status;
    for (struct command_line line = {groups, argv + (argc > 0)}; *line.words;) {
        line.has_operands = !invocation->command || invocation->command->operands;
        list_flags(invocation->command, args, groups);
        if (command_line_next(&line, error) || take(&line, invocation, error))
            return error->status;
    }
    if (args->connect.timeout_ms > INT32_MAX)
        args->connect.timeout_ms = INT32_MAX;
    return args->help || args->version ? RECURD_OK
                                       : check_complete(invocation->command, args, error);
}

void arguments_free(struct arguments *args)
{
    free((void *)args->operands.items);
    json_decref(args->op_options);
}

void arguments_help(const struct cli_command *command)
{
    if (command) {
        printf("Usage: recurd-cli %s [FLAGS]%s%s\n%s.\n%s", command->name,
               command->operands ? " " : "", command->operands ? command->operands : "",
               command->summary, command->flags ? "\nFlags:\n" : "");
    } else {
        puts("Usage: recurd-cli [FLAGS] COMMAND\n\nCommands:");
        for (const struct cli_command *each = commands; each->name; each++)
            printf("  %-10s%s\n", each->name, each->summary);
    }
    struct flag_group groups[4] = {0};
    list_flags(command, NULL, groups);
    command_line_print_help(groups, stdout);
}
