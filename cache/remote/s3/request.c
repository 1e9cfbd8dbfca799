/*
 * Runs requests side by side, judges their answers, and tries again what may succeed later.
 *
 * In this file a failure that may pass is RECURD_BUSY if the server asked for patience, and
 * RECURD_UNAVAILABLE if it was not reached. Callers see both as RECURD_STORAGE.
 */
#include "cache/remote/s3/request.h"

#include "cache/remote/s3/xml.h"
#include "protocol/base/clock.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define MS_NS INT64_C(1000000)

enum {
    FIRST_PAUSE_MS = 50,
    LONGEST_PAUSE_MS = 1000,
    FIRST_CONTACT_MS = 1500 /* a store that has never worked is probably misnamed: say so soon */
};

/* One request through all its tries. It is running, or pausing until `resume_ns`, or free. */
struct lane {
    struct s3_request *request; /* NULL if the lane is free */
    struct s3_attempt attempt;  /* has a transfer while it runs */
    int64_t first_failed_ns;
    int64_t pause_ms;
    int64_t resume_ns;
};

static bool is_among(const char *name, const char *const *names)
{
    while (*names && strcmp(name, *names) != 0)
        names++;
    return *names != NULL;
}

static recurd_status judge_transport(const struct s3_attempt *attempt, CURLcode result,
                                     struct error *error)
{
    const int cause = attempt->file_errno;
    if (cause)
        return error_set(error, cause == ENOSPC || cause == EDQUOT ? RECURD_FULL : RECURD_STORAGE,
                         "the local file: %s", strerror(cause));
    if (result == CURLE_WRITE_ERROR)
        return error_set(error, RECURD_STORAGE, "the answer is longer than what was asked for");
    const bool lasting =
        result == CURLE_PEER_FAILED_VERIFICATION || result == CURLE_SSL_CACERT_BADFILE;
    return error_set(error, lasting ? RECURD_STORAGE : RECURD_UNAVAILABLE, "%s",
                     *attempt->problem ? attempt->problem : curl_easy_strerror(result));
}

static recurd_status status_of_refusal(struct s3 *s3, const struct s3_request *request, long code,
                                       const char *name)
{
    static const char *const passing[] = {"BadDigest", /* the body was damaged on its way */
                                          "ConditionalRequestConflict",
                                          "IncompleteBody",
                                          "InternalError",
                                          "OperationAborted",
                                          "RequestTimeout",
                                          "SlowDown",
                                          NULL};
    static const char *const expired[] = {"ExpiredToken", "TokenRefreshRequired", NULL};
    static const char *const missing[] = {"NoSuchKey", "NoSuchUpload", NULL};
    if (code == 412)
        return RECURD_CONFLICT;
    if (code == 404 && is_among(name, missing))
        return request->expected ? RECURD_CONFLICT : RECURD_NOT_FOUND;
    if ((code >= 500 && code != 501) || code == 408 || code == 429 || is_among(name, passing))
        return RECURD_BUSY;
    return is_among(name, expired) && s3_keyring_renew_soon(s3->keyring) ? RECURD_UNAVAILABLE
                                                                         : RECURD_STORAGE;
}

static recurd_status judge(struct s3 *s3, struct s3_attempt *attempt, struct error *error)
{
    struct s3_request *request = attempt->request;
    const struct http_body *body = &attempt->body;
    const long code = http_code(attempt->transfer);

    /* Completing an upload can fail after its 200 has been sent. */
    char name[64] = "";
    const bool has_error = (code >= 300 || strcmp(request->method, "POST") == 0) &&
                           xml_find(body->bytes, body->length, "Error/Code", name, sizeof name);
    if (has_error || code >= 300) {
        const char *region = http_header(attempt->transfer, "x-amz-bucket-region");
        char message[200];
        xml_find(body->bytes, body->length, "Error/Message", message, sizeof message);
        return error_set(error, status_of_refusal(s3, request, code, name),
                         "HTTP %ld %s%s%s%s%.40s", code, name, *message ? ": " : "", message,
                         *region ? "; the bucket's region is " : "", region);
    }
    if (request->bytes && strcmp(request->method, "GET") == 0 &&
        (attempt->received_bytes != request->bytes || (request->offset > 0 && code != 206)))
        return error_set(error, RECURD_STORAGE, "the answer is not the range that was asked for");

    snprintf(request->answer.etag, sizeof request->answer.etag, "%s",
             http_header(attempt->transfer, "ETag"));
    request->answered_at_s = curl_getdate(http_header(attempt->transfer, "Date"), NULL);
    if (request->keep_body) {
        request->answer.bytes = body->bytes;
        request->answer.length = body->length;
        attempt->body.bytes = NULL;
    }
    return RECURD_OK;
}

