#include "cache/ops/saving.h"

#include "cache/disk/model_file.h"
#include "cache/engine/evict.h"
#include "cache/engine/maintenance.h"
#include "cache/ops/capture.h"

#include <string.h>

/* A file that is the checkpoint's, or that only has to be renamed to be. */
static struct record *find_record(const struct checkpoint *checkpoint)
{
    struct record *record = LIST_FIRST(&checkpoint->image->records);
    while (record && (record->edition != checkpoint->edition || record->doubtful))
        record = LIST_NEXT(record, image_link);
    return record;
}

static void begin(struct errand *errand)
{
    errand->model = model_retain(errand->image->model);
    errand->checkpoint->saving = true;
    errand->counted = true;
    if (errand->sequence)
        errand->sequence->saves_under_way++;
}

static recurd_status write_state(struct errand *errand)
{
    struct cache *cache = errand->cache;
    struct checkpoint *checkpoint = errand->checkpoint;
    struct image *image = errand->image;
    if (capture_check_intact(errand))
        return errand->error.status;
    if (find_record(checkpoint))
        return RECURD_OK;

    /* A stop would rather exceed the budget than lose a sequence, but evicts nothing for the rest.
     */
    recurd_status status = RECURD_OK;
    if (errand->role >= RECORD_AUTO)
        status = room_make_on_disk(errand, image, image);
    else if (!room_is_on_disk(cache, image))
        status = budget_refuse(cache, image->bytes, &errand->error);
    if (status == RECURD_FULL && cache->stopping && errand->role >= RECORD_AUTO)
        status = RECURD_OK;
    const struct move move = {
        .source = image, .described = checkpoint, .drafts = checkpoint->drafts};
    if (status == RECURD_OK)
        status = room_write(errand, move, checkpoint->owner, true);
    return status ? status : CACHE_WAIT;
}

static bool is_namesake(const struct sequence *a, const struct sequence *b)
{
    return a && a != b && a->deleted && strcmp(a->id, b->id) == 0 &&
           strcmp(a->model->tenant, b->model->tenant) == 0;
}

/* After a power cut, no file of an abandoned history may stand beside this one. */
static recurd_status clear_the_way(struct errand *errand)
{
    const struct errand *earlier = TAILQ_FIRST(&errand->cache->errands);
    for (; errand->sequence && earlier != errand; earlier = TAILQ_NEXT(earlier, link))
        if (is_namesake(earlier->sequence, errand->sequence))
            return CACHE_WAIT;
    return folder_pay_debt(errand);
}

/* NULL, with the errand's error set, if the file that was written can no longer be used. */
static struct record *find_written(struct errand *errand)
{
    if (capture_check_intact(errand))
        return NULL;
    struct record *record = find_record(errand->checkpoint);
    if (!record)
        error_set(&errand->error, RECURD_STORAGE, "its file could not be synced");
    return record;
}

static recurd_status name_file(struct errand *errand)
{
    struct record *record = find_written(errand);
    if (!record)
        return errand->error.status;
    model_file_name(errand->cache, errand->model);
    if (errand->sequence)
        errand->sequence->stored = true;
    if (errand->role > record->wanted)
        folder_rename(&errand->cache->folder, record, errand->role);
    return RECURD_OK;
}

static recurd_status commit(struct errand *errand)
{
    struct cache *cache = errand->cache;
    struct checkpoint *checkpoint = errand->checkpoint;
    struct record *record = find_written(errand);
    if (!record)
        return errand->error.status;
    checkpoint_set_record(cache, checkpoint, record);
    if (!checkpoint->saved)
        return RECURD_OK;
    cache->counters.saves++;
    checkpoint_index(cache, checkpoint);
    checkpoint_set_held(cache, checkpoint, false);
    checkpoint_release_holds(cache, checkpoint);
    checkpoint_trim_saves(cache, checkpoint->owner);
    return RECURD_OK;
}

static errand_step_fn *const writing_steps[] = {
    model_file_write, write_state, clear_the_way, name_file, folder_sweep_durably, commit, NULL};

