/*
 * A pane is some value columns of one head's state where the caller keeps it, in any type and in
 * either layout. The kernels work on fp32 tiles of [K, width], which these functions fill and
 * store.
 */
#ifndef KERNELS_CPU_PANE_H
#define KERNELS_CPU_PANE_H

#include "protocol/ops/op.h"

struct pane {
    char *data; /* NULL reads as zero */
    recurd_dtype dtype;
    bool v_first;
    ptrdiff_t stride; /* elements from one stored row to the next */
    int32_t keys;
    int32_t columns;
};

/* All of a head of the state at `state`, which may be NULL. */
struct pane pane_of_head(const struct op_shape *shape, recurd_dtype dtype, bool v_first,
                         void *state, int32_t head);

/* At most `width` of its columns, from `column` on. */
struct pane pane_narrow(struct pane pane, int32_t column, int32_t width);

/* Columns of the tile past the pane's become zero. */
void pane_load(const struct pane *pane, float *tile, int32_t width);
void pane_store(const struct pane *pane, const float *tile, int32_t width);

bool pane_is_finite(const struct pane *pane);

#endif
