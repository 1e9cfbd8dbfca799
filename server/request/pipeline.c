#include "server/request/pipeline.h"

#include "protocol/base/clock.h"
#include "server/observe/request_stats.h"
#include "server/request/work.h"

#include <inttypes.h>
#include <stdlib.h>
#include <xxhash.h>

#define DECLARE_HANDLER(constant, name, ...) extern const struct handler handle_##name;
#define LIST_HANDLER(constant, name, ...) &handle_##name,
COMMANDS(DECLARE_HANDLER)
static const struct handler *const handlers[COMMAND_COUNT] = {COMMANDS(LIST_HANDLER)};

#define REQUEST_OF(part, member)                                                                   \
    ((struct request *)((char *)(part)-offsetof(struct request, member)))

enum {
    NS_PER_MS = 1000000
};

/* When the request's deadline passes, by clock_now_ns(); INT64_MAX if it never does. */
static int64_t deadline_ns(const struct request *request)
{
    const int64_t most_ms = (INT64_MAX - request->arrived_ns) / NS_PER_MS;
    return request->deadline_ms == 0 || request->deadline_ms > most_ms
               ? INT64_MAX
               : request->arrived_ns + request->deadline_ms * NS_PER_MS;
}

/* Whether the request may go on: no stage has failed, and it has not waited for too long. */
static bool is_alive(struct request *request)
{
    if (request->error.status)
        return false;
    if (request->deadline_ms > 0 && clock_now_ns() >= deadline_ns(request))
        error_set(&request->error, RECURD_EXPIRED,
                  "the request could not start within its deadline of %" PRId64
                  " ms; nothing was done",
                  request->deadline_ms);
    else if (request->admission.timed_out)
        error_set(&request->error, RECURD_BUSY,
                  "the daemon is overloaded: the request waited for its --max-queue-time of "
                  "%" PRId64 " ms, and nothing was done; send less, or try again later",
                  request->services->options->max_queue_ms);
    return request->error.status == RECURD_OK;
}

static recurd_status check(const struct pipeline *pipeline, struct request *request)
{
    struct error *error = &request->error;
    struct access_credentials *credentials = &request->place.caller->credentials;
    if (wire_parse(nng_msg_body(request->message), nng_msg_len(request->message),
                   &request->document, error) ||
        command_read_request(request->document, &request->command, &request->body,
                             &request->deadline_ms, error) ||
        access_check(pipeline->intake.access, credentials, request->command, request->body, error))
        return error->status;
    request->tenant = access_tenant(credentials);
    request->handler = handlers[request->command];
    return request->handler->check ? request->handler->check(request) : RECURD_OK;
}

static bool waits_for_admission(struct pipeline *pipeline, struct request *request)
{
    const int64_t busy_ns =
        request->arrived_ns + pipeline->services->options->max_queue_ms * NS_PER_MS;
    const int64_t until_ns = deadline_ns(request) < busy_ns ? deadline_ns(request) : busy_ns;
    return admission_must_wait(&pipeline->admission, &request->admission,
                               &request->place.caller->share, until_ns);
}

static recurd_status prepare(struct request *request)
{
    if (request->handler->changes_state)
        request->digest =
            XXH3_64bits(nng_msg_body(request->message), nng_msg_len(request->message));
    return request->handler->prepare ? request->handler->prepare(request) : RECURD_OK;
}

/* Does the work of the request's stage. Returns true if the request must wait there. */
static bool run_stage(struct pipeline *pipeline, struct request *request)
{
    switch (request->stage) {
    case STAGE_CHECK:
        request->error.status = check(pipeline, request);
        return false;
    case STAGE_ADMISSION:
        return waits_for_admission(pipeline, request);
    case STAGE_PREPARE:
        if (nng_msg_len(request->message) > LOOP_MAX_BYTES) {
            work_in_pool(request, prepare, request_resume);
            return true;
        }
        request->error.status = prepare(request);
        return false;
    case STAGE_FENCE:
        if (!input_fence_must_wait(&pipeline->input_fence, &request->fence, deadline_ns(request),
                                   &request->error))
            return false;
        /* A stream that is late must not keep other callers out of the lane. */
        admission_leave(&pipeline->admission, &request->admission);
        return true;
    case STAGE_FETCH:
        return request->handler->fetch && request->handler->fetch(request);
    default:
        return false;
    }
}

