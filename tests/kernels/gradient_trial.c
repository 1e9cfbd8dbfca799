#include "tests/kernels/gradient_trial.h"

#include "kernels/backward/backward.h"
#include "kernels/reference/accuracy.h"
#include "protocol/base/dtype.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    REPEATS = 1000,
    STATES = OP_INPUT_COUNT, /* the result that is the initial states' gradient */
    RESULT_COUNT
};

static const double NEGLIGIBLE = 1e-30; /* fp32 products flush what is not much larger to zero */

/* One run's buffers on the device. */
struct trial {
    struct rig *rig;
    const struct gradient_problem *self;
    struct backward backward;
    struct buffer given[OP_INPUT_COUNT + 5];
    size_t given_count;
    struct buffer results[RESULT_COUNT];
};

static double *zeros(size_t count)
{
    return memset(rig_malloc(count * sizeof(double)), 0, count * sizeof(double));
}

static void *narrowed(const double *values, size_t count, recurd_dtype dtype)
{
    float *floats = rig_malloc(count * sizeof *floats);
    for (size_t i = 0; i < count; i++)
        floats[i] = (float)values[i];
    if (dtype == RECURD_F32)
        return floats;
    void *narrow = rig_malloc(count * dtype_bytes(dtype));
    dtype_from_f32(dtype, floats, narrow, count);
    free(floats);
    return narrow;
}

/* `count` numbers as synth_states() makes them, rounded to `dtype`. */
static double *drawn(struct synth synth, size_t count, recurd_dtype dtype)
{
    double *values = zeros(count);
    float *narrow = rig_malloc(count * sizeof *narrow);
    synth_states(&synth, narrow,
                 (int64_t)(count / (op_layout(&synth.shape).state.bytes / sizeof(float))));
    dtype_from_f32(dtype, narrow, values, count); /* which are only room so far */
    dtype_to_f32(dtype, values, narrow, count);
    for (size_t i = 0; i < count; i++)
        values[i] = narrow[i];
    free(narrow);
    return values;
}

void gradient_problem_create(struct gradient_problem *self, const struct kernel_case *source,
                             enum op_kind kind, recurd_dtype dtype)
{
    const struct problem *problem = &self->problem;
    const struct advance *advance = &problem->advance;
    const struct synth synth = problem_create_inputs(&self->problem, source, kind, dtype);
    const struct synth for_states = {synth.shape, .recipe.seed = synth.recipe.seed + 1};
    struct synth for_outputs = {synth.shape, .recipe.seed = synth.recipe.seed + 2};
    for_outputs.shape.key_dim = 1;
    const size_t states = self->state_elements = advance->sequences * problem->state_elements;
    self->output_elements = advance->tokens * problem_output_width(problem);
    self->initial =
        problem_has(problem, NO_INITIAL) ? zeros(states) : drawn(synth, states, RECURD_F32);
    self->d_final =
        problem_has(problem, NO_FINAL) ? zeros(states) : drawn(for_states, states, RECURD_F32);
    self->d_outputs = drawn(for_outputs, self->output_elements, dtype);
    self->want =
        (struct reference_gradients){self->initial, self->d_outputs,
                                     memcpy(zeros(states), self->d_final, states * sizeof(double))};
    for (enum op_input input = 0; input < OP_INPUT_COUNT; input++)
        if (advance->inputs[input].data) {
            const size_t count = reference_input_elements(advance, input);
            const struct op_tensor_spec *spec = op_tensor(kind, input);
            self->want.d_inputs[input] = zeros(count);
            if (op_is_parameter(spec) && spec->axes[0] == OP_AXIS_VALUE_HEADS &&
                count == (size_t)advance->shape.value_heads)
                self->want.term_squares[input] = zeros(count);
        }
    reference_backward(advance, &self->want);
}

void gradient_problem_destroy(struct gradient_problem *self)
{
    for (enum op_input input = 0; input < OP_INPUT_COUNT; input++) {
        free(self->want.d_inputs[input]);
        free(self->want.term_squares[input]);
    }
    free(self->want.d_states);
    free(self->initial);
    free(self->d_final);
    free(self->d_outputs);
    problem_destroy(&self->problem);
}

/* Returns the buffer's address. With no `from`, it is left as NaN. */
static char *give(struct trial *trial, const void *from, size_t bytes)
{
    struct buffer *buffer = &trial->given[trial->given_count++];
    *buffer = buffer_create(trial->rig, 0, bytes);
    if (from)
        buffer_upload(trial->rig, buffer, from);
    rig_wait(trial->rig);
    return buffer_address(trial->rig, buffer);
}

