/*
 * The caller's side of protocol/wire/tether.h: it connects, greets, and maps the signals. A tether
 * is cut for good when its daemon ends. The client's lock guards it.
 */
#ifndef CLIENTS_C_CONNECTION_TETHER_H
#define CLIENTS_C_CONNECTION_TETHER_H

#include "kernels/device.h"
#include "protocol/wire/command.h"
#include "protocol/wire/tether.h"

struct tether {
    int64_t references;
    int socket;
    uint64_t token;

    uint32_t *signals;
    struct device *pinned_by; /* may be NULL */
    uint32_t signals_queued;
    int64_t signals_unseen; /* that the daemon has not confirmed, and a stream may yet write */
};

/* The tether has one reference. A negative time-out means no limit. */
recurd_status tether_connect(const struct address *address, int64_t timeout_ms,
                             struct tether **tether, struct error *error);
void tether_drop(struct tether *tether);

/* Whether the daemon has closed its end, as it does by dying. */
bool tether_is_cut(const struct tether *tether);

/* Takes the descriptor that a reply has named. The caller closes it. */
recurd_status tether_take(struct tether *tether, uint64_t number, int *descriptor,
                          struct error *error);

/* Lets the device's streams reach the signals. The first call may wait for the device. */
recurd_status tether_pin(struct tether *tether, struct device *device, struct error *error);

/* Queues a signal on the caller's stream, and fills in which. */
recurd_status tether_signal(struct tether *tether, struct device *device, void *native_stream,
                            struct ready_signal *signal, struct error *error);

#endif
