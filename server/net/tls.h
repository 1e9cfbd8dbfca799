/*
 * The daemon's side of TLS: OpenSSL, as an engine for nng.
 *
 * nng's own engine is Mbed TLS, which is commonly built without locks. nng runs handshakes on many
 * threads, and a server's all use one private key, so that engine is safe only for clients.
 */
#ifndef SERVER_NET_TLS_H
#define SERVER_NET_TLS_H

#include "protocol/base/error.h"

/*
 * Reads a certificate chain and its key from PEM files, for the connections that follow. A NULL
 * `key_path` means that the key is in the same file. A failure changes nothing.
 */
recurd_status tls_load(const char *chain_path, const char *key_path, struct error *error);
void tls_unload(void);

/* Makes nng use this engine. Call it after opening a socket, and before making a listener. */
int tls_register(void);

#endif
