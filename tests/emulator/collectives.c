/* Instructions in which threads work together. block.c has gathered the lanes that each awaits. */
#include "tests/emulator/block.h"
#include "tests/emulator/numbers.h"

/* `source` is the lane to read, given a lane's b, and the first and last lane of its segment. */
#define SHUFFLE(name, source, valid)                                                               \
    INSTRUCTION("shfl." name ".b32", FLOW_MEMBERS)                                                 \
    {                                                                                              \
        row values, found;                                                                         \
        EACH_LANE (lane) {                                                                         \
            const int b = (int)OPERAND(2)[lane] & 31, c = (int)OPERAND(3)[lane];                   \
            const int segment = c >> 8 & 31, first = lane & segment;                               \
            const int last = first | (c & 31 & ~segment), wanted = (source);                       \
            found[lane] = (valid);                                                                 \
            const int from = found[lane] ? wanted : lane;                                          \
            const uint32_t present = (warp->active & OPERAND(4)[lane]) >> from & 1;                \
            values[lane] = OPERAND(1)[from] | (present - 1);                                       \
        }                                                                                          \
        write_row(warp, in->operands[0], values);                                                  \
        write_row(warp, in->second, found);                                                        \
    }

/* Folds the values b of a lane's members into a. */
#define FOLD(opcode, T, start, formula)                                                            \
    INSTRUCTION(opcode, FLOW_MEMBERS)                                                              \
    {                                                                                              \
        row results = {0};                                                                         \
        EACH_LANE (lane) {                                                                         \
            T a = start;                                                                           \
            EACH_OF (other, OPERAND(2)[lane] & warp->active) {                                     \
                const T b = get_##T(OPERAND(1)[other]);                                            \
                a = (formula);                                                                     \
            }                                                                                      \
            results[lane] = a;                                                                     \
        }                                                                                          \
        write_row(warp, in->operands[0], results);                                                 \
    }

/* clang-format off */
SHUFFLE("up", lane - b, wanted >= last)
SHUFFLE("down", lane + b, wanted <= last)
SHUFFLE("bfly", lane ^ b, wanted <= last)
SHUFFLE("idx", first | (b & ~segment), wanted <= last)

FOLD("vote.all.pred", pred, 1, a & b)
FOLD("vote.any.pred", pred, 0, a | b)
FOLD("vote.uni.pred", pred, 1, a & (b == get_pred(OPERAND(1)[lane])))
FOLD("vote.ballot.b32", pred, 0, a | b << other)
FOLD("match.any.b32", b32, 0, a | (b32)(b == OPERAND(1)[lane]) << other)
FOLD("redux.add.s32", s32, 0, a + b)
FOLD("redux.add.u32", u32, 0, a + b)
FOLD("redux.min.s32", s32, INT32_MAX, a < b ? a : b)
FOLD("redux.min.u32", u32, UINT32_MAX, a < b ? a : b)
FOLD("redux.max.s32", s32, INT32_MIN, a > b ? a : b)
FOLD("redux.max.u32", u32, 0, a > b ? a : b)
FOLD("redux.and.b32", b32, UINT32_MAX, a & b)
FOLD("redux.or.b32", b32, 0, a | b)
FOLD("redux.xor.b32", b32, 0, a ^ b)
/* clang-format on */

static void broadcast(const struct warp *warp, int index, uint32_t value)
{
    EACH_OF (lane, warp->active)
        warp->rows[index][lane] = value;
}

INSTRUCTION("activemask.b32", FLOW_NEXT)
{
    broadcast(warp, in->operands[0], warp->active);
}

INSTRUCTION("elect", FLOW_MEMBERS)
{
    const uint32_t leader = __builtin_ctz(warp->active);
    broadcast(warp, in->operands[0], leader);
    EACH_OF (lane, warp->active)
        warp->rows[in->second][lane] = lane == leader;
}

static void require_whole(const struct warp *warp)
{
    if (warp->active != ALL_LANES)
        fault(warp, __builtin_ctz(warp->active), "only lanes %#010x are left for it", warp->active);
}

