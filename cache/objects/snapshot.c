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

struct image *image_create(struct cache *cache, struct model *model,
                           const struct attachments *attachments, struct error *error)
{
    const bool attached = attachments && attachments->count > 0;
    struct image *image = calloc(1, sizeof *image + (size_t)model->layer_count * sizeof(int64_t));
    struct safetensors_entry *entries = attached ? copy_entries(attachments) : NULL;
    if (!image || (attached && !entries)) {
        free(image);
        free(entries);
        error_set(error, RECURD_NO_MEMORY, "no memory to keep track of a state");
        return NULL;
    }
    if (attached)
        image->attachments = (struct attachments){entries, attachments->count, attachments->bytes};
    image->model = model_retain(model);
    image->bytes = model->slot_bytes + image->attachments.bytes;
    for (size_t i = 0; attached && i < attachments->count; i++)
        image->extra_bytes += ENTRY_BYTES + 2 * strlen(entries[i].name);
    image->references = 1;
    image_touch(cache, image);
    return image;
}

void image_reconsider(struct cache *cache, struct image *image)
{
    const bool evictable = image->references > 0 && image->references == image->checkpoint_count &&
                           image->holds == 0 && image->saves == 0;
    if (evictable && !image->evictable)
        TAILQ_INSERT_TAIL(&cache->evictable, image, evictable_link);
    if (!evictable && image->evictable)
        TAILQ_REMOVE(&cache->evictable, image, evictable_link);
    image->evictable = evictable;
}

struct image *image_retain(struct cache *cache, struct image *image)
{
    image->references++;
    image_reconsider(cache, image);
    return image;
}

void image_release(struct cache *cache, struct image *image)
{
    if (!image)
        return;
    image->references--;
    image_reconsider(cache, image);
    if (image->references > 0)
        return;
    for (enum tier tier = TIER_DEVICE; tier <= TIER_DISK; tier++)
        if (image_is_in(image, tier))
            image_drop_copy(cache, image, tier);
    model_release(image->model);
    free((void *)image->attachments.entries);
    free(image);
}

/* Lists are in order of use, but for what joins in the middle of it: that goes to the end. */
static void enlist(struct cache *cache, struct image *image, enum tier tier)
{
    struct image_list *list = &cache->images[tier];
    if (TAILQ_EMPTY(list) || image->used <= TAILQ_FIRST(list)->used)
        TAILQ_INSERT_HEAD(list, image, tier_links[tier]);
    else
        TAILQ_INSERT_TAIL(list, image, tier_links[tier]);
}

static void rank(struct cache *cache, struct image *image, uint64_t used)
{
    image->used = used;
    for (enum tier tier = TIER_DEVICE; tier < TIER_DISK; tier++) {
        if (image->in_memory[tier]) {
            TAILQ_REMOVE(&cache->images[tier], image, tier_links[tier]);
            enlist(cache, image, tier);
        }
    }
}

void image_touch(struct cache *cache, struct image *image)
{
    image->used_ms = cache->now_ms;
    rank(cache, image, ++cache->uses);
}

void image_chill(struct cache *cache, struct image *image)
{
    rank(cache, image, 0);
}

void image_add_copy(struct cache *cache, struct image *image, struct place place)
{
    assert(!image->in_memory[place.tier]);
    image->in_memory[place.tier] = true;
    image->slots[place.tier] = place.slot;
    enlist(cache, image, place.tier);
}

struct place image_take_copy(struct cache *cache, struct image *image, enum tier tier)
{
    assert(image->in_memory[tier] && image->busy == 0);
    image->in_memory[tier] = false;
    TAILQ_REMOVE(&cache->images[tier], image, tier_links[tier]);
    return (struct place){tier, image->slots[tier]};
}

void image_drop_copy(struct cache *cache, struct image *image, enum tier tier)
{
    if (tier != TIER_DISK)
        place_release(cache, image_take_copy(cache, image, tier));
    while (tier == TIER_DISK && !LIST_EMPTY(&image->records))
        folder_discard(&cache->folder, LIST_FIRST(&image->records), RECORD_GONE);
}

bool image_is_in(const struct image *image, enum tier tier)
{
    return tier == TIER_DISK ? !LIST_EMPTY(&image->records) : image->in_memory[tier];
}

enum tier image_tier(const struct image *image, enum tier first)
{
    enum tier tier = first;
    while (tier < TIER_NONE && !image_is_in(image, tier))
        tier++;
    return tier;
}

size_t image_file_bytes(const struct image *image)
{
    return budget_file_bytes(image->model, image->bytes + image->extra_bytes);
}

char *image_address(const struct cache *cache, const struct image *image)
{
    const enum tier tier = image_tier(image, TIER_DEVICE);
    return tier < TIER_DISK ? place_address(cache, (struct place){tier, image->slots[tier]}) : NULL;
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
