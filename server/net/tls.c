#include "server/net/tls.h"

#include <nng/nng.h>
#include <nng/supplemental/tls/engine.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <pthread.h>
#include <string.h>

struct nng_tls_engine_conn {
    SSL *ssl;
};

/* An engine is the whole process's, and so is what it serves. */
static struct {
    pthread_mutex_t lock;
    SSL_CTX *context;
    BIO_METHOD *through_nng;
} served = {.lock = PTHREAD_MUTEX_INITIALIZER};

static int write_bytes(BIO *bio, const char *bytes, size_t count, size_t *written)
{
    const int failure = nng_tls_engine_send(BIO_get_data(bio), (const uint8_t *)bytes, &count);
    BIO_clear_retry_flags(bio);
    if (failure == NNG_EAGAIN)
        BIO_set_retry_write(bio);
    *written = failure ? 0 : count;
    return !failure;
}

static int read_bytes(BIO *bio, char *bytes, size_t count, size_t *taken)
{
    const int failure = nng_tls_engine_recv(BIO_get_data(bio), (uint8_t *)bytes, &count);
    BIO_clear_retry_flags(bio);
    if (failure == NNG_EAGAIN)
        BIO_set_retry_read(bio);
    *taken = failure ? 0 : count;
    return !failure;
}

static long control(BIO *bio, int command, long number, void *pointer)
{
    (void)bio;
    (void)number;
    (void)pointer;
    return command == BIO_CTRL_FLUSH;
}

static int begin(nng_tls_engine_conn *connection, void *stream, nng_tls_engine_config *config)
{
    (void)config;
    pthread_mutex_lock(&served.lock);
    connection->ssl = SSL_new(served.context);
    pthread_mutex_unlock(&served.lock);
    BIO *bio = connection->ssl ? BIO_new(served.through_nng) : NULL;
    if (!bio) {
        ERR_clear_error();
        return NNG_ENOMEM;
    }
    BIO_set_data(bio, stream);
    BIO_set_init(bio, 1);
    SSL_set_bio(connection->ssl, bio, bio);
    SSL_set_accept_state(connection->ssl);
    return 0;
}

static void end(nng_tls_engine_conn *connection)
{
    SSL_free(connection->ssl);
}

/* Errors queue up by thread, and one left behind would fail another connection's next call. */
static int outcome(const nng_tls_engine_conn *connection, int result)
{
    if (result == 1)
        return 0;
    const int cause = SSL_get_error(connection->ssl, result);
    ERR_clear_error();
    if (cause == SSL_ERROR_WANT_READ || cause == SSL_ERROR_WANT_WRITE)
        return NNG_EAGAIN;
    return cause == SSL_ERROR_SSL ? NNG_ECRYPTO : NNG_ECONNSHUT;
}

static void say_goodbye(nng_tls_engine_conn *connection)
{
    if (connection->ssl && SSL_is_init_finished(connection->ssl))
        SSL_shutdown(connection->ssl);
    ERR_clear_error();
}

static int shake_hands(nng_tls_engine_conn *connection)
{
    return outcome(connection, SSL_do_handshake(connection->ssl));
}

static int receive_plain(nng_tls_engine_conn *connection, uint8_t *bytes, size_t *count)
{
    return outcome(connection, SSL_read_ex(connection->ssl, bytes, *count, count));
}

static int send_plain(nng_tls_engine_conn *connection, const uint8_t *bytes, size_t *count)
{
    return outcome(connection, SSL_write_ex(connection->ssl, bytes, *count, count));
}

static bool has_verified_peer(nng_tls_engine_conn *connection)
{
    (void)connection;
    return false; /* callers show tokens, not certificates */
}

static int begin_config(nng_tls_engine_config *config, nng_tls_mode mode)
{
    (void)config;
    return mode == NNG_TLS_MODE_SERVER ? 0 : NNG_ENOTSUP;
}

static void end_config(nng_tls_engine_config *config)
{
    (void)config;
}

