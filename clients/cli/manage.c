/* The commands that show and manage all that is stored: ls, models, prefixes, erase and backup. */
#include "clients/cli/command.h"
#include "clients/cli/print.h"

#include <stdlib.h>
#include <string.h>

static recurd_filter filter_of(const struct arguments *args)
{
    return RECURD_INIT(recurd_filter, .model = args->model, .salt = args->salt,
                       .id_prefix = args->id_prefix);
}

/* By the first column, and then by the next, for as long as they hold texts or numbers. */
static int compare_rows(const void *left, const void *right)
{
    const char *key;
    json_t *ours;
    json_object_foreach (*(json_t *const *)left, key, ours) {
        const json_t *theirs = json_object_get(*(json_t *const *)right, key);
        const json_int_t ahead = json_is_string(ours)
                                     ? strcmp(json_string_value(ours), json_string_value(theirs))
                                     : json_integer_value(ours) - json_integer_value(theirs);
        if (ahead != 0)
            return ahead < 0 ? -1 : 1;
    }
    return 0;
}

/* Takes the status of the listing that has filled the rows. */
static recurd_status sort_rows(json_t *rows, recurd_status listed, struct error *error)
{
    const size_t count = json_array_size(rows);
    json_t **sorted = (json_t **)print_allocate((count + 1) * sizeof(json_t *));
    for (size_t i = 0; i < count; i++)
        sorted[i] = json_incref(json_array_get(rows, i));
    qsort((void *)sorted, count, sizeof(json_t *), compare_rows);
    for (size_t i = 0; i < count; i++)
        json_array_set_new(rows, i, sorted[i]);
    free((void *)sorted);
    return command_check(listed, error);
}

struct sequence_rows {
    json_t *rows;
    json_t *deterministic; /* by the model's name; it lacks one that was defined since */
};

static bool note_deterministic(void *deterministic, const recurd_model_info *info)
{
    json_object_set_new(deterministic, info->name, json_boolean(info->deterministic));
    return true;
}

static bool add_sequence(void *context, const recurd_sequence_info *info)
{
    const struct sequence_rows *self = context;
    json_array_append_new(
        self->rows,
        json_pack("{so so sI sI sb sb sb sb sO? so sb si sI so sI sI}", "id",
                  print_string(info->id), "model", print_string(info->model), "position",
                  (json_int_t)info->position, "bytes", (json_int_t)info->bytes, "whole",
                  info->whole, "poisoned", info->poisoned, "leased", info->leased, "lost",
                  info->lost, "deterministic", json_object_get(self->deterministic, info->model),
                  "tier", print_string(info->tier), "pinned", info->pinned, "drafted",
                  info->drafted, "checkpoints", (json_int_t)info->checkpoints, "saved",
                  info->saved < 0 ? json_null() : json_integer(info->saved), "held_bytes",
                  (json_int_t)info->held_bytes, "idle_ms", (json_int_t)info->idle_ms));
    return true;
}

recurd_status command_ls(struct invocation *invocation, struct error *error)
{
    const recurd_filter filter = filter_of(&invocation->args);
    struct sequence_rows self = {invocation->result = json_array(), json_object()};
    recurd_status status =
        recurd_list_models(invocation->client, note_deterministic, self.deterministic);
    if (!status)
        status = recurd_list_matching(invocation->client, &filter, add_sequence, &self);
    json_decref(self.deterministic);
    return sort_rows(self.rows, status, error);
}

static bool add_model(void *rows, const recurd_model_info *info)
{
    json_array_append_new(rows, json_pack("{so so si sb sI sI}", "name", print_string(info->name),
                                          "revision", print_string(info->revision), "layers",
                                          info->layers, "deterministic", info->deterministic,
                                          "state_bytes", (json_int_t)info->state_bytes, "sequences",
                                          (json_int_t)info->sequences));
    return true;
}

recurd_status command_models(struct invocation *invocation, struct error *error)
{
    json_t *rows = invocation->result = json_array();
    return sort_rows(rows, recurd_list_models(invocation->client, add_model, rows), error);
}

static bool add_prefix(void *rows, const recurd_prefix_info *info)
{
    json_array_append_new(rows, json_pack("{so so sI sI so sI}", "model", print_string(info->model),
                                          "salt", print_string(info->salt), "position",
                                          (json_int_t)info->position, "bytes",
                                          (json_int_t)info->bytes, "tier", print_string(info->tier),
                                          "idle_ms", (json_int_t)info->idle_ms));
    return true;
}

recurd_status command_prefixes(struct invocation *invocation, struct error *error)
{
    const recurd_filter filter = filter_of(&invocation->args);
    json_t *rows = invocation->result = json_array();
    return sort_rows(rows, recurd_list_prefixes(invocation->client, &filter, add_prefix, rows),
                     error);
}

recurd_status command_erase(struct invocation *invocation, struct error *error)
{
    const recurd_filter filter = filter_of(&invocation->args);
    recurd_erase_report report = {.size = sizeof report};
    if (command_check(recurd_erase(invocation->client, &filter, &report), error))
        return error->status;
    invocation->result = json_pack("{sI sI sI}", "sequences", (json_int_t)report.sequences,
                                   "prefixes", (json_int_t)report.prefixes, "published_prefixes",
                                   (json_int_t)report.published_prefixes);
    return RECURD_OK;
}

recurd_status command_backup(struct invocation *invocation, struct error *error)
{
    const char *folder = invocation->args.operands.items[0];
    recurd_backup_report report = {.size = sizeof report};
    if (command_check(recurd_backup(invocation->client, folder, &report), error))
        return error->status;
    invocation->result = json_pack("{so sI sI}", "folder", print_string(folder), "files",
                                   (json_int_t)report.files, "bytes", (json_int_t)report.bytes);
    return RECURD_OK;
}
