/*
 * A move is the part of an errand that runs on a thread: a copy between memories, a read or a write
 * of a file, or a sweep. Each thread takes its moves in order. Its work reads only the move and
 * what never changes; all bookkeeping is done on the loop, before it starts and once it lands.
 * The loop also queues a restore's copy from host memory, which the thread then only awaits.
 */
#ifndef CACHE_ENGINE_IO_REQUEST_H
#define CACHE_ENGINE_IO_REQUEST_H

#include "cache/cache.h"

struct errand;

struct span {
    void *to;
    const void *from; /* NULL for zeros */
    size_t bytes;
};

/* The original and the copy, each of them NULL unless it lies on the device with rings. */
struct move_rings {
    const struct model *model;
    const char *from;
    char *to;
};

struct move {
    enum io_thread thread;
    recurd_status (*work)(struct errand *errand, struct error *error);
    void (*land)(struct errand *errand); /* NULL, or runs after any outcome */

    struct image *source; /* NULL, or is kept where it is until the move has landed */
    bool reads_file;      /* of the source; `record` is chosen when the move's time comes */
    struct record *record;
    bool reads_slot; /* with no source: the first span is from the states in the sequence's slot */
    struct move_rings rings; /* filled in as the move starts */

    /* Room that is backed first. The move keeps it until it has succeeded. */
    bool has_place;
    struct place place;
    struct image *target; /* NULL, or then gets the place, or the file, as a copy */

    struct span spans[2];
    size_t offset; /* in the source, of the first span */

    /* For a file that is written. */
    struct record *written;
    char *id; /* owned; may be NULL */
    struct checkpoint *described;
    const struct state_draft *drafts;
    size_t file_bytes;
};

/* Returns RECURD_OK. */
recurd_status move_start(struct errand *errand, struct move move);

/* Copies the spans. The thread and the work are filled in. */
recurd_status move_copy(struct errand *errand, struct move move);

/*
 * Copies the first span, whose `from` is filled in, from the source's fastest tier. If a file turns
 * out to be damaged, it is set aside, and the move lands with RECURD_DAMAGED; but the errand goes
 * on.
 */
recurd_status move_fetch(struct errand *errand, struct move move);

static inline bool move_any_running(const struct cache *cache)
{
    return !STAILQ_EMPTY(&cache->moves[IO_THREAD_MEMORY]) ||
           !STAILQ_EMPTY(&cache->moves[IO_THREAD_DISK]);
}

/* For the work. Whatever was queued must be awaited, even after a failure. */
recurd_status move_queue_copy(const struct errand *errand, struct span span, struct error *error);

/* Returns the first failure: `queued`, or its own. */
recurd_status move_await(const struct errand *errand, recurd_status queued, struct error *error);

#endif
