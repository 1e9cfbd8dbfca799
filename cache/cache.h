/*
 * The models and sequences that a daemon holds, and the tiers that they share. This is bookkeeping:
 * it runs on the loop's thread and never waits. What has to wait is an operation (ops.h), and
 * bytes move through the functions of io.h.
 */
#ifndef CACHE_CACHE_H
#define CACHE_CACHE_H

#include "cache/io.h"
#include "cache/memory/budget.h"
#include "cache/memory/host.h"
#include "cache/objects/sequence.h"
#include "kernels/advance.h"

enum {
    CACHE_MAX_MODELS = 1024,
    CACHE_KEPT_REPLY_BYTES = 64 << 20,
    CACHE_PIECE_BYTES = 4 << 20
};

/* Not yet: ask again once something has happened. It never comes with an error. */
#define CACHE_WAIT RECURD_BUSY

struct cache_config {
    size_t pool_bytes;
    int32_t max_slots;
    size_t host_bytes;
    bool has_state_dir; /* `folder.budget_bytes` is set apart, since it may depend on what is there
                         */
    size_t piece_bytes; /* of one read or write; a multiple of IO_ALIGNMENT */
    int64_t keep_saves;

    /* 0 means never. */
    int64_t save_tokens;
    int64_t save_interval_ms;
    int64_t delete_after_ms;

    /* Of each thread's folding room, beside the pool and aligned like it. 0 gives no slot rings. */
    size_t fold_bytes;
};

/* The disk's thread has no work without a folder. */
static inline size_t cache_thread_count(const struct cache_config *config)
{
    return config->has_state_dir ? IO_THREAD_COUNT : 1;
}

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
};

/* The requests that wait for one thread. The first is running. */
STAILQ_HEAD(io_request_queue, cache_op);

struct cache {
    struct cache_config config;
    struct cache_io io;
    struct device *device;
    struct pool pool;
    char *folding_rooms; /* on the device; see rings.h */
    struct host host;
    struct state_dir state_dir;
    struct host staging; /* two pieces, between the disk and the other tiers */
    struct budget budget;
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

    /* Each begins with what was used least recently. */
    struct sequence_list by_use;
    struct sequence_list residents;
    struct snapshot_list snapshots[TIER_DISK];
    struct snapshot_list evictable;
    uint64_t uses;
    int64_t now_ms; /* as of the latest pump or tick */

    struct prefixes prefixes;
    struct checkpoint_list orphans;
    int64_t checkpoint_count;
    uint64_t latest_serial;

    TAILQ_HEAD(, cache_op) ops;
    struct io_request_queue io_requests[IO_THREAD_COUNT];
    bool crowded;  /* in this pump, an operation already waits for room in memory */
    bool yielding; /* a busy sequence has been asked for its slot */
    bool stopping;

    struct sequence_list unsaved; /* by the time of their first change */
    struct sequence_list due;     /* as soon as they are whole */
    struct sequence_list saving;  /* their save waits for its turn */
    int32_t automatic_saves;      /* under way */
    bool tidying;
    int64_t tidy_from_ms;

    size_t draft_bytes;
    size_t token_bytes;
    struct cache_counters counters;
};

/* 64 random bits, never all zero. */
recurd_status cache_draw_bits(uint64_t *bits, struct error *error);

/* The cache must be destroyed even if this fails. By then no move may be running. */
recurd_status cache_init(struct cache *cache, struct device *device,
                         const struct cache_config *config, const struct cache_io *io,
                         struct error *error);
void cache_destroy(struct cache *cache);

/* Takes `model`, and releases it unless its name is new. `*defined` is the one that counts. */
recurd_status cache_define(struct cache *cache, struct model *model, struct model **defined,
                           struct error *error);
recurd_status cache_find_model(const struct cache *cache, const char *tenant, const char *name,
                               struct model **model, struct error *error);

/* One that has no sequence, with its prefixes. Their files go with the next sweep. */
void cache_forget_model(struct cache *cache, struct model *model);

recurd_status cache_find(const struct cache *cache, const char *tenant, const char *id,
                         struct sequence **sequence, struct error *error);

/* Reserves room for a new id, whose state is all zero and lies nowhere yet. */
recurd_status cache_create(struct cache *cache, struct model *model, const char *id,
                           struct sequence **sequence, struct error *error);

/* The same for one that exists already, in a file, and so cannot be refused for lack of room. */
recurd_status cache_admit(struct cache *cache, struct model *model, const char *id,
                          struct sequence **sequence, struct error *error);

/* Frees the id at once, and the rest when no ticket or operation is left. See cache_remove(). */
void cache_delete(struct cache *cache, struct sequence *sequence);

/* Frees a deleted sequence if nothing needs it any more. */
void cache_reap(struct cache *cache, struct sequence *sequence);

/* Ends the turn of the ticket being served. The sequence may be gone afterwards. */
void cache_return_ticket(struct cache *cache, struct sequence *sequence, int32_t layer);

/* Makes it the last to be moved down, or deleted as idle. */
void cache_touch(struct cache *cache, struct sequence *sequence);

/* The first sequence at or after `*cursor`, which moves past it; or NULL. A listing starts at 0. */
struct sequence *cache_next(const struct cache *cache, int64_t *cursor);

/* Orders checkpoints, also across restarts and machines: it follows the date where it can. */
uint64_t cache_next_serial(struct cache *cache);

void cache_warn(struct cache *cache, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Where kernels find a layer's states, given the slots' indices. Any thread may call this. */
struct advance_states cache_states(const struct cache *cache, const struct model_layer *layer);

#endif
