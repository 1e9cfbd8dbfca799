/*
 * The times of a trace: dates, times of day, or numbers in some unit.
 *
 * The unit of a number comes from the user, or else from the trace's header. Failing both it is
 * seconds, or whatever smaller unit makes the number a recent date since 1970. Where that leaves a
 * doubt, reading fails and asks for --time-unit.
 */
#ifndef CLIENTS_BENCH_LOAD_TRACE_TIME_H
#define CLIENTS_BENCH_LOAD_TRACE_TIME_H

#include "clients/bench/harness/csv.h"

/* The seconds in "ms", "min" and the like; 0 if the word is no unit. */
double trace_unit_s(const char *unit);

/* Reads the times of one trace. It starts as all zero, but for the units that are known. */
struct trace_clock {
    double user_unit_s;
    double header_unit_s;
    bool needs_unit; /* the header suggests that a number is not seconds, but not what it is */

    size_t count; /* of numbers without a known unit, which lie between the next two */
    double least;
    double most;
    const char *slashed_form; /* of dates like 13/02/2024, once their order is known */
};

recurd_status trace_clock_read(struct trace_clock *clock, struct csv_row *row, const char *text,
                               double *seconds, struct error *error);

/* Call this after the last time. It fails if the numbers together could mean something else. */
recurd_status trace_clock_check(const struct trace_clock *clock, struct error *error);

#endif
