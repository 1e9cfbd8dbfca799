/* The inline, shared and attached paths give the same results, and refuse the same mistakes. */
#include "tests/support/route.h"
#include "tests/support/session.h"

#include <math.h>
#include <stdlib.h>

enum {
    ROUTE_BYTES = 24 << 20,
    MAX_OTHERS = 62
};

/* A GPU gives these to its fastest chunked kernel, and the small shape to the portable one. */
static const struct op_shape wide = {OP_GATED_DELTA_RULE, 1, 2, 128, 128};

static struct span all_of(const struct chunk *chunk)
{
    return (struct span){0, (int32_t)chunk->call.tokens};
}

static void check_mixed_batch(struct session *session, struct route *route, recurd_model *model,
                              recurd_dtype dtype)
{
    enum {
        PADDING = 2
    };
    static const int32_t cu_seqlens[] = {0, 1, 301, 305, 305, 320, 1400};
    const struct op_options gated = {.scale = 0.1F, .qk_l2norm = true, .gate_in_kernel = true};
    recurd_sequence *sequences[COUNT(cu_seqlens) - 1] = {0};
    for (size_t i = 0; i < COUNT(sequences); i++)
        sequences[i] = i == PADDING ? NULL : session_open_in(session, model, NULL);
    struct chunk chunk = chunk_make(&wide, dtype, cu_seqlens[COUNT(sequences)],
                                    &(struct synth_recipe){.seed = 1}, &gated);
    struct chunk_call call;
    chunk_prepare(&call, &chunk, NULL, all_of(&chunk));
    call.args.layer = 1;
    call.args.sequences = sequences;
    call.args.sequence_count = COUNT(sequences);
    call.args.cu_seqlens = cu_seqlens;
    assert_ok(route_advance(route, &call));

    const size_t token_bytes = tensor_row_bytes(&chunk.call.output);
    for (size_t i = 0; i < COUNT(sequences); i++) {
        const struct span span = {cu_seqlens[i], cu_seqlens[i + 1] - cu_seqlens[i]};
        if (sequences[i]) {
            chunk_verify(&chunk, span, sequences[i], 1);
            assert_int_equal(recurd_position(sequences[i], 0), 0);
            continue;
        }
        for (size_t at = 0; at < (size_t)span.count * token_bytes; at++)
            assert_int_equal(chunk.output[(size_t)span.first * token_bytes + at], 0);
    }
    chunk_free(&chunk);
}

static void test_every_path_is_within_bounds(void **state)
{
    struct session *session = *state;
    recurd_model *model = session_define(session->client, &wide, 2);
    for (enum route_kind kind = 0; kind < ROUTE_KIND_COUNT; kind++) {
        print_message("%s\n", route_name(kind));
        struct route route = route_open(kind, session->client, model, ROUTE_BYTES);
        check_mixed_batch(session, &route, model, RECURD_BF16);
        check_mixed_batch(session, &route, model, RECURD_F32);
        route_close(&route);
    }
    recurd_model_release(model);
}

static void test_one_sequence_moves_between_the_paths(void **state)
{
    static const int32_t lengths[] = {1, 200, 1, 7};
    struct session *session = *state;
    recurd_model *model = session_define(session->client, &wide, 2);
    recurd_sequence *sequence = session_open_in(session, model, NULL);
    struct chunk chunk = chunk_usual(&wide, RECURD_F16, ROUTE_KIND_COUNT * 209, 2);
    struct span span = {0};
    for (enum route_kind kind = ROUTE_KIND_COUNT; kind-- > 0;) {
        struct route route = route_open(kind, session->client, model, ROUTE_BYTES);
        for (size_t i = 0; i < COUNT(lengths); i++) {
            struct chunk_call call;
            span = (struct span){span.first + span.count, lengths[i]};
            chunk_prepare(&call, &chunk, sequence, span);
            assert_ok(route_advance(&route, &call));
        }
        route_close(&route);
    }
    chunk_verify(&chunk, all_of(&chunk), sequence, 0);
    chunk_free(&chunk);
    recurd_model_release(model);
}

/* What a sequence gave for some tokens when it was sent alone and inline. */
struct trial {
    const struct op_shape *shape;
    struct chunk chunk;
    struct span own;
    char *outputs;
    float *state;
};

