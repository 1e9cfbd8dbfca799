/* The cases for fused steps, for an operator's other forms, and for hard inputs. */
#include "tests/kernels/cases.h"

#define DELTA(...) CASE(__VA_ARGS__, .ops = DELTAS)

static const struct kernel_case options[] = {
    DELTA("l2norm", ANY_TYPE, "1100+1+70", 1, 2, .options.qk_l2norm = true, .recipe.gates = "un"),
    DELTA("l2norm_tiny_keys", F32 | BF16, "200", 1, 2, .options.qk_l2norm = true,
          .recipe.key_scale = 1e-4F),
    DELTA("gate", F32 | BF16, "1100+1+70", 2, 4, .options.gate_in_kernel = true),
    DELTA("gate_without_bias", F16, "200", 2, 4, .options.gate_in_kernel = true,
          .recipe.without = 1U << OP_DT_BIAS),
    CASE("lower_bound", ANY_TYPE, "1100+1+70", 2, 4, .ops = KDA,
         .options = {.gate_in_kernel = true, .lower_bound = -5}),
    CASE("lower_bound_small", BF16, "70+1", 1, 2, .dims = {60, 36}, .ops = KDA, .flags = BRIEF,
         .options = {.gate_in_kernel = true, .lower_bound = -20}),
    DELTA("beta", F32 | BF16, "200+1", 1, 2, .options.beta_sigmoid = true),
    DELTA("beta_to_2", ANY_TYPE, "1100+1", 1, 2, .recipe.gates = "un",
          .options = {.beta_sigmoid = true, .allow_neg_eigval = true}),
    DELTA("beta_not_rounded", BF16, "4x1", 1, 2, .flags = NARROW_GATES | NO_INITIAL | FP32_STATE,
          .options.beta_sigmoid = true, .recipe.beta = 0.5F),
    CASE("all", ANY_TYPE, "1100+1+70", 2, 4, .flags = NARROW_GATES | STRIDED,
         .options = EVERYTHING_FUSED, .recipe.with = EVERY_EXTRA),
    CASE("all_100x60", BF16, "130+1", 1, 2, .dims = {100, 60}, .flags = BRIEF | WIDE,
         .options = EVERYTHING_FUSED, .recipe.with = EVERY_EXTRA),
    CASE("all_decode", ANY_TYPE, "6x1", 2, 4, .flags = NARROW_GATES | POOL | IN_PLACE,
         .options = EVERYTHING_FUSED, .recipe.with = EVERY_EXTRA),
    CASE("no_gate", ANY_TYPE, "1100+1", 1, 2, .ops = RULE | PRODUCT | SIMPLE_GLA | GLA,
         .recipe.without = 1U << OP_G),
    DELTA("no_beta", F32 | BF16, "1100+1", 1, 2, .recipe.without = 1U << OP_BETA),
    CASE("scale_1", BF16, "200+1", 1, 2, .options.scale = 1),
};

#define STEPS(count, name, types, lengths, ...)                                                    \
    CASE(#count name, types, lengths, 2, 4, .ops = PRODUCT, .options.householders = (count),       \
         __VA_ARGS__)

#define FORM(op, name, types, ...)                                                                 \
    CASE(name, types, "1100+0+1+70", 2, 4, .dims = {64, 64}, .ops = (op), __VA_ARGS__)

