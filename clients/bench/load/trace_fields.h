/* What a trace's columns are called, and how their values are written. */
#ifndef CLIENTS_BENCH_LOAD_TRACE_FIELDS_H
#define CLIENTS_BENCH_LOAD_TRACE_FIELDS_H

#include "protocol/error.h"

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

/* A date with a time, as in 2023-11-16 18:15:46.68 or ISO 8601, or a time of day alone. */
bool trace_parse_moment(const char *text, double *seconds);

#endif
