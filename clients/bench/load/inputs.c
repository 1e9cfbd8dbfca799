#include "clients/bench/load/inputs.h"

#include "kernels/reference/synth.h"
#include "protocol/base/dtype.h"

#include <stdlib.h>
#include <string.h>

static int32_t longest_request(const struct load *load)
{
    const int32_t decode = load->decode_streams ? load->batch : 1;
    return load->prefill_tokens > decode ? load->prefill_tokens : decode;
}

/* As in a model, q and k are normalised in the kernel if it can, and the gates are fp32. */
recurd_status inputs_make(struct inputs *inputs, const struct load *load, struct error *error)
{
    static const recurd_option normalise = {"use_qk_l2norm_in_kernel", 1};
    *inputs = (struct inputs){load, {load->shape, op_default_options(&load->shape)}, {normalise}};
    struct advance *advance = &inputs->advance;
    const struct op_option_spec *option;
    advance->options.qk_l2norm = !op_find_option(load->shape.kind, normalise.name, &option, error);
    inputs->option_count = advance->options.qk_l2norm;

    const struct synth synth = {load->shape, advance->options, {.seed = (uint64_t)load->seed}};
    const unsigned wanted = synth_inputs(&synth);
    for (int input = 0; input < OP_INPUT_COUNT; input++) {
        if (!(wanted & 1U << input))
            continue;
        const struct op_tensor_spec *spec = op_tensor(load->shape.kind, input);
        const recurd_dtype dtype = spec->main_type ? load->dtype : RECURD_F32;
        const int64_t rows = op_is_parameter(spec) ? 1 : longest_request(load) + INPUTS_STARTS;
        const int64_t width = synth_width(&load->shape, input);
        void *data = calloc((size_t)rows, (size_t)width * dtype_bytes(dtype));
        if (!data)
            return error_set(error, RECURD_NO_MEMORY, "no memory for the benchmark's tensors");
        synth_input(&synth, input, dtype, data, rows, width);
        advance->inputs[input] = (struct advance_tensor){data, dtype, rows > 1 ? width : 0};
    }

    inputs->prefix = calloc((size_t)load->prefix_tokens + 1, sizeof *inputs->prefix);
    if (!inputs->prefix)
        return error_set(error, RECURD_NO_MEMORY, "no memory for the shared prefix");
    for (int32_t i = 0; i < load->prefix_tokens; i++)
        inputs->prefix[i] = (uint16_t)synth_bits((uint64_t)load->seed, (uint64_t)i);
    return RECURD_OK;
}

void inputs_free(struct inputs *inputs)
{
    for (int input = 0; input < OP_INPUT_COUNT; input++)
        free((void *)inputs->advance.inputs[input].data);
    free(inputs->prefix);
    device_close(inputs->device);
}

static recurd_tensor describe(const struct advance *advance, enum op_input input, const void *data,
                              int32_t tokens)
{
    const struct op_tensor_spec *spec = op_tensor(advance->shape.kind, input);
    const struct tensor form = op_expect(spec, &advance->shape, tokens);
    recurd_tensor tensor = RECURD_INIT(recurd_tensor, .name = spec->name, .rank = form.rank,
                                       .dtype = advance->inputs[input].dtype, .data = data);
    memcpy(tensor.shape, form.shape, sizeof form.shape);
    return tensor;
}

recurd_status inputs_define(const struct inputs *inputs, recurd_client *client, struct error *error)
{
    const struct load *load = inputs->load;
    recurd_tensor parameters[OP_INPUT_COUNT];
    size_t count = 0;
    for (int input = 0; input < OP_INPUT_COUNT; input++) {
        const struct advance_tensor *tensor = &inputs->advance.inputs[input];
        if (tensor->data && tensor->token_stride == 0)
            parameters[count++] = describe(&inputs->advance, input, tensor->data, 1);
    }
    recurd_layer layer = visit_layer(&load->shape);
    layer.parameters = parameters;
    layer.parameter_count = count;
    recurd_model *model;
    if (visit_define_layers(client, load->model, &layer, load->layers, &model, error))
        return error->status;
    recurd_model_release(model);
    return RECURD_OK;
}

size_t inputs_row_bytes(const struct inputs *inputs, enum op_input input)
{
    const struct advance_tensor *tensor = &inputs->advance.inputs[input];
    return (size_t)tensor->token_stride * dtype_bytes(tensor->dtype);
}

size_t inputs_output_row_bytes(const struct inputs *inputs)
{
    const struct load *load = inputs->load;
    return (size_t)load->shape.value_heads * load->shape.value_dim * dtype_bytes(load->dtype);
}

size_t inputs_describe(const struct inputs *inputs, const char *const bases[OP_INPUT_COUNT],
                       int32_t row, int32_t tokens, recurd_tensor tensors[OP_INPUT_COUNT])
{
    size_t count = 0;
    for (int input = 0; input < OP_INPUT_COUNT; input++) {
        const size_t row_bytes = inputs_row_bytes(inputs, input);
        if (row_bytes)
            tensors[count++] =
                describe(&inputs->advance, input, bases[input] + row * row_bytes, tokens);
    }
    return count;
}

struct advance inputs_view(const struct inputs *inputs, int32_t row, int32_t tokens)
{
    struct advance view = inputs->advance;
    view.tokens = tokens;
    for (int input = 0; input < OP_INPUT_COUNT; input++)
        if (view.inputs[input].data)
            view.inputs[input].data =
                (const char *)view.inputs[input].data + row * inputs_row_bytes(inputs, input);
    return view;
}
