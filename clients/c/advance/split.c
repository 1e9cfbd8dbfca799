#include "clients/c/advance/split.h"

#include "protocol/base/size.h"
#include "protocol/ops/cut.h"

#include <string.h>

enum {
    ROW_BYTES = 80 /* a claim and its entry in cu_seqlens, apart from the id */
};

static int32_t row_start(const struct split *split, size_t row)
{
    return command_row_start(split->whole, split->tokens, row);
}

static size_t row_bytes(const struct split *split, size_t row)
{
    const char *id = ((const struct claim *)split->whole->sequences.items)[row].id;
    return ROW_BYTES + split->sequence_bytes + (id ? strlen(id) : 0);
}

/* The row's tokens that fit one message. At least one: if that is too much, the send fails. */
static int32_t most_of_row(const struct split *split, size_t row)
{
    const size_t room = split->room_bytes - size_min(split->room_bytes, row_bytes(split, row));
    if (split->token_bytes == 0)
        return INT32_MAX;
    return room > split->token_bytes ? (int32_t)size_min(room / split->token_bytes, INT32_MAX) : 1;
}

recurd_status split_check_deterministic(const struct split *split, struct error *error)
{
    for (size_t row = 0; row < split->whole->sequences.count; row++) {
        const int32_t most = most_of_row(split, row);
        if (row_start(split, row + 1) - row_start(split, row) > most &&
            most < CUT_DETERMINISTIC_TOKENS)
            return error_set(error, RECURD_TOO_LARGE,
                             "a deterministic model's chunk is split into pieces of at least %d "
                             "tokens, but a message holds %d; raise the daemon's "
                             "--max-message-size, or use shared buffers",
                             CUT_DETERMINISTIC_TOKENS, most);
    }
    return RECURD_OK;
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
        piece->tokens = cut_next(row_start(split, row + 1) - token, most_of_row(split, row));
    }
    return true;
}
