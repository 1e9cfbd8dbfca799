/*
 * A sequence, and the order of the work on each of its layers. Loop thread only, except that the
 * id and the model never change, and that the slot stays while a turn that needs it lasts.
 *
 * A change is first promised, which moves the counts that the next request is checked against, and
 * later applied. Work takes a ticket when it is accepted, and runs when the ticket is served. All
 * of a request's tickets are taken at once, so requests never wait for each other in a circle.
 */
#ifndef CACHE_OBJECTS_SEQUENCE_H
#define CACHE_OBJECTS_SEQUENCE_H

#include "cache/objects/snapshot.h"
#include "kernels/advance.h"

enum {
    SEQUENCE_RECEIPTS = 8 /* a layer recognises repeats of this many of its latest changes */
};

/* Where a layer will stand when all that was accepted is done. */
struct promise {
    int64_t position;
    int64_t changes;
    uint64_t tag; /* of the latest change */
};

/* A position stays below this. Files may hold a little more, since no lease is checked. */
#define SEQUENCE_POSITION_LIMIT (INT64_C(1) << 62)

/* What a promised change replaced in its layer, kept until it has run, to take it back with. */
struct change {
    struct promise before;
    struct state_draft draft; /* owned; the change's own draft until that is swapped in */
    int64_t drafted_at;       /* the count of changes that includes the one that made the draft */
};

struct sequence_layer {
    int64_t position;
    int64_t changes;
    recurd_status fault;      /* RECURD_POISONED or RECURD_LOST if it has no usable state */
    bool owes;                /* a declared checkpoint has yet to get its copy of this layer */
    struct state_draft draft; /* owned */
    int64_t drafted_at;       /* as in a struct change; 0 if the draft came from a file */

    struct promise promised;
    uint64_t next_ticket;
    uint64_t serving;
    uint64_t listed_in; /* the latest advance that named it, to notice one that does so twice */
    struct receipt *receipts[SEQUENCE_RECEIPTS];
};

/* The lease_ functions of cache.h move a sequence through these. */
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

/* A sequence is on at most one of the cache's lists through each of these links. */
enum sequence_link {
    LINK_USE,       /* by_use */
    LINK_SLOT,      /* residents or fixed_residents */
    LINK_CLEAN,     /* clean_residents or displaced */
    LINK_SAVE,      /* unsaved, due, ripe, overdue or saving */
    LINK_WRITE,     /* by_write */
    LINK_UPLOAD,    /* remote.owed */
    LINK_TEMPORARY, /* temporaries */
    SEQUENCE_LINKS
};

/*
 * A resident sequence has its state in its slot. Any other stands on its backing snapshot, or is
 * all zero if it has none. history.h moves it between these.
 */
struct sequence {
    struct table_link link; /* by tenant and id */
    char *id;
    uint64_t epoch; /* never 0 */
    struct model *model;
    int32_t number; /* its place in listings */
    bool deleted;   /* it cannot be found, and goes once no ticket or operation is left */
    int64_t tickets_out;
    int32_t ops;
    int32_t faulty_layers;
    int32_t drafted_layers;
    int32_t owing_layers;
    struct lease lease;
    struct receipt *receipt; /* of the request that gave it its epoch; may be NULL */

    bool temporary; /* it is never saved, and goes when the connection `owner` closes */
    uint32_t owner;

    bool resident;
    bool pinned;
    bool fixed; /* it is counted as unable to leave the device */
    struct slot slot;
    struct snapshot *backing;
    struct checkpoint *clean_checkpoint; /* one of its own that equals its state, if known */
    bool drafts_are_clean;               /* that checkpoint also holds the pending drafts */
    struct cache_op *attendant;          /* the operation that has the turn on every layer */
    bool paging_in;                      /* an operation is bringing it in for work that waits */
    bool loading;                        /* a slot is being filled for it */

    /* If not RECURD_OK, its state could not be had, and all that holds a ticket fails. */
    recurd_status halt;
    char *halt_message; /* may be NULL */

    struct checkpoint_list checkpoints;
    struct checkpoint_list scheduled_checkpoints; /* by position */
    struct checkpoint_list retired;               /* prefixes that have left its history */
    int32_t checkpoint_count;
    struct checkpoint *held; /* the latest that a caller asked for, unless that is a save */
    bool stored;             /* a file may have its name, or may get it back in a power cut */
    int32_t saves_under_way; /* that have left their turn */
    uint64_t save_number;    /* the file of the latest asked save */
    bool offered;            /* an upload has been tried, so the store may have it */
    uint64_t uploaded;       /* the edition of the checkpoint that the store has; or 0 */

    uint64_t used; /* the cache's count of uses, when this was last used */
    int64_t used_ms;
    int64_t unsaved_since_ms;
    int64_t written_ms;
    int64_t saved_position;
    struct sequence_list *lists[SEQUENCE_LINKS]; /* each may be NULL */
    TAILQ_ENTRY(sequence) links[SEQUENCE_LINKS];

