/*
 * Where a bucket is, and where its keys come from, by the daemon's options and the AWS_* variables.
 * These functions only parse. A wrong or missing setting is RECURD_INVALID, and is named.
 */
#ifndef CACHE_REMOTE_S3_ADDRESS_H
#define CACHE_REMOTE_S3_ADDRESS_H

#include "protocol/base/error.h"

#include <stdbool.h>

enum {
    S3_PLACE_BYTES = 4096,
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

/*
 * The STS that takes a web identity: AWS_ENDPOINT_URL_STS; or AWS_ENDPOINT_URL, unless that is
 * Amazon's S3; or, for a bucket at Amazon, the STS of its region.
 */
recurd_status s3_address_of_sts(const struct s3_address *address, char url[S3_PLACE_BYTES],
                                bool *loopback, struct error *error);

/* A container's credentials endpoint. Plain HTTP is for loopback, and the agents of ECS and EKS. */
recurd_status s3_address_of_container(char url[S3_PLACE_BYTES], struct error *error);

/* The first of two variables that is set and not empty, or NULL. */
const char *s3_variable(const char *name, const char *other_name);

#endif
