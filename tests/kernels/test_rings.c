/*
 * Deferred writes. A seeded script of steps, drafts, prefills and folds runs on slots with rings,
 * beside the float64 reference. A daemon's script drafts and commits, in one block for each slot.
 * An engine's leaves its drafts pending, has pools of their own for rings and windows, starts
 * sequences in dirty slots and goes on from checkpoints.
 */
#include "kernels/reference/accuracy.h"
#include "kernels/reference/reference.h"
#include "kernels/reference/synth.h"
#include "protocol/base/dtype.h"
#include "protocol/base/size.h"
#include "tests/kernels/pieces.h"
#include "tests/support/testing.h"

#include <math.h>
#include <stdlib.h>

enum {
    SEQUENCES = 3,
    ROWS = SEQUENCES + 1,  /* the last is padding */
    SLOTS = SEQUENCES + 1, /* one is free, for a checkpoint */
    LONGEST = 70,
    LONGEST_DRAFT = 4,
    MOVES = 90,
    GAP_BYTES = 32
};

struct script {
    const char *name;
    struct op_shape shape;
    bool fused;
    recurd_dtype dtype; /* of every input; fp32 states are held to the bound of fp32 all the same */
    unsigned flags;     /* WINDOW_POOL makes it an engine's; it may add CHANNELS_FIRST */
    bool v_first;
};

struct scene {
    const struct script *script;
    struct rig rig;
    struct synth synth;
    recurd_dtype dtype;
    size_t state_elements;

    /* The device's buffer has the pool, and then an engine's rings. */
    struct pool pool;
    size_t ring_bytes, ring_offset, ring_stride, bytes;
    struct buffer memory;
    char *copy; /* of the buffer, as last fetched */

    int32_t slots[ROWS], free_slot;
    int32_t accepted[ROWS];
    uint8_t has_initial[ROWS];

    /* What float64 has for each sequence. */
    double *states;
    float *windows;
    int64_t positions[SEQUENCES];
    int roundings;      /* the most that a stored state can have had since it was last compared */
    bool has_prefilled; /* since then too, perhaps on tensor cores */
    uint64_t draws;
};

/* One advance's inputs, on the host and on the device. */
struct move {
    int32_t cu_seqlens[ROWS + 1];
    struct advance host, device;
    struct buffer inputs[OP_INPUT_COUNT], lengths, slots, accepted, has_initial, output;
};

static bool is_gpu(const struct scene *scene)
{
    return device_describe(scene->rig.device)->kind == DEVICE_CUDA;
}

static bool is_engine(const struct scene *scene)
{
    return scene->script->flags & WINDOW_POOL;
}

static int32_t draw(struct scene *scene, int32_t least, int32_t most)
{
    return least + (int32_t)(synth_bits(1, scene->draws++) % (uint64_t)(most - least + 1));
}

static void *upload(struct scene *scene, struct buffer *buffer, const void *data, size_t bytes)
{
    *buffer = buffer_create(&scene->rig, 0, bytes);
    buffer_upload(&scene->rig, buffer, data);
    rig_wait(&scene->rig);
    return buffer_address(&scene->rig, buffer);
}

static void *zeros(size_t bytes)
{
    return memset(rig_malloc(bytes), 0, bytes);
}

/* A daemon's ring lies between the block and the progress record. */
static void lay_out(struct scene *scene)
{
    const struct op_shape *shape = &scene->synth.shape;
    struct pool *pool = &scene->pool;
    *pool = pool_create(shape, POOL | (shape->conv_width ? scene->script->flags : 0), SLOTS,
                        scene->dtype, shape->conv_width - 2 + LONGEST_DRAFT);
    pool->v_first = scene->script->v_first;
    scene->ring_bytes = advance_caller_ring_bytes(scene->rig.device, shape);
    assert_true(scene->ring_bytes > 0);
    if (is_engine(scene)) {
        scene->ring_offset = pool->bytes;
        scene->ring_stride = size_round_up(scene->ring_bytes, 16) + GAP_BYTES;
        scene->bytes = pool->bytes + SLOTS * scene->ring_stride;
        return;
    }
    scene->ring_offset = pool->layout.bytes;
    pool->progress_offset += scene->ring_bytes;
    scene->ring_stride = pool->slot_bytes += scene->ring_bytes;
    scene->bytes = pool->bytes = SLOTS * pool->slot_bytes;
    for (int32_t slot = 0; slot < SLOTS; slot++)
        pool->slot_offsets[slot] = slot * (int64_t)pool->slot_bytes;
}

