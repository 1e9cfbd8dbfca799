#include "tests/kernels/cases.h"

const struct variant variants[VARIANT_COUNT] = {
    {"cpu", {.kernel = ADVANCE_KERNEL_CPU, .split = ADVANCE_SPLIT_AUTO}},
    {"recurrent", {.kernel = ADVANCE_KERNEL_RECURRENT, .split = ADVANCE_SPLIT_OFF}},
    {"recurrent+cp", {.kernel = ADVANCE_KERNEL_RECURRENT, .split = ADVANCE_SPLIT_ON}},
    {"portable", {.kernel = ADVANCE_KERNEL_PORTABLE, .split = ADVANCE_SPLIT_OFF}},
    {"portable+cp", {.kernel = ADVANCE_KERNEL_PORTABLE, .split = ADVANCE_SPLIT_ON}},
    {"hopper", {.kernel = ADVANCE_KERNEL_HOPPER, .split = ADVANCE_SPLIT_OFF}},
    {"hopper+cp", {.kernel = ADVANCE_KERNEL_HOPPER, .split = ADVANCE_SPLIT_ON}},
    {"auto", {.kernel = ADVANCE_KERNEL_AUTO, .split = ADVANCE_SPLIT_AUTO}},
};

#define SHORT_MIX "1+7+0+64+3+33+65+2+16+1+"
#define TIMES_5(text) text text text text text
#define HUNDREDS TIMES_5(TIMES_5(SHORT_MIX)) "5"

static const struct kernel_case lengths[] = {
    CASE("0", ANY_TYPE, "0", 1, 2, .flags = 0),
    CASE("0_from_zero", BF16, "0+0", 1, 2, .flags = NO_INITIAL),
    CASE("1", ANY_TYPE, "1", 2, 4, .flags = NOT_CAREFUL, .recipe.gates = "unso"),
    CASE("63", ANY_TYPE, "63", 2, 4, .flags = NOT_CAREFUL, .recipe.gates = "unso"),
    CASE("64", ANY_TYPE, "64", 2, 4, .flags = NOT_CAREFUL, .recipe.gates = "unso"),
    CASE("65", ANY_TYPE, "65", 2, 4, .flags = NOT_CAREFUL, .recipe.gates = "unso"),
    CASE("1000", ANY_TYPE, "1000", 2, 4, .flags = NOT_CAREFUL, .recipe.gates = "unso"),
    CASE("1000_from_zero", ANY_TYPE, "1000", 2, 4, .flags = NO_INITIAL, .recipe.gates = "unso"),
    CASE("32768", ANY_TYPE, "32768", 1, 2, .ops = RULE, .flags = WARMS_UP | NOT_CAREFUL,
         .recipe.gates = "us"),
    CASE("200_in_three", F32 | BF16, "200", 1, 2, .flags = POOL | IN_PLACE, .cuts = "100+16+84",
         .recipe.gates = "un"),
    CASE("200_one_by_one", F32 | BF16, "200", 1, 2, .dims = {32, 32}, .flags = POOL | IN_PLACE,
         .cuts = "200x1", .recipe.gates = "un"),
};

static const struct kernel_case batches[] = {
    CASE("ragged", ANY_TYPE, "15+85+0+200+900+1+64+800", 2, 4, .recipe.gates = "unso"),
    CASE("to_2000", F16, "15+85+200+900+800", 2, 2, .dims = {60, 60}, .options.scale = 0.1F),
    CASE("to_2048", BF16, "1+99+200+900+848", 2, 2, .dims = {64, 100}, .options.scale = 1),
    CASE("small", F32 | BF16, "70+0+1+300", 1, 2, .flags = BRIEF, .recipe.gates = "un"),
    CASE("empty_ends", BF16, "0+0+130+0+0", 1, 2, .flags = NO_INITIAL),
    CASE("decode", ANY_TYPE, "24x1", 2, 4, .flags = POOL | IN_PLACE, .recipe.gates = "unso"),
    CASE("decode_few", BF16, "3x1", 1, 2, .flags = POOL | SLOT_TABLE | IN_PLACE | BRIEF),
    CASE("drafts", HALVES, "4+4+2+3+16+8", 2, 4, .flags = POOL | IN_PLACE),
    CASE("decode_and_prefill", ANY_TYPE, "9x1+1500+6x1+70+2x1", 1, 2, .flags = POOL | IN_PLACE,
         .recipe.gates = "un"),
    CASE("hundreds", BF16, HUNDREDS, 1, 1, .flags = IN_PLACE),
    CASE("hundreds_narrow", F32 | F16, HUNDREDS, 1, 2, .dims = {32, 16}, .flags = POOL),
    CASE("several_waves", BF16, "200+64+333+1+129+70+256+90+500", 4, 16, .recipe.gates = "uuun"),
    CASE("long_and_short", BF16, "6000+3+1100", 2, 4, .flags = WARMS_UP | NOT_CAREFUL,
         .recipe.gates = "unuu"),
    CASE("spare_rows", F32 | BF16, "100+30", 1, 2, .flags = SPARE_ROWS),
};

