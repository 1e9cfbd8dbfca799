#include "cache/engine/io_request.h"

#include "cache/disk/disk.h"
#include "cache/engine/cache_op.h"
#include "cache/memory/rings.h"
#include "protocol/base/size.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

static bool is_on_host(const struct cache *cache, const void *address)
{
    return (uintptr_t)address - (uintptr_t)cache->host.base < cache->host.bytes;
}

recurd_status io_request_queue_copy(const struct cache_op *op, struct span span,
                                    struct error *error)
{
    const struct cache *cache = op->cache;
    const bool on_host = is_on_host(cache, span.to);
    if (!span.from && on_host) { /* a GPU need not be able to fill what is not its own */
        memset(span.to, 0, span.bytes);
        return RECURD_OK;
    }
    while (span.bytes > 0) {
        const size_t bytes = size_min(host_run_bytes(&cache->host, span.to, span.bytes),
                                      host_run_bytes(&cache->host, span.from, span.bytes));
        struct span part = {span.to, span.from, bytes};
        if (rings_fold_first(op, &part, error) ||
            cache->io.copy(cache->io.context, op->request.thread, part.to, part.from, part.bytes,
                           error))
            return error->status;
        span.to = (char *)span.to + part.bytes;
        span.from = span.from ? (const char *)span.from + part.bytes : NULL;
        span.bytes -= part.bytes;
    }
    return RECURD_OK;
}

recurd_status io_request_await(const struct cache_op *op, recurd_status queued, struct error *error)
{
    const struct cache_io *io = &op->cache->io;
    struct error later;
    const recurd_status status =
        io->await_copies(io->context, op->request.thread, queued ? &later : error);
    return queued ? queued : status;
}

/* A sequence may take over any room on the device, so that gets rings and its table entry. */
static recurd_status back_place(struct cache_op *op, int64_t *entry, struct error *error)
{
    struct cache *cache = op->cache;
    const struct slot *slot = &op->request.place.slot;
    if (op->request.place.tier == TIER_HOST)
        return host_pin(&cache->host, slot->extent.offset + slot->extent.bytes, error);
    if (pool_back(&cache->pool, slot, error) || rings_furnish_place(op, error))
        return error->status;
    *entry = (int64_t)slot->extent.offset;
    return io_request_queue_copy(
        op, (struct span){pool_entry(&cache->pool, slot), entry, sizeof *entry}, error);
}

static void work(void *argument)
{
    struct cache_op *op = argument;
    struct error *error = &op->error;
    int64_t entry = 0;
    recurd_status status = error->status; /* of what was copied ahead */
    if (status == RECURD_OK && op->request.has_place)
        status = back_place(op, &entry, error);
    if (status == RECURD_OK)
        status = op->request.work(op, error);
    const bool copies = op->request.has_place || op->request.spans[0].bytes > 0;
    error->status = copies ? io_request_await(op, status, error) : status;
}

static void set_aside(struct cache *cache, struct snapshot *snapshot, struct disk_file *disk_file,
                      const struct error *cause)
{
    cache_warn(cache, "%s; it is set aside as %s", cause->message,
               state_dir_file_name(disk_file->number, FILE_DAMAGED).text);
    cache->counters.damaged_files++;
    if (disk_file->checkpoint)
        checkpoint_set_file(cache, disk_file->checkpoint, NULL);
    state_dir_discard(&cache->state_dir, disk_file, FILE_DAMAGED);
    if (snapshot_is_lost(snapshot))
        checkpoint_drop_all_of(cache, snapshot);
}

static void count_fetch(struct cache *cache, const struct io_request *request)
{
    if (request->reads_file) {
        request->source->unverified = false;
        cache->counters.read_bytes += (int64_t)request->disk_file->bytes;
    }
    if (request->has_place && request->place.tier == TIER_DEVICE && request->source &&
        (request->reads_file || !request->source->in_memory[TIER_DEVICE]))
        cache->counters.restores++;
}

static void dispatch(struct cache *cache, enum io_thread thread);

