/* Runs a trial's batch one sequence at a time, in pieces. */
#ifndef TESTS_KERNELS_PIECES_H
#define TESTS_KERNELS_PIECES_H

#include "tests/kernels/trial.h"

/*
 * Cuts every `piece_tokens` where a deterministic advance allows, or as the case says if that is 0.
 * Each piece is planned for its own length. The trial's cu_seqlens on the device are overwritten.
 */
void pieces_run(struct trial *trial, struct advance_choice choice, int32_t piece_tokens);

/* Plans an advance, launches it with a workspace of its own, and waits. */
void pieces_launch(struct rig *rig, const struct advance *advance, struct advance_choice choice);

#endif
