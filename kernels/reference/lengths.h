/* The lengths of a packed batch, written as "1024+7168" or "8x1024" or "2x4096+62x1". */
#ifndef KERNELS_REFERENCE_LENGTHS_H
#define KERNELS_REFERENCE_LENGTHS_H

#include "protocol/base/error.h"

#include <stdint.h>

enum {
    LENGTHS_MAX_SEQUENCES = 65536
};

struct lengths {
    int32_t *cu_seqlens; /* [sequences + 1], owned */
    int32_t sequences;
    int32_t tokens;
    int32_t shortest;
    int32_t longest;
};

/* After a failure there is nothing to free. */
recurd_status lengths_parse(const char *text, struct lengths *lengths, struct error *error);
void lengths_free(struct lengths *lengths);

#endif
