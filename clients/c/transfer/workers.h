/*
 * The threads that run a client's transfers. Each kind of task has a queue and threads of its own,
 * which start when they are first needed. Each thread has its own client, so it takes no lock of
 * the caller's, and connects anew by itself. Any thread may call these functions.
 *
 * A queue that is full refuses with RECURD_BUSY. The last reference to the workers waits for the
 * tasks that are running, so a task must not hold one.
 */
#ifndef CLIENTS_C_TRANSFER_WORKERS_H
#define CLIENTS_C_TRANSFER_WORKERS_H

#include "clients/c/client.h"

enum task_kind {
    TASK_PUT,
    TASK_FETCH,
    TASK_FIND,
    TASK_KINDS
};

struct task {
    TAILQ_ENTRY(task) link;
    enum task_kind kind;
    int64_t timeout_ms; /* for each request */

    /* It is called once, with the lock of the thread's client held. The task is then its own. */
    void (*run)(struct task *task, recurd_client *client);
};

struct transfer_workers;

/* A new reference to the client's workers. NULL means that there is no memory. */
struct transfer_workers *transfer_workers_of(recurd_client *client);
void transfer_workers_drop(struct transfer_workers *workers);

/* A task that `is_urgent` goes first, and is accepted by a full queue. */
recurd_status transfer_workers_submit(struct transfer_workers *workers, struct task *task,
                                      bool is_urgent, struct error *error);

/* Takes a task out of its queue. False if it is not there, since it has begun. */
bool transfer_workers_withdraw(struct transfer_workers *workers, struct task *task);

#endif
