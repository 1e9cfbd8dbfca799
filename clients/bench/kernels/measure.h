/* Everything that is found out about one case. */
#ifndef CLIENTS_BENCH_KERNELS_MEASURE_H
#define CLIENTS_BENCH_KERNELS_MEASURE_H

#include "clients/bench/kernels/check.h"

struct measurement {
    const char *kernel;
    double time_us; /* per layer */
    double gb_per_s;
    struct check check;             /* of no heads if checks are off */
    struct advance_profile profile; /* of no stages unless asked for */
};

recurd_status measure_case(struct workbench *bench, const struct bench_case *measured,
                           struct measurement *measurement, struct error *error);

#endif
