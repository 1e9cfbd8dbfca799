#include "server/config/config_line.h"

#include "protocol/base/text_file.h"

#include <stdbool.h>
#include <string.h>

#define BLANKS " \t"

static bool starts_with(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0;
}

static bool is_comment(const char *text)
{
    return *text == '#' || *text == ';' || starts_with(text, "//");
}

static bool says_nothing(const char *text)
{
    const char *after_section = *text == '[' ? strchr(text, ']') : NULL;
    if (after_section)
        text = after_section + 1 + strspn(after_section + 1, BLANKS);
    return *text == '\0' || is_comment(text) || strcmp(text, "---") == 0;
}

static recurd_status read_value(char *text, char **value, struct error *error)
{
    static const char *const quotes[][2] = {
        {"\"", "\""}, {"'", "'"}, {"\u201c", "\u201d"}, {"\u2018", "\u2019"}};
    for (size_t i = 0; i < sizeof quotes / sizeof quotes[0]; i++) {
        if (!starts_with(text, quotes[i][0]))
            continue;
        *value = text + strlen(quotes[i][0]);
        char *end = strstr(*value, quotes[i][1]);
        if (!end)
            return error_set(error, RECURD_INVALID, "the closing quote is missing");
        const char *rest = text_file_trim(end + strlen(quotes[i][1]));
        *end = '\0';
        if (*rest && !is_comment(rest))
            return error_set(error, RECURD_INVALID, "something follows the closing quote");
        return RECURD_OK;
    }

    /* Within a value, a comment's mark counts only after a space. */
    for (char *at = text; *at; at++) {
        if ((*at == '#' || *at == ';') && (at == text || strchr(BLANKS, at[-1]))) {
            *at = '\0';
            break;
        }
    }
    *value = text_file_trim(text);
    return RECURD_OK;
}

recurd_status config_line_parse(char *text, struct config_line *line, struct error *error)
{
    *line = (struct config_line){0};
    if (says_nothing(text))
        return RECURD_OK;
    if (starts_with(text, "export "))
        text = text_file_trim(text + strlen("export "));

    char *end = text + strcspn(text, BLANKS "=:");
    if (end == text)
        return error_set(error, RECURD_INVALID, "it does not start with a name");
    char *rest = end + strspn(end, BLANKS);
    /* In "metrics :9411" the colon is part of the value. */
    const bool separated =
        *rest == '=' || (*rest == ':' && (rest == end || strchr(BLANKS, rest[1])));
    if (separated)
        rest += 1 + strspn(rest + 1, BLANKS);
    const bool alone = !separated && (*rest == '\0' || *rest == '#' || *rest == ';');
    *end = '\0';
    line->name = text;
    return alone ? RECURD_OK : read_value(rest, &line->value, error);
}
