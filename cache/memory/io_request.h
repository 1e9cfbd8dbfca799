/*
 * An I/O request describes one movement of a state's bytes: between memories, or to or from a file.
 * The loop fills it in (engine/copy.h), and a thread then reads only the request and what never
 * changes. The functions here run on that thread, and fail if the device refuses a copy.
 */
#ifndef CACHE_MEMORY_IO_REQUEST_H
#define CACHE_MEMORY_IO_REQUEST_H

#include "cache/memory/rings.h"
#include "cache/objects/checkpoint.h"

struct io_request {
    struct cache *cache;
    enum io_thread thread;
    int32_t worker; /* chosen as the request starts */
    bool is_part;   /* a copy that a caller's buffer is one end of; several run side by side */
    recurd_status (*work)(struct io_request *request, struct error *error);
    void (*on_complete)(struct cache_op *op); /* NULL, or runs on the loop after any outcome */

    struct snapshot *source; /* NULL, or is kept where it is until the request has completed */
    bool reads_file;         /* of the source */
    struct disk_file read; /* that file's record, as the request starts; number 0 if none is left */
    bool reads_slot; /* with no source: the first span is from the states in the sequence's slot */
    struct rings rings;
    recurd_status ahead; /* the outcome of the copy that the loop queued, if it did */

    /* Room that is backed first. The request keeps it until it has succeeded. */
    bool has_place;
    struct place place;
    struct snapshot *target; /* NULL, or then gets the place, or the file, as a copy */

    struct span spans[2];
    size_t offset; /* in the source, of the first span */

    /* For a file that is written. */
    struct disk_file *written;
    char *id;                     /* owned; may be NULL */
    struct checkpoint *described; /* NULL, or the header gets its serial, tokens and drafts */
    uint64_t base_number;         /* of a link's base; else 0 */
    bool omits_pages;             /* the file outlives them, so it has ids and attachments itself */
    bool spills;       /* it only makes room, so a full disk does not fail its operation */
    size_t file_bytes; /* set by the thread */
};

/* Whatever was queued must be awaited, even after a failure. */
recurd_status io_request_queue_copy(const struct io_request *request, struct span span,
                                    struct error *error);

/* Returns the first failure: `queued`, or its own. */
recurd_status io_request_await(const struct io_request *request, recurd_status queued,
                               struct error *error);

#endif
