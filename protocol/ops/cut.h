/* Where a long row of tokens is cut, by a client that splits it and a daemon that slices it. */
#ifndef PROTOCOL_OPS_CUT_H
#define PROTOCOL_OPS_CUT_H

#include <stdint.h>

enum {
    CUT_CHUNK_TOKENS = 64, /* cuts fall where the chunked kernels' chunks end */
    CUT_DETERMINISTIC_TOKENS = 2 * CUT_CHUNK_TOKENS
};

/*
 * How many of the `left` tokens the next piece takes, if it can take `most`. Pieces are about
 * equal, so that the last is not too short for context parallelism. If `most` is at least
 * CUT_DETERMINISTIC_TOKENS, no cut leaves less than a chunk, and so none changes a deterministic
 * model's results.
 */
int32_t cut_next(int32_t left, int32_t most);

#endif
