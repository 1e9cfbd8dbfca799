#include "clients/bench/harness/csv.h"

#include "protocol/base/text_file.h"

#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define DIGITS "0123456789"

enum {
    HEADER_LINES = 200, /* titles and notes may come before the header */
    HEADER_BYTES = 16384
};

/* Rows */

/* Cuts one field out of `*text`, and returns the character that ended it. */
static char take_field(char **text, struct csv_row *row, const char **field)
{
    char *from = *text + strspn(*text, " ");
    char *to = *text;

    /* A quote that is never closed is an ordinary character. */
    if (*from == '"' && strchr(from + 1, '"')) {
        for (from++; *from && (*from != '"' || *++from == '"'); from++) {
            row->line += *from == '\n';
            *to++ = *from;
        }
    }
    while (*from && *from != '\n' && *from != row->delimiter)
        *to++ = *from++;
    const char terminator = *from;
    *to = '\0';
    *field = text_file_trim(*text);
    *text = from + (terminator != '\0');
    return terminator;
}

/* Cuts one row out of `*text`. Empty fields at its end are not counted. */
static void take_row(char **text, struct csv_row *row)
{
    const int filled_before = row->count;
    int index = 0;
    row->line++;
    row->count = 0;
    for (char terminator = row->delimiter; terminator == row->delimiter; index++) {
        const char *field;
        terminator = take_field(text, row, &field);
        if (index < CSV_MAX_FIELDS) {
            row->fields[index] = field;
            row->count = *field ? index + 1 : row->count;
        }
    }
    for (; index < filled_before; index++)
        row->fields[index] = "";
}

static int count_columns(const struct csv_row *row, const struct csv_format *format)
{
    int count = 0;
    for (int i = 0; i < row->count; i++)
        count += format->is_column(row->fields[i]);
    return count;
}

/*
 * The header is the first line that names two known columns, or else the first that names one. Its
 * delimiter is the one that shows the most. Returns NULL if there is no such line.
 */
static char *find_header(char *text, const struct csv_format *format, struct csv_row *header)
{
    char *found = NULL;
    int most = 0;
    for (int line = 0; line < HEADER_LINES && *text && most < 2; line++) {
        const size_t length = strcspn(text, "\n");
        for (const char *delimiter = ",;\t|"; *delimiter; delimiter++) {
            char copy[HEADER_BYTES];
            struct csv_row row = {*delimiter};
            snprintf(copy, sizeof copy, "%.*s", (int)length, text);
            take_row(&(char *){copy}, &row);
            if (count_columns(&row, format) > most) {
                most = count_columns(&row, format);
                found = text;
                *header = (struct csv_row){*delimiter, line};
            }
        }
        text += length + (text[length] != '\0');
    }
    return found;
}

static bool is_blank_or_comment(const struct csv_row *row)
{
    const char *first = row->fields[0];
    return row->count == 0 || strncmp(first, "# ", 2) == 0 || strncmp(first, "//", 2) == 0 ||
           strncmp(first, "```", 3) == 0;
}

/* Asked only of rows that cannot be read, since #7 may be a name. #REF! is a spreadsheet's error.
 */
static bool is_commented_out(const struct csv_row *row)
{
    const char *first = row->fields[0];
    return first[0] == '#' && !strpbrk(first, "!?") && !csv_is_missing(first);
}

recurd_status csv_read(char *text, const struct csv_format *format, void *context,
                       struct error *error)
{
    struct csv_row row;
    if (strncmp(text, "PK\3\4", 4) == 0)
        return error_set(error, RECURD_INVALID, "it is a workbook or an archive; save it as CSV");
    text = find_header(text, format, &row);
    if (!text)
        return error_set(error, RECURD_INVALID,
                         "no line names the columns; the first should be like %s", format->example);
    for (int i = 0; i < CSV_MAX_FIELDS; i++)
        row.fields[i] = "";
    row.decimals.mark = row.delimiter == ',' ? '.' : 0;

    int headings = 0;
    int known = 0;
    while (*text) {
        const int line = row.line + 1;
        take_row(&text, &row);
        if (headings > 0 && is_blank_or_comment(&row))
            continue;
        recurd_status status = row.count > headings ? error_set(error, RECURD_INVALID,
                                                                "%d fields, but the header has %d",
                                                                row.count, headings)
                                                    : format->read_row(context, &row, error);
        if (status && count_columns(&row, format) >= known) {
            headings = row.count;
            known = count_columns(&row, format);
            status = format->read_header(context, &row, error);
        } else if (status && is_commented_out(&row)) {
            continue;
        }
        if (status)
            return error_wrap(error, "line %d", line);
    }
    const struct csv_decimals *decimals = &row.decimals;
    if (decimals->assumed_mark && decimals->assumed_mark != decimals->mark)
        return error_set(error, RECURD_INVALID,
                         "line %d: \"%s\" can be read in two ways; leave out the thousands mark, "
                         "or write another number of decimals",
                         decimals->doubtful_line, decimals->doubtful);
    return RECURD_OK;
}

