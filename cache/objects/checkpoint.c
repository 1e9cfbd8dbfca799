#include "cache/objects/checkpoint.h"

#include "cache/objects/ledger.h"
#include "cache/objects/page.h"

#include <assert.h>
#include <stdlib.h>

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
    if (tokens && tokens->run->checkpoints++ == 0)
        cache->ledger.token_bytes += tokens->run->capacity * sizeof(int32_t);
    cache->ledger.token_bytes += tokens ? prompt_context_bytes(tokens) : 0;
    if (!snapshot->has_tokens)
        snapshot->extra_bytes += prompt_file_bytes(tokens, snapshot->paging.page_tokens > 0);
    snapshot->has_tokens |= tokens != NULL;
    return checkpoint;
}

void checkpoint_release(struct cache *cache, struct checkpoint *checkpoint)
{
    if (!checkpoint || --checkpoint->references > 0)
        return;
    struct prompt *tokens = checkpoint->tokens;
    if (tokens && --tokens->run->checkpoints == 0)
        cache->ledger.token_bytes -= tokens->run->capacity * sizeof(int32_t);
    cache->ledger.token_bytes -= tokens ? prompt_context_bytes(tokens) : 0;
    prompt_release(tokens);
    for (int32_t i = 0; checkpoint->drafts && i < checkpoint->snapshot->model->layer_count; i++)
        free((void *)checkpoint->drafts[i].data);
    free(checkpoint->drafts);
    snapshot_release(cache, checkpoint->snapshot);
    free(checkpoint);
}

struct prompt *checkpoint_share_tokens(const struct sequence *sequence, struct prompt *tokens)
{
    const struct checkpoint *earlier = sequence && tokens ? CHECKPOINT_LATEST(sequence) : NULL;
    while (earlier && !earlier->tokens)
        earlier = CHECKPOINT_PREVIOUS(earlier);
    return prompt_share(tokens, earlier && !earlier->inherited ? earlier->tokens : NULL);
}

struct prompt *checkpoint_share_orphan_tokens(const struct cache *cache, const struct model *model,
                                              struct prompt *tokens)
{
    const struct checkpoint *earlier = tokens ? checkpoint_match(cache, model, tokens) : NULL;
    return prompt_share(tokens, earlier && !earlier->home ? earlier->tokens : NULL);
}

static int64_t gap_before(const struct checkpoint *checkpoint)
{
    const struct checkpoint *previous = checkpoint->owner ? CHECKPOINT_PREVIOUS(checkpoint) : NULL;
    const int64_t from = previous ? previous->position : 0;
    return checkpoint->position - (from <= checkpoint->position ? from : 0);
}

static void limit_history(struct cache *cache, const struct checkpoint *spared)
{
    struct checkpoint *cheapest = NULL;
    struct checkpoint *each = NULL;
    int32_t count = 0;
    if (spared->owner->checkpoint_count <= CHECKPOINT_MOST || spared->kind == CHECKPOINT_HIDDEN)
        return;
    TAILQ_FOREACH (each, &spared->owner->checkpoints, link) {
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
    struct checkpoint *before = owner ? CHECKPOINT_LATEST(owner) : NULL;
    while (before && follows(before, checkpoint))
        before = CHECKPOINT_PREVIOUS(before);
    struct checkpoint_list *list = owner ? &owner->checkpoints : &cache->orphans;
    if (before)
        TAILQ_INSERT_AFTER(list, before, checkpoint, link);
    else
        TAILQ_INSERT_HEAD(list, checkpoint, link);
    checkpoint->owner = checkpoint->home = owner;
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
        limit_history(cache, checkpoint);
    }
}

void checkpoint_reveal(struct cache *cache, struct checkpoint *checkpoint)
{
    checkpoint->kind = CHECKPOINT_ASKED;
    limit_history(cache, checkpoint);
}

/* The first of the twins that has the paging, if one is given, and is an orphan, if that is asked.
 */
static struct checkpoint *find_twin(struct checkpoint *best, const struct paging *paging,
                                    bool orphan)
{
    struct checkpoint *each = best;
    while ((paging && !paging_equal(&each->snapshot->paging, paging)) || (orphan && each->home))
        if ((each = each->next_twin) == best)
            return NULL;
    return each;
}

