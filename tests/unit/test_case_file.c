/* The CSV files of `recurd-bench kernels --cases`. */
#include "clients/bench/kernels/case_file.h"
#include "tests/support/testing.h"

#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define HEADER "key_heads,value_heads,lengths,fla_us\n"
#define PLAIN HEADER "2,8,32768,1655.5\n16,32,2x100+7,\n"

static recurd_status read_bytes(const void *bytes, size_t size, struct case_list *list,
                                struct error *error)
{
    const int file = memfd_create("cases", 0);
    assert_int_equal(write(file, bytes, size), size);
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", file);
    *list = (struct case_list){0};
    const recurd_status status =
        case_list_read(list, path, &(struct op_shape){.key_dim = 128, .value_dim = 64}, error);
    close(file);
    return status;
}

static void assert_reads_as_plain(const void *bytes, size_t size)
{
    struct case_list list;
    struct error error;
    if (read_bytes(bytes, size, &list, &error) != RECURD_OK)
        fail_msg("%s", error.message);
    assert_int_equal(list.count, 2);
    assert_int_equal(list.peer_count, 1);
    assert_string_equal(list.peers[0].text, "fla");

    const struct bench_case *rows = list.cases;
    assert_true(op_same_shape(&rows[0].shape, &(struct op_shape){0, 2, 8, 128, 64}));
    assert_true(op_same_shape(&rows[1].shape, &(struct op_shape){0, 16, 32, 128, 64}));
    assert_int_equal(rows[0].lengths.tokens, 32768);
    assert_int_equal(rows[1].lengths.tokens, 207);
    assert_int_equal(rows[1].lengths.sequences, 3);
    assert_true(rows[0].peer_us[0] == 1655.5 && rows[1].peer_us[0] == 0);
    case_list_free(&list);
}

static void assert_refused(const void *bytes, size_t size, const char *cause)
{
    struct case_list list;
    struct error error;
    assert_int_equal(read_bytes(bytes, size, &list, &error), RECURD_INVALID);
    assert_contains(error.message, cause);
    case_list_free(&list);
}

static void files_as_people_save_them_give_the_same_cases(void **unused)
{
    (void)unused;
    static const char *const files[] = {
        PLAIN,
        "\xef\xbb\xbfkey_heads,value_heads,lengths,fla_us\r\n2,8,32768,1655.5\r\n16,32,2x100+7",
        "key_heads,value_heads,lengths,fla_us\r2,8,32768,1.6555e3\r16,32,100+100+7,N/A\r",
        "sep=;\nKey Heads;Value Heads;Lengths;FLA "
        "(µs)\n2;8;32.768;1.655,5\n16;32;2x100+7;\n;;;\n",
        "lengths\tnote\tfla_us\tvalueHeads\tkeyHeads\n32 "
        "768\t\t1655,5\t8\t2\n2*100+7\ta\t-\t32\t16\n",
        "Shapes, \"mine\"\n\n" HEADER "# one\n2.0, 8, \"32,768\", \"1,655.5\",\n" HEADER
        "\"16\",32,2 \xc3\x97 100 + 7,\n",
        HEADER "#4,4,64,\n2,8,32\u202f768,1655.5\nlengths,value_heads,key_heads\n2x100+7,32,16\n",
        "note," HEADER "\"two\nlines, \"\"quoted\"\"\",2,8,32768,1655.5\n,16,32,2x100+7,\n",
    };
    for (size_t i = 0; i < COUNT(files); i++)
        assert_reads_as_plain(files[i], strlen(files[i]));
}

static void another_encoding_is_refused_by_name(void **unused)
{
    (void)unused;
    for (int big_endian = 0; big_endian < 2; big_endian++) {
        unsigned char file[2 * sizeof PLAIN] = {0};
        file[big_endian] = 0xff;
        file[!big_endian] = 0xfe;
        for (size_t i = 1; i < sizeof PLAIN; i++)
            file[2 * i + big_endian] = PLAIN[i - 1];
        assert_refused(file, sizeof file, "UTF-16");
    }
    static const char latin1[] = "key_heads,value_heads,lengths,fla (\xb5s)\n1,1,1,1\n";
    assert_refused(latin1, strlen(latin1), "UTF-8");
}

static void a_row_may_give_its_own_head_sizes(void **unused)
{
    (void)unused;
    static const char file[] = "key_heads,value_heads,key_dim,value_dim,lengths\n1,2,60,,5\n";
    struct case_list list;
    struct error error;
    assert_int_equal(read_bytes(file, strlen(file), &list, &error), RECURD_OK);
    assert_true(op_same_shape(&list.cases[0].shape, &(struct op_shape){0, 1, 2, 60, 64}));
    case_list_free(&list);
}

static void a_bad_file_is_refused_with_the_line_and_the_cause(void **unused)
{
    (void)unused;
    static const char *const files[][2] = {
        {"", "no line names the columns"},
        {HEADER, "no row below the header"},
        {"key_heads,lengths\n1,5\n", "line 1: there is no column value_heads"},
        {"lengths," HEADER, "line 1: two columns are lengths"},
        {PLAIN "2,8,1024,7168,55\n", "line 4: 5 fields, but the header has 4"},
        {PLAIN "2.5,8,64\n", "line 4: key_heads: \"2.5\" is not a whole number"},
        {PLAIN "#REF!,8,64\n", "line 4: key_heads: \"#REF!\""},
        {PLAIN "3,8,64\n", "line 4: "},
        {PLAIN "2,8,0\n", "no token to time"},
        {PLAIN "2,8,\"1024,512\"\n", "line 4: lengths: \"1024,512\""},
        {PLAIN "2,8,64,fast\n", "line 4: fla_us: \"fast\" is not a number"},
        {PLAIN "2,8,64,-3\n", "line 4: fla_us: -3 is not a time"},
        {"key_heads;value_heads;lengths;a_us\n2;8;64;1.655\n", "can be read in two ways"},
        {"PK\3\4", "save it as CSV"},
    };
    for (size_t i = 0; i < COUNT(files); i++)
        assert_refused(files[i][0], strlen(files[i][0]), files[i][1]);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(files_as_people_save_them_give_the_same_cases),
        cmocka_unit_test(another_encoding_is_refused_by_name),
        cmocka_unit_test(a_row_may_give_its_own_head_sizes),
        cmocka_unit_test(a_bad_file_is_refused_with_the_line_and_the_cause),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