    struct sequence_layer layers[];
};

/* Moves it to the end of `list`, or with NULL off the list that it is on. */
void sequence_enlist(struct sequence *sequence, enum sequence_link link,
                     struct sequence_list *list);

/* Makes it the last to be moved down, or deleted as idle. */
void sequence_touch(struct cache *cache, struct sequence *sequence);

/* Its state differs from its latest save, so it starts on its way to an automatic one. */
void sequence_mark_unsaved(struct cache *cache, struct sequence *sequence);
void sequence_mark_saved(struct sequence *sequence);

/* NULL says that no checkpoint equals its state any more. */
void sequence_set_clean(struct sequence *sequence, struct checkpoint *checkpoint);

/* RECURD_STALE if `epoch` is neither 0 nor the sequence's. */
recurd_status sequence_check_epoch(const struct sequence *sequence, uint64_t epoch,
                                   struct error *error);

/* RECURD_CONFLICT if it belongs to another. */
recurd_status sequence_check_model(const struct sequence *sequence, const struct model *model,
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

/* The same for a claim on every layer: its changes are their sum, and all in it is optional. */
recurd_status sequence_check_whole_claim(const struct sequence *sequence, const struct claim *claim,
                                         struct error *error);

/* RECURD_NOT_WHOLE unless every layer stands at one position. Drafts are not looked at. */
recurd_status sequence_check_level(const struct sequence *sequence, struct error *error);

/* Whether it will be whole and sound when all that was accepted is done. */
bool sequence_will_be_whole(const struct sequence *sequence);

recurd_status sequence_check_halt(const struct sequence *sequence, struct error *error);

/* Fails all that holds a ticket, or takes one before the last is back. */
void sequence_halt(struct sequence *sequence, const struct error *cause);

/* The receipt of the same request, if that made the change that this claim asks for; or NULL. */
struct receipt *sequence_find_receipt(const struct sequence *sequence, int32_t layer,
                                      const struct claim *claim, uint64_t digest);

/* Promises one more change. Returns the promise before it, which can be restored to undo this. */
struct promise sequence_promise(struct sequence *sequence, int32_t layer, int64_t position,
                                uint64_t tag);

/* RECURD_INVALID if the layer, once all that was accepted is done, has no room for more tokens. */
recurd_status sequence_check_position(const struct sequence *sequence, int32_t layer,
                                      int64_t tokens, struct error *error);

/* Notes that advance number `serial` names the layer. Returns false if it has done so before. */
bool sequence_list_once(struct sequence *sequence, int32_t layer, uint64_t serial);

/* Exchanges the layer's draft with that of a change that is being promised. */
void sequence_swap_draft(struct cache *cache, struct sequence *sequence, int32_t layer,
                         struct change *change);

/*
 * Takes back, in its turn, a promised change that was halted before it did anything. It is not
 * counted, so claims that follow it are stale, and it may be sent again. The changes
 * promised behind it are halted too, and are withdrawn in their turn.
 */
void sequence_withdraw_change(struct cache *cache, struct sequence *sequence, int32_t layer,
                              struct change *change);

static inline void sequence_make_temporary(struct cache *cache, struct sequence *sequence,
                                           uint32_t owner)
{
    sequence->temporary = true;
    sequence->owner = owner;
    sequence_enlist(sequence, LINK_TEMPORARY, &cache->temporaries);
}

static inline void sequence_restore_promise(struct sequence *sequence, int32_t layer,
                                            struct promise before)
{
    sequence->layers[layer].promised = before;
}

/* Keeps the receipt of the request that has given the sequence its epoch. */
static inline void sequence_keep_epoch_receipt(struct sequence *sequence, struct receipt *receipt)
{
    receipt_release(sequence->receipt);
    sequence->receipt = receipt_retain(receipt);
}

/* The only record that a promised change has had its turn, whether or not it succeeded. */
static inline void sequence_count_change(struct sequence *sequence, int32_t layer)
{
    sequence->layers[layer].changes++;
}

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

/* Takes `draft`, whose data came from malloc(), in place of any that the layer has. */
void sequence_set_draft(struct cache *cache, struct sequence *sequence, int32_t layer,
                        struct state_draft draft);

/* Leaves the layer without a draft. The caller frees the data. */
struct state_draft sequence_take_draft(struct cache *cache, struct sequence *sequence,
                                       int32_t layer);
void sequence_drop_drafts(struct cache *cache, struct sequence *sequence);

/* Takes what the kernels have recorded in a leased slot, one entry for each layer. */
void lease_observe(struct sequence *sequence, const struct advance_progress *progress);

/* The fastest that holds its state; TIER_NONE for a state that is all zero and lies nowhere. */
enum tier sequence_tier(const struct sequence *sequence);

struct standing sequence_standing(const struct sequence *sequence, int32_t layer);

#endif