/* A copy of states in the trial's layout. */
static double *laid_out(const struct trial *trial, const double *states)
{
    const struct op_shape *shape = &trial->backward.forward.shape;
    const size_t rows = shape->key_dim;
    const size_t columns = shape->value_dim;
    double *copy = zeros(trial->self->state_elements);
    if (!trial->backward.forward.states.v_first)
        return memcpy(copy, states, trial->self->state_elements * sizeof *copy);
    for (size_t head = 0; head < trial->self->state_elements; head += rows * columns)
        for (size_t row = 0; row < rows; row++)
            for (size_t column = 0; column < columns; column++)
                copy[head + column * rows + row] = *states++;
    return copy;
}

static void *give_numbers(struct trial *trial, const double *values, size_t count,
                          recurd_dtype dtype)
{
    void *narrow = narrowed(values, count, dtype);
    void *address = give(trial, narrow, count * dtype_bytes(dtype));
    free(narrow);
    return address;
}

static void *give_states(struct trial *trial, const double *states)
{
    double *copy = laid_out(trial, states);
    void *address = give_numbers(trial, copy, trial->self->state_elements, RECURD_F32);
    free(copy);
    return address;
}

static void *room_for(struct trial *trial, int result, size_t bytes)
{
    trial->results[result] = buffer_create(trial->rig, 0, bytes);
    return buffer_address(trial->rig, &trial->results[result]);
}

static void set_up(struct trial *trial)
{
    const struct gradient_problem *self = trial->self;
    const struct problem *problem = &self->problem;
    struct backward *backward = &trial->backward;
    struct advance *forward = &backward->forward;
    for (enum op_input input = 0; input < OP_INPUT_COUNT; input++) {
        const struct problem_input *held = &problem->inputs[input];
        if (!held->memory)
            continue;
        forward->inputs[input].data = give(trial, held->memory, held->bytes) + held->offset_bytes;
        backward->d_inputs[input] = room_for(trial, input,
                                             reference_input_elements(forward, input) *
                                                 dtype_bytes(forward->inputs[input].dtype));
    }
    forward->cu_seqlens =
        (int32_t *)give(trial, forward->cu_seqlens, (forward->sequences + 1) * sizeof(int32_t));
    forward->states.slot_count = forward->sequences;
    forward->states.slot_bytes = (int64_t)(problem->state_elements * sizeof(float));
    forward->states.initial =
        problem_has(problem, NO_INITIAL) ? NULL : give_states(trial, self->initial);
    backward->d_final = problem_has(problem, NO_FINAL) ? NULL : give_states(trial, self->d_final);
    backward->d_output =
        give_numbers(trial, self->d_outputs, self->output_elements, problem->dtype);
    backward->d_initial = room_for(trial, STATES, self->state_elements * sizeof(float));
}

/*
 * The least mean square against which an error is measured, where a gradient can all but vanish.
 * The terms of a head's parameter may cancel by chance. And where a state starts from zero
 * and each token nearly overwrites its one key, a head's gate has less gradient than the rounding
 * of the inputs determines; beta's stands in.
 */
static double least_mean_square(const struct gradient_problem *self, int result)
{
    const struct advance *advance = &self->problem.advance;
    const double *squares = result == STATES ? NULL : self->want.term_squares[result];
    const double *d_beta = self->want.d_inputs[OP_BETA];
    double mean = 0;
    for (int32_t head = 0; squares && head < advance->shape.value_heads; head++)
        mean += squares[head] / advance->shape.value_heads;
    if (result != OP_G || !d_beta || self->problem.source->recipe.key_rank != 1 ||
        !problem_has(&self->problem, NO_INITIAL) || op_describe(advance->shape.kind)->channel_gates)
        return mean;
    const size_t count = reference_input_elements(advance, OP_BETA);
    for (size_t i = 0; i < count; i++)
        mean += d_beta[i] * d_beta[i] / (double)count;
    return mean;
}

/*
 * Where the right values are out of the type's range, only what the error exceeds theirs by counts.
 */
