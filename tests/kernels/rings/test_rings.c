/*
 * Deferred writes. A seeded script of steps, drafts, prefills and folds runs on slots with rings,
 * beside the float64 reference. A daemon's script drafts and commits, in one block for each slot.
 * An engine's leaves its drafts pending, has pools of their own for rings and windows, starts
 * sequences in dirty slots and goes on from checkpoints.
 */
#include "tests/kernels/pieces.h"
#include "tests/kernels/rings/scene.h"
#include "tests/support/testing.h"

#include <stdlib.h>

enum {
    MOVES = 90
};

/* After a plain advance or a fold, no sequence has a draft or is new. */
static void forget_drafts(struct scene *scene)
{
    for (int32_t i = 0; i < ROWS; i++)
        scene->accepted[i] = scene->has_initial[i] = 1;
    scene->has_drafts = false;
}

static const struct advance_choice deferring = {.always_defers = true};
static const struct advance_choice at_once = {.deterministic = true};

static void step(struct scene *scene, int32_t shortest, int32_t longest,
                 struct advance_choice choice)
{
    struct move move;
    move_create(&move, scene, shortest, longest, -1);
    pieces_launch(&scene->rig, &move.device, choice);
    move_follow(scene, &move, NULL);
    forget_drafts(scene);
    move_destroy(&move, scene);
}

static void fold(struct scene *scene)
{
    struct move move = {0};
    const struct advance_states states = move_states(scene, &move);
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
    advance.kept = scene_upload(scene, &counts, kept, ROWS * sizeof *kept);
    advance.output = NULL;
    pieces_launch(&scene->rig, &advance, choice);
    rig_wait(&scene->rig);
    buffer_destroy(&scene->rig, &counts);
}

/* Sometimes another draft as long is dropped first, or the rings are folded before the commit. */
static void speculate(struct scene *scene)
{
    const int32_t length = scene_draw(scene, 1, 4),
                  kept[ROWS] = {scene_draw(scene, 0, 4), scene_draw(scene, 0, 4), length, 1};
    struct move move;
    if (scene_draw(scene, 0, 2) == 0) {
        move_create(&move, scene, length, length, -1);
        launch_draft(scene, &move, deferring);
        move_destroy(&move, scene);
    }
    move_create(&move, scene, length - 1, length, -1);
    launch_draft(scene, &move, scene_draw(scene, 0, 3) ? deferring : at_once);
    if (scene_draw(scene, 0, 7) == 0)
        fold(scene);
    commit(scene, &move, kept, scene_draw(scene, 0, 7) ? deferring : at_once);
    move_follow(scene, &move, kept);
    move_destroy(&move, scene);
}

/* A sequence without tokens keeps the draft that it has. */
static void leave_pending(struct scene *scene, int32_t shortest)
{
    const int32_t longest = scene_draw(scene, 1, LONGEST_DRAFT);
    int32_t kept[ROWS];
    struct move move;
    scene->has_drafts = true;
    move_create(&move, scene, shortest, longest, -1);
    move.device.speculation = ADVANCE_PENDING_IN_RING;
    pieces_launch(&scene->rig, &move.device, (struct advance_choice){0});
    for (int32_t i = 0; i < ROWS; i++) {
        const int32_t length = move.cu_seqlens[i + 1] - move.cu_seqlens[i];
        kept[i] = length ? scene_draw(scene, 1, length) : 0;
        scene->accepted[i] = length ? kept[i] : scene->accepted[i];
        scene->has_initial[i] = 1;
    }
    move_follow(scene, &move, kept);
    move_destroy(&move, scene);
}

/* A new sequence takes over a dirty slot, with a step, a draft or a prefill. */
static void start_anew(struct scene *scene)
{
    const int32_t sequence = scene_draw(scene, 0, SEQUENCES - 1), how = scene_draw(scene, 0, 2);
    const size_t window_bytes = scene->pool.layout.window.bytes;
    scene_soil(scene, scene->slots[sequence]);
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
    scene_soil(scene, scene->free_slot);
    move_create(&move, scene, 0, LONGEST, -1);
    move.device.checkpoint_tokens = scene_upload(scene, &token_buffer, tokens, sizeof tokens);
    move.device.checkpoint_slots = scene_upload(scene, &slot_buffer, slots, sizeof slots);
    pieces_launch(&scene->rig, &move.device, (struct advance_choice){0});
    move_follow(scene, &move, (int32_t[ROWS]){ADVANCE_CHUNK_TOKENS, LONGEST, LONGEST});
    forget_drafts(scene);
    move_destroy(&move, scene);
    buffer_destroy(&scene->rig, &token_buffer);
    buffer_destroy(&scene->rig, &slot_buffer);
    scene->free_slot = scene->slots[0];
    scene->slots[0] = slots[0];
}