#define SIZE(k, v, types, ...)                                                                     \
    CASE(#k "x" #v, types, "130+1+1030", 1, 2, .dims = {k, v}, .recipe.gates = "un", __VA_ARGS__)

static const struct kernel_case shapes[] = {
    SIZE(1, 1, F32 | BF16, .flags = 0),
    SIZE(3, 5, F32 | F16, .flags = POOL),
    SIZE(16, 16, BF16, .flags = 0),
    SIZE(32, 48, F16, .flags = 0),
    SIZE(60, 60, ANY_TYPE, .flags = 0),
    SIZE(64, 64, ANY_TYPE, .flags = 0),
    SIZE(100, 100, ANY_TYPE, .flags = 0),
    SIZE(64, 128, BF16, .flags = 0),
    SIZE(128, 64, BF16, .flags = 0),
    SIZE(192, 72, F16, .flags = 0),
    SIZE(256, 1, BF16, .flags = 0),
    SIZE(1, 256, F16, .flags = 0),
    SIZE(255, 129, F32 | BF16, .flags = 0),
    SIZE(256, 256, ANY_TYPE, .flags = 0),
    SIZE(96, 192, HALVES, .flags = POOL | IN_PLACE),
    SIZE(72, 136, BF16, .flags = POOL),
    CASE("128x384", F32 | BF16, "1030+1", 1, 1, .dims = {128, 384}, .flags = POOL | IN_PLACE),
    CASE("256x512", BF16, "130+1", 1, 1, .dims = {256, 512}, .flags = CHUNK_STATES),
    CASE("64x640", F32 | F16, "1030+1", 1, 2, .dims = {64, 640},
         .recipe = {.gates = "un", .with = EVERY_EXTRA}, .flags = WIDE),
    CASE("32x1024", F32 | BF16, "70+1", 1, 1, .dims = {32, 1024}, .flags = BRIEF),
    CASE("20x1001", BF16, "70+1", 1, 1, .dims = {20, 1001}),
    CASE("decode_256x1024", F32 | BF16, "3x1", 1, 2, .dims = {256, 1024}, .flags = POOL | IN_PLACE),
    CASE("60x100", F32 | F16, "3+200", 1, 2, .dims = {60, 100}, .flags = BRIEF,
         .recipe.gates = "un"),
    CASE("decode_100x60", F32 | BF16, "5x1", 2, 2, .dims = {100, 60}, .flags = POOL | IN_PLACE),
    CASE("decode_256x256", F16, "3x1", 1, 2, .dims = {256, 256}, .flags = IN_PLACE),
    CASE("decode_7x9", BF16, "4x1", 1, 3, .dims = {7, 9}),
    CASE("ratio_1", BF16, "1100+70", 3, 3, .recipe.gates = "uns"),
    CASE("ratio_2", F16, "1100+70", 3, 6, .recipe.gates = "uns"),
    CASE("ratio_3", F32 | BF16, "1100+70", 2, 6, .recipe.gates = "unso"),
    CASE("ratio_4", BF16, "1100+70", 2, 8, .recipe.gates = "uns"),
    CASE("ratio_3_decode", BF16, "3x1", 16, 48, .flags = IN_PLACE),
};

static const struct kernel_case layouts[] = {
    CASE("narrow_gates", HALVES, "1100+1+70", 1, 3, .flags = NARROW_GATES, .recipe.gates = "uns"),
    CASE("strided", ANY_TYPE, "1100+1+70", 2, 4, .flags = STRIDED, .recipe.gates = "un"),
    CASE("strided_decode", BF16, "4x1", 2, 4, .flags = STRIDED | NARROW_GATES),
    CASE("packed", ANY_TYPE, "300+1+70", 2, 4, .recipe.with = 1U << OP_PACKED),
    CASE("packed_decode", F32 | BF16, "4x1", 1, 3, .dims = {60, 100}, .flags = UNALIGNED,
         .recipe.with = 1U << OP_PACKED),
    CASE("unaligned", ANY_TYPE, "1100+1+70", 1, 2, .flags = UNALIGNED | NARROW_GATES,
         .recipe.gates = "un"),
    CASE("unaligned_decode", F32 | BF16, "4x1", 1, 2, .flags = UNALIGNED | BRIEF),
};

#define STATES(name, types, ...)                                                                   \
    CASE(name, types, "1100+0+1+65", 1, 2, .recipe = {.gates = "un", .beta_scale = 0.1F},          \
         __VA_ARGS__)

static const struct kernel_case states[] = {
    STATES("in_place", ANY_TYPE, .flags = IN_PLACE),
    STATES("from_zero", F32 | BF16, .flags = NO_INITIAL | POOL),
    STATES("discarded", F32 | BF16, .flags = NO_FINAL),
    STATES("none", BF16, .flags = NO_INITIAL | NO_FINAL),
    STATES("pool", F32 | BF16, .flags = POOL),
    STATES("slot_table", ANY_TYPE, .flags = POOL | SLOT_TABLE | IN_PLACE),
    CASE("padding", ANY_TYPE, "70+1100+1+0+1+1100+0+9", 1, 2, .roles = ".-.-+..+",
         .flags = POOL | SLOT_TABLE | IN_PLACE, .recipe.gates = "un"),
    CASE("padding_decode", F32 | BF16, "6x1", 1, 2, .roles = "-.+", .flags = POOL | IN_PLACE),
    CASE("padding_only", BF16, "100+1", 1, 2, .roles = "-+",
         .flags = POOL | SLOT_TABLE | IN_PLACE | BRIEF),
    CASE("far", BF16, "0+130+1", 64, 64, .roles = "-..", .flags = FAR_OFFSETS | POOL | IN_PLACE,
         .recipe.gates = "uuun"),
};

#define CONTAINED(name, types, roles_)                                                             \
    CASE(name, types, "70+1030+1+30+1+1100", 1, 2, .roles = (roles_), .flags = POOL | IN_PLACE,    \
         .recipe.gates = "un")

static const struct kernel_case non_finite[] = {
    CONTAINED("nan", ANY_TYPE, ".N.N.."),
    CONTAINED("one_nan", F32 | BF16, ".nn.n."),
    CASE("overflow", ANY_TYPE, "70+1030+1+30+1+1100", 1, 2, .ops = DELTAS, .roles = ".x....",
         .flags = POOL | IN_PLACE, .recipe.gates = "un"),
    CASE("decode", F32 | BF16, "5x1", 2, 4, .roles = ".N.n.", .flags = POOL | IN_PLACE),
    CASE("60x100", BF16, "70+30+70", 1, 2, .dims = {60, 100}, .roles = "N.n"),
};

static const struct kernel_case gates[] = {
    CASE("at_once", ANY_TYPE, "2100", 1, 2, .flags = WARMS_UP, .recipe.gates = "o"),
    CASE("divided_by_0.1", ANY_TYPE, "300+1", 1, 2, .recipe.gate_divisor = 0.1F),
    CASE("divided_by_1", ANY_TYPE, "300+1", 1, 2, .options.scale = 1, .recipe.gate_divisor = 1),
    CASE("divided_by_10", ANY_TYPE, "300+1", 1, 2, .options.scale = 0.1F,
         .recipe.gate_divisor = 10),
    CASE("divided_by_0.3", BF16, "70+3", 1, 2, .dims = {64, 64}, .ops = BY_CHANNEL, .flags = BRIEF,
         .recipe = {.gates = "um", .gate_divisor = 0.3F}),
    CASE("steep_small", BF16, "50", 1, 2, .ops = KDA | GLA, .flags = BRIEF, .recipe.gates = "mr"),
    CASE("steep_cuts", BF16, "1000", 1, 2, .dims = {64, 64}, .ops = RWKV6 | RWKV7,
         .flags = BRIEF | WARMS_UP, .recipe.gate_divisor = 0.62F),
    CASE("steep_64x64", BF16, "50+1100", 1, 4, .dims = {64, 64}, .ops = BY_CHANNEL,
         .recipe.gates = "morw"),
    /* A block's gates add up to about as much as one anchor can serve. */
    CASE("divided_by_0.18", BF16, "300+1", 1, 2, .ops = BY_CHANNEL, .recipe.gate_divisor = 0.18F),
    CASE("divided_by_0.001", F32 | BF16, "300+1", 1, 2, .recipe.gate_divisor = 1e-3F),
    CASE("divided_by_1e-30", F32 | BF16, "130+1", 1, 2, .recipe.gate_divisor = 1e-30F),
    CASE("bounded", ANY_TYPE, "1100+1", 2, 2, .dims = {64, 64}, .ops = BY_CHANNEL,
         .flags = NOT_CAREFUL, .recipe.gates = "b"),
    CASE("mixed_channels", ANY_TYPE, "2100+1", 1, 2, .ops = BY_CHANNEL, .flags = CORRECTS,
         .recipe = LASTING("m")),
    CASE("one_channel_lasts", HALVES, "4096", 1, 2, .dims = {100, 60}, .ops = BY_CHANNEL,
         .flags = CORRECTS, .recipe = LASTING("l")),
    CASE("resets", ANY_TYPE, "2100", 1, 2, .recipe.gates = "r"),
    CASE("slowly", ANY_TYPE, "4096", 1, 2, .recipe = {.gates = "s", .beta_scale = 0.1F}),
    CASE("never", ANY_TYPE, "4096", 1, 2, .flags = NOT_CAREFUL, .recipe.gates = "n"),
    CASE("positive", ANY_TYPE, "2100", 1, 2, .recipe.gates = "p"),
    CASE("waves", F32 | BF16, "4096", 1, 2, .ops = ANY_OP & ~MAMBA2, .recipe.gates = "w"),
    CASE("huge_h0", F32 | BF16, "2100", 1, 2, .recipe = {.gates = "un", .state_scale = 1e25F}),
};

static const struct kernel_case splits[] = {
    CASE("h0_lasts", ANY_TYPE, "32768", 1, 2, .ops = RULE, .flags = CORRECTS | HARD,
         .recipe = LASTING("n")),
    CASE("h0_lasts_64x64", F32 | BF16, "32768", 1, 1, .dims = {64, 64}, .flags = CORRECTS | HARD,
         .recipe = LASTING("n")),
    CASE("h0_lasts_128x64", BF16, "32768", 1, 1, .dims = {128, 64}, .ops = SIMPLE_GLA | MAMBA2,
         .flags = CORRECTS | HARD, .recipe = LASTING("n")),
    CASE("both_kinds", BF16, "28672+4096", 1, 2, .flags = CORRECTS | WARMS_UP | POOL | IN_PLACE,
         .recipe = LASTING("un")),
    CASE("never_from_zero", BF16, "32768", 1, 1, .ops = RULE, .flags = NO_INITIAL | NOT_CAREFUL,
         .recipe.gates = "n"),
    CASE("few_directions", HALVES, "32768", 1, 1, .ops = RULE, .flags = CORRECTS | HARD,
         .recipe = {.gates = "n", .key_rank = 32}),
    CASE("96x200", HALVES, "1500+700", 1, 2, .dims = {96, 200}, .ops = RULE,
         .flags = CORRECTS | IN_PLACE, .recipe = LASTING("nu")),
    CASE("odd_length", HALVES, "8191", 1, 3, .flags = CORRECTS | WARMS_UP,
         .recipe = LASTING("nus")),
    CASE("100x60", F32 | BF16, "4001", 1, 2, .dims = {100, 60}, .flags = CORRECTS | WARMS_UP,
         .recipe = LASTING("nu")),
    /* M has fewer columns than a thread block. */
    CASE("64x128", BF16, "1000", 1, 1, .dims = {64, 128}, .ops = RULE | KDA,
         .flags = BRIEF | CORRECTS, .recipe = LASTING("n")),
    CASE("small", BF16, "1100", 1, 2, .flags = BRIEF | IN_PLACE, .recipe = LASTING("nu")),
};

static const struct kernel_case launches[] = {
    CASE("repeat", BF16, "700+1+66", 1, 2, .flags = REPEAT, .recipe.gates = "un"),
    CASE("replay", F32 | BF16, "2100+1+0+300+1+64", 1, 2, .roles = "....-.",
         .flags = REPLAY | POOL | SLOT_TABLE | IN_PLACE | SPARE_ROWS, .recipe = LASTING("un")),
    CASE("replay_decode", BF16, "1+1+0+1+1", 2, 4, .roles = "-....",
         .flags = REPLAY | POOL | IN_PLACE),
};

static const struct kernel_case chunks[] = {
    CASE("ragged", ANY_TYPE, "0+1+63+64+65+0+128+7+1100+200", 2, 4, .flags = CHUNK_STATES,
         .recipe.gates = "unso"),
    CASE("from_zero", F32 | BF16, "130+1", 1, 2, .flags = CHUNK_STATES | NO_INITIAL | NO_FINAL),
    CASE("padding", ANY_TYPE, "70+1100+1+0+130+1100+9", 1, 2, .roles = ".-.-+.+",
         .flags = CHUNK_STATES | POOL | SLOT_TABLE | IN_PLACE, .recipe.gates = "un"),
    CASE("decode", BF16, "5x1", 1, 2, .roles = "..-", .flags = CHUNK_STATES | POOL | IN_PLACE),
    CASE("split", HALVES, "4001+3", 1, 2, .flags = CHUNK_STATES | CORRECTS | WARMS_UP,
         .recipe = LASTING("nu")),
    CASE("repaired", BF16, "2100", 1, 2, .flags = CHUNK_STATES,
         .recipe = {.gates = "un", .state_scale = 1e25F}),
    CASE("100x60", F32 | BF16, "130+1+1030", 1, 2, .dims = {100, 60}, .flags = CHUNK_STATES | BRIEF,
         .recipe.gates = "un"),
    CASE("255x129", F16, "200", 1, 1, .dims = {255, 129}, .flags = CHUNK_STATES),
    CASE("3x5", F32 | BF16, "200+70", 1, 3, .dims = {3, 5}, .flags = CHUNK_STATES),
};

static const struct kernel_case deterministic[] = {
    CASE("ragged", ANY_TYPE, "1+11+12+0+64+1100+127+128+200", 2, 4, .flags = SAME_BITS,
         .recipe.gates = "unso"),
    CASE("decode", F32 | BF16, "40x1", 4, 8, .flags = SAME_BITS),
    CASE("worth_a_split", BF16, "6000+1", 1, 2, .flags = SAME_BITS, .recipe.gates = "un"),
    CASE("fused", HALVES, "1+300+5", 2, 4, .flags = SAME_BITS | STRIDED | NARROW_GATES,
         .options = EVERYTHING_FUSED, .recipe.with = EVERY_EXTRA),
    CASE("careful", BF16, "300+1+70", 1, 2, .ops = DELTAS | RWKV7,
         .flags = SAME_BITS | HARD | CAREFUL,
         .recipe = {.gates = "n", .key_rank = 1, .beta = 0.99F}),
    CASE("100x60", ANY_TYPE, "3+700+1+65", 1, 2, .dims = {100, 60}, .flags = SAME_BITS,
         .recipe.gates = "un"),
};

static FAMILY(lengths, "any_length_matches_float64");
static FAMILY(batches, "packed_sequences_are_independent");
static FAMILY(shapes, "any_head_size_and_grouping_works");
static FAMILY(layouts, "strides_and_gate_types_are_followed");
static FAMILY(states, "only_the_named_slots_change");
static FAMILY(non_finite, "a_non_finite_state_is_flagged_and_contained");
static FAMILY(gates, "heads_may_forget_at_any_rate");
static FAMILY(splits, "segments_start_from_the_right_state");
static FAMILY(launches, "repeats_and_replays_give_the_same_bits");
static FAMILY(chunks, "the_state_before_each_chunk_is_left");
static FAMILY(deterministic, "deterministic_bits_depend_on_neither_batch_nor_cuts");

const struct case_family *const case_families[CASE_FAMILY_COUNT] = {
    &lengths_family,     &batches_family,       &shapes_family,      &layouts_family,
    &states_family,      &non_finite_family,    &options_family,     &forms_family,
    &gates_family,       &splits_family,        &hard_family,        &launches_family,
    &chunks_family,      &deterministic_family, &convolution_family, &storage_family,
    &drafts_family,      &narrow_states_family, &windows_family,     &fresh_family,
    &checkpoints_family, &speculation_family,
};
