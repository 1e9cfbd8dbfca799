/* `recurd-bench cache` on a small model: that it measures, not how fast. */
#include "tests/integration/tool.h"

#include <glob.h>

#define BENCH(...)                                                                                 \
    tool_run(false, (const char *const[]){"recurd-bench", "cache", __VA_ARGS__, NULL})

static void every_figure_has_its_ceiling_and_nothing_is_left(void **state)
{
    (void)state;
    const json_t *report =
        tool_json(BENCH("--device", "cpu", "--layers", "2", "--heads", "2", "--repeats", "2",
                        "--seconds", "1", "--stored", "5,20", "--json"));
    const json_t *findings = json_object_get(report, "findings");
    assert_int_equal(json_integer_value(json_object_get(report, "state_bytes")), 256 << 10);
    assert_int_equal(json_array_size(findings), 10);
    for (size_t i = 0; i < json_array_size(findings); i++) {
        const json_t *finding = json_array_get(findings, i);
        assert_true(json_number_value(json_object_get(finding, "measured")) > 0);
        assert_true(json_number_value(json_object_get(finding, "reference")) > 0);
    }
    glob_t left;
    assert_int_equal(glob("recurd-bench-*", 0, NULL, &left), GLOB_NOMATCH);
}

static void mistakes_are_explained(void **state)
{
    (void)state;
    tool_assert_failed(BENCH("--only", "speed"), 2, "the choices are restore");
    tool_assert_failed(BENCH("--stored", "20,5"), 2, "stored");
    tool_assert_failed(BENCH("--dir", "absent"), 1, "cannot make a folder in absent");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_figure_has_its_ceiling_and_nothing_is_left),
        cmocka_unit_test(mistakes_are_explained),
    };
    return cmocka_run_group_tests(tests, tool_set_up, tool_tear_down);
}
