/* What uploads have in common, whether or not a request waits for them. */
#ifndef SERVER_STORE_SAVE_H
#define SERVER_STORE_SAVE_H

#include "server/store/tier.h"

/* A job that holds the sequence's lock, or NULL. */
struct store_job *store_upload_job(struct services *services, const struct sequence *sequence,
                                   struct error *error);

/* The parts of a step: it opens the latest save, uploads that, and counts the outcome. */
recurd_status store_before_upload(struct store_job *job);
recurd_status store_upload(struct store_job *job);
void store_count_upload(struct store_job *job);

/* Whether an upload that failed so is worth another try. */
bool store_may_pass(recurd_status status);

/* Has the sequence uploaded when there is time. */
void store_owe(struct store_tier *tier, struct sequence *sequence);

#endif
