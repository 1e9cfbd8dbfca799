// The blockwise kernel: every operator on mma.sync, in blocks of 16 rows.
//
// With the rows of a block stacked in Q, K, V and the delta keys in A; E the decay from the block's
// start to each row, and D from each row to its end; and <X, Y> the lower triangle of X Y', each
// term weighted by the decay between its two rows:
//
//   no delta    U = V                                  O = (E Q) S + <Q, K> U
//   delta       U = (I + <K, K>)^-1 (V - (E K) S)      S = e S + (D K)' U
//
//   rank two    U = (I - <A, B>)^-1 ((E A) S + <A, K> V)
//               O = (E Q) S + <Q, K> V + <Q, B> U      S = e S + (D K)' V + (D B)' U
//
// The triangles of delta keys are strict, and e is the decay across the whole block. Beta and the
// L2 norms are factors per row, applied in fp32. So is a gate per head, which leaves Q and K as
// they came; a gate per channel is multiplied into them.
//
// All that does not involve S is *prepared* ahead. Each preparing warp has a stage of shared memory
// to itself, and loads and prepares every n-th block there, while the *advancing* warps, which hold
// 16 columns of the state each, take the stages in turn. They leave O in V's place, from where the
// preparing warp stores it.
#pragma once

#include "kernels/cuda/block16/channel_pass.cuh"
#include "kernels/cuda/block16/entry.cuh"
#include "kernels/cuda/context_parallel/jobs.cuh"

namespace recurd::blockwise
{

constexpr int MAX_STAGES = 7; // each has two of the 16 barriers

struct FragmentPair {
    Fragment first, second;
};

// Calls use(i, load(i)) for each i below COUNT, with the loads two calls ahead.
template <int COUNT, class Load, class Use>
DEVICE void pipelined(Load load, Use use)
{
    constexpr int AHEAD = 2;
    decltype(load(0)) loaded[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT + AHEAD; i++) {
        if (i < COUNT)
            loaded[i] = load(i);
        if (i >= AHEAD)
            use(i - AHEAD, loaded[i - AHEAD]);
    }
}

// The most columns that a thread block takes. Rank two's narrow heads are square in practice, and
// the room that this saves gives a small card one more stage.
HOST_DEVICE constexpr int most_columns(int key_dim, Form form)
{
    return key_dim > 128 || (form == Form::RANK_TWO && key_dim <= SLICE) ? SLICE : WIDEST;
}

// With a gate per head: of a block, all but its rows.
struct HeadNotes {
    PreparedTriangles<1> triangles;
    PerRow erase, query, write; // the factors on (E A) S, on (E Q) S, and on U in the update
    float decay;                // e

    // For the preparing warp.
    PerRow gate_sum, key_norm, query_norm, key_scale, query_scale, weight;

    DEVICE float decay_of(int) const
    {
        return decay;
    }
};

template <int K, Form FORM>
struct Stage {
    static constexpr bool RANK_TWO = FORM == Form::RANK_TWO;

    // As loaded, and then as prepared.
    struct Tiles {
        Tile<K> q;
        Tile<K> k;
        Tile<gates_channels(FORM) ? K : 0, 4> g;
        Tile<RANK_TWO ? K : 0> a, b;
        Tile<most_columns(K, FORM)> v;
        Tile<FORM == Form::PER_HEAD ? most_columns(K, FORM) : 0> z;
    } tiles;

    std::conditional_t<gates_channels(FORM), ChannelNotes<K, RANK_TWO>, HeadNotes> notes;
    bool careful; // 16-bit operands would lose too much, so take the block carefully

    // Of E A, in a careful block. Without a delta key, a stage ends before this.
    Tile<gates_channels(FORM) ? K : 0> low_part;

    HOST_DEVICE static constexpr int bytes(bool has_delta)
    {
        return sizeof(Stage) - (RANK_TWO || has_delta ? 0 : sizeof low_part);
    }

    // With a gate per channel, of the 16 channels from number 16 index on: where a Part lies. The
    // gates' tile is twice as wide as the others, and takes two parts in alternate blocks.
    template <class Use>
    DEVICE auto find(Part part, int index, Use use) const
    {
        if constexpr (RANK_TWO) {
            if (part == Part::A || part == Part::EA)
                return use(tiles.a, index);
            if (part == Part::B || part == Part::DB)
                return use(tiles.b, index);
            if (part == Part::DK)
                return use(tiles.k, index);
        }
        return part == Part::Q || part == Part::EQ        ? use(tiles.q, index)
               : part == Part::DK || part == Part::DB_LOW ? use(tiles.g, 2 * index)
               : part == Part::DK_LOW                     ? use(tiles.g, 2 * index + 1)
               : part == Part::EA_LOW                     ? use(low_part, index)
                                                          : use(tiles.k, index);
    }

    DEVICE BlockAddress block(Part part, int index) const
    {
        return find(part, index, [](const auto &tile, int index) { return tile.block(index); });
    }

