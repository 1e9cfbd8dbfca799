/* What the daemon's options are, and how a value of each kind is read. */
#ifndef SERVER_CONFIG_OPTION_TABLE_H
#define SERVER_CONFIG_OPTION_TABLE_H

#include "server/config/options.h"

/* The comments give the type of the field in struct options. */
enum option_kind {
    OPTION_ACTION,   /* bool: a flag without a value, for the command line alone */
    OPTION_SWITCH,   /* bool */
    OPTION_CHOICE,   /* int: which of the placeholder's words, as in "text|json" */
    OPTION_TEXT,     /* const char * */
    OPTION_PATH,     /* const char *: "~/" is expanded, and a config file's start at its folder */
    OPTION_BUDGET,   /* const char *: a size or a share */
    OPTION_SIZE,     /* int64_t bytes */
    OPTION_COUNT,    /* int64_t */
    OPTION_DURATION, /* int64_t milliseconds */
};

/* Numbers are written as they would be typed, so that the help and the messages can show them. */
struct option {
    const char *name;
    const char *placeholder;
    enum option_kind kind;
    size_t offset;
    const char *preset;
    const char *least; /* numbers need both bounds; where this is "0", "off" means 0 */
    const char *most;
    const char *help;
    const char *heading; /* starts a new section */
};

extern const struct option option_table[];
extern const size_t option_table_length;

#define OPTION_VARIABLE_PREFIX "RECURD_"

struct option_variable {
    char text[64];
};

/* "RECURD_DEVICE_MEMORY" for "device-memory" */
struct option_variable option_variable(const char *name);

/* In rising order of precedence. */
enum option_source {
    OPTION_FROM_DEFAULT,
    OPTION_FROM_FILE,
    OPTION_FROM_VARIABLE,
    OPTION_FROM_FLAG
};

struct option_setting {
    char *text;
    enum option_source source;
    int line; /* of the config file, if that names the option */
};

/* Fills the option's field. Texts are kept by reference. */
recurd_status option_value_set(const struct option *option, const char *text,
                               struct options *options, struct error *error);

#endif
