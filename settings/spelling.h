/* Names as people type them: in either case, with "-" or "_", and sometimes wrongly. */
#ifndef SETTINGS_SPELLING_H
#define SETTINGS_SPELLING_H

#include <stdbool.h>
#include <stddef.h>

bool spelling_is_same(const char *typed, size_t length, const char *name);

/* Collects the likeliest of the names that are offered to it. Set `typed` and `length` alone. */
struct spelling_guess {
    const char *typed;
    size_t length;
    const char *best; /* NULL while none is close */
    size_t distance;
    bool is_slip; /* `best` is a few keys away, rather than merely containing what was typed */
};

void spelling_consider(struct spelling_guess *guess, const char *name);

#endif
