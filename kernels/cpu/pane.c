#include "kernels/cpu/pane.h"

#include "protocol/base/dtype.h"

#include <string.h>

static char *element(const struct pane *pane, ptrdiff_t index)
{
    return pane->data ? pane->data + index * (ptrdiff_t)dtype_bytes(pane->dtype) : NULL;
}

struct pane pane_of_head(const struct op_shape *shape, recurd_dtype dtype, bool v_first,
                         void *state, int32_t head)
{
    struct pane pane = {state,          dtype,
                        v_first,        v_first ? shape->key_dim : shape->value_dim,
                        shape->key_dim, shape->value_dim};
    pane.data = element(&pane, (ptrdiff_t)head * shape->key_dim * shape->value_dim);
    return pane;
}

struct pane pane_narrow(struct pane pane, int32_t column, int32_t width)
{
    pane.data = element(&pane, pane.v_first ? column * pane.stride : column);
    pane.columns = pane.columns - column < width ? pane.columns - column : width;
    return pane;
}

void pane_load(const struct pane *pane, float *tile, int32_t width)
{
    if (!pane->data || pane->columns < width)
        memset(tile, 0, (size_t)pane->keys * (size_t)width * sizeof *tile);
    if (!pane->data)
        return;
    if (!pane->v_first) {
        for (ptrdiff_t key = 0; key < pane->keys; key++)
            dtype_to_f32(pane->dtype, element(pane, key * pane->stride), tile + key * width,
                         (size_t)pane->columns);
        return;
    }
    float row[OP_MAX_HEAD_DIM];
    for (ptrdiff_t column = 0; column < pane->columns; column++) {
        dtype_to_f32(pane->dtype, element(pane, column * pane->stride), row, (size_t)pane->keys);
        for (ptrdiff_t key = 0; key < pane->keys; key++)
            tile[key * width + column] = row[key];
    }
}

void pane_store(const struct pane *pane, const float *tile, int32_t width)
{
    if (!pane->v_first) {
        for (ptrdiff_t key = 0; key < pane->keys; key++)
            dtype_from_f32(pane->dtype, tile + key * width, element(pane, key * pane->stride),
                           (size_t)pane->columns);
        return;
    }
    float row[OP_MAX_HEAD_DIM];
    for (ptrdiff_t column = 0; column < pane->columns; column++) {
        for (ptrdiff_t key = 0; key < pane->keys; key++)
            row[key] = tile[key * width + column];
        dtype_from_f32(pane->dtype, row, element(pane, column * pane->stride), (size_t)pane->keys);
    }
}

bool pane_is_finite(const struct pane *pane)
{
    const int32_t rows = pane->v_first ? pane->columns : pane->keys;
    const size_t length = (size_t)(pane->v_first ? pane->keys : pane->columns);
    for (ptrdiff_t row = 0; pane->data && row < rows; row++)
        if (dtype_find_non_finite(pane->dtype, element(pane, row * pane->stride), length) < length)
            return false;
    return true;
}
