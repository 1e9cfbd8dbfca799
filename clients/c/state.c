/* Getting and setting a layer's state, its window and its spare bytes. */
#include "clients/c/client.h"
#include "protocol/base/dtype.h"

struct state_call {
    recurd_sequence *sequence;
    size_t layer;
    float *state;
    const char *part_name;
    struct layer_part part;
};

static recurd_status check_state_call(struct state_call *call, uint32_t flags, struct error *error)
{
    static const char *const parts[] = {
        [RECURD_STATE_WINDOW] = "window", [RECURD_STATE_SPARE] = "spare"};
    const recurd_model *model = call->sequence->model;
    if (flags > RECURD_STATE_SPARE || (flags & (flags - 1)))
        return error_set(error, RECURD_INVALID,
                         "the flags are %u, but must be 0, RECURD_STATE_V_FIRST, "
                         "RECURD_STATE_WINDOW or RECURD_STATE_SPARE",
                         flags);
    call->part_name = parts[flags];
    if (model_check_index(model, call->layer, error))
        return error->status;
    return command_layer_part(&model->layers[call->layer], call->part_name,
                              flags & RECURD_STATE_V_FIRST, &call->part, error);
}

static size_t state_elements(const struct state_call *call)
{
    return tensor_elements(&call->part.shape);
}

static recurd_status on_state(void *context, const void *body, struct error *error)
{
    const struct state_call *call = context;
    const struct get_state_reply *reply = body;
    if (tensor_elements(&reply->state) != state_elements(call))
        return error_set(error, RECURD_CONFLICT, "the state has the shape %s, unlike the model's",
                         tensor_shape_text(&reply->state).text);
    dtype_to_f32(reply->state.dtype, reply->state.data, call->state, state_elements(call));
    sequence_hear(call->sequence, call->layer,
                  &(struct standing){.position = reply->position, .changes = reply->changes});
    return RECURD_OK;
}

static recurd_status get_state(struct state_call *call, uint32_t flags, size_t capacity,
                               struct error *error)
{
    const recurd_sequence *sequence = call->sequence;
    if (check_state_call(call, flags, error))
        return error->status;
    if (!call->state || capacity < state_elements(call))
        return error_set(error, RECURD_INVALID,
                         "the state has %zu floats, but there is room for %zu",
                         state_elements(call), call->state ? capacity : 0);
    const struct get_state_request request = {sequence->id, sequence->epoch, (int32_t)call->layer,
                                              flags & RECURD_STATE_V_FIRST, call->part_name};
    return client_ask(sequence_client(sequence), COMMAND_GET_STATE, &request, on_state, call,
                      error);
}

recurd_status recurd_get_state(recurd_sequence *sequence, size_t layer, uint32_t flags,
                               float *state, size_t capacity)
{
    struct error error;
    struct state_call call = {sequence, layer, state};
    const recurd_status status = client_enter(sequence_client(sequence));
    if (status)
        return status;
    return client_leave(sequence_client(sequence), get_state(&call, flags, capacity, &error),
                        &error);
}

static recurd_status on_state_set(void *context, const void *body, struct error *error)
{
    (void)error;
    const struct state_call *call = context;
    struct cursor *cursor = &call->sequence->layers[call->layer];
    sequence_hear(call->sequence, call->layer, body);
    cursor->confirmed = ++cursor->next_changes;
    return RECURD_OK;
}

static recurd_status set_state(struct state_call *call, uint32_t flags, const recurd_tensor *state,
                               int64_t position, struct error *error)
{
    const char *name = NULL;
    struct set_state_request request = {.layer = (int32_t)call->layer,
                                        .state_v_first = flags & RECURD_STATE_V_FIRST,
                                        .position = {position >= 0, position}};
    if (check_state_call(call, flags, error) ||
        sized_read_tensor(state, 0, &name, &request.state, NULL, error) ||
        sequence_check_chain(call->sequence, call->layer, error))
        return error->status;
    request.part = call->part_name;
    request.sequence = sequence_claim(call->sequence, call->layer);
    const recurd_status status = client_ask(sequence_client(call->sequence), COMMAND_SET_STATE,
                                            &request, on_state_set, call, error);
    struct cursor *cursor = &call->sequence->layers[call->layer];
    if (client_outcome_is_unknown(status) && cursor->doubted <= cursor->next_changes)
        cursor->doubted = cursor->next_changes + 1;
    return status;
}

recurd_status recurd_set_state(recurd_sequence *sequence, size_t layer, uint32_t flags,
                               const recurd_tensor *state, int64_t position)
{
    struct error error;
    struct state_call call = {sequence, layer, NULL};
    const recurd_status status = client_enter(sequence_client(sequence));
    if (status)
        return status;
    return client_leave(sequence_client(sequence), set_state(&call, flags, state, position, &error),
                        &error);
}
