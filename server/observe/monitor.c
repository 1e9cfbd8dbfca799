#include "server/observe/monitor.h"

#include "protocol/wire/address.h"
#include "server/observe/log.h"

#include <errno.h>
#include <event2/buffer.h>
#include <event2/event.h>
#include <event2/http.h>
#include <event2/listener.h>
#include <netdb.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/eventfd.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    LOOP_TIMEOUT_MS = 2000,
    IDLE_TIMEOUT_S = 10,
    MAX_HEADER_BYTES = 8 << 10,
    ACCEPT_PAUSE_MS = 100
};

static const char plain[] = "text/plain; charset=utf-8";

struct monitor {
    const struct services *services;
    uv_async_t wake_loop;

    struct event_base *events;
    struct evhttp *http;
    struct event *stop;
    int stop_fd;
    uv_thread_t thread;
    bool running;

    uv_mutex_t lock; /* guards the rest */
    uv_cond_t changed;
    enum monitor_phase phase;
    bool asking;
    bool wants_page;
    char *page;
    struct stat state_dir; /* as it was when the daemon began to serve */
};

static bool loop_runs(enum monitor_phase phase)
{
    return phase == MONITOR_SERVING || phase == MONITOR_DRAINING;
}

static void on_asked(uv_async_t *handle)
{
    struct monitor *monitor = handle->data;
    uv_mutex_lock(&monitor->lock);
    if (monitor->asking && monitor->wants_page)
        monitor->page = metrics_render(monitor->services);
    monitor->asking = false;
    uv_cond_signal(&monitor->changed);
    uv_mutex_unlock(&monitor->lock);
}

/* Returns false if the loop should have answered, and did not. `page` may be NULL. */
static bool ask_loop(struct monitor *monitor, enum monitor_phase *phase, char **page)
{
    uv_mutex_lock(&monitor->lock);
    monitor->wants_page = page != NULL;
    monitor->asking = loop_runs(monitor->phase);
    if (monitor->asking)
        uv_async_send(&monitor->wake_loop);
    for (int late = 0; !late && monitor->asking && loop_runs(monitor->phase);)
        late = uv_cond_timedwait(&monitor->changed, &monitor->lock, LOOP_TIMEOUT_MS * 1000000UL);
    const bool hangs = monitor->asking && loop_runs(monitor->phase);
    *phase = monitor->phase;
    if (page)
        *page = monitor->page;
    monitor->page = NULL;
    monitor->asking = false;
    uv_mutex_unlock(&monitor->lock);
    return !hangs;
}

static void reply(struct evhttp_request *request, int code, const char *type, const char *body)
{
    evhttp_add_header(evhttp_request_get_output_headers(request), "Content-Type", type);
    if (evhttp_request_get_command(request) != EVHTTP_REQ_HEAD)
        evbuffer_add(evhttp_request_get_output_buffer(request), body, strlen(body));
    evhttp_send_reply(request, code, NULL, NULL);
}

/* Says why saves cannot work, or returns NULL. Here, a disk that hangs delays no request. */
static const char *probe_state_dir(const struct monitor *monitor)
{
    const char *path = monitor->services->options->state_dir;
    struct stat now;
    if (!path)
        return NULL;
    if (stat(path, &now) != 0 || now.st_dev != monitor->state_dir.st_dev ||
        now.st_ino != monitor->state_dir.st_ino)
        return "the state directory is gone\n";
    return access(path, R_OK | W_OK | X_OK) == 0 ? NULL : "the state directory cannot be written\n";
}

static void reply_to_probe(struct evhttp_request *request, const char *fault, const char *phase)
{
    reply(request, fault ? HTTP_SERVUNAVAIL : HTTP_OK, plain, fault ? fault : phase);
}

