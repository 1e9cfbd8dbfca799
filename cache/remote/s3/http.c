#include "cache/remote/s3/http.h"

#include "protocol/base/clock.h"

#include <signal.h>
#include <stdlib.h>

enum {
    IDLE_CONNECTIONS = 64
};

struct http {
    uv_loop_t loop;
    uv_async_t wake;
    uv_timer_t timer;
    uv_thread_t thread;
    CURLM *multi;
    struct http_exchanges running;

    uv_mutex_t lock; /* for what follows, and each group's list */
    uv_cond_t on_cancel;
    struct http_exchanges arrived;
    bool cancelled;
    bool closing;
};

static void finish(struct http *http, struct http_exchange *exchange, CURLcode result)
{
    curl_multi_remove_handle(http->multi, exchange->easy);
    TAILQ_REMOVE(&http->running, exchange, link);
    exchange->result = result;
    uv_mutex_lock(&http->lock);
    TAILQ_INSERT_TAIL(&exchange->group->finished, exchange, link);
    uv_sem_post(&exchange->group->ready);
    uv_mutex_unlock(&http->lock);
}

static void drive(struct http *http, curl_socket_t socket, int events)
{
    int count;
    curl_multi_socket_action(http->multi, socket, events, &count);
    for (const CURLMsg *message; (message = curl_multi_info_read(http->multi, &count));) {
        char *exchange;
        curl_easy_getinfo(message->easy_handle, CURLINFO_PRIVATE, &exchange);
        finish(http, (struct http_exchange *)exchange, message->data.result);
    }
}

static void on_ready(uv_poll_t *poll, int status, int events)
{
    uv_os_fd_t socket;
    uv_fileno((const uv_handle_t *)poll, &socket);
    drive(poll->loop->data, socket,
          (status < 0 ? CURL_CSELECT_ERR : 0) | (events & UV_READABLE ? CURL_CSELECT_IN : 0) |
              (events & UV_WRITABLE ? CURL_CSELECT_OUT : 0));
}

static void on_timer(uv_timer_t *timer)
{
    drive(timer->loop->data, CURL_SOCKET_TIMEOUT, 0);
}

static void free_handle(uv_handle_t *handle)
{
    free(handle);
}

static int watch_socket(CURL *easy, curl_socket_t socket, int wanted, void *context, void *watcher)
{
    (void)easy;
    struct http *http = context;
    uv_poll_t *poll = watcher;
    if (wanted == CURL_POLL_REMOVE) {
        if (poll)
            uv_close((uv_handle_t *)poll, free_handle);
        return 0;
    }
    if (!poll) {
        poll = malloc(sizeof *poll);
        if (!poll || uv_poll_init_socket(&http->loop, poll, socket) != 0) {
            free(poll);
            return 0; /* the exchange times out; -1 would end all the others too */
        }
        curl_multi_assign(http->multi, socket, poll);
    }
    uv_poll_start(poll,
                  (wanted & CURL_POLL_IN ? UV_READABLE : 0) |
                      (wanted & CURL_POLL_OUT ? UV_WRITABLE : 0),
                  on_ready);
    return 0;
}

static int set_timer(CURLM *multi, long timeout_ms, void *context)
{
    (void)multi;
    struct http *http = context;
    if (timeout_ms < 0)
        uv_timer_stop(&http->timer);
    else
        uv_timer_start(&http->timer, on_timer, (uint64_t)timeout_ms, 0);
    return 0;
}

static void on_wake(uv_async_t *wake)
{
    struct http *http = wake->loop->data;
    struct http_exchanges arrived = TAILQ_HEAD_INITIALIZER(arrived);
    uv_mutex_lock(&http->lock);
    TAILQ_CONCAT(&arrived, &http->arrived, link);
    const bool cancelled = http->cancelled;
    const bool closing = http->closing;
    uv_mutex_unlock(&http->lock);

    for (struct http_exchange *exchange; (exchange = TAILQ_FIRST(&arrived));) {
        TAILQ_REMOVE(&arrived, exchange, link);
        TAILQ_INSERT_TAIL(&http->running, exchange, link);
        if (curl_multi_add_handle(http->multi, exchange->easy) != CURLM_OK)
            finish(http, exchange, CURLE_OUT_OF_MEMORY);
    }
    while (cancelled && !TAILQ_EMPTY(&http->running))
        finish(http, TAILQ_FIRST(&http->running), CURLE_ABORTED_BY_CALLBACK);
    if (closing)
        uv_stop(&http->loop);
}

