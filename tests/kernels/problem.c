#include "tests/kernels/problem.h"

#include "kernels/reference/reference.h"
#include "protocol/base/dtype.h"
#include "tests/kernels/rig.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    SPARE_TOKENS = 77,
    SPARE_SLOTS = 3,
    LAYER_SPARE_BYTES = 1204
};

bool problem_has(const struct problem *problem, unsigned flags)
{
    return (problem->source->flags & flags) != 0;
}

size_t problem_output_width(const struct problem *problem)
{
    return (size_t)problem->advance.shape.value_heads * problem->advance.shape.value_dim;
}

int32_t problem_length(const struct problem *problem, int32_t sequence)
{
    return problem->lengths.cu_seqlens[sequence + 1] - problem->lengths.cu_seqlens[sequence];
}

int32_t problem_taken(const struct problem *problem, int32_t sequence)
{
    const int32_t length = problem_length(problem, sequence);
    return problem->kept && problem->kept[sequence] < length ? problem->kept[sequence] : length;
}

static enum case_role role_of(const struct problem *problem, int32_t sequence)
{
    const char *roles = problem->source->roles;
    return roles ? (enum case_role)roles[sequence % strlen(roles)] : ROLE_ORDINARY;
}

bool problem_is_padding(const struct problem *problem, int32_t sequence)
{
    const enum case_role role = role_of(problem, sequence);
    return role == ROLE_PADDING || role == ROLE_PADDING_HIGH;
}

bool problem_turns_non_finite(const struct problem *problem, int32_t sequence)
{
    return role_of(problem, sequence) != ROLE_ORDINARY && !problem_is_padding(problem, sequence);
}

size_t problem_slot_offset(const struct problem *problem, int32_t sequence)
{
    return problem->slot_offsets[problem->slots[sequence]];
}

static void *allocate_nan(size_t bytes)
{
    return memset(rig_malloc(bytes), RIG_NAN_BYTE, bytes);
}

static struct op_options choose_options(const struct kernel_case *source,
                                        const struct op_shape *shape)
{
    const struct op_descriptor *op = op_describe(shape->kind);
    struct op_call call;
    struct error error;
    op_call_init(&call, shape);
    for (size_t i = 0; i < op->option_count; i++) {
        const double value = op_option_value(&op->options[i], &source->options);
        if (value != 0)
            op_call_set_option(&call, op->options[i].name, value, &error);
    }
    return call.options;
}

static struct synth describe(const struct kernel_case *source, enum op_kind kind)
{
    const int32_t steps = source->options.householders ? source->options.householders : 2;
    struct op_shape shape = {.kind = kind,
                             .key_heads = source->heads[0],
                             .value_heads = source->heads[1],
                             .key_dim = source->dims[0] ? source->dims[0] : 128,
                             .value_dim = source->dims[1] ? source->dims[1] : 128,
                             .householders = kind == OP_GATED_DELTA_PRODUCT ? steps : 0,
                             .conv_width = source->conv_width,
                             .spare_bytes = source->flags & SPARE_BYTES ? LAYER_SPARE_BYTES : 0,
                             .state_type = source->flags & NARROW_STATE ? RECURD_BF16 : RECURD_F32};
    shape.conv_channels = shape.conv_width ? op_channels(&shape) : 0;
    struct synth synth = {shape, choose_options(source, &shape), source->recipe};
    for (const char *letter = source->name; *letter; letter++)
        synth.recipe.seed = synth_bits(synth.recipe.seed, *letter);
    return synth;
}

static char *token_address(const struct problem *problem, enum op_input input, int64_t token)
{
    const struct advance_tensor *tensor = &problem->advance.inputs[input];
    return (char *)tensor->data + token * tensor->token_stride * dtype_bytes(tensor->dtype);
}

static void allocate_input(struct problem *problem, enum op_input input, int64_t elements)
{
    struct advance_tensor *tensor = &problem->advance.inputs[input];
    struct problem_input *held = &problem->inputs[input];
    held->offset_bytes = problem_has(problem, UNALIGNED) ? dtype_bytes(tensor->dtype) : 0;
    held->bytes = held->offset_bytes + elements * dtype_bytes(tensor->dtype);
    held->memory = allocate_nan(held->bytes);
    tensor->data = held->memory + held->offset_bytes;
}

