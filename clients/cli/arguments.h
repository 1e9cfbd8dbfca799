/* The command line. Global flags may stand before or after the command, and "--" ends all flags. */
#ifndef CLIENTS_CLI_ARGUMENTS_H
#define CLIENTS_CLI_ARGUMENTS_H

#include "clients/cli/command.h"

/* Sets the command, if one is named, and the arguments, which are the caller's to free(). */
recurd_status arguments_parse(int argc, char **argv, struct invocation *invocation,
                              struct error *error);

/* The last value given for a flag, or NULL. */
const char *arguments_value(const struct invocation *invocation, const char *name);
bool arguments_switch(const struct invocation *invocation, const char *name);

/* NULL past the last. */
const char *arguments_operand(const struct invocation *invocation, size_t index);

/* Reads a whole number of 0 or more. Leaves `*count` alone if `text` is NULL. */
recurd_status arguments_count(const char *text, const char *subject, int64_t *count,
                              struct error *error);

/* Leaves `*number` alone if the flag is absent. A switch counts as 0 or 1. */
recurd_status arguments_number(const struct invocation *invocation, const char *name,
                               double *number, struct error *error);

/* Describes one command, or lists them all if it is NULL. */
void arguments_help(const struct command *command);

#endif
