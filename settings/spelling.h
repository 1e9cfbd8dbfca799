/*
 * Compares names as people type them, in either case and with "-" or "_", and finds the nearest
 * name to a mistyped one for "did you mean". Nothing here can fail.
 */
#ifndef SETTINGS_SPELLING_H
#define SETTINGS_SPELLING_H

#include <stdbool.h>
#include <stddef.h>

bool spelling_is_same(const char *typed, size_t length, const char *name);

/* Set `typed` and `length`, and call spelling_consider() with each name that would be right. */
struct spelling_guess {
    const char *typed;
    size_t length;
    const char *best; /* NULL while none is close */
    size_t distance;
    bool is_slip; /* `best` is a few keys away, rather than merely containing what was typed */
};

void spelling_consider(struct spelling_guess *guess, const char *name);

#endif
