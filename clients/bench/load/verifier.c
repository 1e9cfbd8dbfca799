#include "clients/bench/load/verifier.h"

#include "kernels/reference/reference.h"
#include "protocol/base/dtype.h"

#include <stdlib.h>

enum {
    JUDGED_TOKENS = 16
};

recurd_status verifier_begin(struct verifier *verifier, const struct load *load, uint64_t number,
                             struct error *error)
{
    const struct op_shape *shape = &load->shape;
    *verifier = (struct verifier){
        .layer = (int32_t)(number % (uint64_t)load->layers),
        .head =
            (int32_t)((number + number / (uint64_t)load->layers) % (uint64_t)shape->value_heads),
        .state = calloc((size_t)shape->key_dim * shape->value_dim, sizeof(double)),
        .window = shape->conv_width ? calloc(1, op_layout(shape).window.bytes) : NULL,
    };
    if (!verifier->state || (shape->conv_width && !verifier->window))
        return error_set(error, RECURD_NO_MEMORY, "no memory for the reference's states");
    return RECURD_OK;
}

void verifier_end(struct verifier *verifier)
{
    free(verifier->state);
    free(verifier->window);
    *verifier = (struct verifier){0};
}

recurd_status verdict_reach(struct verdict *verdict, recurd_dtype dtype, struct error *error)
{
    const struct accuracy recent = verdict->recent;
    const double bound = accuracy_bounds(dtype, false).output;
    accuracy_merge(&verdict->judged, &recent);
    verdict->recent = (struct accuracy){0};
    if (accuracy_within(&recent, bound))
        return RECURD_OK;
    return error_set(error, RECURD_DEVICE,
                     "outputs are not what float64 gives: the error is %.3g (at most %g is "
                     "allowed), and the worst element is off by %.3g",
                     accuracy_error(&recent), bound, recent.largest_error);
}

recurd_status verifier_follow(struct verifier *verifier, const struct inputs *inputs, int32_t row,
                              int32_t tokens, const char *outputs, struct verdict *verdict,
                              struct error *error)
{
    const recurd_dtype dtype = inputs->load->dtype;
    const size_t width = (size_t)inputs->load->shape.value_dim;
    double *wanted = malloc(tokens * width * sizeof *wanted);
    if (!wanted)
        return error_set(error, RECURD_NO_MEMORY, "no memory for the reference's outputs");
    struct advance advance = inputs_view(inputs, row, tokens);
    advance.cu_seqlens = (const int32_t[]){0, tokens};
    advance.sequences = 1;
    reference_advance(&advance, &(struct reference_result){&verifier->head, 1, verifier->state,
                                                           wanted, .windows = verifier->window});
    for (int32_t token = 0; outputs && token < tokens; token++)
        accuracy_add(&verdict->recent, dtype,
                     outputs + token * inputs_output_row_bytes(inputs) +
                         verifier->head * width * dtype_bytes(dtype),
                     wanted + token * width, width);
    free(wanted);
    return verdict->recent.count < JUDGED_TOKENS * width ? RECURD_OK
                                                         : verdict_reach(verdict, dtype, error);
}
