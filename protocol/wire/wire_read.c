/* The reading half of wire.h. */
#include "protocol/base/dtype.h"
#include "protocol/base/limits.h"
#include "protocol/base/text.h"
#include "protocol/wire/wire.h"

#include <inttypes.h>
#include <msgpack.h>
#include <stdlib.h>
#include <string.h>

enum {
    ZONE_CHUNK_BYTES = 4096
};

struct wire_document {
    msgpack_zone zone;
    msgpack_object root;
};

struct reader {
    struct wire_document *document;
    bool strict;
    struct error *error;
};

/* A tensor as it is sent. Its data is read apart, once its size is known. */
struct tensor_fields {
    const char *dtype;
    struct wire_list shape;
};

static const struct wire_field tensor_head_fields[] = {
    {"dtype", offsetof(struct tensor_fields, dtype), &wire_text, true},
    {"shape", offsetof(struct tensor_fields, shape), &wire_int64, true, WIRE_LIST},
    {0},
};
static const struct wire_field tensor_data_field[] = {{.name = "data"}, {0}};

static const char *describe(const msgpack_object *object)
{
    static const char *const nouns[] = {
        [MSGPACK_OBJECT_NIL] = "nil",
        [MSGPACK_OBJECT_BOOLEAN] = "a boolean",
        [MSGPACK_OBJECT_POSITIVE_INTEGER] = "an integer",
        [MSGPACK_OBJECT_NEGATIVE_INTEGER] = "a negative integer",
        [MSGPACK_OBJECT_FLOAT32] = "a float",
        [MSGPACK_OBJECT_FLOAT64] = "a float",
        [MSGPACK_OBJECT_STR] = "a string",
        [MSGPACK_OBJECT_BIN] = "bin",
        [MSGPACK_OBJECT_ARRAY] = "an array",
        [MSGPACK_OBJECT_MAP] = "a map",
        [MSGPACK_OBJECT_EXT] = "an extension",
    };
    return nouns[object->type];
}

static recurd_status mismatch(struct reader *reader, const msgpack_object *object,
                              const char *wanted)
{
    return error_set(reader->error, RECURD_INVALID, "expected %s, but got %s", wanted,
                     describe(object));
}

void *wire_allocate(struct wire_document *document, size_t bytes)
{
    void *memory = msgpack_zone_malloc(&document->zone, bytes);
    return memory ? memset(memory, 0, bytes) : NULL;
}

static void *allocate(struct reader *reader, size_t bytes)
{
    void *memory = wire_allocate(reader->document, bytes);
    if (!memory)
        error_set(reader->error, RECURD_NO_MEMORY, "no memory to decode the message");
    return memory;
}

static bool is_key(const msgpack_object *key, const char *name)
{
    return key->type == MSGPACK_OBJECT_STR && key->via.str.size == strlen(name) &&
           memcmp(key->via.str.ptr, name, key->via.str.size) == 0;
}

static const struct wire_field *find_field(const struct wire_field *fields,
                                           const msgpack_object *key)
{
    for (; fields && fields->name; fields++)
        if (is_key(key, fields->name))
            return fields;
    return NULL;
}

static recurd_status read_count(struct reader *reader, const msgpack_object *object, int64_t most,
                                int64_t *value)
{
    if (object->type != MSGPACK_OBJECT_POSITIVE_INTEGER)
        return mismatch(reader, object, "an integer of 0 or more");
    if (object->via.u64 > (uint64_t)most)
        return error_set(reader->error, RECURD_INVALID, "%" PRIu64 " is more than %" PRId64,
                         object->via.u64, most);
    *value = (int64_t)object->via.u64;
    return RECURD_OK;
}

static recurd_status read_number(struct reader *reader, const msgpack_object *object, double *value)
{
    if (object->type == MSGPACK_OBJECT_BOOLEAN)
        *value = object->via.boolean;
    else if (object->type == MSGPACK_OBJECT_POSITIVE_INTEGER)
        *value = (double)object->via.u64;
    else if (object->type == MSGPACK_OBJECT_NEGATIVE_INTEGER)
        *value = (double)object->via.i64;
    else if (object->type == MSGPACK_OBJECT_FLOAT32 || object->type == MSGPACK_OBJECT_FLOAT64)
        *value = object->via.f64;
    else
        return mismatch(reader, object, "a number or a boolean");
    return RECURD_OK;
}

