/*
 * A disk that promises no more than POSIX does. In a power cut, each change of a name since the
 * last sync of the folder may or may not have happened, and so may each sector that was not synced.
 * Once a sync has failed, later ones succeed without making that data safe, as on Linux.
 */
#ifndef TESTS_SIM_DRIVE_H
#define TESTS_SIM_DRIVE_H

#include "cache/io.h"
#include "tests/sim/rng.h"

enum {
    DRIVE_MAX_FILES = 1024,
    DRIVE_NAME_BYTES = 48,
    DRIVE_MAX_HANDLES = 32
};

struct inode {
    char *data;
    size_t bytes;
    uint64_t number;
    bool synced;
    bool forsaken; /* by a sync that failed */
    int32_t references;
};

struct drive_entry {
    char name[DRIVE_NAME_BYTES];
    struct inode *inode;
};

struct drive_folder {
    struct drive_entry entries[DRIVE_MAX_FILES];
    size_t count;
};

/* A creation has no `from`, and a removal no `to`. */
struct drive_change {
    char from[DRIVE_NAME_BYTES];
    struct drive_entry to;
};

/* Calls and writes count from 1; 0 is never. A write is any call that changes the disk. */
struct faults {
    int64_t failing_call;
    int64_t fatal_write;
    int32_t failure_odds; /* one call in so many fails */
    bool ignores_file_syncs;
    bool ignores_folder_syncs;
};

struct drive {
    struct rng *rng;
    size_t capacity_bytes; /* what others leave for the files; it may be less than they take */
    struct faults faults;
    int64_t calls;
    int64_t writes;
    int64_t failures;
    bool dead; /* the power has gone, and every call fails */

    struct drive_folder now;
    struct drive_folder safe;
    struct drive_change *changes;
    size_t change_count;

    uint64_t inodes;
    struct inode *handles[DRIVE_MAX_HANDLES];
    struct inode *open;
    struct {
        char *to;
        const char *from;
        size_t bytes;
    } started;
};

/* Makes a table that has only the disk's functions. Its context must point to a drive. */
void drive_serve(struct cache_io *io);
void drive_destroy(struct drive *drive);

/* Counts a call of any kind, and says whether it is to fail. */
bool drive_fails(struct drive *drive);

/* Leaves what might be found after a power cut. */
void drive_lose_power(struct drive *drive);

/* NULL if there is no such file. */
struct inode *drive_find(const struct drive *drive, const char *name);

void drive_close_handles(struct drive *drive);

/* Of all files but those set aside, each rounded up to IO_ALIGNMENT. */
size_t drive_used_bytes(const struct drive *drive);

#endif
