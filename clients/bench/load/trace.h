/*
 * Recorded turns to replay, from JSON Lines, a JSON array or CSV.
 *
 * Columns are found by name, turns are sorted by time, and conversations are numbered. A value that
 * is wrong, or that could mean two things, is RECURD_INVALID with its line and a remedy.
 */
#ifndef CLIENTS_BENCH_LOAD_TRACE_H
#define CLIENTS_BENCH_LOAD_TRACE_H

#include "protocol/base/error.h"

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

enum {
    TRACE_MAX_TOKENS = 1 << 24,
    TRACE_MAX_BYTES = 1 << 30
};

struct trace_turn {
    double time_s;        /* after the first turn; 0 if the trace has no times */
    int32_t conversation; /* numbered from 0, in the order of their first turns */
    int32_t ordinal;      /* within the conversation */
    bool is_last;
    int32_t input_tokens;
    int32_t output_tokens;
};

struct trace {
    struct trace_turn *turns; /* by time, and then as written; at least one */
    size_t count;
    size_t conversations;
};

/*
 * `text` is from text_file_read(), and is overwritten. `time_unit_s` is 0 to go by the trace. After
 * a failure there is nothing to free.
 */
recurd_status trace_parse(char *text, double time_unit_s, struct trace *trace, struct error *error);
void trace_free(struct trace *trace);

/* Turns a second, on average; 0 if they all have one time. */
double trace_rate(const struct trace *trace);

/* Writes CSV that reads back the same. */
void trace_print(const struct trace *trace, FILE *to);

#endif
