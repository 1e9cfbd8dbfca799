#include "tests/kernels/trial.h"

#include "kernels/reference/accuracy.h"
#include "protocol/base/dtype.h"
#include "tests/kernels/compare.h"
#include "tests/kernels/expectation.h"
#include "tests/kernels/pieces.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    FLAG_UNTOUCHED = 7,
    GPU_REPEATS = 1000,
    CPU_REPEATS = 20
};

static const char *buffer_name(const struct trial *trial, int index)
{
    static const char *const names[] = {"output",
                                        "initial",
                                        "final",
                                        "cu_seqlens",
                                        "slots",
                                        "slot_offsets",
                                        "flags",
                                        "chunk_states",
                                        "first_chunks",
                                        "kept",
                                        "has_initial",
                                        "accepted",
                                        "checkpoint_tokens",
                                        "checkpoint_slots",
                                        "workspace"};
    return index < OP_INPUT_COUNT ? op_tensor(trial->advance.shape.kind, index)->name
                                  : names[index - OP_INPUT_COUNT];
}

/* Placing the problem. */

/* How many things of this size come before the case's own, to push those past 2^31 elements. */
static int32_t skipped(const struct problem *problem, size_t elements_each)
{
    return problem_has(problem, FAR_OFFSETS) ? (int32_t)(INT32_MAX / elements_each + 1) : 0;
}

static void *place(struct trial *trial, int index, size_t skipped_bytes, size_t bytes,
                   const void *contents)
{
    trial->buffers[index] = buffer_create(trial->rig, skipped_bytes, bytes);
    if (contents)
        buffer_upload(trial->rig, &trial->buffers[index], contents);
    return buffer_address(trial->rig, &trial->buffers[index]);
}

/* Skipped tokens join the first sequence, which such a case makes padding. */
static void place_tokens(struct trial *trial)
{
    const struct problem *problem = &trial->problem;
    struct advance *advance = &trial->advance;
    const size_t width = problem_output_width(problem);
    const int32_t lead = skipped(problem, width);

    for (int i = 0; i < OP_INPUT_COUNT; i++) {
        const struct problem_input *input = &problem->inputs[i];
        struct advance_tensor *tensor = &advance->inputs[i];
        const size_t lead_bytes = lead * tensor->token_stride * dtype_bytes(tensor->dtype);
        if (input->memory)
            tensor->data = (char *)place(trial, i, lead_bytes, input->bytes, input->memory) +
                           input->offset_bytes;
    }
    advance_unpack(advance);
    advance->output = place(trial, BUFFER_OUTPUT, lead * width * dtype_bytes(problem->dtype),
                            problem->output_bytes, NULL);

    const size_t bytes = (advance->sequences + 1) * sizeof(int32_t);
    trial->cu_seqlens = memcpy(rig_malloc(bytes), problem->lengths.cu_seqlens, bytes);
    for (int32_t i = 1; i <= advance->sequences; i++)
        trial->cu_seqlens[i] += lead;
    advance->cu_seqlens =
        problem_has(problem, NO_LENGTHS) ? NULL : place(trial, BUFFER_CU_SEQLENS, 0, bytes, NULL);
    advance->tokens += lead;
    if (lead > 0 || (problem_has(problem, REPLAY) && advance->longest > 1))
        advance->longest = advance->tokens;
}

