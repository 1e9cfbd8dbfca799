/*
 * The advance command. All that can be checked is, the output's path included, before a sequence is
 * touched; and if the command fails, it leaves behind neither a file nor a sequence that it
 * created.
 */
#include "clients/cli/file.h"
#include "clients/cli/print.h"
#include "clients/cli/target.h"

#include <assert.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

enum {
    MAX_OPTIONS = 32
};

struct run {
    struct batch batch;
    struct target target;
    struct file_draft draft;
    void *outputs;
    float *states;
    recurd_advance_report report;
    bool advanced;
};

static volatile sig_atomic_t interruption;

static void note_interruption(int signal)
{
    interruption = signal;
}

/* The first such signal waits until the command has cleaned up after itself; a second does not. */
static void defer_interruptions(void)
{
    const int signals[] = {SIGINT, SIGTERM, SIGHUP, SIGPIPE, SIGXFSZ};
    const struct sigaction defer = {.sa_handler = note_interruption,
                                    .sa_flags = (int)(SA_RESETHAND | SA_RESTART)};
    for (size_t i = 0; i < sizeof signals / sizeof *signals; i++) {
        struct sigaction before;
        if (sigaction(signals[i], NULL, &before) == 0 && before.sa_handler == SIG_DFL)
            sigaction(signals[i], &defer, NULL);
    }
}

static recurd_tensor public_tensor(const char *name, const struct tensor *tensor)
{
    recurd_tensor result = RECURD_INIT(recurd_tensor, .name = name, .dtype = tensor->dtype,
                                       .rank = tensor->rank, .data = tensor->data);
    memcpy(result.shape, tensor->shape, sizeof result.shape);
    return result;
}

static uint32_t state_flags(const struct batch *batch)
{
    return batch->state_v_first ? RECURD_STATE_V_FIRST : 0;
}

/* Zeroes the convolution's window and the spare bytes. */
static recurd_status clear_window_and_spare(const struct target *target, recurd_sequence *sequence,
                                            struct error *error)
{
    const struct op_shape *shape = &target->shape;
    const int64_t past = shape->conv_width ? shape->conv_width - 1 : 0;
    const int64_t spare_floats = shape->spare_bytes / (int64_t)sizeof(float);
    float *zeros =
        print_allocate((size_t)(past * op_channels(shape) + spare_floats) * sizeof *zeros);
    const recurd_tensor window =
        RECURD_INIT(recurd_tensor, .rank = 2, .shape = {past, op_channels(shape)}, .data = zeros);
    const recurd_tensor spare =
        RECURD_INIT(recurd_tensor, .rank = 1, .shape = {spare_floats}, .data = zeros);
    recurd_status status = RECURD_OK;
    if (past > 0)
        status = recurd_set_state(sequence, target->layer, RECURD_STATE_WINDOW, &window, -1);
    if (status == RECURD_OK && spare_floats > 0)
        status = recurd_set_state(sequence, target->layer, RECURD_STATE_SPARE, &spare, -1);
    free(zeros);
    return command_check(status, error);
}

/* A sequence that is under way keeps its own state, unless the user says otherwise. */
static recurd_status start_sequence(const struct run *run, size_t index, bool restart,
                                    struct error *error)
{
    const struct batch *batch = &run->batch;
    recurd_sequence *sequence = run->target.sequences[index];
    const bool given = batch->initial_states.rank > 0;
    if (!restart && given && recurd_position(sequence, run->target.layer) > 0) {
        char note[ERROR_MESSAGE_BYTES];
        snprintf(note, sizeof note,
                 "\"%.200s\" goes on from its own state; --restart would use initial_state instead",
                 recurd_sequence_id(sequence));
        print_note(note);
        return RECURD_OK;
    }
    if (!restart && !given)
        return RECURD_OK;
    struct tensor states = batch_states(batch);
    states.data = run->states; /* still zero */
    const struct tensor row =
        tensor_rows(given ? &batch->initial_states : &states, (int64_t)index, 1);
    const recurd_tensor state =
        RECURD_INIT(recurd_tensor, .name = "initial_state", .dtype = row.dtype, .rank = 3,
                    .shape = {row.shape[1], row.shape[2], row.shape[3]}, .data = row.data);
    if (command_check(recurd_set_state(sequence, run->target.layer, state_flags(batch), &state, 0),
                      error))
        return error->status;
    return restart ? clear_window_and_spare(&run->target, sequence, error) : RECURD_OK;
}

