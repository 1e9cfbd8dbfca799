/*
 * Moves bytes between the host and a sequence's slot. These calls wait for the device, so they run
 * on a worker, one at a time, while the loop holds the sequence's ticket for them.
 * A failed write may leave the layer half written, so its caller then poisons the layer.
 */
#ifndef CACHE_MEMORY_TRANSFER_H
#define CACHE_MEMORY_TRANSFER_H

#include "cache/objects/sequence.h"
#include "kernels/advance.h"

struct transfer {
    struct pool *pool;
    struct device_stream *stream;
    struct device_event *event;
};

/* The transfer must be destroyed even if this fails. */
recurd_status transfer_init(struct transfer *transfer, struct device *device, struct pool *pool,
                            struct error *error);
void transfer_destroy(struct transfer *transfer);

/* Queues the folding of one layer's ring into its block. `progress` may be NULL. */
recurd_status transfer_fold(const struct transfer *transfer, const struct op_shape *shape,
                            void *block, void *ring, struct advance_progress *progress,
                            struct error *error);

/*
 * `state` receives fp32, and need not be aligned. `*position` is the one kept on the device.
 * RECURD_POISONED if the state turns non-finite as its ring is folded in.
 */
recurd_status transfer_read(struct transfer *transfer, const struct sequence *sequence,
                            int32_t layer, const struct layer_part *part, void *state,
                            int64_t *position, struct error *error);

/* Every layer's position. No ticket is needed: the pool never shrinks, so any slot is readable. */
recurd_status transfer_read_progress(struct transfer *transfer, const struct slot *slot,
                                     int32_t layers, struct advance_progress *progress,
                                     struct error *error);

/*
 * `state` has any type, and the part's shape. A state comes with its position, empties the ring,
 * and clears the rest of a layer that has a fault.
 */
recurd_status transfer_write(struct transfer *transfer, const struct sequence *sequence,
                             int32_t layer, const struct layer_part *part,
                             const struct tensor *state, int64_t position, struct error *error);

/*
 * Waits for all that the stream holds, even if queueing some of it failed with `queued`: until then
 * the device may be using the memory. Returns the first failure.
 */
recurd_status transfer_await(struct device_stream *stream, struct device_event *event,
                             recurd_status queued, struct error *error);

#endif
