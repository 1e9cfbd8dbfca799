/*
 * One receive is posted at a time, and the next only after its message is in the inbox: that is
 * what keeps a caller's order. Each request keeps the REP context that received it, so a caller
 * that is slow to read ties up only its own. Sends have no callback, since most finish inside the
 * call and a callback would cost a thread's wake-up; those that wait are collected later.
 */
#include "server/net/transport.h"

#include "protocol/base/clock.h"
#include "server/net/listener.h"
#include "server/observe/log.h"

#include <nng/protocol/reqrep0/rep.h>
#include <stdlib.h>

enum {
    OVERSIZE_ANSWERED = 2, /* nng drops in silence, so some excess is let in and refused */
    MAX_SPARE_EXCHANGES = 256,
    COLLECT_EVERY_MS = 20,
    LINGER_MIN_MS = 50,
    LINGER_MAX_MS = 2000,
    LINGER_BYTES_PER_MS = 50000
};

struct exchange {
    TAILQ_ENTRY(exchange) link;
    nng_ctx context;
    nng_aio *send;
    nng_pipe pipe;
    nng_msg *request; /* while in the inbox */
    size_t request_bytes;
    int64_t arrival_ns;
};

TAILQ_HEAD(exchanges, exchange);

struct transport {
    const struct options *options;
    struct transport_events events;
    nng_socket socket;
    struct listener listener;

    nng_aio *receive;
    struct exchange *receiving; /* belongs to the receive's callback */

    uv_mutex_t lock; /* guards the next three, and the listener's notes */
    struct exchanges inbox;
    struct exchanges spares;
    size_t spare_count;

    uv_async_t wake_loop;
    uv_timer_t collector;
    struct exchanges sending;
    uint64_t flushed_at_ms;
};

static void destroy_exchange(struct exchange *exchange)
{
    nng_ctx_close(exchange->context);
    if (exchange->send) {
        nng_aio_stop(exchange->send);
        nng_msg_free(nng_aio_get_msg(exchange->send));
        nng_aio_free(exchange->send);
    }
    nng_msg_free(exchange->request);
    free(exchange);
}

static struct exchange *obtain_exchange(struct transport *transport)
{
    uv_mutex_lock(&transport->lock);
    struct exchange *exchange = TAILQ_FIRST(&transport->spares);
    if (exchange) {
        TAILQ_REMOVE(&transport->spares, exchange, link);
        transport->spare_count--;
    }
    uv_mutex_unlock(&transport->lock);
    if (exchange)
        return exchange;

    exchange = calloc(1, sizeof *exchange);
    if (!exchange)
        return NULL;
    if (nng_ctx_open(&exchange->context, transport->socket) != 0 ||
        nng_aio_alloc(&exchange->send, NULL, NULL) != 0) {
        destroy_exchange(exchange);
        return NULL;
    }
    nng_aio_set_timeout(exchange->send, (nng_duration)transport->options->reply_timeout_ms);
    return exchange;
}

static void free_notes(struct listener_notes *notes)
{
    for (struct listener_note *note = STAILQ_FIRST(notes), *next; note; note = next) {
        next = STAILQ_NEXT(note, link);
        free(note);
    }
}

static void end_exchange(struct transport *transport, struct exchange *exchange)
{
    const uint32_t caller = (uint32_t)nng_pipe_id(exchange->pipe);
    const size_t request_bytes = exchange->request_bytes;
    uv_mutex_lock(&transport->lock);
    const bool kept = transport->spare_count < MAX_SPARE_EXCHANGES;
    if (kept) {
        TAILQ_INSERT_HEAD(&transport->spares, exchange, link);
        transport->spare_count++;
    }
    uv_mutex_unlock(&transport->lock);
    if (!kept)
        destroy_exchange(exchange);
    transport->events.ended(transport->events.context, caller, request_bytes);
}

