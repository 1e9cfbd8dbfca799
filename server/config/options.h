/*
 * The daemon's options. Flags, RECURD_* variables, the config file, --help and
 * docs/reference/options.md all come from the table in option_table.c.
 */
#ifndef SERVER_CONFIG_OPTIONS_H
#define SERVER_CONFIG_OPTIONS_H

#include "protocol/base/error.h"

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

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

    struct option_setting *settings; /* one for each row of the table; owns the texts above */
};

/*
 * A flag overrides a variable, which overrides the config file. `environment` ends with NULL, and
 * may be NULL. The options must be destroyed even if this fails.
 */
recurd_status options_parse(int count, const char *const *arguments, const char *const *environment,
                            struct options *options, struct error *error);
void options_destroy(struct options *options);

/* Takes from a decoded config file what is not set yet. Relative paths start at its folder. */
recurd_status options_apply_config(struct options *options, const char *path, char *text,
                                   struct error *error);

void options_print_help(FILE *out);
void options_print_reference(FILE *out);

/* As a config file, with the source of each value. */
void options_print_config(const struct options *options, FILE *out);

#endif
