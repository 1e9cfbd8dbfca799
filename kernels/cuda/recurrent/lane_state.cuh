// The recurrent kernel's state. Four warps keep a band of it in registers, and a lane has four rows
// of every 32.
#pragma once

#include "kernels/cuda/context_parallel/jobs.cuh"
#include "kernels/cuda/primitives/tiles.cuh"
#include "kernels/cuda/recurrent/staged.cuh"

namespace recurd::recurrent
{

constexpr int THREADS = 4 * WARP;

// What a warp does. The first two also number the barriers of the warps that do it.
enum Role {
    HOLDS_STATE = 1,
    STAGES_ROWS = 2,
    BOTH = HOLDS_STATE | STAGES_ROWS
};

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

    // By a decay for each channel.
    DEVICE void shrink(const Decay *decays)
    {
#pragma unroll
        for (int run = 0; run < ROWS; run += RUN) {
            const auto own = neighbours<RUN>(decays[row(run)]);
#pragma unroll
            for (int i = 0; i < RUN * COLUMNS; i++) {
                float &s = at(run + i / COLUMNS, i % COLUMNS);
                s = own.of[i / COLUMNS](s);
            }
        }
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

// Which states a kernel is compiled for. A step is so short that a branch on the layout would show.
enum class Layout {
    K_FIRST,
    V_FIRST,
    EITHER
};

// A band of the state in shared memory, through which it comes and goes in whole cache lines. While
// it is on its way there it takes no registers, and no other load waits for it.
//
// The tile is [K, WIDTH] in fp32, except between order() and the first put(). Until then its
// elements have the type of the source, and those of a [V, K] source lie in quads along K (see
// turned_place).
template <int K, int WIDTH, Layout LAYOUT = Layout::EITHER>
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
        const StateView from = launch.source(job);
        const bool is_plain = expect(job);
        if (__builtin_expect(!is_plain, false))
            fill(from, job.kind == Job::TRANSITION ? TRANSITION_SCALE : 0);
        else if (from.dtype == RECURD_F32)
            copy_in(static_cast<const float *>(from.data));
        else
            copy_in(static_cast<const uint16_t *>(from.data));
    }

    // In place of order(), if another object has ordered the same band. Returns whether the state
    // comes as it is, and not element by element.
    DEVICE bool expect(const Job &job)
    {
        const StateView from = launch.source(job);
        const bool is_plain = from.data && (is_v_first(from) ? has_whole_quads() : is_whole());
        dtype = is_plain ? from.dtype : RECURD_F32;
        is_turned = is_plain && is_v_first(from);
        return is_plain;
    }

    DEVICE void take(State &state) const
    {
        with_type(nullptr, dtype, [&](auto *type) {
            using Element = std::remove_pointer_t<decltype(type)>;
            LAYOUT != Layout::K_FIRST &&is_turned ? read_turned<Element>(state)
                                                  : read<Element>(state);
        });
    }

    // take(), after a put().
    DEVICE void reread(State &state) const
    {
        read<float>(state);
    }

    DEVICE void put(const State &state)
    {
        dtype = RECURD_F32;
        turn(false);
#pragma unroll
        for (int i = 0; i < State::ROWS; i++)
            shared_at<Neighbours<float, COLUMNS>>(place(State::row(i), State::first_column())) =
                state.rows[i];
    }

    // Stores what the block has put in the tile, and then waited for.
    DEVICE void store(const StateView &to)
    {
        if (is_v_first(to) && has_whole_quads()) {
            State state;
            reread(state);
            store_turned(state, to);
            return put(state);
        }
        if (__builtin_expect(!is_v_first(to) && is_whole(), true))
            return with_type(to.data, to.dtype, [&](auto *state) {
                for_each_quad(state, [](uint32_t from, auto *quad) {
                    store_passing(quad, shared_at<float4>(from));
                });
            });
        for_each_element(to, [&](const float &x, int, int, int index) {
            if (index >= 0)
                store_element(to.data, to.dtype, index, x);
        });
    }

    // Whether store_turned() can take the state there.
    DEVICE bool turns_to(const StateView &to) const
    {
        return to.data && is_v_first(to) && has_whole_quads();
    }

    // To a [V, K] state, through the tile, which stays turned.
    DEVICE void store_turned(State &state, const StateView &to)
    {
        turn(true);
#pragma unroll
        for (int i = 0; i < State::ROWS; i += 4)
#pragma unroll
            for (int c = 0; c < COLUMNS; c++)
                shared_at<float4>(own_turned_place<float>(i, c)) = {
                    state.at(i, c), state.at(i + 1, c), state.at(i + 2, c), state.at(i + 3, c)};
        __syncwarp();
        with_type(to.data, to.dtype, [&](auto *data) {
            for_each_turned_quad<float>(data, [](uint32_t from, auto *quad, bool inside) {
                if (inside)
                    store_passing(quad, shared_at<float4>(from));
            });
        });
    }

