#include "clients/cli/batch.h"

#include "clients/cli/file.h"
#include "clients/cli/print.h"
#include "protocol/base/dtype.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* NumPy makes float64 unless told otherwise. It is rounded to fp32 where it lies. */
static void narrow_in_place(const struct safetensors_entry *entry)
{
    char *data = (char *)entry->data;
    for (size_t i = 0; i < entry->bytes / sizeof(double); i++) {
        double wide;
        memcpy(&wide, data + i * sizeof wide, sizeof wide);
        const float narrow = (float)wide;
        memcpy(data + i * sizeof narrow, &narrow, sizeof narrow);
    }
}

/* Call it only once for an entry, since it overwrites float64 data. */
static recurd_status to_tensor(const struct safetensors_entry *entry, struct tensor *tensor,
                               struct error *error)
{
    *tensor = (struct tensor){.dtype = RECURD_F32, .rank = entry->rank, .data = entry->data};
    memcpy(tensor->shape, entry->shape, sizeof tensor->shape);
    if (strcmp(entry->type, "F64") == 0)
        narrow_in_place(entry);
    else if (!dtype_parse(entry->type, &tensor->dtype))
        return error_set(error, RECURD_INVALID, "%.64s is %s, but must be F32, F16, BF16 or F64",
                         entry->name, entry->type);
    return tensor_check(tensor, error) ? error_wrap(error, "%.64s", entry->name) : RECURD_OK;
}

/* [B, T, ...] becomes [B T, ...]. */
static recurd_status pack_tokens(struct batch *batch, const struct op_tensor_spec *spec,
                                 struct tensor *tensor, struct error *error)
{
    const int32_t rank =
        op_expect(spec, &batch->call.shape, 0).rank - (spec->axes[1] == OP_AXIS_STEPS);
    if (op_is_parameter(spec) || tensor->rank != rank + 1)
        return RECURD_OK;
    if (tensor->shape[0] == 0 || (batch->batch_axis && tensor->shape[0] != batch->batch_axis))
        return error_set(error, RECURD_INVALID,
                         "%s has the shape %s, but the batch axis must be the same in all tensors, "
                         "and not 0",
                         spec->name, tensor_shape_text(tensor).text);
    batch->batch_axis = tensor->shape[0];
    tensor->shape[1] *= tensor->shape[0];
    tensor->rank--;
    memmove(tensor->shape, tensor->shape + 1, (size_t)tensor->rank * sizeof *tensor->shape);
    return RECURD_OK;
}

/* Any other unknown name is refused: a misspelt gate would otherwise pass for no gate at all. */
static bool is_input(const struct op_descriptor *op, const char *name)
{
    const char *const others[] = {op->output.name, "initial_state", "final_state", "cu_seqlens"};
    for (size_t i = 0; i < sizeof others / sizeof *others; i++)
        if (strcmp(name, others[i]) == 0)
            return false;
    return true;
}

static recurd_status read_inputs(struct batch *batch, const char *op_name, struct error *error)
{
    struct op_call *call = &batch->call;
    if (!op_name)
        return error_set(error, RECURD_INVALID,
                         "its metadata names no operator: give one, as in --op %s",
                         op_describe(OP_GATED_DELTA_RULE)->name);
    if (op_find(op_name, &call->shape.kind, error))
        return error->status;
    for (size_t i = 0; i < batch->file.count; i++) {
        const struct safetensors_entry *entry = &batch->file.entries[i];
        const struct op_tensor_spec *spec = NULL;
        struct tensor tensor;
        if (is_input(op_describe(call->shape.kind), entry->name) &&
            (op_find_tensor(call->shape.kind, entry->name, &spec, error) ||
             to_tensor(entry, &tensor, error) || pack_tokens(batch, spec, &tensor, error) ||
             op_call_set_tensor(call, entry->name, &tensor, error)))
            return error->status;
    }
    return RECURD_OK;
}

/* By default, the delta product has as many steps as k has rows for each token. */
static int32_t count_steps(const struct op_call *call)
{
    const int64_t tokens = call->inputs[OP_Q].shape[0];
    const int64_t steps = tokens > 0 ? call->inputs[OP_K].shape[0] / tokens : 0;
    const bool has_steps = op_tensor(call->shape.kind, OP_K)->axes[1] == OP_AXIS_STEPS;
    return has_steps && steps > 1 && steps <= OP_MAX_HOUSEHOLDERS ? (int32_t)steps : 0;
}