static void place_states(struct trial *trial)
{
    const struct problem *problem = &trial->problem;
    struct advance_states *states = &trial->advance.states;
    const int32_t lead = skipped(problem, problem->pool.slot_bytes / sizeof(float));
    const size_t list_bytes = problem->lengths.sequences * sizeof(int32_t);
    const size_t slots_bytes = list_bytes * problem->columns;

    trial->slots = rig_malloc(slots_bytes);
    for (size_t i = 0; i < slots_bytes / sizeof(int32_t); i++)
        trial->slots[i] = problem->slots[i] < 0 ? -1 : lead + problem->slots[i];
    trial->flags = rig_malloc(list_bytes);
    for (int32_t i = 0; i < problem->lengths.sequences; i++)
        trial->flags[i] = FLAG_UNTOUCHED;
    states->slot_count = lead + problem->pool.slot_count;
    if (problem_has(problem, SLOT_TABLE))
        states->slot_offsets =
            place(trial, BUFFER_SLOT_OFFSETS, 0, problem->pool.slot_count * sizeof(int64_t),
                  problem->pool.slot_offsets);
    else
        states->slot_bytes = (int64_t)problem->pool.slot_bytes;

    if (!problem_has(problem, NO_FINAL)) {
        pool_point_at(
            &problem->pool,
            place(trial, BUFFER_FINAL, lead * problem->pool.slot_bytes, problem->pool.bytes, NULL),
            states);
        place(trial, BUFFER_FLAGS, 0, list_bytes, NULL);
    }
    if (!problem_has(problem, IN_PLACE)) {
        struct advance_states from = {0};
        if (!problem_has(problem, NO_INITIAL))
            pool_point_at(&problem->pool,
                          place(trial, BUFFER_INITIAL, 0, problem->pool.bytes, NULL), &from);
        if (!states->final)
            states->windows = from.windows;
        states->initial = from.initial;
        states->windows.initial = from.windows.initial;
        states->windows.final = states->final ? states->windows.final : NULL;
    }
    if (problem_has(problem, NO_ARRIVALS))
        states->arrivals = NULL;
    if (problem->kept)
        place(trial, BUFFER_KEPT, 0, list_bytes, problem->kept);
    if (problem_has(problem, POOL))
        states->slots = place(trial, BUFFER_SLOTS, 0, slots_bytes, NULL);
    if (problem_has(problem, CHUNK_STATES)) {
        trial->advance.chunk_states =
            place(trial, BUFFER_CHUNK_STATES, 0, problem->chunk_states_bytes, NULL);
        trial->advance.first_chunks =
            place(trial, BUFFER_FIRST_CHUNKS, 0, list_bytes, problem->first_chunks);
    }
}

/* What only an engine's advance has. */
static void place_engine_arrays(struct trial *trial)
{
    const struct problem *problem = &trial->problem;
    struct advance *advance = &trial->advance;
    const size_t count = problem->lengths.sequences;
    const size_t list_bytes = count * sizeof(int32_t);
    advance->states.slots_stride = problem->columns > 1 ? problem->columns : 0;
    advance->states.has_null_slot =
        problem->source->roles && strchr(problem->source->roles, ROLE_NULL);
    if (problem->has_initial)
        advance->states.has_initial =
            place(trial, BUFFER_HAS_INITIAL, 0, count, problem->has_initial);
    if (problem->accepted) {
        advance->speculation = ADVANCE_SLOT_PER_TOKEN;
        advance->states.accepted = place(trial, BUFFER_ACCEPTED, 0, list_bytes, problem->accepted);
    }
    if (!problem->checkpoint_tokens)
        return;
    int32_t *slots = rig_malloc(list_bytes);
    for (size_t i = 0; i < count; i++)
        slots[i] = problem->slots[i * problem->columns + 1];
    advance->checkpoint_tokens =
        place(trial, BUFFER_CHECKPOINT_TOKENS, 0, list_bytes, problem->checkpoint_tokens);
    advance->checkpoint_slots = place(trial, BUFFER_CHECKPOINT_SLOTS, 0, list_bytes, slots);
    rig_wait(trial->rig);
    free(slots);
}

static struct trial_results allocate_results(const struct problem *problem)
{
    return (struct trial_results){rig_malloc(problem->output_bytes),
                                  rig_malloc(problem->pool.bytes),
                                  rig_malloc(problem->lengths.sequences * sizeof(int32_t)),
                                  rig_malloc(problem->chunk_states_bytes)};
}

static void free_results(struct trial_results *results)
{
    free(results->output);
    free(results->pool);
    free(results->flags);
    free(results->chunk_states);
}

void trial_create(struct trial *trial, struct rig *rig, const struct kernel_case *source,
                  enum op_kind kind, recurd_dtype dtype)
{
    *trial = (struct trial){.rig = rig};
    problem_create(&trial->problem, source, kind, dtype);
    trial->advance = trial->problem.advance;
    place_tokens(trial);
    place_states(trial);
    place_engine_arrays(trial);
    trial->first = allocate_results(&trial->problem);
    trial->again = allocate_results(&trial->problem);
}

