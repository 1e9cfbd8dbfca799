/* PTX's types: get_T() reads one from the bits of a register, and put_T() gives those bits. */
#ifndef TESTS_EMULATOR_NUMBERS_H
#define TESTS_EMULATOR_NUMBERS_H

#include <immintrin.h>
#include <math.h>
#include <stdint.h>

/* The names of types end up in those of opcodes, so they are PTX's. */
#define NUMBER(name, Value, Bits, from_bits, to_bits)                                              \
    typedef Value name;                                                                            \
    typedef Bits name##_bits;                                                                      \
    static inline name get_##name(name##_bits x)                                                   \
    {                                                                                              \
        return (name)(from_bits);                                                                  \
    }                                                                                              \
    static inline name##_bits put_##name(name x)                                                   \
    {                                                                                              \
        return (name##_bits)(to_bits);                                                             \
    }
#define INTEGERS(width, Bits)                                                                      \
    NUMBER(b##width, uint##width##_t, Bits, x, x)                                                  \
    NUMBER(u##width, uint##width##_t, Bits, x, x)                                                  \
    NUMBER(s##width, int##width##_t, Bits, x, x)
#define PUN(From, To, x)                                                                           \
    ((union {                                                                                      \
         From from;                                                                                \
         To to;                                                                                    \
     }){x}                                                                                         \
         .to)

/* NOLINTBEGIN(bugprone-signed-char-misuse,cert-str34-c): s8 is a number */
INTEGERS(8, uint32_t)
/* NOLINTEND(bugprone-signed-char-misuse,cert-str34-c) */
INTEGERS(16, uint32_t)
INTEGERS(32, uint32_t)
INTEGERS(64, uint64_t)
NUMBER(pred, uint32_t, uint32_t, x & 1, x & 1)

/* A GPU has one NaN for the results of each narrow type. */
NUMBER(f64, double, uint64_t, PUN(uint64_t, double, x), PUN(double, uint64_t, x))
NUMBER(f32, float, uint32_t, PUN(uint32_t, float, x),
       isnan(x) ? 0x7fffffff : PUN(float, uint32_t, x))
NUMBER(f16, float, uint32_t, _cvtsh_ss((uint16_t)x),
       isnan(x) ? 0x7fff : _cvtss_sh(x, _MM_FROUND_CUR_DIRECTION))
NUMBER(bf16, float, uint32_t, get_f32(x << 16),
       isnan(x) ? 0x7fff : (put_f32(x) + 0x7fff + (put_f32(x) >> 16 & 1)) >> 16)

#endif
