/*
 * The one reporter. A subcommand puts its figures into JSON objects. With --json the whole is
 * printed at the end; otherwise lines and tables show the same objects, as text or as HTML.
 *
 * A pattern names the figures that it shows: "{turns} in {seconds:.1f} s, {step_us/p99:us}". A
 * slash leads into an object or an array. A format may follow a colon:
 *
 *   none            text; yes or no; a number like 0.5 or 12,345; an object like "3 host, 1 disk"
 *   us              a duration like "640 us" or "12.3 ms"
 *   bytes           a size like "48 MiB"
 *   .2f .2e .2g     as in printf
 *   .1%             a share, as a percentage
 *
 * A figure that is absent, null or an empty object shows as "-". Nothing here fails.
 */
#ifndef CLIENTS_BENCH_HARNESS_REPORT_H
#define CLIENTS_BENCH_HARNESS_REPORT_H

#include <jansson.h>
#include <stdbool.h>

enum report_style {
    REPORT_TEXT,
    REPORT_HTML,
    REPORT_JSON /* lines and tables are left out */
};

struct report {
    enum report_style style;
    FILE *out;
    json_t *root;
};

/* An empty report for standard output. */
struct report report_create(bool json);

/* Prints the JSON, if that is the style: on one line, or else indented. */
void report_print_json(const struct report *report, bool indented);

/* Adds keys and values to an object. The arguments are those of json_pack() for an object. */
void report_add(json_t *object, const char *format, ...);

/* A JSON number, or null for NaN or an infinity. */
json_t *report_real(double number);

/* The value at a path such as "step_us/p99", or NULL; and the number there, or 0. */
json_t *report_find(const json_t *figures, const char *path);
double report_figure(const json_t *figures, const char *path);

struct report_text {
    char text[2048];
    bool is_whole; /* every figure was there */
};

struct report_text report_format(const json_t *figures, const char *pattern);

/* Prints a pattern, escaped if the style is HTML. */
void report_print(const struct report *report, const json_t *figures, const char *pattern);

struct report_line {
    const char *label;
    const char *pattern;
};

/*
 * Prints the lines, up to one without a label, whose figures are all there. Neighbours with the
 * same label are alternatives, of which only the first such is printed.
 */
void report_lines(const struct report *report, const struct report_line *lines,
                  const json_t *figures);

/* A table's columns end with one that has no pattern. */
struct column {
    char heading[48];
    int width; /* negative to align to the left */
    char pattern[80];
};

/* A text table can grow row by row. A cell that lacks a figure is "-". `remark` ends the line. */
void report_headings(const struct report *report, const struct column *columns);
void report_row(const struct report *report, const struct column *columns, const json_t *row,
                const char *remark);

/* A whole table, in any style, from an array of rows. */
void report_table(const struct report *report, const struct column *columns, const json_t *rows);

#endif