/* Makes a sequence's state in float64 what its slot holds in the fetched copy. */
static void adopt_state(struct scene *scene, int32_t sequence)
{
    float *values = rig_malloc(scene->state_elements * sizeof *values);
    dtype_to_f32(scene->synth.shape.state_type,
                 scene->copy + scene->pool.slot_offsets[scene->slots[sequence]], values,
                 scene->state_elements);
    if (scene->pool.v_first)
        pool_transpose(&scene->pool, values, sizeof *values);
    for (size_t i = 0; i < scene->state_elements; i++)
        scene->states[sequence * scene->state_elements + i] = values[i];
    free(values);
}

static void create_slots(struct scene *scene)
{
    float *initial = rig_malloc(scene->state_elements * sizeof *initial);
    scene->copy = zeros(scene->bytes);
    scene->states = zeros(SEQUENCES * scene->state_elements * sizeof(double));
    scene->windows = zeros(SEQUENCES * scene->pool.layout.window.bytes);
    for (int32_t i = 0; i < ROWS; i++) {
        scene->slots[i] = i < SEQUENCES ? i : -1;
        scene->accepted[i] = scene->has_initial[i] = 1;
    }
    scene->free_slot = SEQUENCES;
    for (int32_t i = 0; i < SEQUENCES; i++) {
        scene->synth.recipe.seed++;
        synth_states(&scene->synth, initial, 1);
        dtype_from_f32(scene->synth.shape.state_type, initial,
                       scene->copy + scene->pool.slot_offsets[i], scene->state_elements);
        adopt_state(scene, i);
    }
    free(initial);
    upload(scene, &scene->memory, scene->copy, scene->bytes);
}

static int set_up(void **state)
{
    const struct script *script = *state;
    const char *device = getenv("RECURD_TEST_DEVICE");
    struct scene *scene = *state = zeros(sizeof *scene);
    rig_open(&scene->rig, device && *device ? device : "auto", true);

    struct op_shape *shape = &scene->synth.shape;
    *shape = script->shape;
    scene->script = script;
    scene->dtype = script->dtype;
    shape->conv_channels = shape->conv_width ? op_channels(shape) : 0;
    scene->synth.options = op_default_options(shape);
    scene->synth.options.qk_l2norm = script->fused && shape->kind != OP_MAMBA2;
    scene->synth.options.dt_softplus = script->fused && shape->kind == OP_MAMBA2;
    scene->synth.recipe =
        (struct synth_recipe){.gates = "unsr", .with = 1U << OP_SKIP | 1U << OP_Z};
    scene->state_elements = (size_t)shape->value_heads * shape->key_dim * shape->value_dim;
    lay_out(scene);
    create_slots(scene);
    return 0;
}

static int tear_down(void **state)
{
    struct scene *scene = *state;
    buffer_destroy(&scene->rig, &scene->memory);
    free(scene->pool.slot_offsets);
    rig_close(&scene->rig);
    free(scene->copy);
    free(scene->states);
    free(scene->windows);
    free(scene);
    return 0;
}

/* Uploads the arrays that steer a move, or a fold. */
static struct advance_states states_of(struct scene *scene, struct move *move)
{
    char *base = buffer_address(&scene->rig, &scene->memory);
    struct advance_states states = {
        .v_first = scene->pool.v_first,
        .slots = upload(scene, &move->slots, scene->slots, sizeof scene->slots),
        .slot_bytes = (int64_t)scene->pool.slot_bytes,
        .slot_count = SLOTS,
        .ring = base + scene->ring_offset};
    pool_point_at(&scene->pool, base, &states);
    if (!is_engine(scene)) {
        states.progress = (void *)(base + scene->pool.progress_offset);
        return states;
    }
    states.ring_slot_bytes = (int64_t)scene->ring_stride;
    states.accepted = upload(scene, &move->accepted, scene->accepted, sizeof scene->accepted);
    if (memchr(scene->has_initial, 0, ROWS))
        states.has_initial = upload(scene, &move->has_initial, scene->has_initial, ROWS);
    return states;
}

