#include "clients/bench/harness/session.h"

#include "protocol/base/clock.h"
#include "protocol/base/dtype.h"
#include "protocol/base/text.h"

#include <inttypes.h>
#include <unistd.h>

enum {
    BUSY_PAUSE_US = 2000
};

const char session_description[] = "{device} ({device_name}), {layers} layers of {op}, {dtype}, "
                                   "{key_heads}/{value_heads} heads of {key_dim} x {value_dim}\n";

recurd_status session_connect(struct session *session, const char *url, struct error *error)
{
    if (!*session->name)
        snprintf(session->name, sizeof session->name, "recurd-bench-%d-%" PRIx64, (int)getpid(),
                 (uint64_t)clock_now_ns());
    session->url = url;
    session->daemon.size = sizeof session->daemon;
    if (check_call(recurd_connect(url, NULL, &session->client), error) ||
        check_call(recurd_info(session->client, &session->daemon), error))
        return error->status;
    text_make_printable(session->daemon.device);
    text_make_printable(session->daemon.device_name);
    return RECURD_OK;
}

void session_disconnect(struct session *session)
{
    recurd_model_release(session->handle);
    recurd_close(session->client);
    session->handle = NULL;
    session->client = NULL;
}

recurd_status session_define(struct session *session, struct error *error)
{
    recurd_tensor parameters[OP_INPUT_COUNT];
    size_t count = 0;
    for (int input = 0; input < OP_INPUT_COUNT; input++) {
        const struct advance_tensor *tensor = &session->inputs.advance.inputs[input];
        if (tensor->data && tensor->token_stride == 0)
            parameters[count++] = inputs_tensor(&session->inputs, input, tensor->data, 1);
    }
    const struct op_shape *shape = &session->model.shape;
    recurd_layer layers[MODEL_MAX_LAYERS];
    for (int32_t i = 0; i < session->model.layers; i++)
        layers[i] = RECURD_INIT(
            recurd_layer, .op = op_describe(shape->kind)->name, .key_heads = shape->key_heads,
            .value_heads = shape->value_heads, .key_dim = shape->key_dim,
            .value_dim = shape->value_dim, .parameters = parameters, .parameter_count = count,
            .num_householder = shape->householders, .conv_width = shape->conv_width,
            .spare_bytes = shape->spare_bytes, .state_type = shape->state_type);
    const recurd_model_definition definition =
        RECURD_INIT(recurd_model_definition, .name = session->name, .layers = layers,
                    .layer_count = (size_t)session->model.layers);
    return check_call(recurd_define(session->client, &definition, &session->handle), error);
}

void session_close(struct session *session, bool undefine)
{
    if (session->handle && undefine)
        recurd_undefine(session->client, session->name);
    session_disconnect(session);
    inputs_free(&session->inputs);
    device_close(session->device);
}

recurd_status session_open_device(struct session *session, const char *name, struct error *error)
{
    return session->device ? RECURD_OK : device_open(name, &session->device, error);
}

void session_describe(const struct session *session, const struct report *report)
{
    const struct model *model = &session->model;
    const struct op_shape *shape = &model->shape;
    report_add(report->root, "{ss ss ss ss si si si si si}", "device", session->daemon.device,
               "device_name", session->daemon.device_name, "op", op_describe(shape->kind)->name,
               "dtype", dtype_name(model->dtype), "key_heads", shape->key_heads, "value_heads",
               shape->value_heads, "key_dim", shape->key_dim, "value_dim", shape->value_dim,
               "layers", model->layers);
    report_print(report, report->root, session_description);
}

struct sequence_id session_sequence_id(const struct session *session, uint64_t group,
                                       int32_t member)
{
    struct sequence_id id;
    snprintf(id.text, sizeof id.text, "%s/%" PRIu64 "/%d", session->name, group, member);
    return id;
}

bool session_delete(const struct session *session, recurd_client *client, uint64_t group,
                    int32_t members)
{
    recurd_status status = RECURD_OK;
    for (int32_t i = 0; i < members && status != RECURD_TIMEOUT; i++) {
        const struct sequence_id id = session_sequence_id(session, group, i);
        while ((status = recurd_delete(client, id.text)) == RECURD_BUSY)
            usleep(BUSY_PAUSE_US);
    }
    return status != RECURD_TIMEOUT;
}