/* Runs on one of nng's threads. */
static void on_receive(void *argument)
{
    struct transport *transport = argument;
    const int failure = nng_aio_result(transport->receive);
    if (failure == NNG_ECLOSED || failure == NNG_ECANCELED)
        return;

    struct exchange *full = transport->receiving;
    nng_msg *message = failure ? NULL : nng_aio_get_msg(transport->receive);
    struct exchange *next = message ? obtain_exchange(transport) : NULL;
    if (next) {
        full->request = message;
        full->request_bytes = nng_msg_len(message);
        full->arrival_ns = clock_now_ns();
        full->pipe = nng_msg_get_pipe(message);
        transport->receiving = next;
        uv_mutex_lock(&transport->lock);
        TAILQ_INSERT_TAIL(&transport->inbox, full, link);
        uv_mutex_unlock(&transport->lock);
        uv_async_send(&transport->wake_loop);
    } else if (message) {
        nng_pipe_close(nng_msg_get_pipe(message));
        nng_msg_free(message);
    }
    nng_ctx_recv(transport->receiving->context, transport->receive);
}

/* A caller is announced before its first message, and where possible its end after its last. */
static void on_inbox(uv_async_t *handle)
{
    struct transport *transport = handle->data;
    struct exchanges arrived = TAILQ_HEAD_INITIALIZER(arrived);
    struct listener_notes notes = STAILQ_HEAD_INITIALIZER(notes);
    uv_mutex_lock(&transport->lock);
    TAILQ_CONCAT(&arrived, &transport->inbox, link);
    STAILQ_CONCAT(&notes, &transport->listener.notes);
    uv_mutex_unlock(&transport->lock);

    const struct listener_note *note;
    STAILQ_FOREACH (note, &notes, link)
        if (note->opened)
            transport->events.opened(transport->events.context, note->caller, note->user);
    for (struct exchange *exchange = TAILQ_FIRST(&arrived), *next; exchange; exchange = next) {
        next = TAILQ_NEXT(exchange, link);
        nng_msg *message = exchange->request;
        exchange->request = NULL;
        transport->events.received(transport->events.receiver, exchange,
                                   (uint32_t)nng_pipe_id(exchange->pipe), message);
    }
    STAILQ_FOREACH (note, &notes, link)
        if (!note->opened)
            transport->events.closed(transport->events.context, note->caller);
    free_notes(&notes);
}

static void end_send(struct transport *transport, struct exchange *exchange)
{
    const int failure = nng_aio_result(exchange->send);
    if (failure) {
        nng_msg_free(nng_aio_get_msg(exchange->send));
        if (nng_pipe_close(exchange->pipe) == 0 && failure == NNG_ETIMEDOUT)
            log_line(LOG_LEVEL_WARNING, "disconnected a caller that stopped reading its replies");
    }
    nng_aio_set_msg(exchange->send, NULL);
    end_exchange(transport, exchange);
}

void transport_collect(struct transport *transport)
{
    for (struct exchange *exchange = TAILQ_FIRST(&transport->sending), *next; exchange;
         exchange = next) {
        next = TAILQ_NEXT(exchange, link);
        if (!nng_aio_busy(exchange->send)) {
            TAILQ_REMOVE(&transport->sending, exchange, link);
            end_send(transport, exchange);
        }
    }
    if (TAILQ_EMPTY(&transport->sending))
        uv_timer_stop(&transport->collector);
}

static void on_collector(uv_timer_t *timer)
{
    transport_collect(timer->data);
}

void transport_reply(struct transport *transport, struct exchange *exchange, nng_msg *reply)
{
    if (!reply) {
        nng_pipe_close(exchange->pipe);
        end_exchange(transport, exchange);
        return;
    }
    const uint64_t flushed_at_ms = uv_now(transport->collector.loop) + LINGER_MIN_MS +
                                   nng_msg_len(reply) / LINGER_BYTES_PER_MS;
    if (flushed_at_ms > transport->flushed_at_ms)
        transport->flushed_at_ms = flushed_at_ms;

    nng_aio_set_msg(exchange->send, reply);
    nng_ctx_send(exchange->context, exchange->send);
    if (!nng_aio_busy(exchange->send)) {
        end_send(transport, exchange);
        return;
    }
    if (TAILQ_EMPTY(&transport->sending))
        uv_timer_start(&transport->collector, on_collector, COLLECT_EVERY_MS, COLLECT_EVERY_MS);
    TAILQ_INSERT_TAIL(&transport->sending, exchange, link);
}

