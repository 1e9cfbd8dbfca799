/* Counts the cache's objects afresh, and holds the ledger and the tiers to that count. */
#include "cache/objects/ledger.h"
#include "protocol/base/size.h"
#include "tests/sim/sim.h"

#include <assert.h>
#include <string.h>

enum {
    MOST_SNAPSHOTS = 2048,
    MOST_HOLDS = 64
};

struct recount {
    struct sim *sim;
    struct room promised;
    struct room fixed;
    size_t reserved_disk_bytes;
    size_t draft_bytes;
    size_t taken[TIER_DISK];
    size_t overflow_bytes;
    size_t hold_count;
    const struct hold *holds[MOST_HOLDS];

    size_t count;
    struct tally {
        const struct snapshot *snapshot;
        bool kept;  /* it is held, or a sequence stands on its attachments or its pages */
        bool saved; /* as a caller asked */
    } snapshots[MOST_SNAPSHOTS];
};

static struct tally *tally_of(struct recount *self, const struct snapshot *snapshot)
{
    size_t i = 0;
    while (i < self->count && self->snapshots[i].snapshot != snapshot)
        i++;
    assert(i < MOST_SNAPSHOTS);
    if (i == self->count)
        self->snapshots[self->count++] = (struct tally){snapshot};
    return &self->snapshots[i];
}

static void keep_pages(struct recount *self, const struct snapshot *snapshot)
{
    FOR_EACH_PAGE (page, snapshot)
        tally_of(self, page)->kept = true;
}

static void keep(struct recount *self, const struct snapshot *snapshot)
{
    tally_of(self, snapshot)->kept = true;
    keep_pages(self, snapshot);
}

static void count_hold(struct recount *self, const struct hold *hold)
{
    for (size_t i = 0; i < self->hold_count; i++)
        hold = self->holds[i] == hold ? NULL : hold;
    if (!hold)
        return;
    assert(self->hold_count < MOST_HOLDS);
    self->holds[self->hold_count++] = hold;
    ledger_add(&self->promised, hold->claim);
    for (size_t i = 0; i < hold->count; i++)
        if (hold->held[i])
            keep(self, hold->held[i]);
}

static void count_place(struct recount *self, struct place place)
{
    *(place.overflow ? &self->overflow_bytes : &self->taken[place.tier]) += place.slot.extent.bytes;
}

static void count_sequence(struct recount *self, const struct sequence *sequence)
{
    const struct cache *cache = self->sim->cache;
    ledger_add(&self->promised, ledger_slot_room(cache, sequence->model));
    if (sequence->pinned || sequence->lease.phase != LEASE_NONE)
        ledger_add(&self->fixed, ledger_slot_room(cache, sequence->model));
    if (sequence->resident)
        count_place(self, (struct place){TIER_DEVICE, sequence->slot});
    if (sequence->backing && snapshot_has_cargo(sequence->backing))
        keep(self, sequence->backing);
    for (int32_t layer = 0; layer < PLAIN_LAYERS; layer++)
        self->draft_bytes += sequence->layers[layer].draft.bytes;

    const struct checkpoint *each = NULL;
    TAILQ_FOREACH (each, &sequence->checkpoints, link) {
        if (each == sequence->held)
            keep(self, each->snapshot);
        if (each->saved == FILE_SAVE) {
            tally_of(self, each->snapshot)->saved = true;
            FOR_EACH_PAGE (page, each->snapshot)
                tally_of(self, page)->saved = true;
        }
        sim_require(self->sim, !snapshot_is_lost(each->snapshot) && page_all_there(each->snapshot),
                    "a checkpoint has no copy, or lacks a page");
    }
    TAILQ_FOREACH (each, &sequence->scheduled_checkpoints, link) {
        tally_of(self, each->snapshot)->kept = true;
        if (each->snapshot->in_memory[TIER_DEVICE])
            ledger_add(&self->fixed, snapshot_room(cache, each->snapshot));
    }
}

static void count_all(struct recount *self)
{
    const struct cache *cache = self->sim->cache;
    for (int32_t number = 0; number < cache->number_count; number++)
        if (cache->by_number[number])
            count_sequence(self, cache->by_number[number]);
    const struct cache_op *op = NULL;
    TAILQ_FOREACH (op, &cache->ops, link)
        count_hold(self, op->hold);
    for (const struct name *name = self->sim->names; name < self->sim->names + SIM_IDS; name++)
        count_hold(self, name->life ? name->life->offer : NULL);
    for (const struct tally *each = self->snapshots; each < self->snapshots + self->count; each++)
        ledger_add(&self->promised,
                   each->saved ? (struct room){.disk_bytes = snapshot_disk_bytes(each->snapshot)}
                               : snapshot_room(cache, each->snapshot));

    const struct snapshot *snapshot = NULL;
    TAILQ_FOREACH (snapshot, &cache->snapshots[SNAPSHOTS_ON_DEVICE], links[SNAPSHOTS_ON_DEVICE])
        count_place(self, snapshot->places[TIER_DEVICE]);
    TAILQ_FOREACH (snapshot, &cache->snapshots[SNAPSHOTS_ON_HOST], links[SNAPSHOTS_ON_HOST])
        count_place(self, snapshot->places[TIER_HOST]);
    TAILQ_FOREACH (op, &cache->ops, link) {
        ledger_add(&self->promised, op->claim);
        self->reserved_disk_bytes += op->reserved_disk_bytes;
        if (op->request.has_place)
            count_place(self, op->request.place);
    }
}

