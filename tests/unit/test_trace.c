/* Traces as people and programs write them. */
#include "clients/bench/load/trace.h"
#include "protocol/base/text_file.h"
#include "tests/support/testing.h"

#include <stdlib.h>

#define HEADER "time,conversation,input_tokens,output_tokens\n"

static recurd_status parse(const char *bytes, double unit_s, struct trace *trace,
                           struct error *error)
{
    char *text;
    assert_int_equal(text_file_decode(bytes, strlen(bytes), &text, error), RECURD_OK);
    const recurd_status status = trace_parse(text, unit_s, trace, error);
    free(text);
    return status;
}

static void assert_reads_as(const char *text, double unit_s, const char *rows)
{
    struct trace trace;
    struct error error;
    if (parse(text, unit_s, &trace, &error))
        fail_msg("%s\nin:\n%s", error.message, text);
    char *printed = NULL;
    size_t length;
    FILE *to = open_memstream(&printed, &length);
    trace_print(&trace, to);
    fclose(to);
    assert_string_equal(strchr(printed, '\n') + 1, rows);
    free(printed);
    trace_free(&trace);
}

static void every_spelling_gives_the_same_turns(void **state)
{
    (void)state;
    static const char *const texts[] = {
        HEADER "10,a,1200,3\n10.5,b,0,4\n12.125,a,5,0",
        HEADER "12.125,a,5,0\n10.5,b,0,4\n" HEADER "10,a,\"1,200\",3\n# the end, really\n",
        "\xef\xbb\xbf"
        "Monday\r\n\r\nSession ID;Note;Time (ms);Input (tokens);OSL\r\n"
        "#7;x;0;1200;3\r\n;;;;\r\n8;\"y;z\";500;0;4\r\n#7;;2125;5;0\r\n",
        "t;chat;isl;osl\n0;a;1200;3\n0,5;b;0;4\n2,125;a;5;0\n",
        "TIMESTAMP\tchat\tContextTokens\tGeneratedTokens\n2023-12-31 23:59:59\ta\t1200\t3\n"
        "2024-01-01T00:59:59.5+01:00\t\t0\t4\n2024-01-01T00:00:01.125Z\ta\t5\t0\n",
        "{\"time\": 1700000000000, \"conversation\": 1, \"input_tokens\": 1200, \"output\": 3}\n\n"
        "{\"time\": 1700000000500, \"conversation\": null, \"Output_Tokens\": \"4\"}\r\n"
        "{\"time\": 1700000002125, \"conversation\": \"1\", \"input_tokens\": 5.0}",
        "[{\"time_ms\": 0, \"session_id\": 0, \"input_length\": 1200, \"output_length\": 3,\n"
        "  \"hash_ids\": [1]}, {\"timeMs\": 500, \"output_length\": 4, \"hash_ids\": []},\n"
        " {\"time_ms\": 2125, \"session_id\": 0, \"input_length\": 5, \"hash_ids\": [1]}]",
        "Time (µs)|chat|isl|osl\n0|a|1200|3\nosl|isl|chat|Time [seconds]\n4|0|b|0.5\n0|5|a|2.125\n",
    };
    for (size_t i = 0; i < COUNT(texts); i++)
        assert_reads_as(texts[i], 0, "0.000000,0,1200,3\n0.500000,1,0,4\n2.125000,0,5,0\n");
    static const char a_day_apart[] = "0.000000,0,7,0\n86400.000000,1,8000,0\n";
    assert_reads_as("t,isl\n31/01/2024 10:00,7\n01/02/2024 10:00,8000", 0, a_day_apart);
    assert_reads_as("t,isl\n1/31/24 1:00:05 PM,7\n2/1/24 13:00:05,8000", 0, a_day_apart);
    assert_reads_as("t;isl\n0,5;7\n86.400,5;8.000", 0, a_day_apart);
    assert_reads_as("isl\n7\n8", 0, "0.000000,0,7,0\n0.000000,1,8,0\n");
    assert_reads_as("t,isl\n45246.25,7\n45246.5,8", 86400, "0.000000,0,7,0\n21600.000000,1,8,0\n");
}

#define MOONCAKE(time, more)                                                                       \
    "{\"timestamp\": " #time ", \"input_length\": 9, \"output_length\": 2, \"hash_ids\": [4]" more \
    "}\n"