struct checkpoint *checkpoint_match_paged(const struct cache *cache, const struct model *model,
                                          const struct prompt *prompt, size_t most,
                                          const struct paging *paging)
{
    for (struct prefix_entry *entry; (entry = prefixes_find(&cache->prefixes, model, prompt, most));
         most = entry->tokens->count - 1) {
        struct checkpoint *found =
            find_twin(TABLE_ENTRY(entry, struct checkpoint, prefix), paging, false);
        if (found || entry->tokens->count == 0)
            return found;
    }
    return NULL;
}

struct checkpoint *checkpoint_match(const struct cache *cache, const struct model *model,
                                    const struct prompt *prompt)
{
    return checkpoint_match_paged(cache, model, prompt, prompt->count, NULL);
}

struct checkpoint *checkpoint_find_orphan(const struct cache *cache, const struct model *model,
                                          const struct prompt *tokens, const struct paging *paging)
{
    struct checkpoint *best = checkpoint_match(cache, model, tokens);
    return best && best->tokens->count == tokens->count ? find_twin(best, paging, true) : NULL;
}

void checkpoint_set_unwritten(struct cache *cache, struct checkpoint *checkpoint, bool unwritten)
{
    if (unwritten && !checkpoint->unwritten)
        TAILQ_INSERT_TAIL(&cache->unwritten, checkpoint, unwritten_link);
    else if (!unwritten && checkpoint->unwritten)
        TAILQ_REMOVE(&cache->unwritten, checkpoint, unwritten_link);
    checkpoint->unwritten = unwritten;
}

static bool is_better(const struct checkpoint *a, const struct checkpoint *b)
{
    const size_t attached = a->snapshot->attachments.count;
    const size_t b_attached = b->snapshot->attachments.count;
    if (!a->snapshot->below != !b->snapshot->below)
        return a->snapshot->below != NULL;
    return attached != b_attached ? attached > b_attached : a->file && !b->file;
}

/* Whether look-ups lose nothing without `twin`, for as long as it would have stayed. */
static bool stands_in_for(const struct checkpoint *best, const struct checkpoint *twin)
{
    return best != twin && paging_equal(&best->snapshot->paging, &twin->snapshot->paging) &&
           (best->shared || (!twin->shared && best->home == twin->home));
}

/* Only the best of the twins is in the table. A twin that has no other use is dropped. */
void checkpoint_index(struct cache *cache, struct checkpoint *checkpoint)
{
    if (!checkpoint->tokens || !checkpoint->whole || checkpoint_is_indexed(checkpoint))
        return;
    struct snapshot *snapshot = checkpoint->snapshot;
    struct checkpoint *rival = checkpoint_match(cache, snapshot->model, checkpoint->tokens);
    if (!rival || rival->position != checkpoint->position) {
        snapshot->cost = checkpoint->position - (rival ? rival->position : 0);
        checkpoint->next_twin = checkpoint->previous_twin = checkpoint;
        prefixes_add(&cache->prefixes, &checkpoint->prefix, snapshot->model, checkpoint->tokens);
        return;
    }
    const bool loses = is_better(rival, checkpoint) || checkpoint->inherited;
    if (loses && !checkpoint->home && stands_in_for(rival, checkpoint))
        return;
    checkpoint->previous_twin = rival;
    checkpoint->next_twin = rival->next_twin;
    rival->next_twin->previous_twin = checkpoint;
    rival->next_twin = checkpoint;
    if (loses)
        return;
    snapshot->cost = rival->snapshot->cost;
    prefixes_remove(&cache->prefixes, &rival->prefix);
    prefixes_add(&cache->prefixes, &checkpoint->prefix, snapshot->model, checkpoint->tokens);
    if (!rival->owner && stands_in_for(checkpoint, rival))
        checkpoint_drop(cache, rival);
}

struct checkpoint *checkpoint_shared_twin(struct checkpoint *first)
{
    struct checkpoint *found = NULL;
    struct checkpoint *each = first;
    do {
        if (each->shared && (!found || !each->home))
            found = each;
        each = each->next_twin;
    } while (each != first);
    return found;
}

void checkpoint_unindex(struct cache *cache, struct checkpoint *checkpoint)
{
    struct checkpoint *heir = checkpoint->previous_twin;
    if (!heir)
        return;
    heir->next_twin = checkpoint->next_twin;
    heir->next_twin->previous_twin = heir;
    checkpoint->next_twin = checkpoint->previous_twin = NULL;
    if (checkpoint->prefix.tokens && heir != checkpoint)
        prefixes_add(&cache->prefixes, &heir->prefix, heir->snapshot->model, heir->tokens);
    prefixes_remove(&cache->prefixes, &checkpoint->prefix);
}

