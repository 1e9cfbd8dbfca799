/* The commands that move a sequence to a file and back: export and import. */
#include "clients/cli/command.h"
#include "clients/cli/file.h"
#include "clients/cli/print.h"
#include "protocol/formats/state_file.h"

#include <stdlib.h>

static json_t *describe(const char *id, const struct state_file *file, const char *path)
{
    return json_pack("{s:o, s:o, s:o, s:I, s:o, s:I}", "id", print_string(id), "model",
                     print_string(file->model), "revision", print_string(file->revision),
                     "position", (json_int_t)state_file_position(file), "file", print_string(path),
                     "bytes", (json_int_t)file->header_bytes + (json_int_t)file->data_bytes);
}

/* The file is parsed before it is written, so that it is known to be whole. */
recurd_status command_export(struct invocation *invocation, struct error *error)
{
    const struct arguments *args = &invocation->args;
    const char *id = args->operands.items[0];
    const char *path = args->operands.items[1];
    const recurd_export_options options =
        RECURD_INIT(recurd_export_options, .at = args->at < 0 ? NULL : &args->at,
                    .state_v_first = args->state_v_first, .dtype = args->dtype);
    struct file_draft draft = {0};
    struct state_file file;
    void *bytes = NULL;
    size_t size = 0;
    bool failed =
        file_check_distinct("", path, error) || command_open(invocation, id, error) ||
        file_begin(path, &draft, error) ||
        command_check(recurd_export(invocation->sequence, &options, &bytes, &size), error) ||
        state_file_parse(bytes, size, &file, error);
    if (!failed) {
        invocation->result = describe(id, &file, path);
        state_file_close(&file);
        fwrite(bytes, 1, size, draft.stream);
        failed = file_commit(&draft, error);
    }
    recurd_file_free(bytes);
    file_discard(&draft);
    return failed ? error->status : RECURD_OK;
}

static recurd_status import_parsed(struct invocation *invocation, const struct state_file *file,
                                   const void *bytes, size_t size, struct error *error)
{
    const struct arguments *args = &invocation->args;
    const char *model = args->model ? args->model : file->model;
    const char *id = args->operands.count > 1 ? args->operands.items[1] : file->id;
    if (!id)
        return error_set(error, RECURD_INVALID, "it names no sequence; give an id after it");
    if (command_check(recurd_find_model(invocation->client, model, &invocation->model), error))
        return error->status;
    invocation->result = describe(id, file, args->operands.items[0]);
    return command_check(recurd_import(invocation->model, id, bytes, size,
                                       args->replace ? RECURD_REPLACE : 0, &invocation->sequence),
                         error);
}

recurd_status command_import(struct invocation *invocation, struct error *error)
{
    const char *path = invocation->args.operands.items[0];
    void *bytes = NULL;
    size_t size = 0;
    struct state_file file = {0};
    recurd_status status = file_read(path, &bytes, &size, error);
    if (status == RECURD_OK && (state_file_parse(bytes, size, &file, error) ||
                                import_parsed(invocation, &file, bytes, size, error)))
        status = error_wrap(error, "cannot import %.200s", path);
    state_file_close(&file);
    free(bytes);
    return status;
}
