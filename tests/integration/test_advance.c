/* What comes back through the daemon is what the float64 recurrence gives. */
#include "tests/support/peer.h"
#include "tests/support/session.h"

#include <math.h>
#include <stdlib.h>

static const struct op_shape usual = {OP_GATED_DELTA_RULE, 2, 4, 128, 128};
static const recurd_dtype dtypes[] = {RECURD_F32, RECURD_F16, RECURD_BF16};

/* Room for 32,768 tokens in one launch, and for the workspace of context parallelism. */
static int set_up(void **state)
{
    *state = session_start(OPTIONS("--device-memory", "1G"));
    return 0;
}

/* Sends the chunk in requests of these lengths, over and over, and checks the whole. */
static void verify_cut(struct session *session, struct chunk *chunk, const int32_t *lengths,
                       size_t count)
{
    const int32_t tokens = (int32_t)chunk->call.tokens;
    recurd_sequence *sequence = session_open(session, &chunk->call.shape, 1, NULL);
    memset(chunk->output, 0xff, tensor_bytes(&chunk->call.output));
    struct span span = {0, 0};
    for (size_t i = 0; span.first < tokens; i++, span.first += span.count) {
        const int32_t length = lengths[i % count];
        span.count = length < tokens - span.first ? length : tokens - span.first;
        assert_ok(chunk_advance(chunk, sequence, span));
        assert_int_equal(recurd_position(sequence, 0), span.first + span.count);
    }
    chunk_verify(chunk, (struct span){0, tokens}, sequence, 0);
}

static void verify_whole(struct session *session, struct chunk chunk)
{
    verify_cut(session, &chunk, &(int32_t){INT32_MAX}, 1);
    chunk_free(&chunk);
}

static void test_however_a_sequence_is_cut_it_stays_within_bounds(void **state)
{
    for (size_t i = 0; i < COUNT(dtypes); i++) {
        struct chunk chunk = chunk_usual(&usual, dtypes[i], 200, 1);
        verify_cut(*state, &chunk, (const int32_t[]){200}, 1);
        verify_cut(*state, &chunk, (const int32_t[]){100, 16, 84}, 3);
        verify_cut(*state, &chunk, (const int32_t[]){1}, 1);
        verify_cut(*state, &chunk, (const int32_t[]){0, 63, 1, 64, 0, 65}, 6);
        chunk_free(&chunk);
    }
}

static void test_random_cuts_of_a_long_memory_stay_within_bounds(void **state)
{
    const struct synth_recipe recipe = {.seed = 2, .gates = "nsuo"};
    struct chunk chunk = chunk_make(&usual, RECURD_BF16, 4000, &recipe, NULL);
    for (uint64_t seed = 0; seed < 3; seed++) {
        int32_t lengths[16];
        for (size_t i = 0; i < COUNT(lengths); i++)
            lengths[i] = (int32_t)(synth_bits(seed, i) % (i % 2 ? 20 : 1500));
        verify_cut(*state, &chunk, lengths, COUNT(lengths));
    }
    chunk_free(&chunk);
}

static void test_32768_tokens_keep_their_oldest_memories(void **state)
{
    const struct op_shape shape = {OP_GATED_DELTA_RULE, 1, 3, 128, 128};
    const struct synth_recipe recipe = {.seed = 3, .gates = "nns", .beta = 0.002F};
    const struct span all = {0, 32768};
    struct chunk chunk = chunk_make(&shape, RECURD_BF16, all.count, &recipe, NULL);
    recurd_sequence *sequence = session_open(*state, &shape, 1, NULL);
    struct chunk_call call;
    chunk_prepare(&call, &chunk, sequence, all);
    assert_ok(recurd_advance(&call.args));
    assert_int_equal(call.report.requests, 1);
    if (session_on_gpu(*state))
        assert_string_equal(call.report.kernel + strcspn(call.report.kernel, "+"), "+cp");
    else
        assert_string_equal(call.report.kernel, "cpu");
    chunk_verify(&chunk, all, sequence, 0);

    /* A warmup without the correction would fail: even half the sequence is far from enough. */
    struct accuracy of_outputs;
    struct accuracy of_state;
    float *final = session_state(sequence, &shape, 0);
    chunk_compare(&chunk, (struct span){16384, 16384}, final, &of_outputs, &of_state);
    assert_true(accuracy_error(&of_state) > 20 * accuracy_bounds(RECURD_BF16, false).state);
    free(final);
    chunk_free(&chunk);
}