void checkpoint_set_held(struct cache *cache, struct checkpoint *checkpoint, bool held)
{
    checkpoint->snapshot->holds += held - checkpoint->held;
    checkpoint->held = held;
    snapshot_reconsider(cache, checkpoint->snapshot);
}

void checkpoint_hold(struct cache *cache, struct checkpoint *checkpoint)
{
    struct sequence *owner = checkpoint->owner;
    if (owner->held && follows(owner->held, checkpoint)) {
        checkpoint_set_held(cache, checkpoint, false);
        return;
    }
    if (owner->held)
        checkpoint_set_held(cache, owner->held, false);
    owner->held = checkpoint->saved == FILE_SAVE ? NULL : checkpoint;
    checkpoint_set_held(cache, checkpoint, owner->held != NULL);
}

struct room checkpoint_held_room(const struct sequence *sequence)
{
    const struct snapshot *snapshot = sequence->held ? sequence->held->snapshot : NULL;
    if (!snapshot || snapshot->holds > 1 || snapshot->asked_saves > 0 ||
        (snapshot_has_cargo(snapshot) && snapshot->standing > (sequence->backing == snapshot)))
        return (struct room){0};
    struct room room = snapshot_own_pages_claim(snapshot);
    ledger_add(&room, snapshot->claim);
    return room;
}

static void count_save(struct cache *cache, const struct checkpoint *checkpoint, int32_t sign)
{
    if (!checkpoint->saved)
        return;
    checkpoint->snapshot->saves += sign;
    checkpoint->snapshot->asked_saves += checkpoint->saved == FILE_SAVE ? sign : 0;
    cache->state_dir.saved_bytes += (size_t)sign * checkpoint->file->bytes;
}

void checkpoint_set_file(struct cache *cache, struct checkpoint *checkpoint, struct disk_file *file,
                         enum file_role role)
{
    struct disk_file *old = checkpoint->file;
    count_save(cache, checkpoint, -1);
    if (old && old != file) {
        old->checkpoint = NULL;
        state_dir_rename(&cache->state_dir, old, old->is_link ? FILE_GONE : FILE_SCRATCH);
    }
    if (file) {
        file->checkpoint = checkpoint;
        state_dir_rename(&cache->state_dir, file, role);
    }
    checkpoint->file = file;
    checkpoint->saved = file && role >= FILE_AUTO ? role : 0;
    count_save(cache, checkpoint, 1);
    snapshot_reconsider(cache, checkpoint->snapshot);
}

/* A sequence that loses a save is saved again, if it can be. */
static void lose_file(struct cache *cache, struct checkpoint *checkpoint)
{
    if (checkpoint && checkpoint->saved && checkpoint == checkpoint_latest_save(checkpoint->owner))
        sequence_mark_unsaved(cache, checkpoint->owner);
    if (checkpoint)
        checkpoint_set_file(cache, checkpoint, NULL, FILE_SCRATCH);
}

static bool needs_page(const struct snapshot *snapshot, const struct snapshot *wanted)
{
    FOR_EACH_PAGE (page, snapshot)
        if (page == wanted)
            return true;
    return false;
}

static void drop_if_on_page(struct cache *cache, struct checkpoint_list *list,
                            const struct snapshot *page)
{
    for (struct checkpoint *each = TAILQ_FIRST(list), *next; each; each = next) {
        next = TAILQ_NEXT(each, link);
        if (!needs_page(each->snapshot, page))
            continue;
        each->snapshot->broken = true;
        lose_file(cache, each);
        checkpoint_drop(cache, each);
    }
}

/* A state is never served without its pages. */
static void lose_page(struct cache *cache, struct snapshot *page)
{
    page_forget_name(cache, page);
    drop_if_on_page(cache, &cache->orphans, page);
    for (int32_t number = 0; number < cache->number_count; number++) {
        struct sequence *sequence = cache->by_number[number];
        if (!sequence)
            continue;
        drop_if_on_page(cache, &sequence->checkpoints, page);
        drop_if_on_page(cache, &sequence->retired, page);
        if (sequence->backing && needs_page(sequence->backing, page))
            sequence->backing->broken = true;
    }
}

