#include "cache/ops/saving.h"

#include "cache/engine/copy.h"
#include "cache/engine/sweep.h"
#include "cache/objects/history.h"
#include "cache/objects/ledger.h"
#include "cache/ops/capture.h"
#include "cache/ops/model_files.h"
#include "cache/ops/reading.h"
#include "protocol/base/size.h"

#include <stdlib.h>
#include <string.h>

/* Writing */

/* A link holds all that a full file does, but for the snapshot. */
static size_t bytes_to_write(const struct checkpoint *checkpoint, bool links)
{
    const struct snapshot *snapshot = checkpoint->snapshot;
    size_t bytes = snapshot->extra_bytes + (links ? 0 : snapshot->bytes);
    for (int32_t layer = 0; checkpoint->drafts && layer < snapshot->model->layer_count; layer++)
        bytes += checkpoint->drafts[layer].bytes;
    return ledger_file_bytes(snapshot->model, bytes);
}

/*
 * An automatic save may exceed the budget by the one that it supersedes, and a stop by whatever it
 * needs rather than lose a sequence. A stop evicts nothing for mere checkpoints.
 */
static recurd_status reserve(struct cache_op *op, size_t bytes)
{
    struct cache *cache = op->cache;
    if (op->reserved_disk_bytes > 0)
        return evict_await_disk(op);
    ledger_measure_disk(cache);
    const size_t limit = ledger_disk_limit(cache);
    const struct checkpoint *save = op->sequence ? checkpoint_latest_save(op->sequence) : NULL;
    const size_t excess = cache->stopping                    ? SIZE_MAX - limit
                          : save && save->saved == FILE_AUTO ? save->file->bytes
                                                             : 0;
    const size_t raised = size_min(limit + excess, cache->ledger.disk_capacity_bytes);
    const bool optional = op->role >= FILE_PREFIX && op->role <= FILE_KEPT;
    bool reserved = optional
                        ? evict_reserve_disk(op, bytes, limit, op->snapshot,
                                             cache->stopping ? EFFORT_MOVE : EFFORT_EVICT)
                        : evict_reserve_disk(op, bytes, limit, op->snapshot, EFFORT_EVICT) ||
                              evict_reserve_disk(op, bytes, raised, op->snapshot, EFFORT_EVICT);
    if (!reserved && cache->stopping && op->role == FILE_AUTO) {
        op->sheds_own_save = true;
        reserved = evict_reserve_disk(op, bytes, raised, op->snapshot, EFFORT_EVICT);
    }
    return reserved ? evict_await_disk(op) : ledger_refuse_file(cache, bytes, &op->error);
}

/* The file that only has to be renamed to be the save; or NULL. */
static struct disk_file *find_file(const struct cache_op *op)
{
    if (op->file)
        return op->file;
    if (op->role != FILE_SAVE)
        return op->checkpoint->file ? op->checkpoint->file : plan_find_file(op->checkpoint);
    struct disk_file *file = LIST_FIRST(&op->snapshot->files);
    while (file && (file->number != op->file_number || file->doubtful))
        file = LIST_NEXT(file, siblings);
    return file;
}

/* The room for all that is left is reserved at once, so that a refusal has evicted nothing. */
static recurd_status write_pages(struct cache_op *op)
{
    if (capture_check_intact(op))
        return op->error.status;
    FOR_EACH_PAGE (page, op->snapshot) {
        if (page->writing > 0)
            return CACHE_WAIT;
        if (page_is_written(page))
            continue;
        const size_t state_bytes = find_file(op) ? 0 : bytes_to_write(op->checkpoint, false);
        const recurd_status status = reserve(op, page_unwritten_bytes(op->snapshot) + state_bytes);
        return status ? status : copy_then_repeat(copy_page_to_file(op, page, NULL));
    }
    return RECURD_OK;
}

static recurd_status write_state(struct cache_op *op)
{
    struct checkpoint *checkpoint = op->checkpoint;
    if (capture_check_intact(op))
        return op->error.status;
    if (find_file(op))
        return RECURD_OK;
    if (op->role != FILE_SAVE && op->snapshot->writing > 0)
        return CACHE_WAIT; /* for the file that it can link to */
    struct disk_file *base = op->role == FILE_SAVE ? NULL : LIST_FIRST(&op->snapshot->files);
    while (base && base->doubtful)
        base = LIST_NEXT(base, siblings);
    const recurd_status status = reserve(op, bytes_to_write(checkpoint, base != NULL));
    if (status)
        return status;
    const struct io_request request = {.source = op->snapshot, .described = checkpoint};
    return copy_then_repeat(base ? copy_to_own_file(op, base)
                                 : copy_to_file(op, request, checkpoint->home, true));
}