/* Runs the stages after the request's present one. Returns false if it waits in one of them. */
static bool decide(struct pipeline *pipeline, struct request *request)
{
    while (is_alive(request) && ++request->stage < STAGE_ACCEPT)
        if (run_stage(pipeline, request))
            return false;
    if (!request->error.status)
        admission_enter(&pipeline->admission, &request->admission);
    if (request->error.status || request->handler->accept(request))
        request_refuse(request);
    return true;
}

/*
 * A request that had to queue is dropped if its caller has hung up meanwhile. Otherwise a dead
 * caller's requests would go on moving sequences that its successor has opened since.
 */
static struct request *dequeued(struct request *request)
{
    if (!request->place.caller->connected)
        error_set(&request->error, RECURD_DISCONNECTED, "the caller hung up; nothing was done");
    return request;
}

/* Takes a request on, and after it those of its caller that wait in the intake. */
static void resume(struct request *request)
{
    struct pipeline *pipeline = request->pipeline;
    struct caller *caller = request->place.caller;
    for (struct intake_place *next; decide(pipeline, request) && (next = intake_next(caller));)
        request = dequeued(REQUEST_OF(next, place));
}

static void on_received(void *context, struct exchange *exchange, uint32_t id, nng_msg *message)
{
    struct pipeline *pipeline = context;
    struct transport *transport = pipeline->services->transport;
    const size_t bytes = nng_msg_len(message);
    struct caller *caller = intake_receive(&pipeline->intake, transport, id, bytes);
    struct request *request = caller ? malloc(sizeof *request) : NULL;
    if (!request) {
        nng_msg_free(message);
        transport_reply(transport, exchange, NULL);
        return;
    }
    *request = (struct request){.services = pipeline->services,
                                .serial = (uint64_t)++pipeline->services->request_stats->received,
                                .caller = id,
                                .tenant = "",
                                .pipeline = pipeline,
                                .resume = resume,
                                .place.caller = caller,
                                .exchange = exchange,
                                .arrived_ns = exchange_arrival_ns(exchange),
                                .message = message,
                                .job.data = request};
    if (pipeline->services->stopping)
        error_set(&request->error, RECURD_UNAVAILABLE, "the daemon is stopping");
    if (request->error.status || intake_check(&pipeline->intake, caller, bytes, &request->error))
        request_refuse(request);
    else if (!intake_must_wait(&request->place))
        resume(request);
}

bool pipeline_pump(struct pipeline *pipeline)
{
    bool moved = false;
    for (struct fence_wait *wait; (wait = input_fence_next(&pipeline->input_fence)); moved = true)
        resume(REQUEST_OF(wait, fence));
    admission_choose(&pipeline->admission);
    for (struct admission_pass *pass; (pass = admission_next(&pipeline->admission)); moved = true)
        resume(dequeued(REQUEST_OF(pass, admission)));
    return moved;
}

struct transport_events pipeline_init(struct pipeline *pipeline, struct services *services,
                                      const struct access_policy *access, struct heap *heap)
{
    pipeline->services = services;
    admission_init(&pipeline->admission, services->loop, services->scheduler);
    input_fence_init(&pipeline->input_fence, services->loop, services->tethers,
                     services->scheduler->may_spin);
    struct transport_events events =
        intake_init(&pipeline->intake, services->loop, services->options, access, heap);
    events.received = on_received;
    events.receiver = pipeline;
    return events;
}
