#include "settings/name_value.h"

#include "protocol/base/text_file.h"

#include <stdbool.h>
#include <string.h>
#include <strings.h>

#define BLANKS " \t"

static bool starts_with(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0;
}

/* "//" needs a blank in its line, because a token in base64 may start with two slashes. */
static bool is_blank_or_comment(const char *text)
{
    return strchr("#;", *text) || strcmp(text, "---") == 0 ||
           (starts_with(text, "//") && (!text[2] || strpbrk(text, BLANKS)));
}

static recurd_status read_value(char *text, const char **value, struct error *error)
{
    if (*text == '"' || *text == '\'') {
        char *end = strchr(text + 1, *text);
        if (!end)
            return error_set(error, RECURD_INVALID, "the closing quote is missing");
        if (!is_blank_or_comment(text_file_trim(end + 1)))
            return error_set(error, RECURD_INVALID, "something follows the closing quote");
        *end = '\0';
        *value = text + 1;
        return RECURD_OK;
    }
    /* Within a value, "#" and ";" start a comment only after a blank. */
    char *end = text;
    while (*end && !(strchr("#;", *end) && (end == text || strchr(BLANKS, end[-1]))))
        end++;
    *end = '\0';
    *value = text_file_trim(text);
    return RECURD_OK;
}

static recurd_status read_entry(char *text, struct name_value *entry, struct error *error)
{
    if (starts_with(text, "export "))
        text = text_file_trim(text + strlen("export "));
    entry->name = text;
    entry->name_length = strcspn(text, BLANKS "=:");
    entry->value = NULL;
    if (entry->name_length == 0)
        return error_set(error, RECURD_INVALID, "it does not start with a name");

    char *end = text + entry->name_length;
    char *rest = end + strspn(end, BLANKS);
    /* In "metrics :9411" the colon is part of the value. */
    if (*rest == '=' || (*rest == ':' && (rest == end || strchr(BLANKS, rest[1]))))
        return read_value(rest + 1 + strspn(rest + 1, BLANKS), &entry->value, error);
    if (!strchr("#;", *rest))
        return read_value(rest, &entry->value, error);
    *end = '\0';
    return RECURD_OK;
}

/* Text pasted from a web page has these, and they would silently become part of a path. */
static recurd_status refuse_look_alikes(const char *text, struct error *error)
{
    static const char *const look_alikes[][2] = {
        {"\u00a0", "a no-break space (U+00A0)"},   {"\u202f", "a no-break space (U+202F)"},
        {"\u200b", "a zero-width space (U+200B)"}, {"\ufeff", "a byte order mark (U+FEFF)"},
        {"\u201c", "a curly quote (U+201C)"},      {"\u2018", "a curly quote (U+2018)"},
    };
    for (size_t i = 0; i < sizeof look_alikes / sizeof *look_alikes; i++)
        if (strstr(text, look_alikes[i][0]))
            return error_set(error, RECURD_INVALID, "it has %s; type the line again in plain text",
                             look_alikes[i][1]);
    return RECURD_OK;
}

recurd_status name_value_read(char *text, const char *section, name_value_fn *visit, void *context,
                              struct error *error)
{
    struct name_value entry = {.line = 1};
    bool inside = !section;
    for (char *line; (line = text_file_next_line(&text)); entry.line++) {
        char *section_end = *line == '[' ? strchr(line, ']') : NULL;
        if (section_end && is_blank_or_comment(text_file_trim(section_end + 1))) {
            *section_end = '\0';
            inside = !section || strcasecmp(text_file_trim(line + 1), section) == 0;
        } else if (inside && !is_blank_or_comment(line) &&
                   (read_entry(line, &entry, error) || refuse_look_alikes(line, error) ||
                    visit(&entry, context, error))) {
            return error_wrap(error, "line %d", entry.line);
        }
    }
    return RECURD_OK;
}
