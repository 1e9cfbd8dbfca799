#include "settings/flag.h"

#include "protocol/base/size.h"
#include "protocol/base/text_file.h"
#include "settings/spelling.h"

#include <assert.h>
#include <ctype.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define DIGITS "0123456789"

static const struct time_unit {
    const char *names;
    double ms;
} time_units[] = {
    {"d|day|days", 8.64e7},
    {"h|hr|hrs|hour|hours", 3.6e6},
    {"m|min|mins|minute|minutes", 6e4},
    {"s|sec|secs|second|seconds", 1e3},
    {"ms|msec|millisecond|milliseconds", 1},
    {"us|microseconds", 1e-3},
    {"ns|nanoseconds", 1e-6},
    {0},
};

/* Returns the index of a word among `words`, which "|" separates, or -1. */
static int find_word(const char *word, const char *words)
{
    for (int i = 0; *words; i++) {
        const size_t length = strcspn(words, "|");
        if (spelling_is_same(words, length, word))
            return i;
        words += length + (words[length] == '|');
    }
    return -1;
}

int flag_truth(const char *word)
{
    const int index = find_word(word, "no|yes|false|true|off|on|0|1");
    return index < 0 ? -1 : index % 2;
}

/* Takes "65536", and groups of three as in "65,536", "65_536" and "65 536". */
static bool read_count(const char *text, double *count)
{
    text += *text == '+';
    const bool numeric = isdigit((unsigned char)*text);
    for (*count = 0; isdigit((unsigned char)*text); text++) {
        *count = *count * 10 + (*text - '0');
        if (text[1] && strchr(",_ '", text[1]) && strspn(text + 2, DIGITS) == 3)
            text++;
    }
    return numeric && *text == '\0';
}

/* Takes "500ms", "1.5 hours" and "1m30s". A number alone is seconds. */
static bool read_time(const char *text, double *ms)
{
    *ms = 0;
    for (const char *at = text; isdigit((unsigned char)*at) || *at == '.';) {
        char *end = NULL;
        const double value = strtod(at, &end);
        if (end == at)
            return false;
        const bool alone = at == text && *end == '\0';
        char name[16] = "s";
        at = end + strspn(end, " ");
        const size_t length = strcspn(at, DIGITS ". ");
        if (!alone)
            snprintf(name, sizeof name, "%.*s", (int)length, at);
        const struct time_unit *unit = time_units;
        while (unit->names && find_word(name, unit->names) < 0)
            unit++;
        if (!unit->names)
            return false;
        *ms += value * unit->ms;
        at += length + strspn(at + length, " ");
        if (*at == '\0')
            return true;
    }
    return false;
}

static bool read_real(const char *text, const char *unit, double *number)
{
    char *end = NULL;
    *number = strtod(text, &end);
    const bool percent = strcmp(end, "%") == 0;
    *number /= percent ? 100 : 1;
    return end != text && !isnan(*number) &&
           (*end == '\0' || percent || (unit && strcmp(end, unit) == 0));
}

struct flag_bound flag_bound(const struct flag *flag, double bound)
{
    struct flag_bound out;
    if (bound > 0 && flag->kind == FLAG_SIZE) {
        snprintf(out.text, sizeof out.text, "%s", size_text((size_t)bound).text);
    } else if (bound > 0 && (flag->kind == FLAG_MILLISECONDS || flag->kind == FLAG_SECONDS)) {
        const double ms = flag->kind == FLAG_SECONDS ? bound * 1e3 : bound;
        const struct time_unit *unit = time_units;
        while (unit[1].names && ms < unit->ms)
            unit++;
        snprintf(out.text, sizeof out.text, "%g%.*s", ms / unit->ms, (int)strcspn(unit->names, "|"),
                 unit->names);
    } else {
        snprintf(out.text, sizeof out.text, "%.16g", bound);
    }
    return out;
}

static recurd_status refuse(const char *text, const char *expected, struct error *error)
{
    return error_set(error, RECURD_INVALID, "\"%.64s\" is not %s", text, expected);
}

/* Reads a number of any kind, in the unit of its field. */
static recurd_status read_number(const struct flag *flag, const char *text, double *number,
                                 struct error *error)
{
    size_t bytes = 0;
    if (find_word(text, "off|none|never") >= 0) {
        *number = 0;
    } else if (flag->kind == FLAG_SIZE) {
        if (size_parse(text, 0, &bytes, error))
            return error->status;
        *number = (double)bytes;
    } else if (flag->kind == FLAG_COUNT) {
        if (!read_count(text, number))
            return error_set(error, RECURD_INVALID,
                             "\"%.64s\" is not a whole number from %.0f to %.0f", text, flag->least,
                             flag->most);
    } else if (flag->kind == FLAG_NUMBER) {
        if (!read_real(text, flag->unit, number))
            return refuse(text, "a number such as 0.5", error);
    } else {
        if (!read_time(text, number))
            return refuse(text, "a time such as 500ms, 30s or 2m", error);
        *number /= flag->kind == FLAG_SECONDS ? 1e3 : 1;
    }
    if (*number < flag->least || *number > flag->most)
        return error_set(error, RECURD_INVALID, "%.64s is not between %s and %s", text,
                         flag_bound(flag, flag->least).text, flag_bound(flag, flag->most).text);
    return RECURD_OK;
}

static void store_number(const struct flag *flag, double number, void *field)
{
    if (flag->kind == FLAG_SECONDS || flag->kind == FLAG_NUMBER) {
        assert(flag->bytes == sizeof(double));
        *(double *)field = number;
        return;
    }
    /* A time below a millisecond must not become 0, which often means "never". */
    const int64_t integer = llround(number > 0 ? fmax(number, 1) : number);
    assert(flag->bytes == sizeof(int32_t) || flag->bytes == sizeof(int64_t));
    if (flag->bytes == sizeof(int32_t))
        *(int32_t *)field = (int32_t)integer;
    else
        *(int64_t *)field = integer;
}

recurd_status flag_set(const struct flag *flag, const char *text, void *target, struct error *error)
{
    void *field = (char *)target + flag->offset;
    if (*text == '\0')
        return error_set(error, RECURD_INVALID, "its value is empty");
    if (flag->kind == FLAG_CUSTOM)
        return flag->read(text, field, error);
    if (flag->kind == FLAG_TEXT || flag->kind == FLAG_PATH) {
        *(const char **)field = text;
        return RECURD_OK;
    }

    char copy[128];
    if (snprintf(copy, sizeof copy, "%s", text) >= (int)sizeof copy)
        return error_set(error, RECURD_INVALID, "\"%.64s...\" is too long", text);
    const char *word = text_file_trim(copy);
    if (flag->kind == FLAG_ACTION || flag->kind == FLAG_SWITCH) {
        *(bool *)field = flag_truth(word) == 1;
        return flag_truth(word) < 0 ? refuse(word, "yes or no", error) : RECURD_OK;
    }
    double number = 0;
    if (flag->kind == FLAG_CHOICE) {
        number = find_word(word, flag->placeholder);
        if (number < 0)
            return error_set(error, RECURD_INVALID, "\"%.64s\" is not one of %s", word,
                             flag->placeholder);
    } else if (read_number(flag, word, &number, error)) {
        return error->status;
    }
    store_number(flag, number, field);
    return RECURD_OK;
}
