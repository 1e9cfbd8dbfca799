/*
 * What an advance leaves in a slot besides the state. Every strip reads the convolution's window,
 * so it slides in a job of its own, once they all have.
 */
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/reader.h"
#include "protocol/base/dtype.h"

#include <string.h>

enum {
    BYTES_PER_NS = 10
};

struct leftovers_job {
    struct job job;
    struct advance advance;
};

/* Rows move towards the front, so that each is read before it is written. */
static void slide_window(const struct advance *advance, int64_t offset, int32_t first, int32_t end)
{
    const struct op_shape *shape = &advance->shape;
    const int32_t past = shape->conv_width - 1;
    const float *initial = advance->states.windows.initial;
    const int64_t start = offset / (int64_t)sizeof *initial;
    const struct advance_tensor old = {initial ? initial + start : NULL, RECURD_F32,
                                       shape->conv_channels};
    float *to = (float *)advance->states.windows.final + start;
    for (int32_t row = end - past; row < end; row++, to += shape->conv_channels) {
        if (row < first) {
            reader_load(&old, past - (first - row), 0, to, shape->conv_channels);
            continue;
        }
        for (enum op_input input = OP_Q; input <= OP_V; input++) {
            const struct tensor token = op_expect(op_tensor(shape->kind, input), shape, 1);
            reader_load(&advance->inputs[input], row, 0,
                        to + op_conv_offset(shape, &advance->options, input),
                        (int32_t)tensor_elements(&token));
        }
    }
}

static bool slides(const struct advance *advance)
{
    return advance->shape.conv_width > 0 && advance->states.windows.final;
}

static bool keeps_spare(const struct advance *advance)
{
    return advance->inputs[OP_SPARE].data && advance->states.spare;
}

static void keep(const struct job *job, int64_t sequence, void *scratch)
{
    (void)scratch;
    const struct advance *advance = &((const struct leftovers_job *)job)->advance;
    const int64_t offset = reader_slot_offset(advance, (int32_t)sequence);
    const int32_t first = advance->cu_seqlens[sequence];
    const int32_t end = reader_end(advance, (int32_t)sequence);
    if (offset < 0)
        return;
    if (slides(advance))
        slide_window(advance, offset, first, end);
    if (keeps_spare(advance) && end > first) {
        const struct advance_tensor *spare = &advance->inputs[OP_SPARE];
        const size_t row_bytes = (size_t)spare->token_stride * dtype_bytes(spare->dtype);
        memcpy((char *)advance->states.spare + offset,
               (const char *)spare->data + (size_t)(end - 1) * row_bytes,
               (size_t)advance->shape.spare_bytes);
    }
}

recurd_status cpu_keep_leftovers(struct device_stream *stream, const struct advance *advance,
                                 struct error *error)
{
    if (!slides(advance) && !keeps_spare(advance))
        return RECURD_OK;
    const struct op_layout layout = op_layout(&advance->shape);
    const int64_t bytes = (int64_t)(layout.window.bytes + layout.spare.bytes);
    const struct leftovers_job self = {
        .job = {.run = keep,
                .bytes = sizeof self,
                .items = advance->sequences,
                .cost_ns = advance->sequences * bytes / BYTES_PER_NS},
        .advance = *advance,
    };
    return cpu_stream_submit(stream, &self.job, error);
}
