/* The state-file reader: whole, as an import reads, and in pieces, as the disk tier does. */
#include "protocol/base/size.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/sample_slot.h"

#include <stdlib.h>
#include <string.h>

enum {
    PIECE_BYTES = 37
};

static void use(const struct state_file *file)
{
    struct error error = {0};
    state_file_tokens(file);
    for (size_t i = 0; i < file->layer_count; i++)
        state_file_draft(file, i);
    for (size_t i = 0; i < file->tensors.count; i++) {
        const struct safetensors_entry *entry = &file->tensors.entries[i];
        assert(entry->bytes <= file->data_bytes &&
               entry->offset <= file->data_bytes - entry->bytes);
        state_file_attachment_name(entry);
    }
    if (!fuzz_passed(state_file_check_slot(file, &sample_slot, &error), &error))
        return;
    assert(!state_file_has_snapshot(file, &sample_slot) || file->data_bytes >= sample_slot.bytes);
    char snapshot[SAMPLE_SLOT_BYTES];
    fuzz_passed(state_file_make_snapshot(file, &sample_slot, snapshot, &error), &error);
}

static bool reads_whole(const char *bytes, size_t size)
{
    struct error error = {0};
    struct state_file file;
    if (!fuzz_passed(state_file_parse(bytes, size, &file, &error), &error))
        return false;
    use(&file);
    state_file_close(&file);
    return true;
}

static bool reads_in_pieces(const char *bytes, size_t size)
{
    struct error error = {0};
    struct state_file file;
    size_t at = 0;
    if (size < STATE_FILE_LENGTH_BYTES ||
        !fuzz_passed(state_file_header_bytes(bytes, size, &at, &error), &error) ||
        !fuzz_passed(state_file_open(bytes, at, size, &file, &error), &error))
        return false;
    bool good = true;
    while (good) {
        const size_t piece = size_min(PIECE_BYTES, size - at);
        good = fuzz_passed(state_file_feed(&file, bytes + at, piece, &error), &error);
        at += piece;
        if (at == size)
            break;
    }
    state_file_close(&file);
    return good;
}

static void read_both_ways(const char *bytes, size_t size)
{
    const bool whole = reads_whole(bytes, size);
    assert(reads_in_pieces(bytes, size) == whole);
}

/*
 * Almost any change to a header would make its length wrong, so an input may also be the header, a
 * NUL and the data, and then gets the right length.
 */
int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    const uint8_t *end = size > 0 && bytes[0] == '{' ? memchr(bytes, '\0', size) : NULL;
    if (!end) {
        read_both_ways((const char *)bytes, size);
        return 0;
    }
    const uint64_t length = (uint64_t)(end - bytes);
    char *file = malloc(sizeof length + size - 1);
    char *data = mempcpy(mempcpy(file, &length, sizeof length), bytes, length);
    memcpy(data, end + 1, size - length - 1);
    read_both_ways(file, sizeof length + size - 1);
    free(file);
    return 0;
}
