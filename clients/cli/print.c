#include "clients/cli/print.h"

#include "protocol/base/size.h"
#include "protocol/base/text.h"

#include <assert.h>
#include <ctype.h>
#include <recurd/recurd.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <wchar.h>

/* With more digits, 0.1 would come out as 0.10000000000000001. */
#define JSON_FORMAT (JSON_ENSURE_ASCII | JSON_REAL_PRECISION(15))

enum {
    MAX_COLUMNS = 24,
    GUTTER = 2
};

/* Control characters, line separators, and marks that reorder the text around them. */
static bool steers(uint32_t point)
{
    return point < 0x20 || (point >= 0x7f && point < 0xa0) ||
           (point >= 0x2028 && point <= 0x202e) || (point >= 0x2066 && point <= 0x2069);
}

static void *or_exit(void *memory)
{
    if (!memory) {
        fputs("recurd-cli: out of memory\n", stderr);
        exit(EXIT_FAILURE);
    }
    return memory;
}

void *print_allocate(size_t bytes)
{
    return or_exit(calloc(bytes + 1, 1));
}

/* The escapes are those that printf(1) undoes with %b. The result is the caller's to free(). */
static char *escaped(const char *text)
{
    static const char named[] = "\\\t\n\r";
    char *result = print_allocate(4 * strlen(text) + 1);
    char *out = result;
    while (*text) {
        uint32_t point;
        const size_t length = text_read_character(text, strnlen(text, 4), &point);
        const char *name = strchr(named, *text);
        if (name) {
            *out++ = '\\';
            *out++ = "\\tnr"[name - named];
            text++;
        } else if (length == 0 || steers(point)) {
            out += snprintf(out, 5, "\\x%02x", (unsigned char)*text++);
        } else {
            out = mempcpy(out, text, length);
            text += length;
        }
    }
    *out = '\0';
    return result;
}

json_t *print_string(const char *text)
{
    json_t *string = json_string(text);
    if (!string) {
        char *safe = escaped(text);
        string = json_string(safe);
        free(safe);
    }
    return string;
}

/* `text` is escaped. */
static int width_of(const char *text)
{
    int width = 0;
    while (*text) {
        uint32_t point;
        text += text_read_character(text, strnlen(text, 4), &point);
        const int columns = wcwidth((wchar_t)point);
        width += columns < 0 ? 1 : columns;
    }
    return width;
}

/* A value as it is shown, for the caller to free(). */
static char *cell(const char *key, const json_t *value, bool terminal)
{
    if (json_is_string(value))
        return escaped(json_string_value(value));
    if (terminal && json_is_integer(value) && strstr(key, "bytes"))
        return escaped(size_text((uint64_t)json_integer_value(value)).text);
    if (terminal && json_is_null(value))
        return escaped("-");
    return or_exit(json_dumps(value, JSON_ENCODE_ANY | JSON_FORMAT));
}

/* Prints and frees a cell. On a terminal, `width` is its column's; the last cell ends the line. */
static void put_cell(char *text, int width, bool last, bool terminal)
{
    fputs(text, stdout);
    if (terminal && !last)
        printf("%*s", width - width_of(text) + GUTTER, "");
    else
        putchar(last ? '\n' : '\t');
    free(text);
}

static void widen(int *width, const char *text)
{
    if (width_of(text) > *width)
        *width = width_of(text);
}

static void print_fields(json_t *fields, bool terminal)
{
    const char *key;
    json_t *value;
    int width = 0;
    json_object_foreach (fields, key, value)
        widen(&width, key);
    json_object_foreach (fields, key, value) {
        put_cell(escaped(key), width, false, terminal);
        put_cell(cell(key, value, terminal), 0, true, terminal);
    }
}

static int column_width(const json_t *rows, const char *key)
{
    int width = width_of(key);
    for (size_t i = 0; i < json_array_size(rows); i++) {
        char *text = cell(key, json_object_get(json_array_get(rows, i), key), true);
        widen(&width, text);
        free(text);
    }
    return width;
}

static char *heading(const char *key)
{
    char *text = escaped(key);
    for (char *c = text; *c; c++)
        *c = (char)toupper((unsigned char)*c);
    return text;
}

static void print_table(const json_t *rows, bool terminal)
{
    const char *keys[MAX_COLUMNS];
    int widths[MAX_COLUMNS];
    size_t count = 0;
    const char *key;
    json_t *value;
    json_object_foreach (json_array_get(rows, 0), key, value) {
        assert(count < MAX_COLUMNS);
        keys[count] = key;
        widths[count++] = terminal ? column_width(rows, key) : 0;
    }
    for (size_t j = 0; terminal && j < count; j++)
        put_cell(heading(keys[j]), widths[j], j + 1 == count, terminal);
    for (size_t i = 0; i < json_array_size(rows); i++)
        for (size_t j = 0; j < count; j++)
            put_cell(cell(keys[j], json_object_get(json_array_get(rows, i), keys[j]), terminal),
                     widths[j], j + 1 == count, terminal);
}

void print_result(json_t *result, bool json)
{
    const bool terminal = isatty(STDOUT_FILENO);
    or_exit(result);
    if (json) {
        json_dumpf(result, stdout, JSON_FORMAT | JSON_INDENT(terminal ? 2 : 0));
        putchar('\n');
    } else if (json_is_array(result)) {
        print_table(result, terminal);
    } else {
        print_fields(result, terminal);
    }
}

void print_line(const char *text)
{
    put_cell(escaped(text), 0, true, false);
}

void print_note(const char *text)
{
    char *safe = escaped(text);
    fprintf(stderr, "recurd-cli: %s\n", safe);
    free(safe);
}

void print_error(const struct error *error, bool json)
{
    print_note(error->message);
    if (!json)
        return;
    json_t *result = json_pack("{s:s, s:o}", "status", recurd_status_name(error->status), "error",
                               print_string(error->message));
    print_result(result, true);
    json_decref(result);
}

void print_keep_failure(struct error *kept, const struct error *failure)
{
    if (kept->status)
        print_note(kept->message);
    *kept = *failure;
}
