/*
 * Finds what an earlier run left in the state directory: the models, the pages, and then the state
 * files in the order in which they were written, so that a link comes after its base. Only headers,
 * token ids and drafts are read. Pages that nothing names go, and each sequence is put at its
 * latest checkpoint.
 *
 * A damaged file is set aside. A file that cannot be read, or is of a later version, fails the
 * start, since going on would bury what it holds.
 */
#include "cache/disk/model_file.h"
#include "cache/disk/stored.h"
#include "cache/objects/history.h"
#include "cache/objects/ledger.h"
#include "cache/objects/registry.h"
#include "protocol/base/size.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

struct found {
    uint64_t number;
    enum file_role role;
    struct disk_file *file;    /* of a full state file, for its links; or NULL */
    struct snapshot *snapshot; /* NULL, or is retained until every file has been read */
};

struct listing {
    struct found *files;
    size_t count;
    size_t capacity;
};

static int visit(void *argument, const char *name)
{
    struct listing *listing = argument;
    struct found found = {0};
    if (!state_dir_read_name(name, &found.number, &found.role))
        return 0;
    if (listing->count == listing->capacity) {
        const size_t capacity = 2 * listing->capacity + 64;
        struct found *files = reallocarray(listing->files, capacity, sizeof *files);
        if (!files)
            return ENOMEM;
        *listing = (struct listing){files, listing->count, capacity};
    }
    listing->files[listing->count++] = found;
    return 0;
}

static int rank(enum file_role role)
{
    return role == FILE_MODEL ? 0 : role == FILE_PAGE ? 1 : 2;
}

/* By kind, and then in the order in which they were written. */
static int compare(const void *left, const void *right)
{
    const struct found *a = left;
    const struct found *b = right;
    const int by_kind = rank(a->role) - rank(b->role);
    return by_kind ? by_kind : (a->number > b->number) - (a->number < b->number);
}

static recurd_status recover_model(struct cache *cache, const struct disk_reader *file,
                                   struct disk_file *disk_file, struct error *error)
{
    void *bytes = NULL;
    struct model *model = NULL;
    const bool failed = disk_read(file, 0, file->bytes, &bytes, error) ||
                        model_file_parse(bytes, file->bytes, &model, error) ||
                        cache_define(cache, model, &model, error);
    free(bytes);
    if (failed && error->status != RECURD_CONFLICT)
        return error->status;
    if (failed || !model_file_vacancy(model))
        return error_set(error, RECURD_DAMAGED, "another file defines a model of that name");
    *model_file_vacancy(model) = disk_file;
    return RECURD_OK;
}

static recurd_status find_owner(struct cache *cache, struct model *model, const char *id,
                                struct sequence **owner, struct error *error)
{
    if (!id)
        return error_set(error, RECURD_DAMAGED, "it names no sequence");
    if (cache_find(cache, model->tenant, id, owner, error) &&
        registry_admit(cache, model, id, owner, error))
        return error->status;
    if ((*owner)->model != model)
        return error_set(error, RECURD_DAMAGED, "sequence \"%.128s\" belongs to another model", id);
    (*owner)->stored = true;
    return RECURD_OK;
}

static recurd_status enlist(struct cache *cache, const struct stored *stored,
                            struct checkpoint *checkpoint, struct disk_file *file,
                            struct error *error)
{
    struct sequence *owner = NULL;
    if (file->role > FILE_PREFIX &&
        find_owner(cache, checkpoint->snapshot->model, stored->state.id, &owner, error))
        return error->status;
    stored_attach(cache, stored, checkpoint, file);
    if (file->role == FILE_SHARED) { /* it goes, unless a link follows */
        state_dir_rename(&cache->state_dir, file, FILE_SCRATCH);
        return RECURD_OK;
    }
    checkpoint->kind = file->role == FILE_AUTO ? CHECKPOINT_AUTOMATIC : CHECKPOINT_ASKED;
    checkpoint->shared =
        file->role == FILE_PREFIX || (checkpoint->shared && file->role != FILE_RETIRED);
    checkpoint_set_file(cache, checkpoint, file, file->role);
    checkpoint_list(cache, checkpoint, owner);
    checkpoint_index(cache, checkpoint);
    if (file->role == FILE_RETIRED)
        checkpoint_disown(cache, checkpoint);
    if (owner && file->role == FILE_SAVE)
        owner->save_number = file->number;
    if (!owner && !checkpoint_is_indexed(checkpoint))
        checkpoint_drop(cache, checkpoint);
    return RECURD_OK;
}

