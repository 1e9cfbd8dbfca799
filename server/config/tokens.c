#include "server/config/tokens.h"

#include "protocol/base/text_file.h"
#include "server/config/config_line.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    MIN_TOKEN_BYTES = 16,
    MIN_PADDED_BYTES = 24,
    MAX_TOKENS = 4096,
    MAX_FILE_BYTES = 1 << 20
};

static bool is_tenant_name(const char *name)
{
    size_t length = 0;
    while (isalnum((unsigned char)name[length]) || (name[length] && strchr("._-", name[length])))
        length++;
    return name[length] == '\0' && length <= LIMIT_TENANT_BYTES;
}

static recurd_status check_secret(const char *secret, struct error *error)
{
    const size_t length = strlen(secret);
    for (size_t i = 0; i < length; i++)
        if (!isgraph((unsigned char)secret[i]))
            return error_set(error, RECURD_INVALID, "a token is printable ASCII without spaces");
    if (length < MIN_TOKEN_BYTES || length > LIMIT_TOKEN_BYTES)
        return error_set(error, RECURD_INVALID,
                         "a token has %d to %d characters; make one with: openssl rand -hex 32",
                         MIN_TOKEN_BYTES, LIMIT_TOKEN_BYTES);
    return RECURD_OK;
}

static struct token *find_exactly(const struct tokens *tokens, const char *secret,
                                  const char *tenant)
{
    struct token *token = SLIST_FIRST(tokens);
    while (token &&
           (strcmp(token->secret, secret) != 0 || (tenant && strcmp(token->tenant, tenant) != 0)))
        token = SLIST_NEXT(token, link);
    return token;
}

/* A token in base64 may end in "=", which is then no separator. */
static bool stands_alone(const char *text)
{
    const char *separator = text + strcspn(text, " \t=:");
    const size_t padding = strspn(separator, "=");
    const size_t length = strlen(text);
    const bool base64 = length % 4 == 0 && length >= MIN_PADDED_BYTES;
    return !strchr("#;[\"'", text[0]) && separator[padding] == '\0' && (padding == 0 || base64);
}

static recurd_status add_line(struct tokens *read, char *text, struct error *error)
{
    struct config_line line = {.value = text};
    if (!stands_alone(text) && config_line_parse(text, &line, error))
        return error->status;
    if (!line.name && !line.value)
        return RECURD_OK;
    const char *tenant = line.value && line.name ? line.name : "";
    const char *secret = line.value ? line.value : line.name;
    if (!is_tenant_name(tenant))
        return error_set(error, RECURD_INVALID,
                         "a tenant's name has up to %d letters, digits, \".\", \"_\" and \"-\"",
                         LIMIT_TENANT_BYTES);
    if (check_secret(secret, error))
        return error->status;
    if (find_exactly(read, secret, NULL))
        return error_set(error, RECURD_INVALID, "an earlier line has the same token");

    struct token *token = calloc(1, sizeof *token);
    if (!token)
        return error_set(error, RECURD_NO_MEMORY, "no memory for a token");
    snprintf(token->tenant, sizeof token->tenant, "%s", tenant);
    snprintf(token->secret, sizeof token->secret, "%s", secret);
    SLIST_INSERT_HEAD(read, token, link);
    return RECURD_OK;
}

static recurd_status read_lines(struct tokens *read, char *text, struct error *error)
{
    int count = 0;
    int number = 1;
    for (char *line; (line = text_file_next_line(&text)); number++) {
        const struct token *latest = SLIST_FIRST(read);
        if (add_line(read, line, error))
            return error_wrap(error, "line %d", number);
        count += SLIST_FIRST(read) != latest;
        if (count > MAX_TOKENS)
            return error_set(error, RECURD_INVALID, "it has more than %d tokens", MAX_TOKENS);
    }
    return count > 0 ? RECURD_OK : error_set(error, RECURD_INVALID, "it has no token");
}

static void discard(struct token *token)
{
    explicit_bzero(token, sizeof *token);
    free(token);
}

recurd_status tokens_apply(struct tokens *tokens, char *text, struct error *error)
{
    struct tokens read = SLIST_HEAD_INITIALIZER(read);
    if (read_lines(&read, text, error)) {
        tokens_destroy(&read);
        return error->status;
    }
    for (struct token *old = SLIST_FIRST(tokens); old; old = SLIST_NEXT(old, link))
        old->revoked = !find_exactly(&read, old->secret, old->tenant);
    while (!SLIST_EMPTY(&read)) {
        struct token *token = SLIST_FIRST(&read);
        SLIST_REMOVE_HEAD(&read, link);
        if (find_exactly(tokens, token->secret, token->tenant))
            discard(token);
        else
            SLIST_INSERT_HEAD(tokens, token, link);
    }
    return RECURD_OK;
}

recurd_status tokens_load(struct tokens *tokens, const char *path, struct error *error)
{
    char *text = NULL;
    if (text_file_read(path, MAX_FILE_BYTES, &text, error))
        return error->status;
    const size_t length = strlen(text);
    const recurd_status status = tokens_apply(tokens, text, error);
    explicit_bzero(text, length);
    free(text);
    return status;
}

const struct token *tokens_find(const struct tokens *tokens, const char *secret)
{
    const size_t length = strlen(secret);
    const struct token *found = NULL;
    for (const struct token *token = SLIST_FIRST(tokens); token && length <= LIMIT_TOKEN_BYTES;
         token = SLIST_NEXT(token, link)) {
        volatile unsigned difference = 0;
        for (size_t i = 0; i <= length; i++)
            difference |= (unsigned char)(token->secret[i] ^ secret[i]);
        if (difference == 0 && !token->revoked)
            found = token;
    }
    return found;
}

void tokens_destroy(struct tokens *tokens)
{
    while (!SLIST_EMPTY(tokens)) {
        struct token *token = SLIST_FIRST(tokens);
        SLIST_REMOVE_HEAD(tokens, link);
        discard(token);
    }
}
