/*
 * An image is a slot's bytes at one moment, followed by any attachments. It never changes, so it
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

struct image {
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
    TAILQ_ENTRY(image) tier_links[TIER_DISK];
    LIST_HEAD(, record) records;

    uint64_t used; /* the cache's count of uses, when this last was */
    int64_t used_ms;
    int64_t cost; /* the tokens that would have to be sent again without it */
    bool evictable;
    TAILQ_ENTRY(image) evictable_link;

    int64_t positions[];
};

TAILQ_HEAD(image_list, image);

/* One reference, no copy, and every position 0. `attachments` is copied, and may be NULL. */
struct image *image_create(struct cache *cache, struct model *model,
                           const struct attachments *attachments, struct error *error);
struct image *image_retain(struct cache *cache, struct image *image);
void image_release(struct cache *cache, struct image *image); /* takes NULL too */

/* After a change to its counts. */
void image_reconsider(struct cache *cache, struct image *image);

/* Makes it the last to be moved down or evicted; or the first to be moved down. */
void image_touch(struct cache *cache, struct image *image);
void image_chill(struct cache *cache, struct image *image);

/* Takes a place that holds its bytes; and gives one up, to whoever wants it or to the tier. */
void image_add_copy(struct cache *cache, struct image *image, struct place place);
struct place image_take_copy(struct cache *cache, struct image *image, enum tier tier);
void image_drop_copy(struct cache *cache, struct image *image, enum tier tier);

bool image_is_in(const struct image *image, enum tier tier);

/* The fastest that holds it, from `first` down. */
enum tier image_tier(const struct image *image, enum tier first);

/* A bound, to reserve room by. */
size_t image_file_bytes(const struct image *image);

static inline size_t image_device_bytes(const struct image *image)
{
    return model_image_device_bytes(image->model, image->bytes);
}

/* Of its fastest copy in memory; or NULL. */
char *image_address(const struct cache *cache, const struct image *image);

static inline bool image_is_lost(const struct image *image)
{
    return !image->blank && image_tier(image, TIER_DEVICE) == TIER_NONE;
}

/* Takes room that is free now. */
bool place_take(struct cache *cache, enum tier tier, size_t bytes, struct place *place);
void place_release(struct cache *cache, struct place place);
char *place_address(const struct cache *cache, struct place place);

/* "device", "host", "disk" or "none" */
const char *tier_name(enum tier tier);

#endif
