/*
 * The secrets of --token-file, and the tenant that each stands for. A line is "TENANT = TOKEN", or
 * a token alone for the default tenant, whose name is "". No message ever quotes the file.
 *
 * A file that cannot be read, has no token, or has a short or repeated one is RECURD_INVALID.
 */
#ifndef SERVER_CONFIG_TOKENS_H
#define SERVER_CONFIG_TOKENS_H

#include "protocol/base/error.h"
#include "protocol/base/limits.h"

#include <stdbool.h>
#include <sys/queue.h>

/* A token stays allocated until tokens_destroy(), so connections may point to a revoked one. */
struct token {
    SLIST_ENTRY(token) link;
    bool revoked;
    char tenant[LIMIT_TENANT_BYTES + 1];
    char secret[LIMIT_TOKEN_BYTES + 1]; /* padded with zeros */
};

SLIST_HEAD(tokens, token);

/* Revokes what the file no longer has, and adds what is new. A failure changes nothing. */
recurd_status tokens_load(struct tokens *tokens, const char *path, struct error *error);

/* The same for a decoded text, which is cut up. */
recurd_status tokens_apply(struct tokens *tokens, char *text, struct error *error);

/* NULL unless it is a valid secret. The time taken does not tell how much of it was right. */
const struct token *tokens_find(const struct tokens *tokens, const char *secret);

void tokens_destroy(struct tokens *tokens);

#endif
