#include "protocol/base/dtype.h"
#include "tests/support/testing.h"

#include <float.h>
#include <math.h>
#include <string.h>

static const struct format {
    recurd_dtype dtype;
    int fraction_bits;
    int bias;
    uint16_t infinity;
} formats[] = {{RECURD_F16, 10, 15, 0x7c00}, {RECURD_BF16, 7, 127, 0x7f80}};

enum {
    FORMAT_COUNT = COUNT(formats),
    RUN = 9 /* one vector of a hardware conversion, and one element left over */
};

/* From the definition. Infinity's pattern gives the next power of two, which is how it rounds. */
static double value_of(const struct format *format, unsigned magnitude)
{
    const int exponent = (int)(magnitude >> format->fraction_bits);
    const unsigned one = 1U << format->fraction_bits;
    const unsigned significand = (magnitude & (one - 1)) + (exponent ? one : 0);
    return ldexp(significand, (exponent ? exponent : 1) - format->bias - format->fraction_bits);
}

static float widen(recurd_dtype dtype, unsigned bits)
{
    uint16_t from[RUN];
    float to[RUN];
    for (int i = 0; i < RUN; i++)
        from[i] = (uint16_t)bits;
    dtype_to_f32(dtype, from, to, RUN);
    assert_true(to[0] == to[RUN - 1] || (isnan(to[0]) && isnan(to[RUN - 1])));
    return to[RUN - 1];
}

static uint16_t narrow(recurd_dtype dtype, float value)
{
    float from[RUN];
    uint16_t to[RUN];
    for (int i = 0; i < RUN; i++)
        from[i] = value;
    dtype_from_f32(dtype, from, to, RUN);
    assert_int_equal(to[0], to[RUN - 1]);
    return to[0];
}

static void every_pattern_widens_exactly(void **state)
{
    (void)state;
    for (const struct format *format = formats; format < formats + FORMAT_COUNT; format++) {
        for (unsigned bits = 0; bits < format->infinity; bits++) {
            assert_true(widen(format->dtype, bits) == value_of(format, bits));
            assert_true(widen(format->dtype, bits | 0x8000) == -value_of(format, bits));
        }
        assert_true(signbit(widen(format->dtype, 0x8000)));
        assert_true(widen(format->dtype, format->infinity) == INFINITY);
        for (unsigned bits = format->infinity + 1U; bits < 0x8000; bits++)
            assert_true(isnan(widen(format->dtype, bits)));
    }
}

static void every_boundary_rounds_to_nearest_even(void **state)
{
    (void)state;
    for (const struct format *format = formats; format < formats + FORMAT_COUNT; format++) {
        for (unsigned bits = 0; bits < format->infinity; bits++) {
            const float tie = (float)((value_of(format, bits) + value_of(format, bits + 1)) / 2);
            assert_int_equal(narrow(format->dtype, (float)value_of(format, bits)), bits);
            assert_int_equal(narrow(format->dtype, nextafterf(tie, 0)), bits);
            assert_int_equal(narrow(format->dtype, tie), bits + (bits & 1));
            assert_int_equal(narrow(format->dtype, -tie), (bits + (bits & 1)) | 0x8000);
            assert_int_equal(narrow(format->dtype, nextafterf(tie, INFINITY)), bits + 1);
        }
        assert_int_equal(narrow(format->dtype, FLT_MAX), format->infinity);
        assert_int_equal(narrow(format->dtype, INFINITY), format->infinity);
    }
}

static void a_nan_stays_a_nan_whatever_its_payload(void **state)
{
    (void)state;
    const uint32_t nans[] = {0x7f800001, 0x7fffffff, 0xffffffff};
    for (const struct format *format = formats; format < formats + FORMAT_COUNT; format++) {
        for (size_t i = 0; i < COUNT(nans); i++) {
            float value;
            uint16_t bits;
            memcpy(&value, &nans[i], sizeof value);
            dtype_from_f32(format->dtype, &value, &bits, 1);
            assert_true((bits & 0x7fff) > format->infinity);
        }
    }
}

static void the_first_non_finite_element_is_found_in_an_unaligned_buffer(void **state)
{
    (void)state;
    enum {
        LENGTH = 5003
    };
    static char bytes[1 + LENGTH * sizeof(float)];
    char *data = bytes + 1;
    const float large = -65000;
    const float faults[] = {NAN, INFINITY, -INFINITY, NAN, INFINITY};
    const size_t places[] = {LENGTH - 1, 2048, 2047, 9, 0};
    for (recurd_dtype dtype = RECURD_F32; dtype <= RECURD_BF16; dtype++) {
        for (size_t i = 0; i < LENGTH; i++)
            dtype_from_f32(dtype, &large, data + i * dtype_bytes(dtype), 1);
        assert_int_equal(dtype_find_non_finite(dtype, data, LENGTH), LENGTH);
        for (size_t i = 0; i < COUNT(places); i++) {
            dtype_from_f32(dtype, &faults[i], data + places[i] * dtype_bytes(dtype), 1);
            assert_int_equal(dtype_find_non_finite(dtype, data, LENGTH), places[i]);
        }
    }
}

static void names_are_read_as_people_write_them(void **state)
{
    (void)state;
    recurd_dtype dtype;
    for (recurd_dtype named = RECURD_F32; named <= RECURD_BF16; named++)
        assert_true(dtype_parse(dtype_name(named), &dtype) && dtype == named);
    assert_string_equal(dtype_name(RECURD_F16), "fp16");
    assert_true(dtype_parse("F32", &dtype) && dtype == RECURD_F32);
    assert_true(dtype_parse("Half", &dtype) && dtype == RECURD_F16);
    assert_true(dtype_parse("torch.bfloat16", &dtype) && dtype == RECURD_BF16);
    assert_false(dtype_parse("fp64", &dtype));
    assert_false(dtype_parse("", &dtype));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_pattern_widens_exactly),
        cmocka_unit_test(every_boundary_rounds_to_nearest_even),
        cmocka_unit_test(a_nan_stays_a_nan_whatever_its_payload),
        cmocka_unit_test(the_first_non_finite_element_is_found_in_an_unaligned_buffer),
        cmocka_unit_test(names_are_read_as_people_write_them),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
