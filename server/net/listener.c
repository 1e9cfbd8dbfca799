#include "server/net/listener.h"

#include "server/net/tls.h"
#include "server/observe/log.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct listener_note {
    STAILQ_ENTRY(listener_note) link;
    uint32_t caller;
    uid_t user;
};

void listener_init(struct listener *listener, const struct transport_config *config,
                   uv_async_t *wake_loop)
{
    *listener = (struct listener){.config = config, .wake_loop = wake_loop};
    uv_mutex_init(&listener->lock);
    STAILQ_INIT(&listener->opened);
    STAILQ_INIT(&listener->closed);
}

static bool take_note(struct listener_notes *notes, struct listener_note *note)
{
    struct listener_note *first = STAILQ_FIRST(notes);
    if (!first)
        return false;
    *note = *first;
    STAILQ_REMOVE_HEAD(notes, link);
    free(first);
    return true;
}

void listener_destroy(struct listener *listener)
{
    struct listener_note note;
    while (take_note(&listener->opened, &note) || take_note(&listener->closed, &note))
        continue;
    uv_mutex_destroy(&listener->lock);
}

void listener_report_opened(struct listener *listener, struct listener_notes *closed)
{
    struct listener_notes opened = STAILQ_HEAD_INITIALIZER(opened);
    uv_mutex_lock(&listener->lock);
    STAILQ_CONCAT(&opened, &listener->opened);
    STAILQ_CONCAT(closed, &listener->closed);
    uv_mutex_unlock(&listener->lock);
    for (struct listener_note note; take_note(&opened, &note);)
        listener->config->opened(listener->config->context, note.caller, note.user);
}

void listener_report_closed(struct listener *listener, struct listener_notes *closed)
{
    for (struct listener_note note; take_note(closed, &note);)
        listener->config->closed(listener->config->context, note.caller);
}

static bool leave_note(struct listener *listener, struct listener_notes *notes, nng_pipe pipe,
                       uid_t user)
{
    struct listener_note *note = malloc(sizeof *note);
    if (!note)
        return false;
    *note = (struct listener_note){.caller = (uint32_t)nng_pipe_id(pipe), .user = user};
    uv_mutex_lock(&listener->lock);
    STAILQ_INSERT_TAIL(notes, note, link);
    uv_mutex_unlock(&listener->lock);
    uv_async_send(listener->wake_loop);
    return true;
}

static bool welcome(struct listener *listener, nng_pipe pipe)
{
    static struct log_throttle throttle;
    const struct transport_config *config = listener->config;
    uint64_t user = (uid_t)-1;
    if (atomic_fetch_add(&listener->connections, 1) >= config->max_connections) {
        if (log_throttle_allows(&throttle))
            log_line(LOG_LEVEL_WARNING, "turned away a caller: --max-connections is reached");
        return false;
    }
    if (listener->knows_users && (nng_pipe_get_uint64(pipe, NNG_OPT_IPC_PEER_UID, &user) != 0 ||
                                  !config->admits(config->context, (uid_t)user)))
        return false;
    return leave_note(listener, &listener->opened, pipe, (uid_t)user);
}

/* Runs on one of nng's threads. A pipe that is turned away is reported as removed too. */
static void on_pipe(nng_pipe pipe, nng_pipe_ev event, void *argument)
{
    struct listener *listener = argument;
    if (event == NNG_PIPE_EV_REM_POST) {
        atomic_fetch_sub(&listener->connections, 1);
        leave_note(listener, &listener->closed, pipe, 0);
    } else if (!welcome(listener, pipe)) {
        atomic_fetch_add(&listener->turned_away, 1);
        nng_pipe_close(pipe);
    }
}

static int learn_port(nng_listener listener, struct address *address)
{
    nng_sockaddr bound;
    const int failure = nng_listener_get_addr(listener, NNG_OPT_LOCADDR, &bound);
    if (failure)
        return failure;
    char *port = strrchr(address->url, ':') + 1;
    snprintf(port, sizeof address->url - (size_t)(port - address->url), "%u",
             ntohs(bound.s_family == NNG_AF_INET ? bound.s_in.sa_port : bound.s_in6.sa_port));
    return 0;
}

recurd_status listener_start(struct listener *listener, nng_socket socket, struct address *address,
                             struct error *error)
{
    nng_listener end;
    listener->knows_users = address_path(address) != NULL;
    int failure = address_is_tls(address) ? tls_register() : 0;
    if (failure == NNG_ENOTSUP)
        return error_set(error, RECURD_UNSUPPORTED, "this nng was built without NNG_ENABLE_TLS");
    if (!failure)
        failure = nng_pipe_notify(socket, NNG_PIPE_EV_ADD_PRE, on_pipe, listener);
    if (!failure)
        failure = nng_pipe_notify(socket, NNG_PIPE_EV_REM_POST, on_pipe, listener);
    if (!failure)
        failure = nng_listener_create(&end, socket, address->url);
    if (!failure && address_path(address))
        failure =
            nng_listener_set_int(end, NNG_OPT_IPC_PERMISSIONS, (int)listener->config->socket_mode);
    else if (!failure) /* to free the places of callers whose hosts have vanished */
        failure = nng_listener_set_bool(end, NNG_OPT_TCP_KEEPALIVE, true);
    if (!failure)
        failure = nng_listener_start(end, 0);
    if (!failure && !address_path(address))
        failure = learn_port(end, address);
    return failure ? error_set(error, RECURD_UNAVAILABLE, "%s", nng_strerror(failure)) : RECURD_OK;
}
