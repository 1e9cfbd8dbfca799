/* Opening a state file, and checking it on its own. */
#include "protocol/base/limits.h"
#include "protocol/formats/state_format.h"

#include <stdlib.h>
#include <string.h>

static recurd_status as_damage(struct error *error)
{
    if (error->status == RECURD_INVALID)
        error->status = RECURD_DAMAGED;
    return error->status;
}

static recurd_status refuse_key(const char *key, const char *wanted, struct error *error)
{
    return error_set(error, RECURD_DAMAGED, "\"%s\" in its metadata is not %s", key, wanted);
}

/* NULL if the key is absent, or its text is not JSON. */
static json_t *load(const struct state_file *file, const char *key)
{
    const char *text = safetensors_metadata(&file->tensors, key);
    return text ? json_loads(text, JSON_DECODE_ANY | JSON_REJECT_DUPLICATES, NULL) : NULL;
}

/* -1 unless it is an integer of 0 or more. */
static int64_t as_count(const json_t *value)
{
    return json_is_integer(value) && json_integer_value(value) >= 0 ? json_integer_value(value)
                                                                    : -1;
}

static int64_t load_count(const struct state_file *file, const char *key)
{
    json_t *value = load(file, key);
    const int64_t count = as_count(value);
    json_decref(value);
    return count;
}

/* Leaves the name as it is if the key is absent. */
static recurd_status load_name(const struct state_file *file, const char *key,
                               struct page_name *name, struct error *error)
{
    const char *text = safetensors_metadata(&file->tensors, key);
    if (text && !page_name_parse(text, name))
        return refuse_key(key, "the name of a page", error);
    return RECURD_OK;
}

static bool has_format(const struct state_file *file, const char *wanted)
{
    const char *format = safetensors_metadata(&file->tensors, "format");
    return format && strcmp(format, wanted) == 0;
}

static recurd_status read_identity(struct state_file *file, struct error *error)
{
    const struct safetensors *tensors = &file->tensors;
    if (!has_format(file, STATE_FORMAT) && !has_format(file, STATE_PAGE_FORMAT))
        return error_set(error, RECURD_DAMAGED,
                         "it is safetensors, but not a state: its metadata lacks \"format\": "
                         "\"" STATE_FORMAT "\"");
    const int64_t version = load_count(file, "format_version");
    if (version < 1 || version > INT32_MAX)
        return refuse_key("format_version", "a version", error);
    file->version = (int32_t)version;
    file->model = safetensors_metadata(tensors, "model");
    file->revision = safetensors_metadata(tensors, "revision");
    file->id = safetensors_metadata(tensors, "id");
    file->salt = safetensors_metadata(tensors, "salt");
    return RECURD_OK;
}

static recurd_status compare_sum(const struct state_file *file, const char *name,
                                 struct state_text sum, struct error *error)
{
    const char *recorded = json_string_value(json_object_get(file->checksums, name));
    if (recorded && strcmp(recorded, sum.text) == 0)
        return RECURD_OK;
    const bool header = strcmp(name, STATE_METADATA) == 0;
    return error_set(error, RECURD_DAMAGED,
                     "%s%.64s does not match its checksum; to use a file that was edited on "
                     "purpose, remove \"" STATE_CHECKSUMS "\" from its metadata",
                     header ? "the header" : "tensor ", header ? "" : name);
}

/* Later versions keep this checksum, so that damage is never taken for one of them. */
static recurd_status read_checksums(struct state_file *file, struct error *error)
{
    if (!safetensors_metadata(&file->tensors, STATE_CHECKSUMS))
        return RECURD_OK;
    file->checksums = load(file, STATE_CHECKSUMS);
    if (!json_is_object(file->checksums))
        return refuse_key(STATE_CHECKSUMS, "a JSON object", error);
    json_t *metadata = json_object_get(file->tensors.header, STATE_METADATA);
    return compare_sum(file, STATE_METADATA,
                       state_format_sum_metadata(metadata, file->tensors.count), error);
}

