#include "cache/objects/snapshot.h"

#include "cache/cache.h"
#include "protocol/base/size.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

enum {
    ENTRY_BYTES = 256 /* of an attachment in a file's header, besides its name */
};

recurd_status attachments_of_file(const struct state_file *file, struct attachments *attachments,
                                  struct error *error)
{
    struct safetensors_entry *entries = calloc(file->tensors.count + 1, sizeof *entries);
    *attachments = (struct attachments){entries};
    if (!entries)
        return error_set(error, RECURD_NO_MEMORY, "no memory for the attachments");
    for (size_t i = 0; i < file->tensors.count; i++) {
        struct safetensors_entry entry = file->tensors.entries[i];
        entry.name = state_file_attachment_name(&entry);
        entry.offset = attachments->bytes;
        if (entry.name) {
            entries[attachments->count++] = entry;
            attachments->bytes += entry.bytes;
        }
    }
    return RECURD_OK;
}

/* One allocation: the entries, and then their strings. */
static struct safetensors_entry *copy_entries(const struct attachments *attachments)
{
    size_t bytes = attachments->count * sizeof *attachments->entries;
    for (size_t i = 0; i < attachments->count; i++)
        bytes += strlen(attachments->entries[i].name) + strlen(attachments->entries[i].type) + 2;
    struct safetensors_entry *entries = malloc(bytes);
    if (!entries)
        return NULL;
    char *text = (char *)(entries + attachments->count);
    for (size_t i = 0; i < attachments->count; i++) {
        entries[i] = attachments->entries[i];
        entries[i].data = NULL;
        entries[i].name = text;
        text = stpcpy(text, attachments->entries[i].name) + 1;
        entries[i].type = text;
        text = stpcpy(text, attachments->entries[i].type) + 1;
    }
    return entries;
}

struct snapshot *snapshot_create(struct cache *cache, struct model *model,
                                 const struct attachments *attachments, struct error *error)
{
    const bool attached = attachments && attachments->count > 0;
    struct snapshot *snapshot =
        calloc(1, sizeof *snapshot + (size_t)model->layer_count * sizeof(int64_t));
    struct safetensors_entry *entries = attached ? copy_entries(attachments) : NULL;
    if (!snapshot || (attached && !entries)) {
        free(snapshot);
        free(entries);
        error_set(error, RECURD_NO_MEMORY, "no memory to keep track of a state");
        return NULL;
    }
    if (attached)
        snapshot->attachments =
            (struct attachments){entries, attachments->count, attachments->bytes};
    snapshot->model = model_retain(model);
    snapshot->bytes = model->slot_bytes + snapshot->attachments.bytes;
    for (size_t i = 0; attached && i < attachments->count; i++)
        snapshot->extra_bytes += ENTRY_BYTES + 2 * strlen(entries[i].name);
    snapshot->references = 1;
    snapshot_touch(cache, snapshot);
    return snapshot;
}

void snapshot_reconsider(struct cache *cache, struct snapshot *snapshot)
{
    const bool evictable = snapshot->references > 0 &&
                           snapshot->references == snapshot->checkpoint_count &&
                           snapshot->holds == 0 && snapshot->saves == 0;
    if (evictable && !snapshot->evictable)
        TAILQ_INSERT_TAIL(&cache->evictable, snapshot, evictable_link);
    if (!evictable && snapshot->evictable)
        TAILQ_REMOVE(&cache->evictable, snapshot, evictable_link);
    snapshot->evictable = evictable;
}

struct snapshot *snapshot_retain(struct cache *cache, struct snapshot *snapshot)
{
    snapshot->references++;
    snapshot_reconsider(cache, snapshot);
    return snapshot;
}

void snapshot_release(struct cache *cache, struct snapshot *snapshot)
{
    if (!snapshot)
        return;
    snapshot->references--;
    snapshot_reconsider(cache, snapshot);
    if (snapshot->references > 0)
        return;
    for (enum tier tier = TIER_DEVICE; tier <= TIER_DISK; tier++)
        if (snapshot_is_in(snapshot, tier))
            snapshot_drop_copy(cache, snapshot, tier);
    model_release(snapshot->model);
    free((void *)snapshot->attachments.entries);
    free(snapshot);
}

