/*
 * The data that all of the cache's modules share. Only the loop's thread changes it, so there are
 * no locks. Code outside cache/ may read these fields, and never writes them.
 *
 * Each layer calls only those before it: memory/ and objects/, disk/, engine/, ops/, remote/, and
 * last maintenance.c. A lower layer that needs something done puts the object on a list here, which
 * maintenance polls.
 */
#ifndef CACHE_OBJECTS_CORE_H
#define CACHE_OBJECTS_CORE_H

#include "cache/io.h"
#include "cache/memory/host.h"
#include "cache/memory/pool.h"
#include "cache/objects/prefix.h"
#include "cache/objects/receipt.h"
#include "cache/objects/state_dir.h"

struct cache_config {
    size_t pool_bytes;
    int32_t max_slots;
    size_t host_bytes;
    bool lends_host;       /* callers may read the host tier themselves; see ops/loans.c */
    size_t overflow_bytes; /* of ordinary memory, for promised states that no gap in a tier holds */
    size_t token_bytes;    /* beyond this, checkpoints are evicted for their token ids */
    size_t paged_bytes; /* attachments of this average size or more become pages; 0 means none do */
    size_t fold_bytes;  /* of each thread's folding room on the device; 0 means no rings */

    bool has_state_dir;
    size_t disk_bytes;  /* the budget, or 0 if it is the next */
    double disk_share;  /* of the free space, with the directory's own files counted as free */
    size_t piece_bytes; /* of one read or write; a multiple of IO_ALIGNMENT */
    size_t part_bytes;  /* of one copy from memory to a caller's buffer */
    int64_t keep_saves;
    bool auto_save; /* within seconds of coming to rest, and every minute while busy */

    /* 0 means never. */
    int64_t save_tokens;
    int64_t save_interval_ms;
    int64_t delete_after_ms;
    int64_t store_after_ms;
    int64_t store_check_ms; /* after this, an open goes on without the store's answer */

    int64_t store_timeout_ms;
    int64_t store_sweep_ms;
    bool store_drains;
};

struct cache_counters {
    int64_t saves;
    int64_t failed_saves;
    int64_t spills;   /* copies made in a lower tier, for room */
    int64_t restores; /* copies from the host or the disk to the device */
    int64_t evictions;
    int64_t expirations;
    int64_t damaged_files;
    int64_t prefix_hits;
    int64_t prefix_misses;
    int64_t prefix_tokens;
    int64_t written_bytes;
    int64_t read_bytes;
    int64_t puts;
    int64_t put_bytes;
    int64_t fetched_bytes;

    int64_t store_saves;
    int64_t store_failed_saves;
    int64_t store_conflicts;
    int64_t store_takeovers;
    int64_t store_overtaken;
    int64_t store_prefix_hits;
    int64_t store_publications;
    int64_t store_failed_publications;
    int64_t store_swept;
};

/* What some states need. The first four fields measure the same states, which may lie anywhere. */
struct room {
    size_t bytes;        /* in host memory */
    size_t device_bytes; /* on the device, with their rings */
    size_t file_bytes;   /* as files, with their headers */
    int64_t slots;
    size_t disk_bytes; /* other states, which only the disk can hold: saves, and the very large */
};

/* ledger.h keeps this. */
struct ledger {
    struct room promised; /* to live sequences, kept snapshots and operations under way */
    struct room fixed;    /* what must stay on the device: pins, leases and declared checkpoints */
    size_t reserved_disk_bytes; /* freed for files that operations are about to write */
    size_t disk_budget_bytes;
    size_t disk_capacity_bytes; /* the file system's free space, plus the directory's own files */
    size_t overflow_bytes;
    size_t draft_bytes;
    size_t token_bytes;
    size_t offered_token_bytes; /* under the same limit, but apart, so that offers evict nothing */
};

/* The lists that eviction picks from. snapshot_reconsider() decides which a snapshot is on. */
enum snapshot_list {
    SNAPSHOTS_ON_DEVICE, /* this and the next begin with the least recently used */
    SNAPSHOTS_ON_HOST,
    SNAPSHOTS_REDUNDANT,      /* has a copy in memory, and another below it */
    SNAPSHOTS_EVICTABLE,      /* only checkpoints that were promised nothing refer to it */
    SNAPSHOTS_SPARE_FILE,     /* is in memory, and has a file that is no save */
    SNAPSHOTS_EVICTABLE_FILE, /* is evictable, and needs the disk or was meant for it */
    SNAPSHOTS_AUTO_SAVED,     /* only automatic saves, or a later run, need its file */
    SNAPSHOT_LISTS
};

TAILQ_HEAD(sequence_list, sequence);
TAILQ_HEAD(checkpoint_list, checkpoint);
TAILQ_HEAD(cache_op_list, cache_op);

/* The operations that wait for one kind of thread. */
struct thread_queue {
    struct cache_op_list waiting;
    int32_t running;
    uint32_t busy; /* a bit for each of its threads */
};

