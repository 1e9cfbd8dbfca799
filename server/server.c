#include "server/server.h"

#include "cache/cache.h"
#include "protocol/base/size.h"
#include "server/observe/log.h"
#include "server/observe/supervisor.h"

#include <inttypes.h>
#include <signal.h>
#include <sys/resource.h>

enum {
    LINGER_CHECK_MS = 5,
    FAILED_STOP_MS = 2000,   /* for open requests to hear that the device is lost */
    OWN_DESCRIPTORS = 128,   /* for the driver, state files and the metrics */
    TETHERED_DESCRIPTORS = 3 /* of a caller that shares memory: two sockets and its pidfd */
};

static void on_linger(uv_timer_t *timer)
{
    struct server *server = timer->data;
    if (uv_now(&server->loop) >= server->linger_until_ms ||
        transport_connections(server->services.transport) == 0)
        uv_stop(&server->loop);
}

static void on_cache_stopped(void *context, const struct cache_result *result)
{
    struct server *server = context;
    if (result->failure)
        server->stop_error = *result->failure;
    server->saved = true;
}

/* Has the cache save every sequence, unless the device is lost and no state can be read. */
static void stop_cache(struct server *server)
{
    local_disk_release_descriptors();
    if (server->health.failed ||
        cache_stop(&server->cache, &(struct cache_args){on_cache_stopped, server},
                   &server->stop_error))
        server->saved = true;
}

/* Work starts here, after all that arrived together has been accepted, so that it can be merged. */
static void on_before_sleep(uv_prepare_t *handle)
{
    struct server *server = handle->data;
    for (bool moved = true; moved;) {
        moved = scheduler_pump(&server->scheduler);
        moved |= pipeline_pump(&server->pipeline);
        if (server->services.stopping && request_stats_open(&server->request_stats) == 0 &&
            !server->cache.stopping && !server->saved)
            stop_cache(server);
        if (!server->services.stopping)
            temporaries_pump(&server->temporaries, uv_now(&server->loop));
        moved |= cache_pump(&server->cache);
    }
    if (server->saved && server->linger_until_ms == 0) {
        server->linger_until_ms =
            uv_now(&server->loop) + transport_linger_ms(server->services.transport);
        uv_timer_start(&server->linger, on_linger, 0, LINGER_CHECK_MS);
    }
}

/* A stop may take longer than --stop-timeout, for as long as it goes on writing. */
static void on_stop_deadline(uv_timer_t *timer)
{
    struct server *server = timer->data;
    const int64_t writes = server->cache.counters.saves + server->cache.counters.written_bytes +
                           server->cache.counters.store_saves;
    if (!server->cache.stopping || server->health.failed || writes == server->writes_at_deadline)
        uv_stop(timer->loop);
    server->writes_at_deadline = writes;
}

static void begin_stop(struct server *server, int64_t timeout_ms)
{
    server->services.stopping = true;
    server->pipeline.input_fence.closed = true;
    monitor_enter(server->monitor, server->health.failed ? MONITOR_FAILED : MONITOR_DRAINING);
    supervisor_tell("STOPPING=1");
    server->stop_deadline.data = server;
    uv_timer_start(&server->stop_deadline, on_stop_deadline, (uint64_t)timeout_ms,
                   (uint64_t)timeout_ms);
}

static void on_device_lost(void *server)
{
    begin_stop(server, FAILED_STOP_MS);
}

static void on_signal(uv_signal_t *handle, int number)
{
    struct server *server = handle->data;
    if (number == SIGHUP) {
        access_reload(&server->access);
    } else if (server->services.stopping) {
        uv_stop(&server->loop);
    } else {
        log_line(LOG_LEVEL_INFO, "%s: stopping; requests to finish: %" PRId64,
                 number == SIGTERM ? "SIGTERM" : "SIGINT",
                 request_stats_open(&server->request_stats));
        begin_stop(server, server->options.stop_timeout_ms);
    }
}

static recurd_status open_loop(struct server *server, struct error *error)
{
    static const int signals[] = {SIGTERM, SIGINT, SIGHUP};
    int failure = uv_loop_init(&server->loop);
    server->has_loop = !failure;
    for (size_t i = 0; !failure && i < sizeof signals / sizeof signals[0]; i++) {
        server->signals[i].data = server;
        failure = uv_signal_init(&server->loop, &server->signals[i]);
        if (!failure)
            failure = uv_signal_start(&server->signals[i], on_signal, signals[i]);
    }
    if (failure)
        return error_set(error, RECURD_NO_MEMORY, "cannot start the loop: %s",
                         uv_strerror(failure));

    uv_timer_init(&server->loop, &server->stop_deadline);
    uv_timer_init(&server->loop, &server->linger);
    uv_prepare_init(&server->loop, &server->before_sleep);
    server->linger.data = server;
    server->before_sleep.data = server;
    uv_prepare_start(&server->before_sleep, on_before_sleep);
    heap_init(&server->heap, &server->loop, &server->scheduler);
    parcels_init(&server->parcels, &server->loop, &server->pipeline.intake);
    server->services.started_at_ms = uv_now(&server->loop);
    return RECURD_OK;
}

