/*
 * The store's small objects, which are JSON. One is read with its ETag, and written only if it
 * still has that ETag; otherwise the write is RECURD_CONFLICT.
 */
#ifndef CACHE_REMOTE_STORED_JSON_H
#define CACHE_REMOTE_STORED_JSON_H

#include "cache/remote/s3/s3.h"

#include <jansson.h>

enum {
    STORED_JSON_FORMAT = 2 /* the latest; only an object that has `pages` needs more than 1 */
};

struct stored_json {
    char key[S3_KEY_BYTES];
    char etag[S3_ETAG_BYTES]; /* empty if there is no such object */
    json_t *fields;           /* NULL then; those that this version does not know are kept */
};

/* Set the key, and clear the rest. It may be read again, and always needs stored_json_free(). */
recurd_status stored_json_read(struct s3 *s3, struct stored_json *record, struct error *error);
void stored_json_free(struct stored_json *record);

/* Sets the fields of `changes`, which it takes. RECURD_CONFLICT if the object is not as read. */
recurd_status stored_json_write(struct s3 *s3, const struct stored_json *record, json_t *changes,
                                struct error *error);

/* "" if there is no such text. */
const char *stored_json_text(const struct stored_json *record, const char *name);

#endif
