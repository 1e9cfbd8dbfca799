/*
 * One line of a file of names and values. People bring the habits of INI, TOML, YAML, shell and
 * Valkey files, so "name = value", "name: value" and "name value" all work, with or without quotes.
 */
#ifndef SERVER_CONFIG_CONFIG_LINE_H
#define SERVER_CONFIG_CONFIG_LINE_H

#include "protocol/base/error.h"

struct config_line {
    char *name;  /* NULL for a line that says nothing */
    char *value; /* NULL if the name stands alone */
};

/* Cuts up a trimmed line. The message never repeats it, since it may hold a secret. */
recurd_status config_line_parse(char *text, struct config_line *line, struct error *error);

#endif
