/*
 * Decides which of a sequence's saves stay: the latest --keep-saves that were asked for, and the
 * automatic ones that nothing has superseded. checkpoint.h declares this. Nothing here can fail.
 */
#include "cache/objects/checkpoint.h"

/* Of the asked saves made after file number `after`: the first, if there are at least `count`. */
static struct checkpoint *oldest_asked_save(const struct sequence *sequence, uint64_t after,
                                            int64_t count)
{
    struct checkpoint *oldest = NULL;
    struct checkpoint *each = NULL;
    TAILQ_FOREACH (each, &sequence->checkpoints, link) {
        if (each->saved != FILE_SAVE || each->file->number <= after)
            continue;
        count--;
        oldest = oldest && oldest->file->number < each->file->number ? oldest : each;
    }
    return count <= 0 ? oldest : NULL;
}

struct checkpoint *checkpoint_next_retired(const struct cache *cache,
                                           const struct sequence *sequence)
{
    return oldest_asked_save(sequence, 0, cache->config.keep_saves);
}

/* An operation is saving it, or has the sequence's turn and may have chosen it. */
static bool is_in_use(const struct checkpoint *checkpoint)
{
    return checkpoint->saving || (checkpoint->owner->attendant && checkpoint->references > 1);
}

/* A checkpoint that a caller asked for stays. Only the one that is held keeps its file. */
static void give_up_automatic_save(struct cache *cache, struct checkpoint *checkpoint)
{
    struct snapshot *snapshot = checkpoint->snapshot;
    if (checkpoint->kind != CHECKPOINT_ASKED || !checkpoint->whole) {
        checkpoint_disown(cache, checkpoint);
        return;
    }
    checkpoint_set_file(cache, checkpoint, checkpoint->held ? checkpoint->file : NULL, FILE_KEPT);
    struct disk_file *file = LIST_FIRST(&snapshot->files);
    if (file && file->wanted == FILE_SCRATCH && !snapshot->saves && !snapshot->savers &&
        !snapshot->busy && (snapshot->blank || snapshot_tier(snapshot, TIER_DEVICE) < TIER_DISK))
        snapshot_discard_file(cache, file, FILE_GONE);
}

/* Automatic saves go by their place in the history, and never push out an asked save. */
static void trim_superseded(struct cache *cache, struct sequence *sequence)
{
    const struct cache_config *config = &cache->config;
    const int64_t most = config->save_tokens || config->save_interval_ms ? config->keep_saves : 1;
    const struct checkpoint *next = NULL; /* the save that follows */
    int64_t whole_saves = 0;              /* how many follow */
    for (struct checkpoint *each = CHECKPOINT_LATEST(sequence), *previous; each; each = previous) {
        previous = CHECKPOINT_PREVIOUS(each);
        const bool replaced = next && next->position == each->position &&
                              checkpoint_is_visible(next) && next->saved >= each->saved;
        const int64_t kept = each->kind == CHECKPOINT_HIDDEN  ? 1
                             : each->kind == CHECKPOINT_ASKED ? most
                                                              : config->keep_saves;
        const bool outdated = next && (!each->whole || whole_saves >= kept);
        if (!each->saved && each->kind != CHECKPOINT_HIDDEN)
            continue;
        if (!is_in_use(each) && each->saved == FILE_SAVE && replaced) {
            checkpoint_disown(cache, each);
        } else if (!is_in_use(each) && each->saved != FILE_SAVE && (replaced || outdated)) {
            give_up_automatic_save(cache, each);
        } else if (each->saved) {
            next = each;
            whole_saves += each->whole;
        }
    }
}

void checkpoint_trim_saves(struct cache *cache, struct sequence *sequence)
{
    trim_superseded(cache, sequence);
    uint64_t last_pushed_out = 0;
    const struct checkpoint *oldest = NULL;
    while ((oldest = oldest_asked_save(sequence, last_pushed_out, cache->config.keep_saves + 1)))
        last_pushed_out = oldest->file->number;

    const struct checkpoint *latest = checkpoint_latest_save(sequence);
    for (struct checkpoint *each = CHECKPOINT_LATEST(sequence), *previous; each; each = previous) {
        previous = CHECKPOINT_PREVIOUS(each);
        if (each->saved != FILE_SAVE || each->file->number > last_pushed_out || is_in_use(each))
            continue;
        if (each == latest) /* a restart must not go further back */
            checkpoint_set_file(cache, each, each->file, FILE_AUTO);
        else
            checkpoint_disown(cache, each);
    }
}
