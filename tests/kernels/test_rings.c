/*
 * Deferred writes. A seeded script of steps, drafts, prefills and folds runs on slots with rings,
 * beside the float64 reference. Devices that defer nothing skip these tests.
 */
#include "kernels/reference/accuracy.h"
#include "kernels/reference/reference.h"
#include "kernels/reference/synth.h"
#include "protocol/base/dtype.h"
#include "tests/kernels/pieces.h"
#include "tests/support/testing.h"

#include <math.h>
#include <stdlib.h>

enum {
    SEQUENCES = 3,
    ROWS = SEQUENCES + 1, /* the last is padding */
    LONGEST = 70,
    MOVES = 90
};

struct script {
    const char *name;
    struct op_shape shape;
    bool fused;
    recurd_dtype dtype; /* of every input; the states are held to the bound of fp32 all the same */
};

struct scene {
    struct rig rig;
    struct synth synth;
    recurd_dtype dtype;
    struct op_layout layout;
    size_t state_elements, slot_bytes, progress_offset;
    struct buffer pool;
    char *copy; /* of the pool, as last fetched */
    double *states;
    float *windows;
    int64_t positions[SEQUENCES];
    uint64_t draws;
};

/* One advance's inputs, on the host and on the device. */
struct move {
    int32_t cu_seqlens[ROWS + 1];
    struct advance host, device;
    struct buffer inputs[OP_INPUT_COUNT], lengths, slots, output;
};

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

static int set_up(void **state)
{
    const struct script *script = *state;
    const char *device = getenv("RECURD_TEST_DEVICE");
    struct scene *scene = *state = zeros(sizeof *scene);
    rig_open(&scene->rig, device && *device ? device : "auto", true);

    struct op_shape *shape = &scene->synth.shape;
    *shape = script->shape;
    scene->dtype = script->dtype;
    shape->conv_channels = shape->conv_width ? op_channels(shape) : 0;
    scene->synth.options = op_default_options(shape);
    scene->synth.options.qk_l2norm = script->fused && shape->kind != OP_MAMBA2;
    scene->synth.options.dt_softplus = script->fused && shape->kind == OP_MAMBA2;
    scene->synth.recipe =
        (struct synth_recipe){.gates = "unsr", .with = 1U << OP_SKIP | 1U << OP_Z};
    scene->layout = op_layout(shape);
    scene->state_elements = scene->layout.state.bytes / sizeof(float);
    scene->progress_offset = scene->layout.bytes + advance_ring_bytes(scene->rig.device, shape);
    scene->slot_bytes = scene->progress_offset + sizeof(struct advance_progress);

    scene->copy = zeros(SEQUENCES * scene->slot_bytes);
    scene->states = zeros(SEQUENCES * scene->state_elements * sizeof(double));
    scene->windows = zeros(SEQUENCES * scene->layout.window.bytes);
    for (size_t i = 0; i < SEQUENCES; i++) {
        float *initial = (float *)(scene->copy + i * scene->slot_bytes);
        scene->synth.recipe.seed++;
        synth_states(&scene->synth, initial, 1);
        for (size_t j = 0; j < scene->state_elements; j++)
            scene->states[i * scene->state_elements + j] = initial[j];
    }
    upload(scene, &scene->pool, scene->copy, SEQUENCES * scene->slot_bytes);
    return 0;
}

static int tear_down(void **state)
{
    struct scene *scene = *state;
    buffer_destroy(&scene->rig, &scene->pool);
    rig_close(&scene->rig);
    free(scene->copy);
    free(scene->states);
    free(scene->windows);
    free(scene);
    return 0;
}

static struct scene *scene_with_rings(void **state)
{
    struct scene *scene = *state;
    if (scene->progress_offset == scene->layout.bytes)
        skip_because("needs a GPU");
    return scene;
}

static struct advance_states states_of(struct scene *scene)
{
    char *base = buffer_address(&scene->rig, &scene->pool);
    struct advance_states states = {.progress = (void *)(base + scene->progress_offset),
                                    .slot_bytes = (int64_t)scene->slot_bytes,
                                    .slot_count = SEQUENCES,
                                    .ring = base + scene->layout.bytes};
    advance_point_at_block(&states, &scene->synth.shape, base);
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
    const int32_t slots[ROWS] = {0, 1, 2, -1};
    move->device.states = states_of(scene);
    move->device.states.slots = upload(scene, &move->slots, slots, sizeof slots);
    move->device.cu_seqlens =
        upload(scene, &move->lengths, move->cu_seqlens, sizeof move->cu_seqlens);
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
    buffer_destroy(&scene->rig, &move->output);
}

