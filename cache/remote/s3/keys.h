/*
 * The keys that sign requests, from the first of these sources that is set up:
 *
 *   1. AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_SESSION_TOKEN;
 *   2. a credentials file, if AWS_PROFILE or AWS_SHARED_CREDENTIALS_FILE names it;
 *   3. a web identity, AWS_WEB_IDENTITY_TOKEN_FILE, which STS exchanges for keys;
 *   4. ~/.aws/credentials;
 *   5. a container's credentials endpoint, AWS_CONTAINER_CREDENTIALS_FULL_URI or _RELATIVE_URI.
 *
 * A file is read again every few seconds, and temporary keys are renewed halfway to their expiry.
 * If that fails, the old keys serve for as long as they are valid. No message holds a secret.
 */
#ifndef CACHE_REMOTE_S3_KEYS_H
#define CACHE_REMOTE_S3_KEYS_H

#include "cache/remote/s3/address.h"
#include "cache/remote/s3/http.h"

enum {
    S3_TOKEN_BYTES = 8192
};

struct s3_keys {
    char id[256];
    char secret[256];
    char token[S3_TOKEN_BYTES]; /* empty unless the keys are temporary */
    int64_t expires_at_s;       /* in Unix time; 0 if they do not say */
};

struct s3_keyring;

/* Chooses the source, and sends nothing. A source that is half set up is RECURD_INVALID. */
recurd_status s3_keyring_open(const struct s3_address *address, struct http *http,
                              struct s3_keyring **opened, struct error *error);
void s3_keyring_close(struct s3_keyring *ring);

/*
 * Copies valid keys, fetching them first if that is due. Any thread may call it. RECURD_BUSY and
 * RECURD_UNAVAILABLE mean that the source is overloaded or out of reach, and may answer later.
 */
recurd_status s3_keyring_get(struct s3_keyring *ring, struct s3_keys *keys, struct error *error);

/* For keys that the store calls expired. Returns whether the source may have newer ones. */
bool s3_keyring_renew_soon(struct s3_keyring *ring);

#endif
