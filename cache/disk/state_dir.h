/*
 * The files in the state directory. Each is written once, as scratch, and from then on only its
 * name changes, which says what the file is for. The loop notes what a name should become, and a
 * sweep on the disk's thread makes it so.
 */
#ifndef CACHE_DISK_STATE_DIR_H
#define CACHE_DISK_STATE_DIR_H

#include "cache/io.h"
#include "cache/objects/snapshot.h"

struct errand;

enum record_role {
    RECORD_SCRATCH, /* a spill, or a file being written; it means nothing after a restart */
    RECORD_PREFIX,  /* a checkpoint of no sequence, kept for look-ups */
    RECORD_KEPT,    /* a checkpoint that a clean stop wrote, and that may be evicted */
    RECORD_AUTO,    /* an automatic save, or a sequence as a clean stop left it */
    RECORD_SAVE,
    RECORD_MODEL,
    RECORD_DAMAGED, /* set aside, and then forgotten */
    RECORD_GONE
};

struct record {
    uint64_t number;
    size_t bytes;            /* rounded up to IO_ALIGNMENT */
    enum record_role role;   /* what its name says now */
    enum record_role wanted; /* what it should say */
    bool synced;
    bool doubtful; /* a sync of it has failed */

    /* Its header describes this checkpoint, so renaming it is enough to save that. */
    uint64_t serial;
    uint64_t edition;

    struct image *image; /* NULL for a model, and once it is discarded */
    struct checkpoint *checkpoint;
    LIST_ENTRY(record) image_link;

    bool listed; /* as stale, or in the sweep that runs */
    STAILQ_ENTRY(record) stale_link;
    enum record_role swept_to; /* these two belong to that sweep */
    enum record_role reached;
};

STAILQ_HEAD(record_list, record);

struct folder {
    bool present;
    size_t budget_bytes;
    size_t used_bytes;
    size_t saved_bytes;  /* of those, what may not be evicted */
    size_t saving_bytes; /* what saves under way will add to that */
    int64_t file_count;
    uint64_t latest_number;

    struct record_list stale;
    struct record_list sweeping;
    bool in_sweep;
    bool syncs;    /* that sweep does */
    bool paying;   /* and what was owed rests on it */
    bool unsynced; /* a name has changed since the folder was last synced */
    bool owed;     /* an abandoned history must be gone for good before any file is saved */
};

struct record_name {
    char text[IO_NAME_BYTES];
};

struct record_name folder_name(uint64_t number, enum record_role role);

/* Returns false for any name that folder_name() does not give. */
bool folder_read_name(const char *name, uint64_t *number, enum record_role *role);

/* Counts a file's room. `number` is 0 for a new one. NULL if there is no memory. */
struct record *folder_add(struct folder *folder, uint64_t number, enum record_role role,
                          size_t bytes, struct error *error);
void folder_resize(struct folder *folder, struct record *record, size_t bytes);
void folder_attach(struct record *record, struct image *image);

void folder_rename(struct folder *folder, struct record *record, enum record_role role);

/* As RECORD_GONE or RECORD_DAMAGED. No checkpoint or model may still point to it. */
void folder_discard(struct folder *folder, struct record *record, enum record_role role);

/* Frees what waits for a sweep, and leaves the files as they are. */
void folder_destroy(struct folder *folder);

/*
 * Steps of an errand. Once the errand goes on, each name is as it was wanted. After a durable
 * sweep, it also stays so through a power cut.
 */
recurd_status folder_sweep(struct errand *errand);
recurd_status folder_sweep_durably(struct errand *errand);

/* A durable sweep if one is owed. */
recurd_status folder_pay_debt(struct errand *errand);

/* RECURD_FULL or RECURD_STORAGE, for an errno value that is not 0. */
recurd_status folder_failure(int failure, const char *verb, const char *name, struct error *error);

#endif
