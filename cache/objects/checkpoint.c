#include "cache/objects/checkpoint.h"

#include "cache/cache.h"

#include <assert.h>
#include <stdlib.h>

#define PREVIOUS(checkpoint) TAILQ_PREV(checkpoint, checkpoint_list, link)
#define LATEST(sequence) TAILQ_LAST(&(sequence)->checkpoints, checkpoint_list)

struct checkpoint *checkpoint_create(struct cache *cache, struct snapshot *snapshot,
                                     struct prompt *tokens, struct error *error)
{
    struct checkpoint *checkpoint = malloc(sizeof *checkpoint);
    if (!checkpoint) {
        error_set(error, RECURD_NO_MEMORY, "no memory for a checkpoint");
        return NULL;
    }
    const uint64_t serial = cache_next_serial(cache);
    *checkpoint = (struct checkpoint){.snapshot = snapshot_retain(cache, snapshot),
                                      .tokens = prompt_retain(tokens),
                                      .serial = serial,
                                      .edition = serial,
                                      .position = snapshot->positions[0],
                                      .references = 1,
                                      .whole = true};
    for (int32_t layer = 1; layer < snapshot->model->layer_count; layer++) {
        checkpoint->whole &= snapshot->positions[layer] == snapshot->positions[0];
        if (snapshot->positions[layer] < checkpoint->position)
            checkpoint->position = snapshot->positions[layer];
    }
    if (tokens && tokens->checkpoints++ == 0)
        cache->token_bytes += tokens->count * sizeof(int32_t);
    if (tokens && !snapshot->has_tokens)
        snapshot->extra_bytes += tokens->count * sizeof(int32_t);
    snapshot->has_tokens |= tokens != NULL;
    return checkpoint;
}

void checkpoint_release(struct cache *cache, struct checkpoint *checkpoint)
{
    if (!checkpoint || --checkpoint->references > 0)
        return;
    struct prompt *tokens = checkpoint->tokens;
    if (tokens && --tokens->checkpoints == 0)
        cache->token_bytes -= tokens->count * sizeof(int32_t);
    prompt_release(tokens);
    for (int32_t i = 0; checkpoint->drafts && i < checkpoint->snapshot->model->layer_count; i++)
        free((void *)checkpoint->drafts[i].data);
    free(checkpoint->drafts);
    snapshot_release(cache, checkpoint->snapshot);
    free(checkpoint);
}

static int64_t gap_before(const struct checkpoint *checkpoint)
{
    const struct checkpoint *previous = checkpoint->owner ? PREVIOUS(checkpoint) : NULL;
    const int64_t from = previous ? previous->position : 0;
    return checkpoint->position - (from <= checkpoint->position ? from : 0);
}

static void limit_history(struct cache *cache, struct sequence *sequence,
                          const struct checkpoint *spared)
{
    struct checkpoint *cheapest = NULL;
    struct checkpoint *each = NULL;
    int32_t count = 0;
    if (sequence->checkpoint_count <= CHECKPOINT_MOST)
        return;
    TAILQ_FOREACH (each, &sequence->checkpoints, link) {
        count += !each->saved;
        if (each != spared && !each->saved && !each->held && each->references == 1 &&
            (!cheapest || gap_before(each) < gap_before(cheapest)))
            cheapest = each;
    }
    if (count > CHECKPOINT_MOST && cheapest)
        checkpoint_disown(cache, cheapest);
}

static bool follows(const struct checkpoint *a, const struct checkpoint *b)
{
    return a->serial != b->serial ? a->serial > b->serial : a->edition > b->edition;
}

