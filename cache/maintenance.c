/*
 * Drives the engine, and starts what the cache does unasked: automatic saves, the files of what was
 * put, pinning host memory, deleting what is idle, and sweeping the state directory. Nothing calls
 * this from below; it polls the lists in core.h. Work that fails is logged, and tried again later.
 */
#include "cache/engine/residency.h"
#include "cache/engine/sweep.h"
#include "cache/objects/ledger.h"
#include "cache/ops/saving.h"
#include "cache/remote/upload.h"

enum {
    REST_MS = 3000,            /* without a change, after which a sequence is saved, whole or not */
    BUSY_MS = 45000,           /* after its first change, a busy one is saved once it is whole */
    OVERDUE_MS = 55000,        /* and after this, even if it never is */
    MOST_AUTOMATIC_SAVES = 16, /* at once; they share their syncs of the directory */
    MOST_EXPIRATIONS = 256,    /* in one tick */
    EXPIRY_SCANS = 1024,       /* calls of cache_next_prefixes() in one tick */
    MOST_WRITING_ORPHANS = 2,
    MOST_PINNING_BLOCKS = 4,
    RETRY_MS = 1000,
    WARN_MS = 10000,
    MEASURE_MS = 1000
};

static void warn_rarely(struct cache *cache, const char *what, const struct error *failure)
{
    if (cache->now_ms < cache->warn_from_ms)
        return;
    cache->warn_from_ms = cache->now_ms + WARN_MS;
    cache_warn(cache, "%s: %s", what, failure->message);
}

static void on_saved(void *context, const struct cache_result *result)
{
    struct cache *cache = context;
    cache->automatic_saves--;
    if (!result->failure)
        return;
    sequence_mark_saved(result->sequence); /* so that the next try waits as long as the first */
    sequence_mark_unsaved(cache, result->sequence);
    warn_rarely(cache, "an automatic save failed", result->failure);
}

/* A save keeps its state in memory until it is written, so none starts while that is the limit. */
static bool start_saves(struct cache *cache)
{
    const struct cache_args args = {on_saved, cache};
    bool started = false;
    while (cache->automatic_saves < MOST_AUTOMATIC_SAVES && !cache->starved) {
        struct sequence *overdue = TAILQ_FIRST(&cache->overdue);
        struct sequence *sequence = overdue ? overdue : TAILQ_FIRST(&cache->ripe);
        struct error error;
        if (!sequence)
            break;
        if (sequence->deleted || sequence->temporary) {
            sequence_mark_saved(sequence);
        } else if ((!overdue && !sequence_will_be_whole(sequence)) ||
                   saving_start_automatic(cache, sequence, &args, &error)) {
            sequence_enlist(sequence, LINK_SAVE, &cache->due);
        } else {
            sequence_enlist(sequence, LINK_SAVE, &cache->saving);
            cache->automatic_saves++;
            started = true;
        }
    }
    return started;
}

static void on_orphan_written(void *context, const struct cache_result *result)
{
    struct cache *cache = context;
    cache->writing_orphans--;
    if (result->failure && result->checkpoint->listed)
        warn_rarely(cache, "a shared checkpoint stays in memory alone", result->failure);
}

/* Those that wait can be evicted, so a slow disk costs files and never holds up a put. */
static bool write_orphans(struct cache *cache)
{
    const struct cache_args args = {on_orphan_written, cache};
    bool started = false;
    struct checkpoint *next = NULL;
    while (cache->writing_orphans < MOST_WRITING_ORPHANS && !cache->starved &&
           (next = TAILQ_FIRST(&cache->unwritten))) {
        struct error error;
        checkpoint_set_unwritten(cache, next, false);
        if (next->file || next->saving ||
            saving_start_checkpoint(cache, next, FILE_PREFIX, &args, &error))
            continue;
        cache->writing_orphans++;
        started = true;
    }
    return started;
}

static void mark_due(struct cache *cache)
{
    const struct cache_config *config = &cache->config;
    int64_t interval_ms = config->save_interval_ms ? config->save_interval_ms : INT64_MAX;
    interval_ms = config->auto_save && interval_ms > BUSY_MS ? BUSY_MS : interval_ms;
    struct sequence *each = NULL;
    while ((each = TAILQ_FIRST(&cache->unsaved)) &&
           cache->now_ms - each->unsaved_since_ms >= interval_ms)
        sequence_enlist(each, LINK_SAVE, &cache->due);

    while (config->auto_save && (each = TAILQ_FIRST(&cache->by_write)) &&
           cache->now_ms - each->written_ms >= REST_MS) {
        sequence_enlist(each, LINK_WRITE, NULL);
        if (each->lists[LINK_SAVE] != &cache->saving && each->lists[LINK_SAVE] != &cache->overdue)
            sequence_enlist(each, LINK_SAVE, &cache->overdue);
    }

    struct sequence *next = NULL;
    for (each = TAILQ_FIRST(&cache->due); each; each = next) {
        next = TAILQ_NEXT(each, links[LINK_SAVE]);
        if (config->auto_save && cache->now_ms - each->unsaved_since_ms >= OVERDUE_MS)
            sequence_enlist(each, LINK_SAVE, &cache->overdue);
        else if (sequence_will_be_whole(each))
            sequence_enlist(each, LINK_SAVE, &cache->ripe);
    }
}

