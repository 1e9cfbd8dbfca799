#include "protocol/wire/address.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#define TLS_SCHEME "tls+tcp://"

enum {
    SCHEME_BYTES = sizeof "ipc://" - 1,
    MAX_PATH_BYTES = sizeof(((struct sockaddr_un *)0)->sun_path) - 1
};

static bool is_host_and_port(const char *text)
{
    const char *colon = strrchr(text, ':');
    if (!colon || strchr(text, '/'))
        return false;
    const size_t digits = strspn(colon + 1, "0123456789");
    return digits > 0 && colon[1 + digits] == '\0';
}

static recurd_status set_path(struct address *address, const char *path, struct error *error)
{
    if (path[0] == '\0')
        return error_set(error, RECURD_INVALID, "the socket's path is empty");
    if (strlen(path) > MAX_PATH_BYTES)
        return error_set(error, RECURD_INVALID,
                         "the socket's path has %zu bytes, but the system allows %d: %s",
                         strlen(path), MAX_PATH_BYTES, path);
    snprintf(address->url, sizeof address->url, "ipc://%s", path);
    return RECURD_OK;
}

static recurd_status set_host(struct address *address, const char *scheme, const char *host,
                              struct error *error)
{
    char trimmed[ADDRESS_BYTES - sizeof TLS_SCHEME];
    const size_t length = (size_t)snprintf(trimmed, sizeof trimmed, "%s", host);
    if (length > 0 && length < sizeof trimmed && trimmed[length - 1] == '/')
        trimmed[length - 1] = '\0';
    if (length >= sizeof trimmed || !is_host_and_port(trimmed) ||
        strtoul(strrchr(trimmed, ':') + 1, NULL, 10) > 65535)
        return error_set(error, RECURD_INVALID,
                         "\"%s\" is not HOST:PORT with a port up to 65535, such as 127.0.0.1:7411",
                         host);
    snprintf(address->url, sizeof address->url, "%s%s", scheme, trimmed);
    return RECURD_OK;
}

static recurd_status set_default(struct address *address, struct error *error)
{
    const char *runtime = getenv("XDG_RUNTIME_DIR");
    struct stat status;
    char path[ADDRESS_BYTES];
    /* After su, the variable may still name the previous user's folder. */
    if (runtime && runtime[0] == '/' && stat(runtime, &status) == 0 && status.st_uid == geteuid())
        snprintf(path, sizeof path, "%s/recurd/recurd.sock", runtime);
    else
        snprintf(path, sizeof path, "/tmp/recurd-%u/recurd.sock", geteuid());
    address->is_default = true;
    return set_path(address, path, error);
}

recurd_status address_parse(const char *text, struct address *address, struct error *error)
{
    *address = (struct address){0};
    if (!text)
        return set_default(address, error);
    if (strncasecmp(text, "ipc://", SCHEME_BYTES) == 0)
        return set_path(address, text + SCHEME_BYTES, error);
    if (strncasecmp(text, "tcp://", SCHEME_BYTES) == 0)
        return set_host(address, "tcp://", text + SCHEME_BYTES, error);
    if (strncasecmp(text, "tls://", SCHEME_BYTES) == 0 ||
        strncasecmp(text, TLS_SCHEME, strlen(TLS_SCHEME)) == 0)
        return set_host(address, TLS_SCHEME, strstr(text, "//") + 2, error);
    if (strstr(text, "://"))
        return error_set(error, RECURD_INVALID,
                         "\"%s\" is neither ipc://PATH, tcp://HOST:PORT nor tls://HOST:PORT", text);
    return is_host_and_port(text) ? set_host(address, "tcp://", text, error)
                                  : set_path(address, text, error);
}

const char *address_path(const struct address *address)
{
    return strncmp(address->url, "ipc://", SCHEME_BYTES) == 0 ? address->url + SCHEME_BYTES : NULL;
}

bool address_is_tls(const struct address *address)
{
    return strncmp(address->url, TLS_SCHEME, strlen(TLS_SCHEME)) == 0;
}

void address_host(const struct address *address, char host[ADDRESS_BYTES])
{
    const char *start = strstr(address->url, "//") + 2;
    const char *end = strrchr(start, ':');
    const bool bracketed = *start == '[' && end[-1] == ']';
    snprintf(host, ADDRESS_BYTES, "%.*s", (int)(end - start) - 2 * bracketed, start + bracketed);
}

void address_folder(const struct address *address, char folder[ADDRESS_BYTES])
{
    const char *path = address->url + SCHEME_BYTES;
    const char *slash = strrchr(path, '/');
    if (slash)
        snprintf(folder, ADDRESS_BYTES, "%.*s", slash == path ? 1 : (int)(slash - path), path);
    else
        snprintf(folder, ADDRESS_BYTES, ".");
}

recurd_status address_check_private(const struct address *address, struct error *error)
{
    if (!address->is_default)
        return RECURD_OK;
    char folder[ADDRESS_BYTES];
    address_folder(address, folder);
    struct stat status;
    if (lstat(folder, &status) != 0)
        return RECURD_OK;
    if (!S_ISDIR(status.st_mode) || status.st_uid != geteuid() ||
        (status.st_mode & (S_IWGRP | S_IWOTH)))
        return error_set(error, RECURD_UNAVAILABLE,
                         "%s is not a folder that only this user can write; remove it, or give "
                         "another address",
                         folder);
    return RECURD_OK;
}