/* A row holds a matrix of 8 x 8 16-bit elements, in order. */
static void transpose(uint32_t *to, const uint32_t *matrix)
{
    uint16_t transposed[8][8];
    for (int i = 0; i < 8; i++)
        for (int j = 0; j < 8; j++)
            transposed[i][j] = ((const uint16_t *)matrix)[j * 8 + i];
    memcpy(to, transposed, sizeof transposed);
}

static void load_matrices(struct warp *warp, const struct instruction *in, bool transposed)
{
    char *places[LANES];
    require_whole(warp);
    warp->active = ALL_LANES >> (LANES - 8 * in->vector);
    memory_locate(warp, OPERAND(in->vector), in->offsets[0], in->space, 16, false, places);
    for (int i = 0; i < in->vector; i++) {
        for (int line = 0; line < 8; line++)
            memcpy(OPERAND(i) + 4 * line, places[8 * i + line], 16);
        if (transposed)
            transpose(OPERAND(i), OPERAND(i));
    }
}

static void store_matrices(struct warp *warp, const struct instruction *in, bool transposed)
{
    char *places[LANES];
    require_whole(warp);
    warp->clocks[warp->index]++; /* the block may be one that the warp has just loaded */
    warp->active = ALL_LANES >> (LANES - 8 * in->vector);
    memory_locate(warp, OPERAND(0), in->offsets[0], in->space, 16, true, places);
    for (int i = 0; i < in->vector; i++) {
        row matrix;
        memcpy(matrix, OPERAND(1 + i), sizeof matrix);
        if (transposed)
            transpose(matrix, matrix);
        for (int line = 0; line < 8; line++)
            memcpy(places[8 * i + line], matrix + 4 * line, 16);
    }
}

/* One row of an operand of mma as floats: 8 lines, each of 8 elements, or of 4 and then zeros. */
typedef __m256 widen(const uint32_t *line);

static inline __m256 widen_f16(const uint32_t *line)
{
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)line));
}

static inline __m256 widen_bf16(const uint32_t *line)
{
    return (__m256)_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)line)),
                                     16);
}

static inline __m256 widen_tf32(const uint32_t *line)
{
    return _mm256_zextps128_ps256(
        (__m128)_mm_and_si128(_mm_loadu_si128((const __m128i *)line), _mm_set1_epi32(~0x1fff)));
}

/* d = a b + c. Along the inner axis, each of `steps` has two rows of a and one of b. */
static inline __attribute__((always_inline)) void
multiply(struct warp *warp, const struct instruction *in, widen *widened, int steps)
{
    require_whole(warp);
    const int a = 4, b = a + 2 * steps, c = b + steps;
    __m256 sums[2][8] = {0};
    for (int step = 0; step < steps; step++) {
        __m256 columns[8], lines[8], left[8];
        for (int n = 0; n < 8; n++)
            columns[n] = widened(OPERAND(b + step) + 4 * n);
        for (int k = 0; k < 8; k++) /* the even columns first, as in an accumulator's rows */
            lines[k] = _mm256_setr_ps(columns[0][k], columns[2][k], columns[4][k], columns[6][k],
                                      columns[1][k], columns[3][k], columns[5][k], columns[7][k]);
        for (int half = 0; half < 2; half++) {
            for (int m = 0; m < 8; m++)
                left[m] = widened(OPERAND(a + 2 * step + half) + 4 * m);
            __asm__("" : "+m"(left)); /* a broadcast from memory is faster than a shuffle */
            for (int k = 0; k < 8; k++)
                for (int m = 0; m < 8; m++)
                    sums[half][m] =
                        _mm256_fmadd_ps(_mm256_set1_ps(left[m][k]), lines[k], sums[half][m]);
        }
    }
    row results[4];
    for (int i = 0; i < 4; i++) {
        float products[LANES];
        for (int m = 0; m < 8; m++)
            memcpy(products + 4 * m, (float *)&sums[i / 2][m] + i % 2 * 4, 16);
        EACH_LANE (lane)
            results[i][lane] = put_f32(products[lane] + get_f32(OPERAND(c + i)[lane]));
    }
    for (int i = 0; i < 4; i++)
        write_row(warp, in->operands[i], results[i]);
}

