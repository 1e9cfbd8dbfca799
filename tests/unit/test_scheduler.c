/*
 * What the scheduler launches, and when. The device is the CPU dressed as a GPU: it plans like one,
 * and holds back or fails its launches on demand.
 */
#include "cache/cache.h"
#include "kernels/backend.h"
#include "protocol/ops/cut.h"
#include "server/io/tiers.h"
#include "server/request/buffers.h"
#include "server/sched/scheduler.h"
#include "tests/support/testing.h"

#include <stdlib.h>

enum {
    DIM = 128,
    MAX_TOKENS = 17000,
    SLICE_TOKENS = 8192, /* Hopper's work bound, for one multiprocessor and one head of DIM x DIM */
    SPLIT_FROM_TOKENS = 1000,
    SPLIT_WORKSPACE_BYTES = 20 << 20,
    MAX_ROWS = 8
};

static struct {
    struct backend backend;
    const struct backend *real;
    struct device *device;
    uv_loop_t loop;
    struct cache cache;
    struct tiers tiers;
    struct scheduler scheduler;
    struct model *model;

    struct task tasks[MAX_ROWS];
    struct row rows[MAX_ROWS];
    size_t row_count;
    size_t ended_count;
    int64_t ended_after[MAX_ROWS]; /* launches */
    recurd_status statuses[MAX_ROWS];

    uv_sem_t launch_gate; /* holds back each launch of a long row */
    bool gated;
    bool failing;
} rig;

static uint16_t zeros[MAX_TOKENS * DIM];

static recurd_status plan_like_a_gpu(const struct device *device, const struct advance *advance,
                                     struct advance_choice choice, struct advance_plan *plan,
                                     struct error *error)
{
    (void)device;
    const bool long_enough = advance->longest >= SPLIT_FROM_TOKENS;
    if (choice.split == ADVANCE_SPLIT_ON && !long_enough)
        return error_set(error, RECURD_UNSUPPORTED, "too short to split");
    const bool suits_hopper = advance->shape.state_type == RECURD_F32;
    plan->kernel = advance->longest <= 16 ? ADVANCE_KERNEL_RECURRENT
                   : suits_hopper         ? ADVANCE_KERNEL_HOPPER
                                          : ADVANCE_KERNEL_PORTABLE;
    plan->context_parallel = long_enough && choice.split != ADVANCE_SPLIT_OFF;
    plan->workspace_bytes = plan->context_parallel ? SPLIT_WORKSPACE_BYTES : 0;
    return RECURD_OK;
}

static recurd_status launch(struct device_stream *stream, const struct advance *advance,
                            const struct advance_plan *plan, void *workspace, struct error *error)
{
    if (rig.gated && advance->longest >= SPLIT_FROM_TOKENS)
        uv_sem_wait(&rig.launch_gate);
    if (rig.failing)
        return error_set(error, RECURD_DEVICE, "the launch failed");
    memset(workspace, 0xff, plan->workspace_bytes);
    return rig.real->launch(stream, advance, plan, workspace, error);
}

static void build(size_t budget_bytes)
{
    struct error error;
    memset(&rig, 0, sizeof rig);
    assert_int_equal(device_open("cpu", &rig.device, &error), RECURD_OK);
    rig.real = rig.device->backend;
    rig.backend = *rig.real;
    rig.backend.plan = plan_like_a_gpu;
    rig.backend.launch = launch;
    rig.device->backend = &rig.backend;
    rig.device->info.kind = DEVICE_CUDA;
    rig.device->info.processors = 1;

    const struct layer_definition layer = {"gated_delta_rule", 1, 1, DIM, DIM, {0}};
    const struct layer_definition layers[] = {layer, layer};
    const struct options options = {
        .host_memory = "0", .disk_space = "0", .max_sequences = MAX_ROWS};
    uv_loop_init(&rig.loop);
    uv_sem_init(&rig.launch_gate, 0);
    assert_false(
        scheduler_init(&rig.scheduler, &rig.loop, rig.device, &rig.cache, budget_bytes, &error) ||
        tiers_open(&rig.tiers, &rig.loop, rig.device, &options, 4 << 20, &rig.cache, &error) ||
        model_create("", &(struct model_definition){"m", NULL, .layers = {layers, 2, NULL}},
                     &rig.model, &error) ||
        cache_define(&rig.cache, rig.model, &rig.model, &error));
}

static int set_up(void **state)
{
    (void)state;
    build(256 << 20);
    return 0;
}

static int set_up_small(void **state)
{
    (void)state;
    build(64 << 20);
    return 0;
}

