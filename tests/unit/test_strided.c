/* Gathers and scatters on RECURD_TEST_DEVICE, against a loop over the elements. */
#include "kernels/strided.h"
#include "tests/support/testing.h"

#include <stdlib.h>

enum {
    BYTES = 1 << 17,
    TIMEOUT_MS = 60000
};

static struct error error;

#define assert_ok(call)                                                                            \
    do {                                                                                           \
        if ((call) != RECURD_OK)                                                                   \
            fail_msg("%s", error.message);                                                         \
    } while (0)

/* The first half of the memory is the strided side, and the second the dense one. */
struct rig {
    struct device *device;
    struct device_stream *stream;
    struct device_event *event;
    char *memory;
    char expected[2 * BYTES];
};

static int open_rig(void **state)
{
    static struct rig rig;
    const char *spec = getenv("RECURD_TEST_DEVICE");
    assert_ok(device_open(spec && *spec ? spec : "auto", &rig.device, &error));
    assert_ok(device_stream_create(rig.device, &rig.stream, &error));
    assert_ok(device_event_create(rig.device, &rig.event, &error));
    assert_ok(device_alloc(rig.device, DEVICE_MEMORY_PINNED, sizeof rig.expected,
                           (void **)&rig.memory, &error));
    *state = &rig;
    return 0;
}

static int close_rig(void **state)
{
    struct rig *rig = *state;
    device_stream_destroy(rig->stream);
    device_event_destroy(rig->event);
    device_free(rig->device, DEVICE_MEMORY_PINNED, rig->memory);
    device_close(rig->device);
    return 0;
}

static void expect_copy(struct rig *rig, const struct strided_copy *copy, bool gathers)
{
    const size_t bytes = strided_dense_element_bytes(copy);
    for (int64_t i = 0; i < strided_elements(copy); i++) {
        char *strided = rig->expected + (copy->strided - rig->memory);
        char *dense = rig->expected + (copy->dense - rig->memory) + (size_t)i * bytes;
        int64_t rest = i;
        for (int axis = STRIDED_RANK - 1; axis >= 0; rest /= copy->shape[axis--])
            strided += rest % copy->shape[axis] * copy->strides[axis];
        char *to = gathers ? dense : strided;
        const char *from = gathers ? strided : dense;
        float value = 0;
        if (copy->element_bytes) {
            memcpy(to, from, bytes);
        } else {
            dtype_to_f32(gathers ? copy->strided_type : copy->dense_type, from, &value, 1);
            dtype_from_f32(gathers ? copy->dense_type : copy->strided_type, &value, to, 1);
        }
    }
}

/* All the memory is compared, so a write outside a copy shows too. No type reads it as a NaN. */
static void check_both_ways(struct rig *rig, const struct strided_copy *copies, size_t count)
{
    for (int gathers = 0; gathers < 2; gathers++) {
        struct strided_batch batch = {.direction = gathers ? STRIDED_GATHER : STRIDED_SCATTER};
        for (uint32_t i = 0; i < sizeof rig->expected; i++)
            rig->memory[i] = rig->expected[i] = (char)(i * 2654435761U >> 24 & 0xbb);
        for (size_t i = 0; i < count; i++) {
            expect_copy(rig, &copies[i], gathers);
            assert_ok(strided_add(rig->stream, &batch, copies[i], &error));
        }
        assert_ok(strided_flush(rig->stream, &batch, &error));
        assert_ok(device_event_record(rig->event, rig->stream, &error));
        assert_ok(device_event_wait(rig->event, TIMEOUT_MS, &error));
        assert_memory_equal(rig->memory, rig->expected, sizeof rig->expected);
    }
}

static void bits_move_in_any_layout_and_alignment(void **state)
{
    struct rig *rig = *state;
    static const struct {
        int32_t shape[STRIDED_RANK];
        int64_t strides[STRIDED_RANK];
        int64_t first;
    } layouts[] = {
        {{3, 2, 4, 16}, {128, 64, 16, 1}, 0},  /* dense */
        {{5, 2, 3, 16}, {16, 400, 96, 1}, 16}, /* heads before tokens */
        {{5, 2, 3, 16}, {16, 400, 96, 1}, 3},  /* the same, less aligned */
        {{4, 6, 1, 1}, {9, 1, 77, 0}, 0},      /* padded rows */
        {{3, 7, 9, 1}, {63, 1, 7, 0}, 0},      /* transposed */
        {{2, 1, 5, 4}, {-40, 0, 8, -2}, 46},   /* backwards, with gaps */
        {{1, 1, 1, 1}, {0, 0, 0, 0}, 1},       {{0, 2, 2, 2}, {8, 4, 2, 1}, 0},
    };
    for (int32_t bytes = 1; bytes <= 16; bytes *= 2) {
        for (size_t i = 0; i < COUNT(layouts); i++) {
            struct strided_copy copy = {rig->memory + layouts[i].first * bytes,
                                        rig->memory + BYTES + i % 2 * (size_t)bytes,
                                        .element_bytes = bytes};
            for (int axis = 0; axis < STRIDED_RANK; axis++) {
                copy.shape[axis] = layouts[i].shape[axis];
                copy.strides[axis] = layouts[i].strides[axis] * bytes;
            }
            check_both_ways(rig, &copy, 1);
        }
    }
}

static void every_type_converts_to_every_other(void **state)
{
    struct rig *rig = *state;
    for (recurd_dtype strided = RECURD_F32; strided <= RECURD_BF16; strided++) {
        for (recurd_dtype dense = RECURD_F32; dense <= RECURD_BF16; dense++) {
            const int64_t bytes = (int64_t)dtype_bytes(strided);
            const struct strided_copy copy = {
                rig->memory,     rig->memory + BYTES,     {bytes, 3 * bytes},
                {2, 1100, 1, 1}, .strided_type = strided, .dense_type = dense};
            check_both_ways(rig, &copy, 1);
        }
    }
}

static void copies_of_unequal_sizes_fill_several_launches(void **state)
{
    struct rig *rig = *state;
    struct strided_copy copies[STRIDED_BATCH + 2];
    ptrdiff_t offset = 0;
    for (size_t i = 0; i < COUNT(copies); i++) {
        const int32_t length = i == STRIDED_BATCH ? 17001 : (int32_t)i + 1;
        copies[i] = (struct strided_copy){
            rig->memory + 2 * offset, rig->memory + BYTES + offset, {2}, {length, 1, 1, 1}, 1};
        offset += length;
    }
    check_both_ways(rig, copies, COUNT(copies));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bits_move_in_any_layout_and_alignment),
        cmocka_unit_test(every_type_converts_to_every_other),
        cmocka_unit_test(copies_of_unequal_sizes_fill_several_launches),
    };
    return cmocka_run_group_tests(tests, open_rig, close_rig);
}
