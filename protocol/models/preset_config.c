#include "protocol/models/preset_config.h"

#include <math.h>
#include <string.h>
#include <strings.h>

enum {
    MAX_NUMBER = 1 << 24,
    NEEDED = -1 /* in place of a fallback: the key is required */
};

struct key_default {
    const char *key; /* NULL ends a list */
    double value;
};

/* After a failure every number reads as 1, so that a family's formulas need no checks. */
struct reader {
    const json_t *config;
    const struct key_default *defaults;
    struct error *error;
    bool failed;
};

/* `keys` lists spellings, parted by '|'. A '.' goes into an object. A null counts as absent. */
static const json_t *look_up(const json_t *config, const char *keys)
{
    const json_t *object = config;
    for (const char *key = keys;; key++) {
        const size_t length = strcspn(key, ".|");
        const json_t *value = json_object_getn(object, key, length);
        key += length;
        object = *key == '.' ? value : config;
        if (*key != '.' && value && !json_is_null(value))
            return value;
        if (*key == '\0')
            return NULL;
    }
}

static double refuse(struct reader *reader, const char *keys, const char *why)
{
    if (!reader->failed)
        error_set(reader->error, RECURD_INVALID, "%.*s %s", (int)strcspn(keys, "|"), keys, why);
    reader->failed = true;
    return 1;
}

static bool is_among(const char *key, const char *keys)
{
    for (const char *at = keys; (at = strstr(at, key)); at++)
        if ((at == keys || at[-1] == '|') && strchr("|", at[strlen(key)]))
            return true;
    return false;
}

/* As in Python, a key that is null does not take its library's default. */
static double default_of(const struct reader *reader, const char *keys, double fallback)
{
    for (const struct key_default *each = reader->defaults; each->key; each++)
        if (is_among(each->key, keys) && !json_object_get(reader->config, each->key))
            return each->value;
    return fallback;
}

/* A list, with an entry for each layer, must hold one value throughout. "auto" counts as absent. */
static double number(struct reader *reader, const char *keys, double fallback)
{
    const json_t *value = look_up(reader->config, keys);
    const char *text = json_string_value(value);
    fallback = default_of(reader, keys, fallback);
    if (!value || (text && strcmp(text, "auto") == 0))
        return fallback == NEEDED ? refuse(reader, keys, "is missing") : fallback;
    for (size_t i = 1; i < json_array_size(value); i++)
        if (!json_equal(json_array_get(value, i), json_array_get(value, 0)))
            return refuse(reader, keys, "differs between layers: define them one by one");
    const double found = json_number_value(json_is_array(value) ? json_array_get(value, 0) : value);
    return found > 0 && found <= MAX_NUMBER ? found
                                            : refuse(reader, keys, "must be a positive number");
}

static int32_t integer(struct reader *reader, const char *keys, int32_t fallback)
{
    const double value = number(reader, keys, fallback);
    return (int32_t)(value == floor(value) ? value : refuse(reader, keys, "must be an integer"));
}

static int32_t scaled(struct reader *reader, int32_t size, const char *keys, double fallback)
{
    return (int32_t)fmin(size * number(reader, keys, fallback), MAX_NUMBER);
}

static int32_t width(struct reader *reader)
{
    return integer(reader, "hidden_size|d_model|n_embd", NEEDED);
}

static void read_qwen(struct reader *reader, struct op_shape *shape)
{
    shape->key_heads = integer(reader, "linear_num_key_heads", NEEDED);
    shape->value_heads = integer(reader, "linear_num_value_heads", NEEDED);
    shape->key_dim = integer(reader, "linear_key_head_dim", NEEDED);
    shape->value_dim = integer(reader, "linear_value_head_dim", NEEDED);
    shape->conv_width = integer(reader, "linear_conv_kernel_dim", 4);
}

static void read_kimi(struct reader *reader, struct op_shape *shape)
{
    shape->key_heads = shape->value_heads = integer(
        reader, "linear_attn_config.num_heads|linear_num_heads|num_attention_heads", NEEDED);
    shape->key_dim = shape->value_dim =
        integer(reader, "linear_attn_config.head_dim|linear_head_dim|head_dim", NEEDED);
    shape->conv_width = integer(
        reader,
        "linear_attn_config.short_conv_kernel_size|linear_conv_kernel_dim|short_conv_kernel_size",
        4);
}

