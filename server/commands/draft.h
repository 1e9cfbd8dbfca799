/*
 * A draft changes no state. It leaves a copy of its row's inputs and options, which its commit runs
 * again for the tokens that are kept. The copy is an entry of an `advance` request, so it means the
 * same to any later daemon that finds it in a state file. A draft is refused if it is too long, if
 * another is pending, or if pending drafts fill their budget.
 */
#ifndef SERVER_COMMANDS_DRAFT_H
#define SERVER_COMMANDS_DRAFT_H

#include "cache/cache.h"
#include "protocol/formats/state_file.h"
#include "server/sched/task.h"

/* Passes any task that is no draft. */
recurd_status draft_check_lengths(const struct task *task, const struct advance_entry *entry,
                                  struct error *error);

/*
 * Sets the row's draft, which the caller frees even if this fails. A shared task's row needs a
 * worker, and its `transfer`; for any other that may be NULL.
 */
recurd_status draft_copy(struct row *row, struct transfer *transfer, struct error *error);

/*
 * For a row that is being accepted: refuses it if its layer has a draft pending, and else gives the
 * layer the row's own draft, if any. All pending drafts together may hold `max_bytes`.
 */
recurd_status draft_hand_over(struct row *row, struct cache *cache, size_t max_bytes,
                              struct error *error);

/*
 * Gives a task that has its model and layer the call of the draft. That points into the draft, and
 * into `*document`, which the caller frees even if this fails.
 */
recurd_status draft_read(const struct state_draft *draft, struct task *task,
                         struct wire_document **document, struct error *error);

#endif
