#include "clients/bench/kernels/tensors.h"

#include "clients/bench/harness/program.h"
#include "protocol/base/dtype.h"
#include "protocol/base/size.h"

#include <math.h>
#include <stdlib.h>

enum {
    PAGE_BYTES = 4096
};

void tensors_free(struct tensors *tensors)
{
    queue_close(&tensors->queue);
    for (int kind = 0; kind < BUFFER_COUNT; kind++)
        free(tensors->buffers[kind].host);
}

struct buffer *tensors_reserve(struct tensors *tensors, int kind, size_t bytes)
{
    struct buffer *buffer = &tensors->buffers[kind];
    if (bytes <= buffer->bytes)
        return buffer;
    queue_free(&tensors->queue, buffer->device);
    free(buffer->host);
    *buffer = (struct buffer){queue_alloc(&tensors->queue, NULL, bytes)};
    if (buffer->device) {
        buffer->bytes = bytes;
        buffer->host = kind < BUFFER_OUTPUT ? program_alloc(1, bytes) : NULL;
    }
    return buffer;
}

/* Selection sampling: exactly the share that was asked for forgets, at random places. */
static void choose_gates(struct tensors *tensors, const struct op_shape *shape)
{
    const struct kernel_settings *settings = tensors->settings;
    const int32_t heads = shape->value_heads;
    const enum synth_gate usual = shape->kind == OP_RWKV7 ? SYNTH_GATE_BOUNDED : SYNTH_GATE_USUAL;
    int32_t wanted = (int32_t)lround(settings->forgetting * heads);
    for (int32_t head = 0; head < heads; head++) {
        const uint64_t bits = synth_bits(settings->options.model.seed, head);
        const bool forgets = (int32_t)(bits % (heads - head)) < wanted;
        tensors->gates[head] = (char)(forgets ? usual : SYNTH_GATE_NEVER);
        wanted -= forgets;
    }
    tensors->gates[heads] = '\0';
}

/*
 * A vector of the main type depends only on how many precede it. So those that were generated for
 * one head serve any number of heads and tokens, while gates and parameters are made for each case.
 */
static void load_input(struct tensors *tensors, const struct synth *whole, const struct synth *head,
                       enum op_input input)
{
    const struct op_tensor_spec *spec = op_tensor(whole->shape.kind, input);
    const recurd_dtype dtype =
        spec->main_type ? tensors->settings->options.model.dtype : RECURD_F32;
    const int64_t width = synth_width(&whole->shape, input);
    const int64_t rows = op_is_parameter(spec) ? 1 : tensors->first.tokens;
    tensors->input_bytes[input] = rows * width * dtype_bytes(dtype);
    const size_t bytes = tensors->layers * tensors->input_bytes[input];
    struct buffer *buffer = tensors_reserve(tensors, input, bytes);
    tensors->first.inputs[input] =
        (struct advance_tensor){buffer->device, dtype, op_is_parameter(spec) ? 0 : width};
    if (tensors->queue.failure.status || bytes <= buffer->generated_bytes)
        return;

    const struct synth *synth = spec->main_type ? head : whole;
    const int64_t stride = synth_width(&synth->shape, input);
    synth_input(synth, input, dtype, buffer->host, bytes / dtype_bytes(dtype) / stride, stride);
    queue_copy(&tensors->queue, buffer->device, buffer->host, bytes);
    buffer->generated_bytes = spec->main_type ? bytes : 0;
}

