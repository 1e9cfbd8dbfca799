/*
 * Who may connect, as which tenant, and who may attach; docs/guides/access.md has the rules. A
 * connection is admitted by its user, shows its token in `hello`, and then has each request checked
 * against its command's right. Every refusal is RECURD_DENIED.
 */
#ifndef SERVER_NET_ACCESS_H
#define SERVER_NET_ACCESS_H

#include "protocol/wire/address.h"
#include "protocol/wire/command.h"
#include "server/config/options.h"
#include "server/config/tokens.h"

#include <sys/types.h>

#define ACCESS_NO_USER ((uid_t)-1)

enum {
    ACCESS_MAX_USERS = 64
};

struct access_users {
    uid_t ids[ACCESS_MAX_USERS];
    size_t count;
};

struct access_policy {
    const struct options *options;
    struct access_users allowed;
    struct access_users attachers;
    struct tokens tokens;
};

/* What one connection has shown. */
struct access_credentials {
    uid_t user;                /* ACCESS_NO_USER over a network */
    const struct token *token; /* NULL until a hello had a valid one */
    bool barred;               /* it gave a wrong token, and gets no second try */
};

/*
 * Parses --listen into `address`, reads the tokens and the certificate, and refuses options that
 * would expose the daemon, before anything listens. The access must be closed even if this fails.
 */
recurd_status access_open(struct access_policy *access, const struct options *options,
                          struct address *address, struct error *error);
void access_close(struct access_policy *access);

/* Reads the certificate and the token file again. */
void access_reload(struct access_policy *access);

/* Whether a peer on a Unix socket may connect; a refusal is logged. Any thread may call this. */
bool access_admits(const struct access_policy *access, uid_t user);

/* The socket is private, unless users are listed; then access_admits() keeps the rest out. */
mode_t access_socket_mode(const struct access_policy *access);

static inline bool access_is_granted(const struct access_policy *access,
                                     const struct access_credentials *credentials)
{
    return !access->options->token_file || (credentials->token && !credentials->token->revoked);
}

static inline const char *access_tenant(const struct access_credentials *credentials)
{
    return credentials->token ? credentials->token->tenant : "";
}

/* RECURD_DENIED, saying what the credentials lack. */
recurd_status access_deny(const struct access_credentials *credentials, struct error *error);

/* Whether the caller may send this request. A hello's token is added to the credentials. */
recurd_status access_check(const struct access_policy *access,
                           struct access_credentials *credentials, enum command command,
                           const void *body, struct error *error);

#endif
