/*
 * The exchanges with the daemon that store, find and read pages and whole checkpoints. Each takes a
 * hold, which keeps what it names from eviction, moves the parts, and releases the hold, after a
 * failure too. They block, and the client's lock must be held.
 */
#ifndef CLIENTS_C_TRANSFER_HOLDS_H
#define CLIENTS_C_TRANSFER_HOLDS_H

#include "clients/c/cache/prefix.h"
#include "clients/c/transfer/selection.h"

/* A shared checkpoint, or the start of a prompt among which one is sought. */
struct checkpoint_key {
    struct wire_list models; /* of struct model_choice; only a find has more than one */
    struct prefix prefix;
};

/* `options` has all but the hold. */
recurd_status holds_put(recurd_client *client, const struct checkpoint_key *key,
                        struct selection *selection, struct put_request options,
                        recurd_transfer_report *report, struct error *error);

recurd_status holds_fetch(recurd_client *client, const struct checkpoint_key *key,
                          struct selection *selection, recurd_transfer_report *report,
                          struct error *error);

/* Unless `hold` is NULL, a hit is held, and the caller releases it. */
recurd_status holds_find(recurd_client *client, const struct checkpoint_key *key, uint64_t *hold,
                         recurd_transfer_report *report, struct error *error);

/* Sends the pages that are missing, for a sequence's checkpoint. The caller releases `hold`. */
recurd_status holds_send_pages(recurd_model *model, const struct prefix *prefix,
                               const recurd_selection *given, uint64_t *hold, struct error *error);

/* Holds a sequence's checkpoint, and reads a selection of its pages. The caller releases `hold`. */
recurd_status holds_select_pages(recurd_sequence *sequence, int64_t position,
                                 const recurd_selection *given, struct selection *selection,
                                 uint64_t *hold, struct error *error);

/* Reads the state unless `layout` is NULL, and the selected tokens' pages. It ends the hold. */
recurd_status holds_read(recurd_client *client, const struct layout_reply *layout, uint64_t hold,
                         struct selection *selection, recurd_transfer_report *report,
                         struct error *error);

/* `hold` may be 0. If the daemon cannot be told, the hold ends with its connection. */
void holds_release(recurd_client *client, uint64_t hold);

#endif