/* A file can outlive what it needs, if the power went while the two were being saved or removed. */
static recurd_status remove_incomplete(struct cache *cache, struct disk_file *file,
                                       const char *fault)
{
    cache_warn(cache, "%s %s that is gone, and is removed",
               state_dir_file_name(file->number, file->role).text, fault);
    state_dir_rename(&cache->state_dir, file, FILE_GONE);
    return RECURD_OK;
}

static recurd_status find_model(const struct cache *cache, const struct stored *stored,
                                struct model **model, struct error *error)
{
    const char *name = stored->state.model;
    if (cache_find_model(cache, stored_tenant(stored), name, model, error))
        return error_set(error, RECURD_DAMAGED, "its model \"%.128s\" has no file", name);
    return RECURD_OK;
}

/* A spill may have written a page before its model had a name on the disk. */
static recurd_status recover_page(struct cache *cache, struct found *found,
                                  const struct stored *stored, struct disk_file *file,
                                  struct error *error)
{
    struct model *model = NULL;
    if (find_model(cache, stored, &model, error) == RECURD_OK)
        found->snapshot = stored_adopt_page(cache, model, stored, file, error);
    else if (cache->counters.damaged_files == 0)
        return remove_incomplete(cache, file, "is of a model");
    return found->snapshot ? RECURD_OK : error->status;
}

static recurd_status recover_checkpoint(struct cache *cache, const struct listing *listing,
                                        struct found *found, struct stored *stored,
                                        struct disk_file *file, struct error *error)
{
    const struct found key = {stored->state.base};
    const struct found *base =
        key.number ? bsearch(&key, listing->files, listing->count, sizeof key, compare) : NULL;
    struct model *model = NULL;
    if (key.number && !(base && base->file))
        return remove_incomplete(cache, file, "links to a file");
    if (find_model(cache, stored, &model, error))
        return error->status;
    struct checkpoint *checkpoint =
        stored_describe(cache, model, stored, base ? base->snapshot : NULL, error);
    if (!checkpoint && error->status == RECURD_NOT_FOUND) /* what damage has cost is kept to see */
        return cache->counters.damaged_files > 0 ? error->status = RECURD_DAMAGED
                                                 : remove_incomplete(cache, file, "needs a page");
    if (checkpoint && base)
        state_dir_link(&cache->state_dir, file, base->file);
    const bool failed = !checkpoint || enlist(cache, stored, checkpoint, file, error);
    if (!failed && !base) {
        found->snapshot = snapshot_retain(cache, file->snapshot);
        found->file = file;
    }
    checkpoint_release(cache, checkpoint);
    return failed ? error->status : RECURD_OK;
}

static recurd_status recover_stored(struct cache *cache, const struct listing *listing,
                                    struct found *found, struct stored *stored,
                                    struct disk_file *file, struct error *error)
{
    const struct state_file *state = &stored->state;
    if (found->role == FILE_PAGE)
        return recover_page(cache, found, stored, file, error);
    if (found->role != FILE_OVERTAKEN)
        return recover_checkpoint(cache, listing, found, stored, file, error);
    const struct overtaken record = {.file = file,
                                     .since_ms = cache->now_ms,
                                     .tenant = stored_tenant(stored),
                                     .model = state->model,
                                     .id = state->id ? state->id : "",
                                     .salt = state->salt ? state->salt : ""};
    return state_dir_add_overtaken(&cache->state_dir, &record, error);
}

static recurd_status recover_contents(struct cache *cache, const struct listing *listing,
                                      struct found *found, const struct disk_reader *reader,
                                      struct disk_file *file, struct error *error)
{
    state_dir_resize(&cache->state_dir, file, reader->bytes);
    if (found->role == FILE_MODEL)
        return recover_model(cache, reader, file, error);
    if (found->role == FILE_SCRATCH) {
        state_dir_rename(&cache->state_dir, file, FILE_GONE);
        return RECURD_OK;
    }
    struct stored stored;
    const bool failed = stored_read(reader, &stored, error) ||
                        recover_stored(cache, listing, found, &stored, file, error);
    stored_close(&stored);
    return failed ? error->status : RECURD_OK;
}

