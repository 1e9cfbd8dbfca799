// A step of one token with deferred writes, for small heads with a gate per channel, as RWKV has.
//
// A state of 64 x 64 arrives in less time than four warps need to rebuild it (channel_steps.cu). So
// here one warp takes a head, and builds the true state only for a fold. Otherwise, with D the
// decay since S_0 and each entry's k and b scaled by the decay since that entry,
//
//   S'x = S_0'(D x) + sum over j of (k_j.x) u_j + (b_j.x) w_j
//
// A lane has two neighbouring channels of every key, and two neighbouring columns.
#include "kernels/cuda/recurrent/channel_decode.cuh"
#include "kernels/cuda/recurrent/channel_entries.cuh"
#include "kernels/cuda/recurrent/step.cuh"

namespace recurd
{
namespace
{

using namespace recurrent;

constexpr int SIDE = 2 * WARP; // the most channels and columns

using Pair = Neighbours<float, 2>;

template <class Item>
DEVICE auto &own_pair(Item *vector)
{
    return reinterpret_cast<Neighbours<Item, 2> *>(vector)[lane_index()];
}

// Four channels of a lane's columns.
struct Patch {
    float of[4][2];
};

// A head's state in shared memory, as it lies in its slot and padded with zeros.
template <bool V_FIRST>
class HeadState
{
  public:
    // Starts the copies. A null state is zero.
    DEVICE void order(const op_shape &shape, const void *state)
    {
        for_each_unit(shape, [&](float4 &unit, int offset, bool inside) {
            const bool present = inside && state;
            copy_async<16>(shared_address(&unit), static_cast<const float *>(state) + offset,
                           present);
        });
    }

    DEVICE void store(const op_shape &shape, void *state)
    {
        for_each_unit(shape, [&](float4 &unit, int offset, bool inside) {
            if (inside)
                store_passing(in_global(static_cast<float *>(state)) + offset, unit);
        });
    }

    // These two are of the channels from `first` on.
    DEVICE Patch patch(int first)
    {
        Patch patch;
        for_each_element(first, [&](int i, int c, float &x) { patch.of[i][c] = x; });
        return patch;
    }

    DEVICE void set_patch(int first, const Patch &patch)
    {
        for_each_element(first, [&](int i, int c, float &x) { x = patch.of[i][c]; });
    }

  private:
    static constexpr int UNITS = SIDE / 4; // in a row

    // Where lanes read down the rows, a permutation spreads them over the banks.
    DEVICE float4 &unit(int row, int index)
    {
        return units[row][V_FIRST ? index ^ row / 2 % 8 : index];
    }

    template <class Visit>
    DEVICE void for_each_unit(const op_shape &shape, Visit visit)
    {
        const int rows = V_FIRST ? shape.value_dim : shape.key_dim;
        const int columns = V_FIRST ? shape.key_dim : shape.value_dim;
        const int first_row = lane_index() / UNITS, index = lane_index() % UNITS;
        const int rows_left = 4 * index < columns ? rows - first_row : 0;
#pragma unroll
        for (int row = 0; row < SIDE; row += 2)
            visit(unit(first_row + row, index), (first_row + row) * columns + 4 * index,
                  row < rows_left);
    }

    template <class Visit>
    DEVICE void for_each_element(int first, Visit visit)
    {
#pragma unroll
        for (int i = 0; i < 4; i++)
#pragma unroll
            for (int c = 0; c < 2; c++)
                visit(i, c,
                      V_FIRST ? (&unit(2 * lane_index() + c, first / 4).x)[i]
                              : own_pair(&unit(first + i, 0).x).of[c]);
    }

    float4 units[SIDE][UNITS];
};

// For Step: a column of which one lane has all.
struct WholeColumn {
    static constexpr int COLUMNS = 1, RUN = 4; // channels at a time

    DEVICE static float total(const float (&x)[1])
    {
        return x[0];
    }
};

template <Form FORM, bool V_FIRST>
class HeadStep
{
  public:
    struct Memory {
        HeadState<V_FIRST> state;
        Staged<SIDE, FORM> row;

