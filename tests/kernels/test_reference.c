/* The yardstick itself: the reference on examples worked out on paper, the inputs, the measures. */
#include "kernels/reference/accuracy.h"
#include "kernels/reference/lengths.h"
#include "kernels/reference/reference.h"
#include "kernels/reference/synth.h"
#include "tests/support/testing.h"

#include <math.h>
#include <string.h>

#define assert_near(got, want, margin) assert_true(fabs((double)(got) - (want)) <= (margin))

static struct advance_tensor fp32(const float *data, int64_t token_stride)
{
    return (struct advance_tensor){data, RECURD_F32, token_stride};
}

static void two_tokens_decay_correct_and_read_in_that_order(void **unused)
{
    (void)unused;
    const float half = logf(0.5F);
    const struct advance advance = {
        .shape = {OP_GATED_DELTA_RULE, 1, 1, 2, 1},
        .options.scale = 10,
        .inputs = {fp32((float[]){1, 1, 0, 1}, 2), fp32((float[]){1, 0, 0.5F, 0.5F}, 2),
                   fp32((float[]){3, 4}, 1), fp32((float[]){half, 0}, 1),
                   fp32((float[]){0.5F, 2}, 1)},
        .cu_seqlens = (int32_t[]){0, 2},
        .sequences = 1};
    double state[] = {2, 8};
    double outputs[2];
    reference_advance(
        &advance, &(struct reference_result){.head_count = 1, .states = state, .outputs = outputs});

    /* (2, 8) decays to (1, 4), gains (1, 0) 0.5 (3 - 1), and then (0.5, 0.5) 2 (4 - 3). */
    assert_near(outputs[0], 60, 1e-6);
    assert_near(outputs[1], 50, 1e-6);
    assert_near(state[0], 3, 1e-6);
    assert_near(state[1], 5, 1e-6);
}

static void fused_steps_and_grouped_heads_follow_their_formulas(void **unused)
{
    (void)unused;
    const struct advance advance = {
        .shape = {OP_GATED_DELTA_RULE, 2, 4, 1, 1},
        .options = {1, .qk_l2norm = true, .gate_in_kernel = true, .beta_sigmoid = true,
                    .allow_neg_eigval = true},
        .inputs = {fp32((float[]){9, 0.001F}, 2), fp32((float[]){9, -7}, 2),
                   fp32((float[]){0, 0, 5, 0}, 4), fp32((float[]){0, 0, 3, 0}, 4),
                   fp32((float[]){0, 0, logf(3), 0}, 4), fp32((float[]){0, 0, logf(2), 0}, 0),
                   fp32((float[]){0, 0, -3, 0}, 0)},
        .cu_seqlens = (int32_t[]){0, 1},
        .sequences = 1};
    double state = 4;
    double output = 0;
    reference_advance(&advance,
                      &(struct reference_result){(int32_t[]){2}, 1, &state, &output, NULL});

    /* Value head 2 has key head 1: q = 1/sqrt(2), k = -1, e^g = 1/4 and beta = 3/2. */
    assert_near(state, 1 - 1.5 * (5 + 1), 1e-5);
    assert_near(output, -8 / sqrt(2), 1e-5);
}

/* One token, one head, and a state of one column. Returns the output. */
static double take_one(struct advance advance, double *state, float *window)
{
    double output = 0;
    advance.cu_seqlens = (int32_t[]){0, 1};
    advance.sequences = 1;
    advance.options.scale = 1;
    advance.options.householders = 1;
    reference_advance(&advance,
                      &(struct reference_result){
                          .head_count = 1, .states = state, .outputs = &output, .windows = window});
    return output;
}

#define ROW(...) fp32((float[]){__VA_ARGS__}, 0)

static void a_bounded_gate_and_a_key_update_follow_their_formulas(void **unused)
{
    (void)unused;
    /* sigmoid(2 (0.5 ln 3)) = 3/4 and sigmoid(0) = 1/2, so the rows decay by 1/8 and 1/4. */
    double state[] = {8, 8};
    take_one(
        (struct advance){
            {OP_KDA, 1, 1, 2, 1},
            {.gate_in_kernel = true, .lower_bound = -logf(16)},
            {ROW(0, 0), ROW(0, 0), ROW(0),
             ROW(0, 1), [OP_A_LOG] = ROW(logf(2)), [OP_DT_BIAS] = ROW(logf(3) / 2, -1)}},
        state, NULL);
    assert_near(state[0], 1, 1e-6);
    assert_near(state[1], 2, 1e-6);

    /* The old 8 decays to 4, and loses a quarter of itself; k is 2 (1 - 0.75 * 2). */
    double single = 8;
    const double output = take_one(
        (struct advance){
            {OP_RWKV7, 1, 1, 1, 1},
            .inputs = {ROW(10), ROW(2), ROW(3),
                       ROW(logf(0.5F)), [OP_A] = ROW(0.25F), [OP_KK] = ROW(1), [OP_KA] = ROW(2)}},
        &single, NULL);
    assert_near(single, 4 - 2 - 3, 1e-6);
    assert_near(output, -10, 1e-5);
}

static void the_convolution_ends_on_the_current_token(void **unused)
{
    (void)unused;
    /* The sums are so large that SiLU leaves them as they are: q = 141, k = 262 and v = 383. */
    float window[] = {1, 2, 3, 4, 5, 6};
    double state = 0;
    const double output = take_one(
        (struct advance){
            {OP_SIMPLE_GLA, 1, 1, 1, 1, .conv_width = 3, .conv_channels = 3},
            .inputs = {ROW(1), ROW(2),
                       ROW(3), [OP_CONV_WEIGHT] = ROW(100, 10, 1, 100, 10, 1, 100, 10, 1),
                       [OP_CONV_BIAS] = ROW(0, 10, 20)}},
        &state, window);
    const float slid[] = {4, 5, 6, 1, 2, 3};
    assert_near(state, 262 * 383, 1e-6);
    assert_near(output, 141.0 * 262 * 383, 1e-3);
    assert_memory_equal(window, slid, sizeof slid);
}

