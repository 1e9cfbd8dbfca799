#include "clients/cli/command.h"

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

recurd_status command_find_model(struct invocation *invocation, const char *id, struct error *error)
{
    struct search search = {.id = id};
    const char *name = invocation->args.model;
    recurd_model_release(invocation->model);
    invocation->model = NULL;
    const recurd_filter filter = RECURD_INIT(recurd_filter, .id_prefix = id);
    if (!name && id &&
        command_check(recurd_list_matching(invocation->client, &filter, note_model, &search),
                      error))
        return error->status;
    if (!name && !search.model[0])
        return RECURD_OK;
    return command_check(
        recurd_find_model(invocation->client, name ? name : search.model, &invocation->model),
        error);
}

recurd_status command_open(struct invocation *invocation, const char *id, struct error *error)
{
    recurd_sequence_release(invocation->sequence);
    invocation->sequence = NULL;
    if (command_find_model(invocation, id, error))
        return error->status;
    if (!invocation->model)
        return error_set(error, RECURD_NOT_FOUND, "there is no sequence \"%.128s\"", id);
    return command_check(
        recurd_open(invocation->model, id, RECURD_OPEN_EXISTING, &invocation->sequence), error);
}