static bool is_namesake(const struct sequence *a, const struct sequence *b)
{
    return a && a != b && a->deleted && strcmp(a->id, b->id) == 0 &&
           strcmp(a->model->tenant, b->model->tenant) == 0;
}

/* After a power cut, no file of an abandoned history may stand beside this one. */
static recurd_status clear_the_way(struct cache_op *op)
{
    const struct cache_op *earlier = TAILQ_FIRST(&op->cache->ops);
    for (; op->sequence && earlier != op; earlier = TAILQ_NEXT(earlier, link))
        if (is_namesake(earlier->sequence, op->sequence))
            return CACHE_WAIT;
    return sweep_pending_deletes(op);
}

/* NULL, with the operation's error set, if the file that was written can no longer be used. */
static struct disk_file *find_written(struct cache_op *op)
{
    if (capture_check_intact(op))
        return NULL;
    struct disk_file *file = find_file(op);
    if (file && !file->doubtful && (!file->is_link || (file->base && !file->base->doubtful)))
        return file;
    error_set(&op->error, RECURD_STORAGE, "its file could not be synced");
    return NULL;
}

static recurd_status name_file(struct cache_op *op)
{
    struct disk_file *file = find_written(op);
    if (!file)
        return op->error.status;
    model_files_name(op->cache, op->model);
    if (op->sequence)
        op->sequence->stored = true;
    if (op->role > file->wanted)
        state_dir_rename(&op->cache->state_dir, file, op->role);
    return RECURD_OK;
}

static recurd_status commit(struct cache_op *op)
{
    struct cache *cache = op->cache;
    struct checkpoint *checkpoint = op->checkpoint;
    struct disk_file *file = find_written(op);
    if (!file)
        return op->error.status;
    op->file = NULL;
    const bool is_new = checkpoint->file != file || checkpoint->saved < op->role;
    checkpoint_set_file(cache, checkpoint, file, file->wanted);
    if (!checkpoint->saved)
        return RECURD_OK;
    cache->counters.saves += is_new;
    checkpoint_index(cache, checkpoint);
    if (op->role == FILE_SAVE)
        checkpoint_hold(cache, checkpoint);
    if (cache->io.remote.store && !op->sequence->deleted && !op->sequence->lists[LINK_UPLOAD])
        sequence_enlist(op->sequence, LINK_UPLOAD, &cache->remote.owed);
    return RECURD_OK;
}

static cache_op_step_fn *const writing_steps[] = {
    model_files_check, model_files_write, write_pages, write_state, clear_the_way,
    name_file,         sweep_durably,     commit,      NULL};

/* Lets the sequence go on. Until the operation ends, nothing evicts or trims what it saves. */
static recurd_status begin_writing(struct cache_op *op)
{
    op->model = model_retain(op->snapshot->model);
    op->checkpoint->saving = true;
    cache_op_keep_files(op, op->snapshot);
    op->counted = true;
    if (op->sequence)
        op->sequence->saves_under_way++;
    cache_op_leave_turn(op);
    return cache_op_turn_to(op, writing_steps);
}

static void end_writing(struct cache_op *op)
{
    struct cache *cache = op->cache;
    struct checkpoint *checkpoint = op->checkpoint;
    struct disk_file *file = op->error.status && !op->file ? find_file(op) : NULL;
    if (file && !file->checkpoint)
        state_dir_rename(&cache->state_dir, file, FILE_SCRATCH);
    else if (file && checkpoint->owner)
        state_dir_rename(&cache->state_dir, file,
                         checkpoint->saved ? checkpoint->saved : FILE_KEPT);
    checkpoint->saving = false;
    cache_op_keep_files(op, NULL);
    if (!op->sequence)
        return;
    op->sequence->saves_under_way--;
    checkpoint_trim_saves(cache, op->sequence);

    /* It may have exceeded the budget by a save that it has pushed out, but that stays a prefix. */
    if (op->disk_limit > ledger_disk_limit(cache) && !cache->stopping)
        evict_reserve_disk(op, 0, ledger_disk_limit(cache), NULL, EFFORT_EVICT);
}

