#include "protocol/formats/safetensors.h"

#include "protocol/base/size.h"

#include <endian.h>
#include <inttypes.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

enum {
    LENGTH_BYTES = SAFETENSORS_LENGTH_BYTES,
    MAX_HEADER_BYTES = 100000000 /* the format's own limit */
};

static const char metadata_key[] = "__metadata__";

/* 0 for a type that the format does not have, or packs below a byte. */
static size_t element_bytes(const char *type)
{
    static const struct {
        const char *type;
        size_t bytes;
    } types[] = {
        {"BOOL", 1}, {"F8_E8M0", 1}, {"U8", 1},  {"I8", 1},   {"F8_E4M3", 1}, {"F8_E5M2", 1},
        {"U16", 2},  {"I16", 2},     {"F16", 2}, {"BF16", 2}, {"U32", 4},     {"I32", 4},
        {"F32", 4},  {"U64", 8},     {"I64", 8}, {"F64", 8},
    };
    for (size_t i = 0; i < sizeof types / sizeof *types; i++)
        if (strcmp(type, types[i].type) == 0)
            return types[i].bytes;
    return 0;
}

const char *safetensors_type(recurd_dtype dtype)
{
    static const char *const types[] = {
        [RECURD_F32] = "F32", [RECURD_F16] = "F16", [RECURD_BF16] = "BF16"};
    return types[dtype];
}

/* Says what a file is, when it is one that people mistake for safetensors. */
static const char *lookalike(const char *bytes, size_t size)
{
    static const struct {
        const char *magic;
        const char *hint;
    } kinds[] = {
        {"PK\3\4", ", but a zip archive, as torch.save and numpy.savez write"},
        {"\x93NUMPY", ", but a NumPy array"},
        {"\x1f\x8b", ", but compressed with gzip"},
        {"version https://git-lfs", ", but a Git LFS pointer: run git lfs pull"},
    };
    for (size_t i = 0; i < sizeof kinds / sizeof *kinds; i++) {
        const size_t length = strlen(kinds[i].magic);
        if (size >= length && memcmp(bytes, kinds[i].magic, length) == 0)
            return kinds[i].hint;
    }
    return ": it does not begin with a length and a JSON header";
}

recurd_status safetensors_header_bytes(const void *bytes, size_t available, size_t size,
                                       size_t *header_bytes, struct error *error)
{
    if (size == 0)
        return error_set(error, RECURD_INVALID, "the file is empty");
    if (size <= LENGTH_BYTES)
        return error_set(error, RECURD_INVALID,
                         "the file is truncated: %zu bytes cannot hold a safetensors header", size);
    uint64_t length;
    memcpy(&length, bytes, sizeof length);
    length = le64toh(length);
    if (length > MAX_HEADER_BYTES ||
        (available > LENGTH_BYTES && ((const char *)bytes)[LENGTH_BYTES] != '{'))
        return error_set(error, RECURD_INVALID, "not a safetensors file%s",
                         lookalike(bytes, available));
    if (length > size - LENGTH_BYTES)
        return error_set(error, RECURD_INVALID,
                         "the file is truncated: it has %zu bytes, and its header alone %" PRIu64,
                         size, length);
    *header_bytes = LENGTH_BYTES + length;
    return RECURD_OK;
}

static recurd_status parse_json(const char *bytes, size_t header_bytes, json_t **header,
                                struct error *error)
{
    /* Most of an aligned header can be padding, which the parser would take a byte at a time. */
    static const char spaces[8] = "        ";
    while (header_bytes >= LENGTH_BYTES + sizeof spaces &&
           memcmp(bytes + header_bytes - sizeof spaces, spaces, sizeof spaces) == 0)
        header_bytes -= sizeof spaces;
    json_error_t cause;
    *header = json_loadb(bytes + LENGTH_BYTES, header_bytes - LENGTH_BYTES, JSON_REJECT_DUPLICATES,
                         &cause);
    if (!*header)
        return error_set(error, RECURD_INVALID, "the header is not valid JSON at byte %d: %s",
                         LENGTH_BYTES + cause.position, cause.text);
    return RECURD_OK;
}