/* Only the daemon asks for flags and progress records, and its states are [K, V]. */
void trial_set_layout(struct trial *trial, bool v_first)
{
    struct advance_states *states = &trial->advance.states;
    const bool reports = states->final && !v_first;
    problem_set_layout(&trial->problem, v_first);
    states->v_first = v_first;
    trial->advance.non_finite =
        reports ? buffer_address(trial->rig, &trial->buffers[BUFFER_FLAGS]) : NULL;
    states->progress = reports && problem_has_progress(&trial->problem)
                           ? (void *)((char *)states->final + trial->problem.pool.progress_offset)
                           : NULL;
}

void trial_destroy(struct trial *trial)
{
    for (int i = 0; i < BUFFER_COUNT; i++)
        buffer_destroy(trial->rig, &trial->buffers[i]);
    free(trial->cu_seqlens);
    free(trial->slots);
    free(trial->flags);
    free_results(&trial->first);
    free_results(&trial->again);
    problem_destroy(&trial->problem);
}

/* Launching. */

static void *workspace(const struct trial *trial)
{
    return buffer_address(trial->rig, &trial->buffers[BUFFER_WORKSPACE]);
}

static void reset_results(struct trial *trial)
{
    buffer_fill_with_nan(trial->rig, &trial->buffers[BUFFER_OUTPUT]);
    buffer_fill_with_nan(trial->rig, &trial->buffers[BUFFER_CHUNK_STATES]);
    buffer_upload(trial->rig, &trial->buffers[BUFFER_FINAL], trial->problem.final_pool);
    buffer_upload(trial->rig, &trial->buffers[BUFFER_FLAGS], trial->flags);
}

static void upload_batch(struct trial *trial, const int32_t *cu_seqlens, const int32_t *slots)
{
    buffer_upload(trial->rig, &trial->buffers[BUFFER_CU_SEQLENS], cu_seqlens);
    buffer_upload(trial->rig, &trial->buffers[BUFFER_SLOTS], slots);
}

static void fetch_results(struct trial *trial, const struct trial_results *results)
{
    rig_wait(trial->rig); /* a copy to ordinary memory would wait without a limit */
    buffer_download(trial->rig, &trial->buffers[BUFFER_OUTPUT], results->output);
    buffer_download(trial->rig, &trial->buffers[BUFFER_FINAL], results->pool);
    buffer_download(trial->rig, &trial->buffers[BUFFER_FLAGS], results->flags);
    buffer_download(trial->rig, &trial->buffers[BUFFER_CHUNK_STATES], results->chunk_states);
    rig_wait(trial->rig);
}

/* What the plan is for. In a case with drafts, commit() must follow it. */
static struct advance main_advance(const struct trial *trial)
{
    struct advance advance = trial->advance;
    if (trial->problem.kept)
        advance_make_draft(&advance.states);
    return advance;
}

static void commit(struct trial *trial)
{
    struct advance advance = trial->advance;
    advance.kept = buffer_address(trial->rig, &trial->buffers[BUFFER_KEPT]);
    advance.output = NULL;
    const bool deterministic = problem_has(&trial->problem, DETERMINISTIC);
    if (advance.kept)
        pieces_launch(trial->rig, &advance,
                      (struct advance_choice){.deterministic = deterministic});
}

static void launch(struct trial *trial, const struct advance_plan *plan)
{
    struct rig *rig = trial->rig;
    const struct advance advance = main_advance(trial);
    rig_require(rig, advance_launch(rig->stream, &advance, plan, workspace(trial), &rig->error));
    commit(trial);
}

/* Records a graph, and runs it on the batch in reverse order before running it on the batch. */
static void replay(struct trial *trial, const struct advance_plan *plan)
{
    struct rig *rig = trial->rig;
    const int32_t count = trial->advance.sequences;
    int32_t *cu_seqlens = rig_malloc((count + 1) * sizeof *cu_seqlens);
    int32_t *slots = rig_malloc(count * sizeof *slots);
    for (int32_t i = 0; i <= count; i++)
        cu_seqlens[i] = trial->cu_seqlens[count] - trial->cu_seqlens[count - i];
    for (int32_t i = 0; i < count; i++)
        slots[i] = trial->slots[count - 1 - i];
    upload_batch(trial, cu_seqlens, slots);
    rig_wait(rig);
    free(cu_seqlens);
    free(slots);

    struct device_graph *graph = NULL;
    rig_require(rig, device_graph_begin(rig->stream, &rig->error));
    launch(trial, plan);
    rig_require(rig, device_graph_end(rig->stream, &graph, &rig->error));
    rig_require(rig, device_graph_launch(graph, rig->stream, &rig->error));
    rig_wait(rig);

    reset_results(trial);
    upload_batch(trial, trial->cu_seqlens, trial->slots);
    rig_require(rig, device_graph_launch(graph, rig->stream, &rig->error));
    rig_wait(rig);
    device_graph_destroy(graph);
}

