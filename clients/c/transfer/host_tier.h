/*
 * The daemon's host tier, mapped here for reading, so that a fetch need not wait for the daemon to
 * copy its parts. A GPU's caller pins each block of it at its first use. A daemon that does not
 * lend, or a block that cannot be pinned, only means that parts are copied as usual.
 *
 * The client's lock must be held.
 */
#ifndef CLIENTS_C_TRANSFER_HOST_TIER_H
#define CLIENTS_C_TRANSFER_HOST_TIER_H

#include "clients/c/client.h"

struct host_tier;

/* The client's mapping for this device and tether; or NULL if there can be none. */
struct host_tier *host_tier_obtain(recurd_client *client, struct tether *tether,
                                   struct device *device);

/* Unmaps the tier of a daemon that has gone, whose memory would otherwise stay taken. */
void host_tier_drop_if_dead(recurd_client *client);

/*
 * The address of a loan, which the device can then copy from. NULL if it is out of range or cannot
 * be pinned; host_tier_obtain() then gives NULL from now on.
 */
char *host_tier_reach(struct host_tier *tier, struct loan loan);

/* Queues the copy of a loan that has been reached. */
recurd_status host_tier_copy(const struct host_tier *tier, struct device_stream *stream, char *to,
                             struct loan loan, struct error *error);

#endif
