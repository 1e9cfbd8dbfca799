// Copies by TMA between shared memory and the rows of a view, or plain bytes.
#pragma once

#include "kernels/cuda/backward/entry.cuh"
#include "kernels/cuda/chunk64/sm90/copies.cuh"

namespace recurd::gradients::sm90
{

// One thread calls each of the copies. A load adds its bytes to those that its barrier expects.

DEVICE void load_bytes(void *to, const void *from, int bytes, AsyncBarrier &landed)
{
    landed.expect_bytes(bytes);
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1], %2, [%3];" ::"r"(shared_address(to)),
                 "l"(__cvta_generic_to_global(from)), "r"(bytes), "r"(landed.address())
                 : "memory");
}

DEVICE void store_bytes(void *to, const void *from, int bytes)
{
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(
                     __cvta_generic_to_global(to)),
                 "r"(shared_address(from)), "r"(bytes)
                 : "memory");
}

// Closes a group of this thread's stores.
DEVICE void commit_stores()
{
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Like await_stored_panels(), for all but the last group.
DEVICE void await_stores_but_last()
{
    asm volatile("cp.async.bulk.wait_group.read 1;" ::: "memory");
}

// A view of bf16, in boxes of 64 columns. Rows past a piece's end read as zeros and are not
// written, by the trick that TokenSpan explains. A token's rows take an axis too, so to stay within
// five, the head and the last token share one, which counts in units of 16 bytes:
//
//   column, step, row, place, back
//
// A view that only a token's last row has is loaded into that row, but stored from its first.
class RowMap
{
  public:
    static constexpr int64_t MOST_ELEMENTS = int64_t(1) << 33; // so that `place` cannot overflow

    RowMap(Queue &queue, const backward_call &call, view step_views::*member,
           int box_rows = CHUNK_ROWS)
    {
        const int steps = (call.step[0].*member).data ? call.steps : 1;
        const view &first = call.step[call.steps - steps].*member;
        if (call.tokens == 0)
            return;
        token_units = int(2 * first.token_stride / UNIT);
        head_units = 2 * first.width / UNIT;
        first_step = steps - call.steps;
        token_shift = call.steps / 2;
        box_tokens = box_rows / call.steps;

        const cuuint64_t token_bytes = 2 * first.token_stride,
                         step_bytes = steps == 1
                                          ? UNIT
                                          : static_cast<char *>((call.step[1].*member).data) -
                                                static_cast<char *>(first.data);
        const cuuint64_t sizes[] = {cuuint64_t(first.width), cuuint64_t(steps), DEPTH, 1u << 31,
                                    DEPTH + 1};
        const cuuint64_t strides[] = {step_bytes, token_bytes, UNIT,
                                      -token_bytes % TokenSpan::STRIDE_MODULUS};
        const cuuint32_t box[] = {Panel::SIDE, cuuint32_t(call.steps), cuuint32_t(box_tokens), 1,
                                  1},
                         ones[] = {1, 1, 1, 1, 1};
        if (queue.gpu.driver.encode_tensor_map(
                &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 5, first.data, sizes, strides, box, ones,
                CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS)
            queue.note(cudaErrorInvalidValue);
    }

#define RECURD_BOX(step)                                                                           \
    "l"(&map), "r"(column), "r"(step), "r"(DEPTH - tokens_of(rows)), "r"(place_of(rows, head)),    \
        "r"(DEPTH)

    DEVICE void load(Panel &to, piece rows, int head, int column, AsyncBarrier &landed) const
    {
        landed.expect_bytes(sizeof to);
        asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     " [%6], [%0, {%1, %2, %3, %4, %5}], [%7];" ::RECURD_BOX(first_step),
                     "r"(shared_address(&to)), "r"(landed.address())
                     : "memory");
    }

    // `from` is the box's first row in a panel.
    DEVICE void store(const uint4 *from, piece rows, int head, int column) const
    {
        asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group "
                     "[%0, {%1, %2, %3, %4, %5}], [%6];" ::RECURD_BOX(0),
                     "r"(shared_address(from))
                     : "memory");
    }

#undef RECURD_BOX

    // Where a lane puts its share of a block that is to be stored.
    DEVICE BlockAddress in_order_of_stores(BlockAddress block) const
    {
        return {__shfl_xor_sync(ALL_LANES, block.own, -first_step)};
    }

  private:
    static constexpr int UNIT = 16, DEPTH = TokenSpan::DEPTH;

    DEVICE int tokens_of(piece rows) const
    {
        return min(rows.count >> token_shift, box_tokens);
    }

    DEVICE int place_of(piece rows, int head) const
    {
        return ((rows.first >> token_shift) + tokens_of(rows)) * token_units + head * head_units;
    }

    CUtensorMap map;
    int token_units, head_units, first_step, token_shift, box_tokens;
};

struct Maps {
    RowMap q, k, v, d_output, e, d_e;
    RowMap d_q, d_k; // in boxes of a warp's 16 rows
};

} // namespace recurd::gradients::sm90
