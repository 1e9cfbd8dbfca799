/*
 * What an advance leaves in a slot besides the state: the convolution's window, the spare bytes and
 * a checkpoint's empty ring. Every strip reads the window, so it moves in a job of its own, queued
 * behind them. Only queueing that job can fail.
 */
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/reader.h"
#include "protocol/base/dtype.h"

#include <string.h>

enum {
    PIECE_CHANNELS = 1024,
    BYTES_PER_NS = 10
};

struct leftovers_job {
    struct job job;
    struct advance advance;
};

/* Copies the raw inputs of a token to a row of a window. Earlier tokens are in the old window. */
static void copy_token(const struct advance *advance, const struct member *member, int32_t token,
                       int32_t slot, int32_t row)
{
    const struct op_shape *shape = &advance->shape;
    const struct op_options options = op_default_options(shape);
    const int32_t old_row = shape->conv_width - 1 - (member->first - token);
    float piece[PIECE_CHANNELS];
    for (enum op_input input = OP_Q; input <= OP_V; input++) {
        const struct tensor one = op_expect(op_tensor(shape->kind, input), shape, 1);
        const int32_t width = (int32_t)tensor_elements(&one);
        const int32_t channel = op_conv_offset(shape, &options, input);
        for (int32_t at = 0; at < width; at += PIECE_CHANNELS) {
            const int32_t count = width - at < PIECE_CHANNELS ? width - at : PIECE_CHANNELS;
            if (token < member->first)
                slot_read_window(advance, member, old_row, channel + at, piece, count);
            else
                reader_load(&advance->inputs[input], token, at, piece, count);
            slot_write_window(advance, slot, row, channel + at, piece, count);
        }
    }
}

/* Writes the tokens from `first` up to `end`. Rows only move to the front, so this works in place.
 */
static void write_window(const struct advance *advance, const struct member *member, int32_t slot,
                         int32_t first, int32_t end)
{
    for (int32_t token = first; token < end; token++)
        copy_token(advance, member, token, slot, token - first);
}

static bool has_windows(const struct advance *advance)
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
    const struct advance_states *states = &advance->states;
    const struct member member = slot_member(advance, (int32_t)sequence);
    const int32_t checkpoint = slot_of_checkpoint(advance, (int32_t)sequence, &member);
    const int32_t past = advance->shape.conv_width - 1;
    if (member.slot < 0)
        return;
    if (has_windows(advance) && checkpoint >= 0) {
        const int32_t end = member.first + advance->checkpoint_tokens[sequence];
        write_window(advance, &member, checkpoint, end - past, end);
    }
    if (states->ring && checkpoint >= 0)
        memset(slot_part(states, states->ring, states->ring_slot_bytes, checkpoint), 0,
               cpu_ring_bytes(&advance->shape));
    if (has_windows(advance)) {
        const int32_t earliest_end =
            advance->speculation == ADVANCE_CERTAIN ? member.end : member.first + 1;
        write_window(advance, &member, member.slot, earliest_end - past, member.end);
    }
    if (keeps_spare(advance) && member.end > member.first) {
        const struct advance_tensor *spare = &advance->inputs[OP_SPARE];
        const size_t row_bytes = (size_t)spare->token_stride * dtype_bytes(spare->dtype);
        memcpy(slot_part(states, states->spare, 0, member.slot),
               (const char *)spare->data + (size_t)(member.end - 1) * row_bytes,
               (size_t)advance->shape.spare_bytes);
    }
}

recurd_status cpu_keep_leftovers(struct device_stream *stream, const struct advance *advance,
                                 struct error *error)
{
    if (!has_windows(advance) && !keeps_spare(advance) && !advance->checkpoint_tokens)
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
