/*
 * Models by name: the recurrent layers of a known model, or of a Hugging Face config.json.
 *
 * A source that is neither is RECURD_NOT_FOUND, with the known names. A config that cannot be read,
 * or whose shape no kernel takes, fails with a message that names the file and the key.
 */
#ifndef PROTOCOL_MODELS_PRESET_H
#define PROTOCOL_MODELS_PRESET_H

#include "protocol/ops/op.h"

/* A model's recurrent layers, which are all alike. `layers` does not count attention. */
struct preset {
    struct op_shape shape; /* including the model's convolution and token shift */
    int32_t layers;
    int64_t kv_bytes; /* that its attention layers keep of each token, at 16 bits; 0 if unknown */
};

/* The names of the known models, in turn, and then NULL. */
const char *preset_name(size_t index);

/*
 * `source` is a known model, such as "qwen3.5-9b" or "Qwen/Qwen3.5-9B"; or the path of a
 * config.json or of its folder; or, if it begins with '{', that file's text. A path that exists
 * goes before a name.
 */
recurd_status preset_find(const char *source, struct preset *preset, struct error *error);

/* The shape without its convolution and spare bytes. */
struct op_shape preset_bare(const struct preset *preset);

#endif
