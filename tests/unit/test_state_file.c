#include "protocol/formats/cargo.h"
#include "protocol/formats/state_file.h"
#include "tests/support/testing.h"

#include <math.h>
#include <stdlib.h>

enum {
    LAYERS = 2,
    FIRST_OFFSET = 48
};

struct sample {
    struct state_layer layers[LAYERS];
    struct state_contents contents;
    struct safetensors_entry attachments[2];
    char *snapshot;
};

struct file {
    char *bytes;
    size_t size;
};

static const int32_t tokens[] = {7, 8, 9};
static const char attached[] = "keys and values";
static const char draft[] = "drafted";
static struct error error;

#define assert_status(call, status)                                                                \
    assert_string_equal(error_status_name(call), error_status_name(status))

/* Every value fits each of the three types, and a square state is not symmetric. */
static void fill(const struct state_layer *layer, char *snapshot)
{
    const struct op_layout layout = op_layout(&layer->shape);
    float *state = (float *)(snapshot + layer->offset);
    float *window = (float *)(snapshot + layer->offset + layout.window.offset);
    for (size_t i = 0; i < layout.state.bytes / sizeof *state; i++)
        state[i] = (float)i / 4;
    for (size_t i = 0; i < layout.window.bytes / sizeof *window; i++)
        window[i] = -(float)i;
    memset(snapshot + layer->offset + layout.spare.offset, 0xff, layout.spare.bytes);
}

static int make_sample(void **state)
{
    struct sample *sample = calloc(1, sizeof *sample);
    struct op_shape plain = {OP_GLA, 1, 2, 3, 5};
    struct op_shape rich = {OP_GATED_DELTA_RULE, 1, 1, 4, 4, .conv_width = 3, .spare_bytes = 12};
    rich.conv_channels = op_channels(&rich);
    const size_t second = FIRST_OFFSET + op_layout(&plain).bytes + 16;
    const size_t bytes = second + op_layout(&rich).bytes + 32;
    sample->layers[0] = (struct state_layer){plain, FIRST_OFFSET, 3, {2, draft, sizeof draft}};
    sample->layers[1] = (struct state_layer){rich, second, 4};
    sample->attachments[0] = (struct safetensors_entry){"kv", "BF16", 2, {2, 4}, attached, 16};
    sample->attachments[1] = (struct safetensors_entry){"empty", "U8", 1, {0}, attached, 0};
    sample->snapshot = calloc(1, bytes);
    for (size_t i = 0; i < LAYERS; i++)
        fill(&sample->layers[i], sample->snapshot);
    sample->contents = (struct state_contents){{"model", "r1", sample->layers, LAYERS, bytes},
                                               sample->snapshot,
                                               "chat \"17\"\n",
                                               .tokens = tokens,
                                               .token_count = COUNT(tokens),
                                               .attachments = sample->attachments,
                                               .attachment_count = 2};
    *state = sample;
    return 0;
}

static int free_sample(void **state)
{
    struct sample *sample = *state;
    free(sample->snapshot);
    free(sample);
    return 0;
}

static struct file store(const struct sample *sample, size_t piece_bytes)
{
    struct state_writer *writer = NULL;
    size_t header_bytes = 0;
    size_t data_bytes = 0;
    assert_status(
        state_writer_begin(&sample->contents, &writer, &header_bytes, &data_bytes, &error),
        RECURD_OK);
    const struct file file = {malloc(header_bytes + data_bytes), header_bytes + data_bytes};
    char *end = mempcpy(file.bytes + header_bytes, sample->snapshot, sample->contents.slot.bytes);
    end = mempcpy(mempcpy(end, attached, sizeof attached), tokens, sizeof tokens);
    assert_ptr_equal(mempcpy(end, draft, sizeof draft), file.bytes + file.size);
    for (size_t at = header_bytes; at < file.size; at += piece_bytes)
        state_writer_feed(writer, file.bytes + at,
                          piece_bytes < file.size - at ? piece_bytes : file.size - at);
    assert_status(state_writer_finish(writer, file.bytes, &error), RECURD_OK);
    state_writer_free(writer);
    return file;
}

static struct file export(const struct sample *sample, bool v_first, const recurd_dtype *dtype)
{
    void *bytes = NULL;
    size_t size = 0;
    assert_status(state_file_export(&sample->contents, v_first, dtype, &bytes, &size, &error),
                  RECURD_OK);
    return (struct file){bytes, size};
}

