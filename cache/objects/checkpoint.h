/*
 * A checkpoint names a snapshot as a point in one sequence's history. A branch has checkpoints of
 * its own for the snapshots that it shares. One with token ids is a prefix, which look-ups find.
 *
 * A prefix that leaves its history, by a rewind or behind later saves, is retired: it still belongs
 * to its sequence, and goes with it. Only a shared prefix outlives the sequence, as an orphan.
 *
 * A history is in the order in which its checkpoints were made, which is also that of their
 * positions unless a state was set. A checkpoint stays while it is held or saved, and may otherwise
 * be evicted at any time. Only checkpoint_create() can fail, for lack of memory. Loop thread only.
 */
#ifndef CACHE_OBJECTS_CHECKPOINT_H
#define CACHE_OBJECTS_CHECKPOINT_H

#include "cache/objects/sequence.h"

enum {
    CHECKPOINT_MOST = 128,        /* of one sequence, besides its saves; the cheapest give way */
    CHECKPOINT_MOST_DECLARED = 64 /* likewise of those that lie ahead of it */
};

enum checkpoint_kind {
    CHECKPOINT_ASKED,     /* by a caller; it stays when an automatic save of it is given up */
    CHECKPOINT_AUTOMATIC, /* exists only as an automatic save, which callers can go back to */
    CHECKPOINT_HIDDEN     /* serves only a restart, so it never masks what a caller stored */
};

struct checkpoint {
    TAILQ_ENTRY(checkpoint) link; /* in a history, among declared or retired ones, or the orphans */
    LIST_ENTRY(checkpoint) snapshot_link;
    TAILQ_ENTRY(checkpoint) unwritten_link;
    struct prefix_entry prefix;
    struct checkpoint *next_twin; /* a ring of those with the same tokens; NULL if not indexed */
    struct checkpoint *previous_twin;
    struct sequence *owner; /* whose history it is in; or NULL */
    struct sequence *home;  /* the owner, or the sequence that it was retired from; or NULL */
    struct snapshot *snapshot;
    struct prompt *tokens;      /* may be NULL */
    struct disk_file *file;     /* the file that brings it back after a restart; or NULL */
    struct state_draft *drafts; /* NULL, or one for each layer, owned */

    uint64_t serial;  /* its place in the history */
    uint64_t edition; /* differs from that of one which it replaced, with other cargo */
    int64_t position; /* the least of its layers' */
    int32_t unfilled; /* of a declared one: the layers that have yet to reach it */

    int32_t references;
    enum checkpoint_kind kind;
    bool listed;    /* in a history or among the orphans; that is one of the references */
    bool whole;     /* every layer is at one position, with no draft; a rewind needs that */
    bool shared;    /* it may outlive its sequence */
    bool inherited; /* from another sequence or a prefix */
    bool held;      /* it has room promised, and is not evicted */
    bool saving;
    bool unwritten;       /* it is on the cache's list of that name */
    enum file_role saved; /* FILE_SAVE or FILE_AUTO if it is a save; else 0 */
};

/* In a history. Either may be NULL. */
#define CHECKPOINT_PREVIOUS(checkpoint) TAILQ_PREV(checkpoint, checkpoint_list, link)
#define CHECKPOINT_LATEST(sequence) TAILQ_LAST(&(sequence)->checkpoints, checkpoint_list)

/* Whether callers see it, and can name it by its position. */
static inline bool checkpoint_is_visible(const struct checkpoint *checkpoint)
{
    return checkpoint->whole && checkpoint->kind != CHECKPOINT_HIDDEN;
}

static inline bool checkpoint_is_indexed(const struct checkpoint *checkpoint)
{
    return checkpoint->next_twin != NULL;
}

/* Unlisted, with one reference and the next serial. It retains the snapshot and any tokens. */
struct checkpoint *checkpoint_create(struct cache *cache, struct snapshot *snapshot,
                                     struct prompt *tokens, struct error *error);
void checkpoint_release(struct cache *cache, struct checkpoint *checkpoint); /* takes NULL too */