        // D. It takes the half of v that is not in use, which makes room for one more block.
        DEVICE Decay *decays()
        {
            return reinterpret_cast<Decay *>(row.v + SIDE);
        }
    };

    DEVICE HeadStep(const Launch &launch, const OwnSequence &sequence, const Job &job,
                    Memory &memory)
        : launch(launch), call(launch.call), sequence(sequence), job(job),
          band(call.shape.value_dim, 0, SIDE),
          ring(launch, offset_beside(sequence.offset, sequence.slot, call.states.ring_slot_bytes)),
          memory(memory), row(memory.row)
    {
    }

    DEVICE void run()
    {
        const Cursor cursor = job.from ? ring.cursor(job.head, 0) : Cursor{};
        memory.state.order(call.shape, job.from);
        const Stager<SIDE, FORM> stager(launch, job, band, false);
        stager.stage_one(row, 0);
        count = cursor.count_with_accepted(launch, job.sequence);
        fetch_entries();
        stager.stage_one(row, 1);
        stager.stage_one(row, 2);
        __syncwarp();

        Step<WholeColumn> steps[2];
        read_entries(steps);
        await_copies();
        __syncwarp();
        read_state(steps);
        Pair u, w;
#pragma unroll
        for (int c = 0; c < 2; c++) {
            const OutputColumn outputs(launch, job, band, 2 * lane_index() + c, true);
            float output[] = {steps[c].solve(row, outputs.column, uses_delta<FORM>(call))};
            outputs.store(&row, 1, output);
            watch((u.of[c] = steps[c].u) + (w.of[c] = steps[c].w)); // all of the state reaches w
        }
        if (!ring.exists())
            return;

        const bool folds =
            !job.from || count >= channel_capacity<SIDE, FORM>(cursor, 1, sequence.slot, job.head);
        folds ? fold(u, w) : append(u, w);
        ring.set_cursors(job.head, band,
                         {folds ? 0 : count + 1, 0, 0, folds ? !!job.from : cursor.has_folded});
        report_end(launch, job, trouble);
    }

  private:
    static constexpr bool RANK_TWO = FORM == Form::RANK_TWO;

    // This lane's part.
    struct Entry {
        Neighbours<Decay, 2> decay;
        Pair k, b, u, w;
    };

    // From the newest to the oldest.
    template <class Visit>
    DEVICE void for_each_entry(Visit visit)
    {
#pragma unroll
        for (int age = 0; age < CHANNEL_ENTRIES; age++) {
            if (age >= count)
                return;
            visit(entries[age], age);
        }
    }

    DEVICE void fetch_entries()
    {
        const EntryLayout at = layout();
        for_each_entry([&](Entry &entry, int age) {
            float *from = ring.entry(job.head, 0, count - 1 - age);
            entry.decay = own_pair(reinterpret_cast<Decay *>(from));
            entry.k = own_pair(from + at.k());
            entry.u = own_pair(from + at.u());
            if (RANK_TWO) {
                entry.b = own_pair(from + at.b());
                entry.w = own_pair(from + at.w());
            }
        });
    }

    // The entries' share of the products. Scales their keys, and turns the row's x into D x.
    DEVICE void read_entries(Step<WholeColumn> (&steps)[2])
    {
        Pair &delta_key = own_pair(row.delta_key), &q = own_pair(row.q);
        const Pair x[] = {delta_key, q};
        DecaySince since[2];
        const auto add = [&](Pair &key, const Pair &values) {
            float overlaps[2] = {};
#pragma unroll
            for (int i = 0; i < 2; i++) {
                key.of[i] *= since[i].factor();
                overlaps[0] += key.of[i] * x[0].of[i];
                overlaps[1] += key.of[i] * x[1].of[i];
            }
            sum_together(overlaps[0], overlaps[1]);
#pragma unroll
            for (int c = 0; c < 2; c++) {
                steps[c].along_key[0] += overlaps[0] * values.of[c];
                steps[c].along_q[0] += overlaps[1] * values.of[c];
            }
        };
        for_each_entry([&](Entry &entry, int) {
            add(entry.k, entry.u);
            if (RANK_TWO)
                add(entry.b, entry.w);
            since[0].pass(entry.decay.of[0]);
            since[1].pass(entry.decay.of[1]);
        });
        const auto decayed = [&](const Pair &x) {
            return Pair{x.of[0] * since[0].factor(), x.of[1] * since[1].factor()};
        };
        delta_key = decayed(x[0]);
        q = decayed(x[1]);
        own_pair(memory.decays()) = {since[0].decay(), since[1].decay()};
    }