static recurd_status read_text(struct reader *reader, const msgpack_object *object,
                               const char **text)
{
    if (object->type != MSGPACK_OBJECT_STR)
        return mismatch(reader, object, "a string");
    const msgpack_object_str *string = &object->via.str;
    if (string->size > LIMIT_TEXT_BYTES)
        return error_set(reader->error, RECURD_TOO_LARGE,
                         "the string has %u bytes, but none may have more than %d", string->size,
                         LIMIT_TEXT_BYTES);
    if (!text_is_utf8(string->ptr, string->size))
        return error_set(reader->error, RECURD_INVALID, "the string is not UTF-8, or holds a NUL");

    char *copy = allocate(reader, string->size + 1U);
    if (!copy)
        return RECURD_NO_MEMORY;
    if (string->size > 0)
        memcpy(copy, string->ptr, string->size);
    *text = copy;
    return RECURD_OK;
}

static recurd_status refuse_key(struct reader *reader, const msgpack_object *key,
                                const struct wire_field *fields, const struct wire_field *others)
{
    const char *name = NULL;
    if (read_text(reader, key, &name))
        return error_wrap(reader->error, "a key");
    error_set(reader->error, RECURD_INVALID, "there is no field \"%.64s\"", name);
    size_t offered = 0;
    for (; fields->name; fields++)
        error_offer(reader->error, offered++, fields->name);
    for (; others && others->name; others++)
        error_offer(reader->error, offered++, others->name);
    return RECURD_INVALID;
}

/* NOLINTBEGIN(misc-no-recursion): no deeper than the message's type */
static recurd_status read_field(struct reader *reader, const msgpack_object *object,
                                const struct wire_field *field, void *value);

/* Nil reads as an empty map. */
static recurd_status read_struct(struct reader *reader, const msgpack_object *object,
                                 const struct wire_field *fields, const struct wire_field *others,
                                 void *value)
{
    if (object->type != MSGPACK_OBJECT_MAP && object->type != MSGPACK_OBJECT_NIL)
        return mismatch(reader, object, "a map");

    uint32_t seen = 0;
    const uint32_t entries = object->type == MSGPACK_OBJECT_MAP ? object->via.map.size : 0;
    for (uint32_t i = 0; i < entries; i++) {
        const msgpack_object_kv *entry = &object->via.map.ptr[i];
        const struct wire_field *field = find_field(fields, &entry->key);
        if (!field && reader->strict && !find_field(others, &entry->key))
            return refuse_key(reader, &entry->key, fields, others);
        if (!field || entry->val.type == MSGPACK_OBJECT_NIL)
            continue;
        if (seen & 1U << (field - fields))
            return error_set(reader->error, RECURD_INVALID, "%s is given twice", field->name);
        seen |= 1U << (field - fields);
        if (read_field(reader, &entry->val, field, (char *)value + field->offset))
            return error_wrap(reader->error, "%s", field->name);
    }
    for (const struct wire_field *field = fields; field->name; field++)
        if (field->required && !(seen & 1U << (field - fields)))
            return error_set(reader->error, RECURD_INVALID, "%s is missing", field->name);
    return RECURD_OK;
}

static recurd_status read_tensor_data(struct reader *reader, const msgpack_object *object,
                                      struct tensor *tensor)
{
    for (uint32_t i = 0; i < object->via.map.size; i++) {
        const msgpack_object_kv *entry = &object->via.map.ptr[i];
        if (!is_key(&entry->key, "data"))
            continue;
        if (entry->val.type != MSGPACK_OBJECT_BIN)
            return mismatch(reader, &entry->val, "the data as bin");
        if (entry->val.via.bin.size != tensor_bytes(tensor))
            return error_set(reader->error, RECURD_INVALID,
                             "the data has %u bytes, but %s of shape %s takes %zu",
                             entry->val.via.bin.size, dtype_name(tensor->dtype),
                             tensor_shape_text(tensor).text, tensor_bytes(tensor));
        tensor->data = entry->val.via.bin.ptr;
        return RECURD_OK;
    }
    return error_set(reader->error, RECURD_INVALID, "data is missing");
}

static recurd_status read_tensor(struct reader *reader, const msgpack_object *object,
                                 struct tensor *tensor)
{
    struct tensor_fields head = {0};
    if (read_struct(reader, object, tensor_head_fields, tensor_data_field, &head))
        return reader->error->status;
    if (tensor_from_names(head.dtype, head.shape.items, head.shape.count, tensor, reader->error))
        return reader->error->status;
    return read_tensor_data(reader, object, tensor);
}

