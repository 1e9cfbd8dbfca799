#include "server/net/tethers.h"

#include "cache/cache.h"
#include "server/observe/log.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    GRACE_MS = 1000, /* for a process without a pidfd to finish dying */
    PAUSE_MS = 100   /* before accepting again, after running out of descriptors */
};

struct tether *tethers_find(const struct tethers *tethers, uint64_t token, struct error *error)
{
    for (struct tether *tether = LIST_FIRST(&tethers->all); tether && token != 0;
         tether = LIST_NEXT(tether, link))
        if (tether->token == token && !tether->cut)
            return tether;
    error_set(error, RECURD_NOT_FOUND,
              "the request names no connected tether; buffers and leases end with the process "
              "that held them, and with the daemon that gave them");
    return NULL;
}

recurd_status tether_pass(struct tether *tether, int descriptor, uint64_t *number,
                          struct error *error)
{
    *number = ++tether->descriptors_sent;
    const int failure = tether_send(tether->socket, (struct tether_packet){*number, descriptor});
    if (failure)
        return error_set(error, RECURD_BUSY, "cannot send a descriptor over the tether: %s",
                         strerror(failure));
    return RECURD_OK;
}

void tether_add_buffer(struct tether *tether, struct buffer *buffer)
{
    buffer->references++;
    LIST_INSERT_HEAD(&tether->buffers, buffer, link);
    tether->buffer_count++;
}

void tether_remove_buffer(struct tether *tether, struct buffer *buffer)
{
    LIST_REMOVE(buffer, link);
    tether->buffer_count--;
    buffer_drop(buffer);
}

struct buffer *tether_find_buffer(const struct tether *tether, int64_t number, struct error *error)
{
    for (struct buffer *buffer = LIST_FIRST(&tether->buffers); buffer;
         buffer = LIST_NEXT(buffer, link))
        if (buffer->number == number)
            return buffer;
    error_set(error, RECURD_NOT_FOUND, "this caller has no buffer %" PRId64, number);
    return NULL;
}

static void on_closed(uv_handle_t *handle)
{
    struct tether *tether = handle->data;
    if (--tether->open_handles > 0)
        return;
    close(tether->socket);
    if (tether->process >= 0)
        close(tether->process);
    if (tether->signals)
        munmap((void *)tether->signals, TETHER_SIGNAL_BYTES);
    free(tether);
}

static void cut(struct tether *tether)
{
    tether->cut = true;
    uv_poll_stop(&tether->socket_watch);
    while (!LIST_EMPTY(&tether->buffers))
        tether_remove_buffer(tether, LIST_FIRST(&tether->buffers));
}

static void forget(struct tether *tether)
{
    cut(tether);
    LIST_REMOVE(tether, link);
    tether->tethers->count--;
    uv_close((uv_handle_t *)&tether->socket_watch, on_closed);
    uv_close((uv_handle_t *)&tether->grace, on_closed);
    if (tether->process >= 0)
        uv_close((uv_handle_t *)&tether->process_watch, on_closed);
}

static void forfeit_and_forget(struct tether *tether)
{
    const int64_t lost = lease_forfeit_all(tether->tethers->cache, tether->token);
    if (lost > 0)
        log_line(LOG_LEVEL_WARNING,
                 "an attached caller ended; leased sequences lost, or back at their last "
                 "checkpoint: %" PRId64,
                 lost);
    forget(tether);
}

static void on_process_ended(uv_poll_t *watch, int failure, int events)
{
    (void)failure;
    (void)events;
    forfeit_and_forget(watch->data);
}

static void on_grace_over(uv_timer_t *timer)
{
    forfeit_and_forget(timer->data);
}

static void watch_process(struct tether *tether, int process)
{
    if (process < 0)
        return;
    if (uv_poll_init(tether->grace.loop, &tether->process_watch, process) != 0) {
        close(process);
        return;
    }
    tether->process = process;
    tether->process_watch.data = tether;
    tether->open_handles++;
    uv_poll_start(&tether->process_watch, UV_READABLE, on_process_ended);
}

static bool greet(struct tether *tether)
{
    struct error error;
    void *signals = NULL;
    int memfd = -1;
    if (cache_draw_bits(&tether->token, &error) ||
        buffer_map_sealed(TETHER_SIGNAL_BYTES, &signals, &memfd, &error)) {
        log_line(LOG_LEVEL_WARNING, "cannot accept a tether: %s", error.message);
        return false;
    }
    tether->signals = signals;
    const int failure = tether_send(tether->socket, (struct tether_packet){tether->token, memfd});
    close(memfd);
    return !failure;
}

