/*
 * Runs a request other than an advance as a task of the cache: it waits for its turn on a sequence,
 * may then move bytes to or from the slot on a thread, and is answered on the loop. Any failure on
 * the way becomes the request's error.
 */
#ifndef SERVER_COMMANDS_LAYER_OP_H
#define SERVER_COMMANDS_LAYER_OP_H

#include "cache/cache.h"

struct layer_op;
struct request;

/* Runs on the thread. A failure fills the request's error. */
typedef recurd_status layer_op_work_fn(struct layer_op *op, struct transfer *transfer);

/* Runs on the loop, still in the operation's turn, and answers the request. */
typedef void layer_op_finish_fn(struct layer_op *op);

struct layer_op {
    struct cache_task task; /* first, since the cache hands it back */
    struct request *request;
    layer_op_work_fn *work;
    layer_op_finish_fn *finish;
    int64_t position; /* for `work` to hand to `finish` */
};

/* Takes the tickets. `sequence` and `work` may be NULL. Returns NULL, with the request's error. */
struct layer_op *layer_op_start(struct request *request, struct sequence *sequence, int32_t layer,
                                layer_op_work_fn *work, layer_op_finish_fn *finish);

/* Answers a request that repeats the one that made `receipt`, once that has been answered. */
recurd_status layer_op_repeat(struct request *request, struct receipt *receipt,
                              const struct sequence *sequence, int32_t layer);

#endif
