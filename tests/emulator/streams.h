#ifndef TESTS_EMULATOR_STREAMS_H
#define TESTS_EMULATOR_STREAMS_H

#include "tests/emulator/block.h"

#include <cuda_runtime_api.h>

/* Queues a copy of the grid. Any thread may call it. */
cudaError_t stream_launch(cudaStream_t stream, const struct grid *grid);

#endif
