#include "clients/bench/load/trace_time.h"

#include <ctype.h>
#include <math.h>
#include <string.h>
#include <strings.h>
#include <time.h>

double trace_unit_s(const char *unit)
{
    static const struct {
        const char *names;
        double seconds;
    } units[] = {{"ns nanos nanoseconds", 1e-9},
                 {"us usec micros microseconds", 1e-6},
                 {"ms msec millis milliseconds", 1e-3},
                 {"s sec secs seconds", 1},
                 {"m min mins minutes", 60},
                 {"h hours", 3600},
                 {"d days", 86400}};
    for (size_t i = 0; i < sizeof units / sizeof *units; i++)
        if (csv_name_is(csv_name(unit).text, units[i].names))
            return units[i].seconds;
    return 0;
}

/* Returns the rest of the text, or NULL. Only a year that comes last may have two digits. */
static const char *match(const char *text, const char *form, struct tm *time)
{
    *time = (struct tm){.tm_year = 70, .tm_mday = 1};
    const char *rest = strptime(text, form, time);
    if (time->tm_year < 100 - 1900 && form[1] != 'Y')
        time->tm_year += 2000;
    return time->tm_year >= 70 ? rest : NULL;
}

/* 01/02/2024 has two readings, unless an earlier date such as 13/02/2024 has shown the order. */
static const char *match_slashed(struct trace_clock *clock, const char *text, struct tm *time)
{
    static const char *const forms[] = {"%d/%m/%Y %H:%M", "%m/%d/%Y %H:%M"};
    const bool day_first = match(text, forms[0], time);
    const bool month_first = match(text, forms[1], time);
    if (!clock->slashed_form && day_first != month_first)
        clock->slashed_form = forms[month_first];
    return clock->slashed_form ? match(text, clock->slashed_form, time) : NULL;
}

/* Takes a date with a time, or a time of day. */
static bool parse_date(struct trace_clock *clock, const char *text, double *seconds)
{
    static const char *const forms[] = {"%Y-%m-%dT%H:%M",  "%Y-%m-%d %H:%M", "%Y/%m/%d %H:%M",
                                        "%d.%m.%Y %H:%M",  "%d %b %Y %H:%M", "%d-%b-%Y %H:%M",
                                        "%b %d, %Y %H:%M", "%H:%M"};
    struct tm time;
    const char *rest = NULL;
    for (size_t i = 0; !rest && i < sizeof forms / sizeof *forms; i++)
        rest = match(text, forms[i], &time);
    rest = rest ? rest : match_slashed(clock, text, &time);
    if (!rest || (*rest == ':' && !(rest = strptime(rest, ":%S", &time))))
        return false;
    double fraction = 0;
    if (*rest == '.' || *rest == ',')
        for (int place = 1; isdigit((unsigned char)*++rest); place++)
            fraction += (*rest - '0') * pow(10, -place);

    rest += strspn(rest, " ");
    const bool after_noon = strcasecmp(rest, "pm") == 0;
    struct tm zone = {0};
    if (after_noon || strcasecmp(rest, "am") == 0)
        time.tm_hour = time.tm_hour % 12 + (after_noon ? 12 : 0);
    else if (*rest && strcmp(rest, "UTC") != 0 && (!(rest = strptime(rest, "%z", &zone)) || *rest))
        return false;
    *seconds = (double)(timegm(&time) - zone.tm_gmtoff) + fraction;
    return true;
}

/* A number that is too large for seconds must count a smaller unit from 1970. */
static double unit_by_size(double number)
{
    return number > 1e17 ? 1e-9 : number > 1e14 ? 1e-6 : number > 1e11 ? 1e-3 : 1;
}

recurd_status trace_clock_read(struct trace_clock *clock, struct csv_row *row, const char *text,
                               double *seconds, struct error *error)
{
    if (strchr(text, ':'))
        return parse_date(clock, text, seconds)
                   ? RECURD_OK
                   : error_set(error, RECURD_INVALID, "write \"%.40s\" like 2024-05-10 09:30:00.25",
                               text);
    double number = 0;
    if (csv_number(row, text, &number, error))
        return error->status;
    if (fabs(number) > 1e20)
        return error_set(error, RECURD_INVALID, "%.40s is too large", text);
    double unit_s = clock->user_unit_s > 0 ? clock->user_unit_s : clock->header_unit_s;
    if (unit_s == 0 && clock->needs_unit)
        return error_set(
            error, RECURD_INVALID,
            "the columns do not tell the unit of %.40s; say --time-unit s, ms, us or ns", text);
    if (unit_s == 0) {
        clock->least = clock->count++ ? fmin(clock->least, number) : number;
        clock->most = fmax(clock->most, number);
        unit_s = unit_by_size(number);
    }
    *seconds = number * unit_s;
    return RECURD_OK;
}

recurd_status trace_clock_check(const struct trace_clock *clock, struct error *error)
{
    if (unit_by_size(clock->least) != unit_by_size(clock->most))
        return error_set(error, RECURD_INVALID,
                         "times from %g to %g are neither seconds nor dates; say --time-unit",
                         clock->least, clock->most);

    /* A spreadsheet counts days from 1900. These are the years 2020 and 2060. */
    if (clock->count > 1 && clock->least > 43831 && clock->most < 58441 &&
        clock->most - clock->least < 31)
        return error_set(error, RECURD_INVALID,
                         "times such as %.5f may be a spreadsheet's dates; say --time-unit days or "
                         "--time-unit s",
                         clock->least);
    return RECURD_OK;
}
