/* The flag parser that the three programs share. */
#include "settings/command_line.h"
#include "tests/support/testing.h"

#include <stdlib.h>

struct sample {
    int32_t small;
    int32_t colour;
    int64_t wait_ms;
    double idle_s;
    double share;
    const char *name;
    bool loud;
    bool help;
};

#define FIELD(name) FLAG_FIELD(struct sample, name)

static const struct flag flags[] = {
    {"small", "N", FLAG_COUNT, FIELD(small), "7", 1, 5000, "a count", "Numbers"},
    {"wait-for", "TIME", FLAG_MILLISECONDS, FIELD(wait_ms), "2s", 0, 90e3},
    {"idle", "TIME", FLAG_SECONDS, FIELD(idle_s), NULL, 1e-6, 60},
    {"share", "F", FLAG_NUMBER, FIELD(share), NULL, 0, 1, .unit = "x"},
    {"colour", "red|green", FLAG_CHOICE, FIELD(colour), "green"},
    {"name", "TEXT", FLAG_TEXT, FIELD(name), .help = "first line\nsecond line"},
    {"loud", NULL, FLAG_SWITCH, FIELD(loud), "yes"},
    {"help", NULL, FLAG_ACTION, FIELD(help)},
    {0},
};

static struct error error;

/* Parses the words of `line`, which stay valid until the next call. */
static recurd_status parse(const char *line, struct sample *sample)
{
    static char text[256];
    char *words[16] = {0};
    char *rest = strncpy(text, line, sizeof text - 1);
    for (size_t i = 0; rest && *rest; i++)
        words[i] = strsep(&rest, " ");
    *sample = (struct sample){0};
    return command_line_parse((struct flag_group[]){{flags, sample}, {0}}, words, &error);
}

static void test_each_kind_fills_its_field(void **state)
{
    (void)state;
    struct sample sample;
    assert_int_equal(parse("", &sample), RECURD_OK);
    assert_true(sample.small == 7 && sample.wait_ms == 2000 && sample.colour == 1 && sample.loud);
    assert_int_equal(
        parse("--colour RED --small=1,024 --Wait_For 1m5s --idle 500us --share 75% --name=--x -h",
              &sample),
        RECURD_OK);
    assert_true(sample.small == 1024 && sample.wait_ms == 65000 && sample.colour == 0);
    assert_true(sample.idle_s == 0.0005 && sample.share == 0.75 && sample.help);
    assert_string_equal(sample.name, "--x");
}

static void test_a_short_time_does_not_become_never(void **state)
{
    (void)state;
    struct sample sample;
    assert_int_equal(parse("--wait-for 100us", &sample), RECURD_OK);
    assert_int_equal(sample.wait_ms, 1);
}

static void test_a_switch_is_turned_off_in_any_of_its_spellings(void **state)
{
    (void)state;
    static const char *const lines[] = {"--no-loud", "--loud=False", "--loud off", "--loud=0 --"};
    for (size_t i = 0; i < COUNT(lines); i++) {
        struct sample sample;
        assert_int_equal(parse(lines[i], &sample), RECURD_OK);
        assert_false(sample.loud);
    }
}

static void test_a_mistake_is_named(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"--color red", "no option \"--color\"; did you mean --colour?"},
        {"--no-name", "no option \"--no-name\""},
        {"--no-help", "no option \"--no-help\""},
        {"--colour blue", "--colour: \"blue\" is not one of red|green"},
        {"--small 99999999999999999999", "is not between 1 and 5000"},
        {"--wait-for 2m", "2m is not between 0 and 1.5m"},
        {"--wait-for 0m30", "not a time"},
        {"--share nan", "not a number"},
        {"--loud=maybe", "not yes or no"},
        {"--name --loud", "--name needs a value"},
        {"--name=", "--name: its value is empty"},
        {"-- --loud", "\"--loud\" belongs to no option"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        struct sample sample;
        assert_int_equal(parse(cases[i][0], &sample), RECURD_INVALID);
        assert_contains(error.message, cases[i][1]);
    }
}

static void test_the_help_follows_from_the_table(void **state)
{
    (void)state;
    char *text = NULL;
    size_t size = 0;
    FILE *out = open_memstream(&text, &size);
    command_line_print_help((struct flag_group[]){{flags}, {0}}, out);
    fclose(out);
    assert_contains(text, "\nNumbers:\n  --small N                 a count (default 7)\n");
    assert_contains(text, "first line\n                            second line\n");
    free(text);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_each_kind_fills_its_field),
        cmocka_unit_test(test_a_short_time_does_not_become_never),
        cmocka_unit_test(test_a_switch_is_turned_off_in_any_of_its_spellings),
        cmocka_unit_test(test_a_mistake_is_named),
        cmocka_unit_test(test_the_help_follows_from_the_table),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
