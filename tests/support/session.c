#include "tests/support/session.h"

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

const struct op_shape session_small_shape = {OP_GATED_DELTA_RULE, 1, 2, 32, 16};

void session_check(recurd_status got, recurd_status wanted, const char *cause, const char *file,
                   int line)
{
    if (got != wanted)
        fail_msg("%s:%d: expected %s, but got %s: %s", file, line, recurd_status_name(wanted),
                 recurd_status_name(got), got ? recurd_last_error() : "");
    if (cause)
        check_contains(recurd_last_error(), cause, file, line);
}

struct session *session_start(const char *const *options)
{
    struct session *session = test_calloc(1, sizeof *session);
    daemon_start(&session->daemon, options);
    assert_ok(recurd_connect(session->daemon.url, NULL, &session->client));
    return session;
}

void session_stop(struct session *session)
{
    for (size_t i = 0; i < session->handle_count; i++)
        recurd_sequence_release(session->handles[i]);
    recurd_close(session->client);
    daemon_stop(&session->daemon);
    test_free(session);
}

int session_set_up(void **state)
{
    *state = session_start(NULL);
    return 0;
}

int session_tear_down(void **state)
{
    session_stop(*state);
    return 0;
}

recurd_layer session_layer(const struct op_shape *shape)
{
    return RECURD_INIT(recurd_layer, .op = op_describe(shape->kind)->name,
                       .key_heads = shape->key_heads, .value_heads = shape->value_heads,
                       .key_dim = shape->key_dim, .value_dim = shape->value_dim,
                       .num_householder = shape->householders, .conv_width = shape->conv_width,
                       .spare_bytes = shape->spare_bytes, .state_type = shape->state_type);
}

static recurd_model *define(recurd_client *client, const struct op_shape *shape, size_t layers,
                            bool deterministic)
{
    char name[128];
    char extras[64] = "";
    if (shape->kind != OP_GATED_DELTA_RULE || shape->conv_width || shape->spare_bytes ||
        shape->state_type)
        snprintf(extras, sizeof extras, " %s %d %d %d %d", op_describe(shape->kind)->name,
                 shape->householders, shape->conv_width, shape->spare_bytes, shape->state_type);
    snprintf(name, sizeof name, "%zux%d/%dx%dx%d%s%s", layers, shape->key_heads, shape->value_heads,
             shape->key_dim, shape->value_dim, extras, deterministic ? " deterministic" : "");
    recurd_layer *list = test_calloc(layers, sizeof *list);
    for (size_t i = 0; i < layers; i++)
        list[i] = session_layer(shape);
    recurd_model *model = NULL;
    assert_ok(recurd_define(client,
                            &RECURD_INIT(recurd_model_definition, .name = name, .layers = list,
                                         .layer_count = layers, .deterministic = deterministic),
                            &model));
    test_free(list);
    return model;
}

recurd_model *session_define(recurd_client *client, const struct op_shape *shape, size_t layers)
{
    return define(client, shape, layers, false);
}

recurd_model *session_define_deterministic(recurd_client *client, const struct op_shape *shape,
                                           size_t layers)
{
    return define(client, shape, layers, true);
}

recurd_sequence *session_open_in(struct session *session, recurd_model *model, const char *id)
{
    char made_up[32];
    snprintf(made_up, sizeof made_up, "sequence-%zu", session->handle_count);
    assert_true(session->handle_count < COUNT(session->handles));
    recurd_sequence **handle = &session->handles[session->handle_count++];
    assert_ok(recurd_open(model, id ? id : made_up, 0, handle));
    return *handle;
}

recurd_sequence *session_open(struct session *session, const struct op_shape *shape, size_t layers,
                              const char *id)
{
    recurd_model *model = session_define(session->client, shape, layers);
    recurd_sequence *sequence = session_open_in(session, model, id);
    recurd_model_release(model);
    return sequence;
}

recurd_daemon_info session_info(struct session *session)
{
    recurd_daemon_info info = {.size = sizeof info};
    assert_ok(recurd_info(session->client, &info));
    return info;
}

bool session_on_gpu(struct session *session)
{
    const recurd_daemon_info info = session_info(session);
    return strcmp(info.device, "cpu") != 0;
}

void session_await(struct session *session, bool (*holds)(struct session *session),
                   const char *what)
{
    const time_t deadline = time(NULL) + 20;
    while (!holds(session)) {
        if (time(NULL) > deadline)
            fail_msg("waited in vain for %s", what);
        assert_ok(recurd_ping(session->client));
    }
}

static bool take_entry(void *context, const recurd_sequence_info *info)
{
    recurd_sequence_info *wanted = context;
    if (strcmp(info->id, wanted->id) != 0)
        return true;
    *wanted = *info;
    wanted->id = wanted->model = NULL;
    return false;
}

recurd_sequence_info session_listed(struct session *session, const char *id)
{
    recurd_sequence_info entry = {.id = id};
    assert_ok(recurd_list(session->client, NULL, take_entry, &entry));
    assert_null(entry.id);
    return entry;
}

void session_clear(recurd_sequence *sequence, const struct op_shape *shape, size_t layer)
{
    void *zeros = calloc(1, session_state_bytes(shape));
    const recurd_tensor state =
        RECURD_INIT(recurd_tensor, .rank = 3,
                    .shape = {shape->value_heads, shape->key_dim, shape->value_dim}, .data = zeros);
    assert_ok(recurd_set_state(sequence, layer, 0, &state, 0));
    free(zeros);
}

int64_t session_position(recurd_sequence *sequence, size_t layer)
{
    assert_ok(recurd_refresh(sequence));
    return recurd_position(sequence, layer);
}

size_t session_state_bytes(const struct op_shape *shape)
{
    const struct tensor state = op_state(shape);
    return tensor_bytes(&state);
}

float *session_state(recurd_sequence *sequence, const struct op_shape *shape, size_t layer)
{
    const size_t bytes = session_state_bytes(shape);
    float *state = malloc(bytes);
    assert_ok(recurd_get_state(sequence, layer, 0, state, bytes / sizeof *state));
    return state;
}

void session_assert_same_state(recurd_sequence *a, recurd_sequence *b, const struct op_shape *shape)
{
    float *ours = session_state(a, shape, 0);
    float *theirs = session_state(b, shape, 0);
    assert_memory_equal(ours, theirs, session_state_bytes(shape));
    free(ours);
    free(theirs);
}
