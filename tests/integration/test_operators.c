/* Every operator through the daemon, on every path. test_kernels has their arithmetic. */
#include "tests/support/route.h"
#include "tests/support/session.h"

#include <math.h>
#include <stdlib.h>

enum {
    ROOM_BYTES = 6 << 20,
    ROWS = 4
};

static const unsigned every_extra = 1U << OP_KK | 1U << OP_KA | 1U << OP_SKIP | 1U << OP_Z;

/* Messages and staging buffers are small, so that calls are split and rows are sliced. */
static int set_up(void **state)
{
    *state = session_start(OPTIONS("--max-message-size", "128K", "--device-memory", "20M"));
    return 0;
}

static struct op_shape shape_of(enum op_kind kind, int32_t conv_width)
{
    struct op_shape shape = {kind, 2, 4, 32, 24, .conv_width = conv_width};
    shape.householders = kind == OP_GATED_DELTA_PRODUCT ? 3 : 0;
    shape.conv_channels = conv_width ? op_channels(&shape) : 0;
    return shape;
}

/* With every flag of the operator set. */
static struct chunk fused_chunk(const struct op_shape *shape, recurd_dtype dtype, int32_t tokens,
                                unsigned with)
{
    const struct op_descriptor *op = op_describe(shape->kind);
    struct op_call call;
    struct error error;
    op_call_init(&call, shape);
    for (size_t i = 0; i < op->option_count; i++)
        if (op->options[i].type == OP_OPTION_FLAG)
            op_call_set_option(&call, op->options[i].name, 1, &error);
    return chunk_make(shape, dtype, tokens, &(struct synth_recipe){.seed = 7, .with = with},
                      &call.options);
}

static recurd_tensor *input_named(struct chunk_call *call, const char *name)
{
    for (size_t i = 0; i < call->args.input_count; i++)
        if (strcmp(call->inputs[i].name, name) == 0)
            return &call->inputs[i];
    fail_msg("the call has no %s", name);
    return NULL;
}

/* Moves a call's parameters to `held`, and returns how many there were. */
static size_t take_parameters(struct chunk_call *call, enum op_kind kind, recurd_tensor *held)
{
    size_t count = 0;
    size_t left = 0;
    for (size_t i = 0; i < call->args.input_count; i++) {
        const struct op_tensor_spec *spec = NULL;
        struct error error;
        op_find_tensor(kind, call->inputs[i].name, &spec, &error);
        *(op_is_parameter(spec) ? &held[count++] : &call->inputs[left++]) = call->inputs[i];
    }
    call->args.input_count = left;
    return count;
}

/* The delta product's [T, steps, ...] becomes [T steps, ...], as most callers have it. */
static void merge_steps(struct chunk_call *call)
{
    const char *const names[] = {"k", "v", "beta"};
    for (size_t i = 0; i < COUNT(names); i++) {
        recurd_tensor *tensor = input_named(call, names[i]);
        tensor->shape[1] *= tensor->shape[0];
        memmove(tensor->shape, tensor->shape + 1, --tensor->rank * sizeof *tensor->shape);
    }
}