    DEVICE void read_state(Step<WholeColumn> (&steps)[2]) const
    {
#pragma unroll 8
        for (int first = 0; first < SIDE; first += WholeColumn::RUN) {
            const Patch s = memory.state.patch(first);
            const auto delta_key = neighbours<4>(row.delta_key[first]);
            const auto q = neighbours<4>(row.q[first]);
#pragma unroll
            for (int i = 0; i < 4; i++)
#pragma unroll
                for (int c = 0; c < 2; c++) {
                    steps[c].along_key[0] += s.of[i][c] * delta_key.of[i];
                    steps[c].along_q[0] += s.of[i][c] * q.of[i];
                }
        }
    }

    DEVICE void append(const Pair &u, const Pair &w)
    {
        const EntryLayout at = layout();
        float *to = ring.entry(job.head, 0, count);
        const auto copy = [&](int offset, const Pair &pair) {
            own_pair(to + offset) = pair;
            watch(pair.of[0]);
            watch(pair.of[1]);
        };
        copy(0, own_pair(&row.decay[0].change));
        copy(at.k(), own_pair(row.k));
        copy(at.u(), u);
        if (RANK_TWO) {
            copy(at.b(), own_pair(row.b));
            copy(at.w(), w);
        }
    }

    // Takes in the entries and the row, and stores the state. The step ends with its slowest fold,
    // so this takes enough channels at a time to hide the shuffles' latency.
    DEVICE void fold(const Pair &u, const Pair &w)
    {
        constexpr int PATCHES = 4;
#pragma unroll 1
        for (int first = 0; first < SIDE; first += 4 * PATCHES) {
            Patch s[PATCHES];
            const auto for_each = [&](auto update) {
#pragma unroll
                for (int i = 0; i < 4 * PATCHES; i++)
                    update(s[i / 4].of[i % 4], first + i / 4 * 4, i % 4);
            };
            const auto add = [&](const Pair &keys, const Pair &values) {
                for_each([&](float(&x)[2], int quad, int i) {
                    const float key = __shfl_sync(ALL_LANES, keys.of[i % 2], quad / 2 + i / 2);
                    x[0] += key * values.of[0];
                    x[1] += key * values.of[1];
                });
            };
#pragma unroll
            for (int i = 0; i < PATCHES; i++)
                s[i] = memory.state.patch(first + 4 * i);
            for_each([&](float(&x)[2], int quad, int i) {
                const Decay since = neighbours<4>(memory.decays()[quad]).of[i];
                x[0] = since(x[0]);
                x[1] = since(x[1]);
            });
            for_each_entry([&](const Entry &entry, int) {
                add(entry.k, entry.u);
                if (RANK_TWO)
                    add(entry.b, entry.w);
            });
            for_each([&](float(&x)[2], int quad, int i) {
                const Decay decay = neighbours<4>(row.decay[quad]).of[i];
                const float k = neighbours<4>(row.k[quad]).of[i];
                const float b = RANK_TWO ? neighbours<4>(row.b[quad]).of[i] : 0;
#pragma unroll
                for (int c = 0; c < 2; c++)
                    x[c] = decay(x[c], RANK_TWO ? k * u.of[c] + b * w.of[c] : k * u.of[c]);
            });
            watch(largest_magnitude<8 * PATCHES>(
                [&](int i) { return s[i / 8].of[i / 2 % 4][i % 2]; }));
#pragma unroll
            for (int i = 0; i < PATCHES; i++)
                memory.state.set_patch(first + 4 * i, s[i]);
        }
        __syncwarp();
        memory.state.store(call.shape, job.to);
    }

