#include "server/intake.h"

#include "protocol/size.h"
#include "server/log.h"
#include "server/request.h"
#include "server/server.h"

#include <inttypes.h>
#include <stdlib.h>

/*
 * Multiples of the announced limits. A caller may hear of a reply before the loop does, and does
 * not count requests that it has timed out, so refusals start with a margin.
 */
enum {
    REFUSE_AT = 2,
    DISCONNECT_AT = 8,
    OVERSIZE_ANSWERED = 2 /* nng gives no reason for a drop, so some excess is let in and refused */
};

struct caller {
    LIST_ENTRY(caller) link;
    uint32_t id;
    int64_t in_flight; /* received, and the reply not yet on its way */
    size_t in_flight_bytes;
    STAILQ_HEAD(, request) waiting;
    bool entering; /* a request is between request_start() and its verdict */
    bool dropped;
};

static struct caller *find_caller(struct intake *intake, uint32_t id)
{
    struct caller *caller = LIST_FIRST(&intake->callers[id % INTAKE_BUCKETS]);
    while (caller && caller->id != id)
        caller = LIST_NEXT(caller, link);
    return caller;
}

static struct caller *obtain_caller(struct intake *intake, uint32_t id)
{
    struct caller *caller = find_caller(intake, id);
    if (caller)
        return caller;
    caller = calloc(1, sizeof *caller);
    if (caller) {
        caller->id = id;
        STAILQ_INIT(&caller->waiting);
        LIST_INSERT_HEAD(&intake->callers[id % INTAKE_BUCKETS], caller, link);
    }
    return caller;
}

static void forget_if_idle(struct caller *caller)
{
    if (caller->in_flight == 0 && !caller->entering) {
        LIST_REMOVE(caller, link);
        free(caller);
    }
}

static void let_in(struct caller *caller)
{
    caller->entering = true;
    while (!STAILQ_EMPTY(&caller->waiting)) {
        struct request *request = STAILQ_FIRST(&caller->waiting);
        STAILQ_REMOVE_HEAD(&caller->waiting, waiting);
        if (!request_start(request))
            return;
    }
    caller->entering = false;
    forget_if_idle(caller);
}

void intake_resume(struct intake *intake, uint32_t caller)
{
    let_in(find_caller(intake, caller));
}

static bool is_over(const struct caller *caller, const struct options *options, int64_t multiple)
{
    const int64_t max_bytes = INTAKE_MESSAGES_IN_FLIGHT * options->max_message_bytes;
    return caller->in_flight > multiple * options->max_in_flight ||
           caller->in_flight_bytes > (size_t)(multiple * max_bytes);
}

static recurd_status check_limits(const struct server *server, const struct caller *caller,
                                  size_t bytes, struct error *error)
{
    const struct options *options = &server->options;
    if (server->stopping)
        return error_set(error, RECURD_UNAVAILABLE, "the daemon is stopping");
    if (bytes > (size_t)options->max_message_bytes)
        return error_set(error, RECURD_TOO_LARGE,
                         "the message has %zu bytes, but the limit is %" PRId64
                         "; split the chunk, or raise --max-message-size",
                         bytes, options->max_message_bytes);
    if (is_over(caller, options, REFUSE_AT))
        return error_set(
            error, RECURD_BUSY,
            "this caller has %" PRId64 " requests of %s in flight, but the limits are %" PRId64
            " and %s; read some replies first",
            caller->in_flight, size_text(caller->in_flight_bytes).text, options->max_in_flight,
            size_text((size_t)(INTAKE_MESSAGES_IN_FLIGHT * options->max_message_bytes)).text);
    return RECURD_OK;
}

static void on_received(void *context, struct exchange *exchange, uint32_t id,
                        struct message *message)
{
    struct intake *intake = context;
    struct server *server = intake->server;
    struct caller *caller = obtain_caller(intake, id);
    struct request *request = NULL;
    if (caller) {
        caller->in_flight++;
        caller->in_flight_bytes += message_bytes(message);
        if (is_over(caller, &server->options, REFUSE_AT))
            transport_collect(server->transport);
        if (!caller->dropped && is_over(caller, &server->options, DISCONNECT_AT)) {
            caller->dropped = true;
            log_line(LOG_LEVEL_WARNING, "disconnected a caller with %" PRId64 " requests in flight",
                     caller->in_flight);
        }
        if (!caller->dropped)
            request = request_create(server, exchange, id, message);
    }

    if (!request) {
        message_destroy(message);
        transport_reply(server->transport, exchange, NULL);
    } else if (check_limits(server, caller, message_bytes(message), &request->error)) {
        request_refuse(request);
    } else {
        request->tenant = "";
        STAILQ_INSERT_TAIL(&caller->waiting, request, waiting);
        if (!caller->entering)
            let_in(caller);
    }
}

static void on_ended(void *context, uint32_t id, size_t request_bytes)
{
    struct caller *caller = find_caller(context, id);
    if (!caller)
        return;
    caller->in_flight--;
    caller->in_flight_bytes -= request_bytes;
    forget_if_idle(caller);
}

struct transport_config intake_init(struct intake *intake, struct server *server)
{
    *intake = (struct intake){.server = server};
    return (struct transport_config){
        .drop_above_bytes = OVERSIZE_ANSWERED * (size_t)server->options.max_message_bytes,
        .max_connections = server->options.max_connections,
        .reply_timeout_ms = server->options.reply_timeout_ms,
        .context = intake,
        .received = on_received,
        .ended = on_ended,
    };
}

void intake_destroy(struct intake *intake)
{
    for (size_t i = 0; i < INTAKE_BUCKETS; i++) {
        for (struct caller *caller = LIST_FIRST(&intake->callers[i]), *next; caller;
             caller = next) {
            next = LIST_NEXT(caller, link);
            free(caller);
        }
    }
}