/* If `spoiled` is not negative, that token's v holds a NaN. */
static void move_create(struct move *move, struct scene *scene, int32_t shortest, int32_t longest,
                        int32_t spoiled)
{
    *move = (struct move){0};
    for (size_t i = 0; i < ROWS; i++)
        move->cu_seqlens[i + 1] =
            move->cu_seqlens[i] + draw(scene, i ? shortest : longest, longest);
    const struct op_shape *shape = &scene->synth.shape;
    move->host = (struct advance){.shape = *shape,
                                  .options = scene->synth.options,
                                  .cu_seqlens = move->cu_seqlens,
                                  .sequences = ROWS,
                                  .tokens = move->cu_seqlens[ROWS],
                                  .shortest = shortest,
                                  .longest = longest};
    move->device = move->host;
    move->host.sequences = SEQUENCES;
    for (enum op_input input = 0; input < OP_INPUT_COUNT; input++) {
        if (!(synth_inputs(&scene->synth) & 1U << input))
            continue;
        const bool learned = op_is_parameter(op_tensor(shape->kind, input));
        const int64_t width = synth_width(shape, input), rows = learned ? 1 : move->host.tokens;
        const size_t row_bytes = width * dtype_bytes(scene->dtype);
        char *data = rig_malloc(rows * row_bytes);
        scene->synth.recipe.seed = learned ? 0 : scene->draws;
        synth_input(&scene->synth, input, scene->dtype, data, rows, width);
        if (input == OP_V && spoiled >= 0)
            dtype_from_f32(scene->dtype, &(float){NAN}, data + spoiled * row_bytes, 1);
        move->host.inputs[input] = (struct advance_tensor){data, scene->dtype, learned ? 0 : width};
        move->device.inputs[input] = move->host.inputs[input];
        move->device.inputs[input].data =
            upload(scene, &move->inputs[input], data, rows * row_bytes);
    }
    move->device.states = states_of(scene, move);
    move->device.cu_seqlens =
        is_engine(scene) && shortest == 1 && longest == 1
            ? NULL
            : upload(scene, &move->lengths, move->cu_seqlens, sizeof move->cu_seqlens);
    move->output = buffer_create(&scene->rig, 0,
                                 dtype_bytes(scene->dtype) * move->host.tokens *
                                     shape->value_heads * shape->value_dim);
    move->device.output = buffer_address(&scene->rig, &move->output);
}

static void move_destroy(struct move *move, struct scene *scene)
{
    rig_wait(&scene->rig);
    for (size_t i = 0; i < OP_INPUT_COUNT; i++) {
        free((void *)move->host.inputs[i].data);
        buffer_destroy(&scene->rig, &move->inputs[i]);
    }
    buffer_destroy(&scene->rig, &move->lengths);
    buffer_destroy(&scene->rig, &move->slots);
    buffer_destroy(&scene->rig, &move->accepted);
    buffer_destroy(&scene->rig, &move->has_initial);
    buffer_destroy(&scene->rig, &move->output);
}

/* The errors of rounding a 16-bit state are independent, so they add as squares. */
static void assert_close(const struct scene *scene, recurd_dtype dtype, recurd_dtype computed_as,
                         const void *got, const double *want, size_t count)
{
    const double drift =
        accuracy_of_storing(scene->synth.shape.state_type) * sqrt(scene->roundings);
    struct accuracy accuracy = {0};
    accuracy_add(&accuracy, dtype, got, want, count);
    if (!accuracy_within(&accuracy, accuracy_bounds(computed_as, false).state + drift))
        fail_msg("the error is %g", accuracy_error(&accuracy));
}

static void *duplicate(const void *data, size_t bytes)
{
    return memcpy(rig_malloc(bytes), data, bytes);
}

/* Checks the outputs of all the tokens, and then takes in those that are kept. */
static void follow(struct scene *scene, struct move *move, const int32_t *kept)
{
    const size_t outputs = move->output.bytes / dtype_bytes(scene->dtype);
    void *got = rig_malloc(move->output.bytes);
    buffer_download(&scene->rig, &move->output, got);
    rig_wait(&scene->rig);
    struct reference_result result = {
        .head_count = scene->synth.shape.value_heads,
        .states = duplicate(scene->states, SEQUENCES * scene->state_elements * sizeof(double)),
        .windows = duplicate(scene->windows, SEQUENCES * scene->pool.layout.window.bytes),
        .outputs = zeros(outputs * sizeof(double))};
    reference_advance(&move->host, &result);
    scene->roundings += 2;
    assert_close(scene, scene->dtype, scene->dtype, got, result.outputs, outputs);
    free(result.states);
    free(result.windows);

    result.states = scene->states;
    result.windows = scene->windows;
    move->host.kept = kept;
    reference_advance(&move->host, &result);
    for (int32_t i = 0; i < SEQUENCES; i++)
        scene->positions[i] += reference_tokens_taken(&move->host, i);
    free(result.outputs);
    free(got);
}

