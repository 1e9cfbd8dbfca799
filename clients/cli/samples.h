/* The daemon's metrics at one moment: a JSON object of numbers, keyed as recurd_metrics() names. */
#ifndef CLIENTS_CLI_SAMPLES_H
#define CLIENTS_CLI_SAMPLES_H

#include "clients/cli/command.h"

recurd_status samples_fetch(recurd_client *client, json_t **samples, struct error *error);

/* Names here lack the prefix "recurd_". One without labels sums over them. 0 if there is none. */
double samples_sum(json_t *samples, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* A new object, with the growth of each metric. */
json_t *samples_subtract(json_t *later, json_t *earlier);

/* Estimated within its bucket, as Prometheus does. NaN if the histogram is empty. */
double samples_quantile(json_t *samples, const char *histogram, const char *lane, double quantile);

#endif
