/*
 * The real cache, on a machine that is not: its clock is told the time, its threads run when they
 * are stepped, its copies happen when they are awaited, and its disk is a drive.
 */
#ifndef TESTS_SIM_MACHINE_H
#define TESTS_SIM_MACHINE_H

#include "cache/engine/cache_op.h"
#include "tests/sim/drive.h"

enum {
    MACHINE_MAX_COPIES = 64
};

/* A fold has its block as `to`, and its ring as `from`. */
struct machine_copy {
    struct span span;
    bool folds;
};

struct machine_thread {
    io_work_fn *work; /* NULL once it has run */
    io_work_fn *done; /* NULL while idle */
    void *argument;
    struct machine_copy copies[MACHINE_MAX_COPIES];
    size_t copy_count;
};

struct machine {
    struct drive drive; /* first, since the table has one context for both */
    struct rng rng;
    struct device *device;
    struct cache_config config;
    size_t pool_bytes;     /* 0, or less than a device would give the pool */
    struct store_io store; /* all zero for none */
    bool hashes_collide;   /* in the tables of prefixes and of pages */
    int64_t now_ms;
    char warning[2 * ERROR_MESSAGE_BYTES]; /* the latest */
    struct machine_thread threads[IO_WORKERS];

    bool running;
    struct cache cache;
};

/* The caller sets `config`, and any faults, before it boots. */
struct machine *machine_create(uint64_t seed);
void machine_destroy(struct machine *machine);

/* Makes the cache, and recovers. After a failure it is not running. */
recurd_status machine_boot(struct machine *machine, struct error *error);

/* Ends the cache where it stands, as a kill does. No operation's `done` is called. */
void machine_kill(struct machine *machine);

/* Lets one thread work, or land. Returns false if all are idle. */
bool machine_step(struct machine *machine);

#endif