/* Likewise, the initial states of one head serve any number of heads and sequences. */
static void load_initial_states(struct tensors *tensors, const struct synth *head)
{
    const size_t count = (size_t)tensors->first.sequences * tensors->first.shape.value_heads;
    const size_t elements = count * head->shape.key_dim * head->shape.value_dim;
    const size_t bytes = elements * dtype_bytes(head->shape.state_type);
    struct buffer *buffer = tensors_reserve(tensors, BUFFER_INITIAL, bytes);
    if (tensors->queue.failure.status || bytes <= buffer->generated_bytes)
        return;
    float *wide = program_alloc(elements, sizeof *wide);
    synth_states(head, wide, (int64_t)count);
    dtype_from_f32(head->shape.state_type, wide, buffer->host, elements);
    free(wide);
    queue_copy(&tensors->queue, buffer->device, buffer->host, bytes);
    buffer->generated_bytes = bytes;
}

static void load_inputs(struct tensors *tensors, const struct op_shape *shape)
{
    /* After a convolution, a delta rule is stable only if it normalises its keys. */
    const struct kernel_settings *settings = tensors->settings;
    struct synth whole = inputs_synth(shape, settings->options.model.seed,
                                      settings->l2norm || shape->conv_width > 0);
    choose_gates(tensors, shape);
    whole.recipe.gates = tensors->gates;
    tensors->first.options = whole.options;

    struct synth head = whole;
    head.shape.key_heads = head.shape.value_heads = 1;
    head.shape.householders = 0;
    if (!op_same_shape(&head.shape, &tensors->generated_for))
        for (int kind = 0; kind < BUFFER_COUNT; kind++)
            tensors->buffers[kind].generated_bytes = 0;
    tensors->generated_for = head.shape;

    for (int input = 0; input < OP_INPUT_COUNT; input++) {
        tensors->input_bytes[input] = 0;
        if (synth_inputs(&whole) & 1U << input)
            load_input(tensors, &whole, &head, input);
    }
    load_initial_states(tensors, &head);
}

/* NaNs, so that a kernel that writes nothing cannot pass on an earlier case's results. */
static void *reserve_results(struct tensors *tensors, int kind, size_t bytes)
{
    char *memory = tensors_reserve(tensors, kind, bytes)->device;
    queue_fill(&tensors->queue, memory, 0xff, bytes);
    return memory;
}

/* As in the daemon, a slot has every layer's block, then their progress, and then their rings. */
static void load_pool(struct tensors *tensors)
{
    struct queue *queue = &tensors->queue;
    const struct op_layout layout = op_layout(&tensors->first.shape);
    const int32_t sequences = tensors->first.sequences;
    const size_t progress_offset = tensors->layers * layout.bytes;
    const size_t ring_offset = progress_offset + tensors->layers * sizeof(struct advance_progress);
    const size_t slot_bytes =
        size_round_up(ring_offset + tensors->layers * tensors->ring_bytes, PAGE_BYTES);
    char *pool = tensors_reserve(tensors, BUFFER_FINAL, sequences * slot_bytes)->device;
    struct buffer *slots = tensors_reserve(tensors, BUFFER_SLOTS, sequences * sizeof(int32_t));
    struct buffer *offsets =
        tensors_reserve(tensors, BUFFER_SLOT_OFFSETS, sequences * sizeof(int64_t));
    if (queue->failure.status)
        return;

    queue_fill(queue, pool, 0, sequences * slot_bytes);
    for (int32_t i = 0; i < sequences; i++) {
        ((int32_t *)slots->host)[i] = i;
        ((int64_t *)offsets->host)[i] = i * (int64_t)slot_bytes;
        const char *state = tensors->buffers[BUFFER_INITIAL].device + i * layout.state.bytes;
        for (int32_t layer = 0; layer < tensors->layers; layer++)
            queue_copy(queue, pool + i * slot_bytes + layer * layout.bytes, state,
                       layout.state.bytes);
    }
    queue_copy(queue, slots->device, slots->host, sequences * sizeof(int32_t));
    queue_copy(queue, offsets->device, offsets->host, sequences * sizeof(int64_t));
    tensors->first.states =
        (struct advance_states){.progress = (struct advance_progress *)(pool + progress_offset),
                                .ring = tensors->ring_bytes ? pool + ring_offset : NULL,
                                .slots = (int32_t *)slots->device,
                                .slot_offsets = (int64_t *)offsets->device,
                                .slot_bytes = (int64_t)slot_bytes,
                                .slot_count = sequences};
}

