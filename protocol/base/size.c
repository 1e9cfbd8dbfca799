#include "protocol/base/size.h"

#include <ctype.h>
#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

static const char prefixes[] = "KMGTP";

static const char *skip_spaces(const char *text)
{
    while (isspace((unsigned char)*text))
        text++;
    return text;
}

static double read_unit(const char **text)
{
    const char *at = *text;
    const char *prefix = *at ? strchr(prefixes, toupper((unsigned char)*at)) : NULL;
    if (prefix)
        at += tolower((unsigned char)at[1]) == 'i' ? 2 : 1;
    if (strncasecmp(at, "bytes", 5) == 0)
        at += 5;
    else if (tolower((unsigned char)*at) == 'b')
        at++;
    *text = at;
    return prefix ? ldexp(1, 10 * (int)(prefix - prefixes + 1)) : 1;
}

recurd_status size_parse(const char *text, size_t whole, size_t *bytes, struct error *error)
{
    const char *at = skip_spaces(text);
    char *end = NULL;
    double value = strtod(at, &end);
    const bool numeric =
        end > at && end == at + strspn(at, "0123456789."); /* no sign or exponent */
    at = skip_spaces(end);

    const bool share = *at == '%' && whole > 0;
    if (numeric && share && value > 100)
        return error_set(error, RECURD_INVALID, "\"%.64s\" is more than all there is", text);
    if (share)
        at++;
    value = share ? value * (double)whole / 100 : value * read_unit(&at);

    if (!numeric || *skip_spaces(at) != '\0')
        return error_set(error, RECURD_INVALID, "\"%.64s\" is not a size such as 512M or 1.5GiB%s",
                         text, whole > 0 ? ", or a share such as 80%" : "");
    if (!(value < 0x1p60))
        return error_set(error, RECURD_INVALID, "\"%.64s\" is too large", text);
    *bytes = (size_t)value;
    return RECURD_OK;
}

struct size_text size_text(size_t bytes)
{
    struct size_text out;
    if (bytes < 1024) {
        snprintf(out.text, sizeof out.text, "%zu B", bytes);
        return out;
    }
    double value = (double)bytes / 1024;
    const char *prefix = prefixes;
    for (; value >= 1024 && prefix[1]; prefix++)
        value /= 1024;
    snprintf(out.text, sizeof out.text, "%.*f %ciB", value != floor(value), value, *prefix);
    return out;
}
