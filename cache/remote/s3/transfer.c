/* Files to and from objects, in parts. An object does not exist until its last part has come. */
#include "cache/remote/s3/request.h"
#include "cache/remote/s3/xml.h"

#include <stdlib.h>
#include <string.h>

enum {
    MAX_PARTS = 10000,
    UPLOAD_ID_BYTES = 2048
};

struct parts {
    struct s3_request *requests;
    size_t count;
};

/* Cuts the span of `whole`. All parts but the last are of one size, which some servers demand. */
static recurd_status parts_cut(struct parts *parts, const struct s3_request *whole,
                               struct error *error)
{
    const int64_t part_bytes = S3_PART_BYTES * (whole->bytes / S3_PART_BYTES / MAX_PARTS + 1);
    parts->count = (size_t)((whole->bytes + part_bytes - 1) / part_bytes);
    parts->requests = calloc(parts->count + 1, sizeof *parts->requests);
    if (!parts->requests) {
        error_set(error, RECURD_NO_MEMORY, "no memory for %zu parts", parts->count);
        return RECURD_NO_MEMORY;
    }
    for (size_t i = 0; i < parts->count; i++) {
        struct s3_request *part = &parts->requests[i];
        *part = *whole;
        part->offset = (int64_t)i * part_bytes;
        part->bytes = i + 1 < parts->count ? part_bytes : whole->bytes - part->offset;
        snprintf(part->part_number, sizeof part->part_number, "%zu", i + 1);
        if (part->query[0].name)
            part->query[0].value = part->part_number;
    }
    return RECURD_OK;
}

recurd_status s3_download(struct s3 *s3, const char *key, int file, int64_t bytes,
                          struct error *error)
{
    struct parts parts;
    recurd_status status =
        parts_cut(&parts, &(struct s3_request){"GET", key, .file = file, .bytes = bytes}, error);
    if (!status)
        status = s3_run(s3, parts.requests, parts.count, error);
    free(parts.requests);
    return status;
}

static recurd_status post(struct s3 *s3, struct s3_request *request, const char *path, char *text,
                          size_t capacity, struct error *error)
{
    request->keep_body = true;
    if (s3_run(s3, request, 1, error))
        return error->status;
    const bool found =
        xml_find(request->answer.bytes, request->answer.length, path, text, capacity);
    free(request->answer.bytes);
    return found ? RECURD_OK
                 : error_set(error, RECURD_STORAGE, "%s answered an upload without %s",
                             s3->address.bucket_url, path);
}

static recurd_status complete(struct s3 *s3, const char *key, const char *upload_id,
                              const struct parts *parts, struct error *error)
{
    char *text = NULL;
    size_t length;
    FILE *list = open_memstream(&text, &length);
    if (list) {
        fputs("<CompleteMultipartUpload xmlns=\"http://s3.amazonaws.com/doc/2006-03-01/\">", list);
        for (size_t i = 0; i < parts->count; i++)
            fprintf(list, "<Part><PartNumber>%s</PartNumber><ETag>%s</ETag></Part>",
                    parts->requests[i].part_number, parts->requests[i].answer.etag);
        fputs("</CompleteMultipartUpload>", list);
    }
    char etag[S3_ETAG_BYTES];
    struct s3_request request = {"POST", key, .query = {{"uploadId", upload_id}}};
    const bool listed = list && fclose(list) == 0;
    request.text = text;
    recurd_status status =
        listed ? post(s3, &request, "CompleteMultipartUploadResult/ETag", etag, sizeof etag, error)
               : error_set(error, RECURD_NO_MEMORY, "no memory for a list of parts");
    free(text);

    /* The upload is gone: either it was aborted, or a try whose answer was lost completed it. */
    if (status == RECURD_NOT_FOUND)
        status = s3_run(s3, &(struct s3_request){"HEAD", .key = key}, 1, error);
    return status;
}

recurd_status s3_abort_upload(struct s3 *s3, const char *key, const char *upload_id,
                              struct error *error)
{
    struct s3_request request = {"DELETE", key, .query = {{"uploadId", upload_id}}};
    return s3_run(s3, &request, 1, error);
}

static recurd_status upload_in_parts(struct s3 *s3, struct s3_request whole, struct error *error)
{
    char upload_id[UPLOAD_ID_BYTES];
    if (post(s3, &(struct s3_request){"POST", whole.key, .query = {{"uploads", ""}}},
             "InitiateMultipartUploadResult/UploadId", upload_id, sizeof upload_id, error))
        return error->status;
    whole.query[0].name = "partNumber";
    whole.query[1] = (struct s3_parameter){"uploadId", upload_id};
    struct parts parts;
    const bool failed = parts_cut(&parts, &whole, error) ||
                        s3_run(s3, parts.requests, parts.count, error) ||
                        complete(s3, whole.key, upload_id, &parts, error);
    free(parts.requests);
    if (!failed)
        return RECURD_OK;
    struct error left_for_the_sweep;
    s3_abort_upload(s3, whole.key, upload_id, &left_for_the_sweep);
    if (error->status == RECURD_NOT_FOUND) /* it was aborted under way, and may be begun again */
        error->status = RECURD_STORAGE;
    return error->status;
}

recurd_status s3_upload(struct s3 *s3, const char *key, int file, int64_t bytes,
                        struct error *error)
{
    struct s3_request whole = {"PUT", key, .file = file, .bytes = bytes};
    return bytes <= S3_PART_BYTES ? s3_run(s3, &whole, 1, error)
                                  : upload_in_parts(s3, whole, error);
}

/* A large object has its own parts side by side, so only the small ones go together. */
static recurd_status move_each(struct s3 *s3, const struct s3_batch *batch, bool uploads,
                               struct error *error)
{
    struct s3_request small[S3_BATCH_ITEMS];
    size_t count = 0;
    for (const struct s3_item *item = batch->items; item < batch->items + batch->count; item++) {
        if (item->bytes <= S3_PART_BYTES)
            small[count++] = (struct s3_request){uploads ? "PUT" : "GET", item->key,
                                                 .file = item->file, .bytes = item->bytes};
        else if ((uploads ? s3_upload : s3_download)(s3, item->key, item->file, item->bytes, error))
            return error->status;
    }
    return s3_run(s3, small, count, error);
}

recurd_status s3_upload_each(struct s3 *s3, const struct s3_batch *batch, struct error *error)
{
    return move_each(s3, batch, true, error);
}

recurd_status s3_download_each(struct s3 *s3, const struct s3_batch *batch, struct error *error)
{
    return move_each(s3, batch, false, error);
}
