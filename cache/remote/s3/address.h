/* Where a bucket is, from the daemon's options and the AWS_* variables. */
#ifndef CACHE_REMOTE_S3_ADDRESS_H
#define CACHE_REMOTE_S3_ADDRESS_H

#include "protocol/base/error.h"

#include <stdbool.h>

enum {
    S3_PREFIX_BYTES = 768 /* a key has at most 1,024, and the rest is ours */
};

struct s3_address {
    char bucket_url[1024];        /* with no slash at its end */
    char prefix[S3_PREFIX_BYTES]; /* empty, or ending in a slash */
    char region[64];
    const char *authorities; /* a file of certificates to trust, or NULL for libcurl's own */
    bool loopback;
};

/*
 * `url` is "s3://BUCKET/PREFIX". `endpoint` may be NULL or empty, and is then taken from the
 * environment: none is assumed. `style` is "auto" or NULL, "path" or "virtual".
 */
recurd_status s3_address_parse(const char *url, const char *endpoint, const char *style,
                               struct s3_address *address, struct error *error);

/* The first of two variables that is set and not empty, or NULL. */
const char *s3_variable(const char *name, const char *other_name);

#endif
