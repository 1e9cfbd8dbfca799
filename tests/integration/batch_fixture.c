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

static void size_up(struct troop *troop)
{
    const recurd_daemon_info info = session_info(troop->session);
    struct device *device = NULL;
    struct error error;
    assert_device(device_open(info.device, &device, &error), error);
    const bool large =
        troop->defers && device_describe(device)->processors >= LARGE_CARD_PROCESSORS;
    troop->shape = large ? (struct op_shape){OP_GATED_DELTA_RULE, 16, 32, 128, 128}
                         : (struct op_shape){OP_GATED_DELTA_RULE, 2, 4, 32, 32};
    troop->count = TROOP_LEAST_MEMBERS;
    while (troop->defers && !would_defer(device, &troop->shape, troop->count))
        if (++troop->count > TROOP_MOST_MEMBERS)
            fail_msg("%s defers no batch of up to %d", info.device, TROOP_MOST_MEMBERS);
    troop->shape.conv_width = 4;
    troop->shape.conv_channels = op_channels(&troop->shape);
    device_close(device);
}

/* A layer always gets the same parameters. Convolved keys are long enough to blow up the state. */
static struct chunk inputs_for(const struct troop *troop, size_t layer, int32_t tokens_each)
{
    struct op_options options = op_default_options(&troop->shape);
    options.qk_l2norm = true;
    return chunk_make(&troop->shape, RECURD_BF16, troop->count * tokens_each,
                      &(struct synth_recipe){.seed = layer + 1}, &options);
}

struct troop *troop_muster(struct session *session, bool deterministic)
{
    struct troop *troop = test_calloc(1, sizeof *troop);
    troop->session = session;
    troop->defers = session_on_gpu(session);
    size_up(troop);
    troop->defers &= !deterministic;
    troop->model = (deterministic ? session_define_deterministic
                                  : session_define)(session->client, &troop->shape, TROOP_LAYERS);
    for (size_t layer = 0; layer < TROOP_LAYERS; layer++)
        troop->histories[layer] = inputs_for(troop, layer, TROOP_TOKENS);
    for (int32_t i = 0; i < troop->count; i++) {
        char id[32];
        snprintf(id, sizeof id, "member-%d", i);
        assert_ok(recurd_open(troop->model, id, 0, &troop->members[i].sequence));
    }
    return troop;
}

void troop_dismiss(struct troop *troop)
{
    for (int32_t i = 0; i < troop->count; i++)
        recurd_sequence_release(troop->members[i].sequence);
    for (size_t layer = 0; layer < TROOP_LAYERS; layer++)
        chunk_free(&troop->histories[layer]);
    recurd_model_release(troop->model);
    test_free(troop);
}

void troop_replace(struct member *member, recurd_sequence *sequence)
{
    recurd_sequence_release(member->sequence);
    member->sequence = sequence;
}

void troop_reopen(struct troop *troop)
{
    for (struct member *each = troop->members; each < troop->members + troop->count; each++) {
        recurd_sequence *again = NULL;
        assert_ok(recurd_open(troop->model, recurd_sequence_id(each->sequence), 0, &again));
        troop_replace(each, again);
    }
}

static int32_t next_token(const struct troop *troop, int32_t index, int32_t tokens)
{
    assert_true(troop->members[index].position + tokens <= TROOP_TOKENS);
    return index * TROOP_TOKENS + troop->members[index].position;
}

void drill_begin(struct drill *drill, const struct troop *troop, size_t layer, int32_t tokens)
{
    drill->chunk = inputs_for(troop, layer, tokens);
    drill->tokens = tokens;
    chunk_prepare(&drill->call, &drill->chunk, NULL, (struct span){0, troop->count * tokens});
    drill->cu_seqlens[0] = 0;
    for (int32_t i = 0; i < troop->count; i++) {
        drill->sequences[i] = troop->members[i].sequence;
        drill->cu_seqlens[i + 1] = (i + 1) * tokens;
    }
    drill->call.args.layer = layer;
    drill->call.args.sequences = drill->sequences;
    drill->call.args.sequence_count = (size_t)troop->count;
    drill->call.args.cu_seqlens = drill->cu_seqlens;
    drill_gather(drill, troop);
}