static double excess_error(recurd_dtype dtype, const void *got, const double *want, size_t count,
                           double least_square)
{
    struct accuracy found = {0};
    struct accuracy best = {0};
    void *rounded = narrowed(want, count, dtype);
    accuracy_add(&found, dtype, got, want, count);
    accuracy_add(&best, dtype, rounded, want, count);
    free(rounded);
    const bool overflows = isinf(best.squared_error);
    if (overflows || (found.largest_error < NEGLIGIBLE && !isnan(found.squared_error)))
        return 0;
    found.squared_value = fmax(found.squared_value, least_square * (double)count);
    const bool underflows = accuracy_error(&best) > 0x1p-8;
    return accuracy_error(&found) - (underflows ? accuracy_error(&best) : 0);
}

/* Appends each gradient's error to `line`, with a "!" if it is too large. */
static bool compare(const struct trial *trial, void *const *got, char *line, size_t line_bytes)
{
    const struct advance *forward = &trial->backward.forward;
    double *want_states = laid_out(trial, trial->self->want.d_states);
    bool passed = true;
    for (int result = 0; result < RESULT_COUNT; result++) {
        if (!got[result])
            continue;
        const bool is_states = result == STATES;
        const recurd_dtype dtype = is_states ? RECURD_F32 : forward->inputs[result].dtype;
        const double error = excess_error(
            dtype, got[result], is_states ? want_states : trial->self->want.d_inputs[result],
            trial->results[result].bytes / dtype_bytes(dtype),
            least_mean_square(trial->self, result));
        const bool within = error <= accuracy_gradient_bound(trial->self->problem.dtype,
                                                             result >= OP_G && result <= OP_RATE);
        const size_t used = strlen(line);
        snprintf(line + used, line_bytes - used, " %s %.2g%s",
                 is_states ? "h0" : op_tensor(forward->shape.kind, result)->name, error,
                 within ? "" : "!");
        passed &= within;
    }
    free(want_states);
    return passed;
}

/*
 * Runs the pass, and fetches its results. `got` has a NULL for each that has not been fetched yet.
 */
static bool repeats(struct trial *trial, const struct backward_plan *plan, void *workspace,
                    void **got)
{
    struct rig *rig = trial->rig;
    bool same = true;
    rig_require(rig, backward_launch(rig->stream, &trial->backward, plan, workspace, &rig->error));
    for (int result = 0; result < RESULT_COUNT; result++) {
        const struct buffer *buffer = &trial->results[result];
        if (!buffer->memory)
            continue;
        void *now = rig_malloc(buffer->bytes);
        buffer_download(rig, buffer, now);
        buffer_fill_with_nan(rig, buffer);
        rig_wait(rig);
        same &= !got[result] || memcmp(got[result], now, buffer->bytes) == 0;
        free(got[result]);
        got[result] = now;
    }
    return same;
}

/* Returns whether their guards were intact. */
static bool release(struct rig *rig, struct buffer *buffers, size_t count)
{
    bool intact = true;
    for (size_t i = 0; i < count; i++) {
        intact &= !buffers[i].memory || buffer_is_intact(rig, &buffers[i], 0);
        buffer_destroy(rig, &buffers[i]);
    }
    return intact;
}

bool gradient_trial_run(struct rig *rig, const struct gradient_problem *self,
                        struct advance_choice choice, bool v_first, char *line, size_t line_bytes)
{
    struct trial trial = {rig, self, {self->problem.advance}};
    struct backward_plan plan;
    void *got[RESULT_COUNT] = {0};
    bool within = true;
    bool same = true;
    trial.backward.forward.states.v_first = v_first;
    set_up(&trial);
    line[0] = '\0';
    const recurd_status status =
        backward_plan(rig->device, &trial.backward, choice, &plan, &rig->error);
    if (status != RECURD_UNSUPPORTED) {
        rig_require(rig, status);
        void *workspace = give(&trial, NULL, plan.own.workspace_bytes);
        const int runs = !rig->on_real_gpu ? 1 : problem_has(&self->problem, REPEAT) ? REPEATS : 2;
        for (int run = 0; run < runs; run++)
            same &= repeats(&trial, &plan, workspace, got);
        snprintf(line, line_bytes, "%s%s", advance_plan_name(&plan.own),
                 same ? "" : " [repeats differ]");
        within = compare(&trial, got, line, line_bytes);
    }
    for (int result = 0; result < RESULT_COUNT; result++)
        free(got[result]);
    const bool inputs_intact = release(rig, trial.given, trial.given_count);
    const bool intact = release(rig, trial.results, RESULT_COUNT) && inputs_intact;
    if (!intact)
        snprintf(line, line_bytes, "[wrote outside its buffers]");
    return within && same && intact;
}
