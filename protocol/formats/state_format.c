#include "protocol/formats/state_format.h"

#include "protocol/base/dtype.h"
#include "protocol/base/size.h"

#include <endian.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

struct state_text state_format_name(size_t layer, const char *part)
{
    struct state_text name;
    snprintf(name.text, sizeof name.text, "layers.%u.%s", (unsigned)layer, part);
    return name;
}

struct state_part state_format_part(const struct state_slot *slot, size_t layer,
                                    enum state_part_kind kind, bool v_first)
{
    static const char *const names[] = {"state", "conv_window", "spare"};
    const struct op_shape *shape = &slot->layers[layer].shape;
    const struct op_layout layout = op_layout(shape);
    const struct op_part places[] = {layout.state, layout.window, layout.spare};
    const struct safetensors_entry entries[] = {
        {.type = safetensors_type(shape->state_type),
         .rank = 3,
         .shape = {shape->value_heads, v_first ? shape->value_dim : shape->key_dim,
                   v_first ? shape->key_dim : shape->value_dim}},
        {.type = "F32", .rank = 2, .shape = {shape->conv_width - 1, shape->conv_channels}},
        {.type = "U8", .rank = 1, .shape = {shape->spare_bytes}},
    };
    struct state_part part = {state_format_name(layer, names[kind]), entries[kind]};
    part.entry.offset = slot->layers[layer].offset + places[kind].offset;
    part.entry.bytes = places[kind].bytes;
    return part;
}

static struct state_text spell(uint64_t sum)
{
    struct state_text text;
    snprintf(text.text, sizeof text.text, "%016" PRIx64, sum);
    return text;
}

struct page_name_text page_name_text(const struct page_name *name)
{
    struct page_name_text hex;
    for (size_t i = 0; i < sizeof name->bytes; i++)
        snprintf(hex.text + 2 * i, 3, "%02x", name->bytes[i]);
    return hex;
}

bool page_name_parse(const char *text, struct page_name *name)
{
    if (strlen(text) != 2 * sizeof name->bytes || text[strspn(text, "0123456789abcdef")])
        return false;
    for (size_t i = 0; i < sizeof name->bytes; i++)
        name->bytes[i] = (uint8_t)strtoul((char[]){text[2 * i], text[2 * i + 1], 0}, NULL, 16);
    return true;
}

bool page_name_is_set(const struct page_name *name)
{
    return memcmp(name, &(struct page_name){0}, sizeof *name) != 0;
}

static uint64_t sum_text(const char *text, uint64_t seed)
{
    return XXH3_64bits_withSeed(text, strlen(text), seed);
}

static uint64_t seed_of(const struct safetensors_entry *entry)
{
    uint64_t shape[SAFETENSORS_MAX_RANK];
    for (int32_t axis = 0; axis < entry->rank; axis++)
        shape[axis] = htole64((uint64_t)entry->shape[axis]);
    return XXH3_64bits_withSeed(shape, (size_t)entry->rank * sizeof *shape,
                                sum_text(entry->type, sum_text(entry->name, 0)));
}

struct state_text state_format_sum_tensor(const struct safetensors_entry *entry, const void *data)
{
    return spell(XXH3_64bits_withSeed(data, entry->bytes, seed_of(entry)));
}

recurd_status state_summer_begin(struct state_summer *summer,
                                 const struct safetensors_entry *entries, size_t count,
                                 struct error *error)
{
    *summer = (struct state_summer){entries, entries + count, 0, XXH3_createState()};
    return summer->hash ? RECURD_OK
                        : error_set(error, RECURD_NO_MEMORY, "no memory for a checksum");
}

void state_summer_end(struct state_summer *summer)
{
    XXH3_freeState(summer->hash);
}

const struct safetensors_entry *state_summer_next(struct state_summer *summer, const char **data,
                                                  size_t *bytes, struct state_text *sum)
{
    if (summer->entry == summer->end)
        return NULL;
    if (summer->fed == 0)
        XXH3_64bits_reset_withSeed(summer->hash, seed_of(summer->entry));
    const size_t taken = size_min(*bytes, summer->entry->bytes - summer->fed);
    if (taken > 0) {
        XXH3_64bits_update(summer->hash, *data, taken);
        *data += taken;
        *bytes -= taken;
        summer->fed += taken;
    }
    if (summer->fed < summer->entry->bytes)
        return NULL;
    *sum = spell(XXH3_64bits_digest(summer->hash));
    summer->fed = 0;
    return summer->entry++;
}

struct state_text state_format_sum_metadata(json_t *metadata, size_t tensor_count)
{
    uint64_t sum = tensor_count;
    const char *key;
    json_t *value;
    json_object_foreach (metadata, key, value)
        if (strcmp(key, STATE_CHECKSUMS) != 0)
            sum += sum_text(json_string_value(value), sum_text(key, 0));
    return spell(sum);
}

recurd_status state_file_verify_model(const void *bytes, size_t size, struct error *error)
{
    uint64_t sum = 0;
    if (size <= sizeof sum)
        return error_set(error, RECURD_DAMAGED, "it is cut short");
    memcpy(&sum, (const char *)bytes + size - sizeof sum, sizeof sum);
    if (le64toh(sum) != XXH3_64bits(bytes, size - sizeof sum))
        return error_set(error, RECURD_DAMAGED, "it does not match its checksum");
    return RECURD_OK;
}

static void transpose_matrix(const float *from, float *to, size_t rows, size_t columns)
{
    for (size_t row = 0; row < rows; row++)
        for (size_t column = 0; column < columns; column++)
            to[column * rows + row] = from[row * columns + column];
}

recurd_status state_format_convert(struct state_elements from, struct state_elements to,
                                   const int64_t shape[3], bool transpose, struct error *error)
{
    const size_t size = (size_t)(shape[1] * shape[2]);
    float *wide = malloc(2 * size * sizeof *wide);
    if (!wide)
        return error_set(error, RECURD_NO_MEMORY, "no memory to convert a state");
    for (size_t i = 0; i < (size_t)shape[0]; i++) {
        dtype_to_f32(from.dtype, (char *)from.data + i * size * dtype_bytes(from.dtype), wide,
                     size);
        if (transpose)
            transpose_matrix(wide, wide + size, (size_t)shape[1], (size_t)shape[2]);
        dtype_from_f32(to.dtype, transpose ? wide + size : wide,
                       (char *)to.data + i * size * dtype_bytes(to.dtype), size);
    }
    free(wide);
    const size_t elements = (size_t)shape[0] * size;
    if (dtype_find_non_finite(to.dtype, to.data, elements) < elements)
        return error_set(error, RECURD_NON_FINITE, "as %s, it holds an infinity or a NaN",
                         dtype_name(to.dtype));
    return RECURD_OK;
}
