#include "protocol/base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static const char *const status_names[] = {
    [RECURD_OK] = "ok",
    [RECURD_INVALID] = "invalid",
    [RECURD_UNSUPPORTED] = "unsupported",
    [RECURD_NO_MEMORY] = "no_memory",
    [RECURD_DEVICE] = "device",
    [RECURD_TIMEOUT] = "timeout",
    [RECURD_NOT_FOUND] = "not_found",
    [RECURD_CONFLICT] = "conflict",
    [RECURD_STALE] = "stale",
    [RECURD_ALREADY_APPLIED] = "already_applied",
    [RECURD_FULL] = "full",
    [RECURD_NON_FINITE] = "non_finite",
    [RECURD_POISONED] = "poisoned",
    [RECURD_TOO_LARGE] = "too_large",
    [RECURD_MALFORMED] = "malformed",
    [RECURD_BUSY] = "busy",
    [RECURD_UNAVAILABLE] = "unavailable",
    [RECURD_DISCONNECTED] = "disconnected",
    [RECURD_FORKED] = "forked",
    [RECURD_UNKNOWN_FAILURE] = "unknown_failure",
    [RECURD_LEASED] = "leased",
    [RECURD_LOST] = "lost",
    [RECURD_NOT_READY] = "not_ready",
    [RECURD_NOT_WHOLE] = "not_whole",
    [RECURD_STORAGE] = "storage",
    [RECURD_DAMAGED] = "damaged",
    [RECURD_DENIED] = "denied",
    [RECURD_EXPIRED] = "expired",
    [RECURD_CANCELLED] = "cancelled",
};

enum {
    STATUS_COUNT = sizeof status_names / sizeof status_names[0]
};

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

void error_offer(struct error *error, size_t index, const char *name)
{
    const size_t length = strlen(error->message);
    snprintf(error->message + length, sizeof error->message - length, "%s%s",
             index == 0 ? "; the choices are " : ", ", name);
}

const char *error_status_name(recurd_status status)
{
    return status_names[(size_t)status < STATUS_COUNT ? status : RECURD_UNKNOWN_FAILURE];
}

recurd_status error_status_named(const char *name)
{
    for (size_t status = 0; status < STATUS_COUNT; status++)
        if (strcmp(name, status_names[status]) == 0)
            return (recurd_status)status;
    return RECURD_UNKNOWN_FAILURE;
}