static void every_operator_takes_a_ragged_batch_on_every_path(void **state)
{
    struct session *session = *state;
    const int32_t bounds[ROWS + 1] = {0, 2100, 2100, 2101, 2160};
    for (enum op_kind kind = 0; kind < OP_KIND_COUNT; kind++) {
        const struct op_shape shape = shape_of(kind, 0);
        struct op_shape unfixed = shape;
        unfixed.householders = 0;
        struct chunk chunk = chunk_usual(&shape, RECURD_F32, bounds[ROWS], kind);
        recurd_model *model = session_define(session->client, &unfixed, 1);
        for (enum route_kind way = 0; way < ROUTE_KIND_COUNT; way++) {
            recurd_sequence *sequences[ROWS];
            for (int i = 0; i < ROWS; i++)
                sequences[i] = session_open_in(session, model, NULL);
            struct route route = route_open(way, session->client, model, ROOM_BYTES);
            struct chunk_call call;
            memset(chunk.output, 0xff, tensor_bytes(&chunk.call.output));
            chunk_prepare(&call, &chunk, NULL, (struct span){0, bounds[ROWS]});
            if (kind == OP_GATED_DELTA_PRODUCT)
                merge_steps(&call);
            call.args.sequences = sequences;
            call.args.sequence_count = ROWS;
            call.args.cu_seqlens = bounds;
            const int64_t rows_before = session_info(session).launched_rows;
            assert_ok(route_advance(&route, &call));
            if (way == ROUTE_INLINE || way == ROUTE_HOST_BUFFER) /* the long row was cut */
                assert_true(session_info(session).launched_rows - rows_before > 3);
            route_close(&route);
            for (int i = 0; i < ROWS; i++) {
                chunk_verify(&chunk, (struct span){bounds[i], bounds[i + 1] - bounds[i]},
                             sequences[i], 0);
                assert_ok(recurd_delete(session->client, recurd_sequence_id(sequences[i])));
            }
        }
        recurd_model_release(model);
        chunk_free(&chunk);
    }
}

/* As an engine has it: packed raw inputs, a convolution, and parameters that the model holds. */
static void one_model_mixes_all_operators_with_their_convolutions(void **state)
{
    struct session *session = *state;
    const struct span spans[] = {{0, 2}, {2, 300}, {302, 1}, {303, 1}, {304, 20}};
    struct chunk chunks[OP_KIND_COUNT];
    recurd_layer layers[OP_KIND_COUNT];
    recurd_tensor parameters[OP_KIND_COUNT][OP_INPUT_COUNT];
    struct chunk_call call;
    for (enum op_kind kind = 0; kind < OP_KIND_COUNT; kind++) {
        const struct op_shape shape = shape_of(kind, 2 + (int32_t)kind % 3);
        chunks[kind] = fused_chunk(&shape, RECURD_BF16, 324, every_extra | 1U << OP_PACKED);
        chunk_prepare(&call, &chunks[kind], NULL, spans[0]);
        recurd_tensor *weight = input_named(&call, "conv_weight");
        *weight = RECURD_INIT(recurd_tensor, .name = weight->name, .rank = 3, .data = weight->data,
                              .shape = {weight->shape[0], 1, weight->shape[1]});
        layers[kind] = session_layer(&shape);
        layers[kind].parameters = parameters[kind];
        layers[kind].parameter_count = take_parameters(&call, kind, parameters[kind]);
    }
    recurd_model *model = NULL;
    assert_ok(recurd_define(session->client,
                            &RECURD_INIT(recurd_model_definition, .name = "mixed", .layers = layers,
                                         .layer_count = OP_KIND_COUNT),
                            &model));
    for (enum route_kind way = 0; way < ROUTE_KIND_COUNT; way++) {
        recurd_sequence *sequence = session_open_in(session, model, NULL);
        struct route route = route_open(way, session->client, model, ROOM_BYTES);
        for (enum op_kind kind = 0; kind < OP_KIND_COUNT; kind++) {
            memset(chunks[kind].output, 0xff, tensor_bytes(&chunks[kind].call.output));
            for (size_t i = 0; i < COUNT(spans); i++) {
                chunk_prepare(&call, &chunks[kind], sequence, spans[i]);
                take_parameters(&call, kind, parameters[kind]);
                call.args.layer = kind;
                assert_ok(route_advance(&route, &call));
            }
            chunk_verify(&chunks[kind], (struct span){0, 324}, sequence, kind);
        }
        route_close(&route);
    }
    recurd_model_release(model);
    for (enum op_kind kind = 0; kind < OP_KIND_COUNT; kind++)
        chunk_free(&chunks[kind]);
}

