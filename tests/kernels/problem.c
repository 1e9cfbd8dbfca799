#include "tests/kernels/problem.h"

#include "kernels/reference/reference.h"
#include "protocol/dtype.h"
#include "tests/kernels/rig.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    SPARE_TOKENS = 77,
    SPARE_SLOTS = 3
};

bool problem_has(const struct problem *problem, unsigned flags)
{
    return (problem->source->flags & flags) != 0;
}

int32_t problem_length(const struct problem *problem, int32_t sequence)
{
    return problem->lengths.cu_seqlens[sequence + 1] - problem->lengths.cu_seqlens[sequence];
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

static struct synth describe(const struct kernel_case *source)
{
    struct synth synth = {.shape = {.kind = OP_GATED_DELTA_RULE,
                                    .key_heads = source->heads[0],
                                    .value_heads = source->heads[1],
                                    .key_dim = source->dims[0] ? source->dims[0] : 128,
                                    .value_dim = source->dims[1] ? source->dims[1] : 128},
                          .options = source->options,
                          .recipe = source->recipe};
    synth.options.householders = 1;
    if (synth.options.scale == 0)
        synth.options.scale = op_default_options(&synth.shape).scale;
    for (const char *letter = source->name; *letter; letter++)
        synth.recipe.seed = synth_bits(synth.recipe.seed, *letter);
    return synth;
}

static bool is_present(const struct problem *problem, enum op_input input)
{
    const bool has_parameters = problem->advance.options.gate_in_kernel;
    switch (input) {
    case OP_G:
        return !problem_has(problem, NO_GATE);
    case OP_BETA:
        return !problem_has(problem, NO_BETA);
    case OP_A_LOG:
        return has_parameters;
    case OP_DT_BIAS:
        return has_parameters && !problem_has(problem, NO_DT_BIAS);
    default:
        return input <= OP_V;
    }
}

static char *token_address(const struct problem *problem, enum op_input input, int64_t token)
{
    const struct advance_tensor *tensor = &problem->advance.inputs[input];
    return problem->inputs[input].memory + problem->inputs[input].offset_bytes +
           token * tensor->token_stride * dtype_bytes(tensor->dtype);
}

static void create_input(struct problem *problem, const struct synth *synth, enum op_input input)
{
    struct advance_tensor *tensor = &problem->advance.inputs[input];
    struct problem_input *held = &problem->inputs[input];
    const bool is_parameter = input >= OP_A_LOG;

    /* Each tensor has a gap of its own size, so that no stride can stand in for another. */
    tensor->dtype =
        input <= OP_V || problem_has(problem, NARROW_GATES) ? problem->dtype : RECURD_F32;
    tensor->token_stride = synth_width(&synth->shape, input);
    if (problem_has(problem, STRIDED))
        tensor->token_stride += 8 * ((int64_t)input + 1);
    if (problem_has(problem, UNALIGNED)) {
        tensor->token_stride += 2 * (int64_t)input + 1;
        held->offset_bytes = dtype_bytes(tensor->dtype);
    }

    const int64_t rows = is_parameter ? 1 : problem->advance.tokens;
    held->bytes = held->offset_bytes + rows * tensor->token_stride * dtype_bytes(tensor->dtype);
    held->memory = allocate_nan(held->bytes);
    tensor->data = token_address(problem, input, 0);
    synth_input(synth, input, tensor->dtype, token_address(problem, input, 0),
                is_parameter ? 1 : problem->lengths.tokens, tensor->token_stride);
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
        for (enum op_input input = OP_Q; input <= OP_BETA; input++) {
            char *start = token_address(problem, input, first);
            memset(start, RIG_NAN_BYTE, token_address(problem, input, end) - start);
        }
    }
}

static void assign_slots(struct problem *problem)
{
    const int32_t sequences = problem->lengths.sequences;
    const bool pooled = problem_has(problem, POOL);
    const size_t state_bytes = problem->state_elements * sizeof(float);
    problem->progress_offset = (state_bytes + 15) / 16 * 16;
    problem->slot_bytes = pooled ? problem->progress_offset + 48 : state_bytes;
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

static void create_states(struct problem *problem, const struct synth *synth)
{
    const int32_t sequences = problem->lengths.sequences;
    const size_t elements = sequences * problem->state_elements;
    const size_t state_bytes = problem->state_elements * sizeof(float);
    float *states = rig_malloc(elements * sizeof *states);
    synth_states(synth, states, sequences);
    problem->want_states = rig_malloc(elements * sizeof *problem->want_states);
    for (size_t i = 0; i < elements; i++)
        problem->want_states[i] = problem_has(problem, NO_INITIAL) ? 0 : states[i];

    problem->initial_pool = allocate_nan(problem->pool_bytes);
    problem->final_pool = allocate_nan(problem->pool_bytes);
    char *pool = problem_has(problem, IN_PLACE) ? problem->final_pool : problem->initial_pool;
    for (int32_t i = 0; i < sequences; i++) {
        if (problem_is_padding(problem, i))
            continue;
        const size_t offset = problem_slot_offset(problem, i);
        memcpy(pool + offset, states + i * problem->state_elements, state_bytes);

        /* A position that needs 64 bits, and one flag that must outlast a finite state. */
        const struct advance_progress progress = {.position = (int64_t)UINT32_MAX - i,
                                                  .non_finite = i == 0};
        if (problem_has(problem, POOL))
            memcpy(problem->final_pool + offset + problem->progress_offset, &progress,
                   sizeof progress);
    }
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

static void solve(struct problem *problem)
{
    const size_t width = synth_width(&problem->advance.shape, OP_V);
    problem->output_bytes = problem->advance.tokens * width * dtype_bytes(problem->dtype);
    problem->want_outputs = rig_malloc(problem->lengths.tokens * width * sizeof(double));
    reference_advance(&problem->advance,
                      &(struct reference_result){.head_count = problem->advance.shape.value_heads,
                                                 .states = problem->want_states,
                                                 .outputs = problem->want_outputs,
                                                 .chunk_states = problem->want_chunk_states});
    for (int32_t i = 0; i < problem->lengths.sequences; i++)
        if (problem_is_padding(problem, i))
            memset(problem->want_outputs + problem->lengths.cu_seqlens[i] * width, 0,
                   problem_length(problem, i) * width * sizeof(double));
}

void problem_create(struct problem *problem, const struct kernel_case *source, recurd_dtype dtype)
{
    *problem = (struct problem){.source = source, .dtype = dtype};
    struct error error;
    const recurd_status parsed = lengths_parse(source->lengths, &problem->lengths, &error);
    assert(parsed == RECURD_OK);

    const struct synth synth = describe(source);
    const struct lengths *lengths = &problem->lengths;
    problem->advance = (struct advance){
        .shape = synth.shape,
        .options = synth.options,
        .cu_seqlens = lengths->cu_seqlens,
        .sequences = lengths->sequences,
        .tokens = lengths->tokens + (problem_has(problem, SPARE_ROWS) ? SPARE_TOKENS : 0),
        .shortest = lengths->shortest,
        .longest = lengths->longest};
    problem->state_elements = synth_width(&synth.shape, OP_V) * synth.shape.key_dim;

    for (enum op_input input = 0; input < OP_INPUT_COUNT; input++)
        if (is_present(problem, input))
            create_input(problem, &synth, input);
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
