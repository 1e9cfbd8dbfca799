#include "protocol/models/preset.h"

#include "protocol/base/limits.h"
#include "protocol/base/text_file.h"
#include "protocol/models/preset_config.h"

#include <ctype.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

enum {
    MAX_CONFIG_BYTES = 16 << 20 /* those of quantized models list every tensor */
};

#define SHAPE(op, hk, hv, k, v)                                                                    \
    .kind = (op), .key_heads = (hk), .value_heads = (hv), .key_dim = (k), .value_dim = (v)

#define KV(layers, heads, dim) ((int64_t)(layers) * (heads) * (dim)*2 * PRESET_KV_ELEMENT_BYTES)

static const struct {
    const char *name;
    struct preset preset;
} known[] = {
    {"qwen3.5-0.8b",
     {{SHAPE(OP_GATED_DELTA_RULE, 16, 16, 128, 128), .conv_width = 4}, 18, KV(6, 2, 256)}},
    {"qwen3.5-9b",
     {{SHAPE(OP_GATED_DELTA_RULE, 16, 32, 128, 128), .conv_width = 4}, 24, KV(8, 4, 256)}},
    {"qwen3.5-27b",
     {{SHAPE(OP_GATED_DELTA_RULE, 16, 48, 128, 128), .conv_width = 4}, 48, KV(16, 4, 256)}},
    {"qwen3.5-397b",
     {{SHAPE(OP_GATED_DELTA_RULE, 16, 64, 128, 128), .conv_width = 4}, 45, KV(15, 2, 256)}},
    {"qwen3.5-397b-tp8",
     {{SHAPE(OP_GATED_DELTA_RULE, 2, 8, 128, 128), .conv_width = 4}, 45, KV(15, 1, 256)}},
    /* Latent attention keeps one vector, of 512 + 64, in place of a key and a value. */
    {"kimi-linear-48b",
     {{SHAPE(OP_KDA, 32, 32, 128, 128), .conv_width = 4}, 20, KV(7, 1, 576) / 2}},
    {"mamba2-2.7b", {{SHAPE(OP_MAMBA2, 1, 80, 128, 64), .conv_width = 4}, 64}},
    {"rwkv6-7b", {{SHAPE(OP_RWKV6, 64, 64, 64, 64), .spare_bytes = PRESET_SHIFT_BYTES(4096)}, 32}},
    {"rwkv7-2.9b",
     {{SHAPE(OP_RWKV7, 40, 40, 64, 64), .spare_bytes = PRESET_SHIFT_BYTES(2560)}, 32}},
};

const char *preset_name(size_t index)
{
    return index < sizeof known / sizeof *known ? known[index].name : NULL;
}

static const char *skip_marks(const char *text)
{
    return text + strspn(text, "-_. \t\r\n");
}

/* Moves past `word` if the text begins with it, whatever its case and punctuation. */
static bool take_word(const char **text, const char *word)
{
    const char *rest = skip_marks(*text);
    for (; *word; word = skip_marks(word + 1), rest = skip_marks(rest + 1))
        if (tolower((unsigned char)*rest) != *word)
            return false;
    *text = rest;
    return true;
}

/* Also takes a hub's name: "OWNER/" before it, and endings that do not change the shape. */
static bool is_named(const char *name, const char *typed)
{
    static const char *const endings[] = {"a3b", "a17b", "base", "instruct", "world", "fp8", "hf"};
    const char *slash = strchr(typed, '/');
    if (slash && isalnum((unsigned char)*typed))
        typed = slash + 1;
    if (!take_word(&typed, name))
        return false;
    for (size_t i = 0; i < sizeof endings / sizeof *endings; i++)
        take_word(&typed, endings[i]);
    return *typed == '\0';
}

static recurd_status find_known(const char *source, struct preset *preset, struct error *error)
{
    for (size_t i = 0; preset_name(i); i++) {
        if (is_named(preset_name(i), source)) {
            *preset = known[i].preset;
            return RECURD_OK;
        }
    }
    error_set(error, RECURD_NOT_FOUND, "\"%.200s\" is not a file, a folder or a known model",
              source);
    for (size_t i = 0; preset_name(i); i++)
        error_offer(error, i, preset_name(i));
    return RECURD_NOT_FOUND;
}

/* Python writes Infinity and NaN, which JSON lacks. No key that is read has one, so they become 0.
 */
static void make_strict(char *text)
{
    static const char *const words[] = {"Infinity", "NaN"};
    bool quoted = false;
    for (char *at = text; *at; at++) {
        if (quoted && *at == '\\' && at[1])
            at++;
        else if (*at == '"')
            quoted = !quoted;
        for (size_t i = 0; !quoted && i < sizeof words / sizeof *words; i++) {
            if (strncmp(at, words[i], strlen(words[i])) == 0) {
                memset(at, ' ', strlen(words[i]));
                *at = '0';
            }
        }
    }
}

/* Parses a config, and frees its text. */
static recurd_status parse(char *text, struct preset *preset, struct error *error)
{
    make_strict(text);
    json_error_t cause;
    json_t *config = json_loads(text, JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, &cause);
    free(text);
    if (!config)
        return error_set(error, RECURD_INVALID, "line %d is not JSON: %s", cause.line, cause.text);
    const recurd_status status = preset_from_config(config, preset, error);
    json_decref(config);
    return status;
}

static recurd_status check_preset(struct preset *preset, struct error *error)
{
    if (preset->layers < 1 || preset->layers > LIMIT_LAYERS)
        return error_set(error, RECURD_INVALID, "it has %d recurrent layers, but must have 1 to %d",
                         preset->layers, LIMIT_LAYERS);
    preset->shape.conv_channels = preset->shape.conv_width ? op_channels(&preset->shape) : 0;
    return op_check_shape(&preset->shape, error);
}

recurd_status preset_find(const char *source, struct preset *preset, struct error *error)
{
    char path[PATH_MAX + 16] = "the config";
    char *text = NULL;
    struct stat found;
    recurd_status status;
    if (stat(source, &found) == 0) {
        snprintf(path, sizeof path, "%s%s", source, S_ISDIR(found.st_mode) ? "/config.json" : "");
        status = text_file_read(path, MAX_CONFIG_BYTES, &text, error);
    } else if (source[strspn(source, " \t\r\n")] == '{') {
        status = text_file_decode(source, strlen(source), &text, error);
    } else {
        return find_known(source, preset, error) ? error->status : check_preset(preset, error);
    }
    if (status || parse(text, preset, error) || check_preset(preset, error))
        return error_wrap(error, "%.200s", path);
    return RECURD_OK;
}

struct op_shape preset_bare(const struct preset *preset)
{
    struct op_shape shape = preset->shape;
    shape.conv_width = 0;
    shape.conv_channels = 0;
    shape.spare_bytes = 0;
    return shape;
}