/* An engine's reference then goes on from the stored states, so that their drift does not pile up.
 */
static void assert_folds_right(struct scene *scene)
{
    fold(scene);
    for (int32_t i = 0; i < SEQUENCES; i++) {
        scene_assert_slot_is_right(scene, i);
        if (scene_is_engine(scene))
            scene_adopt_state(scene, i);
    }
    scene->roundings = 0;
    scene->has_prefilled = false;
    scene_assert_gaps_are_zero(scene);
    assert_true(buffer_is_intact(&scene->rig, &scene->memory, 0));
}

static void make_engine_move(struct scene *scene)
{
    const int32_t what = scene_draw(scene, 0, 39);
    scene->has_prefilled |= what >= 31 && what < 37;
    if (what < 12)
        step(scene, 1, 1, deferring);
    else if (what < 14)
        step(scene, 0, scene_draw(scene, 2, 9), deferring);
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
    const int32_t what = scene_draw(scene, 0, 39);
    if (what < 18)
        step(scene, 1, 1, deferring);
    else if (what < 24)
        step(scene, 0, scene_draw(scene, 2, 9), deferring);
    else if (what < 36)
        speculate(scene);
    else if (what < 38)
        step(scene, 0, 2, at_once);
    else if (what < 39)
        step(scene, 0, LONGEST,
             (struct advance_choice){
                 .kernel = scene_is_gpu(scene) ? ADVANCE_KERNEL_RECURRENT : ADVANCE_KERNEL_CPU,
                 .split = scene_is_gpu(scene) ? ADVANCE_SPLIT_ON : ADVANCE_SPLIT_OFF});
    else
        assert_folds_right(scene);
}

static void any_mix_matches_float64(void **state)
{
    struct scene *scene = *state;
    for (int i = 0; i < MOVES; i++)
        (scene_is_engine(scene) ? make_engine_move : make_daemon_move)(scene);
    assert_folds_right(scene);
}

/* The CPU gains nothing by deferring, and writes at every step. */
static void assert_writes_once_in(struct scene *scene, int steps)
{
    const size_t head_bytes = scene->pool.layout.state.bytes / scene->synth.shape.value_heads;
    char *before = memcpy(rig_malloc(head_bytes), scene_fetch_slot(scene, 1), head_bytes);
    int writes = 0;
    for (int i = 0; i < 3 * steps; i++) {
        step(scene, 1, 1, deferring);
        writes += memcmp(before, scene_fetch_slot(scene, 1), head_bytes) != 0;
        memcpy(before, scene_fetch_slot(scene, 1), head_bytes);
    }
    free(before);
    assert_int_equal(writes, scene_is_gpu(scene) ? 3 : 3 * steps);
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
        assert_int_equal(scene_progress(scene, 0).non_finite, kept == 3);
        assert_false(scene_progress(scene, 1).non_finite);
    }
    move_create(&move, scene, 1, 1, 1);
    pieces_launch(&scene->rig, &move.device, deferring);
    move_destroy(&move, scene);
    assert_true(scene_progress(scene, 1).non_finite);
    assert_false(scene_progress(scene, 2).non_finite);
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
    {"rwkv7_v_first", {OP_RWKV7, 1, 1, 56, 40}, .v_first = true},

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
    {"engine_narrow_kda", {OP_KDA, 1, 1, 40, 56}, true, RECURD_BF16, WINDOW_POOL},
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
        cmocka_unit_test_prestate_setup_teardown(a_gpu_writes_a_head_once_in_16_steps, scene_set_up,
                                                 scene_tear_down, scripts),
        cmocka_unit_test_prestate_setup_teardown(a_bad_token_counts_only_if_it_is_kept,
                                                 scene_set_up, scene_tear_down, scripts),
        cmocka_unit_test_prestate_setup_teardown(with_gates_per_channel_it_is_once_in_9,
                                                 scene_set_up, scene_tear_down, &by_channel),
        {"a_bad_token_with_gates_per_channel", a_bad_token_counts_only_if_it_is_kept, scene_set_up,
         scene_tear_down, &by_channel},
    };
    for (size_t i = 0; i < COUNT(scripts); i++)
        tests[4 + i] = (struct CMUnitTest){scripts[i].name, any_mix_matches_float64, scene_set_up,
                                           scene_tear_down, &scripts[i]};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
