/* The commands that manage sequences: ls and rm. */
#include "clients/cli/arguments.h"
#include "clients/cli/print.h"

#include <stdlib.h>
#include <string.h>

struct listing {
    json_t **rows;
    size_t count;
    size_t capacity;
    bool incomplete;
};

static bool add_row(void *context, const recurd_sequence_info *info)
{
    struct listing *listing = context;
    if (listing->count == listing->capacity) {
        listing->capacity = 2 * listing->capacity + 64;
        json_t **rows = reallocarray(listing->rows, listing->capacity, sizeof(json_t *));
        listing->incomplete = !rows;
        if (!rows)
            return false;
        listing->rows = rows;
    }
    json_t *row =
        json_pack("{s:o, s:o, s:I, s:I, s:b, s:b, s:b, s:b}", "id", print_string(info->id), "model",
                  print_string(info->model), "position", (json_int_t)info->position, "bytes",
                  (json_int_t)info->bytes, "whole", info->whole, "poisoned", info->poisoned,
                  "leased", info->leased, "lost", info->lost);
    json_object_set_new(row, "deterministic", json_null());
    json_object_update_new(row,
                           json_pack("{s:o, s:b, s:i, s:I, s:o}", "tier", print_string(info->tier),
                                     "pinned", info->pinned, "drafted", info->drafted,
                                     "checkpoints", (json_int_t)info->checkpoints, "saved",
                                     info->saved < 0 ? json_null() : json_integer(info->saved)));
    listing->rows[listing->count++] = row;
    listing->incomplete = !row;
    return row;
}

static int by_id(const void *left, const void *right)
{
    return strcmp(json_string_value(json_object_get(*(json_t *const *)left, "id")),
                  json_string_value(json_object_get(*(json_t *const *)right, "id")));
}

/* Asks once for each model. One that has been undefined since the listing is left as null. */
static recurd_status mark_deterministic(recurd_client *client, json_t *rows, struct error *error)
{
    json_t *known = json_object();
    recurd_status status = RECURD_OK;
    for (size_t i = 0; i < json_array_size(rows) && !status; i++) {
        json_t *row = json_array_get(rows, i);
        const char *name = json_string_value(json_object_get(row, "model"));
        json_t *answer = json_object_get(known, name);
        if (!answer) {
            recurd_model *model = NULL;
            const recurd_status found = recurd_find_model(client, name, &model);
            status = found == RECURD_NOT_FOUND ? RECURD_OK : command_check(found, error);
            answer = found ? json_null() : json_boolean(recurd_model_deterministic(model));
            json_object_set(known, name, answer);
            recurd_model_release(model);
        }
        json_object_set(row, "deterministic", answer);
    }
    json_decref(known);
    return status;
}

static recurd_status ls(struct invocation *invocation, struct error *error)
{
    struct listing listing = {0};
    const char *model = arguments_value(invocation, "model");
    recurd_status status =
        command_check(recurd_list(invocation->client, model, add_row, &listing), error);
    if (listing.incomplete)
        status = error_set(error, RECURD_NO_MEMORY, "no memory for the list of sequences");
    else if (listing.count > 0)
        qsort(listing.rows, listing.count, sizeof(json_t *), by_id);
    invocation->result = json_array();
    for (size_t i = 0; i < listing.count; i++)
        json_array_append_new(invocation->result, listing.rows[i]);
    free(listing.rows);
    return status ? status : mark_deterministic(invocation->client, invocation->result, error);
}

/* Like rm(1), it goes on past a failure. The last one is its result; earlier ones are printed. */
static recurd_status rm(struct invocation *invocation, struct error *error)
{
    const bool force = arguments_switch(invocation, "force");
    recurd_status failure = RECURD_OK;
    invocation->result = json_array();
    for (size_t i = 0; i < invocation->count; i++) {
        if (invocation->arguments[i].name)
            continue;
        const char *id = invocation->arguments[i].value;
        const recurd_status status = recurd_delete(invocation->client, id);
        if (status == RECURD_OK) {
            json_array_append_new(invocation->result,
                                  json_pack("{s:o}", "deleted", print_string(id)));
        } else if (status != RECURD_NOT_FOUND || !force) {
            if (failure)
                print_error(error, false);
            failure = command_check(status, error);
        }
    }
    return failure;
}

const struct command command_ls = {
    .name = "ls",
    .summary = "List the sequences",
    .flags = (const struct flag[]){{"model", "NAME", .help = "only those of this model"}, {0}},
    .run = ls,
};

const struct command command_rm = {
    .name = "rm",
    .operands = "ID...",
    .summary = "Delete sequences",
    .flags = (const struct flag[]){{"force", NULL, .help = "pass over ids that do not exist"}, {0}},
    .run = rm,
};
