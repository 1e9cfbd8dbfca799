#include "server/net/access.h"

#include "server/net/tls.h"
#include "server/observe/log.h"

#include <netdb.h>
#include <netinet/in.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    NAME_BYTES = 256
};

/* Takes the next name of a list such as "a, b" or ["a", "b"]. */
static bool next_name(const char **list, char name[NAME_BYTES])
{
    static const char separators[] = ", \t;[]\"'";
    if (!*list)
        return false;
    *list += strspn(*list, separators);
    const size_t length = strcspn(*list, separators);
    snprintf(name, NAME_BYTES, "%.*s", (int)length, *list);
    *list += length;
    return length > 0;
}

static recurd_status read_users(const char *list, struct access_users *users, struct error *error)
{
    for (char name[NAME_BYTES]; next_name(&list, name);) {
        char *end = NULL;
        const unsigned long number = strtoul(name, &end, 10);
        const bool numeric = *end == '\0' && number < ACCESS_NO_USER;
        const struct passwd *entry = numeric ? NULL : getpwnam(name);
        if (!numeric && !entry)
            return error_set(error, RECURD_INVALID,
                             "there is no user \"%s\"; give names or numeric ids", name);
        if (users->count == ACCESS_MAX_USERS)
            return error_set(error, RECURD_INVALID, "at most %d users may be listed",
                             ACCESS_MAX_USERS);
        users->ids[users->count++] = numeric ? (uid_t)number : entry->pw_uid;
    }
    return RECURD_OK;
}

static bool is_listed(const struct access_users *users, uid_t user)
{
    for (size_t i = 0; i < users->count; i++)
        if (users->ids[i] == user)
            return true;
    return false;
}

static bool is_shared(const struct access_policy *access)
{
    return access->allowed.count + access->attachers.count > 0;
}

static bool is_loopback(const struct sockaddr *address)
{
    if (address->sa_family == AF_INET)
        return ntohl(((const struct sockaddr_in *)address)->sin_addr.s_addr) >> IN_CLASSA_NSHIFT ==
               IN_LOOPBACKNET;
    return address->sa_family == AF_INET6 &&
           IN6_IS_ADDR_LOOPBACK(&((const struct sockaddr_in6 *)address)->sin6_addr);
}

/* A host name is local only if all its addresses are loopback addresses. */
static bool stays_on_this_host(const struct address *address)
{
    char host[ADDRESS_BYTES];
    struct addrinfo *found = NULL;
    address_host(address, host);
    if (host[0] == '\0' || strcmp(host, "*") == 0 ||
        getaddrinfo(host, NULL, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found) != 0)
        return false;
    bool local = true;
    for (const struct addrinfo *each = found; each; each = each->ai_next)
        local &= is_loopback(each->ai_addr);
    freeaddrinfo(found);
    return local;
}

static recurd_status check_exposure(const struct options *options, const struct address *address,
                                    struct error *error)
{
    const bool tls = address_is_tls(address);
    if (tls && !options->tls_cert)
        return error_set(error, RECURD_INVALID, "%s needs --tls-cert", address->url);
    if (!tls && (options->tls_cert || options->tls_key))
        return error_set(error, RECURD_INVALID,
                         "%s would not be encrypted; --tls-cert and --tls-key need --listen "
                         "tls://HOST:PORT",
                         address->url);
    if (address_path(address) || (tls && options->token_file))
        return RECURD_OK;

    const bool local = stays_on_this_host(address);
    if (!local && !options->insecure)
        return error_set(error, RECURD_INVALID,
                         "%s is not a loopback address, so it needs %s%s%s; on a network that you "
                         "trust, --insecure goes without",
                         address->url, options->token_file ? "" : "--token-file",
                         options->token_file || tls ? "" : ", and ",
                         tls ? "" : "tls:// with --tls-cert");
    if (!options->token_file)
        log_line(LOG_LEVEL_WARNING, "%s can read and change every sequence; see --token-file",
                 local ? "every user of this host" : "whoever reaches the port");
    else if (!local)
        log_line(LOG_LEVEL_WARNING, "tokens and tensors cross the network unencrypted");
    return RECURD_OK;
}

static recurd_status load_tokens(struct access_policy *access, struct error *error)
{
    const char *path = access->options->token_file;
    struct stat status;
    if (tokens_load(&access->tokens, path, error))
        return error_wrap(error, "--token-file %s", path);
    if (stat(path, &status) == 0 && (status.st_mode & (S_IROTH | S_IWOTH)))
        log_line(LOG_LEVEL_WARNING, "other users can open %s; run chmod o-rw on it", path);
    return RECURD_OK;
}

recurd_status access_open(struct access_policy *access, const struct options *options,
                          struct address *address, struct error *error)
{
    *access = (struct access_policy){.options = options};
    if (address_parse(options->listen, address, error))
        return error_wrap(error, "--listen");
    if (read_users(options->allow_users, &access->allowed, error))
        return error_wrap(error, "--allow-users");
    if (read_users(options->attach_users, &access->attachers, error))
        return error_wrap(error, "--attach-users");
    if (is_shared(access) && (address->is_default || !address_path(address)))
        return error_set(error, RECURD_INVALID,
                         "--allow-users and --attach-users need a Unix socket that they can reach, "
                         "such as --listen /run/recurd/recurd.sock");
    if (check_exposure(options, address, error) ||
        (options->token_file && load_tokens(access, error)))
        return error->status;
    if (options->tls_cert && tls_load(options->tls_cert, options->tls_key, error))
        return error_wrap(error, "cannot use TLS");
    return RECURD_OK;
}