static void each_sequence_gets_its_own_bonus(void **state)
{
    struct session *session = *state;
    const struct op_shape shape = shape_of(OP_RWKV6, 0);
    const int32_t bounds[] = {0, 3, 3, 5, 605, 606, 610};
    float bonus[COUNT(bounds) - 1][4 * 32];
    struct chunk chunk = chunk_usual(&shape, RECURD_F32, 610, 1);
    synth_input(&(struct synth){shape}, OP_BONUS, RECURD_F32, bonus, COUNT(bonus), COUNT(*bonus));
    recurd_model *model = session_define(session->client, &shape, 1);
    for (int way = 0; way <= ROUTE_KIND_COUNT; way++) {
        const bool bonus_inline = way == ROUTE_KIND_COUNT; /* with the rest in a buffer */
        recurd_sequence *sequences[COUNT(bonus)];
        for (size_t i = 0; i < COUNT(bonus); i++)
            sequences[i] = session_open_in(session, model, NULL);
        struct route route = route_open(bonus_inline ? ROUTE_HOST_BUFFER : (enum route_kind)way,
                                        session->client, model, ROOM_BYTES);
        struct chunk_call call;
        chunk_prepare(&call, &chunk, NULL, (struct span){0, 610});
        recurd_tensor *u = input_named(&call, "u");
        *u = RECURD_INIT(recurd_tensor, .name = "u", .rank = 3, .shape = {COUNT(bonus), 4, 32},
                         .data = bonus);
        call.args.sequences = sequences;
        call.args.sequence_count = COUNT(bonus);
        call.args.cu_seqlens = bounds;
        route_stage(&route, &call);
        u->data = bonus_inline ? bonus : u->data;
        u->shape[0]--;
        assert_fails(route_run(&route, &call.args), RECURD_INVALID, "u has 5 sequences");
        u->shape[0]++;
        assert_ok(route_run(&route, &call.args));
        if (call.args.output != chunk.output)
            route_copy(&route, chunk.output, call.args.output, call.args.output_bytes);
        route_close(&route);
        for (size_t i = 0; i < COUNT(bonus); i++) {
            memcpy(chunk_floats(&chunk, OP_BONUS), bonus[i], sizeof bonus[i]);
            chunk_verify(&chunk, (struct span){bounds[i], bounds[i + 1] - bounds[i]}, sequences[i],
                         0);
        }
    }
    recurd_model_release(model);
    chunk_free(&chunk);
}

static void mamba2_equals_its_mapping_onto_simple_gla(void **state)
{
    enum {
        TOKENS = 150,
        HEADS = 4,
        COLUMNS = 24
    };
    const struct span all = {0, TOKENS};
    const struct op_shape shapes[] = {shape_of(OP_MAMBA2, 0), shape_of(OP_SIMPLE_GLA, 0)};
    struct chunk mamba = fused_chunk(&shapes[0], RECURD_F32, TOKENS, every_extra);
    struct chunk gla = chunk_usual(&shapes[1], RECURD_F32, TOKENS, 0);
    const float *x = chunk_floats(&mamba, OP_V);
    mamba.call.options.dt_max = 2;
    gla.call.options.scale = 1;
    for (enum op_input input = OP_Q; input <= OP_K; input++)
        memcpy(chunk_floats(&gla, input), chunk_floats(&mamba, input),
               tensor_bytes(&gla.call.inputs[input]));
    for (int row = 0; row < TOKENS * HEADS; row++) {
        const double dt =
            chunk_floats(&mamba, OP_G)[row] + chunk_floats(&mamba, OP_DT_BIAS)[row % HEADS];
        const double d = fmin(log1p(exp(dt)), 2);
        chunk_floats(&gla, OP_G)[row] = (float)(d * chunk_floats(&mamba, OP_RATE)[row % HEADS]);
        for (int i = row * COLUMNS; i < (row + 1) * COLUMNS; i++)
            chunk_floats(&gla, OP_V)[i] = (float)(d * x[i]);
    }
    recurd_sequence *ours = session_open(*state, &shapes[0], 1, NULL);
    recurd_sequence *mapped = session_open(*state, &shapes[1], 1, NULL);
    assert_ok(chunk_advance(&mamba, ours, all));
    assert_ok(chunk_advance(&gla, mapped, all));

    static double want[TOKENS * HEADS * COLUMNS];
    struct accuracy of_outputs = {0};
    for (size_t i = 0; i < COUNT(want); i++) {
        const double z = chunk_floats(&mamba, OP_Z)[i];
        const double skip = chunk_floats(&mamba, OP_SKIP)[i / COLUMNS % HEADS];
        want[i] = (((const float *)gla.output)[i] + skip * x[i]) * z / (1 + exp(-z));
    }
    accuracy_add(&of_outputs, RECURD_F32, mamba.output, want, COUNT(want));
    assert_true(accuracy_within(&of_outputs, 1e-5));

    struct accuracy of_state;
    float *final = session_state(ours, &shapes[0], 0);
    chunk_compare(&gla, all, final, &of_outputs, &of_state);
    assert_true(accuracy_within(&of_state, 1e-5));
    free(final);
    chunk_free(&mamba);
    chunk_free(&gla);
}