enum {
    TOKENS = 4096,
    DIM = 16
};

static const struct synth usual = {.shape = {OP_GATED_DELTA_RULE, 1, 2, DIM, DIM},
                                   .recipe = {.seed = 5, .gates = "un"}};

static void values_are_normal_and_follow_the_seed(void **unused)
{
    (void)unused;
    static float v[TOKENS * 2 * DIM];
    synth_input(&usual, OP_V, RECURD_F32, v, TOKENS, 2 * DIM);
    double moments[5] = {0};
    for (int i = 0; i < TOKENS * 2 * DIM; i++)
        for (int power = 1; power < 5; power++)
            moments[power] += pow(v[i], power) / (TOKENS * 2 * DIM);
    assert_near(moments[1], 0, 0.01);
    assert_near(moments[2], 1, 0.02);
    assert_near(moments[3], 0, 0.05);
    assert_near(moments[4], 3, 0.1);

    float again[2 * DIM];
    struct synth synth = usual;
    synth_input(&synth, OP_V, RECURD_F32, again, 1, 2 * DIM);
    assert_memory_equal(again, v, sizeof again);
    synth.recipe.seed++;
    synth_input(&synth, OP_V, RECURD_F32, again, 1, 2 * DIM);
    assert_memory_not_equal(again, v, sizeof again);
}

static void keys_have_unit_length_and_rank_one_repeats_them(void **unused)
{
    (void)unused;
    float k[2][DIM];
    struct synth synth = usual;
    synth_input(&synth, OP_K, RECURD_F32, k, 2, DIM);
    double squares = 0;
    for (int i = 0; i < DIM; i++)
        squares += k[1][i] * k[1][i];
    assert_near(squares, 1, 1e-6);
    assert_memory_not_equal(k[0], k[1], sizeof k[0]);

    synth.recipe.key_rank = 1;
    synth_input(&synth, OP_K, RECURD_F32, k, 2, DIM);
    assert_memory_equal(k[0], k[1], sizeof k[0]);
}

static void each_head_has_its_own_kind_of_gate(void **unused)
{
    (void)unused;
    static float g[TOKENS][2];
    synth_input(&usual, OP_G, RECURD_F32, g, TOKENS, 2);
    double mean = 0;
    for (int token = 0; token < TOKENS; token++) {
        assert_true(g[token][0] < 0 && g[token][1] == 0);
        mean += g[token][0] / TOKENS;
    }
    assert_near(mean, -0.806 / 16, 0.002); /* the mean of logsigmoid(normal) is -0.806 */
}

static struct accuracy measure(float last)
{
    float got[1000];
    double want[1000];
    for (int i = 0; i < 1000; i++)
        want[i] = got[i] = 2;
    got[999] = last;
    struct accuracy accuracy = {0};
    accuracy_add(&accuracy, RECURD_F32, got, want, 1000);
    return accuracy;
}

static void an_error_fails_by_its_mean_by_its_peak_or_by_being_nan(void **unused)
{
    (void)unused;
    const struct accuracy small = measure(2.03125F);
    assert_near(accuracy_error(&small), 0.03125 / 2 / sqrt(1000), 1e-12);
    assert_true(accuracy_within(&small, 0.001));
    assert_false(accuracy_within(&small, 0.0004));

    const struct accuracy peaked = measure(2.0625F);
    const struct accuracy not_a_number = measure(NAN);
    assert_false(accuracy_within(&peaked, 1));
    assert_false(accuracy_within(&not_a_number, 1));
}

static void lengths_add_and_multiply(void **unused)
{
    (void)unused;
    struct lengths lengths;
    struct error error;
    assert_int_equal(lengths_parse("5 + 2x3+0", &lengths, &error), RECURD_OK);
    const int32_t want[] = {0, 5, 8, 11, 11};
    assert_int_equal(lengths.sequences, 4);
    assert_memory_equal(lengths.cu_seqlens, want, sizeof want);
    assert_int_equal(lengths.shortest, 0);
    assert_int_equal(lengths.longest, 5);
    lengths_free(&lengths);

    static const char *const bad[] = {"",    "-1",      "1+",           "1,2",
                                      "0x4", "70000x1", "2x2000000000", "99999999999999999999"};
    for (size_t i = 0; i < COUNT(bad); i++) {
        assert_int_equal(lengths_parse(bad[i], &lengths, &error), RECURD_INVALID);
        assert_contains(error.message, bad[i]);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(two_tokens_decay_correct_and_read_in_that_order),
        cmocka_unit_test(fused_steps_and_grouped_heads_follow_their_formulas),
        cmocka_unit_test(a_bounded_gate_and_a_key_update_follow_their_formulas),
        cmocka_unit_test(the_convolution_ends_on_the_current_token),
        cmocka_unit_test(values_are_normal_and_follow_the_seed),
        cmocka_unit_test(keys_have_unit_length_and_rank_one_repeats_them),
        cmocka_unit_test(each_head_has_its_own_kind_of_gate),
        cmocka_unit_test(an_error_fails_by_its_mean_by_its_peak_or_by_being_nan),
        cmocka_unit_test(lengths_add_and_multiply),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
