/*
 * The daemon's log: one line on standard error for each thing that an operator should know. Any
 * thread may write. Control characters are replaced, so a caller's text cannot forge a line.
 *
 * The daemon does not wait for a reader that has stopped: lines are dropped while a pipe, socket or
 * terminal is full, and their number is logged once it takes lines again.
 */
#ifndef SERVER_OBSERVE_LOG_H
#define SERVER_OBSERVE_LOG_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Both are in the order of their option's words. */
enum log_level {
    LOG_LEVEL_INFO,
    LOG_LEVEL_WARNING,
    LOG_LEVEL_ERROR
};

enum log_format {
    LOG_FORMAT_TEXT,
    LOG_FORMAT_JSON
};

/* Call it before any thread starts. Until then lines are text, without the time. */
void log_configure(enum log_format format, enum log_level least);

void log_line(enum log_level level, const char *format, ...) __attribute__((format(printf, 2, 3)));

struct log_field {
    const char *name;
    const char *text; /* NULL for a number */
    double number;
};

void log_fields(enum log_level level, const char *message, const struct log_field *fields,
                size_t count);

/* For a kind of line that callers can cause at will. Zero to begin with. */
struct log_throttle {
    _Atomic int64_t second;
    _Atomic int count;
};

/* True for the first few calls in each second. */
bool log_throttle_allows(struct log_throttle *throttle);

#endif
