/*
 * Cuts an advance into pieces that each fit one message. Rows that fit are packed whole. A longer
 * one gets pieces of its own, so that its failure cannot leave a neighbour half done.
 */
#ifndef CLIENTS_C_ADVANCE_SPLIT_H
#define CLIENTS_C_ADVANCE_SPLIT_H

#include "protocol/wire/command.h"

struct piece {
    size_t first_row;
    size_t rows;
    int32_t first_token;
    int32_t tokens;
};

struct split {
    const struct advance_entry *whole; /* its lengths have been checked */
    int32_t tokens;
    size_t token_bytes;    /* 0 on the shared path */
    size_t sequence_bytes; /* of parameters that each sequence has its own of */
    size_t room_bytes;     /* of a message, for rows and their tokens */
    size_t max_rows;
};

/* Whether messages are large enough for cuts that leave every bit of the results as it is. */
recurd_status split_check_deterministic(const struct split *split, struct error *error);

/* Moves `piece`, which starts as all zero, to the next. Returns false after the last. */
bool split_next(const struct split *split, struct piece *piece);

#endif
