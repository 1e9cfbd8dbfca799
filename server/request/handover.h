/*
 * A handover is memory that the daemon fills and then gives to a tethered caller, as a descriptor.
 * It spares a large payload the copies of a parcel. Loop thread only.
 */
#ifndef SERVER_REQUEST_HANDOVER_H
#define SERVER_REQUEST_HANDOVER_H

#include "protocol/wire/command.h"

struct handover;
struct request;

/*
 * Zeroed memory for the request's reply. NULL if a parcel is to serve instead: the payload is
 * small, or too large, or there is no such tether.
 */
struct handover *handover_create(struct request *request, uint64_t tether, size_t bytes);
void *handover_data(const struct handover *handover);

/* Sends the memory, which nothing may write any more. A failure fills the request's error. */
recurd_status handover_give(const struct handover *handover, struct request *request,
                            struct payload *payload);

void handover_destroy(struct handover *handover);

#endif
