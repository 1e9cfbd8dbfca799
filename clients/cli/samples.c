#include "clients/cli/samples.h"

#include <math.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#define PREFIX "recurd_"

enum {
    NAME_BYTES = 128
};

static void keep(void *samples, const char *name, double value)
{
    const bool whole = value == floor(value) && fabs(value) < 0x1p53;
    json_object_set_new(samples, name, whole ? json_integer((json_int_t)value) : json_real(value));
}

recurd_status samples_fetch(recurd_client *client, json_t **samples, struct error *error)
{
    json_t *fetched = json_object();
    if (command_check(recurd_metrics(client, keep, fetched), error)) {
        json_decref(fetched);
        return error->status;
    }
    *samples = fetched;
    return RECURD_OK;
}

double samples_sum(json_t *samples, const char *format, ...)
{
    char start[NAME_BYTES] = PREFIX;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(start + strlen(PREFIX), sizeof start - strlen(PREFIX), format, arguments);
    va_end(arguments);

    const size_t length = strlen(start);
    double sum = 0;
    const char *name;
    json_t *value;
    json_object_foreach (samples, name, value)
        if (strncmp(name, start, length) == 0 && (name[length] == '\0' || name[length] == '{'))
            sum += json_number_value(value);
    return sum;
}

json_t *samples_subtract(json_t *later, json_t *earlier)
{
    json_t *growth = json_object();
    const char *name;
    json_t *value;
    json_object_foreach (later, name, value)
        keep(growth, name,
             json_number_value(value) - json_number_value(json_object_get(earlier, name)));
    return growth;
}

double samples_quantile(json_t *samples, const char *histogram, const char *lane, double quantile)
{
    char start[NAME_BYTES];
    snprintf(start, sizeof start, PREFIX "%s_bucket{lane=\"%s\",le=\"", histogram, lane);
    const double rank = quantile * samples_sum(samples, "%s_count{lane=\"%s\"}", histogram, lane);
    double below = 0;
    double lower = 0;
    const char *name;
    json_t *value;
    json_object_foreach (samples, name, value) {
        if (rank <= 0 || strncmp(name, start, strlen(start)) != 0)
            continue;
        const double upper = strtod(name + strlen(start), NULL);
        const double count = json_number_value(value);
        if (count >= rank)
            return isinf(upper) ? lower
                                : lower + (upper - lower) * (rank - below) / (count - below);
        below = count;
        lower = upper;
    }
    return NAN;
}
