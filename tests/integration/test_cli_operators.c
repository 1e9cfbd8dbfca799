/* `recurd-cli advance` on the forms of file that the gated delta rule alone does not have. */
#include "tests/integration/sample.h"
#include "tests/integration/tool.h"

#include <stdio.h>

enum {
    TOKENS = 6,
    DIM = 2
};

static float values[256];

static int set_up(void **state)
{
    for (size_t i = 0; i < COUNT(values); i++)
        values[i] = (float)(i * 37 % 23) / 23 - 0.6F;
    return tool_set_up(state);
}

/* A tensor whose elements are `values`, from `first` on. The shape ends in 0. */
static void add(struct sample *sample, const char *name, size_t first, const int64_t *shape)
{
    struct safetensors_entry *entry = &sample->entries[sample->count++];
    *entry =
        (struct safetensors_entry){name, "F32", .data = values + first, .bytes = sizeof(float)};
    for (; shape[entry->rank]; entry->rank++) {
        entry->shape[entry->rank] = shape[entry->rank];
        entry->bytes *= (size_t)shape[entry->rank];
    }
}

#define ADD(sample, name, first, ...) add(sample, name, first, (const int64_t[]){__VA_ARGS__, 0})
#define ADVANCE(output, ...) CLI("advance", "--input", "in", "--output", output, __VA_ARGS__)

static bool are_equal(const char *a, const char *b)
{
    char texts[2][4096];
    size_t lengths[2];
    for (int i = 0; i < 2; i++) {
        FILE *file = fopen(i ? b : a, "rb");
        assert_non_null(file);
        lengths[i] = fread(texts[i], 1, sizeof texts[i], file);
        fclose(file);
    }
    return lengths[0] == lengths[1] && memcmp(texts[0], texts[1], lengths[0]) == 0;
}

static void a_product_counts_its_steps_under_a_batch_axis(void **state)
{
    (void)state;
    struct sample sample = {.op = "gated_delta_product"};
    ADD(&sample, "q", 0, 2, TOKENS, 1, DIM);
    ADD(&sample, "k", 1, 2, 3 * TOKENS, 1, DIM);
    ADD(&sample, "v", 2, 2, 3 * TOKENS, 1, DIM);
    ADD(&sample, "beta", 3, 2, 3 * TOKENS, 1);
    sample_save(&sample, "in");
    tool_output(ADVANCE("counted", "--json"));
    tool_output(ADVANCE("told", "--num-householder", "3"));
    assert_true(are_equal("counted", "told"));
    tool_assert_failed(ADVANCE("wrong", "--num-householder", "2"), 1, "num_householder is 2");
}

static void a_convolution_carries_over_until_a_restart(void **state)
{
    (void)state;
    struct sample sample = {.op = "mamba2", .options = "{\"dt_softplus\": true}"};
    ADD(&sample, "dt", 0, TOKENS, 1);
    ADD(&sample, "A", 0, 1);
    ADD(&sample, "conv_weight", 5, 3 * DIM, 1, 4);
    ADD(&sample, "xBC", 9, TOKENS, 3 * DIM);
    sample_save(&sample, "packed");
    tool_assert_failed(CLI("advance", "--input", "packed", "--output", "out"), 1, "--model");

    struct sample apart = sample;
    apart.count--;
    ADD(&apart, "x", 1, TOKENS, 1, DIM);
    ADD(&apart, "B", 2, TOKENS, 1, DIM);
    ADD(&apart, "C", 3, TOKENS, 1, DIM);
    sample_save(&apart, "in");
    tool_output(ADVANCE("first", "--sequence", "s", "--state-type", "bf16", "--dt-max", "inf"));
    assert_contains(tool_output(CLI("ls")), "mamba2-1x1x2x2-conv4-bf16");
    tool_output(CLI("advance", "--input", "packed", "--output", "second", "--sequence", "s"));
    tool_output(ADVANCE("again", "--sequence", "s", "--restart"));
    assert_true(are_equal("first", "again"));
    assert_false(are_equal("first", "second"));
}

static void a_file_may_have_a_bonus_for_each_sequence(void **state)
{
    (void)state;
    struct sample sample = {.op = "rwkv6"};
    const char *const names[] = {"r", "k", "v", "w"};
    for (size_t i = 0; i < COUNT(names); i++)
        ADD(&sample, names[i], i, 2, TOKENS, 2, DIM);
    ADD(&sample, "u", 7, 2, 2, DIM);
    sample_save(&sample, "in");
    tool_output(ADVANCE("out", "--sequence", "a", "--sequence", "b"));
    sample.count--;
    ADD(&sample, "u", 7, 3, 2, DIM);
    sample_save(&sample, "in");
    tool_assert_failed(ADVANCE("out", "--json"), 1, "u has 3 sequences");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_product_counts_its_steps_under_a_batch_axis),
        cmocka_unit_test(a_convolution_carries_over_until_a_restart),
        cmocka_unit_test(a_file_may_have_a_bonus_for_each_sequence),
    };
    return cmocka_run_group_tests(tests, set_up, tool_tear_down);
}
