/*
 * One flag of a command line: its row in a table, and how its value is read into a field.
 *
 * A value of the wrong form, or outside the row's bounds, is RECURD_INVALID. The message quotes the
 * value but does not name the flag, since the value may have come from a variable or a file.
 */
#ifndef SETTINGS_FLAG_H
#define SETTINGS_FLAG_H

#include "protocol/base/error.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>

/* Each comment gives the type of the field. An integer is int32_t, int64_t or an enum. */
enum flag_kind {
    FLAG_ACTION,       /* bool: takes no value at all, like --help */
    FLAG_SWITCH,       /* bool: --name, --name=no or --no-name */
    FLAG_CHOICE,       /* integer: the index of a word of the placeholder, as in "text|json" */
    FLAG_TEXT,         /* const char *, which points to the text that was given */
    FLAG_PATH,         /* the same, for a file or a folder */
    FLAG_COUNT,        /* integer: "65536" or "65,536" */
    FLAG_SIZE,         /* integer, in bytes: "512M" */
    FLAG_MILLISECONDS, /* integer: "500ms" or "1m30s"; a number alone is seconds */
    FLAG_SECONDS,      /* double, written in the same ways */
    FLAG_NUMBER,       /* double: "0.75" or "75%" */
    FLAG_CUSTOM,       /* whatever the row's `read` writes */
};

/* A table of flags ends with a row of zeros. */
struct flag {
    const char *name;        /* without dashes */
    const char *placeholder; /* what the help calls the value; NULL if the flag needs none */
    enum flag_kind kind;
    size_t offset; /* FLAG_FIELD() gives these two */
    size_t bytes;
    const char *preset; /* the default, as it would be typed; NULL leaves the field alone */
    double least;       /* numbers need both bounds, in the field's unit */
    double most;
    const char *help;    /* wrapped to fit; "\n" starts a line */
    const char *heading; /* starts a section of the help */
    const char *unit;    /* a suffix that a FLAG_NUMBER may carry, such as "/s" */
    recurd_status (*read)(const char *text, void *field, struct error *error); /* FLAG_CUSTOM's */
};

#define FLAG_FIELD(type, member) offsetof(type, member), sizeof(((type *)0)->member)

/* Checks `text`, and writes the flag's field in the struct at `target`. */
recurd_status flag_set(const struct flag *flag, const char *text, void *target,
                       struct error *error);

/* 1 for yes, true, on and 1; 0 for their opposites; -1 for any other word. */
int flag_truth(const char *word);

struct flag_bound {
    char text[32];
};

/* One of the flag's bounds, as it would be typed: "64 KiB", "100ms". */
struct flag_bound flag_bound(const struct flag *flag, double bound);

#endif
