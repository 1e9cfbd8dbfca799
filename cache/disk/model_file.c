#include "cache/disk/model_file.h"

#include "cache/disk/disk.h"

#include <endian.h>
#include <string.h>
#include <xxhash.h>

#define FIRST_LINE "recurd model 1\n"

size_t model_file_bytes(const struct model *model)
{
    return strlen(FIRST_LINE) + strlen(model->tenant) + 1 + model->definition.length +
           sizeof(uint64_t);
}

static recurd_status write_file(struct cache_op *op, struct error *error)
{
    const struct model *model = op->model;
    uint64_t sum = 0;
    const struct span spans[] = {{NULL, FIRST_LINE, strlen(FIRST_LINE)},
                                 {NULL, model->tenant, strlen(model->tenant)},
                                 {NULL, "\n", 1},
                                 {NULL, model->definition.data, model->definition.length},
                                 {NULL, &sum, sizeof sum}};
    const size_t count = sizeof spans / sizeof spans[0];
    XXH3_state_t *hash = XXH3_createState();
    if (!hash)
        return error_set(error, RECURD_NO_MEMORY, "no memory to write a model");
    XXH3_64bits_reset(hash);
    for (size_t i = 0; i < count - 1; i++)
        XXH3_64bits_update(hash, spans[i].from, spans[i].bytes);
    sum = htole64(XXH3_64bits_digest(hash));
    XXH3_freeState(hash);
    return disk_write(op->cache, state_dir_file_name(op->request.disk_file->number, FILE_SCRATCH),
                      spans, count, error);
}

struct disk_file **model_file_vacancy(struct model *model)
{
    for (size_t i = 0; i < MODEL_FILES; i++)
        if (!model->disk_files[i])
            return &model->disk_files[i];
    return NULL;
}

static void on_complete(struct cache_op *op)
{
    struct model *model = op->model;
    model->writing = false;
    if (op->error.status || model->undefined)
        state_dir_discard(&op->cache->state_dir, op->request.disk_file, FILE_GONE);
    else
        *model_file_vacancy(model) = op->request.disk_file;
}

recurd_status model_file_write(struct cache_op *op)
{
    struct model *model = op->model;
    if (model->writing)
        return CACHE_WAIT;
    if (!model_file_vacancy(model) || model->undefined)
        return RECURD_OK;
    struct disk_file *disk_file =
        state_dir_add(&op->cache->state_dir, 0, FILE_SCRATCH, model_file_bytes(model), &op->error);
    if (!disk_file)
        return op->error.status;
    disk_file->synced = true;
    model->writing = true;
    io_request_start(
        op, (struct io_request){IO_THREAD_DISK, write_file, on_complete, .disk_file = disk_file});
    return CACHE_WAIT;
}

void model_file_name(struct cache *cache, struct model *model)
{
    for (size_t i = 0; i < MODEL_FILES && model->disk_files[i]; i++)
        state_dir_rename(&cache->state_dir, model->disk_files[i], FILE_MODEL);
}

bool model_file_is_stored(const struct model *model)
{
    const struct disk_file *last = model->disk_files[MODEL_FILES - 1];
    return last && last->role == FILE_MODEL;
}

static recurd_status create(const char *tenant, const char *request, size_t length,
                            struct model **model, struct error *error)
{
    struct wire_document *document = NULL;
    enum command command = COMMAND_COUNT;
    const void *body = NULL;
    recurd_status status = wire_parse(request, length, &document, error);
    if (status == RECURD_OK)
        status = command_read_request(document, &command, &body, &(int64_t){0}, error);
    if (status == RECURD_OK)
        status = command == COMMAND_DEFINE
                     ? model_create(tenant, body, model, error)
                     : error_set(error, RECURD_DAMAGED, "it holds no definition");
    wire_free(document);
    return status;
}

recurd_status model_file_parse(char *bytes, size_t length, struct model **model,
                               struct error *error)
{
    const size_t start = strlen(FIRST_LINE);
    if (state_file_verify_model(bytes, length, error))
        return error->status;
    length -= sizeof(uint64_t);
    char *line_end = length > start ? memchr(bytes + start, '\n', length - start) : NULL;
    if (!line_end)
        return error_set(error, RECURD_DAMAGED, "it is cut short");
    if (memcmp(bytes, FIRST_LINE, start) != 0)
        return error_set(error, RECURD_UNSUPPORTED, "a later version of recurd wrote it");
    *line_end = '\0';
    return create(bytes + start, line_end + 1, (size_t)(bytes + length - line_end - 1), model,
                  error);
}

static recurd_status name_file(struct cache_op *op)
{
    model_file_name(op->cache, op->model);
    return RECURD_OK;
}

recurd_status cache_store_model(struct cache *cache, struct model *model,
                                const struct cache_args *args, struct error *error)
{
    static cache_op_step_fn *const steps[] = {model_file_write, state_dir_sync_pending_deletes,
                                              name_file, state_dir_sweep_durably, NULL};
    static const struct cache_op_plan plan = {steps};
    struct cache_op *op = cache_op_start(cache, &plan, NULL, args, error);
    if (op)
        op->model = model_retain(model);
    return cache_op_started(op, error);
}

recurd_status cache_undefine(struct cache *cache, struct model *model,
                             const struct cache_args *args, struct error *error)
{
    static cache_op_step_fn *const steps[] = {state_dir_sweep_durably, NULL};
    static const struct cache_op_plan plan = {steps};
    if (model->sequences > 0 || model->requests > 0)
        return error_set(error, RECURD_CONFLICT,
                         "model \"%.128s\" is in use; delete its sequences first", model->name);
    if (!cache_op_start(cache, &plan, NULL, args, error))
        return error->status;
    cache_forget_model(cache, model);
    return RECURD_OK;
}
