#include "clients/bench/harness/csv.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define DIGITS "0123456789"

struct bytes {
    const unsigned char *next;
    const unsigned char *end;
};

static unsigned take_utf16(struct bytes *bytes, bool big_endian)
{
    const unsigned first = *bytes->next++;
    const unsigned second = bytes->next < bytes->end ? *bytes->next++ : 0;
    return big_endian ? first << 8 | second : second << 8 | first;
}

/* A byte that starts no short UTF-8 sequence is taken as Latin-1. */
static unsigned take_utf8(struct bytes *bytes)
{
    const unsigned lead = *bytes->next++;
    const int more = (lead & 0xe0) == 0xc0 ? 1 : (lead & 0xf0) == 0xe0 ? 2 : 0;
    unsigned point = lead & (0x3fU >> more);
    for (int i = 0; i < more; i++) {
        if (bytes->next + i == bytes->end || (bytes->next[i] & 0xc0) != 0x80)
            return lead;
        point = point << 6 | (bytes->next[i] & 0x3fU);
    }
    bytes->next += more;
    return more ? point : lead;
}

/* 0 for what is invisible. */
static char to_ascii(unsigned point)
{
    switch (point) {
    case 0x1a:   /* DOS's end of file */
    case 0x200b: /* zero-width space */
    case 0xfeff: /* byte order mark */
        return 0;
    case 0xa0:
    case 0x2009:
    case 0x202f:
        return ' ';
    case 0xb5:
    case 0x3bc:
        return 'u';
    case 0xd7:
        return 'x';
    case 0x2013:
    case 0x2014:
        return '-';
    case 0x2019:
        return '\'';
    case '\r':
    case '\n':
        return '\n';
    default:
        return (char)(point == '\t' || (point >= ' ' && point <= '~') ? point : '?');
    }
}

static void decode_in_place(char *text, size_t size)
{
    struct bytes bytes = {(unsigned char *)text, (unsigned char *)text + size};
    const bool big_endian = size >= 2 && (memcmp(text, "\xfe\xff", 2) == 0 || text[0] == 0);
    const bool little_endian = size >= 2 && (memcmp(text, "\xff\xfe", 2) == 0 || text[1] == 0);
    unsigned previous = 0;
    while (bytes.next < bytes.end) {
        const unsigned point =
            big_endian || little_endian ? take_utf16(&bytes, big_endian) : take_utf8(&bytes);
        if (to_ascii(point) && !(point == '\n' && previous == '\r'))
            *text++ = to_ascii(point);
        previous = point;
    }
    *text = '\0';
}

static recurd_status read_text(FILE *file, char *text, struct error *error)
{
    const size_t size = fread(text, 1, CSV_MAX_BYTES + 1, file);
    if (ferror(file))
        return error_set(error, RECURD_INVALID, "%s", strerror(errno));
    if (size > CSV_MAX_BYTES)
        return error_set(error, RECURD_INVALID, "it is larger than %d MiB", CSV_MAX_BYTES >> 20);
    if (size >= 4 && memcmp(text, "PK\3\4", 4) == 0)
        return error_set(error, RECURD_INVALID, "it is a workbook or an archive; save it as CSV");
    decode_in_place(text, size);
    return RECURD_OK;
}

recurd_status csv_load(const char *path, char **text, struct error *error)
{
    FILE *file = strcmp(path, "-") == 0 ? stdin : fopen(path, "rb");
    if (!file)
        return error_set(error, RECURD_INVALID, "%s", strerror(errno));
    *text = malloc(CSV_MAX_BYTES + 1);
    const recurd_status status =
        *text ? read_text(file, *text, error) : error_set(error, RECURD_NO_MEMORY, "out of memory");
    if (file != stdin)
        fclose(file);
    if (status != RECURD_OK) {
        free(*text);
        *text = NULL;
    }
    return status;
}

