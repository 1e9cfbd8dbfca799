/* One request of the S3 client: how it is signed and sent, and what its answer means. */
#ifndef CACHE_REMOTE_S3_REQUEST_H
#define CACHE_REMOTE_S3_REQUEST_H

#include "cache/remote/s3/http.h"
#include "cache/remote/s3/keys.h"
#include "cache/remote/s3/s3.h"

#include <stdatomic.h>

struct s3 {
    struct s3_address address;
    int64_t timeout_ms;
    struct http *http;

    uv_mutex_t keys_lock;
    struct s3_keys keys;
    int64_t keys_read_ns;

    _Atomic int64_t requests;
    _Atomic int64_t retries;
    _Atomic int64_t sent_bytes;
    _Atomic int64_t received_bytes;
};

struct s3_parameter {
    const char *name;
    const char *value; /* NULL leaves the parameter out */
};

struct s3_request {
    const char *method;
    const char *key;              /* NULL for the bucket */
    struct s3_parameter query[4]; /* in the order of their names, as the signature needs */
    const char *expected;         /* as for s3_put() */
    const char *text;             /* the body, if it is not a span */
    bool keep_body;               /* of a good answer, in `answer` */

    /* A span of a file, if `bytes` is not 0: the body of a PUT, or the range of a GET. */
    int file;
    int64_t offset;
    int64_t bytes;

    struct s3_object answer;
    int64_t answered_at_s; /* by the server's clock */
};

/* Runs the requests, several at a time, until one fails. Only a success leaves bodies to free. */
recurd_status s3_run(struct s3 *s3, struct s3_request *requests, size_t count, struct error *error);

/* One try of a request. */
struct s3_attempt {
    struct http_exchange exchange; /* first, so that it stands for the attempt */
    struct s3_request *request;
    struct curl_slist *headers;
    int64_t sent_bytes;
    int64_t received_bytes;
    int file_errno;
    char problem[CURL_ERROR_SIZE];
};

/* Prepares `attempt->exchange`. The attempt must be ended even if this fails. */
recurd_status s3_attempt_begin(struct s3_attempt *attempt, struct s3 *s3,
                               struct s3_request *request, struct error *error);
void s3_attempt_end(struct s3_attempt *attempt);

long s3_attempt_code(const struct s3_attempt *attempt);

/* A header of the answer, or "". */
const char *s3_attempt_header(const struct s3_attempt *attempt, const char *name);

#endif
