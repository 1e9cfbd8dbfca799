/*
 * The files of the one backup that is being sent. They are hard links in the state directory's
 * folder backup/, so they stay as they were while the daemon renames and removes its own. Each is
 * removed once it has been read, and the rest when the caller has been silent for a minute, when
 * another backup begins, or when the daemon stops or starts. Failures are RECURD_STORAGE.
 */
#ifndef SERVER_IO_BACKUP_H
#define SERVER_IO_BACKUP_H

#include "protocol/base/error.h"

#include <dirent.h>
#include <stdbool.h>
#include <uv.h>

struct backup {
    /* For the loop's thread. */
    int64_t number; /* of the latest backup */
    bool is_busy;   /* another thread has the rest */
    uv_timer_t expiry;
    uv_work_t cleaning;

    int state_dir;           /* borrowed; -1 if there is none */
    DIR *links;              /* NULL while there is no backup */
    int file;                /* being read, or -1 */
    char name[NAME_MAX + 1]; /* of that file; empty once all have been read */
    int64_t offset;
};

void backup_init(struct backup *backup, uv_loop_t *loop, int state_dir);
void backup_close(struct backup *backup); /* takes one that is all zero too */

/* On the loop: gives the backup to another thread, or fails with RECURD_BUSY; and takes it back. */
recurd_status backup_claim(struct backup *backup, struct error *error);
void backup_release(struct backup *backup);

/* Blocks. Links the files that outlast a restart, in place of any earlier ones. */
recurd_status backup_link(struct backup *backup, struct error *error);

/* Reads on, up to `*bytes`. The piece is of the file `name`, and ends at `offset`. */
recurd_status backup_read(struct backup *backup, void *buffer, size_t *bytes, struct error *error);

#endif
