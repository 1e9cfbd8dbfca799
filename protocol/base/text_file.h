/*
 * Text files that people write: config files, tokens, traces and a model's config.json.
 *
 * Text is UTF-8, with or without a byte order mark, and with any kind of line ending. The result
 * has no mark, and its lines end in "\n". Any other encoding, a file that cannot be read and one
 * that is too large are RECURD_INVALID. The caller adds the path to the message, and frees `*text`.
 */
#ifndef PROTOCOL_BASE_TEXT_FILE_H
#define PROTOCOL_BASE_TEXT_FILE_H

#include "protocol/base/error.h"

#include <stdio.h>

/* `path` may also be a pipe. */
recurd_status text_file_read(const char *path, size_t max_bytes, char **text, struct error *error);

/* The same for a file's bytes that are already in memory. */
recurd_status text_file_decode(const char *bytes, size_t size, char **text, struct error *error);

/* Reads a stream to its end, unchecked. `*bytes` and `*size` start as 0; free even on failure. */
recurd_status text_file_read_bytes(FILE *file, size_t max_bytes, char **bytes, size_t *size,
                                   struct error *error);

/* Cuts the next line out of `*rest`, without the spaces around it. NULL after the last. */
char *text_file_next_line(char **rest);

/* Removes the spaces around a text, in place. */
char *text_file_trim(char *text);

#endif
