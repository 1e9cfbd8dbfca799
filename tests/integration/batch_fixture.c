#include "tests/integration/batch_fixture.h"

#include "kernels/advance.h"

#include <stdio.h>
#include <stdlib.h>

enum {
    LARGE_CARD_PROCESSORS = 64
};

/* A plan looks at no memory, so any address will do for the states. */
static bool would_defer(const struct device *device, const struct op_shape *shape, int32_t count)
{
    static _Alignas(256) char nowhere[256];
    struct chunk chunk = chunk_usual(shape, RECURD_BF16, 1, 0);
    struct advance advance = {*shape,
                              chunk.call.options,
                              .states.ring = nowhere,
                              .sequences = count,
                              .tokens = count,
                              .shortest = 1,
                              .longest = 1};
    advance.states.initial = advance.states.final = nowhere;
    for (size_t i = 0; i < OP_INPUT_COUNT; i++)
        advance.inputs[i] = (struct advance_tensor){
            chunk.call.inputs[i].data, chunk.call.inputs[i].dtype, chunk.call.token_strides[i]};
    advance_unpack(&advance);
    struct advance_plan plan;
    struct error error;
    assert_device(advance_plan(device, &advance, (struct advance_choice){0}, &plan, &error), error);
    chunk_free(&chunk);
    return plan.defers;
}

static void size_up(struct batch_fixture *batch)
{
    const recurd_daemon_info info = session_info(batch->session);
    struct device *device = NULL;
    struct error error;
    assert_device(device_open(info.device, &device, &error), error);
    const bool large =
        batch->defers && device_describe(device)->processors >= LARGE_CARD_PROCESSORS;
    batch->shape = large ? (struct op_shape){OP_GATED_DELTA_RULE, 16, 32, 128, 128}
                         : (struct op_shape){OP_GATED_DELTA_RULE, 2, 4, 32, 32};
    batch->count = BATCH_LEAST_MEMBERS;
    while (batch->defers && !would_defer(device, &batch->shape, batch->count))
        if (++batch->count > BATCH_MOST_MEMBERS)
            fail_msg("%s defers no batch of up to %d", info.device, BATCH_MOST_MEMBERS);
    batch->shape.conv_width = 4;
    batch->shape.conv_channels = op_channels(&batch->shape);
    device_close(device);
}

/* A layer always gets the same parameters. Convolved keys are long enough to blow up the state. */
static struct chunk inputs_for(const struct batch_fixture *batch, size_t layer, int32_t tokens_each)
{
    struct op_options options = op_default_options(&batch->shape);
    options.qk_l2norm = true;
    return chunk_make(&batch->shape, RECURD_BF16, batch->count * tokens_each,
                      &(struct synth_recipe){.seed = layer + 1}, &options);
}

struct batch_fixture *batch_open(struct session *session, bool deterministic)
{
    struct batch_fixture *batch = test_calloc(1, sizeof *batch);
    batch->session = session;
    batch->defers = session_on_gpu(session);
    size_up(batch);
    batch->defers &= !deterministic;
    batch->model = (deterministic ? session_define_deterministic
                                  : session_define)(session->client, &batch->shape, BATCH_LAYERS);
    for (size_t layer = 0; layer < BATCH_LAYERS; layer++)
        batch->histories[layer] = inputs_for(batch, layer, BATCH_TOKENS);
    for (int32_t i = 0; i < batch->count; i++) {
        char id[32];
        snprintf(id, sizeof id, "member-%d", i);
        assert_ok(recurd_open(batch->model, id, 0, &batch->members[i].sequence));
    }
    return batch;
}

void batch_close(struct batch_fixture *batch)
{
    for (int32_t i = 0; i < batch->count; i++)
        recurd_sequence_release(batch->members[i].sequence);
    for (size_t layer = 0; layer < BATCH_LAYERS; layer++)
        chunk_free(&batch->histories[layer]);
    recurd_model_release(batch->model);
    test_free(batch);
}

void batch_replace(struct member *member, recurd_sequence *sequence)
{
    recurd_sequence_release(member->sequence);
    member->sequence = sequence;
}

void batch_reopen(struct batch_fixture *batch)
{
    for (struct member *each = batch->members; each < batch->members + batch->count; each++) {
        recurd_sequence *again = NULL;
        assert_ok(recurd_open(batch->model, recurd_sequence_id(each->sequence), 0, &again));
        batch_replace(each, again);
    }
}

static int32_t next_token(const struct batch_fixture *batch, int32_t index, int32_t tokens)
{
    assert_true(batch->members[index].position + tokens <= BATCH_TOKENS);
    return index * BATCH_TOKENS + batch->members[index].position;
}

