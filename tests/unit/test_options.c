/* The daemon's options, and sizes and addresses as people type them. */
#include "protocol/base/size.h"
#include "protocol/base/text_file.h"
#include "protocol/wire/address.h"
#include "server/config/options.h"
#include "tests/support/testing.h"

#include <stdlib.h>
#include <unistd.h>

static const char *const nothing[] = {NULL};

static recurd_status parse(const char *const *words, const char *const *environment,
                           struct options *options, struct error *error)
{
    return options_parse((char *const *)words, (char *const *)environment, options, error);
}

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
        {"TLS://localhost:7411", "tls+tcp://localhost:7411"},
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
    static const char *const arguments[] = {"--device=cuda:1",
                                            "--max-message-size",
                                            "2 mb",
                                            "--reply-timeout=1.5 S",
                                            "--stop-timeout",
                                            "2m",
                                            NULL};
    struct options options;
    struct error error;
    assert_int_equal(parse(arguments, nothing, &options, &error), RECURD_OK);
    assert_string_equal(options.device, "cuda:1");
    assert_int_equal(options.max_message_bytes, 2 << 20);
    assert_int_equal(options.reply_timeout_ms, 1500);
    assert_int_equal(options.stop_timeout_ms, 120000);
    assert_null(options.listen);
    assert_int_equal(options.max_in_flight, 64);
    options_destroy(&options);
}

static void test_a_wrong_option_is_named(void **state)
{
    (void)state;
    static const char *const cases[][3] = {
        {"--dev", "cpu", "no option \"--dev\"; did you mean --device?"},
        {"--device-memroy", "8G", "did you mean --device-memory?"},
        {"--max_conections=5", "--help", "did you mean --max-connections?"},
        {"--colour", "red", "no option \"--colour\"; --help lists them"},
        {"--device-memory=8", "gb", "\"gb\" belongs to no option"},
        {"--config", "/nonexistent/recurd.conf", "/nonexistent/recurd.conf: No such file"},
        {"--max-sequences", "1,5", "not a whole number"},
        {"--stop-timeout", "1m30", "not a time"},
        {"--listen", "--help", "--listen needs a value"},
        {"--help", "--device", "--device needs a value"},
        {"--device-memory", "lots", "--device-memory: \"lots\" is not a size"},
        {"--max-message-size", "1K", "1K is not between 64 KiB and 1 GiB"},
        {"--max-sequences", "3.5", "not a whole number"},
        {"--stop-timeout", "nan", "not a time"},
        {"--version=2", "--help", "takes no value"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        struct options options;
        struct error error;
        assert_int_equal(
            parse((const char *[]){cases[i][0], cases[i][1], NULL}, nothing, &options, &error),
            RECURD_INVALID);
        assert_contains(error.message, cases[i][2]);
        options_destroy(&options);
    }
}

static recurd_status apply(const char *bytes, size_t size, struct options *options,
                           struct error *error)
{
    char *text = NULL;
    assert_int_equal(parse(nothing, nothing, options, error), RECURD_OK);
    recurd_status status = text_file_decode(bytes, size, &text, error);
    if (status == RECURD_OK)
        status = options_apply_config(options, "etc/r.conf", text, error);
    free(text);
    return status;
}

static void test_config_files_as_people_save_them(void **state)
{
    (void)state;
    static const char *const files[] = {
        "device-memory = 8 gb\nmax-sequences = 2000\nstop-timeout = 90s\n",
        "\ufeff# recurd\r\n\r\nDevice-Memory 8 gb\r\nMAX_SEQUENCES\t2,000\r\nstop-timeout 1m30s",
        "[recurd]\rdevice_memory = \"8 gb\" # all\rmax_sequences = 2_000\rstop_timeout='90'\r",
        "---\n  device-memory: 8 gb\n  max-sequences: 2000 ; few\n  stop-timeout: 1.5 "
        "Minutes\n",
        "export RECURD_DEVICE_MEMORY=\"8 gb\"\n--max-sequences=2000\nlisten =\n"
        "--stop-timeout 90000ms\n// done",
    };
    struct options options;
    struct error error;
    for (size_t i = 0; i < COUNT(files); i++) {
        if (apply(files[i], strlen(files[i]), &options, &error))
            fail_msg("file %zu: %s", i, error.message);
        assert_string_equal(options.device_memory, "8 gb");
        assert_int_equal(options.max_sequences, 2000);
        assert_int_equal(options.stop_timeout_ms, 90000);
        assert_null(options.listen);
        options_destroy(&options);
    }

    static const uint16_t utf16[] = u"\ufefflisten = /run/\u00e9\U0001f600#1\r\n";
    static const char utf8[] = "\ufefflisten = /run/\u00e9\U0001f600#1 # \u201cmine\u201d\r\n";
    assert_int_equal(apply((const char *)utf16, sizeof utf16 - 2, &options, &error),
                     RECURD_INVALID);
    assert_contains(error.message, "not UTF-8");
    options_destroy(&options);
    assert_int_equal(apply(utf8, strlen(utf8), &options, &error), RECURD_OK);
    assert_string_equal(options.listen, "/run/\u00e9\U0001f600#1");
    options_destroy(&options);
}

static void test_a_wrong_line_is_named(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"\r\ndevise = cpu", "r.conf: line 2: there is no option \"devise\"; did you mean device?"},
        {"device cpu\n\ndevice auto", "line 3: device is already set on line 1"},
        {"device", "line 1: device needs a value"},
        {"device = \"cpu", "closing quote is missing"},
        {"device = 'cpu' 0", "follows the closing quote"},
        {"state-dir = /caf\xe9", "not UTF-8"},
        {"state-dir = \u201c/var/recurd\u201d", "line 1: it has a curly quote"},
        {"\nstate-dir = /var/recurd\u00a0", "line 2: it has a no-break space"},
        {"= cpu", "does not start with a name"},
        {"config = other.conf", "cannot be set in a file"},
        {"max-in-flight = 0", "line 1: max-in-flight: 0 is not between 1 and 4096"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        struct options options;
        struct error error;
        assert_int_equal(apply(cases[i][0], strlen(cases[i][0]), &options, &error), RECURD_INVALID);
        assert_contains(error.message, cases[i][1]);
        options_destroy(&options);
    }
}

