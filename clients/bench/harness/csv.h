/* Delimited text as editors and spreadsheets save it: UTF-8, UTF-16 or a code page, any line end.
 */
#ifndef CLIENTS_BENCH_HARNESS_CSV_H
#define CLIENTS_BENCH_HARNESS_CSV_H

#include "protocol/base/error.h"

#include <stdbool.h>

enum {
    CSV_MAX_FIELDS = 256,
    CSV_MAX_BYTES = 16 << 20
};

/* A place in a text, which reading changes. To read it another way, start from a copy. */
struct csv_reader {
    char *next;
    char delimiter;
    int lines_read;
};

/* The fields point into the text, without their quotes and surrounding blanks. */
struct csv_record {
    int line;
    int count;
    const char *fields[CSV_MAX_FIELDS];
};

/*
 * Reads a file, or standard input for "-", as ASCII with \n line ends, for the caller to free.
 * Other spaces become ' ', the micro sign 'u', the multiplication sign 'x', and the rest '?'.
 */
recurd_status csv_load(const char *path, char **text, struct error *error);

/* False at the end of the text. */
bool csv_next(struct csv_reader *reader, struct csv_record *record);

/* Whether the field holds nothing, or a usual mark for that such as "N/A". */
bool csv_is_missing(const char *field);

/* Numbers may have a decimal comma and grouped thousands, where that leaves no doubt. */
recurd_status csv_number(const char *field, char delimiter, bool whole, double *number,
                         struct error *error);

#endif
