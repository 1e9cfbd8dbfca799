/* What follows from an operator's descriptor, apart from the refusals tested through the daemon. */
#include "protocol/ops/op.h"
#include "tests/support/testing.h"

static const struct op_shape shape = {OP_GATED_DELTA_RULE, 2, 6, 16, 24};
static const float data[1];

static struct op_call call_with_required_tensors(void)
{
    const struct op_descriptor *op = op_describe(shape.kind);
    struct op_call call;
    struct error error;
    op_call_init(&call, &shape);
    for (size_t i = 0; i < op->tensor_count; i++) {
        struct tensor tensor = op_expect(&op->tensors[i], &shape, 5);
        tensor.data = data;
        if (op->tensors[i].required)
            assert_int_equal(op_call_set_tensor(&call, op->tensors[i].name, &tensor, &error),
                             RECURD_OK);
    }
    return call;
}

static void test_every_descriptor_keeps_the_rules_of_the_table(void **state)
{
    (void)state;
    for (enum op_kind kind = 0; kind < OP_KIND_COUNT; kind++) {
        const struct op_descriptor *op = op_describe(kind);
        assert_true(op->tensors[0].required && op->tensors[0].main_type);
        assert_false(op_is_parameter(&op->tensors[0]) || op_is_parameter(&op->output));
        assert_true(op->option_count <= OP_MAX_OPTIONS);
        unsigned inputs = 0;
        for (size_t i = 0; i < op->tensor_count; i++) {
            assert_false(inputs & 1U << op->tensors[i].input);
            inputs |= 1U << op->tensors[i].input;
        }
        for (size_t i = 0; i < op->option_count; i++) {
            const struct op_option_spec *needed = NULL;
            struct error error;
            assert_false(op->options[i].needs_inputs & ~inputs);
            if (op->options[i].needs_option)
                assert_int_equal(op_find_option(kind, op->options[i].needs_option, &needed, &error),
                                 RECURD_OK);
        }
    }
}

static void test_the_output_the_shape_and_the_scale_follow_from_the_tensors(void **state)
{
    (void)state;
    struct op_call call = call_with_required_tensors();
    struct op_shape inferred;
    struct error error;
    assert_int_equal(op_call_check(&call, 0, &error), RECURD_OK);
    assert_string_equal(tensor_shape_text(&call.output).text, "[5, 6, 24]");
    assert_int_equal(op_call_token_bytes(&call), (2 * 2 * 16 + 6 * 24) * sizeof(float));
    assert_true(call.options.scale == 0.25F);
    assert_int_equal(op_call_infer_shape(&call, &inferred, &error), RECURD_OK);
    assert_true(op_same_shape(&inferred, &shape));

    call.inputs[OP_Q] = (struct tensor){RECURD_F32, 4, {1, 5, 2, 16}, data};
    assert_int_equal(op_call_check(&call, 0, &error), RECURD_INVALID);
    assert_contains(error.message, "there is no batch axis");
}

static void test_a_flag_that_would_do_nothing_is_refused(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"use_gate_in_kernel", "needs g"},
        {"use_beta_sigmoid_in_kernel", "needs beta"},
        {"allow_neg_eigval", "needs use_beta_sigmoid_in_kernel"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        struct op_call call = call_with_required_tensors();
        struct error error;
        assert_int_equal(op_call_set_option(&call, cases[i][0], 2, &error), RECURD_INVALID);
        assert_int_equal(op_call_set_option(&call, cases[i][0], 1, &error), RECURD_OK);
        assert_int_equal(op_call_check(&call, 0, &error), RECURD_INVALID);
        assert_contains(error.message, cases[i][1]);
    }
}

static void test_only_parameters_can_be_held_and_only_sane_layers_defined(void **state)
{
    (void)state;
    struct op_call call = call_with_required_tensors();
    struct error error;
    assert_int_equal(op_call_check_parameters(&call, &error), RECURD_INVALID);
    assert_contains(error.message, "q is not a parameter");
    assert_int_equal(op_check_shape(&(struct op_shape){shape.kind, 4, 6, 8, 8}, &error),
                     RECURD_INVALID);
    assert_contains(error.message, "a multiple of key_heads");
    assert_int_equal(op_check_shape(&(struct op_shape){shape.kind, 1, 1, 257, 8}, &error),
                     RECURD_INVALID);
    assert_contains(error.message, "key_dim is 257");
}

/* A call of five tokens with the operator's required tensors, and then `name` in the given form. */
static recurd_status check_with(struct op_shape layer, const char *name, struct tensor tensor,
                                struct op_call *call, struct error *error)
{
    const struct op_descriptor *op = op_describe(layer.kind);
    layer.conv_channels = layer.conv_width ? op_channels(&layer) : 0;
    op_call_init(call, &layer);
    for (const struct op_tensor_spec *spec = op->tensors; spec < op->tensors + op->tensor_count;
         spec++) {
        const bool named = strcmp(spec->name, name) == 0;
        struct tensor given = named ? tensor : op_expect(spec, &layer, 5);
        given.data = data;
        if (named || spec->required)
            assert_int_equal(op_call_set_tensor(call, spec->name, &given, error), RECURD_OK);
    }
    return op_call_check(call, 0, error);
}

