/* The cases for an engine's own pool: its types, windows, new slots, checkpoints and drafts. */
#include "tests/kernels/cases.h"

#define SLOTS (POOL | IN_PLACE)
#define PAGES (SLOTS | WINDOW_POOL)
#define BY_HEAD (ANY_OP & ~BY_CHANNEL)

/* Packed inputs, the convolution and every fused step, as an engine calls a layer. */
#define SERVED(...)                                                                                \
    CASE(__VA_ARGS__, .conv_width = 4, .options = EVERYTHING_FUSED,                                \
         .recipe.with = EVERY_EXTRA | 1U << OP_PACKED)

#define IN_BOTH_TYPES(name, types, lengths, key_heads, value_heads, flags_, ...)                   \
    CASE("bf16_" name, types, lengths, key_heads, value_heads, .flags = NARROW_STATE | (flags_),   \
         __VA_ARGS__),                                                                             \
        CASE("fp16_" name, types, lengths, key_heads, value_heads, .flags = HALF_STATE | (flags_), \
             __VA_ARGS__)

static const struct kernel_case narrow_states[] = {
    IN_BOTH_TYPES("ragged", F32 | BF16, "0+1+63+64+65+1000", 1, 2, SLOTS, .recipe.gates = "un"),
    IN_BOTH_TYPES("small", BF16, "70+0+1", 1, 2, SLOTS | BRIEF, .ops = RULE | KDA),
    IN_BOTH_TYPES("decode", ANY_TYPE, "5x1", 2, 4, SLOTS | NO_LENGTHS, .roles = ".N0"),
    IN_BOTH_TYPES("decode_96x72", F32 | BF16, "3x1", 1, 2, SLOTS | NO_LENGTHS | BRIEF,
                  .dims = {96, 72}, .ops = RULE | SIMPLE_GLA, .roles = ".0"),
    IN_BOTH_TYPES("decode_wide", BF16, "40x1", 8, 16, SLOTS | NO_LENGTHS,
                  .ops = RULE | KDA | MAMBA2),
    IN_BOTH_TYPES("split", BF16, "4001+3", 1, 2, SLOTS | CORRECTS | WARMS_UP,
                  .recipe = LASTING("nu")),
    IN_BOTH_TYPES("hard", HALVES, "1024", 1, 2, HARD | CAREFUL, .ops = DELTAS | RWKV7,
                  .recipe = {.gates = "n", .key_rank = 1, .beta = 0.99F}),
    IN_BOTH_TYPES("chunks", F16, "130+1+1030", 1, 2, CHUNK_STATES, .recipe.gates = "un"),
    IN_BOTH_TYPES("96x192", BF16, "1030+1", 1, 2, SLOTS, .dims = {96, 192}, .ops = BY_HEAD),
    IN_BOTH_TYPES("128x64", BF16, "1030+1", 1, 2, SLOTS, .dims = {128, 64}, .ops = BY_HEAD),
    IN_BOTH_TYPES("100x60", F32 | F16, "130+1", 1, 2, SLOTS, .dims = {100, 60}),
    IN_BOTH_TYPES("7x9", F32 | BF16, "130+0+1", 1, 3, 0, .dims = {7, 9}),
    IN_BOTH_TYPES("64x640", BF16, "70+1", 1, 1, SLOTS, .dims = {64, 640}),
    CASE("fp32_decode_wide", BF16, "40x1", 8, 16, .ops = RULE | KDA | MAMBA2,
         .flags = SLOTS | NO_LENGTHS, .roles = "......0"),
};

#define IN_BOTH_ORDERS(name, types, lengths, key_heads, value_heads, flags_, ...)                  \
    SERVED(name "_by_row", types, lengths, key_heads, value_heads, .flags = PAGES | (flags_),      \
           __VA_ARGS__),                                                                           \
        SERVED(name "_by_channel", types, lengths, key_heads, value_heads,                         \
               .flags = PAGES | CHANNELS_FIRST | (flags_), __VA_ARGS__)

static const struct kernel_case windows[] = {
    IN_BOTH_ORDERS("ragged", ANY_TYPE, "1100+0+1+2+3+65+5", 1, 2, 0, .roles = "......0"),
    IN_BOTH_ORDERS("small", BF16, "70+0+2", 1, 2, BRIEF, .dims = {60, 36}, .ops = RULE | MAMBA2),
    IN_BOTH_ORDERS("decode", ANY_TYPE, "6x1", 2, 4, NO_LENGTHS, .roles = "..0"),
    IN_BOTH_ORDERS("decode_few", BF16, "2x1", 1, 2, NO_LENGTHS | NARROW_STATE | BRIEF, .ops = RULE),
    IN_BOTH_ORDERS("decode_wide", BF16, "40x1", 8, 16, NO_LENGTHS, .ops = RULE | KDA),
    IN_BOTH_ORDERS("decode_one_group", BF16, "3x1", 1, 20, NO_LENGTHS, .dims = {128, 64},
                   .ops = MAMBA2),
    IN_BOTH_ORDERS("decode_64x640", BF16, "2x1", 1, 2, 0, .dims = {64, 640}, .ops = RULE | MAMBA2),
    IN_BOTH_ORDERS("3x5", F32 | F16, "70+1+2", 1, 3, 0, .dims = {3, 5}),
    IN_BOTH_ORDERS("replay", BF16, "1+1+0+1", 2, 4, REPLAY, .roles = "0...", .ops = RULE),
};

