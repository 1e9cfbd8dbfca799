/* What an answer means, and when to ask again. */
#include "cache/remote/s3/request.h"

#include "cache/remote/s3/xml.h"
#include "protocol/base/clock.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum {
    PARALLEL_REQUESTS = 8,
    MAX_TRIES = 6,
    FIRST_PAUSE_MS = 50
};

/* A request on its way, through all its tries. */
struct lane {
    struct s3_attempt attempt; /* first, so that it stands for the lane */
    int tries;
    int64_t first_failed_ns;
};

static bool is_among(const char *name, const char *const *names)
{
    while (*names && strcmp(name, *names) != 0)
        names++;
    return *names != NULL;
}

static recurd_status judge_transport(const struct s3_attempt *attempt, bool *passing,
                                     struct error *error)
{
    const CURLcode result = attempt->exchange.result;
    const int cause = attempt->file_errno;
    if (cause)
        return error_set(error, cause == ENOSPC || cause == EDQUOT ? RECURD_FULL : RECURD_STORAGE,
                         "the local file: %s", strerror(cause));
    if (result == CURLE_ABORTED_BY_CALLBACK)
        return error_set(error, RECURD_STORAGE, "the daemon is stopping");
    if (result == CURLE_WRITE_ERROR)
        return error_set(error, RECURD_STORAGE, "the answer is longer than what was asked for");
    *passing = result != CURLE_PEER_FAILED_VERIFICATION && result != CURLE_SSL_CACERT_BADFILE;
    return error_set(error, RECURD_STORAGE, "%s",
                     *attempt->problem ? attempt->problem : curl_easy_strerror(result));
}

static recurd_status judge_refusal(const struct s3_attempt *attempt, const char *name,
                                   bool *passing, struct error *error)
{
    static const char *const passing_names[] = {"ConditionalRequestConflict",
                                                "InternalError",
                                                "OperationAborted",
                                                "RequestTimeout",
                                                "SlowDown",
                                                NULL};
    const struct s3_request *request = attempt->request;
    const long code = s3_attempt_code(attempt);
    const bool missing =
        code == 404 && (!strcmp(name, "NoSuchKey") || !strcmp(name, "NoSuchUpload"));
    const char *region = s3_attempt_header(attempt, "x-amz-bucket-region");
    char message[200];
    xml_find(request->answer.bytes, request->answer.length, "Error/Message", message,
             sizeof message);
    *passing =
        (code >= 500 && code != 501) || code == 408 || code == 429 || is_among(name, passing_names);
    const recurd_status status = code == 412 || (missing && request->expected) ? RECURD_CONFLICT
                                 : missing                                     ? RECURD_NOT_FOUND
                                                                               : RECURD_STORAGE;
    return error_set(error, status, "HTTP %ld %s%s%s%s%.40s", code, name, *message ? ": " : "",
                     message, *region ? "; the bucket's region is " : "", region);
}

/* `passing` is set if the failure may be gone on another try. */
static recurd_status judge(const struct s3_attempt *attempt, bool *passing, struct error *error)
{
    struct s3_request *request = attempt->request;
    const long code = s3_attempt_code(attempt);
    if (attempt->exchange.result != CURLE_OK)
        return judge_transport(attempt, passing, error);

    /* Completing an upload can fail after its 200 has been sent. */
    char name[64] = "";
    const bool is_error =
        (code >= 300 || strcmp(request->method, "POST") == 0) &&
        xml_find(request->answer.bytes, request->answer.length, "Error/Code", name, sizeof name);
    if (is_error || code >= 300)
        return judge_refusal(attempt, name, passing, error);
    if (request->bytes && strcmp(request->method, "GET") == 0 &&
        (attempt->received_bytes != request->bytes || (request->offset > 0 && code != 206)))
        return error_set(error, RECURD_STORAGE, "the answer is not the range that was asked for");

    snprintf(request->answer.etag, sizeof request->answer.etag, "%s",
             s3_attempt_header(attempt, "ETag"));
    request->answered_at_s = curl_getdate(s3_attempt_header(attempt, "Date"), NULL);
    return RECURD_OK;
}

static void drop_body(struct s3_request *request)
{
    free(request->answer.bytes);
    request->answer.bytes = NULL;
    request->answer.length = 0;
}

/* Waits from half to all of a pause that doubles, so that a fleet does not come back in step. */
static bool back_off(struct s3 *s3, struct lane *lane)
{
    const int64_t now_ns = clock_now_ns();
    if (lane->tries == 1)
        lane->first_failed_ns = now_ns;
    if (lane->tries == MAX_TRIES || (now_ns - lane->first_failed_ns) / 1000000 >= s3->timeout_ms)
        return false;
    const int64_t half_ms = (int64_t)FIRST_PAUSE_MS << (lane->tries - 1) >> 1;
    s3->retries++;
    return http_pause(s3->http, half_ms + now_ns / 1000 % half_ms);
}

static recurd_status start(struct s3 *s3, struct http_group *group, struct lane *lane,
                           struct s3_request *request, struct error *error)
{
    if (s3_attempt_begin(&lane->attempt, s3, request, error)) {
        s3_attempt_end(&lane->attempt);
        return error->status;
    }
    lane->tries++;
    s3->requests++;
    http_start(group, &lane->attempt.exchange);
    return RECURD_OK;
}

static recurd_status conclude(struct s3 *s3, struct s3_attempt *attempt, bool *passing,
                              struct error *error)
{
    struct s3_request *request = attempt->request;
    const recurd_status status = judge(attempt, passing, error);
    s3->sent_bytes += attempt->sent_bytes;
    s3->received_bytes += attempt->received_bytes;
    s3_attempt_end(attempt);
    if (status || !request->keep_body)
        drop_body(request);
    return status ? error_wrap(error, "%s %s/%s%s", request->method, s3->address.bucket_url,
                               request->key ? s3->address.prefix : "",
                               request->key ? request->key : "")
                  : RECURD_OK;
}

recurd_status s3_run(struct s3 *s3, struct s3_request *requests, size_t count, struct error *error)
{
    struct lane lanes[PARALLEL_REQUESTS] = {0};
    struct http_group group;
    http_group_init(&group, s3->http);
    recurd_status status = RECURD_OK;
    size_t started = 0;
    size_t running = 0;
    for (; !status && started < count && started < PARALLEL_REQUESTS; started++) {
        status = start(s3, &group, &lanes[started], &requests[started], error);
        running += !status;
    }
    while (running > 0) {
        struct lane *lane = (struct lane *)http_await(&group);
        struct s3_request *next = lane->attempt.request;
        struct error later;
        bool passing = false;
        const recurd_status outcome =
            conclude(s3, &lane->attempt, &passing, status ? &later : error);
        running--;
        if (!status && outcome && !(passing && back_off(s3, lane)))
            status = outcome;
        if (status || (!outcome && started == count))
            continue;
        if (!outcome) {
            next = &requests[started++];
            lane->tries = 0;
        }
        status = start(s3, &group, lane, next, error);
        running += !status;
    }
    http_group_destroy(&group);
    for (size_t i = 0; status && i < count; i++)
        drop_body(&requests[i]);
    return status;
}
