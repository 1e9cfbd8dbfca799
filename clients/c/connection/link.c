#include "clients/c/connection/link.h"

#include "protocol/base/clock.h"

#include <inttypes.h>
#include <nng/nng.h>
#include <nng/protocol/reqrep0/req.h>
#include <nng/supplemental/tls/tls.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    SPARE_CORE_FROM = 4
};

struct link_exchange {
    struct link *link;
    struct link_exchange *next_spare;
    nng_ctx context;
    nng_aio *receive;
    nng_msg *message; /* the request, until it is sent */
    int64_t timeout_ms;
};

struct link {
    struct address address;
    nng_socket socket;
    nng_dialer dialer;
    nng_aio *send;
    nng_aio *dial_timer; /* cancelled when the dial ends */
    int dial_failure;
    atomic_bool broken;
    bool has_spare_core;
    struct link_exchange *spares;
};

recurd_status link_check_process(struct error *error)
{
    static _Atomic pid_t first_user;
    const pid_t self = getpid();
    pid_t user = atomic_load(&first_user);
    if (user == self || (user == 0 && atomic_compare_exchange_strong(&first_user, &user, self)) ||
        user == self)
        return RECURD_OK;
    return error_set(error, RECURD_FORKED,
                     "this process was forked from one that had used librecurd, whose threads are "
                     "gone here; connect only after forking, or exec");
}

static nng_duration to_duration(int64_t ms)
{
    if (ms < 0)
        return NNG_DURATION_INFINITE;
    return ms < INT32_MAX ? (nng_duration)ms : INT32_MAX;
}

/* Runs on one of nng's threads. */
static void on_pipe(nng_pipe pipe, nng_pipe_ev event, void *argument)
{
    struct link *link = argument;
    if (event == NNG_PIPE_EV_REM_POST) {
        atomic_store(&link->broken, true);
        nng_aio_cancel(link->send);
    } else if (link_is_broken(link)) {
        nng_pipe_close(pipe);
    }
}

static int configure(struct link *link)
{
    int failure = nng_aio_alloc(&link->send, NULL, NULL);
    if (!failure)
        failure = nng_aio_alloc(&link->dial_timer, NULL, NULL);
    if (!failure)
        failure = nng_req0_open(&link->socket);
    if (!failure)
        failure = nng_socket_set_ms(link->socket, NNG_OPT_REQ_RESENDTIME, NNG_DURATION_INFINITE);
    if (!failure) /* redialling cannot be turned off, only put off */
        failure = nng_socket_set_ms(link->socket, NNG_OPT_RECONNMINT, INT32_MAX / 2);
    if (!failure)
        failure = nng_socket_set_size(link->socket, NNG_OPT_RECVMAXSZ, 0);
    if (!failure)
        failure = nng_pipe_notify(link->socket, NNG_PIPE_EV_ADD_PRE, on_pipe, link);
    if (!failure)
        failure = nng_pipe_notify(link->socket, NNG_PIPE_EV_REM_POST, on_pipe, link);
    if (!failure)
        failure = nng_dialer_create(&link->dialer, link->socket, link->address.url);
    return failure;
}

/*
 * nng's Mbed TLS is commonly built without locks. Its TLS 1.3 shares state between connections, but
 * TLS 1.2 with a configuration of its own shares none.
 */
static int secure(struct link *link, const char *ca_file)
{
    char host[ADDRESS_BYTES];
    nng_tls_config *config = NULL;
    address_host(&link->address, host);
    int failure = nng_tls_config_alloc(&config, NNG_TLS_MODE_CLIENT);
    if (failure)
        return failure;
    failure = nng_tls_config_version(config, NNG_TLS_1_2, NNG_TLS_1_2);
    if (!failure)
        failure = nng_tls_config_auth_mode(config, NNG_TLS_AUTH_MODE_REQUIRED);
    if (!failure)
        failure = nng_tls_config_server_name(config, host);
    if (!failure)
        failure = nng_tls_config_ca_file(config, ca_file);
    if (!failure)
        failure = nng_dialer_set_ptr(link->dialer, NNG_OPT_TLS_CONFIG, config);
    nng_tls_config_free(config);
    return failure;
}

