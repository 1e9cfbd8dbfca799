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
    return role == ROLE_PADDING || role == ROLE_PADDING_HIGH || role == ROLE_NULL ||
           (problem->accepted && problem_length(problem, sequence) == 0);
}

bool problem_turns_non_finite(const struct problem *problem, int32_t sequence)
{
    const enum case_role role = role_of(problem, sequence);
    return role == ROLE_ALL_NAN || role == ROLE_ONE_NAN || role == ROLE_OVERFLOW;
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
                             .state_type = source->flags & NARROW_STATE ? RECURD_BF16
                                           : source->flags & HALF_STATE ? RECURD_F16
                                                                        : RECURD_F32};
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
    case ROLE_FRESH:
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

static int32_t slot_of(const struct problem *problem, int32_t sequence, int32_t column)
{
    return problem->slots[sequence * problem->columns + column];
}

/* A draft needs as many slots as it has tokens, or as the draft before it had. */
static int32_t count_columns(const struct problem *problem)
{
    if (!problem->accepted)
        return problem->checkpoint_tokens ? 2 : 1;
    int32_t columns = problem->lengths.longest;
    for (int32_t i = 0; i < problem->lengths.sequences; i++)
        columns = problem->accepted[i] > columns ? problem->accepted[i] : columns;
    return columns;
}

/* With POOL the slots run backwards, and the lowest stay unused. */
static void assign_slots(struct problem *problem)
{
    const int32_t sequences = problem->lengths.sequences;
    const int32_t columns = problem->columns = count_columns(problem);
    const bool pooled = problem_has(problem, POOL);
    const int32_t count = sequences * columns + (pooled ? SPARE_SLOTS : 0);
    const int32_t window_rows = problem->source->conv_width - 2 + (problem->accepted ? columns : 1);
    problem->pool = pool_create(&problem->advance.shape, problem->source->flags, count,
                                problem->dtype, window_rows);

    problem->slots = rig_malloc((size_t)sequences * columns * sizeof *problem->slots);
    for (int32_t i = 0; i < sequences * columns; i++)
        problem->slots[i] = pooled ? count - 1 - i : i;
    for (int32_t i = 0; i < sequences; i++) {
        const enum case_role role = role_of(problem, i);
        if (role == ROLE_PADDING || role == ROLE_PADDING_HIGH || role == ROLE_NULL)
            problem->slots[(size_t)i * columns] = role == ROLE_PADDING ? -1
                                                  : role == ROLE_NULL  ? 0
                                                                       : count;
    }
    if (!problem->source->roles || !strchr(problem->source->roles, ROLE_FRESH))
        return;
    problem->has_initial = rig_malloc(sequences);
    for (int32_t i = 0; i < sequences; i++)
        problem->has_initial[i] = role_of(problem, i) != ROLE_FRESH;
}

static size_t window_elements(const struct problem *problem)
{
    return problem->pool.layout.window.bytes / sizeof(float);
}

bool problem_has_progress(const struct problem *problem)
{
    return problem_has(problem, POOL) && !problem_has(problem, WINDOW_POOL) && !problem->accepted;
}

/* Puts a sequence's initial state and window in its slots, and rounds them as that does. */
static void store_start(struct problem *problem, int32_t sequence, float *state, float *window)
{
    const struct pool *pool = &problem->pool;
    const int32_t back = problem->accepted ? problem->accepted[sequence] - 1 : 0;
    char *image = problem_has(problem, IN_PLACE) ? problem->final_pool : problem->initial_pool;
    char *stored = image + pool->slot_offsets[slot_of(problem, sequence, back)];
    dtype_from_f32(pool->shape.state_type, state, stored, problem->state_elements);
    dtype_to_f32(pool->shape.state_type, stored, state, problem->state_elements);
    for (int32_t row = 0; row < pool->shape.conv_width - 1;
         row++, window += pool->shape.conv_channels)
        pool_put_window(pool, image, slot_of(problem, sequence, 0), back + row, window);
}

/* Fills the pools, and returns every sequence's start for the reference. */
static struct reference_result create_states(struct problem *problem, const struct synth *synth)
{
    const struct pool *pool = &problem->pool;
    const int32_t sequences = problem->lengths.sequences;
    const size_t elements = problem->state_elements;
    float *states = rig_malloc(sequences * elements * sizeof *states);
    float *windows = rig_malloc(sequences * pool->layout.window.bytes);
    synth_states(synth, states, sequences);
    synth_states(&(struct synth){{OP_GATED_DELTA_RULE, 1, 1, 1, 1}}, windows,
                 (int64_t)(sequences * window_elements(problem)));