/* `layer` is the shape of the layer to run on, which only packed inputs need. */
static recurd_status find_shape(struct op_call *call, const struct op_shape *layer,
                                struct error *error)
{
    const enum op_kind kind = call->shape.kind;
    if (call->inputs[OP_PACKED].rank > 0) {
        if (!layer)
            return error_set(
                error, RECURD_INVALID,
                "%s does not show its heads: give a --model, or a --sequence that exists",
                op_tensor(kind, OP_PACKED)->name);
        call->shape = *layer;
        call->shape.kind = kind;
    }
    if (call->shape.householders == 0)
        call->shape.householders = count_steps(call);
    if (op_call_infer_shape(call, &call->shape, error))
        return error->status;
    call->options = op_default_options(&call->shape);
    return RECURD_OK;
}

/* As in Python, null asks for the default. The final state is written whether asked for or not. */
static recurd_status set_option(struct batch *batch, const char *name, const json_t *value,
                                struct error *error)
{
    if (json_is_null(value) || strcmp(name, "output_final_state") == 0)
        return RECURD_OK;
    if (!json_is_number(value) && !json_is_boolean(value))
        return error_set(error, RECURD_INVALID, "%.64s must be a number, true or false", name);
    const double number = json_is_true(value) ? 1 : json_number_value(value);
    if (strcmp(name, "state_v_first") != 0)
        return op_call_set_option(&batch->call, name, number, error);
    batch->state_v_first = number != 0;
    return RECURD_OK;
}

/* Skips the options that `overrides` has, so that a flag can stand in for a wrong value. */
static recurd_status set_options(struct batch *batch, json_t *options, const json_t *overrides,
                                 struct error *error)
{
    const char *name;
    json_t *value;
    json_object_foreach (options, name, value)
        if (!json_object_get(overrides, name) && set_option(batch, name, value, error))
            return error->status;
    return RECURD_OK;
}

static recurd_status read_file_options(struct batch *batch, const json_t *overrides,
                                       struct error *error)
{
    const char *text = safetensors_metadata(&batch->file, "options");
    if (!text || !*text)
        return RECURD_OK;
    json_error_t cause;
    json_t *options = json_loads(text, JSON_REJECT_DUPLICATES, &cause);
    const recurd_status status = json_is_object(options)
                                     ? set_options(batch, options, overrides, error)
                                     : error_set(error, RECURD_INVALID, "not a JSON object (%s)",
                                                 options ? "it is a list" : cause.text);
    json_decref(options);
    return status ? error_wrap(error, "the metadata's options") : RECURD_OK;
}

/* Whether the model holds a parameter that the file lacks is for the daemon to say. */
static recurd_status check_call(struct op_call *call, struct error *error)
{
    if (op_call_check(call, op_parameter_inputs(call->shape.kind), error))
        return error->status;
    return op_call_check_finite(call, error);
}

static int64_t bound_at(const struct safetensors_entry *entry, int64_t index)
{
    if (strcmp(entry->type, "I64") == 0) {
        int64_t wide;
        memcpy(&wide, (const char *)entry->data + (size_t)index * sizeof wide, sizeof wide);
        return wide;
    }
    int32_t narrow;
    memcpy(&narrow, (const char *)entry->data + (size_t)index * sizeof narrow, sizeof narrow);
    return narrow;
}

static recurd_status check_bounds(const struct batch *batch, const struct safetensors_entry *entry,
                                  struct error *error)
{
    if ((strcmp(entry->type, "I32") != 0 && strcmp(entry->type, "I64") != 0) || entry->rank != 1 ||
        entry->shape[0] < 2)
        return error_set(error, RECURD_INVALID,
                         "cu_seqlens must be two or more I32 or I64 in a row");
    if (batch->batch_axis > 1)
        return error_set(error, RECURD_INVALID,
                         "with cu_seqlens the batch axis must be 1, not %" PRId64,
                         batch->batch_axis);
    const int64_t last = entry->shape[0] - 1;
    if (bound_at(entry, 0) != 0 || bound_at(entry, last) != batch->call.tokens)
        return error_set(error, RECURD_INVALID,
                         "cu_seqlens runs from %" PRId64 " to %" PRId64
                         ", but must run from 0 to the %" PRId64 " tokens",
                         bound_at(entry, 0), bound_at(entry, last), batch->call.tokens);
    for (int64_t i = 1; i <= last; i++)
        if (bound_at(entry, i) < bound_at(entry, i - 1))
            return error_set(error, RECURD_INVALID, "cu_seqlens falls at index %" PRId64, i);
    return RECURD_OK;
}

