/*
 * Keeps a table of the callers, holds each to its limits, and lets its requests in one at a time,
 * in the order sent. A request past a limit is refused as `busy` or `too_large`. A caller far past
 * its limits, or without a valid token, is disconnected. Loop thread only.
 */
#ifndef SERVER_REQUEST_INTAKE_H
#define SERVER_REQUEST_INTAKE_H

#include "server/net/access.h"
#include "server/net/transport.h"
#include "server/request/admission.h"
#include "server/request/heap.h"

enum {
    INTAKE_BUCKETS = 1024,
    INTAKE_MESSAGES_IN_FLIGHT = 2 /* a caller's bytes in flight, in messages of the largest size */
};

/* Requests that were received, and whose replies are not yet on their way. */
struct intake_load {
    int64_t requests;
    int64_t bytes;
};

/* A request's place in its caller's queue. */
struct intake_place {
    STAILQ_ENTRY(intake_place) link;
    struct caller *caller; /* lasts until the request is answered */
};

/* One connection, for as long as it is open or has a request open. */
struct caller {
    LIST_ENTRY(caller) link;
    struct intake *intake;
    uint32_t id;
    struct access_credentials credentials;
    struct admission_share share;
    struct intake_load load;
    STAILQ_HEAD(, intake_place) waiting;
    LIST_HEAD(, numbered_hold) holds;
    int32_t hold_count;
    bool connected;
    bool entering; /* one of its requests was let in, and is not yet accepted or refused */
    bool warned;   /* it had no valid token at the auth timer's last tick */
    bool owns_temporaries;
    bool dropped; /* it is being disconnected, and its messages are ignored */
};

struct intake {
    const struct options *options;
    const struct access_policy *access;
    struct heap *heap;
    LIST_HEAD(, caller) callers[INTAKE_BUCKETS];
    struct intake_load load;
    int64_t loaded_callers; /* that have a request open */
    uv_timer_t auth_timer;

    /* The server sets these. Called before a caller is freed, so that what it owns can go. */
    void (*on_gone)(void *context, const struct caller *caller);
    void *context;
};

/* Returns the transport's events, complete but for `received`. */
struct transport_events intake_init(struct intake *intake, uv_loop_t *loop,
                                    const struct options *options,
                                    const struct access_policy *access, struct heap *heap);
void intake_destroy(struct intake *intake);

bool intake_is_connected(const struct intake *intake, uint32_t id);

/* Counts a message against its caller. Returns the caller, or NULL if it must be disconnected. */
struct caller *intake_receive(struct intake *intake, struct transport *transport, uint32_t id,
                              size_t bytes);

/* Checks a message that was just counted against the limits. */
recurd_status intake_check(const struct intake *intake, const struct caller *caller, size_t bytes,
                           struct error *error);

/* Lets a request in, or queues it behind the one that its caller has in and returns true. */
bool intake_must_wait(struct intake_place *place);

/* Call it once the request that was let in is accepted or refused. Lets in the next one, if any. */
struct intake_place *intake_next(struct caller *caller);

#endif
