/*
 * A device with the tensors of every case. They are sized once for the largest case, and each case
 * uses their beginning, so gigabytes are generated and uploaded only once.
 */
#ifndef CLIENTS_BENCH_KERNELS_WORKBENCH_H
#define CLIENTS_BENCH_KERNELS_WORKBENCH_H

#include "clients/bench/kernels/settings.h"

enum stock_kind {
    /* The inputs come first, in the order of enum op_input. */
    STOCK_INITIAL = OP_INPUT_COUNT,
    STOCK_OUTPUT,
    STOCK_FINAL, /* for a decode, the pool */
    STOCK_CU_SEQLENS,
    STOCK_SLOTS,
    STOCK_SLOT_OFFSETS,
    STOCK_WORKSPACE,
    STOCK_COUNT
};

struct stock {
    char *device;
    char *host; /* a copy, for the inputs and the initial states */
    size_t bytes;
};

struct workbench {
    const struct kernel_settings *settings;
    struct device *device;
    struct device_stream *stream;
    struct device_event *event;
    struct stock stocks[STOCK_COUNT];
    void *readback;                /* pinned, as large as the outputs, if there are checks */
    struct op_shape generated_for; /* with one head */
    char gates[OP_MAX_HEADS + 1];  /* the loaded case's synth_gate for each value head */
};

/* Close it after a failure too. */
recurd_status workbench_open(struct workbench *bench, const struct kernel_settings *settings,
                             struct error *error);
void workbench_close(struct workbench *bench);

/* Puts a case's inputs and states in place, and waits for that. */
recurd_status workbench_load(struct workbench *bench, const struct bench_case *loaded,
                             struct error *error);

/* Makes the workspace at least this large. */
recurd_status workbench_reserve_workspace(struct workbench *bench, size_t bytes,
                                          struct error *error);

/* One layer of a case (0 for a prefill), with device addresses or with the host copies' inputs. */
struct advance workbench_advance(const struct workbench *bench, const struct bench_case *loaded,
                                 int32_t layer, bool on_host);

recurd_status workbench_wait(struct workbench *bench, struct error *error);

/* Of one layer. */
size_t workbench_output_bytes(const struct workbench *bench, const struct bench_case *loaded);

/* What one layer must read and write, at the least. */
size_t workbench_traffic_bytes(const struct workbench *bench, const struct bench_case *loaded);

#endif
