/*
 * What a command of recurd-cli is given, and what it leaves behind.
 *
 * main.c parses the command line by the table in arguments.c, connects, runs one command, and then
 * prints its result or its error. A wrong command line exits with 2, and any other failure with 1.
 */
#ifndef CLIENTS_CLI_COMMAND_H
#define CLIENTS_CLI_COMMAND_H

#include "settings/flag.h"

#include <jansson.h>
#include <recurd/recurd.h>

#define COMMAND_MAX_COUNT 0x1p53 /* the parser counts in doubles */

/* The operands, or the values of a flag that may be repeated. The word after the last is NULL. */
struct words {
    const char **items;
    size_t count;
};

/* The values of all commands' flags. Where a flag is absent, a text is NULL and a number -1. */
struct arguments {
    const char *url;
    recurd_connect_options connect;
    bool json, help, version;

    struct words operands, sequences, sources;
    const char *model, *revision, *durability, *dtype, *salt, *id_prefix;
    const char *input, *output, *op, *kernel, *context_parallel;
    int64_t at, layer, count, interval_ms;
    recurd_dtype state_type;
    bool force, bare, deterministic, publish, share, replace, restart, state_v_first;
    json_t *op_options; /* numbers, by the option's name */
};

/* main.c releases whatever a command leaves here. */
struct invocation {
    const struct cli_command *command;
    struct arguments args;
    recurd_client *client;
    recurd_model *model;
    recurd_sequence *sequence;
    json_t *result; /* an object is printed as fields, an array as a table, NULL not at all */
    bool failed;    /* set by a command whose result tells of a failure */
};

/* `error` starts as RECURD_OK. */
typedef recurd_status command_fn(struct invocation *invocation, struct error *error);

struct cli_command {
    const char *name;
    command_fn *run;
    const char *summary;
    const struct flag *flags;
    const char *operands; /* as the help shows them; NULL if it takes none */
    size_t least_operands;
    size_t most_operands;
    bool offline; /* it needs no daemon, and gets no client */
};

command_fn command_ping, command_info, command_stats;            /* inspect.c */
command_fn command_ls, command_models, command_prefixes;         /* manage.c */
command_fn command_erase, command_backup;                        /* manage.c */
command_fn command_rm, command_save, command_history;            /* sequences.c */
command_fn command_rewind, command_fork;                         /* sequences.c */
command_fn command_presets, command_define, command_undefine;    /* models.c */
command_fn command_export, command_import;                       /* transfer.c */
command_fn command_top, command_metrics;                         /* top.c */
command_fn command_advance, command_check_files, command_doctor; /* a file each */

/* Sets the model to the one that --model names, or else that of the sequence `id`, or else NULL. */
recurd_status command_find_model(struct invocation *invocation, const char *id,
                                 struct error *error);

/* Sets the model and the sequence to those of an existing `id`. */
recurd_status command_open(struct invocation *invocation, const char *id, struct error *error);

/* Passes on a status of librecurd's, with its message. */
static inline recurd_status command_check(recurd_status status, struct error *error)
{
    return status ? error_set(error, status, "%s", recurd_last_error()) : RECURD_OK;
}

#endif
