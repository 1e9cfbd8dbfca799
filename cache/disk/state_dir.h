/*
 * The files in the state directory. Each is written once, as scratch, and from then on only its
 * name changes, which says what the file is for. The loop notes what a name should become, and a
 * sweep on the disk's thread makes it so.
 */
#ifndef CACHE_DISK_STATE_DIR_H
#define CACHE_DISK_STATE_DIR_H

#include "cache/io.h"
#include "cache/objects/snapshot.h"

struct cache_op;

enum file_role {
    FILE_SCRATCH, /* a spill, or a file being written; it means nothing after a restart */
    FILE_PREFIX,  /* a checkpoint of no sequence, kept for look-ups */
    FILE_KEPT,    /* a checkpoint that a clean stop wrote, and that may be evicted */
    FILE_AUTO,    /* an automatic save, or a sequence as a clean stop left it */
    FILE_SAVE,
    FILE_MODEL,
    FILE_DAMAGED, /* set aside, and then forgotten */
    FILE_GONE
};

struct disk_file {
    uint64_t number;
    size_t bytes;          /* rounded up to IO_ALIGNMENT */
    enum file_role role;   /* what its name says now */
    enum file_role wanted; /* what it should say */
    bool synced;
    bool doubtful; /* a sync of it has failed */

    /* Its header describes this checkpoint, so renaming it is enough to save that. */
    uint64_t serial;
    uint64_t edition;

    struct snapshot *snapshot; /* NULL for a model, and once it is discarded */
    struct checkpoint *checkpoint;
    LIST_ENTRY(disk_file) snapshot_link;

    bool listed; /* as stale, or in the sweep that runs */
    STAILQ_ENTRY(disk_file) stale_link;
    enum file_role swept_to; /* these two belong to that sweep */
    enum file_role reached;
};

STAILQ_HEAD(disk_file_list, disk_file);

struct state_dir {
    bool present;
    size_t budget_bytes;
    size_t used_bytes;
    size_t saved_bytes;  /* of those, what may not be evicted */
    size_t saving_bytes; /* what saves under way will add to that */
    int64_t file_count;
    uint64_t latest_number;

    struct disk_file_list stale;
    struct disk_file_list sweeping;
    bool in_sweep;
    bool syncs;           /* that sweep does */
    bool syncing_deletes; /* and what was owed rests on it */
    bool unsynced;        /* a name has changed since the state directory was last synced */
    bool pending_deletes; /* an abandoned history must be gone for good before any file is saved */
};

struct file_name {
    char text[IO_NAME_BYTES];
};

struct file_name state_dir_file_name(uint64_t number, enum file_role role);

/* Returns false for any name that state_dir_file_name() does not give. */
bool state_dir_read_name(const char *name, uint64_t *number, enum file_role *role);

/* Counts a file's room. `number` is 0 for a new one. NULL if there is no memory. */
struct disk_file *state_dir_add(struct state_dir *state_dir, uint64_t number, enum file_role role,
                                size_t bytes, struct error *error);
void state_dir_resize(struct state_dir *state_dir, struct disk_file *disk_file, size_t bytes);
void state_dir_attach(struct disk_file *disk_file, struct snapshot *snapshot);

void state_dir_rename(struct state_dir *state_dir, struct disk_file *disk_file,
                      enum file_role role);

/* As FILE_GONE or FILE_DAMAGED. No checkpoint or model may still point to it. */
void state_dir_discard(struct state_dir *state_dir, struct disk_file *disk_file,
                       enum file_role role);

/* Frees what waits for a sweep, and leaves the files as they are. */
void state_dir_destroy(struct state_dir *state_dir);

/*
 * Steps of an operation. Once the operation goes on, each name is as it was wanted. After a durable
 * sweep, it also stays so through a power cut.
 */
recurd_status state_dir_sweep(struct cache_op *op);
recurd_status state_dir_sweep_durably(struct cache_op *op);

/* A durable sweep if one is owed. */
recurd_status state_dir_sync_pending_deletes(struct cache_op *op);

/* RECURD_FULL or RECURD_STORAGE, for an errno value that is not 0. */
recurd_status state_dir_failure(int failure, const char *verb, const char *name,
                                struct error *error);

#endif