static void on_request(struct evhttp_request *request, void *context)
{
    static const char *const phases[] = {
        [MONITOR_STARTING] = "starting\n",         [MONITOR_SERVING] = "ok\n",
        [MONITOR_DRAINING] = "stopping\n",         [MONITOR_CLOSING] = "stopping\n",
        [MONITOR_FAILED] = "the device is lost\n",
    };
    const char *path = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(request));
    const bool metrics = path && strcmp(path, "/metrics") == 0;
    const bool health = path && strcmp(path, "/healthz") == 0;
    enum monitor_phase phase = MONITOR_STARTING;
    char *page = NULL;
    if (!metrics && !health && !(path && strcmp(path, "/readyz") == 0))
        reply(request, HTTP_NOTFOUND, plain, "the pages are /metrics, /healthz and /readyz\n");
    else if (!ask_loop(context, &phase, metrics ? &page : NULL))
        reply(request, HTTP_SERVUNAVAIL, plain, "the loop does not answer\n");
    else if (page)
        reply(request, HTTP_OK, "text/plain; version=0.0.4; charset=utf-8", page);
    else if (metrics || (health ? phase == MONITOR_FAILED : phase != MONITOR_SERVING))
        reply(request, HTTP_SERVUNAVAIL, plain, phases[phase]);
    else
        reply_to_probe(request, health ? NULL : probe_state_dir(context), phases[phase]);
    free(page);
}

/* Without a descriptor to spare, accepting would be tried again at once, for ever. */
static void on_accept_failed(struct evconnlistener *listener, void *context)
{
    (void)listener;
    (void)context;
    poll(NULL, 0, ACCEPT_PAUSE_MS);
}

static void on_library_log(int severity, const char *message)
{
    static struct log_throttle throttle;
    if (severity >= EVENT_LOG_WARN && log_throttle_allows(&throttle))
        log_line(LOG_LEVEL_WARNING, "--metrics: %s", message);
}

static void on_stop(evutil_socket_t descriptor, short what, void *events)
{
    (void)descriptor;
    (void)what;
    event_base_loopbreak(events);
}

static void run(void *events)
{
    event_base_dispatch(events);
}

static recurd_status resolve(const char *text, struct addrinfo **found, struct error *error)
{
    char bare[ADDRESS_BYTES];
    text += strncasecmp(text, "http://", strlen("http://")) == 0 ? strlen("http://") : 0;
    const char *host = !text[strspn(text, "0123456789")] ? "127.0.0.1:" : "";
    snprintf(bare, sizeof bare, "tcp://%s%.*s", host, (int)strcspn(text, "/"), text);
    struct address address;
    if (address_parse(bare, &address, error))
        return error->status;
    address_host(&address, bare);
    const struct addrinfo hints = {.ai_flags = AI_PASSIVE, .ai_socktype = SOCK_STREAM};
    const int failure = getaddrinfo(bare[0] && strcmp(bare, "*") != 0 ? bare : NULL,
                                    strrchr(address.url, ':') + 1, &hints, found);
    if (failure)
        return error_set(error, RECURD_INVALID, "%s: %s", bare, gai_strerror(failure));
    return RECURD_OK;
}

recurd_status monitor_check_address(const char *address, struct error *error)
{
    struct addrinfo *found = NULL;
    if (resolve(address, &found, error))
        return error->status;
    freeaddrinfo(found);
    return RECURD_OK;
}

static void announce(int listener)
{
    struct sockaddr_storage bound = {0};
    socklen_t bytes = sizeof bound;
    char host[NI_MAXHOST];
    char port[NI_MAXSERV];
    if (getsockname(listener, (struct sockaddr *)&bound, &bytes) != 0 ||
        getnameinfo((struct sockaddr *)&bound, bytes, host, sizeof host, port, sizeof port,
                    NI_NUMERICHOST | NI_NUMERICSERV) != 0)
        return;
    const bool v6 = bound.ss_family == AF_INET6;
    log_line(LOG_LEVEL_INFO, "metrics on http://%s%s%s:%s/metrics", v6 ? "[" : "", host,
             v6 ? "]" : "", port);
}

