#include "protocol/formats/safetensors.h"
#include "tests/support/testing.h"

#include <stdlib.h>
#include <string.h>

#define TENSOR(name, type, shape, offsets)                                                         \
    "\"" name "\":{\"dtype\":\"" type "\",\"shape\":" shape ",\"data_offsets\":" offsets "}"

static struct error error;

static void what_is_written_is_read_back_and_no_shorter_prefix_is(void **state)
{
    (void)state;
    const char data[] = "0123456789abcdefghijklmnopqrstuv";
    const struct safetensors_entry entries[] = {
        {"z \"quoted\"", "F32", 2, {2, 3}, data, 24},
        {"empty", "BF16", 2, {0, 7}, data + 24, 0},
        {"scalar", "I64", 0, {0}, data + 24, 8},
    };
    json_t *metadata = json_pack("{s:s}", "op", "kda");
    void *prefix;
    size_t size;
    assert_int_equal(safetensors_prefix(entries, 3, metadata, 8, &prefix, &size, &error),
                     RECURD_OK);
    json_decref(metadata);
    assert_int_equal(size % 8, 0);
    char bytes[512];
    memcpy(mempcpy(bytes, prefix, size), data, sizeof data);
    free(prefix);

    struct safetensors file;
    assert_int_equal(safetensors_parse(bytes, size + 32, &file, &error), RECURD_OK);
    assert_int_equal(file.count, 3);
    for (const struct safetensors_entry *written = entries; written < entries + 3; written++) {
        const struct safetensors_entry *read = safetensors_find(&file, written->name);
        assert_non_null(read);
        assert_string_equal(read->type, written->type);
        assert_int_equal(read->rank, written->rank);
        assert_memory_equal(read->shape, written->shape, sizeof read->shape);
        assert_int_equal(read->bytes, written->bytes);
        assert_memory_equal(read->data, written->data, read->bytes);
    }
    assert_string_equal(safetensors_metadata(&file, "op"), "kda");
    assert_null(safetensors_metadata(&file, "options"));
    assert_null(safetensors_find(&file, "__metadata__"));
    safetensors_free(&file);

    for (size_t length = 1; length < size + 32; length++) {
        assert_int_equal(safetensors_parse(bytes, length, &file, &error), RECURD_INVALID);
        assert_contains(error.message, "truncated");
    }
}

static void assert_refused(const char *bytes, size_t size, const char *cause)
{
    struct safetensors file;
    assert_int_equal(safetensors_parse(bytes, size, &file, &error), RECURD_INVALID);
    assert_contains(error.message, cause);
}

static void a_damaged_header_is_refused_with_its_cause(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"{\"q\":", "not valid JSON"},
        {"{\"q\":3}", "needs a dtype"},
        {"{\"__metadata__\":[]}", "not a JSON object"},
        {"{\"__metadata__\":{\"scale\":1}}", "\"scale\" is not a string"},
        {"{" TENSOR("q", "F31", "[2]", "[0,8]") "}", "\"F31\" is unknown"},
        {"{" TENSOR("q", "F32", "[3]", "[0,8]") "}", "calls for 12 bytes"},
        {"{" TENSOR("q", "F32", "[-2]", "[0,8]") "}", "axis 0"},
        {"{" TENSOR("q", "F32", "[2,4611686018427387905]", "[0,8]") "}", "axis 1"},
        {"{" TENSOR("q", "F32", "[1,1,1,1,1,1,1,1,2]", "[0,8]") "}", "at most 8"},
        {"{" TENSOR("q", "F32", "[2]", "[-8,0]") "}", "data_offsets"},
        {"{" TENSOR("q", "F32", "[2]", "[0,8,9]") "}", "two data_offsets"},
        {"{" TENSOR("q", "F32", "[1]", "[4,8]") "}", "gap"},
        {"{" TENSOR("q", "F32", "[1]", "[0,4]") "}", "4 bytes after"},
        {"{" TENSOR("q", "F32", "[2]", "[0,8]") "," TENSOR("k", "F32", "[1]", "[4,8]") "}",
         "overlaps"},
        {"{" TENSOR("q", "F32", "[1]", "[0,4]") "," TENSOR("q", "F32", "[1]", "[4,8]") "}",
         "duplicate"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        const size_t length = strlen(cases[i][0]);
        char bytes[256] = {(char)length};
        memcpy(bytes + 8, cases[i][0], length);
        assert_refused(bytes, 8 + length + 8, cases[i][1]);
    }
}

static void other_kinds_of_file_are_recognised(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"", "empty"},
        {"PK\3\4 and the rest of an archive", "torch.save"},
        {"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"},
        {"q,k,v\n1,2,3\n", "not a safetensors file"},
    };
    for (size_t i = 0; i < COUNT(cases); i++)
        assert_refused(cases[i][0], strlen(cases[i][0]), cases[i][1]);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(what_is_written_is_read_back_and_no_shorter_prefix_is),
        cmocka_unit_test(a_damaged_header_is_refused_with_its_cause),
        cmocka_unit_test(other_kinds_of_file_are_recognised),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