/* With `dry`, no token is sent: the daemon only checks the call, before any state is replaced. */
static recurd_status send_tokens(const struct invocation *invocation, struct run *run, bool dry,
                                 struct error *error)
{
    const struct op_call *call = &run->batch.call;
    const struct op_descriptor *op = op_describe(call->shape.kind);
    recurd_tensor inputs[OP_INPUT_COUNT];
    size_t input_count = 0;
    for (const struct op_tensor_spec *spec = op->tensors; spec < op->tensors + op->tensor_count;
         spec++) {
        if (call->inputs[spec->input].rank == 0)
            continue;
        inputs[input_count] = public_tensor(spec->name, &call->inputs[spec->input]);
        if (dry && !op_is_parameter(spec))
            inputs[input_count].shape[0] = 0;
        if (dry && op_call_is_per_sequence(call, spec->input))
            inputs[input_count].shape[0] = 1;
        input_count++;
    }
    recurd_option options[MAX_OPTIONS];
    assert(op->option_count <= MAX_OPTIONS);
    for (size_t i = 0; i < op->option_count; i++)
        options[i] =
            (recurd_option){op->options[i].name, op_option_value(&op->options[i], &call->options)};
    run->report.size = sizeof run->report;
    const recurd_advance_args args = {
        .size = sizeof args,
        .layer = run->target.layer,
        .sequences = run->target.sequences,
        .sequence_count = dry ? 1 : run->target.count,
        .cu_seqlens = dry ? NULL : run->batch.cu_seqlens,
        .inputs = inputs,
        .input_count = input_count,
        .options = options,
        .option_count = op->option_count,
        .kernel = invocation->args.kernel,
        .context_parallel = invocation->args.context_parallel,
        .output = run->outputs,
        .output_bytes = dry ? 0 : tensor_bytes(&call->output),
        .report = &run->report,
    };
    return command_check(recurd_advance(&args), error);
}

static recurd_status compute(const struct invocation *invocation, struct run *run,
                             struct error *error)
{
    const struct tensor states = batch_states(&run->batch);
    const size_t state_floats = tensor_row_elements(&states);
    const bool restart = invocation->args.restart;
    run->outputs = malloc(tensor_bytes(&run->batch.call.output) + 1);
    run->states = calloc(run->target.count, state_floats * sizeof(float));
    if (!run->outputs || !run->states)
        return error_set(error, RECURD_NO_MEMORY, "no memory for the results");

    /* A poisoned sequence refuses any advance, and --restart is the cure. */
    if (!run->target.temporary && send_tokens(invocation, run, true, error) &&
        error->status != RECURD_POISONED)
        return error->status;
    for (size_t i = 0; i < run->target.count; i++)
        if (start_sequence(run, i, restart, error))
            return error->status;
    if (send_tokens(invocation, run, false, error))
        return error->status;
    run->advanced = true;
    for (size_t i = 0; i < run->target.count; i++)
        if (command_check(recurd_get_state(run->target.sequences[i], run->target.layer,
                                           state_flags(&run->batch), run->states + i * state_floats,
                                           state_floats),
                          error))
            return error->status;
    return RECURD_OK;
}