static int tear_down(void **state)
{
    (void)state;
    scheduler_destroy(&rig.scheduler);
    for (size_t i = 0; i < LANE_COUNT; i++) {
        uv_close((uv_handle_t *)&rig.scheduler.lanes[i].poller, NULL);
        uv_close((uv_handle_t *)&rig.scheduler.lanes[i].worker.wake_loop, NULL);
    }
    tiers_close(&rig.tiers);
    for (int32_t i = 0; i < IO_WORKERS; i++)
        if (rig.tiers.workers[i].wake_loop.loop)
            uv_close((uv_handle_t *)&rig.tiers.workers[i].wake_loop, NULL);
    uv_close((uv_handle_t *)&rig.tiers.ticker, NULL);
    uv_close((uv_handle_t *)&rig.tiers.spinner, NULL);
    uv_run(&rig.loop, UV_RUN_DEFAULT);
    assert_int_equal(uv_loop_close(&rig.loop), 0);
    uv_sem_destroy(&rig.launch_gate);
    cache_destroy(&rig.cache);
    device_close(rig.device);
    for (size_t i = 0; i < MAX_ROWS; i++)
        free(rig.tasks[i].output);
    return 0;
}

static void on_row_ended(struct row *row, const struct error *failure)
{
    rig.statuses[row - rig.rows] = failure ? failure->status : RECURD_OK;
    rig.ended_after[row - rig.rows] = rig.scheduler.launched.launches;
    rig.ended_count++;
}

/* A task of one row, as if from a request of its own. It may be altered until run() is called. */
static struct task *add(const char *id, int32_t layer, int32_t tokens)
{
    struct error error;
    struct sequence *sequence = NULL;
    if (cache_find(&rig.cache, "", id, &sequence, &error))
        assert_false(cache_create(&rig.cache, rig.model, id, &sequence, &error) ||
                     cache_open(&rig.cache, sequence, true, NULL, &error));
    while (!cache_is_idle(&rig.cache))
        if (!cache_pump(&rig.cache))
            uv_run(&rig.loop, UV_RUN_ONCE);

    struct task *task = &rig.tasks[rig.row_count];
    *task = (struct task){rig.model, layer, .longest = tokens, .row_ended = on_row_ended};
    op_call_init(&task->call, &rig.model->layers[layer].shape);
    for (size_t input = OP_Q; input <= OP_V; input++)
        task->call.inputs[input] = (struct tensor){RECURD_BF16, 3, {tokens, 1, DIM}, zeros};
    assert_int_equal(op_call_check(&task->call, 0, &error), RECURD_OK);
    assert_int_equal(scheduler_check(&rig.scheduler, task, &error), RECURD_OK);
    task->output = malloc(tensor_bytes(&task->call.output));

    struct row *row = &rig.rows[rig.row_count++];
    *row = (struct row){.task = task, .sequence = sequence, .tokens = tokens};
    sequence_promise(sequence, layer, sequence->layers[layer].promised.position + tokens, 0);
    scheduler_add(&rig.scheduler, row);
    return task;
}

static void run_until(size_t ended)
{
    while (rig.ended_count < ended)
        if (!scheduler_pump(&rig.scheduler))
            uv_run(&rig.loop, UV_RUN_ONCE);
}

static void run(void)
{
    run_until(rig.row_count);
}

static void test_waiting_requests_share_a_launch(void **state)
{
    (void)state;
    add("a", 0, 1);
    add("b", 0, 3);
    add("c", 0, 1);
    run();
    assert_int_equal(rig.scheduler.launched.launches, 1);
    assert_int_equal(rig.scheduler.launched.rows, 3);
    assert_int_equal(rig.rows[1].sequence->layers[0].position, 3);
}

static void test_other_layers_options_and_parameters_do_not(void **state)
{
    (void)state;
    static const float parameters[] = {1, 2, 1};
    add("a", 0, 1);
    add("b", 1, 1);
    add("c", 0, 1)->call.options.scale = 2;
    for (size_t i = 0; i < COUNT(parameters); i++)
        add((const char *const[]){"d", "e", "f"}[i], 0, 1)->call.inputs[OP_A_LOG] =
            (struct tensor){RECURD_F32, 1, {1}, &parameters[i]};
    run();
    assert_int_equal(rig.scheduler.launched.launches, 5);
    assert_int_equal(rig.ended_after[3], rig.ended_after[5]);
}

static void test_one_layers_rows_run_in_order_across_lanes(void **state)
{
    (void)state;
    add("a", 0, 100);
    add("a", 0, 1);
    add("a", 0, 1);
    add("a", 0, 100);
    run();
    for (size_t i = 0; i < rig.row_count; i++)
        assert_int_equal(rig.ended_after[i], i + 1);
}

static void test_a_step_passes_a_running_slice_and_a_prompt_the_next(void **state)
{
    (void)state;
    rig.gated = true;
    add("long", 0, MAX_TOKENS);
    scheduler_pump(&rig.scheduler);
    add("prompt", 1, 100);
    add("step", 0, 1);
    run_until(1);
    assert_int_equal(rig.ended_after[2], 1);

    const int slices = (MAX_TOKENS + SLICE_TOKENS - 1) / SLICE_TOKENS;
    for (int i = 0; i < slices; i++)
        uv_sem_post(&rig.launch_gate);
    run();
    assert_int_equal(rig.ended_after[1], 3);
    assert_int_equal(rig.ended_after[0], 2 + slices);
    assert_string_equal(rig.tasks[0].kernel, "hopper+cp");
    assert_int_equal(rig.rows[0].sequence->layers[0].position, MAX_TOKENS);
}

