/* The daemon's options, and sizes and addresses as people type them. */
#include "protocol/address.h"
#include "protocol/size.h"
#include "server/options.h"
#include "tests/support/testing.h"

static void test_sizes_as_people_type_them(void **state)
{
    (void)state;
    static const struct {
        const char *text;
        size_t bytes;
    } good[] = {
        {"4096", 4096},      {"8G", 8UL << 30},  {"8 gb", 8UL << 30},
        {"8GiB", 8UL << 30}, {"8Gi", 8UL << 30}, {" 1.5 MiB\r\n", 3 << 19},
        {".5k", 512},        {"12 bytes", 12},   {"2T", 2UL << 40},
        {"80%", 800},        {"12.5 %", 125},
    };
    static const char *const bad[] = {"",     "G",   "-1G",   "8X",   "8 G B",
                                      "1,5G", "1e3", "1.2.3", "101%", "9999P"};
    struct error error;
    size_t bytes = 0;
    for (size_t i = 0; i < COUNT(good); i++) {
        assert_int_equal(size_parse(good[i].text, 1000, &bytes, &error), RECURD_OK);
        assert_int_equal(bytes, good[i].bytes);
    }
    for (size_t i = 0; i < COUNT(bad); i++) {
        assert_int_equal(size_parse(bad[i], 1000, &bytes, &error), RECURD_INVALID);
        assert_contains(error.message, bad[i]);
    }
    assert_int_equal(size_parse("80%", 0, &bytes, &error), RECURD_INVALID);
    assert_string_equal(size_text(1023).text, "1023 B");
    assert_string_equal(size_text(3UL << 29).text, "1.5 GiB");
}

static void test_addresses_with_and_without_a_scheme(void **state)
{
    (void)state;
    static const char *const good[][2] = {
        {"ipc:///run/r.sock", "ipc:///run/r.sock"},
        {"r.sock", "ipc://r.sock"},
        {"./a:1", "ipc://./a:1"},
        {"localhost:7411", "tcp://localhost:7411"},
        {"TCP://[::1]:7411/", "tcp://[::1]:7411"},
    };
    char too_long[200] = {0};
    memset(too_long, 'x', sizeof too_long - 1);
    const char *const bad[][2] = {
        {"", "empty"},
        {"http://localhost:80", "neither"},
        {"tcp://localhost", "HOST:PORT"},
        {"localhost:70000", "65535"},
        {too_long, "the system allows 107"},
    };
    struct address address;
    struct error error;
    for (size_t i = 0; i < COUNT(good); i++) {
        assert_int_equal(address_parse(good[i][0], &address, &error), RECURD_OK);
        assert_string_equal(address.url, good[i][1]);
    }
    for (size_t i = 0; i < COUNT(bad); i++) {
        assert_int_equal(address_parse(bad[i][0], &address, &error), RECURD_INVALID);
        assert_contains(error.message, bad[i][1]);
    }
}

static void test_options_have_defaults_and_take_both_spellings(void **state)
{
    (void)state;
    static const char *const arguments[] = {"--device=cuda:1",       "--max-message-size", "2 mb",
                                            "--reply-timeout=1.5 S", "--stop-timeout",     "2m"};
    struct options options;
    struct error error;
    assert_int_equal(options_parse(COUNT(arguments), arguments, &options, &error), RECURD_OK);
    assert_string_equal(options.device, "cuda:1");
    assert_int_equal(options.max_message_bytes, 2 << 20);
    assert_int_equal(options.reply_timeout_ms, 1500);
    assert_int_equal(options.stop_timeout_ms, 120000);
    assert_null(options.listen);
    assert_int_equal(options.max_in_flight, 64);
}

static void test_a_wrong_option_is_named(void **state)
{
    (void)state;
    static const char *const cases[][3] = {
        {"--dev", "cpu", "no option \"--dev\"; the choices are --listen, --device"},
        {"--listen", "--help", "--listen needs a value"},
        {"--help", "--device", "--device needs a value"},
        {"--device-memory", "lots", "--device-memory: \"lots\" is not a size"},
        {"--max-message-size", "1K", "1K is not between 64KiB and 1GiB"},
        {"--max-sequences", "3.5", "not a whole number"},
        {"--stop-timeout", "nan", "not a time"},
        {"--version=2", "--help", "takes no value"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        struct options options;
        struct error error;
        assert_int_equal(options_parse(2, cases[i], &options, &error), RECURD_INVALID);
        assert_contains(error.message, cases[i][2]);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_sizes_as_people_type_them),
        cmocka_unit_test(test_addresses_with_and_without_a_scheme),
        cmocka_unit_test(test_options_have_defaults_and_take_both_spellings),
        cmocka_unit_test(test_a_wrong_option_is_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
