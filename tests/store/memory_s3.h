/*
 * The functions of cache/remote/s3/s3.h on one bucket in memory, in place of the real client. Its
 * users are actors: threads of which only one runs at a time. Before each request, and each key of
 * a listing, a seeded generator picks who goes on. A request may fail before or after it has had
 * its effect, and a conditional one may then meet its own first try as a conflict.
 */
#ifndef TESTS_STORE_MEMORY_S3_H
#define TESTS_STORE_MEMORY_S3_H

#include "cache/remote/s3/s3.h"
#include "tests/sim/rng.h"

enum {
    MEMORY_S3_OBJECTS = 4096,
    MEMORY_S3_ACTORS = 4
};

struct memory_object {
    char key[S3_KEY_BYTES];
    char *data; /* with a NUL after it */
    size_t bytes;
    int64_t version;
    int64_t written_s;
};

struct memory_s3 {
    struct rng rng;
    int32_t failure_odds; /* one request in so many fails; 0 is never */
    int64_t fails_from;   /* every request fails once so many have been made; 0 is never */
    int64_t now_s;
    int64_t requests;
    int64_t uploads;       /* of files */
    void (*changed)(void); /* NULL, or runs after each change */
    size_t count;
    struct memory_object objects[MEMORY_S3_OBJECTS]; /* by key */
};

extern struct memory_s3 memory_s3;

/* Empties the bucket, and clears all that is above. */
void memory_s3_reset(uint64_t seed);

/* NULL if there is none. */
const struct memory_object *memory_s3_find(const char *key);

/* Runs `act` for each actor, side by side, until all have returned. */
void memory_s3_run(void (*act)(int32_t actor), int32_t count);

#endif
