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

/*
 * For a command that goes on past a failure, like rm(1). The last failure stays in `kept`, which
 * starts as RECURD_OK and becomes the command's error. Each earlier one is printed.
 */
void print_keep_failure(struct error *kept, const struct error *failure);

/* To standard output. */
void print_line(const char *text);

/* To standard error. */
void print_note(const char *text);

/* Returns zeros, or prints an error and exits. main.c gives it to Jansson too. */
void *print_allocate(size_t bytes);

/* A JSON string of any bytes: text that is not UTF-8, as a path may be, comes out escaped. */
json_t *print_string(const char *text);

#endif
