/* The store's small objects, which are JSON. */
#ifndef CACHE_REMOTE_JSON_OBJECT_H
#define CACHE_REMOTE_JSON_OBJECT_H

#include "cache/remote/s3/s3.h"

#include <jansson.h>

enum {
    RECORD_FORMAT = 1
};

struct record {
    char key[S3_KEY_BYTES];
    char etag[S3_ETAG_BYTES]; /* empty if there is no such object */
    json_t *fields;           /* NULL then; those that this version does not know are kept */
};

/* Set the key and clear the rest. It may be read again, and needs record_free() in any case. */
recurd_status record_read(struct s3 *s3, struct record *record, struct error *error);
void record_free(struct record *record);

/* Sets the fields of `changes`, which it takes. RECURD_CONFLICT if the object is not as read. */
recurd_status record_write(struct s3 *s3, const struct record *record, json_t *changes,
                           struct error *error);

/* "" if there is no such text. */
const char *record_text(const struct record *record, const char *name);

#endif
