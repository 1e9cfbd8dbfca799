/*
 * The one CSV reader, for traces and for lists of kernel cases as people and spreadsheets save
 * them.
 *
 * It finds the header and the delimiter (comma, semicolon, tab or bar) by the column names that its
 * caller knows, and hands over the header and then each row. It passes over titles above the
 * header, blank rows and comments. A header further down, where files were joined, is handed over
 * again. Every failure is RECURD_INVALID, and names its line.
 */
#ifndef CLIENTS_BENCH_HARNESS_CSV_H
#define CLIENTS_BENCH_HARNESS_CSV_H

#include "protocol/base/error.h"

#include <stdbool.h>
#include <stdint.h>

enum {
    CSV_MAX_FIELDS = 256
};

/*
 * In 1.250 the mark may be a decimal point or may group thousands. Such a number is read with the
 * decimal mark that the file has shown so far, or else with its own. The file is refused at its end
 * unless its other numbers confirm that reading.
 */
struct csv_decimals {
    char mark;         /* the decimal mark that the file has shown, or 0 */
    char assumed_mark; /* the one that the first doubtful number was read with, or 0 */
    char doubtful[16];
    int doubtful_line;
};

/* Fields have no quotes and no blanks around them. Those that a short row lacks are empty. */
struct csv_row {
    char delimiter;
    int line;
    int count;
    const char *fields[CSV_MAX_FIELDS];
    struct csv_decimals decimals;
};

struct csv_format {
    const char *example; /* a header, for the message if there is none */
    bool (*is_column)(const char *heading);
    recurd_status (*read_header)(void *context, struct csv_row *row, struct error *error);

    /* After a failure it must have changed nothing, since the row may be another header. */
    recurd_status (*read_row)(void *context, struct csv_row *row, struct error *error);
};

/* `text` is from text_file_read(), and is overwritten. */
recurd_status csv_read(char *text, const struct csv_format *format, void *context,
                       struct error *error);

/* A heading as lower-case words: "FLA (µs)" and "flaUs" both give "fla_us". */
struct csv_name {
    char text[64];
};

struct csv_name csv_name(const char *heading);

/* Whether `name` is among `names`, which spaces separate. Underscores do not count. */
bool csv_name_is(const char *name, const char *names);

/* Whether the field holds nothing, or a usual mark for that such as "N/A". */
bool csv_is_missing(const char *field);

/* Reads a field of `row` as a number, which may have a decimal comma and grouped thousands. */
recurd_status csv_number(struct csv_row *row, const char *field, double *number,
                         struct error *error);

/* The same for a whole number from 0 to `most`. */
recurd_status csv_count(struct csv_row *row, const char *field, int32_t most, int32_t *count,
                        struct error *error);

#endif