/* Checking. */

__attribute__((format(printf, 3, 4))) static void remark(struct trial_verdict *verdict, bool fails,
                                                         const char *format, ...)
{
    const size_t used = strlen(verdict->line);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(verdict->line + used, sizeof verdict->line - used, format, arguments);
    va_end(arguments);
    if (fails)
        verdict->outcome = TRIAL_FAILED;
}

static void remark_fault(struct trial_verdict *verdict, const char *fault)
{
    if (fault)
        remark(verdict, true, " [%s]", fault);
}

static void remark_comparison(struct trial_verdict *verdict, const char *name,
                              struct comparison comparison)
{
    remark(verdict, false, " %s=%.2g", name, comparison.error);
    remark_fault(verdict, comparison.holds ? NULL : comparison.fault);
}

static void check_values(const struct trial *trial, const struct advance_plan *plan,
                         struct trial_verdict *verdict)
{
    const struct problem *problem = &trial->problem;
    struct accuracy_bounds bounds = accuracy_bounds(problem->dtype, problem_has(problem, HARD));
    if (problem_has(problem, FP32_STATE) && !expectation_is_chunked(plan->kernel))
        bounds.state = accuracy_bounds(RECURD_F32, false).state;
    remark_comparison(verdict, "o", compare_outputs(problem, trial->first.output, bounds.output));
    const double storing = accuracy_of_storing(problem->advance.shape.state_type);
    if (!problem_has(problem, NO_FINAL))
        remark_comparison(verdict, "S",
                          compare_states(problem, trial->first.pool, bounds.state + storing));
    if (problem_has(problem, CHUNK_STATES))
        remark_comparison(verdict, "h",
                          compare_chunk_states(problem, trial->first.chunk_states, bounds.state));
}

static bool padding_left_chunk_states(const struct problem *problem, const char *states)
{
    const size_t bytes = problem->state_elements * sizeof(float);
    for (int32_t i = 0; i < problem->lengths.sequences; i++)
        for (size_t at = problem->first_chunks[i] * bytes;
             problem_is_padding(problem, i) && at < problem->first_chunks[i + 1] * bytes; at++)
            if ((unsigned char)states[at] != RIG_NAN_BYTE)
                return true;
    return false;
}

/* Holds the flags, and all of the final pool apart from the states, against what they must be. */
static void check_bookkeeping(struct trial *trial, struct trial_verdict *verdict)
{
    const struct problem *problem = &trial->problem;
    const struct pool *pool = &problem->pool;
    for (int32_t i = 0; i < problem->lengths.sequences; i++) {
        const bool non_finite = trial->advance.non_finite && problem_turns_non_finite(problem, i);
        if (trial->first.flags[i] != (non_finite ? 1 : FLAG_UNTOUCHED))
            remark(verdict, true, " [non_finite %s for seq %d]", non_finite ? "not set" : "written",
                   i);
    }
    char *expected = memcpy(trial->again.pool, problem->want_pool, pool->bytes);
    for (int32_t i = 0; i < problem->state_count; i++) {
        const struct problem_state *state = &problem->states[i];
        const int64_t offset = pool->slot_offsets[state->slot];
        memcpy(expected + offset, trial->first.pool + offset, pool->layout.state.bytes);
        if (!trial->advance.states.progress && problem_has_progress(problem))
            memcpy(expected + offset + pool->progress_offset,
                   problem->final_pool + offset + pool->progress_offset,
                   sizeof(struct advance_progress));
        if (problem_turns_non_finite(problem, state->sequence)) /* a NaN's bits may change */
            pool_copy_window(pool, expected, trial->first.pool, state->slot);
    }
    if (memcmp(expected, trial->first.pool, pool->bytes) == 0)
        return;
    size_t at = 0;
    while (expected[at] == trial->first.pool[at])
        at++;
    remark(verdict, true, " [byte %zu of the pool is wrong, in %s]", at, pool_part_at(pool, at));
}

