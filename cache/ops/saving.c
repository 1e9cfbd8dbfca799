#include "cache/ops/saving.h"

#include "cache/disk/model_file.h"
#include "cache/engine/evict.h"
#include "cache/engine/maintenance.h"
#include "cache/ops/capture.h"

#include <string.h>

/* A file that is the checkpoint's, or that only has to be renamed to be. */
static struct disk_file *find_record(const struct checkpoint *checkpoint)
{
    struct disk_file *disk_file = LIST_FIRST(&checkpoint->snapshot->disk_files);
    while (disk_file && (disk_file->edition != checkpoint->edition || disk_file->doubtful))
        disk_file = LIST_NEXT(disk_file, snapshot_link);
    return disk_file;
}

static void begin(struct cache_op *op)
{
    op->model = model_retain(op->snapshot->model);
    op->checkpoint->saving = true;
    op->counted = true;
    if (op->sequence)
        op->sequence->saves_under_way++;
}

static recurd_status write_state(struct cache_op *op)
{
    struct cache *cache = op->cache;
    struct checkpoint *checkpoint = op->checkpoint;
    struct snapshot *snapshot = op->snapshot;
    if (capture_check_intact(op))
        return op->error.status;
    if (find_record(checkpoint))
        return RECURD_OK;

    /* A stop would rather exceed the budget than lose a sequence, but evicts nothing for the rest.
     */
    recurd_status status = RECURD_OK;
    if (op->role >= FILE_AUTO)
        status = evict_from_disk(op, snapshot, snapshot);
    else if (!disk_has_room(cache, snapshot))
        status = budget_refuse(cache, snapshot->bytes, &op->error);
    if (status == RECURD_FULL && cache->stopping && op->role >= FILE_AUTO)
        status = RECURD_OK;
    const struct io_request request = {
        .source = snapshot, .described = checkpoint, .drafts = checkpoint->drafts};
    if (status == RECURD_OK)
        status = tier_write(op, request, checkpoint->owner, true);
    return status ? status : CACHE_WAIT;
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
    return state_dir_sync_pending_deletes(op);
}

/* NULL, with the operation's error set, if the file that was written can no longer be used. */
static struct disk_file *find_written(struct cache_op *op)
{
    if (capture_check_intact(op))
        return NULL;
    struct disk_file *disk_file = find_record(op->checkpoint);
    if (!disk_file)
        error_set(&op->error, RECURD_STORAGE, "its file could not be synced");
    return disk_file;
}

static recurd_status name_file(struct cache_op *op)
{
    struct disk_file *disk_file = find_written(op);
    if (!disk_file)
        return op->error.status;
    model_file_name(op->cache, op->model);
    if (op->sequence)
        op->sequence->stored = true;
    if (op->role > disk_file->wanted)
        state_dir_rename(&op->cache->state_dir, disk_file, op->role);
    return RECURD_OK;
}

static recurd_status commit(struct cache_op *op)
{
    struct cache *cache = op->cache;
    struct checkpoint *checkpoint = op->checkpoint;
    struct disk_file *disk_file = find_written(op);
    if (!disk_file)
        return op->error.status;
    checkpoint_set_file(cache, checkpoint, disk_file);
    if (!checkpoint->saved)
        return RECURD_OK;
    cache->counters.saves++;
    checkpoint_index(cache, checkpoint);
    checkpoint_set_held(cache, checkpoint, false);
    checkpoint_release_holds(cache, checkpoint);
    checkpoint_trim_saves(cache, checkpoint->owner);
    return RECURD_OK;
}

static cache_op_step_fn *const writing_steps[] = {
    model_file_write, write_state, clear_the_way, name_file, state_dir_sweep_durably, commit, NULL};

static void end(struct cache_op *op)
{
    struct cache *cache = op->cache;
    struct checkpoint *checkpoint = op->checkpoint;
    if (op->error.status && op->role >= FILE_AUTO) {
        cache->counters.failed_saves++;
        error_wrap(&op->error, "cannot save sequence \"%.128s\"", op->sequence->id);
    }
    if (!op->counted)
        return;
    checkpoint->saving = false;
    cache->state_dir.saving_bytes -= op->reserved_bytes;
    if (op->sequence)
        op->sequence->saves_under_way--;
    struct disk_file *disk_file = op->error.status ? find_record(checkpoint) : NULL;
    if (disk_file && !disk_file->checkpoint)
        state_dir_rename(&cache->state_dir, disk_file, FILE_SCRATCH);
    else if (disk_file && checkpoint->owner)
        state_dir_rename(&cache->state_dir, disk_file,
                         checkpoint->saved ? checkpoint->saved : FILE_KEPT);
}

static recurd_status hold(struct cache_op *op)
{
    struct checkpoint *checkpoint = op->checkpoint;
    const struct checkpoint *later = TAILQ_NEXT(checkpoint, link);
    while (later && !later->held)
        later = TAILQ_NEXT(later, link);
    if (!later) {
        checkpoint_set_held(op->cache, checkpoint,
                            !checkpoint->saved && checkpoint->snapshot->saves == 0);
        checkpoint_release_holds(op->cache, checkpoint);
    }
    return RECURD_OK;
}

/* A save that will push out an older one needs its room only for a moment. */
static bool replaces_a_save(const struct cache_op *op)
{
    int64_t count = 0;
    const struct checkpoint *each = NULL;
    TAILQ_FOREACH (each, &op->sequence->checkpoints, link)
        count += each->saved && each->saved <= op->role;
    return op->sequence->saves_under_way == 0 && count >= op->cache->config.keep_saves;
}

static recurd_status hold_or_save(struct cache_op *op)
{
    struct cache *cache = op->cache;
    struct sequence *sequence = op->sequence;
    struct checkpoint *checkpoint = op->checkpoint;
    cache_touch(cache, sequence);
    if (!op->role)
        return hold(op);
    if (!op->args.at.present || checkpoint == sequence->clean_checkpoint)
        maintenance_note_save(sequence);
    if (checkpoint->saved >= op->role)
        return RECURD_OK;
    if (!checkpoint->saved && !replaces_a_save(op)) {
        if (budget_check_save(cache, sequence->model, op->snapshot->bytes, &op->error))
            return op->error.status;
        op->reserved_bytes = snapshot_file_bytes(op->snapshot);
        cache->state_dir.saving_bytes += op->reserved_bytes;
    }
    begin(op);
    cache_op_leave_turn(op);
    return cache_op_turn_to(op, writing_steps);
}

recurd_status saving_start(struct cache *cache, struct sequence *sequence, enum file_role role,
                           const struct cache_args *args, struct error *error)
{
    static cache_op_step_fn *const steps[] = {CAPTURE_STEPS, hold_or_save, NULL};
    static const struct cache_op_plan plan = {steps, end, true};
    struct cache_op *op = cache_op_start(cache, &plan, sequence, args, error);
    if (op)
        op->role = role;
    return cache_op_started(op, error);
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
    cache_op_set_checkpoint(op, checkpoint);
    begin(op);
    return RECURD_OK;
}

recurd_status cache_checkpoint(struct cache *cache, struct sequence *sequence,
                               const struct cache_args *args, struct error *error)
{
    return saving_start(cache, sequence, FILE_SCRATCH, args, error);
}

recurd_status cache_save(struct cache *cache, struct sequence *sequence,
                         const struct cache_args *args, struct error *error)
{
    if (!cache->state_dir.present)
        return error_set(error, RECURD_STORAGE,
                         "nothing can be saved, since the daemon has no --state-dir");
    return saving_start(cache, sequence, FILE_SAVE, args, error);
}