static char *own_outputs(const struct trial *trial)
{
    return trial->chunk.output +
           (size_t)trial->own.first * tensor_row_bytes(&trial->chunk.call.output);
}

static size_t own_bytes(const struct trial *trial)
{
    return (size_t)trial->own.count * tensor_row_bytes(&trial->chunk.call.output);
}

static void record(struct trial *trial, recurd_sequence *sequence)
{
    session_clear(sequence, trial->shape, 0);
    assert_ok(chunk_advance(&trial->chunk, sequence, trial->own));
    chunk_verify(&trial->chunk, trial->own, sequence, 0);
    trial->outputs = memcpy(malloc(own_bytes(trial)), own_outputs(trial), own_bytes(trial));
    trial->state = session_state(sequence, trial->shape, 0);
    memset(own_outputs(trial), 0xff, own_bytes(trial));
}

static void compare(struct trial *trial, recurd_sequence *sequence, const char *path, int others)
{
    float *state = session_state(sequence, trial->shape, 0);
    const bool same_outputs = memcmp(own_outputs(trial), trial->outputs, own_bytes(trial)) == 0;
    const bool same_state = memcmp(state, trial->state, session_state_bytes(trial->shape)) == 0;
    free(state);
    if (!same_outputs || !same_state)
        fail_msg("%s, K = %d, %d tokens among %d others: other bits in the%s%s", path,
                 trial->shape->key_dim, trial->own.count, others, same_outputs ? "" : " outputs",
                 same_state ? "" : " state");
    memset(own_outputs(trial), 0xff, own_bytes(trial));
}

static void end_trial(struct trial *trial)
{
    chunk_free(&trial->chunk);
    free(trial->outputs);
    free(trial->state);
}

/* The sequence under trial is in the middle of `sequences`, and has half the others on each side.
 */
static void run_among(struct trial *trial, struct route *route, recurd_sequence **sequences,
                      const int32_t *bounds, int others)
{
    const int first = (MAX_OTHERS - others) / 2;
    int32_t cu_seqlens[MAX_OTHERS + 2];
    for (int i = 0; i <= others + 1; i++)
        cu_seqlens[i] = bounds[first + i] - bounds[first];
    struct chunk_call call;
    chunk_prepare(&call, &trial->chunk, NULL, (struct span){bounds[first], cu_seqlens[others + 1]});
    call.args.sequences = sequences + first;
    call.args.sequence_count = (size_t)others + 1;
    call.args.cu_seqlens = cu_seqlens;
    session_clear(sequences[MAX_OTHERS / 2], trial->shape, 0);
    assert_ok(route_advance(route, &call));
    compare(trial, sequences[MAX_OTHERS / 2], route_name(route->kind), others);
}

static void check_bit_equality(struct session *session, const struct op_shape *shape)
{
    static const int32_t own_lengths[] = {1, 13, 330};
    static const int32_t other_lengths[] = {1, 70, 1, 5, 1, 20, 0};
    static const int crowds[] = {0, 2, 24, MAX_OTHERS};
    recurd_model *model = session_define_deterministic(session->client, shape, 1);
    recurd_sequence *sequences[MAX_OTHERS + 1];
    struct route routes[ROUTE_KIND_COUNT];
    for (size_t i = 0; i < COUNT(sequences); i++)
        sequences[i] = session_open_in(session, model, NULL);
    for (enum route_kind kind = 0; kind < ROUTE_KIND_COUNT; kind++)
        routes[kind] = route_open(kind, session->client, model, ROUTE_BYTES);

    for (size_t length = 0; length < COUNT(own_lengths); length++) {
        int32_t bounds[MAX_OTHERS + 2] = {0};
        for (size_t i = 0; i <= MAX_OTHERS; i++)
            bounds[i + 1] =
                bounds[i] + (i == MAX_OTHERS / 2 ? own_lengths[length]
                                                 : other_lengths[i % COUNT(other_lengths)]);
        struct trial trial = {shape,
                              chunk_usual(shape, RECURD_BF16, bounds[MAX_OTHERS + 1], length),
                              .own = {bounds[MAX_OTHERS / 2], own_lengths[length]}};
        record(&trial, sequences[MAX_OTHERS / 2]);
        for (enum route_kind kind = 0; kind < ROUTE_KIND_COUNT; kind++)
            for (size_t crowd = 0; crowd < COUNT(crowds); crowd++)
                run_among(&trial, &routes[kind], sequences, bounds, crowds[crowd]);
        end_trial(&trial);
    }
    for (enum route_kind kind = 0; kind < ROUTE_KIND_COUNT; kind++)
        route_close(&routes[kind]);
    recurd_model_release(model);
}