/* After a plain advance or a fold, no sequence has a draft or is new. */
static void forget_drafts(struct scene *scene)
{
    for (int32_t i = 0; i < ROWS; i++)
        scene->accepted[i] = scene->has_initial[i] = 1;
}

static const struct advance_choice deferring = {.always_defers = true};
static const struct advance_choice at_once = {.deterministic = true};

static void step(struct scene *scene, int32_t shortest, int32_t longest,
                 struct advance_choice choice)
{
    struct move move;
    move_create(&move, scene, shortest, longest, -1);
    pieces_launch(&scene->rig, &move.device, choice);
    follow(scene, &move, NULL);
    forget_drafts(scene);
    move_destroy(&move, scene);
}

static void fold(struct scene *scene)
{
    struct move move = {0};
    const struct advance_states states = states_of(scene, &move);
    rig_require(&scene->rig, advance_fold(scene->rig.stream, &scene->synth.shape, &states, ROWS,
                                          &scene->rig.error));
    scene->roundings++;
    forget_drafts(scene);
    move_destroy(&move, scene);
}

static void launch_draft(struct scene *scene, const struct move *move, struct advance_choice choice)
{
    struct advance draft = move->device;
    advance_make_draft(&draft.states);
    pieces_launch(&scene->rig, &draft, choice);
}

static void commit(struct scene *scene, const struct move *move, const int32_t kept[ROWS],
                   struct advance_choice choice)
{
    struct buffer counts;
    struct advance advance = move->device;
    advance.kept = upload(scene, &counts, kept, ROWS * sizeof *kept);
    advance.output = NULL;
    pieces_launch(&scene->rig, &advance, choice);
    rig_wait(&scene->rig);
    buffer_destroy(&scene->rig, &counts);
}

/* Sometimes another draft as long is dropped first, or the rings are folded before the commit. */
static void speculate(struct scene *scene)
{
    const int32_t length = draw(scene, 1, 4),
                  kept[ROWS] = {draw(scene, 0, 4), draw(scene, 0, 4), length, 1};
    struct move move;
    if (draw(scene, 0, 2) == 0) {
        move_create(&move, scene, length, length, -1);
        launch_draft(scene, &move, deferring);
        move_destroy(&move, scene);
    }
    move_create(&move, scene, length - 1, length, -1);
    launch_draft(scene, &move, draw(scene, 0, 3) ? deferring : at_once);
    if (draw(scene, 0, 7) == 0)
        fold(scene);
    commit(scene, &move, kept, draw(scene, 0, 7) ? deferring : at_once);
    follow(scene, &move, kept);
    move_destroy(&move, scene);
}

static const char *fetch_slot(struct scene *scene, size_t slot)
{
    buffer_download(&scene->rig, &scene->memory, scene->copy);
    rig_wait(&scene->rig);
    return scene->copy + scene->pool.slot_offsets[slot];
}

static struct advance_progress progress_of(struct scene *scene, size_t slot)
{
    return *(const struct advance_progress *)(fetch_slot(scene, slot) +
                                              scene->pool.progress_offset);
}

/* A sequence without tokens keeps the draft that it has. */
static void leave_pending(struct scene *scene, int32_t shortest)
{
    const int32_t longest = draw(scene, 1, LONGEST_DRAFT);
    int32_t kept[ROWS];
    struct move move;
    move_create(&move, scene, shortest, longest, -1);
    move.device.speculation = ADVANCE_PENDING_IN_RING;
    pieces_launch(&scene->rig, &move.device, (struct advance_choice){0});
    for (int32_t i = 0; i < ROWS; i++) {
        const int32_t length = move.cu_seqlens[i + 1] - move.cu_seqlens[i];
        kept[i] = length ? draw(scene, 1, length) : 0;
        scene->accepted[i] = length ? kept[i] : scene->accepted[i];
        scene->has_initial[i] = 1;
    }
    follow(scene, &move, kept);
    move_destroy(&move, scene);
}

