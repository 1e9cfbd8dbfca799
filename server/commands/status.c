/* hello, ping and info: the commands that only tell about the daemon. */
#include "protocol/base/limits.h"
#include "server/request/request.h"
#include "server/server.h"

static recurd_status accept_hello(struct request *request)
{
    const struct hello_request *hello = request->body;
    const struct options *options = &request->server->options;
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
    struct server *server = request->server;
    const struct device_info *device = device_describe(server->device);
    const struct pool *pool = &server->cache.pool;
    const struct info_reply reply = {
        .version = RECURD_VERSION,
        .device = device->id,
        .device_name = device->name,
        .fallback_cause = device->fallback_cause,
        .uptime_ms = (int64_t)(uv_now(&server->loop) - server->started_at_ms),
        .connections = transport_connections(server->transport),
        .models = server->cache.model_count,
        .sequences = server->cache.sequence_count,
        .max_sequences = pool->slot_count,
        .budget_bytes = (int64_t)server->budget_bytes,
        .overhead_bytes = (int64_t)(server->budget_bytes - pool->capacity_bytes),
        .slot_bytes = (int64_t)(pool->capacity_bytes - pool->extents.free_bytes),
        .free_bytes = (int64_t)pool_free_bytes(pool),
        .requests = server->requests,
        .failures = server->failures,
        .launches = server->scheduler.launches,
        .launched_rows = server->scheduler.launched_rows,
        .tokens = server->scheduler.tokens,
        .leases = server->cache.lease_count,
        .buffers = server->buffers.count,
        .device_buffer_bytes = (int64_t)pool->ceded_bytes,
        .host_buffer_bytes = (int64_t)server->buffers.host_bytes,
        .mps = device->mps,
    };
    return request_answer(request, &reply);
}

const struct handler handle_hello = {.accept = accept_hello};
const struct handler handle_ping = {.accept = accept_ping};
const struct handler handle_info = {.accept = accept_info};
