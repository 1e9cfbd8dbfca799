// How the recurrent kernels share out their work: a thread block takes a band of one run's columns.
#pragma once

#include "kernels/cuda/conv/conv.cuh"
#include "kernels/cuda/recurrent/entry.cuh"
#include "kernels/cuda/recurrent/lane_state.cuh"

#include <algorithm>

namespace recurd::recurrent
{

constexpr int NARROW = SLICE / 2; // the fewest columns in a band

inline int64_t bands_in(const Call &call, int columns)
{
    return int64_t(call.sequences) * call.shape.value_heads *
           divide_up(call.shape.value_dim, columns);
}

// At a time. It is a power of two, so that batches of them end where chunks do.
inline int staged_rows(const Call &call)
{
    int rows = 1;
    while (call.speculation != ADVANCE_SLOT_PER_TOKEN &&
           rows < std::min<int64_t>(most_rows(call), most_staged_rows(call.shape.key_dim)))
        rows *= 2;
    return rows;
}

// Of a token, in a fused convolution. More would not fit a card with 99 KB for a block.
constexpr int most_convolved_steps(int key_dim)
{
    return key_dim <= 128 ? OP_MAX_HOUSEHOLDERS : 1;
}

// In sequences. Much further ahead than a tenth of L2, prefetching no longer pays.
inline int lookahead_for(const gpu_device &gpu, const op_shape &shape)
{
    const size_t elements = size_t(shape.value_heads) * shape.key_dim * shape.value_dim;
    return int(gpu.l2_bytes / 10 / (elements * sizeof(float)));
}

struct Sharing {
    int rows;         // that are staged at a time
    int state_offset; // in a BlockMemory
    int first_sequence;
    bool is_regular; // every sequence takes `longest` tokens
    int lookahead;   // a block prefetches for the sequence this far ahead; 0 for none

    static Sharing of(const Launch &launch, int rows)
    {
        const Call &call = launch.call;
        return {rows, 0, 0, call.shortest == call.longest && !call.kept && !launch.short_below};
    }
};

// A grid's z counts sequences, and has a limit. Calls launch(grid) on each part of `blocks`.
template <class Run>
void for_each_grid(dim3 blocks, int &first_sequence, Run launch)
{
    constexpr unsigned DEEPEST_GRID = 65535;
    for (unsigned done = 0; done < blocks.z; done += DEEPEST_GRID) {
        first_sequence = int(done);
        launch(dim3(blocks.x, blocks.y, std::min(blocks.z - done, DEEPEST_GRID)));
    }
}

// The sequence of a block, in a grid of bands, heads and sequences.
struct OwnSequence {
    int index;
    int first_token;
    int length;
    int taken; // of those tokens
    int slot;
    int64_t offset; // of the slot

    enum Need {
        TOKENS,
        SLOT,  // too, for which earlier kernels are awaited
        OFFSET // of that slot too
    };

    // A step is so short that every wait for memory shows. So this loads only what it must, all at
    // once, and awaits earlier kernels only if it may load anything.
    DEVICE OwnSequence(const Launch &launch, const Sharing &sharing, Need need = OFFSET)
        : index(sharing.first_sequence + blockIdx.z), first_token(index * launch.call.longest),
          length(launch.call.longest), taken(length), slot(index), offset(0)
    {
        if (!sharing.is_regular)
            look_up(launch);
        if (need == TOKENS)
            return;
        await_earlier_kernels();
        if (sharing.is_regular)
            slot = launch.slot(index);
        if (need == OFFSET)
            offset = length == 0 && launch.speculates() ? PADDING
                                                        : offset_of_slot(launch.call.states, slot);
    }

    DEVICE void look_up(const Launch &launch)
    {
        const Call &call = launch.call;
        await_earlier_kernels();
        if (launch.carried.present) {
            first_token = launch.first_token(index);
            length = launch.length(index);
            taken = launch.taken(index);
            slot = launch.slot(index);
            return;
        }
        const int lane = lane_index();
        const int32_t *bounds = call.cu_seqlens, *slots = call.states.slots, *kept = call.kept;
        const int32_t *from = lane < 2 ? bounds : lane == 2 ? slots : kept;
        const int at = lane == 2 ? index * call.states.slots_stride : index + (lane == 1);
        const int word = from        ? in_global(from)[at]
                         : lane < 2  ? at * call.longest
                         : lane == 2 ? index
                                     : INT32_MAX;
        first_token = __shfl_sync(ALL_LANES, word, 0);
        length = __shfl_sync(ALL_LANES, word, 1) - first_token;
        slot = __shfl_sync(ALL_LANES, word, 2);
        taken = max(0, min(__shfl_sync(ALL_LANES, word, 3), length));
    }

