/*
 * Finds the tensors of an advance on the shared path in its caller's buffers, and holds those
 * buffers. A tensor that is misaligned, lies outside its buffer or overlaps the output is refused.
 */
#ifndef SERVER_COMMANDS_TASK_SHARED_H
#define SERVER_COMMANDS_TASK_SHARED_H

#include "server/net/tethers.h"
#include "server/sched/task.h"

/* Adds the entry's shared inputs to the task's call. */
recurd_status task_share_inputs(struct task *task, const struct tether *tether,
                                const struct advance_entry *entry, struct error *error);

/* Once the call has been checked. */
recurd_status task_share_output(struct task *task, const struct tether *tether,
                                const struct advance_entry *entry, struct error *error);

/* Lets go of the buffers, however far the two above got. */
void task_release_buffers(struct task *task);

#endif
