#include "protocol/ops/cut.h"

#include "protocol/base/size.h"

#include <stdbool.h>

int32_t cut_next(int32_t left, int32_t most)
{
    if (left <= most)
        return left;
    if (most < CUT_CHUNK_TOKENS)
        return most;
    const size_t longest = (size_t)(most - most % CUT_CHUNK_TOKENS);
    const size_t pieces = ((size_t)left + longest - 1) / longest;
    const int32_t even =
        (int32_t)size_round_up(((size_t)left + pieces - 1) / pieces, CUT_CHUNK_TOKENS);
    const bool starves_last = left - even < CUT_CHUNK_TOKENS && even > CUT_CHUNK_TOKENS;
    return starves_last ? even - CUT_CHUNK_TOKENS : even;
}
