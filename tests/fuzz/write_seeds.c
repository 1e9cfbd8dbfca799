/*
 * Writes seeds from the protocol's own tables, so that every command, field and operator has one.
 * They go into the folders request and state_file of the current one.
 */
#include "protocol/formats/state_format.h"
#include "protocol/wire/command.h"
#include "tests/fuzz/sample_slot.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const float zeros[SAMPLE_SLOT_BYTES];

static void save(const char *folder, const void *head, size_t head_bytes, const void *rest,
                 size_t rest_bytes)
{
    static int count;
    char path[64];
    snprintf(path, sizeof path, "%s/seed-%d", folder, count++);
    FILE *file = fopen(path, "wb");
    if (!file || fwrite(head, 1, head_bytes, file) != head_bytes ||
        fwrite(rest, 1, rest_bytes, file) != rest_bytes || fclose(file) != 0) {
        perror(path);
        exit(EXIT_FAILURE);
    }
}

static void save_request(enum command command, const void *body)
{
    static char bytes[1 << 14];
    struct wire_writer writer = {bytes, .capacity = sizeof bytes};
    command_write_timed_request(&writer, command, body, 1000);
    assert(writer.length <= writer.capacity);
    save("request", bytes, writer.length, "", 0);
}

static void *allocate(size_t bytes)
{
    static max_align_t memory[1 << 12];
    static size_t used;
    void *start = &memory[used];
    used += bytes / sizeof memory[0] + 1;
    assert(used <= sizeof memory / sizeof memory[0]);
    return start;
}

/* NOLINTNEXTLINE(misc-no-recursion): as deep as the tables are */
static void fill(const struct wire_type *type, void *value)
{
    static const char *const names[] = {"q"};
    switch (type->kind) {
    case WIRE_TEXT:
        *(const char **)value = "fp32";
        break;
    case WIRE_BYTES:
        *(struct wire_bytes *)value = (struct wire_bytes){zeros, 4};
        break;
    case WIRE_TENSOR:
        *(struct tensor *)value = (struct tensor){RECURD_F32, 2, {1, 2}, zeros};
        break;
    case WIRE_STRUCT:
        for (const struct wire_field *field = type->fields(); field->name; field++) {
            void *member = (char *)value + field->offset;
            void *item = field->form == WIRE_ONE ? member : allocate(field->type->bytes);
            fill(field->type, item);
            if (field->form != WIRE_ONE)
                *(struct wire_list *)member = (struct wire_list){item, 1, names};
        }
        break;
    default: /* a number, a flag or an optional, for each of which this is not zero */
        *(char *)value = 1;
    }
}

static void save_operator(enum op_kind kind)
{
    const struct op_descriptor *op = op_describe(kind);
    const struct op_shape shape = {kind, 1, 1, 2, 2};
    const struct op_options defaults = op_default_options(&shape);
    const char *tensor_names[OP_INPUT_COUNT];
    struct tensor tensors[OP_INPUT_COUNT];
    const char *option_names[OP_MAX_OPTIONS];
    double options[OP_MAX_OPTIONS];
    size_t count = 0;
    for (const struct op_tensor_spec *spec = op->tensors; spec < op->tensors + op->tensor_count;
         spec++) {
        if (!op_is_own(spec))
            continue;
        tensor_names[count] = spec->name;
        tensors[count] = op_expect(spec, &shape, 2);
        tensors[count++].data = zeros;
    }
    for (size_t i = 0; i < op->option_count; i++) {
        option_names[i] = op->options[i].name;
        options[i] = op_option_value(&op->options[i], &defaults);
    }
    const struct claim claims[] = {{"a", 1, {true, 0}}, {"b", 1, {true, 0}}};
    const struct advance_entry entry = {
        .model = op->name,
        .sequences = {claims, 2},
        .cu_seqlens = {(const int32_t[]){0, 1, 2}, 3},
        .inputs = {tensors, count, tensor_names},
        .options = {options, op->option_count, option_names},
    };
    save_request(COMMAND_ADVANCE, &(struct advance_request){.advances = {&entry, 1}});

    struct layer_definition layer = command_describe_layer(&shape);
    layer.parameters = (struct wire_list){&tensors[count - 1], 1, &tensor_names[count - 1]};
    save_request(COMMAND_DEFINE, &(struct model_definition){"m", "r", {&layer, 1}});
}

/* As it is, and in the target's other form without the checksums, which no mutation would pass. */
static void save_state_file(const char *file, size_t bytes)
{
    uint64_t length = 0;
    memcpy(&length, file, sizeof length);
    save("state_file", file, bytes, "", 0);
    json_t *header = json_loadb(file + sizeof length, length, 0, NULL);
    json_object_del(json_object_get(header, STATE_METADATA), STATE_CHECKSUMS);
    char *text = json_dumps(header, JSON_COMPACT);
    assert(text);
    save("state_file", text, strlen(text) + 1, file + sizeof length + length,
         bytes - sizeof length - length);
    free(text);
    json_decref(header);
}

static recurd_status save_state_files(struct error *error)
{
    const struct safetensors_entry attachment = {"kv", "F32", 1, {2}, zeros, 8};
    struct state_contents contents = {sample_slot, zeros, "id", "salt", zeros, 2, &attachment, 1};
    for (int v_first = 0; v_first < 2; v_first++) {
        void *file = NULL;
        size_t bytes = 0;
        if (state_file_export(&contents, v_first, v_first ? &(recurd_dtype){RECURD_F16} : NULL,
                              &file, &bytes, error))
            return error->status;
        save_state_file(file, bytes);
        free(file);
    }

    static char stored[4 * STATE_FILE_ALIGNMENT];
    struct state_layer layers[SAMPLE_LAYERS] = {sample_layers[0], sample_layers[1]};
    layers[0].draft = (struct state_draft){1, zeros, 16};
    contents.slot.layers = layers;
    struct state_writer *writer = NULL;
    size_t header_bytes = 0;
    size_t data_bytes = 0;
    if (state_writer_begin(&contents, &writer, &header_bytes, &data_bytes, error))
        return error->status;
    assert(header_bytes + data_bytes <= sizeof stored);
    state_writer_feed(writer, stored + header_bytes, data_bytes);
    const recurd_status status = state_writer_finish(writer, stored, error);
    state_writer_free(writer);
    if (status == RECURD_OK)
        save_state_file(stored, header_bytes + data_bytes);
    return status;
}

int main(void)
{
    for (enum command command = 0; command < COMMAND_COUNT; command++) {
        void *body = allocate(command_table[command].request->bytes);
        fill(command_table[command].request, body);
        save_request(command, body);
    }
    for (enum op_kind kind = 0; kind < OP_KIND_COUNT; kind++)
        save_operator(kind);
    struct error error;
    if (save_state_files(&error) == RECURD_OK)
        return EXIT_SUCCESS;
    fprintf(stderr, "write_seeds: %s\n", error.message);
    return EXIT_FAILURE;
}
