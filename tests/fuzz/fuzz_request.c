/* The request decoder, and the checks of shapes and tensors that follow it. */
#include "protocol/wire/command.h"
#include "tests/fuzz/fuzz.h"

#include <stdlib.h>
#include <string.h>

static void check_layer(const struct layer_definition *layer)
{
    struct error error = {0};
    struct op_shape shape;
    struct op_call call;
    if (!fuzz_passed(command_layer_shape(layer, &shape, &error), &error))
        return;
    assert(op_layout(&shape).bytes > 0);
    op_call_init(&call, &shape);
    const struct tensor *parameters = layer->parameters.items;
    for (size_t i = 0; i < layer->parameters.count; i++)
        if (op_call_set_tensor(&call, layer->parameters.names[i], &parameters[i], &error))
            return;
    if (fuzz_passed(op_call_check_parameters(&call, &error), &error))
        fuzz_passed(op_call_check_finite(&call, &error), &error);
}

/* Here the model's name is an operator's, and a layer other than 0 has a convolution. */
static void check_advance(const struct advance_entry *entry)
{
    const struct layer_definition layer = {
        entry->model, 1, 1, 2, 2, .conv_width = entry->layer ? 2 : 0};
    struct error error = {0};
    struct op_shape shape;
    struct op_call call;
    if (command_layer_shape(&layer, &shape, &error))
        return;
    op_call_init(&call, &shape);
    const struct tensor *inputs = entry->inputs.items;
    const double *options = entry->options.items;
    for (size_t i = 0; i < entry->inputs.count; i++)
        if (op_call_set_tensor(&call, entry->inputs.names[i], &inputs[i], &error))
            return;
    for (size_t i = 0; i < entry->options.count; i++)
        if (op_call_set_option(&call, entry->options.names[i], options[i], &error))
            return;
    if (!fuzz_passed(op_call_check(&call, 0, &error), &error) ||
        !fuzz_passed(command_check_lengths(entry, call.tokens, &error), &error))
        return;
    for (size_t i = 0; i < entry->sequences.count; i++) {
        const int32_t start = command_row_start(entry, call.tokens, i);
        const int32_t tokens = command_row_start(entry, call.tokens, i + 1) - start;
        fuzz_passed(op_call_check_tokens_finite(&call, start, tokens, &error), &error);
    }
}

static void check_body(enum command command, const void *body)
{
    if (command == COMMAND_DEFINE) {
        const struct wire_list *layers = &((const struct model_definition *)body)->layers;
        for (size_t i = 0; i < layers->count; i++)
            check_layer((const struct layer_definition *)layers->items + i);
    } else if (command == COMMAND_ADVANCE) {
        const struct wire_list *advances = &((const struct advance_request *)body)->advances;
        for (size_t i = 0; i < advances->count; i++)
            check_advance((const struct advance_entry *)advances->items + i);
    }
}

/* Returns the request as the encoder writes it, or without a buffer if it is refused. */
static struct wire_writer recode(const void *bytes, size_t size)
{
    struct wire_writer writer = {0};
    struct wire_document *document = NULL;
    struct error error = {0};
    enum command command = COMMAND_HELLO;
    const void *body = NULL;
    int64_t deadline_ms = 0;
    if (fuzz_passed(wire_parse(bytes, size, &document, &error), &error) &&
        fuzz_passed(command_read_request(document, &command, &body, &deadline_ms, &error),
                    &error)) {
        check_body(command, body);
        command_write_timed_request(&writer, command, body, deadline_ms);
        writer = (struct wire_writer){malloc(writer.length), .capacity = writer.length};
        command_write_timed_request(&writer, command, body, deadline_ms);
    }
    wire_free(document);
    return writer;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    const struct wire_writer once = recode(bytes, size);
    if (!once.buffer)
        return 0;
    const struct wire_writer twice = recode(once.buffer, once.length);
    assert(twice.buffer && twice.length == once.length);
    assert(memcmp(once.buffer, twice.buffer, once.length) == 0);
    free(once.buffer);
    free(twice.buffer);
    return 0;
}
