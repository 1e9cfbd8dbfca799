/* Every operator's tensors and options, under the names that their users know. */
#include "protocol/ops/op.h"

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define OPTION(field) .offset = offsetof(struct op_options, field)

#define KEYS OP_AXIS_KEY_HEADS, OP_AXIS_KEY_DIM
#define VALUES OP_AXIS_VALUE_HEADS, OP_AXIS_VALUE_DIM
#define HEADS OP_AXIS_VALUE_HEADS
#define CHANNELS OP_AXIS_VALUE_HEADS, OP_AXIS_KEY_DIM
#define PER_TOKEN(...) .axes = {OP_AXIS_TOKENS, __VA_ARGS__}
#define PER_STEP(...) .axes = {OP_AXIS_TOKENS, OP_AXIS_STEPS, __VA_ARGS__}
#define PACKABLE .required = true, .main_type = true, .replaced_by = 1U << OP_PACKED

/* clang-format off */
#define QKV(query)                                                                                 \
    {query, OP_Q, PER_TOKEN(KEYS), PACKABLE},                                                      \
    {"k", OP_K, PER_TOKEN(KEYS), PACKABLE},                                                        \
    {"v", OP_V, PER_TOKEN(VALUES), PACKABLE}

#define OF_EVERY_LAYER(packed)                                                                     \
    {"conv_weight", OP_CONV_WEIGHT, .axes = {OP_AXIS_CHANNELS, OP_AXIS_CONV_WIDTH}},               \
    {"conv_bias", OP_CONV_BIAS, .axes = {OP_AXIS_CHANNELS}},                                       \
    {"spare", OP_SPARE, PER_TOKEN(OP_AXIS_SPARE)},                                                 \
    {packed, OP_PACKED, PER_TOKEN(OP_AXIS_CHANNELS), .main_type = true}

#define SCALE {"scale", OP_OPTION_NUMBER, OPTION(scale)}

#define DELTA_OPTIONS                                                                              \
    SCALE,                                                                                         \
    {"use_qk_l2norm_in_kernel", OP_OPTION_FLAG, OPTION(qk_l2norm)},                                \
    {"use_gate_in_kernel", OP_OPTION_FLAG, OPTION(gate_in_kernel),                                 \
     .needs_inputs = 1U << OP_G | 1U << OP_A_LOG},                                                 \
    {"use_beta_sigmoid_in_kernel", OP_OPTION_FLAG, OPTION(beta_sigmoid),                           \
     .needs_inputs = 1U << OP_BETA},                                                               \
    {"allow_neg_eigval", OP_OPTION_FLAG, OPTION(allow_neg_eigval),                                 \
     .needs_option = "use_beta_sigmoid_in_kernel"}

#define OPERATOR(text, tensor_list, option_list)                                                   \
    .name = (text), .tensors = (tensor_list), .tensor_count = COUNT(tensor_list),                  \
    .options = (option_list), .option_count = COUNT(option_list),                                  \
    .output = {"o", PER_TOKEN(VALUES), .main_type = true}
/* clang-format on */

static const struct op_tensor_spec rule_tensors[] = {
    QKV("q"),
    {"g", OP_G, PER_TOKEN(HEADS)},
    {"beta", OP_BETA, PER_TOKEN(HEADS)},
    {"A_log", OP_A_LOG, .axes = {HEADS}},
    {"dt_bias", OP_DT_BIAS, .axes = {HEADS}},
    OF_EVERY_LAYER("mixed_qkv"),
};

static const struct op_tensor_spec product_tensors[] = {
    {"q", OP_Q, PER_TOKEN(KEYS), PACKABLE},   {"k", OP_K, PER_STEP(KEYS), PACKABLE},
    {"v", OP_V, PER_STEP(VALUES), PACKABLE},  {"g", OP_G, PER_TOKEN(HEADS)},
    {"beta", OP_BETA, PER_STEP(HEADS)},       {"A_log", OP_A_LOG, .axes = {HEADS}},
    {"dt_bias", OP_DT_BIAS, .axes = {HEADS}}, OF_EVERY_LAYER("mixed_qkv"),
};

static const struct op_tensor_spec kda_tensors[] = {
    QKV("q"),
    {"g", OP_G, PER_TOKEN(CHANNELS), .required = true},
    {"beta", OP_BETA, PER_TOKEN(HEADS)},
    {"A_log", OP_A_LOG, .axes = {HEADS}},
    {"dt_bias", OP_DT_BIAS, .axes = {CHANNELS}},
    OF_EVERY_LAYER("mixed_qkv"),
};

