/* The commands that move a sequence to a file and back: export and import. */
#include "clients/cli/arguments.h"
#include "clients/cli/file.h"
#include "clients/cli/handle.h"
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

/* The file is checked on its way, so that what is written is known to be whole. */
static recurd_status write_export(struct invocation *invocation, recurd_sequence *sequence,
                                  const recurd_export_options *options, struct file_draft *draft,
                                  struct error *error)
{
    void *bytes = NULL;
    size_t size = 0;
    const void *data = NULL;
    struct state_file file;
    const bool failed = command_check(recurd_export(sequence, options, &bytes, &size), error) ||
                        state_file_parse(bytes, size, &file, &data, error);
    if (!failed) {
        fwrite(bytes, 1, size, draft->stream);
        invocation->result =
            describe(recurd_sequence_id(sequence), &file, arguments_operand(invocation, 1));
        state_file_close(&file);
    }
    recurd_file_free(bytes);
    return failed ? error->status : file_commit(draft, error);
}

static recurd_status export_sequence(struct invocation *invocation, struct error *error)
{
    const char *path = arguments_operand(invocation, 1);
    int64_t at = -1;
    if (arguments_count(arguments_value(invocation, "at"), "--at", &at, error))
        return error->status;
    const recurd_export_options options =
        RECURD_INIT(recurd_export_options, .at = at < 0 ? NULL : &at,
                    .state_v_first = arguments_switch(invocation, "state-v-first"),
                    .dtype = arguments_value(invocation, "dtype"));
    recurd_sequence *sequence = NULL;
    struct file_draft draft = {0};
    const bool failed =
        file_check_distinct("", path, error) ||
        handle_open(invocation, arguments_operand(invocation, 0), &sequence, error) ||
        file_begin(path, &draft, error) ||
        write_export(invocation, sequence, &options, &draft, error);
    file_discard(&draft);
    recurd_sequence_release(sequence);
    return failed ? error->status : RECURD_OK;
}

static recurd_status import_parsed(struct invocation *invocation, const struct state_file *file,
                                   const void *bytes, size_t size, struct error *error)
{
    const char *named = arguments_value(invocation, "model");
    const char *id = arguments_operand(invocation, 1) ? arguments_operand(invocation, 1) : file->id;
    const uint32_t flags = arguments_switch(invocation, "replace") ? RECURD_REPLACE : 0;
    if (!id)
        return error_set(error, RECURD_INVALID, "it names no sequence; give an id after it");
    recurd_model *model = NULL;
    recurd_sequence *sequence = NULL;
    if (command_check(recurd_find_model(invocation->client, named ? named : file->model, &model),
                      error))
        return error->status;
    const recurd_status status =
        command_check(recurd_import(model, id, bytes, size, flags, &sequence), error);
    if (status == RECURD_OK)
        invocation->result = describe(id, file, arguments_operand(invocation, 0));
    recurd_sequence_release(sequence);
    recurd_model_release(model);
    return status;
}

static recurd_status import_sequence(struct invocation *invocation, struct error *error)
{
    const char *path = arguments_operand(invocation, 0);
    void *bytes = NULL;
    size_t size = 0;
    const void *data = NULL;
    struct state_file file = {0};
    recurd_status status = file_read(path, &bytes, &size, error);
    if (status == RECURD_OK && (state_file_parse(bytes, size, &file, &data, error) ||
                                import_parsed(invocation, &file, bytes, size, error)))
        status = error_wrap(error, "cannot import %.200s", path);
    state_file_close(&file);
    free(bytes);
    return status;
}

const struct command command_export = {
    .name = "export",
    .operands = "ID FILE",
    .least_operands = 2,
    .most_operands = 2,
    .summary = "Write a sequence to a safetensors file",
    .flags =
        (const struct flag[]){
            {"at", "POSITION", .help = "the checkpoint there, not the sequence as it is"},
            {"state-v-first", NULL, .help = "states as [heads, V, K] rather than [heads, K, V]"},
            {"dtype", "TYPE", .help = "fp32, fp16 or bf16 (default: as they are, bit for bit)"},
            HANDLE_MODEL_FLAG,
            {0}},
    .run = export_sequence,
};

const struct command command_import = {
    .name = "import",
    .operands = "FILE [ID]",
    .most_operands = 2,
    .summary = "Create a sequence from such a file, by default under the id that it had",
    .flags = (const struct flag[]){{"replace", NULL, .help = "let a sequence of that id give way"},
                                   {"model", "NAME", .help = "refuse a file of any other model"},
                                   {0}},
    .run = import_sequence,
};
