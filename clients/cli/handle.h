/* Reaching an existing sequence by its id alone. */
#ifndef CLIENTS_CLI_HANDLE_H
#define CLIENTS_CLI_HANDLE_H

#include "clients/cli/command.h"

#define HANDLE_MODEL_FLAG                                                                          \
    {                                                                                              \
        "model", "NAME", .help = "its model, which saves a search among many"                      \
    }

/* Sets `*model` to NULL if there is no such sequence. Fails as librecurd does. */
recurd_status handle_find_model(recurd_client *client, const char *id, recurd_model **model);

/* In the model that --model names, which saves a search; or else in its own. */
recurd_status handle_open(const struct invocation *invocation, const char *id,
                          recurd_sequence **sequence, struct error *error);

/* The position of the layer that is furthest behind. */
json_int_t handle_position(const recurd_sequence *sequence);

#endif
