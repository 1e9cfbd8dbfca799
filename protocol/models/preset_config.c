/*
 * A config is recognised by its keys where they are its own, so that a family's later members need
 * no change here, and otherwise by its model_type.
 */
#include "protocol/models/preset_config.h"

#include <math.h>
#include <string.h>
#include <strings.h>

enum {
    MAX_NUMBER = 1 << 24,
    NEEDED = -1 /* as a fallback: there is none */
};

/* After a failure every number reads as 1, so that a family's formulas need no checks. */
struct reader {
    const json_t *config;
    struct error *error;
    bool failed;
};

/* `keys` lists spellings, parted by '|'. A '.' goes into an object. A null counts as absent. */
static const json_t *look_up(const json_t *config, const char *keys)
{
    const json_t *value = config;
    for (const char *key = keys;; key++) {
        const size_t length = strcspn(key, ".|");
        value = json_object_getn(value, key, length);
        key += length;
        if (*key == '.')
            continue;
        if (value && !json_is_null(value))
            return value;
        if (*key == '\0')
            return NULL;
        value = config;
    }
}

static double refuse(struct reader *reader, const char *keys, const char *why)
{
    if (!reader->failed)
        error_set(reader->error, RECURD_INVALID, "%.*s %s", (int)strcspn(keys, "|"), keys, why);
    reader->failed = true;
    return 1;
}

/* Some configs have a list, with an entry for each layer, and some have "auto". */
static double number(struct reader *reader, const char *keys, double fallback)
{
    const json_t *value = look_up(reader->config, keys);
    const char *text = json_string_value(value);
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

/* A hybrid's head_dim and num_heads are its attention's. */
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

/* mamba_ssm's own configs leave out what has its default. */
static void read_mamba2(struct reader *reader, struct op_shape *shape)
{
    const int32_t inner = scaled(reader, width(reader), "expand|ssm_cfg.expand", 2);
    shape->key_heads = integer(reader, "n_groups|ssm_cfg.ngroups", 1);
    shape->key_dim = integer(reader, "state_size|ssm_cfg.d_state", 128);
    shape->value_dim = integer(reader, "head_dim|ssm_cfg.headdim", 64);
    shape->value_heads = inner / shape->value_dim;
    shape->conv_width = integer(reader, "conv_kernel|ssm_cfg.d_conv", 4);
}

/* A head's size goes before the count of heads, which some configs leave at a default. */
static void read_rwkv(struct reader *reader, struct op_shape *shape)
{
    const int32_t hidden = width(reader);
    const int32_t keys =
        integer(reader, "attention_hidden_size", scaled(reader, hidden, "expand_k", 1));
    const int32_t values =
        integer(reader, "value_dim|attention_hidden_size", scaled(reader, hidden, "expand_v", 1));
    const int32_t head = integer(reader, "head_size|head_dim", 0);
    const int32_t heads = head && head <= keys ? keys / head : integer(reader, "num_heads", NEEDED);
    shape->key_heads = shape->value_heads = heads;
    shape->key_dim = keys / heads;
    shape->value_dim = values / heads;
    shape->spare_bytes = PRESET_SHIFT_BYTES(hidden);
}

static int32_t short_convolution(struct reader *reader)
{
    const bool has_one = json_is_true(look_up(reader->config, "use_short_conv"));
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
}

static void read_product(struct reader *reader, struct op_shape *shape)
{
    read_fla_by_head(reader, shape);
    shape->householders = integer(reader, "num_householder", 1);
}

/* The others give all heads' share of the model's width. */
static void read_fla_by_width(struct reader *reader, struct op_shape *shape)
{
    shape->key_heads = shape->value_heads = integer(reader, "num_heads", NEEDED);
    shape->key_dim = scaled(reader, width(reader), "expand_k", NEEDED) / shape->key_heads;
    shape->value_dim = scaled(reader, width(reader), "expand_v", NEEDED) / shape->key_heads;
    shape->conv_width = short_convolution(reader);
}

static const struct family {
    const char *model_type;
    const char *telltale; /* keys, any of which marks the family whatever its model_type */
    enum op_kind kind;
    void (*read)(struct reader *reader, struct op_shape *shape);
    int32_t attention_interval; /* unless the config says: every so many layers, one is attention */
} families[] = {
    {"qwen3_5", "linear_num_value_heads", OP_GATED_DELTA_RULE, read_qwen, 4},
    {"kimi_linear", "linear_attn_config|linear_num_heads|kda_safe_gate", OP_KDA, read_kimi, 0},
    {"bamba", "mamba_n_heads|mamba_num_heads|n_mamba_heads", OP_MAMBA2, read_hybrid_mamba2, 0},
    {"mamba2", NULL, OP_MAMBA2, read_mamba2, 0},
    {"rwkv6", NULL, OP_RWKV6, read_rwkv, 0},
    {"rwkv7", NULL, OP_RWKV7, read_rwkv, 0},
    {"gated_deltanet", NULL, OP_GATED_DELTA_RULE, read_fla_by_head, 0},
    {"gated_deltaproduct", NULL, OP_GATED_DELTA_PRODUCT, read_product, 0},
    {"kda", NULL, OP_KDA, read_fla_by_head, 0},
    {"delta_net", NULL, OP_GATED_DELTA_RULE, read_fla_by_width, 0},
    {"gla", NULL, OP_GLA, read_fla_by_width, 0},
    {"retnet", NULL, OP_SIMPLE_GLA, read_fla_by_width, 0},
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

static int32_t count_layers(struct reader *reader, const struct family *family)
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
        const int32_t interval =
            integer(reader, "full_attention_interval|layer_group_size", family->attention_interval);
        const json_t *attention = look_up(config, "attn_layer_indices|attn_layer_idx|attn.layers");
        count = all - (interval ? all / interval : (int32_t)json_array_size(attention));
    }
    return count;
}

recurd_status preset_from_config(const json_t *config, struct preset *preset, struct error *error)
{
    const json_t *nested = look_up(config, "text_config|llm_config|language_config");
    struct reader reader = {nested && find_family(nested) ? nested : config, error, false};
    const struct family *family = find_family(reader.config);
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
    *preset = (struct preset){.shape.kind = family->kind};
    family->read(&reader, &preset->shape);
    preset->layers = count_layers(&reader, family);
    return reader.failed ? RECURD_INVALID : RECURD_OK;
}
