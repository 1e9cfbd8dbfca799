/* A command of recurd-cli: its flags, from which parsing and help follow, and what it does. */
#ifndef CLIENTS_CLI_COMMAND_H
#define CLIENTS_CLI_COMMAND_H

#include "protocol/base/error.h"

#include <jansson.h>
#include <recurd/recurd.h>

/* Tables of flags end with a NULL name. */
struct flag {
    const char *name; /* a user may type '_' for '-' */
    const char
        *value; /* what help calls it; NULL for a switch, which also takes =false and --no- */
    const char *help;
    bool required;
};

/* A flag that was given, or an operand if the name is NULL. A switch is "true" or "false". */
struct argument {
    const char *name;
    const char *value;
};

struct invocation {
    const struct command *command;
    struct argument *arguments;
    size_t count;
    const recurd_connect_options *connect;
    recurd_client *client;
    bool failed;    /* set by a command whose result tells of a failure */
    json_t *result; /* an object is printed as fields, an array as a table, NULL not at all */
};

struct command {
    const char *name;
    const char *operands; /* as help shows them; NULL if it takes none, else it needs one or more */
    size_t least_operands; /* if more than one */
    size_t most_operands;  /* 0 for any number */
    const char *summary;
    const struct flag *flags;
    bool takes_op_options; /* every operator's options are flags too */
    bool offline;          /* it needs no daemon, and gets no client */
    recurd_status (*run)(struct invocation *invocation, struct error *error);
};

extern const struct command command_ping;
extern const struct command command_info;
extern const struct command command_top;
extern const struct command command_metrics;
extern const struct command command_doctor;
extern const struct command command_ls;
extern const struct command command_rm;
extern const struct command command_advance;
extern const struct command command_presets;
extern const struct command command_define;
extern const struct command command_undefine;
extern const struct command command_stats;
extern const struct command command_save;
extern const struct command command_history;
extern const struct command command_rewind;
extern const struct command command_fork;
extern const struct command command_export;
extern const struct command command_import;
extern const struct command command_check_files;

/* Passes on a status of librecurd's, with its message. */
static inline recurd_status command_check(recurd_status status, struct error *error)
{
    return status ? error_set(error, status, "%s", recurd_last_error()) : RECURD_OK;
}

#endif