/* A prefill reads dense initial states, and writes dense final ones elsewhere. */
static void load_dense_states(struct tensors *tensors)
{
    const size_t bytes = op_layout(&tensors->first.shape).state.bytes;
    const int32_t sequences = tensors->first.sequences;
    tensors->first.states =
        (struct advance_states){.initial = tensors->buffers[BUFFER_INITIAL].device,
                                .final = reserve_results(tensors, BUFFER_FINAL, sequences * bytes),
                                .slot_bytes = (int64_t)bytes,
                                .slot_count = sequences};
}

recurd_status tensors_load(struct tensors *tensors, const struct bench_case *loaded,
                           struct error *error)
{
    const struct kernel_settings *settings = tensors->settings;
    const struct op_shape *shape = &loaded->shape;
    const struct lengths *lengths = &loaded->lengths;
    tensors->loaded = loaded;
    tensors->layers = loaded->decode_layers ? loaded->decode_layers : 1;
    tensors->output_bytes = dtype_bytes(settings->options.model.dtype) * lengths->tokens *
                            shape->value_heads * shape->value_dim;
    tensors->ring_bytes =
        settings->defer == DEFER_OFF ? 0 : advance_ring_bytes(tensors->queue.device, shape);

    const size_t list_bytes = (lengths->sequences + 1) * sizeof(int32_t);
    char *cu_seqlens = tensors_reserve(tensors, BUFFER_CU_SEQLENS, list_bytes)->device;
    queue_copy(&tensors->queue, cu_seqlens, lengths->cu_seqlens, list_bytes);
    tensors->first = (struct advance){
        .shape = *shape,
        .output = reserve_results(tensors, BUFFER_OUTPUT, tensors->layers * tensors->output_bytes),
        .cu_seqlens = (int32_t *)cu_seqlens,
        .sequences = lengths->sequences,
        .tokens = lengths->tokens,
        .shortest = lengths->shortest,
        .longest = lengths->longest};
    load_inputs(tensors, shape);
    if (loaded->decode_layers)
        load_pool(tensors);
    else
        load_dense_states(tensors);
    return queue_wait(&tensors->queue, error);
}

struct advance tensors_advance(const struct tensors *tensors, int32_t layer, bool on_host)
{
    struct advance advance = tensors->first;
    advance.output = (char *)advance.output + layer * tensors->output_bytes;
    if (on_host)
        advance.cu_seqlens = tensors->loaded->lengths.cu_seqlens;
    for (int input = 0; input < OP_INPUT_COUNT; input++) {
        const struct buffer *buffer = &tensors->buffers[input];
        if (advance.inputs[input].data)
            advance.inputs[input].data =
                (on_host ? buffer->host : buffer->device) + layer * tensors->input_bytes[input];
    }
    if (tensors->loaded->decode_layers) {
        char *pool = tensors->buffers[BUFFER_FINAL].device;
        advance_point_at_block(&advance.states, &advance.shape,
                               pool + layer * op_layout(&advance.shape).bytes);
        advance.states.progress += layer;
        if (advance.states.ring)
            advance.states.ring = (char *)advance.states.ring + layer * tensors->ring_bytes;
    }
    return advance;
}

size_t tensors_traffic_bytes(const struct tensors *tensors)
{
    const struct op_layout layout = op_layout(&tensors->first.shape);
    const size_t window_bytes = tensors->loaded->decode_layers ? layout.window.bytes : 0;
    size_t bytes = 2 * (layout.state.bytes + window_bytes) * tensors->first.sequences;
    for (int input = 0; input < OP_INPUT_COUNT; input++)
        bytes += tensors->input_bytes[input];
    return bytes + tensors->output_bytes;
}
