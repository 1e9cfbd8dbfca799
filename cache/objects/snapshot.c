#include "cache/objects/snapshot.h"

#include "cache/objects/ledger.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

enum {
    ENTRY_BYTES = 256 /* of an attachment in a file's header, besides its name */
};

recurd_status attachments_of_file(const struct state_file *file, struct attachments *attachments,
                                  struct error *error)
{
    const size_t paged = file->paged_attachment_count;
    const size_t count = paged > 0 ? paged : file->tensors.count;
    struct safetensors_entry *entries = calloc(count + 1, sizeof *entries);
    *attachments = (struct attachments){entries, .pages = file->attachment_pages};
    if (!entries)
        return error_set(error, RECURD_NO_MEMORY, "no memory for the attachments");
    for (size_t i = 0; i < count; i++) {
        struct safetensors_entry entry =
            (paged ? file->paged_attachments : file->tensors.entries)[i];
        entry.name = paged ? entry.name : state_file_attachment_name(&entry);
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

/* One allocation: the entries, room for their pages and those pages' names, and the strings. */
static bool copy_attachments(struct snapshot *snapshot, const struct attachments *attachments)
{
    const size_t count = attachments->count;
    const size_t pages = attachments->pages ? count : 0;
    size_t bytes = count * sizeof *attachments->entries +
                   pages * (sizeof(struct snapshot *) + sizeof *attachments->pages);
    for (size_t i = 0; i < count; i++)
        bytes += strlen(attachments->entries[i].name) + strlen(attachments->entries[i].type) + 2;
    struct safetensors_entry *entries = calloc(1, bytes);
    if (!entries)
        return false;
    struct snapshot **attached = (struct snapshot **)(entries + count);
    struct page_name *names = (struct page_name *)(attached + pages);
    char *text = (char *)(names + pages);
    for (size_t i = 0; i < count; i++) {
        entries[i] = attachments->entries[i];
        entries[i].data = NULL;
        entries[i].name = text;
        text = stpcpy(text, attachments->entries[i].name) + 1;
        entries[i].type = text;
        text = stpcpy(text, attachments->entries[i].type) + 1;
    }
    snapshot->attachments = (struct attachments){entries, count, attachments->bytes};
    if (pages > 0) {
        snapshot->attachments.pages = memcpy(names, attachments->pages, pages * sizeof *names);
        snapshot->attached = attached;
    }
    return true;
}

struct snapshot *snapshot_create(struct cache *cache, struct model *model,
                                 const struct attachments *attachments, struct error *error)
{
    struct snapshot *snapshot =
        calloc(1, sizeof *snapshot + (size_t)model->layer_count * sizeof(int64_t));
    if (!snapshot ||
        (attachments && attachments->count > 0 && !copy_attachments(snapshot, attachments))) {
        free(snapshot);
        error_set(error, RECURD_NO_MEMORY, "no memory to keep track of a state");
        return NULL;
    }
    snapshot->model = model_retain(model);
    snapshot->bytes = model->slot_bytes + (snapshot->attached ? 0 : snapshot->attachments.bytes);
    snapshot->extra_bytes = attachments_header_bytes(&snapshot->attachments);
    snapshot->references = 1;
    snapshot_touch(cache, snapshot);
    return snapshot;
}

/* The host memory that a page takes besides its bytes, which counts among the token ids'. */
static size_t record_bytes(const struct page *page)
{
    return sizeof(struct snapshot) + sizeof *page + page->token_count * sizeof *page->ids;
}

struct snapshot *snapshot_create_page(struct cache *cache, struct model *model, struct page *page,
                                      size_t bytes, struct error *error)
{
    struct snapshot *snapshot = page ? calloc(1, sizeof *snapshot) : NULL;
    if (!snapshot) {
        free(page);
        error_set(error, RECURD_NO_MEMORY, "no memory to keep track of a page");
        return NULL;
    }
    page->snapshot = snapshot;
    snapshot->page = page;
    snapshot->model = model_retain(model);
    snapshot->bytes = bytes;
    snapshot->extra_bytes = page->token_count * sizeof *page->ids;
    snapshot->references = 1;
    cache->page_count++;
    cache->page_bytes += bytes;
    cache->ledger.token_bytes += record_bytes(page);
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

/* A sequence's own claim covers the state that it stands on, but not one that must stay for its
 * cargo. */
static struct room claim_of(const struct cache *cache, const struct snapshot *snapshot)
{
    if (snapshot->asked_saves > 0)
        return (struct room){.disk_bytes = snapshot_disk_bytes(snapshot)};
    if (snapshot->holds > 0 || (snapshot->standing > 0 && snapshot_has_cargo(snapshot)))
        return snapshot_room(cache, snapshot);
    return (struct room){0};
}

/* A file that a caller counts on after a restart is not spare, whatever memory holds. */
static void choose_disk_lists(struct cache *cache, struct snapshot *snapshot, bool unused)
{
    const bool on_disk = snapshot_is_in(snapshot, TIER_DISK);
    const bool needs_no_file = snapshot_tier(snapshot, TIER_DEVICE) < TIER_DISK || snapshot->blank;
    const bool unsaved = snapshot->saves == 0;
    const bool is_spare = needs_no_file && !snapshot->was_put && !snapshot_has_pages(snapshot);
    const bool may_give_way =
        unsaved ? on_disk && !is_spare && !unused && needs_no_file
                : !snapshot->page && snapshot->asked_saves == 0 && (needs_no_file || unused);
    set_on(cache, snapshot, SNAPSHOTS_SPARE_FILE, unsaved && on_disk && is_spare);
    set_on(cache, snapshot, SNAPSHOTS_EVICTABLE_FILE,
           unsaved && unused && !is_spare && (on_disk || snapshot_has_pages(snapshot)));
    set_on(cache, snapshot, SNAPSHOTS_AUTO_SAVED, may_give_way);
}

static void reconsider_alone(struct cache *cache, struct snapshot *snapshot)
{
    if (snapshot->savers == 0)
        prune_files(cache, snapshot);
    ledger_subtract(&cache->ledger.promised, snapshot->claim);
    snapshot->claim = claim_of(cache, snapshot);
    ledger_add(&cache->ledger.promised, snapshot->claim);

    const bool on_device = snapshot->in_memory[TIER_DEVICE];
    const bool on_host = snapshot->in_memory[TIER_HOST];
    const bool on_disk = snapshot_is_in(snapshot, TIER_DISK);
    const bool unused = snapshot_is_unused(snapshot);
    set_on(cache, snapshot, SNAPSHOTS_ON_DEVICE, on_device);
    set_on(cache, snapshot, SNAPSHOTS_ON_HOST, on_host);
    set_on(cache, snapshot, SNAPSHOTS_REDUNDANT, on_device + on_host + on_disk > 1);
    set_on(cache, snapshot, SNAPSHOTS_EVICTABLE,
           unused && snapshot->saves == 0 && !snapshot->blank);
    choose_disk_lists(cache, snapshot, unused);
}

static struct demand demand_of(const struct snapshot *snapshot)
{
    struct demand demand = {snapshot->holds + snapshot->standing > 0,
                            snapshot->saves + snapshot->savers > 0, snapshot->asked_saves > 0};
    const struct disk_file *file = NULL;
    LIST_FOREACH (file, &snapshot->files, siblings)
        demand.saves |= !snapshot->page && file->wanted > FILE_SCRATCH;
    return demand;
}

/* Passes a change of demand down a chain, for as far as it changes anything. */
static void change_demand(struct cache *cache, struct snapshot *page, struct demand before,
                          struct demand after)
{
    for (; page && memcmp(&before, &after, sizeof after) != 0; page = page->below) {
        page->holds += after.holds - before.holds;
        page->saves += after.saves - before.saves;
        page->asked_saves += after.asked_saves - before.asked_saves;
        reconsider_alone(cache, page);
        before = page->demand;
        after = page->demand = demand_of(page);
    }
}

static void demand_below(struct cache *cache, struct snapshot *snapshot, struct demand demand)
{
    for (size_t chain = 0; chain < snapshot_chain_count(snapshot); chain++)
        change_demand(cache, snapshot_chain(snapshot, chain), snapshot->demand, demand);
    snapshot->demand = demand;
}

void snapshot_reconsider(struct cache *cache, struct snapshot *snapshot)
{
    reconsider_alone(cache, snapshot);
    demand_below(cache, snapshot, demand_of(snapshot));
}

void snapshot_set_below(struct cache *cache, struct snapshot *snapshot, struct snapshot *below)
{
    struct snapshot *old = snapshot->below;
    demand_below(cache, snapshot, (struct demand){0});
    snapshot->below = snapshot_retain(cache, below);
    snapshot_reconsider(cache, snapshot);
    snapshot_release(cache, old);
}

struct snapshot *snapshot_retain(struct cache *cache, struct snapshot *snapshot)
{
    snapshot->references++;
    snapshot_reconsider(cache, snapshot);
    return snapshot;
}

static void empty(struct cache *cache, struct snapshot *snapshot)
{
    for (enum tier tier = TIER_DEVICE; tier < TIER_DISK; tier++)
        if (snapshot->in_memory[tier])
            snapshot_drop_copy(cache, snapshot, tier);
    while (!LIST_EMPTY(&snapshot->files))
        discard(cache, LIST_FIRST(&snapshot->files), FILE_GONE);
    snapshot_reconsider(cache, snapshot);
}

static void destroy(struct cache *cache, struct snapshot *snapshot)
{
    if (snapshot->page && snapshot->page->is_named)
        table_remove(&cache->pages, &snapshot->page->link);
    if (snapshot->page) {
        cache->page_count--;
        cache->page_bytes -= snapshot->bytes;
        cache->ledger.token_bytes -= record_bytes(snapshot->page);
    }
    model_release(snapshot->model);
    free((void *)snapshot->attachments.entries);
    free((void *)snapshot->paging.layout);
    free(snapshot->page);
    free(snapshot);
}

static void release_chain(struct cache *cache, struct snapshot *page)
{
    while (page && --page->references == 0) {
        struct snapshot *below = page->below;
        empty(cache, page);
        destroy(cache, page);
        page = below;
    }
    if (page)
        snapshot_reconsider(cache, page);
}

void snapshot_release(struct cache *cache, struct snapshot *snapshot)
{
    if (!snapshot)
        return;
    if (--snapshot->references > 0) {
        snapshot_reconsider(cache, snapshot);
        return;
    }
    empty(cache, snapshot);
    for (size_t chain = 0; chain < snapshot_chain_count(snapshot); chain++)
        release_chain(cache, snapshot_chain(snapshot, chain));
    destroy(cache, snapshot);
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
    FOR_EACH_PAGE (page, snapshot) {
        page->used_ms = cache->now_ms;
        rank(cache, page, ++cache->uses);
    }
}

void snapshot_mark_cold(struct cache *cache, struct snapshot *snapshot)
{
    set_on(cache, snapshot, SNAPSHOTS_EVICTABLE, false);
    set_on(cache, snapshot, SNAPSHOTS_EVICTABLE_FILE, false);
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
    if (tier == TIER_HOST)
        snapshot->left_host = ++cache->host_drops;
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

enum tier snapshot_slowest_tier(const struct snapshot *snapshot)
{
    enum tier slowest = snapshot_tier(snapshot, TIER_DEVICE);
    FOR_EACH_PAGE (page, snapshot)
        if (snapshot_tier(page, TIER_DEVICE) > slowest)
            slowest = snapshot_tier(page, TIER_DEVICE);
    return slowest;
}

struct room snapshot_room(const struct cache *cache, const struct snapshot *snapshot)
{
    return snapshot->page
               ? ledger_page_room(cache, snapshot->bytes, snapshot->extra_bytes)
               : ledger_room(cache, snapshot->model, snapshot->bytes, snapshot->extra_bytes);
}

size_t snapshot_file_bytes(const struct snapshot *snapshot)
{
    const size_t bytes = snapshot->bytes + snapshot->extra_bytes;
    return snapshot->page ? ledger_page_file_bytes(bytes)
                          : ledger_file_bytes(snapshot->model, bytes);
}

static struct room unclaimed_room(const struct cache *cache, const struct snapshot *snapshot)
{
    const bool claimed = snapshot->claim.bytes + snapshot->claim.disk_bytes > 0;
    return claimed ? (struct room){0} : snapshot_room(cache, snapshot);
}

struct room snapshot_holding_room(const struct cache *cache, const struct snapshot *snapshot)
{
    struct room room = unclaimed_room(cache, snapshot);
    FOR_EACH_PAGE (page, snapshot)
        ledger_add(&room, unclaimed_room(cache, page));
    return room;
}

struct room snapshot_standing_room(const struct cache *cache, const struct snapshot *snapshot)
{
    return snapshot_has_cargo(snapshot) ? snapshot_holding_room(cache, snapshot) : (struct room){0};
}

struct room snapshot_own_pages_claim(const struct snapshot *snapshot)
{
    struct room claim = {0};
    FOR_EACH_PAGE (page, snapshot) {
        if (page->references > 1)
            break;
        ledger_add(&claim, page->claim);
    }
    return claim;
}

char *snapshot_address(const struct cache *cache, const struct snapshot *snapshot)
{
    const enum tier tier = snapshot_tier(snapshot, TIER_DEVICE);
    return tier < TIER_DISK ? place_address(cache, snapshot->places[tier]) : NULL;
}
