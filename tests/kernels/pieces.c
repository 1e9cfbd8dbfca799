#include "tests/kernels/pieces.h"

#include "protocol/base/dtype.h"

void pieces_launch(struct rig *rig, const struct advance *advance, struct advance_choice choice)
{
    struct advance_plan plan;
    rig_require(rig, advance_plan(rig->device, advance, choice, &plan, &rig->error));
    struct buffer workspace = buffer_create(rig, 0, plan.workspace_bytes);
    rig_require(rig, advance_launch(rig->stream, advance, &plan, buffer_address(rig, &workspace),
                                    &rig->error));
    buffer_destroy(rig, &workspace);
}

static void run_piece(struct trial *trial, struct advance_choice choice, int32_t sequence,
                      int64_t first, int32_t tokens)
{
    struct rig *rig = trial->rig;
    struct advance piece = trial->advance;
    for (enum op_input input = 0; input < OP_INPUT_COUNT; input++) {
        struct advance_tensor *tensor = &piece.inputs[input];
        const int64_t row = input == OP_BONUS ? sequence : first;
        if (tensor->data && input != OP_SKIP)
            tensor->data = (const char *)tensor->data +
                           row * tensor->token_stride * dtype_bytes(tensor->dtype);
    }
    piece.output = (char *)piece.output + first * problem_output_width(&trial->problem) *
                                              dtype_bytes(trial->problem.dtype);
    piece.states.slots += sequence;
    if (piece.non_finite)
        piece.non_finite += sequence;
    piece.sequences = 1;
    piece.tokens = piece.shortest = piece.longest = tokens;

    const int32_t cu_seqlens[] = {0, tokens};
    rig_require(rig,
                device_copy(rig->stream, buffer_address(rig, &trial->buffers[BUFFER_CU_SEQLENS]),
                            cu_seqlens, sizeof cu_seqlens, &rig->error));
    pieces_launch(rig, &piece, choice);
}

static int32_t piece_length(const struct problem *problem, int32_t sequence, int32_t done,
                            int32_t piece_tokens)
{
    const int32_t left = problem_taken(problem, sequence) - done;
    if (piece_tokens > 0)
        return left >= piece_tokens + ADVANCE_CHUNK_TOKENS ? piece_tokens : left;
    int32_t end = done + 1;
    if (problem_has(problem, EVERY_CUT)) {
        while (end < done + left && !(sequence >> (end - 1) & 1))
            end++;
        return end - done;
    }
    struct lengths cuts = problem_parse_lengths(problem->source->cuts);
    for (int32_t i = cuts.sequences; cuts.cu_seqlens[i] > done; i--)
        end = cuts.cu_seqlens[i];
    lengths_free(&cuts);
    return end - done;
}

void pieces_run(struct trial *trial, struct advance_choice choice, int32_t piece_tokens)
{
    for (int32_t i = 0; i < trial->advance.sequences; i++) {
        for (int32_t done = 0; done < problem_taken(&trial->problem, i);) {
            const int32_t tokens = piece_length(&trial->problem, i, done, piece_tokens);
            run_piece(trial, choice, i, trial->cu_seqlens[i] + done, tokens);
            done += tokens;
        }
    }
}