void barrier_check(struct block *block, struct barrier *barrier)
{
    if (barrier->expected
            ? (uint32_t)__builtin_popcount(barrier->arrived) * LANES < barrier->expected
            : block->alive & ~barrier->arrived)
        return;
    EACH_OF (i, barrier->waiting) {
        struct warp *warp = &block->warps[i];
        const uint32_t results[] = {[VOTE_COUNT] = barrier->votes,
                                    [VOTE_ANY] = barrier->votes > 0,
                                    [VOTE_ALL] = barrier->votes == barrier->voters};
        if (warp->vote != VOTE_NONE)
            broadcast(warp, warp->current->operands[0], results[warp->vote]);
        warp->at_barrier = false;
        races_merge(warp->clocks, barrier->clocks);
    }
    *barrier = (struct barrier){0};
}

/* The operands are a number and perhaps a count of threads; a vote adds one at each end. */
static void arrive(struct warp *warp, const struct instruction *in, bool waits, enum vote vote)
{
    const int first = vote != VOTE_NONE, lane = __builtin_ctz(warp->active);
    const uint32_t number = OPERAND(first)[lane], self = 1U << warp->index;
    const uint32_t expected = in->count > 1 + 2 * first ? OPERAND(first + 1)[lane] : 0;
    if (number >= BARRIERS || expected % LANES)
        fault(warp, lane, "there is no barrier %u for %u threads", number, expected);
    struct barrier *barrier = &warp->block->barriers[number];
    if (barrier->arrived & self)
        fault(warp, lane, "it arrives twice at barrier %u", number);
    if (barrier->arrived && barrier->expected != expected)
        fault(warp, lane, "barrier %u is in use with another count of threads", number);
    barrier->expected = expected;
    barrier->arrived |= self;
    barrier->waiting |= waits ? self : 0;
    barrier->voters += __builtin_popcount(warp->active);
    barrier->votes += __builtin_popcount(warp->active & true_lanes(OPERAND(in->count - 1)));
    warp->clocks[warp->index]++;
    races_merge(barrier->clocks, warp->clocks);
    warp->at_barrier = waits;
    warp->vote = vote;
    barrier_check(warp->block, barrier);
}

/* clang-format off */
INSTRUCTION("ldmatrix.m8n8.b16", FLOW_WARP) { load_matrices(warp, in, false); }
INSTRUCTION("ldmatrix.m8n8.trans.b16", FLOW_WARP) { load_matrices(warp, in, true); }
INSTRUCTION("stmatrix.m8n8.b16", FLOW_WARP) { store_matrices(warp, in, false); }
INSTRUCTION("stmatrix.m8n8.trans.b16", FLOW_WARP) { store_matrices(warp, in, true); }
INSTRUCTION("movmatrix.m8n8.trans.b16", FLOW_WARP)
{
    require_whole(warp);
    transpose(OPERAND(0), OPERAND(1));
}

#define MMA(shape, T, steps)                                                                       \
    INSTRUCTION("mma." shape ".row.col.f32." #T "." #T ".f32", FLOW_WARP)                          \
    { multiply(warp, in, widen_##T, steps); }
MMA("m16n8k16", f16, 2) MMA("m16n8k16", bf16, 2) MMA("m16n8k8", tf32, 2)
MMA("m16n8k8", f16, 1) MMA("m16n8k8", bf16, 1) MMA("m16n8k4", tf32, 1)

#define BARRIER(name, waits, vote)                                                                 \
    INSTRUCTION("bar" name, FLOW_WARP) { arrive(warp, in, waits, vote); }                          \
    INSTRUCTION("barrier" name, FLOW_WARP) { arrive(warp, in, waits, vote); }
BARRIER("", true, VOTE_NONE) BARRIER(".arrive", false, VOTE_NONE)
BARRIER(".red.popc.u32", true, VOTE_COUNT)
BARRIER(".red.or.pred", true, VOTE_ANY) BARRIER(".red.and.pred", true, VOTE_ALL)
INSTRUCTION("bar.warp", FLOW_MEMBERS) { warp->clocks[warp->index]++; }
/* clang-format on */
