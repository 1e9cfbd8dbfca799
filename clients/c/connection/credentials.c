#include "clients/c/connection/credentials.h"

#include "protocol/base/text_file.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    MAX_FILE_BYTES = 64 << 10
};

static const char *variable(const char *name)
{
    const char *value = getenv(name);
    return value && value[0] ? value : NULL;
}

/* Spaces and line ends around a token are the editor's or the shell's. */
static recurd_status set_token(struct credentials *credentials, const char *text,
                               struct error *error)
{
    static const char spaces[] = " \t\r\n";
    text += strspn(text, spaces);
    size_t length = 0;
    while (isgraph((unsigned char)text[length]))
        length++;
    if (text[length + strspn(text + length, spaces)] != '\0' || length > LIMIT_TOKEN_BYTES)
        return error_set(error, RECURD_INVALID,
                         "a token is one word of up to %d ASCII characters, without its tenant's "
                         "name",
                         LIMIT_TOKEN_BYTES);
    snprintf(credentials->token, sizeof credentials->token, "%.*s", (int)length, text);
    return RECURD_OK;
}

static recurd_status read_token(struct credentials *credentials, const char *path,
                                struct error *error)
{
    char *text = NULL;
    if (text_file_read(path, MAX_FILE_BYTES, &text, error))
        return error_wrap(error, "cannot read the token file %s", path);
    const char *token = "";
    int count = 0;
    for (char *rest = text, *line; (line = text_file_next_line(&rest));) {
        if (line[0] && line[0] != '#') {
            token = line;
            count++;
        }
    }
    const recurd_status status =
        count == 1 ? set_token(credentials, token, error)
                   : error_set(error, RECURD_INVALID, "it must hold one token, not %d", count);
    free(text);
    return status ? error_wrap(error, "the token file %s", path) : RECURD_OK;
}

static recurd_status find_ca_file(const char *given, struct credentials *credentials,
                                  struct error *error)
{
    static const char *const bundles[] = {"/etc/ssl/certs/ca-certificates.crt",
                                          "/etc/pki/tls/certs/ca-bundle.crt",
                                          "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"};
    const char *path = given ? given : variable("RECURD_TLS_CA");
    path = path ? path : variable("SSL_CERT_FILE");
    for (size_t i = 0; !path && i < sizeof bundles / sizeof bundles[0]; i++)
        path = access(bundles[i], R_OK) == 0 ? bundles[i] : NULL;
    if (!path)
        return error_set(error, RECURD_INVALID,
                         "no certificate authorities were found; set RECURD_TLS_CA");
    /* A later connection may be made from another folder. */
    if (!realpath(path, credentials->ca_file))
        return error_set(error, RECURD_INVALID, "cannot read the certificate authorities in %s: %s",
                         path, strerror(errno));
    return RECURD_OK;
}

recurd_status credentials_find(const recurd_connect_options *options, const struct address *address,
                               struct credentials *credentials, struct error *error)
{
    *credentials = (struct credentials){0};
    const bool given = options->token || options->token_file;
    const char *token = given ? options->token : variable("RECURD_TOKEN");
    const char *path = given ? options->token_file : variable("RECURD_TOKEN_FILE");
    if (token ? set_token(credentials, token, error) : path && read_token(credentials, path, error))
        return error->status;
    if (options->tls_ca && !address_is_tls(address))
        return error_set(
            error, RECURD_INVALID,
            "%s would not be encrypted; a certificate authority is for tls://HOST:PORT",
            address->url);
    return address_is_tls(address) ? find_ca_file(options->tls_ca, credentials, error) : RECURD_OK;
}
