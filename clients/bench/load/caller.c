#include "clients/bench/load/caller.h"

#include "kernels/reference/reference.h"
#include "kernels/reference/synth.h"
#include "protocol/dtype.h"

#include <stdlib.h>
#include <string.h>

enum {
    SPARE_ROWS = 61 /* requests start at varying rows, so that each differs from the one before */
};

static recurd_status no_memory(struct error *error)
{
    return error_set(error, RECURD_NO_MEMORY, "no memory for the benchmark's tensors");
}

/* As in a model: q and k are normalised in the kernel, and the gates are fp32. */
static recurd_status make_inputs(struct caller *caller, int32_t number, struct error *error)
{
    const struct load *load = caller->load;
    const struct op_descriptor *op = op_describe(load->shape.kind);
    struct advance *advance = &caller->advance;
    advance->shape = load->shape;
    advance->options = op_default_options(&load->shape);
    advance->options.qk_l2norm = true;
    const struct synth synth = {load->shape,
                                advance->options,
                                {.seed = synth_bits((uint64_t)load->seed, (uint64_t)number)}};
    for (const struct op_tensor_spec *spec = op->tensors; spec < op->tensors + op->tensor_count;
         spec++) {
        if (op_is_parameter(spec) || !op_is_own(spec))
            continue;
        const recurd_dtype dtype = spec->main_type ? load->dtype : RECURD_F32;
        const int64_t width = synth_width(&load->shape, spec->input);
        void *data = calloc((size_t)caller->rows, (size_t)width * dtype_bytes(dtype));
        if (!data)
            return no_memory(error);
        synth_input(&synth, spec->input, dtype, data, caller->rows, width);
        caller->inputs[spec->input] = data;
        advance->inputs[spec->input] = (struct advance_tensor){data, dtype, width};
    }
    const struct tensor output = op_expect(&op->output, &load->shape, caller->rows);
    advance->output = calloc(tensor_elements(&output), dtype_bytes(load->dtype));
    return advance->output ? RECURD_OK : no_memory(error);
}

recurd_status caller_open(struct caller *caller, const struct load *load, const char *url,
                          int32_t number, int32_t count, int32_t longest, struct error *error)
{
    if ((int64_t)count * longest > INT32_MAX / 2)
        return error_set(error, RECURD_TOO_LARGE,
                         "%d sequences of %d tokens are too many for a request", count, longest);
    caller->load = load;
    caller->rows = count * longest + SPARE_ROWS;
    caller->sequences = calloc((size_t)count, sizeof(recurd_sequence *));
    caller->cu_seqlens = calloc((size_t)count + 1, sizeof *caller->cu_seqlens);
    if (!caller->sequences || !caller->cu_seqlens)
        return no_memory(error);
    if (visit_check(recurd_connect(url, NULL, &caller->client), error) ||
        visit_check(recurd_find_model(caller->client, load->model, &caller->model), error))
        return error->status;
    for (; caller->count < count; caller->count++) {
        char id[sizeof load->model + 32];
        snprintf(id, sizeof id, "%s/%d/%d", load->model, number, caller->count);
        if (visit_check(
                recurd_open(caller->model, id, RECURD_OPEN_NEW, &caller->sequences[caller->count]),
                error))
            return error->status;
    }
    return make_inputs(caller, number, error);
}

void caller_close(struct caller *caller, recurd_client *client)
{
    bool answering = true; /* a daemon that has stalled is waited for only once */
    for (int32_t i = 0; i < caller->count; i++) {
        answering = answering && recurd_delete(client, recurd_sequence_id(caller->sequences[i])) !=
                                     RECURD_TIMEOUT;
        recurd_sequence_release(caller->sequences[i]);
    }
    if (caller->model)
        recurd_model_release(caller->model);
    if (caller->client)
        recurd_close(caller->client);
    for (int input = 0; input < OP_INPUT_COUNT; input++)
        free(caller->inputs[input]);
    free(caller->advance.output);
    free(caller->sequences);
    free(caller->cu_seqlens);
    free(caller->states);
}

/* Points `caller->advance` at the next rows. */
static void choose_rows(struct caller *caller, int32_t length)
{
    struct advance *advance = &caller->advance;
    for (int32_t i = 0; i <= caller->count; i++)
        caller->cu_seqlens[i] = i * length;
    advance->cu_seqlens = caller->cu_seqlens;
    advance->sequences = caller->count;
    advance->tokens = caller->count * length;
    advance->shortest = advance->longest = length;
    caller->next_row = (caller->next_row + 1) % SPARE_ROWS;
    for (int input = 0; input < OP_INPUT_COUNT; input++) {
        struct advance_tensor *tensor = &advance->inputs[input];
        if (caller->inputs[input])
            tensor->data =
                (char *)caller->inputs[input] +
                (size_t)(caller->next_row * tensor->token_stride) * dtype_bytes(tensor->dtype);
    }
}

