/*
 * The numbers by which callers know their holds. A hold belongs to the connection that took it, and
 * is released once that has closed, however its process went. Any connection of the same tenant may
 * use the number. A failure fills the request's error. Loop thread only.
 */
#ifndef SERVER_REQUEST_HOLDS_H
#define SERVER_REQUEST_HOLDS_H

#include "server/request/request.h"

struct holds {
    struct cache *cache;
    struct table by_number;
};

/* Takes over the reference, whatever it returns. RECURD_FULL if the caller has too many. */
recurd_status holds_add(struct request *request, struct hold *hold, uint64_t *number);

/* NULL, with RECURD_NOT_FOUND, if there is none; with RECURD_INVALID, if it is of the other kind.
 */
struct hold *holds_find(struct request *request, uint64_t number, bool offer);

/* An unknown number is no failure. */
void holds_release(struct request *request, uint64_t number);

void holds_release_all(struct holds *holds, const struct caller *owner);

#endif
