#include "cache/remote/s3/http.h"

#include "protocol/base/clock.h"

#include <ctype.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

enum {
    MAX_BODY_BYTES = 16 << 20,
    MAX_POLL_MS = 1000
};

struct idle_sessions {
    CURLM *sessions[HTTP_IDLE_SESSIONS];
    size_t count;
};

struct http {
    const char *authorities;
    int on_cancel; /* an eventfd that every wait polls, and that stays readable */
    atomic_bool cancelled;
    pthread_mutex_t lock;
    struct idle_sessions idle[2]; /* those with one connection, and those with several */
};

recurd_status http_open(const char *authorities, struct http **opened, struct error *error)
{
    struct http *http = calloc(1, sizeof *http);
    if (!http || curl_global_init(CURL_GLOBAL_DEFAULT) != CURLE_OK ||
        (http->on_cancel = eventfd(0, EFD_CLOEXEC)) < 0) {
        free(http);
        return error_set(error, RECURD_NO_MEMORY, "cannot start libcurl");
    }
    http->authorities = authorities;
    pthread_mutex_init(&http->lock, NULL);
    *opened = http;
    return RECURD_OK;
}

void http_close(struct http *http)
{
    for (struct idle_sessions *idle = http->idle; idle < http->idle + 2; idle++)
        while (idle->count > 0)
            curl_multi_cleanup(idle->sessions[--idle->count]);
    curl_global_cleanup();
    close(http->on_cancel);
    pthread_mutex_destroy(&http->lock);
    free(http);
}

void http_cancel(struct http *http)
{
    http->cancelled = true;
    eventfd_write(http->on_cancel, 1);
}

bool http_is_cancelled(const struct http *http)
{
    return http->cancelled;
}

CURL *http_create_transfer(const struct http *http, int64_t stall_ms, bool direct)
{
    CURL *transfer = curl_easy_init();
    if (!transfer)
        return NULL;
    /* HTTP/2 would put parallel parts back on one connection. */
    curl_easy_setopt(transfer, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1);
    curl_easy_setopt(transfer, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(transfer, CURLOPT_CONNECTTIMEOUT_MS, (long)stall_ms);
    curl_easy_setopt(transfer, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(transfer, CURLOPT_LOW_SPEED_TIME, (long)(stall_ms + 999) / 1000);
    if (http->authorities)
        curl_easy_setopt(transfer, CURLOPT_CAINFO, http->authorities);
    if (direct)
        curl_easy_setopt(transfer, CURLOPT_PROXY, "");
    return transfer;
}

CURLM *http_borrow(struct http *http, bool parallel)
{
    struct idle_sessions *idle = &http->idle[parallel];
    pthread_mutex_lock(&http->lock);
    CURLM *session = idle->count > 0 ? idle->sessions[--idle->count] : NULL;
    pthread_mutex_unlock(&http->lock);
    if (!session && (session = curl_multi_init()))
        curl_multi_setopt(session, CURLMOPT_MAXCONNECTS,
                          parallel ? (long)HTTP_PARALLEL_TRANSFERS : 1L);
    return session;
}

void http_give_back(struct http *http, CURLM *session, bool parallel)
{
    struct idle_sessions *idle = &http->idle[parallel];
    pthread_mutex_lock(&http->lock);
    const bool kept = idle->count < HTTP_IDLE_SESSIONS;
    if (kept)
        idle->sessions[idle->count++] = session;
    pthread_mutex_unlock(&http->lock);
    if (!kept)
        curl_multi_cleanup(session);
}

CURL *http_wait(struct http *http, CURLM *session, int64_t until_ns, CURLcode *result)
{
    while (!http->cancelled) {
        int count;
        curl_multi_perform(session, &count);
        const CURLMsg *ended = curl_multi_info_read(session, &count);
        if (ended) {
            CURL *transfer = ended->easy_handle;
            *result = ended->data.result;
            curl_multi_remove_handle(session, transfer);
            return transfer;
        }
        const int64_t left_ns = until_ns - clock_now_ns();
        if (left_ns <= 0)
            break;
        const int64_t left_ms = left_ns / 1000000 + 1;
        curl_multi_poll(session, &(struct curl_waitfd){http->on_cancel, CURL_WAIT_POLLIN}, 1,
                        left_ms < MAX_POLL_MS ? (int)left_ms : MAX_POLL_MS, NULL);
    }
    return NULL;
}

size_t http_append(char *bytes, size_t size, size_t count, void *context)
{
    struct http_body *body = context;
    const size_t length = body->length + size * count;
    char *grown = length <= MAX_BODY_BYTES ? realloc(body->bytes, length + 1) : NULL;
    if (!grown)
        return 0;
    memcpy(grown + body->length, bytes, size * count);
    grown[length] = '\0';
    *body = (struct http_body){grown, length};
    return size * count;
}

void http_write_escaped(FILE *out, const char *text, const char *kept)
{
    for (const unsigned char *at = (const unsigned char *)text; *at; at++) {
        if ((*at < 128 && isalnum(*at)) || strchr("-._~", *at) || strchr(kept, *at))
            fputc(*at, out);
        else
            fprintf(out, "%%%02X", *at);
    }
}

long http_code(CURL *transfer)
{
    long code = 0;
    curl_easy_getinfo(transfer, CURLINFO_RESPONSE_CODE, &code);
    return code;
}

const char *http_header(CURL *transfer, const char *name)
{
    struct curl_header *header;
    return curl_easy_header(transfer, name, 0, CURLH_HEADER, -1, &header) ? "" : header->value;
}
