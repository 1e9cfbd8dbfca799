/*
 * The daemon's options. Flags, RECURD_* variables, the config file, --help and
 * docs/reference/options.md all come from the table in option_table.c.
 *
 * options_parse() sets the defaults, and then reads the flags, the variables and the file. An
 * unknown name or a bad value is RECURD_INVALID, with a message that says where it stands.
 */
#ifndef SERVER_CONFIG_OPTIONS_H
#define SERVER_CONFIG_OPTIONS_H

#include "settings/flag.h"

#include <stdint.h>

enum {
    OPTIONS_MAX = 96,
    OPTIONS_MIN_DEVICE_BYTES = 4 << 20
};

/* The text behind an option's field, and where it came from. */
struct option_setting {
    char *text;
    enum option_source { /* in rising order of precedence */
        OPTION_FROM_DEFAULT,
        OPTION_FROM_FILE,
        OPTION_FROM_VARIABLE,
        OPTION_FROM_FLAG
    } source;
    int line; /* of the config file, if that names the option */
};

/* A text that has no default, and was not given, is NULL. */
struct options {
    const char *listen;
    const char *device;
    int64_t stop_timeout_ms;

    const char *device_memory; /* may be a share of the device's, so size_parse() waits for that */
    const char *host_memory;   /* likewise */
    int64_t host_buffer_bytes;
    int64_t delete_after_ms;
    bool defer_writes;

    const char *state_dir;
    const char *disk_space; /* likewise a share of what is free there */
    int64_t keep_saves;
    bool auto_save;
    int64_t save_tokens;
    int64_t save_interval_ms;

    const char *store;
    const char *store_endpoint;
    int store_addressing; /* auto, path or virtual */
    int64_t store_timeout_ms;
    int64_t store_check_ms;
    int64_t store_after_ms;
    bool store_drain;
    int64_t store_abandoned_ms;

    int64_t max_sequences;
    int64_t max_message_bytes;
    int64_t max_connections;
    int64_t max_in_flight;
    int64_t max_queued_requests;
    int64_t max_queued_bytes;
    int64_t max_queue_ms;
    int64_t reply_timeout_ms;

    const char *allow_users;
    const char *attach_users;
    const char *token_file;
    const char *attach_tenants;
    const char *tls_cert;
    const char *tls_key;
    bool insecure;

    const char *metrics;
    int log_format; /* enum log_format */
    int log_level;  /* enum log_level */
    int64_t slow_request_ms;

    const char *config;
    bool print_config;
    bool reference;
    bool help;
    bool version;

    struct option_setting settings[OPTIONS_MAX]; /* by row of the table; they own the texts above */
};

extern const struct flag option_table[];

/*
 * A flag overrides a variable, which overrides the config file. Both lists end with NULL.
 * The options must be destroyed even if this fails.
 */
recurd_status options_parse(char *const *words, char *const *environment, struct options *options,
                            struct error *error);
void options_destroy(struct options *options);

/* The rules that involve several options, and the least --device-memory. */
recurd_status options_check(const struct options *options, struct error *error);

/* Takes from a decoded config file what is not set yet. Relative paths start at its folder. */
recurd_status options_apply_config(struct options *options, const char *path, char *text,
                                   struct error *error);

struct option_variable {
    char text[64];
};

/* "RECURD_DEVICE_MEMORY" for "device-memory" */
struct option_variable option_variable(const char *name);

void options_print_help(FILE *out);
void options_print_reference(FILE *out);

/* As a config file, with the source of each value. */
void options_print_config(const struct options *options, FILE *out);

#endif