void checkpoint_list(struct cache *cache, struct checkpoint *checkpoint, struct sequence *owner)
{
    struct snapshot *snapshot = checkpoint->snapshot;
    struct checkpoint *before = owner ? LATEST(owner) : NULL;
    while (before && follows(before, checkpoint))
        before = PREVIOUS(before);
    struct checkpoint_list *list = owner ? &owner->checkpoints : &cache->orphans;
    if (before)
        TAILQ_INSERT_AFTER(list, before, checkpoint, link);
    else
        TAILQ_INSERT_HEAD(list, checkpoint, link);
    checkpoint->owner = owner;
    checkpoint->listed = true;
    checkpoint->references++;
    cache->checkpoint_count++;

    LIST_INSERT_HEAD(&snapshot->checkpoints, checkpoint, snapshot_link);
    if (snapshot->checkpoint_count++ == 0)
        snapshot->cost = gap_before(checkpoint);
    snapshot->spilled = NULL;
    snapshot_reconsider(cache, snapshot);
    if (owner) {
        owner->checkpoint_count++;
        limit_history(cache, owner, checkpoint);
    }
}

void checkpoint_index(struct cache *cache, struct checkpoint *checkpoint)
{
    if (!checkpoint->tokens || !checkpoint->whole || checkpoint->indexed)
        return;
    struct snapshot *snapshot = checkpoint->snapshot;
    struct checkpoint *rival = prefixes_find(&cache->prefixes, snapshot->model, checkpoint->tokens);
    if (rival && rival->position == checkpoint->position) {
        const size_t attached = snapshot->attachments.count;
        const size_t rival_attached = rival->snapshot->attachments.count;
        if (rival_attached > attached ||
            (rival_attached == attached && rival->disk_file && !checkpoint->disk_file))
            return;
        snapshot->cost = rival->snapshot->cost;
        if (rival->owner)
            prefixes_remove(&cache->prefixes, rival);
        else
            checkpoint_drop(cache, rival);
    } else {
        snapshot->cost = checkpoint->position - (rival ? rival->position : 0);
    }
    prefixes_add(&cache->prefixes, checkpoint);
}

struct checkpoint *checkpoint_inherit(struct cache *cache, const struct checkpoint *checkpoint,
                                      struct sequence *heir, struct error *error)
{
    struct checkpoint *copy =
        checkpoint_create(cache, checkpoint->snapshot, checkpoint->tokens, error);
    if (!copy)
        return NULL;
    copy->inherited = true;
    checkpoint_list(cache, copy, heir);
    copy->references--;
    return copy;
}

void checkpoint_set_held(struct cache *cache, struct checkpoint *checkpoint, bool held)
{
    struct snapshot *snapshot = checkpoint->snapshot;
    if (checkpoint->held == held)
        return;
    checkpoint->held = held;
    snapshot->holds += held ? 1 : -1;
    if (snapshot->holds == held)
        budget_count(&cache->budget.promised, snapshot->model, snapshot->bytes, held);
    snapshot_reconsider(cache, snapshot);
}

void checkpoint_release_holds(struct cache *cache, struct checkpoint *latest)
{
    for (struct checkpoint *each = PREVIOUS(latest); each; each = PREVIOUS(each))
        checkpoint_set_held(cache, each, false);
}

void checkpoint_set_file(struct cache *cache, struct checkpoint *checkpoint,
                         struct disk_file *disk_file)
{
    if (checkpoint->saved) {
        checkpoint->snapshot->saves--;
        cache->state_dir.saved_bytes -= checkpoint->disk_file->bytes;
    }
    if (checkpoint->disk_file)
        checkpoint->disk_file->checkpoint = NULL;
    checkpoint->disk_file = disk_file;
    checkpoint->saved = disk_file && disk_file->wanted >= FILE_AUTO ? disk_file->wanted : 0;
    if (disk_file)
        disk_file->checkpoint = checkpoint;
    if (checkpoint->saved) {
        checkpoint->snapshot->saves++;
        cache->state_dir.saved_bytes += disk_file->bytes;
    }
    snapshot_reconsider(cache, checkpoint->snapshot);
}

