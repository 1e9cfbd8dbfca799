/* Names of 128 bits, in hexadecimal. Callers' text is hashed, and never part of a key or a path. */
#ifndef CACHE_REMOTE_LABEL_H
#define CACHE_REMOTE_LABEL_H

#include <stddef.h>

enum {
    LABEL_DIGITS = 32
};

struct label {
    char text[LABEL_DIGITS + 1];
};

struct label label_draw(void);
struct label label_of_bytes(const void *bytes, size_t length);
struct label label_of_text(const char *text);

#endif
