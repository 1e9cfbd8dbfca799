/* What is particular to the CPU back end: its workers, its thread count and its instruction sets.
 */
#include "kernels/advance.h"
#include "kernels/cpu/runtime/workers.h"
#include "kernels/reference/accuracy.h"
#include "kernels/reference/reference.h"
#include "kernels/reference/synth.h"
#include "tests/support/testing.h"

#include <semaphore.h>
#include <stdlib.h>
#include <string.h>

enum {
    HEADS = 4,
    KEY_DIM = 60,
    VALUE_DIM = 100,
    SEQUENCES = 4,
    TOKENS = 340,
    ROW = HEADS * VALUE_DIM,
    STATE = ROW * KEY_DIM
};

static const int32_t cu_seqlens[SEQUENCES + 1] = {0, 200, 201, 201, TOKENS};
static struct error error;
static float inputs[OP_BETA + 1][TOKENS * ROW];
static float initial[SEQUENCES * STATE];
static struct advance batch = {
    .shape = {OP_GATED_DELTA_RULE, HEADS / 2, HEADS, KEY_DIM, VALUE_DIM},
    .options = {.scale = 0.2F, .qk_l2norm = true, .householders = 1},
    .states = {.initial = initial, .slot_bytes = STATE * sizeof(float), .slot_count = SEQUENCES},
    .cu_seqlens = cu_seqlens,
    .sequences = SEQUENCES,
    .tokens = TOKENS,
    .longest = TOKENS,
};

struct result {
    float outputs[TOKENS * ROW];
    float states[SEQUENCES * STATE];
};

static int make_batch(void **state)
{
    (void)state;
    const struct synth synth = {batch.shape, batch.options, {.seed = 1, .gates = "unor"}};
    for (enum op_input input = OP_Q; input <= OP_BETA; input++) {
        synth_input(&synth, input, RECURD_F32, inputs[input], TOKENS, ROW);
        batch.inputs[input] = (struct advance_tensor){inputs[input], RECURD_F32, ROW};
    }
    synth_states(&synth, initial, SEQUENCES);
    return 0;
}

static recurd_status open_cpu(const char *threads, const char *isa, struct device **device)
{
    setenv("RECURD_CPU_THREADS", threads, 1);
    setenv("RECURD_CPU_ISA", isa, 1);
    return device_open("cpu", device, &error);
}

/* Closes the device. */
static void run(struct device *device, struct advance advance, struct result *result)
{
    struct device_stream *stream;
    struct advance_plan plan;
    memset(result, 0xff, sizeof *result);
    advance.output = result->outputs;
    advance.states.final = result->states;
    assert_int_equal(device_stream_create(device, &stream, &error), RECURD_OK);
    assert_int_equal(advance_plan(device, &advance, (struct advance_choice){0}, &plan, &error),
                     RECURD_OK);
    assert_int_equal(advance_launch(stream, &advance, &plan, NULL, &error), RECURD_OK);
    device_stream_destroy(stream);
    device_close(device);
}

static void assert_close(const float *got, const double *want, size_t count)
{
    struct accuracy accuracy = {0};
    accuracy_add(&accuracy, RECURD_F32, got, want, count);
    if (!accuracy_within(&accuracy, accuracy_bounds(RECURD_F32, false).state))
        fail_msg("the error is %g", accuracy_error(&accuracy));
}

static void every_instruction_set_matches_the_reference(void **state)
{
    (void)state;
    static double states[SEQUENCES * STATE];
    static double outputs[TOKENS * ROW];
    static struct result result;
    for (int i = 0; i < SEQUENCES * STATE; i++)
        states[i] = initial[i];
    reference_advance(&batch, &(struct reference_result){
                                  .head_count = HEADS, .states = states, .outputs = outputs});
    const char *const isas[] = {"portable", "avx2", "avx512"};
    for (size_t i = 0; i < COUNT(isas); i++) {
        struct device *device;
        const recurd_status status = open_cpu("", isas[i], &device);
        if (i > 0 && status == RECURD_UNSUPPORTED)
            continue;
        assert_int_equal(status, RECURD_OK);
        assert_non_null(strcasestr(device_describe(device)->name, isas[i]));
        run(device, batch, &result);
        assert_close(result.outputs, outputs, COUNT(outputs));
        assert_close(result.states, states, COUNT(states));
    }
}

