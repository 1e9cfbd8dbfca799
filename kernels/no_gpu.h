/*
 * Why CUDA counted no GPU. Only a machine that has none for this process may fall back to the CPU:
 * anywhere else the daemon would serve far slower, and look healthy.
 */
#ifndef KERNELS_NO_GPU_H
#define KERNELS_NO_GPU_H

#include "protocol/base/error.h"

#include <stdbool.h>

/* Versions are CUDA's: 12040 is 12.4. */
struct no_gpu {
    int driver_version; /* 0 without a driver's library */
    int runtime_version;
    const char *failure;         /* the driver's own, or NULL if it works and counted none */
    bool has_device_files;       /* the kernel offers a GPU, as /dev/nvidia0 */
    const char *visible_devices; /* CUDA_VISIBLE_DEVICES; NULL if unset */
};

/* RECURD_NOT_FOUND if there is no GPU to use, and RECURD_DEVICE if there is one that fails. */
recurd_status no_gpu_explain(const struct no_gpu *found, struct error *error);

#endif
