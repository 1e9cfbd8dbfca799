// The recurrent kernel's state. Four warps keep a band of it in registers, and a lane has four rows
// of every 32.
#pragma once

#include "kernels/cuda/context_parallel/jobs.cuh"
#include "kernels/cuda/primitives/tiles.cuh"
#include "kernels/cuda/recurrent/staged.cuh"

namespace recurd::recurrent
{

constexpr int THREADS = 4 * WARP;

// The WIDTH of the band is SLICE, or half of it. Both give the same bits.
template <int K, int WIDTH>
struct State {
    static constexpr int ROWS = K / 8, COLUMNS = WIDTH / 16, RUN = 4;

    Neighbours<float, COLUMNS> rows[ROWS];

    // The largest magnitude.
    DEVICE float size()
    {
        return largest_magnitude<COLUMNS * ROWS>(
            [&](int i) { return at(i / COLUMNS, i % COLUMNS); });
    }

    DEVICE void shrink(Decay decay)
    {
#pragma unroll
        for (int i = 0; i < COLUMNS * ROWS; i++)
            at(i / COLUMNS, i % COLUMNS) = decay(at(i / COLUMNS, i % COLUMNS));
    }

    // S += weight key u', where `u` is in this lane's first column.
    DEVICE void add(float weight, const float *key, const float &u)
    {
        const auto own = neighbours<COLUMNS>(u);
#pragma unroll
        for (int run = 0; run < ROWS; run += RUN) {
            const auto k = neighbours<RUN>(key[row(run)]);
#pragma unroll
            for (int i = 0; i < RUN * COLUMNS; i++)
                at(run + i / COLUMNS, i % COLUMNS) +=
                    k.of[i / COLUMNS] * (weight * own.of[i % COLUMNS]);
        }
    }

    // In the band.
    DEVICE static int first_column()
    {
        return (threadIdx.x / WARP * 4 + lane_index() % 4) * COLUMNS;
    }

    DEVICE static int row(int i)
    {
        return i / 4 * 32 + lane_index() / 4 * 4 + i % 4;
    }

    // Which of its columns this lane answers for.
    DEVICE static int own_column()
    {
        return lane_index() / 4 % COLUMNS;
    }

    DEVICE static bool writes_column()
    {
        return lane_index() < 4 * COLUMNS;
    }

    // While it has several columns, a lane gives away half of them in each round.
    DEVICE static float total(const float (&x)[COLUMNS])
    {
        const auto trade = [](int bit, float even, float odd) {
            const bool is_odd = lane_index() & bit;
            return (is_odd ? odd : even) + __shfl_xor_sync(ALL_LANES, is_odd ? even : odd, bit);
        };
        const float low = trade(4, x[0], x[1]);
        if constexpr (COLUMNS == 2)
            return lane_sum<8>(low);
        else
            return lane_sum<16>(trade(8, low, trade(4, x[2], x[3])));
    }

    DEVICE static float of_column(float x, int c)
    {
        return __shfl_sync(ALL_LANES, x, lane_index() % 4 + 4 * c);
    }

    DEVICE float &at(int i, int c)
    {
        return rows[i].of[c];
    }
};

// A band of the state in shared memory, through which it comes and goes in whole cache lines. While
// it is on its way there it takes no registers, and no other load waits for it.
template <int K, int WIDTH>
class StateTile
{
  public:
    using State = recurrent::State<K, WIDTH>;

    // The padding puts the rows that neighbouring lanes hold in different banks.
    static constexpr int ROW_BYTES = sizeof(float) * WIDTH + 16;

    static constexpr size_t bytes(int)
    {
        return K * ROW_BYTES;
    }

    DEVICE StateTile(const Launch &launch, Band band, void *memory)
        : launch(launch), band(band), base(shared_address(memory))
    {
    }

    // Sends for what the job starts from. The block must await its copies, and then itself.
    DEVICE void order(const Job &job)
    {
        with_state_type(launch, job.from, [&](const auto *from) {
            if (__builtin_expect(from && is_whole(), true))
                copy_in(from);
            else
                fill(from, job.kind == Job::TRANSITION ? TRANSITION_SCALE : 0);
        });
    }

    DEVICE void take(State &state) const
    {
        if (is_bf16)
            read<bf16>(state);
        else
            read<float>(state);
    }

