#include "server/request/intake.h"

#include "protocol/base/limits.h"
#include "protocol/base/size.h"
#include "server/observe/log.h"

#include <inttypes.h>
#include <stdlib.h>

/*
 * Multiples of the announced limits. A caller may hear of a reply before the loop does, and does
 * not count requests that it has timed out, so refusals start with a margin.
 */
enum {
    REFUSE_AT = 2,
    DISCONNECT_AT = 8
};

enum {
    GREETING_MS = 5000 /* a caller that lacks a token at two ticks of the auth timer is dropped */
};

static struct caller *find_caller(const struct intake *intake, uint32_t id)
{
    struct caller *caller = LIST_FIRST(&intake->callers[id % INTAKE_BUCKETS]);
    while (caller && caller->id != id)
        caller = LIST_NEXT(caller, link);
    return caller;
}

bool intake_is_connected(const struct intake *intake, uint32_t id)
{
    const struct caller *caller = find_caller(intake, id);
    return caller && caller->connected;
}

static struct caller *add_caller(struct intake *intake, uint32_t id, uid_t user)
{
    struct caller *caller = calloc(1, sizeof *caller);
    if (caller) {
        caller->intake = intake;
        caller->id = id;
        caller->credentials.user = user;
        STAILQ_INIT(&caller->waiting);
        LIST_INSERT_HEAD(&intake->callers[id % INTAKE_BUCKETS], caller, link);
    }
    return caller;
}

static void forget_if_gone(struct caller *caller)
{
    if (!caller->connected && caller->load.requests == 0 && !caller->entering) {
        caller->intake->on_gone(caller->intake->context, caller);
        LIST_REMOVE(caller, link);
        free(caller);
    }
}

bool intake_must_wait(struct intake_place *place)
{
    struct caller *caller = place->caller;
    const bool waits = caller->entering;
    if (waits)
        STAILQ_INSERT_TAIL(&caller->waiting, place, link);
    caller->entering = true;
    return waits;
}

struct intake_place *intake_next(struct caller *caller)
{
    struct intake_place *next = STAILQ_FIRST(&caller->waiting);
    caller->entering = next != NULL;
    if (next)
        STAILQ_REMOVE_HEAD(&caller->waiting, link);
    else
        forget_if_gone(caller);
    return next;
}

static void add_load(struct intake *intake, struct caller *caller, int64_t requests, int64_t bytes)
{
    intake->loaded_callers -= caller->load.requests > 0;
    caller->load.requests += requests;
    caller->load.bytes += bytes;
    intake->loaded_callers += caller->load.requests > 0;
    intake->load.requests += requests;
    intake->load.bytes += bytes;
    heap_note_load(intake->heap, intake->load.bytes);
}

static bool is_over(const struct caller *caller, const struct options *options, int64_t multiple)
{
    return caller->load.requests > multiple * options->max_in_flight ||
           caller->load.bytes > multiple * INTAKE_MESSAGES_IN_FLIGHT * options->max_message_bytes;
}

/* Past the limit, callers above an equal share are refused; past twice the limit, all are. */
static bool must_give_way(int64_t own, int64_t all, int64_t limit, int64_t callers)
{
    return all > limit && (own > limit / callers || all > 2 * limit);
}

static recurd_status check_queue(const struct intake *intake, const struct caller *caller,
                                 struct error *error)
{
    const struct options *options = intake->options;
    const struct intake_load *all = &intake->load;
    if (caller->load.requests == 1 &&
        (caller->load.bytes <= LIMIT_GREETING_BYTES || all->requests == 1))
        return RECURD_OK; /* an overloaded daemon can still be asked how it is */
    if (must_give_way(caller->load.requests, all->requests, options->max_queued_requests,
                      intake->loaded_callers))
        return error_set(error, RECURD_BUSY,
                         "the daemon is overloaded: %" PRId64 " requests are open, past its "
                         "--max-queued-requests; nothing was done",
                         all->requests);
    if (must_give_way(caller->load.bytes, all->bytes, options->max_queued_bytes,
                      intake->loaded_callers))
        return error_set(error, RECURD_BUSY,
                         "the daemon is overloaded: requests of %s are open, past its "
                         "--max-queued-size; nothing was done",
                         size_text((size_t)all->bytes).text);
    return RECURD_OK;
}

