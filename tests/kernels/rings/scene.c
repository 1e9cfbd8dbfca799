#include "tests/kernels/rings/scene.h"

#include "kernels/reference/accuracy.h"
#include "kernels/reference/reference.h"
#include "protocol/base/dtype.h"
#include "protocol/base/size.h"
#include "tests/support/testing.h"

#include <math.h>
#include <stdlib.h>

enum {
    GAP_BYTES = 32
};

bool scene_is_gpu(const struct scene *scene)
{
    return device_describe(scene->rig.device)->kind == DEVICE_CUDA;
}

bool scene_is_engine(const struct scene *scene)
{
    return scene->script->flags & WINDOW_POOL;
}

int32_t scene_draw(struct scene *scene, int32_t least, int32_t most)
{
    return least + (int32_t)(synth_bits(1, scene->draws++) % (uint64_t)(most - least + 1));
}

void *scene_upload(struct scene *scene, struct buffer *buffer, const void *data, size_t bytes)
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
    if (scene_is_engine(scene)) {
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

void scene_adopt_state(struct scene *scene, int32_t sequence)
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
        scene_adopt_state(scene, i);
    }
    free(initial);
    scene_upload(scene, &scene->memory, scene->copy, scene->bytes);
}

int scene_set_up(void **state)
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

int scene_tear_down(void **state)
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

struct advance_states move_states(struct scene *scene, struct move *move)
{
    char *base = buffer_address(&scene->rig, &scene->memory);
    struct advance_states states = {
        .v_first = scene->pool.v_first,
        .slots = scene_upload(scene, &move->slots, scene->slots, sizeof scene->slots),
        .slot_bytes = (int64_t)scene->pool.slot_bytes,
        .slot_count = SLOTS,
        .ring = base + scene->ring_offset};
    pool_point_at(&scene->pool, base, &states);
    if (!scene_is_engine(scene)) {
        states.progress = (void *)(base + scene->pool.progress_offset);
        return states;
    }
    states.ring_slot_bytes = (int64_t)scene->ring_stride;
    if (scene->has_drafts)
        states.accepted =
            scene_upload(scene, &move->accepted, scene->accepted, sizeof scene->accepted);
    if (memchr(scene->has_initial, 0, ROWS))
        states.has_initial = scene_upload(scene, &move->has_initial, scene->has_initial, ROWS);
    return states;
}

void move_create(struct move *move, struct scene *scene, int32_t shortest, int32_t longest,
                 int32_t spoiled)
{
    *move = (struct move){0};
    for (size_t i = 0; i < ROWS; i++)
        move->cu_seqlens[i + 1] =
            move->cu_seqlens[i] + scene_draw(scene, i ? shortest : longest, longest);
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
            scene_upload(scene, &move->inputs[input], data, rows * row_bytes);
    }
    move->device.states = move_states(scene, move);
    move->device.cu_seqlens =
        scene_is_engine(scene) && shortest == 1 && longest == 1
            ? NULL
            : scene_upload(scene, &move->lengths, move->cu_seqlens, sizeof move->cu_seqlens);
    move->output = buffer_create(&scene->rig, 0,
                                 dtype_bytes(scene->dtype) * move->host.tokens *
                                     shape->value_heads * shape->value_dim);
    move->device.output = buffer_address(&scene->rig, &move->output);
}

void move_destroy(struct move *move, struct scene *scene)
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

void move_follow(struct scene *scene, struct move *move, const int32_t *kept)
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

const char *scene_fetch_slot(struct scene *scene, size_t slot)
{
    buffer_download(&scene->rig, &scene->memory, scene->copy);
    rig_wait(&scene->rig);
    return scene->copy + scene->pool.slot_offsets[slot];
}

struct advance_progress scene_progress(struct scene *scene, size_t slot)
{
    return *(const struct advance_progress *)(scene_fetch_slot(scene, slot) +
                                              scene->pool.progress_offset);
}

void scene_soil(struct scene *scene, int32_t slot)
{
    const struct pool *pool = &scene->pool;
    scene_fetch_slot(scene, slot);
    memset(scene->copy + pool->slot_offsets[slot], RIG_NAN_BYTE, pool->layout.state.bytes);
    memset(scene->copy + pool->windows_offset + slot * pool->windows.slot_bytes, RIG_NAN_BYTE,
           pool->windows.slot_bytes);
    memset(scene->copy + scene->ring_offset + slot * scene->ring_stride, RIG_NAN_BYTE,
           scene->ring_bytes);
    buffer_upload(&scene->rig, &scene->memory, scene->copy);
    rig_wait(&scene->rig);
}

void scene_assert_slot_is_right(struct scene *scene, int32_t sequence)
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
    assert_close(scene, shape->state_type, computed_as, scene_fetch_slot(scene, slot), want,
                 scene->state_elements);
    free(want);

    char *expected = duplicate(scene->copy, scene->bytes);
    float *window = scene->windows + sequence * scene->pool.layout.window.bytes / sizeof *window;
    for (int32_t row = 0; row < shape->conv_width - 1; row++, window += shape->conv_channels)
        pool_put_window(&scene->pool, expected, slot, row, window);
    assert_int_equal(memcmp(expected, scene->copy, scene->bytes), 0);
    free(expected);
    if (scene_is_engine(scene))
        return;
    assert_int_equal(scene_progress(scene, slot).position, scene->positions[sequence]);
    assert_false(scene_progress(scene, slot).non_finite);
}

void scene_assert_gaps_are_zero(const struct scene *scene)
{
    static const char nothing[GAP_BYTES];
    for (size_t end = 1; end <= SLOTS; end++) {
        assert_memory_equal(scene->copy + end * scene->pool.slot_bytes - GAP_BYTES, nothing,
                            GAP_BYTES);
        if (scene_is_engine(scene))
            assert_memory_equal(scene->copy + scene->ring_offset + end * scene->ring_stride -
                                    GAP_BYTES,
                                nothing, GAP_BYTES);
    }
}
