/* One batch by one route: new sequences, tensors in the route's kind of memory, and timed steps. */
#ifndef CLIENTS_BENCH_PATHS_RUN_H
#define CLIENTS_BENCH_PATHS_RUN_H

#include "clients/bench/paths/stage.h"

struct run;

enum run_memory {
    RUN_OWN_HOST,
    RUN_OWN_DEVICE,
    RUN_HOST_BUFFER,
    RUN_DEVICE_BUFFER
};

enum run_states {
    RUN_PRIVATE, /* in this process's memory, with no daemon */
    RUN_SERVED,
    RUN_LEASED
};

struct route {
    const char *key;
    const char *title;
    enum run_memory memory;
    enum run_states states;
    bool graph; /* the step is recorded once and replayed */

    /* Takes every layer one step on. Work may be left in the stage's stream. */
    recurd_status (*step)(struct run *run, struct error *error);
};

/* Set the first five and clear the rest. */
struct run {
    struct stage *stage;
    const struct route *route;
    int32_t batch;
    int32_t length;      /* tokens of each sequence in a step */
    int32_t extra_steps; /* taken after the timing, before the positions are checked */

    recurd_tensor inputs[STAGE_INPUTS];
    char *outputs; /* one for each layer */
    size_t output_bytes;
    size_t output_stride;
    recurd_buffer *buffer;
    void *tensors;

    recurd_sequence **sequences;
    int32_t opened;
    int32_t *host_lists; /* cu_seqlens, and then the slots */
    int32_t *lists;      /* the same on the device */
    float *states;       /* private ones: [layers, batch, ...] */
    void *scratch;       /* of RUN_SCRATCH_BYTES on the device */
    struct device_graph *graph;
    int64_t steps;
};

enum {
    RUN_SCRATCH_BYTES = 48 << 20
};

struct run_result {
    double layer_us;
    double output_error;
    int64_t position; /* at which the daemon has every layer of every sequence; 0 if private */
};

/* Fails if the sampled outputs or the daemon's positions are wrong. Leaves nothing behind. */
recurd_status run_measure(struct run *run, struct run_result *result, struct error *error);

#endif
