/*
 * A checkpoint names a snapshot as a point in one sequence's history. A branch has checkpoints of
 * its own for the snapshots that it shares. One with token ids outlives its sequence, as a prefix.
 *
 * A sequence's checkpoints are in the order in which they were made, which is also that of their
 * positions unless a state was set. Loop thread only.
 */
#ifndef CACHE_OBJECTS_CHECKPOINT_H
#define CACHE_OBJECTS_CHECKPOINT_H

#include "cache/disk/state_dir.h"
#include "cache/objects/prefix.h"
#include "protocol/formats/state_file.h"

enum {
    CHECKPOINT_MOST = 128 /* of one sequence, besides its saves; the cheapest give way */
};

struct checkpoint {
    TAILQ_ENTRY(checkpoint) link; /* in its owner's history or declarations, or among the orphans */
    LIST_ENTRY(checkpoint) snapshot_link;
    struct table_link prefix_link;
    struct sequence *owner;
    struct snapshot *snapshot;
    struct prompt *tokens;       /* may be NULL */
    struct disk_file *disk_file; /* the file that brings it back after a restart; or NULL */
    struct state_draft *drafts;  /* NULL, or one for each layer, owned */

    uint64_t serial; /* its place in the history */
    uint64_t
        edition; /* tells it from one that it replaced there, with other tokens or attachments */
    int64_t position; /* the least of its layers' */
    int32_t unfilled; /* the layers that have yet to reach a declared one */

    int32_t references;
    bool listed;    /* it can be found; that is one of the references */
    bool whole;     /* false only for what a clean stop or an import left; no rewind goes there */
    bool inherited; /* from another sequence or a prefix */
    bool indexed;
    bool held; /* it has room reserved, and is not evicted */
    bool saving;
    enum file_role saved; /* FILE_SAVE or FILE_AUTO if it is; else 0 */
};

TAILQ_HEAD(checkpoint_list, checkpoint);

/* Unlisted, with one reference and the next serial. It retains the snapshot, and `tokens` if any.
 */
struct checkpoint *checkpoint_create(struct cache *cache, struct snapshot *snapshot,
                                     struct prompt *tokens, struct error *error);
void checkpoint_release(struct cache *cache, struct checkpoint *checkpoint); /* takes NULL too */

/* Puts it in its place in a history; or, with NULL, among the orphans. */
void checkpoint_list(struct cache *cache, struct checkpoint *checkpoint, struct sequence *owner);

/* Lets look-ups find a listed one by its tokens, if it has any and no better one has them. */
void checkpoint_index(struct cache *cache, struct checkpoint *checkpoint);

/* Appends a checkpoint of the same snapshot to another history. Returns it, or NULL. */
struct checkpoint *checkpoint_inherit(struct cache *cache, const struct checkpoint *checkpoint,
                                      struct sequence *heir, struct error *error);

/* Unlists it for good. */
void checkpoint_drop(struct cache *cache, struct checkpoint *checkpoint);

/* Takes it out of its history. It is dropped unless look-ups find it. */
void checkpoint_disown(struct cache *cache, struct checkpoint *checkpoint);

/* The same for all that follow `last`, which is NULL to leave none. */
void checkpoint_disown_after(struct cache *cache, struct sequence *sequence,
                             const struct checkpoint *last);

void checkpoint_drop_all_of(struct cache *cache, struct snapshot *snapshot);

void checkpoint_set_held(struct cache *cache, struct checkpoint *checkpoint, bool held);

/* Only the latest that was asked for is held, so this lets go of any before it. */
void checkpoint_release_holds(struct cache *cache, struct checkpoint *latest);

/* Notes that the record is now its file, under the role that is wanted; or, for NULL, none is. */
void checkpoint_set_file(struct cache *cache, struct checkpoint *checkpoint,
                         struct disk_file *disk_file);

/* Disowns the saves beyond those to be kept, and what is not whole and has been superseded. */
void checkpoint_trim_saves(struct cache *cache, struct sequence *sequence);

/* The latest whole one at or before a position; and exactly at it. Either may be NULL. */
struct checkpoint *checkpoint_before(const struct sequence *sequence, int64_t position);
struct checkpoint *checkpoint_at(const struct sequence *sequence, int64_t position);

struct checkpoint *checkpoint_latest_save(const struct sequence *sequence);

#endif