/* Lists are in order of use, but for what joins in the middle of it: that goes to the end. */
static void enlist(struct cache *cache, struct snapshot *snapshot, enum tier tier)
{
    struct snapshot_list *list = &cache->snapshots[tier];
    if (TAILQ_EMPTY(list) || snapshot->used <= TAILQ_FIRST(list)->used)
        TAILQ_INSERT_HEAD(list, snapshot, tier_links[tier]);
    else
        TAILQ_INSERT_TAIL(list, snapshot, tier_links[tier]);
}

static void rank(struct cache *cache, struct snapshot *snapshot, uint64_t used)
{
    snapshot->used = used;
    for (enum tier tier = TIER_DEVICE; tier < TIER_DISK; tier++) {
        if (snapshot->in_memory[tier]) {
            TAILQ_REMOVE(&cache->snapshots[tier], snapshot, tier_links[tier]);
            enlist(cache, snapshot, tier);
        }
    }
}

void snapshot_touch(struct cache *cache, struct snapshot *snapshot)
{
    snapshot->used_ms = cache->now_ms;
    rank(cache, snapshot, ++cache->uses);
}

void snapshot_mark_cold(struct cache *cache, struct snapshot *snapshot)
{
    rank(cache, snapshot, 0);
}

void snapshot_add_copy(struct cache *cache, struct snapshot *snapshot, struct place place)
{
    assert(!snapshot->in_memory[place.tier]);
    snapshot->in_memory[place.tier] = true;
    snapshot->slots[place.tier] = place.slot;
    enlist(cache, snapshot, place.tier);
}

struct place snapshot_take_copy(struct cache *cache, struct snapshot *snapshot, enum tier tier)
{
    assert(snapshot->in_memory[tier] && snapshot->busy == 0);
    snapshot->in_memory[tier] = false;
    TAILQ_REMOVE(&cache->snapshots[tier], snapshot, tier_links[tier]);
    return (struct place){tier, snapshot->slots[tier]};
}

void snapshot_drop_copy(struct cache *cache, struct snapshot *snapshot, enum tier tier)
{
    if (tier != TIER_DISK)
        place_release(cache, snapshot_take_copy(cache, snapshot, tier));
    while (tier == TIER_DISK && !LIST_EMPTY(&snapshot->disk_files))
        state_dir_discard(&cache->state_dir, LIST_FIRST(&snapshot->disk_files), FILE_GONE);
}

bool snapshot_is_in(const struct snapshot *snapshot, enum tier tier)
{
    return tier == TIER_DISK ? !LIST_EMPTY(&snapshot->disk_files) : snapshot->in_memory[tier];
}

enum tier snapshot_tier(const struct snapshot *snapshot, enum tier first)
{
    enum tier tier = first;
    while (tier < TIER_NONE && !snapshot_is_in(snapshot, tier))
        tier++;
    return tier;
}

size_t snapshot_file_bytes(const struct snapshot *snapshot)
{
    return budget_file_bytes(snapshot->model, snapshot->bytes + snapshot->extra_bytes);
}

char *snapshot_address(const struct cache *cache, const struct snapshot *snapshot)
{
    const enum tier tier = snapshot_tier(snapshot, TIER_DEVICE);
    return tier < TIER_DISK ? place_address(cache, (struct place){tier, snapshot->slots[tier]})
                            : NULL;
}

bool place_take(struct cache *cache, enum tier tier, size_t bytes, struct place *place)
{
    struct slot slot = {0};
    bytes = size_round_up(bytes, POOL_ALIGNMENT);
    if (tier == TIER_DEVICE ? !pool_take(&cache->pool, bytes, &slot)
                            : !host_take(&cache->host, bytes, &slot.extent))
        return false;
    *place = (struct place){tier, slot};
    return true;
}

void place_release(struct cache *cache, struct place place)
{
    if (place.tier == TIER_DEVICE)
        pool_release(&cache->pool, &place.slot);
    else if (place.tier == TIER_HOST)
        host_give_back(&cache->host, place.slot.extent);
}

char *place_address(const struct cache *cache, struct place place)
{
    return (place.tier == TIER_DEVICE ? cache->pool.base : cache->host.base) +
           place.slot.extent.offset;
}

const char *tier_name(enum tier tier)
{
    static const char *const names[] = {"device", "host", "disk", "none"};
    return names[tier];
}
