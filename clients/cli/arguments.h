/*
 * The command line: the table of commands and their flags. The flags that every command has may
 * stand before the command too. Any mistake is RECURD_INVALID.
 */
#ifndef CLIENTS_CLI_ARGUMENTS_H
#define CLIENTS_CLI_ARGUMENTS_H

#include "clients/cli/command.h"

/* Sets the command, if one is named, and its arguments. Free them after a failure too. */
recurd_status arguments_parse(int argc, char **argv, struct invocation *invocation,
                              struct error *error);
void arguments_free(struct arguments *args);

/* Describes one command, or lists them all if it is NULL. */
void arguments_help(const struct cli_command *command);

#endif
