#include "protocol/error.h"

#include <stdarg.h>
#include <stdio.h>

recurd_status error_set(struct error *error, recurd_status status, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    error->status = status;
    return status;
}

recurd_status error_wrap(struct error *error, const char *format, ...)
{
    const struct error cause = *error;
    char context[ERROR_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(context, sizeof context, format, arguments);
    va_end(arguments);
    return error_set(error, cause.status, "%s: %s", context, cause.message);
}