static void end(struct cache_op *op)
{
    if (op->counted)
        end_writing(op);
    capture_end(op);
    if (op->error.status == RECURD_OK || op->role < FILE_AUTO)
        return;
    op->cache->counters.failed_saves++;
    error_wrap(&op->error, "cannot save sequence \"%.128s\"", op->sequence->id);
    if (op->counted)
        sequence_mark_unsaved(op->cache, op->sequence);
}

/* What callers ask for */

static recurd_status hold_or_save(struct cache_op *op)
{
    struct sequence *sequence = op->sequence;
    const bool is_current = op->checkpoint == sequence->clean_checkpoint;
    sequence_touch(op->cache, sequence);
    if (op->role == FILE_SAVE && is_current)
        sequence_mark_saved(sequence);
    if (op->role == FILE_SAVE)
        return begin_writing(op);
    checkpoint_hold(op->cache, op->checkpoint);
    if (is_current && !op->checkpoint->saved)
        sequence_mark_unsaved(op->cache, sequence);
    return RECURD_OK;
}

static recurd_status start(struct cache *cache, struct sequence *sequence, enum file_role role,
                           const struct cache_args *args, struct error *error)
{
    static cache_op_step_fn *const steps[] = {CAPTURE_STEPS, hold_or_save, NULL};
    static const struct cache_op_plan plan = {steps, end, true};
    struct cache_op *op = cache_op_start(cache, &plan, sequence, args, error);
    if (op)
        op->role = role;
    return cache_op_started(op, error);
}

recurd_status cache_checkpoint(struct cache *cache, struct sequence *sequence,
                               const struct cache_args *args, struct error *error)
{
    return start(cache, sequence, FILE_SCRATCH, args, error);
}

recurd_status cache_save(struct cache *cache, struct sequence *sequence,
                         const struct cache_args *args, struct error *error)
{
    if (!cache->config.has_state_dir)
        return error_set(error, RECURD_STORAGE,
                         "nothing can be saved, since the daemon has no --state-dir");
    return start(cache, sequence, FILE_SAVE, args, error);
}

/* What the cache saves by itself */

static struct checkpoint *capture_with_drafts(struct cache_op *op)
{
    struct sequence *sequence = op->sequence;
    const int32_t layers = sequence->model->layer_count;
    if (history_seal(op->cache, sequence, &op->error))
        return NULL;
    struct state_draft *drafts = calloc((size_t)layers, sizeof *drafts);
    const struct checkpoint *clean = sequence->clean_checkpoint;
    struct snapshot *snapshot = clean ? clean->snapshot : sequence->backing;
    struct checkpoint *made =
        drafts ? checkpoint_create(op->cache, snapshot, NULL, &op->error) : NULL;
    if (!made) {
        free(drafts);
        error_set(&op->error, RECURD_NO_MEMORY, "no memory for its drafts");
        return NULL;
    }
    for (int32_t layer = 0; layer < layers; layer++)
        drafts[layer] = sequence_take_draft(op->cache, sequence, layer);
    made->drafts = drafts;
    made->whole = false;
    checkpoint_list(op->cache, made, sequence);
    sequence_set_clean(sequence, made);
    made->references--;
    return made;
}

/* A leased slot may hold half of a step. The checkpoint stays NULL if there is none to take. */
static recurd_status choose_current(struct cache_op *op)
{
    struct sequence *sequence = op->sequence;
    struct checkpoint *chosen = NULL;
    if (sequence->faulty_layers > 0 || (sequence->backing && snapshot_is_lost(sequence->backing)))
        chosen = checkpoint_latest_save(sequence);
    else if (sequence->lease.phase >= LEASE_HELD)
        chosen = checkpoint_latest_whole(sequence);
    else if (op->cache->stopping && sequence->drafted_layers > 0 && !sequence->drafts_are_clean)
        chosen = capture_with_drafts(op);
    else
        chosen = capture_clean(op->cache, sequence, &op->error);
    cache_op_set_checkpoint(op, chosen);
    return op->error.status;
}

static recurd_status save_current(struct cache_op *op)
{
    const struct cache_config *config = &op->cache->config;
    struct checkpoint *chosen = op->checkpoint;
    sequence_mark_saved(op->sequence);
    if (!chosen || chosen->saved || chosen->saving || op->sequence->deleted)
        return RECURD_OK;
    if (chosen->kind == CHECKPOINT_HIDDEN && (config->save_tokens || config->save_interval_ms) &&
        !checkpoint_at(op->sequence, chosen->position))
        chosen->kind = CHECKPOINT_AUTOMATIC;
    return begin_writing(op);
}

