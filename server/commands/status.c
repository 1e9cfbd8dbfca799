/* hello, ping, info and metrics: the commands that only tell about the daemon. */
#include "protocol/base/limits.h"
#include "protocol/base/text_file.h"
#include "server/observe/metrics.h"
#include "server/observe/request_stats.h"
#include "server/request/buffers.h"
#include "server/request/request.h"

#include <stdlib.h>
#include <string.h>

static recurd_status accept_hello(struct request *request)
{
    const struct hello_request *hello = request->body;
    const struct options *options = request->services->options;
    if (hello->version < PROTOCOL_VERSION)
        return error_set(&request->error, RECURD_UNSUPPORTED,
                         "the caller speaks protocol version %d, but this daemon speaks %d",
                         hello->version, PROTOCOL_VERSION);
    const struct hello_reply reply = {
        .version = PROTOCOL_VERSION,
        .max_message_bytes = options->max_message_bytes,
        .max_in_flight = options->max_in_flight,
        .max_in_flight_bytes = INTAKE_MESSAGES_IN_FLIGHT * options->max_message_bytes,
        .max_advances = LIMIT_ADVANCES,
        .max_rows = LIMIT_ROWS,
        .max_id_bytes = LIMIT_ID_BYTES,
        .tenant = request->tenant[0] ? request->tenant : NULL,
    };
    return request_answer(request, &reply);
}

static recurd_status accept_ping(struct request *request)
{
    return request_answer(request, NULL);
}

static recurd_status accept_info(struct request *request)
{
    struct services *services = request->services;
    const struct launch_counts *launched = &services->scheduler->launched;
    const struct device_info *device = device_describe(services->device);
    const struct pool *pool = &services->cache->pool;
    const struct info_reply reply = {
        .version = RECURD_VERSION,
        .device = device->id,
        .device_name = device->name,
        .fallback_cause = device->fallback_cause,
        .uptime_ms = (int64_t)(uv_now(services->loop) - services->started_at_ms),
        .connections = transport_connections(services->transport),
        .models = services->cache->model_count,
        .sequences = services->cache->sequence_count,
        .max_sequences = pool->slot_count,
        .budget_bytes = (int64_t)services->budget_bytes,
        .overhead_bytes = (int64_t)(services->budget_bytes - pool->capacity_bytes),
        .slot_bytes = (int64_t)(pool->capacity_bytes - pool->extents.free_bytes),
        .free_bytes = (int64_t)pool_free_bytes(pool),
        .requests = services->request_stats->received,
        .failures = services->request_stats->failures,
        .launches = launched->launches,
        .launched_rows = launched->rows,
        .tokens = launched->tokens,
        .leases = services->cache->lease_count,
        .buffers = services->buffers->count,
        .device_buffer_bytes = (int64_t)pool->ceded_bytes,
        .host_buffer_bytes = (int64_t)services->buffers->host_bytes,
        .mps = device->mps,
    };
    return request_answer(request, &reply);
}

/* Gives the samples of the /metrics page, by name. */
static recurd_status accept_metrics(struct request *request)
{
    char *text = metrics_render(request->services);
    if (!text)
        return error_set(&request->error, RECURD_NO_MEMORY, "no memory for the metrics");
    size_t lines = 1;
    for (const char *at = text; (at = strchr(at, '\n')); at++)
        lines++;
    double *values = request_allocate(request, lines * (sizeof(double) + sizeof(char *)));
    if (!values) {
        free(text);
        return request->error.status;
    }
    const char **names = (const char **)(values + lines);
    size_t count = 0;
    for (char *rest = text, *line; (line = text_file_next_line(&rest));) {
        char *space = strrchr(line, ' ');
        if (line[0] == '#' || !space)
            continue;
        *space = '\0';
        names[count] = line;
        values[count++] = strtod(space + 1, NULL);
    }
    request_answer(request, &(struct metrics_reply){{values, count, names}});
    free(text);
    return RECURD_OK;
}

const struct handler handle_hello = {.accept = accept_hello};
const struct handler handle_ping = {.accept = accept_ping};
const struct handler handle_info = {.accept = accept_info};
const struct handler handle_metrics = {.accept = accept_metrics};