    problem->initial_pool = allocate_nan(pool->bytes);
    problem->final_pool = allocate_nan(pool->bytes);
    for (int32_t i = 0; i < sequences; i++) {
        float *state = states + i * elements;
        float *window = windows + i * window_elements(problem);
        if (problem_is_padding(problem, i))
            continue;
        if (problem_has(problem, NO_INITIAL) || role_of(problem, i) == ROLE_FRESH) {
            memset(state, 0, elements * sizeof *state);
            memset(window, 0, pool->layout.window.bytes);
        } else {
            store_start(problem, i, state, window);
        }
        char *slot = problem->final_pool + pool->slot_offsets[slot_of(problem, i, 0)];
        memset(slot + pool->layout.arrivals.offset, 0, pool->layout.arrivals.bytes);

        /* A position that needs 64 bits, and one flag that must outlast a finite state. */
        const struct advance_progress progress = {.position = (int64_t)UINT32_MAX - i,
                                                  .non_finite = i == 0};
        if (problem_has_progress(problem))
            memcpy(slot + pool->progress_offset, &progress, sizeof progress);
    }
    double *wide = rig_malloc(sequences * elements * sizeof *wide);
    for (size_t i = 0; i < sequences * elements; i++)
        wide[i] = states[i];
    free(states);
    return (struct reference_result){
        .head_count = pool->shape.value_heads, .states = wide, .windows = windows};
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

/* After how many tokens a sequence leaves its state in a column's slot; -1 if it leaves none. */
static int32_t tokens_at(const struct problem *problem, int32_t sequence, int32_t column)
{
    const int32_t length = problem_length(problem, sequence);
    if (problem_is_padding(problem, sequence))
        return -1;
    if (problem->accepted)
        return column < length ? column + 1 : -1;
    if (column == 0)
        return problem_taken(problem, sequence);
    const int32_t asked = problem->checkpoint_tokens[sequence];
    return asked > 0 && asked < length && asked % ADVANCE_CHUNK_TOKENS == 0 ? asked : -1;
}

/* Runs the reference from `start`, over all tokens if `kept` is NULL. */
static struct reference_result run_reference(const struct problem *problem,
                                             struct reference_result start, const int32_t *kept)
{
    const size_t sequences = problem->lengths.sequences;
    struct advance advance = problem->advance;
    advance.kept = kept;
    start.states = duplicate(start.states, sequences * problem->state_elements * sizeof(double));
    start.windows = duplicate(start.windows, sequences * problem->pool.layout.window.bytes);
    start.outputs = problem->want_outputs;
    start.chunk_states = problem->want_chunk_states;
    reference_advance(&advance, &start);
    return start;
}

/* A draft's windows overlap in its first slot, each a row further on. */
static void expect_state(struct problem *problem, const struct reference_result *result,
                         int32_t sequence, int32_t column)
{
    const struct op_shape *shape = &problem->advance.shape;
    const size_t elements = problem->state_elements;
    problem->states[problem->state_count++] = (struct problem_state){
        sequence, slot_of(problem, sequence, column), tokens_at(problem, sequence, column),
        duplicate(result->states + sequence * elements, elements * sizeof(double))};
    const int32_t slot = slot_of(problem, sequence, problem->accepted ? 0 : column);
    float *window = result->windows + sequence * window_elements(problem);
    for (int32_t row = 0; row < shape->conv_width - 1; row++, window += shape->conv_channels)
        pool_put_window(&problem->pool, problem->want_pool, slot,
                        row + (problem->accepted ? column : 0), window);
}

static void expect_column(struct problem *problem, struct reference_result start, int32_t column)
{
    const int32_t sequences = problem->lengths.sequences;
    int32_t *kept = rig_malloc(sequences * sizeof *kept);
    for (int32_t i = 0; i < sequences; i++)
        kept[i] = tokens_at(problem, i, column) < 0 ? 0 : tokens_at(problem, i, column);
    const struct reference_result result = run_reference(problem, start, kept);
    for (int32_t i = 0; i < sequences; i++)
        if (tokens_at(problem, i, column) >= 0)
            expect_state(problem, &result, i, column);
    free(result.states);
    free(result.windows);
    free(kept);
}

static void expect_leftovers(struct problem *problem, int32_t sequence)
{
    const struct pool *pool = &problem->pool;
    const int32_t taken = problem_taken(problem, sequence);
    char *slot = problem->want_pool + pool->slot_offsets[slot_of(problem, sequence, 0)];
    if (problem->inputs[OP_SPARE].memory && taken > 0)
        memcpy(slot + pool->layout.spare.offset,
               token_address(problem, OP_SPARE, problem->lengths.cu_seqlens[sequence] + taken - 1),
               pool->layout.spare.bytes);
    if (problem_has_progress(problem)) {
        struct advance_progress *progress = (void *)(slot + pool->progress_offset);
        progress->position += taken;
        progress->non_finite |= problem_turns_non_finite(problem, sequence);
    }
}

/* Each run gives the outputs of the tokens that it takes, so only a commit needs a further one. */
static void solve(struct problem *problem, struct reference_result start)
{
    const size_t width = problem_output_width(problem);
    const size_t most_states = (size_t)problem->lengths.sequences * problem->columns;
    problem->output_bytes = problem->advance.tokens * width * dtype_bytes(problem->dtype);
    problem->want_outputs = rig_malloc(problem->lengths.tokens * width * sizeof(double));
    problem->want_pool = duplicate(problem->final_pool, problem->pool.bytes);
    problem->states = rig_malloc(most_states * sizeof *problem->states);
    for (int32_t column = 0; column < problem->columns; column++)
        expect_column(problem, start, column);
    if (problem->kept) {
        const struct reference_result draft = run_reference(problem, start, NULL);
        free(draft.states);
        free(draft.windows);
    }
    for (int32_t i = 0; i < problem->lengths.sequences; i++) {
        if (problem_is_padding(problem, i))
            memset(problem->want_outputs + problem->lengths.cu_seqlens[i] * width, 0,
                   problem_length(problem, i) * width * sizeof(double));
        else
            expect_leftovers(problem, i);
    }
    free(start.states);
    free(start.windows);
}

void problem_set_layout(struct problem *problem, bool v_first)
{
    struct pool *pool = &problem->pool;
    if (pool->v_first == v_first)
        return;
    char *const images[] = {problem->initial_pool, problem->final_pool, problem->want_pool};
    for (size_t i = 0; i < sizeof images / sizeof *images; i++)
        for (int32_t slot = 0; slot < pool->slot_count; slot++)
            pool_transpose(pool, images[i] + pool->slot_offsets[slot],
                           dtype_bytes(pool->shape.state_type));
    for (int32_t i = 0; i < problem->state_count; i++)
        pool_transpose(pool, problem->states[i].want, sizeof(double));
    for (size_t at = 0; at < problem->chunk_states_bytes / sizeof(float);
         at += problem->state_elements)
        pool_transpose(pool, problem->want_chunk_states + at, sizeof(double));
    pool->v_first = v_first;
}

struct lengths problem_parse_lengths(const char *text)
{
    struct lengths lengths;
    struct error error;
    const recurd_status parsed = lengths_parse(text, &lengths, &error);
    assert(parsed == RECURD_OK);
    return lengths;
}

/* A number for each sequence, or NULL if `text` is. */
static int32_t *read_counts(const struct problem *problem, const char *text)
{
    if (!text)
        return NULL;
    struct lengths parsed = problem_parse_lengths(text);
    assert(parsed.sequences == problem->lengths.sequences);
    int32_t *counts = rig_malloc(parsed.sequences * sizeof *counts);
    for (int32_t i = 0; i < parsed.sequences; i++)
        counts[i] = parsed.cu_seqlens[i + 1] - parsed.cu_seqlens[i];
    lengths_free(&parsed);
    return counts;
}

struct synth problem_create_inputs(struct problem *problem, const struct kernel_case *source,
                                   enum op_kind kind, recurd_dtype dtype)
{
    *problem = (struct problem){.source = source, .dtype = dtype};
    problem->lengths = problem_parse_lengths(source->lengths);
    problem->kept = read_counts(problem, source->kept);
    problem->accepted = read_counts(problem, source->accepted);
    problem->checkpoint_tokens = read_counts(problem, source->checkpoints);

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
    create_inputs(problem, &synth);
    return synth;
}

void problem_create(struct problem *problem, const struct kernel_case *source, enum op_kind kind,
                    recurd_dtype dtype)
{
    const struct synth synth = problem_create_inputs(problem, source, kind, dtype);
    for (int32_t i = 0; i < problem->lengths.sequences; i++)
        spoil_inputs(problem, synth, i);
    assign_slots(problem);
    if (problem_has(problem, CHUNK_STATES))
        number_chunks(problem);
    solve(problem, create_states(problem, &synth));
}

void problem_destroy(struct problem *problem)
{
    for (int input = 0; input < OP_INPUT_COUNT; input++)
        free(problem->inputs[input].memory);
    free(problem->kept);
    free(problem->accepted);
    free(problem->checkpoint_tokens);
    free(problem->has_initial);
    free(problem->slots);
    free(problem->pool.slot_offsets);
    free(problem->initial_pool);
    free(problem->final_pool);
    free(problem->first_chunks);
    free(problem->want_chunk_states);
    free(problem->want_pool);
    for (int32_t i = 0; i < problem->state_count; i++)
        free(problem->states[i].want);
    free(problem->states);
    free(problem->want_outputs);
    lengths_free(&problem->lengths);
    *problem = (struct problem){0};
}