static void create_parameter(struct problem *problem, const struct synth *synth,
                             const struct op_tensor_spec *spec)
{
    struct advance_tensor *tensor = &problem->advance.inputs[spec->input];
    const struct tensor wide = op_expect_wide(spec, &synth->shape, problem->lengths.sequences);
    const int64_t width = synth_width(&synth->shape, spec->input);
    int64_t rows = 1;
    if (problem_has(problem, WIDE) && wide.rank > 0) {
        rows = (int64_t)tensor_elements(&wide) / width;
        tensor->token_stride = (int64_t)tensor_row_elements(&wide);
    }
    allocate_input(problem, spec->input, rows * width);
    synth_input(synth, spec->input, tensor->dtype, (void *)tensor->data, rows, width);
}

static void create_input(struct problem *problem, const struct synth *synth, enum op_input input)
{
    const struct op_tensor_spec *spec = op_tensor(synth->shape.kind, input);
    struct advance_tensor *tensor = &problem->advance.inputs[input];
    tensor->dtype =
        spec->main_type || problem_has(problem, NARROW_GATES) ? problem->dtype : RECURD_F32;
    if (op_is_parameter(spec)) {
        create_parameter(problem, synth, spec);
        return;
    }
    /* Each tensor has a gap of its own size, so that no stride can stand in for another. */
    const int64_t parts = input == OP_SPARE ? sizeof(float) / dtype_bytes(tensor->dtype) : 1;
    const int64_t width = synth_width(&synth->shape, input);
    tensor->token_stride = parts * width;
    if (problem_has(problem, STRIDED))
        tensor->token_stride += 8 * ((int64_t)input + 1);
    if (problem_has(problem, UNALIGNED))
        tensor->token_stride += 2 * (int64_t)input + 1;
    allocate_input(problem, input, problem->advance.tokens * tensor->token_stride);
    for (int64_t part = 0; part < parts; part++)
        synth_input(synth, input, tensor->dtype,
                    token_address(problem, input, 0) + part * width * dtype_bytes(tensor->dtype),
                    problem->lengths.tokens, tensor->token_stride);
}

static void create_inputs(struct problem *problem, const struct synth *synth)
{
    for (enum op_input input = 0; input < OP_INPUT_COUNT; input++)
        if (synth_inputs(synth) & 1U << input)
            create_input(problem, synth, input);
    const struct advance_tensor packed = problem->advance.inputs[OP_PACKED];
    advance_unpack(&problem->advance);
    problem->advance.inputs[OP_PACKED] = packed;
}

static void spoil_inputs(struct problem *problem, struct synth synth, int32_t sequence)
{
    const int32_t first = problem->lengths.cu_seqlens[sequence];
    const int32_t end = problem->lengths.cu_seqlens[sequence + 1];
    const size_t element_bytes = dtype_bytes(problem->dtype);
    switch (role_of(problem, sequence)) {
    case ROLE_ORDINARY:
        break;
    case ROLE_ONE_NAN:
        memset(token_address(problem, OP_V, end - 1) +
                   (synth_width(&synth.shape, OP_V) - 1) * element_bytes,
               RIG_NAN_BYTE, element_bytes);
        break;
    case ROLE_OVERFLOW:
        synth.recipe.key_scale = 16;
        synth_input(&synth, OP_K, problem->dtype, token_address(problem, OP_K, first), end - first,
                    problem->advance.inputs[OP_K].token_stride);
        break;
    default:
        for (enum op_input input = 0; input < OP_INPUT_COUNT; input++) {
            if (!problem->inputs[input].memory ||
                op_is_parameter(op_tensor(synth.shape.kind, input)))
                continue;
            char *start = token_address(problem, input, first);
            memset(start, RIG_NAN_BYTE, token_address(problem, input, end) - start);
        }
    }
}