static void check_surroundings(struct trial *trial, struct trial_verdict *verdict)
{
    const struct problem *problem = &trial->problem;
    const size_t first_slot_bytes =
        problem_has(problem, FAR_OFFSETS) ? problem->pool.slot_bytes : 0;
    for (int i = 0; i < BUFFER_COUNT; i++)
        if (!buffer_is_intact(trial->rig, &trial->buffers[i],
                              i == BUFFER_FINAL ? first_slot_bytes : 0))
            remark(verdict, true, " [wrote beside %s]", buffer_name(trial, i));

    if (problem_has(problem, CHUNK_STATES) &&
        padding_left_chunk_states(problem, trial->first.chunk_states))
        remark_fault(verdict, "padding left chunk states");
    if (trial->buffers[BUFFER_FINAL].memory)
        check_bookkeeping(trial, verdict);
    if (trial->buffers[BUFFER_INITIAL].memory) {
        buffer_download(trial->rig, &trial->buffers[BUFFER_INITIAL], trial->again.pool);
        rig_wait(trial->rig);
        if (memcmp(trial->again.pool, problem->initial_pool, problem->pool.bytes) != 0)
            remark_fault(verdict, "initial state changed");
    }
}

static bool results_agree(const struct trial *trial)
{
    const struct buffer *buffers = trial->buffers;
    return memcmp(trial->first.output, trial->again.output, buffers[BUFFER_OUTPUT].bytes) == 0 &&
           memcmp(trial->first.pool, trial->again.pool, buffers[BUFFER_FINAL].bytes) == 0 &&
           memcmp(trial->first.flags, trial->again.flags, buffers[BUFFER_FLAGS].bytes) == 0 &&
           memcmp(trial->first.chunk_states, trial->again.chunk_states,
                  buffers[BUFFER_CHUNK_STATES].bytes) == 0;
}

/* The first launch was profiled. These are plain, and find its leftovers in the workspace. */
static void check_repeats(struct trial *trial, const struct advance_plan *plan,
                          struct trial_verdict *verdict)
{
    int repeats = 1;
    if (problem_has(&trial->problem, REPEAT))
        repeats = trial->rig->on_real_gpu ? GPU_REPEATS : CPU_REPEATS;
    for (int repeat = 1; repeat <= repeats; repeat++) {
        reset_results(trial);
        if (problem_has(&trial->problem, REPLAY))
            replay(trial, plan);
        else
            launch(trial, plan);
        fetch_results(trial, &trial->again);
        if (!results_agree(trial)) {
            remark(verdict, true, " [repeat %d differs]", repeat);
            return;
        }
    }
}

/* Each sequence alone: whole, and then in pieces of several sizes. */
static void check_pieces(struct trial *trial, struct advance_choice choice,
                         struct trial_verdict *verdict)
{
    const int32_t sizes[] = {trial->advance.tokens, ADVANCE_CHUNK_TOKENS, 7 * ADVANCE_CHUNK_TOKENS};
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        reset_results(trial);
        pieces_run(trial, choice, sizes[i]);
        fetch_results(trial, &trial->again);
        if (trial->problem.kept) /* the pieces are only what was committed */
            memcpy(trial->again.output, trial->first.output, trial->problem.output_bytes);
        if (!results_agree(trial))
            remark(verdict, true, " [differs alone, in pieces of up to %d]", sizes[i]);
    }
}

static void check_cuts(struct trial *trial, struct advance_choice choice,
                       const struct advance_plan *plan, struct trial_verdict *verdict)
{
    choice.split = ADVANCE_SPLIT_OFF;
    reset_results(trial);
    pieces_run(trial, choice, 0);
    fetch_results(trial, &trial->first);
    remark(verdict, false, " cut:");
    check_values(trial, plan, verdict);
    check_surroundings(trial, verdict);
}

