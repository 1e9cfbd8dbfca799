/*
 * A client of one prefix of an S3-compatible bucket. Keys are relative to that prefix. Calls block,
 * and any number of threads may make them, but never the daemon's loop.
 *
 * Every upload carries a checksum. Broken connections, throttling, server errors, damaged uploads
 * and expired keys are retried with back-off, until the time-out has passed since the first
 * failure. RECURD_NOT_FOUND means that there is no such object, RECURD_CONFLICT that a condition
 * did not hold, and RECURD_STORAGE that the store could not be reached or refused: a write may then
 * have happened.
 */
#ifndef CACHE_REMOTE_S3_S3_H
#define CACHE_REMOTE_S3_S3_H

#include "cache/remote/s3/address.h"

#include <stddef.h>
#include <stdint.h>

enum {
    S3_KEY_BYTES = 256,
    S3_ETAG_BYTES = 128,
    S3_PART_BYTES = 8 << 20,
    S3_BATCH_ITEMS = 8
};

struct s3;

/* Sends nothing. `timeout_ms` bounds a request's retries, and the time for which no byte moves. */
recurd_status s3_open(const struct s3_address *address, int64_t timeout_ms, struct s3 **opened,
                      struct error *error);
void s3_close(struct s3 *s3);

/* Makes every call fail at once, those under way too. */
void s3_cancel(struct s3 *s3);

struct s3_counts {
    int64_t requests;
    int64_t retries;
    int64_t sent_bytes;
    int64_t received_bytes;
};

/* This does not block. */
struct s3_counts s3_count(const struct s3 *s3);

struct s3_object {
    char *bytes; /* with a NUL after them; the caller frees it */
    size_t length;
    char etag[S3_ETAG_BYTES];
};

/* For small objects, like the next two. */
recurd_status s3_get(struct s3 *s3, const char *key, struct s3_object *object, struct error *error);

/*
 * `expected` is the ETag that the object must have, "" if it must not exist, or NULL. A conflict
 * may be with this very write, if its first answer was lost.
 */
recurd_status s3_put(struct s3 *s3, const char *key, const char *text, const char *expected,
                     struct error *error);

/* A missing object is no failure. `expected` is NULL or an ETag, which not every server checks. */
recurd_status s3_delete(struct s3 *s3, const char *key, const char *expected, struct error *error);

/* Moves the first `bytes` of a file, in parallel parts if they are many. */
recurd_status s3_upload(struct s3 *s3, const char *key, int file, int64_t bytes,
                        struct error *error);
recurd_status s3_download(struct s3 *s3, const char *key, int file, int64_t bytes,
                          struct error *error);

recurd_status s3_abort_upload(struct s3 *s3, const char *key, const char *upload_id,
                              struct error *error);

struct s3_entry {
    const char *key;
    size_t item;           /* of a batch, whose key this one begins with */
    const char *upload_id; /* of an unfinished upload */
    int64_t bytes;         /* of an object */
    int64_t age_s;         /* by the server's clock; negative if it does not say */
};

#define S3_ENOUGH RECURD_ALREADY_APPLIED

/* A failure ends the listing, and S3_ENOUGH ends it with success. It may use the client. */
typedef recurd_status s3_visit_fn(void *context, const struct s3_entry *entry, struct error *error);

/* Visit the objects, or the unfinished uploads, whose keys begin with `prefix`. */
recurd_status s3_list(struct s3 *s3, const char *prefix, s3_visit_fn *visit, void *context,
                      struct error *error);
recurd_status s3_list_uploads(struct s3 *s3, const char *prefix, s3_visit_fn *visit, void *context,
                              struct error *error);

/* Requests of one kind, which run side by side and in no order. One failure ends them all. */
struct s3_batch {
    size_t count;
    struct s3_item {
        char key[S3_KEY_BYTES];
        int file; /* this and the next are for uploads and downloads */
        int64_t bytes;
    } items[S3_BATCH_ITEMS];
};

recurd_status s3_put_each(struct s3 *s3, const struct s3_batch *batch, const char *text,
                          struct error *error);
recurd_status s3_delete_each(struct s3 *s3, const struct s3_batch *batch, struct error *error);
recurd_status s3_upload_each(struct s3 *s3, const struct s3_batch *batch, struct error *error);
recurd_status s3_download_each(struct s3 *s3, const struct s3_batch *batch, struct error *error);

/* For listings that are short, or that the visitor soon has enough of. */
recurd_status s3_list_each(struct s3 *s3, const struct s3_batch *batch, s3_visit_fn *visit,
                           void *context, struct error *error);

/*
 * Tries each condition that the client sends. RECURD_UNSUPPORTED if the server ignores one on a
 * write. Call it before other threads use the client, with a `key` that is unused.
 */
recurd_status s3_probe(struct s3 *s3, const char *key, struct error *error);

#endif
