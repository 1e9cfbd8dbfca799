/*
 * One transfer's parts, and the steps by which each passes between the daemon, the staging memory
 * and the caller's tensors. parts.c and reading.c put the steps in order, and clean up after any
 * that fails.
 */
#ifndef CLIENTS_C_TRANSFER_MOVER_H
#define CLIENTS_C_TRANSFER_MOVER_H

#include "clients/c/transfer/parts.h"
#include "clients/c/transfer/staging.h"

/* How a tensor set's transfers are cut. The staging has the state, and then `depth` runs. */
struct plan {
    size_t state_bytes;
    int64_t run_pages;
    size_t run_bytes;
    int64_t depth;
};

struct mover {
    recurd_client *client;
    struct selection *selection;
    struct parts_args args;
    struct plan plan;
    int64_t count; /* of parts */
    struct staging *staging;
    struct pending pendings[STAGING_MOST_PARTS];
    struct reply replies[STAGING_MOST_PARTS];
    bool borrows;     /* each request asks for a loan */
    bool is_released; /* the hold, or that is under way */
    struct pending release;
};

struct part {
    struct part_request request;
    size_t bytes;
    char *data; /* in the staging memory */
    struct pending *pending;
    struct reply *reply;
    struct device_event *event;
    const struct staging_lane *lane;
};

size_t mover_bytes_of_pages(const struct selection *selection, int64_t first, int64_t end);
struct part mover_part(struct mover *self, int64_t index);

/* Queues only the part's gather to `dense`, or its scatter from there. */
recurd_status mover_queue_kernel(const struct mover *self, const struct part *part, char *dense,
                                 struct error *error);

/* Queues the part's gather or scatter, its copy over the bus if it needs one, and its event. */
recurd_status mover_queue_copies(struct mover *self, const struct part *part, struct error *error);

/* There is no time limit, since the caller must never get its tensors back under a running copy. */
recurd_status mover_await_copies(struct device_event *event, struct error *error);

/* Before a wait for the daemon: lets the copies finish, and gives the tensors back meanwhile. */
recurd_status mover_step_out(struct mover *self, struct error *error);

/* Sends the part's request, once no copy uses its memory. */
recurd_status mover_send(struct mover *self, int64_t index, struct error *error);
recurd_status mover_await_reply(struct mover *self, struct pending *pending, struct error *error);

#endif
