/*
 * Reads and writes the state directory's files, on the disk's thread; pages are also read on
 * threads of their own. A state passes through the thread's two pieces of pinned memory: while the
 * disk works on one, the other is copied and checksummed.
 *
 * A file whose contents are wrong is RECURD_DAMAGED. A full disk is RECURD_FULL, and any other
 * failure of the disk is RECURD_STORAGE.
 */
#ifndef CACHE_DISK_DISK_H
#define CACHE_DISK_DISK_H

#include "cache/memory/io_request.h"

/* The daemon's own keys in a state file's metadata. */
#define NOTE_TENANT "tenant"
#define NOTE_SERIAL "serial"
#define NOTE_EDITION "edition"
#define NOTE_SHARED "shared"

struct disk_reader {
    const struct cache *cache;
    struct file_name name;
    size_t bytes;
    void *context; /* the thread's, for cache_io's functions on files */
    char *staging; /* its two pieces */
    size_t piece_bytes;
};

/* A file that is not there is RECURD_DAMAGED. After a failure there is nothing to close. */
recurd_status disk_open(const struct cache *cache, struct file_name name, struct disk_reader *file,
                        struct error *error);
void disk_close(const struct disk_reader *file);

/* Any range of the file, into memory for the caller to free(). */
recurd_status disk_read(const struct disk_reader *file, size_t offset, size_t bytes, void **data,
                        struct error *error);

/* Checks that the file is a state as recurd stores them. The caller closes `state`. */
recurd_status disk_read_header(const struct disk_reader *file, struct state_file *state,
                               struct error *error);

/* NOTE_SERIAL, NOTE_EDITION or NOTE_SHARED; 0 if it is absent. */
uint64_t disk_note(const struct state_file *state, const char *key);

/* Checks that it holds the snapshot of this model's slot. */
recurd_status disk_check_model(const struct state_file *state, const struct model *model,
                               struct error *error);

/* The work of an I/O request: copies its first span from its file, checking all that it reads. */
recurd_status disk_read_snapshot(struct io_request *request, struct error *error);

/*
 * The work of an I/O request: writes its file from its two spans, which are the target's bytes, and
 * sets its `file_bytes`. The file is synced if its record says so.
 */
recurd_status disk_write_snapshot(struct io_request *request, struct error *error);

/* Then gives a page's file its name. Nothing that can fail may follow. */
recurd_status disk_name_page(const struct io_request *request, struct error *error);

/* Writes a whole file from pieces in host memory, of which only `from` and `bytes` are read. */
recurd_status disk_write(const struct cache *cache, struct file_name name, const struct span *spans,
                         size_t count, struct error *error);

#endif
