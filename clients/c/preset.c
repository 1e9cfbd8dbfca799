#include "protocol/models/preset.h"

#include "clients/c/client.h"

const char *recurd_preset_name(size_t index)
{
    return preset_name(index);
}

recurd_status recurd_preset(const char *source, uint32_t flags, recurd_layer *layer, size_t *count)
{
    struct error error;
    struct preset preset;
    if (preset_find(source ? source : "", &preset, &error))
        return client_fail(&error);
    const struct op_shape shape = flags & RECURD_PRESET_BARE ? preset_bare(&preset) : preset.shape;
    *count = (size_t)preset.layers;
    return model_report_layer(&shape, layer, &error) ? client_fail(&error) : RECURD_OK;
}
