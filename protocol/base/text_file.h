/* A text file that a person saved, whatever the editor. */
#ifndef PROTOCOL_BASE_TEXT_FILE_H
#define PROTOCOL_BASE_TEXT_FILE_H

#include "protocol/base/error.h"

#include <stddef.h>

/*
 * Turns UTF-16 into UTF-8 and every line ending into "\n", and drops byte order marks and what
 * else is invisible. Other bytes stay, so a path in another encoding still names its file. The
 * caller frees `*text`.
 */
recurd_status text_file_decode(const char *bytes, size_t size, char **text, struct error *error);

/* Reads a file or a pipe and decodes it. The message does not name the path. */
recurd_status text_file_read(const char *path, size_t max_bytes, char **text, struct error *error);

/* Cuts the next line out of `*rest`, without the spaces around it. NULL after the last. */
char *text_file_next_line(char **rest);

/* Removes the spaces around a text, in place. */
char *text_file_trim(char *text);

#endif
