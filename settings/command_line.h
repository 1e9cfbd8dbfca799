/*
 * The flag parser of recurd, recurd-cli and recurd-bench. Parsing, the checks on values, "did you
 * mean" and --help all follow from tables of struct flag.
 *
 * A flag is "--name value" or "--name=value", in either letter case and with "_" for "-". "-h" is
 * "--help", and "--" ends the flags. Most programs need only command_line_parse(); one that has
 * operands, or that tracks where each value came from, loops over command_line_next().
 *
 * An unknown name, a missing value or a bad one is RECURD_INVALID, with a message that names it.
 */
#ifndef SETTINGS_COMMAND_LINE_H
#define SETTINGS_COMMAND_LINE_H

#include "settings/flag.h"
#include "settings/spelling.h"

/* A table, and the struct that its rows fill. A list of groups ends with one of zeros. */
struct flag_group {
    const struct flag *flags;
    void *target;
};

/* Sets the defaults, and then each flag among `words`, which end with NULL. Refuses operands. */
recurd_status command_line_parse(const struct flag_group *groups, char *const *words,
                                 struct error *error);

/* Lists the flags, with their headings and defaults. The groups' targets are not used. */
void command_line_print_help(const struct flag_group *groups, FILE *out);

recurd_status command_line_set_defaults(const struct flag_group *groups, struct error *error);

/* The caller sets the first three fields, and may change the groups between two words. */
struct command_line {
    const struct flag_group *groups;
    char *const *words; /* those not read yet, up to a NULL */
    bool has_operands;  /* otherwise operands are refused, and "--switch no" is one flag */
    bool flags_ended;

    const struct flag *flag; /* the flag just read; NULL for an operand */
    void *target;            /* of that flag's group */
    const char *value;       /* "yes" or "no" for a bare switch; NULL after the last word */
};

/* Reads one flag with its value, or one operand. It writes no field: flag_set() does that. */
recurd_status command_line_next(struct command_line *line, struct error *error);

/* Returns NULL, with the nearest name in `guess`, if no row has its name. `target` may be NULL. */
const struct flag *command_line_find(const struct flag_group *groups, struct spelling_guess *guess,
                                     void **target);

/* The error for a name that was not found. `dashes` is "--", or "" for a name in a file. */
recurd_status command_line_refuse(const char *dashes, const struct spelling_guess *guess,
                                  struct error *error);

#endif
