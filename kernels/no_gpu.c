#include "kernels/no_gpu.h"

#include <string.h>
#include <strings.h>

enum {
    VERSION_MAJOR = 1000,
    VERSION_MINOR = 10
};

/* The usual ways to hide every GPU, which hold whatever state the driver is in. */
static bool hides_all(const char *list)
{
    return list && (!*list || strcmp(list, "-1") == 0 || strcasecmp(list, "none") == 0 ||
                    strcmp(list, "NoDevFiles") == 0);
}

recurd_status no_gpu_explain(const struct no_gpu *found, struct error *error)
{
    const int driver = found->driver_version;
    const int runtime = found->runtime_version;
    if (hides_all(found->visible_devices))
        return error_set(error, RECURD_NOT_FOUND, "CUDA_VISIBLE_DEVICES hides every GPU");
    if (driver == 0 && !found->has_device_files)
        return error_set(error, RECURD_NOT_FOUND, "no NVIDIA driver is installed");
    if (driver == 0)
        return error_set(error, RECURD_DEVICE,
                         "there is an NVIDIA GPU, but its driver's libcuda.so.1 cannot be loaded");
    if (driver / VERSION_MAJOR < runtime / VERSION_MAJOR)
        return error_set(error, RECURD_DEVICE,
                         "the NVIDIA driver supports CUDA %d.%d, but this build needs CUDA %d; "
                         "update the driver, or build with an older CUDA",
                         driver / VERSION_MAJOR, driver % VERSION_MAJOR / VERSION_MINOR,
                         runtime / VERSION_MAJOR);
    if (found->failure)
        return error_set(error, RECURD_DEVICE, "the NVIDIA driver does not work: %s",
                         found->failure);
    if (!found->has_device_files)
        return error_set(error, RECURD_NOT_FOUND, "this machine has no NVIDIA GPU");
    if (found->visible_devices)
        return error_set(error, RECURD_DEVICE,
                         "CUDA_VISIBLE_DEVICES is \"%.64s\", which names none of the GPUs",
                         found->visible_devices);
    return error_set(
        error, RECURD_DEVICE,
        "there is an NVIDIA GPU, but its driver finds none; check the access to /dev/nvidia*");
}
