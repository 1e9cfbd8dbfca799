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

/* A row is a name, types, lengths and head counts, and then whatever is not the default. */
#define CASE(name_, types_, lengths_, key_heads, value_heads, ...)                                 \
    {                                                                                              \
        .name = (name_), .types = (types_), .lengths = (lengths_),                                 \
        .heads = {(key_heads), (value_heads)}, __VA_ARGS__                                         \
    }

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
    CASE("32768", ANY_TYPE, "32768", 1, 2, .flags = WARMS_UP | NOT_CAREFUL, .recipe.gates = "us"),
};

static const struct kernel_case batches[] = {
    CASE("ragged", ANY_TYPE, "15+85+0+200+900+1+64+800", 2, 4, .recipe.gates = "unso"),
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
    CONTAINED("overflow", ANY_TYPE, ".x...."),
    CASE("decode", F32 | BF16, "5x1", 2, 4, .roles = ".N.n.", .flags = POOL | IN_PLACE),
    CASE("60x100", BF16, "70+30+70", 1, 2, .dims = {60, 100}, .roles = "N.n"),
};

#define EVERYTHING_FUSED                                                                           \
    {                                                                                              \
        .qk_l2norm = true, .gate_in_kernel = true, .beta_sigmoid = true                            \
    }

static const struct kernel_case options[] = {
    CASE("l2norm", ANY_TYPE, "1100+1+70", 1, 2, .options.qk_l2norm = true, .recipe.gates = "un"),
    CASE("l2norm_tiny_keys", F32 | BF16, "200", 1, 2, .options.qk_l2norm = true,
         .recipe.key_scale = 1e-4F),
    CASE("gate", F32 | BF16, "1100+1+70", 2, 4, .options.gate_in_kernel = true),
    CASE("gate_without_bias", F16, "200", 2, 4, .flags = NO_DT_BIAS,
         .options.gate_in_kernel = true),
    CASE("beta", F32 | BF16, "200+1", 1, 2, .options.beta_sigmoid = true),
    CASE("beta_to_2", ANY_TYPE, "1100+1", 1, 2, .recipe.gates = "un",
         .options = {.beta_sigmoid = true, .allow_neg_eigval = true}),
    CASE("beta_not_rounded", BF16, "4x1", 1, 2, .flags = NARROW_GATES | NO_INITIAL | FP32_STATE,
         .options.beta_sigmoid = true, .recipe.beta = 0.5F),
    CASE("all", ANY_TYPE, "1100+1+70", 2, 4, .flags = NARROW_GATES | STRIDED,
         .options = EVERYTHING_FUSED),
    CASE("all_100x60", BF16, "130+1", 1, 2, .dims = {100, 60}, .flags = BRIEF,
         .options = EVERYTHING_FUSED),
    CASE("all_decode", ANY_TYPE, "6x1", 2, 4, .flags = NARROW_GATES | POOL | IN_PLACE,
         .options = EVERYTHING_FUSED),
    CASE("no_gate", ANY_TYPE, "1100+1", 1, 2, .flags = NO_GATE),
    CASE("no_beta", F32 | BF16, "1100+1", 1, 2, .flags = NO_BETA),
    CASE("scale_1", BF16, "200+1", 1, 2, .options.scale = 1),
};

static const struct kernel_case gates[] = {
    CASE("at_once", ANY_TYPE, "2100", 1, 2, .flags = WARMS_UP, .recipe.gates = "o"),
    CASE("resets", ANY_TYPE, "2100", 1, 2, .recipe.gates = "r"),
    CASE("slowly", ANY_TYPE, "4096", 1, 2, .recipe = {.gates = "s", .beta_scale = 0.1F}),
    CASE("never", ANY_TYPE, "4096", 1, 2, .flags = NOT_CAREFUL, .recipe.gates = "n"),
    CASE("positive", ANY_TYPE, "2100", 1, 2, .recipe.gates = "p"),
    CASE("waves", F32 | BF16, "4096", 1, 2, .recipe.gates = "w"),
    CASE("huge_h0", F32 | BF16, "2100", 1, 2, .recipe = {.gates = "un", .state_scale = 1e25F}),
};

/* With so small a beta, a quarter of the initial state is still there after 32,768 tokens. */
#define LASTING(gates_)                                                                            \
    {                                                                                              \
        .gates = (gates_), .beta_scale = 0.01F, .state_scale = 0.2F                                \
    }

