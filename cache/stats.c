/* The cache's figures by name, for the `stats` command and for metrics. */
#include "cache/cache.h"
#include "cache/objects/ledger.h"

#include <string.h>

enum {
    STORE_STATS = 15
};

#define GAUGE(name, value, help)                                                                   \
    {                                                                                              \
        name, help, false, (int64_t)(value)                                                        \
    }
#define COUNTER(field, help)                                                                       \
    {                                                                                              \
#field, help, true, cache->counters.field                                                  \
    }

static size_t gather_store(const struct cache *cache, struct stat_entry *to)
{
    const struct remote *remote = &cache->remote;
    const struct store_traffic traffic = cache->io.remote.traffic(cache->io.remote.store);
    const struct stat_entry entries[] = {
        GAUGE("store_up", !remote->reads_fail && !remote->writes_fail,
              "Whether the store's latest read and its latest upload succeeded"),
        GAUGE("store_jobs", remote->op_count, "Transfers and questions that run or wait"),
        COUNTER(store_saves, "Saves that reached the store"),
        COUNTER(store_failed_saves, "Uploads that failed, and will be tried again"),
        COUNTER(store_conflicts, "Saves refused because the sequence has another owner"),
        COUNTER(store_takeovers, "Sequences brought here from the store"),
        COUNTER(store_overtaken, "Local histories set aside for another owner's"),
        COUNTER(store_prefix_hits, "Prefixes brought here from the store"),
        COUNTER(store_publications, "Prefixes that reached the store"),
        COUNTER(store_failed_publications, "Puts that were to be published, and were not"),
        COUNTER(store_swept, "Abandoned uploads, unused pages and expired prefixes removed"),
        {"store_requests", "HTTP requests to the store", true, traffic.requests},
        {"store_retries", "Of those, second and later tries", true, traffic.retries},
        {"store_sent_bytes", "Bytes sent to the store", true, traffic.sent_bytes},
        {"store_received_bytes", "Bytes received from the store", true, traffic.received_bytes},
    };
    _Static_assert(sizeof entries <= STORE_STATS * sizeof *to, "raise STORE_STATS");
    memcpy(to, entries, sizeof entries);
    return sizeof entries / sizeof *to;
}

size_t cache_stats(const struct cache *cache, struct stat_entry entries[CACHE_MAX_STATS])
{
    const struct pool *pool = &cache->pool;
    const struct state_dir *state_dir = &cache->state_dir;
    const size_t device_bytes = pool->capacity_bytes - pool->extents.free_bytes;
    const struct stat_entry local[] = {
        GAUGE("sequences", cache->sequence_count, "Live sequences, in any tier"),
        GAUGE("resident_sequences", cache->resident_count,
              "Sequences that have a slot of their own"),
        GAUGE("leases", cache->lease_count, "Sequences that attached callers hold"),
        GAUGE("checkpoints", cache->checkpoint_count, "Checkpoints, with saves and prefixes"),
        GAUGE("prefixes", cache->prefixes.table.count, "Checkpoints that a look-up can find"),
        GAUGE("pages", cache->page_count, "Pages, each counted once however many refer to it"),
        GAUGE("page_bytes", cache->page_bytes, "Bytes of those pages, in any tier"),
        GAUGE("holds", cache->hold_count, "Hits and offers that callers hold"),
        GAUGE("device_budget_bytes", pool->capacity_bytes - pool->ceded_bytes,
              "Device memory for states"),
        GAUGE("device_used_bytes", device_bytes, "Device memory that states take"),
        GAUGE("device_slot_bytes", cache->resident_bytes,
              "Of that, the slots of resident sequences"),
        GAUGE("device_fixed_bytes", cache->ledger.fixed.device_bytes,
              "Of that, what pins, leases and declared checkpoints keep there"),
        GAUGE("host_budget_bytes", cache->host.bytes, "Pinned host memory for states"),
        GAUGE("host_used_bytes", cache->host.bytes - cache->host.extents.free_bytes,
              "Pinned host memory that states take"),
        GAUGE("disk_budget_bytes", ledger_disk_limit(cache), "Disk space for the state directory"),
        GAUGE("disk_used_bytes", state_dir->used_bytes, "Disk space that its files take"),
        GAUGE("disk_saved_bytes", state_dir->saved_bytes, "Of that, saves"),
        GAUGE("disk_files", state_dir->file_count, "Files in the state directory"),
        GAUGE("promised_bytes", cache->ledger.promised.bytes,
              "Room reserved, over all tiers, for live sequences and held checkpoints"),
        GAUGE("overflow_bytes", cache->ledger.overflow_bytes,
              "Host memory of states that no gap in a tier holds"),
        GAUGE("staging_bytes", cache->staging.bytes, "Pinned host memory for reads and writes"),
        GAUGE("draft_bytes", cache->ledger.draft_bytes, "Host memory that pending drafts take"),
        GAUGE("token_bytes", cache->ledger.token_bytes,
              "Host memory that checkpoints' token ids take"),
        GAUGE("receipt_bytes", cache->receipts.kept_bytes,
              "Host memory of replies kept for repeats"),
        COUNTER(saves, "Saves that were made durable"),
        COUNTER(failed_saves, "Saves that were refused or failed"),
        COUNTER(spills, "States copied to a lower tier"),
        COUNTER(restores, "States copied to the device from the host or the disk"),
        COUNTER(evictions, "Unreferenced checkpoints evicted for room"),
        COUNTER(expirations, "Sequences deleted for being idle"),
        COUNTER(damaged_files, "Files set aside as damaged"),
        COUNTER(prefix_hits, "Look-ups that found a checkpoint"),
        COUNTER(prefix_misses, "Look-ups that found none"),
        COUNTER(prefix_tokens, "Tokens that look-ups spared their callers"),
        COUNTER(puts, "Shared checkpoints that were put without a sequence"),
        COUNTER(put_bytes, "Bytes of states and pages that callers have put"),
        COUNTER(fetched_bytes, "Bytes of states and pages that callers have fetched"),
        COUNTER(written_bytes, "Bytes of state files written"),
        COUNTER(read_bytes, "Bytes of state files read"),
    };
    const size_t count = sizeof local / sizeof *local;
    _Static_assert(sizeof local / sizeof *local + STORE_STATS <= CACHE_MAX_STATS, "too many stats");
    memcpy(entries, local, sizeof local);
    return count + (cache->io.remote.store ? gather_store(cache, entries + count) : 0);
}
