/* recurd-bench load: measures a running daemon through librecurd. */
#ifndef CLIENTS_BENCH_LOAD_LOAD_H
#define CLIENTS_BENCH_LOAD_LOAD_H

#include "clients/bench/visit.h"

struct load {
    const char *url; /* NULL for the default */
    struct op_shape shape;
    recurd_dtype dtype;
    int32_t layers;
    int32_t decode_streams;
    int32_t prefill_streams;
    int32_t batch;          /* sequences in a decode stream */
    int32_t prompt_tokens;  /* that each of them takes in before it decodes */
    int32_t prefill_tokens; /* in a prefill stream's request */
    int32_t requests;       /* for each stream; 0 goes on for `seconds` */
    int32_t seed;
    double seconds;
    bool verify;
    bool overhead;
    bool json;
    bool help;
    char model[VISIT_NAME_BYTES]; /* a name of this run's own, and the prefix of its sequences' ids
                                   */
};

/* Each adds its figures to `report`. The model is defined. */
recurd_status load_traffic(const struct load *load, json_t *report, struct error *error);
void load_print_traffic(const json_t *report);

struct echo;
recurd_status load_overhead(const struct load *load, struct echo *echo, json_t *report,
                            struct error *error);
void load_print_overhead(const json_t *report);

#endif