/* The state of cache/remote. */
struct remote {
    struct cache_op_list ops; /* apart from the others, so that steps never pay for a slow store */
    int32_t op_count;
    bool has_news; /* one of them may be able to go on */
    struct table locks;

    bool reads_fail; /* the latest read failed, or is overdue */
    bool writes_fail;
    int64_t chore_at_ms; /* when the next probe or sweep may start; one runs at a time */
    int64_t sweep_at_ms;

    struct sequence_list owed; /* their latest save has yet to be uploaded */
    int32_t background_ops;
    int32_t unasked_publications;
    int32_t publishing; /* of those, how many have left the queue */
    int64_t retry_at_ms;
    bool draining;
    int64_t progress_ms; /* when the drain began, or last finished an upload */
    struct error last_failure;
};

struct cache {
    struct cache_config config;
    struct cache_io io;
    struct device *device;
    struct pool pool;
    char *folding_rooms; /* on the device; see rings.h */
    struct host host;
    int32_t pinning_blocks; /* of the host tier, ahead of their use */
    uint64_t host_drops;    /* counts the copies that have left it */
    struct host staging;    /* two pieces for each thread that reads or writes files */
    struct state_dir state_dir;
    struct ledger ledger;
    struct receipt_book receipts;

    LIST_HEAD(, model) models;
    int64_t model_count;
    uint64_t definitions;

    struct table sequences;
    uint64_t hash_seed;
    struct sequence **by_number;
    int32_t *free_numbers;
    int32_t number_count;
    int32_t free_number_count;
    int64_t sequence_count;
    LIST_HEAD(, sequence) leased;
    int64_t lease_count;
    struct sequence_list temporaries;

    /* Each begins with the sequence that was used least recently. */
    struct sequence_list by_use;
    struct sequence_list residents;       /* that may leave the device */
    struct sequence_list fixed_residents; /* pinned or leased */
    struct sequence_list clean_residents; /* that entered their slot equal to a checkpoint */
    struct sequence_list displaced;       /* pinned, but out of their slots for a moment */
    int64_t declared_on_device;           /* checkpoints that wait there to be filled */
    int64_t resident_count;
    size_t resident_bytes;
    uint64_t uses;
    int64_t now_ms; /* as of the latest pump or tick */

    TAILQ_HEAD(, snapshot) snapshots[SNAPSHOT_LISTS];
    struct prefixes prefixes;
    struct table pages; /* by name */
    int64_t page_count;
    size_t page_bytes;
    uint64_t tallies;                 /* counts the times that eviction has added up pages */
    struct checkpoint_list orphans;   /* prefixes that belong to no sequence */
    struct checkpoint_list unwritten; /* those of them that wait for their file, oldest first */
    int32_t writing_orphans;
    int64_t hold_count;
    int64_t checkpoint_count;
    uint64_t summaries; /* counts calls of cache_summary() */
    uint64_t latest_serial;

    struct cache_op_list ops; /* oldest first */
    struct thread_queue queues[IO_THREAD_COUNT];
    bool crowded;  /* in this pump, an older operation already waits for room in memory */
    bool starved;  /* and it can do nothing but wait for the threads */
    bool yielding; /* a busy sequence has been asked for its slot */
    bool stopping;

    /* A changed sequence passes through these lists on its way to an automatic save. */
    struct sequence_list unsaved;  /* by the time of the first change */
    struct sequence_list due;      /* to be saved as soon as it is whole */
    struct sequence_list ripe;     /* due, and was whole when its latest work ended */
    struct sequence_list overdue;  /* to be saved now, whole or not */
    struct sequence_list saving;   /* the save waits for its turn */
    struct sequence_list by_write; /* all of those, by the time of the latest change */
    int32_t automatic_saves;       /* under way */
    bool tidying;
    int64_t tidy_from_ms;
    int64_t warn_from_ms;
    int64_t measure_at_ms;
    int64_t expiry_cursor; /* among the shared prefixes */

    struct remote remote;
    struct cache_counters counters;
};

/* The workers that may fold rings are the memory's and, with a state directory, the disk's. */
static inline size_t cache_folding_workers(const struct cache_config *config)
{
    return config->has_state_dir ? 2 : 1;
}

/* Reader 0 is the disk's own thread. The others work side by side, and are faster with less each.
 */
size_t cache_piece_bytes(const struct cache_config *config, size_t reader);

/* Where a reader's two pieces lie in the staging memory. */
size_t cache_staging_offset(const struct cache_config *config, size_t reader);

/* 64 random bits, never all zero. */
recurd_status cache_draw_bits(uint64_t *bits, struct error *error);

/* Orders checkpoints, also across restarts and machines: it follows the date where it can. */
uint64_t cache_next_serial(struct cache *cache);

void cache_warn(struct cache *cache, const char *format, ...) __attribute__((format(printf, 2, 3)));

#endif
