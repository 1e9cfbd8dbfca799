#include "cache/objects/snapshot.h"

#include "cache/objects/ledger.h"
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

size_t attachments_header_bytes(const struct attachments *attachments)
{
    size_t bytes = 0;
    for (size_t i = 0; i < attachments->count; i++)
        bytes += ENTRY_BYTES + 2 * strlen(attachments->entries[i].name);
    return bytes;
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
    snapshot->extra_bytes = attachments_header_bytes(&snapshot->attachments);
    snapshot->references = 1;
    snapshot_touch(cache, snapshot);
    return snapshot;
}

/* A list is in order of use only at its ends: a snapshot joins whichever end fits better. */
static void set_on(struct cache *cache, struct snapshot *snapshot, enum snapshot_list list, bool on)
{
    const struct snapshot *first = TAILQ_FIRST(&cache->snapshots[list]);
    if (on == snapshot->is_on[list])
        return;
    snapshot->is_on[list] = on;
    if (!on)
        TAILQ_REMOVE(&cache->snapshots[list], snapshot, links[list]);
    else if (first && snapshot->used <= first->used)
        TAILQ_INSERT_HEAD(&cache->snapshots[list], snapshot, links[list]);
    else
        TAILQ_INSERT_TAIL(&cache->snapshots[list], snapshot, links[list]);
}

static void discard(struct cache *cache, struct disk_file *file, enum file_role role)
{
    LIST_REMOVE(file, siblings);
    file->snapshot = NULL;
    state_dir_rename(&cache->state_dir, file, role);
}

/* A scratch file serves no purpose beside another full file of the same snapshot. */
static void prune_files(struct cache *cache, struct snapshot *snapshot)
{
    for (struct disk_file *file = LIST_FIRST(&snapshot->files), *next; file; file = next) {
        next = LIST_NEXT(file, siblings);
        if (file->wanted == FILE_SCRATCH && (next || file != LIST_FIRST(&snapshot->files)))
            discard(cache, file, FILE_GONE);
    }
}

/* A sequence's own claim covers the state that it stands on, but not the attachments there. */
static struct room claim_of(const struct cache *cache, const struct snapshot *snapshot)
{
    if (snapshot->asked_saves > 0)
        return (struct room){.disk_bytes = snapshot_disk_bytes(snapshot)};
    if (snapshot->holds > 0 || (snapshot->standing > 0 && snapshot->attachments.bytes > 0))
        return snapshot_room(cache, snapshot);
    return (struct room){0};
}

void snapshot_reconsider(struct cache *cache, struct snapshot *snapshot)
{
    if (snapshot->savers == 0)
        prune_files(cache, snapshot);
    ledger_subtract(&cache->ledger.promised, snapshot->claim);
    snapshot->claim = claim_of(cache, snapshot);
    ledger_add(&cache->ledger.promised, snapshot->claim);

    const bool on_device = snapshot->in_memory[TIER_DEVICE];
    const bool on_host = snapshot->in_memory[TIER_HOST];
    const bool on_disk = snapshot_is_in(snapshot, TIER_DISK);
    const bool needs_no_file = on_device || on_host || snapshot->blank;
    const bool unused = snapshot->references > 0 &&
                        snapshot->references == snapshot->checkpoint_count && snapshot->holds == 0;
    const bool unsaved = snapshot->saves == 0;
    set_on(cache, snapshot, SNAPSHOTS_ON_DEVICE, on_device);
    set_on(cache, snapshot, SNAPSHOTS_ON_HOST, on_host);
    set_on(cache, snapshot, SNAPSHOTS_REDUNDANT, on_device + on_host + on_disk > 1);
    set_on(cache, snapshot, SNAPSHOTS_EVICTABLE, unused && unsaved && !snapshot->blank);
    set_on(cache, snapshot, SNAPSHOTS_SPARE_FILE, on_disk && unsaved && needs_no_file);
    set_on(cache, snapshot, SNAPSHOTS_EVICTABLE_FILE,
           on_disk && unsaved && !needs_no_file && unused);
    set_on(cache, snapshot, SNAPSHOTS_AUTO_SAVED,
           !unsaved && snapshot->asked_saves == 0 && (needs_no_file || unused));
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
    const bool last = --snapshot->references == 0;
    for (enum tier tier = TIER_DEVICE; last && tier < TIER_DISK; tier++)
        if (snapshot->in_memory[tier])
            snapshot_drop_copy(cache, snapshot, tier);
    while (last && !LIST_EMPTY(&snapshot->files))
        discard(cache, LIST_FIRST(&snapshot->files), FILE_GONE);
    snapshot_reconsider(cache, snapshot);
    if (!last)
        return;
    model_release(snapshot->model);
    free((void *)snapshot->attachments.entries);
    free(snapshot);
}

