/*
 * A snapshot is a slot's bytes at one moment, followed by any attachments. It never changes, so it
 * can be shared, and can have a copy in each tier at once. The tiers hold nothing else but the
 * slots of running sequences. Loop thread only, except that what never changes may be read.
 */
#ifndef CACHE_OBJECTS_SNAPSHOT_H
#define CACHE_OBJECTS_SNAPSHOT_H

#include "cache/memory/pool.h"
#include "cache/objects/model.h"
#include "protocol/formats/safetensors.h"

struct cache;

enum tier {
    TIER_DEVICE,
    TIER_HOST,
    TIER_DISK,
    TIER_NONE
};

/* Room in the memory of the device or the host. Only the device's has an index. */
struct place {
    enum tier tier;
    struct slot slot;
};

/* Tensors that lie one after another. */
struct attachments {
    const struct safetensors_entry *entries;
    size_t count;
    size_t bytes;
};

/* Those of a state file. The caller frees the entries, which point into the file. */
recurd_status attachments_of_file(const struct state_file *file, struct attachments *attachments,
                                  struct error *error);

struct snapshot {
    struct model *model;
    size_t bytes;
    size_t extra_bytes; /* that token ids and the names of attachments may add to its file */
    struct attachments attachments;
    bool has_tokens; /* and they are counted there */
    bool blank;      /* all zero, which needs no copy */
    bool unverified; /* it was found on the disk, and has not been read yet */

    int64_t references;
    int64_t checkpoint_count; /* of those references */
    int32_t holds;            /* by checkpoints that may not be evicted */
    int32_t saves;
    int32_t busy; /* while it is, no copy may go */
    LIST_HEAD(, checkpoint) checkpoints;
    struct sequence *spilled; /* whose running state it is, if it has never been anything else */

    bool in_memory[TIER_DISK];
    struct slot slots[TIER_DISK];
    TAILQ_ENTRY(snapshot) tier_links[TIER_DISK];
    LIST_HEAD(, disk_file) disk_files;

    uint64_t used; /* the cache's count of uses, when this last was */
    int64_t used_ms;
    int64_t cost; /* the tokens that would have to be sent again without it */
    bool evictable;
    TAILQ_ENTRY(snapshot) evictable_link;

    int64_t positions[];
};

TAILQ_HEAD(snapshot_list, snapshot);

/* One reference, no copy, and every position 0. `attachments` is copied, and may be NULL. */
struct snapshot *snapshot_create(struct cache *cache, struct model *model,
                                 const struct attachments *attachments, struct error *error);
struct snapshot *snapshot_retain(struct cache *cache, struct snapshot *snapshot);
void snapshot_release(struct cache *cache, struct snapshot *snapshot); /* takes NULL too */

/* After a change to its counts. */
void snapshot_reconsider(struct cache *cache, struct snapshot *snapshot);

/* Makes it the last to be moved down or evicted; or the first to be moved down. */
void snapshot_touch(struct cache *cache, struct snapshot *snapshot);
void snapshot_mark_cold(struct cache *cache, struct snapshot *snapshot);

/* Takes a place that holds its bytes; and gives one up, to whoever wants it or to the tier. */
void snapshot_add_copy(struct cache *cache, struct snapshot *snapshot, struct place place);
struct place snapshot_take_copy(struct cache *cache, struct snapshot *snapshot, enum tier tier);
void snapshot_drop_copy(struct cache *cache, struct snapshot *snapshot, enum tier tier);

bool snapshot_is_in(const struct snapshot *snapshot, enum tier tier);

/* The fastest that holds it, from `first` down. */
enum tier snapshot_tier(const struct snapshot *snapshot, enum tier first);

/* A bound, to reserve room by. */
size_t snapshot_file_bytes(const struct snapshot *snapshot);

static inline size_t snapshot_device_bytes(const struct snapshot *snapshot)
{
    return model_snapshot_device_bytes(snapshot->model, snapshot->bytes);
}

/* Of its fastest copy in memory; or NULL. */
char *snapshot_address(const struct cache *cache, const struct snapshot *snapshot);

static inline bool snapshot_is_lost(const struct snapshot *snapshot)
{
    return !snapshot->blank && snapshot_tier(snapshot, TIER_DEVICE) == TIER_NONE;
}

/* Takes room that is free now. */
bool place_take(struct cache *cache, enum tier tier, size_t bytes, struct place *place);
void place_release(struct cache *cache, struct place place);
char *place_address(const struct cache *cache, struct place place);

/* "device", "host", "disk" or "none" */
const char *tier_name(enum tier tier);

#endif
