/*
 * One request, from its bytes to its reply:
 *
 *   decode    the codec                                              on the loop
 *   check     names and shapes                                       on the loop
 *   admission an advance waits until its lane has room
 *   prepare   whatever takes time in proportion to the tensors       off the loop, if it is large
 *   gate      a shared advance waits until its inputs are ready
 *   fetch     a shared draft copies its inputs; the store is asked   on a worker
 *   accept    positions and room; then it is answered or queued      on the loop
 *
 * A failure at any of these refuses the request, and nothing has changed.
 */
#ifndef SERVER_REQUEST_REQUEST_H
#define SERVER_REQUEST_REQUEST_H

#include "cache/objects/sequence.h"
#include "protocol/wire/command.h"
#include "server/net/access.h"
#include "server/net/transport.h"
#include "server/request/admission.h"
#include "server/request/input_fence.h"

#include <sys/queue.h>

enum {
    REQUEST_FAILURE_BYTES = ERROR_MESSAGE_BYTES + 64, /* a status and its message, encoded */
    REQUEST_SMALL_BYTES = 256 << 10,    /* the loop itself may read or copy this much */
    REQUEST_KEPT_REPLY_BYTES = 64 << 10 /* a repeat gets the first reply, if that is no larger */
};

struct request {
    STAILQ_ENTRY(request) waiting; /* in the intake, or at the gate */
    struct server *server;
    struct exchange *exchange;
    uint32_t caller;
    const char *tenant; /* whose sequences and models it sees: "" by default; outlives everything */
    struct access_credentials *credentials;
    int64_t arrived_ns;
    int64_t started_ns;  /* of its first launch, if any */
    int64_t deadline_ms; /* from its arrival; 0 is none */
    struct message *message;
    struct wire_document *document;
    enum command command;
    const void *body; /* the command's request struct */
    void *state;      /* the handler's own; freed with the request */

    struct admission_pass admission;
    struct fence_wait pass;
    bool fetched;
    bool found_in_store;     /* what it names was brought from there, or removed there */
    int64_t saved_position;  /* of a save that goes on to the store */
    uint64_t digest;         /* of a change's bytes */
    struct receipt *receipt; /* of an accepted change */
    struct message *reply;   /* made early, if there are tensors to put straight into it */
    void *payload;           /* what the reply carries without a parcel; freed with the request */
    struct error error;
    uv_work_t work;
};

/* A step that fails fills `request->error`. If `accept` succeeds, it answers now or later. */
struct handler {
    recurd_status (*check)(struct request *request);   /* may be NULL */
    recurd_status (*prepare)(struct request *request); /* may be NULL; must not touch the cache */
    bool (*fetch)(struct request *request); /* may be NULL; true if request_resume() will follow */
    recurd_status (*accept)(struct request *request);
    void (*release)(struct request *request); /* may be NULL; lets go of what `state` refers to */
    bool changes_state;                       /* and so must be applied at most once */
};

extern const struct handler handle_hello, handle_ping, handle_info, handle_metrics, handle_define,
    handle_describe, handle_undefine, handle_open, handle_list, handle_delete, handle_get_state,
    handle_set_state, handle_advance, handle_create_buffer, handle_free_buffer, handle_attach,
    handle_map_pool, handle_lease, handle_end_lease, handle_upload, handle_download, handle_discard,
    handle_commit, handle_checkpoint, handle_checkpoints, handle_get_cargo, handle_fork,
    handle_rewind, handle_lookup, handle_pin, handle_prefetch, handle_offload, handle_export,
    handle_import, handle_stats;

/* Takes the message, unless it returns NULL for lack of memory. */
struct request *request_create(struct server *server, struct exchange *exchange, uint32_t caller,
                               struct message *message);

/* Returns false if the verdict comes later, through intake_resume(). */
bool request_start(struct request *request);

/* Goes on with a request that the admission held. */
void request_admit(struct request *request);

/* Gives that verdict, once nothing is left to wait for. */
void request_resume(struct request *request);

/* Returns `bytes` of zeros as `request->state`, or NULL with the error set. */
void *request_allocate(struct request *request, size_t bytes);

/*
 * Makes `request->reply` for `body`, with `spare_bytes` for what will be longer in the end. `holes`
 * receives where the data of each of its tensors goes. Any thread may call this.
 */
recurd_status request_make_reply(struct request *request, const void *body, size_t spare_bytes,
                                 void **holes);

/* Gives a change the receipt that its answer will be kept in. */
recurd_status request_issue_receipt(struct request *request);

/* The functions below answer the request and free it. A status is always RECURD_OK. */

/* With the status in `request->error`, if any. `body` is the command's reply struct, or NULL. */
recurd_status request_answer(struct request *request, const void *body);

/* With `body` unless the request has failed, and then without. */
void request_conclude(struct request *request, const void *body);

/* Like request_answer(), but if the reply is too large to keep, a repeat will get `brief`. */
recurd_status request_answer_change(struct request *request, const void *body, const void *brief);

/* As the first request with this receipt was answered. If that has no reply kept, with the error.
 */
void request_answer_again(struct request *request, const struct receipt *receipt);

void request_refuse(struct request *request);

#endif
