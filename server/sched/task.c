#include "server/sched/task.h"

#include <inttypes.h>

recurd_status task_read_call(struct task *task, const struct advance_entry *entry,
                             struct error *error)
{
    const struct model_layer *layer = &task->model->layers[task->layer];
    struct op_call *call = &task->call;
    const struct tensor *inputs = entry->inputs.items;
    const double *options = entry->options.items;
    for (size_t i = 0; i < entry->inputs.count; i++)
        if (op_call_set_tensor(call, entry->inputs.names[i], &inputs[i], error))
            return error->status;
    for (size_t i = 0; i < entry->options.count; i++)
        if (op_call_set_option(call, entry->options.names[i], options[i], error))
            return error->status;
    for (size_t input = 0; input < OP_INPUT_COUNT; input++)
        if (call->inputs[input].rank == 0)
            call->inputs[input] = layer->parameters[input];
    return op_call_check(call, 0, error);
}

void task_note_end(const struct row *row, const struct error *failure, struct standing *standing,
                   struct error *first)
{
    if (row->sequence)
        *standing = sequence_standing(row->sequence, row->task->layer);
    if (failure)
        standing->status = error_status_name(failure->status);
    if (failure && first->status == RECURD_OK) {
        *first = *failure;
        error_wrap(first, "layer %d of sequence \"%.128s\", at position %" PRId64, row->task->layer,
                   row->sequence ? row->sequence->id : "", standing->position);
    }
}
