/*
 * The cases to time. In a file, each is a row with key_heads, value_heads and lengths, and perhaps
 * op, key_dim, value_dim and num_householder. A column NAME_us holds a peer's times; other columns
 * are passed over.
 */
#ifndef CLIENTS_BENCH_KERNELS_CASE_FILE_H
#define CLIENTS_BENCH_KERNELS_CASE_FILE_H

#include "kernels/reference/lengths.h"
#include "protocol/ops/op.h"

enum {
    CASE_MAX_PEERS = 16,
    CASE_NAME_BYTES = 48
};

struct bench_case {
    struct op_shape shape;
    struct lengths lengths;
    int32_t decode_layers;          /* 0 for a prefill */
    double peer_us[CASE_MAX_PEERS]; /* 0 where there is no time */
};

/* It starts as all zero. */
struct case_list {
    struct bench_case *cases;
    size_t count;
    char peers[CASE_MAX_PEERS][CASE_NAME_BYTES]; /* without "_us" */
    int peer_count;
};

/* Completes and checks the shape, parses `lengths` into the case, and appends it. */
recurd_status case_list_add(struct case_list *list, struct bench_case added, const char *lengths,
                            struct error *error);

/* Appends a file's rows. `defaults` supplies what the file has no column for. */
recurd_status case_list_read(struct case_list *list, const char *path,
                             const struct op_shape *defaults, struct error *error);

void case_list_free(struct case_list *list);

#endif
