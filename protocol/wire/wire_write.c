/* The writing half of wire.h. */
#include "protocol/base/dtype.h"
#include "protocol/wire/wire.h"

#include <msgpack.h>
#include <string.h>

enum {
    FIXSTR_TAG = 0xa0, /* a short string has its length in its tag */
    FIXSTR_LENGTHS = 32
};

const struct wire_type wire_bool = {WIRE_BOOL, .bytes = sizeof(bool)};
const struct wire_type wire_int32 = {WIRE_INT32, .bytes = sizeof(int32_t)};
const struct wire_type wire_int64 = {WIRE_INT64, .bytes = sizeof(int64_t)};
const struct wire_type wire_optional = {WIRE_OPTIONAL, .bytes = sizeof(struct wire_optional)};
const struct wire_type wire_bits = {WIRE_BITS, .bytes = sizeof(uint64_t)};
const struct wire_type wire_number = {WIRE_NUMBER, .bytes = sizeof(double)};
const struct wire_type wire_text = {WIRE_TEXT, .bytes = sizeof(const char *)};
const struct wire_type wire_bytes = {WIRE_BYTES, .bytes = sizeof(struct wire_bytes)};
const struct wire_type wire_tensor = {WIRE_TENSOR, .bytes = sizeof(struct tensor)};

static int append(void *context, const char *bytes, size_t length)
{
    struct wire_writer *writer = context;
    if (bytes && length > 0 && writer->length + length <= writer->capacity)
        memcpy(writer->buffer + writer->length, bytes, length);
    writer->length += length;
    return 0;
}

static void write_text(msgpack_packer *packer, const char *text)
{
    const size_t length = text ? strlen(text) : 0;
    if (length < FIXSTR_LENGTHS) /* as every key is, and keys are most of a message */
        append(packer->data, &(char){(char)(FIXSTR_TAG | length)}, 1);
    else
        msgpack_pack_str(packer, length);
    append(packer->data, text, length);
}

static void write_bytes(msgpack_packer *packer, struct wire_bytes bytes)
{
    struct wire_writer *writer = packer->data;
    msgpack_pack_bin(packer, bytes.length);
    if (!bytes.data && writer->holes)
        writer->holes[writer->hole_count++] = writer->buffer + writer->length;
    append(writer, bytes.data, bytes.length);
}

static void write_tensor(msgpack_packer *packer, const struct tensor *tensor)
{
    msgpack_pack_map(packer, 3);
    write_text(packer, "dtype");
    write_text(packer, dtype_name(tensor->dtype));
    write_text(packer, "shape");
    msgpack_pack_array(packer, (size_t)tensor->rank);
    for (int32_t axis = 0; axis < tensor->rank; axis++)
        msgpack_pack_int64(packer, tensor->shape[axis]);
    write_text(packer, "data");
    write_bytes(packer, (struct wire_bytes){tensor->data, tensor_bytes(tensor)});
}

/* Whether a field of the struct at `parent` is other than zero. */
/* NOLINTNEXTLINE(misc-no-recursion): no deeper than the message's type */
static bool is_set(const struct wire_field *field, const void *parent)
{
    const void *value = (const char *)parent + field->offset;
    if (field->form != WIRE_ONE)
        return ((const struct wire_list *)value)->count > 0;
    switch (field->type->kind) {
    case WIRE_BOOL:
        return *(const bool *)value;
    case WIRE_INT32:
        return *(const int32_t *)value != 0;
    case WIRE_INT64:
    case WIRE_BITS:
        return *(const uint64_t *)value != 0;
    case WIRE_OPTIONAL:
        return ((const struct wire_optional *)value)->present;
    case WIRE_NUMBER:
        return *(const double *)value != 0;
    case WIRE_TEXT:
        return *(const char *const *)value != NULL;
    case WIRE_BYTES:
        return ((const struct wire_bytes *)value)->length > 0;
    case WIRE_TENSOR:
        return ((const struct tensor *)value)->rank > 0;
    case WIRE_STRUCT:
        break;
    }
    for (const struct wire_field *inner = field->type->fields(); inner->name; inner++)
        if (is_set(inner, value))
            return true;
    return false;
}

static size_t count_fields(struct wire_part part)
{
    size_t count = 0;
    if (part.value)
        for (const struct wire_field *field = part.type->fields(); field->name; field++)
            count += field->required || is_set(field, part.value);
    return count;
}

/* NOLINTBEGIN(misc-no-recursion): no deeper than the message's type */
static void write_value(msgpack_packer *packer, const struct wire_type *type, const void *value);

static void write_list(msgpack_packer *packer, const struct wire_field *field,
                       const struct wire_list *list)
{
    (field->form == WIRE_MAP ? msgpack_pack_map : msgpack_pack_array)(packer, list->count);
    for (size_t i = 0; i < list->count; i++) {
        if (field->form == WIRE_MAP)
            write_text(packer, list->names[i]);
        write_value(packer, field->type, (const char *)list->items + i * field->type->bytes);
    }
}

static void write_fields(msgpack_packer *packer, struct wire_part part)
{
    if (!part.value)
        return;
    for (const struct wire_field *field = part.type->fields(); field->name; field++) {
        const void *value = (const char *)part.value + field->offset;
        if (!field->required && !is_set(field, part.value))
            continue;
        write_text(packer, field->name);
        if (field->form == WIRE_ONE)
            write_value(packer, field->type, value);
        else
            write_list(packer, field, value);
    }
}

static void write_value(msgpack_packer *packer, const struct wire_type *type, const void *value)
{
    switch (type->kind) {
    case WIRE_BOOL:
        (*(const bool *)value ? msgpack_pack_true : msgpack_pack_false)(packer);
        break;
    case WIRE_INT32:
        msgpack_pack_int32(packer, *(const int32_t *)value);
        break;
    case WIRE_INT64:
        msgpack_pack_int64(packer, *(const int64_t *)value);
        break;
    case WIRE_OPTIONAL:
        msgpack_pack_int64(packer, ((const struct wire_optional *)value)->value);
        break;
    case WIRE_BITS:
        msgpack_pack_uint64(packer, *(const uint64_t *)value);
        break;
    case WIRE_NUMBER:
        msgpack_pack_double(packer, *(const double *)value);
        break;
    case WIRE_TEXT:
        write_text(packer, *(const char *const *)value);
        break;
    case WIRE_BYTES:
        write_bytes(packer, *(const struct wire_bytes *)value);
        break;
    case WIRE_TENSOR:
        write_tensor(packer, value);
        break;
    case WIRE_STRUCT:
        msgpack_pack_map(packer, count_fields((struct wire_part){type, value}));
        write_fields(packer, (struct wire_part){type, value});
        break;
    }
}
/* NOLINTEND(misc-no-recursion) */

void wire_write(struct wire_writer *writer, struct wire_part first, struct wire_part second)
{
    msgpack_packer packer;
    msgpack_packer_init(&packer, writer, append);
    msgpack_pack_map(&packer, count_fields(first) + count_fields(second));
    write_fields(&packer, first);
    write_fields(&packer, second);
}