recurd_status saving_start_automatic(struct cache *cache, struct sequence *sequence,
                                     const struct cache_args *args, struct error *error)
{
    static cache_op_step_fn *const steps[] = {cache_op_await_turn, choose_current, save_current,
                                              NULL};
    static const struct cache_op_plan plan = {steps, end, true};
    struct cache_op *op = cache_op_start(cache, &plan, sequence, args, error);
    if (!op)
        return error->status;
    op->role = FILE_AUTO;
    op->background = true;
    return RECURD_OK;
}

recurd_status saving_start_checkpoint(struct cache *cache, struct checkpoint *checkpoint,
                                      enum file_role role, const struct cache_args *args,
                                      struct error *error)
{
    static const struct cache_op_plan plan = {writing_steps, end};
    struct cache_op *op = cache_op_start(cache, &plan, checkpoint->owner, args, error);
    if (!op)
        return error->status;
    op->role = role;
    op->background = role == FILE_PREFIX;
    if (role == FILE_SAVE) /* it has come with its file */
        op->file_number = op->sequence->save_number =
            LIST_FIRST(&checkpoint->snapshot->files)->number;
    cache_op_set_checkpoint(op, checkpoint);
    return begin_writing(op);
}

/* Full files that belong to no snapshot */

static recurd_status write_copy(struct cache_op *op)
{
    if (op->file || !op->checkpoint)
        return RECURD_OK;
    if (capture_check_intact(op))
        return op->error.status;
    size_t bytes = bytes_to_write(op->checkpoint, false);
    if (op->role == FILE_OVERTAKEN)
        bytes += prompt_file_bytes(op->checkpoint->tokens, false) +
                 op->snapshot->attachments.bytes - snapshot_inline_bytes(op->snapshot);
    const recurd_status status = reserve(op, bytes);
    return status ? status : copy_then_repeat(copy_to_own_file(op, NULL));
}

static recurd_status hand_over(struct cache_op *op)
{
    op->result.file = op->file;
    op->file = NULL;
    return RECURD_OK;
}

recurd_status saving_start_copy(struct cache *cache, struct checkpoint *checkpoint,
                                const struct cache_args *args, struct error *error)
{
    static cache_op_step_fn *const steps[] = {write_copy, hand_over, NULL};
    static const struct cache_op_plan plan = {steps};
    struct cache_op *op = cache_op_start(cache, &plan, checkpoint->owner, args, error);
    if (op)
        cache_op_set_checkpoint(op, checkpoint);
    return cache_op_started(op, error);
}

static recurd_status name_overtaken(struct cache_op *op)
{
    if (!op->file)
        return RECURD_OK;
    const struct model *model = op->sequence->model;
    const struct prompt *tokens = op->checkpoint->tokens;
    const struct overtaken record = {.file = op->file,
                                     .since_ms = op->cache->now_ms,
                                     .tenant = model->tenant,
                                     .model = model->name,
                                     .id = op->sequence->id,
                                     .salt = tokens ? tokens->salt : ""};
    if (state_dir_add_overtaken(&op->cache->state_dir, &record, &op->error))
        return op->error.status;
    cache_warn(op->cache,
               "another daemon has taken over sequence \"%.128s\"; its state here, at position "
               "%lld, is set aside as %s, which can be imported",
               op->sequence->id, (long long)op->checkpoint->position,
               state_dir_file_name(op->file->number, FILE_OVERTAKEN).text);
    op->cache->counters.store_overtaken++;
    op->file = NULL;
    free(op->result.data);
    op->result.data = NULL;
    return RECURD_OK;
}

recurd_status saving_set_aside(struct cache *cache, struct sequence *sequence,
                               const struct cache_args *args, struct error *error)
{
    static cache_op_step_fn *const steps[] = {cache_op_await_turn,
                                              choose_current,
                                              reading_copy_snapshot,
                                              write_copy,
                                              name_overtaken,
                                              sweep_durably,
                                              NULL};
    static const struct cache_op_plan plan = {steps, NULL, true};
    struct cache_op *op = cache_op_start(cache, &plan, sequence, args, error);
    if (op)
        op->role = FILE_OVERTAKEN;
    return cache_op_started(op, error);
}
