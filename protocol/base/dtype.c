/*
 * Conversions are branch-free loops over bit patterns, which compilers vectorise; fp16 takes the
 * processor's own instructions where it has them. None depends on how a thread treats denormals.
 */
#include "protocol/base/dtype.h"

#include <stdint.h>
#include <string.h>
#include <strings.h>

#ifdef __x86_64__
#include <immintrin.h>
#endif

static const struct {
    const char *name;
    recurd_dtype dtype;
} names[] = {
    {"fp32", RECURD_F32},      {"f32", RECURD_F32},  {"float32", RECURD_F32},
    {"float", RECURD_F32},     {"fp16", RECURD_F16}, {"f16", RECURD_F16},
    {"float16", RECURD_F16},   {"half", RECURD_F16}, {"bf16", RECURD_BF16},
    {"bfloat16", RECURD_BF16},
};

const char *dtype_name(recurd_dtype dtype)
{
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        if (names[i].dtype == dtype)
            return names[i].name;
    return "unknown";
}

bool dtype_parse(const char *name, recurd_dtype *dtype)
{
    static const char torch_prefix[] = "torch.";
    if (strncasecmp(name, torch_prefix, sizeof torch_prefix - 1) == 0)
        name += sizeof torch_prefix - 1;
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        if (strcasecmp(name, names[i].name) == 0) {
            *dtype = names[i].dtype;
            return true;
        }
    }
    return false;
}

