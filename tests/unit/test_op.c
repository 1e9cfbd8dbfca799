/* What follows from an operator's descriptor, apart from the refusals tested through the daemon. */
#include "protocol/op.h"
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

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_descriptor_keeps_the_rules_of_the_table),
        cmocka_unit_test(test_the_output_the_shape_and_the_scale_follow_from_the_tensors),
        cmocka_unit_test(test_a_flag_that_would_do_nothing_is_refused),
        cmocka_unit_test(test_only_parameters_can_be_held_and_only_sane_layers_defined),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
