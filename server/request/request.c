#include "server/request/request.h"

#include "protocol/base/size.h"
#include "server/observe/log.h"
#include "server/server.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

static const struct handler *const handlers[COMMAND_COUNT] = {
    [COMMAND_HELLO] = &handle_hello,
    [COMMAND_PING] = &handle_ping,
    [COMMAND_INFO] = &handle_info,
    [COMMAND_METRICS] = &handle_metrics,
    [COMMAND_DEFINE] = &handle_define,
    [COMMAND_DESCRIBE] = &handle_describe,
    [COMMAND_UNDEFINE] = &handle_undefine,
    [COMMAND_OPEN] = &handle_open,
    [COMMAND_LIST] = &handle_list,
    [COMMAND_DELETE] = &handle_delete,
    [COMMAND_GET_STATE] = &handle_get_state,
    [COMMAND_SET_STATE] = &handle_set_state,
    [COMMAND_ADVANCE] = &handle_advance,
    [COMMAND_CREATE_BUFFER] = &handle_create_buffer,
    [COMMAND_FREE_BUFFER] = &handle_free_buffer,
    [COMMAND_ATTACH] = &handle_attach,
    [COMMAND_MAP_POOL] = &handle_map_pool,
    [COMMAND_LEASE] = &handle_lease,
    [COMMAND_END_LEASE] = &handle_end_lease,
    [COMMAND_UPLOAD] = &handle_upload,
    [COMMAND_DOWNLOAD] = &handle_download,
    [COMMAND_DISCARD] = &handle_discard,
    [COMMAND_COMMIT] = &handle_commit,
    [COMMAND_CHECKPOINT] = &handle_checkpoint,
    [COMMAND_SAVE] = &handle_checkpoint,
    [COMMAND_CHECKPOINTS] = &handle_checkpoints,
    [COMMAND_GET_CARGO] = &handle_get_cargo,
    [COMMAND_FORK] = &handle_fork,
    [COMMAND_REWIND] = &handle_rewind,
    [COMMAND_LOOKUP] = &handle_lookup,
    [COMMAND_PIN] = &handle_pin,
    [COMMAND_PREFETCH] = &handle_prefetch,
    [COMMAND_OFFLOAD] = &handle_offload,
    [COMMAND_EXPORT] = &handle_export,
    [COMMAND_IMPORT] = &handle_import,
    [COMMAND_STATS] = &handle_stats,
};

struct request *request_create(struct server *server, struct exchange *exchange, uint32_t caller,
                               struct message *message)
{
    struct request *request = malloc(sizeof *request);
    if (!request)
        return NULL;
    *request = (struct request){.server = server,
                                .exchange = exchange,
                                .caller = caller,
                                .message = message,
                                .tenant = "",
                                .arrived_ns = exchange_arrival_ns(exchange)};
    request->work.data = request;
    server->open_requests++;
    server->requests++;
    return request;
}

void *request_allocate(struct request *request, size_t bytes)
{
    assert(!request->state);
    request->state = calloc(1, bytes);
    if (!request->state)
        error_set(&request->error, RECURD_NO_MEMORY, "no memory for the request");
    return request->state;
}

static void prepare(uv_work_t *work)
{
    struct request *request = work->data;
    const struct handler *handler = handlers[request->command];
    if (handler->changes_state)
        request->digest =
            XXH3_64bits(message_data(request->message), message_bytes(request->message));
    if (handler->prepare)
        request->error.status = handler->prepare(request);
}

static void decide(struct request *request)
{
    admission_enter(&request->server->admission, request);
    if (request->error.status || admission_check_deadline(request) ||
        handlers[request->command]->accept(request))
        request_refuse(request);
}

static bool is_fetching(struct request *request)
{
    const struct handler *handler = handlers[request->command];
    if (!handler->fetch || request->fetched || request->error.status)
        return false;
    request->fetched = true;
    return handler->fetch(request);
}

void request_resume(struct request *request)
{
    if (is_fetching(request))
        return;
    struct intake *intake = &request->server->intake;
    const uint32_t caller = request->caller;
    decide(request);
    intake_resume(intake, caller);
}

static void on_prepared(uv_work_t *work, int cancelled)
{
    (void)cancelled;
    struct request *request = work->data;
    if (!input_fence_holds(&request->server->input_fence, request))
        request_resume(request);
}

static recurd_status decode_and_check(struct request *request)
{
    if (wire_parse(message_data(request->message), message_bytes(request->message),
                   &request->document, &request->error) ||
        command_read_request(request->document, &request->command, &request->body,
                             &request->deadline_ms, &request->error))
        return request->error.status;
    if (access_check(&request->server->access, request->credentials, request->command,
                     request->body, &request->error))
        return request->error.status;
    request->tenant = access_tenant(request->credentials);
    const struct handler *handler = handlers[request->command];
    if (!handler)
        return error_set(&request->error, RECURD_UNSUPPORTED, "this daemon cannot %s",
                         command_name(request->command));
    return handler->check ? handler->check(request) : RECURD_OK;
}

/* Returns whether the verdict has been given. */
static bool proceed(struct request *request)
{
    if (request->error.status) {
        request_refuse(request);
        return true;
    }
    if (message_bytes(request->message) > REQUEST_SMALL_BYTES) {
        uv_queue_work(&request->server->loop, &request->work, prepare, on_prepared);
        return false;
    }
    prepare(&request->work);
    if (input_fence_holds(&request->server->input_fence, request) || is_fetching(request))
        return false;
    decide(request);
    return true;
}

