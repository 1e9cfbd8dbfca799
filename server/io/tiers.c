#include "server/io/tiers.h"

#include "kernels/cpu/host.h"
#include "protocol/base/clock.h"
#include "protocol/base/size.h"
#include "server/observe/log.h"

#include <inttypes.h>
#include <string.h>

enum {
    FOLD_DIVISOR = 32, /* of the pool, for each folding room */
    MOST_FOLD_BYTES = 16 << 20,
    CPU_PART_BYTES = 4 << 20,  /* so that a page is spread over several threads */
    GPU_PART_BYTES = 32 << 20, /* one copy fills the bus, and each costs a wake-up */
    SHARE_SCALE = 1 << 30
};

static int64_t now_ms(void *context)
{
    (void)context;
    return clock_now_ns() / 1000000;
}

static int64_t date_us(void *context)
{
    (void)context;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (int64_t)now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

static void warn(void *context, const char *message)
{
    (void)context;
    log_line(LOG_LEVEL_WARNING, "%s", message);
}

static void run(void *context, int32_t worker, io_work_fn *work, io_work_fn *done, void *argument)
{
    worker_run(&((struct tiers *)context)->workers[worker], work, done, argument);
}

static bool copies_at_once(const struct tiers *tiers, int32_t worker)
{
    return !tiers->transfers[worker].stream;
}

static recurd_status copy(void *context, int32_t worker, void *to, const void *from, size_t bytes,
                          struct error *error)
{
    struct tiers *tiers = context;
    if (copies_at_once(tiers, worker)) {
        if (from)
            memcpy(to, from, bytes);
        else
            memset(to, 0, bytes);
        return RECURD_OK;
    }
    struct device_stream *stream = tiers->transfers[worker].stream;
    return from ? device_copy(stream, to, from, bytes, error)
                : device_fill(stream, to, 0, bytes, error);
}

static void on_spin(uv_idle_t *spinner)
{
    const struct tiers *tiers = spinner->data;
    if (!worker_is_busy(&tiers->workers[io_first_worker(IO_THREAD_MEMORY)]))
        uv_idle_stop(spinner);
}

/* A caller waits for a restore, which is short, so the loop stays awake for its end. */
static recurd_status copy_ahead(void *context, void *to, const void *from, size_t bytes,
                                struct error *error)
{
    struct tiers *tiers = context;
    tiers->copying_ahead = true;
    if (tiers->may_spin)
        uv_idle_start(&tiers->spinner, on_spin);
    return device_copy(tiers->ahead.stream, to, from, bytes, error);
}

static recurd_status await_copies(void *context, int32_t worker, struct error *error)
{
    struct tiers *tiers = context;
    const struct transfer *transfer = &tiers->transfers[worker];
    if (copies_at_once(tiers, worker))
        return RECURD_OK;
    const recurd_status status =
        transfer_await(transfer->stream, transfer->event, RECURD_OK, error);
    if (worker != io_first_worker(IO_THREAD_MEMORY) || !tiers->copying_ahead)
        return status;
    tiers->copying_ahead = false;
    return transfer_await(tiers->ahead.stream, tiers->ahead.event, status, error);
}

static size_t ring_bytes(void *context, const struct op_shape *shape)
{
    return advance_ring_bytes(((struct tiers *)context)->device, shape);
}

static recurd_status fold(void *context, int32_t worker, const struct op_shape *shape, void *block,
                          void *ring, struct error *error)
{
    return transfer_fold(&((struct tiers *)context)->transfers[worker], shape, block, ring, NULL,
                         error);
}

static void take_folding_rooms(struct cache_config *config)
{
    config->fold_bytes =
        size_round_up(size_min(config->pool_bytes / FOLD_DIVISOR, MOST_FOLD_BYTES), POOL_ALIGNMENT);
    config->pool_bytes -= cache_folding_workers(config) * config->fold_bytes;
}

static void on_tick(uv_timer_t *ticker)
{
    cache_tick(ticker->data);
}

static recurd_status configure(const struct options *options, size_t pool_bytes,
                               struct cache_config *config, struct error *error)
{
    *config = (struct cache_config){.pool_bytes = pool_bytes,
                                    .max_slots = (int32_t)options->max_sequences,
                                    .has_state_dir = options->state_dir != NULL,
                                    .piece_bytes = CACHE_PIECE_BYTES,
                                    .paged_bytes = CACHE_PAGED_BYTES,
                                    .keep_saves = options->keep_saves,
                                    .save_tokens = options->save_tokens,
                                    .save_interval_ms = options->save_interval_ms,
                                    .auto_save = options->auto_save,
                                    .overflow_bytes = (size_t)options->host_buffer_bytes,
                                    .token_bytes = (size_t)options->host_buffer_bytes,
                                    .delete_after_ms = options->delete_after_ms,
                                    .store_after_ms = options->store_after_ms,
                                    .store_check_ms = options->store_check_ms,
                                    .store_timeout_ms = options->store_timeout_ms,
                                    .store_sweep_ms = options->store_abandoned_ms,
                                    .store_drains = options->store_drain};
    if (size_parse(options->host_memory, host_total_bytes(""), &config->host_bytes, error))
        return error_wrap(error, "--host-memory");
    if (size_parse(options->disk_space, SHARE_SCALE, &config->disk_bytes, error))
        return error_wrap(error, "--disk-space");
    if (strchr(options->disk_space, '%')) {
        config->disk_share = (double)config->disk_bytes / SHARE_SCALE;
        config->disk_bytes = 0;
    }
    return RECURD_OK;
}

static recurd_status recover(const struct options *options, struct cache *cache,
                             struct error *error)
{
    if (cache_recover(cache, error))
        return error_wrap(error, "--state-dir %s", options->state_dir);
    log_line(LOG_LEVEL_INFO,
             "state directory %s, with %s of %s used; models: %" PRId64 ", sequences: %" PRId64
             ", prefixes: %zu",
             options->state_dir, size_text(cache->state_dir.used_bytes).text,
             size_text(cache->ledger.disk_budget_bytes).text, cache->model_count,
             cache->sequence_count, cache->prefixes.table.count);
    return RECURD_OK;
}

static recurd_status open_store(struct tiers *tiers, const struct options *options,
                                struct error *error)
{
    static const char *const addressings[] = {"auto", "path", "virtual"};
    const struct store_config config = {
        options->store,          options->store_endpoint,   addressings[options->store_addressing],
        options->state_dir,      options->store_timeout_ms, options->store_abandoned_ms,
        options->delete_after_ms};
    if (store_io_open(&config, &tiers->store, error))
        return error_wrap(error, "--store");
    log_line(LOG_LEVEL_INFO, "store %s, which honours conditional writes", options->store);
    return RECURD_OK;
}

/*
 * On the CPU, the threads of the disk and of parts copy their pieces themselves. That is faster
 * than the disk, or spread over threads already, whereas a stream costs two wake-ups for each
 * piece.
 */
static bool needs_stream(const struct tiers *tiers, enum io_thread kind)
{
    return kind == IO_THREAD_MEMORY || kind == IO_THREAD_SLOT ||
           (kind < IO_THREAD_SLOT && device_describe(tiers->device)->kind != DEVICE_CPU);
}

static recurd_status start_threads(struct tiers *tiers, uv_loop_t *loop, enum io_thread kind,
                                   struct pool *pool, struct error *error)
{
    for (int32_t i = io_first_worker(kind); i < io_first_worker(kind + 1); i++)
        if ((needs_stream(tiers, kind) &&
             transfer_init(&tiers->transfers[i], tiers->device, pool, error)) ||
            worker_start(&tiers->workers[i], loop, error))
            return error->status;
    return RECURD_OK;
}

recurd_status tiers_open(struct tiers *tiers, uv_loop_t *loop, struct device *device,
                         const struct options *options, size_t pool_bytes, struct cache *cache,
                         struct error *error)
{
    struct cache_io io = {tiers, now_ms, date_us, warn, run, copy, await_copies, ring_bytes, fold};
    struct cache_config config;
    tiers->device = device;
    local_disk_serve(&io);
    io.copy_ahead = copy_ahead;
    if (configure(options, pool_bytes, &config, error))
        return error->status;
    config.part_bytes =
        device_describe(device)->kind == DEVICE_CPU ? CPU_PART_BYTES : GPU_PART_BYTES;
    /* Tenants would see each other's data; and a GPU's daemon fills the bus with its own copies. */
    config.lends_host = !options->token_file && device_describe(device)->kind == DEVICE_CPU;
    if (options->defer_writes && device_describe(device)->kind != DEVICE_CPU)
        take_folding_rooms(&config);
    if (config.has_state_dir && local_disk_open(&tiers->dir, options->state_dir, error))
        return error_wrap(error, "--state-dir");
    if (options->store && open_store(tiers, options, error))
        return error->status;
    io.remote = tiers->store;
    if (cache_init(cache, device, &config, &io, error))
        return error_wrap(error, "%s", cache->pool.base ? "--host-memory" : "--device-memory");
    for (enum io_thread kind = 0; kind < (options->store ? IO_THREAD_COUNT : IO_THREAD_ASK); kind++)
        if (((kind != IO_THREAD_DISK && kind != IO_THREAD_READ) || config.has_state_dir) &&
            start_threads(tiers, loop, kind, &cache->pool, error))
            return error->status;
    if (config.host_bytes > 0 && transfer_init(&tiers->ahead, device, &cache->pool, error))
        return error->status;
    if (config.has_state_dir && recover(options, cache, error))
        return error->status;

    uv_idle_init(loop, &tiers->spinner);
    tiers->spinner.data = tiers;
    uv_timer_init(loop, &tiers->ticker);
    tiers->ticker.data = cache;
    uv_timer_start(&tiers->ticker, on_tick, CACHE_TICK_MS, CACHE_TICK_MS);
    return RECURD_OK;
}

void tiers_settle(struct tiers *tiers, uv_loop_t *loop, struct cache *cache)
{
    if (tiers->store.store)
        tiers->store.cancel(tiers->store.store);
    while (!cache_is_idle(cache))
        uv_run(loop, UV_RUN_ONCE);
}

void tiers_close(struct tiers *tiers)
{
    for (int32_t i = 0; i < IO_WORKERS; i++) {
        worker_stop(&tiers->workers[i]);
        transfer_destroy(&tiers->transfers[i]);
    }
    transfer_destroy(&tiers->ahead);
    store_io_close(&tiers->store);
    local_disk_close(&tiers->dir);
}