static recurd_status recover_file(struct cache *cache, const struct listing *listing,
                                  struct found *found, struct error *error)
{
    const struct file_name name = state_dir_file_name(found->number, found->role);
    struct disk_file *file = state_dir_add(&cache->state_dir, found->number, found->role, 0, error);
    if (!file)
        return error->status;
    struct disk_reader reader;
    recurd_status status = disk_open(cache, name, &reader, error);
    if (status == RECURD_OK) {
        status = recover_contents(cache, listing, found, &reader, file, error);
        disk_close(&reader);
    }
    if (status == RECURD_OK)
        return RECURD_OK;
    state_dir_rename(&cache->state_dir, file, FILE_DAMAGED); /* no sweep follows a failed start */
    if (status != RECURD_DAMAGED)
        return status == RECURD_STORAGE ? status : error_wrap(error, "%s", name.text);
    cache->counters.damaged_files++;
    cache_warn(cache, "%s is damaged: %s; it is set aside as %s", name.text, error->message,
               state_dir_file_name(found->number, FILE_DAMAGED).text);
    return RECURD_OK;
}

static bool has_cargo(const struct checkpoint *checkpoint)
{
    return checkpoint->tokens || snapshot_has_cargo(checkpoint->snapshot);
}

/* A bare automatic save must not mask what a caller stored at the same position. */
static void resume(struct cache *cache, struct sequence *sequence)
{
    if (TAILQ_EMPTY(&sequence->checkpoints)) { /* only retired prefixes have named it */
        cache_delete(cache, sequence);
        cache->state_dir.pending_deletes = true;
        return;
    }
    const struct checkpoint *visible = NULL;
    struct checkpoint *each = NULL;
    TAILQ_FOREACH (each, &sequence->checkpoints, link) {
        if (visible && visible->position == each->position && each->saved == FILE_AUTO &&
            !has_cargo(each) && (visible->saved == FILE_SAVE || has_cargo(visible)))
            each->kind = CHECKPOINT_HIDDEN;
        visible = checkpoint_is_visible(each) ? each : visible;
    }
    checkpoint_trim_saves(cache, sequence);
    history_reset(cache, sequence, TAILQ_LAST(&sequence->checkpoints, checkpoint_list));
    if (cache->io.remote.store)
        sequence_enlist(sequence, LINK_UPLOAD, &cache->remote.owed);
}

/* The disk fetches one batch of files while the batch before it is parsed. */
static void expect_from(const struct cache_io *io, const struct listing *listing, size_t first)
{
    if (!io->expect || first >= listing->count)
        return;
    struct io_names files = {.count = size_min(listing->count - first, IO_MOST_EXPECTED)};
    for (size_t i = 0; i < files.count; i++) {
        const struct found *found = &listing->files[first + i];
        memcpy(files.names[i], state_dir_file_name(found->number, found->role).text, IO_NAME_BYTES);
    }
    io->expect(io->context, &files);
}

/* The directory is synced first: a killed daemon's renames are visible, but may not be durable. */
recurd_status cache_recover(struct cache *cache, struct error *error)
{
    const struct cache_io *io = &cache->io;
    struct listing listing = {0};
    recurd_status status = state_dir_failure(io->sync_folder(io->context), "sync", "it", error);
    if (status == RECURD_OK)
        status = state_dir_failure(io->list(io->context, visit, &listing), "list", "it", error);
    if (listing.count > 0)
        qsort(listing.files, listing.count, sizeof *listing.files, compare);
    expect_from(io, &listing, 0);
    for (size_t i = 0; status == RECURD_OK && i < listing.count; i++) {
        if (i % IO_MOST_EXPECTED == 0)
            expect_from(io, &listing, i + IO_MOST_EXPECTED);
        if (listing.files[i].number > cache->state_dir.latest_number)
            cache->state_dir.latest_number = listing.files[i].number;
        if (listing.files[i].role < FILE_DAMAGED)
            status = recover_file(cache, &listing, &listing.files[i], error);
    }
    for (size_t i = 0; i < listing.count; i++)
        snapshot_release(cache, listing.files[i].snapshot);
    free(listing.files);

    int64_t cursor = 0;
    for (struct sequence *each; (each = cache_next(cache, &cursor)) != NULL;)
        resume(cache, each);
    ledger_measure_disk(cache);
    return status;
}
