/* The ways to take a step, each as a caller would write it. */
#ifndef CLIENTS_BENCH_PATHS_ROUTES_H
#define CLIENTS_BENCH_PATHS_ROUTES_H

#include "clients/bench/paths/run.h"

enum decode_route {
    DECODE_INLINE,
    DECODE_SHARED_HOST,
    DECODE_SHARED_DEVICE,
    DECODE_ATTACHED,
    DECODE_ATTACHED_GRAPH,
    DECODE_PRIVATE_GRAPH,
    DECODE_ROUTE_COUNT
};

enum prefill_route {
    PREFILL_PRIVATE_GRAPH,
    PREFILL_PIPELINED,
    PREFILL_ONE_REQUEST,
    PREFILL_ROUTE_COUNT
};

extern const struct route decode_routes[DECODE_ROUTE_COUNT];
extern const struct route prefill_routes[PREFILL_ROUTE_COUNT];

#endif
