#include "clients/c/sized.h"

#include "protocol/base/size.h"

#include <string.h>

enum {
    MAX_STRUCT_BYTES = 4096
};

static recurd_status read_size(const void *given, const char *type, size_t *size,
                               struct error *error)
{
    if (!given)
        return error_set(error, RECURD_INVALID, "a %s is NULL", type);
    memcpy(size, given, sizeof *size);
    if (*size < sizeof *size || *size > MAX_STRUCT_BYTES)
        return error_set(error, RECURD_INVALID, "a %s has the size %zu; set it to sizeof(%s)", type,
                         *size, type);
    return RECURD_OK;
}

recurd_status sized_read_element(void *own, size_t own_size, const void *array, size_t index,
                                 const char *type, struct error *error)
{
    size_t stride = 0;
    size_t size = 0;
    memset(own, 0, own_size);
    if (read_size(array, type, &stride, error))
        return error->status;
    const char *given = (const char *)array + index * stride;
    if (read_size(given, type, &size, error))
        return error->status;
    for (size_t i = own_size; i < size; i++)
        if (given[i] != 0)
            return error_set(error, RECURD_UNSUPPORTED,
                             "a %s sets a field that this librecurd is too old to know", type);
    memcpy(own, given, size_min(size, own_size));
    return RECURD_OK;
}

recurd_status sized_read(void *own, size_t own_size, const void *given, const char *type,
                         struct error *error)
{
    return sized_read_element(own, own_size, given, 0, type, error);
}

recurd_status sized_write(void *given, const void *own, size_t own_size, const char *type,
                          struct error *error)
{
    size_t size = 0;
    if (read_size(given, type, &size, error))
        return error->status;
    memset(given, 0, size);
    memcpy(given, own, size_min(size, own_size));
    memcpy(given, &size, sizeof size);
    return RECURD_OK;
}

recurd_status sized_read_tensor(const recurd_tensor *array, size_t index, const char **name,
                                struct tensor *tensor, int64_t *token_stride, struct error *error)
{
    _Static_assert(RECURD_MAX_RANK == TENSOR_MAX_RANK, "shapes are copied whole");
    recurd_tensor given;
    if (sized_read_element(&given, sizeof given, array, index, "recurd_tensor", error))
        return error->status;
    *name = given.name ? given.name : "";
    *tensor = (struct tensor){.dtype = given.dtype, .rank = given.rank, .data = given.data};
    memcpy(tensor->shape, given.shape, sizeof tensor->shape);
    const char *subject = given.name ? given.name : "a tensor";
    if (tensor_check(tensor, error) || tensor_settle_stride(tensor, &given.token_stride, error))
        return error_wrap(error, "%.64s", subject);
    if (!tensor->data && tensor_elements(tensor) > 0)
        return error_set(error, RECURD_INVALID, "%.64s has no data", subject);
    if (token_stride)
        *token_stride = given.token_stride;
    else if (given.token_stride != (int64_t)tensor_row_elements(tensor))
        return error_set(error, RECURD_INVALID, "%.64s must be dense", subject);
    return RECURD_OK;
}

recurd_status sized_read_inputs(const recurd_tensor *inputs, size_t count, struct op_call *call,
                                struct error *error)
{
    for (size_t i = 0; i < count; i++) {
        const char *name = NULL;
        struct tensor tensor;
        int64_t stride = 0;
        if (sized_read_tensor(inputs, i, &name, &tensor, &stride, error) ||
            op_call_set_strided(call, name, &tensor, stride, error))
            return error->status;
    }
    return RECURD_OK;
}

recurd_status sized_read_options(const recurd_option *options, size_t count, struct op_call *call,
                                 struct error *error)
{
    if (count > 0 && !options)
        return error_set(error, RECURD_INVALID, "options is NULL, but option_count is not 0");
    for (size_t i = 0; i < count; i++)
        if (op_call_set_option(call, options[i].name ? options[i].name : "", options[i].value,
                               error))
            return error->status;
    return RECURD_OK;
}