uint64_t transport_linger_ms(struct transport *transport)
{
    const uint64_t now_ms = uv_now(transport->collector.loop);
    if (!TAILQ_EMPTY(&transport->sending) || transport->flushed_at_ms > now_ms + LINGER_MAX_MS)
        return LINGER_MAX_MS;
    return transport->flushed_at_ms > now_ms ? transport->flushed_at_ms - now_ms : 0;
}

int64_t transport_connections(const struct transport *transport)
{
    return atomic_load(&transport->listener.connections);
}

int64_t transport_turned_away(const struct transport *transport)
{
    return atomic_load(&transport->listener.turned_away);
}

void transport_disconnect(uint32_t caller)
{
    nng_pipe_close((nng_pipe){caller});
}

int64_t exchange_arrival_ns(const struct exchange *exchange)
{
    return exchange->arrival_ns;
}

static int start_socket(struct transport *transport)
{
    int failure = nng_rep0_open(&transport->socket);
    if (!failure)
        failure =
            nng_socket_set_size(transport->socket, NNG_OPT_RECVMAXSZ,
                                OVERSIZE_ANSWERED * (size_t)transport->options->max_message_bytes);
    if (!failure)
        failure = nng_aio_alloc(&transport->receive, on_receive, transport);
    if (failure)
        return failure;

    transport->receiving = obtain_exchange(transport);
    if (!transport->receiving)
        return NNG_ENOMEM;
    nng_ctx_recv(transport->receiving->context, transport->receive);
    return 0;
}

recurd_status transport_open(uv_loop_t *loop, struct address *address,
                             const struct access_policy *access,
                             const struct transport_events *events, struct transport **transport,
                             struct error *error)
{
    struct transport *self = calloc(1, sizeof *self);
    *transport = self;
    if (!self)
        return error_set(error, RECURD_NO_MEMORY, "no memory for the transport");
    self->options = access->options;
    self->events = *events;
    TAILQ_INIT(&self->inbox);
    TAILQ_INIT(&self->spares);
    TAILQ_INIT(&self->sending);
    uv_mutex_init(&self->lock);
    self->listener = (struct listener){access, &self->wake_loop, &self->lock};
    STAILQ_INIT(&self->listener.notes);
    uv_timer_init(loop, &self->collector);
    self->collector.data = self;
    self->wake_loop.data = self;
    int failure = uv_async_init(loop, &self->wake_loop, on_inbox);
    if (failure)
        return error_set(error, RECURD_NO_MEMORY, "%s", uv_strerror(failure));

    failure = start_socket(self);
    if (failure)
        return error_set(error, RECURD_UNAVAILABLE, "%s", nng_strerror(failure));
    return listener_start(&self->listener, self->socket, address, error);
}

void transport_close(struct transport *transport)
{
    if (!transport)
        return;
    if (transport->receive)
        nng_aio_stop(transport->receive);
    nng_close(transport->socket);
}

void transport_free(struct transport *transport)
{
    if (!transport)
        return;
    nng_aio_free(transport->receive);
    if (transport->receiving)
        destroy_exchange(transport->receiving);
    TAILQ_CONCAT(&transport->spares, &transport->inbox, link);
    TAILQ_CONCAT(&transport->spares, &transport->sending, link);
    for (struct exchange *exchange = TAILQ_FIRST(&transport->spares), *next; exchange;
         exchange = next) {
        next = TAILQ_NEXT(exchange, link);
        destroy_exchange(exchange);
    }
    free_notes(&transport->listener.notes);
    uv_mutex_destroy(&transport->lock);
    free(transport);
}