static void rank(struct cache *cache, struct snapshot *snapshot, uint64_t used)
{
    snapshot->used = used;
    set_on(cache, snapshot, SNAPSHOTS_ON_DEVICE, false);
    set_on(cache, snapshot, SNAPSHOTS_ON_HOST, false);
    snapshot_reconsider(cache, snapshot);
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
    snapshot->places[place.tier] = place;
    snapshot_reconsider(cache, snapshot);
}

struct place snapshot_take_copy(struct cache *cache, struct snapshot *snapshot, enum tier tier)
{
    assert(snapshot->in_memory[tier] && snapshot->busy == 0);
    snapshot->in_memory[tier] = false;
    snapshot_reconsider(cache, snapshot);
    return snapshot->places[tier];
}

void snapshot_drop_copy(struct cache *cache, struct snapshot *snapshot, enum tier tier)
{
    place_release(cache, snapshot_take_copy(cache, snapshot, tier));
}

void snapshot_add_file(struct cache *cache, struct snapshot *snapshot, struct disk_file *file)
{
    file->snapshot = snapshot;
    LIST_INSERT_HEAD(&snapshot->files, file, siblings);
    snapshot_reconsider(cache, snapshot);
}

void snapshot_discard_file(struct cache *cache, struct disk_file *file, enum file_role role)
{
    struct snapshot *snapshot = file->snapshot;
    discard(cache, file, role);
    snapshot_reconsider(cache, snapshot);
}

size_t snapshot_disk_bytes(const struct snapshot *snapshot)
{
    size_t bytes = 0;
    const struct disk_file *file = NULL;
    LIST_FOREACH (file, &snapshot->files, siblings)
        bytes += file->bytes;
    return bytes;
}

bool snapshot_is_in(const struct snapshot *snapshot, enum tier tier)
{
    return tier == TIER_DISK ? !LIST_EMPTY(&snapshot->files) : snapshot->in_memory[tier];
}

enum tier snapshot_tier(const struct snapshot *snapshot, enum tier first)
{
    enum tier tier = first;
    while (tier < TIER_NONE && !snapshot_is_in(snapshot, tier))
        tier++;
    return tier;
}

struct room snapshot_room(const struct cache *cache, const struct snapshot *snapshot)
{
    return ledger_room(cache, snapshot->model, snapshot->bytes, snapshot->extra_bytes);
}

size_t snapshot_file_bytes(const struct snapshot *snapshot)
{
    return ledger_file_bytes(snapshot->model, snapshot->bytes + snapshot->extra_bytes);
}

struct room snapshot_standing_room(const struct cache *cache, const struct snapshot *snapshot)
{
    const bool claimed = snapshot->claim.bytes + snapshot->claim.disk_bytes > 0;
    return claimed || snapshot->attachments.bytes == 0 ? (struct room){0}
                                                       : snapshot_room(cache, snapshot);
}

char *snapshot_address(const struct cache *cache, const struct snapshot *snapshot)
{
    const enum tier tier = snapshot_tier(snapshot, TIER_DEVICE);
    return tier < TIER_DISK ? place_address(cache, snapshot->places[tier]) : NULL;
}

bool place_take(struct cache *cache, enum tier tier, size_t bytes, struct place *place)
{
    *place = (struct place){tier};
    bytes = size_round_up(bytes, POOL_ALIGNMENT);
    return tier == TIER_DEVICE ? pool_take(&cache->pool, bytes, &place->slot)
                               : host_take(&cache->host, bytes, &place->slot.extent);
}

bool place_take_overflow(struct cache *cache, size_t bytes, struct place *place)
{
    if (cache->ledger.overflow_bytes + bytes > cache->config.overflow_bytes)
        return false;
    *place = (struct place){TIER_HOST, {.extent.bytes = bytes}, malloc(bytes)};
    cache->ledger.overflow_bytes += place->overflow ? bytes : 0;
    return place->overflow != NULL;
}

void place_release(struct cache *cache, struct place place)
{
    if (place.overflow)
        cache->ledger.overflow_bytes -= place.slot.extent.bytes;
    else if (place.tier == TIER_DEVICE)
        pool_release(&cache->pool, &place.slot);
    else
        host_give_back(&cache->host, place.slot.extent);
    free(place.overflow);
}

char *place_address(const struct cache *cache, struct place place)
{
    char *base = place.tier == TIER_DEVICE ? cache->pool.base : cache->host.base;
    return place.overflow ? place.overflow : base + place.slot.extent.offset;
}

const char *tier_name(enum tier tier)
{
    static const char *const names[] = {"device", "host", "disk", "none"};
    return names[tier];
}
