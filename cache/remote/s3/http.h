/*
 * HTTP for the S3 client: libcurl's multi interface, run on the calling thread.
 *
 * A thread borrows a session, starts transfers in it, waits for them, and gives it back with its
 * connections still open for the next caller. A transfer's failure is its CURLcode. Any thread may
 * call the functions between http_open() and http_close().
 */
#ifndef CACHE_REMOTE_S3_HTTP_H
#define CACHE_REMOTE_S3_HTTP_H

#include "protocol/base/error.h"

#ifdef __clang_analyzer__
#define CURL_DISABLE_TYPECHECK /* its macros count as hundreds of statements */
#endif

#include <curl/curl.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

enum {
    HTTP_PARALLEL_TRANSFERS = 8,                            /* in one session */
    HTTP_SESSION_DESCRIPTORS = HTTP_PARALLEL_TRANSFERS + 2, /* its sockets, and a pair to wake it */
    HTTP_IDLE_SESSIONS = 6 /* of each kind, which bounds the descriptors that are kept open */
};

struct http;

/* `authorities` is a file of certificates to trust, or NULL for libcurl's own. */
recurd_status http_open(const char *authorities, struct http **opened, struct error *error);

/* Every session must have been given back. */
void http_close(struct http *http);

/* Ends every wait, now and from now on. */
void http_cancel(struct http *http);
bool http_is_cancelled(const struct http *http);

/*
 * A transfer that fails once no byte has moved for `stall_ms`, or NULL without memory. It follows
 * no redirect. A `direct` one uses no proxy.
 */
CURL *http_create_transfer(const struct http *http, int64_t stall_ms, bool direct);

/* `parallel` tells whether several transfers will run at once. NULL without memory. */
CURLM *http_borrow(struct http *http, bool parallel);
void http_give_back(struct http *http, CURLM *session, bool parallel);

/*
 * Runs the session's transfers until one ends, and returns it, taken out of the session. Returns
 * NULL once the monotonic clock reaches `until_ns`, or when the client is cancelled.
 */
CURL *http_wait(struct http *http, CURLM *session, int64_t until_ns, CURLcode *result);

/* The body of an answer. The bytes have a NUL after them, and are the caller's to free. */
struct http_body {
    char *bytes;
    size_t length;
};

/* A CURLOPT_WRITEFUNCTION that appends to a struct http_body, up to 16 MiB. */
size_t http_append(char *bytes, size_t size, size_t count, void *context);

/* Writes `text` percent-encoded, but for unreserved characters and those in `kept`. */
void http_write_escaped(FILE *out, const char *text, const char *kept);

/* The status code of the answer, or 0. */
long http_code(CURL *transfer);

/* A header of the answer, or "". */
const char *http_header(CURL *transfer, const char *name);

#endif
