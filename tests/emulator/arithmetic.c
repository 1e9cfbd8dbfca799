/* Instructions in which each lane computes on its own: a formula of the sources a, b, c and d. */
#include "tests/emulator/block.h"
#include "tests/emulator/numbers.h"

#define SOURCE(Type, index)                                                                        \
    get_##Type(                                                                                    \
        (Type##_bits)(sizeof(Type) == 8 ? wide_lane(OPERAND(index), lane) : OPERAND(index)[lane]))

#define MIXED(opcode, Result, A, B, C, formula)                                                    \
    INSTRUCTION(opcode, FLOW_NEXT)                                                                 \
    {                                                                                              \
        row low, high;                                                                             \
        EACH_LANE (lane) {                                                                         \
            __attribute__((unused)) const A a = SOURCE(A, 1);                                      \
            __attribute__((unused)) const B b = SOURCE(B, 2);                                      \
            __attribute__((unused)) const C c = SOURCE(C, 3);                                      \
            __attribute__((unused)) const u32 d = SOURCE(u32, 4);                                  \
            const Result##_bits result = put_##Result((Result)(formula));                          \
            low[lane] = (uint32_t)result;                                                          \
            high[lane] = (uint32_t)((uint64_t)result >> 32);                                       \
        }                                                                                          \
        write_row(warp, in->operands[0], low);                                                     \
        if (sizeof(Result) == 8)                                                                   \
            write_row(warp, in->operands[0] + 1, high);                                            \
    }
#define UNIFORM(name, T, formula) MIXED(name "." #T, T, T, T, T, formula)

/* The same on both halves of a register; `bits` gives each half of the result. */
#define PAIRED(opcode, T, bits)                                                                    \
    INSTRUCTION(opcode, FLOW_NEXT)                                                                 \
    {                                                                                              \
        row result = {0};                                                                          \
        for (int shift = 0; shift < 32; shift += 16)                                               \
            EACH_LANE (lane) {                                                                     \
                __attribute__((unused)) const T a = get_##T(OPERAND(1)[lane] >> shift),            \
                                                b = get_##T(OPERAND(2)[lane] >> shift),            \
                                                c = get_##T(OPERAND(3)[lane] >> shift);            \
                result[lane] |= (uint32_t)(bits) << shift;                                         \
            }                                                                                      \
        write_row(warp, in->operands[0], result);                                                  \
    }
#define HALVES(name, T, formula)                                                                   \
    UNIFORM(name, T, formula) PAIRED(name "." #T "x2", T, put_##T((T)(formula)))

#define WIDTH(T) (8 * sizeof(T))
#define LEAST(a, b) ((a) < (b) ? (a) : (b))
#define MOST(a, b) ((a) > (b) ? (a) : (b))

__extension__ typedef __int128 s128;
__extension__ typedef unsigned __int128 u128;

static uint32_t permute(uint64_t bytes, uint32_t selectors)
{
    uint32_t result = 0;
    for (int i = 0; i < 4; i++, selectors >>= 4) {
        const uint32_t byte = bytes >> (selectors & 7) * 8 & 0xff;
        result |= (selectors & 8 ? (byte >> 7) * 0xff : byte) << i * 8;
    }
    return result;
}

static uint32_t look_up_bits(uint32_t a, uint32_t b, uint32_t c, uint32_t table)
{
    uint32_t result = 0;
    for (int i = 0; i < 8; i++)
        result |= (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c) & -(table >> i & 1);
    return result;
}

static uint64_t reverse_bits(uint64_t x, size_t width)
{
    uint64_t result = 0;
    for (size_t i = 0; i < width; i++)
        result = result << 1 | (x >> i & 1);
    return result;
}

static u128 field(uint32_t start, uint32_t length)
{
    return (((u128)1 << LEAST(length & 0xff, 64)) - 1) << LEAST(start & 0xff, 64);
}

static s128 extract(s128 x, uint32_t start, uint32_t length, bool is_signed)
{
    const s128 mask = (s128)field(0, length), bits = x >> LEAST(start & 0xff, 64) & mask;
    return is_signed && bits > mask / 2 ? bits | ~mask : bits;
}

static int top_bit(uint64_t x)
{
    return x ? 63 - __builtin_clzll(x) : -1;
}

/* A GPU's tanh is good to about 11 bits. */
static float coarse(float x)
{
    return isnan(x) ? x : get_f32((put_f32(x) + 0x800) & ~0xfffU);
}

/* clang-format off */
#define COPIES(T, Bits)                                                                            \
    MIXED("mov." #T, Bits, Bits, Bits, Bits, a)                                                    \
    MIXED("selp." #T, Bits, Bits, Bits, pred, c ? a : b)
#define LOGIC(T)                                                                                   \
    COPIES(T, T)                                                                                   \
    UNIFORM("and", T, a & b) UNIFORM("or", T, a | b) UNIFORM("xor", T, a ^ b) UNIFORM("not", T, ~a)
#define TEST(name, T, formula) MIXED("setp." name "." #T, pred, T, T, T, formula)
#define BITS(T)                                                                                    \
    LOGIC(T) TEST("eq", T, a == b) TEST("ne", T, a != b)                                           \
    MIXED("shl." #T, T, T, u32, T, b < WIDTH(T) ? (T##_bits)a << b : 0)                            \
    MIXED("shr." #T, T, T, u32, T, b < WIDTH(T) ? a >> b : 0)                                      \
    MIXED("popc." #T, u32, T, T, T, __builtin_popcountll(a))                                       \
    MIXED("clz." #T, u32, T, T, T, WIDTH(T) - 1 - top_bit(a))                                      \
    MIXED("bfi." #T, T, T, T, u32, (b & ~field(c, d)) | ((u128)a << LEAST(c, 64) & field(c, d)))   \
    UNIFORM("brev", T, reverse_bits(a, WIDTH(T)))
LOGIC(pred) BITS(b16) BITS(b32) BITS(b64) COPIES(f32, b32) COPIES(f64, b64)
UNIFORM("prmt", b32, permute((uint64_t)b << 32 | a, c))
UNIFORM("lop3", b32, look_up_bits(a, b, c, d))
UNIFORM("shf.l.wrap", b32, ((uint64_t)b << 32 | a) << (c & 31) >> 32)
UNIFORM("shf.r.wrap", b32, ((uint64_t)b << 32 | a) >> (c & 31))
UNIFORM("shf.l.clamp", b32, ((uint64_t)b << 32 | a) << LEAST(c, 32) >> 32)
UNIFORM("shf.r.clamp", b32, ((uint64_t)b << 32 | a) >> LEAST(c, 32))
UNIFORM("bfind", u32, top_bit(a))
UNIFORM("bfind.shiftamt", u32, a ? 31 - top_bit(a) : -1)
MIXED("bfind.u64", u32, u64, u64, u64, top_bit(a))
MIXED("bfind.shiftamt.u64", u32, u64, u64, u64, a ? 63 - top_bit(a) : -1)
MIXED("mov.b32.pack", b32, b16, b16, b16, (b32)b << 16 | a)
MIXED("mov.b64.pack", b64, b32, b32, b16,
      in->count == 3 ? (b64)b << 32 | a : (b64)d << 48 | (b64)c << 32 | b << 16 | (b16)a)

#define ORDER(X, T)                                                                                \
    X("eq", T, a == b) X("lt", T, a < b) X("le", T, a <= b) X("gt", T, a > b) X("ge", T, a >= b)
#define INTEGER(T, Twice, is_signed)                                                               \
    COPIES(T, T) ORDER(TEST, T) TEST("ne", T, a != b)                                              \
    UNIFORM("add", T, a + b) UNIFORM("sub", T, a - b)                                              \
    UNIFORM("min", T, LEAST(a, b)) UNIFORM("max", T, MOST(a, b))                                   \
    UNIFORM("mul.lo", T, a * b) UNIFORM("mad.lo", T, a * b + c)                                    \
    UNIFORM("mul.hi", T, (Twice)a * b >> WIDTH(T))                                                 \
    UNIFORM("mad.hi", T, ((Twice)a * b >> WIDTH(T)) + c)                                           \
    UNIFORM("div", T, b ? (Twice)a / b : (T)-1) UNIFORM("rem", T, b ? (Twice)a % b : (T)-1)        \
    MIXED("shr." #T, T, T, u32, T, b < WIDTH(T) ? a >> b : (is_signed) ? a >> (WIDTH(T) - 1) : 0)  \
    MIXED("bfe." #T, T, T, u32, u32, extract(a, b, c, is_signed))
#define WIDENING(T, Twice)                                                                         \
    MIXED("mul.wide." #T, Twice, T, T, T, (Twice)a * b)                                            \
    MIXED("mad.wide." #T, Twice, T, T, Twice, (Twice)a * b + c)
#define SIGNED(T, Twice) INTEGER(T, Twice, 1) UNIFORM("neg", T, -a) UNIFORM("abs", T, MOST(a, -a))
SIGNED(s16, s32) SIGNED(s32, s64) SIGNED(s64, s128)
INTEGER(u16, u32, 0) INTEGER(u32, u64, 0) INTEGER(u64, u128, 0)
WIDENING(s16, s32) WIDENING(u16, u32) WIDENING(s32, s64) WIDENING(u32, u64)

#define COMPARISONS(X, T)                                                                          \
    ORDER(X, T) X("ne", T, islessgreater(a, b)) X("equ", T, !islessgreater(a, b))                  \
    X("neu", T, a != b) X("ltu", T, !(a >= b)) X("leu", T, !(a > b)) X("gtu", T, !(a <= b))        \
    X("geu", T, !(a < b)) X("nan", T, isunordered(a, b)) X("num", T, !isunordered(a, b))
#define SET(name, T, formula)                                                                      \
    MIXED("set." name ".u32." #T, u32, T, T, T, -(formula))                                        \
    MIXED("set." name ".f32." #T, f32, T, T, T, formula)
#define SET_HALF(name, T, formula)                                                                 \
    UNIFORM("set." name "." #T, T, formula)                                                        \
    PAIRED("set." name ".u32." #T "x2", T, (formula) ? 0xffff : 0)                                 \
    PAIRED("set." name "." #T "x2." #T "x2", T, put_##T((T)(formula)))
#define REAL(X, T, fused)                                                                          \
    COMPARISONS(TEST, T)                                                                           \
    X("add", T, a + b) X("sub", T, a - b) X("mul", T, a * b) X("fma", T, fused(a, b, c))           \
    X("neg", T, -a) X("abs", T, signbit(a) ? -a : a)                                               \
    X("min", T, isnan(b) || a < b || (a == b && signbit(a)) ? a : b)                               \
    X("max", T, isnan(b) || a > b || (a == b && signbit(b)) ? a : b)                               \
    X("min.NaN", T, isnan(a) || a < b ? a : b) X("max.NaN", T, isnan(a) || a > b ? a : b)
#define FULL(T, Bits, f)                                                                           \
    REAL(UNIFORM, T, fma##f) UNIFORM("mad", T, fma##f(a, b, c))                                    \
    UNIFORM("div", T, a / b) UNIFORM("rcp", T, 1 / a)                                              \
    UNIFORM("sqrt", T, sqrt##f(a)) UNIFORM("rsqrt", T, 1 / sqrt##f(a))                             \
    UNIFORM("cvt.whole." #T, T, rint##f(a))                                                        \
    MIXED("copysign." #T, Bits, Bits, Bits, Bits, b ^ ((a ^ b) & ~((Bits)-1 >> 1)))                \
    MIXED("testp.finite." #T, pred, T, T, T, isfinite(a) != 0)                                     \
    MIXED("testp.infinite." #T, pred, T, T, T, isinf(a) != 0)
FULL(f32, b32, f) FULL(f64, b64, ) COMPARISONS(SET, f32)
REAL(HALVES, f16, fmaf) REAL(HALVES, bf16, fmaf) COMPARISONS(SET_HALF, f16)
UNIFORM("ex2", f32, exp2f(a)) UNIFORM("lg2", f32, log2f(a)) UNIFORM("tanh", f32, coarse(tanhf(a)))
UNIFORM("sin", f32, sinf(a)) UNIFORM("cos", f32, cosf(a))
HALVES("ex2", f16, exp2f(a)) HALVES("tanh", f16, tanhf(a))

#define CAST(To, From) MIXED("cvt." #To "." #From, To, From, From, From, a)
#define CASTS(To)                                                                                  \
    CAST(To, s8) CAST(To, s16) CAST(To, s32) CAST(To, s64)                                         \
    CAST(To, u8) CAST(To, u16) CAST(To, u32) CAST(To, u64)
#define ROUND(To, From, least, most)                                                               \
    MIXED("cvt.whole." #To "." #From, To, From, From, From,                                        \
          isnan(a) ? (To)(WIDTH(To) == 64 || WIDTH(From) == 64 ? 1ULL << (WIDTH(To) - 1) : 0)      \
          : rint(a) <= (f64)(least) ? (To)(least) : rint(a) >= (f64)(most) ? (To)(most) : (To)rint(a))
#define TO_INTEGER(To, least, most)                                                                \
    CASTS(To) ROUND(To, f16, least, most) ROUND(To, f32, least, most) ROUND(To, f64, least, most)
#define TO_REAL(To) CASTS(To) CAST(To, f16) CAST(To, bf16) CAST(To, f32) CAST(To, f64)
/* NOLINTBEGIN(bugprone-signed-char-misuse,cert-str34-c,misc-redundant-expression) */
TO_INTEGER(s8, INT8_MIN, INT8_MAX) TO_INTEGER(u8, 0, UINT8_MAX)
TO_INTEGER(s16, INT16_MIN, INT16_MAX) TO_INTEGER(u16, 0, UINT16_MAX)
TO_INTEGER(s32, INT32_MIN, INT32_MAX) TO_INTEGER(u32, 0, UINT32_MAX)
TO_INTEGER(s64, INT64_MIN, INT64_MAX) TO_INTEGER(u64, 0, UINT64_MAX)
TO_REAL(f16) TO_REAL(f32) TO_REAL(f64)
/* NOLINTEND(bugprone-signed-char-misuse,cert-str34-c,misc-redundant-expression) */

#define TO_BF16(x) ((in->mode & _MM_ROUND_MASK) == _MM_ROUND_TOWARD_ZERO ? put_f32(x) >> 16 : put_bf16(x))
MIXED("cvt.bf16.f32", b32, f32, f32, f32, TO_BF16(a))
MIXED("cvt.bf16x2.f32", b32, f32, f32, f32, TO_BF16(a) << 16 | TO_BF16(b))
MIXED("cvt.f16x2.f32", b32, f32, f32, f32, put_f16(a) << 16 | put_f16(b))
MIXED("cvt.rna.tf32.f32", b32, f32, f32, f32, (put_f32(a) + (isfinite(a) ? 0x1000 : 0)) & ~0x1fffU)

/* Only shared memory has addresses of its own. */
MIXED("cvta.u64", u64, u64, u64, u64, in->space == SPACE_SHARED ? a + SHARED_WINDOW : a)
MIXED("cvta.to.u64", u64, u64, u64, u64, in->space == SPACE_SHARED ? a - SHARED_WINDOW : a)
    /* clang-format on */

    static void unpack(struct warp *warp, const struct instruction *in, int width)
{
    const int parts = in->count - 1, part_width = width / parts;
    row whole[2], part;
    memcpy(whole, OPERAND(parts), width / 32 * sizeof(row));
    for (int i = 0; i < parts; i++) {
        EACH_LANE (lane)
            part[lane] = whole[i * part_width / 32][lane] >> i * part_width % 32;
        write_row(warp, in->operands[i], part);
    }
}

INSTRUCTION("mov.b32.unpack", FLOW_NEXT)
{
    unpack(warp, in, 32);
}

INSTRUCTION("mov.b64.unpack", FLOW_NEXT)
{
    unpack(warp, in, 64);
}
