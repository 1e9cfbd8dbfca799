/*
 * Moves a selection to or from a hold in the daemon, as parts: first the state, then runs of whole
 * pages. Several parts are in flight in the staging memory, so that the daemon's copies, the bus
 * and the gather or scatter all overlap. The client's lock must be held.
 *
 * Whatever fails, these functions return only when no copy uses the caller's tensors any more. The
 * daemon never touches those, only the staging memory.
 */
#ifndef CLIENTS_C_TRANSFER_PARTS_H
#define CLIENTS_C_TRANSFER_PARTS_H

#include "clients/c/transfer/selection.h"

struct parts_args {
    const struct layout_reply *layout; /* of the state; NULL if none moves */
    uint64_t hold;
    int64_t first_page;
    int64_t end_page;
};

/* It closes the selection, and adds the bytes and pages to the report. A fetch ends its hold. */
recurd_status parts_move(recurd_client *client, struct selection *selection, struct parts_args args,
                         recurd_transfer_report *report, struct error *error);

/* Makes the staging memory for the largest transfer of these tensors. */
recurd_status parts_prepare(recurd_client *client, const char *model,
                            const recurd_tensor_set *tensors, struct error *error);

#endif