static recurd_status settle_budget(struct server *server, struct error *error)
{
    const size_t free_bytes = device_describe(server->services.device)->free_bytes;
    if (size_parse(server->options.device_memory, free_bytes, &server->services.budget_bytes,
                   error))
        return error->status;
    if (server->services.budget_bytes < OPTIONS_MIN_DEVICE_BYTES)
        return error_set(error, RECURD_INVALID, "%s is too little; give at least %s",
                         size_text(server->services.budget_bytes).text,
                         size_text(OPTIONS_MIN_DEVICE_BYTES).text);
    if (server->services.budget_bytes > free_bytes)
        log_line(LOG_LEVEL_WARNING, "--device-memory is %s, but only %s is free now",
                 size_text(server->services.budget_bytes).text, size_text(free_bytes).text);
    return RECURD_OK;
}

static recurd_status open_device(struct server *server, struct error *error)
{
    if (device_open(server->options.device, &server->services.device, error))
        return error_wrap(error, "--device");
    if (settle_budget(server, error) ||
        scheduler_init(&server->scheduler, &server->loop, server->services.device, &server->cache,
                       server->services.budget_bytes, error))
        return error_wrap(error, "--device-memory");
    server->tiers.may_spin = server->scheduler.may_spin;
    if (tiers_open(&server->tiers, &server->loop, server->services.device, &server->options,
                   server->services.budget_bytes - scheduler_device_bytes(&server->scheduler),
                   &server->cache, error))
        return error->status;
    backup_init(&server->backup, &server->loop,
                server->options.state_dir ? server->tiers.dir.folder : -1);

    const struct device_info *info = device_describe(server->services.device);
    log_line(LOG_LEVEL_INFO, "device %s (%s), with %s of %s for sequences", info->id, info->name,
             size_text(server->cache.pool.capacity_bytes).text,
             size_text(server->services.budget_bytes).text);
    if (info->fallback_cause[0])
        log_line(LOG_LEVEL_INFO, "no GPU is used: %s", info->fallback_cause);
    if (info->kind == DEVICE_CUDA)
        log_line(LOG_LEVEL_INFO, "%s",
                 info->mps ? "MPS is on: callers on this GPU run alongside, and share its faults"
                           : "MPS is off: callers on this GPU take turns with the daemon, unless "
                             "they attach");
    if (health_init(&server->health, &server->loop, server->services.device, on_device_lost, server,
                    error))
        return error->status;
    return buffers_init(&server->buffers, &server->loop, server->services.device, &server->cache,
                        (size_t)server->options.host_buffer_bytes, error);
}

static recurd_status open_tethers(struct server *server, struct error *error)
{
    const recurd_status status =
        tethers_open(&server->tethers, &server->loop, &server->address, &server->access,
                     &server->cache, server->options.max_connections, error);
    if (status != RECURD_UNSUPPORTED)
        return status;
    if (address_path(&server->address))
        log_line(LOG_LEVEL_WARNING, "%s", error->message);
    return RECURD_OK;
}

/*
 * Connections must never take the descriptors that a save or the store needs. A state file can use
 * those above the soft limit, so only the store's sockets have to reckon with tethers too.
 */
static void fit_connections(struct options *options)
{
    const int64_t own = OWN_DESCRIPTORS + (options->store ? store_io_most_descriptors() : 0);
    const int64_t each = options->store ? TETHERED_DESCRIPTORS : 1;
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) != 0 || files.rlim_cur > INT64_MAX)
        return;
    const int64_t limit = (int64_t)files.rlim_cur;
    const int64_t least = limit > 2 * OWN_DESCRIPTORS ? OWN_DESCRIPTORS : limit / 2;
    const int64_t left = limit - own > least ? limit - own : least;
    if (left / each >= options->max_connections)
        return;
    options->max_connections = left / each;
    log_line(LOG_LEVEL_WARNING,
             "this process may open %" PRId64 " files, so --max-connections is lowered to %" PRId64
             "; raise ulimit -Hn, or LimitNOFILE",
             limit, options->max_connections);
}