static void test_a_deterministic_model_gives_the_same_bits_in_any_batch(void **state)
{
    check_bit_equality(*state, &wide);
    check_bit_equality(*state, &session_small_shape);
}

static void check_cut(struct session *tight, struct trial *trial, enum route_kind kind)
{
    recurd_model *model = session_define_deterministic(tight->client, &wide, 1);
    recurd_sequence *sequence = session_open_in(tight, model, NULL);
    struct route route = route_open(kind, tight->client, model, ROUTE_BYTES);
    const int64_t launches = session_info(tight).launches;
    struct chunk_call call;
    chunk_prepare(&call, &trial->chunk, sequence, trial->own);
    assert_ok(route_advance(&route, &call));
    compare(trial, sequence, route_name(kind), 0);
    if (kind == ROUTE_INLINE)
        assert_true(call.report.requests > 1);
    if (kind != ROUTE_ATTACHED)
        assert_true(session_info(tight).launches - launches > call.report.requests);
    route_close(&route);
    recurd_model_release(model);
}

/* Even cuts of these lengths would leave a last piece short enough for another kernel. */
static void test_cuts_do_not_change_a_deterministic_models_bits(void **state)
{
    static const int32_t lengths[] = {1153, 1283, 2049};
    struct session *roomy = *state;
    struct session *tight =
        session_start(OPTIONS("--device-memory", "4M", "--max-message-size", "768K"));
    recurd_model *model = session_define_deterministic(roomy->client, &wide, 1);
    for (size_t i = 0; i < COUNT(lengths); i++) {
        struct trial trial = {&wide, chunk_usual(&wide, RECURD_BF16, lengths[i], i),
                              .own = {0, lengths[i]}};
        record(&trial, session_open_in(roomy, model, NULL));
        check_cut(tight, &trial, ROUTE_INLINE);
        check_cut(tight, &trial, ROUTE_HOST_BUFFER);
        check_cut(tight, &trial, ROUTE_ATTACHED);
        end_trial(&trial);
    }
    recurd_model_release(model);
    session_stop(tight);
}

static void test_a_deterministic_model_refuses_what_would_change_its_bits(void **state)
{
    (void)state;
    struct session *session = session_start(OPTIONS(ON_CPU, "--max-message-size", "64K"));
    recurd_model *model = session_define_deterministic(session->client, &wide, 1);
    recurd_sequence *sequence = session_open_in(session, model, NULL);
    struct chunk chunk = chunk_usual(&wide, RECURD_BF16, 200, 3);
    assert_fails(chunk_advance(&chunk, sequence, all_of(&chunk)), RECURD_TOO_LARGE,
                 "--max-message-size");
    for (enum route_kind kind = 0; kind < ROUTE_KIND_COUNT; kind++) {
        struct route route = route_open(kind, session->client, model, ROUTE_BYTES);
        struct chunk_call call;
        chunk_prepare(&call, &chunk, sequence, (struct span){0, 2});
        call.args.kernel = "cpu";
        assert_fails(route_advance(&route, &call), RECURD_INVALID, "the model is deterministic");
        route_close(&route);
    }
    assert_int_equal(session_position(sequence, 0), 0);

    recurd_model *found = NULL;
    recurd_layer layer = {.size = sizeof layer};
    assert_ok(recurd_find_model(session->client, recurd_model_name(model), &found));
    assert_true(recurd_model_deterministic(found));
    assert_ok(recurd_model_layer(found, 0, &layer));
    recurd_model_release(found);
    const recurd_model_definition plain =
        RECURD_INIT(recurd_model_definition, .name = recurd_model_name(model), .layers = &layer,
                    .layer_count = 1);
    assert_fails(recurd_define(session->client, &plain, &found), RECURD_CONFLICT,
                 "it is deterministic");
    chunk_free(&chunk);
    recurd_model_release(model);
    session_stop(session);
}