static void test_flags_override_variables_which_override_the_file(void **state)
{
    (void)state;
    char variable[] = "RECURD_CONFIG=/tmp/recurd-test-XXXXXX";
    char *path = strchr(variable, '/');
    const int file = mkstemp(path);
    assert_true(dprintf(file, "max-sequences 1\nmax-connections 1\nmax-in-flight 1\n") > 0);
    close(file);
    const char *const arguments[] = {"--max-sequences=3", NULL};
    const char *const environment[] = {"RECURD_MAX_SEQUENCES=2",
                                       "RECURD_MAX_CONNECTIONS=2",
                                       "RECURD_MAX_IN_FLIGHT=",
                                       "RECURD_VERSION=1",
                                       "RECURD_PORT=tcp://x:1",
                                       variable,
                                       NULL};
    struct options options;
    struct error error;
    const recurd_status status = parse(arguments, environment, &options, &error);
    unlink(path);
    assert_int_equal(status, RECURD_OK);
    assert_int_equal(options.max_sequences, 3);
    assert_int_equal(options.max_connections, 2);
    assert_int_equal(options.max_in_flight, 1);
    assert_false(options.version);
    options_destroy(&options);

    const char *const wrong[] = {"RECURD_DEVICE_MEMORY=lots", NULL};
    assert_int_equal(parse(nothing, wrong, &options, &error), RECURD_INVALID);
    assert_contains(error.message, "RECURD_DEVICE_MEMORY: \"lots\" is not a size");
    options_destroy(&options);
}

static void test_the_printed_config_reads_back(void **state)
{
    (void)state;
    const char *const arguments[] = {"--listen", "/run/a #\"b\".sock", "--reply-timeout", "2 m",
                                     NULL};
    struct options options;
    struct error error;
    char *text = NULL;
    size_t size = 0;
    assert_int_equal(parse(arguments, nothing, &options, &error), RECURD_OK);
    FILE *out = open_memstream(&text, &size);
    options_print_config(&options, out);
    fclose(out);
    options_destroy(&options);
    assert_int_equal(apply(text, size, &options, &error), RECURD_OK);
    assert_string_equal(options.listen, arguments[1]);
    assert_int_equal(options.reply_timeout_ms, 120000);
    options_destroy(&options);
    free(text);
}

static void test_the_reference_page_is_in_step(void **state)
{
    (void)state;
    if (access(OPTIONS_PAGE, F_OK) != 0)
        skip_because("needs the source tree");
    struct error error;
    char *page = NULL;
    char *expected = NULL;
    size_t size = 0;
    assert_int_equal(text_file_read(OPTIONS_PAGE, 1 << 20, &page, &error), RECURD_OK);
    FILE *out = open_memstream(&expected, &size);
    options_print_reference(out);
    fclose(out);
    const bool same = strcmp(page, expected) == 0;
    free(page);
    free(expected);
    if (!same)
        fail_msg("run: build/bin/recurd --reference >docs/reference/options.md");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_sizes_as_people_type_them),
        cmocka_unit_test(test_addresses_with_and_without_a_scheme),
        cmocka_unit_test(test_options_have_defaults_and_take_both_spellings),
        cmocka_unit_test(test_a_wrong_option_is_named),
        cmocka_unit_test(test_config_files_as_people_save_them),
        cmocka_unit_test(test_a_wrong_line_is_named),
        cmocka_unit_test(test_flags_override_variables_which_override_the_file),
        cmocka_unit_test(test_the_printed_config_reads_back),
        cmocka_unit_test(test_the_reference_page_is_in_step),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