static size_t output_elements(const struct advance *advance)
{
    const struct tensor output =
        op_expect(&op_describe(advance->shape.kind)->output, &advance->shape, advance->tokens);
    return tensor_elements(&output);
}

recurd_status caller_advance(struct caller *caller, int32_t layer, int32_t length,
                             struct error *error)
{
    static const recurd_option normalise = {"use_qk_l2norm_in_kernel", 1};
    const struct advance *advance = &caller->advance;
    const struct op_descriptor *op = op_describe(advance->shape.kind);
    choose_rows(caller, length);
    caller->layer = layer;
    recurd_tensor inputs[OP_INPUT_COUNT];
    size_t count = 0;
    for (const struct op_tensor_spec *spec = op->tensors; spec < op->tensors + op->tensor_count;
         spec++) {
        const struct advance_tensor *input = &advance->inputs[spec->input];
        if (!input->data)
            continue;
        const struct tensor form = op_expect(spec, &advance->shape, advance->tokens);
        inputs[count] = RECURD_INIT(recurd_tensor, .name = spec->name, .dtype = input->dtype,
                                    .rank = form.rank, .data = input->data);
        memcpy(inputs[count++].shape, form.shape, sizeof form.shape);
    }
    const recurd_advance_args args = {
        .size = sizeof args,
        .layer = (size_t)layer,
        .sequences = caller->sequences,
        .sequence_count = (size_t)caller->count,
        .cu_seqlens = caller->cu_seqlens,
        .inputs = inputs,
        .input_count = count,
        .options = &normalise,
        .option_count = 1,
        .output = advance->output,
        .output_bytes = output_elements(advance) * dtype_bytes(caller->load->dtype),
    };
    return visit_check(recurd_advance(&args), error);
}

static size_t state_elements(const struct caller *caller)
{
    const struct tensor state = op_state(&caller->load->shape);
    return tensor_elements(&state);
}

/* Each request and each state is held to the bound by itself, so that good ones cannot hide it. */
static recurd_status judge(const struct accuracy *part, double bound, struct accuracy *total,
                           struct error *error)
{
    accuracy_merge(total, part);
    if (accuracy_within(part, bound))
        return RECURD_OK;
    return error_set(error, RECURD_DEVICE,
                     "not what float64 gives: the error is %.3g (at most %g is allowed), and the "
                     "worst element is off by %.3g",
                     accuracy_error(part), bound, part->largest_error);
}

recurd_status caller_check_outputs(struct caller *caller, struct error *error)
{
    const struct load *load = caller->load;
    const size_t layer_elements = (size_t)caller->count * state_elements(caller);
    const size_t elements = output_elements(&caller->advance);
    if (!caller->states)
        caller->states = calloc((size_t)load->layers * layer_elements, sizeof(double));
    double *outputs = caller->states ? calloc(elements, sizeof(double)) : NULL;
    if (!outputs)
        return no_memory(error);
    reference_advance(&caller->advance,
                      &(struct reference_result){
                          .head_count = load->shape.value_heads,
                          .states = caller->states + (size_t)caller->layer * layer_elements,
                          .outputs = outputs,
                      });
    struct accuracy accuracy = {0};
    accuracy_add(&accuracy, load->dtype, caller->advance.output, outputs, elements);
    free(outputs);
    if (judge(&accuracy, accuracy_bounds(load->dtype, false).output, &caller->output_accuracy,
              error))
        return error_wrap(error, "the outputs of layer %d", caller->layer);
    return RECURD_OK;
}

recurd_status caller_check_states(struct caller *caller, struct error *error)
{
    const size_t elements = state_elements(caller);
    const double bound = accuracy_bounds(caller->load->dtype, false).state;
    float *state = calloc(elements, sizeof *state);
    recurd_status status = state ? RECURD_OK : no_memory(error);
    for (size_t i = 0; !status && i < (size_t)caller->load->layers * (size_t)caller->count; i++) {
        const size_t layer = i / (size_t)caller->count;
        recurd_sequence *sequence = caller->sequences[i % (size_t)caller->count];
        status = visit_check(recurd_get_state(sequence, layer, 0, state, elements), error);
        if (status)
            break;
        struct accuracy accuracy = {0};
        accuracy_add(&accuracy, RECURD_F32, state, caller->states + i * elements, elements);
        if (judge(&accuracy, bound, &caller->state_accuracy, error))
            status = error_wrap(error, "the state of layer %zu", layer);
    }
    free(state);
    return status;
}
