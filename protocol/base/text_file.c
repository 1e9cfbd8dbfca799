#include "protocol/base/text_file.h"

#include "protocol/base/size.h"

#include <ctype.h>
#include <errno.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static char *put_utf8(char *out, uint32_t character)
{
    static const uint8_t leads[] = {0, 0xc0, 0xe0, 0xf0};
    const int more = (character >= 0x80) + (character >= 0x800) + (character >= 0x10000);
    *out++ = (char)(leads[more] | character >> 6 * more);
    for (int i = more - 1; i >= 0; i--)
        *out++ = (char)(0x80 | (character >> 6 * i & 0x3f));
    return out;
}

static size_t from_utf16(const uint8_t *bytes, size_t size, bool big_endian, char *text)
{
    char *out = text;
    uint32_t high = 0;
    for (size_t at = 0; at + 1 < size; at += 2) {
        const uint32_t unit = (uint32_t)bytes[at + !big_endian] << 8 | bytes[at + big_endian];
        if ((unit & 0xf800) != 0xd800)
            out = put_utf8(out, unit);
        else if (unit >= 0xdc00 && high)
            out = put_utf8(out, 0x10000 + ((high & 0x3ff) << 10 | (unit & 0x3ff)));
        high = (unit & 0xfc00) == 0xd800 ? unit : 0;
    }
    return (size_t)(out - text);
}

/* Each replacement is no longer than what it replaces. */
static void tidy(char *text)
{
    static const char *const replacements[][2] = {
        {"\r\r\n", "\n"}, {"\r\n", "\n"}, {"\r", "\n"},    {"\x1a", ""}, /* DOS's end of file */
        {"\ufeff", ""},   {"\u200b", ""}, {"\u00a0", " "}, {"\u2009", " "}, {"\u202f", " "},
    };
    const size_t count = sizeof replacements / sizeof replacements[0];
    char *out = text;
    while (*text) {
        size_t i = isprint((unsigned char)*text) ? count : 0;
        while (i < count && strncmp(text, replacements[i][0], strlen(replacements[i][0])) != 0)
            i++;
        if (i == count) {
            *out++ = *text++;
            continue;
        }
        text += strlen(replacements[i][0]);
        out = mempcpy(out, replacements[i][1], strlen(replacements[i][1]));
    }
    *out = '\0';
}

recurd_status text_file_decode(const char *bytes, size_t size, char **text, struct error *error)
{
    char *decoded = calloc(size + size / 2 + 1, 1);
    if (!decoded)
        return error_set(error, RECURD_NO_MEMORY, "no memory for %s of text", size_text(size).text);
    const bool big_endian = size >= 2 && (memcmp(bytes, "\xfe\xff", 2) == 0 || bytes[0] == 0);
    const bool little_endian = size >= 2 && (memcmp(bytes, "\xff\xfe", 2) == 0 || bytes[1] == 0);
    if (big_endian || little_endian)
        size = from_utf16((const uint8_t *)bytes, size, big_endian, decoded);
    else if (size > 0)
        memcpy(decoded, bytes, size);
    while (size > 0 && decoded[size - 1] == '\0')
        size--;
    if (strlen(decoded) != size) {
        free(decoded);
        return error_set(error, RECURD_INVALID, "it is not text: it holds NUL bytes");
    }
    tidy(decoded);
    *text = decoded;
    return RECURD_OK;
}

static recurd_status read_all(FILE *file, size_t max_bytes, char **bytes, size_t *size,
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
    recurd_status status = read_all(file, max_bytes, &bytes, &size, error);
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
