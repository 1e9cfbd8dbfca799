#include "tests/support/chunk.h"

#include "kernels/reference/reference.h"
#include "tests/support/session.h"

#include <stdlib.h>

struct chunk chunk_make(const struct op_shape *shape, recurd_dtype dtype, int32_t tokens,
                        const struct synth_recipe *recipe, const struct op_options *options)
{
    const struct op_descriptor *op = op_describe(shape->kind);
    struct chunk chunk = {0};
    op_call_init(&chunk.call, shape);
    if (options)
        chunk.call.options = *options;
    chunk.call.options.householders = op_default_options(shape).householders;
    const struct synth synth = {*shape, chunk.call.options, *recipe};

    for (size_t i = 0; i < op->tensor_count; i++) {
        const struct op_tensor_spec *spec = &op->tensors[i];
        if (!(synth_inputs(&synth) & 1U << spec->input))
            continue;
        struct tensor *input = &chunk.call.inputs[spec->input];
        *input = op_expect(spec, shape, tokens);
        input->dtype = spec->main_type ? dtype : RECURD_F32;
        void *data = malloc(tensor_bytes(input));
        synth_input(&synth, spec->input, input->dtype, data, op_is_parameter(spec) ? 1 : tokens,
                    synth_width(shape, spec->input));
        input->data = data;
    }
    struct error error;
    assert_int_equal(op_call_check(&chunk.call, 0, &error), RECURD_OK);
    chunk.output = malloc(tensor_bytes(&chunk.call.output));
    memset(chunk.output, 0xff, tensor_bytes(&chunk.call.output)); /* NaN in every type */
    return chunk;
}

struct chunk chunk_usual(const struct op_shape *shape, recurd_dtype dtype, int32_t tokens,
                         uint64_t seed)
{
    return chunk_make(shape, dtype, tokens, &(struct synth_recipe){.seed = seed}, NULL);
}

void chunk_free(struct chunk *chunk)
{
    for (size_t input = 0; input < OP_INPUT_COUNT; input++)
        free((void *)chunk->call.inputs[input].data);
    free(chunk->output);
}

float *chunk_floats(const struct chunk *chunk, enum op_input input)
{
    assert_int_equal(chunk->call.inputs[input].dtype, RECURD_F32);
    return (float *)chunk->call.inputs[input].data;
}

static struct tensor input_of(const struct chunk *chunk, const struct op_tensor_spec *spec,
                              struct span span)
{
    const struct tensor *whole = &chunk->call.inputs[spec->input];
    return op_is_parameter(spec) || whole->rank == 0 ? *whole
                                                     : tensor_rows(whole, span.first, span.count);
}

static char *output_of(const struct chunk *chunk, struct span span)
{
    return chunk->output + (size_t)span.first * tensor_row_bytes(&chunk->call.output);
}

void chunk_prepare(struct chunk_call *call, const struct chunk *chunk, recurd_sequence *sequence,
                   struct span span)
{
    const struct op_descriptor *op = op_describe(chunk->call.shape.kind);
    call->sequence = sequence;
    call->report = (recurd_advance_report){.size = sizeof call->report};
    call->args =
        RECURD_INIT(recurd_advance_args, .sequences = &call->sequence, .sequence_count = 1,
                    .inputs = call->inputs, .options = call->options,
                    .option_count = op->option_count, .output = output_of(chunk, span),
                    .output_bytes = (size_t)span.count * tensor_row_bytes(&chunk->call.output),
                    .report = &call->report);
    for (size_t i = 0; i < op->tensor_count; i++) {
        const struct tensor input = input_of(chunk, &op->tensors[i], span);
        if (input.rank == 0)
            continue;
        recurd_tensor *tensor = &call->inputs[call->args.input_count++];
        *tensor = RECURD_INIT(recurd_tensor, .name = op->tensors[i].name, .dtype = input.dtype,
                              .rank = input.rank, .data = input.data);
        memcpy(tensor->shape, input.shape, sizeof tensor->shape);
    }
    for (size_t i = 0; i < op->option_count; i++)
        call->options[i] = (recurd_option){op->options[i].name,
                                           op_option_value(&op->options[i], &chunk->call.options)};
}

recurd_status chunk_advance(const struct chunk *chunk, recurd_sequence *sequence, struct span span)
{
    struct chunk_call call;
    chunk_prepare(&call, chunk, sequence, span);
    return recurd_advance(&call.args);
}

void chunk_compare(const struct chunk *chunk, struct span span, const float *state,
                   struct accuracy *of_outputs, struct accuracy *of_state)
{
    const struct op_call *call = &chunk->call;
    const struct op_descriptor *op = op_describe(call->shape.kind);
    const int32_t cu_seqlens[] = {0, span.count};
    struct advance advance = {call->shape, call->options, .cu_seqlens = cu_seqlens, .sequences = 1,
                              .tokens = span.count};
    for (size_t i = 0; i < op->tensor_count; i++) {
        const struct tensor input = input_of(chunk, &op->tensors[i], span);
        advance.inputs[op->tensors[i].input] = (struct advance_tensor){
            input.data, input.dtype, call->token_strides[op->tensors[i].input]};
    }
    advance_unpack(&advance);

    const size_t state_count = session_state_bytes(&call->shape) / sizeof(float);
    const size_t output_count = (size_t)span.count * tensor_row_elements(&call->output);
    const struct reference_result want = {.head_count = call->shape.value_heads,
                                          .states = calloc(state_count, sizeof(double)),
                                          .outputs = calloc(output_count + 1, sizeof(double))};
    reference_advance(&advance, &want);
    *of_outputs = *of_state = (struct accuracy){0};
    accuracy_add(of_outputs, call->output.dtype, output_of(chunk, span), want.outputs,
                 output_count);
    if (state)
        accuracy_add(of_state, RECURD_F32, state, want.states, state_count);
    free(want.states);
    free(want.outputs);
}

void chunk_verify(const struct chunk *chunk, struct span span, recurd_sequence *sequence,
                  size_t layer)
{
    struct accuracy of_outputs;
    struct accuracy of_state;
    float *state = session_state(sequence, &chunk->call.shape, layer);
    chunk_compare(chunk, span, state, &of_outputs, &of_state);
    free(state);

    const struct accuracy_bounds bounds = accuracy_bounds(chunk->call.output.dtype, chunk->hard);
    if (!accuracy_within(&of_outputs, bounds.output) || !accuracy_within(&of_state, bounds.state))
        fail_msg("%s is off by %g in its outputs and %g in its state; the bounds are %g and %g",
                 recurd_sequence_id(sequence), accuracy_error(&of_outputs),
                 accuracy_error(&of_state), bounds.output, bounds.state);
    assert_int_equal(session_position(sequence, layer), span.count);
}