/* prompt_share() with the latest tokens that the sequence has stored. Either may be NULL. */
struct prompt *checkpoint_share_tokens(const struct sequence *sequence, struct prompt *tokens);

/* The same for a new orphan, with the orphan that it goes on from. */
struct prompt *checkpoint_share_orphan_tokens(const struct cache *cache, const struct model *model,
                                              struct prompt *tokens);

/* Puts it in its place in a history; or, with NULL, among the orphans. */
void checkpoint_list(struct cache *cache, struct checkpoint *checkpoint, struct sequence *owner);

/* Makes a listed one CHECKPOINT_ASKED. */
void checkpoint_reveal(struct cache *cache, struct checkpoint *checkpoint);

/* Lets look-ups find a listed one by its tokens, if it has any. Of twins, they find the best. */
void checkpoint_index(struct cache *cache, struct checkpoint *checkpoint);
void checkpoint_unindex(struct cache *cache, struct checkpoint *checkpoint);

/* The one whose tokens are the longest start of `prompt`; or NULL. */
struct checkpoint *checkpoint_match(const struct cache *cache, const struct model *model,
                                    const struct prompt *prompt);

/* The same, with at most `most` tokens. Unless `paging` is NULL, only one that has it counts. */
struct checkpoint *checkpoint_match_paged(const struct cache *cache, const struct model *model,
                                          const struct prompt *prompt, size_t most,
                                          const struct paging *paging);

/* The orphan with just these tokens and this paging; or NULL. */
struct checkpoint *checkpoint_find_orphan(const struct cache *cache, const struct model *model,
                                          const struct prompt *tokens, const struct paging *paging);

/* Puts an orphan in line for its file, or takes it out. */
void checkpoint_set_unwritten(struct cache *cache, struct checkpoint *checkpoint, bool unwritten);

/* Of an indexed one and its twins, one that is shared, if possible an orphan; or NULL. */
struct checkpoint *checkpoint_shared_twin(struct checkpoint *first);

/* Unlists it for good. Its full file lives on as scratch, for as long as the snapshot does. */
void checkpoint_drop(struct cache *cache, struct checkpoint *checkpoint);
void checkpoint_drop_all_of(struct cache *cache, struct snapshot *snapshot);

/* Takes it out of its history. It is dropped, unless it still serves look-ups. */
void checkpoint_disown(struct cache *cache, struct checkpoint *checkpoint);

void checkpoint_set_held(struct cache *cache, struct checkpoint *checkpoint, bool held);

/* Moves the sequence's one hold here, unless a later checkpoint has it. A save needs none. */
void checkpoint_hold(struct cache *cache, struct checkpoint *checkpoint);

/* What ending the sequence's hold would give back to the ledger. */
struct room checkpoint_held_room(const struct sequence *sequence);

/* Makes `file` its file, under `role`, and lets go of the one before. `file` may be NULL. */
void checkpoint_set_file(struct cache *cache, struct checkpoint *checkpoint, struct disk_file *file,
                         enum file_role role);

/*
 * Discards a full file and its links. Their checkpoints are dropped if that was the last copy. For
 * a page, so are all the checkpoints that need it, which takes a look at every checkpoint.
 */
void checkpoint_discard_file(struct cache *cache, struct disk_file *file, enum file_role role);

/* The save that one more asked save would push out; or NULL. */
struct checkpoint *checkpoint_next_retired(const struct cache *cache,
                                           const struct sequence *sequence);

/* Gives up the saves that are superseded, or beyond those to be kept. */
void checkpoint_trim_saves(struct cache *cache, struct sequence *sequence);

/* The latest visible one at or before a position; and exactly at it. Either may be NULL. */
struct checkpoint *checkpoint_before(const struct sequence *sequence, int64_t position);
struct checkpoint *checkpoint_at(const struct sequence *sequence, int64_t position);

/* The latest whole one, and the latest save. Either may be hidden, or NULL. */
struct checkpoint *checkpoint_latest_whole(const struct sequence *sequence);
struct checkpoint *checkpoint_latest_save(const struct sequence *sequence);

#endif