void checkpoint_discard_file(struct cache *cache, struct disk_file *file, enum file_role role)
{
    struct snapshot *snapshot = snapshot_retain(cache, file->snapshot);
    snapshot->savers++; /* or the file could be pruned half way */
    for (struct disk_file *link = LIST_FIRST(&file->links), *next; link; link = next) {
        next = LIST_NEXT(link, siblings);
        lose_file(cache, link->checkpoint);
    }
    lose_file(cache, file->checkpoint);
    snapshot_discard_file(cache, file, role);
    snapshot->savers--;
    if (snapshot_is_lost(snapshot) && snapshot->page)
        lose_page(cache, snapshot);
    else if (snapshot_is_lost(snapshot))
        checkpoint_drop_all_of(cache, snapshot);
    snapshot_release(cache, snapshot);
}

static void leave_list(struct cache *cache, struct checkpoint *checkpoint)
{
    struct sequence *owner = checkpoint->owner;
    struct checkpoint_list *others =
        checkpoint->home ? &checkpoint->home->retired : &cache->orphans;
    TAILQ_REMOVE(owner ? &owner->checkpoints : others, checkpoint, link);
    checkpoint->owner = checkpoint->home = NULL;
    checkpoint_set_held(cache, checkpoint, false);
    if (!owner)
        return;
    owner->checkpoint_count--;
    if (owner->held == checkpoint)
        owner->held = NULL;
    if (owner->clean_checkpoint == checkpoint)
        sequence_set_clean(owner, NULL);
}

void checkpoint_drop(struct cache *cache, struct checkpoint *checkpoint)
{
    assert(checkpoint->listed);
    leave_list(cache, checkpoint);
    checkpoint_unindex(cache, checkpoint);
    checkpoint_set_unwritten(cache, checkpoint, false);
    LIST_REMOVE(checkpoint, snapshot_link);
    checkpoint->snapshot->checkpoint_count--;
    checkpoint_set_file(cache, checkpoint, NULL, FILE_SCRATCH);
    checkpoint->listed = false;
    cache->checkpoint_count--;
    checkpoint_release(cache, checkpoint);
}

void checkpoint_drop_all_of(struct cache *cache, struct snapshot *snapshot)
{
    for (struct checkpoint *each = LIST_FIRST(&snapshot->checkpoints), *next; each; each = next) {
        next = LIST_NEXT(each, snapshot_link);
        checkpoint_drop(cache, each);
    }
}

static bool serves_look_ups(const struct cache *cache, const struct checkpoint *checkpoint)
{
    if (!checkpoint_is_indexed(checkpoint) || (!checkpoint->shared && checkpoint->home->deleted))
        return false;
    return checkpoint->prefix.tokens ||
           (checkpoint->shared &&
            !checkpoint_match(cache, checkpoint->snapshot->model, checkpoint->tokens)->shared);
}

void checkpoint_disown(struct cache *cache, struct checkpoint *checkpoint)
{
    struct sequence *home = checkpoint->shared ? NULL : checkpoint->home;
    if (!serves_look_ups(cache, checkpoint)) {
        checkpoint_drop(cache, checkpoint);
        return;
    }
    leave_list(cache, checkpoint);
    checkpoint_set_file(cache, checkpoint, checkpoint->file, home ? FILE_RETIRED : FILE_PREFIX);
    checkpoint->home = home;
    TAILQ_INSERT_HEAD(home ? &home->retired : &cache->orphans, checkpoint, link);
}

struct checkpoint *checkpoint_before(const struct sequence *sequence, int64_t position)
{
    struct checkpoint *each = CHECKPOINT_LATEST(sequence);
    while (each && (!checkpoint_is_visible(each) || each->position > position))
        each = CHECKPOINT_PREVIOUS(each);
    return each;
}

struct checkpoint *checkpoint_at(const struct sequence *sequence, int64_t position)
{
    struct checkpoint *found = checkpoint_before(sequence, position);
    return found && found->position == position ? found : NULL;
}

struct checkpoint *checkpoint_latest_whole(const struct sequence *sequence)
{
    struct checkpoint *each = CHECKPOINT_LATEST(sequence);
    while (each && !each->whole)
        each = CHECKPOINT_PREVIOUS(each);
    return each;
}

struct checkpoint *checkpoint_latest_save(const struct sequence *sequence)
{
    struct checkpoint *each = CHECKPOINT_LATEST(sequence);
    while (each && !each->saved)
        each = CHECKPOINT_PREVIOUS(each);
    return each;
}