static const char *likely_cause(const struct address *address, int failure)
{
    const bool tls = address_is_tls(address);
    switch (failure) {
    case NNG_ECONNREFUSED:
        return "; is recurd running?";
    case NNG_EPERM:
        return "; the daemon admits only its own user and its --allow-users";
    case NNG_ENOFILES:
        return "; raise ulimit -n";
    case NNG_ENOTSUP:
        return tls ? "; this librecurd's nng was built without a TLS engine" : "";
    case NNG_ECRYPTO:
    case NNG_EPEERAUTH:
        return "; its certificate must be valid now, for this host, and from an authority in "
               "RECURD_TLS_CA, and it must listen on tls://";
    case NNG_EPROTO:
    case NNG_ECONNSHUT:
    case NNG_ECONNRESET:
        return address_path(address) ? "" : "; do both sides agree on tcp:// or tls://?";
    default:
        return "";
    }
}

static void *dial(void *argument)
{
    struct link *link = argument;
    link->dial_failure = nng_dialer_start(link->dialer, 0);
    nng_aio_cancel(link->dial_timer);
    return NULL;
}

/* Only a blocking dial says why it failed, and it has no time-out, so it gets a thread. */
static int dial_within(struct link *link, int64_t timeout_ms)
{
    pthread_t thread;
    nng_sleep_aio(to_duration(timeout_ms < 0 ? INT32_MAX : timeout_ms), link->dial_timer);
    if (pthread_create(&thread, NULL, dial, link) != 0)
        return NNG_ENOMEM;
    nng_aio_wait(link->dial_timer);
    const bool late = nng_aio_result(link->dial_timer) == 0;
    if (late)
        nng_dialer_close(link->dialer);
    pthread_join(thread, NULL);
    return late ? NNG_ETIMEDOUT : link->dial_failure;
}

static bool has_spare_core(void)
{
    cpu_set_t cores;
    return sched_getaffinity(0, sizeof cores, &cores) == 0 && CPU_COUNT(&cores) >= SPARE_CORE_FROM;
}

recurd_status link_open(const struct address *address, const char *ca_file, int64_t timeout_ms,
                        struct link **link, struct error *error)
{
    if (link_check_process(error) || address_check_private(address, error))
        return error->status;
    struct link *self = calloc(1, sizeof *self);
    if (!self)
        return error_set(error, RECURD_NO_MEMORY, "no memory for a connection");
    self->address = *address;
    self->has_spare_core = has_spare_core();
    int failure = configure(self);
    if (!failure && address_is_tls(address) && secure(self, ca_file) != 0) {
        link_close(self);
        return error_set(error, RECURD_INVALID, "%s does not hold certificates in PEM form",
                         ca_file);
    }
    if (!failure)
        failure = dial_within(self, timeout_ms);
    if (!failure) {
        *link = self;
        return RECURD_OK;
    }
    link_close(self);
    return error_set(error, failure == NNG_ETIMEDOUT ? RECURD_TIMEOUT : RECURD_UNAVAILABLE,
                     "cannot connect to %s: %s%s", address->url, nng_strerror(failure),
                     likely_cause(address, failure));
}

static void destroy_exchange(struct link_exchange *exchange)
{
    nng_ctx_close(exchange->context);
    nng_aio_free(exchange->receive);
    free(exchange);
}

void link_close(struct link *link)
{
    while (link->spares) {
        struct link_exchange *spare = link->spares;
        link->spares = spare->next_spare;
        destroy_exchange(spare);
    }
    nng_close(link->socket);
    nng_aio_free(link->send);
    nng_aio_free(link->dial_timer);
    free(link);
}

bool link_is_broken(const struct link *link)
{
    return atomic_load(&link->broken);
}

