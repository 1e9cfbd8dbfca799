/* What a trace's columns are called, and how their values are written. */
#ifndef CLIENTS_BENCH_LOAD_TRACE_TRACE_FIELDS_H
#define CLIENTS_BENCH_LOAD_TRACE_TRACE_FIELDS_H

#include "protocol/base/error.h"

#include <stdbool.h>

enum trace_field {
    TRACE_TIME,
    TRACE_CONVERSATION,
    TRACE_INPUT,
    TRACE_OUTPUT,
    TRACE_FIELD_COUNT
};

/* A column's meaning. */
struct trace_column {
    enum trace_field field; /* TRACE_FIELD_COUNT if it has none */
    double unit_s;          /* of a time whose name gives one, else 0 */
};

/* Case, spaces and punctuation do not matter. */
struct trace_column trace_column_named(const char *name);

/* Reads the times of one trace. Set the first field, and clear the rest. */
struct trace_clock {
    double unit_s; /* that the user gives, or 0 */
    size_t count;  /* of bare numbers, which lie between the next two */
    double least;
    double most;
    char decimal_mark;  /* that some time has had beyond doubt */
    struct error doubt; /* about the first time, such as 1.250, whose mark could be for thousands */
    char doubted_mark;
};

/* A number, a date with a time, or a time of day. `unit_s` is what the column says, or 0. */
recurd_status trace_clock_read(struct trace_clock *clock, const char *text, char delimiter,
                               double unit_s, double *seconds, struct error *error);

/* After the last time: fails if they could mean something else. */
recurd_status trace_clock_check(const struct trace_clock *clock, struct error *error);

#endif
