#include "clients/bench/load/echo.h"

#include <errno.h>
#include <nng/protocol/reqrep0/rep.h>
#include <nng/protocol/reqrep0/req.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    TIMEOUT_MS = 30000
};

/* The next three return nng's error codes. */

static int dial(nng_socket *socket, const char *url)
{
    int failure = nng_req0_open(socket);
    if (!failure)
        failure = nng_socket_set_ms(*socket, NNG_OPT_RECVTIMEO, TIMEOUT_MS);
    if (!failure)
        failure = nng_socket_set_ms(*socket, NNG_OPT_SENDTIMEO, TIMEOUT_MS);
    /* As in librecurd; it also spares nng a copy of each request. */
    if (!failure)
        failure = nng_socket_set_ms(*socket, NNG_OPT_REQ_RESENDTIME, NNG_DURATION_INFINITE);
    return failure ? failure : nng_dial(*socket, url, NULL, 0);
}

static int send_copy(nng_socket socket, nng_msg *message)
{
    return nng_send(socket, nng_msg_body(message), nng_msg_len(message), 0);
}

static int exchange(nng_socket socket, nng_msg *request, nng_msg **reply)
{
    const int failure = send_copy(socket, request);
    return failure ? failure : nng_recvmsg(socket, reply, 0);
}

/* Returns the last reply once an empty message comes, which it answers with the last request. */
static nng_msg *relay(nng_socket callers, nng_socket daemon)
{
    nng_msg *request = NULL;
    nng_msg *reply = NULL;
    for (nng_msg *next; nng_recvmsg(callers, &next, 0) == 0;) {
        if (nng_msg_len(next) == 0)
            return request && send_copy(callers, request) == 0 ? reply : NULL;
        nng_msg_free(request);
        nng_msg_free(reply);
        request = next;
        if (exchange(daemon, request, &reply) || send_copy(callers, reply))
            break;
    }
    return NULL;
}

/* The child's whole life. It ends by a signal, or on a failure that the parent sees as silence. */
static void serve(int control)
{
    struct echo_addresses addresses;
    nng_socket callers;
    nng_socket daemon;
    nng_listener listener;
    int port;
    if (read(control, &addresses, sizeof addresses) != sizeof addresses ||
        dial(&daemon, addresses.daemon) || nng_rep0_open(&callers) ||
        nng_listen(callers, addresses.echo, &listener, 0))
        return;
    if (nng_listener_get_int(listener, NNG_OPT_TCP_BOUND_PORT, &port) == 0)
        snprintf(addresses.echo, sizeof addresses.echo, "tcp://127.0.0.1:%d", port);
    if (write(control, &addresses, sizeof addresses) != sizeof addresses)
        return;
    nng_msg *reply = relay(callers, daemon);
    nng_close(daemon);
    for (nng_msg *request; reply && nng_recvmsg(callers, &request, 0) == 0; nng_msg_free(request))
        send_copy(callers, reply);
}

recurd_status echo_start(struct echo *echo, struct error *error)
{
    int pair[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, pair) != 0 ||
        (echo->child = fork()) < 0)
        return error_set(error, RECURD_NO_MEMORY, "cannot start the echo process: %s",
                         strerror(errno));
    if (echo->child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        signal(SIGINT, SIG_IGN); /* the parent has yet to clean up through the relay */
        signal(SIGTERM, SIG_IGN);
        close(pair[0]);
        serve(pair[1]);
        _exit(EXIT_FAILURE);
    }
    echo->control = pair[0];
    close(pair[1]);
    return RECURD_OK;
}

void echo_stop(struct echo *echo)
{
    if (echo->child <= 0)
        return;
    if (nng_socket_id(echo->socket) > 0)
        nng_close(echo->socket);
    kill(echo->child, SIGKILL);
    waitpid(echo->child, NULL, 0);
    folder_remove(&echo->folder);
    close(echo->control);
    nng_msg_free(echo->request);
}

recurd_status echo_relay(struct echo *echo, const char *daemon_url, struct error *error)
{
    struct echo_addresses *addresses = &echo->addresses;
    *addresses = (struct echo_addresses){.echo = "tcp://127.0.0.1:0"};
    snprintf(addresses->daemon, sizeof addresses->daemon, "%s", daemon_url);
    if (strncmp(daemon_url, "ipc://", strlen("ipc://")) == 0) {
        if (folder_create(&echo->folder, FOLDER_FOR_SOCKETS, error))
            return error->status;
        snprintf(addresses->echo, sizeof addresses->echo, "ipc://%s/echo", echo->folder.path);
    }
    if (send(echo->control, addresses, sizeof *addresses, MSG_NOSIGNAL) != sizeof *addresses ||
        read(echo->control, addresses, sizeof *addresses) != sizeof *addresses)
        return error_set(error, RECURD_UNAVAILABLE,
                         "the echo process cannot listen on %s, or reach %s", addresses->echo,
                         daemon_url);
    return RECURD_OK;
}

static recurd_status check_nng(int failure, struct error *error)
{
    return failure
               ? error_set(error, RECURD_UNAVAILABLE, "the echo failed: %s", nng_strerror(failure))
               : RECURD_OK;
}

recurd_status echo_freeze(struct echo *echo, struct error *error)
{
    char nothing = 0;
    if (check_nng(dial(&echo->socket, echo->addresses.echo), error) ||
        check_nng(nng_send(echo->socket, &nothing, 0, 0), error))
        return error->status;
    return check_nng(nng_recvmsg(echo->socket, &echo->request, 0), error);
}

recurd_status echo_round_trip(struct echo *echo, struct error *error)
{
    nng_msg *reply = NULL;
    if (check_nng(exchange(echo->socket, echo->request, &reply), error))
        return error->status;
    echo->reply_bytes = nng_msg_len(reply);
    nng_msg_free(reply);
    return RECURD_OK;
}
