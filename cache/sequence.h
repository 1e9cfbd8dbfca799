/*
 * A sequence, and the order of the work on each of its layers. Loop thread only, except that the
 * id, the model and the slot never change.
 *
 * A change is first promised, which moves the counts that the next request is checked against, and
 * later applied. Work takes a ticket when it is accepted, and runs when the ticket is served. All
 * of a request's tickets are taken at once, so requests never wait for each other in a circle.
 */
#ifndef CACHE_SEQUENCE_H
#define CACHE_SEQUENCE_H

#include "cache/model.h"
#include "cache/pool.h"
#include "cache/receipt.h"

enum {
    SEQUENCE_RECEIPTS = 8 /* a layer recognises repeats of this many of its latest changes */
};

/* Where a layer will stand when all that was accepted is done. */
struct promise {
    int64_t position;
    int64_t changes;
    uint64_t tag; /* of the latest change */
};

struct sequence_layer {
    int64_t position;
    int64_t changes;
    recurd_status fault; /* RECURD_POISONED or RECURD_LOST if it has no usable state */

    struct promise promised;
    uint64_t next_ticket;
    uint64_t serving;
    uint64_t listed_in; /* the latest advance that named it, to notice one that does so twice */
    struct receipt *receipts[SEQUENCE_RECEIPTS];
};

/* cache/lease.h moves a sequence through these. */
enum lease_phase {
    LEASE_NONE,
    LEASE_ASKED, /* the holder has not been told the slot yet */
    LEASE_HELD,
    LEASE_RETURNED /* the holder's work is over, and the positions are being read */
};

struct lease {
    LIST_ENTRY(sequence) link;
    enum lease_phase phase;
    uint64_t holder;
};

struct sequence {
    LIST_ENTRY(sequence) link;
    char *id;
    uint64_t epoch; /* never 0 */
    struct model *model;
    struct slot slot;
    bool prepared; /* its slot has been backed and cleared */
    bool deleted;  /* it cannot be found, and goes once its last ticket is returned */
    int64_t tickets_out;
    int32_t faulty_layers;
    struct lease lease;
    struct sequence_layer layers[];
};

/* RECURD_STALE if `epoch` is neither 0 nor the sequence's. */
recurd_status sequence_check_epoch(const struct sequence *sequence, uint64_t epoch,
                                   struct error *error);

/* RECURD_LEASED unless the daemon may touch the slot. */
recurd_status sequence_check_unleased(const struct sequence *sequence, struct error *error);

/* The fault of one layer, and of any. */
recurd_status sequence_check_layer_sound(const struct sequence *sequence, int32_t layer,
                                         struct error *error);
recurd_status sequence_check_sound(const struct sequence *sequence, struct error *error);

/* RECURD_STALE unless the claim matches what has been promised. */
recurd_status sequence_check_claim(const struct sequence *sequence, int32_t layer,
                                   const struct claim *claim, struct error *error);

/* The receipt of the same request, if that made the change that this claim asks for; or NULL. */
struct receipt *sequence_find_receipt(const struct sequence *sequence, int32_t layer,
                                      const struct claim *claim, uint64_t digest);

/* Promises one more change. Returns the promise before it, which may be put back to undo this. */
struct promise sequence_promise(struct sequence *sequence, int32_t layer, int64_t position,
                                uint64_t tag);

/* Files the receipt of the change that followed `changes` others. */
void sequence_keep_receipt(struct sequence *sequence, int32_t layer, int64_t changes,
                           struct receipt *receipt);

/* cache_return_ticket() ends the turn. */
uint64_t sequence_take_ticket(struct sequence *sequence, int32_t layer);

static inline bool sequence_is_serving(const struct sequence *sequence, int32_t layer,
                                       uint64_t ticket)
{
    return sequence->layers[layer].serving == ticket;
}

void sequence_set_fault(struct sequence *sequence, int32_t layer, recurd_status fault);

struct standing sequence_standing(const struct sequence *sequence, int32_t layer);
struct list_entry sequence_summary(const struct sequence *sequence);

#endif