static void test_a_small_budget_turns_the_split_off_unless_it_is_forced(void **state)
{
    (void)state;
    struct task *task = add("a", 0, 2000);
    run();
    assert_int_equal(rig.statuses[0], RECURD_OK);
    assert_string_equal(task->kernel, "hopper");

    struct error error;
    task->choice.split = ADVANCE_SPLIT_ON;
    assert_int_equal(scheduler_check(&rig.scheduler, task, &error), RECURD_UNSUPPORTED);
    assert_contains(error.message, "needs 20 MiB of workspace, but has 8 MiB");
}

static void test_the_work_bound_is_that_of_the_kernel_that_the_planner_chooses(void **state)
{
    (void)state;
    struct error error;
    struct task task = *add("a", 0, 100);
    run();
    assert_int_equal(task.launch_tokens[LANE_PREFILLS], SLICE_TOKENS);
    task.call.shape.state_type = RECURD_BF16;
    assert_int_equal(scheduler_check(&rig.scheduler, &task, &error), RECURD_OK);
    assert_int_equal(task.launch_tokens[LANE_PREFILLS], SLICE_TOKENS / 2);
}

static void test_a_forced_split_spares_a_row_too_short_for_it(void **state)
{
    (void)state;
    add("a", 0, 100)->choice.split = ADVANCE_SPLIT_ON;
    run();
    assert_int_equal(rig.statuses[0], RECURD_OK);
    assert_string_equal(rig.tasks[0].kernel, "hopper");
}

static void test_a_failed_launch_poisons_its_rows_and_stops_those_behind(void **state)
{
    (void)state;
    rig.failing = true;
    add("step", 0, 1);
    add("prompt", 0, 900);
    add("prompt", 0, 1);
    run();
    rig.failing = false;
    add("other", 0, 1);
    run();
    const recurd_status expected[] = {RECURD_DEVICE, RECURD_DEVICE, RECURD_POISONED, RECURD_OK};
    assert_memory_equal(rig.statuses, expected, sizeof expected);
    assert_int_equal(rig.rows[1].sequence->layers[0].promised.position, 0);
}

static void add_shared(const char *id, int32_t tokens)
{
    static struct buffer on_device = {.memory.on_device = true};
    struct task *task = add(id, 0, tokens);
    task->shared = true;
    task->output_buffer = &on_device;
    for (size_t input = OP_Q; input <= OP_V; input++)
        task->buffers[input] = &on_device;
}

static void test_shared_prefills_are_queued_ahead_but_not_past_an_inline_one(void **state)
{
    (void)state;
    const struct lane *lane = &rig.scheduler.lanes[LANE_PREFILLS];
    for (size_t i = 0; i < 4; i++)
        add_shared((const char *const[]){"a", "b", "c", "d"}[i], SLICE_TOKENS / 2);
    add("inline", 0, 100);
    add_shared("e", 100);
    scheduler_pump(&rig.scheduler);
    assert_int_equal(lane->in_flight_submissions, 2);
    assert_int_equal(lane->submissions[1].launch_count, 2);
    assert_ptr_equal(lane->submissions[1].launches[1].advance.inputs[OP_Q].data, zeros);
    run();
    for (size_t i = 0; i < rig.row_count; i++)
        assert_int_equal(rig.ended_after[i], i + 1);
}

static void test_a_failed_shared_launch_poisons_its_rows(void **state)
{
    (void)state;
    rig.failing = true;
    add_shared("a", 900);
    add_shared("a", 900);
    run();
    assert_int_equal(rig.statuses[0], RECURD_DEVICE);
    assert_int_equal(rig.statuses[1], RECURD_POISONED);
}

static void test_cuts_fall_on_chunks_and_leave_at_least_one(void **state)
{
    (void)state;
    for (int32_t most = CUT_DETERMINISTIC_TOKENS; most < 400; most++) {
        for (int32_t left = most + 1; left < 1500; left++) {
            const int32_t piece = cut_next(left, most);
            if (piece <= 0 || piece > most || piece % ADVANCE_CHUNK_TOKENS != 0 ||
                left - piece < ADVANCE_CHUNK_TOKENS)
                fail_msg("%d of %d tokens are taken, with room for %d", piece, left, most);
        }
    }
}

#define on_rig(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        on_rig(test_waiting_requests_share_a_launch),
        on_rig(test_other_layers_options_and_parameters_do_not),
        on_rig(test_one_layers_rows_run_in_order_across_lanes),
        on_rig(test_a_step_passes_a_running_slice_and_a_prompt_the_next),
        cmocka_unit_test_setup_teardown(test_a_small_budget_turns_the_split_off_unless_it_is_forced,
                                        set_up_small, tear_down),
        on_rig(test_the_work_bound_is_that_of_the_kernel_that_the_planner_chooses),
        on_rig(test_a_forced_split_spares_a_row_too_short_for_it),
        on_rig(test_a_failed_launch_poisons_its_rows_and_stops_those_behind),
        on_rig(test_shared_prefills_are_queued_ahead_but_not_past_an_inline_one),
        on_rig(test_a_failed_shared_launch_poisons_its_rows),
        cmocka_unit_test(test_cuts_fall_on_chunks_and_leave_at_least_one),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
