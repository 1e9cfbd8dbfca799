/* The small model that the seeds of state files are of, and that the target reads them as. */
#ifndef TESTS_FUZZ_SAMPLE_SLOT_H
#define TESTS_FUZZ_SAMPLE_SLOT_H

#include "protocol/formats/state_file.h"

enum {
    SAMPLE_LAYERS = 2,
    SAMPLE_BLOCK_BYTES = 256,
    SAMPLE_SLOT_BYTES = 3 * SAMPLE_BLOCK_BYTES
};

static const struct state_layer sample_layers[SAMPLE_LAYERS] = {
    {{OP_GATED_DELTA_RULE, 1, 2, 2, 3}, SAMPLE_BLOCK_BYTES, .position = 2},
    {{OP_GATED_DELTA_RULE, 1, 1, 2, 2, .conv_width = 2, .conv_channels = 6, .spare_bytes = 8,
      .state_type = RECURD_BF16},
     2 * SAMPLE_BLOCK_BYTES,
     .position = 2},
};

static const struct state_slot sample_slot = {"m", "r", sample_layers, SAMPLE_LAYERS,
                                              SAMPLE_SLOT_BYTES};

#endif
