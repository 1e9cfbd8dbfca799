#include "clients/bench/harness/inputs.h"

#include "clients/bench/harness/program.h"
#include "protocol/base/dtype.h"

#include <stdlib.h>
#include <string.h>

const recurd_option inputs_l2norm_option = {"use_qk_l2norm_in_kernel", 1};

struct synth inputs_synth(const struct op_shape *shape, int32_t seed, bool l2norm)
{
    const struct op_option_spec *option;
    struct error absent;
    struct synth synth = {*shape, op_default_options(shape), {.seed = (uint64_t)seed}};
    synth.options.qk_l2norm =
        l2norm && !op_find_option(shape->kind, inputs_l2norm_option.name, &option, &absent);
    return synth;
}

void inputs_generate(struct inputs *inputs, const struct model *model, int32_t tokens, bool l2norm)
{
    const struct op_shape *shape = &model->shape;
    const struct synth synth = inputs_synth(shape, model->seed, l2norm);
    *inputs = (struct inputs){{.shape = *shape, .options = synth.options},
                              model->dtype,
                              dtype_bytes(model->dtype) * shape->value_heads * shape->value_dim};
    for (int input = 0; input < OP_INPUT_COUNT; input++) {
        if (!(synth_inputs(&synth) & 1U << input))
            continue;
        const struct op_tensor_spec *spec = op_tensor(shape->kind, input);
        const recurd_dtype dtype = spec->main_type ? model->dtype : RECURD_F32;
        const int64_t rows = op_is_parameter(spec) ? 1 : tokens + INPUTS_STARTS;
        const int64_t width = synth_width(shape, input);
        void *data = program_alloc(rows, width * dtype_bytes(dtype));
        synth_input(&synth, input, dtype, data, rows, width);
        inputs->advance.inputs[input] = (struct advance_tensor){data, dtype, rows > 1 ? width : 0};
    }
}

void inputs_free(struct inputs *inputs)
{
    for (int input = 0; input < OP_INPUT_COUNT; input++)
        free((void *)inputs->advance.inputs[input].data);
}

size_t inputs_row_bytes(const struct inputs *inputs, enum op_input input)
{
    const struct advance_tensor *tensor = &inputs->advance.inputs[input];
    return (size_t)tensor->token_stride * dtype_bytes(tensor->dtype);
}

recurd_tensor inputs_tensor(const struct inputs *inputs, enum op_input input, const void *data,
                            int32_t tokens)
{
    const struct advance *advance = &inputs->advance;
    const struct op_tensor_spec *spec = op_tensor(advance->shape.kind, input);
    const struct tensor form = op_expect(spec, &advance->shape, tokens);
    recurd_tensor tensor = RECURD_INIT(recurd_tensor, .name = spec->name, .rank = form.rank,
                                       .dtype = advance->inputs[input].dtype, .data = data);
    memcpy(tensor.shape, form.shape, sizeof form.shape);
    return tensor;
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
