#include "protocol/base/text_file.h"

#include "protocol/base/size.h"
#include "protocol/base/text.h"

#include <ctype.h>
#include <errno.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

recurd_status text_file_decode(const char *bytes, size_t size, char **text, struct error *error)
{
    if (!text_is_utf8(bytes, size))
        return error_set(error, RECURD_INVALID,
                         "it is not UTF-8 text; if it is UTF-16 or Latin-1, save it as UTF-8 or "
                         "convert it with iconv");
    char *out = *text = malloc(size + 1);
    if (!out)
        return error_set(error, RECURD_NO_MEMORY, "no memory for %s of text", size_text(size).text);
    const bool has_mark = size >= 3 && memcmp(bytes, "\ufeff", 3) == 0;
    for (size_t at = has_mark ? 3 : 0; at < size; at++) {
        if (bytes[at] != '\r')
            *out++ = bytes[at];
        else if (at + 1 == size || bytes[at + 1] != '\n')
            *out++ = '\n';
    }
    *out = '\0';
    return RECURD_OK;
}

recurd_status text_file_read_bytes(FILE *file, size_t max_bytes, char **bytes, size_t *size,
                                   struct error *error)
{
    for (size_t room = 1 << 12; !feof(file); room *= 2) {
        char *larger = realloc(*bytes, room);
        if (!larger)
            return error_set(error, RECURD_NO_MEMORY, "no memory to read it");
        *bytes = larger;
        *size += fread(larger + *size, 1, room - *size, file);
        if (ferror(file))
            return error_set(error, RECURD_INVALID, "%s", strerror(errno));
        if (*size > max_bytes)
            return error_set(error, RECURD_INVALID, "it is larger than %s",
                             size_text(max_bytes).text);
    }
    return RECURD_OK;
}

recurd_status text_file_read(const char *path, size_t max_bytes, char **text, struct error *error)
{
    FILE *file = fopen(path, "rbe");
    if (!file)
        return error_set(error, RECURD_INVALID, "%s", strerror(errno));
    char *bytes = NULL;
    size_t size = 0;
    recurd_status status = text_file_read_bytes(file, max_bytes, &bytes, &size, error);
    fclose(file);
    if (status == RECURD_OK)
        status = text_file_decode(bytes, size, text, error);
    free(bytes);
    return status;
}

char *text_file_next_line(char **rest)
{
    char *line = strsep(rest, "\n");
    return line ? text_file_trim(line) : NULL;
}

char *text_file_trim(char *text)
{
    while (isspace((unsigned char)*text))
        text++;
    for (char *end = strchr(text, '\0'); end > text && isspace((unsigned char)end[-1]);)
        *--end = '\0';
    return text;
}