static bool is_same(struct room a, struct room b)
{
    return a.bytes == b.bytes && a.device_bytes == b.device_bytes && a.file_bytes == b.file_bytes &&
           a.slots == b.slots && a.disk_bytes == b.disk_bytes;
}

void sim_recount(struct sim *sim)
{
    static struct recount self;
    const struct cache *cache = sim->cache;
    const struct ledger *ledger = &cache->ledger;
    memset(&self, 0, offsetof(struct recount, snapshots));
    self.sim = sim;
    count_all(&self);
    sim_require(sim, is_same(self.promised, ledger->promised),
                "the ledger has promised %zu + %zu bytes, but a recount finds %zu + %zu",
                ledger->promised.bytes, ledger->promised.disk_bytes, self.promised.bytes,
                self.promised.disk_bytes);
    sim_require(sim,
                is_same(self.fixed, ledger->fixed) && self.draft_bytes == ledger->draft_bytes &&
                    self.reserved_disk_bytes == ledger->reserved_disk_bytes,
                "the ledger miscounts what is fixed, drafted or reserved on the disk");
    sim_require(sim,
                self.taken[TIER_DEVICE] + cache->pool.extents.free_bytes ==
                        cache->pool.capacity_bytes &&
                    self.taken[TIER_HOST] + cache->host.extents.free_bytes == cache->host.bytes &&
                    self.overflow_bytes == ledger->overflow_bytes,
                "memory is taken that nothing holds");
    if (ledger->overflow_bytes > sim->report.most_overflow_bytes)
        sim->report.most_overflow_bytes = ledger->overflow_bytes;
}

static void own_pages(struct recount *self, const struct checkpoint_list *list)
{
    const struct checkpoint *each = NULL;
    TAILQ_FOREACH (each, list, link) {
        keep_pages(self, each->snapshot);
        FOR_EACH_PAGE (page, each->snapshot)
            sim_require(self->sim, !each->file || page_is_written(page) || self->sim->plan->rots,
                        "a checkpoint has a file, but one of its pages has none");
    }
}

void sim_recount_pages(struct sim *sim)
{
    static struct recount self;
    const struct cache *cache = sim->cache;
    memset(&self, 0, offsetof(struct recount, snapshots));
    self.sim = sim;
    own_pages(&self, &cache->orphans);
    int64_t cursor = 0;
    for (const struct sequence *each; (each = cache_next(cache, &cursor));) {
        own_pages(&self, &each->checkpoints);
        own_pages(&self, &each->retired);
        if (each->backing)
            keep_pages(&self, each->backing);
    }
    for (const struct name *name = sim->names; name < sim->names + SIM_IDS; name++)
        count_hold(&self, name->life ? name->life->offer : NULL);
    int64_t owned = 0;
    int64_t unclaimed_files = 0;
    for (const struct tally *each = self.snapshots; each < self.snapshots + self.count; each++) {
        owned += each->snapshot->page != NULL;
        unclaimed_files -= each->snapshot->page && snapshot_is_in(each->snapshot, TIER_DISK);
    }
    const struct drive_folder *folder = &sim->machine->drive.now;
    for (size_t i = 0; i < folder->count; i++)
        unclaimed_files += strstr(folder->entries[i].name, ".page.") != NULL;
    sim_require(sim, owned == cache->page_count, "a page has no owner");
    sim_require(sim, unclaimed_files == 0 || !STAILQ_EMPTY(&cache->state_dir.stale),
                "the pages and their files differ in number");
}

static uint64_t mix_history(uint64_t hash, const struct checkpoint_list *list)
{
    const struct checkpoint *each = NULL;
    TAILQ_FOREACH (each, list, link)
        if (each->kind != CHECKPOINT_HIDDEN || each->saved)
            hash = synth_bits(synth_bits(hash, each->edition), 2U * each->saved + each->held);
    return hash;
}

uint64_t sim_fingerprint(const struct sim *sim)
{
    uint64_t hash = mix_history((uint64_t)sim->cache->counters.evictions, &sim->cache->orphans);
    int64_t cursor = 0;
    for (const struct sequence *each; (each = cache_next(sim->cache, &cursor));) {
        hash = mix_history(synth_bits(hash, each->epoch), &each->checkpoints);
        hash = mix_history(hash, &each->retired);
        for (int32_t layer = 0; layer < PLAIN_LAYERS && each->lease.phase == LEASE_NONE; layer++)
            hash = synth_bits(hash, (uint64_t)each->layers[layer].position);
    }
    return hash;
}