static recurd_status read_description(struct state_file *file, struct error *error)
{
    if (file->version > STATE_FILE_VERSION)
        return error_set(error, RECURD_UNSUPPORTED,
                         "it has format version %d, but this recurd reads up to %d", file->version,
                         STATE_FILE_VERSION);
    if (!file->model)
        return refuse_key("model", "there", error);
    file->revision = file->revision ? file->revision : "";
    return RECURD_OK;
}

static recurd_status read_slot(struct state_file *file, struct error *error)
{
    const int64_t base = load_count(file, "base");
    file->base = file->version > 1 && base > 0 ? (uint64_t)base : 0;
    const char *layout = safetensors_metadata(&file->tensors, "layout");
    file->v_first = layout && strcmp(layout, "HVK") == 0;
    if (!file->v_first && !(layout && strcmp(layout, "HKV") == 0))
        return refuse_key("layout", "HKV or HVK", error);
    const int64_t snapshot_bytes = load_count(file, "image_bytes");
    if (snapshot_bytes > 0 && (size_t)snapshot_bytes <= file->data_bytes)
        file->snapshot_bytes = (size_t)snapshot_bytes;
    return RECURD_OK;
}

static recurd_status read_layer(struct state_file *file, size_t layer, const json_t *positions,
                                const json_t *drafts, struct error *error)
{
    const struct state_text name = state_format_name(layer, "state");
    const int64_t drafted = drafts ? as_count(json_array_get(drafts, layer)) : 0;
    file->positions[layer] = as_count(json_array_get(positions, layer));
    /* A leased sequence may have passed 2^62, but no token count brings it to half as much again.
     */
    if (file->positions[layer] < 0 || file->positions[layer] > INT64_MAX / 4 * 3)
        return refuse_key("positions", "a list of counts below 2^62", error);
    if (drafted < 0 || drafted > LIMIT_DRAFT_TOKENS ||
        (drafted > 0 && !state_file_draft(file, layer)))
        return refuse_key("drafted", "the length of each layer's draft", error);
    file->drafted[layer] = (int32_t)drafted;
    if (!file->base && !json_object_get(file->tensors.header, name.text))
        return error_set(error, RECURD_DAMAGED, "it has %zu positions, but no tensor %s",
                         file->layer_count, name.text);
    return RECURD_OK;
}

static recurd_status read_layers_from(struct state_file *file, const json_t *positions,
                                      const json_t *drafts, struct error *error)
{
    file->layer_count = json_array_size(positions);
    if (file->layer_count == 0 || file->layer_count > LIMIT_LAYERS)
        return refuse_key("positions", "a list with each layer's position", error);
    file->positions = calloc(file->layer_count, sizeof *file->positions);
    file->drafted = calloc(file->layer_count, sizeof *file->drafted);
    if (!file->positions || !file->drafted)
        return error_set(error, RECURD_NO_MEMORY, "no memory to read a state file");
    for (size_t layer = 0; layer < file->layer_count; layer++)
        if (read_layer(file, layer, positions, drafts, error))
            return error->status;
    return RECURD_OK;
}

static recurd_status read_layers(struct state_file *file, struct error *error)
{
    json_t *positions = load(file, "positions");
    json_t *drafts = load(file, "drafted");
    const recurd_status status = read_layers_from(file, positions, drafts, error);
    json_decref(positions);
    json_decref(drafts);
    file->operators = load(file, "operators");
    return status;
}

static recurd_status read_paging(struct state_file *file, struct error *error)
{
    const int64_t page_tokens = load_count(file, "page_tokens");
    const size_t tokens = (size_t)state_file_position(file);
    if (file->version == 1 || page_tokens <= 0)
        return RECURD_OK;
    if (page_tokens > INT32_MAX)
        return refuse_key("page_tokens", "a count below 2^31", error);
    file->paging = (struct paging){(int32_t)page_tokens, load_count(file, "token_bytes"),
                                   safetensors_metadata(&file->tensors, "page_layout")};
    file->tokens_are_paged = load_count(file, "paged_tokens") > 0;
    if (file->paging.layout && strlen(file->paging.layout) > LIMIT_TEXT_BYTES)
        return refuse_key("page_layout", "a short text", error);
    if (paging_check(&file->paging, tokens, error))
        return error->status = RECURD_DAMAGED;
    return load_name(file, "last_page", &file->below, error);
}

