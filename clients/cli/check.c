/* The command that checks state files, and state directories, with no daemon. */
#include "clients/cli/command.h"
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

struct findings {
    json_t *rows;
    size_t failures;
    struct error *latest;
};

static bool ends_with(const char *name, const char *ending)
{
    const size_t length = strlen(name);
    return length >= strlen(ending) && strcmp(name + length - strlen(ending), ending) == 0;
}

static void note_failure(struct findings *findings, const struct error *error)
{
    findings->failures++;
    print_keep_failure(findings->latest, error);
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

static recurd_status check_bytes(struct findings *findings, const char *path, const void *bytes,
                                 size_t size, struct error *error)
{
    struct state_file file;
    if (state_file_parse(bytes, size, &file, error))
        return error->status;
    const recurd_status status = file.snapshot_bytes && !file.checksums
                                     ? error_set(error, RECURD_DAMAGED, "it has lost its checksums")
                                     : check_finite(&file, error);
    if (status == RECURD_OK)
        json_array_append_new(
            findings->rows,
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
static void check_file(struct findings *findings, const char *path, bool may_vanish)
{
    struct error error;
    void *bytes = NULL;
    size_t size = 0;
    if (file_read(path, &bytes, &size, &error)) {
        if (!may_vanish || access(path, F_OK) == 0)
            note_failure(findings, &error);
    } else if (ends_with(path, ".model") ? state_file_verify_model(bytes, size, &error)
                                         : check_bytes(findings, path, bytes, size, &error)) {
        error_wrap(&error, "%.200s", path);
        note_failure(findings, &error);
    }
    free(bytes);
}

static void check_entry(struct findings *findings, const char *folder, const char *name)
{
    struct error note;
    char path[PATH_MAX + NAME_MAX + 2];
    snprintf(path, sizeof path, "%s%s%s", folder, ends_with(folder, "/") ? "" : "/", name);
    if (name[0] != '.' && (ends_with(name, ".safetensors") || ends_with(name, ".model"))) {
        check_file(findings, path, true);
    } else if (ends_with(name, ".damaged")) {
        error_set(&note, RECURD_DAMAGED, "%.300s was set aside as damaged, and may be removed",
                  path);
        print_note(note.message);
    }
}

static void check_folder(struct findings *findings, const char *folder)
{
    struct dirent **entries = NULL;
    const int count = scandir(folder, &entries, NULL, alphasort);
    if (count < 0) {
        struct error error;
        error_set(&error, RECURD_INVALID, "cannot read %.300s: %s", folder, strerror(errno));
        note_failure(findings, &error);
    }
    for (int i = 0; i < count; i++) {
        check_entry(findings, folder, entries[i]->d_name);
        free(entries[i]);
    }
    free((void *)entries);
}

recurd_status command_check_files(struct invocation *invocation, struct error *error)
{
    struct findings findings = {invocation->result = json_array(), .latest = error};
    for (size_t i = 0; i < invocation->args.operands.count; i++) {
        const char *path = invocation->args.operands.items[i];
        struct stat status;
        if (stat(path, &status) == 0 && S_ISDIR(status.st_mode))
            check_folder(&findings, path);
        else
            check_file(&findings, path, false);
    }
    if (findings.failures == 0)
        return RECURD_OK;
    const size_t files = findings.failures + json_array_size(findings.rows);
    return files == 1 ? error->status
                      : error_wrap(error, "%zu of %zu files failed", findings.failures, files);
}
