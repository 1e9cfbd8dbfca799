#include "cache/engine/maintenance.h"

#include "cache/ops/saving.h"

enum {
    MOST_AUTOMATIC_SAVES =
        4, /* at once, so that a restore or a caller's save has little to wait for */
    MOST_EXPIRATIONS = 256, /* in one tick */
    RETRY_MS = 1000
};

void maintenance_forget(struct sequence *sequence)
{
    if (sequence->save_list)
        TAILQ_REMOVE(sequence->save_list, sequence, save_link);
    sequence->save_list = NULL;
}

static void enlist(struct sequence *sequence, struct sequence_list *list)
{
    maintenance_forget(sequence);
    sequence->save_list = list;
    TAILQ_INSERT_TAIL(list, sequence, save_link);
}

void maintenance_note_write(struct cache *cache, struct sequence *sequence)
{
    const struct cache_config *config = &cache->config;
    if (sequence->save_list || !cache->state_dir.present ||
        (config->save_tokens == 0 && config->save_interval_ms == 0))
        return;
    sequence->unsaved_since_ms = cache->now_ms;
    enlist(sequence, &cache->unsaved);
}

void maintenance_note_save(struct sequence *sequence)
{
    sequence->saved_position = sequence->layers[0].position;
    maintenance_forget(sequence);
}

void maintenance_note_reset(struct cache *cache, struct sequence *sequence)
{
    const struct checkpoint *save = checkpoint_latest_save(sequence);
    sequence->saved_position = save ? save->position : 0;
    maintenance_forget(sequence);
    if (sequence->clean_checkpoint && sequence->clean_checkpoint != save)
        maintenance_note_write(cache, sequence);
}

static void save_due(struct cache *cache);

/* After a failure, it is tried again once as much time or as many tokens have gone by. */
static void on_saved(void *context, const struct cache_result *result)
{
    struct cache *cache = context;
    const struct error *failure = result->failure;
    cache->automatic_saves--;
    if (failure && failure->status != RECURD_NOT_WHOLE && failure->status != RECURD_POISONED &&
        failure->status != RECURD_LOST)
        cache_warn(cache, "an automatic save failed: %s", failure->message);
    if (failure) {
        maintenance_note_save(result->sequence);
        maintenance_note_write(cache, result->sequence);
    }
    save_due(cache);
}

static void try_to_save(struct cache *cache, struct sequence *sequence)
{
    const struct cache_args args = {on_saved, cache};
    struct error error;
    if (cache->automatic_saves == MOST_AUTOMATIC_SAVES || cache->stopping || sequence->deleted ||
        sequence->lease.phase != LEASE_NONE || !sequence_will_be_whole(sequence) ||
        saving_start(cache, sequence, FILE_AUTO, &args, &error))
        return;
    cache->automatic_saves++;
    enlist(sequence, &cache->saving);
}

static void save_due(struct cache *cache)
{
    for (struct sequence *each = TAILQ_FIRST(&cache->due), *next;
         each && cache->automatic_saves < MOST_AUTOMATIC_SAVES; each = next) {
        next = TAILQ_NEXT(each, save_link);
        try_to_save(cache, each);
    }
}

void maintenance_note_rest(struct cache *cache, struct sequence *sequence, int32_t layer)
{
    const int64_t every = cache->config.save_tokens;
    if (sequence->save_list == &cache->unsaved && every > 0 &&
        sequence->layers[layer].position - sequence->saved_position >= every)
        enlist(sequence, &cache->due);
    if (sequence->save_list == &cache->due)
        try_to_save(cache, sequence);
}

static void expire(struct cache *cache)
{
    for (int i = 0; i < MOST_EXPIRATIONS; i++) {
        struct sequence *oldest = TAILQ_FIRST(&cache->by_use);
        struct error error;
        if (!oldest || cache->now_ms - oldest->used_ms < cache->config.delete_after_ms)
            return;
        if (oldest->fixed || oldest->tickets_out > 0)
            cache_touch(cache, oldest);
        else if (cache_remove(cache, oldest, NULL, &error) == RECURD_OK)
            cache->counters.expirations++;
    }
}

void maintenance_tick(struct cache *cache)
{
    const int64_t interval_ms = cache->config.save_interval_ms;
    cache->now_ms = cache->io.now_ms(cache->io.context);
    if (cache->stopping)
        return;
    for (struct sequence *oldest = TAILQ_FIRST(&cache->unsaved);
         interval_ms > 0 && oldest && cache->now_ms - oldest->unsaved_since_ms >= interval_ms;
         oldest = TAILQ_FIRST(&cache->unsaved))
        enlist(oldest, &cache->due);
    save_due(cache);
    if (cache->config.delete_after_ms > 0)
        expire(cache);
}

static void end_tidying(struct cache_op *op)
{
    struct cache *cache = op->cache;
    cache->tidying = false;
    if (op->error.status == RECURD_OK)
        return;
    cache->tidy_from_ms = cache->now_ms + RETRY_MS;
    cache_warn(cache, "%s", op->error.message);
}

bool maintenance_tidy(struct cache *cache)
{
    static cache_op_step_fn *const steps[] = {state_dir_sweep, NULL};
    static const struct cache_op_plan plan = {steps, end_tidying};
    struct error error;
    if (STAILQ_EMPTY(&cache->state_dir.stale) || cache->tidying || cache->stopping ||
        cache->now_ms < cache->tidy_from_ms)
        return false;
    cache->tidying = cache_op_start(cache, &plan, NULL, NULL, &error) != NULL;
    return cache->tidying;
}
