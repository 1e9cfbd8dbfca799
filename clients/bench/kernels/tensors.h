/*
 * The tensors of the case that is being timed, on the device.
 *
 * Each case uses the beginning of the same buffers, which only grow, so gigabytes of inputs are not
 * generated and uploaded again for every case. Loading fails if a case does not fit; the next case
 * can still be loaded.
 */
#ifndef CLIENTS_BENCH_KERNELS_TENSORS_H
#define CLIENTS_BENCH_KERNELS_TENSORS_H

#include "clients/bench/harness/queue.h"
#include "clients/bench/kernels/settings.h"

enum buffer_kind {
    /* The inputs come first, in the order of enum op_input. */
    BUFFER_INITIAL = OP_INPUT_COUNT,
    BUFFER_CU_SEQLENS,
    BUFFER_SLOTS,
    BUFFER_SLOT_OFFSETS,
    BUFFER_OUTPUT, /* this and the later ones have no copy on the host */
    BUFFER_FINAL,  /* for a decode, the pool */
    BUFFER_WORKSPACE,
    BUFFER_COUNT
};

struct buffer {
    char *device;
    char *host;
    size_t bytes;
    size_t generated_bytes; /* of inputs that later cases can use again */
};

/* Set `settings`, open `queue`, and clear the rest. */
struct tensors {
    const struct kernel_settings *settings;
    struct queue queue;
    struct buffer buffers[BUFFER_COUNT];
    struct op_shape generated_for; /* with one head */

    /* The loaded case. */
    const struct bench_case *loaded;
    int32_t layers;                     /* 1 for a prefill */
    char gates[OP_MAX_HEADS + 1];       /* the synth_gate of each value head */
    struct advance first;               /* the advance of layer 0 */
    size_t input_bytes[OP_INPUT_COUNT]; /* of one layer, like the next two */
    size_t output_bytes;
    size_t ring_bytes;
};

/* Closes the queue too. */
void tensors_free(struct tensors *tensors);

/* Puts a case's inputs and states in place, and waits for that. */
recurd_status tensors_load(struct tensors *tensors, const struct bench_case *loaded,
                           struct error *error);

/* Makes a buffer at least this large. Growing loses its contents; the queue reports a failure. */
struct buffer *tensors_reserve(struct tensors *tensors, int kind, size_t bytes);

/* One layer of the loaded case. With `on_host`, its inputs and cu_seqlens are the host's copies. */
struct advance tensors_advance(const struct tensors *tensors, int32_t layer, bool on_host);

/* What one layer must read and write, at the least. */
size_t tensors_traffic_bytes(const struct tensors *tensors);

#endif