static void assert_part(recurd_sequence *sequence, uint32_t part, const void *want, size_t bytes)
{
    float *got = malloc(bytes);
    assert_ok(recurd_get_state(sequence, 0, part, got, bytes / sizeof *got));
    assert_memory_equal(got, want, bytes);
    free(got);
}

static void a_slot_keeps_its_window_its_spare_bytes_and_a_bf16_state(void **state)
{
    struct session *session = *state;
    struct op_shape shape = shape_of(OP_RWKV7, 4);
    shape.spare_bytes = 40;
    shape.state_type = RECURD_BF16;
    const struct op_layout layout = op_layout(&shape);
    struct chunk chunk = fused_chunk(&shape, RECURD_F32, 9, 1U << OP_PACKED);
    recurd_model *model = session_define(session->client, &shape, 1);
    for (enum route_kind way = 0; way < ROUTE_KIND_COUNT; way++) {
        /* Each but the first takes over a slot that has been used. */
        recurd_sequence *sequence = session_open_in(session, model, NULL);
        struct route route = route_open(way, session->client, model, ROOM_BYTES);
        struct chunk_call call;
        chunk_prepare(&call, &chunk, sequence, (struct span){0, 9});
        assert_ok(route_advance(&route, &call));
        route_close(&route);
        assert_part(sequence, RECURD_STATE_WINDOW,
                    tensor_rows(&chunk.call.inputs[OP_PACKED], 6, 3).data, layout.window.bytes);
        assert_part(sequence, RECURD_STATE_SPARE,
                    tensor_rows(&chunk.call.inputs[OP_SPARE], 8, 1).data, layout.spare.bytes);

        struct accuracy of_outputs;
        struct accuracy of_state;
        float *final = session_state(sequence, &shape, 0);
        chunk_compare(&chunk, (struct span){0, 9}, final, &of_outputs, &of_state);
        free(final);
        assert_true(accuracy_within(&of_outputs, 1e-5));
        assert_true(accuracy_within(&of_state, accuracy_of_storing(RECURD_BF16)));
        assert_false(accuracy_within(&of_state, 1e-4));
        assert_ok(recurd_delete(session->client, recurd_sequence_id(sequence)));
    }
    recurd_model_release(model);
    chunk_free(&chunk);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_operator_takes_a_ragged_batch_on_every_path),
        cmocka_unit_test(one_model_mixes_all_operators_with_their_convolutions),
        cmocka_unit_test(each_sequence_gets_its_own_bonus),
        cmocka_unit_test(a_slot_keeps_its_window_its_spare_bytes_and_a_bf16_state),
        cmocka_unit_test(mamba2_equals_its_mapping_onto_simple_gla),
    };
    return cmocka_run_group_tests(tests, set_up, session_tear_down);
}