static inline uint32_t bits_of(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float float_of(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint16_t load16(const void *data, size_t index)
{
    uint16_t bits;
    memcpy(&bits, (const char *)data + index * sizeof bits, sizeof bits);
    return bits;
}

static inline uint32_t load32(const void *data, size_t index)
{
    uint32_t bits;
    memcpy(&bits, (const char *)data + index * sizeof bits, sizeof bits);
    return bits;
}

static inline void store16(void *data, size_t index, uint16_t bits)
{
    memcpy((char *)data + index * sizeof bits, &bits, sizeof bits);
}

static inline void store32(void *data, size_t index, uint32_t bits)
{
    memcpy((char *)data + index * sizeof bits, &bits, sizeof bits);
}

static inline uint32_t choose(bool condition, uint32_t yes, uint32_t no)
{
    const uint32_t mask = 0U - condition;
    return (yes & mask) | (no & ~mask);
}

static const uint32_t f32_infinity = 0x7f800000;
static const uint32_t f16_rebias = (127 - 15) << 23;

static inline uint32_t widen_f16(uint16_t half)
{
    const uint32_t magnitude = half & 0x7fffU;
    uint32_t bits = (magnitude << 13) + f16_rebias;
    bits = choose(magnitude >= 0x7c00, bits | f32_infinity, bits);
    bits = choose(magnitude < 0x0400, bits_of((float)(int32_t)magnitude * 0x1p-24F), bits);
    return bits | (half & 0x8000U) << 16;
}

static inline uint16_t narrow_f16(uint32_t bits)
{
    const uint32_t magnitude = bits & 0x7fffffff;
    uint32_t half = (magnitude - f16_rebias + 0xfff + (magnitude >> 13 & 1)) >> 13;
    /* Floats near one half are spaced like fp16's denormals, so this addition rounds for us. */
    const uint32_t denormal = bits_of(float_of(magnitude) + 0.5F) - bits_of(0.5F);
    half = choose(magnitude < bits_of(0x1p-14F), denormal, half);
    half = choose(magnitude >= bits_of(0x1p16F), 0x7c00, half);
    half = choose(magnitude > f32_infinity, 0x7e00, half);
    return (uint16_t)(half | (bits >> 16 & 0x8000));
}

static inline uint16_t narrow_bf16(uint32_t bits)
{
    const uint32_t rounded = bits + 0x7fff + (bits >> 16 & 1);
    const uint32_t quiet_nan = bits | 0x00400000;
    return (uint16_t)(choose((bits & 0x7fffffff) > f32_infinity, quiet_nan, rounded) >> 16);
}

static inline void widen_bf16s(const void *from, float *to, size_t first, size_t end)
{
    for (size_t i = first; i < end; i++)
        store32(to, i, (uint32_t)load16(from, i) << 16);
}

static inline void narrow_bf16s(const float *from, void *to, size_t first, size_t end)
{
    for (size_t i = first; i < end; i++)
        store16(to, i, narrow_bf16(load32(from, i)));
}

/* These convert a prefix of the elements with AVX2 or F16C, and return its length. */
#ifdef __x86_64__
__attribute__((target("f16c"))) static size_t f16c_widen(const void *from, float *to, size_t count)
{
    size_t i = 0;
    for (; i + 8 <= count; i += 8)
        _mm256_storeu_ps(to + i, _mm256_cvtph_ps(_mm_loadu_si128(
                                     (const __m128i_u *)((const char *)from + 2 * i))));
    return i;
}

__attribute__((target("f16c"))) static size_t f16c_narrow(const float *from, void *to, size_t count)
{
    size_t i = 0;
    for (; i + 8 <= count; i += 8)
        _mm_storeu_si128((__m128i_u *)((char *)to + 2 * i),
                         _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT));
    return i;
}

__attribute__((target("avx2"))) static size_t avx2_widen(const void *from, float *to, size_t count)
{
    widen_bf16s(from, to, 0, count);
    return count;
}

__attribute__((target("avx2"))) static size_t avx2_narrow(const float *from, void *to, size_t count)
{
    narrow_bf16s(from, to, 0, count);
    return count;
}

/* Every processor with AVX2 has F16C, which not every compiler can ask about. */
#define FAST_PREFIX(convert, ...) (__builtin_cpu_supports("avx2") ? convert(__VA_ARGS__) : 0)
#else
#define FAST_PREFIX(convert, ...) 0
#endif

void dtype_to_f32(recurd_dtype dtype, const void *from, float *to, size_t count)
{
    if (dtype == RECURD_BF16) {
        widen_bf16s(from, to, FAST_PREFIX(avx2_widen, from, to, count), count);
    } else if (dtype == RECURD_F16) {
        for (size_t i = FAST_PREFIX(f16c_widen, from, to, count); i < count; i++)
            store32(to, i, widen_f16(load16(from, i)));
    } else if (count > 0) {
        memmove(to, from, count * sizeof *to);
    }
}

void dtype_from_f32(recurd_dtype dtype, const float *from, void *to, size_t count)
{
    if (dtype == RECURD_BF16) {
        narrow_bf16s(from, to, FAST_PREFIX(avx2_narrow, from, to, count), count);
    } else if (dtype == RECURD_F16) {
        for (size_t i = FAST_PREFIX(f16c_narrow, from, to, count); i < count; i++)
            store16(to, i, narrow_f16(load32(from, i)));
    } else if (count > 0) {
        memmove(to, from, count * sizeof *from);
    }
}

/* Adding one to an exponent of all ones, and to no other, carries into the sign's place. */
static bool any_non_finite(recurd_dtype dtype, const void *data, size_t begin, size_t end)
{
    if (dtype == RECURD_F32) {
        uint32_t carries = 0;
        for (size_t i = begin; i < end; i++)
            carries |= (load32(data, i) & f32_infinity) + 0x00800000;
        return carries >> 31;
    }
    const uint16_t exponent = dtype == RECURD_F16 ? 0x7c00 : 0x7f80;
    const uint16_t one = dtype == RECURD_F16 ? 0x0400 : 0x0080;
    uint16_t carries = 0;
    for (size_t i = begin; i < end; i++)
        carries |= (uint16_t)((load16(data, i) & exponent) + one);
    return carries >> 15;
}

size_t dtype_find_non_finite(recurd_dtype dtype, const void *data, size_t count)
{
    const size_t block = 2048;
    for (size_t i = 0; i < count; i += block) {
        if (any_non_finite(dtype, data, i, count - i < block ? count : i + block)) {
            while (i < count && !any_non_finite(dtype, data, i, i + 1))
                i++;
            return i;
        }
    }
    return count;
}
