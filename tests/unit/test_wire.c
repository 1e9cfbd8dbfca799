/* The codec, on bytes written out by hand and on damaged ones. */
#include "kernels/reference/synth.h"
#include "protocol/base/limits.h"
#include "protocol/base/text.h"
#include "protocol/wire/command.h"
#include "tests/support/testing.h"

#include <stdlib.h>

#define BYTES(literal) literal, sizeof(literal) - 1

/* In octal, which cannot run on into the next character as hexadecimal does. */
#define COMMAND "\247command"
#define SET_STATE "\204" COMMAND "\251set_state\250sequence\200\245layer\0\245state"
#define TENSOR(dtype, shape, data) "\203\245dtype\244" dtype "\245shape" shape "\244data" data

static recurd_status decode(const char *bytes, size_t length, struct error *error)
{
    /* A copy of just that size, so that a sanitizer sees any read past the end. */
    char *copy = malloc(length + (length == 0));
    memcpy(copy, bytes, length);
    struct wire_document *document = NULL;
    enum command command = COMMAND_COUNT;
    const void *body = NULL;
    recurd_status status = wire_parse(copy, length, &document, error);
    if (status == RECURD_OK)
        status = command_read_request(document, &command, &body, &(int64_t){0}, error);
    wire_free(document);
    free(copy);
    return status;
}