static recurd_status listen_on(struct monitor *monitor, const char *text, struct error *error)
{
    struct addrinfo *found = NULL;
    struct evconnlistener *listener = NULL;
    if (resolve(text, &found, error))
        return error->status;
    int failure = 0;
    for (const struct addrinfo *each = found; each && !listener && failure != EADDRINUSE;
         each = each->ai_next) {
        listener = evconnlistener_new_bind(monitor->events, NULL, NULL,
                                           LEV_OPT_CLOSE_ON_FREE | LEV_OPT_CLOSE_ON_EXEC |
                                               LEV_OPT_REUSEABLE,
                                           -1, each->ai_addr, (int)each->ai_addrlen);
        failure = errno;
    }
    freeaddrinfo(found);
    if (!listener)
        return error_set(error, RECURD_UNAVAILABLE, "cannot listen on %s: %s", text,
                         strerror(failure));
    if (!evhttp_bind_listener(monitor->http, listener)) {
        evconnlistener_free(listener);
        return error_set(error, RECURD_NO_MEMORY, "no memory for a listener");
    }
    evconnlistener_set_error_cb(listener, on_accept_failed);
    announce(evconnlistener_get_fd(listener));
    return RECURD_OK;
}

static bool prepare(struct monitor *monitor)
{
    event_set_log_callback(on_library_log);
    monitor->stop_fd = eventfd(0, EFD_CLOEXEC);
    monitor->events = monitor->stop_fd < 0 ? NULL : event_base_new();
    if (!monitor->events)
        return false;
    monitor->stop = event_new(monitor->events, monitor->stop_fd, EV_READ, on_stop, monitor->events);
    monitor->http = evhttp_new(monitor->events);
    if (!monitor->stop || !monitor->http || event_add(monitor->stop, NULL) != 0)
        return false;
    evhttp_set_allowed_methods(monitor->http, EVHTTP_REQ_GET | EVHTTP_REQ_HEAD);
    evhttp_set_timeout(monitor->http, IDLE_TIMEOUT_S);
    evhttp_set_max_headers_size(monitor->http, MAX_HEADER_BYTES);
    evhttp_set_max_body_size(monitor->http, 0);
    evhttp_set_gencb(monitor->http, on_request, monitor);
    return uv_async_init(monitor->services->loop, &monitor->wake_loop, on_asked) == 0;
}

recurd_status monitor_open(const struct services *services, const char *address,
                           struct monitor **monitor, struct error *error)
{
    struct monitor *self = calloc(1, sizeof *self);
    *monitor = self;
    if (!self)
        return error_set(error, RECURD_NO_MEMORY, "no memory for the HTTP server");
    self->services = services;
    self->wake_loop.data = self;
    uv_mutex_init(&self->lock);
    uv_cond_init(&self->changed);
    if (!prepare(self))
        return error_set(error, RECURD_NO_MEMORY, "cannot set up the HTTP server");
    if (listen_on(self, address, error))
        return error->status;
    self->running = uv_thread_create(&self->thread, run, self->events) == 0;
    return self->running ? RECURD_OK : error_set(error, RECURD_NO_MEMORY, "cannot start a thread");
}

void monitor_enter(struct monitor *monitor, enum monitor_phase phase)
{
    if (!monitor)
        return;
    const char *state_dir = monitor->services->options->state_dir;
    uv_mutex_lock(&monitor->lock);
    if (phase == MONITOR_SERVING && state_dir)
        stat(state_dir, &monitor->state_dir);
    monitor->phase = phase > monitor->phase ? phase : monitor->phase;
    uv_cond_signal(&monitor->changed);
    uv_mutex_unlock(&monitor->lock);
}

void monitor_close(struct monitor *monitor)
{
    if (!monitor)
        return;
    if (monitor->running) {
        eventfd_write(monitor->stop_fd, 1);
        uv_thread_join(&monitor->thread);
    }
    if (monitor->http)
        evhttp_free(monitor->http);
    if (monitor->stop)
        event_free(monitor->stop);
    if (monitor->events)
        event_base_free(monitor->events);
    if (monitor->stop_fd >= 0)
        close(monitor->stop_fd);
    uv_cond_destroy(&monitor->changed);
    uv_mutex_destroy(&monitor->lock);
    free(monitor);
}
