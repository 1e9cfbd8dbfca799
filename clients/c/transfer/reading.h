/*
 * A fetch through a shared buffer. Parts that lie in a host tier which this process has mapped are
 * borrowed instead of copied. If a loan turns out to have moved, all the parts are fetched again.
 */
#ifndef CLIENTS_C_TRANSFER_READING_H
#define CLIENTS_C_TRANSFER_READING_H

#include "clients/c/transfer/mover.h"

/* It may end the hold. After a failure, requests and copies may still be under way. */
recurd_status reading_run(struct mover *mover, struct error *error);

#endif
