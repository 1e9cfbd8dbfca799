#include "protocol/base/size.h"
#include "protocol/base/spelling.h"
#include "server/config/option_table.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define DIGITS "0123456789"

/* Returns the place of `text` among words that "|" separates, or -1. */
static int find_word(const char *text, const char *words)
{
    for (int i = 0; *words; i++) {
        const size_t length = strcspn(words, "|");
        if (spelling_is_same(words, length, text))
            return i;
        words += length + (words[length] == '|');
    }
    return -1;
}

/* Takes "65536", and groups of three as in "65,536", "65_536" and "65 536". */
static recurd_status parse_count(const char *text, int64_t *count, struct error *error)
{
    const char *at = text + (*text == '+');
    const bool numeric = isdigit((unsigned char)*at);
    for (*count = 0; isdigit((unsigned char)*at); at++) {
        *count = *count < INT64_MAX / 16 ? *count * 10 + (*at - '0') : *count;
        if (at[1] && strchr(",_ '", at[1]) && strspn(at + 2, DIGITS) == 3)
            at++;
    }
    if (!numeric || *at != '\0')
        return error_set(error, RECURD_INVALID, "\"%.64s\" is not a whole number such as 4096",
                         text);
    return RECURD_OK;
}

/* Takes "500ms", "1.5 hours" and "1m30s". A number alone is seconds. */
static recurd_status parse_duration(const char *text, int64_t *ms, struct error *error)
{
    static const struct {
        const char *names;
        double ms;
    } units[] = {
        {"ms|msec|millisecond|milliseconds", 1},
        {"s|sec|secs|second|seconds", 1e3},
        {"m|min|mins|minute|minutes", 6e4},
        {"h|hr|hrs|hour|hours", 3.6e6},
        {"d|day|days", 8.64e7},
    };
    const size_t count = sizeof units / sizeof units[0];
    const char *at = text;
    double total = 0;
    do {
        char *end = NULL;
        const double value = strtod(at, &end);
        if (end == at || end != at + strspn(at, DIGITS ".") || !(value < 1e9))
            break;
        const bool alone = at == text && *end == '\0';
        char unit[16] = "s";
        at = end + strspn(end, " ");
        const size_t length = strcspn(at, DIGITS ". ");
        if (!alone)
            snprintf(unit, sizeof unit, "%.*s", (int)size_min(length, sizeof unit), at);
        size_t i = 0;
        while (i < count && find_word(unit, units[i].names) < 0)
            i++;
        if (i == count)
            break;
        total = fmin(total + value * units[i].ms, 1e18);
        at += length + strspn(at + length, " ");
        if (*at == '\0') {
            *ms = llround(total);
            return RECURD_OK;
        }
    } while (true);
    return error_set(error, RECURD_INVALID, "\"%.64s\" is not a time such as 500ms, 30s or 2m",
                     text);
}

static recurd_status parse_number(enum option_kind kind, const char *text, int64_t *number,
                                  struct error *error)
{
    if (kind == OPTION_COUNT)
        return parse_count(text, number, error);
    if (kind == OPTION_DURATION)
        return parse_duration(text, number, error);
    size_t bytes = 0;
    const recurd_status status = size_parse(text, 0, &bytes, error);
    *number = (int64_t)bytes;
    return status;
}

static recurd_status set_number(const struct option *option, const char *text, int64_t *number,
                                struct error *error)
{
    int64_t least = 0;
    int64_t most = 0;
    const bool off = find_word(text, "off|none|never") >= 0;
    if (parse_number(option->kind, off ? "0" : text, number, error) ||
        parse_number(option->kind, option->least, &least, error) ||
        parse_number(option->kind, option->most, &most, error))
        return error->status;
    if (*number < least || *number > most)
        return error_set(error, RECURD_INVALID, "%.64s is not between %s and %s", text,
                         option->least, option->most);
    return RECURD_OK;
}

static recurd_status set_switch(const char *text, bool *on, struct error *error)
{
    *on = find_word(text, "yes|true|on|1") >= 0;
    if (!*on && find_word(text, "no|false|off|0") < 0)
        return error_set(error, RECURD_INVALID, "\"%.64s\" is neither yes nor no", text);
    return RECURD_OK;
}

recurd_status option_value_set(const struct option *option, const char *text,
                               struct options *options, struct error *error)
{
    void *field = (char *)options + option->offset;
    size_t bytes = 0;
    switch (option->kind) {
    case OPTION_ACTION:
    case OPTION_SWITCH:
        return set_switch(text, field, error);
    case OPTION_CHOICE:
        *(int *)field = find_word(text, option->placeholder);
        if (*(int *)field < 0)
            return error_set(error, RECURD_INVALID, "\"%.64s\" is not one of %s", text,
                             option->placeholder);
        return RECURD_OK;
    case OPTION_TEXT:
    case OPTION_PATH:
        *(const char **)field = text;
        return text[0] ? RECURD_OK : error_set(error, RECURD_INVALID, "its value is empty");
    case OPTION_BUDGET:
        *(const char **)field = text;
        return size_parse(text, 1, &bytes, error);
    default:
        return set_number(option, text, field, error);
    }
}
