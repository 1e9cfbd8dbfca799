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

recurd_status model_file_write(const struct cache *cache, const struct model *model,
                               uint64_t number, struct error *error)
{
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
    return disk_write(cache, state_dir_file_name(number, FILE_SCRATCH), spans, count, error);
}

struct disk_file **model_file_vacancy(struct model *model)
{
    for (size_t i = 0; i < MODEL_FILES; i++)
        if (!model->disk_files[i])
            return &model->disk_files[i];
    return NULL;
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