static void test_a_forced_kernel_runs_or_is_refused(void **state)
{
    static const struct {
        const char *kernel;
        const char *split;
        const char *name;
        bool gpu;
    } cases[] = {
        {"cpu", "off", "cpu", false},
        {"recurrent", "off", "recurrent", true},
        {"portable", "off", "portable", true},
        {"portable", "on", "portable+cp", true},
    };
    const struct span all = {0, 2048};
    struct chunk chunk = chunk_usual(&usual, RECURD_BF16, all.count, 4);
    for (size_t i = 0; i < COUNT(cases); i++) {
        recurd_sequence *sequence = session_open(*state, &usual, 1, NULL);
        struct chunk_call call;
        chunk_prepare(&call, &chunk, sequence, all);
        call.args.kernel = cases[i].kernel;
        call.args.context_parallel = cases[i].split;
        if (cases[i].gpu == session_on_gpu(*state)) {
            assert_ok(recurd_advance(&call.args));
            assert_string_equal(call.report.kernel, cases[i].name);
        } else {
            assert_fails(recurd_advance(&call.args), RECURD_UNSUPPORTED, "layer 0");
            assert_ok(chunk_advance(&chunk, sequence, all));
        }
        chunk_verify(&chunk, all, sequence, 0);
    }
    chunk_free(&chunk);
}

static void test_odd_sizes_and_the_hard_inputs(void **state)
{
    const struct op_shape odd = {OP_GATED_DELTA_RULE, 1, 3, 60, 100};
    const struct op_shape tiny = {OP_GATED_DELTA_RULE, 1, 1, 3, 5};
    const struct op_shape wide = {OP_GATED_DELTA_RULE, 1, 2, 128, 256};
    const struct synth_recipe one_key = {.seed = 5, .gates = "n", .key_rank = 1, .beta = 0.99F};
    for (size_t i = 0; i < COUNT(dtypes); i++) {
        verify_whole(*state, chunk_usual(&odd, dtypes[i], 131, 5));
        verify_whole(*state, chunk_usual(&tiny, dtypes[i], 7, 5));
        struct chunk repeated = chunk_make(&usual, dtypes[i], 128, &one_key, NULL);
        repeated.hard = true;
        verify_whole(*state, repeated);
    }
    /* Small outputs, which would be flushed to zero if the scale went into fp16 operands. */
    verify_whole(*state, chunk_usual(&wide, RECURD_F16, 1024, 6));
}

static void test_parameters_come_from_the_call_or_else_the_model(void **state)
{
    struct session *session = *state;
    const struct op_options fused = {0.25F, true, true, true, true};
    const struct span all = {0, 70};
    struct chunk held =
        chunk_make(&usual, RECURD_F32, 70, &(struct synth_recipe){.seed = 7}, &fused);
    struct chunk sent =
        chunk_make(&usual, RECURD_F32, 70, &(struct synth_recipe){.seed = 8}, &fused);
    struct chunk_call call;
    chunk_prepare(&call, &held, NULL, all);
    const recurd_layer layer = RECURD_INIT(
        recurd_layer, .op = "gated_delta_rule", .key_heads = 2, .value_heads = 4, .key_dim = 128,
        .value_dim = 128, .parameters = &call.inputs[OP_A_LOG], .parameter_count = 2);
    recurd_model *model = NULL;
    recurd_sequence *other = NULL;
    assert_ok(recurd_define(session->client,
                            &RECURD_INIT(recurd_model_definition, .name = "learned",
                                         .layers = &layer, .layer_count = 1),
                            &model));
    assert_ok(recurd_open(model, "held", 0, &call.sequence));
    assert_ok(recurd_open(model, "sent", 0, &other));

    call.args.input_count = OP_A_LOG;
    assert_ok(recurd_advance(&call.args));
    chunk_verify(&held, all, call.sequence, 0);
    assert_ok(chunk_advance(&sent, other, all));
    chunk_verify(&sent, all, other, 0);

    recurd_sequence_release(call.sequence);
    call.sequence = session_open(session, &usual, 1, NULL);
    assert_fails(recurd_advance(&call.args), RECURD_INVALID, "use_gate_in_kernel needs A_log");
    recurd_sequence_release(other);
    recurd_model_release(model);
    chunk_free(&held);
    chunk_free(&sent);
}