    // A head's job, without its tokens.
    template <bool PLAIN = false>
    DEVICE Job state(const Launch &launch, int head) const
    {
        Job job = state_of<PLAIN>(launch, index, head, offset);
        if (!PLAIN && __builtin_expect(launch.has_slot_per_token(), false) && offset != PADDING) {
            const auto after = [&](int token) {
                return head_state(launch, launch.call.states.final,
                                  token_slot_offset(launch, index, token), head);
            };
            job.from = job.from ? after(launch.accepted(index) - 1) : nullptr;
            job.to = after(length - 1);
        }
        return job;
    }

    // With at most `most` tokens.
    template <bool PLAIN = false>
    DEVICE Job run(const Launch &launch, int head, int most = INT32_MAX) const
    {
        Job job = with_tokens<PLAIN>(launch, state<PLAIN>(launch, head), first_token, length);
        job.tokens = min(taken, most);
        return job;
    }
};

// What a sequence's slot probably is, while earlier kernels still run and may yet change that.
DEVICE int guess_slot(const Launch &launch, int sequence)
{
    const int32_t *slots = launch.call.states.slots;
    return slots && !launch.carried.present
               ? __ldcg(slots + sequence * launch.call.states.slots_stride)
               : launch.slot(sequence);
}

DEVICE int64_t guess_offset(const Launch &launch, int sequence)
{
    return offset_of_slot(launch.call.states, guess_slot(launch, sequence));
}

// A block's dynamic shared memory.
template <int K, Form FORM>
struct BlockMemory {
    using Windows = Window[2][K]; // of q and k, after the last token

    Staged<K, FORM> *rows;
    Windows *windows; // for each step of a token, if the block may have to move them on
    void *state;

    DEVICE explicit BlockMemory(const Sharing &sharing)
    {
        extern __shared__ __align__(128) unsigned char memory[];
        rows = reinterpret_cast<Staged<K, FORM> *>(memory);
        windows = reinterpret_cast<Windows *>(rows + sharing.rows);
        state = memory + sharing.state_offset;
    }

    static constexpr int state_offset(int rows, int steps)
    {
        return divide_up<int>(rows * sizeof(Staged<K, FORM>) + steps * sizeof(Windows), 128) * 128;
    }
};

HOST_DEVICE bool moves_window(const Launch &launch)
{
    return launch.fuses_conv && launch.call.shape.conv_width > 0 &&
           launch.call.states.windows.final;
}

// With what sizes its BlockMemory.
struct Kernel {
    void (*function)(Launch, Sharing);
    int (*state_offset)(int rows, int steps);
    size_t (*state_bytes)(int rows);
    size_t most_bytes;
    int threads;

    template <int K, Form FORM, class Holder>
    static constexpr Kernel of(void (*function)(Launch, Sharing), int threads = THREADS)
    {
        const int rows = most_staged_rows(K),
                  steps = FORM == Form::PER_HEAD ? most_convolved_steps(K) : 1;
        return {function, BlockMemory<K, FORM>::state_offset, Holder::bytes,
                BlockMemory<K, FORM>::state_offset(rows, steps) + Holder::bytes(rows), threads};
    }

    // `extra_bytes` follow the state, here and below.
    cudaError_t load(size_t extra_bytes = 0) const
    {
        return load_kernels({function}, most_bytes + extra_bytes);
    }

    void run(Queue &queue, const Launch &launch, dim3 blocks, int rows,
             size_t extra_bytes = 0) const
    {
        const Call &call = launch.call;
        Sharing sharing = Sharing::of(launch, rows);
        if (sharing.is_regular && most_rows(call) <= rows)
            sharing.lookahead = lookahead_for(queue.gpu, call.shape);
        sharing.state_offset =
            state_offset(rows, moves_window(launch) ? call.options.householders : 0);
        for_each_grid(blocks, sharing.first_sequence, [&](dim3 grid) {
            queue.launch(function, grid, threads,
                         sharing.state_offset + state_bytes(rows) + extra_bytes, launch, sharing);
        });
    }

    // A block for each band of each run. Neighbouring blocks take neighbouring memory.
    void run(Queue &queue, const Launch &launch, int columns) const
    {
        const op_shape &shape = launch.call.shape;
        run(queue, launch,
            dim3(divide_up(shape.value_dim, columns), shape.value_heads, launch.call.sequences),
            staged_rows(launch.call));
    }
};

struct Variant {
    int key_dim;
    Kernel by_form[3];
};

template <int COUNT>
cudaError_t load_variants(const Variant (&variants)[COUNT])
{
    for (const Variant &variant : variants)
        for (const Kernel &kernel : variant.by_form)
            if (const cudaError_t result = kernel.load())
                return result;
    return cudaSuccess;
}

inline const Kernel &kernel_for(const Variant *variants, const Launch &launch)
{
    return variant_for(variants, launch).by_form[int(launch.call.form)];
}

} // namespace recurd::recurrent
