/* <recurd/ops.h> on RECURD_TEST_DEVICE. test_kernels has the kernels; this has the way to them. */
#include "kernels/reference/accuracy.h"
#include "tests/kernels/compare.h"
#include "tests/kernels/trial.h"
#include "tests/support/testing.h"

#include <pthread.h>
#include <recurd/ops.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#define assert_ok(call)                                                                            \
    do {                                                                                           \
        if ((call) != RECURD_OK)                                                                   \
            fail_msg("%s", recurd_last_error());                                                   \
    } while (0)

static struct rig rig;

/* A case's tensors on the device, and the arguments that name them. */
struct call {
    struct trial trial;
    recurd_tensor inputs[OP_INPUT_COUNT];
    recurd_option options[OP_MAX_OPTIONS];
    recurd_advance_report report;
    recurd_ops_args args;
};

static const struct kernel_case ragged = {
    .name = "ragged",
    .lengths = "70+0+1+2100",
    .heads = {1, 2},
    .flags = STRIDED | CHUNK_STATES,
    .options = {.scale = 0.5F, .qk_l2norm = true, .gate_in_kernel = true}};

static const struct kernel_case small = {
    .name = "small", .lengths = "3+70+1", .heads = {2, 4}, .dims = {32, 48}};

static int open_rig(void **state)
{
    (void)state;
    const char *device = getenv("RECURD_TEST_DEVICE");
    rig_open(&rig, device && *device ? device : "auto", true);
    return 0;
}

static int close_rig(void **state)
{
    (void)state;
    rig_close(&rig);
    return 0;
}

static bool on_gpu(void)
{
    return device_describe(rig.device)->kind == DEVICE_CUDA;
}

static void name_arguments(struct call *call)
{
    const struct advance *advance = &call->trial.advance;
    const struct op_descriptor *op = op_describe(advance->shape.kind);
    for (size_t i = 0; i < op->tensor_count; i++) {
        const struct op_tensor_spec *spec = &op->tensors[i];
        const struct advance_tensor *given = &advance->inputs[spec->input];
        const struct tensor expected = op_expect(spec, &advance->shape, advance->tokens);
        recurd_tensor *tensor = &call->inputs[call->args.input_count];
        *tensor = RECURD_INIT(recurd_tensor, .name = spec->name, .dtype = given->dtype,
                              .rank = expected.rank, .data = given->data,
                              .token_stride = op_is_parameter(spec) ? 0 : given->token_stride);
        memcpy(tensor->shape, expected.shape, sizeof expected.shape);
        call->args.input_count += given->data != NULL;
    }
    for (size_t i = 0; i < op->option_count; i++)
        call->options[i] = (recurd_option){op->options[i].name,
                                           op_option_value(&op->options[i], &advance->options)};
    call->args.option_count = op->option_count;
}

static void prepare_for(struct call *call, const struct kernel_case *source, enum op_kind kind)
{
    struct trial *trial = &call->trial;
    trial_create(trial, &rig, source, kind, RECURD_BF16);
    buffer_upload(&rig, &trial->buffers[BUFFER_INITIAL], trial->problem.initial_pool);
    buffer_upload(&rig, &trial->buffers[BUFFER_CU_SEQLENS], trial->cu_seqlens);
    const struct advance *advance = &trial->advance;
    call->report = (recurd_advance_report){.size = sizeof call->report};
    call->args = RECURD_INIT(
        recurd_ops_args, .op = op_describe(kind)->name, .state_type = advance->shape.state_type,
        .device = device_describe(rig.device)->id, .inputs = call->inputs, .options = call->options,
        .cu_seqlens = advance->cu_seqlens, .sequence_count = advance->sequences,
        .initial_states = advance->states.initial, .final_states = advance->states.final,
        .chunk_states = advance->chunk_states, .first_chunks = advance->first_chunks,
        .output = advance->output, .output_bytes = trial->problem.output_bytes,
        .report = &call->report);
    name_arguments(call);
    assert_ok(recurd_ops_workspace_bytes(&call->args, &call->args.workspace_bytes));
    trial->buffers[BUFFER_WORKSPACE] = buffer_create(&rig, 0, call->args.workspace_bytes);
    call->args.workspace = buffer_address(&rig, &trial->buffers[BUFFER_WORKSPACE]);
    rig_wait(&rig);
}

static void prepare(struct call *call, const struct kernel_case *source)
{
    prepare_for(call, source, OP_GATED_DELTA_RULE);
}

