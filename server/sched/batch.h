/*
 * A batch is one launch of inline rows: slices from any number of requests, packed into one staging
 * buffer. It is formed, planned, launched and unpacked; a failure at any step fails all its rows.
 *
 *   cu_seqlens | slots | inputs ... | non-finite flags | output
 *   <----------------- to the device ----------------->
 *                                    <------- from the device ------->
 *
 * A small batch on a token-by-token kernel is not copied at all: the kernel reads and writes the
 * pinned buffer. Forming and planning happen on the loop. The rest may happen on any one thread.
 */
#ifndef SERVER_SCHED_BATCH_H
#define SERVER_SCHED_BATCH_H

#include "server/sched/task.h"

enum {
    BATCH_MAX_SLICES = 1024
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
    struct device_event *kernel_events[2]; /* around the kernels of a batch that is copied */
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
    int64_t started_ns;
    int64_t packed_ns;
    int64_t kernel_ns; /* this and the next are known once it is unpacked */
    int64_t transfer_ns;
    struct error error; /* its status is RECURD_OK unless the batch has failed */
};

/* The batch must be destroyed even if this fails. */
recurd_status batch_init(struct batch *batch, struct device *device, size_t staging_bytes,
                         size_t workspace_bytes, struct error *error);
void batch_destroy(struct batch *batch);

/* On the CPU, gives the staging buffers' pages back to the system. Nothing may be running. */
void batch_trim(struct batch *batch);

/* How many of the task's tokens the staging buffer holds. */
int32_t batch_capacity(const struct batch *batch, const struct task *task);

/* Plans within the workspace. Unless forced, the split and then the chunked kernel give way. */
recurd_status batch_plan_advance(const struct batch *batch, const struct advance *advance,
                                 struct advance_choice choice, struct advance_plan *plan,
                                 struct error *error);

/* Describes `tokens` of an inline task as one row, for planning only. */
struct advance batch_sample(const struct batch *batch, const struct cache *cache,
                            const struct task *task, int32_t tokens);

/* Whether the plan's kernel should read this much pinned memory in place, without a copy. */
bool batch_suits_in_place(const struct advance_plan *plan, size_t bytes);

/* Sets an advance's counts and bounds from its slices. */
void batch_measure(struct advance *advance, const struct slice *slices, int32_t count);

/* Writes cu_seqlens and the slots, and clears the non-finite flags. */
void batch_write_steering(const struct slice *slices, int32_t count, int32_t *cu_seqlens,
                          int32_t *slots, int32_t *flags);

/* A parameter as a launch takes it: whole, or the rows that belong to its slices' sequences. */
size_t batch_parameter_bytes(const struct op_call *call, enum op_input input, int32_t rows);
void batch_write_parameter(const struct slice *slices, int32_t count, enum op_input input,
                           char *to);

/* If the task is a draft, keeps the advance from changing or flagging any state. */
void batch_apply_draft(struct advance *advance, const struct task *task);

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