static void assign_slots(struct problem *problem)
{
    const int32_t sequences = problem->lengths.sequences;
    const bool pooled = problem_has(problem, POOL);
    const struct op_layout *layout = &problem->layout;
    const bool bare = layout->window.bytes + layout->spare.bytes == 0;
    problem->progress_offset = layout->bytes;
    problem->slot_bytes = pooled ? layout->bytes + 48 : bare ? layout->state.bytes : layout->bytes;
    problem->slot_count = sequences + (pooled ? SPARE_SLOTS : 0);
    problem->pool_bytes = problem->slot_count * problem->slot_bytes;

    problem->slots = rig_malloc(sequences * sizeof *problem->slots);
    for (int32_t i = 0; i < sequences; i++) {
        problem->slots[i] = pooled ? problem->slot_count - 1 - i : i;
        if (problem_is_padding(problem, i))
            problem->slots[i] = role_of(problem, i) == ROLE_PADDING ? -1 : problem->slot_count;
    }
    const int32_t rotation = problem_has(problem, SLOT_TABLE) ? 2 : 0;
    problem->slot_offsets = rig_malloc(problem->slot_count * sizeof *problem->slot_offsets);
    for (int32_t slot = 0; slot < problem->slot_count; slot++)
        problem->slot_offsets[slot] =
            (slot + rotation) % problem->slot_count * (int64_t)problem->slot_bytes;
}

static size_t window_elements(const struct problem *problem)
{
    return problem->layout.window.bytes / sizeof(float);
}

/* The values are those of a state, which is no less random. */
static void create_windows(struct problem *problem)
{
    const size_t elements = problem->lengths.sequences * window_elements(problem);
    problem->want_windows = rig_malloc(elements * sizeof(float));
    synth_states(&(struct synth){{OP_GATED_DELTA_RULE, 1, 1, 1, 1}}, problem->want_windows,
                 (int64_t)elements);
}

static void create_states(struct problem *problem, const struct synth *synth)
{
    const int32_t sequences = problem->lengths.sequences;
    const struct op_layout *layout = &problem->layout;
    const size_t elements = problem->state_elements;
    float *states = rig_malloc(sequences * elements * sizeof *states);
    synth_states(synth, states, sequences);
    create_windows(problem);

    problem->initial_pool = allocate_nan(problem->pool_bytes);
    problem->final_pool = allocate_nan(problem->pool_bytes);
    char *pool = problem_has(problem, IN_PLACE) ? problem->final_pool : problem->initial_pool;
    for (int32_t i = 0; i < sequences; i++) {
        if (problem_is_padding(problem, i))
            continue;
        const size_t offset = problem_slot_offset(problem, i);
        dtype_from_f32(synth->shape.state_type, states + i * elements, pool + offset, elements);
        dtype_to_f32(synth->shape.state_type, pool + offset, states + i * elements, elements);
        memcpy(pool + offset + layout->window.offset,
               problem->want_windows + i * window_elements(problem), layout->window.bytes);
        memset(problem->final_pool + offset + layout->arrivals.offset, 0, layout->arrivals.bytes);

        /* A position that needs 64 bits, and one flag that must outlast a finite state. */
        const struct advance_progress progress = {.position = (int64_t)UINT32_MAX - i,
                                                  .non_finite = i == 0};
        if (problem_has(problem, POOL))
            memcpy(problem->final_pool + offset + problem->progress_offset, &progress,
                   sizeof progress);
    }
    problem->want_states = rig_malloc(sequences * elements * sizeof *problem->want_states);
    for (size_t i = 0; i < sequences * elements; i++)
        problem->want_states[i] = problem_has(problem, NO_INITIAL) ? 0 : states[i];
    if (problem_has(problem, NO_INITIAL))
        memset(problem->want_windows, 0, sequences * layout->window.bytes);
    free(states);
}

static void number_chunks(struct problem *problem)
{
    const int32_t sequences = problem->lengths.sequences;
    int32_t *first = problem->first_chunks = rig_malloc((sequences + 1) * sizeof *first);
    first[0] = 0;
    for (int32_t i = 0; i < sequences; i++)
        first[i + 1] = first[i] + (problem_length(problem, i) + ADVANCE_CHUNK_TOKENS - 1) /
                                      ADVANCE_CHUNK_TOKENS;
    const size_t elements = first[sequences] * problem->state_elements;
    problem->chunk_states_bytes = elements * sizeof(float);
    problem->want_chunk_states = rig_malloc(elements * sizeof(double));
}

static void *duplicate(const void *from, size_t bytes)
{
    return memcpy(rig_malloc(bytes), from, bytes);
}