static void fetch(struct call *call)
{
    struct trial *trial = &call->trial;
    struct device_stream used;
    rig_require(&rig, device_stream_borrow(rig.device, call->args.stream, &used, &rig.error));
    rig_require(&rig, device_event_record(rig.event, &used, &rig.error));
    rig_require(&rig, device_event_wait(rig.event, rig.timeout_ms, &rig.error));
    buffer_download(&rig, &trial->buffers[BUFFER_OUTPUT], trial->first.output);
    buffer_download(&rig, &trial->buffers[BUFFER_FINAL], trial->first.pool);
    buffer_download(&rig, &trial->buffers[BUFFER_CHUNK_STATES], trial->first.chunk_states);
    rig_wait(&rig);
}

static void assert_holds(struct comparison comparison)
{
    if (!comparison.holds)
        fail_msg("%s", comparison.fault);
}

static void assert_right(struct call *call)
{
    const struct trial *trial = &call->trial;
    const struct accuracy_bounds bounds = accuracy_bounds(RECURD_BF16, false);
    fetch(call);
    assert_holds(compare_outputs(&trial->problem, trial->first.output, bounds.output));
    assert_holds(compare_states(&trial->problem, trial->first.pool, bounds.state));
    if (call->args.chunk_states)
        assert_holds(
            compare_chunk_states(&trial->problem, trial->first.chunk_states, bounds.state));
}

static void assert_untouched(struct call *call)
{
    const struct trial *trial = &call->trial;
    fetch(call);
    assert_memory_equal(trial->first.pool, trial->problem.final_pool, trial->problem.pool.bytes);
    for (size_t i = 0; i < trial->problem.output_bytes; i++)
        assert_int_equal((unsigned char)trial->first.output[i], RIG_NAN_BYTE);
}

static void strides_options_and_chunk_states_reach_the_kernels(void **state)
{
    (void)state;
    struct call call;
    prepare(&call, &ragged);
    assert_ok(recurd_ops_advance(&call.args));
    assert_right(&call);
    assert_contains(call.report.kernel, on_gpu() ? "+cp" : "cpu");
    assert_true(buffer_is_intact(&rig, &call.trial.buffers[BUFFER_WORKSPACE], 0));
    if (on_gpu()) {
        call.args.workspace_bytes--;
        assert_int_equal(recurd_ops_advance(&call.args), RECURD_INVALID);
        assert_contains(recurd_last_error(), "the workspace needs");
    }
    size_t bytes = 1;
    call.args.deterministic = true;
    assert_ok(recurd_ops_workspace_bytes(&call.args, &bytes));
    assert_int_equal(bytes, 0);
    trial_destroy(&call.trial);
}

static void a_graph_reads_its_lengths_and_indices_when_it_runs(void **state)
{
    (void)state;
    struct call call;
    prepare(&call, &small);
    struct buffer *bounds = &call.trial.buffers[BUFFER_CU_SEQLENS];
    struct buffer indices = buffer_create(&rig, 0, 3 * sizeof(int32_t));
    call.args.state_indices = buffer_address(&rig, &indices);
    call.args.stream = rig.stream->native;
    buffer_fill_with_nan(&rig, bounds);
    struct device_graph *graph;
    rig_require(&rig, device_graph_begin(rig.stream, &rig.error));
    const recurd_status status = recurd_ops_advance(&call.args);
    rig_require(&rig, device_graph_end(rig.stream, &graph, &rig.error));
    assert_ok(status);
    assert_untouched(&call);

    buffer_upload(&rig, bounds, call.trial.cu_seqlens);
    rig_require(&rig, device_graph_launch(graph, rig.stream, &rig.error)); /* all padding */
    fetch(&call);
    assert_memory_equal(call.trial.first.pool, call.trial.problem.final_pool,
                        call.trial.problem.pool.bytes);
    buffer_upload(&rig, &indices, call.trial.slots);
    rig_require(&rig, device_graph_launch(graph, rig.stream, &rig.error));
    assert_right(&call);
    device_graph_destroy(graph);
    buffer_destroy(&rig, &indices);
    trial_destroy(&call.trial);
}

static void assert_refused(const recurd_ops_args *args, const char *cause)
{
    assert_int_not_equal(recurd_ops_advance(args), RECURD_OK);
    assert_contains(recurd_last_error(), cause);
}

/* Tries the call with one thing changed. */
#define REFUSE(field, value, cause)                                                                \
    do {                                                                                           \
        const struct call intact = call;                                                           \
        call.field = (value);                                                                      \
        assert_refused(&call.args, cause);                                                         \
        call = intact;                                                                             \
    } while (0)

