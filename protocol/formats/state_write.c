/* Writing state files: to be stored, with the slot's snapshot, and to be exported, without. */
#include "protocol/formats/state_format.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    EXPORT_ALIGNMENT = 64,
    TENSORS_PER_LAYER = 2 * STATE_PART_COUNT + 1 /* each part, the gap before it, and a draft */
};

/* The tensors of a file, in order. Their texts, and states that were converted, belong to it. */
struct listing {
    const struct state_contents *contents; /* until the metadata has been made */
    bool v_first;
    struct safetensors_entry *entries;
    void **converted;
    size_t count;
    json_t *metadata;
    json_t *sums;
    bool failed; /* for lack of memory */
};

struct state_writer {
    struct listing listing;
    struct state_summer summer;
    size_t header_bytes;
};

static recurd_status no_memory(struct error *error)
{
    error_set(error, RECURD_NO_MEMORY, "no memory to write a state file");
    return RECURD_NO_MEMORY;
}

static bool begin(struct listing *listing, const struct state_contents *contents, bool v_first)
{
    const size_t most =
        contents->slot.layer_count * TENSORS_PER_LAYER + contents->attachment_count + 4;
    *listing = (struct listing){contents, v_first, calloc(most, sizeof *listing->entries),
                                .converted = calloc(most, sizeof *listing->converted)};
    return listing->entries && listing->converted;
}

static void end(struct listing *listing)
{
    for (size_t i = 0; i < listing->count; i++) {
        free((char *)listing->entries[i].name);
        free(listing->converted[i]);
    }
    free(listing->entries);
    free((void *)listing->converted);
    json_decref(listing->metadata);
    json_decref(listing->sums);
}

static void add(struct listing *listing, const char *prefix, const char *name,
                struct safetensors_entry entry)
{
    char *joined = NULL;
    if (asprintf(&joined, "%s%s%c%s", prefix, name, 0, entry.type) < 0) {
        listing->failed = true;
        return;
    }
    entry.name = joined;
    entry.type = joined + strlen(joined) + 1;
    listing->entries[listing->count++] = entry;
}

static struct safetensors_entry plain_bytes(const void *data, size_t bytes)
{
    return (struct safetensors_entry){
        .type = "U8", .rank = 1, .shape = {(int64_t)bytes}, .data = data, .bytes = bytes};
}

/* The format allows no gaps, so what lies between the parts is a tensor too. */
static void add_padding(struct listing *listing, size_t from, size_t to)
{
    struct state_text number;
    assert(from <= to);
    snprintf(number.text, sizeof number.text, "%zu", from);
    if (from < to)
        add(listing, "padding.", number.text, plain_bytes(NULL, to - from));
}

/* A stored file is padded, and its data is not at hand. */
static void add_layers(struct listing *listing, bool padded)
{
    const struct state_slot *slot = &listing->contents->slot;
    size_t covered = 0;
    for (size_t layer = 0; layer < slot->layer_count; layer++) {
        for (enum state_part_kind kind = 0; kind < STATE_PART_COUNT; kind++) {
            struct state_part part = state_format_part(slot, layer, kind, false);
            if (part.entry.bytes == 0)
                continue;
            if (padded)
                add_padding(listing, covered, part.entry.offset);
            else
                part.entry.data = (const char *)listing->contents->snapshot + part.entry.offset;
            add(listing, "", part.name.text, part.entry);
            covered = part.entry.offset + part.entry.bytes;
        }
    }
    if (padded)
        add_padding(listing, covered, slot->bytes);
}

static void add_extras(struct listing *listing)
{
    const struct state_contents *contents = listing->contents;
    if (contents->page_bytes > 0)
        add(listing, "", STATE_PAGES, plain_bytes(contents->pages, contents->page_bytes));
    const bool holds_attachments = !contents->base && !contents->attachment_pages;
    for (size_t i = 0; i < contents->attachment_count && holds_attachments; i++)
        add(listing, STATE_ATTACHMENT_PREFIX, contents->attachments[i].name,
            contents->attachments[i]);
    if (contents->token_count > 0)
        add(listing, "", STATE_TOKENS,
            (struct safetensors_entry){.type = "I32",
                                       .rank = 1,
                                       .shape = {(int64_t)contents->token_count},
                                       .data = contents->tokens,
                                       .bytes = contents->token_count * sizeof(int32_t)});
    if (contents->context.count > 0)
        add(listing, "", STATE_CONTEXT,
            plain_bytes(contents->context.spans,
                        contents->context.count * sizeof *contents->context.spans));
    for (size_t layer = 0; layer < contents->slot.layer_count; layer++) {
        const struct state_draft *draft = &contents->slot.layers[layer].draft;
        if (draft->tokens > 0)
            add(listing, "", state_format_name(layer, "draft").text,
                plain_bytes(draft->data, draft->bytes));
    }
}

/* Metadata holds only strings, so anything else goes in as its JSON. Takes `value`. */
static bool set_json(json_t *metadata, const char *key, json_t *value)
{
    char *text = json_dumps(value, JSON_COMPACT | JSON_ENCODE_ANY);
    const bool set = text && json_object_set_new(metadata, key, json_string(text)) == 0;
    free(text);
    json_decref(value);
    return set;
}