static const struct kernel_case fresh[] = {
    CASE("ragged", ANY_TYPE, "1100+1100+0+0+1+1+65+9", 1, 2, .roles = "f.f.f.f0", .flags = SLOTS),
    CASE("split", BF16, "4001+3", 1, 2, .roles = "f", .flags = SLOTS | CHUNK_STATES,
         .recipe = LASTING("nu")),
    CASE("decode", F32 | BF16, "6x1", 2, 4, .roles = "f.0", .flags = SLOTS | NO_LENGTHS),
    CASE("decode_wide", BF16, "40x1", 8, 16, .ops = RULE, .roles = "f..",
         .flags = SLOTS | NARROW_STATE),
    SERVED("convolved", F32 | BF16, "70+70+0+1+2", 1, 2, .roles = "f.fff", .flags = PAGES),
    SERVED("convolved_small", BF16, "70+0+2", 1, 2, .ops = RULE | KDA, .roles = "f",
           .flags = PAGES | HALF_STATE | BRIEF),
    SERVED("convolved_decode", BF16, "4x1", 2, 4, .roles = "f.",
           .flags = PAGES | CHANNELS_FIRST | NO_LENGTHS),
};

/* Counts that are 0, no multiple of 64, or not below the length must leave nothing. */
static const struct kernel_case checkpoints[] = {
    CASE("ragged", ANY_TYPE, "1100+65+128+200+200+1+130", 1, 2, .roles = ".f....0", .flags = SLOTS,
         .checkpoints = "576+64+128+100+0+64+64", .recipe.gates = "un"),
    CASE("split", BF16, "4001+2100", 1, 2, .flags = SLOTS | CORRECTS | WARMS_UP,
         .checkpoints = "3008+1024", .recipe = LASTING("nu")),
    CASE("with_chunks", F16, "200+70", 1, 2, .dims = {100, 60},
         .flags = SLOTS | CHUNK_STATES | HALF_STATE, .checkpoints = "192+64"),
    CASE("96x192", BF16, "1100", 1, 2, .dims = {96, 192}, .ops = BY_HEAD,
         .flags = SLOTS | NARROW_STATE, .checkpoints = "1088"),
    SERVED("convolved", F32 | BF16, "300+65+9", 1, 2, .roles = ".f.", .flags = PAGES,
           .checkpoints = "128+64+64"),
    SERVED("convolved_small", BF16, "130+1", 1, 2, .ops = RULE | KDA,
           .flags = PAGES | CHANNELS_FIRST | BRIEF, .checkpoints = "64+0"),
};

static const struct kernel_case speculation[] = {
    CASE("1_to_4", ANY_TYPE, "4x4", 2, 4, .flags = SLOTS, .accepted = "1+2+3+4"),
    CASE("ragged", F32 | BF16, "16+0+1+9+3+2", 1, 2, .dims = {100, 60}, .roles = "....0f",
         .flags = SLOTS | WIDE, .accepted = "16+2+7+1+1+3", .recipe.with = EVERY_EXTRA),
    CASE("one_token", BF16, "3x1", 2, 4, .flags = SLOTS | NARROW_STATE, .accepted = "1+3+2"),
    CASE("64x640", BF16, "2x3", 1, 1, .dims = {64, 640}, .flags = SLOTS | HALF_STATE,
         .accepted = "3+1"),
    SERVED("convolved", ANY_TYPE, "4+4+4+2+0+1+4+3", 2, 4, .roles = "......0f", .flags = PAGES,
           .accepted = "1+2+4+3+2+4+1+2"),
    SERVED("convolved_small", BF16, "3+2", 1, 2, .dims = {64, 40},
           .flags = PAGES | CHANNELS_FIRST | BRIEF, .accepted = "2+3"),
    SERVED("convolved_wide", BF16, "8x3", 16, 32, .ops = RULE, .flags = PAGES | NARROW_STATE,
           .accepted = "1+2+3+3+2+1+2+3"),
};

FAMILY(narrow_states, "states_of_16_bits_are_rounded_once");
FAMILY(windows, "windows_may_have_a_pool_of_their_own");
FAMILY(fresh, "a_slot_without_an_initial_state_is_not_read");
FAMILY(checkpoints, "a_prefill_leaves_the_chosen_state_and_window");
FAMILY(speculation, "a_draft_leaves_a_state_for_each_token");