static void a_wrong_argument_is_named_and_nothing_runs(void **state)
{
    (void)state;
    struct call call;
    prepare(&call, &small);
    assert_refused(NULL, "recurd_ops_args");
    REFUSE(args.op, "lstm", "gated_delta_rule");
    REFUSE(args.device, NULL, "unknown device");
    REFUSE(args.input_count, 2, "needs v");
    REFUSE(inputs[OP_G].name, "gate", "\"gate\"");
    REFUSE(inputs[OP_K].dtype, RECURD_F16, "k is fp16");
    REFUSE(inputs[OP_BETA].shape[0], 5, "beta has 5 tokens");
    REFUSE(inputs[OP_V].token_stride, -192, "stride");
    REFUSE(options[0].name, "scales", "\"scales\"");
    REFUSE(args.options, NULL, "option_count");
    REFUSE(args.kernel, "warp", "\"warp\"");
    REFUSE(args.context_parallel, "yes", "\"yes\"");
    REFUSE(args.output_bytes, 10, "the output needs");
    REFUSE(args.cu_seqlens, NULL, "cu_seqlens");
    REFUSE(args.shortest, 30, "at least 30");
    REFUSE(args.state_count, 2, "only 2 states");
    REFUSE(args.final_states, (char *)call.args.final_states + 2, "final_states must be aligned");
    REFUSE(args.chunk_states, call.args.final_states, "first_chunks");
    if (on_gpu()) {
        REFUSE(inputs[OP_K].data, call.trial.problem.inputs[OP_K].memory, "k is in host memory");
        REFUSE(args.cu_seqlens, call.trial.cu_seqlens, "cu_seqlens is in host memory");
    } else {
        REFUSE(args.cu_seqlens, ((const int32_t[]){0, 3, 73, 75}), "at most 74");
        REFUSE(args.cu_seqlens, ((const int32_t[]){0, 9, 3, 74}), "a length of -6");
        REFUSE(args.longest, 64, "a length of 70");
        REFUSE(args.stream, RECURD_DEFAULT_STREAM, "must be NULL");
    }
    assert_untouched(&call);
    trial_destroy(&call.trial);
}

static void *advance_often(void *call)
{
    for (int i = 0; i < 50; i++)
        if (recurd_ops_advance(&((struct call *)call)->args))
            return call;
    return NULL;
}

static void threads_may_call_at_once(void **state)
{
    (void)state;
    struct call calls[4];
    pthread_t threads[COUNT(calls)];
    void *failures[COUNT(calls)];
    for (size_t i = 0; i < COUNT(calls); i++)
        prepare(&calls[i], &small);
    for (size_t i = 0; i < COUNT(calls); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, advance_often, &calls[i]), 0);
    for (size_t i = 0; i < COUNT(calls); i++)
        pthread_join(threads[i], &failures[i]);
    for (size_t i = 0; i < COUNT(calls); i++) {
        assert_null(failures[i]);
        assert_right(&calls[i]);
        trial_destroy(&calls[i].trial);
    }
}

static void a_forked_child_is_told_so(void **state)
{
    (void)state;
    struct call call;
    prepare(&call, &small);
    const pid_t child = fork();
    if (child == 0) {
        alarm(10);
        _exit((int)recurd_ops_advance(&call.args));
    }
    int status = 0;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_true(WIFEXITED(status));
    assert_int_equal(WEXITSTATUS(status), RECURD_FORKED);
    assert_ok(recurd_ops_advance(&call.args));
    assert_right(&call);
    trial_destroy(&call.trial);
}

static void every_operator_finds_its_shape_and_its_blocks(void **state)
{
    (void)state;
    static const struct kernel_case whole = {.name = "whole",
                                             .lengths = "70+1+2",
                                             .heads = {2, 4},
                                             .dims = {32, 24},
                                             .flags = NARROW_STATE | SPARE_BYTES,
                                             .conv_width = 3,
                                             .options = EVERYTHING_FUSED,
                                             .recipe.with = EVERY_EXTRA};
    for (enum op_kind kind = 0; kind < OP_KIND_COUNT; kind++) {
        struct call call;
        prepare_for(&call, &whole, kind);
        assert_ok(recurd_ops_advance(&call.args));
        assert_right(&call);

        const struct problem *problem = &call.trial.problem;
        recurd_ops_block block = {.size = sizeof block};
        assert_ok(recurd_ops_layout(&call.args, &block));
        assert_int_equal(block.bytes, problem->pool.slot_bytes);
        assert_memory_equal(call.trial.first.pool + block.window_offset,
                            problem->want_pool + problem->pool.windows_offset,
                            problem->pool.layout.window.bytes);
        trial_destroy(&call.trial);
    }
}