static void leave_list(struct cache *cache, struct checkpoint *checkpoint, enum file_role role)
{
    struct sequence *owner = checkpoint->owner;
    struct disk_file *disk_file = checkpoint->disk_file;
    TAILQ_REMOVE(owner ? &owner->checkpoints : &cache->orphans, checkpoint, link);
    checkpoint->owner = NULL;
    checkpoint_set_held(cache, checkpoint, false);
    if (disk_file) {
        state_dir_rename(&cache->state_dir, disk_file, role);
        checkpoint_set_file(cache, checkpoint, role == FILE_SCRATCH ? NULL : disk_file);
    }
    if (owner) {
        owner->checkpoint_count--;
        if (owner->clean_checkpoint == checkpoint)
            owner->clean_checkpoint = NULL;
    }
}

/* Its file lives on as scratch for as long as the snapshot does, since a branch may need it. */
void checkpoint_drop(struct cache *cache, struct checkpoint *checkpoint)
{
    assert(checkpoint->listed);
    leave_list(cache, checkpoint, FILE_SCRATCH);
    if (checkpoint->indexed)
        prefixes_remove(&cache->prefixes, checkpoint);
    LIST_REMOVE(checkpoint, snapshot_link);
    checkpoint->snapshot->checkpoint_count--;
    snapshot_reconsider(cache, checkpoint->snapshot);
    checkpoint->listed = false;
    cache->checkpoint_count--;
    checkpoint_release(cache, checkpoint);
}

void checkpoint_disown(struct cache *cache, struct checkpoint *checkpoint)
{
    if (!checkpoint->indexed) {
        checkpoint_drop(cache, checkpoint);
        return;
    }
    leave_list(cache, checkpoint, FILE_PREFIX);
    TAILQ_INSERT_HEAD(&cache->orphans, checkpoint, link);
}

void checkpoint_disown_after(struct cache *cache, struct sequence *sequence,
                             const struct checkpoint *last)
{
    for (struct checkpoint *each = LATEST(sequence), *previous; each != last; each = previous) {
        previous = PREVIOUS(each);
        checkpoint_disown(cache, each);
    }
}

void checkpoint_drop_all_of(struct cache *cache, struct snapshot *snapshot)
{
    for (struct checkpoint *each = LIST_FIRST(&snapshot->checkpoints), *next; each; each = next) {
        next = LIST_NEXT(each, snapshot_link);
        checkpoint_drop(cache, each);
    }
}

/* An automatic save never pushes out one that was asked for. */
void checkpoint_trim_saves(struct cache *cache, struct sequence *sequence)
{
    int64_t saves = 0;
    int64_t asked = 0;
    const struct checkpoint *next = NULL; /* the save that follows */
    for (struct checkpoint *each = LATEST(sequence), *previous; each; each = previous) {
        previous = PREVIOUS(each);
        if (!each->saved)
            continue;
        const bool superseded =
            next && (!each->whole || (next->whole && next->position == each->position &&
                                      next->saved >= each->saved));
        const int64_t later = each->saved == FILE_SAVE ? asked : saves;
        if (!each->saving && (superseded || later >= cache->config.keep_saves)) {
            checkpoint_disown(cache, each);
            continue;
        }
        next = each;
        saves += each->whole;
        asked += each->saved == FILE_SAVE;
    }
}

struct checkpoint *checkpoint_before(const struct sequence *sequence, int64_t position)
{
    struct checkpoint *each = LATEST(sequence);
    while (each && (!each->whole || each->position > position))
        each = PREVIOUS(each);
    return each;
}

struct checkpoint *checkpoint_at(const struct sequence *sequence, int64_t position)
{
    struct checkpoint *found = checkpoint_before(sequence, position);
    return found && found->position == position ? found : NULL;
}

struct checkpoint *checkpoint_latest_save(const struct sequence *sequence)
{
    struct checkpoint *each = LATEST(sequence);
    while (each && !each->saved)
        each = PREVIOUS(each);
    return each;
}
