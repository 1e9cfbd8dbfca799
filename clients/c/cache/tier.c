/* Steering sequences between tiers, and the cache's counters. */
#include "clients/c/client.h"

#include <stdlib.h>
#include <string.h>

const char *recurd_sequence_tier(const recurd_sequence *sequence)
{
    return sequence->tier;
}

recurd_status recurd_pin(recurd_sequence *sequence, bool pinned)
{
    struct pin_request request = {.pinned = pinned};
    return sequence_run(sequence, COMMAND_PIN, &request, &request.id, &request.epoch, NULL, NULL);
}

recurd_status recurd_offload(recurd_sequence *sequence, const char *tier)
{
    struct offload_request request = {.tier = tier};
    return sequence_run(sequence, COMMAND_OFFLOAD, &request, &request.id, &request.epoch, NULL,
                        NULL);
}

recurd_status recurd_prefetch(recurd_client *client, const char *const *ids, size_t count,
                              uint32_t flags)
{
    struct error error;
    if (!ids && count > 0)
        return client_refuse_null();
    if (client_check_flags(flags, RECURD_PREFETCH_WAIT, &error))
        return client_fail(&error);
    const struct prefetch_request request = {{(const void *)ids, count}, flags != 0};
    return client_run(client, COMMAND_PREFETCH, &request, NULL, NULL);
}

/* Copied, so that the visitor runs without the lock and may use the client. */
struct counters {
    int64_t *values; /* followed by their names */
    size_t count;
};

static recurd_status on_counted(void *context, const void *body, struct error *error)
{
    struct counters *counters = context;
    const struct wire_list *list = &((const struct stats_reply *)body)->counters;
    size_t bytes = list->count * sizeof(int64_t) + 1;
    for (size_t i = 0; i < list->count; i++)
        bytes += strlen(list->names[i]) + 1;
    counters->values = malloc(bytes);
    if (!counters->values)
        return error_set(error, RECURD_NO_MEMORY, "no memory for the counters");
    char *name = (char *)(counters->values + list->count);
    for (; counters->count < list->count; counters->count++) {
        counters->values[counters->count] = ((const int64_t *)list->items)[counters->count];
        name = stpcpy(name, list->names[counters->count]) + 1;
    }
    return RECURD_OK;
}

recurd_status recurd_stats(recurd_client *client, recurd_counter_fn *visit, void *context)
{
    struct counters counters = {0};
    const recurd_status status = client_run(client, COMMAND_STATS, NULL, on_counted, &counters);
    if (status == RECURD_OK) {
        const char *name = (const char *)(counters.values + counters.count);
        for (size_t i = 0; i < counters.count; i++, name += strlen(name) + 1)
            visit(context, name, counters.values[i]);
    }
    free(counters.values);
    return status;
}