/* A caller says nothing after its greeting, so anything else ends the connection. */
static void on_readable(uv_poll_t *watch, int failure, int events)
{
    (void)events;
    struct tether *tether = watch->data;
    struct tether_packet packet = {.descriptor = -1};
    if (!failure)
        failure = tether_receive(tether->socket, &packet);
    if (failure == EAGAIN)
        return;
    if (!failure && tether->token == 0) {
        watch_process(tether, packet.descriptor);
        if (greet(tether))
            return;
    } else if (packet.descriptor >= 0) {
        close(packet.descriptor);
    }

    cut(tether);
    if (!lease_any_of(tether->tethers->cache, tether->token))
        forget(tether);
    else if (tether->process < 0)
        uv_timer_start(&tether->grace, on_grace_over, GRACE_MS, 0);
}

static bool is_allowed(const struct tethers *tethers, int socket)
{
    struct ucred peer;
    socklen_t bytes = sizeof peer;
    return getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &bytes) == 0 &&
           access_admits(tethers->access, peer.uid);
}

static void admit(struct tethers *tethers, int socket)
{
    uv_loop_t *loop = tethers->pause.loop;
    const bool welcome = tethers->count < tethers->max_count && is_allowed(tethers, socket);
    struct tether *tether = welcome ? calloc(1, sizeof *tether) : NULL;
    if (!tether || uv_poll_init(loop, &tether->socket_watch, socket) != 0) {
        free(tether);
        close(socket);
        return;
    }
    tether->tethers = tethers;
    tether->socket = socket;
    tether->process = -1;
    uv_timer_init(loop, &tether->grace);
    tether->socket_watch.data = tether;
    tether->grace.data = tether;
    tether->open_handles = 2;
    LIST_INSERT_HEAD(&tethers->all, tether, link);
    tethers->count++;
    uv_poll_start(&tether->socket_watch, UV_READABLE, on_readable);
}

static void on_connection(uv_poll_t *watch, int failure, int events);

static void watch_listener(uv_timer_t *pause)
{
    struct tethers *tethers = pause->data;
    uv_poll_start(&tethers->listener_watch, UV_READABLE, on_connection);
}

static void on_connection(uv_poll_t *watch, int failure, int events)
{
    (void)failure;
    (void)events;
    struct tethers *tethers = watch->data;
    const int socket = accept4(tethers->listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (socket >= 0) {
        admit(tethers, socket);
    } else if (errno != EAGAIN) {
        uv_poll_stop(watch);
        uv_timer_start(&tethers->pause, watch_listener, PAUSE_MS, 0);
    }
}

/* Binds and listens. A socket that a killed daemon left is removed; anything else stays. */
static int take_path(int listener, const struct sockaddr_un *address, mode_t mode)
{
    const struct sockaddr *name = (const struct sockaddr *)address;
    struct stat status;
    if (lstat(address->sun_path, &status) == 0 && S_ISSOCK(status.st_mode)) {
        const int probe = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
        if (probe < 0)
            return errno;
        if (connect(probe, name, sizeof *address) != 0 && errno == ECONNREFUSED)
            unlink(address->sun_path);
        close(probe);
    }
    if (bind(listener, name, sizeof *address) != 0 || chmod(address->sun_path, mode) != 0 ||
        listen(listener, SOMAXCONN) != 0)
        return errno;
    return 0;
}

recurd_status tethers_open(struct tethers *tethers, uv_loop_t *loop, const struct address *address,
                           const struct access_policy *access, struct cache *cache,
                           int64_t max_count, struct error *error)
{
    *tethers = (struct tethers){.access = access, .cache = cache, .max_count = max_count};
    if (tether_address(address, &tethers->address, error))
        return error->status;
    const int listener = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    int failure =
        listener < 0 ? errno : take_path(listener, &tethers->address, access_socket_mode(access));
    if (!failure)
        failure = -uv_poll_init(loop, &tethers->listener_watch, listener);
    if (failure) {
        if (listener >= 0)
            close(listener);
        return error_set(
            error, RECURD_UNAVAILABLE, "cannot listen on %s: %s", tethers->address.sun_path,
            failure == EADDRINUSE ? "something else is there; move it, or give another --listen"
                                  : strerror(failure));
    }
    tethers->listening = true;
    tethers->listener = listener;
    tethers->listener_watch.data = tethers;
    uv_timer_init(loop, &tethers->pause);
    tethers->pause.data = tethers;
    watch_listener(&tethers->pause);
    return RECURD_OK;
}

void tethers_close(struct tethers *tethers)
{
    while (!LIST_EMPTY(&tethers->all))
        forget(LIST_FIRST(&tethers->all));
    if (!tethers->listening)
        return;
    uv_close((uv_handle_t *)&tethers->pause, NULL);
    uv_close((uv_handle_t *)&tethers->listener_watch, NULL);
    close(tethers->listener);
    unlink(tethers->address.sun_path);
}