static const struct kernel_case splits[] = {
    CASE("h0_lasts", ANY_TYPE, "32768", 1, 2, .flags = CORRECTS | HARD, .recipe = LASTING("n")),
    CASE("both_kinds", BF16, "28672+4096", 1, 2, .flags = CORRECTS | WARMS_UP | POOL | IN_PLACE,
         .recipe = LASTING("un")),
    CASE("never_from_zero", BF16, "32768", 1, 1, .flags = NO_INITIAL | NOT_CAREFUL,
         .recipe.gates = "n"),
    CASE("odd_length", HALVES, "8191", 1, 3, .flags = CORRECTS | WARMS_UP,
         .recipe = LASTING("nus")),
    CASE("100x60", F32 | BF16, "4001", 1, 2, .dims = {100, 60}, .flags = CORRECTS | WARMS_UP,
         .recipe = LASTING("nu")),
    CASE("small", BF16, "1100", 1, 2, .flags = BRIEF | IN_PLACE, .recipe = LASTING("nu")),
};

#define ILL_CONDITIONED(name, lengths, ...)                                                        \
    CASE(name, ANY_TYPE, lengths, 1, 2, .flags = HARD | CAREFUL,                                   \
         .recipe = {.gates = "n", __VA_ARGS__})

static const struct kernel_case hard[] = {
    CASE("one_key_128", ANY_TYPE, "128", 1, 1, .flags = HARD | CAREFUL | BRIEF | NO_INITIAL,
         .recipe = {.gates = "n", .key_rank = 1, .beta = 0.99F}),
    ILL_CONDITIONED("one_key_beta_0.99", "1024", .key_rank = 1, .beta = 0.99F),
    ILL_CONDITIONED("one_key_beta_1.99", "1024", .key_rank = 1, .beta = 1.99F),
    ILL_CONDITIONED("random_keys_beta_1.99", "1024", .beta = 1.99F),
    ILL_CONDITIONED("low_rank_keys", "4096", .key_rank = 4),
    CASE("one_key_100x60", HALVES, "300", 1, 1, .dims = {100, 60}, .flags = HARD | CAREFUL,
         .recipe = {.gates = "n", .key_rank = 1, .beta = 0.99F}),
    /* Each step stretches the state, so the gates alone overstate how much a head forgets. */
    CASE("long_keys", F32 | BF16, "2100", 1, 2, .flags = HARD, .recipe.key_scale = 2.7F),
    CASE("state_past_fp16", F16, "1100+1", 1, 2, .options.scale = 1.0F / 64,
         .recipe = {.gates = "un", .state_scale = 1e5F}),
    CASE("tiny_scale", F16, "1100+1", 1, 2, .options.scale = 1e-6F,
         .recipe = {.gates = "un", .value_scale = 4096, .state_scale = 1024}),
    CASE("fp16_128x256", F16, "1024", 1, 2, .dims = {128, 256}, .flags = NO_INITIAL),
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

#define SAME_BITS (DETERMINISTIC | POOL | IN_PLACE)

static const struct kernel_case deterministic[] = {
    CASE("ragged", ANY_TYPE, "1+11+12+0+64+1100+127+128+200", 2, 4, .flags = SAME_BITS,
         .recipe.gates = "unso"),
    CASE("decode", F32 | BF16, "40x1", 4, 8, .flags = SAME_BITS),
    CASE("worth_a_split", BF16, "6000+1", 1, 2, .flags = SAME_BITS, .recipe.gates = "un"),
    CASE("fused", HALVES, "1+300+5", 2, 4, .flags = SAME_BITS | STRIDED | NARROW_GATES,
         .options = EVERYTHING_FUSED),
    CASE("careful", BF16, "300+1+70", 1, 2, .flags = SAME_BITS | HARD | CAREFUL,
         .recipe = {.gates = "n", .key_rank = 1, .beta = 0.99F}),
    CASE("100x60", ANY_TYPE, "3+700+1+65", 1, 2, .dims = {100, 60}, .flags = SAME_BITS,
         .recipe.gates = "un"),
};

#define FAMILY(cases, behaviour)                                                                   \
    {                                                                                              \
#cases, behaviour, cases, sizeof(cases) / sizeof(cases)[0]                                 \
    }

const struct case_family case_families[CASE_FAMILY_COUNT] = {
    FAMILY(lengths, "any_length_matches_float64"),
    FAMILY(batches, "packed_sequences_are_independent"),
    FAMILY(shapes, "any_head_size_and_grouping_works"),
    FAMILY(layouts, "strides_and_gate_types_are_followed"),
    FAMILY(states, "only_the_named_slots_change"),
    FAMILY(non_finite, "a_non_finite_state_is_flagged_and_contained"),
    FAMILY(options, "fused_steps_match_float64"),
    FAMILY(gates, "heads_may_forget_at_any_rate"),
    FAMILY(splits, "segments_start_from_the_right_state"),
    FAMILY(hard, "hard_inputs_stay_within_bounds"),
    FAMILY(launches, "repeats_and_replays_give_the_same_bits"),
    FAMILY(chunks, "the_state_before_each_chunk_is_left"),
    FAMILY(deterministic, "deterministic_bits_depend_on_neither_batch_nor_cuts"),
};
