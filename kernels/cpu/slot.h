/*
 * Finds a sequence's tokens and its slot's parts, from the arrays that steer an advance. They are
 * read when a job runs, not when it is queued. Nothing here fails: a bad slot is padding.
 */
#ifndef KERNELS_CPU_SLOT_H
#define KERNELS_CPU_SLOT_H

#include "kernels/advance.h"

enum {
    SLOT_PADDING = -1
};

/* One sequence of an advance. */
struct member {
    int32_t slot;  /* its own, which has its window and ring; or SLOT_PADDING */
    int32_t start; /* the slot with its initial state, or SLOT_PADDING to start from zero */
    bool has_initial;
    int32_t accepted; /* tokens of its last draft; 0 if the advance does not say */
    int32_t first;    /* it takes the packed rows from `first` up to `end` */
    int32_t end;
};

/* An advance without tokens, such as a fold, needs no cu_seqlens. */
struct member slot_member(const struct advance *advance, int32_t sequence);

/* The slot for the state after a draft's token, or SLOT_PADDING. */
int32_t slot_of_token(const struct advance *advance, int32_t sequence, int32_t token);

/* The slot that takes a member's checkpoint, or SLOT_PADDING if it leaves none. */
int32_t slot_of_checkpoint(const struct advance *advance, int32_t sequence,
                           const struct member *member);

/*
 * A slot's part, given slot 0's at `base`; NULL if that is, or for padding. `own_stride` is in
 * bytes, and 0 if the part lies at the states' offsets.
 */
char *slot_part(const struct advance_states *states, const void *base, int64_t own_stride,
                int32_t slot);

/* Reads some channels of a row of the member's initial window, as zeros if it has none. */
void slot_read_window(const struct advance *advance, const struct member *member, int32_t row,
                      int32_t channel, float *to, int32_t count);

void slot_write_window(const struct advance *advance, int32_t slot, int32_t row, int32_t channel,
                       const float *from, int32_t count);

#endif
