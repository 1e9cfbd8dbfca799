/*
 * The devices that this process runs kernels on. Each is opened at its first use, and stays open. A
 * call fails if the device cannot be opened, or in a child that was forked after that.
 */
#ifndef CLIENTS_C_KERNELS_DEVICES_H
#define CLIENTS_C_KERNELS_DEVICES_H

#include "kernels/device.h"

/* `spec` is as for device_open(). Any thread may call; only a spec's first use takes a lock. */
recurd_status devices_get(const char *spec, struct device **device, struct error *error);

/* RECURD_FORKED in a child of a process that had opened one. It makes no system call. */
recurd_status devices_check_process(struct error *error);

#endif
