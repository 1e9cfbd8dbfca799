#include "clients/bench/load/trace/trace_fields.h"

#include "clients/bench/harness/csv.h"
#include "clients/bench/load/trace/trace.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <time.h>

/* They include the names in the public traces of Azure, BurstGPT and Mooncake. */
static const char *const names[TRACE_FIELD_COUNT] = {
    [TRACE_TIME] = " time timestamp ts t arrival arrivaltime arrivedat starttime datetime ",
    [TRACE_CONVERSATION] = " conversation conversationid session sessionid chat chatid sequence "
                           "sequenceid ",
    [TRACE_INPUT] = " inputtokens inputlength inputlen input prompttokens promptlength promptlen "
                    "prefilltokens numprefilltokens contexttokens requesttokens isl ",
    [TRACE_OUTPUT] = " outputtokens outputlength outputlen output completiontokens replytokens "
                     "decodetokens numdecodetokens generatedtokens responsetokens osl ",
};

double trace_unit_s(const char *unit)
{
    static const struct {
        const char *name;
        double seconds;
    } units[] = {{"ns", 1e-9}, {"us", 1e-6}, {"ms", 1e-3},   {"milliseconds", 1e-3},
                 {"s", 1},     {"sec", 1},   {"seconds", 1}, {"m", 60},
                 {"min", 60},  {"h", 3600},  {"days", 86400}};
    for (size_t i = 0; i < sizeof units / sizeof *units; i++)
        if (strcasecmp(unit, units[i].name) == 0)
            return units[i].seconds;
    return 0;
}

static bool is_named(enum trace_field field, const char *letters, size_t length)
{
    char word[72];
    snprintf(word, sizeof word, " %.*s ", (int)length, letters);
    return strstr(names[field], word) != NULL;
}

struct trace_column trace_column_named(const char *name)
{
    char letters[64] = "";
    size_t length = 0;
    size_t before_note = 0; /* as in "Input (tokens)" */
    for (; *name && length + 1 < sizeof letters; name++) {
        if ((*name == '(' || *name == '[') && !before_note)
            before_note = length;
        if (strncmp(name, "\xc2\xb5", 2) == 0 || strncmp(name, "\xce\xbc", 2) == 0)
            letters[length++] = 'u'; /* the micro sign, and mu */
        else if (isalnum((unsigned char)*name))
            letters[length++] = (char)tolower((unsigned char)*name);
    }
    for (int field = 0; field < TRACE_FIELD_COUNT; field++)
        if (is_named(field, letters, length) ||
            (field != TRACE_TIME && is_named(field, letters, before_note)))
            return (struct trace_column){field};
    for (size_t stem = 1; stem < length; stem++)
        if (is_named(TRACE_TIME, letters, stem) && trace_unit_s(letters + stem) > 0)
            return (struct trace_column){TRACE_TIME, trace_unit_s(letters + stem)};
    return (struct trace_column){is_named(TRACE_TIME, letters, before_note) ? TRACE_TIME
                                                                            : TRACE_FIELD_COUNT};
}

static bool parse_moment(const char *text, double *seconds)
{
    static const char *const forms[] = {"%Y-%m-%dT%H:%M", "%Y-%m-%d %H:%M", "%Y/%m/%d %H:%M",
                                        "%d.%m.%Y %H:%M", "%d %b %Y %H:%M", "%H:%M"};
    struct tm time;
    const char *rest = NULL;
    for (size_t i = 0; !rest && i < sizeof forms / sizeof *forms; i++) {
        time = (struct tm){.tm_year = 70, .tm_mday = 1};
        rest = strptime(text, forms[i], &time);
    }
    if (!rest)
        return false;
    double within_minute = 0;
    if (*rest == ':' && isdigit((unsigned char)rest[1])) {
        char number[32];
        const size_t length = strspn(++rest, "0123456789.,");
        snprintf(number, sizeof number, "%.*s", (int)length, rest);
        char *comma = strchr(number, ',');
        if (comma)
            *comma = '.';
        within_minute = strtod(number, NULL);
        rest += length;
    }
    rest += strspn(rest, " ");
    const bool after_noon = strcasecmp(rest, "pm") == 0;
    struct tm zone = {0};
    if (after_noon || strcasecmp(rest, "am") == 0)
        time.tm_hour = time.tm_hour % 12 + (after_noon ? 12 : 0);
    else if (*rest && strcmp(rest, "UTC") != 0 && (!(rest = strptime(rest, "%z", &zone)) || *rest))
        return false;
    *seconds = (double)(timegm(&time) - zone.tm_gmtoff) + within_minute;
    return within_minute < 61;
}

/* A mark before three digits is taken as a decimal one, for other times to confirm. */
static recurd_status read_number(struct trace_clock *clock, const char *text, char delimiter,
                                 double *number, struct error *error)
{
    const char *mark = text + strcspn(text, ".,");
    if (csv_number(text, delimiter, false, number, error) == RECURD_OK) {
        if (*mark && !strpbrk(mark + 1, ".,"))
            clock->decimal_mark = *mark;
        return RECURD_OK;
    }
    char longer[16];
    struct error again;
    snprintf(longer, sizeof longer, "%s0", text);
    if (!*mark || strlen(text) > 7 || csv_number(longer, delimiter, false, number, &again))
        return error_wrap(error, "time");
    if (!clock->doubted_mark) {
        clock->doubt = *error;
        clock->doubted_mark = *mark;
    }
    return RECURD_OK;
}

/* A bare number is seconds, unless it is too large for that and must count from 1970. */
recurd_status trace_clock_read(struct trace_clock *clock, const char *text, char delimiter,
                               double unit_s, double *seconds, struct error *error)
{
    if (strchr(text, ':'))
        return parse_moment(text, seconds)
                   ? RECURD_OK
                   : error_set(error, RECURD_INVALID,
                               "write the time \"%.40s\" like 2024-05-10 09:30:00.25", text);
    double number = 0;
    if (read_number(clock, text, delimiter, &number, error))
        return error->status;
    if (fabs(number) > 1e20)
        return error_set(error, RECURD_INVALID, "the time %.40s is too large", text);
    unit_s = clock->unit_s > 0 ? clock->unit_s : unit_s;
    if (unit_s == 0) {
        clock->least = clock->count++ ? fmin(clock->least, number) : number;
        clock->most = fmax(clock->most, number);
        unit_s = number > 1e17 ? 1e-9 : number > 1e14 ? 1e-6 : number > 1e11 ? 1e-3 : 1;
    }
    *seconds = number * unit_s;
    return RECURD_OK;
}

recurd_status trace_clock_check(const struct trace_clock *clock, struct error *error)
{
    /* A spreadsheet counts days from 1900. These are the years 2020 and 2060. */
    if (clock->count > 1 && clock->least > 43831 && clock->most < 58441 &&
        clock->most - clock->least < 31)
        return error_set(error, RECURD_INVALID,
                         "times such as %.5f may be a spreadsheet's dates; say --time-unit days or "
                         "--time-unit s",
                         clock->least);
    if (clock->doubted_mark && clock->doubted_mark != clock->decimal_mark)
        return error_set(error, RECURD_INVALID, "time: %s", clock->doubt.message);
    return RECURD_OK;
}