static void results_depend_on_neither_the_threads_nor_the_batch(void **state)
{
    (void)state;
    static struct result first;
    static struct result other;
    struct device *device;
    assert_int_equal(open_cpu("1", "", &device), RECURD_OK);
    run(device, batch, &first);
    const char *const counts[] = {"2", "3", "17"};
    for (size_t i = 0; i < COUNT(counts); i++) {
        assert_int_equal(open_cpu(counts[i], "", &device), RECURD_OK);
        assert_int_equal(device_describe(device)->processors, strtol(counts[i], NULL, 10));
        run(device, batch, &other);
        assert_memory_equal(&first, &other, sizeof first);
    }
    struct advance alone = batch;
    alone.sequences = 1;
    alone.tokens = alone.longest = cu_seqlens[1];
    assert_int_equal(open_cpu("2", "", &device), RECURD_OK);
    run(device, alone, &other);
    assert_memory_equal(first.states, other.states, STATE * sizeof(float));
    assert_memory_equal(first.outputs, other.outputs, sizeof(float) * ROW * alone.tokens);
}

static void a_bad_setting_is_named(void **state)
{
    (void)state;
    struct device *device;
    assert_int_equal(open_cpu("0", "", &device), RECURD_INVALID);
    assert_int_equal(open_cpu("many", "", &device), RECURD_INVALID);
    assert_contains(error.message, "RECURD_CPU_THREADS is \"many\"");
    assert_int_equal(open_cpu("", "mmx", &device), RECURD_UNSUPPORTED);
    assert_contains(error.message, "RECURD_CPU_ISA is \"mmx\"");
}

struct semaphore_job {
    struct job job;
    int (*call)(sem_t *);
    sem_t *semaphore;
};

static void call_semaphore(const struct job *job, int64_t item, void *scratch)
{
    (void)item;
    (void)scratch;
    const struct semaphore_job *self = (const struct semaphore_job *)job;
    self->call(self->semaphore);
}

static void submit(struct workers_queue *queue, int (*call)(sem_t *), sem_t *semaphore)
{
    const struct semaphore_job self = {
        {.run = call_semaphore, .bytes = sizeof self, .items = 1, .cost_ns = INT32_MAX},
        call,
        semaphore};
    assert_int_equal(workers_submit(queue, &self.job, &error), RECURD_OK);
}

static void a_stalled_queue_holds_up_only_its_own_jobs(void **state)
{
    (void)state;
    enum {
        GATE,
        BEHIND,
        BESIDE,
        SEMAPHORES
    };
    sem_t semaphores[SEMAPHORES];
    for (int i = 0; i < SEMAPHORES; i++)
        sem_init(&semaphores[i], 0, 0);
    struct workers *workers;
    struct workers_queue *stalled;
    struct workers_queue *other;
    assert_int_equal(workers_start(2, 64, &workers, &error), RECURD_OK);
    assert_int_equal(workers_queue_create(workers, &stalled, &error), RECURD_OK);
    assert_int_equal(workers_queue_create(workers, &other, &error), RECURD_OK);
    submit(stalled, sem_wait, &semaphores[GATE]);
    submit(stalled, sem_post, &semaphores[BEHIND]);
    submit(other, sem_post, &semaphores[BESIDE]);
    assert_int_equal(sem_wait(&semaphores[BESIDE]), 0);
    assert_int_equal(sem_trywait(&semaphores[BEHIND]), -1);
    sem_post(&semaphores[GATE]);
    workers_queue_destroy(stalled);
    assert_int_equal(sem_trywait(&semaphores[BEHIND]), 0);
    workers_queue_destroy(other);
    workers_stop(workers);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_instruction_set_matches_the_reference),
        cmocka_unit_test(results_depend_on_neither_the_threads_nor_the_batch),
        cmocka_unit_test(a_bad_setting_is_named),
        cmocka_unit_test(a_stalled_queue_holds_up_only_its_own_jobs),
    };
    return cmocka_run_group_tests(tests, make_batch, NULL);
}