/* Reads it as the daemon does: the header, and then the data in pieces. */
static recurd_status read_in_pieces(struct file given, size_t piece_bytes)
{
    struct state_file file;
    size_t header_bytes = 0;
    if (state_file_header_bytes(given.bytes, given.size, &header_bytes, &error) ||
        state_file_open(given.bytes, header_bytes, given.size, &file, &error))
        return error.status;
    recurd_status status = file.checksums ? RECURD_OK : RECURD_DAMAGED;
    for (size_t at = header_bytes; status == RECURD_OK && at < given.size; at += piece_bytes)
        status =
            state_file_feed(&file, given.bytes + at,
                            piece_bytes < given.size - at ? piece_bytes : given.size - at, &error);
    state_file_close(&file);
    return status;
}

/* Returns whether the data begins with the snapshot. Frees the file. */
static bool assert_holds_sample(const struct sample *sample, struct file given)
{
    const struct state_slot *slot = &sample->contents.slot;
    struct state_file file;
    char *snapshot = malloc(slot->bytes);
    assert_status(state_file_parse(given.bytes, given.size, &file, &error), RECURD_OK);
    assert_status(state_file_check_slot(&file, slot, &error), RECURD_OK);
    assert_status(state_file_make_snapshot(&file, slot, snapshot, &error), RECURD_OK);
    assert_memory_equal(snapshot, sample->snapshot, slot->bytes);
    assert_string_equal(file.id, sample->contents.id);
    assert_true(file.positions[0] == 3 && file.positions[1] == 4 &&
                state_file_position(&file) == 3);
    assert_true(file.drafted[0] == 2 && file.drafted[1] == 0 && !state_file_draft(&file, 1));
    assert_memory_equal(state_file_draft(&file, 0)->data, draft, sizeof draft);
    assert_memory_equal(state_file_tokens(&file)->data, tokens, sizeof tokens);
    const struct safetensors_entry *kv = safetensors_find(&file.tensors, "attachments.kv");
    assert_string_equal(state_file_attachment_name(kv), "kv");
    assert_memory_equal(kv->data, attached, sizeof attached);

    const bool direct = state_file_has_snapshot(&file, slot);
    if (direct) {
        assert_int_equal(file.header_bytes % STATE_FILE_ALIGNMENT, 0);
        assert_memory_equal(given.bytes + file.header_bytes, sample->snapshot, slot->bytes);
    }
    state_file_close(&file);
    free(snapshot);
    free(given.bytes);
    return direct;
}

static void a_stored_file_begins_with_the_slot_whatever_its_pieces(void **state)
{
    const size_t sizes[] = {1, 7, 256, 1 << 20};
    for (size_t i = 0; i < COUNT(sizes); i++) {
        const struct file file = store(*state, sizes[i]);
        assert_status(read_in_pieces(file, sizes[COUNT(sizes) - 1 - i]), RECURD_OK);
        assert_true(assert_holds_sample(*state, file));
    }
}

static void a_slot_that_is_laid_out_anew_is_made_from_the_tensors(void **state)
{
    struct sample *sample = *state;
    const struct file file = store(sample, 64);
    sample->layers[1].offset += 16;
    memset(sample->snapshot, 0, sample->contents.slot.bytes);
    for (size_t i = 0; i < LAYERS; i++)
        fill(&sample->layers[i], sample->snapshot);
    assert_false(assert_holds_sample(sample, file));
}

static void an_export_comes_back_from_either_layout_and_any_type(void **state)
{
    for (recurd_dtype dtype = RECURD_F32; dtype <= RECURD_BF16; dtype++)
        for (int v_first = 0; v_first < 2; v_first++)
            assert_false(assert_holds_sample(*state, export(*state, v_first, &dtype)));
}

static void a_value_that_a_type_cannot_hold_is_refused(void **state)
{
    struct sample *sample = *state;
    const recurd_dtype half = RECURD_F16;
    float *values = (float *)(sample->snapshot + FIRST_OFFSET);
    struct file file;
    void *bytes = NULL;
    values[3] = 1e6F;
    assert_status(state_file_export(&sample->contents, false, &half, &bytes, &file.size, &error),
                  RECURD_NON_FINITE);
    assert_contains(error.message, "layers.0.state");

    values[3] = NAN;
    file = export(sample, false, NULL);
    struct state_file parsed;
    assert_status(state_file_parse(file.bytes, file.size, &parsed, &error), RECURD_OK);
    assert_status(
        state_file_make_snapshot(&parsed, &sample->contents.slot, sample->snapshot, &error),
        RECURD_NON_FINITE);
    state_file_close(&parsed);
    free(file.bytes);
}