/* Waits from half to all of a pause that doubles, so that a fleet does not come back in step. */
static bool back_off(struct s3 *s3, struct lane *lane, recurd_status status)
{
    const int64_t now_ns = clock_now_ns();
    if (lane->pause_ms == 0)
        lane->first_failed_ns = now_ns;
    const bool brief =
        status == RECURD_UNAVAILABLE && !s3->has_worked && FIRST_CONTACT_MS < s3->timeout_ms;
    const int64_t until_ns =
        lane->first_failed_ns + (brief ? FIRST_CONTACT_MS : s3->timeout_ms) * MS_NS;
    if (now_ns >= until_ns)
        return false;
    lane->pause_ms = lane->pause_ms ? lane->pause_ms * 2 : FIRST_PAUSE_MS;
    if (lane->pause_ms > LONGEST_PAUSE_MS)
        lane->pause_ms = LONGEST_PAUSE_MS;
    const int64_t half_ms = lane->pause_ms / 2;
    const int64_t resume_ns = now_ns + (half_ms + now_ns / 1000 % half_ms) * MS_NS;
    lane->resume_ns = resume_ns < until_ns ? resume_ns : until_ns;
    s3->retries++;
    return true;
}

/* Ends a try, and frees or pauses its lane. Fails if the request has failed for good. */
static recurd_status end_try(struct s3 *s3, struct lane *lane, recurd_status status,
                             struct error *error)
{
    const struct s3_request *request = lane->request;
    const bool passing = status == RECURD_BUSY || status == RECURD_UNAVAILABLE;
    if (status == RECURD_NOT_FOUND && strcmp(request->method, "DELETE") == 0)
        status = RECURD_OK;
    s3->sent_bytes += lane->attempt.sent_bytes;
    s3->received_bytes += lane->attempt.received_bytes;
    s3_attempt_end(&lane->attempt);
    if (passing && back_off(s3, lane, status))
        return RECURD_OK;
    *lane = (struct lane){0};
    if (!status) {
        s3->has_worked = true;
        return RECURD_OK;
    }
    if (status != RECURD_NOT_FOUND && status != RECURD_CONFLICT && status != RECURD_FULL)
        error->status = RECURD_STORAGE;
    return error_wrap(error, "%s %s/%s%s", request->method, s3->address.bucket_url,
                      request->key ? s3->address.prefix : "", request->key ? request->key : "");
}

static recurd_status start_try(struct s3 *s3, CURLM *session, struct lane *lane,
                               struct error *error)
{
    if (s3_attempt_begin(&lane->attempt, s3, lane->request, session, error))
        return end_try(s3, lane, error->status, error);
    s3->requests++;
    return RECURD_OK;
}

static recurd_status run_lanes(struct s3 *s3, CURLM *session, struct lane *lanes,
                               struct s3_request *next, const struct s3_request *end,
                               struct error *error)
{
    while (!http_is_cancelled(s3->http)) {
        bool is_done = true;
        int64_t wake_ns = INT64_MAX;
        for (struct lane *lane = lanes; lane < lanes + HTTP_PARALLEL_TRANSFERS; lane++) {
            if (!lane->request && next < end)
                lane->request = next++;
            if (!lane->request)
                continue;
            is_done = false;
            if (!lane->attempt.transfer && lane->resume_ns <= clock_now_ns() &&
                start_try(s3, session, lane, error))
                return error->status;
            if (!lane->attempt.transfer && lane->resume_ns < wake_ns)
                wake_ns = lane->resume_ns;
        }
        if (is_done)
            return RECURD_OK;

        CURLcode result = CURLE_OK;
        const CURL *ended = http_wait(s3->http, session, wake_ns, &result);
        if (!ended)
            continue;
        struct lane *lane = lanes;
        while (lane->attempt.transfer != ended)
            lane++;
        if (end_try(s3, lane,
                    result ? judge_transport(&lane->attempt, result, error)
                           : judge(s3, &lane->attempt, error),
                    error))
            return error->status;
    }
    return error_set(error, RECURD_STORAGE, "the daemon is stopping");
}

recurd_status s3_run(struct s3 *s3, struct s3_request *requests, size_t count, struct error *error)
{
    struct lane lanes[HTTP_PARALLEL_TRANSFERS] = {0};
    CURLM *session = http_borrow(s3->http, count > 1);
    if (!session)
        return error_set(error, RECURD_NO_MEMORY, "no memory for libcurl");
    struct error failure; /* a try that fails, and is repeated, must leave `error` alone */
    const recurd_status status =
        run_lanes(s3, session, lanes, requests, requests + count, &failure);
    for (size_t i = 0; i < HTTP_PARALLEL_TRANSFERS; i++)
        s3_attempt_end(&lanes[i].attempt);
    http_give_back(s3->http, session, count > 1);
    if (status)
        *error = failure;
    return status;
}
