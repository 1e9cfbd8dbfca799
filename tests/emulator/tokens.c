#include "tests/emulator/tokens.h"

#include "tests/emulator/program.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

static const char *skip_blanks(const char *at)
{
    for (;;) {
        while (isspace(*at))
            at++;
        if (at[0] == '/' && at[1] == '/')
            at = strchrnul(at, '\n');
        else if (at[0] == '/' && at[1] == '*')
            at = strstr(at, "*/") + 2;
        else
            return at;
    }
}

static bool is_letter(char c)
{
    return isalnum(c) || c == '_' || c == '$' || c == '%';
}

/* An opcode keeps its dots, but a dot ends a directive, as in ".reg.b32". */
struct token token_peek(const char *cursor)
{
    const char *start = skip_blanks(cursor), *end = start + (*start != '\0');
    if (*start == '"')
        end = strchr(end, '"') + 1;
    else if (is_letter(*start) || *start == '.' || *start == '-')
        while (is_letter(*end) || (*end == '.' && *start != '.') ||
               (*end == ':' && (end[1] == ':' || end[-1] == ':')))
            end++;
    return (struct token){start, (int)(end - start)};
}

struct token token_next(const char **cursor)
{
    const struct token token = token_peek(*cursor);
    if (token.length == 0)
        die("the PTX ends too soon");
    *cursor = token.text + token.length;
    return token;
}

bool token_equals(struct token a, struct token b)
{
    return a.length == b.length && memcmp(a.text, b.text, a.length) == 0;
}

bool token_is(struct token token, const char *text)
{
    return token_equals(token, (struct token){text, (int)strlen(text)});
}

bool token_is_number(struct token token)
{
    return isdigit(*token.text) || *token.text == '-';
}

bool token_accept(const char **cursor, const char *text)
{
    return token_is(token_peek(*cursor), text) && token_next(cursor).length;
}

void token_expect(const char **cursor, const char *text)
{
    if (!token_accept(cursor, text))
        token_refuse(token_peek(*cursor), "syntax");
}

uint64_t token_number(const char **cursor)
{
    const struct token token = token_next(cursor);
    if (!token_is_number(token) || memchr(token.text, '.', token.length))
        token_refuse(token, "number");
    const bool is_float = token.length > 2 && token.text[0] == '0' && strchr("fFdD", token.text[1]);
    uint64_t value = is_float ? strtoull(token.text + 2, NULL, 16) : strtoull(token.text, NULL, 0);
    if (token_accept(cursor, "<")) {
        token_expect(cursor, "<");
        value <<= strtoull(token_next(cursor).text, NULL, 0);
    }
    return value;
}

void token_refuse(struct token token, const char *kind)
{
    die("unknown PTX %s \"%.*s\" in: %.*s", kind, token.length, token.text,
        (int)strcspn(token.text, ";\n"), token.text);
}