static void on_complete(void *argument)
{
    struct cache_op *op = argument;
    struct cache *cache = op->cache;
    const struct io_request *request = &op->request;
    const recurd_status status = op->error.status;
    STAILQ_REMOVE_HEAD(&cache->io_requests[request->thread], io_request_link);
    op->moving = false;
    if (status == RECURD_OK)
        count_fetch(cache, request);
    if (request->has_place && status)
        place_release(cache, request->place);
    else if (request->has_place && request->target)
        snapshot_add_copy(cache, request->target, request->place);
    if (request->source)
        request->source->busy--;
    if (request->on_complete)
        request->on_complete(op);

    if (request->reads_file && status == RECURD_DAMAGED) {
        if (request->source && request->disk_file)
            set_aside(cache, request->source, request->disk_file, &op->error);
        op->error.status = RECURD_OK;
    }
    snapshot_release(cache, request->source);
    free(request->id);
    dispatch(cache, request->thread);
}

static bool may_copy_ahead(struct cache *cache, const struct io_request *request)
{
    return cache->io.copy_ahead && request->thread == IO_THREAD_MEMORY && request->has_place &&
           request->place.tier == TIER_DEVICE && is_on_host(cache, request->spans[0].from) &&
           pool_is_backed(&cache->pool, &request->place.slot);
}

/* A restore's copy starts here, so that waking the thread and furnishing the place add no time. */
static void copy_ahead(struct cache_op *op)
{
    const struct cache *cache = op->cache;
    struct span *span = &op->request.spans[0];
    while (span->bytes > 0 && op->error.status == RECURD_OK) {
        const size_t bytes = host_run_bytes(&cache->host, span->from, span->bytes);
        op->error.status =
            cache->io.copy_ahead(cache->io.context, span->to, span->from, bytes, &op->error);
        *span = (struct span){(char *)span->to + bytes, (const char *)span->from + bytes,
                              span->bytes - bytes};
    }
}

static void dispatch(struct cache *cache, enum io_thread thread)
{
    struct cache_op *op = STAILQ_FIRST(&cache->io_requests[thread]);
    if (!op)
        return;
    if (op->request.reads_file)
        op->request.disk_file = LIST_FIRST(&op->request.source->disk_files);
    if (may_copy_ahead(cache, &op->request))
        copy_ahead(op);
    cache->io.run(cache->io.context, thread, work, on_complete, op);
}

recurd_status io_request_start(struct cache_op *op, struct io_request request)
{
    struct cache *cache = op->cache;
    const bool idle = STAILQ_EMPTY(&cache->io_requests[request.thread]);
    assert(!op->moving);
    op->request = request;
    rings_survey(op);
    op->moving = true;
    op->error.status = RECURD_OK;
    if (request.source)
        snapshot_retain(cache, request.source)->busy++;
    STAILQ_INSERT_TAIL(&cache->io_requests[request.thread], op, io_request_link);
    if (idle)
        dispatch(cache, request.thread);
    return RECURD_OK;
}

static recurd_status copy_spans(struct cache_op *op, struct error *error)
{
    const struct span *spans = op->request.spans;
    if (io_request_queue_copy(op, spans[0], error))
        return error->status;
    return io_request_queue_copy(op, spans[1], error);
}

recurd_status io_request_copy(struct cache_op *op, struct io_request request)
{
    request.thread = IO_THREAD_MEMORY;
    request.work = copy_spans;
    return io_request_start(op, request);
}

static recurd_status read_file(struct cache_op *op, struct error *error)
{
    if (disk_read_snapshot(op, error))
        return error->status;
    return io_request_queue_copy(op, op->request.spans[1], error);
}

recurd_status io_request_fetch(struct cache_op *op, struct io_request request)
{
    const char *address = request.source ? snapshot_address(op->cache, request.source) : NULL;
    if (address || !request.source || request.source->blank) {
        request.spans[0].from = address ? address + request.offset : NULL;
        return io_request_copy(op, request);
    }
    request.thread = IO_THREAD_DISK;
    request.work = read_file;
    request.reads_file = true;
    return io_request_start(op, request);
}
