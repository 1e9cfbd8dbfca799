/* Selects sequences and shared prefixes, and describes them for listings. Nothing here can fail. */
#include "cache/cache.h"

#include <string.h>

static bool has_model(const struct cache_filter *filter, const struct model *model)
{
    return strcmp(model->tenant, filter->tenant) == 0 &&
           (!filter->model || strcmp(model->name, filter->model) == 0);
}

static bool has_salt(const struct checkpoint_list *list, const char *salt)
{
    const struct checkpoint *each = NULL;
    TAILQ_FOREACH (each, list, link)
        if (each->tokens && strcmp(each->tokens->salt, salt) == 0)
            return true;
    return false;
}

bool cache_filter_has_sequence(const struct cache_filter *filter, const struct sequence *sequence)
{
    const char *start = filter->id_prefix;
    const char *salt = filter->salt;
    return has_model(filter, sequence->model) &&
           (!start || strncmp(sequence->id, start, strlen(start)) == 0) &&
           (!salt || has_salt(&sequence->checkpoints, salt) || has_salt(&sequence->retired, salt) ||
            has_salt(&sequence->scheduled_checkpoints, salt));
}

bool cache_filter_has_prefix(const struct cache_filter *filter, const struct checkpoint *prefix)
{
    return !filter->id_prefix && has_model(filter, prefix->snapshot->model) &&
           (!filter->salt || strcmp(prefix->tokens->salt, filter->salt) == 0);
}

/* Its bytes and its pages', less those that this summary has counted. */
static size_t count_once(const struct cache *cache, struct snapshot *snapshot)
{
    size_t bytes = snapshot->counted_in == cache->summaries ? 0 : snapshot->bytes;
    snapshot->counted_in = cache->summaries;
    FOR_EACH_PAGE (page, snapshot) {
        if (page->counted_in == cache->summaries)
            break;
        page->counted_in = cache->summaries;
        bytes += page->bytes;
    }
    return bytes;
}

/* Checkpoints that share their token ids are neighbours in a list. */
static size_t list_bytes(const struct cache *cache, const struct checkpoint_list *list)
{
    size_t bytes = 0;
    const struct token_run *run = NULL;
    const struct checkpoint *each = NULL;
    TAILQ_FOREACH (each, list, link) {
        bytes += count_once(cache, each->snapshot);
        if (each->tokens && each->tokens->run != run) {
            run = each->tokens->run;
            bytes += run->count * sizeof(int32_t);
        }
    }
    return bytes;
}

static size_t held_bytes(struct cache *cache, const struct sequence *sequence)
{
    cache->summaries++;
    size_t bytes =
        sequence->backing ? count_once(cache, sequence->backing) : sequence->model->slot_bytes;
    bytes += list_bytes(cache, &sequence->checkpoints);
    bytes += list_bytes(cache, &sequence->retired);
    return bytes + list_bytes(cache, &sequence->scheduled_checkpoints);
}

struct list_entry cache_summary(struct cache *cache, const struct sequence *sequence)
{
    const struct checkpoint *save = checkpoint_latest_save(sequence);
    struct list_entry entry = {
        .id = sequence->id,
        .model = sequence->model->name,
        .position = sequence->layers[0].position,
        .bytes = (int64_t)sequence->model->slot_bytes,
        .whole = sequence->drafted_layers == 0,
        .leased = sequence->lease.phase != LEASE_NONE,
        .tier = tier_name(sequence_tier(sequence)),
        .pinned = sequence->pinned,
        .saved = {save != NULL, save ? save->position : 0},
        .held_bytes = (int64_t)held_bytes(cache, sequence),
        .idle_ms = cache->now_ms - sequence->used_ms,
    };
    const struct checkpoint *each = NULL;
    TAILQ_FOREACH (each, &sequence->checkpoints, link)
        entry.checkpoints += each->kind != CHECKPOINT_HIDDEN;
    for (int32_t layer = 0; layer < sequence->model->layer_count; layer++) {
        entry.poisoned |= sequence->layers[layer].fault == RECURD_POISONED;
        entry.lost |= sequence->layers[layer].fault == RECURD_LOST;
        const int64_t position = sequence->layers[layer].position;
        const int32_t drafted = sequence->layers[layer].draft.tokens;
        entry.drafted = drafted > entry.drafted ? drafted : entry.drafted;
        entry.whole = entry.whole && position == entry.position;
        entry.position = position < entry.position ? position : entry.position;
    }
    return entry;
}

struct shared_prefix cache_prefix_summary(const struct cache *cache,
                                          const struct checkpoint *prefix)
{
    const struct snapshot *snapshot = prefix->snapshot;
    return (struct shared_prefix){
        .model = snapshot->model->name,
        .salt = prefix->tokens->salt,
        .position = prefix->position,
        .bytes = (int64_t)(snapshot->bytes + page_total_bytes(snapshot) +
                           prefix->tokens->count * sizeof(int32_t)),
        .tier = tier_name(snapshot_slowest_tier(snapshot)),
        .idle_ms = cache->now_ms - snapshot->used_ms,
    };
}

size_t cache_next_prefixes(const struct cache *cache, int64_t *cursor,
                           struct checkpoint *prefixes[CACHE_MOST_NEXT_PREFIXES])
{
    size_t count = 0;
    struct table_link *link = table_scan(&cache->prefixes.table, cursor);
    for (; link && count < CACHE_MOST_NEXT_PREFIXES; link = link->next) {
        prefixes[count] = checkpoint_shared_twin(TABLE_ENTRY(link, struct checkpoint, prefix.link));
        count += prefixes[count] != NULL;
    }
    return count;
}