static int set_authentication(nng_tls_engine_config *config, nng_tls_auth_mode mode)
{
    (void)config;
    return mode == NNG_TLS_AUTH_MODE_NONE ? 0 : NNG_ENOTSUP;
}

int tls_register(void)
{
    static nng_tls_engine_config_ops config = {
        .init = begin_config, .fini = end_config, .auth = set_authentication};
    static nng_tls_engine_conn_ops connection = {.size = sizeof(nng_tls_engine_conn),
                                                 .init = begin,
                                                 .fini = end,
                                                 .close = say_goodbye,
                                                 .handshake = shake_hands,
                                                 .recv = receive_plain,
                                                 .send = send_plain,
                                                 .verified = has_verified_peer};
    static const nng_tls_engine engine = {NNG_TLS_ENGINE_VERSION, &config, &connection, "openssl",
                                          OPENSSL_VERSION_TEXT,   false};
    if (!served.through_nng)
        served.through_nng = BIO_meth_new(BIO_TYPE_SOURCE_SINK, "nng");
    if (!served.through_nng)
        return NNG_ENOMEM;
    BIO_meth_set_write_ex(served.through_nng, write_bytes);
    BIO_meth_set_read_ex(served.through_nng, read_bytes);
    BIO_meth_set_ctrl(served.through_nng, control);
    return nng_tls_engine_register(&engine);
}

static recurd_status refuse(const char *path, const char *expected, struct error *error)
{
    const unsigned long code = ERR_peek_error();
    const char *reason = ERR_reason_error_string(code);
    if (ERR_SYSTEM_ERROR(code))
        error_set(error, RECURD_INVALID, "%s: %s", path, strerror(ERR_GET_REASON(code)));
    else
        error_set(error, RECURD_INVALID, "%s does not hold %s (%s)", path, expected,
                  reason ? reason : "no reason given");
    return error->status;
}

static recurd_status configure(SSL_CTX *context, const char *chain_path, const char *key_path,
                               struct error *error)
{
    static char no_password[] = ""; /* or OpenSSL would ask the terminal for one */
    SSL_CTX_set_default_passwd_cb_userdata(context, no_password);
    SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION);
    SSL_CTX_set_cipher_list(context, "ECDHE+AESGCM:ECDHE+CHACHA20");
    SSL_CTX_set_options(context, SSL_OP_NO_RENEGOTIATION | SSL_OP_NO_TICKET);
    SSL_CTX_set_num_tickets(context, 0);
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_mode(context, SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER);
    if (SSL_CTX_use_certificate_chain_file(context, chain_path) != 1)
        return refuse(chain_path, "a usable certificate in PEM form", error);
    if (SSL_CTX_use_PrivateKey_file(context, key_path, SSL_FILETYPE_PEM) != 1 ||
        SSL_CTX_check_private_key(context) != 1)
        return refuse(key_path, "the certificate's key, in PEM form and without a password", error);
    return RECURD_OK;
}

static void serve(SSL_CTX *context)
{
    pthread_mutex_lock(&served.lock);
    SSL_CTX_free(served.context); /* each of its connections has a reference of its own */
    served.context = context;
    pthread_mutex_unlock(&served.lock);
}

recurd_status tls_load(const char *chain_path, const char *key_path, struct error *error)
{
    /* nng's threads may still be freeing connections while the process exits. */
    OPENSSL_init_ssl(OPENSSL_INIT_NO_ATEXIT, NULL);
    SSL_CTX *context = SSL_CTX_new(TLS_server_method());
    const recurd_status status =
        context ? configure(context, chain_path, key_path ? key_path : chain_path, error)
                : error_set(error, RECURD_NO_MEMORY, "cannot start OpenSSL");
    ERR_clear_error();
    if (status == RECURD_OK)
        serve(context);
    else
        SSL_CTX_free(context);
    return status;
}

void tls_unload(void)
{
    serve(NULL);
}
