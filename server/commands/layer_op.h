/*
 * Requests other than advances that must wait for their turn on a sequence, and may then move bytes
 * to or from its slot on a worker.
 */
#ifndef SERVER_COMMANDS_LAYER_OP_H
#define SERVER_COMMANDS_LAYER_OP_H

#include "cache/cache.h"
#include "cache/memory/transfer.h"
#include "server/sched/worker.h"

struct layer_op;
struct request;

typedef recurd_status layer_op_work_fn(struct layer_op *op, struct transfer *transfer);

enum {
    EVERY_LAYER = -1
};

struct layer_op {
    TAILQ_ENTRY(layer_op) link;
    struct request *request;
    struct sequence *sequence; /* NULL if the operation needs no turn */
    int32_t layer;

    bool needs_slot; /* the sequence is brought in first */
    bool halted;     /* that failed, with the request's error, and so `work` did not run */

    /* NULL, or runs on the worker once it is the operation's turn. A failure fills the request's
     * error.
     */
    layer_op_work_fn *work;
    /* Runs on the loop, still in the operation's turn, and answers the request. */
    void (*finish)(struct layer_op *op);

    int64_t position;        /* for `work` to hand to `finish` */
    struct receipt *awaited; /* a repeat waits for the first request's answer instead of a turn */
    uint64_t tickets[];
};

struct layer_ops {
    TAILQ_HEAD(, layer_op) waiting;
    struct layer_op *working;
    struct cache *cache;
    struct transfer transfer;
    struct worker worker;
};

/* The operations must be destroyed even if this fails. */
recurd_status layer_ops_init(struct layer_ops *layer_ops, uv_loop_t *loop, struct device *device,
                             struct cache *cache, struct error *error);
void layer_ops_destroy(struct layer_ops *layer_ops);

/* Takes the tickets, and queues an operation for the caller to complete. NULL, with the request's
 * error.
 */
struct layer_op *layer_ops_add(struct layer_ops *layer_ops, struct request *request,
                               struct sequence *sequence, int32_t layer);

/* Queues the answer to a request that repeats the one that made `receipt`. */
recurd_status layer_ops_add_repeat(struct layer_ops *layer_ops, struct request *request,
                                   struct receipt *receipt, const struct sequence *sequence,
                                   int32_t layer);

/* Starts or finishes what can be. Returns whether anything finished. */
bool layer_ops_pump(struct layer_ops *layer_ops);

#endif
