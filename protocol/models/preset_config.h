/* Reads a model's recurrent layers from the text of its config.json. */
#ifndef PROTOCOL_MODELS_PRESET_CONFIG_H
#define PROTOCOL_MODELS_PRESET_CONFIG_H

#include "protocol/models/preset.h"

#include <jansson.h>

/* The spare bytes of an RWKV block: two fp32 vectors, one for each of its token shifts. */
#define PRESET_SHIFT_BYTES(width) (2 * (width) * (int32_t)sizeof(float))

/* The preset is not yet checked. */
recurd_status preset_from_config(const json_t *config, struct preset *preset, struct error *error);

#endif