static recurd_status check_metadata(json_t *metadata, struct error *error)
{
    if (metadata && !json_is_null(metadata) && !json_is_object(metadata))
        return error_set(error, RECURD_INVALID, "the metadata is not a JSON object");
    const char *key;
    json_t *value;
    json_object_foreach (metadata, key, value)
        if (!json_is_string(value))
            return error_set(error, RECURD_INVALID, "the metadata's \"%.64s\" is not a string",
                             key);
    return RECURD_OK;
}

recurd_status safetensors_measure(struct safetensors_entry *entry, struct error *error)
{
    entry->bytes = element_bytes(entry->type);
    if (entry->bytes == 0)
        return error_set(error, RECURD_INVALID, "its type \"%.32s\" is unknown", entry->type);
    for (int32_t axis = 0; axis < entry->rank; axis++)
        if (entry->shape[axis] < 0 ||
            __builtin_mul_overflow(entry->bytes, entry->shape[axis], &entry->bytes))
            return error_set(error, RECURD_INVALID, "axis %d of its shape is not a possible size",
                             axis);
    return RECURD_OK;
}

recurd_status safetensors_read_shape(const json_t *shape, struct safetensors_entry *entry,
                                     struct error *error)
{
    if (!json_is_array(shape) || json_array_size(shape) > SAFETENSORS_MAX_RANK)
        return error_set(error, RECURD_INVALID, "its shape is not a list of at most %d sizes",
                         SAFETENSORS_MAX_RANK);
    entry->rank = (int32_t)json_array_size(shape);
    for (int32_t axis = 0; axis < entry->rank; axis++) {
        const json_t *extent = json_array_get(shape, (size_t)axis);
        entry->shape[axis] = json_is_integer(extent) ? json_integer_value(extent) : -1;
    }
    return safetensors_measure(entry, error);
}

static recurd_status parse_entry(json_t *description, size_t size, struct safetensors_entry *entry,
                                 struct error *error)
{
    json_t *shape;
    json_int_t begin;
    json_int_t end;
    json_error_t cause;
    if (json_unpack_ex(description, &cause, 0, "{s:s, s:o, s:[II!]}", "dtype", &entry->type,
                       "shape", &shape, "data_offsets", &begin, &end))
        return error_set(error, RECURD_INVALID,
                         "it needs a dtype, a shape and two data_offsets: %s", cause.text);
    if (safetensors_read_shape(shape, entry, error))
        return error->status;
    if (begin < 0 || end < begin || (uint64_t)(end - begin) != entry->bytes)
        return error_set(error, RECURD_INVALID,
                         "its shape calls for %zu bytes, but its data_offsets are %lld and %lld",
                         entry->bytes, (long long)begin, (long long)end);
    if ((uint64_t)end > size)
        return error_set(error, RECURD_INVALID,
                         "the file is truncated, %" PRIu64 " bytes before its end",
                         (uint64_t)end - size);
    entry->offset = (size_t)begin;
    return RECURD_OK;
}

static int by_place(const void *left, const void *right)
{
    const struct safetensors_entry *a = left;
    const struct safetensors_entry *b = right;
    if (a->offset != b->offset)
        return a->offset < b->offset ? -1 : 1;
    return (a->bytes > b->bytes) - (a->bytes < b->bytes);
}

/* The format has no checksum, but demands that the tensors cover the data exactly. */
static recurd_status check_coverage(struct safetensors *file, size_t size, struct error *error)
{
    qsort(file->entries, file->count, sizeof *file->entries, by_place);
    size_t end = 0;
    for (size_t i = 0; i < file->count; i++) {
        const struct safetensors_entry *entry = &file->entries[i];
        if (entry->offset != end)
            return error_set(error, RECURD_INVALID, "tensor \"%.64s\" %s the data before it",
                             entry->name, entry->offset < end ? "overlaps" : "leaves a gap after");
        end += entry->bytes;
    }
    if (end != size)
        return error_set(error, RECURD_INVALID, "%zu bytes after the last tensor belong to none",
                         size - end);
    return RECURD_OK;
}