static void run_plan(struct trial *trial, struct advance_choice choice,
                     const struct advance_plan *plan, struct trial_verdict *verdict)
{
    struct rig *rig = trial->rig;
    place(trial, BUFFER_WORKSPACE, 0, plan->workspace_bytes, NULL);
    buffer_fill_with_nan(rig, &trial->buffers[BUFFER_FINAL]);
    buffer_upload(rig, &trial->buffers[BUFFER_INITIAL], trial->problem.initial_pool);
    upload_batch(trial, trial->cu_seqlens, trial->slots);
    reset_results(trial);
    rig_reverse_order(rig, false);

    struct advance_profile profile = {0};
    const struct advance advance = main_advance(trial);
    rig_require(rig, advance_profile(rig->stream, &advance, plan, workspace(trial), rig->timeout_ms,
                                     &profile, &rig->error));
    commit(trial);
    fetch_results(trial, &trial->first);
    check_values(trial, plan, verdict);
    if (profile.warmed_up + profile.corrected + profile.careful_chunks > 0)
        remark(verdict, false, " warm=%d corr=%d care=%d", profile.warmed_up, profile.corrected,
               profile.careful_chunks);
    remark_fault(verdict, expectation_profile_fault(&trial->problem, plan, &profile));
    check_surroundings(trial, verdict);
    rig_reverse_order(rig, true);
    /* The check finds a race in either order, so the same launch needs it only once. */
    rig_pause_race_check(rig, !problem_has(&trial->problem, REPLAY));
    check_repeats(trial, plan, verdict);
    rig_pause_race_check(rig, false);
    /* A commit always takes the recurrent kernel, which a forced one would not match. */
    if (choice.deterministic && !(trial->problem.kept && expectation_is_chunked(choice.kernel)))
        check_pieces(trial, choice, verdict);
    if (trial->problem.source->cuts || problem_has(&trial->problem, EVERY_CUT))
        check_cuts(trial, choice, plan, verdict);
    buffer_destroy(rig, &trial->buffers[BUFFER_WORKSPACE]);
}

/* Several choices can come to one plan. Pieces are planned anew, so there the choice matters. */
static bool has_passed(const struct trial *trial, const struct advance_plan *plan)
{
    const struct problem *problem = &trial->problem;
    if (problem_has(problem, DETERMINISTIC) || problem_has(problem, EVERY_CUT) ||
        problem->source->cuts)
        return false;
    for (int i = 0; i < trial->pass_count; i++) {
        const struct advance_plan *old = &trial->passes[i].plan;
        if (trial->passes[i].v_first == trial->advance.states.v_first &&
            old->kernel == plan->kernel && old->context_parallel == plan->context_parallel &&
            (!plan->context_parallel || old->split == plan->split) &&
            old->decodes == plan->decodes && old->defers == plan->defers &&
            old->recurrent_below == plan->recurrent_below &&
            old->workspace_bytes == plan->workspace_bytes)
            return true;
    }
    return false;
}

struct trial_verdict trial_run(struct trial *trial, struct advance_choice choice)
{
    const struct device_info *device = device_describe(trial->rig->device);
    struct trial_verdict verdict = {.outcome = TRIAL_SKIPPED};
    struct advance_plan plan;
    struct error error;
    choice.deterministic = problem_has(&trial->problem, DETERMINISTIC);
    if (choice.deterministic && choice.split == ADVANCE_SPLIT_ON) {
        if (advance_plan(trial->rig->device, &trial->advance, choice, &plan, &error) !=
            RECURD_INVALID)
            remark_fault(&verdict, "a deterministic split was not refused");
        return verdict;
    }
    const struct advance advance = main_advance(trial);
    if (advance_plan(trial->rig->device, &advance, choice, &plan, &error) != RECURD_OK) {
        if (error.status != RECURD_UNSUPPORTED ||
            expectation_must_plan(device, &trial->problem, choice))
            remark_fault(&verdict, error.message);
        return verdict;
    }

    verdict.outcome = TRIAL_PASSED;
    if (choice.kernel == ADVANCE_KERNEL_AUTO)
        remark(&verdict, false, " (%s)", advance_plan_name(&plan));
    remark_fault(&verdict, expectation_plan_fault(device, &trial->problem, choice, &plan));
    if (has_passed(trial, &plan)) {
        remark(&verdict, false, " as before");
        return verdict;
    }
    run_plan(trial, choice, &plan, &verdict);
    if (verdict.outcome == TRIAL_PASSED)
        trial->passes[trial->pass_count++] = (struct trial_pass){advance.states.v_first, plan};
    return verdict;
}