static void expire_sequences(struct cache *cache)
{
    for (int i = 0; i < MOST_EXPIRATIONS; i++) {
        struct sequence *oldest = TAILQ_FIRST(&cache->by_use);
        struct error error;
        if (!oldest || cache->now_ms - oldest->used_ms < cache->config.delete_after_ms)
            return;
        if (oldest->fixed || oldest->tickets_out > 0)
            sequence_touch(cache, oldest);
        else if (cache->io.remote.store && !upload_expire(cache, oldest))
            return;
        else if (!cache->io.remote.store && !cache_remove(cache, oldest, NULL, &error))
            cache->counters.expirations++;
    }
}

static void expire_overtaken(struct cache *cache)
{
    struct overtaken *oldest = TAILQ_FIRST(&cache->state_dir.overtaken);
    if (oldest && cache->now_ms - oldest->since_ms >= cache->config.delete_after_ms)
        state_dir_drop_overtaken(&cache->state_dir, oldest);
}

/* A shared prefix that still belongs to a sequence stays for as long as that does. */
static void expire_prefixes(struct cache *cache)
{
    int scans = 0;
    do {
        struct checkpoint *prefixes[CACHE_MOST_NEXT_PREFIXES];
        const size_t count = cache_next_prefixes(cache, &cache->expiry_cursor, prefixes);
        for (size_t i = 0; i < count; i++) {
            if (prefixes[i]->home || prefixes[i]->references > 1 ||
                cache->now_ms - prefixes[i]->snapshot->used_ms < cache->config.delete_after_ms)
                continue;
            checkpoint_drop(cache, prefixes[i]);
            cache->counters.expirations++;
        }
    } while (cache->expiry_cursor != 0 && ++scans < EXPIRY_SCANS);
}

void cache_tick(struct cache *cache)
{
    cache->now_ms = cache->io.now_ms(cache->io.context);
    if (cache->io.remote.store)
        upload_tick(cache);
    if (cache->stopping)
        return;
    if (cache->now_ms >= cache->measure_at_ms) {
        cache->measure_at_ms = cache->now_ms + MEASURE_MS;
        ledger_measure_disk(cache);
    }
    mark_due(cache);
    victim_evict_tokens(cache);
    if (cache->config.delete_after_ms > 0) {
        expire_sequences(cache);
        expire_prefixes(cache);
        expire_overtaken(cache);
    }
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

static bool start_tidying(struct cache *cache)
{
    static cache_op_step_fn *const steps[] = {sweep_names, NULL};
    static const struct cache_op_plan plan = {steps, end_tidying};
    struct error error;
    if (STAILQ_EMPTY(&cache->state_dir.stale) || cache->tidying ||
        cache->now_ms < cache->tidy_from_ms)
        return false;
    cache->tidying = cache_op_start(cache, &plan, NULL, NULL, &error) != NULL;
    return cache->tidying;
}

static recurd_status pin_block(struct cache_op *op, struct error *error)
{
    return host_pin(&op->cache->host, op->request.place.slot.extent, error);
}

static recurd_status start_pinning(struct cache_op *op)
{
    return cache_op_call(op, (struct thread_call){IO_THREAD_PART, pin_block, .yields = true});
}

static void end_pinning(struct cache_op *op)
{
    op->cache->pinning_blocks--;
}

/*
 * Pinning is about as slow as a disk, so puts and reads of the disk should find it done. Whoever
 * needs a block that has failed here tries again, and reports the failure.
 */
static bool pin_ahead(struct cache *cache)
{
    static cache_op_step_fn *const steps[] = {start_pinning, NULL};
    static const struct cache_op_plan plan = {steps, end_pinning};
    struct extent block;
    struct error error;
    if (cache->pinning_blocks == MOST_PINNING_BLOCKS ||
        !host_next_to_pin(&cache->host, cache->state_dir.used_bytes, &block))
        return false;
    struct cache_op *op = cache_op_start(cache, &plan, NULL, NULL, &error);
    if (op)
        op->request.place.slot.extent = block;
    cache->pinning_blocks += op != NULL;
    return op != NULL;
}

static bool bring_back_pinned(struct cache *cache)
{
    struct sequence *sequence = TAILQ_FIRST(&cache->displaced);
    if (!sequence)
        return false;
    sequence_enlist(sequence, LINK_CLEAN, NULL);
    residency_page_in(cache, sequence);
    return true;
}

bool cache_pump(struct cache *cache)
{
    cache->now_ms = cache->io.now_ms(cache->io.context);
    bool progressed = cache_op_pump(cache);
    progressed |= upload_start_owed(cache);
    if (cache->stopping)
        return progressed;
    progressed |= bring_back_pinned(cache);
    progressed |= start_saves(cache);
    progressed |= write_orphans(cache);
    progressed |= pin_ahead(cache);
    return start_tidying(cache) || progressed;
}
