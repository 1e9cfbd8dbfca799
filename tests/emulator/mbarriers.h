/* Hopper's barriers in shared memory, which count arrivals and the bytes of copies. */
#ifndef TESTS_EMULATOR_MBARRIERS_H
#define TESTS_EMULATOR_MBARRIERS_H

#include "tests/emulator/block.h"

/* The barrier at a shared address. Faults if none has been initialised there. */
struct mbarrier *mbarrier_at(struct warp *warp, int lane, uint32_t address);

/* Starts a copy of 16 bytes to shared memory. They are NaN until a warp waits at the barrier. */
void mbarrier_send(struct warp *warp, int lane, struct mbarrier *barrier, char *to,
                   const void *data);

/* Orders all that the warp has done before the end of the barrier's phase. */
void mbarrier_publish(struct warp *warp, struct mbarrier *barrier);

#endif