/* A draft gives the outputs, and its commit the state. */
static void solve_draft(struct problem *problem, struct reference_result result)
{
    const size_t sequences = problem->lengths.sequences;
    struct advance commit = problem->advance;
    struct reference_result draft = result;
    draft.states = duplicate(result.states, sequences * problem->state_elements * sizeof(double));
    draft.windows = duplicate(result.windows, sequences * problem->layout.window.bytes);
    commit.kept = problem->kept;
    reference_advance(&commit, &result);
    reference_advance(&problem->advance, &draft);
    free(draft.states);
    free(draft.windows);
}

static void solve(struct problem *problem)
{
    const size_t width = problem_output_width(problem);
    problem->output_bytes = problem->advance.tokens * width * dtype_bytes(problem->dtype);
    problem->want_outputs = rig_malloc(problem->lengths.tokens * width * sizeof(double));
    const struct reference_result result = {.head_count = problem->advance.shape.value_heads,
                                            .states = problem->want_states,
                                            .outputs = problem->want_outputs,
                                            .chunk_states = problem->want_chunk_states,
                                            .windows = problem->want_windows};
    if (problem->kept)
        solve_draft(problem, result);
    else
        reference_advance(&problem->advance, &result);
    for (int32_t i = 0; i < problem->lengths.sequences; i++)
        if (problem_is_padding(problem, i))
            memset(problem->want_outputs + problem->lengths.cu_seqlens[i] * width, 0,
                   problem_length(problem, i) * width * sizeof(double));
}

void problem_expect_leftovers(const struct problem *problem, int32_t sequence, char *slot)
{
    const struct op_layout *layout = &problem->layout;
    const int32_t taken = problem_taken(problem, sequence);
    memcpy(slot + layout->window.offset,
           problem->want_windows + sequence * window_elements(problem), layout->window.bytes);
    if (problem->inputs[OP_SPARE].memory && taken > 0)
        memcpy(slot + layout->spare.offset,
               token_address(problem, OP_SPARE, problem->lengths.cu_seqlens[sequence] + taken - 1),
               layout->spare.bytes);
}

struct lengths problem_parse_lengths(const char *text)
{
    struct lengths lengths;
    struct error error;
    const recurd_status parsed = lengths_parse(text, &lengths, &error);
    assert(parsed == RECURD_OK);
    return lengths;
}

static void read_kept(struct problem *problem)
{
    struct lengths kept = problem_parse_lengths(problem->source->kept);
    assert(kept.sequences == problem->lengths.sequences);
    problem->kept = rig_malloc(kept.sequences * sizeof *problem->kept);
    for (int32_t i = 0; i < kept.sequences; i++)
        problem->kept[i] = kept.cu_seqlens[i + 1] - kept.cu_seqlens[i];
    lengths_free(&kept);
}

void problem_create(struct problem *problem, const struct kernel_case *source, enum op_kind kind,
                    recurd_dtype dtype)
{
    *problem = (struct problem){.source = source, .dtype = dtype};
    problem->lengths = problem_parse_lengths(source->lengths);
    if (source->kept)
        read_kept(problem);

    const struct synth synth = describe(source, kind);
    const struct lengths *lengths = &problem->lengths;
    problem->advance = (struct advance){
        .shape = synth.shape,
        .options = synth.options,
        .cu_seqlens = lengths->cu_seqlens,
        .sequences = lengths->sequences,
        .tokens = lengths->tokens + (problem_has(problem, SPARE_ROWS) ? SPARE_TOKENS : 0),
        .shortest = lengths->shortest,
        .longest = lengths->longest};
    problem->state_elements = problem_output_width(problem) * synth.shape.key_dim;
    problem->layout = op_layout(&synth.shape);

    create_inputs(problem, &synth);
    for (int32_t i = 0; i < lengths->sequences; i++)
        spoil_inputs(problem, synth, i);
    assign_slots(problem);
    create_states(problem, &synth);
    if (problem_has(problem, CHUNK_STATES))
        number_chunks(problem);
    solve(problem);
}

void problem_destroy(struct problem *problem)
{
    for (int input = 0; input < OP_INPUT_COUNT; input++)
        free(problem->inputs[input].memory);
    free(problem->kept);
    free(problem->want_windows);
    free(problem->slots);
    free(problem->slot_offsets);
    free(problem->initial_pool);
    free(problem->final_pool);
    free(problem->first_chunks);
    free(problem->want_chunk_states);
    free(problem->want_states);
    free(problem->want_outputs);
    lengths_free(&problem->lengths);
    *problem = (struct problem){0};
}
