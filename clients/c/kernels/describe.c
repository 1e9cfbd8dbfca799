/* recurd_ops_describe(): shows the operators' descriptors to bindings. It cannot fail. */
#include "protocol/ops/op.h"

#include <recurd/ops.h>

static const char *tensor_role(const struct op_tensor_spec *spec)
{
    static const char *const roles[OP_INPUT_COUNT] = {
        [OP_Q] = "query", [OP_K] = "key", [OP_V] = "value", [OP_PACKED] = "packed"};
    if (roles[spec->input])
        return roles[spec->input];
    return op_is_parameter(spec) ? "parameter" : "input";
}

/* Returns false if the visitor did. */
static bool describe(const struct op_descriptor *op, recurd_operand_fn *visit, void *context)
{
    static const char *const option_roles[] = {[OP_OPTION_FLAG] = "flag",
                                               [OP_OPTION_NUMBER] = "number",
                                               [OP_OPTION_LIMIT] = "number",
                                               [OP_OPTION_COUNT] = "count"};
    for (const struct op_tensor_spec *spec = op->tensors; spec < op->tensors + op->tensor_count;
         spec++)
        if (!visit(context, &RECURD_INIT(recurd_operand, .op = op->name, .name = spec->name,
                                         .role = tensor_role(spec), .main_type = spec->main_type,
                                         .per_step = spec->axes[1] == OP_AXIS_STEPS)))
            return false;
    for (const struct op_option_spec *spec = op->options; spec < op->options + op->option_count;
         spec++)
        if (!visit(context, &RECURD_INIT(recurd_operand, .op = op->name, .name = spec->name,
                                         .role = option_roles[spec->type])))
            return false;
    return true;
}

void recurd_ops_describe(recurd_operand_fn *visit, void *context)
{
    for (enum op_kind kind = 0; kind < OP_KIND_COUNT; kind++)
        if (!describe(op_describe(kind), visit, context))
            return;
}
