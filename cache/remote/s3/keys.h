/* The keys that sign requests. They come from variables or a file, never from the network. */
#ifndef CACHE_REMOTE_S3_KEYS_H
#define CACHE_REMOTE_S3_KEYS_H

#include "protocol/base/error.h"

enum {
    S3_TOKEN_BYTES = 8192
};

struct s3_keys {
    char id[256];
    char secret[256];
    char token[S3_TOKEN_BYTES]; /* empty unless the keys are temporary */
};

/*
 * AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_SESSION_TOKEN; or else the profile AWS_PROFILE
 * of AWS_SHARED_CREDENTIALS_FILE, by default ~/.aws/credentials. No message holds a value.
 */
recurd_status s3_keys_find(struct s3_keys *keys, struct error *error);

#endif
