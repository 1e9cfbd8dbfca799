#include "clients/c/split.h"

#include "protocol/size.h"

#include <string.h>

enum {
    ROW_BYTES = 80,   /* a claim and its entry in cu_seqlens, apart from the id */
    CHUNK_TOKENS = 64 /* cuts fall where the chunked kernels' chunks end */
};

static int32_t row_start(const struct split *split, size_t row)
{
    return command_row_start(split->whole, split->tokens, row);
}

static size_t row_bytes(const struct split *split, size_t row)
{
    const char *id = ((const struct claim *)split->whole->sequences.items)[row].id;
    return ROW_BYTES + (id ? strlen(id) : 0);
}

/* Equal parts, of at least one token: if that is too much, the send says so. */
static int32_t part_of_row(const struct split *split, size_t row, size_t left)
{
    const size_t room = split->room_bytes - size_min(split->room_bytes, row_bytes(split, row));
    size_t most = room > split->token_bytes ? room / split->token_bytes : 1;
    if (most > CHUNK_TOKENS && left > most)
        most -= most % CHUNK_TOKENS;
    const size_t parts = left > most ? (left + most - 1) / most : 1;
    const size_t even = size_round_up((left + parts - 1) / parts, CHUNK_TOKENS);
    return (int32_t)size_min(left, size_min(even, most));
}

bool split_next(const struct split *split, struct piece *piece)
{
    const size_t row_count = split->whole->sequences.count;
    const int32_t token = piece->first_token + piece->tokens;
    size_t row = piece->first_row + piece->rows;
    const bool continues = token < row_start(split, row);
    row -= continues;
    if (row == row_count)
        return false;

    *piece = (struct piece){.first_row = row, .first_token = token};
    for (size_t bytes = 0; !continues && row < row_count && piece->rows < split->max_rows; row++) {
        const int32_t tokens = row_start(split, row + 1) - row_start(split, row);
        bytes += row_bytes(split, row) + (size_t)tokens * split->token_bytes;
        if (bytes > split->room_bytes)
            break;
        piece->rows++;
        piece->tokens += tokens;
    }
    if (piece->rows == 0) {
        piece->rows = 1;
        piece->tokens = part_of_row(split, row, (size_t)(row_start(split, row + 1) - token));
    }
    return true;
}