    DEVICE EntryLayout layout() const
    {
        __builtin_assume(call.shape.value_dim <= SIDE);
        return ring.layout();
    }

    DEVICE void watch(float x)
    {
        trouble = fmaf(x, 0, trouble);
    }

    const Launch &launch;
    const Call &call;
    const OwnSequence &sequence;
    const Job &job;
    const Band band;
    const ChannelRing<SIDE, FORM> ring;
    Memory &memory;
    Staged<SIDE, FORM> &row;
    Entry entries[CHANNEL_ENTRIES];
    int count;         // of those
    float trouble = 0; // NaN once something is not finite
};

// For the first wave of blocks, while the kernel before them still runs.
DEVICE void prefetch_state(const Launch &launch, int sequence, int head)
{
    const op_shape &shape = launch.call.shape;
    const void *state =
        head_state(launch, launch.call.states.initial, guess_offset(launch, sequence), head);
    if (state && threadIdx.x == 0)
        prefetch_bytes(state, shape.key_dim * shape.value_dim * sizeof(float));
}

// As many as shared memory has room for.
constexpr int RESIDENT_BLOCKS = 12;

template <Form FORM, bool V_FIRST>
__global__ void __launch_bounds__(WARP, RESIDENT_BLOCKS)
    decode_heads(const __grid_constant__ Launch launch, const __grid_constant__ Sharing sharing)
{
    __shared__ typename HeadStep<FORM, V_FIRST>::Memory memory;
    if (int(blockIdx.z) < sharing.lookahead)
        prefetch_state(launch, sharing.first_sequence + blockIdx.z, blockIdx.y);
    const OwnSequence sequence(launch, sharing);
    Job job = sequence.run<true>(launch, blockIdx.y);
    if (!launch.has_initial(sequence.index))
        job.from = nullptr;
    HeadStep<FORM, V_FIRST>(launch, sequence, job, memory).run();
    if (threadIdx.x == 0)
        count_tokens(launch, job, sequence.offset);
    if (launch.fuses_conv && job.head == 0 && job.kind != Job::BLANK)
        Conv(launch, job.sequence, sequence.offset).keep_spare(threadIdx.x, WARP);
}

// By rank two or not, and by [V, K] or not.
void (*const KERNELS[2][2])(Launch, Sharing) = {
    {decode_heads<Form::PER_CHANNEL, false>, decode_heads<Form::PER_CHANNEL, true>},
    {decode_heads<Form::RANK_TWO, false>, decode_heads<Form::RANK_TWO, true>}};

} // namespace

cudaError_t load_channel_decode()
{
    return load_kernels({KERNELS[0][0], KERNELS[0][1], KERNELS[1][0], KERNELS[1][1]});
}

bool can_decode_channels(const Call &call)
{
    const op_shape &shape = call.shape;
    return shape.key_dim <= SIDE && shape.value_dim <= SIDE && shape.state_type == RECURD_F32 &&
           shape.conv_width == 0 && call.shortest == 1 && call.longest == 1 && call.states.final &&
           !call.kept && call.speculation == ADVANCE_CERTAIN;
}

void run_channel_decode(Queue &queue, const Launch &launch)
{
    const Call &call = launch.call;
    Sharing sharing = Sharing::of(launch, 1);
    sharing.lookahead =
        divide_up(RESIDENT_BLOCKS * queue.gpu.base.info.processors, call.shape.value_heads);
    for_each_grid(dim3(1, call.shape.value_heads, call.sequences), sharing.first_sequence,
                  [&](dim3 grid) {
                      queue.launch(KERNELS[call.form == Form::RANK_TWO][call.states.v_first], grid,
                                   WARP, 0, launch, sharing);
                  });
}

} // namespace recurd
