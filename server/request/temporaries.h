/*
 * A temporary sequence belongs to the connection that created it. Once that has closed and its
 * requests have ended, however its process went, the sequence is deleted. One that is still leased
 * is tried again every second, until the lease is forfeit. Loop thread only.
 */
#ifndef SERVER_REQUEST_TEMPORARIES_H
#define SERVER_REQUEST_TEMPORARIES_H

#include "server/request/request.h"

struct temporaries {
    struct cache *cache;
    struct intake *intake;
    uint64_t due_at_ms; /* of the next look for owners that have gone; 0 for never */
};

/* Makes a sequence that the request has just created its caller's. */
void temporaries_add(const struct request *request, struct sequence *sequence);

/* Starts to delete the sequences whose owners have gone. */
void temporaries_pump(struct temporaries *temporaries, uint64_t now_ms);

#endif
