/*
 * A store that simulated machines share. It keeps one state and one owner for each id, as the real
 * one does, and each page for as long as a state lists it. A call may fail before it has done
 * anything, or after it has done everything.
 */
#ifndef TESTS_SIM_BUCKET_H
#define TESTS_SIM_BUCKET_H

#include "tests/sim/drive.h"

enum {
    BUCKET_PAGES = 256,
    BUCKET_IDS = 8 /* which are "/0" to "/7" */
};

struct bucket {
    struct rng *rng;
    int32_t read_odds; /* one call in so many fails; 0 is never */
    int32_t write_odds;
    struct bucket_object {
        const struct store *owner; /* NULL if there is no such sequence */
        char *data;
        size_t bytes;
    } objects[BUCKET_IDS];
    struct bucket_page {
        char name[IO_PAGE_NAME_BYTES];
        uint32_t users; /* a bit for each id; 0 if this is unused */
        char *data;
        size_t bytes;
    } pages[BUCKET_PAGES];
    int64_t pages_fetched;
};

/* One state directory's way to the bucket. It outlasts restarts, as the real one's notes do. */
struct store {
    struct bucket *bucket;
    struct drive *drive;
    uint64_t notes[BUCKET_IDS]; /* the inode that was last exchanged; or 0 */
};

struct store_io bucket_serve(struct store *store);
void bucket_destroy(struct bucket *bucket);

#endif
