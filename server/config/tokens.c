#include "server/config/tokens.h"

#include "protocol/base/text_file.h"
#include "settings/name_value.h"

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

/* The tokens of one file, while it is read. */
struct token_list {
    struct tokens tokens;
    int count;
};

static bool is_tenant_name(const char *name, size_t length)
{
    for (size_t i = 0; i < length; i++)
        if (!isalnum((unsigned char)name[i]) && !strchr("._-", name[i]))
            return false;
    return length <= LIMIT_TENANT_BYTES;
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

/* Whether the line is a token with no tenant. In base64 it may end in "=", which is padding. */
static bool stands_alone(const struct name_value *entry)
{
    const char *rest = entry->name + entry->name_length;
    const size_t length = strlen(entry->name);
    return !entry->value ||
           (rest[strspn(rest, "=")] == '\0' && length % 4 == 0 && length >= MIN_PADDED_BYTES);
}

static recurd_status add_token(const struct name_value *entry, void *context, struct error *error)
{
    struct token_list *list = context;
    const size_t tenant_length = stands_alone(entry) ? 0 : entry->name_length;
    const char *secret = tenant_length > 0 ? entry->value : entry->name;
    if (!is_tenant_name(entry->name, tenant_length))
        return error_set(error, RECURD_INVALID,
                         "a tenant's name has up to %d letters, digits, \".\", \"_\" and \"-\"",
                         LIMIT_TENANT_BYTES);
    if (check_secret(secret, error))
        return error->status;
    if (find_exactly(&list->tokens, secret, NULL))
        return error_set(error, RECURD_INVALID, "an earlier line has the same token");
    if (++list->count > MAX_TOKENS)
        return error_set(error, RECURD_INVALID, "a file has at most %d tokens", MAX_TOKENS);

    struct token *token = calloc(1, sizeof *token);
    if (!token)
        return error_set(error, RECURD_NO_MEMORY, "no memory for a token");
    memcpy(token->tenant, entry->name, tenant_length);
    snprintf(token->secret, sizeof token->secret, "%s", secret);
    SLIST_INSERT_HEAD(&list->tokens, token, link);
    return RECURD_OK;
}

static void discard(struct token *token)
{
    explicit_bzero(token, sizeof *token);
    free(token);
}

recurd_status tokens_apply(struct tokens *tokens, char *text, struct error *error)
{
    struct token_list list = {0};
    if (name_value_read(text, NULL, add_token, &list, error)) {
        tokens_destroy(&list.tokens);
        return error->status;
    }
    if (list.count == 0)
        return error_set(error, RECURD_INVALID, "it has no token");
    for (struct token *old = SLIST_FIRST(tokens); old; old = SLIST_NEXT(old, link))
        old->revoked = !find_exactly(&list.tokens, old->secret, old->tenant);
    while (!SLIST_EMPTY(&list.tokens)) {
        struct token *token = SLIST_FIRST(&list.tokens);
        SLIST_REMOVE_HEAD(&list.tokens, link);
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