static void test_each_fault_is_named(void **state)
{
    (void)state;
    static const struct {
        const char *bytes;
        size_t length;
        recurd_status status;
        const char *cause;
    } cases[] = {
        {BYTES("\201" COMMAND "\244ping"), RECURD_OK, ""},
        {BYTES("\202\245model\300" COMMAND "\244list"), RECURD_OK, ""},
        {BYTES(SET_STATE TENSOR("bf16", "\221\1", "\304\2ab")), RECURD_OK, ""},
        {BYTES(""), RECURD_MALFORMED, "truncated"},
        {BYTES("\335\377\377\377\377"), RECURD_MALFORMED, "truncated"},
        {BYTES("\337\177\377\377\377"), RECURD_MALFORMED, "truncated"},
        {BYTES("\306\377\377\377\377"), RECURD_MALFORMED, "truncated"},
        {BYTES("\200\200"), RECURD_MALFORMED, "1 trailing bytes"},
        {BYTES("\301"), RECURD_MALFORMED, "not msgpack"},
        {BYTES("\300"), RECURD_MALFORMED, "this is nil"},
        {BYTES("\221\221\221\221\221\221\221\221\221\221\221\221\221\221\221\221\221\0"),
         RECURD_TOO_LARGE, "nested"},
        {BYTES("\200"), RECURD_INVALID, "command is missing"},
        {BYTES("\201" COMMAND "\7"), RECURD_INVALID, "expected a string, but got an integer"},
        {BYTES("\202" COMMAND "\244ping" COMMAND "\244info"), RECURD_INVALID, "given twice"},
        {BYTES("\202" COMMAND "\244list\245modle\241m"), RECURD_INVALID,
         "no field \"modle\"; the choices are model, cursor"},
        {BYTES("\202" COMMAND "\244ping\1\1"), RECURD_INVALID, "a key: expected a string"},
        {BYTES("\202" COMMAND "\246delete\242id\243a\0b"), RECURD_INVALID, "holds a NUL"},
        {BYTES("\202" COMMAND "\245hello\247version\316\200\0\0\0"), RECURD_INVALID,
         "2147483648 is more than"},
        {BYTES(SET_STATE TENSOR("int8", "\221\1", "\304\2ab")), RECURD_INVALID, "\"int8\" is not"},
        {BYTES(SET_STATE TENSOR("fp32", "\221\1", "\304\2ab")), RECURD_INVALID,
         "state: the data has 2 bytes, but fp32 of shape [1] takes 4"},
        {BYTES(SET_STATE TENSOR("bf16", "\221\1", "\242ab")), RECURD_INVALID, "the data as bin"},
        {BYTES(SET_STATE TENSOR("bf16", "\225\1\1\1\1\1", "\304\2ab")), RECURD_INVALID, "5 axes"},
        {BYTES(SET_STATE TENSOR("bf16", "\222\317\0\0\0\1\0\0\0\0\317\0\0\0\1\0\0\0\0", "\304\0")),
         RECURD_INVALID, "no tensor can have the shape"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        struct error error = {0};
        const recurd_status status = decode(cases[i].bytes, cases[i].length, &error);
        assert_contains(error.message, cases[i].cause);
        assert_int_equal(status, cases[i].status);
    }
}

static void test_a_message_of_too_many_values_is_refused_before_it_is_unpacked(void **state)
{
    (void)state;
    char *array = test_calloc(1, 5 + LIMIT_VALUES);
    memcpy(array, (const char[]){'\335', 0, LIMIT_VALUES >> 16, 0, 0}, 5);
    struct error error;
    assert_int_equal(wire_check_framing(array, 5 + LIMIT_VALUES, &error), RECURD_TOO_LARGE);
    test_free(array);
}

static size_t write_advance(char *buffer, size_t capacity)
{
    static const float values[] = {1, 2, 3, 4, 5, 6};
    const struct tensor q = {RECURD_F32, 3, {3, 1, 2}, values};
    const struct claim claims[] = {{"a", UINT64_MAX, .changes = {true, 0}}, {0}};
    const struct advance_entry entry = {
        .model = "m",
        .layer = 300,
        .sequences = {claims, 2, NULL},
        .cu_seqlens = {(const int32_t[]){0, 1, 3}, 3, NULL},
        .inputs = {&q, 1, (const char *const[]){"q"}},
        .options = {&(double){0.5}, 1, (const char *const[]){"scale"}},
    };
    struct wire_writer writer = {buffer, .capacity = capacity};
    command_write_request(&writer, COMMAND_ADVANCE,
                          &(struct advance_request){.advances = {&entry, 1, NULL}});
    return writer.length;
}

static void test_a_request_survives_the_trip_at_any_alignment(void **state)
{
    (void)state;
    for (size_t shift = 0; shift < 4; shift++) {
        char buffer[512];
        const size_t length = write_advance(buffer + shift, sizeof buffer - shift);
        assert_int_equal(write_advance(NULL, 0), length);

        struct error error;
        struct wire_document *document = NULL;
        enum command command = COMMAND_COUNT;
        const void *body = NULL;
        assert_int_equal(wire_parse(buffer + shift, length, &document, &error), RECURD_OK);
        assert_int_equal(command_read_request(document, &command, &body, &(int64_t){0}, &error),
                         RECURD_OK);
        assert_int_equal(command, COMMAND_ADVANCE);

        const struct advance_entry *entry = ((const struct advance_request *)body)->advances.items;
        const struct claim *claims = entry->sequences.items;
        const struct tensor q = {RECURD_F32, 3, {3, 1, 2}, (const float[]){1, 2, 3, 4, 5, 6}};
        assert_int_equal(entry->layer, 300);
        assert_true(claims[0].epoch == UINT64_MAX && claims[0].changes.present);
        assert_true(!claims[0].position.present && !claims[1].id && !entry->kernel);
        assert_int_equal(command_row_start(entry, 3, 1), 1);
        assert_true(tensor_equal(entry->inputs.items, &q));
        assert_int_equal(tensor_check_finite(entry->inputs.items, "q", &error), RECURD_OK);
        assert_string_equal(entry->options.names[0], "scale");
        assert_true(*(const double *)entry->options.items == 0.5);
        wire_free(document);
    }
}

static void test_damaged_requests_are_read_or_refused_with_a_cause(void **state)
{
    (void)state;
    char good[512];
    const size_t length = write_advance(good, sizeof good);
    struct error error;
    for (size_t cut = 0; cut < length; cut++)
        assert_int_equal(decode(good, cut, &error), RECURD_MALFORMED);

    for (uint64_t seed = 0; seed < 50000; seed++) {
        char damaged[sizeof good];
        memcpy(damaged, good, length);
        for (uint64_t hit = 0; hit <= seed % 3; hit++)
            damaged[(synth_bits(seed, 2 * hit) >> 32) * length >> 32] =
                (char)synth_bits(seed, 2 * hit + 1);
        error.message[0] = '\0';
        const recurd_status status = decode(damaged, length, &error);
        /* That would be msgpack-c disagreeing with the check of the framing. */
        assert_int_not_equal(status, RECURD_NO_MEMORY);
        assert_true(status == RECURD_OK || error.message[0] != '\0');
    }
}

static recurd_status read_reply(const char *bytes, size_t length, struct error *error)
{
    struct wire_document *document = NULL;
    const void *body = NULL;
    assert_int_equal(wire_parse(bytes, length, &document, error), RECURD_OK);
    const recurd_status status = command_read_reply(document, COMMAND_PING, &body, error);
    wire_free(document);
    return status;
}

static void test_a_newer_daemons_reply_is_understood(void **state)
{
    (void)state;
    struct error error;
    assert_int_equal(read_reply(BYTES("\202\243new\1\246status\242ok"), &error), RECURD_OK);
    assert_int_equal(read_reply(BYTES("\202\246status\243odd\247message\243why"), &error),
                     RECURD_UNKNOWN_FAILURE);
    assert_string_equal(error.message, "why");
    assert_int_equal(read_reply(BYTES("\200"), &error), RECURD_MALFORMED);
    for (recurd_status status = RECURD_OK; status <= RECURD_UNKNOWN_FAILURE; status++)
        assert_int_equal(error_status_named(error_status_name(status)), status);
}

static void test_a_message_cut_inside_a_character_is_still_text(void **state)
{
    (void)state;
    const struct error failure = {RECURD_INVALID, "caf\303\251\n\342\202"};
    char buffer[128];
    struct wire_writer writer = {buffer, .capacity = sizeof buffer};
    command_write_reply(&writer, COMMAND_PING, NULL, &failure);
    struct error error;
    assert_int_equal(read_reply(buffer, writer.length, &error), RECURD_INVALID);
    assert_string_equal(error.message, "caf\303\251???");

    assert_false(text_is_utf8(BYTES("\300\257")));         /* overlong */
    assert_false(text_is_utf8(BYTES("\355\240\200")));     /* a surrogate */
    assert_false(text_is_utf8(BYTES("\364\220\200\200"))); /* past U+10FFFF */
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_each_fault_is_named),
        cmocka_unit_test(test_a_message_of_too_many_values_is_refused_before_it_is_unpacked),
        cmocka_unit_test(test_a_request_survives_the_trip_at_any_alignment),
        cmocka_unit_test(test_damaged_requests_are_read_or_refused_with_a_cause),
        cmocka_unit_test(test_a_newer_daemons_reply_is_understood),
        cmocka_unit_test(test_a_message_cut_inside_a_character_is_still_text),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
