/*
 * Hopper's products of 64 rows. Each warp of a group finds its own 16 rows, at once. For the race
 * check, a product reads shared memory both when it starts and when its warp waits for it.
 */
#include "tests/emulator/block.h"
#include "tests/emulator/numbers.h"

enum {
    DEPTH = 16,    /* of a product */
    OWN_ROWS = 16, /* of a warp */
    MAX_COLUMNS = 256,
    UNIT = 8 /* elements that are neighbours in any layout */
};

/* Rows of an operand in shared memory, each of DEPTH elements. */
struct operand {
    uint64_t descriptor;
    bool transposed; /* a unit holds parts of several rows */
    int first_row, rows;
    const struct instruction *instruction;
    uint32_t group;
};

static uint32_t field(uint64_t descriptor, int first_bit)
{
    return (uint32_t)(descriptor >> first_bit & 0x3fff) << 4;
}

/* The address of the unit that starts at element k of a row. */
static uint32_t unit_address(const struct operand *operand, int i, int k)
{
    const uint64_t bits = operand->descriptor;
    const uint32_t start = field(bits, 0), leading = field(bits, 16), stride = field(bits, 32);
    const uint32_t width = bits >> 62 ? 256 >> (bits >> 62) : 16;
    if (width == 16)
        return start + i / 8 * stride + k / 8 * leading + (operand->transposed ? k : i) % 8 * 16;
    return swizzled(start + (operand->transposed ? 2 * i / width * leading + 2 * i % width +
                                                       k / 8 * stride + k % 8 * width
                                                 : i / 8 * stride + i % 8 * width + 2 * k),
                    width);
}

/* Gives element k of row number i as elements[k][i], unless `elements` is null. */
static void read_operand(struct warp *warp, const struct operand *operand, bool is_half,
                         float (*elements)[MAX_COLUMNS])
{
    const bool across = operand->transposed;
    for (int i = 0; i < operand->rows; i += across ? UNIT : 1)
        for (int k = 0; k < DEPTH; k += across ? 1 : UNIT) {
            uint16_t unit[UNIT];
            const char *place = memory_shared(
                warp, 0, unit_address(operand, operand->first_row + i, k), sizeof unit);
            races_check(warp, 0, place, sizeof unit, false);
            memcpy(unit, place, sizeof unit);
            for (int j = 0; elements && j < UNIT; j++)
                elements[across ? k : k + j][across ? i + j : i] =
                    is_half ? get_f16(unit[j]) : get_bf16(unit[j]);
        }
}

static void start_reading(struct warp *warp, struct operand operand, bool is_half,
                          float (*elements)[MAX_COLUMNS])
{
    if (operand.descriptor >> 49 & 7)
        fault(warp, 0, "a descriptor with a base offset is not emulated");
    read_operand(warp, &operand, is_half, elements);
    operand.instruction = warp->current;
    operand.group = warp->product_groups;
    if (warp->block->lines)
        *APPEND(warp->operands, warp->operand_count) = operand;
}

static uint64_t uniform_descriptor(const struct warp *warp, const uint32_t *low)
{
    EACH_LANE (lane)
        if (wide_lane(low, lane) != wide_lane(low, 0))
            fault(warp, lane, "its descriptor differs from that of the warp's first lane");
    return wide_lane(low, 0);
}

/* After the sums come a, b, whether to add, the signs of a and b, and whether to transpose them. */
static void multiply(struct warp *warp, const struct instruction *in, bool is_half)
{
    const bool a_is_shared = in->wide;
    const int b = a_is_shared ? 1 : 4, columns = 2 * in->sum_count;
    if (warp->active != ALL_LANES)
        fault(warp, __builtin_ctz(warp->active), "only lanes %#010x are left for it", warp->active);
    float left[DEPTH][MAX_COLUMNS], right[DEPTH][MAX_COLUMNS], sums[OWN_ROWS][MAX_COLUMNS];
    if (a_is_shared)
        start_reading(warp,
                      (struct operand){.descriptor = uniform_descriptor(warp, OPERAND(0)),
                                       .transposed = *OPERAND(b + 4),
                                       .first_row = warp->index % 4 * OWN_ROWS,
                                       .rows = OWN_ROWS},
                      is_half, left);
    else
        for (int i = 0; i < OWN_ROWS * DEPTH; i++) {
            const uint16_t x = ((const uint16_t *)OPERAND(i / 64))[i % 64];
            left[i / 128 * 8 + i % 8][i / 8 % 16] = is_half ? get_f16(x) : get_bf16(x);
        }
    start_reading(warp,
                  (struct operand){.descriptor = uniform_descriptor(warp, OPERAND(b)),
                                   .transposed = *OPERAND(in->count - 1),
                                   .rows = columns},
                  is_half, right);

    for (int m = 0; m < OWN_ROWS; m++)
        for (int n = 0; n < columns; n += 8) {
            __m256 sum = _mm256_setzero_ps();
            for (int k = 0; k < DEPTH; k++)
                sum =
                    _mm256_fmadd_ps(_mm256_set1_ps(left[k][m]), _mm256_loadu_ps(&right[k][n]), sum);
            _mm256_storeu_ps(&sums[m][n], sum);
        }
    const bool adds = *OPERAND(b + 1) & 1;
    const float sign = (float)(int32_t)(*OPERAND(b + 2) * *OPERAND(b + 3));
    for (int i = 0; i < in->sum_count; i++) {
        uint32_t *to = warp->rows[in->sums[i]];
        EACH_LANE (lane)
            to[lane] =
                put_f32(sign * sums[lane / 4 + (i & 2) * 4][i / 4 * 8 + lane % 4 * 2 + i % 2] +
                        (adds ? get_f32(to[lane]) : 0));
    }
}

INSTRUCTION("wgmma.wait_group", FLOW_WARP)
{
    int kept = 0;
    for (int i = 0; i < warp->operand_count; i++) {
        const struct operand operand = warp->operands[i];
        if (warp->product_groups - operand.group > *OPERAND(0)) {
            warp->current = operand.instruction;
            read_operand(warp, &operand, false, NULL);
        } else {
            warp->operands[kept++] = operand;
        }
    }
    warp->operand_count = kept;
}

/* clang-format off */
INSTRUCTION("wgmma.mma_async.f32.f16.f16", FLOW_WARP) { multiply(warp, in, true); }
INSTRUCTION("wgmma.mma_async.f32.bf16.bf16", FLOW_WARP) { multiply(warp, in, false); }
INSTRUCTION("wgmma.commit_group", FLOW_WARP) { warp->product_groups++; }
INSTRUCTION("wgmma.fence", FLOW_WARP) {}

/* Every thread has all the registers that it names. */
INSTRUCTION("setmaxnreg.inc.u32", FLOW_WARP) {}
INSTRUCTION("setmaxnreg.dec.u32", FLOW_WARP) {}
/* clang-format on */