static void test_natural_forms_are_settled_and_others_named(void **state)
{
    (void)state;
    static const struct {
        struct op_shape extras;
        const char *name;
        struct tensor tensor;
        const char *outcome; /* the settled shape, or part of the refusal */
    } cases[] = {
        {{OP_KDA}, "dt_bias", {RECURD_F32, 1, {32}}, "[4, 8]"},
        {{OP_KDA}, "A_log", {RECURD_F32, 4, {1, 1, 4, 1}}, "[4]"},
        {{OP_KDA}, "dt_bias", {RECURD_F32, 2, {8, 4}}, "dt_bias has 8 value heads"},
        {{OP_KDA}, "g", {RECURD_F32, 2, {5, 4}}, "must have 3 axes"},
        {{OP_RWKV6}, "u", {RECURD_F32, 3, {1, 4, 8}}, "[4, 8]"},
        {{OP_RWKV6}, "u", {RECURD_F32, 3, {7, 4, 8}}, "[7, 4, 8]"},
        {{OP_MAMBA2}, "D", {RECURD_F32, 1, {12}}, "[4, 3]"},
        {{OP_MAMBA2}, "z", {RECURD_F16, 3, {5, 4, 3}}, "must have the type of x"},
        {{OP_RWKV7}, "ka", {RECURD_F32, 1, {16}}, "ka needs kk"},
        {{OP_RWKV7}, "kk", {RECURD_F32, 3, {5, 2, 8}}, "kk takes the place of b"},
        {{OP_GLA}, "mixed_qkv", {RECURD_F32, 2, {5, 44}}, "mixed_qkv takes the place of q"},
        {{OP_GLA}, "conv_bias", {RECURD_F32, 1, {44}}, "the layer's conv_width is 0"},
        {{OP_GLA, .conv_width = 4}, "conv_bias", {RECURD_F32, 1, {44}}, "needs conv_weight"},
        {{OP_GLA, .conv_width = 4}, "conv_weight", {RECURD_F16, 3, {44, 1, 4}}, "[44, 4]"},
        {{OP_GLA, .conv_width = 4}, "conv_weight", {RECURD_F32, 2, {4, 44}}, "has 4 channels"},
        {{OP_GLA, .spare_bytes = 8}, "spare", {RECURD_BF16, 2, {5, 4}}, "[5, 4]"},
        {{OP_GLA, .spare_bytes = 8}, "spare", {RECURD_F32, 2, {5, 4}}, "but the layer has 2"},
        {{OP_GATED_DELTA_PRODUCT, .householders = 2},
         "beta",
         {RECURD_F32, 2, {10, 4}},
         "[5, 2, 4]"},
        {{OP_GATED_DELTA_PRODUCT, .householders = 2},
         "k",
         {RECURD_F32, 3, {5, 2, 8}},
         "must have 10"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        struct op_shape layer = cases[i].extras;
        layer.key_heads = 2;
        layer.value_heads = 4;
        layer.key_dim = 8;
        layer.value_dim = 3;
        struct op_call call;
        struct error error;
        const struct op_tensor_spec *spec = NULL;
        op_find_tensor(layer.kind, cases[i].name, &spec, &error);
        const bool refused = check_with(layer, cases[i].name, cases[i].tensor, &call, &error);
        assert_int_equal(refused, cases[i].outcome[0] != '[');
        assert_contains(refused ? error.message : tensor_shape_text(&call.inputs[spec->input]).text,
                        cases[i].outcome);
    }
}

static void test_a_block_has_its_parts_in_order_and_aligned(void **state)
{
    (void)state;
    const struct op_layout layout = op_layout(&(struct op_shape){
        OP_GLA, 1, 1, 3, 5, .conv_width = 3, .conv_channels = 11, .spare_bytes = 4, RECURD_BF16});
    const struct op_layout want = {{0, 30}, {32, 88}, {128, 4}, {144, 4}, 160};
    assert_memory_equal(&layout, &want, sizeof want);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_descriptor_keeps_the_rules_of_the_table),
        cmocka_unit_test(test_the_output_the_shape_and_the_scale_follow_from_the_tensors),
        cmocka_unit_test(test_a_flag_that_would_do_nothing_is_refused),
        cmocka_unit_test(test_natural_forms_are_settled_and_others_named),
        cmocka_unit_test(test_a_block_has_its_parts_in_order_and_aligned),
        cmocka_unit_test(test_only_parameters_can_be_held_and_only_sane_layers_defined),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