static void wire_parts(struct server *server)
{
    server->services = (struct services){
        .options = &server->options,
        .loop = &server->loop,
        .cache = &server->cache,
        .tiers = &server->tiers,
        .scheduler = &server->scheduler,
        .buffers = &server->buffers,
        .tethers = &server->tethers,
        .parcels = &server->parcels,
        .backup = &server->backup,
        .holds = &server->holds,
        .intake = &server->pipeline.intake,
        .admission = &server->pipeline.admission,
        .request_stats = &server->request_stats,
        .health = &server->health,
    };
    server->holds.cache = &server->cache;
    server->temporaries = (struct temporaries){&server->cache, &server->pipeline.intake};
    server->request_stats.slow_ms = server->options.slow_request_ms;
}

static void on_caller_gone(void *context, const struct caller *caller)
{
    struct server *server = context;
    holds_release_all(&server->holds, caller);
    if (caller->owns_temporaries)
        server->temporaries.due_at_ms = uv_now(&server->loop);
}

static recurd_status open_transport(struct server *server, struct error *error)
{
    const struct transport_events events =
        pipeline_init(&server->pipeline, &server->services, &server->access, &server->heap);
    server->pipeline.intake.on_gone = on_caller_gone;
    server->pipeline.intake.context = server;
    if (transport_open(&server->loop, &server->address, &server->access, &events,
                       &server->services.transport, error))
        return error_wrap(error, "cannot listen on %s", server->address.url);
    return RECURD_OK;
}

recurd_status server_open(struct server *server, const struct options *options, struct error *error)
{
    *server = (struct server){.options = *options};
    wire_parts(server);
    if (options_check(options, error) || table_init(&server->holds.by_number, error) ||
        access_open(&server->access, &server->options, &server->address, error))
        return error->status;
    fit_connections(&server->options);
    if (socket_path_claim(&server->socket_path, &server->address,
                          access_socket_mode(&server->access), error))
        return error_wrap(error, "cannot listen on %s", server->address.url);
    if (open_loop(server, error))
        return error->status;
    if (options->metrics &&
        monitor_open(&server->services, options->metrics, &server->monitor, error))
        return error_wrap(error, "--metrics");
    if (open_device(server, error) || open_tethers(server, error) || open_transport(server, error))
        return error->status;
    monitor_enter(server->monitor, MONITOR_SERVING);
    return RECURD_OK;
}

recurd_status server_run(struct server *server, struct error *error)
{
    supervisor_tell("READY=1");
    uv_run(&server->loop, UV_RUN_DEFAULT);
    monitor_enter(server->monitor, MONITOR_CLOSING);
    if (server->health.failed)
        return error_set(
            error, RECURD_DEVICE,
            "the device is lost (%s); after a restart, each sequence is at its last save",
            server->health.cause.message);
    if (request_stats_open(&server->request_stats) > 0)
        return error_set(error, RECURD_TIMEOUT, "stopped with %" PRId64 " requests unfinished",
                         request_stats_open(&server->request_stats));
    if (!server->saved && (server->cache.config.has_state_dir || !cache_is_idle(&server->cache)))
        return cache_explain_unfinished_stop(&server->cache, error);
    *error = server->stop_error;
    return error->status;
}

static void close_handle(uv_handle_t *handle, void *context)
{
    (void)context;
    if (!uv_is_closing(handle))
        uv_close(handle, NULL);
}

void server_close(struct server *server)
{
    tiers_settle(&server->tiers, &server->loop, &server->cache);
    backup_close(&server->backup);
    tethers_close(&server->tethers);
    transport_close(server->services.transport);
    while (worker_is_busy(&server->buffers.worker))
        uv_run(&server->loop, UV_RUN_ONCE);
    parcels_destroy(&server->parcels);
    buffers_destroy(&server->buffers);
    scheduler_destroy(&server->scheduler);
    tiers_close(&server->tiers);
    if (server->has_loop) {
        uv_walk(&server->loop, close_handle, NULL);
        uv_run(&server->loop, UV_RUN_DEFAULT);
        uv_loop_close(&server->loop);
    }
    monitor_close(server->monitor);
    transport_free(server->services.transport);
    intake_destroy(&server->pipeline.intake);
    table_destroy(&server->holds.by_number);
    cache_destroy(&server->cache);
    health_destroy(&server->health);
    device_close(server->services.device);
    socket_path_release(&server->socket_path);
    access_close(&server->access);
}