static recurd_status parse_entries(struct safetensors *file, size_t size, struct error *error)
{
    file->entries = calloc(json_object_size(file->header) + 1, sizeof *file->entries);
    if (!file->entries)
        return error_set(error, RECURD_NO_MEMORY, "no memory for the list of tensors");
    const char *name;
    json_t *description;
    json_object_foreach (file->header, name, description) {
        if (strcmp(name, metadata_key) == 0)
            continue;
        struct safetensors_entry *entry = &file->entries[file->count++];
        entry->name = name;
        if (parse_entry(description, size, entry, error))
            return error_wrap(error, "tensor \"%.64s\"", name);
    }
    return check_coverage(file, size, error);
}

recurd_status safetensors_parse_header(const void *bytes, size_t header_bytes, size_t size,
                                       struct safetensors *file, struct error *error)
{
    *file = (struct safetensors){0};
    if (parse_json(bytes, header_bytes, &file->header, error) ||
        check_metadata(json_object_get(file->header, metadata_key), error) ||
        parse_entries(file, size - header_bytes, error)) {
        safetensors_free(file);
        return error->status;
    }
    return RECURD_OK;
}

recurd_status safetensors_parse(const void *bytes, size_t size, struct safetensors *file,
                                struct error *error)
{
    *file = (struct safetensors){0};
    size_t start = 0;
    if (safetensors_header_bytes(bytes, size, size, &start, error) ||
        safetensors_parse_header(bytes, start, size, file, error))
        return error->status;
    for (size_t i = 0; i < file->count; i++)
        file->entries[i].data = (const char *)bytes + start + file->entries[i].offset;
    return RECURD_OK;
}

void safetensors_free(struct safetensors *file)
{
    free(file->entries);
    json_decref(file->header);
    *file = (struct safetensors){0};
}

const struct safetensors_entry *safetensors_find(const struct safetensors *file, const char *name)
{
    for (size_t i = 0; i < file->count; i++)
        if (strcmp(file->entries[i].name, name) == 0)
            return &file->entries[i];
    return NULL;
}

const char *safetensors_metadata(const struct safetensors *file, const char *key)
{
    return json_string_value(json_object_get(json_object_get(file->header, metadata_key), key));
}

json_t *safetensors_shape(const struct safetensors_entry *entry)
{
    json_t *shape = json_array();
    for (int32_t axis = 0; shape && axis < entry->rank; axis++) {
        if (json_array_append_new(shape, json_integer(entry->shape[axis])) != 0) {
            json_decref(shape);
            shape = NULL;
        }
    }
    return shape;
}

/* Returns NULL if memory runs out. */
static char *header_text(const struct safetensors_entry *entries, size_t count, json_t *metadata)
{
    json_t *header = json_pack("{s:O*}", metadata_key, metadata);
    bool failed = false;
    json_int_t end = 0;
    for (const struct safetensors_entry *entry = entries; entry < entries + count; entry++) {
        const json_int_t begin = end;
        end += (json_int_t)entry->bytes;
        json_t *description = json_pack("{s:s, s:o, s:[II]}", "dtype", entry->type, "shape",
                                        safetensors_shape(entry), "data_offsets", begin, end);
        failed |= json_object_set_new(header, entry->name, description) != 0;
    }
    char *text = failed ? NULL : json_dumps(header, JSON_COMPACT);
    json_decref(header);
    return text;
}

recurd_status safetensors_prefix(const struct safetensors_entry *entries, size_t count,
                                 json_t *metadata, size_t alignment, void **prefix, size_t *bytes,
                                 struct error *error)
{
    char *text = header_text(entries, count, metadata);
    const size_t length = text ? strlen(text) : 0;
    const size_t padded = size_round_up(LENGTH_BYTES + length, alignment) - LENGTH_BYTES;
    char *out = text ? malloc(LENGTH_BYTES + padded) : NULL;
    if (out) {
        const uint64_t declared = htole64(padded);
        memcpy(out, &declared, LENGTH_BYTES);
        memset(mempcpy(out + LENGTH_BYTES, text, length), ' ', padded - length);
    }
    free(text);
    *prefix = out;
    *bytes = LENGTH_BYTES + padded;
    return out ? RECURD_OK : error_set(error, RECURD_NO_MEMORY, "no memory for a file's header");
}
