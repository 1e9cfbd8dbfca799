/* Getting and setting a layer's state, its window and its spare bytes, one message each. */
#include "clients/c/client.h"
#include "protocol/base/dtype.h"

static const char *const part_names[] = {
    [RECURD_STATE_WINDOW] = "window", [RECURD_STATE_SPARE] = "spare"};

static recurd_status find_part(const recurd_model *model, size_t layer, uint32_t flags,
                               struct layer_part *part, struct error *error)
{
    if (flags > RECURD_STATE_SPARE || (flags & (flags - 1)))
        return error_set(error, RECURD_INVALID,
                         "the flags are %u, but must be 0, RECURD_STATE_V_FIRST, "
                         "RECURD_STATE_WINDOW or RECURD_STATE_SPARE",
                         flags);
    if (model_check_index(model, layer, error))
        return error->status;
    return command_layer_part(&model->layers[layer], part_names[flags],
                              flags & RECURD_STATE_V_FIRST, part, error);
}

static recurd_status get_state(recurd_sequence *sequence, size_t layer, uint32_t flags,
                               float *state, size_t capacity, struct error *error)
{
    struct layer_part part;
    if (find_part(sequence->model, layer, flags, &part, error))
        return error->status;
    const size_t elements = tensor_elements(&part.shape);
    if (!state || capacity < elements)
        return error_set(error, RECURD_INVALID,
                         "the state has %zu floats, but there is room for %zu", elements,
                         state ? capacity : 0);
    const struct get_state_request request = {sequence->id, sequence->epoch, (int32_t)layer,
                                              part.v_first, part_names[flags]};
    const struct get_state_reply *reply =
        client_ask(sequence->model->client, COMMAND_GET_STATE, &request, error);
    if (!reply)
        return error->status;
    if (tensor_elements(&reply->state) != elements)
        return error_set(error, RECURD_CONFLICT, "the state has the shape %s, unlike the model's",
                         tensor_shape_text(&reply->state).text);
    dtype_to_f32(reply->state.dtype, reply->state.data, state, elements);
    sequence_hear(sequence, layer,
                  &(struct standing){.position = reply->position, .changes = reply->changes});
    return RECURD_OK;
}

recurd_status recurd_get_state(recurd_sequence *sequence, size_t layer, uint32_t flags,
                               float *state, size_t capacity)
{
    struct error error;
    const recurd_status status = client_enter(sequence_client(sequence));
    if (status)
        return status;
    return client_leave(sequence_client(sequence),
                        get_state(sequence, layer, flags, state, capacity, &error), &error);
}

static recurd_status set_state(recurd_sequence *sequence, size_t layer, uint32_t flags,
                               const recurd_tensor *state, int64_t position, struct error *error)
{
    const char *name = NULL;
    struct layer_part part;
    struct set_state_request request = {.layer = (int32_t)layer,
                                        .state_v_first = flags & RECURD_STATE_V_FIRST,
                                        .position = {position >= 0, position}};
    if (find_part(sequence->model, layer, flags, &part, error) ||
        sized_read_tensor(state, 0, &name, &request.state, NULL, error) ||
        sequence_check_chain(sequence, layer, error))
        return error->status;
    request.part = part_names[flags];
    request.sequence = sequence_claim(sequence, layer);

    recurd_client *client = sequence->model->client;
    struct cursor *cursor = &sequence->layers[layer];
    const recurd_status status =
        client_ask(client, COMMAND_SET_STATE, &request, error) ? RECURD_OK : error->status;
    if (client->reply.body) { /* a write that failed half-way counts as a change too */
        sequence_hear(sequence, layer, client->reply.body);
        cursor->confirmed = ++cursor->next_changes;
    } else if (client_outcome_is_unknown(status) && cursor->doubted <= cursor->next_changes) {
        cursor->doubted = cursor->next_changes + 1;
    }
    return status;
}

recurd_status recurd_set_state(recurd_sequence *sequence, size_t layer, uint32_t flags,
                               const recurd_tensor *state, int64_t position)
{
    struct error error;
    const recurd_status status = client_enter(sequence_client(sequence));
    if (status)
        return status;
    return client_leave(sequence_client(sequence),
                        set_state(sequence, layer, flags, state, position, &error), &error);
}