static struct link_exchange *obtain_exchange(struct link *link)
{
    struct link_exchange *exchange = link->spares;
    if (exchange) {
        link->spares = exchange->next_spare;
        return exchange;
    }
    exchange = calloc(1, sizeof *exchange);
    if (!exchange)
        return NULL;
    exchange->link = link;
    if (nng_ctx_open(&exchange->context, link->socket) != 0 ||
        nng_aio_alloc(&exchange->receive, NULL, NULL) != 0) {
        destroy_exchange(exchange);
        return NULL;
    }
    return exchange;
}

recurd_status link_begin(struct link *link, size_t bytes, struct link_exchange **exchange,
                         char **request, struct error *error)
{
    struct link_exchange *self = obtain_exchange(link);
    if (self && nng_msg_alloc(&self->message, bytes) == 0) {
        *exchange = self;
        *request = nng_msg_body(self->message);
        return RECURD_OK;
    }
    if (self)
        link_end(self);
    error_set(error, RECURD_NO_MEMORY, "no memory for a request of %zu bytes", bytes);
    return RECURD_NO_MEMORY;
}

static recurd_status timed_out(const struct link_exchange *exchange, struct error *error)
{
    return error_set(error, RECURD_TIMEOUT,
                     "no answer from %s within %" PRId64 " ms; the outcome is unknown",
                     exchange->link->address.url, exchange->timeout_ms);
}

recurd_status link_send(struct link_exchange *exchange, int64_t timeout_ms, struct error *error)
{
    struct link *link = exchange->link;
    const nng_time start_ms = nng_clock();
    exchange->timeout_ms = timeout_ms;
    nng_aio_set_timeout(link->send, to_duration(timeout_ms));
    nng_aio_set_msg(link->send, exchange->message);
    nng_ctx_send(exchange->context, link->send);
    if (link_is_broken(link)) /* too early for on_pipe() to cancel this send */
        nng_aio_cancel(link->send);
    nng_aio_wait(link->send);

    const int failure = nng_aio_result(link->send);
    if (failure == NNG_ETIMEDOUT)
        return timed_out(exchange, error);
    if (failure)
        return error_set(error, RECURD_UNAVAILABLE,
                         "the connection to %s broke before the request was sent",
                         link->address.url);

    exchange->message = NULL;
    const int64_t left_ms = timeout_ms - (int64_t)(nng_clock() - start_ms);
    nng_aio_set_timeout(exchange->receive,
                        to_duration(timeout_ms < 0 || left_ms > 0 ? left_ms : 1));
    nng_ctx_recv(exchange->context, exchange->receive);
    return RECURD_OK;
}

bool link_is_answered(struct link_exchange *exchange)
{
    return !nng_aio_busy(exchange->receive);
}

void link_stay_awake(struct link_exchange *exchange, int64_t most_ns)
{
    const int64_t awake_until_ns = exchange->link->has_spare_core ? clock_now_ns() + most_ns : 0;
    while (!link_is_answered(exchange) && clock_now_ns() < awake_until_ns)
        sched_yield();
}

recurd_status link_receive(struct link_exchange *exchange, struct link_message *reply,
                           struct error *error)
{
    nng_aio_wait(exchange->receive);
    const int failure = nng_aio_result(exchange->receive);
    if (failure == NNG_ETIMEDOUT)
        return timed_out(exchange, error);
    if (failure) {
        atomic_store(&exchange->link->broken, true);
        return error_set(error, RECURD_DISCONNECTED,
                         "the connection to %s broke before the reply; the outcome is unknown",
                         exchange->link->address.url);
    }
    nng_msg *message = nng_aio_get_msg(exchange->receive);
    *reply = (struct link_message){message, nng_msg_body(message), nng_msg_len(message)};
    return RECURD_OK;
}

void link_free_message(struct link_message message)
{
    nng_msg_free(message.handle);
}

void link_end(struct link_exchange *exchange)
{
    nng_msg_free(exchange->message);
    exchange->message = NULL;
    exchange->next_spare = exchange->link->spares;
    exchange->link->spares = exchange;
}
