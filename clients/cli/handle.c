#include "clients/cli/handle.h"

#include "clients/cli/arguments.h"
#include "protocol/base/limits.h"

#include <string.h>

struct search {
    const char *id;
    char model[LIMIT_NAME_BYTES + 1];
};

static bool note_model(void *context, const recurd_sequence_info *info)
{
    struct search *search = context;
    if (strcmp(info->id, search->id) != 0)
        return true;
    snprintf(search->model, sizeof search->model, "%s", info->model);
    return false;
}

recurd_status handle_find_model(recurd_client *client, const char *id, recurd_model **model)
{
    struct search search = {.id = id};
    *model = NULL;
    const recurd_status status = recurd_list(client, NULL, note_model, &search);
    return search.model[0] ? recurd_find_model(client, search.model, model) : status;
}

recurd_status handle_open(const struct invocation *invocation, const char *id,
                          recurd_sequence **sequence, struct error *error)
{
    const char *named = arguments_value(invocation, "model");
    recurd_model *model = NULL;
    if (command_check(named ? recurd_find_model(invocation->client, named, &model)
                            : handle_find_model(invocation->client, id, &model),
                      error))
        return error->status;
    if (!model)
        return error_set(error, RECURD_NOT_FOUND, "there is no sequence \"%.128s\"", id);
    const recurd_status status =
        command_check(recurd_open(model, id, RECURD_OPEN_EXISTING, sequence), error);
    recurd_model_release(model);
    return status;
}

json_int_t handle_position(const recurd_sequence *sequence)
{
    int64_t least = recurd_position(sequence, 0);
    int64_t position;
    for (size_t layer = 1; (position = recurd_position(sequence, layer)) >= 0; layer++)
        least = position < least ? position : least;
    return least;
}
