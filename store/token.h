/* Names of 128 bits, in hexadecimal. Callers' text is hashed, and never part of a key or a path. */
#ifndef STORE_TOKEN_H
#define STORE_TOKEN_H

#include <stddef.h>

enum {
    TOKEN_DIGITS = 32
};

struct token {
    char text[TOKEN_DIGITS + 1];
};

struct token token_draw(void);
struct token token_of_bytes(const void *bytes, size_t length);
struct token token_of_text(const char *text);

#endif
