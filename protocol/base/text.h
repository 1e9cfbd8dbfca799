/* Checks on text from outside the program, which may hold any bytes. Nothing here allocates. */
#ifndef PROTOCOL_BASE_TEXT_H
#define PROTOCOL_BASE_TEXT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Returns the length of the character at `bytes`, or 0 if there is no well-formed one. */
size_t text_read_character(const char *bytes, size_t available, uint32_t *character);

/* Whether the bytes are well-formed UTF-8 without a NUL. */
bool text_is_utf8(const char *bytes, size_t length);

/* Overwrites control characters and broken UTF-8 with '?', so that the text is safe to show. */
void text_make_printable(char *text);

#endif
