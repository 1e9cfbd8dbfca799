/*
 * The scheduler's units of work. A task is one advance of a request, a row is one sequence's tokens
 * in a task, and a slice is the part of a row that one launch takes.
 */
#ifndef SERVER_SCHED_TASK_H
#define SERVER_SCHED_TASK_H

#include "cache/cache.h"

struct buffer;
struct row;

enum lane_kind {
    LANE_STEPS,
    LANE_PREFILLS,
    LANE_COUNT
};

/* One advance of a request, checked. Its tensors lie in the message, the model, or buffers. */
struct task {
    struct model *model;
    int32_t layer;
    struct op_call call;
    struct advance_choice choice;
    void *output;    /* in the reply, or in a buffer; NULL for a commit, which has none */
    bool draft;      /* it gives outputs, but moves no state and no position */
    int32_t longest; /* of its rows */
    int32_t launch_tokens[LANE_COUNT]; /* the most in one launch; scheduler_check() sets them */

    bool shared; /* the output, and every input with tokens, is in a buffer */
    struct buffer *buffers[OP_INPUT_COUNT]; /* each has a reference; NULL for an inline parameter */
    struct buffer *output_buffer;

    /* Called once for each row, in its turn; it may free the row. `failure` may be NULL. */
    void (*row_ended)(struct row *row, const struct error *failure);
    void *owner;
    int64_t *started_ns; /* NULL, or receives the time of the first launch while it is 0 */

    const char *kernel; /* what ran its longest slice so far */
    int32_t kernel_tokens;
};

/* One sequence's tokens in a task. */
struct row {
    TAILQ_ENTRY(row) link;
    struct task *task;
    struct sequence *sequence; /* NULL for padding */
    uint64_t ticket;
    int32_t index; /* among the task's sequences */
    int32_t start; /* among the task's tokens */
    int32_t tokens;
    int32_t done;
    bool output_non_finite;
    struct change change;
};

struct slice {
    struct row *row;
    int32_t tokens; /* the row's next ones */
    bool state_non_finite;
};

/* Fills the call from the entry's inline tensors and options, and the model's parameters. */
recurd_status task_read_call(struct task *task, const struct advance_entry *entry,
                             struct error *error);

/* Says where a row that has ended left its layer. `first` keeps its request's first failure. */
void task_note_end(const struct row *row, const struct error *failure, struct standing *standing,
                   struct error *first);

#endif