static void assert_close(recurd_dtype dtype, const void *got, const double *want, size_t count)
{
    struct accuracy accuracy = {0};
    accuracy_add(&accuracy, dtype, got, want, count);
    if (!accuracy_within(&accuracy, accuracy_bounds(dtype, false).state))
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
        .windows = duplicate(scene->windows, SEQUENCES * scene->layout.window.bytes),
        .outputs = zeros(outputs * sizeof(double))};
    reference_advance(&move->host, &result);
    assert_close(scene->dtype, got, result.outputs, outputs);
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

static const struct advance_choice deferring = {.always_defers = true};
static const struct advance_choice at_once = {.deterministic = true};

static void step(struct scene *scene, int32_t shortest, int32_t longest,
                 struct advance_choice choice)
{
    struct move move;
    move_create(&move, scene, shortest, longest, -1);
    pieces_launch(&scene->rig, &move.device, choice);
    follow(scene, &move, NULL);
    move_destroy(&move, scene);
}

static void fold(struct scene *scene)
{
    const struct advance_states states = states_of(scene);
    rig_require(&scene->rig, advance_fold(scene->rig.stream, &scene->synth.shape, &states,
                                          SEQUENCES, &scene->rig.error));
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
    buffer_download(&scene->rig, &scene->pool, scene->copy);
    rig_wait(&scene->rig);
    return scene->copy + slot * scene->slot_bytes;
}

static struct advance_progress progress_of(struct scene *scene, size_t slot)
{
    return *(const struct advance_progress *)(fetch_slot(scene, slot) + scene->progress_offset);
}

static void assert_folds_right(struct scene *scene)
{
    const struct op_part window = scene->layout.window;
    fold(scene);
    for (size_t i = 0; i < SEQUENCES; i++) {
        const char *slot = fetch_slot(scene, i);
        assert_close(RECURD_F32, slot, scene->states + i * scene->state_elements,
                     scene->state_elements);
        assert_int_equal(
            memcmp(slot + window.offset, (char *)scene->windows + i * window.bytes, window.bytes),
            0);
        assert_int_equal(progress_of(scene, i).position, scene->positions[i]);
        assert_false(progress_of(scene, i).non_finite);
    }
    assert_true(buffer_is_intact(&scene->rig, &scene->pool, 0));
}

static void any_mix_matches_float64(void **state)
{
    struct scene *scene = scene_with_rings(state);
    for (int i = 0; i < MOVES; i++) {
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
                 (struct advance_choice){.kernel = ADVANCE_KERNEL_RECURRENT,
                                         .split = ADVANCE_SPLIT_ON});
        else
            assert_folds_right(scene);
    }
    assert_folds_right(scene);
}

static void a_head_is_written_once_in_16_steps(void **state)
{
    struct scene *scene = scene_with_rings(state);
    const size_t head_bytes = scene->layout.state.bytes / scene->synth.shape.value_heads;
    char *before = duplicate(fetch_slot(scene, 1), head_bytes);
    int writes = 0;
    for (int i = 0; i < 48; i++) {
        step(scene, 1, 1, deferring);
        writes += memcmp(before, fetch_slot(scene, 1), head_bytes) != 0;
        memcpy(before, fetch_slot(scene, 1), head_bytes);
    }
    free(before);
    assert_int_equal(writes, 3);
    assert_folds_right(scene);
}

static void a_bad_token_counts_only_if_it_is_kept(void **state)
{
    struct scene *scene = scene_with_rings(state);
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
    {"convolved", {OP_GATED_DELTA_RULE, 2, 4, 60, 100, .conv_width = 4}, true},
    {"gated_delta_product", {OP_GATED_DELTA_PRODUCT, 1, 2, 64, 36, .householders = 2}, true},
    {"simple_gla", {OP_SIMPLE_GLA, 4, 4, 36, 132}},
    {"mamba2", {OP_MAMBA2, 1, 5, 128, 64, .conv_width = 4}, true},
    {"bf16", {OP_GATED_DELTA_RULE, 1, 2, 128, 128}, true, RECURD_BF16},
    {"narrow_bf16", {OP_GATED_DELTA_PRODUCT, 1, 2, 100, 60, .householders = 2}, true, RECURD_BF16},
};

int main(void)
{
    struct CMUnitTest tests[COUNT(scripts) + 2] = {
        cmocka_unit_test_prestate_setup_teardown(a_head_is_written_once_in_16_steps, set_up,
                                                 tear_down, scripts),
        cmocka_unit_test_prestate_setup_teardown(a_bad_token_counts_only_if_it_is_kept, set_up,
                                                 tear_down, scripts),
    };
    for (size_t i = 0; i < COUNT(scripts); i++)
        tests[2 + i] = (struct CMUnitTest){scripts[i].name, any_mix_matches_float64, set_up,
                                           tear_down, &scripts[i]};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
