/* Opening the client, requests for small objects, and the probe of a server's conditions. */
#include "cache/remote/s3/request.h"

#include <stdlib.h>
#include <string.h>

recurd_status s3_open(const struct s3_address *address, int64_t timeout_ms, struct s3 **opened,
                      struct error *error)
{
    struct s3 *s3 = calloc(1, sizeof *s3);
    if (!s3)
        return error_set(error, RECURD_NO_MEMORY, "no memory for the store's client");
    s3->address = *address;
    s3->timeout_ms = timeout_ms;
    if (http_open(address->authorities, &s3->http, error) ||
        s3_keyring_open(address, s3->http, &s3->keyring, error)) {
        if (s3->http)
            http_close(s3->http);
        free(s3);
        return error->status;
    }
    *opened = s3;
    return RECURD_OK;
}

void s3_close(struct s3 *s3)
{
    s3_keyring_close(s3->keyring);
    http_close(s3->http);
    free(s3);
}

void s3_cancel(struct s3 *s3)
{
    http_cancel(s3->http);
}

struct s3_counts s3_count(const struct s3 *s3)
{
    return (struct s3_counts){s3->requests, s3->retries, s3->sent_bytes, s3->received_bytes};
}

recurd_status s3_get(struct s3 *s3, const char *key, struct s3_object *object, struct error *error)
{
    struct s3_request request = {"GET", key, .keep_body = true};
    const recurd_status status = s3_run(s3, &request, 1, error);
    *object = request.answer;
    return status;
}

recurd_status s3_put(struct s3 *s3, const char *key, const char *text, const char *expected,
                     struct error *error)
{
    return s3_run(s3, &(struct s3_request){"PUT", key, .text = text, .expected = expected}, 1,
                  error);
}

recurd_status s3_delete(struct s3 *s3, const char *key, const char *expected, struct error *error)
{
    struct s3_request request = {"DELETE", key,
                                 .expected = s3->refuses_delete_if_match ? NULL : expected};
    return s3_run(s3, &request, 1, error);
}

static recurd_status run_each(struct s3 *s3, const struct s3_batch *batch, const char *method,
                              const char *text, struct error *error)
{
    struct s3_request requests[S3_BATCH_ITEMS];
    for (size_t i = 0; i < batch->count; i++)
        requests[i] = (struct s3_request){method, batch->items[i].key, .text = text};
    return s3_run(s3, requests, batch->count, error);
}

recurd_status s3_put_each(struct s3 *s3, const struct s3_batch *batch, const char *text,
                          struct error *error)
{
    return run_each(s3, batch, "PUT", text, error);
}

recurd_status s3_delete_each(struct s3 *s3, const struct s3_batch *batch, struct error *error)
{
    return run_each(s3, batch, "DELETE", NULL, error);
}

static recurd_status expect_refusal(struct s3 *s3, const char *key, const char *expected,
                                    struct error *error)
{
    const recurd_status status = s3_put(s3, key, "refused", expected, error);
    if (status)
        return status == RECURD_CONFLICT ? RECURD_OK : status;
    return error_set(error, RECURD_UNSUPPORTED,
                     "%s ignores %s on writes, so two daemons could overwrite each other's "
                     "saves; use a server that honours conditional writes",
                     s3->address.bucket_url, *expected ? "If-Match" : "If-None-Match");
}

/* A conflict may be with this write's own first try, so reading the object back decides. */
static recurd_status expect_write(struct s3 *s3, const char *key, const char *text,
                                  const char *expected, struct s3_object *object,
                                  struct error *error)
{
    const recurd_status status = s3_put(s3, key, text, expected, error);
    if ((status && status != RECURD_CONFLICT) || s3_get(s3, key, object, error))
        return error->status;
    const bool kept = object->bytes && strcmp(object->bytes, text) == 0 && *object->etag;
    free(object->bytes);
    return kept ? RECURD_OK
                : error_set(error, RECURD_UNSUPPORTED,
                            "%s does not give back a conditional write, with an ETag, at once",
                            s3->address.bucket_url);
}

recurd_status s3_probe(struct s3 *s3, const char *key, struct error *error)
{
    struct s3_object first = {0};
    struct s3_object second = {0};
    if (expect_write(s3, key, "first", "", &first, error))
        return error->status;
    struct error ignored;
    if (expect_refusal(s3, key, "", error) ||
        expect_write(s3, key, "second", first.etag, &second, error) ||
        expect_refusal(s3, key, first.etag, error)) {
        s3_delete(s3, key, NULL, &ignored);
        return error->status == RECURD_STORAGE
                   ? error_wrap(error, "the server must take If-Match and If-None-Match on PUT")
                   : error->status;
    }
    /* Some servers answer If-Match on a DELETE with an error, and then get it no more. */
    const recurd_status status = s3_delete(s3, key, second.etag, &ignored);
    s3->refuses_delete_if_match = status == RECURD_STORAGE;
    return status ? s3_delete(s3, key, NULL, error) : RECURD_OK;
}
