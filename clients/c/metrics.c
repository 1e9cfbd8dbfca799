/* The daemon's metrics, copied so that the visitor runs without the client's lock. */
#include "clients/c/client.h"

#include <stdlib.h>
#include <string.h>

struct samples {
    size_t count;
    double *values; /* followed by the names, one after another */
};

static recurd_status keep_samples(void *context, const void *body, struct error *error)
{
    const struct wire_list *list = &((const struct metrics_reply *)body)->samples;
    size_t name_bytes = 1;
    for (size_t i = 0; i < list->count; i++)
        name_bytes += strlen(list->names[i]) + 1;
    double *values = malloc(list->count * sizeof *values + name_bytes);
    if (!values)
        return error_set(error, RECURD_NO_MEMORY, "no memory for the metrics");
    char *names = (char *)(values + list->count);
    for (size_t i = 0; i < list->count; i++) {
        values[i] = ((const double *)list->items)[i];
        names = stpcpy(names, list->names[i]) + 1;
    }
    *(struct samples *)context = (struct samples){list->count, values};
    return RECURD_OK;
}

recurd_status recurd_metrics(recurd_client *client, recurd_sample_fn *visit, void *context)
{
    struct samples samples = {0};
    const recurd_status status = client_run(client, COMMAND_METRICS, NULL, keep_samples, &samples);
    for (size_t i = 0, at = 0; status == RECURD_OK && i < samples.count; i++) {
        const char *name = (const char *)(samples.values + samples.count) + at;
        visit(context, name, samples.values[i]);
        at += strlen(name) + 1;
    }
    free(samples.values);
    return status;
}
