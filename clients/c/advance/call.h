/*
 * Advances in flight: one that may be split over several requests, or several in one request.
 *
 * A handle counts a change as soon as it is sent, so that the next can follow at once. If it turns
 * out not to have been applied, or may not have been, the count goes back when the user learns of
 * that, in recurd_wait(), and not before: until then, later calls must be refused too.
 */
#ifndef CLIENTS_C_ADVANCE_CALL_H
#define CLIENTS_C_ADVANCE_CALL_H

#include "clients/c/advance/outline.h"

struct call_row {
    recurd_sequence *sequence; /* NULL for padding */
    int64_t first_changes;     /* what the call's first change to it follows */
    int64_t last_changes;      /* the layer's count once all of the call is applied */
    int64_t reached;           /* the highest count that its replies reported */
};

struct call_advance {
    recurd_advance_args args; /* only its results may be used after the submit */
    struct tensor output;
    recurd_advance_report report;
    int32_t kernel_tokens;
    struct call_row *rows;
};

/* A request carries a piece of the call's only advance, or else the whole of every advance. */
struct call_request {
    struct piece piece;
    struct pending pending;
    recurd_call *call;
    bool confirmed; /* the daemon said where each of its rows stands */
};

struct recurd_call {
    recurd_client *client;
    uint64_t number;
    struct tether *signalled; /* NULL unless a stream is to signal */
    struct call_row *rows;
    struct call_request *requests;
    size_t request_count;
    size_t advance_count;
    struct call_advance advances[];
};

/* Returns NULL if there is no memory. The call refers to its sequences until recurd_wait(). */
recurd_call *call_create(const recurd_advance_args *args, const struct outline *outlines,
                         size_t advance_count, size_t request_count);

/* What a request carries of one advance. */
struct piece call_piece(const struct call_request *request, size_t advance);

/* The client_reply_fn of a call's request. */
recurd_status call_take_reply(void *request, const void *body, struct error *error);

#endif