#define BAILIAN(id, parent, time, input)                                                           \
    "{\"chat_id\": " #id ", \"parent_chat_id\": " #parent ", \"timestamp\": " #time                \
    ", \"input_length\": " #input ", \"output_length\": 10, \"type\": \"text\", \"turn\": 1, "     \
    "\"hash_ids\": [0, 1]}\n"

static void a_public_format_is_known_by_its_whole_set_of_columns(void **state)
{
    (void)state;
    static const char milliseconds[] = "0.000000,0,9,2\n1.500000,1,9,2\n";
    assert_reads_as(MOONCAKE(0, "") MOONCAKE(1500, ""), 0, milliseconds);
    assert_reads_as(
        ",timestamp,input_length,output_length,hash_ids\n0,0,9,2,[4]\n1,1500,9,2,\"[4, 5]\"", 0,
        milliseconds);
    assert_reads_as(MOONCAKE(0, ", \"user\": 1") MOONCAKE(1500, ", \"user\": 1"), 1e-3,
                    milliseconds);
    assert_reads_as(MOONCAKE(0, "") MOONCAKE(1.5, ""), 1, milliseconds);
    assert_reads_as(BAILIAN(7, -1, 0.0, 30) BAILIAN(8, -1, 75.25, 30), 0,
                    "0.000000,0,30,10\n75.250000,1,30,10\n");
}

static void a_turn_with_a_parent_goes_on_from_it_with_only_its_new_tokens(void **state)
{
    (void)state;
    assert_reads_as(
        BAILIAN(7, -1, 0, 30) BAILIAN(8, 3, 1, 50) BAILIAN(9, 7, 2, 45) BAILIAN(10, 9, 3, 61)
            BAILIAN(11, 8, 4, 20),
        0,
        "0.000000,0,30,10\n1.000000,1,50,10\n2.000000,0,5,10\n3.000000,0,6,10\n4.000000,1,20,10\n");
}

static void what_is_wrong_or_doubtful_is_named(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"", "no line names the columns"},
        {HEADER, "no turns"},
        {HEADER "0,a,1,1\n#REF!,a,1,1", "line 3: time: \"#REF!\""},
        {HEADER "0,a,1,1\n,a,1,1", "line 3: some turns have a time"},
        {HEADER "0,a,1", "line 2: output_tokens has no value"},
        {HEADER "0,a,-1,1", "line 2: input_tokens: -1 is not from 0"},
        {HEADER "0,a,1,200,1", "line 2: 5 fields"},
        {HEADER "01/02/2024 10:00,a,1,1", "like 2024-05-10"},
        {HEADER "45246.76,a,1,1\n45246.77,a,1,1", "--time-unit days"},
        {MOONCAKE(0, ", \"user\": 1"), "--time-unit"},
        {"Time (ticks),isl\n5,1", "line 2: time: the columns do not tell the unit"},
        {"t,isl\n0,1\n250000000000,1", "neither seconds nor dates; say --time-unit"},
        {"t,isl\n\"1,250\",1\n\"0,5\",1", "line 2: \"1,250\" can be read in two ways"},
        {HEADER "01/02/24 10:00,a,1,1", "like 2024-05-10"},
        {HEADER "13/02/2024 10:00,a,1,1\n02/14/2024 10:00,a,1,1", "line 3: time"},
        {"t;isl\n0;1\n1.250;1", "\"1.250\" can be read in two ways"},
        {"isl,prompt_tokens\n1,2", "two columns give input_tokens"},
        {"{\"isl\": 1}\n\n{\"isl\": }", "line 3: "},
        {"{\"isl\": 1}\n{\"tokens\": 1}", "line 2: there is no input_tokens"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        struct trace trace;
        struct error error;
        assert_int_equal(parse(cases[i][0], 0, &trace, &error), RECURD_INVALID);
        assert_contains(error.message, cases[i][1]);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_spelling_gives_the_same_turns),
        cmocka_unit_test(a_public_format_is_known_by_its_whole_set_of_columns),
        cmocka_unit_test(a_turn_with_a_parent_goes_on_from_it_with_only_its_new_tokens),
        cmocka_unit_test(what_is_wrong_or_doubtful_is_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