    DEVICE void put(const State &state)
    {
        is_bf16 = false;
        __syncwarp();
#pragma unroll
        for (int i = 0; i < State::ROWS; i++)
            shared_at<Neighbours<float, COLUMNS>>(place(State::row(i), State::first_column())) =
                state.rows[i];
    }

    // What the block has put there, and then waited for.
    template <class Element>
    DEVICE void store(Element *state) const
    {
        if (__builtin_expect(is_whole(), true))
            return for_each_quad(state, [](uint32_t from, Element *to) {
                store_passing(to, shared_at<float4>(from));
            });
        for_each_element([&](const float &x, int row, int column, bool inside) {
            if (inside)
                state[row * band.columns + column] = Element(x);
        });
    }

    // Where this lane's first element of `state` is, if store_directly() can take it; or null.
    DEVICE float *own_part(void *state) const
    {
        const bool fits = state && is_whole() && !launch.is_bf16(state);
        return opaque(fits ? static_cast<float *>(state) +
                                 (State::row(0) * band.columns + band.first + State::first_column())
                           : nullptr);
    }

    // In parts of cache lines, which is sooner done but takes more of the bandwidth.
    DEVICE void store_directly(const State &state, float *own_part) const
    {
#pragma unroll
        for (int i = 0; i < State::ROWS; i++)
            *reinterpret_cast<Neighbours<float, State::COLUMNS> *>(
                in_global(own_part) + (State::row(i) - State::row(0)) * band.columns) =
                state.rows[i];
    }

  private:
    static constexpr int COLUMNS = State::COLUMNS;
    static constexpr int QUADS = WIDTH / 4; // in a row

    DEVICE uint32_t place(int row, int column) const
    {
        return base + row * ROW_BYTES + column * sizeof(float);
    }

    DEVICE bool is_whole() const
    {
        return launch.call.shape.key_dim == K && band.width == WIDTH && band.columns % 4 == 0;
    }

    // This thread's share of a whole band.
    template <class Element, class Visit>
    DEVICE void for_each_quad(Element *state, Visit visit) const
    {
        const uint32_t thread = opaque(threadIdx.x), row = thread / QUADS,
                       column = thread % QUADS * 4;
        const uint32_t stride = THREADS / QUADS * band.columns * sizeof(Element);
        state += row * band.columns + band.first + column;
#pragma unroll
        for (uint32_t i = 0; i < K * QUADS / THREADS; i++)
            visit(place(row, column) + i * THREADS / QUADS * ROW_BYTES,
                  in_global(in_slot(state, uint64_t(stride) * i)));
    }

    // Likewise of any band, with each element's place in the state.
    template <class Visit>
    DEVICE void for_each_element(Visit visit) const
    {
        const int column = opaque(threadIdx.x) % WIDTH;
#pragma unroll 4
        for (int row = threadIdx.x / WIDTH; row < K; row += THREADS / WIDTH)
            visit(shared_at<float>(place(row, column)), row, band.first + column,
                  row < launch.call.shape.key_dim && column < band.width);
    }

    template <class Element>
    DEVICE void copy_in(const Element *state)
    {
        is_bf16 = std::is_same_v<Element, bf16>;
        for_each_quad(state, [](uint32_t to, const Element *from) {
            copy_async<4 * sizeof(Element)>(to, from);
        });
    }

    // Without a state, it gets a multiple of the identity.
    template <class Element>
    DEVICE void fill(const Element *state, float diagonal) const
    {
        for_each_element([&](float &x, int row, int column, bool inside) {
            const Element *from = state + row * band.columns + column;
            if (!state || !inside)
                x = row == column ? diagonal : 0;
            else if constexpr (std::is_same_v<Element, float>)
                copy_async<sizeof(float)>(shared_address(&x), from);
            else
                x = float(*from);
        });
    }

    template <class Element>
    DEVICE void read(State &state) const
    {
        const int column = State::first_column();
#pragma unroll
        for (int i = 0; i < State::ROWS; i++) {
            const uint32_t at = place(State::row(i), column & ~3) + column % 4 * sizeof(Element);
            const auto own = shared_at<Neighbours<Element, COLUMNS>>(at);
#pragma unroll
            for (int c = 0; c < COLUMNS; c++)
                state.at(i, c) = float(own.of[c]);
        }
    }

    const Launch &launch;
    const Band band;
    const uint32_t base;
    bool is_bf16 = false; // each quad is then in the first half of its place
};

} // namespace recurd::recurrent