/* Fills a slot's state, window and ring with NaN. */
static void soil(struct scene *scene, int32_t slot)
{
    const struct pool *pool = &scene->pool;
    fetch_slot(scene, slot);
    memset(scene->copy + pool->slot_offsets[slot], RIG_NAN_BYTE, pool->layout.state.bytes);
    memset(scene->copy + pool->windows_offset + slot * pool->windows.slot_bytes, RIG_NAN_BYTE,
           pool->windows.slot_bytes);
    memset(scene->copy + scene->ring_offset + slot * scene->ring_stride, RIG_NAN_BYTE,
           scene->ring_bytes);
    buffer_upload(&scene->rig, &scene->memory, scene->copy);
    rig_wait(&scene->rig);
}

/* A new sequence takes over a dirty slot, with a step, a draft or a prefill. */
static void start_anew(struct scene *scene)
{
    const int32_t sequence = draw(scene, 0, SEQUENCES - 1), how = draw(scene, 0, 2);
    const size_t window_bytes = scene->pool.layout.window.bytes;
    soil(scene, scene->slots[sequence]);
    scene->has_initial[sequence] = 0;
    memset(scene->states + sequence * scene->state_elements, 0,
           scene->state_elements * sizeof(double));
    memset((char *)scene->windows + sequence * window_bytes, 0, window_bytes);
    if (how == 0)
        leave_pending(scene, 1);
    else
        step(scene, 1, how == 1 ? 1 : LONGEST, deferring);
}

/* The first sequence leaves a checkpoint in the free slot, which is dirty, and goes on from there.
 */
static void go_on_from_checkpoint(struct scene *scene)
{
    const int32_t tokens[ROWS] = {ADVANCE_CHUNK_TOKENS},
                  slots[ROWS] = {scene->free_slot, -1, -1, -1};
    struct buffer token_buffer, slot_buffer;
    struct move move;
    soil(scene, scene->free_slot);
    move_create(&move, scene, 0, LONGEST, -1);
    move.device.checkpoint_tokens = upload(scene, &token_buffer, tokens, sizeof tokens);
    move.device.checkpoint_slots = upload(scene, &slot_buffer, slots, sizeof slots);
    pieces_launch(&scene->rig, &move.device, (struct advance_choice){0});
    follow(scene, &move, (int32_t[ROWS]){ADVANCE_CHUNK_TOKENS, LONGEST, LONGEST});
    forget_drafts(scene);
    move_destroy(&move, scene);
    buffer_destroy(&scene->rig, &token_buffer);
    buffer_destroy(&scene->rig, &slot_buffer);
    scene->free_slot = scene->slots[0];
    scene->slots[0] = slots[0];
}

static void assert_slot_is_right(struct scene *scene, int32_t sequence)
{
    const struct op_shape *shape = &scene->synth.shape;
    const int32_t slot = scene->slots[sequence];
    struct pool as_reference = scene->pool;
    as_reference.v_first = false;
    double *want = duplicate(scene->states + sequence * scene->state_elements,
                             scene->state_elements * sizeof(double));
    if (scene->pool.v_first)
        pool_transpose(&as_reference, want, sizeof *want);
    const recurd_dtype computed_as = scene->has_prefilled ? scene->dtype : RECURD_F32;
    assert_close(scene, shape->state_type, computed_as, fetch_slot(scene, slot), want,
                 scene->state_elements);
    free(want);

    char *expected = duplicate(scene->copy, scene->bytes);
    float *window = scene->windows + sequence * scene->pool.layout.window.bytes / sizeof *window;
    for (int32_t row = 0; row < shape->conv_width - 1; row++, window += shape->conv_channels)
        pool_put_window(&scene->pool, expected, slot, row, window);
    assert_int_equal(memcmp(expected, scene->copy, scene->bytes), 0);
    free(expected);
    if (is_engine(scene))
        return;
    assert_int_equal(progress_of(scene, slot).position, scene->positions[sequence]);
    assert_false(progress_of(scene, slot).non_finite);
}

static void assert_gaps_are_zero(const struct scene *scene)
{
    static const char nothing[GAP_BYTES];
    for (size_t end = 1; end <= SLOTS; end++) {
        assert_memory_equal(scene->copy + end * scene->pool.slot_bytes - GAP_BYTES, nothing,
                            GAP_BYTES);
        if (is_engine(scene))
            assert_memory_equal(scene->copy + scene->ring_offset + end * scene->ring_stride -
                                    GAP_BYTES,
                                nothing, GAP_BYTES);
    }
}