static bool describe_layers(json_t *metadata, const struct state_slot *slot)
{
    json_t *operators = json_array();
    json_t *positions = json_array();
    json_t *drafted = json_array();
    bool made = true;
    for (const struct state_layer *layer = slot->layers; layer < slot->layers + slot->layer_count;
         layer++)
        made &=
            !json_array_append_new(operators, json_string(op_describe(layer->shape.kind)->name)) &&
            !json_array_append_new(positions, json_integer(layer->position)) &&
            !json_array_append_new(drafted, json_integer(layer->draft.tokens));
    made &= set_json(metadata, "operators", operators);
    made &= set_json(metadata, "positions", positions);
    made &= set_json(metadata, "drafted", drafted);
    return made;
}

static void note_sum(struct listing *listing, const char *name, struct state_text sum)
{
    listing->failed |= json_object_set_new(listing->sums, name, json_string(sum.text)) != 0;
}

static bool set_text(json_t *metadata, const char *key, const char *text)
{
    return !text || json_object_set_new(metadata, key, json_string(text)) == 0;
}

/* Leaves out a count that is 0, and a name that is not set. */
static bool set_count(json_t *metadata, const char *key, uint64_t count)
{
    return count == 0 || set_json(metadata, key, json_integer((json_int_t)count));
}

static bool set_name(json_t *metadata, const char *key, const struct page_name *name)
{
    return !page_name_is_set(name) || set_text(metadata, key, page_name_text(name).text);
}

static bool describe_attachments(json_t *metadata, const struct state_contents *contents)
{
    if (!contents->attachment_pages || contents->base)
        return true;
    json_t *list = json_array();
    bool made = true;
    for (size_t i = 0; i < contents->attachment_count; i++) {
        const struct safetensors_entry *entry = &contents->attachments[i];
        made &= !json_array_append_new(
            list, json_pack("{s:s, s:s, s:o, s:s}", "name", entry->name, "dtype", entry->type,
                            "shape", safetensors_shape(entry), "page",
                            page_name_text(&contents->attachment_pages[i]).text));
    }
    return set_json(metadata, STATE_ATTACHMENT_PAGES, list) && made;
}

static bool describe_page(json_t *metadata, const struct state_contents *contents)
{
    return set_name(metadata, "name", &contents->name) &&
           set_name(metadata, "parent", &contents->below);
}

static bool describe_state(json_t *metadata, const struct listing *listing, size_t snapshot_bytes)
{
    const struct state_contents *contents = listing->contents;
    return set_text(metadata, "id", contents->id) && set_text(metadata, "salt", contents->salt) &&
           set_text(metadata, "layout", listing->v_first ? "HVK" : "HKV") &&
           set_count(metadata, "base", contents->base) &&
           describe_layers(metadata, &contents->slot) &&
           set_count(metadata, "image_bytes", snapshot_bytes) &&
           describe_attachments(metadata, contents) &&
           set_name(metadata, "last_page", &contents->below) &&
           set_count(metadata, "page_tokens", (uint64_t)contents->paging.page_tokens) &&
           set_count(metadata, "token_bytes", (uint64_t)contents->paging.token_bytes) &&
           set_text(metadata, "page_layout", contents->paging.layout) &&
           set_count(metadata, "paged_tokens", contents->tokens_are_paged);
}

static void make_metadata(struct listing *listing, size_t snapshot_bytes)
{
    const struct state_contents *contents = listing->contents;
    const bool is_page = page_name_is_set(&contents->name);
    const bool is_plain = !is_page && !contents->base && contents->paging.page_tokens == 0 &&
                          contents->context.count == 0 && !contents->attachment_pages;
    json_t *metadata =
        json_pack("{s:s, s:s, s:s}", "format", is_page ? STATE_PAGE_FORMAT : STATE_FORMAT, "model",
                  contents->slot.model, "revision", contents->slot.revision);
    listing->failed |=
        !metadata || !set_count(metadata, "format_version", is_plain ? 1 : STATE_FILE_VERSION) ||
        !(is_page ? describe_page(metadata, contents)
                  : describe_state(metadata, listing, snapshot_bytes)) ||
        (contents->notes && json_object_update_missing(metadata, contents->notes) != 0);
    listing->metadata = metadata;
    listing->sums = json_object();
    listing->contents = NULL;
    note_sum(listing, STATE_METADATA, state_format_sum_metadata(metadata, listing->count));
}

static recurd_status make_header(const struct listing *listing, size_t alignment, void **header,
                                 size_t *bytes, struct error *error)
{
    *header = NULL;
    if (listing->failed ||
        !set_json(listing->metadata, STATE_CHECKSUMS, json_incref(listing->sums)))
        return no_memory(error);
    return safetensors_prefix(listing->entries, listing->count, listing->metadata, alignment,
                              header, bytes, error);
}

static size_t count_bytes(const struct listing *listing)
{
    size_t bytes = 0;
    for (size_t i = 0; i < listing->count; i++)
        bytes += listing->entries[i].bytes;
    return bytes;
}