recurd_status intake_check(const struct intake *intake, const struct caller *caller, size_t bytes,
                           struct error *error)
{
    const struct options *options = intake->options;
    if (bytes > LIMIT_GREETING_BYTES && !access_is_granted(intake->access, &caller->credentials))
        return access_deny(&caller->credentials, error);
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
            caller->load.requests, size_text((size_t)caller->load.bytes).text,
            options->max_in_flight,
            size_text((size_t)(INTAKE_MESSAGES_IN_FLIGHT * options->max_message_bytes)).text);
    return check_queue(intake, caller, error);
}

struct caller *intake_receive(struct intake *intake, struct transport *transport, uint32_t id,
                              size_t bytes)
{
    struct caller *caller = find_caller(intake, id);
    if (!caller) /* a last message may come after the news that its connection has closed */
        caller = add_caller(intake, id, ACCESS_NO_USER);
    if (!caller)
        return NULL;
    add_load(intake, caller, 1, (int64_t)bytes);
    if (is_over(caller, intake->options, REFUSE_AT))
        transport_collect(transport);
    if (!caller->dropped && is_over(caller, intake->options, DISCONNECT_AT)) {
        caller->dropped = true;
        log_line(LOG_LEVEL_WARNING, "disconnected a caller with %" PRId64 " requests in flight",
                 caller->load.requests);
    }
    return caller->dropped ? NULL : caller;
}

static void on_ended(void *context, uint32_t id, size_t request_bytes)
{
    struct caller *caller = find_caller(context, id);
    if (!caller)
        return;
    add_load(context, caller, -1, -(int64_t)request_bytes);
    forget_if_gone(caller);
}

static void on_opened(void *context, uint32_t id, uid_t user)
{
    struct caller *caller = add_caller(context, id, user);
    if (caller)
        caller->connected = true;
    else
        transport_disconnect(id);
}

static void on_closed(void *context, uint32_t id)
{
    struct caller *caller = find_caller(context, id);
    if (!caller)
        return;
    caller->connected = false;
    forget_if_gone(caller);
}

static void on_auth_timer(uv_timer_t *timer)
{
    struct intake *intake = timer->data;
    for (size_t i = 0; i < INTAKE_BUCKETS; i++) {
        for (struct caller *caller = LIST_FIRST(&intake->callers[i]); caller;
             caller = LIST_NEXT(caller, link)) {
            const bool granted = access_is_granted(intake->access, &caller->credentials);
            if (!granted && caller->warned)
                transport_disconnect(caller->id);
            caller->warned = !granted;
        }
    }
}

struct transport_events intake_init(struct intake *intake, uv_loop_t *loop,
                                    const struct options *options,
                                    const struct access_policy *access, struct heap *heap)
{
    *intake = (struct intake){.options = options, .access = access, .heap = heap};
    uv_timer_init(loop, &intake->auth_timer);
    intake->auth_timer.data = intake;
    if (options->token_file)
        uv_timer_start(&intake->auth_timer, on_auth_timer, GREETING_MS, GREETING_MS);
    return (struct transport_events){intake, .opened = on_opened, .closed = on_closed,
                                     .ended = on_ended};
}

void intake_destroy(struct intake *intake)
{
    for (size_t i = 0; i < INTAKE_BUCKETS; i++) {
        for (struct caller *caller = LIST_FIRST(&intake->callers[i]), *next; caller;
             caller = next) {
            next = LIST_NEXT(caller, link);
            intake->on_gone(intake->context, caller);
            free(caller);
        }
    }
}