static void test_the_sigmoid_of_beta_is_taken_in_fp32(void **state)
{
    const struct op_shape shape = {OP_GATED_DELTA_RULE, 1, 1, 1, 1};
    recurd_sequence *sequence = session_open(*state, &shape, 1, NULL);
    const uint16_t one = 0x3f80;
    const uint16_t half = 0x3f00;
    const recurd_tensor inputs[] = {
        {sizeof(recurd_tensor), "q", RECURD_BF16, 3, {1, 1, 1}, .data = &one},
        {sizeof(recurd_tensor), "k", RECURD_BF16, 3, {1, 1, 1}, .data = &one},
        {sizeof(recurd_tensor), "v", RECURD_BF16, 3, {1, 1, 1}, .data = &one},
        {sizeof(recurd_tensor), "beta", RECURD_BF16, 2, {1, 1}, .data = &half},
    };
    uint16_t output = 0;
    assert_ok(recurd_advance(&RECURD_INIT(
        recurd_advance_args, .sequences = &sequence, .sequence_count = 1, .inputs = inputs,
        .input_count = COUNT(inputs), .options = &(recurd_option){"use_beta_sigmoid_in_kernel", 1},
        .option_count = 1, .output = &output, .output_bytes = sizeof output)));
    float beta = 0; /* the state is beta k v' */
    assert_ok(recurd_get_state(sequence, 0, 0, &beta, 1));
    assert_true(fabs(beta - 0.62245935) < 1e-6);
}

static void test_a_batch_mixes_steps_prefills_padding_and_empty_rows(void **state)
{
    static const int32_t cu_seqlens[] = {0, 1, 301, 304, 304, 305, 369, 369, 385};
    static const bool padding[COUNT(cu_seqlens) - 1] = {[2] = true, [6] = true};
    recurd_sequence *sequences[COUNT(padding)];
    for (size_t i = 0; i < COUNT(padding); i++)
        sequences[i] = padding[i] ? NULL : session_open(*state, &usual, 2, NULL);
    struct chunk chunk = chunk_usual(&usual, RECURD_BF16, 385, 9);
    chunk_floats(&chunk, OP_G)[302 * 4] = NAN; /* in the padding */

    struct chunk_call call;
    chunk_prepare(&call, &chunk, NULL, (struct span){0, 385});
    call.args.layer = 1;
    call.args.sequences = sequences;
    call.args.sequence_count = COUNT(sequences);
    call.args.cu_seqlens = cu_seqlens;
    assert_ok(recurd_advance(&call.args));

    const size_t token_bytes = tensor_row_bytes(&chunk.call.output);
    for (size_t i = 0; i < COUNT(padding); i++) {
        const struct span span = {cu_seqlens[i], cu_seqlens[i + 1] - cu_seqlens[i]};
        for (size_t at = 0; padding[i] && at < (size_t)span.count * token_bytes; at++)
            assert_int_equal(chunk.output[(size_t)span.first * token_bytes + at], 0);
        if (!padding[i]) {
            chunk_verify(&chunk, span, sequences[i], 1);
            chunk_verify(&chunk, (struct span){0, 0}, sequences[i], 0);
        }
    }
    chunk_free(&chunk);
}

static void test_one_request_holds_several_advances_in_order(void **state)
{
    struct session *session = *state;
    const struct span spans[] = {{0, 100}, {100, 1}, {101, 3}, {0, 2}};
    struct chunk chunk = chunk_usual(&usual, RECURD_F32, 104, 10);
    recurd_model *model = session_define(session->client, &usual, 2);
    struct peer peer = peer_connect(session->daemon.url);
    struct peer_advance advances[COUNT(spans)];
    struct advance_entry entries[COUNT(spans)];
    for (size_t i = 0; i < COUNT(spans); i++) {
        peer_prepare(&advances[i], &peer, model, "several", &chunk, spans[i]);
        advances[i].claim.changes.value = (int64_t)i % 3;
        advances[i].claim.position = (struct wire_optional){true, spans[i].first};
        entries[i] = advances[i].entry;
        entries[i].layer = i == 3;
    }
    assert_int_equal(peer_ask_advance(&peer, entries, COUNT(entries)), RECURD_OK);

    const struct advance_reply *reply = peer.body;
    for (size_t i = 0; i < COUNT(spans); i++) {
        const struct tensor *output = (const struct tensor *)reply->outputs.items + i;
        const struct advance_result *result =
            (const struct advance_result *)reply->results.items + i;
        assert_int_equal(((const struct standing *)result->sequences.items)->position,
                         spans[i].first + spans[i].count);
        memcpy(chunk.output + (size_t)spans[i].first * tensor_row_bytes(output), output->data,
               tensor_bytes(output));
    }
    recurd_sequence *sequence = session_open(session, &usual, 2, "several");
    chunk_verify(&chunk, (struct span){0, 104}, sequence, 0);
    chunk_verify(&chunk, spans[3], sequence, 1);
    peer_close(&peer);
    recurd_model_release(model);
    chunk_free(&chunk);
}