/* Names */

struct csv_name csv_name(const char *heading)
{
    struct csv_name name = {""};
    size_t length = 0;
    bool in_word = false;
    for (const char *at = heading; *at && length + 2 < sizeof name.text; at++) {
        const bool is_micro = strncmp(at, "\u00b5", 2) == 0 || strncmp(at, "\u03bc", 2) == 0;
        const int letter = is_micro ? 'u' : (unsigned char)*at;
        if (isalnum(letter) && length > 0 && (!in_word || strcmp(at, "Us") == 0))
            name.text[length++] = '_';
        if (isalnum(letter))
            name.text[length++] = (char)tolower(letter);
        in_word = isalnum(letter);
        at += is_micro;
    }
    return name;
}

bool csv_name_is(const char *name, const char *names)
{
    for (; *names; names += strcspn(names, " "), names += *names == ' ') {
        const char *rest = name;
        while (*(rest += strspn(rest, "_")) && *rest == *(names += *names == '_')) {
            rest++;
            names++;
        }
        if (rest > name && *rest == '\0' && strchr(" ", *names))
            return true;
    }
    return false;
}

/* Values */

bool csv_is_missing(const char *field)
{
    static const char *const marks[] = {"", "-", "--", "na", "n/a", "#n/a", "nan", "null", "none"};
    for (size_t i = 0; i < sizeof marks / sizeof *marks; i++)
        if (strcasecmp(field, marks[i]) == 0)
            return true;
    return false;
}

/* The length of the thousands mark at `text`, if exactly three digits follow it; otherwise 0. */
static size_t group_mark_length(const char *text)
{
    static const char *const marks[] = {",", ".", " ", "'", "\u00a0", "\u2009", "\u202f", "\u2019"};
    for (size_t i = 0; i < sizeof marks / sizeof *marks; i++) {
        const size_t length = strlen(marks[i]);
        if (strncmp(text, marks[i], length) == 0 && strspn(text + length, DIGITS) == 3)
            return length;
    }
    return 0;
}

/* Whether the one point or comma in a number such as 1.250 is taken as its decimal mark. */
static bool has_decimal_mark(struct csv_row *row, const char *field, char mark, bool whole)
{
    const bool has_fraction = strcmp(strchr(field, mark) + 1, "000") != 0;
    if (whole && (has_fraction || mark == row->delimiter))
        return false;
    struct csv_decimals *decimals = &row->decimals;
    const char assumed = (char)(decimals->mark ? decimals->mark : mark);
    if (assumed != decimals->assumed_mark) {
        /* Once both marks have been assumed, nothing can confirm them. */
        decimals->assumed_mark = (char)(decimals->assumed_mark ? '?' : assumed);
        decimals->doubtful_line = row->line;
        snprintf(decimals->doubtful, sizeof decimals->doubtful, "%s", field);
    }
    return assumed == mark;
}

static recurd_status read_number(struct csv_row *row, const char *field, bool whole, double *number,
                                 struct error *error)
{
    const size_t lead = strspn(field, DIGITS);
    const char mark = field[lead];
    bool is_grouped = lead >= 1 && lead <= 3 && field[0] != '0' && !strpbrk(field, "eE");
    const bool is_doubtful = is_grouped && (mark == '.' || mark == ',') &&
                             group_mark_length(field + lead) && field[lead + 4] == '\0';
    if (is_doubtful && has_decimal_mark(row, field, mark, whole))
        is_grouped = false;

    char plain[64];
    size_t length = 0;
    const char *at = field;
    for (; *at && length + 1 < sizeof plain; at++) {
        if (is_grouped && *at == mark)
            at += group_mark_length(at);
        if ((*at == ',' || *at == '.') && !is_doubtful)
            row->decimals.mark = *at;
        plain[length++] = (char)(*at == ',' ? '.' : *at);
    }
    plain[length] = '\0';

    char *end;
    *number = strtod(plain, &end);
    if (*at || length == 0 || *end || strspn(plain, DIGITS ".eE+-") < length ||
        !isfinite(*number) || (whole && *number != floor(*number)))
        return error_set(error, RECURD_INVALID, "\"%.40s\" is not a %snumber", field,
                         whole ? "whole " : "");
    return RECURD_OK;
}

recurd_status csv_number(struct csv_row *row, const char *field, double *number,
                         struct error *error)
{
    return read_number(row, field, false, number, error);
}

recurd_status csv_count(struct csv_row *row, const char *field, int32_t most, int32_t *count,
                        struct error *error)
{
    double number;
    if (read_number(row, field, true, &number, error))
        return error->status;
    if (number < 0 || number > most)
        return error_set(error, RECURD_INVALID, "%.40s is not from 0 to %d", field, most);
    *count = (int32_t)number;
    return RECURD_OK;
}
