#include "tests/kernels/pieces.h"

#include "protocol/dtype.h"

static void run_piece(struct trial *trial, struct advance_choice choice, int32_t sequence,
                      int64_t first, int32_t tokens)
{
    struct rig *rig = trial->rig;
    struct advance piece = trial->advance;
    for (int input = OP_Q; input <= OP_BETA; input++) {
        struct advance_tensor *tensor = &piece.inputs[input];
        tensor->data =
            (const char *)tensor->data + first * tensor->token_stride * dtype_bytes(tensor->dtype);
    }
    piece.output = (char *)piece.output +
                   first * synth_width(&piece.shape, OP_V) * dtype_bytes(trial->problem.dtype);
    piece.states.slots += sequence;
    piece.non_finite += sequence;
    piece.sequences = 1;
    piece.tokens = piece.shortest = piece.longest = tokens;

    const int32_t cu_seqlens[] = {0, tokens};
    struct advance_plan plan;
    rig_require(rig,
                device_copy(rig->stream, buffer_address(rig, &trial->buffers[BUFFER_CU_SEQLENS]),
                            cu_seqlens, sizeof cu_seqlens, &rig->error));
    rig_require(rig, advance_plan(rig->device, &piece, choice, &plan, &rig->error));
    rig_require(rig, advance_launch(rig->stream, &piece, &plan, NULL, &rig->error));
    rig_wait(rig);
}

void pieces_run(struct trial *trial, struct advance_choice choice, int32_t piece_tokens)
{
    for (int32_t i = 0; i < trial->advance.sequences; i++) {
        const int32_t end = trial->cu_seqlens[i + 1];
        for (int32_t next = trial->cu_seqlens[i]; next < end;) {
            const bool cut = end - next >= piece_tokens + ADVANCE_CHUNK_TOKENS;
            const int32_t tokens = cut ? piece_tokens : end - next;
            run_piece(trial, choice, i, next, tokens);
            next += tokens;
        }
    }
}