/* The first axis is cut into `leading` parts if that is positive, and dropped if it is negative. */
static struct safetensors_entry entry_of(const char *name, struct tensor tensor, const void *data,
                                         int64_t leading)
{
    struct safetensors_entry entry = {name, safetensors_type(tensor.dtype), .data = data,
                                      .bytes = tensor_bytes(&tensor)};
    if (leading > 0) {
        entry.shape[entry.rank++] = leading;
        tensor.shape[0] /= leading;
    }
    for (int32_t axis = leading < 0; axis < tensor.rank; axis++)
        entry.shape[entry.rank++] = tensor.shape[axis];
    return entry;
}

/* The metadata says what was run, with every option as it was in force. */
static json_t *describe(const struct batch *batch)
{
    const struct op_descriptor *op = op_describe(batch->call.shape.kind);
    json_t *options = json_pack("{s:b}", "state_v_first", batch->state_v_first);
    for (const struct op_option_spec *spec = op->options; spec < op->options + op->option_count;
         spec++) {
        const double value = op_option_value(spec, &batch->call.options);
        json_object_set_new(options, spec->name,
                            spec->type == OP_OPTION_FLAG    ? json_boolean(value != 0)
                            : spec->type == OP_OPTION_COUNT ? json_integer((json_int_t)value)
                                                            : json_real(value));
    }
    char *text = json_dumps(options, JSON_REAL_PRECISION(9));
    json_t *metadata = json_pack("{s:s, s:s}", "op", op->name, "options", text);
    free(text);
    json_decref(options);
    return metadata;
}

static recurd_status write_results(struct run *run, struct error *error)
{
    const struct batch *batch = &run->batch;
    const struct safetensors_entry entries[] = {
        entry_of("final_state", batch_states(batch), run->states, batch->states_have_axis ? 0 : -1),
        entry_of(op_describe(batch->call.shape.kind)->output.name, batch->call.output, run->outputs,
                 batch->batch_axis),
    };
    const size_t count = sizeof entries / sizeof *entries;
    json_t *metadata = describe(batch);
    void *prefix;
    size_t prefix_bytes;
    const recurd_status status = safetensors_prefix(
        entries, count, metadata, SAFETENSORS_LENGTH_BYTES, &prefix, &prefix_bytes, error);
    json_decref(metadata);
    if (status)
        return status;
    fwrite(prefix, 1, prefix_bytes, run->draft.stream);
    free(prefix);
    for (size_t i = 0; i < count; i++)
        fwrite(entries[i].data, 1, entries[i].bytes, run->draft.stream);
    return file_commit(&run->draft, error);
}

static json_t *summary(const struct run *run, const char *path)
{
    json_t *result =
        json_pack("{s:s, s:i, s:I, s:o, s:o}", "op", op_describe(run->batch.call.shape.kind)->name,
                  "sequences", run->batch.sequences, "tokens", (json_int_t)run->batch.call.tokens,
                  "kernel", print_string(run->report.kernel), "output", print_string(path));
    if (!run->target.temporary && run->target.count == 1)
        json_object_set_new(
            result, "position",
            json_integer(recurd_position(run->target.sequences[0], run->target.layer)));
    return result;
}

recurd_status command_advance(struct invocation *invocation, struct error *error)
{
    const char *input = invocation->args.input;
    const char *output = invocation->args.output;
    struct run run = {0};
    bool failed = target_find(invocation, &run.target, error) ||
                  batch_read(&invocation->args, invocation->model ? &run.target.shape : NULL,
                             &run.batch, error);
    defer_interruptions();
    failed = failed || file_check_distinct(input, output, error) ||
             file_begin(output, &run.draft, error) ||
             target_open(invocation, &run.batch, &run.target, error) ||
             compute(invocation, &run, error) || write_results(&run, error);
    if (!failed)
        invocation->result = summary(&run, output);
    else if (run.advanced && !run.target.temporary)
        error_wrap(error, "the tokens were taken in, but their outputs are lost");

    file_discard(&run.draft);
    target_close(invocation, &run.target, run.advanced);
    batch_free(&run.batch);
    free(run.outputs);
    free(run.states);
    if (interruption)
        raise(interruption);
    return failed ? error->status : RECURD_OK;
}