static bool parse_attachment(json_t *item, struct safetensors_entry *entry, struct page_name *name)
{
    json_t *shape = NULL;
    const char *page = NULL;
    struct error ignored;
    return json_unpack(item, "{s:s, s:s, s:o, s:s}", "name", &entry->name, "dtype", &entry->type,
                       "shape", &shape, "page", &page) == 0 &&
           !safetensors_read_shape(shape, entry, &ignored) && page_name_parse(page, name) &&
           page_name_is_set(name) == (entry->bytes > 0);
}

static recurd_status read_attachment_pages(struct state_file *file, struct error *error)
{
    if (file->version == 1 || !safetensors_metadata(&file->tensors, STATE_ATTACHMENT_PAGES))
        return RECURD_OK;
    file->attachment_list = load(file, STATE_ATTACHMENT_PAGES);
    const size_t count = json_array_size(file->attachment_list);
    if (count == 0 || count > LIMIT_ATTACHMENTS)
        return refuse_key(STATE_ATTACHMENT_PAGES, "a list of attachments", error);
    struct safetensors_entry *entries = file->paged_attachments = calloc(count, sizeof *entries);
    file->attachment_pages = calloc(count, sizeof *file->attachment_pages);
    if (!entries || !file->attachment_pages)
        return error_set(error, RECURD_NO_MEMORY, "no memory to read a state file");
    for (size_t i = 0; i < count; i++) {
        entries[i].offset = i > 0 ? entries[i - 1].offset + entries[i - 1].bytes : 0;
        if (!parse_attachment(json_array_get(file->attachment_list, i), &entries[i],
                              &file->attachment_pages[i]))
            return refuse_key(STATE_ATTACHMENT_PAGES, "a list of attachments", error);
    }
    file->paged_attachment_count = count;
    return RECURD_OK;
}

static recurd_status read_page(struct state_file *file, struct error *error)
{
    const struct safetensors_entry *bytes = state_file_pages(file);
    if (load_name(file, "name", &file->name, error) ||
        load_name(file, "parent", &file->below, error))
        return error->status;
    if (!page_name_is_set(&file->name) || !bytes || bytes->offset != 0 || bytes->bytes == 0)
        return error_set(error, RECURD_DAMAGED, "it is a page without a name or without bytes");
    return RECURD_OK;
}

static recurd_status read_body(struct state_file *file, struct error *error)
{
    if (has_format(file, STATE_PAGE_FORMAT))
        return read_page(file, error);
    if (read_slot(file, error) || read_layers(file, error) || read_attachment_pages(file, error))
        return error->status;
    return read_paging(file, error);
}

static recurd_status check_tokens(const struct state_file *file, struct error *error)
{
    const struct safetensors_entry *tokens = state_file_tokens(file);
    if (tokens && (strcmp(tokens->type, "I32") != 0 || tokens->rank != 1))
        return error_set(error, RECURD_DAMAGED, STATE_TOKENS " is not a list of I32");
    const struct safetensors_entry *context = state_file_context(file);
    if (context && (context->bytes % sizeof(struct context_span) != 0 ||
                    context->bytes > LIMIT_CONTEXT_RANGES * sizeof(struct context_span)))
        return error_set(error, RECURD_DAMAGED, STATE_CONTEXT " is not a list of ranges");
    return RECURD_OK;
}

recurd_status state_file_header_bytes(const void *start, size_t file_bytes, size_t *header_bytes,
                                      struct error *error)
{
    const size_t available =
        file_bytes < STATE_FILE_LENGTH_BYTES ? file_bytes : STATE_FILE_LENGTH_BYTES;
    return safetensors_header_bytes(start, available, file_bytes, header_bytes, error)
               ? as_damage(error)
               : RECURD_OK;
}

