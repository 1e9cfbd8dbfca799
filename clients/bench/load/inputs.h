/* What a run's callers share: seeded tensors, the model that holds the learned ones, a device. */
#ifndef CLIENTS_BENCH_LOAD_INPUTS_H
#define CLIENTS_BENCH_LOAD_INPUTS_H

#include "clients/bench/load/load.h"
#include "kernels/advance.h"

enum {
    INPUTS_STARTS = 251 /* a request starts at one of this many rows, so that requests differ */
};

struct inputs {
    const struct load *load;
    struct advance advance; /* the shape, the options, and every row, in host memory */
    recurd_option options[1];
    size_t option_count;
    int32_t *prefix;       /* the ids of the tokens that conversations share */
    struct device *device; /* the daemon's, once a caller has needed it */
};

/* `inputs` needs freeing after a failure too. */
recurd_status inputs_make(struct inputs *inputs, const struct load *load, struct error *error);
void inputs_free(struct inputs *inputs);

recurd_status inputs_define(const struct inputs *inputs, recurd_client *client,
                            struct error *error);

/* Of one token; 0 for a parameter, or a tensor that is not sent. */
size_t inputs_row_bytes(const struct inputs *inputs, enum op_input input);
size_t inputs_output_row_bytes(const struct inputs *inputs);

/* Describes `tokens` rows from `row` on, of copies that start at `bases`. Returns how many. */
size_t inputs_describe(const struct inputs *inputs, const char *const bases[OP_INPUT_COUNT],
                       int32_t row, int32_t tokens, recurd_tensor tensors[OP_INPUT_COUNT]);

/* The advance of those rows, in host memory, without sequences. */
struct advance inputs_view(const struct inputs *inputs, int32_t row, int32_t tokens);

#endif