static recurd_status read_value(struct reader *reader, const msgpack_object *object,
                                const struct wire_type *type, void *value)
{
    int64_t count = 0;
    switch (type->kind) {
    case WIRE_BOOL:
        if (object->type != MSGPACK_OBJECT_BOOLEAN)
            return mismatch(reader, object, "a boolean");
        *(bool *)value = object->via.boolean;
        return RECURD_OK;
    case WIRE_INT32:
        if (read_count(reader, object, INT32_MAX, &count))
            return RECURD_INVALID;
        *(int32_t *)value = (int32_t)count;
        return RECURD_OK;
    case WIRE_INT64:
        return read_count(reader, object, INT64_MAX, value);
    case WIRE_OPTIONAL:
        ((struct wire_optional *)value)->present = true;
        return read_count(reader, object, INT64_MAX, &((struct wire_optional *)value)->value);
    case WIRE_BITS:
        if (object->type != MSGPACK_OBJECT_POSITIVE_INTEGER &&
            object->type != MSGPACK_OBJECT_NEGATIVE_INTEGER)
            return mismatch(reader, object, "an integer");
        *(uint64_t *)value = object->via.u64;
        return RECURD_OK;
    case WIRE_NUMBER:
        return read_number(reader, object, value);
    case WIRE_TEXT:
        return read_text(reader, object, value);
    case WIRE_BYTES:
        if (object->type != MSGPACK_OBJECT_BIN)
            return mismatch(reader, object, "bin");
        *(struct wire_bytes *)value =
            (struct wire_bytes){object->via.bin.ptr, object->via.bin.size};
        return RECURD_OK;
    case WIRE_TENSOR:
        return read_tensor(reader, object, value);
    case WIRE_STRUCT:
        break;
    }
    return read_struct(reader, object, type->fields(), NULL, value);
}

static recurd_status read_list(struct reader *reader, const msgpack_object *object,
                               const struct wire_type *item, struct wire_list *list)
{
    if (object->type != MSGPACK_OBJECT_ARRAY)
        return mismatch(reader, object, "an array");
    const size_t count = object->via.array.size;
    char *items = allocate(reader, count * item->bytes);
    if (!items)
        return RECURD_NO_MEMORY;
    for (size_t i = 0; i < count; i++)
        if (read_value(reader, &object->via.array.ptr[i], item, items + i * item->bytes))
            return error_wrap(reader->error, "entry %zu", i);
    *list = (struct wire_list){items, count, NULL};
    return RECURD_OK;
}

/* An entry whose value is nil is left out. */
static recurd_status read_map(struct reader *reader, const msgpack_object *object,
                              const struct wire_type *item, struct wire_list *list)
{
    if (object->type != MSGPACK_OBJECT_MAP)
        return mismatch(reader, object, "a map");
    const msgpack_object_map *map = &object->via.map;
    char *items = allocate(reader, map->size * item->bytes);
    const char **names = allocate(reader, map->size * sizeof *names);
    if (!items || !names)
        return RECURD_NO_MEMORY;

    size_t count = 0;
    for (uint32_t i = 0; i < map->size; i++) {
        if (read_text(reader, &map->ptr[i].key, &names[count]))
            return error_wrap(reader->error, "a key");
        if (map->ptr[i].val.type == MSGPACK_OBJECT_NIL)
            continue;
        if (read_value(reader, &map->ptr[i].val, item, items + count * item->bytes))
            return error_wrap(reader->error, "%.64s", names[count]);
        count++;
    }
    *list = (struct wire_list){items, count, names};
    return RECURD_OK;
}

static recurd_status read_field(struct reader *reader, const msgpack_object *object,
                                const struct wire_field *field, void *value)
{
    if (field->form == WIRE_ONE)
        return read_value(reader, object, field->type, value);
    return (field->form == WIRE_LIST ? read_list : read_map)(reader, object, field->type, value);
}
/* NOLINTEND(misc-no-recursion) */

recurd_status wire_read(struct wire_document *document, const struct wire_type *type,
                        const struct wire_type *others, const void **value, struct error *error)
{
    struct reader reader = {document, others != NULL, error};
    void *result = allocate(&reader, type->bytes);
    if (!result || read_struct(&reader, &document->root, type->fields(),
                               others ? others->fields() : NULL, result))
        return error->status;
    *value = result;
    return RECURD_OK;
}

recurd_status wire_parse(const void *bytes, size_t length, struct wire_document **document,
                         struct error *error)
{
    if (wire_check_framing(bytes, length, error))
        return error->status;

    struct wire_document *parsed = malloc(sizeof *parsed);
    if (!parsed || !msgpack_zone_init(&parsed->zone, ZONE_CHUNK_BYTES)) {
        free(parsed);
        return error_set(error, RECURD_NO_MEMORY, "no memory to decode the message");
    }
    if (msgpack_unpack(bytes, length, NULL, &parsed->zone, &parsed->root) !=
        MSGPACK_UNPACK_SUCCESS) {
        error_set(error, RECURD_NO_MEMORY, "no memory to decode the message");
    } else if (parsed->root.type != MSGPACK_OBJECT_MAP) {
        error_set(error, RECURD_MALFORMED, "a message is a msgpack map, but this is %s",
                  describe(&parsed->root));
    } else {
        *document = parsed;
        return RECURD_OK;
    }
    wire_free(parsed);
    return error->status;
}

void wire_free(struct wire_document *document)
{
    if (document)
        msgpack_zone_destroy(&document->zone);
    free(document);
}