static void end(struct errand *errand)
{
    struct cache *cache = errand->cache;
    struct checkpoint *checkpoint = errand->checkpoint;
    if (errand->error.status && errand->role >= RECORD_AUTO) {
        cache->counters.failed_saves++;
        error_wrap(&errand->error, "cannot save sequence \"%.128s\"", errand->sequence->id);
    }
    if (!errand->counted)
        return;
    checkpoint->saving = false;
    cache->folder.saving_bytes -= errand->reserved_bytes;
    if (errand->sequence)
        errand->sequence->saves_under_way--;
    struct record *record = errand->error.status ? find_record(checkpoint) : NULL;
    if (record && !record->checkpoint)
        folder_rename(&cache->folder, record, RECORD_SCRATCH);
    else if (record && checkpoint->owner)
        folder_rename(&cache->folder, record, checkpoint->saved ? checkpoint->saved : RECORD_KEPT);
}

static recurd_status hold(struct errand *errand)
{
    struct checkpoint *checkpoint = errand->checkpoint;
    const struct checkpoint *later = TAILQ_NEXT(checkpoint, link);
    while (later && !later->held)
        later = TAILQ_NEXT(later, link);
    if (!later) {
        checkpoint_set_held(errand->cache, checkpoint,
                            !checkpoint->saved && checkpoint->image->saves == 0);
        checkpoint_release_holds(errand->cache, checkpoint);
    }
    return RECURD_OK;
}

/* A save that will push out an older one needs its room only for a moment. */
static bool replaces_a_save(const struct errand *errand)
{
    int64_t count = 0;
    const struct checkpoint *each = NULL;
    TAILQ_FOREACH (each, &errand->sequence->checkpoints, link)
        count += each->saved && each->saved <= errand->role;
    return errand->sequence->saves_under_way == 0 && count >= errand->cache->config.keep_saves;
}

static recurd_status hold_or_save(struct errand *errand)
{
    struct cache *cache = errand->cache;
    struct sequence *sequence = errand->sequence;
    struct checkpoint *checkpoint = errand->checkpoint;
    cache_touch(cache, sequence);
    if (!errand->role)
        return hold(errand);
    if (!errand->order.at.present || checkpoint == sequence->mirror)
        upkeep_note_save(sequence);
    if (checkpoint->saved >= errand->role)
        return RECURD_OK;
    if (!checkpoint->saved && !replaces_a_save(errand)) {
        if (budget_check_save(cache, sequence->model, errand->image->bytes, &errand->error))
            return errand->error.status;
        errand->reserved_bytes = image_file_bytes(errand->image);
        cache->folder.saving_bytes += errand->reserved_bytes;
    }
    begin(errand);
    errand_leave_turn(errand);
    return errand_turn_to(errand, writing_steps);
}

recurd_status saving_start(struct cache *cache, struct sequence *sequence, enum record_role role,
                           const struct order *order, struct error *error)
{
    static errand_step_fn *const steps[] = {CAPTURE_STEPS, hold_or_save, NULL};
    static const struct errand_plan plan = {steps, end, true};
    struct errand *errand = errand_start(cache, &plan, sequence, order, error);
    if (errand)
        errand->role = role;
    return errand_started(errand, error);
}

recurd_status saving_start_checkpoint(struct cache *cache, struct checkpoint *checkpoint,
                                      enum record_role role, const struct order *order,
                                      struct error *error)
{
    static const struct errand_plan plan = {writing_steps, end};
    struct errand *errand = errand_start(cache, &plan, checkpoint->owner, order, error);
    if (!errand)
        return error->status;
    errand->role = role;
    errand_set_checkpoint(errand, checkpoint);
    begin(errand);
    return RECURD_OK;
}

recurd_status cache_checkpoint(struct cache *cache, struct sequence *sequence,
                               const struct order *order, struct error *error)
{
    return saving_start(cache, sequence, RECORD_SCRATCH, order, error);
}

recurd_status cache_save(struct cache *cache, struct sequence *sequence, const struct order *order,
                         struct error *error)
{
    if (!cache->folder.present)
        return error_set(error, RECURD_STORAGE,
                         "nothing can be saved, since the daemon has no --state-dir");
    return saving_start(cache, sequence, RECORD_SAVE, order, error);
}
