/*
 * A subcommand of recurd-bench, and the flags that subcommands share.
 *
 * main() allocates the subcommand's settings as all zero, fills them from the flag tables, and
 * calls `prepare`, `run` and `release` in turn. A failure of `prepare` is a usage error.
 */
#ifndef CLIENTS_BENCH_HARNESS_SUBCOMMAND_H
#define CLIENTS_BENCH_HARNESS_SUBCOMMAND_H

#include "clients/bench/harness/inputs.h"
#include "protocol/models/preset.h"
#include "settings/flag.h"

enum {
    OPTIONS_MAX_COUNTS = 32
};

/* The first member of every subcommand's settings. */
struct options {
    struct model model;   /* a size is 0 while no flag has given it */
    struct preset preset; /* has no layers unless --model named one */
    bool json;
    bool help;
    char **words; /* the command line from the subcommand's name on, up to a NULL */
};

struct subcommand {
    const char *name;
    const char *summary;
    const char *description;
    const struct flag *flags;
    size_t settings_bytes;
    recurd_status (*prepare)(void *settings, struct error *error);
    recurd_status (*run)(void *settings, struct error *error);
    void (*release)(void *settings); /* may be NULL; also called after a failure */
    void (*init)(void *settings);    /* may be NULL; called before the flags are read */
};

/* --heads, --key-dim, --value-dim, --json and --help. */
extern const struct flag options_flags[];

/* A list of positive numbers, such as "1,8,64". */
struct counts {
    int32_t count;
    int32_t values[OPTIONS_MAX_COUNTS];
};

/* Readers for FLAG_CUSTOM, whose fields are a struct counts, a recurd_dtype and a struct preset. */
recurd_status options_read_counts(const char *text, void *field, struct error *error);
recurd_status options_read_dtype(const char *text, void *field, struct error *error);
recurd_status options_read_preset(const char *text, void *field, struct error *error);

/* The preset's shape, or else `usual`, with the sizes that flags have given. */
struct op_shape options_shape(const struct options *options, struct op_shape usual);

/* Fills in what no flag gave: from the preset, or else as `layers` of the gated delta rule. */
recurd_status options_complete_model(struct options *options, int32_t layers, struct error *error);

#endif
