/* The daemon's options. Parsing, defaults and --help all come from one table. */
#ifndef SERVER_OPTIONS_H
#define SERVER_OPTIONS_H

#include "protocol/error.h"

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

struct options {
    const char *listen; /* NULL for the default */
    const char *device;
    const char *device_memory; /* may be a share of the device's, so size_parse() waits for that */
    int64_t host_buffer_bytes;
    int64_t max_sequences;
    int64_t max_message_bytes;
    int64_t max_connections;
    int64_t max_in_flight;
    int64_t reply_timeout_ms;
    int64_t stop_timeout_ms;
    bool help;
    bool version;
};

/* The strings in `options` are static, or point into `arguments`. */
recurd_status options_parse(int count, const char *const *arguments, struct options *options,
                            struct error *error);

void options_print_help(FILE *out);

#endif
