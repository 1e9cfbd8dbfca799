/* Listings of objects and of unfinished uploads, a page at a time. */
#include "cache/remote/s3/request.h"
#include "cache/remote/s3/xml.h"

#include <stdlib.h>
#include <string.h>

enum {
    TEXT_BYTES = 2048,
    PREFIX_BYTES = S3_PREFIX_BYTES + S3_KEY_BYTES
};

#define FIRST_KEYS "8" /* of each listing of a batch */

struct listing {
    struct s3 *s3;
    s3_visit_fn *visit;
    void *context;
    struct error *error;
    size_t item;
    char prefix[PREFIX_BYTES];

    /* The page being read, and where the next one starts. */
    recurd_status status;
    int64_t now_s;
    bool understood;
    bool truncated;
    char marker[TEXT_BYTES];
    char upload_marker[TEXT_BYTES];

    /* The entry being read. */
    char key[TEXT_BYTES];
    char upload_id[TEXT_BYTES];
    int64_t bytes;
    int64_t made_at_s;
};

static void end_entry(struct listing *listing)
{
    if (!listing->status && strncmp(listing->key, listing->prefix, strlen(listing->prefix)) == 0) {
        const bool dated = listing->made_at_s > 0 && listing->now_s > 0;
        const struct s3_entry entry = {listing->key + strlen(listing->s3->address.prefix),
                                       listing->item, listing->upload_id, listing->bytes,
                                       dated ? listing->now_s - listing->made_at_s : -1};
        listing->status = listing->visit(listing->context, &entry, listing->error);
    }
    *listing->key = '\0';
    listing->bytes = listing->made_at_s = 0;
}

static bool is_either(const char *name, const char *of_objects, const char *of_uploads)
{
    return strcmp(name, of_objects) == 0 || strcmp(name, of_uploads) == 0;
}

static void on_element(void *context, const char *path, const char *text)
{
    struct listing *listing = context;
    const char *name = strchr(path, '/');
    if (!name)
        listing->understood = is_either(path, "ListBucketResult", "ListMultipartUploadsResult");
    else if (is_either(name, "/Contents", "/Upload"))
        end_entry(listing);
    else if (is_either(name, "/Contents/Key", "/Upload/Key"))
        snprintf(listing->key, TEXT_BYTES, "%s", text);
    else if (is_either(name, "/Contents/LastModified", "/Upload/Initiated"))
        listing->made_at_s = xml_parse_time(text);
    else if (is_either(name, "/NextContinuationToken", "/NextKeyMarker"))
        snprintf(listing->marker, TEXT_BYTES, "%s", text);
    else if (strcmp(name, "/Contents/Size") == 0)
        listing->bytes = strtoll(text, NULL, 10);
    else if (strcmp(name, "/Upload/UploadId") == 0)
        snprintf(listing->upload_id, TEXT_BYTES, "%s", text);
    else if (strcmp(name, "/NextUploadIdMarker") == 0)
        snprintf(listing->upload_marker, TEXT_BYTES, "%s", text);
    else if (strcmp(name, "/IsTruncated") == 0)
        listing->truncated = strcmp(text, "true") == 0;
}

static struct s3_request list_objects(const char *prefix, const char *marker, const char *most)
{
    return (struct s3_request){"GET", .keep_body = true,
                               .query = {{"continuation-token", *marker ? marker : NULL},
                                         {"list-type", "2"},
                                         {"max-keys", most},
                                         {"prefix", prefix}}};
}

static struct s3_request list_uploads(const struct listing *listing)
{
    return (struct s3_request){
        "GET", .keep_body = true,
        .query = {{"key-marker", *listing->marker ? listing->marker : NULL},
                  {"prefix", listing->prefix},
                  {"upload-id-marker", *listing->upload_marker ? listing->upload_marker : NULL},
                  {"uploads", ""}}};
}

static recurd_status read_page(struct listing *listing, const struct s3_request *answered)
{
    char marker[TEXT_BYTES];
    char upload_marker[TEXT_BYTES];
    memcpy(marker, listing->marker, TEXT_BYTES);
    memcpy(upload_marker, listing->upload_marker, TEXT_BYTES);
    listing->now_s = answered->answered_at_s;
    listing->understood = listing->truncated = false;
    const bool whole =
        xml_read(answered->answer.bytes, answered->answer.length, on_element, listing);
    const bool stuck = listing->truncated && strcmp(marker, listing->marker) == 0 &&
                       strcmp(upload_marker, listing->upload_marker) == 0;
    if (!listing->status && (!whole || !listing->understood || stuck))
        listing->status =
            error_set(listing->error, RECURD_STORAGE, "%s sent a listing that cannot be followed",
                      listing->s3->address.bucket_url);
    return listing->status;
}

/* `first` is NULL, or the request for the first page, which has been answered. */
static recurd_status list(struct listing *listing, const char *prefix, bool of_uploads,
                          const struct s3_request *first)
{
    snprintf(listing->prefix, sizeof listing->prefix, "%s%s", listing->s3->address.prefix, prefix);
    listing->truncated = true;
    recurd_status status = first ? read_page(listing, first) : RECURD_OK;
    while (!status && listing->truncated) {
        struct s3_request request = of_uploads
                                        ? list_uploads(listing)
                                        : list_objects(listing->prefix, listing->marker, NULL);
        status = s3_run(listing->s3, &request, 1, listing->error);
        status = status ? status : read_page(listing, &request);
        free(request.answer.bytes);
    }
    return status == S3_ENOUGH ? RECURD_OK : status;
}

recurd_status s3_list(struct s3 *s3, const char *prefix, s3_visit_fn *visit, void *context,
                      struct error *error)
{
    return list(&(struct listing){s3, visit, context, .error = error}, prefix, false, NULL);
}

recurd_status s3_list_uploads(struct s3 *s3, const char *prefix, s3_visit_fn *visit, void *context,
                              struct error *error)
{
    return list(&(struct listing){s3, visit, context, .error = error}, prefix, true, NULL);
}

recurd_status s3_list_each(struct s3 *s3, const struct s3_batch *batch, s3_visit_fn *visit,
                           void *context, struct error *error)
{
    char prefixes[S3_BATCH_ITEMS][PREFIX_BYTES];
    struct s3_request requests[S3_BATCH_ITEMS];
    for (size_t i = 0; i < batch->count; i++) {
        snprintf(prefixes[i], PREFIX_BYTES, "%s%s", s3->address.prefix, batch->items[i].key);
        requests[i] = list_objects(prefixes[i], "", FIRST_KEYS);
    }
    recurd_status status = s3_run(s3, requests, batch->count, error);
    for (size_t i = 0; i < batch->count; i++) {
        if (!status)
            status = list(&(struct listing){s3, visit, context, error, i}, batch->items[i].key,
                          false, &requests[i]);
        free(requests[i].answer.bytes);
    }
    return status;
}