void drill_gather(struct drill *drill, const struct troop *troop)
{
    const struct op_call *history = &troop->histories[drill->call.args.layer].call;
    for (size_t input = 0; input < OP_INPUT_COUNT; input++) {
        char *to = (char *)drill->chunk.call.inputs[input].data;
        if (!to || op_parameter_inputs(troop->shape.kind) & 1U << input)
            continue;
        for (int32_t i = 0; i < troop->count; i++) {
            const struct tensor own = tensor_rows(
                &history->inputs[input], next_token(troop, i, drill->tokens), drill->tokens);
            to = mempcpy(to, own.data, tensor_bytes(&own));
        }
    }
}

void drill_scatter(const struct drill *drill, struct troop *troop)
{
    struct chunk *history = &troop->histories[drill->call.args.layer];
    const size_t row_bytes = tensor_row_bytes(&history->call.output);
    const size_t bytes = (size_t)drill->tokens * row_bytes;
    for (int32_t i = 0; i < troop->count; i++)
        memcpy(history->output + (size_t)next_token(troop, i, drill->tokens) * row_bytes,
               drill->chunk.output + (size_t)i * bytes, bytes);
    if (troop->defers)
        assert_string_equal(drill->call.report.kernel, "recurrent+ring");
    else
        assert_null(strstr(drill->call.report.kernel, "ring"));
}

/* A batch does not wait for those that have no slot yet, and might then be too small. */
static void gather_on_device(const struct troop *troop)
{
    const char *ids[TROOP_MOST_MEMBERS];
    for (int32_t i = 0; i < troop->count; i++)
        ids[i] = recurd_sequence_id(troop->members[i].sequence);
    assert_ok(
        recurd_prefetch(troop->session->client, ids, (size_t)troop->count, RECURD_PREFETCH_WAIT));
}

void troop_send(struct troop *troop, struct route *route, int32_t tokens, bool draft)
{
    gather_on_device(troop);
    for (size_t layer = 0; layer < TROOP_LAYERS; layer++) {
        struct drill drill;
        drill_begin(&drill, troop, layer, tokens);
        drill.call.args.draft = draft;
        assert_ok(route_advance(route, &drill.call));
        drill_scatter(&drill, troop);
        chunk_free(&drill.chunk);
    }
    for (int32_t i = 0; !draft && i < troop->count; i++)
        troop->members[i].position += tokens;
}

void troop_march(struct troop *troop, struct route *route, int32_t steps)
{
    for (int32_t step = 0; step < steps; step++)
        troop_send(troop, route, 1, false);
}

void troop_send_alone(struct troop *troop, int32_t index, int32_t tokens)
{
    for (size_t layer = 0; layer < TROOP_LAYERS; layer++) {
        struct chunk_call call;
        chunk_prepare(&call, &troop->histories[layer], troop->members[index].sequence,
                      (struct span){next_token(troop, index, tokens), tokens});
        call.args.layer = layer;
        assert_ok(recurd_advance(&call.args));
    }
    troop->members[index].position += tokens;
}

void troop_verify_as(const struct troop *troop, int32_t index, recurd_sequence *sequence,
                     int32_t position)
{
    for (size_t layer = 0; layer < TROOP_LAYERS; layer++)
        chunk_verify(&troop->histories[layer], (struct span){index * TROOP_TOKENS, position},
                     sequence, layer);
}

void troop_verify(const struct troop *troop)
{
    for (int32_t i = 0; i < troop->count; i++)
        troop_verify_as(troop, i, troop->members[i].sequence, troop->members[i].position);
}
