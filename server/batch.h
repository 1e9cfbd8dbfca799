/*
 * One launch: slices of rows from any number of requests, packed into one staging buffer.
 *
 *   cu_seqlens | slots | inputs ... | non-finite flags | output
 *   <----------------- to the device ----------------->
 *                                    <------- from the device ------->
 *
 * A small batch on a token-by-token kernel is not copied at all: the kernel reads and writes the
 * pinned buffer. Forming and planning happen on the loop. The rest may happen on any one thread.
 */
#ifndef SERVER_BATCH_H
#define SERVER_BATCH_H

#include "cache/cache.h"

enum {
    BATCH_MAX_SLICES = 1024
};

struct row;

/* One advance of a request, checked. Its tensors lie in the request's message, or in the model. */
struct task {
    struct model *model;
    int32_t layer;
    struct op_call call;
    struct advance_choice choice;
    void *output; /* in the reply */

    /* Called in the row's turn, which is the last use of it. `failure` is NULL, or says why. */
    void (*row_ended)(struct row *row, const struct error *failure);
    void *owner;

    const char *kernel; /* what ran its longest slice so far */
    int32_t kernel_tokens;
};

/* One sequence's tokens in a task. */
struct row {
    TAILQ_ENTRY(row) link;
    struct task *task;
    struct sequence *sequence; /* NULL for padding */
    uint64_t ticket;
    int32_t start; /* among the task's tokens */
    int32_t tokens;
    int32_t done;
    bool output_non_finite;
};

struct slice {
    struct row *row;
    int32_t tokens; /* the row's next ones */
    bool state_non_finite;
};

struct batch_layout {
    size_t slots;
    size_t inputs[OP_INPUT_COUNT];
    size_t flags;
    size_t output;
    size_t end;
};

struct batch {
    struct device *device;
    struct device_stream *stream;
    struct device_event *event;
    size_t staging_bytes;
    size_t workspace_bytes;
    char *pinned;
    char *local; /* the staging buffer's twin, then the workspace */

    struct slice slices[BATCH_MAX_SLICES];
    int32_t slice_count;
    int32_t tokens;

    struct batch_layout layout;
    struct advance advance;
    struct advance_plan plan;
    bool in_place;
    struct error error; /* its status is RECURD_OK unless the batch has failed */
};

/* The batch must be destroyed even if this fails. */
recurd_status batch_init(struct batch *batch, struct device *device, size_t staging_bytes,
                         size_t workspace_bytes, struct error *error);
void batch_destroy(struct batch *batch);

/* How many of the task's tokens the staging buffer holds. */
int32_t batch_capacity(const struct batch *batch, const struct task *task);

/* Whether the kernel and the split that a task forces can take `tokens` of it on their own. */
recurd_status batch_check_choice(const struct batch *batch, const struct cache *cache,
                                 const struct task *task, int32_t tokens, struct error *error);

bool batch_can_merge(const struct task *a, const struct task *b);

void batch_clear(struct batch *batch);
void batch_add(struct batch *batch, struct row *row, int32_t tokens);

/* Chooses the kernel. If the workspace is too small, all slices but the first may be dropped. */
recurd_status batch_plan(struct batch *batch, const struct cache *cache);

/* Packs the inputs and queues the work. Even after a failure, the stream must be awaited. */
recurd_status batch_launch(struct batch *batch);

/* Once the work is done: copies the outputs into their replies, and notes what is not finite. */
void batch_unpack(struct batch *batch);

#endif