static bool is_blank(const struct csv_reader *reader, char letter)
{
    return letter == ' ' || (letter == '\t' && reader->delimiter != '\t');
}

/* Copies a quoted part down to `to`. A quote that is never closed is an ordinary character. */
static char *unquote(struct csv_reader *reader, char *to)
{
    if (*reader->next != '"' || !strchr(reader->next + 1, '"'))
        return to;
    for (reader->next++; *reader->next; reader->next++) {
        if (*reader->next == '"' && *++reader->next != '"')
            break;
        reader->lines_read += *reader->next == '\n';
        *to++ = *reader->next;
    }
    return to;
}

/* Returns the character that ended the field. */
static char take_field(struct csv_reader *reader, const char **field)
{
    while (is_blank(reader, *reader->next))
        reader->next++;
    char *start = reader->next;
    char *end = unquote(reader, start);
    while (*reader->next && *reader->next != '\n' && *reader->next != reader->delimiter)
        *end++ = *reader->next++;
    const char terminator = *reader->next;
    reader->next += terminator != '\0';

    while (end > start && is_blank(reader, end[-1]))
        end--;
    *end = '\0';
    *field = start + strspn(start, " \t");
    return terminator;
}

bool csv_next(struct csv_reader *reader, struct csv_record *record)
{
    if (*reader->next == '\0')
        return false;
    record->line = ++reader->lines_read;
    record->count = 0;
    for (char terminator = reader->delimiter; terminator == reader->delimiter;) {
        const char *field = NULL;
        terminator = take_field(reader, &field);
        if (record->count < CSV_MAX_FIELDS)
            record->fields[record->count++] = field;
    }
    return true;
}

bool csv_is_missing(const char *field)
{
    static const char *const marks[] = {"", "-", "--", "na", "n/a", "#n/a", "nan", "null", "none"};
    for (size_t i = 0; i < sizeof marks / sizeof *marks; i++)
        if (strcasecmp(field, marks[i]) == 0)
            return true;
    return false;
}

/* The length of a start such as "1,234,567", or 0. */
static size_t grouped_length(const char *text)
{
    size_t length = strspn(text, DIGITS);
    const char mark = text[length];
    if (length == 0 || length > 3 || text[0] == '0' || !mark || !strchr(",. '", mark))
        return 0;
    const size_t first_group = length;
    while (text[length] == mark && strspn(text + length + 1, DIGITS) == 3)
        length += 4;
    return length > first_group && !strpbrk(text, "eE") ? length : 0;
}

recurd_status csv_number(const char *field, char delimiter, bool whole, double *number,
                         struct error *error)
{
    size_t grouped = grouped_length(field);
    const char mark = field[strspn(field, DIGITS)];

    /* One mark before three digits may also be a decimal mark. */
    if (grouped > 0 && grouped < 8 && field[grouped] == '\0' && (mark == '.' || mark == ',')) {
        const bool either_way = !whole || strcmp(field + grouped - 3, "000") == 0;
        if (either_way && delimiter != ',')
            return error_set(error, RECURD_INVALID,
                             "\"%s\" can be read in two ways; leave out the thousands mark, or "
                             "write another number of decimals",
                             field);
        if (either_way && mark == '.')
            grouped = 0;
    }

    char plain[64];
    size_t length = 0;
    size_t i = 0;
    for (; field[i] && length < sizeof plain - 1; i++)
        if (i >= grouped || field[i] != mark)
            plain[length++] = (char)(field[i] == ',' ? '.' : field[i]);
    plain[length] = '\0';

    char *end = NULL;
    *number = strtod(plain, &end);
    if (field[i] || length == 0 || *end || strspn(plain, DIGITS ".eE+-") < length ||
        !isfinite(*number) || (whole && *number != floor(*number)))
        return error_set(error, RECURD_INVALID, "\"%.40s\" is not a %snumber", field,
                         whole ? "whole " : "");
    return RECURD_OK;
}