static void serve(void *argument)
{
    struct http *http = argument;
    sigset_t broken_pipe;
    sigemptyset(&broken_pipe);
    sigaddset(&broken_pipe, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &broken_pipe, NULL);
    uv_run(&http->loop, UV_RUN_DEFAULT);
}

static void close_handle(uv_handle_t *handle, void *context)
{
    (void)context;
    if (!uv_is_closing(handle))
        uv_close(handle, handle->type == UV_POLL ? free_handle : NULL);
}

static void destroy(struct http *http)
{
    curl_multi_cleanup(http->multi);
    curl_global_cleanup();
    uv_walk(&http->loop, close_handle, NULL);
    uv_run(&http->loop, UV_RUN_DEFAULT);
    uv_loop_close(&http->loop);
    uv_cond_destroy(&http->on_cancel);
    uv_mutex_destroy(&http->lock);
    free(http);
}

recurd_status http_open(struct http **opened, struct error *error)
{
    struct http *http = calloc(1, sizeof *http);
    if (!http || uv_loop_init(&http->loop) != 0) {
        free(http);
        return error_set(error, RECURD_NO_MEMORY, "cannot start the store's loop");
    }
    http->loop.data = http;
    TAILQ_INIT(&http->running);
    TAILQ_INIT(&http->arrived);
    uv_mutex_init(&http->lock);
    uv_cond_init(&http->on_cancel);
    uv_timer_init(&http->loop, &http->timer);
    if (curl_global_init(CURL_GLOBAL_DEFAULT) == CURLE_OK)
        http->multi = curl_multi_init();
    curl_multi_setopt(http->multi, CURLMOPT_SOCKETFUNCTION, watch_socket);
    curl_multi_setopt(http->multi, CURLMOPT_SOCKETDATA, http);
    curl_multi_setopt(http->multi, CURLMOPT_TIMERFUNCTION, set_timer);
    curl_multi_setopt(http->multi, CURLMOPT_TIMERDATA, http);
    curl_multi_setopt(http->multi, CURLMOPT_MAXCONNECTS, (long)IDLE_CONNECTIONS);
    if (!http->multi || uv_async_init(&http->loop, &http->wake, on_wake) != 0 ||
        uv_thread_create(&http->thread, serve, http) != 0) {
        destroy(http);
        return error_set(error, RECURD_NO_MEMORY, "cannot start libcurl on a thread");
    }
    *opened = http;
    return RECURD_OK;
}

static void raise_flag(struct http *http, bool *flag)
{
    uv_mutex_lock(&http->lock);
    *flag = true;
    uv_cond_broadcast(&http->on_cancel);
    uv_async_send(&http->wake);
    uv_mutex_unlock(&http->lock);
}

void http_close(struct http *http)
{
    raise_flag(http, &http->closing);
    uv_thread_join(&http->thread);
    destroy(http);
}

void http_cancel(struct http *http)
{
    raise_flag(http, &http->cancelled);
}

bool http_pause(struct http *http, int64_t duration_ms)
{
    const int64_t until_ns = clock_now_ns() + duration_ms * 1000000;
    uv_mutex_lock(&http->lock);
    for (int64_t left_ns; !http->cancelled && (left_ns = until_ns - clock_now_ns()) > 0;)
        uv_cond_timedwait(&http->on_cancel, &http->lock, (uint64_t)left_ns);
    const bool slept = !http->cancelled;
    uv_mutex_unlock(&http->lock);
    return slept;
}

void http_group_init(struct http_group *group, struct http *http)
{
    group->http = http;
    TAILQ_INIT(&group->finished);
    uv_sem_init(&group->ready, 0);
}

void http_group_destroy(struct http_group *group)
{
    uv_sem_destroy(&group->ready);
}

void http_start(struct http_group *group, struct http_exchange *exchange)
{
    struct http *http = group->http;
    exchange->group = group;
    curl_easy_setopt(exchange->easy, CURLOPT_PRIVATE, exchange);
    uv_mutex_lock(&http->lock);
    TAILQ_INSERT_TAIL(&http->arrived, exchange, link);
    uv_mutex_unlock(&http->lock);
    uv_async_send(&http->wake);
}

struct http_exchange *http_await(struct http_group *group)
{
    uv_sem_wait(&group->ready);
    uv_mutex_lock(&group->http->lock);
    struct http_exchange *exchange = TAILQ_FIRST(&group->finished);
    TAILQ_REMOVE(&group->finished, exchange, link);
    uv_mutex_unlock(&group->http->lock);
    return exchange;
}
