#include "server/io/tiers.h"

#include "cache/disk/recovery.h"
#include "cache/engine/maintenance.h"
#include "kernels/cpu/host.h"
#include "protocol/base/clock.h"
#include "protocol/base/size.h"
#include "server/observe/log.h"

#include <inttypes.h>
#include <string.h>

enum {
    TICK_MS = 100,
    FOLD_DIVISOR = 32, /* of the pool, for each folding room */
    MOST_FOLD_BYTES = 16 << 20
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

static void run(void *context, enum io_thread thread, io_work_fn *work, io_work_fn *done,
                void *argument)
{
    worker_run(&((struct tiers *)context)->workers[thread], work, done, argument);
}

/*
 * On the CPU, the disk's thread copies its pieces itself. That is faster than the disk, whereas a
 * stream costs two wake-ups for each piece.
 */
static bool copies_at_once(const struct tiers *tiers, enum io_thread thread)
{
    return thread == IO_THREAD_DISK && device_describe(tiers->device)->kind == DEVICE_CPU;
}

static recurd_status copy(void *context, enum io_thread thread, void *to, const void *from,
                          size_t bytes, struct error *error)
{
    struct tiers *tiers = context;
    if (copies_at_once(tiers, thread)) {
        if (from)
            memcpy(to, from, bytes);
        else
            memset(to, 0, bytes);
        return RECURD_OK;
    }
    struct device_stream *stream = tiers->transfers[thread].stream;
    return from ? device_copy(stream, to, from, bytes, error)
                : device_fill(stream, to, 0, bytes, error);
}

static void on_spin(uv_idle_t *spinner)
{
    const struct tiers *tiers = spinner->data;
    if (!worker_is_busy(&tiers->workers[IO_THREAD_MEMORY]))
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

static recurd_status await_copies(void *context, enum io_thread thread, struct error *error)
{
    struct tiers *tiers = context;
    const struct transfer *transfer = &tiers->transfers[thread];
    if (copies_at_once(tiers, thread))
        return RECURD_OK;
    const recurd_status status =
        transfer_await(transfer->stream, transfer->event, RECURD_OK, error);
    if (thread != IO_THREAD_MEMORY || !tiers->copying_ahead)
        return status;
    tiers->copying_ahead = false;
    return transfer_await(tiers->ahead.stream, tiers->ahead.event, status, error);
}

static size_t ring_bytes(void *context, const struct op_shape *shape)
{
    return advance_ring_bytes(((struct tiers *)context)->device, shape);
}

static recurd_status fold(void *context, enum io_thread thread, const struct op_shape *shape,
                          void *block, void *ring, struct error *error)
{
    return transfer_fold(&((struct tiers *)context)->transfers[thread], shape, block, ring, NULL,
                         error);
}

static void take_folding_rooms(struct cache_config *config)
{
    config->fold_bytes =
        size_round_up(size_min(config->pool_bytes / FOLD_DIVISOR, MOST_FOLD_BYTES), POOL_ALIGNMENT);
    config->pool_bytes -= cache_thread_count(config) * config->fold_bytes;
}

static void on_tick(uv_timer_t *ticker)
{
    maintenance_tick(ticker->data);
}

static recurd_status configure(const struct options *options, size_t pool_bytes,
                               struct cache_config *config, struct error *error)
{
    *config = (struct cache_config){.pool_bytes = pool_bytes,
                                    .max_slots = (int32_t)options->max_sequences,
                                    .has_state_dir = options->state_dir != NULL,
                                    .piece_bytes = CACHE_PIECE_BYTES,
                                    .keep_saves = options->keep_saves,
                                    .save_tokens = options->save_tokens,
                                    .save_interval_ms = options->save_interval_ms,
                                    .delete_after_ms = options->delete_after_ms};
    if (size_parse(options->host_memory, host_total_bytes(""), &config->host_bytes, error))
        return error_wrap(error, "--host-memory");
    return RECURD_OK;
}

/* A share is of what is free, counting the folder's own files, so that a restart changes nothing.
 */
static recurd_status recover(struct tiers *tiers, const struct options *options,
                             struct cache *cache, struct error *error)
{
    struct state_dir *folder = &cache->state_dir;
    if (recovery_run(cache, error))
        return error_wrap(error, "--state-dir %s", options->state_dir);
    const size_t whole = local_disk_free_bytes(&tiers->dir) + folder->used_bytes;
    if (size_parse(options->disk_space, whole ? whole : 1, &folder->budget_bytes, error))
        return error_wrap(error, "--disk-space");
    log_line(LOG_LEVEL_INFO,
             "state directory %s, with %s of %s used; models: %" PRId64 ", sequences: %" PRId64
             ", prefixes: %zu",
             options->state_dir, size_text(folder->used_bytes).text,
             size_text(folder->budget_bytes).text, cache->model_count, cache->sequence_count,
             cache->prefixes.table.count);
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
    if (options->defer_writes && device_describe(device)->kind != DEVICE_CPU)
        take_folding_rooms(&config);
    if (config.has_state_dir && local_disk_open(&tiers->dir, options->state_dir, error))
        return error_wrap(error, "--state-dir");
    if (cache_init(cache, device, &config, &io, error))
        return error_wrap(error, "%s", cache->pool.base ? "--host-memory" : "--device-memory");
    for (size_t thread = 0; thread < cache_thread_count(&config); thread++)
        if (transfer_init(&tiers->transfers[thread], device, &cache->pool, error) ||
            worker_start(&tiers->workers[thread], loop, error))
            return error->status;
    if (config.host_bytes > 0 && transfer_init(&tiers->ahead, device, &cache->pool, error))
        return error->status;
    if (config.has_state_dir && recover(tiers, options, cache, error))
        return error->status;

    uv_idle_init(loop, &tiers->spinner);
    tiers->spinner.data = tiers;
    uv_timer_init(loop, &tiers->ticker);
    tiers->ticker.data = cache;
    if (config.save_tokens > 0 || config.save_interval_ms > 0 || config.delete_after_ms > 0)
        uv_timer_start(&tiers->ticker, on_tick, TICK_MS, TICK_MS);
    return RECURD_OK;
}

void tiers_close(struct tiers *tiers)
{
    for (size_t thread = 0; thread < IO_THREAD_COUNT; thread++) {
        worker_stop(&tiers->workers[thread]);
        transfer_destroy(&tiers->transfers[thread]);
    }
    transfer_destroy(&tiers->ahead);
    local_disk_close(&tiers->dir);
}