/* An engine's reference then goes on from the stored states, so that their drift does not pile up.
 */
static void assert_folds_right(struct scene *scene)
{
    fold(scene);
    for (int32_t i = 0; i < SEQUENCES; i++) {
        assert_slot_is_right(scene, i);
        if (is_engine(scene))
            adopt_state(scene, i);
    }
    scene->roundings = 0;
    scene->has_prefilled = false;
    assert_gaps_are_zero(scene);
    assert_true(buffer_is_intact(&scene->rig, &scene->memory, 0));
}

static void make_engine_move(struct scene *scene)
{
    const int32_t what = draw(scene, 0, 39);
    scene->has_prefilled |= what >= 31 && what < 37;
    if (what < 12)
        step(scene, 1, 1, deferring);
    else if (what < 14)
        step(scene, 0, draw(scene, 2, 9), deferring);
    else if (what < 29)
        leave_pending(scene, what < 18 ? 0 : 1);
    else if (what < 31)
        step(scene, 1, 1, (struct advance_choice){0});
    else if (what < 35)
        start_anew(scene);
    else if (what < 37)
        go_on_from_checkpoint(scene);
    else
        assert_folds_right(scene);
}

static void make_daemon_move(struct scene *scene)
{
    const int32_t what = draw(scene, 0, 39);
    if (what < 18)
        step(scene, 1, 1, deferring);
    else if (what < 24)
        step(scene, 0, draw(scene, 2, 9), deferring);
    else if (what < 36)
        speculate(scene);
    else if (what < 38)
        step(scene, 0, 2, at_once);
    else if (what < 39)
        step(scene, 0, LONGEST,
             (struct advance_choice){
                 .kernel = is_gpu(scene) ? ADVANCE_KERNEL_RECURRENT : ADVANCE_KERNEL_CPU,
                 .split = is_gpu(scene) ? ADVANCE_SPLIT_ON : ADVANCE_SPLIT_OFF});
    else
        assert_folds_right(scene);
}

static void any_mix_matches_float64(void **state)
{
    struct scene *scene = *state;
    for (int i = 0; i < MOVES; i++)
        (is_engine(scene) ? make_engine_move : make_daemon_move)(scene);
    assert_folds_right(scene);
}

/* The CPU gains nothing by deferring, and writes at every step. */
static void assert_writes_once_in(struct scene *scene, int steps)
{
    const size_t head_bytes = scene->pool.layout.state.bytes / scene->synth.shape.value_heads;
    char *before = duplicate(fetch_slot(scene, 1), head_bytes);
    int writes = 0;
    for (int i = 0; i < 3 * steps; i++) {
        step(scene, 1, 1, deferring);
        writes += memcmp(before, fetch_slot(scene, 1), head_bytes) != 0;
        memcpy(before, fetch_slot(scene, 1), head_bytes);
    }
    free(before);
    assert_int_equal(writes, is_gpu(scene) ? 3 : 3 * steps);
    assert_folds_right(scene);
}

static void a_gpu_writes_a_head_once_in_16_steps(void **state)
{
    assert_writes_once_in(*state, 16);
}

static void with_gates_per_channel_it_is_once_in_9(void **state)
{
    assert_writes_once_in(*state, 9);
}

static void a_bad_token_counts_only_if_it_is_kept(void **state)
{
    struct scene *scene = *state;
    struct move move;
    for (int32_t kept = 2; kept <= 3; kept++) {
        move_create(&move, scene, 4, 4, 2);
        launch_draft(scene, &move, deferring);
        commit(scene, &move, (int32_t[ROWS]){kept, 4, 4, 4}, deferring);
        move_destroy(&move, scene);
        assert_int_equal(progress_of(scene, 0).non_finite, kept == 3);
        assert_false(progress_of(scene, 1).non_finite);
    }
    move_create(&move, scene, 1, 1, 1);
    pieces_launch(&scene->rig, &move.device, deferring);
    move_destroy(&move, scene);
    assert_true(progress_of(scene, 1).non_finite);
    assert_false(progress_of(scene, 2).non_finite);
}