/* In a hybrid, head_dim and num_heads describe the attention layers, so they are not read. */
static void read_hybrid_mamba2(struct reader *reader, struct op_shape *shape)
{
    shape->key_heads = integer(reader, "mamba_n_groups|mamba_ngroups|n_groups", 1);
    shape->value_heads = integer(reader, "mamba_n_heads|mamba_num_heads|n_mamba_heads", NEEDED);
    shape->key_dim = integer(reader, "mamba_d_state|ssm_state_size", NEEDED);
    const int32_t inner =
        integer(reader, "mamba_d_ssm", scaled(reader, width(reader), "mamba_expand|expand", 2));
    shape->value_dim =
        integer(reader, "mamba_d_head|mamba_head_dim|mamba_headdim", inner / shape->value_heads);
    shape->conv_width = integer(reader, "mamba_d_conv|conv_kernel", 4);
}

/*
 * Three libraries write these configs, and only transformers defaults to 8 groups. A config is one
 * of transformers' if it has a model_type, and its num_heads, by default 128, fits its width.
 */
static void read_mamba2(struct reader *reader, struct op_shape *shape)
{
    const int32_t inner = scaled(reader, width(reader), "expand|ssm_cfg.expand", 2);
    shape->key_dim = integer(reader, "state_size|ssm_cfg.d_state", 128);
    shape->value_dim = integer(reader, "head_dim|ssm_cfg.headdim", 64);
    shape->value_heads = inner / shape->value_dim;
    const bool of_transformers = look_up(reader->config, "model_type") &&
                                 integer(reader, "num_heads", 128) == shape->value_heads;
    shape->key_heads = integer(reader, "n_groups|ssm_cfg.ngroups", of_transformers ? 8 : 1);
    shape->conv_width = integer(reader, "conv_kernel|ssm_cfg.d_conv", 4);
}

/* The size of a head overrides num_heads, which some configs leave at a stale default. */
static void read_rwkv(struct reader *reader, struct op_shape *shape)
{
    const int32_t hidden = width(reader);
    const int32_t head = integer(reader, "head_size|head_dim", 0);
    /* flash-linear-attention's RWKV-6, which has no head size, halves the keys by default. */
    const double expand_k = shape->kind == OP_RWKV6 && !head ? 0.5 : 1;
    const int32_t keys =
        integer(reader, "attention_hidden_size", scaled(reader, hidden, "expand_k", expand_k));
    const int32_t values =
        integer(reader, "value_dim|attention_hidden_size", scaled(reader, hidden, "expand_v", 1));
    const int32_t heads = head && head <= keys ? keys / head : integer(reader, "num_heads", NEEDED);
    shape->key_heads = shape->value_heads = heads;
    shape->key_dim = keys / heads;
    shape->value_dim = values / heads;
    shape->spare_bytes = PRESET_SHIFT_BYTES(hidden);
}

static int32_t short_convolution(struct reader *reader)
{
    const json_t *flag = look_up(reader->config, "use_short_conv");
    if (flag && !json_is_boolean(flag) && !json_is_number(flag))
        refuse(reader, "use_short_conv", "must be true or false");
    const bool has_one = flag ? json_is_true(flag) || json_number_value(flag) != 0
                              : default_of(reader, "use_short_conv", 0) != 0;
    return has_one ? integer(reader, "conv_size", 4) : 0;
}

/* Some of flash-linear-attention's models give the size of a head. */
static void read_fla_by_head(struct reader *reader, struct op_shape *shape)
{
    shape->key_heads = integer(reader, "num_heads", NEEDED);
    shape->value_heads = integer(reader, "num_v_heads", shape->key_heads);
    shape->key_dim = integer(reader, "head_dim", NEEDED);
    shape->value_dim = scaled(reader, shape->key_dim, "expand_v", NEEDED);
    shape->conv_width = short_convolution(reader);
    if (shape->kind == OP_GATED_DELTA_PRODUCT)
        shape->householders = integer(reader, "num_householder", 1);
}

