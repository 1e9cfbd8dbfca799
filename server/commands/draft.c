#include "server/commands/draft.h"

#include "protocol/base/dtype.h"
#include "protocol/base/limits.h"
#include "protocol/base/size.h"
#include "server/request/buffers.h"

#include <stdlib.h>
#include <string.h>

/* Where the bytes of one of the copy's tensors come from. */
struct source {
    const char *data;
    size_t rows;
    size_t row_bytes;
    size_t stride_bytes;
    bool on_device;
};

struct extract {
    struct advance_entry entry;
    const char *input_names[OP_INPUT_COUNT];
    struct tensor inputs[OP_INPUT_COUNT]; /* without data */
    struct source sources[OP_INPUT_COUNT];
    const char *option_names[OP_MAX_OPTIONS];
    double options[OP_MAX_OPTIONS];
};

static void add_input(struct extract *self, const struct op_tensor_spec *spec,
                      const struct row *row)
{
    const struct op_call *call = &row->task->call;
    const struct tensor *whole = &call->inputs[spec->input];
    const struct buffer *buffer = row->task->buffers[spec->input];
    struct tensor part =
        op_call_is_per_sequence(call, spec->input) ? tensor_rows(whole, row->index, 1) : *whole;
    struct source source = {part.data, 1, tensor_bytes(&part), tensor_bytes(&part),
                            buffer && buffer->memory.on_device};
    if (!op_is_parameter(spec)) {
        part = tensor_rows(whole, 0, row->tokens);
        source.rows = (size_t)row->tokens;
        source.row_bytes = tensor_row_bytes(whole);
        source.stride_bytes = (size_t)call->token_strides[spec->input] * dtype_bytes(whole->dtype);
        source.data += (size_t)row->start * source.stride_bytes;
    }
    part.data = NULL;
    const size_t at = self->entry.inputs.count++;
    self->input_names[at] = spec->name;
    self->inputs[at] = part;
    self->sources[at] = source;
}

/* Describes the row as an advance of its own, without the parameters that the model holds. */
static void extract(struct extract *self, const struct row *row)
{
    const struct task *task = row->task;
    const struct op_descriptor *op = op_describe(task->call.shape.kind);
    self->entry = (struct advance_entry){.model = task->model->name,
                                         .layer = task->layer,
                                         .inputs = {self->inputs, 0, self->input_names},
                                         .options = {self->options, 0, self->option_names}};
    for (const struct op_tensor_spec *spec = op->tensors; spec < op->tensors + op->tensor_count;
         spec++) {
        const struct tensor *input = &task->call.inputs[spec->input];
        if (input->rank > 0 &&
            input->data != task->model->layers[task->layer].parameters[spec->input].data)
            add_input(self, spec, row);
    }
    self->entry.options.count =
        op_list_options(&task->model->layers[task->layer].shape, &task->call.options,
                        self->option_names, self->options);
}

static recurd_status fill(char *to, struct source from, struct transfer *transfer,
                          struct error *error)
{
    if (from.stride_bytes == from.row_bytes) {
        from.row_bytes *= from.rows;
        from.rows = 1;
    }
    for (size_t i = 0; i < from.rows; i++, to += from.row_bytes, from.data += from.stride_bytes) {
        if (!from.on_device)
            memcpy(to, from.data, from.row_bytes);
        else if (device_copy(transfer->stream, to, from.data, from.row_bytes, error))
            return error->status;
    }
    return RECURD_OK;
}

recurd_status draft_check_lengths(const struct task *task, const struct advance_entry *entry,
                                  struct error *error)
{
    const struct claim *claims = entry->sequences.items;
    for (size_t i = 0; task->draft && i < entry->sequences.count; i++) {
        const int32_t tokens = command_row_start(entry, task->call.tokens, i + 1) -
                               command_row_start(entry, task->call.tokens, i);
        if (claims[i].id && tokens > LIMIT_DRAFT_TOKENS)
            return error_set(error, RECURD_TOO_LARGE,
                             "a draft has at most %d tokens, but sequence \"%.128s\" has %d",
                             LIMIT_DRAFT_TOKENS, claims[i].id, tokens);
    }
    return RECURD_OK;
}

recurd_status draft_copy(struct row *row, struct transfer *transfer, struct error *error)
{
    struct extract self;
    void *holes[OP_INPUT_COUNT];
    const struct wire_part entry = {&wire_advance_entry, &self.entry};
    struct wire_writer writer = {0};
    extract(&self, row);
    wire_write(&writer, entry, (struct wire_part){0});
    writer = (struct wire_writer){malloc(writer.length), writer.length, .holes = holes};
    row->change.draft = (struct state_draft){row->tokens, writer.buffer, writer.capacity};
    if (!writer.buffer)
        return error_set(error, RECURD_NO_MEMORY, "no memory to keep a draft");
    wire_write(&writer, entry, (struct wire_part){0});

    recurd_status status = RECURD_OK;
    bool queued = false;
    for (size_t i = 0; status == RECURD_OK && i < writer.hole_count; i++) {
        queued |= self.sources[i].on_device;
        status = fill(holes[i], self.sources[i], transfer, error);
    }
    return queued ? transfer_await(transfer->stream, transfer->event, status, error) : status;
}

recurd_status draft_hand_over(struct row *row, struct cache *cache, size_t max_bytes,
                              struct error *error)
{
    struct sequence *sequence = row->sequence;
    const int32_t layer = row->task->layer;
    const int32_t pending = sequence->layers[layer].draft.tokens;
    if (pending > 0 && row->tokens > 0)
        return error_set(
            error, RECURD_NOT_WHOLE,
            "layer %d of sequence \"%.128s\" has a draft of %d tokens; commit it first", layer,
            sequence->id, pending);
    if (row->change.draft.tokens == 0)
        return RECURD_OK;
    if (cache->ledger.draft_bytes + row->change.draft.bytes > max_bytes)
        return error_set(
            error, RECURD_FULL,
            "pending drafts hold %s already; commit some, or raise --host-buffer-memory",
            size_text(cache->ledger.draft_bytes).text);
    row->change.drafted_at = sequence->layers[layer].promised.changes + 1;
    sequence_swap_draft(cache, sequence, layer, &row->change);
    return RECURD_OK;
}

recurd_status draft_read(const struct state_draft *draft, struct task *task,
                         struct wire_document **document, struct error *error)
{
    const void *entry = NULL;
    op_call_init(&task->call, &task->model->layers[task->layer].shape);
    if (wire_parse(draft->data, draft->bytes, document, error) ||
        wire_read(*document, &wire_advance_entry, NULL, &entry, error) ||
        task_read_call(task, entry, error) || op_call_check_sequences(&task->call, 1, error))
        return error_wrap(error, "its draft cannot be read");
    if (task->call.tokens != draft->tokens)
        return error_set(error, RECURD_DAMAGED, "its draft does not have %d tokens", draft->tokens);
    return RECURD_OK;
}
