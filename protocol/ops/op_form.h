/* The forms in which people have an operator's tensors, and the one form that each is given. */
#ifndef PROTOCOL_OPS_OP_FORM_H
#define PROTOCOL_OPS_OP_FORM_H

#include "protocol/ops/op.h"

/* Checks the call's tensor against `spec`, and settles its shape and its stride. */
recurd_status op_form_settle(struct op_call *call, const struct op_tensor_spec *spec,
                             struct error *error);

/* The tensor that gives the call its count of tokens and its main type. */
const struct op_tensor_spec *op_form_leader(const struct op_call *call);

#endif