/* Its other models give the size of all heads together, as a multiple of the model's width. */
static void read_fla_by_width(struct reader *reader, struct op_shape *shape)
{
    shape->key_heads = shape->value_heads = integer(reader, "num_heads", NEEDED);
    shape->key_dim = scaled(reader, width(reader), "expand_k", NEEDED) / shape->key_heads;
    shape->value_dim = scaled(reader, width(reader), "expand_v", NEEDED) / shape->key_heads;
    shape->conv_width = short_convolution(reader);
}

#define FLA(layers, heads)                                                                         \
    {"hidden_size", 2048}, {"num_hidden_layers", layers},                                          \
    {                                                                                              \
        "num_heads", heads                                                                         \
    }
#define WITH_CONV                                                                                  \
    {                                                                                              \
        "use_short_conv", 1                                                                        \
    }

/* The defaults are those of transformers 5 and of flash-linear-attention 0.6. */
static const struct family {
    const char *model_type;
    enum op_kind kind;
    void (*read)(struct reader *reader, struct op_shape *shape);
    struct key_default defaults[8];
    const char *telltale; /* keys, any of which marks the family whatever its model_type */
} families[] = {
    {"qwen3_5",
     OP_GATED_DELTA_RULE,
     read_qwen,
     {{"full_attention_interval", 4}},
     "linear_num_value_heads"},
    {"kimi_linear", OP_KDA, read_kimi,
     .telltale = "linear_attn_config|linear_num_heads|kda_safe_gate"},
    {"nemotron_h", OP_MAMBA2, read_hybrid_mamba2, {{"n_groups", 8}, {"mamba_head_dim", 64}}},
    {"falcon_h1", OP_MAMBA2, read_hybrid_mamba2, {{"mamba_d_ssm", 1024}}},
    {"bamba", OP_MAMBA2, read_hybrid_mamba2,
     .telltale = "mamba_n_heads|mamba_num_heads|n_mamba_heads"},
    {"mamba2", OP_MAMBA2, read_mamba2},
    {"rwkv6", OP_RWKV6, read_rwkv, {FLA(24, 4)}},
    {"rwkv7",
     OP_RWKV7,
     read_rwkv,
     {{"hidden_size", 2048}, {"num_hidden_layers", 24}, {"head_dim", 64}}},
    {"gated_deltanet",
     OP_GATED_DELTA_RULE,
     read_fla_by_head,
     {FLA(21, 6), {"head_dim", 256}, {"expand_v", 2}, WITH_CONV}},
    {"gated_deltaproduct",
     OP_GATED_DELTA_PRODUCT,
     read_fla_by_head,
     {FLA(21, 6), {"head_dim", 256}, {"expand_v", 2}, WITH_CONV}},
    {"kda", OP_KDA, read_fla_by_head, {FLA(24, 16), {"head_dim", 128}, {"expand_v", 1}, WITH_CONV}},
    {"delta_net",
     OP_GATED_DELTA_RULE,
     read_fla_by_width,
     {FLA(24, 16), {"expand_k", 1}, {"expand_v", 1}, WITH_CONV}},
    {"gla", OP_GLA, read_fla_by_width, {FLA(24, 4), {"expand_k", 0.5}, {"expand_v", 1}}},
    {"retnet", OP_SIMPLE_GLA, read_fla_by_width, {FLA(24, 8), {"expand_k", 1}, {"expand_v", 2}}},
};

static const char *model_type(const json_t *config)
{
    const char *type = json_string_value(look_up(config, "model_type|ssm_cfg.layer"));
    return type ? type : "";
}

static const struct family *find_family(const json_t *config)
{
    for (size_t i = 0; i < sizeof families / sizeof *families; i++)
        if (strcasecmp(model_type(config), families[i].model_type) == 0 ||
            (families[i].telltale && look_up(config, families[i].telltale)))
            return &families[i];
    return NULL;
}

static bool is_recurrent(const char *type)
{
    return type && (strcmp(type, "linear_attention") == 0 || strcmp(type, "mamba") == 0 ||
                    strcmp(type, "hybrid") == 0);
}