static const struct kernel_case forms[] = {
    STEPS(1, "_step", ANY_TYPE, "300+1+70", .recipe.gates = "unso"),
    STEPS(3, "_steps", ANY_TYPE, "1100+1+70", .dims = {64, 100}, .flags = CHUNK_STATES,
          .recipe.gates = "unso"),
    STEPS(3, "_steps_small", BF16, "70+1+22", .dims = {32, 24}, .flags = BRIEF | STRIDED,
          .options.qk_l2norm = true),
    STEPS(4, "_steps", ANY_TYPE, "1100+1+70", .dims = {60, 60}, .options.qk_l2norm = true,
          .recipe.without = 1U << OP_G),
    STEPS(4, "_steps_decode", F32 | BF16, "3x1", .flags = POOL | IN_PLACE),
    STEPS(3, "_steps_deterministic", BF16, "1+700+16+17", .dims = {64, 64}, .flags = SAME_BITS),
    FORM(SIMPLE_GLA, "g_gamma", ANY_TYPE, .recipe = {.gates = "unso", .with = 1U << OP_RATE}),
    CASE("g_gamma_small", BF16, "70+1", 1, 3, .dims = {32, 24}, .ops = SIMPLE_GLA,
         .flags = BRIEF | NARROW_GATES, .recipe.with = 1U << OP_RATE),
    FORM(MAMBA2, "skip", ANY_TYPE, .recipe.with = 1U << OP_SKIP),
    FORM(MAMBA2, "skip_by_channel", F32 | BF16, .flags = WIDE, .recipe.with = 1U << OP_SKIP),
    FORM(MAMBA2, "z", F32 | F16, .recipe.with = 1U << OP_Z),
    FORM(MAMBA2, "softplus_without_bias", F32 | BF16, .options.dt_softplus = true,
         .recipe.without = 1U << OP_DT_BIAS),
    FORM(MAMBA2, "bias_without_softplus", F32 | BF16, .recipe.with = 1U << OP_DT_BIAS),
    FORM(MAMBA2, "dt_limit", F32 | BF16,
         .options = {.dt_softplus = true, .dt_min = 0.2F, .dt_max = 1.5F}),
    CASE("negative_steps", HALVES, "300+1", 1, 2, .dims = {128, 64}, .ops = MAMBA2,
         .options = {.dt_min = -0.01F, .dt_max = -0.001F}, .recipe.with = EVERY_EXTRA),
    CASE("g_gamma_128x192", HALVES, "2100+70", 1, 2, .dims = {128, 192}, .ops = SIMPLE_GLA,
         .recipe = {.gates = "un", .with = 1U << OP_RATE}),
    CASE("skip_by_channel_128x256", BF16, "1100+70", 1, 2, .dims = {128, 256}, .ops = MAMBA2,
         .flags = WIDE, .recipe.with = EVERY_EXTRA),
    CASE("padding_with_extras", HALVES, "70+130+200", 1, 2, .roles = ".-.", .ops = MAMBA2,
         .flags = POOL | IN_PLACE, .recipe.with = EVERY_EXTRA),
    CASE("one_group", BF16, "300+1", 1, 20, .dims = {128, 64}, .ops = MAMBA2,
         .options = EVERYTHING_FUSED, .recipe.with = EVERY_EXTRA),
    FORM(RWKV6, "u_per_sequence", ANY_TYPE, .flags = WIDE),
    CASE("u_per_sequence_decode", F32 | BF16, "5x1", 2, 2, .ops = RWKV6, .roles = ".-...",
         .flags = WIDE | POOL | IN_PLACE),
    FORM(RWKV7, "kk", ANY_TYPE, .recipe = {.gates = "bnub", .with = 1U << OP_KK}),
    FORM(RWKV7, "kk_and_ka", ANY_TYPE, .recipe = {.gates = "b", .with = EVERY_EXTRA}),
};

#define ILL_CONDITIONED(name, lengths, ...)                                                        \
    CASE(name, ANY_TYPE, lengths, 1, 2, .ops = DELTAS | RWKV7, .flags = HARD | CAREFUL,            \
         .recipe = {.gates = "n", __VA_ARGS__})

