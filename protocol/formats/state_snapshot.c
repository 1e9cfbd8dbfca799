/* From a state file's tensors to a model's slot. */
#include "protocol/base/dtype.h"
#include "protocol/formats/state_format.h"

#include <string.h>

static struct tensor_text shape_text(const struct safetensors_entry *entry)
{
    struct tensor tensor = {.rank = entry->rank < TENSOR_MAX_RANK ? entry->rank : TENSOR_MAX_RANK};
    memcpy(tensor.shape, entry->shape, sizeof tensor.shape);
    return tensor_shape_text(&tensor);
}

static recurd_status check_part(const struct state_file *file, const struct state_slot *slot,
                                size_t layer, enum state_part_kind kind, struct error *error)
{
    const struct state_part part = state_format_part(slot, layer, kind, file->v_first);
    const struct safetensors_entry *entry = safetensors_find(&file->tensors, part.name.text);
    if (!entry && part.entry.bytes == 0)
        return RECURD_OK;
    if (!entry || part.entry.bytes == 0)
        return error_set(error, RECURD_CONFLICT, "the file %s %s, unlike model \"%.128s\"",
                         entry ? "has" : "lacks", part.name.text, slot->model);
    if (entry->rank != part.entry.rank ||
        memcmp(entry->shape, part.entry.shape, sizeof entry->shape) != 0)
        return error_set(error, RECURD_CONFLICT,
                         "%s has the shape %s, but model \"%.128s\" needs %s in that layout",
                         entry->name, shape_text(entry).text, slot->model,
                         shape_text(&part.entry).text);
    recurd_dtype dtype;
    if (kind == STATE_PART_SPARE ? strcmp(entry->type, "U8") != 0
                                 : !dtype_parse(entry->type, &dtype))
        return error_set(error, RECURD_CONFLICT, "%s has the type %s, but must be %s", entry->name,
                         entry->type, kind == STATE_PART_SPARE ? "U8" : "F32, F16 or BF16");
    return RECURD_OK;
}

recurd_status state_file_check_slot(const struct state_file *file, const struct state_slot *slot,
                                    struct error *error)
{
    if (strcmp(file->model, slot->model) != 0)
        return error_set(error, RECURD_CONFLICT, "the file is of model \"%.128s\", not \"%.128s\"",
                         file->model, slot->model);
    if (strcmp(file->revision, slot->revision) != 0)
        return error_set(error, RECURD_CONFLICT,
                         "the file is of revision \"%.128s\", but model \"%.128s\" has \"%.128s\"",
                         file->revision, slot->model, slot->revision);
    if (file->layer_count != slot->layer_count)
        return error_set(error, RECURD_CONFLICT,
                         "the file has %zu layers, but model \"%.128s\" has %zu", file->layer_count,
                         slot->model, slot->layer_count);
    for (size_t layer = 0; layer < slot->layer_count; layer++) {
        const char *ours = op_describe(slot->layers[layer].shape.kind)->name;
        const char *theirs = json_string_value(json_array_get(file->operators, layer));
        if (theirs && strcmp(theirs, ours) != 0)
            return error_set(error, RECURD_CONFLICT,
                             "layer %zu is %.64s in the file, but %s in model \"%.128s\"", layer,
                             theirs, ours, slot->model);
        for (enum state_part_kind kind = 0; kind < STATE_PART_COUNT; kind++)
            if (check_part(file, slot, layer, kind, error))
                return error->status;
    }
    return RECURD_OK;
}

bool state_file_has_snapshot(const struct state_file *file, const struct state_slot *slot)
{
    if (file->snapshot_bytes != slot->bytes || file->v_first)
        return false;
    for (size_t layer = 0; layer < slot->layer_count; layer++) {
        for (enum state_part_kind kind = 0; kind < STATE_PART_COUNT; kind++) {
            const struct state_part part = state_format_part(slot, layer, kind, false);
            const struct safetensors_entry *entry =
                part.entry.bytes > 0 ? safetensors_find(&file->tensors, part.name.text) : NULL;
            if (entry &&
                (entry->offset != part.entry.offset || strcmp(entry->type, part.entry.type) != 0))
                return false;
        }
    }
    return true;
}

static recurd_status place_part(const struct state_file *file, const struct state_part *part,
                                char *snapshot, struct error *error)
{
    const struct safetensors_entry *entry = safetensors_find(&file->tensors, part->name.text);
    struct state_elements from = {.data = (void *)entry->data};
    struct state_elements to = {.data = snapshot + part->entry.offset};
    if (!dtype_parse(entry->type, &from.dtype) || !dtype_parse(part->entry.type, &to.dtype)) {
        memcpy(to.data, from.data, entry->bytes);
        return RECURD_OK;
    }
    const bool state = entry->rank == 3;
    const int64_t window[3] = {1, entry->shape[0], entry->shape[1]};
    if (state_format_convert(from, to, state ? entry->shape : window, state && file->v_first,
                             error))
        return error_wrap(error, "%s", entry->name);
    return RECURD_OK;
}

recurd_status state_file_make_snapshot(const struct state_file *file, const struct state_slot *slot,
                                       void *snapshot, struct error *error)
{
    memset(snapshot, 0, slot->bytes);
    for (size_t layer = 0; layer < slot->layer_count; layer++) {
        for (enum state_part_kind kind = 0; kind < STATE_PART_COUNT; kind++) {
            const struct state_part part = state_format_part(slot, layer, kind, false);
            if (part.entry.bytes > 0 && place_part(file, &part, snapshot, error))
                return error->status;
        }
    }
    return RECURD_OK;
}