void access_close(struct access_policy *access)
{
    tokens_destroy(&access->tokens);
    tls_unload();
}

void access_reload(struct access_policy *access)
{
    const struct options *options = access->options;
    struct error error;
    if (options->tls_cert && tls_load(options->tls_cert, options->tls_key, &error))
        log_line(LOG_LEVEL_ERROR, "%s; the certificate stays as it was", error.message);
    else if (options->tls_cert)
        log_line(LOG_LEVEL_INFO, "read %s again", options->tls_cert);
    if (options->token_file && load_tokens(access, &error))
        log_line(LOG_LEVEL_ERROR, "%s; the tokens stay as they were", error.message);
    else if (options->token_file)
        log_line(LOG_LEVEL_INFO, "read %s again", options->token_file);
}

/* Root could read the daemon's memory in any case. */
static bool is_owner(uid_t user)
{
    return user == geteuid() || user == 0;
}

static bool is_trusted(const struct access_policy *access, uid_t user)
{
    return is_owner(user) || is_listed(&access->attachers, user);
}

bool access_admits(const struct access_policy *access, uid_t user)
{
    static struct log_throttle throttle;
    if (is_trusted(access, user) || is_listed(&access->allowed, user))
        return true;
    if (log_throttle_allows(&throttle))
        log_line(LOG_LEVEL_WARNING, "turned away user %u, who is not in --allow-users", user);
    return false;
}

mode_t access_socket_mode(const struct access_policy *access)
{
    return is_shared(access) ? 0666 : 0600;
}

recurd_status access_deny(const struct access_credentials *credentials, struct error *error)
{
    if (credentials->token)
        return error_set(error, RECURD_DENIED, "this connection's token has been revoked");
    if (credentials->barred)
        return error_set(error, RECURD_DENIED, "the token is not one of this daemon's");
    return error_set(error, RECURD_DENIED,
                     "this daemon needs a token, in the first request, hello; its clients read "
                     "RECURD_TOKEN or RECURD_TOKEN_FILE");
}

static recurd_status check_token(const struct access_policy *access,
                                 struct access_credentials *credentials, const char *secret,
                                 struct error *error)
{
    static struct log_throttle throttle;
    const struct token *token = credentials->barred ? NULL : tokens_find(&access->tokens, secret);
    if (credentials->token && token != credentials->token && !credentials->token->revoked)
        return error_set(error, RECURD_DENIED, "a connection cannot change its token");
    if (!credentials->token) {
        credentials->token = token;
        credentials->barred = !token;
    }
    if (credentials->barred && log_throttle_allows(&throttle))
        log_line(LOG_LEVEL_WARNING, "turned away a caller with a wrong token");
    return RECURD_OK;
}

/* Whoever maps the pool can read and write every sequence in it, of every tenant. */
static recurd_status check_attach(const struct access_policy *access,
                                  const struct access_credentials *credentials, struct error *error)
{
    if (credentials->user != ACCESS_NO_USER && !is_trusted(access, credentials->user))
        return error_set(error, RECURD_DENIED,
                         "user %u may not attach, which opens every sequence to it; use shared "
                         "buffers, or add the user to --attach-users",
                         credentials->user);
    const char *tenant = access_tenant(credentials);
    const char *list = access->options->attach_tenants;
    bool listed = tenant[0] == '\0';
    for (char name[NAME_BYTES]; !listed && next_name(&list, name);)
        listed = strcmp(name, tenant) == 0;
    if (!listed)
        return error_set(
            error, RECURD_DENIED,
            "tenant \"%s\" may not attach, which opens every tenant's sequences to it; "
            "use shared buffers, or add the tenant to --attach-tenants",
            tenant);
    return RECURD_OK;
}

recurd_status access_check(const struct access_policy *access,
                           struct access_credentials *credentials, enum command command,
                           const void *body, struct error *error)
{
    const enum command_right right = command_table[command].right;
    const char *secret = right == RIGHT_GREET ? ((const struct hello_request *)body)->token : NULL;
    if (secret && access->options->token_file && check_token(access, credentials, secret, error))
        return error->status;
    if (!access_is_granted(access, credentials))
        return access_deny(credentials, error);
    if (right == RIGHT_GREET || right == RIGHT_USE)
        return RECURD_OK;
    if (right == RIGHT_ATTACH)
        return check_attach(access, credentials, error);
    if (right == RIGHT_OWN)
        return is_owner(credentials->user)
                   ? RECURD_OK
                   : error_set(error, RECURD_DENIED,
                               "%s reads every tenant's data, so it needs the daemon's own user or "
                               "root, on a Unix socket",
                               command_name(command));
    return error_set(error, RECURD_DENIED, "nobody may send %s", command_name(command));
}