void drill_begin(struct drill *drill, const struct batch_fixture *batch, size_t layer,
                 int32_t tokens)
{
    drill->chunk = inputs_for(batch, layer, tokens);
    drill->tokens = tokens;
    chunk_prepare(&drill->call, &drill->chunk, NULL, (struct span){0, batch->count * tokens});
    drill->cu_seqlens[0] = 0;
    for (int32_t i = 0; i < batch->count; i++) {
        drill->sequences[i] = batch->members[i].sequence;
        drill->cu_seqlens[i + 1] = (i + 1) * tokens;
    }
    drill->call.args.layer = layer;
    drill->call.args.sequences = drill->sequences;
    drill->call.args.sequence_count = (size_t)batch->count;
    drill->call.args.cu_seqlens = drill->cu_seqlens;
    drill_gather(drill, batch);
}

void drill_gather(struct drill *drill, const struct batch_fixture *batch)
{
    const struct op_call *history = &batch->histories[drill->call.args.layer].call;
    for (size_t input = 0; input < OP_INPUT_COUNT; input++) {
        char *to = (char *)drill->chunk.call.inputs[input].data;
        if (!to || op_parameter_inputs(batch->shape.kind) & 1U << input)
            continue;
        for (int32_t i = 0; i < batch->count; i++) {
            const struct tensor own = tensor_rows(
                &history->inputs[input], next_token(batch, i, drill->tokens), drill->tokens);
            to = mempcpy(to, own.data, tensor_bytes(&own));
        }
    }
}

void drill_scatter(const struct drill *drill, struct batch_fixture *batch)
{
    struct chunk *history = &batch->histories[drill->call.args.layer];
    const size_t row_bytes = tensor_row_bytes(&history->call.output);
    const size_t bytes = (size_t)drill->tokens * row_bytes;
    for (int32_t i = 0; i < batch->count; i++)
        memcpy(history->output + (size_t)next_token(batch, i, drill->tokens) * row_bytes,
               drill->chunk.output + (size_t)i * bytes, bytes);
    if (batch->defers)
        assert_string_equal(drill->call.report.kernel, "recurrent+ring");
    else
        assert_null(strstr(drill->call.report.kernel, "ring"));
}

/* A batch does not wait for those that have no slot yet, and might then be too small. */
static void gather_on_device(const struct batch_fixture *batch)
{
    const char *ids[BATCH_MOST_MEMBERS];
    for (int32_t i = 0; i < batch->count; i++)
        ids[i] = recurd_sequence_id(batch->members[i].sequence);
    assert_ok(
        recurd_prefetch(batch->session->client, ids, (size_t)batch->count, RECURD_PREFETCH_WAIT));
}

void batch_send(struct batch_fixture *batch, struct route *route, int32_t tokens, bool draft)
{
    gather_on_device(batch);
    for (size_t layer = 0; layer < BATCH_LAYERS; layer++) {
        struct drill drill;
        drill_begin(&drill, batch, layer, tokens);
        drill.call.args.draft = draft;
        assert_ok(route_advance(route, &drill.call));
        drill_scatter(&drill, batch);
        chunk_free(&drill.chunk);
    }
    for (int32_t i = 0; !draft && i < batch->count; i++)
        batch->members[i].position += tokens;
}

void batch_advance(struct batch_fixture *batch, struct route *route, int32_t steps)
{
    for (int32_t step = 0; step < steps; step++)
        batch_send(batch, route, 1, false);
}

void batch_send_alone(struct batch_fixture *batch, int32_t index, int32_t tokens)
{
    for (size_t layer = 0; layer < BATCH_LAYERS; layer++) {
        struct chunk_call call;
        chunk_prepare(&call, &batch->histories[layer], batch->members[index].sequence,
                      (struct span){next_token(batch, index, tokens), tokens});
        call.args.layer = layer;
        assert_ok(recurd_advance(&call.args));
    }
    batch->members[index].position += tokens;
}

void batch_verify_as(const struct batch_fixture *batch, int32_t index, recurd_sequence *sequence,
                     int32_t position)
{
    for (size_t layer = 0; layer < BATCH_LAYERS; layer++)
        chunk_verify(&batch->histories[layer], (struct span){index * BATCH_TOKENS, position},
                     sequence, layer);
}

void batch_verify(const struct batch_fixture *batch)
{
    for (int32_t i = 0; i < batch->count; i++)
        batch_verify_as(batch, i, batch->members[i].sequence, batch->members[i].position);
}
