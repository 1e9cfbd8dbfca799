/* An error is a status and a message, to which each layer on the way up adds its context. */
#ifndef PROTOCOL_BASE_ERROR_H
#define PROTOCOL_BASE_ERROR_H

#include <recurd/types.h>
#include <stddef.h>

enum {
    ERROR_MESSAGE_BYTES = 512
};

struct error {
    recurd_status status;
    char message[ERROR_MESSAGE_BYTES];
};

/* Fills `error` and returns `status`, for `return error_set(...)`. A long message is cut short. */
recurd_status error_set(struct error *error, recurd_status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Puts "context: " before the message, and returns the error's status. */
recurd_status error_wrap(struct error *error, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* Adds the `index`th of the names that would have been right: "...; the choices are a, b". */
void error_offer(struct error *error, size_t index, const char *name);

/* The status as the protocol spells it, and back. An unknown name is RECURD_UNKNOWN_FAILURE. */
const char *error_status_name(recurd_status status);
recurd_status error_status_named(const char *name);

#endif
