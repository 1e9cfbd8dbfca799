#include "protocol/base/tensor.h"

#include "protocol/base/dtype.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

static const int64_t max_elements = INT64_C(1) << 48;

recurd_status tensor_check(const struct tensor *tensor, struct error *error)
{
    if (tensor->dtype != RECURD_F32 && tensor->dtype != RECURD_F16 && tensor->dtype != RECURD_BF16)
        return error_set(error, RECURD_INVALID, "type %d is not fp32, fp16 or bf16", tensor->dtype);
    if (tensor->rank < 1 || tensor->rank > TENSOR_MAX_RANK)
        return error_set(error, RECURD_INVALID, "it has %d axes, but a tensor has 1 to %d",
                         tensor->rank, TENSOR_MAX_RANK);

    int64_t elements = 1;
    for (int32_t axis = 0; axis < tensor->rank; axis++) {
        const int64_t extent = tensor->shape[axis];
        if (extent < 0 || extent > max_elements / elements)
            return error_set(error, RECURD_INVALID, "no tensor can have the shape %s",
                             tensor_shape_text(tensor).text);
        elements *= extent > 0 ? extent : 1;
    }
    return RECURD_OK;
}

recurd_status tensor_from_names(const char *dtype, const int64_t *shape, size_t rank,
                                struct tensor *tensor, struct error *error)
{
    *tensor = (struct tensor){.rank = (int32_t)rank};
    if (!dtype_parse(dtype, &tensor->dtype))
        return error_set(error, RECURD_INVALID, "the type \"%.64s\" is not fp32, fp16 or bf16",
                         dtype);
    for (size_t axis = 0; axis < rank && axis < TENSOR_MAX_RANK; axis++)
        tensor->shape[axis] = shape[axis];
    return tensor_check(tensor, error);
}

size_t tensor_row_elements(const struct tensor *tensor)
{
    size_t elements = 1;
    for (int32_t axis = 1; axis < tensor->rank; axis++)
        elements *= (size_t)tensor->shape[axis];
    return elements;
}

size_t tensor_row_bytes(const struct tensor *tensor)
{
    return tensor_row_elements(tensor) * dtype_bytes(tensor->dtype);
}

size_t tensor_elements(const struct tensor *tensor)
{
    return (size_t)tensor->shape[0] * tensor_row_elements(tensor);
}

size_t tensor_bytes(const struct tensor *tensor)
{
    return tensor_elements(tensor) * dtype_bytes(tensor->dtype);
}

struct tensor tensor_rows(const struct tensor *tensor, int64_t first, int64_t count)
{
    struct tensor rows = *tensor;
    rows.shape[0] = count;
    if (rows.data)
        rows.data = (const char *)tensor->data + (size_t)first * tensor_row_bytes(tensor);
    return rows;
}

recurd_status tensor_settle_stride(const struct tensor *tensor, int64_t *token_stride,
                                   struct error *error)
{
    const int64_t dense = (int64_t)tensor_row_elements(tensor);
    if (*token_stride == 0 || tensor->shape[0] <= 1)
        *token_stride = dense;
    else if (*token_stride < dense || *token_stride > max_elements / tensor->shape[0])
        return error_set(error, RECURD_INVALID,
                         "a tensor of shape %s cannot have a token stride of %" PRId64,
                         tensor_shape_text(tensor).text, *token_stride);
    return RECURD_OK;
}

size_t tensor_span_bytes(const struct tensor *tensor, int64_t token_stride)
{
    if (tensor->shape[0] == 0)
        return 0;
    return (size_t)((tensor->shape[0] - 1) * token_stride) * dtype_bytes(tensor->dtype) +
           tensor_row_bytes(tensor);
}

bool tensor_same_shape(const struct tensor *a, const struct tensor *b)
{
    if (a->rank != b->rank)
        return false;
    for (int32_t axis = 0; axis < a->rank; axis++)
        if (a->shape[axis] != b->shape[axis])
            return false;
    return true;
}

bool tensor_equal(const struct tensor *a, const struct tensor *b)
{
    if (a->rank == 0 || !tensor_same_shape(a, b))
        return a->rank == 0 && b->rank == 0;
    return a->dtype == b->dtype &&
           (a->data == b->data || memcmp(a->data, b->data, tensor_bytes(a)) == 0);
}

struct tensor_text tensor_shape_text(const struct tensor *tensor)
{
    struct tensor_text out = {"["};
    size_t length = 1;
    for (int32_t axis = 0; axis < tensor->rank; axis++)
        length += (size_t)snprintf(out.text + length, sizeof out.text - length, "%s%" PRId64,
                                   axis > 0 ? ", " : "", tensor->shape[axis]);
    out.text[length] = ']';
    return out;
}

recurd_status tensor_check_rows_finite(const struct tensor *tensor, int64_t first, int64_t count,
                                       const char *name, struct error *error)
{
    const struct tensor rows = tensor_rows(tensor, first, count);
    const size_t elements = tensor_elements(&rows);
    size_t index = elements > 0 ? dtype_find_non_finite(rows.dtype, rows.data, elements) : 0;
    if (index == elements)
        return RECURD_OK;
    index += (size_t)first * tensor_row_elements(tensor);

    float value = 0;
    dtype_to_f32(tensor->dtype, (const char *)tensor->data + index * dtype_bytes(tensor->dtype),
                 &value, 1);
    struct tensor place = *tensor;
    for (int32_t axis = tensor->rank - 1; axis >= 0; axis--) {
        place.shape[axis] = (int64_t)(index % (size_t)tensor->shape[axis]);
        index /= (size_t)tensor->shape[axis];
    }
    return error_set(error, RECURD_NON_FINITE, "%s%s is %s", name, tensor_shape_text(&place).text,
                     isnan(value) ? "NaN" : "infinite");
}

recurd_status tensor_check_finite(const struct tensor *tensor, const char *name,
                                  struct error *error)
{
    return tensor_check_rows_finite(tensor, 0, tensor->shape[0], name, error);
}
