/*
 * The routes of `recurd-bench paths`: the ways to take a model one step on, each as a caller would
 * write it.
 *
 * A measurement opens new sequences, checks their outputs after two steps, times bursts of steps by
 * the host's clock, and checks the daemon's positions. It fails if a call does or a check is wrong,
 * and leaves nothing behind unless it timed out.
 */
#ifndef CLIENTS_BENCH_LOAD_ROUTES_H
#define CLIENTS_BENCH_LOAD_ROUTES_H

#include "clients/bench/harness/connection.h"

struct route {
    const char *key;
    const char *title;
    enum path path;
    bool in_graph;       /* the step is recorded once, and replayed */
    queue_work_fn *step; /* takes every layer one step on; work may be left in the stream */
};

enum {
    DECODE_ATTACHED_GRAPH = 4,
    DECODE_PRIVATE_GRAPH,
    DECODE_ROUTE_COUNT,
    PREFILL_ROUTE_COUNT = 3 /* of which the first is the kernels alone */
};

extern const struct route decode_routes[DECODE_ROUTE_COUNT];
extern const struct route prefill_routes[PREFILL_ROUTE_COUNT];

struct route_measurement {
    const struct route *route;
    int32_t batch;
    int32_t length;      /* tokens of each sequence in a step */
    int32_t extra_steps; /* taken after the timing, before the positions are checked */

    /* The results. */
    double layer_us;
    double output_error;
    int64_t position; /* at which the daemon has every layer of every sequence; 0 if private */
};

/* The session has its inputs and its device. */
recurd_status route_measure(struct session *session, struct route_measurement *measurement,
                            struct error *error);

#endif