bool request_start(struct request *request)
{
    request->error.status = decode_and_check(request);
    if (!request->error.status && admission_holds(&request->server->admission, request))
        return false;
    return proceed(request);
}

void request_admit(struct request *request)
{
    struct intake *intake = &request->server->intake;
    const uint32_t caller = request->caller;
    if (proceed(request))
        intake_resume(intake, caller);
}

recurd_status request_make_reply(struct request *request, const void *body, size_t spare_bytes,
                                 void **holes)
{
    const struct error *failure = request->error.status ? &request->error : NULL;
    struct wire_writer writer = {0};
    command_write_reply(&writer, request->command, body, failure);
    const size_t bytes = writer.length + spare_bytes;
    request->reply = message_create(bytes);
    if (!request->reply)
        return error_set(&request->error, RECURD_NO_MEMORY, "no memory for a reply of %s",
                         size_text(bytes).text);
    if (holes) {
        writer = (struct wire_writer){message_data(request->reply), bytes, .holes = holes};
        command_write_reply(&writer, request->command, body, failure);
    }
    return RECURD_OK;
}

recurd_status request_issue_receipt(struct request *request)
{
    request->receipt = receipt_create(&request->server->cache.receipts, request->digest);
    if (!request->receipt)
        return error_set(&request->error, RECURD_NO_MEMORY, "no memory for a receipt");
    return RECURD_OK;
}

static void free_messages(uv_work_t *work)
{
    struct request *request = work->data;
    message_destroy(request->message);
    message_destroy(request->reply);
}

static void free_request(uv_work_t *work, int cancelled)
{
    (void)cancelled;
    free(work->data);
}

static void send_and_free(struct request *request, struct message *reply)
{
    struct server *server = request->server;
    server->open_requests--;
    server->failures += request->error.status != RECURD_OK;
    if (request->error.status == RECURD_DEVICE) {
        log_line(LOG_LEVEL_ERROR, "%s: %s", command_name(request->command), request->error.message);
        health_suspect(&server->health);
    }
    admission_leave(&server->admission, request);
    request_stats_record(&server->request_stats, request, reply ? message_bytes(reply) : 0);
    transport_reply(server->transport, request->exchange, reply);

    if (request->state && handlers[request->command]->release)
        handlers[request->command]->release(request);
    receipt_release(request->receipt);
    wire_free(request->document);
    free(request->state);
    free(request->payload);
    /* Unmapping a large message takes milliseconds. */
    if (message_bytes(request->message) > REQUEST_SMALL_BYTES) {
        uv_queue_work(&server->loop, &request->work, free_messages, free_request);
    } else {
        free_messages(&request->work);
        free(request);
    }
}

/* Returns NULL if there is no memory. */
static struct message *finish_reply(struct request *request, const void *body)
{
    if (!request->reply && request_make_reply(request, body, 0, NULL))
        return NULL;
    struct message *reply = request->reply;
    request->reply = NULL;

    struct wire_writer writer = {message_data(reply), .capacity = message_bytes(reply)};
    command_write_reply(&writer, request->command, body,
                        request->error.status ? &request->error : NULL);
    assert(writer.length <= writer.capacity);
    message_shorten(reply, writer.length);
    return reply;
}

static void keep_reply(struct request *request, struct message *reply, const void *brief)
{
    if (reply && message_bytes(reply) <= REQUEST_KEPT_REPLY_BYTES) {
        void *copy = malloc(message_bytes(reply));
        if (copy)
            memcpy(copy, message_data(reply), message_bytes(reply));
        receipt_answer(request->receipt, copy, message_bytes(reply));
        return;
    }
    struct error repeat;
    error_set(&repeat, RECURD_ALREADY_APPLIED,
              "the request was applied already, and its reply was too large to keep");
    struct wire_writer writer = {0};
    command_write_reply(&writer, request->command, brief, &repeat);
    writer = (struct wire_writer){malloc(writer.length), .capacity = writer.length};
    if (writer.buffer)
        command_write_reply(&writer, request->command, brief, &repeat);
    receipt_answer(request->receipt, writer.buffer, writer.length);
}

recurd_status request_answer_change(struct request *request, const void *body, const void *brief)
{
    struct message *reply = finish_reply(request, body);
    if (request->receipt)
        keep_reply(request, reply, brief);
    send_and_free(request, reply);
    return RECURD_OK;
}

recurd_status request_answer(struct request *request, const void *body)
{
    return request_answer_change(request, body, body);
}

void request_conclude(struct request *request, const void *body)
{
    if (request->error.status)
        request_refuse(request);
    else
        request_answer(request, body);
}

/* Answers with a message of its own, leaving any early reply to be freed with the request. */
static void answer_apart(struct request *request, const void *bytes, size_t length)
{
    struct message *reply = message_create(length);
    if (reply)
        memcpy(message_data(reply), bytes, length);
    send_and_free(request, reply);
}

void request_answer_again(struct request *request, const struct receipt *receipt)
{
    if (!receipt->reply) {
        request_refuse(request);
        return;
    }
    request->error.status = RECURD_OK;
    answer_apart(request, receipt->reply, receipt->reply_bytes);
}

void request_refuse(struct request *request)
{
    assert(request->error.status != RECURD_OK);
    char bytes[REQUEST_FAILURE_BYTES];
    struct wire_writer writer = {bytes, .capacity = sizeof bytes};
    command_write_reply(&writer, request->command, NULL, &request->error);
    assert(writer.length <= writer.capacity);
    answer_apart(request, bytes, writer.length);
}