static void any_changed_byte_and_any_other_length_is_damage(void **state)
{
    struct file file = store(*state, 64);
    for (size_t i = 0; i < file.size; i++) {
        const char bit = (char)(1 << i % 8);
        if (i % 64 != 0 && i > 8 && memcmp(file.bytes + i - 2, "   ", 3) == 0)
            continue; /* the header's padding */
        file.bytes[i] = (char)(file.bytes[i] ^ bit);
        if (read_in_pieces(file, 100) != RECURD_DAMAGED)
            fail_msg("a change to byte %zu went unnoticed", i);
        file.bytes[i] = (char)(file.bytes[i] ^ bit);
    }
    for (size_t size = 0; size < file.size; size += size < 16 ? 1 : 61)
        assert_status(read_in_pieces((struct file){file.bytes, size}, 100), RECURD_DAMAGED);
    free(file.bytes);
}

static void assert_conflict(const struct state_file *file, struct state_slot slot,
                            const char *cause)
{
    assert_status(state_file_check_slot(file, &slot, &error), RECURD_CONFLICT);
    assert_contains(error.message, cause);
}

static void another_model_is_refused_by_what_differs(void **state)
{
    struct sample *sample = *state;
    const struct file given = export(sample, false, NULL);
    struct state_layer *layers = sample->layers;
    struct state_file file;
    assert_status(state_file_parse(given.bytes, given.size, &file, &error), RECURD_OK);
    assert_conflict(&file, (struct state_slot){"other", "r1", layers, 2},
                    "\"model\", not \"other\"");
    assert_conflict(&file, (struct state_slot){"model", "r2", layers, 2}, "revision \"r1\"");
    assert_conflict(&file, (struct state_slot){"model", "r1", layers, 1}, "has 2 layers");
    layers[1].shape.spare_bytes = 0;
    assert_conflict(&file, sample->contents.slot, "has layers.1.spare");
    layers[0].shape.key_dim = 5;
    assert_conflict(&file, sample->contents.slot, "[2, 3, 5]");
    layers[0].shape.kind = OP_KDA;
    assert_conflict(&file, sample->contents.slot, "is gla in the file");
    state_file_close(&file);
    free(given.bytes);
}

static recurd_status read_specs(const struct attachment_spec *specs, size_t count, size_t bytes)
{
    struct safetensors_entry *entries = NULL;
    const recurd_status status =
        cargo_read_specs(&(struct wire_list){specs, count}, NULL, bytes, &entries, &error);
    if (status == RECURD_OK)
        assert_int_equal(entries[count - 1].offset + entries[count - 1].bytes, bytes);
    free(entries);
    return status;
}

static void attachments_must_add_up_to_their_payload(void **state)
{
    (void)state;
    const struct wire_list six = {(const int64_t[]){2, 3}, 2};
    const struct wire_list huge = {(const int64_t[]){INT64_MAX, INT64_MAX}, 2};
    const struct attachment_spec specs[] = {
        {"a", "F16", six}, {"b", "I64"}, {"b", "U8", six}, {"c", "F17", six}, {"d", "U8", huge}};
    assert_status(read_specs(specs, 2, 20), RECURD_OK);
    assert_status(read_specs(specs, 2, 19), RECURD_INVALID);
    assert_status(read_specs(specs, 2, 21), RECURD_INVALID);
    assert_status(read_specs(specs, 3, 26), RECURD_INVALID);
    assert_contains(error.message, "given twice");
    assert_status(read_specs(specs + 3, 1, 6), RECURD_INVALID);
    assert_status(read_specs(specs + 4, 1, 1), RECURD_INVALID);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, make_sample, free_sample)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(a_stored_file_begins_with_the_slot_whatever_its_pieces),
        TEST(a_slot_that_is_laid_out_anew_is_made_from_the_tensors),
        TEST(an_export_comes_back_from_either_layout_and_any_type),
        TEST(a_value_that_a_type_cannot_hold_is_refused),
        TEST(any_changed_byte_and_any_other_length_is_damage),
        TEST(another_model_is_refused_by_what_differs),
        TEST(attachments_must_add_up_to_their_payload),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