static void test_an_overflow_poisons_its_sequence_alone(void **state)
{
    const struct op_shape *shape = &session_small_shape;
    const struct span first = {0, 200};
    const struct span second = {200, 200};
    struct chunk chunk = chunk_usual(shape, RECURD_F32, 400, 11);
    for (size_t i = 0; i < (size_t)first.count * (size_t)shape->key_dim; i++)
        chunk_floats(&chunk, OP_K)[i] *= 100;
    recurd_sequence *sequences[] = {session_open(*state, shape, 2, "runaway"),
                                    session_open(*state, shape, 2, "neighbour")};
    recurd_status statuses[2];
    struct chunk_call call;
    chunk_prepare(&call, &chunk, NULL, (struct span){0, 400});
    call.args.layer = 1;
    call.args.sequences = sequences;
    call.args.sequence_count = 2;
    call.args.cu_seqlens = (const int32_t[]){0, 200, 400};
    call.args.statuses = statuses;
    assert_fails(recurd_advance(&call.args), RECURD_POISONED,
                 "layer 1 of sequence \"runaway\", at position 200");
    assert_int_equal(statuses[0], RECURD_POISONED);
    assert_int_equal(statuses[1], RECURD_OK);
    chunk_verify(&chunk, second, sequences[1], 1);

    float zeros[2 * 32 * 16] = {0};
    assert_fails(recurd_get_state(sequences[0], 1, 0, zeros, COUNT(zeros)), RECURD_POISONED,
                 "runaway");
    assert_fails(chunk_advance(&chunk, sequences[0], second), RECURD_POISONED, "layer 1");

    const recurd_tensor cure = {sizeof cure, NULL, RECURD_F32, 3, {2, 32, 16}, .data = zeros};
    assert_ok(recurd_set_state(sequences[0], 1, 0, &cure, 0));
    chunk_prepare(&call, &chunk, sequences[0], second);
    call.args.layer = 1;
    assert_ok(recurd_advance(&call.args));
    chunk_verify(&chunk, second, sequences[0], 1);
    chunk_free(&chunk);
}

static void test_an_output_past_fp16_is_an_error_but_no_poison(void **state)
{
    struct chunk chunk = chunk_usual(&session_small_shape, RECURD_F16, 8, 12);
    recurd_sequence *sequence = session_open(*state, &session_small_shape, 1, NULL);
    const float scale = chunk.call.options.scale;
    chunk.call.options.scale = 1e9F;
    assert_fails(chunk_advance(&chunk, sequence, (struct span){0, 4}), RECURD_NON_FINITE,
                 "an output overflowed");
    chunk.call.options.scale = scale;
    assert_ok(chunk_advance(&chunk, sequence, (struct span){4, 4}));
    assert_int_equal(session_position(sequence, 0), 8);
    chunk_free(&chunk);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_however_a_sequence_is_cut_it_stays_within_bounds),
        cmocka_unit_test(test_random_cuts_of_a_long_memory_stay_within_bounds),
        cmocka_unit_test(test_32768_tokens_keep_their_oldest_memories),
        cmocka_unit_test(test_a_forced_kernel_runs_or_is_refused),
        cmocka_unit_test(test_odd_sizes_and_the_hard_inputs),
        cmocka_unit_test(test_parameters_come_from_the_call_or_else_the_model),
        cmocka_unit_test(test_the_sigmoid_of_beta_is_taken_in_fp32),
        cmocka_unit_test(test_a_batch_mixes_steps_prefills_padding_and_empty_rows),
        cmocka_unit_test(test_one_request_holds_several_advances_in_order),
        cmocka_unit_test(test_an_overflow_poisons_its_sequence_alone),
        cmocka_unit_test(test_an_output_past_fp16_is_an_error_but_no_poison),
    };
    return cmocka_run_group_tests(tests, set_up, session_tear_down);
}