recurd_status state_file_open(const void *header, size_t header_bytes, size_t file_bytes,
                              struct state_file *file, struct error *error)
{
    *file =
        (struct state_file){.header_bytes = header_bytes, .data_bytes = file_bytes - header_bytes};
    if (safetensors_parse_header(header, header_bytes, file_bytes, &file->tensors, error))
        return as_damage(error);
    if (read_identity(file, error) || read_checksums(file, error) ||
        read_description(file, error) || read_body(file, error) || check_tokens(file, error)) {
        state_file_close(file);
        return error->status;
    }
    return RECURD_OK;
}

void state_file_close(struct state_file *file)
{
    safetensors_free(&file->tensors);
    free(file->positions);
    free(file->drafted);
    free(file->paged_attachments);
    free(file->attachment_pages);
    json_decref(file->attachment_list);
    json_decref(file->operators);
    json_decref(file->checksums);
    state_summer_end(&file->summer);
    *file = (struct state_file){0};
}

recurd_status state_file_verify(const struct state_file *file,
                                const struct safetensors_entry *entry, const void *data,
                                struct error *error)
{
    return file->checksums
               ? compare_sum(file, entry->name, state_format_sum_tensor(entry, data), error)
               : RECURD_OK;
}

recurd_status state_file_feed(struct state_file *file, const void *data, size_t bytes,
                              struct error *error)
{
    const char *next = data;
    struct state_text sum;
    if (!file->summer.hash && state_summer_begin(&file->summer, file->tensors.entries,
                                                 file->checksums ? file->tensors.count : 0, error))
        return error->status;
    for (const struct safetensors_entry *entry;
         (entry = state_summer_next(&file->summer, &next, &bytes, &sum));)
        if (compare_sum(file, entry->name, sum, error))
            return error->status;
    return RECURD_OK;
}

recurd_status state_file_parse(const void *bytes, size_t size, struct state_file *file,
                               struct error *error)
{
    size_t header_bytes = 0;
    *file = (struct state_file){0};
    if (safetensors_header_bytes(bytes, size, size, &header_bytes, error))
        return as_damage(error);
    if (state_file_open(bytes, header_bytes, size, file, error))
        return error->status;
    for (size_t i = 0; i < file->tensors.count; i++) {
        struct safetensors_entry *entry = &file->tensors.entries[i];
        entry->data = (const char *)bytes + header_bytes + entry->offset;
        if (state_file_verify(file, entry, entry->data, error)) {
            state_file_close(file);
            return error->status;
        }
    }
    return RECURD_OK;
}

int64_t state_file_position(const struct state_file *file)
{
    int64_t least = file->layer_count > 0 ? file->positions[0] : 0;
    for (size_t layer = 1; layer < file->layer_count; layer++)
        least = file->positions[layer] < least ? file->positions[layer] : least;
    return least;
}

const struct safetensors_entry *state_file_tokens(const struct state_file *file)
{
    return safetensors_find(&file->tensors, STATE_TOKENS);
}

const struct safetensors_entry *state_file_context(const struct state_file *file)
{
    return file->version > 1 ? safetensors_find(&file->tensors, STATE_CONTEXT) : NULL;
}

const struct safetensors_entry *state_file_pages(const struct state_file *file)
{
    return file->version > 1 ? safetensors_find(&file->tensors, STATE_PAGES) : NULL;
}

const struct safetensors_entry *state_file_draft(const struct state_file *file, size_t layer)
{
    return safetensors_find(&file->tensors, state_format_name(layer, "draft").text);
}

const char *state_file_attachment_name(const struct safetensors_entry *entry)
{
    const size_t length = strlen(STATE_ATTACHMENT_PREFIX);
    return strncmp(entry->name, STATE_ATTACHMENT_PREFIX, length) == 0 ? entry->name + length : NULL;
}
