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

static recurd_status write_file(struct errand *errand, struct error *error)
{
    const struct model *model = errand->model;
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
    return disk_write(errand->cache, folder_name(errand->move.record->number, RECORD_SCRATCH),
                      spans, count, error);
}

struct record **model_file_vacancy(struct model *model)
{
    for (size_t i = 0; i < MODEL_FILES; i++)
        if (!model->records[i])
            return &model->records[i];
    return NULL;
}

static void land(struct errand *errand)
{
    struct model *model = errand->model;
    model->writing = false;
    if (errand->error.status || model->undefined)
        folder_discard(&errand->cache->folder, errand->move.record, RECORD_GONE);
    else
        *model_file_vacancy(model) = errand->move.record;
}

recurd_status model_file_write(struct errand *errand)
{
    struct model *model = errand->model;
    if (model->writing)
        return CACHE_WAIT;
    if (!model_file_vacancy(model) || model->undefined)
        return RECURD_OK;
    struct record *record = folder_add(&errand->cache->folder, 0, RECORD_SCRATCH,
                                       model_file_bytes(model), &errand->error);
    if (!record)
        return errand->error.status;
    record->synced = true;
    model->writing = true;
    move_start(errand, (struct move){IO_THREAD_DISK, write_file, land, .record = record});
    return CACHE_WAIT;
}

void model_file_name(struct cache *cache, struct model *model)
{
    for (size_t i = 0; i < MODEL_FILES && model->records[i]; i++)
        folder_rename(&cache->folder, model->records[i], RECORD_MODEL);
}

bool model_file_is_stored(const struct model *model)
{
    const struct record *last = model->records[MODEL_FILES - 1];
    return last && last->role == RECORD_MODEL;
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

static recurd_status name_file(struct errand *errand)
{
    model_file_name(errand->cache, errand->model);
    return RECURD_OK;
}

recurd_status cache_store_model(struct cache *cache, struct model *model, const struct order *order,
                                struct error *error)
{
    static errand_step_fn *const steps[] = {model_file_write, folder_pay_debt, name_file,
                                            folder_sweep_durably, NULL};
    static const struct errand_plan plan = {steps};
    struct errand *errand = errand_start(cache, &plan, NULL, order, error);
    if (errand)
        errand->model = model_retain(model);
    return errand_started(errand, error);
}

recurd_status cache_undefine(struct cache *cache, struct model *model, const struct order *order,
                             struct error *error)
{
    static errand_step_fn *const steps[] = {folder_sweep_durably, NULL};
    static const struct errand_plan plan = {steps};
    if (model->sequences > 0 || model->requests > 0)
        return error_set(error, RECURD_CONFLICT,
                         "model \"%.128s\" is in use; delete its sequences first", model->name);
    if (!errand_start(cache, &plan, NULL, order, error))
        return error->status;
    cache_forget_model(cache, model);
    return RECURD_OK;
}
