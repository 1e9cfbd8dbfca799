#include "clients/bench/load/trace_fields.h"

#include "clients/bench/load/trace.h"

#include <ctype.h>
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
                 {"min", 60},  {"h", 3600}};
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

bool trace_parse_moment(const char *text, double *seconds)
{
    static const char *const forms[] = {"%Y-%m-%dT%H:%M", "%Y-%m-%d %H:%M", "%Y/%m/%d %H:%M",
                                        "%d.%m.%Y %H:%M", "%H:%M"};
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
