/*
 * Results and errors. On a terminal they are aligned, with headings and readable sizes; in a pipe
 * they are lines of tab-separated values. Either way, text that could break a line or steer a
 * terminal is escaped.
 */
#ifndef CLIENTS_CLI_PRINT_H
#define CLIENTS_CLI_PRINT_H

#include "protocol/base/error.h"

#include <jansson.h>
#include <stdbool.h>

/* `result` is an object, or an array of objects that have the same keys. */
void print_result(json_t *result, bool json);

/* To standard error; with `json`, to standard output as well. */
void print_error(const struct error *error, bool json);

/* To standard output. */
void print_line(const char *text);

/* To standard error. */
void print_note(const char *text);

/* A JSON string of any bytes: text that is not UTF-8, as a path may be, comes out escaped. */
json_t *print_string(const char *text);

#endif
