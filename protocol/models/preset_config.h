/*
 * Reads a model's recurrent layers from its parsed config.json.
 *
 * A family is recognised by its model_type, or by keys that it alone has, so that its later members
 * need no change here. A key that is left out has the default of the model's own library. An
 * unknown family is RECURD_UNSUPPORTED; a bad key, or a missing one with no default,
 * RECURD_INVALID.
 */
#ifndef PROTOCOL_MODELS_PRESET_CONFIG_H
#define PROTOCOL_MODELS_PRESET_CONFIG_H

#include "protocol/models/preset.h"

#include <jansson.h>

/* The spare bytes of an RWKV block: two fp32 vectors, one for each of its token shifts. */
#define PRESET_SHIFT_BYTES(width) (2 * (width) * (int32_t)sizeof(float))

enum {
    PRESET_KV_ELEMENT_BYTES = 2
};

/* The caller checks the resulting shape. */
recurd_status preset_from_config(const json_t *config, struct preset *preset, struct error *error);

#endif
