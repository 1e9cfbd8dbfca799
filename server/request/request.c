#include "server/request/request.h"

#include "protocol/base/size.h"
#include "server/observe/health.h"
#include "server/observe/log.h"
#include "server/observe/request_stats.h"
#include "server/request/buffers.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

void *request_array(struct request *request, size_t count, size_t item_bytes)
{
    void *memory = wire_allocate(request->document, count * item_bytes);
    if (!memory)
        error_set(&request->error, RECURD_NO_MEMORY, "no memory for the request");
    return memory;
}

void *request_allocate(struct request *request, size_t bytes)
{
    assert(!request->state);
    request->state = request_array(request, 1, bytes);
    return request->state;
}

recurd_status request_make_reply(struct request *request, const void *body, size_t spare_bytes,
                                 void **holes)
{
    const struct error *failure = request->error.status ? &request->error : NULL;
    struct wire_writer writer = {0};
    command_write_reply(&writer, request->command, body, failure);
    const size_t bytes = writer.length + spare_bytes;
    if (nng_msg_alloc(&request->reply, bytes) != 0)
        return error_set(&request->error, RECURD_NO_MEMORY, "no memory for a reply of %s",
                         size_text(bytes).text);
    if (holes) {
        writer = (struct wire_writer){nng_msg_body(request->reply), bytes, .holes = holes};
        command_write_reply(&writer, request->command, body, failure);
    }
    return RECURD_OK;
}

recurd_status request_issue_receipt(struct request *request)
{
    request->receipt = receipt_create(&request->services->cache->receipts, request->digest);
    if (!request->receipt)
        return error_set(&request->error, RECURD_NO_MEMORY, "no memory for a receipt");
    return RECURD_OK;
}

static void free_messages(uv_work_t *work)
{
    struct request *request = work->data;
    nng_msg_free(request->message);
    nng_msg_free(request->reply);
}

static void free_request(uv_work_t *work, int cancelled)
{
    (void)cancelled;
    free(work->data);
}

static void send_and_free(struct request *request, nng_msg *reply)
{
    const struct services *services = request->services;
    if (request->error.status == RECURD_DEVICE) {
        log_line(LOG_LEVEL_ERROR, "%s: %s", command_name(request->command), request->error.message);
        health_suspect(services->health);
    }
    admission_leave(services->admission, &request->admission);
    const struct request_summary summary = {
        .command = request->body ? (int)request->command : STATS_UNREAD,
        .body = request->body,
        .status = request->error.status,
        .caller = request->caller,
        .tenant = request->tenant,
        .lane = request->admission.work > 0 ? (int)request->admission.lane : STATS_NO_LANE,
        .arrived_ns = request->arrived_ns,
        .started_ns = request->started_ns,
        .request_bytes = nng_msg_len(request->message),
        .reply_bytes = reply ? nng_msg_len(reply) : 0,
    };
    request_stats_add(services->request_stats, &summary);
    transport_reply(services->transport, request->exchange, reply);

    if (request->state && request->handler->release)
        request->handler->release(request);
    if (request->model)
        model_leave_request(request->model);
    prompt_release(request->tokens);
    hold_release(services->cache, request->hold);
    buffer_drop(request->buffer);
    receipt_release(request->receipt);
    wire_free(request->document);
    free(request->payload);
    /* Unmapping a large message takes milliseconds. */
    if (nng_msg_len(request->message) > LOOP_MAX_BYTES) {
        uv_queue_work(services->loop, &request->job, free_messages, free_request);
    } else {
        free_messages(&request->job);
        free(request);
    }
}

/* Returns NULL if there is no memory. */
static nng_msg *finish_reply(struct request *request, const void *body)
{
    if (!request->reply && request_make_reply(request, body, 0, NULL))
        return NULL;
    nng_msg *reply = request->reply;
    request->reply = NULL;

    struct wire_writer writer = {nng_msg_body(reply), .capacity = nng_msg_len(reply)};
    command_write_reply(&writer, request->command, body,
                        request->error.status ? &request->error : NULL);
    assert(writer.length <= writer.capacity);
    nng_msg_chop(reply, writer.capacity - writer.length);
    return reply;
}

static void keep_reply(struct request *request, nng_msg *reply, const void *brief)
{
    if (reply && nng_msg_len(reply) <= REQUEST_KEPT_REPLY_BYTES) {
        void *copy = malloc(nng_msg_len(reply));
        if (copy)
            memcpy(copy, nng_msg_body(reply), nng_msg_len(reply));
        receipt_answer(request->receipt, copy, nng_msg_len(reply));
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
    nng_msg *reply = finish_reply(request, body);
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
    nng_msg *reply = NULL;
    if (nng_msg_alloc(&reply, length) == 0)
        memcpy(nng_msg_body(reply), bytes, length);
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
