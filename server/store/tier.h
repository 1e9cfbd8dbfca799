/*
 * The store as the tier below the disk. It moves whole state files, and the cache knows nothing of
 * it. Loop thread only. Advances never come here, so they do not notice a store that is down.
 */
#ifndef SERVER_STORE_TIER_H
#define SERVER_STORE_TIER_H

#include "cache/stats.h"
#include "server/store/jobs.h"

enum {
    STORE_STATS_COUNT = 12,
    STORE_ALL_STATS_COUNT = STATS_COUNT + STORE_STATS_COUNT
};

struct store_tier {
    bool is_open; /* all else is unused without --store */
    struct store store;
    struct store_jobs jobs;
    uv_timer_t ticker;

    bool is_probing;
    bool is_sweeping;
    uint64_t sweep_at_ms;

    /* Uploads that no request waits for. */
    int32_t background_jobs;
    bool is_owed; /* some sequence may be, at or after the cursor */
    int64_t owed_cursor;
    bool is_draining;
    struct error drain_failure;

    int64_t saves;
    int64_t failed_saves;
    int64_t conflicts;
    int64_t takeovers;
    int64_t prefix_hits;
    int64_t swept;
};

/* Waits for the store, and refuses one that ignores conditions. Close the tier even then. */
recurd_status store_tier_open(struct services *services, struct error *error);

/* Ends what is under way, running the loop until it has. */
void store_tier_close(struct services *services);

/* The cache's figures, and the store's if there is one. Returns how many. */
size_t store_tier_gather(const struct services *services,
                         struct stat_entry entries[STORE_ALL_STATS_COUNT]);

/* Each store_before function serves as the `fetch` step of a handler. */

/* Brings the sequence here if the store has it, or has a newer owner's than the one here. */
bool store_before_open(struct request *request);

/* Refuses a new id that the store has, and brings a published prefix that beats those here. */
bool store_before_lookup(struct request *request, struct prompt *prompt);

/* Refuses `id` if the store has it. */
bool store_before_creation(struct request *request, const char *id);

/* Removes the sequence from the store. */
bool store_before_delete(struct request *request);

/* Goes on from a save on the disk, and answers the request. */
void store_after_save(struct request *request, const struct cache_result *saved);

/* Starts uploads that failed before, and moves out sequences that are idle. */
void store_catch_up(struct services *services);

/* After the cache has stopped: uploads every sequence's latest save. */
void store_begin_drain(struct services *services);
bool store_is_draining(const struct store_tier *tier);
recurd_status store_check_drained(const struct store_tier *tier, struct error *error);

#endif