static void the_key_update_runs_alone(void **state)
{
    (void)state;
    /* Two tokens of three channels; k has a gap after each. Then a, ka, and room for the output. */
    float values[] = {1, 2, 3, 99, -4, 5, 6, 99, 1, 0, 0.5F, 3, 1, 0, 0.5F, 1, 2, 0, 0, 0, 0, 0, 0};
    struct buffer buffer = buffer_create(&rig, 0, sizeof values);
    buffer_upload(&rig, &buffer, values);
    rig_wait(&rig);
    float *base = buffer_address(&rig, &buffer);
    const recurd_tensor k =
        RECURD_INIT(recurd_tensor, .rank = 2, .shape = {2, 3}, .data = base, .token_stride = 4);
    const recurd_tensor a =
        RECURD_INIT(recurd_tensor, .rank = 2, .shape = {2, 3}, .data = base + 8);
    recurd_tensor ka = RECURD_INIT(recurd_tensor, .rank = 3, .shape = {1, 1, 3}, .data = base + 14);
    const recurd_key_update_args args =
        RECURD_INIT(recurd_key_update_args, .device = device_describe(rig.device)->id,
                    .stream = rig.stream->native, .k = &k, .a = &a, .ka = &ka, .output = base + 17,
                    .output_bytes = 6 * sizeof(float));
    assert_ok(recurd_ops_update_keys(&args));
    buffer_download(&rig, &buffer, values);
    rig_wait(&rig);
    const float want[] = {1, 0, 0, -8, 5, -6};
    assert_memory_equal(values + 17, want, sizeof want);

    ka.shape[2] = 2;
    assert_int_equal(recurd_ops_update_keys(&args), RECURD_INVALID);
    assert_contains(recurd_last_error(), "ka has 2 elements");
    buffer_destroy(&rig, &buffer);
}

static void assert_backward_refused(const recurd_backward_args *args, recurd_status status,
                                    const char *cause)
{
    assert_int_equal(recurd_ops_backward(args), status);
    assert_contains(recurd_last_error(), cause);
}

/* test_gradients has the results. One buffer holds every gradient, and then the workspace. */
static void a_backward_pass_names_a_wrong_argument_and_runs_nothing(void **state)
{
    (void)state;
    enum {
        ROOM_BYTES = 1 << 16
    };
    struct call call = {0};
    void *gradients[OP_INPUT_COUNT];
    prepare(&call, &small);
    recurd_ops_args *forward = &call.args;
    const recurd_backward_args args =
        RECURD_INIT(recurd_backward_args, .forward = forward,
                    .output_gradient = call.inputs[2].data, .input_gradients = gradients);
    assert_ok(recurd_ops_backward_workspace_bytes(&args, &forward->workspace_bytes));
    const size_t gradient_bytes = forward->input_count * ROOM_BYTES;
    struct buffer room = buffer_create(&rig, 0, gradient_bytes + forward->workspace_bytes);
    char *first = buffer_address(&rig, &room);
    for (size_t i = 0; i < forward->input_count; i++)
        gradients[i] = first + i * ROOM_BYTES;
    rig_wait(&rig);

    forward->workspace = NULL;
    assert_backward_refused(&args, RECURD_INVALID, "bytes is missing");
    forward->workspace = first + gradient_bytes;
    forward->workspace_bytes--;
    assert_backward_refused(&args, RECURD_INVALID, "the workspace needs");
    forward->workspace_bytes++;
    gradients[0] = NULL;
    assert_backward_refused(&args, RECURD_INVALID, "the gradient of q is missing");
    gradients[0] = first + 2;
    assert_backward_refused(&args, RECURD_INVALID, "the gradient of q: it must be aligned");
    gradients[0] = first;
    forward->state_indices = forward->cu_seqlens;
    assert_backward_refused(&args, RECURD_UNSUPPORTED, "no pool");
    forward->state_indices = NULL;
    assert_backward_refused(&RECURD_INIT(recurd_backward_args, .forward = NULL), RECURD_INVALID,
                            "a recurd_ops_args is NULL");

    uint16_t *d_q = rig_malloc(room.bytes);
    for (int has_run = 0; has_run < 2; has_run++) {
        if (has_run)
            assert_ok(recurd_ops_backward(&args));
        assert_untouched(&call);
        buffer_download(&rig, &room, d_q);
        rig_wait(&rig);
        assert_int_equal(d_q[0] != UINT16_MAX, has_run);
    }
    free(d_q);
    buffer_destroy(&rig, &room);
    trial_destroy(&call.trial);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(strides_options_and_chunk_states_reach_the_kernels),
        cmocka_unit_test(a_graph_reads_its_lengths_and_indices_when_it_runs),
        cmocka_unit_test(a_wrong_argument_is_named_and_nothing_runs),
        cmocka_unit_test(every_operator_finds_its_shape_and_its_blocks),
        cmocka_unit_test(the_key_update_runs_alone),
        cmocka_unit_test(a_backward_pass_names_a_wrong_argument_and_runs_nothing),
        cmocka_unit_test(threads_may_call_at_once),
        cmocka_unit_test(a_forked_child_is_told_so),
    };
    return cmocka_run_group_tests(tests, open_rig, close_rig);
}
