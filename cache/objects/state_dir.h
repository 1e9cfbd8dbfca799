/*
 * The records of the files in the state directory. A file is written once, as scratch. From then on
 * only its name changes, and the name says what the file is for. The loop notes here what a name
 * should become, and engine/sweep.h later makes it so. Nothing here touches the disk.
 *
 * A full file holds a snapshot. A link holds only a checkpoint's own id, tokens and drafts, and
 * names the full file that has its snapshot, so that branches never write a shared state again.
 */
#ifndef CACHE_OBJECTS_STATE_DIR_H
#define CACHE_OBJECTS_STATE_DIR_H

#include "cache/io.h"

#include <sys/queue.h>

enum file_role {
    FILE_SCRATCH, /* a spill, or a file being written; the next start removes it */
    FILE_SHARED,  /* no checkpoint's own file, but the base of links */
    FILE_PREFIX,  /* a shared checkpoint of no sequence, kept for look-ups */
    FILE_RETIRED, /* the same, but it goes with the sequence that its header names */
    FILE_KEPT,    /* a checkpoint that a clean stop wrote, and that may be evicted */
    FILE_AUTO,    /* an automatic save, or a sequence as a clean stop left it */
    FILE_SAVE,    /* a save that a caller asked for */
    FILE_MODEL,
    FILE_PAGE,      /* it is synced and named as it is written, and goes with its page */
    FILE_OVERTAKEN, /* a history that lost to another daemon's */
    FILE_DAMAGED,   /* it is set aside, and then forgotten */
    FILE_GONE
};

struct disk_file {
    uint64_t number;       /* rises with time, so it also orders a sequence's saves */
    size_t bytes;          /* rounded up to IO_ALIGNMENT */
    enum file_role role;   /* what its name says now */
    enum file_role wanted; /* what its name should say */
    bool synced;
    bool doubtful; /* a sync has failed, so its bytes may be lost whatever later syncs say */

    /* The checkpoint that its header describes. Renaming the file is enough to save that one. */
    uint64_t serial;
    uint64_t edition;

    struct snapshot *snapshot;     /* of a full file, until it is discarded */
    struct checkpoint *checkpoint; /* that it brings back after a restart; or NULL */
    bool is_link;
    struct disk_file *base; /* of a link; NULL once the base is lost */
    LIST_HEAD(, disk_file) links;
    LIST_ENTRY(disk_file) siblings; /* among its snapshot's files, or its base's links */

    bool listed; /* as stale, or in the sweep that runs */
    STAILQ_ENTRY(disk_file) stale_link;
    enum file_role swept_to; /* the role that the running sweep aims at */
    enum file_role reached;  /* and the one that it got to */
};

STAILQ_HEAD(disk_file_list, disk_file);

/* What the daemon knows of a FILE_OVERTAKEN file, which it never reads again, in order to erase it.
 */
struct overtaken {
    TAILQ_ENTRY(overtaken) link;
    struct disk_file *file;
    int64_t since_ms;
    const char *tenant;
    const char *model;
    const char *id;
    const char *salt; /* "" for none */
};

struct state_dir {
    size_t used_bytes;
    size_t unwritten_bytes; /* of those, files that still wait for the disk's thread */
    size_t discarded_bytes; /* of those, files that the next sweep removes */
    size_t saved_bytes;     /* of those, saves */
    int64_t file_count;
    uint64_t latest_number;

    TAILQ_HEAD(, overtaken) overtaken; /* oldest first */

    struct disk_file_list stale; /* files whose name is not the wanted one */
    struct disk_file_list sweeping;
    bool in_sweep;
    bool syncs;           /* the running sweep ends with a sync of the directory */
    bool syncing_deletes; /* that sync will make the pending deletes durable */
    bool unsynced;        /* a name has changed since the directory was last synced */
    bool pending_deletes; /* an abandoned history must be gone for good before any file is saved */
};

struct file_name {
    char text[IO_NAME_BYTES];
};

struct file_name state_dir_file_name(uint64_t number, enum file_role role);

/* Returns false for any name that state_dir_file_name() does not give. */
bool state_dir_read_name(const char *name, uint64_t *number, enum file_role *role);

/* Counts a file's room. `number` is 0 for the next one. NULL if there is no memory. */
struct disk_file *state_dir_add(struct state_dir *state_dir, uint64_t number, enum file_role role,
                                size_t bytes, struct error *error);
void state_dir_resize(struct state_dir *state_dir, struct disk_file *file, size_t bytes);

/* Makes `link` depend on `base`, which from then on outlasts restarts too. */
void state_dir_link(struct state_dir *state_dir, struct disk_file *link, struct disk_file *base);

/*
 * Notes the name that the file should have. Where FILE_SCRATCH is asked for, the base of links
 * becomes FILE_SHARED. From FILE_DAMAGED on, the record is freed by the sweep, so no snapshot,
 * checkpoint or model may still point to it.
 */
void state_dir_rename(struct state_dir *state_dir, struct disk_file *file, enum file_role role);

/* Makes its file FILE_OVERTAKEN, and keeps a copy of the record and its strings. */
recurd_status state_dir_add_overtaken(struct state_dir *state_dir, const struct overtaken *record,
                                      struct error *error);
void state_dir_drop_overtaken(struct state_dir *state_dir, struct overtaken *record);

/* Drops those that match, and that have just this `id` unless it is NULL. Returns whether any did.
 */
bool state_dir_erase_overtaken(struct state_dir *state_dir, const struct cache_filter *filter,
                               const char *id);

/* Frees the record of a discarded file. */
void state_dir_forget(struct state_dir *state_dir, struct disk_file *file);

/* RECURD_FULL or RECURD_STORAGE for an errno value, and RECURD_OK for 0. */
recurd_status state_dir_failure(int failure, const char *verb, const char *name,
                                struct error *error);

#endif