    DEVICE Fragment right_operand(Part part, int index) const
    {
        return find(part, index,
                    [](const auto &tile, int index) { return tile.right_operand(index); });
    }
};

// Where a job's rows of one tensor are, and the tile that holds a block of them.
struct alignas(16) Source {
    const char *first;          // in token 0
    uint32_t short_token_bytes; // the low half of token_bytes
    uint32_t step_bytes;
    int whole_bytes;  // `bytes`, if those fill the tile's rows in aligned pieces; otherwise 0
    int bytes;        // in a row; 0 fills the tile with zeros
    int padded_bytes; // 0 leaves the tile alone
    int tile_offset;  // in a stage
    int tile_row_bytes;
    int grain; // the largest copy that all of this is aligned to
    int64_t token_bytes;
};

enum {
    KEYS,
    QUERIES,
    VALUES,
    GATES,
    DELTA_KEYS,
    WRITERS,
    OUTPUT_GATES,
    SOURCE_COUNT
};

// What a thread block keeps ahead of its stages.
template <int K, Form FORM>
struct alignas(16) Header {
    CurrentJob current;
    bool has_job;
    Source sources[SOURCE_COUNT];
    Source outputs;
    alignas(16) float parameters[K > WIDEST ? K : WIDEST]; // a ChannelParameter, or Mamba2's D
    std::conditional_t<gates_channels(FORM), Spans<2>, bool> spans;

    DEVICE Stage<K, FORM> &stage(const Call &call, int index)
    {
        return *reinterpret_cast<Stage<K, FORM> *>(reinterpret_cast<char *>(this + 1) +
                                                   index * Stage<K, FORM>::bytes(call.delta));
    }
};

// Calls use(C{}, is_rare) for the launch's BlockCase. Most of the rare ways of taking a block are
// compiled only with outputs, which a launch may then ignore. In bf16, only a delta key makes a
// block rare.
template <class T, int K, Form FORM, class Use>
DEVICE void with_case(const Launch &launch, bool is_rare, Use use)
{
    const auto with_rule = [&](auto constant) {
        constexpr Rule RULE = decltype(constant)::value;
        if constexpr (FORM == Form::PER_HEAD && RULE == Rule::DELTA)
            if (is_rare && !launch.has_outputs())
                return use(BlockCase<T, K, RULE, false>{}, std::true_type{});
        if constexpr (IS_HALF<T> || RULE != Rule::ADDITIVE)
            if (__builtin_expect(is_rare, false))
                return use(BlockCase<T, K, RULE, true>{}, std::true_type{});
        if (launch.has_outputs())
            use(BlockCase<T, K, RULE, true>{}, std::false_type{});
        else
            use(BlockCase<T, K, RULE, false>{}, std::false_type{});
    };
    if constexpr (FORM == Form::RANK_TWO)
        with_rule(std::integral_constant<Rule, Rule::RANK_TWO>{});
    else if constexpr (FORM == Form::PER_CHANNEL && K > MOST_ERASED_CHANNELS)
        with_rule(std::integral_constant<Rule, Rule::ADDITIVE>{});
    else if (launch.call.delta)
        with_rule(std::integral_constant<Rule, Rule::DELTA>{});
    else
        with_rule(std::integral_constant<Rule, Rule::ADDITIVE>{});
}

// The powers of two by which an advancing warp has multiplied its state for the time of a block, to
// bring it into the range of fp16, and by which it multiplies the results.
struct Scale {
    static constexpr bool IS_ONE = false;

    float down, up;
    bool is_last_try; // so the block is taken even if an operand overflows
};

struct Unscaled {
    static constexpr bool IS_ONE = true, is_last_try = false;
    static constexpr float down = 1, up = 1;
};

// Whether a warp must give up a block, because an fp16 operand has overflowed: one that `range` has
// seen, or the state, which shows in `o`. A scaled state cannot, and its `o` may be of no use.
template <class T, class AnyScale>
DEVICE bool must_give_up(const RangeWatch<T> &range, const Floats &o, AnyScale scale)
{
    const float size = scale.IS_ONE ? largest_magnitude<8>([&](int i) { return o[i]; }) : 0;
    return IS_HALF<T> && __any_sync(ALL_LANES, range.overflowed() || !isfinite(size)) &&
           !scale.is_last_try;
}

// The warps of a thread block: first those that advance, then one for each stage.
struct Roles {
    int advancing;
    int stages;

    DEVICE explicit Roles(const Launch &launch)
        : advancing(launch.slice_columns / BLOCK), stages(blockDim.x / WARP - advancing)
    {
    }

    DEVICE NamedBarrier prepared(int stage) const
    {
        return {1 + stage, (advancing + 1) * WARP};
    }

    DEVICE NamedBarrier released(int stage) const
    {
        return {1 + MAX_STAGES + stage, (advancing + 1) * WARP};
    }
};

} // namespace recurd::blockwise