static recurd_status read_bounds(struct batch *batch, struct error *error)
{
    const struct safetensors_entry *entry = safetensors_find(&batch->file, "cu_seqlens");
    if (entry && check_bounds(batch, entry, error))
        return error->status;
    const int64_t rows = batch->batch_axis ? batch->batch_axis : 1;
    const int64_t count = entry ? entry->shape[0] - 1 : rows;
    if (count > BATCH_MAX_SEQUENCES)
        return error_set(error, RECURD_TOO_LARGE,
                         "%" PRId64 " sequences are more than the %d allowed", count,
                         BATCH_MAX_SEQUENCES);
    batch->cu_seqlens = print_allocate(((size_t)count + 1) * sizeof *batch->cu_seqlens);
    for (int64_t i = 0; i <= count; i++)
        batch->cu_seqlens[i] =
            (int32_t)(entry ? bound_at(entry, i) : i * batch->call.tokens / rows);
    batch->sequences = (int32_t)count;
    batch->states_have_axis = entry || batch->batch_axis;
    return RECURD_OK;
}

struct tensor batch_states(const struct batch *batch)
{
    const struct tensor one = op_state(&batch->call.shape);
    const int swap = batch->state_v_first;
    return (struct tensor){
        RECURD_F32,
        4,
        {batch->sequences, one.shape[0], one.shape[1 + swap], one.shape[2 - swap]},
        NULL};
}

static recurd_status read_states(struct batch *batch, struct error *error)
{
    const struct safetensors_entry *entry = safetensors_find(&batch->file, "initial_state");
    struct tensor given;
    if (!entry)
        return RECURD_OK;
    if (to_tensor(entry, &given, error))
        return error->status;
    struct tensor states = batch_states(batch);
    const struct tensor one = {.rank = 3,
                               .shape = {states.shape[1], states.shape[2], states.shape[3]}};
    const bool single = batch->sequences == 1 && given.rank != states.rank;
    const struct tensor *expected = single ? &one : &states;
    if (!tensor_same_shape(&given, expected))
        return error_set(
            error, RECURD_INVALID,
            "initial_state has the shape %s, but must have %s; --%sstate-v-first swaps "
            "the last two axes",
            tensor_shape_text(&given).text, tensor_shape_text(expected).text,
            batch->state_v_first ? "no-" : "");
    states.dtype = given.dtype;
    states.data = given.data;
    batch->initial_states = states;
    batch->states_have_axis = !single;
    return tensor_check_finite(&given, entry->name, error);
}

recurd_status batch_read(const struct arguments *args, const struct op_shape *layer,
                         struct batch *batch, struct error *error)
{
    const char *path = args->input;
    size_t size;
    if (file_read(path, &batch->bytes, &size, error))
        return error->status;
    if (safetensors_parse(batch->bytes, size, &batch->file, error))
        return error_wrap(error, "%.200s", path);
    if (read_inputs(batch, args->op ? args->op : safetensors_metadata(&batch->file, "op"), error) ||
        find_shape(&batch->call, layer, error) || read_file_options(batch, args->op_options, error))
        return error_wrap(error, "%.200s", path);
    if (set_options(batch, args->op_options, NULL, error))
        return error->status;
    if (check_call(&batch->call, error) || read_bounds(batch, error) ||
        op_call_check_sequences(&batch->call, (size_t)batch->sequences, error) ||
        read_states(batch, error))
        return error_wrap(error, "%.200s", path);
    return RECURD_OK;
}

void batch_free(struct batch *batch)
{
    free(batch->cu_seqlens);
    safetensors_free(&batch->file);
    free(batch->bytes);
}