static const struct op_tensor_spec simple_gla_tensors[] = {
    QKV("q"),
    {"g", OP_G, PER_TOKEN(HEADS), .replaced_by = 1U << OP_RATE},
    {"g_gamma", OP_RATE, .axes = {HEADS}},
    OF_EVERY_LAYER("mixed_qkv"),
};

static const struct op_tensor_spec mamba2_tensors[] = {
    {"x", OP_V, PER_TOKEN(VALUES), PACKABLE},
    {"B", OP_K, PER_TOKEN(KEYS), PACKABLE},
    {"C", OP_Q, PER_TOKEN(KEYS), PACKABLE},
    {"dt", OP_G, PER_TOKEN(HEADS), .required = true},
    {"z", OP_Z, PER_TOKEN(VALUES), .main_type = true},
    {"A", OP_RATE, .axes = {HEADS}, .required = true},
    {"D", OP_SKIP, .axes = {HEADS}, .wide_axes = {VALUES}},
    {"dt_bias", OP_DT_BIAS, .axes = {HEADS}},
    OF_EVERY_LAYER("xBC"),
};

static const struct op_tensor_spec gla_tensors[] = {
    QKV("q"),
    {"g", OP_G, PER_TOKEN(CHANNELS)},
    OF_EVERY_LAYER("mixed_qkv"),
};

static const struct op_tensor_spec rwkv6_tensors[] = {
    QKV("r"),
    {"w", OP_G, PER_TOKEN(CHANNELS), .required = true},
    {"u", OP_BONUS, .axes = {CHANNELS}, .wide_axes = {OP_AXIS_SEQUENCES, CHANNELS},
     .required = true},
    OF_EVERY_LAYER("mixed_qkv"),
};

static const struct op_tensor_spec rwkv7_tensors[] = {
    QKV("r"),
    {"w", OP_G, PER_TOKEN(CHANNELS), .required = true},
    {"a", OP_A, PER_TOKEN(KEYS), .required = true, .main_type = true},
    {"b", OP_B, PER_TOKEN(KEYS), .required = true, .main_type = true, .replaced_by = 1U << OP_KK},
    {"kk", OP_KK, PER_TOKEN(KEYS), .main_type = true},
    {"ka", OP_KA, .axes = {KEYS}, .needs_inputs = 1U << OP_KK},
    OF_EVERY_LAYER("mixed_qkv"),
};

static const struct op_option_spec scale_alone[] = {SCALE};

static const struct op_option_spec rule_options[] = {DELTA_OPTIONS};

static const struct op_option_spec product_options[] = {
    DELTA_OPTIONS,
    {"num_householder", OP_OPTION_COUNT, OPTION(householders)},
};

static const struct op_option_spec kda_options[] = {
    DELTA_OPTIONS,
    {"lower_bound", OP_OPTION_NUMBER, OPTION(lower_bound), .needs_option = "use_gate_in_kernel"},
};

static const struct op_option_spec mamba2_options[] = {
    {"dt_softplus", OP_OPTION_FLAG, OPTION(dt_softplus)},
    {"dt_min", OP_OPTION_LIMIT, OPTION(dt_min)},
    {"dt_max", OP_OPTION_LIMIT, OPTION(dt_max)},
};

static const struct op_descriptor descriptors[OP_KIND_COUNT] = {
    [OP_GATED_DELTA_RULE] = {OPERATOR("gated_delta_rule", rule_tensors, rule_options),
                             .delta = true},
    [OP_GATED_DELTA_PRODUCT] = {OPERATOR("gated_delta_product", product_tensors, product_options),
                                .delta = true},
    [OP_KDA] = {OPERATOR("kda", kda_tensors, kda_options), .channel_gates = true, .delta = true},
    [OP_SIMPLE_GLA] = {OPERATOR("simple_gla", simple_gla_tensors, scale_alone)},
    [OP_MAMBA2] = {OPERATOR("mamba2", mamba2_tensors, mamba2_options), .step_gate = true},
    [OP_GLA] = {OPERATOR("gla", gla_tensors, scale_alone), .channel_gates = true},
    [OP_RWKV6] = {OPERATOR("rwkv6", rwkv6_tensors, scale_alone), .channel_gates = true,
                  .reads_first = true},
    [OP_RWKV7] = {OPERATOR("rwkv7", rwkv7_tensors, scale_alone), .channel_gates = true,
                  .delta = true, .rank_two = true},
};

const struct op_descriptor *op_describe(enum op_kind kind)
{
    return &descriptors[kind];
}
