/* The cases for the rest of a layer's state, and for drafts, which must leave all of it alone. */
#include "tests/kernels/cases.h"

/* A delta rule is stable only if its keys are normalised after the convolution. */
#define CONVOLVED(width, ...) CASE(__VA_ARGS__, .conv_width = (width), .options.qk_l2norm = true)

#define SLOTS (POOL | IN_PLACE)
#define AS_ENGINES (EVERY_EXTRA | 1U << OP_PACKED)

static const struct kernel_case convolution[] = {
    CONVOLVED(4, "ragged", ANY_TYPE, "1100+0+1+2+3+4+65", 1, 2, .flags = SLOTS,
              .recipe.gates = "un"),
    CONVOLVED(4, "small", F32 | BF16, "70+0+2", 1, 2, .dims = {60, 36}, .flags = SLOTS | BRIEF),
    CONVOLVED(3, "width_3", F32 | F16, "130+1+2", 2, 4, .dims = {64, 100},
              .flags = SLOTS | STRIDED),
    CONVOLVED(2, "width_2", F32 | BF16, "130+0+1", 1, 3, .dims = {3, 5},
              .flags = UNALIGNED | NARROW_GATES),
    CONVOLVED(4, "no_bias", BF16, "70+1", 1, 2, .recipe.without = 1U << OP_CONV_BIAS),
    CONVOLVED(4, "from_zero", F32 | BF16, "70+0+1", 1, 2, .flags = NO_INITIAL | POOL),
    CONVOLVED(4, "discarded", BF16, "70+1", 1, 2, .flags = NO_FINAL | CHUNK_STATES),
    CONVOLVED(4, "split", BF16, "2100+2", 1, 2, .dims = {64, 64}, .flags = SLOTS | CORRECTS,
              .recipe = LASTING("nu")),
    CONVOLVED(4, "padding", F32 | BF16, "70+70+1+0+1+9", 1, 2, .roles = ".-.-+.",
              .flags = SLOTS | SLOT_TABLE),
    CONVOLVED(4, "nan", BF16, "70+30+1+2", 1, 2, .roles = ".N..", .flags = SLOTS),
    CONVOLVED(4, "decode", ANY_TYPE, "6x1", 2, 4, .roles = "..-", .flags = SLOTS | SLOT_TABLE),
    CONVOLVED(4, "decode_few", BF16, "2x1", 1, 2, .flags = SLOTS | BRIEF | NARROW_GATES,
              .recipe.with = AS_ENGINES),
    CONVOLVED(4, "decode_one_group", BF16, "3x1", 1, 20, .dims = {128, 64}, .flags = SLOTS),
    CONVOLVED(4, "decode_256x256", F16, "2x1", 1, 2, .dims = {256, 256}, .flags = SLOTS),
    CONVOLVED(4, "decode_no_arrivals", F32 | BF16, "3x1", 2, 4, .flags = SLOTS | NO_ARRIVALS),
    CONVOLVED(4, "decode_replay", BF16, "1+1+0+1", 2, 4, .roles = "-...", .flags = SLOTS | REPLAY),
    CONVOLVED(4, "every_cut", F32 | BF16, "32x6", 1, 2, .dims = {16, 16},
              .flags = SLOTS | EVERY_CUT),
    CONVOLVED(4, "200_in_three", F32 | BF16, "200", 1, 2, .flags = SLOTS, .cuts = "100+16+84"),
    CONVOLVED(4, "deterministic", F32 | BF16, "1+2+700+16+17+64", 1, 2, .flags = SAME_BITS),
    CASE("3_steps", F32 | BF16, "70+1+2", 2, 4, .dims = {64, 36}, .ops = PRODUCT, .flags = SLOTS,
         .conv_width = 4, .options = {.qk_l2norm = true, .householders = 3}),
    CASE("as_engines", ANY_TYPE, "300+3x1", 2, 4, .flags = SLOTS | NARROW_GATES, .conv_width = 4,
         .options = EVERYTHING_FUSED, .recipe.with = AS_ENGINES),
};

static const struct kernel_case storage[] = {
    CASE("spare", ANY_TYPE, "1100+0+1+70+5", 1, 2, .roles = "....-", .flags = SLOTS | SPARE_BYTES),
    CASE("spare_decode", F32 | BF16, "4x1", 2, 4, .roles = "..-",
         .flags = SLOTS | SPARE_BYTES | NARROW_GATES | UNALIGNED),
    CASE("spare_not_sent", BF16, "70+1", 1, 2, .flags = SLOTS | SPARE_BYTES,
         .recipe.without = 1U << OP_SPARE),
    CASE("bf16", ANY_TYPE, "1100+0+1+65", 1, 2, .flags = SLOTS | NARROW_STATE,
         .recipe = LASTING("un")),
    CASE("bf16_decode", F32 | BF16, "5x1", 2, 4, .roles = ".N-", .flags = SLOTS | NARROW_STATE),
    CASE("bf16_3x5", F32 | BF16, "130+0+1", 1, 3, .dims = {3, 5}, .flags = NARROW_STATE),
    CASE("bf16_chunks", BF16, "130+1", 1, 2, .dims = {100, 60},
         .flags = NARROW_STATE | CHUNK_STATES),
    CASE("bf16_from_zero", F16, "70+0", 1, 2, .flags = NARROW_STATE | NO_INITIAL),
    CONVOLVED(4, "everything", BF16, "70+0+1", 1, 2, .dims = {64, 36},
              .flags = SLOTS | SPARE_BYTES | NARROW_STATE | BRIEF),
};

static const struct kernel_case drafts[] = {
    CASE("0_to_4", ANY_TYPE, "5x4", 2, 4, .flags = SLOTS, .kept = "0+1+2+3+4"),
    CASE("ragged", F32 | BF16, "16+16+0+1+9+3", 1, 2, .dims = {100, 60}, .roles = ".....-",
         .flags = SLOTS | SLOT_TABLE | WIDE, .kept = "16+11+2+7+8+2", .recipe.with = EVERY_EXTRA),
    CONVOLVED(4, "everything", F32 | BF16, "5x4", 1, 2, .dims = {64, 36},
              .flags = SLOTS | SPARE_BYTES | BRIEF, .kept = "0+1+2+3+4"),
    CONVOLVED(4, "one_token", BF16, "3x1", 2, 4, .flags = SLOTS | NARROW_STATE, .kept = "1+0+1"),
    CONVOLVED(4, "deterministic", F32 | BF16, "16+16+4+4", 1, 2, .flags = SAME_BITS,
              .kept = "16+13+1+0"),
};

FAMILY(convolution, "the_convolution_carries_over_any_cut");
FAMILY(storage, "spare_bytes_and_bf16_states_are_kept");
FAMILY(drafts, "a_commit_is_as_if_only_its_tokens_had_been_sent");
