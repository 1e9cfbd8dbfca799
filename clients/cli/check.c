/* The command that checks state files, and state directories, with no daemon. */
#include "clients/cli/arguments.h"
#include "clients/cli/file.h"
#include "clients/cli/print.h"
#include "protocol/base/dtype.h"
#include "protocol/formats/state_file.h"

#include <dirent.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

struct tally {
    json_t *rows;
    size_t failures;
    struct error latest;
};

static bool ends_with(const char *name, const char *ending)
{
    const size_t length = strlen(name);
    return length >= strlen(ending) && strcmp(name + length - strlen(ending), ending) == 0;
}

/* The last failure is the command's result; earlier ones are printed. */
static void note_failure(struct tally *tally, const struct error *error)
{
    if (tally->failures++ > 0)
        print_error(&tally->latest, false);
    tally->latest = *error;
}

static recurd_status check_finite(const struct state_file *file, struct error *error)
{
    for (size_t i = 0; i < file->tensors.count; i++) {
        const struct safetensors_entry *entry = &file->tensors.entries[i];
        recurd_dtype dtype;
        if (state_file_attachment_name(entry) || !dtype_parse(entry->type, &dtype))
            continue;
        const size_t count = entry->bytes / dtype_bytes(dtype);
        if (dtype_find_non_finite(dtype, entry->data, count) < count)
            return error_set(error, RECURD_NON_FINITE, "%.64s holds an infinity or a NaN",
                             entry->name);
    }
    return RECURD_OK;
}

static recurd_status check_bytes(struct tally *tally, const char *path, const void *bytes,
                                 size_t size, struct error *error)
{
    struct state_file file;
    const void *data = NULL;
    if (state_file_parse(bytes, size, &file, &data, error))
        return error->status;
    const recurd_status status = file.snapshot_bytes && !file.checksums
                                     ? error_set(error, RECURD_DAMAGED, "it has lost its checksums")
                                     : check_finite(&file, error);
    if (status == RECURD_OK)
        json_array_append_new(
            tally->rows,
            json_pack("{s:o, s:s, s:o, s:o, s:o, s:I, s:s, s:I}", "file", print_string(path),
                      "status", file.checksums ? "ok" : "no checksums", "id",
                      print_string(file.id ? file.id : ""), "model", print_string(file.model),
                      "revision", print_string(file.revision), "position",
                      (json_int_t)state_file_position(&file), "layout",
                      file.v_first ? "HVK" : "HKV", "bytes", (json_int_t)size));
    state_file_close(&file);
    return status;
}

/* A daemon that is running may remove a file of its directory at any time. */
static void check_file(struct tally *tally, const char *path, bool may_vanish)
{
    struct error error;
    void *bytes = NULL;
    size_t size = 0;
    if (file_read(path, &bytes, &size, &error)) {
        if (!may_vanish || access(path, F_OK) == 0)
            note_failure(tally, &error);
    } else if (ends_with(path, ".model") ? state_file_verify_model(bytes, size, &error)
                                         : check_bytes(tally, path, bytes, size, &error)) {
        error_wrap(&error, "%.200s", path);
        note_failure(tally, &error);
    }
    free(bytes);
}

static void check_entry(struct tally *tally, const char *folder, const char *name)
{
    struct error note;
    char path[PATH_MAX + NAME_MAX + 2];
    snprintf(path, sizeof path, "%s%s%s", folder, ends_with(folder, "/") ? "" : "/", name);
    if (name[0] != '.' && (ends_with(name, ".safetensors") || ends_with(name, ".model"))) {
        check_file(tally, path, true);
    } else if (ends_with(name, ".damaged")) {
        error_set(&note, RECURD_DAMAGED, "%.300s was set aside as damaged, and may be removed",
                  path);
        print_note(note.message);
    }
}

static void check_folder(struct tally *tally, const char *folder)
{
    struct dirent **entries = NULL;
    const int count = scandir(folder, &entries, NULL, alphasort);
    if (count < 0) {
        struct error error;
        error_set(&error, RECURD_INVALID, "cannot read %.300s: %s", folder, strerror(errno));
        note_failure(tally, &error);
    }
    for (int i = 0; i < count; i++) {
        check_entry(tally, folder, entries[i]->d_name);
        free(entries[i]);
    }
    free((void *)entries);
}

static recurd_status check(struct invocation *invocation, struct error *error)
{
    struct tally tally = {invocation->result = json_array()};
    const char *path;
    for (size_t i = 0; (path = arguments_operand(invocation, i)); i++) {
        struct stat status;
        if (stat(path, &status) == 0 && S_ISDIR(status.st_mode))
            check_folder(&tally, path);
        else
            check_file(&tally, path, false);
    }
    if (tally.failures == 0)
        return RECURD_OK;
    *error = tally.latest;
    const size_t files = tally.failures + json_array_size(tally.rows);
    return files == 1 ? error->status
                      : error_wrap(error, "%zu of %zu files failed", tally.failures, files);
}

const struct command command_check_files = {
    .name = "check",
    .operands = "PATH...",
    .summary = "Check state files, or all in a state directory, with no daemon",
    .offline = true,
    .run = check,
};
