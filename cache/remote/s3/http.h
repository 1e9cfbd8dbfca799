/*
 * libcurl's multi interface on a libuv loop. The loop has a thread of its own, so that TLS and the
 * copying of states never delay a step. Any thread may call the functions between open and close.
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
#include <sys/queue.h>
#include <uv.h>

struct http;

struct http_exchange {
    CURL *easy; /* belongs to the loop, as its callbacks do, until http_await() gives it back */
    CURLcode result;
    struct http_group *group;
    TAILQ_ENTRY(http_exchange) link;
};

TAILQ_HEAD(http_exchanges, http_exchange);

/* The exchanges that one thread waits for. */
struct http_group {
    struct http *http;
    struct http_exchanges finished;
    uv_sem_t ready;
};

recurd_status http_open(struct http **opened, struct error *error);

/* No group may be left. */
void http_close(struct http *http);

/* Ends every exchange and pause, now and from now on, with CURLE_ABORTED_BY_CALLBACK. */
void http_cancel(struct http *http);

/* Sleeps, and returns false if it was cancelled. */
bool http_pause(struct http *http, int64_t duration_ms);

void http_group_init(struct http_group *group, struct http *http);
void http_group_destroy(struct http_group *group);
void http_start(struct http_group *group, struct http_exchange *exchange);

/* The next exchange of the group to end. One must have been started. */
struct http_exchange *http_await(struct http_group *group);

#endif
