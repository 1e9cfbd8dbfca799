/*
 * recurd_ops_update_keys() checks three tensors and queues RWKV-7's key update, with no daemon and
 * no state. A wrong shape or address is refused, and nothing is queued.
 */
#include "clients/c/client.h"
#include "clients/c/kernels/devices.h"
#include "clients/c/kernels/launch.h"
#include "clients/c/sized.h"
#include "protocol/base/dtype.h"

#include <recurd/ops.h>

/* If `stride` is NULL, the tensor must be dense. */
static recurd_status read_tensor(const struct launch *launch, const char *role,
                                 const recurd_tensor *given, struct tensor *form,
                                 struct advance_tensor *tensor, int64_t *stride,
                                 struct error *error)
{
    const char *name = NULL;
    if (sized_read_tensor(given, 0, &name, form, stride, error))
        return error_wrap(error, "%s", role);
    tensor->data = form->data;
    tensor->dtype = form->dtype;
    return launch_check_address(launch, role, tensor_elements(form) ? form->data : NULL,
                                dtype_bytes(form->dtype), error);
}

static recurd_status read_update(const struct launch *launch, const recurd_key_update_args *args,
                                 struct key_update *update, struct error *error)
{
    struct tensor k;
    struct tensor a;
    struct tensor ka;
    if (read_tensor(launch, "k", args->k, &k, &update->k, &update->k.token_stride, error) ||
        read_tensor(launch, "a", args->a, &a, &update->rate, &update->rate.token_stride, error) ||
        read_tensor(launch, "ka", args->ka, &ka, &update->ka, NULL, error))
        return error->status;
    const size_t channels = tensor_row_elements(&k);
    if (!tensor_same_shape(&a, &k))
        return error_set(error, RECURD_INVALID, "a has the shape %s, but k has %s",
                         tensor_shape_text(&a).text, tensor_shape_text(&k).text);
    if (tensor_elements(&ka) != channels)
        return error_set(error, RECURD_INVALID, "ka has %zu elements, but a token of k has %zu",
                         tensor_elements(&ka), channels);
    if (channels > INT32_MAX)
        return error_set(error, RECURD_TOO_LARGE, "%zu channels are too many", channels);
    if ((args->output ? args->output_bytes : 0) < tensor_bytes(&k))
        return error_set(error, RECURD_INVALID, "the output needs %zu bytes, but has %zu",
                         tensor_bytes(&k), args->output ? args->output_bytes : 0);
    update->output = args->output;
    update->tokens = k.shape[0];
    update->channels = (int32_t)channels;
    return launch_check_address(launch, "the output", tensor_bytes(&k) ? args->output : NULL,
                                dtype_bytes(k.dtype), error);
}

recurd_status recurd_ops_update_keys(const recurd_key_update_args *args)
{
    struct error error;
    struct launch launch = {0};
    struct key_update update = {0};
    struct device_stream stream;
    recurd_key_update_args own;
    if (sized_read(&own, sizeof own, args, "recurd_key_update_args", &error) ||
        devices_get(own.device ? own.device : "", &launch.device, &error) ||
        read_update(&launch, &own, &update, &error) ||
        device_stream_borrow(launch.device, own.stream, &stream, &error) ||
        advance_update_keys(&stream, &update, &error))
        return client_fail(&error);
    return RECURD_OK;
}
