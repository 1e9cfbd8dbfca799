/* A report in words and tables, for the terminal and the page alike. */
#ifndef CLIENTS_BENCH_LOAD_TABLES_H
#define CLIENTS_BENCH_LOAD_TABLES_H

#include <jansson.h>

struct tables_text {
    char text[32];
};

/* "640 us", "12.3 ms", "1.20 s" */
struct tables_text tables_duration(double us);

/* "0.5", "37.1", "12,345" */
struct tables_text tables_number(double number);

/* Rows of a label and its text. */
json_t *tables_summary(const json_t *report);

/* Tables: arrays of rows of strings, of which the first has the headings. */
json_t *tables_details(const json_t *report);

void tables_print(const json_t *report);

/* Rewrites the last line of standard error. `seconds` is infinite if the end is not known. */
void tables_print_progress(const char *stage, const json_t *point, double seconds);

#endif
