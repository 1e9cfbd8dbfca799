/* The model that a benchmark runs, and seeded inputs for it in host memory. Nothing here fails. */
#ifndef CLIENTS_BENCH_HARNESS_INPUTS_H
#define CLIENTS_BENCH_HARNESS_INPUTS_H

#include "kernels/advance.h"
#include "kernels/reference/synth.h"

#include <recurd/recurd.h>

enum {
    MODEL_MAX_LAYERS = 256,
    INPUTS_STARTS = 251 /* a request starts at one of this many rows, so that requests differ */
};

/* All layers are alike. */
struct model {
    struct op_shape shape;
    recurd_dtype dtype; /* of q, k, v and the outputs; gates are fp32, as in a real model */
    int32_t layers;
    int32_t seed;
};

struct inputs {
    struct advance advance; /* the shape, the options and every row, but no sequences */
    recurd_dtype dtype;
    size_t output_row_bytes;
};

/* The option that `advance.options.qk_l2norm` stands for in a request. */
extern const recurd_option inputs_l2norm_option;

/* The recipe for a layer's inputs. `l2norm` leaves q and k to the kernel, if it can scale them. */
struct synth inputs_synth(const struct op_shape *shape, int32_t seed, bool l2norm);

/* Makes the layer's parameters, and enough rows for requests of up to `tokens`. */
void inputs_generate(struct inputs *inputs, const struct model *model, int32_t tokens, bool l2norm);
void inputs_free(struct inputs *inputs);

/* The bytes of one token; 0 for a parameter or an absent tensor. */
size_t inputs_row_bytes(const struct inputs *inputs, enum op_input input);

/* Describes `tokens` rows of one input, or a parameter, whose data is at `data`. */
recurd_tensor inputs_tensor(const struct inputs *inputs, enum op_input input, const void *data,
                            int32_t tokens);

/* The advance of `tokens` rows from `row` on, without sequences. */
struct advance inputs_view(const struct inputs *inputs, int32_t row, int32_t tokens);

#endif