    // Where this lane's first element of `to` is, if store_directly() can take it; or null.
    DEVICE float *own_part(const StateView &to) const
    {
        const bool fits = to.data && !is_v_first(to) && is_whole() && to.dtype == RECURD_F32;
        return opaque(fits ? static_cast<float *>(to.data) +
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

    DEVICE static bool is_v_first(const StateView &state)
    {
        return LAYOUT == Layout::EITHER ? state.v_first : LAYOUT == Layout::V_FIRST;
    }

    DEVICE bool has_whole_quads() const
    {
        return launch.call.shape.key_dim % 4 == 0;
    }

    // Before the tile is written. A warp has other bytes of it once it is turned, or turned back.
    DEVICE void turn(bool turned)
    {
        if (LAYOUT != Layout::K_FIRST && turned != is_turned)
            NamedBarrier{HOLDS_STATE, THREADS}.sync();
        is_turned = turned;
        __syncwarp();
    }

    // A turned tile has a stretch for each warp, and in it 32 quads for each of a lane's columns c
    // and rows i. cp.async is fastest if they lie almost as the state's do. `group` is that of the
    // lanes with the same columns, and the XOR keeps those groups in different banks.
    template <class Element>
    DEVICE uint32_t turned_place(uint32_t group, uint32_t quad, int i, int c) const
    {
        const uint32_t unit = (i / 4 * COLUMNS + c) * WARP + group * 8 + (quad ^ group * 2);
        return base + threadIdx.x / WARP * K * WIDTH + unit * 4 * sizeof(Element);
    }

    template <class Element>
    DEVICE uint32_t own_turned_place(int i, int c) const
    {
        return turned_place<Element>(lane_index() % 4, lane_index() / 4, i, c);
    }

    // This thread's share of a whole [K, V] band.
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

    // Likewise of any band: visit(element, row, column, its index in the state or -1).
    template <class Visit>
    DEVICE void for_each_element(const StateView &state, Visit visit) const
    {
        const int key_dim = launch.call.shape.key_dim, column = opaque(threadIdx.x) % WIDTH;
        const int2 strides = state.strides({key_dim, band.columns});
#pragma unroll 4
        for (int row = threadIdx.x / WIDTH; row < K; row += THREADS / WIDTH)
            visit(shared_at<float>(place(row, column)), row, band.first + column,
                  row < key_dim && column < band.width
                      ? row * strides.x + (band.first + column) * strides.y
                      : -1);
    }

    template <class Element>
    DEVICE void copy_in(const Element *state) const
    {
        constexpr int BYTES = 4 * sizeof(Element);
        if (LAYOUT == Layout::K_FIRST || (LAYOUT == Layout::EITHER && !is_turned))
            return for_each_quad(
                state, [](uint32_t to, const Element *from) { copy_async<BYTES>(to, from); });
        for_each_turned_quad<Element>(state, [](uint32_t to, const Element *from, bool inside) {
            copy_async<BYTES>(to, from, inside);
        });
    }

    // This thread's share of a [V, K] band. Neighbouring lanes move neighbouring quads, each for
    // the lane that holds it. In the tile they have the type Staged.
    template <class Staged, class Element, class Visit>
    DEVICE void for_each_turned_quad(Element *state, Visit visit) const
    {
        const int lane = opaque(threadIdx.x) % WARP;
        const int first = (threadIdx.x / WARP * 4 + lane / 8) * COLUMNS;
        const int key_dim = launch.call.shape.key_dim;
#pragma unroll
        for (int c = 0; c < COLUMNS; c++) {
            Element *column =
                in_global(state) + ((band.first + first + c) * key_dim + lane % 8 * 4);
            const int left = first + c < band.width ? key_dim - lane % 8 * 4 : 0;
#pragma unroll
            for (int i = 0; i < State::ROWS; i += 4)
                visit(turned_place<Staged>(lane / 8, lane % 8, i, c), column + i * 8, i * 8 < left);
        }
    }

    // Without a state, the tile gets a multiple of the identity.
    DEVICE void fill(const StateView &from, float diagonal) const
    {
        for_each_element(from, [&](float &x, int row, int column, int index) {
            if (!from.data || index < 0)
                x = row == column ? diagonal : 0;
            else if (from.dtype == RECURD_F32)
                copy_async<sizeof x>(shared_address(&x),
                                     static_cast<const float *>(from.data) + index);
            else
                x = bits_to_float(static_cast<const uint16_t *>(from.data)[index], from.dtype);
        });
    }

    template <class Element>
    DEVICE void read_turned(State &state) const
    {
#pragma unroll
        for (int i = 0; i < State::ROWS; i += 4)
#pragma unroll
            for (int c = 0; c < COLUMNS; c++) {
                const float4 quad = load_quad(&shared_at<Element>(own_turned_place<Element>(i, c)));
#pragma unroll
                for (int r = 0; r < 4; r++)
                    state.at(i + r, c) = (&quad.x)[r];
            }
    }

    // A 16-bit quad is in the first half of its place.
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
    recurd_dtype dtype = RECURD_F32;
    bool is_turned = false;
};

} // namespace recurd::recurrent