static int32_t count_layers(struct reader *reader)
{
    const json_t *config = reader->config;
    const json_t *types = look_up(config, "layer_types|layers_block_type");
    const json_t *listed = look_up(config, "linear_attn_config.kda_layers");
    const char *pattern = json_string_value(look_up(config, "hybrid_override_pattern"));
    int32_t count = 0;
    if (json_is_array(types)) {
        for (size_t i = 0; i < json_array_size(types); i++)
            count += is_recurrent(json_string_value(json_array_get(types, i)));
    } else if (pattern) {
        for (; *pattern; pattern++)
            count += *pattern == 'M';
    } else if (json_is_array(listed)) {
        count = (int32_t)json_array_size(listed);
    } else {
        const int32_t all = integer(reader, "num_hidden_layers|n_layer", NEEDED);
        const int32_t interval = integer(reader, "full_attention_interval|layer_group_size", 0);
        const json_t *attention = look_up(config, "attn_layer_indices|attn_layer_idx|attn.layers");
        count = all - (interval ? all / interval : (int32_t)json_array_size(attention));
        /* flash-linear-attention's attn may also be a list, of several kinds of attention. */
        const json_t *kinds = look_up(config, "attn");
        for (size_t i = 0; i < json_array_size(kinds); i++)
            count -= (int32_t)json_array_size(look_up(json_array_get(kinds, i), "layers"));
    }
    return count;
}

/* A "hybrid" layer has attention beside its recurrence, as all of Falcon-H1's do. */
static int32_t count_attention_layers(struct reader *reader, int32_t recurrent)
{
    const json_t *types = look_up(reader->config, "layer_types|layers_block_type");
    const char *pattern = json_string_value(look_up(reader->config, "hybrid_override_pattern"));
    int32_t count = 0;
    for (size_t i = 0; i < json_array_size(types); i++) {
        const char *type = json_string_value(json_array_get(types, i));
        count += type && is_among(type, "attention|full_attention|hybrid");
    }
    for (const char *at = json_is_array(types) ? NULL : pattern; at && *at; at++)
        count += *at == '*';
    if (json_is_array(types) || pattern)
        return count;
    return strcasecmp(model_type(reader->config), "falcon_h1") == 0
               ? recurrent
               : integer(reader, "num_hidden_layers|n_layer", NEEDED) - recurrent;
}

/* Only benchmarks use this, so a config that does not give it is not refused. */
static int64_t read_kv_bytes(struct reader reader, int32_t recurrent)
{
    const int64_t layers = count_attention_layers(&reader, recurrent);
    int64_t elements = integer(&reader, "kv_lora_rank", 0);
    if (elements > 0) {
        elements += integer(&reader, "qk_rope_head_dim", 0);
    } else {
        const int32_t heads = integer(&reader, "attn.num_heads|num_attention_heads", NEEDED);
        const int32_t dim =
            look_up(reader.config, "attn") ? 0 : integer(&reader, "attention_head_dim|head_dim", 0);
        elements = 2 * (int64_t)integer(&reader, "attn.num_kv_heads|num_key_value_heads", heads) *
                   (dim ? dim : width(&reader) / heads);
    }
    const bool is_known = !reader.failed && layers > 0 && elements <= MAX_NUMBER;
    return is_known ? layers * elements * PRESET_KV_ELEMENT_BYTES : 0;
}

recurd_status preset_from_config(const json_t *config, struct preset *preset, struct error *error)
{
    const json_t *nested = look_up(config, "text_config|llm_config|language_config");
    config = nested && find_family(nested) ? nested : config;
    const struct family *family = find_family(config);
    if (!family && !*model_type(config))
        return error_set(error, RECURD_INVALID, "it has no model_type: is it a config.json?");
    if (!family) {
        error_set(error, RECURD_UNSUPPORTED,
                  "model type \"%.64s\" has no layers that recurd knows, nor a relative's keys",
                  model_type(config));
        for (size_t i = 0; i < sizeof families / sizeof *families; i++)
            error_offer(error, i, families[i].model_type);
        return RECURD_UNSUPPORTED;
    }
    struct reader reader = {config, family->defaults, error, false};
    *preset = (struct preset){.shape.kind = family->kind};
    family->read(&reader, &preset->shape);
    preset->layers = count_layers(&reader);
    preset->kv_bytes = read_kv_bytes((struct reader){config, family->defaults, &(struct error){0}},
                                     preset->layers);
    return reader.failed ? RECURD_INVALID : RECURD_OK;
}
