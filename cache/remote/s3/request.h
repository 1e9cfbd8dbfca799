/*
 * Inside the S3 client. s3_run(), in request.c, makes attempts at each request until one is
 * answered for good or the time-out has passed. attempt.c turns a request into a signed transfer.
 */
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
    struct s3_keyring *keyring;
    bool refuses_delete_if_match; /* set by s3_probe(), before other threads use the client */

    atomic_bool has_worked; /* some request has succeeded */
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

    char part_number[8]; /* what `query` refers to, in a part of an upload */
    char md5[25];        /* of the body, in base64; computed for the first try */
    struct s3_object answer;
    int64_t answered_at_s; /* by the server's clock */
};

/* Runs the requests, several at a time, until one fails. The caller frees the bodies kept. */
recurd_status s3_run(struct s3 *s3, struct s3_request *requests, size_t count, struct error *error);

/* One try of a request. */
struct s3_attempt {
    struct s3_request *request;
    CURL *transfer;
    CURLM *session;
    struct curl_slist *headers;
    struct http_body body; /* of the answer, unless that goes to the request's file */
    int64_t sent_bytes;
    int64_t received_bytes;
    int file_errno;
    char problem[CURL_ERROR_SIZE];
};

/* Adds the request to `session`. It can fail as s3_keyring_get() does, and must be ended even so.
 */
recurd_status s3_attempt_begin(struct s3_attempt *attempt, struct s3 *s3,
                               struct s3_request *request, CURLM *session, struct error *error);

/* Stops the transfer if it still runs, and leaves the attempt all zero. */
void s3_attempt_end(struct s3_attempt *attempt);

#endif
