#include "server/net/listener.h"

#include "server/net/tls.h"
#include "server/observe/log.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static bool leave_note(struct listener *listener, nng_pipe pipe, uid_t user, bool opened)
{
    struct listener_note *note = malloc(sizeof *note);
    if (!note)
        return false;
    *note = (struct listener_note){
        .caller = (uint32_t)nng_pipe_id(pipe), .user = user, .opened = opened};
    uv_mutex_lock(listener->lock);
    STAILQ_INSERT_TAIL(&listener->notes, note, link);
    uv_mutex_unlock(listener->lock);
    uv_async_send(listener->wake_loop);
    return true;
}

static bool welcome(struct listener *listener, nng_pipe pipe)
{
    static struct log_throttle throttle;
    uint64_t user = ACCESS_NO_USER;
    if (atomic_fetch_add(&listener->connections, 1) >= listener->access->options->max_connections) {
        if (log_throttle_allows(&throttle))
            log_line(LOG_LEVEL_WARNING, "turned away a caller: --max-connections is reached");
        return false;
    }
    if (listener->knows_users && (nng_pipe_get_uint64(pipe, NNG_OPT_IPC_PEER_UID, &user) != 0 ||
                                  !access_admits(listener->access, (uid_t)user)))
        return false;
    return leave_note(listener, pipe, (uid_t)user, true);
}

/* Runs on one of nng's threads. A pipe that is turned away is reported as removed too. */
static void on_pipe(nng_pipe pipe, nng_pipe_ev event, void *argument)
{
    struct listener *listener = argument;
    if (event == NNG_PIPE_EV_REM_POST) {
        atomic_fetch_sub(&listener->connections, 1);
        leave_note(listener, pipe, 0, false);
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
        failure = nng_listener_set_int(end, NNG_OPT_IPC_PERMISSIONS,
                                       (int)access_socket_mode(listener->access));
    else if (!failure) /* to free the places of callers whose hosts have vanished */
        failure = nng_listener_set_bool(end, NNG_OPT_TCP_KEEPALIVE, true);
    if (!failure)
        failure = nng_listener_start(end, 0);
    if (!failure && !address_path(address))
        failure = learn_port(end, address);
    return failure ? error_set(error, RECURD_UNAVAILABLE, "%s", nng_strerror(failure)) : RECURD_OK;
}
