#include "cache/stats.h"

#include <string.h>

#define GAUGE(name, value, help)                                                                   \
    {                                                                                              \
        name, help, false, (int64_t)(value)                                                        \
    }
#define COUNTER(field, help)                                                                       \
    {                                                                                              \
#field, help, true, cache->counters.field                                                  \
    }

struct stats stats_gather(const struct cache *cache)
{
    const struct pool *pool = &cache->pool;
    const struct state_dir *state_dir = &cache->state_dir;
    const size_t device_bytes = pool->capacity_bytes - pool->extents.free_bytes;
    size_t slot_bytes = 0;
    int64_t residents = 0;
    const struct sequence *sequence = NULL;
    TAILQ_FOREACH (sequence, &cache->residents, resident_link) {
        slot_bytes += sequence->slot.extent.bytes;
        residents++;
    }

    const struct stat_entry entries[] = {
        GAUGE("sequences", cache->sequence_count, "Live sequences, in any tier"),
        GAUGE("resident_sequences", residents, "Sequences that have a slot of their own"),
        GAUGE("leases", cache->lease_count, "Sequences that attached callers hold"),
        GAUGE("checkpoints", cache->checkpoint_count, "Checkpoints, with saves and prefixes"),
        GAUGE("prefixes", cache->prefixes.table.count, "Checkpoints that a look-up can find"),
        GAUGE("device_budget_bytes", pool->capacity_bytes - pool->ceded_bytes,
              "Device memory for states"),
        GAUGE("device_used_bytes", device_bytes, "Device memory that states take"),
        GAUGE("device_slot_bytes", slot_bytes, "Of that, the slots of resident sequences"),
        GAUGE("device_fixed_bytes", cache->budget.fixed.device_bytes,
              "Of that, what pins, leases and declared checkpoints keep there"),
        GAUGE("host_budget_bytes", cache->host.bytes, "Pinned host memory for states"),
        GAUGE("host_used_bytes", cache->host.bytes - cache->host.extents.free_bytes,
              "Pinned host memory that states take"),
        GAUGE("disk_budget_bytes", state_dir->budget_bytes, "Disk space for the state directory"),
        GAUGE("disk_used_bytes", state_dir->used_bytes, "Disk space that its files take"),
        GAUGE("disk_saved_bytes", state_dir->saved_bytes, "Of that, saves"),
        GAUGE("disk_files", state_dir->file_count, "Files in the state directory"),
        GAUGE("promised_bytes", cache->budget.promised.bytes,
              "Room reserved, over all tiers, for live sequences and held checkpoints"),
        GAUGE("staging_bytes", cache->staging.bytes, "Pinned host memory for reads and writes"),
        GAUGE("draft_bytes", cache->draft_bytes, "Host memory that pending drafts take"),
        GAUGE("token_bytes", cache->token_bytes, "Host memory that checkpoints' token ids take"),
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
        COUNTER(written_bytes, "Bytes of state files written"),
        COUNTER(read_bytes, "Bytes of state files read"),
    };
    struct stats stats;
    _Static_assert(sizeof entries == sizeof stats.entries, "STATS_COUNT must count the entries");
    memcpy(stats.entries, entries, sizeof entries);
    return stats;
}
