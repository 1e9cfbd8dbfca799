/*
 * The cases that `recurd-bench kernels` times, and the CSV file that lists them.
 *
 * A row has key_heads, value_heads and lengths, and perhaps op, key_dim, value_dim and
 * num_householder. A column NAME_us holds a peer's times, and other columns are passed over. A bad
 * shape, length or cell is RECURD_INVALID.
 */
#ifndef CLIENTS_BENCH_KERNELS_CASE_FILE_H
#define CLIENTS_BENCH_KERNELS_CASE_FILE_H

#include "clients/bench/harness/csv.h"
#include "kernels/reference/lengths.h"
#include "protocol/ops/op.h"

enum {
    CASE_MAX_PEERS = 16
};

struct bench_case {
    struct op_shape shape;
    struct lengths lengths;
    int32_t decode_layers;          /* 0 for a prefill */
    double peer_us[CASE_MAX_PEERS]; /* 0 where there is no time */
};

/* It starts as all zero, and needs freeing after a failure too. */
struct case_list {
    struct bench_case *cases;
    size_t count;
    struct csv_name peers[CASE_MAX_PEERS]; /* without "_us" */
    int peer_count;
};

/* Completes and checks the shape, parses `lengths` into the case, and appends it. */
recurd_status case_list_add(struct case_list *list, struct bench_case added, const char *lengths,
                            struct error *error);

/* Appends a file's rows; "-" is standard input. `defaults` supplies what a row leaves out. */
recurd_status case_list_read(struct case_list *list, const char *path,
                             const struct op_shape *defaults, struct error *error);

void case_list_free(struct case_list *list);

#endif
