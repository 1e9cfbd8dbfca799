/* The calls that ask about the daemon. Visitors run without the lock, and may use the client. */
#include "clients/c/client.h"

#include <stdio.h>

recurd_status recurd_ping(recurd_client *client)
{
    return client_run(client, COMMAND_PING, NULL, NULL);
}

static recurd_status ask_info(recurd_client *client, recurd_daemon_info *given, struct error *error)
{
    const struct info_reply *reply = client_ask(client, COMMAND_INFO, NULL, error);
    if (!reply)
        return error->status;
    recurd_daemon_info info = {
        .uptime_ms = reply->uptime_ms,
        .connections = reply->connections,
        .models = reply->models,
        .sequences = reply->sequences,
        .max_sequences = reply->max_sequences,
        .max_message_bytes = client->limits.max_message_bytes,
        .budget_bytes = reply->budget_bytes,
        .overhead_bytes = reply->overhead_bytes,
        .slot_bytes = reply->slot_bytes,
        .free_bytes = reply->free_bytes,
        .requests = reply->requests,
        .failures = reply->failures,
        .launches = reply->launches,
        .launched_rows = reply->launched_rows,
        .tokens = reply->tokens,
        .leases = reply->leases,
        .buffers = reply->buffers,
        .device_buffer_bytes = reply->device_buffer_bytes,
        .host_buffer_bytes = reply->host_buffer_bytes,
        .mps = reply->mps,
    };
    snprintf(info.version, sizeof info.version, "%s", reply->version);
    snprintf(info.device, sizeof info.device, "%s", reply->device);
    snprintf(info.device_name, sizeof info.device_name, "%s", reply->device_name);
    snprintf(info.fallback_cause, sizeof info.fallback_cause, "%s", reply->fallback_cause);
    return sized_write(given, &info, sizeof info, "recurd_daemon_info", error);
}

recurd_status recurd_info(recurd_client *client, recurd_daemon_info *info)
{
    struct error error;
    const recurd_status status = client_enter(client);
    return status ? status : client_leave(client, ask_info(client, info, &error), &error);
}

recurd_status recurd_metrics(recurd_client *client, recurd_sample_fn *visit, void *context)
{
    struct reply reply = {0};
    const recurd_status status = client_run(client, COMMAND_METRICS, NULL, &reply);
    const struct metrics_reply *body = reply.body;
    for (size_t i = 0; body && i < body->samples.count; i++)
        visit(context, body->samples.names[i], ((const double *)body->samples.items)[i]);
    reply_free(reply);
    return status;
}

recurd_status recurd_stats(recurd_client *client, recurd_counter_fn *visit, void *context)
{
    struct reply reply = {0};
    const recurd_status status = client_run(client, COMMAND_STATS, NULL, &reply);
    const struct stats_reply *body = reply.body;
    for (size_t i = 0; body && i < body->counters.count; i++)
        visit(context, body->counters.names[i], ((const int64_t *)body->counters.items)[i]);
    reply_free(reply);
    return status;
}