/* Checksums have a fixed width, so a header with wrong ones has the right length. */
static recurd_status measure(struct state_writer *self, const struct state_contents *contents,
                             struct error *error)
{
    struct listing *listing = &self->listing;
    if (!begin(listing, contents, false))
        return no_memory(error);
    if (!contents->base)
        add_layers(listing, true);
    add_extras(listing);
    make_metadata(listing, contents->base ? 0 : contents->slot.bytes);
    for (size_t i = 0; i < listing->count; i++)
        note_sum(listing, listing->entries[i].name, (struct state_text){"0000000000000000"});
    void *header = NULL;
    if (make_header(listing, STATE_FILE_ALIGNMENT, &header, &self->header_bytes, error))
        return error->status;
    free(header);
    return state_summer_begin(&self->summer, listing->entries, listing->count, error);
}

recurd_status state_writer_begin(const struct state_contents *contents,
                                 struct state_writer **writer, size_t *header_bytes,
                                 size_t *data_bytes, struct error *error)
{
    struct state_writer *self = calloc(1, sizeof *self);
    *writer = NULL;
    if (!self)
        return no_memory(error);
    if (measure(self, contents, error)) {
        state_writer_free(self);
        return error->status;
    }
    *writer = self;
    *header_bytes = self->header_bytes;
    *data_bytes = count_bytes(&self->listing);
    return RECURD_OK;
}

void state_writer_feed(struct state_writer *writer, const void *data, size_t bytes)
{
    const char *next = data;
    struct state_text sum;
    for (const struct safetensors_entry *entry;
         (entry = state_summer_next(&writer->summer, &next, &bytes, &sum));)
        note_sum(&writer->listing, entry->name, sum);
    assert(bytes == 0);
}

recurd_status state_writer_finish(struct state_writer *writer, void *header, struct error *error)
{
    void *made = NULL;
    size_t bytes = 0;
    assert(writer->summer.entry == writer->summer.end);
    if (make_header(&writer->listing, STATE_FILE_ALIGNMENT, &made, &bytes, error))
        return error->status;
    assert(made && bytes == writer->header_bytes);
    memcpy(header, made, bytes);
    free(made);
    return RECURD_OK;
}

void state_writer_free(struct state_writer *writer)
{
    if (!writer)
        return;
    end(&writer->listing);
    state_summer_end(&writer->summer);
    free(writer);
}

/* Until the extras are added, the states are the only tensors of rank 3. */
static recurd_status convert_states(struct listing *listing, const recurd_dtype *dtype,
                                    struct error *error)
{
    const struct state_layer *layer = listing->contents->slot.layers;
    for (size_t i = 0; i < listing->count && !listing->failed; i++) {
        struct safetensors_entry *entry = &listing->entries[i];
        if (entry->rank != 3)
            continue;
        const struct state_elements from = {layer++->shape.state_type, (void *)entry->data};
        struct state_elements to = {dtype ? *dtype : from.dtype, NULL};
        if (to.dtype == from.dtype && !listing->v_first)
            continue;
        const int64_t shape[3] = {entry->shape[0], entry->shape[1], entry->shape[2]};
        entry->type = safetensors_type(to.dtype);
        entry->shape[1] = shape[listing->v_first ? 2 : 1];
        entry->shape[2] = shape[listing->v_first ? 1 : 2];
        safetensors_measure(entry, error);
        entry->data = to.data = listing->converted[i] = malloc(entry->bytes);
        if (!to.data)
            return no_memory(error);
        if (state_format_convert(from, to, shape, listing->v_first, error))
            return error_wrap(error, "%s", entry->name);
    }
    return RECURD_OK;
}

static recurd_status export(struct listing *listing, const recurd_dtype *dtype, void **file,
                            size_t *bytes, struct error *error)
{
    add_layers(listing, false);
    if (convert_states(listing, dtype, error))
        return error->status;
    add_extras(listing);
    make_metadata(listing, 0);
    for (const struct safetensors_entry *entry = listing->entries;
         entry < listing->entries + listing->count; entry++)
        note_sum(listing, entry->name, state_format_sum_tensor(entry, entry->data));
    void *header = NULL;
    size_t header_bytes = 0;
    if (make_header(listing, EXPORT_ALIGNMENT, &header, &header_bytes, error))
        return error->status;

    *bytes = header_bytes + count_bytes(listing);
    assert(*bytes > 0);
    *file = realloc(header, *bytes);
    if (!*file) {
        free(header);
        return no_memory(error);
    }
    char *to = (char *)*file + header_bytes;
    for (size_t i = 0; i < listing->count; i++)
        if (listing->entries[i].bytes > 0)
            to = mempcpy(to, listing->entries[i].data, listing->entries[i].bytes);
    return RECURD_OK;
}

recurd_status state_file_export(const struct state_contents *contents, bool v_first,
                                const recurd_dtype *dtype, void **file, size_t *bytes,
                                struct error *error)
{
    struct listing listing;
    *file = NULL;
    const recurd_status status = begin(&listing, contents, v_first)
                                     ? export(&listing, dtype, file, bytes, error)
                                     : no_memory(error);
    end(&listing);
    return status;
}
