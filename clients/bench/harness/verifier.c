#include "clients/bench/harness/verifier.h"

#include "clients/bench/harness/program.h"
#include "kernels/reference/reference.h"
#include "protocol/base/dtype.h"

#include <stdlib.h>

struct verifier verifier_begin(const struct inputs *inputs, int32_t layer, int32_t head)
{
    const struct op_shape *shape = &inputs->advance.shape;
    return (struct verifier){
        inputs, layer, head, program_alloc(shape->key_dim * shape->value_dim, sizeof(double)),
        shape->conv_width ? program_alloc(1, op_layout(shape).window.bytes) : NULL};
}

void verifier_end(struct verifier *verifier)
{
    free(verifier->state);
    free(verifier->window);
    *verifier = (struct verifier){0};
}

void verifier_follow(struct verifier *verifier, int32_t row, int32_t tokens, const char *outputs,
                     struct accuracy *accuracy)
{
    const struct inputs *inputs = verifier->inputs;
    const size_t width = (size_t)inputs->advance.shape.value_dim;
    double *wanted = program_alloc(tokens * width, sizeof *wanted);
    struct advance advance = inputs_view(inputs, row, tokens);
    advance.cu_seqlens = (const int32_t[]){0, tokens};
    advance.sequences = 1;
    reference_advance(&advance, &(struct reference_result){&verifier->head, 1, verifier->state,
                                                           wanted, .windows = verifier->window});
    const size_t head_offset = verifier->head * width * dtype_bytes(inputs->dtype);
    for (int32_t i = 0; outputs && i < tokens; i++)
        accuracy_add(accuracy, inputs->dtype, outputs + i * inputs->output_row_bytes + head_offset,
                     wanted + i * width, width);
    free(wanted);
}

recurd_status verifier_judge(const struct accuracy *accuracy, recurd_dtype dtype,
                             struct error *error)
{
    const double bound = accuracy_bounds(dtype, false).output;
    if (accuracy_within(accuracy, bound))
        return RECURD_OK;
    return error_set(error, RECURD_DEVICE,
                     "outputs are not what float64 gives: the error is %.3g (at most %g is "
                     "allowed), and the worst element is off by %.3g",
                     accuracy_error(accuracy), bound, accuracy->largest_error);
}
