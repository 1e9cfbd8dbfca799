/*
 * One request as its handler sees it: the decoded body, memory that lasts as long as the request,
 * and the ways to answer. pipeline.h takes a request through its stages and calls the handler.
 *
 * Every request is answered exactly once, which frees it. If there is no memory for the reply, the
 * caller is disconnected instead. Loop thread only, unless a function says otherwise.
 */
#ifndef SERVER_REQUEST_REQUEST_H
#define SERVER_REQUEST_REQUEST_H

#include "server/net/transport.h"
#include "server/request/admission.h"
#include "server/request/input_fence.h"
#include "server/request/intake.h"
#include "server/request/services.h"

enum {
    REQUEST_FAILURE_BYTES = ERROR_MESSAGE_BYTES + 64, /* a status and its message, encoded */
    REQUEST_KEPT_REPLY_BYTES = 64 << 10 /* a repeat gets the first reply, if that is no larger */
};

/* In their order. A failure at any of them refuses the request, and nothing has changed. */
enum request_stage {
    STAGE_INTAKE,    /* waits behind its caller's earlier requests */
    STAGE_CHECK,     /* decoding, the caller's rights, and then names and shapes */
    STAGE_ADMISSION, /* an advance waits until its lane has room */
    STAGE_PREPARE,   /* work in proportion to the tensors; off the loop for a large message */
    STAGE_FENCE,     /* a shared advance waits until its inputs are ready */
    STAGE_FETCH,     /* a shared draft copies its inputs, or the store is asked */
    STAGE_ACCEPT     /* positions and room are checked; then it is answered or queued */
};

struct request;
typedef recurd_status request_work_fn(struct request *request);
typedef void request_finish_fn(struct request *request);

struct request {
    struct services *services;
    uint64_t serial;    /* counts the requests, from 1 */
    uint32_t caller;    /* the connection's number */
    const char *tenant; /* whose sequences and models it sees: "" by default; outlives everything */
    enum command command;
    const void *body; /* the command's request struct */
    void *state;      /* the handler's own */
    struct error error;

    uint64_t digest;         /* of a change's bytes */
    struct receipt *receipt; /* of an accepted change */
    bool found_in_store;     /* what it names was brought from the store, or removed there */
    int64_t started_ns;      /* of its first launch, if any */
    struct cache_task task;  /* of work_in_turn() */

    /* What its handler has taken. Each may be NULL, and is let go of with the request. */
    struct model *model; /* counts this among its requests */
    struct prompt *tokens;
    struct hold *hold;
    struct buffer *buffer;
    void *payload; /* from malloc(): what came with the request, or goes with its reply */

    /* An advance's `check` fills these, and other commands leave them empty. */
    struct admission_pass admission;
    struct fence_wait fence;

    /* The rest is for request.c, work.c and the pipeline. */
    enum request_stage stage;
    const struct handler *handler;
    struct pipeline *pipeline;
    request_finish_fn *resume;
    struct intake_place place;
    struct exchange *exchange;
    int64_t arrived_ns;
    int64_t deadline_ms; /* from its arrival; 0 is none */
    nng_msg *message;
    struct wire_document *document;
    nng_msg *reply; /* made early, if there are tensors to put straight into it */
    request_work_fn *work;
    request_finish_fn *finish;
    uv_work_t job;
    struct chore chore;
};

/* A command's part in the stages. Only `accept` is required. A failure fills `request->error`. */
struct handler {
    recurd_status (*check)(struct request *request);
    recurd_status (*prepare)(struct request *request); /* must not touch the services */
    bool (*fetch)(struct request *request);            /* true if request_resume() will follow */
    recurd_status (*accept)(struct request *request);  /* on success, it answers now or later */
    void (*release)(struct request *request);          /* lets go of what `state` refers to */
    bool changes_state;                                /* and so must be applied at most once */
};

/* Ends the wait that the handler's `fetch` began. The request may have failed meanwhile. */
static inline void request_resume(struct request *request)
{
    request->resume(request);
}

/* Zeroed memory that is freed with the request; or NULL, with its error set. Any thread. */
void *request_array(struct request *request, size_t count, size_t item_bytes);

/* The same, as `request->state`. */
void *request_allocate(struct request *request, size_t bytes);

/*
 * Makes `request->reply` for `body`, with `spare_bytes` for what will be longer in the end. `holes`
 * receives where the data of each of its tensors goes. Any thread may call this.
 */
recurd_status request_make_reply(struct request *request, const void *body, size_t spare_bytes,
                                 void **holes);

/* Gives a change the receipt that its answer will be kept in. */
recurd_status request_issue_receipt(struct request *request);

/* The functions below answer the request and free it. Those with a status return RECURD_OK. */

/* Sends `body`, the command's reply struct or NULL, with the status in `request->error`. */
recurd_status request_answer(struct request *request, const void *body);

/* Sends only the failure in `request->error`, which tells the caller that nothing has changed. */
void request_refuse(struct request *request);

/* Refuses the request if it has failed, and else answers it. */
void request_conclude(struct request *request, const void *body);

/* Like request_answer(), but if the reply is too large to keep, a repeat will get `brief`. */
recurd_status request_answer_change(struct request *request, const void *body, const void *brief);

/* Sends a repeat the reply that `receipt` has kept. If it has none, refuses the request. */
void request_answer_again(struct request *request, const struct receipt *receipt);

#endif