/* q, k and v are views of one tensor, as an engine's projection leaves them. */
static void pack_qkv(struct route *route, struct chunk_call *call, const struct chunk *chunk)
{
    const size_t tokens = (size_t)call->inputs[0].shape[0];
    size_t offsets[OP_V + 2] = {0};
    for (size_t i = OP_Q; i <= OP_V; i++)
        offsets[i + 1] = offsets[i] + tensor_row_bytes(&chunk->call.inputs[i]);
    const size_t stride = offsets[OP_V + 1];
    char *packed = malloc(tokens * stride);
    for (size_t i = OP_Q; i <= OP_V; i++)
        for (size_t t = 0, bytes = offsets[i + 1] - offsets[i]; t < tokens; t++)
            memcpy(packed + t * stride + offsets[i], (const char *)call->inputs[i].data + t * bytes,
                   bytes);
    route_stage(route, call);
    const char *staged = route_put(route, packed, tokens * stride);
    route_sync(route);
    free(packed);
    for (size_t i = OP_Q; i <= OP_V; i++) {
        call->inputs[i].data = staged + offsets[i];
        call->inputs[i].token_stride = (int64_t)(stride / sizeof(uint16_t));
    }
}

static recurd_model *define_with_parameters(struct session *session, const struct chunk_call *call)
{
    const recurd_layer layer = RECURD_INIT(
        recurd_layer, .op = "gated_delta_rule", .key_heads = wide.key_heads,
        .value_heads = wide.value_heads, .key_dim = wide.key_dim, .value_dim = wide.value_dim,
        .parameters = &call->inputs[OP_A_LOG], .parameter_count = 2);
    recurd_model *model = NULL;
    assert_ok(recurd_define(
        session->client,
        &RECURD_INIT(recurd_model_definition, .name = "gated", .layers = &layer, .layer_count = 1),
        &model));
    return model;
}

static void test_strided_tensors_and_a_models_parameters_work_off_the_inline_path(void **state)
{
    static const int32_t lengths[] = {3, 700};
    struct session *session = *state;
    const struct op_options gated = {.scale = 0.1F, .gate_in_kernel = true};
    struct chunk chunk =
        chunk_make(&wide, RECURD_BF16, 700, &(struct synth_recipe){.seed = 4}, &gated);
    struct chunk_call call;
    chunk_prepare(&call, &chunk, NULL, all_of(&chunk));
    recurd_model *model = define_with_parameters(session, &call);
    for (enum route_kind kind = ROUTE_HOST_BUFFER; kind < ROUTE_KIND_COUNT; kind++) {
        struct route route = route_open(kind, session->client, model, ROUTE_BYTES);
        for (size_t i = 0; i < COUNT(lengths); i++) {
            const struct span span = {0, lengths[i]};
            chunk_prepare(&call, &chunk, session_open_in(session, model, NULL), span);
            call.args.input_count -= 2;
            memset(chunk.output, 0xff, call.args.output_bytes);
            pack_qkv(&route, &call, &chunk);
            assert_ok(route_run(&route, &call.args));
            route_copy(&route, chunk.output, call.args.output, call.args.output_bytes);
            route_sync(&route);
            chunk_verify(&chunk, span, call.sequence, 0);
        }
        route_close(&route);
    }
    chunk_free(&chunk);
    recurd_model_release(model);
}

static void check_refusals(struct route *route, struct chunk_call *call)
{
    recurd_tensor *k = &call->inputs[OP_K];
    const recurd_tensor right = *k;
    k->shape[2] /= 2;
    assert_fails(route_run(route, &call->args), RECURD_INVALID, "k has 64 key channels");
    *k = right;
    k->dtype = RECURD_F16;
    assert_fails(route_run(route, &call->args), RECURD_INVALID, "k is fp16");
    *k = right;
    k->name = "key";
    assert_fails(route_run(route, &call->args), RECURD_INVALID, "no tensor \"key\"");
    *k = right;
    k->token_stride = 5;
    assert_fails(route_run(route, &call->args), RECURD_INVALID, "token stride of 5");
    *k = right;
    k->data = (const char *)right.data + 1;
    if (route->kind != ROUTE_INLINE)
        assert_fails(route_run(route, &call->args), RECURD_INVALID, "aligned");
    *k = right;
    call->args.output_bytes--;
    assert_fails(route_run(route, &call->args), RECURD_INVALID, "the output");
    call->args.output_bytes++;
    call->args.layer = 2;
    assert_fails(route_run(route, &call->args), RECURD_INVALID, "there is no layer 2");
    call->args.layer = 0;
}