static const struct kernel_case hard[] = {
    CASE("one_key_128", ANY_TYPE, "128", 1, 1, .ops = DELTAS | RWKV7,
         .flags = HARD | CAREFUL | BRIEF | NO_INITIAL,
         .recipe = {.gates = "n", .key_rank = 1, .beta = 0.99F}),
    ILL_CONDITIONED("one_key_beta_0.99", "1024", .key_rank = 1, .beta = 0.99F),
    ILL_CONDITIONED("one_key_beta_1.99", "1024", .key_rank = 1, .beta = 1.99F),
    ILL_CONDITIONED("random_keys_beta_1.99", "1024", .beta = 1.99F),
    CASE("low_rank_keys", ANY_TYPE, "4096", 1, 2, .ops = DELTAS | RWKV7, .flags = HARD | CAREFUL,
         .recipe = {.gates = "n", .key_rank = 4}),
    CASE("one_key_100x60", HALVES, "300", 1, 1, .dims = {100, 60}, .ops = DELTAS | RWKV7,
         .flags = HARD | CAREFUL, .recipe = {.gates = "n", .key_rank = 1, .beta = 0.99F}),
    CASE("one_key_steep", ANY_TYPE, "300", 1, 2, .ops = KDA | RWKV7, .flags = HARD,
         .recipe = {.gates = "m", .key_rank = 1, .beta = 0.99F}),
    CASE("one_key_slowly", HALVES, "1024", 1, 2, .ops = KDA, .flags = HARD | CAREFUL,
         .recipe = {.gates = "s", .key_rank = 1, .beta = 1.99F}),
    CASE("one_key_64x64", HALVES, "1024", 1, 2, .dims = {64, 64}, .ops = KDA | RWKV7,
         .flags = HARD | CAREFUL, .recipe = {.gates = "ns", .key_rank = 1, .beta = 1.99F}),
    CASE("one_key_56x40", BF16, "70", 1, 2, .dims = {56, 40}, .ops = RWKV7,
         .flags = HARD | CAREFUL | BRIEF | NARROW_GATES,
         .recipe = {.gates = "sm", .with = EVERY_EXTRA, .key_rank = 1, .beta = 0.99F}),
    CASE("one_key_72x136", BF16, "70", 1, 2, .dims = {72, 136}, .ops = KDA,
         .flags = HARD | CAREFUL | STRIDED | BRIEF,
         .recipe = {.gates = "sm", .key_rank = 1, .beta = 0.99F}),
    /* Each step stretches the state, so the gates alone overstate how much a head forgets. */
    CASE("long_keys", F32 | BF16, "2100", 1, 2, .ops = RULE | KDA, .flags = HARD,
         .recipe.key_scale = 2.7F),
    /* The same with gates so steep that 16 tokens seem enough for a warmup. */
    CASE("long_key_steep", BF16, "1000", 1, 1, .ops = KDA, .flags = HARD | BRIEF,
         .recipe = {.key_rank = 1, .beta = 1, .key_scale = 2, .gate_divisor = 0.5F}),
    CASE("state_past_fp16", F16, "1100+1", 1, 2, .ops = ANY_OP & ~MAMBA2,
         .options.scale = 1.0F / 64, .recipe = {.gates = "un", .state_scale = 1e5F}),
    CASE("writes_past_fp16", F16, "1100", 1, 1, .ops = RULE, .flags = HARD | CORRECTS,
         .recipe = {.gates = "n", .key_scale = 1.0F / 8192, .beta = 3e7F}),
    CASE("negative_beta", HALVES, "700", 1, 1, .ops = RULE, .flags = HARD,
         .recipe = {.gates = "n", .beta_scale = -0.1F}),
    CASE("tiny_scale", F16, "1100+1", 1, 2, .ops = ANY_OP & ~MAMBA2, .options.scale = 1e-6F,
         .recipe = {.gates = "un", .value_scale = 4096, .state_scale = 1024}),
    CASE("fp16_128x256", F16, "1024", 1, 2, .dims = {128, 256}, .flags = NO_INITIAL),
};

FAMILY(options, "fused_steps_match_float64");
FAMILY(forms, "every_form_of_an_operator_matches_float64");
FAMILY(hard, "hard_inputs_stay_within_bounds");
