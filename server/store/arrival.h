/* What the jobs that may bring a file from the store have in common. */
#ifndef SERVER_STORE_ARRIVAL_H
#define SERVER_STORE_ARRIVAL_H

#include "server/store/tier.h"

/* Mistakes in a request are left for its handler to name. Without a store, no model is found. */
struct model *arrival_find_model(const struct request *request, const char *name,
                                 const char *revision);
struct sequence *arrival_find_sequence(const struct request *request, const char *id);
bool arrival_is_id(const char *id);

/* A job that the request waits for; or NULL, with the request's error set. */
struct store_job *arrival_start(struct request *request, struct model *model, const char *id);

/* Parts of steps. Each `before` gives up once no request waits. */
recurd_status arrival_check_wanted(struct store_job *job);
recurd_status arrival_before_look(struct store_job *job);
recurd_status arrival_look(struct store_job *job);
recurd_status arrival_reserve_file(struct store_job *job);
recurd_status arrival_create_file(struct store_job *job); /* on the thread */

/* Hands the file to the cache, as a prefix if the job has a prompt, and then ends the job. */
void arrival_import(struct store_job *job);
void arrival_end(struct store_job *job);

#endif
