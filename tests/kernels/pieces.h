/* Runs a trial's batch one sequence at a time, cut where a deterministic advance allows. */
#ifndef TESTS_KERNELS_PIECES_H
#define TESTS_KERNELS_PIECES_H

#include "tests/kernels/trial.h"

/* Each piece is planned for its own length. The trial's cu_seqlens on the device are overwritten.
 */
void pieces_run(struct trial *trial, struct advance_choice choice, int32_t piece_tokens);

#endif