/* The one good call afterwards must find the state still zero. */
static void test_mistakes_are_named_and_change_nothing(void **state)
{
    struct session *session = *state;
    recurd_model *model = session_define(session->client, &wide, 2);
    struct chunk chunk = chunk_usual(&wide, RECURD_BF16, 5, 5);
    for (enum route_kind kind = 0; kind < ROUTE_KIND_COUNT; kind++) {
        struct route route = route_open(kind, session->client, model, ROUTE_BYTES);
        struct chunk_call call;
        chunk_prepare(&call, &chunk, session_open_in(session, model, NULL), all_of(&chunk));
        route_stage(&route, &call);
        check_refusals(&route, &call);

        const void *staged = call.inputs[OP_V].data;
        call.inputs[OP_V].data = chunk.call.inputs[OP_V].data;
        if (route.buffer)
            assert_fails(route_run(&route, &call.args), RECURD_INVALID, "v is in none of");
        else if (route.attachment && session_on_gpu(session))
            assert_fails(route_run(&route, &call.args), RECURD_INVALID, "v is in host memory");
        call.inputs[OP_V].data = staged;

        route_sync(&route);
        chunk_prepare(&call, &chunk, call.sequence, all_of(&chunk));
        assert_ok(route_advance(&route, &call));
        chunk_verify(&chunk, all_of(&chunk), call.sequence, 0);
        route_close(&route);
    }
    chunk_free(&chunk);
    recurd_model_release(model);
}

static void test_a_nan_that_is_not_scanned_for_poisons_its_sequence_alone(void **state)
{
    static const int32_t cu_seqlens[] = {0, 3, 6};
    struct session *session = *state;
    recurd_model *model = session_define(session->client, &wide, 2);
    struct chunk chunk = chunk_usual(&wide, RECURD_F32, 6, 6);
    chunk_floats(&chunk, OP_V)[0] = NAN;
    for (enum route_kind kind = ROUTE_HOST_BUFFER; kind < ROUTE_KIND_COUNT; kind++) {
        struct route route = route_open(kind, session->client, model, ROUTE_BYTES);
        recurd_sequence *sequences[] = {session_open_in(session, model, NULL),
                                        session_open_in(session, model, NULL)};
        struct chunk_call call;
        chunk_prepare(&call, &chunk, NULL, all_of(&chunk));
        call.args.sequences = sequences;
        call.args.sequence_count = COUNT(sequences);
        call.args.cu_seqlens = cu_seqlens;
        assert_fails(route_advance(&route, &call), RECURD_POISONED, "non-finite");
        chunk_verify(&chunk, (struct span){3, 3}, sequences[1], 0);
        assert_fails(chunk_advance(&chunk, sequences[0], (struct span){3, 3}), RECURD_POISONED,
                     "layer 0");
        assert_int_equal(session_info(session).leases, 0);
        route_close(&route);
    }
    chunk_free(&chunk);
    recurd_model_release(model);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_path_is_within_bounds),
        cmocka_unit_test(test_one_sequence_moves_between_the_paths),
        cmocka_unit_test(test_a_deterministic_model_gives_the_same_bits_in_any_batch),
        cmocka_unit_test(test_cuts_do_not_change_a_deterministic_models_bits),
        cmocka_unit_test(test_a_deterministic_model_refuses_what_would_change_its_bits),
        cmocka_unit_test(test_strided_tensors_and_a_models_parameters_work_off_the_inline_path),
        cmocka_unit_test(test_mistakes_are_named_and_change_nothing),
        cmocka_unit_test(test_a_nan_that_is_not_scanned_for_poisons_its_sequence_alone),
    };
    return cmocka_run_group_tests(tests, session_set_up, session_tear_down);
}