static struct script scripts[] = {
    {"gated_delta_rule", {OP_GATED_DELTA_RULE, 1, 2, 128, 128}},
    {"convolved", {OP_GATED_DELTA_RULE, 2, 4, 56, 104, .conv_width = 4}, true},
    {"gated_delta_product", {OP_GATED_DELTA_PRODUCT, 1, 2, 64, 40, .householders = 2}, true},
    {"simple_gla", {OP_SIMPLE_GLA, 4, 4, 40, 136}},
    {"mamba2", {OP_MAMBA2, 1, 5, 128, 64, .conv_width = 4}, true},
    {"bf16", {OP_GATED_DELTA_RULE, 1, 2, 128, 128}, true, RECURD_BF16},
    {"narrow_bf16", {OP_GATED_DELTA_PRODUCT, 1, 2, 104, 56, .householders = 2}, true, RECURD_BF16},
    {"v_first", {OP_GATED_DELTA_RULE, 1, 2, 128, 128}, .v_first = true},
    {"kda", {OP_KDA, 1, 2, 128, 128, .conv_width = 4}, true},
    {"gla", {OP_GLA, 1, 2, 40, 200}, .v_first = true},
    {"rwkv6", {OP_RWKV6, 2, 2, 64, 64}},
    {"rwkv7", {OP_RWKV7, 2, 2, 64, 64}, false, RECURD_BF16},

    {"engine", {OP_GATED_DELTA_RULE, 1, 2, 128, 128}, false, RECURD_F32, WINDOW_POOL},
    {"engine_v_first",
     {OP_GATED_DELTA_RULE, 2, 4, 56, 104, .conv_width = 4},
     true,
     RECURD_F32,
     WINDOW_POOL,
     true},
    {"engine_vllm",
     {OP_GATED_DELTA_RULE, 2, 4, 128, 128, .conv_width = 4},
     true,
     RECURD_BF16,
     WINDOW_POOL,
     true},
    {"engine_sglang_bf16",
     {OP_GATED_DELTA_RULE, 1, 2, 128, 128, .conv_width = 4, .state_type = RECURD_BF16},
     true,
     RECURD_BF16,
     WINDOW_POOL | CHANNELS_FIRST,
     true},
    {"engine_bf16_k_first",
     {OP_GATED_DELTA_RULE, 1, 2, 96, 192, .state_type = RECURD_BF16},
     true,
     RECURD_BF16,
     WINDOW_POOL},
    {"engine_fp16",
     {OP_GATED_DELTA_RULE, 1, 3, 64, 72, .conv_width = 3, .state_type = RECURD_F16},
     true,
     RECURD_F16,
     WINDOW_POOL},
    {"engine_product",
     {OP_GATED_DELTA_PRODUCT, 1, 2, 64, 40, .householders = 2, .conv_width = 2},
     true,
     RECURD_F32,
     WINDOW_POOL | CHANNELS_FIRST,
     true},
    {"engine_mamba2",
     {OP_MAMBA2, 1, 5, 128, 64, .conv_width = 4, .state_type = RECURD_F16},
     true,
     RECURD_BF16,
     WINDOW_POOL,
     true},
    {"engine_simple_gla", {OP_SIMPLE_GLA, 2, 2, 40, 384}, false, RECURD_F32, WINDOW_POOL, true},
    {"engine_kda", {OP_KDA, 1, 1, 128, 128, .conv_width = 4}, true, RECURD_BF16, WINDOW_POOL, true},
    {"engine_rwkv7",
     {OP_RWKV7, 1, 1, 72, 88, .state_type = RECURD_BF16},
     false,
     RECURD_BF16,
     WINDOW_POOL},
};

int main(void)
{
    static struct script by_channel = {"kda", {OP_KDA, 1, 2, 128, 128}};
    struct CMUnitTest tests[COUNT(scripts) + 4] = {
        cmocka_unit_test_prestate_setup_teardown(a_gpu_writes_a_head_once_in_16_steps, set_up,
                                                 tear_down, scripts),
        cmocka_unit_test_prestate_setup_teardown(a_bad_token_counts_only_if_it_is_kept, set_up,
                                                 tear_down, scripts),
        cmocka_unit_test_prestate_setup_teardown(with_gates_per_channel_it_is_once_in_9, set_up,
                                                 tear_down, &by_channel),
        {"a_bad_token_with_gates_per_channel", a_bad_token_counts_only_if_it_is_kept, set_up,
         tear_down, &by_channel},
    };
    for (size_t i = 0; i < COUNT(scripts); i++)
        tests[4 + i] = (struct CMUnitTest){scripts[i].name, any_mix_matches_float64, set_up,
                                           tear_down, &scripts[i]};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
