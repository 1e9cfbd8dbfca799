/*
 * Reads a state file that the cache did not write in this run: all of it but the state itself,
 * which is checked when it is first needed. A file that does not fit its model is RECURD_DAMAGED.
 */
#ifndef CACHE_DISK_STORED_H
#define CACHE_DISK_STORED_H

#include "cache/disk/disk.h"

struct stored {
    size_t file_bytes;
    struct state_file state;
    struct context context;
    struct prompt *tokens;      /* may be NULL, as it is if the ids lie in pages */
    struct state_draft *drafts; /* likewise */
};

/* For the disk's thread. `stored` must be closed even if this fails. */
recurd_status stored_read(const struct disk_reader *file, struct stored *stored,
                          struct error *error);

/* The same for a file that has come from the store, and still has its scratch name. */
recurd_status stored_read_scratch(const struct cache *cache, uint64_t number, struct stored *stored,
                                  struct error *error);

/* Leaves it all zero, and so may be called again. */
void stored_close(struct stored *stored);

const char *stored_tenant(const struct stored *stored);

/*
 * An unlisted checkpoint, which takes the drafts; or NULL. For a link, `base` is the snapshot that
 * it names. Otherwise that is NULL, and the checkpoint gets a new snapshot, with no copy yet.
 * RECURD_NOT_FOUND if page_find() lacks one of its pages.
 */
struct checkpoint *stored_describe(struct cache *cache, struct model *model, struct stored *stored,
                                   struct snapshot *base, struct error *error);

/* Gives that checkpoint and the file's record the serial in the header; a full file is a copy. */
void stored_attach(struct cache *cache, const struct stored *stored, struct checkpoint *checkpoint,
                   struct disk_file *disk_file);

/*
 * For a page's file, which it takes over: a reference to the page of that name; or NULL. If there
 * is such a page already, the file is discarded.
 */
struct snapshot *stored_adopt_page(struct cache *cache, struct model *model,
                                   const struct stored *stored, struct disk_file *disk_file,
                                   struct error *error);

#endif
