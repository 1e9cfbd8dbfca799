#include "cache/engine/copy.h"

#include "cache/disk/disk.h"
#include "protocol/base/size.h"

#include <stdlib.h>
#include <string.h>

/* A sequence may take over any room on the device, so that gets rings and its table entry. */
static recurd_status back_place(struct io_request *request, int64_t *entry, struct error *error)
{
    struct cache *cache = request->cache;
    const struct slot *slot = &request->place.slot;
    if (request->place.overflow)
        return RECURD_OK;
    if (request->place.tier == TIER_HOST)
        return host_pin(&cache->host, slot->extent, error);
    if (pool_back(&cache->pool, slot, error) || rings_furnish(&request->rings, error))
        return error->status;
    *entry = (int64_t)slot->extent.offset;
    return io_request_queue_copy(
        request, (struct span){pool_entry(&cache->pool, slot), entry, sizeof *entry}, error);
}

static recurd_status work(struct cache_op *op, struct error *error)
{
    struct io_request *request = &op->request;
    int64_t entry = 0;
    recurd_status status = request->ahead;
    if (status == RECURD_OK && request->has_place)
        status = back_place(request, &entry, error);
    if (status == RECURD_OK)
        status = request->work(request, error);
    status = io_request_await(request, status, error);
    return !status && request->written && request->target->page ? disk_name_page(request, error)
                                                                : status;
}

static void complete_read(struct cache_op *op)
{
    struct cache *cache = op->cache;
    struct disk_file *file = LIST_FIRST(&op->request.source->files);
    while (file && file->number != op->request.read.number)
        file = LIST_NEXT(file, siblings);
    if (op->error.status == RECURD_OK) {
        op->request.source->unverified = false;
        cache->counters.read_bytes += (int64_t)op->request.read.bytes;
    }
    if (op->error.status != RECURD_DAMAGED)
        return;
    op->error.status = RECURD_OK;
    if (!file)
        return;
    cache_warn(cache, "%s; it is set aside as %s", op->error.message,
               state_dir_file_name(file->number, FILE_DAMAGED).text);
    cache->counters.damaged_files++;
    checkpoint_discard_file(cache, file, FILE_DAMAGED);
}

static void on_complete(struct cache_op *op)
{
    struct cache *cache = op->cache;
    const struct io_request *request = &op->request;
    if (request->has_place && op->error.status) {
        place_release(cache, request->place);
    } else if (request->has_place) {
        cache->counters.restores +=
            request->place.tier == TIER_DEVICE && request->source &&
            (request->reads_file || !request->source->in_memory[TIER_DEVICE]);
        if (request->target)
            snapshot_add_copy(cache, request->target, request->place);
    }
    if (request->source)
        request->source->busy--;
    if (request->on_complete)
        request->on_complete(op);
    if (request->source && request->reads_file)
        complete_read(op);
    if (request->written && op->error.status == RECURD_FULL &&
        (++op->disk_refusals < 2 || request->spills))
        op->error.status = RECURD_OK;
    snapshot_release(cache, request->source);
    free(request->id);
    op->request = (struct io_request){0};
}

static bool may_copy_ahead(struct cache *cache, const struct io_request *request)
{
    const bool from_host = host_has(&cache->host, request->spans[0].from);
    return cache->io.copy_ahead && request->thread == IO_THREAD_MEMORY && request->has_place &&
           request->place.tier == TIER_DEVICE && from_host &&
           pool_is_backed(&cache->pool, &request->place.slot);
}

/* A restore's copy starts here, so that waking the thread and furnishing the place add no time. */
static void on_start(struct cache_op *op)
{
    struct cache *cache = op->cache;
    struct io_request *request = &op->request;
    struct span *span = &request->spans[0];
    request->worker = request->rings.worker = op->call.worker;
    if (request->reads_file && snapshot_is_in(request->source, TIER_DISK))
        request->read = *LIST_FIRST(&request->source->files);
    if (!may_copy_ahead(cache, request))
        return;
    while (span->bytes > 0 && request->ahead == RECURD_OK) {
        const size_t bytes = host_run_bytes(&cache->host, span->from, span->bytes);
        request->ahead =
            cache->io.copy_ahead(cache->io.context, span->to, span->from, bytes, &op->error);
        *span = (struct span){(char *)span->to + bytes, (const char *)span->from + bytes,
                              span->bytes - bytes};
    }
}

/* A snapshot's attachments lie where its rings would. */
static bool has_rings(const struct snapshot *snapshot)
{
    return !snapshot->page && snapshot_inline_bytes(snapshot) == 0;
}

static struct rings find_rings(const struct cache_op *op, const struct io_request *request)
{
    const struct snapshot *source = request->source;
    const struct snapshot *either = source ? source : request->target;
    struct rings rings = {op->cache, .model = either ? either->model : op->sequence->model};
    if (rings.model->ring_bytes == 0)
        return rings;
    if (request->reads_slot)
        rings.from = op->cache->pool.base + op->sequence->slot.extent.offset;
    else if (source && source->in_memory[TIER_DEVICE] && has_rings(source))
        rings.from = snapshot_address(op->cache, source);
    if (request->has_place && request->place.tier == TIER_DEVICE &&
        (!request->target || has_rings(request->target)))
        rings.to = place_address(op->cache, request->place);
    return rings;
}

static recurd_status start(struct cache_op *op, struct io_request request)
{
    request.cache = op->cache;
    request.rings = find_rings(op, &request);
    if (request.thread == IO_THREAD_PART && request.rings.from) /* it has no room to fold in */
        request.thread = IO_THREAD_MEMORY;
    if (request.source)
        snapshot_retain(op->cache, request.source)->busy++;
    op->request = request;
    return cache_op_call(
        op, (struct thread_call){request.thread, work, on_complete, on_start, op->background});
}

static recurd_status copy_both(struct io_request *request, struct error *error)
{
    if (io_request_queue_copy(request, request->spans[0], error))
        return error->status;
    return io_request_queue_copy(request, request->spans[1], error);
}

recurd_status copy_spans(struct cache_op *op, struct io_request request)
{
    request.thread = request.is_part ? IO_THREAD_PART : IO_THREAD_MEMORY;
    request.work = request.work ? request.work : copy_both;
    return start(op, request);
}

static recurd_status read_file(struct io_request *request, struct error *error)
{
    if (disk_read_snapshot(request, error))
        return error->status;
    return io_request_queue_copy(request, request->spans[1], error);
}

recurd_status copy_fetch(struct cache_op *op, struct io_request request)
{
    const char *address = request.source ? snapshot_address(op->cache, request.source) : NULL;
    if (address || !request.source || request.source->blank) {
        request.spans[0].from = address ? address + request.offset : NULL;
        return copy_spans(op, request);
    }
    const struct disk_file *file = LIST_FIRST(&request.source->files);
    request.thread = file && file->role == FILE_PAGE ? IO_THREAD_READ : IO_THREAD_DISK;
    request.work = read_file;
    request.reads_file = true;
    return start(op, request);
}

recurd_status copy_to_place(struct cache_op *op, struct snapshot *snapshot, struct place place)
{
    const struct span all = {place_address(op->cache, place), NULL, snapshot->bytes};
    return copy_fetch(op, (struct io_request){.source = snapshot,
                                              .has_place = true,
                                              .place = place,
                                              .target = snapshot,
                                              .spans = {all}});
}

/* From one file to another, the bytes pass through the heap, since no tier need have room. */
static recurd_status rewrite(struct io_request *request, struct error *error)
{
    struct span *span = &request->spans[0];
    span->from = span->to = malloc(span->bytes);
    if (!span->to)
        return error_set(error, RECURD_NO_MEMORY, "no memory to copy a state file");
    recurd_status status = io_request_await(request, disk_read_snapshot(request, error), error);
    if (status == RECURD_OK)
        status = io_request_await(request, disk_write_snapshot(request, error), error);
    free(span->to);
    return status;
}

static void complete_write(struct cache_op *op)
{
    struct cache *cache = op->cache;
    const struct io_request *request = &op->request;
    struct disk_file *file = request->written;
    cache->state_dir.unwritten_bytes -= file->bytes;
    state_dir_resize(&cache->state_dir, file, op->error.status ? 1 : request->file_bytes);
    request->target->writing -= file != op->file;
    if (request->target->page && op->error.status == RECURD_OK) {
        file->role = file->wanted = FILE_PAGE;
        cache->state_dir.unsynced = true;
    }
    if (op->error.status && file == op->file)
        cache_op_discard_file(op);
    else if (op->error.status)
        state_dir_rename(&cache->state_dir, file, FILE_GONE);
    else if (file != op->file)
        snapshot_add_file(cache, request->target, file);
    cache->counters.written_bytes += op->error.status ? 0 : (int64_t)request->file_bytes;
    checkpoint_release(cache, request->described);
}

/* Makes the record of the file, and fills in the rest of the request. */
static recurd_status prepare_write(struct cache_op *op, struct io_request *request,
                                   const struct sequence *owner, uint64_t number, size_t bytes)
{
    struct cache *cache = op->cache;
    struct checkpoint *described = request->described;
    struct disk_file *file = NULL;
    request->id = owner ? strdup(owner->id) : NULL;
    if (!owner || request->id)
        file = state_dir_add(&cache->state_dir, number, FILE_SCRATCH, bytes, &op->error);
    if (!file) {
        free(request->id);
        error_set(&op->error, RECURD_NO_MEMORY, "no memory to write a state file");
        return RECURD_NO_MEMORY;
    }
    cache->state_dir.unwritten_bytes += file->bytes;
    file->serial = described ? described->serial : cache_next_serial(cache);
    file->edition = described ? described->edition : file->serial;
    if (described)
        described->references++;
    if (!request->target) {
        request->target = request->source;
        request->spans[0].bytes = request->source->bytes;
    }
    file->synced = request->target->page != NULL;
    if (request->source)
        request->spans[0].from = snapshot_address(cache, request->source);
    request->reads_file = request->source && !request->source->blank && !request->spans[0].from;
    request->written = file;
    request->thread = IO_THREAD_DISK;
    request->work = request->reads_file ? rewrite : disk_write_snapshot;
    request->on_complete = complete_write;
    return RECURD_OK;
}

/* The file's record takes the place of the reservation. */
static recurd_status prepare_reserved(struct cache_op *op, struct io_request *request,
                                      const struct sequence *owner, uint64_t number)
{
    if (prepare_write(op, request, owner, number, op->reserved_disk_bytes))
        return op->error.status;
    op->cache->ledger.reserved_disk_bytes -= op->reserved_disk_bytes;
    op->reserved_disk_bytes = 0;
    return RECURD_OK;
}

recurd_status copy_to_file(struct cache_op *op, struct io_request request,
                           const struct sequence *owner, bool synced)
{
    if (prepare_reserved(op, &request, owner, op->number_is_free ? op->file_number : 0))
        return op->error.status;
    op->file_number = request.written->number;
    op->number_is_free = false;
    request.written->synced = synced;
    request.target->writing++;
    return start(op, request);
}

recurd_status copy_to_own_file(struct cache_op *op, struct disk_file *base)
{
    struct io_request request = {.described = op->checkpoint,
                                 .omits_pages = op->role == FILE_OVERTAKEN};
    *(base || request.omits_pages ? &request.target : &request.source) = op->snapshot;
    if (request.omits_pages)
        request.spans[1] =
            (struct span){NULL, op->result.data,
                          op->snapshot->model->slot_bytes + op->snapshot->attachments.bytes};
    if (prepare_reserved(op, &request, op->checkpoint->home, 0))
        return op->error.status;
    op->file = request.written;
    op->file->synced = true;
    if (base) {
        request.base_number = base->number;
        state_dir_link(&op->cache->state_dir, op->file, base);
    }
    return start(op, request);
}

recurd_status copy_page_to_file(struct cache_op *op, struct snapshot *page, const void *from)
{
    struct io_request request = {.spans = {{NULL, from, page->bytes}}};
    *(from ? &request.target : &request.source) = page;
    const size_t share = size_min(snapshot_file_bytes(page), op->reserved_disk_bytes);
    if (prepare_write(op, &request, NULL, 0, snapshot_file_bytes(page)))
        return op->error.status;
    op->cache->ledger.reserved_disk_bytes -= share;
    op->reserved_disk_bytes -= share;
    page->writing++;
    return start(op, request);
}

/* The header says what the snapshot is, so that a later save has only to sync and rename. */
recurd_status copy_spill(struct cache_op *op, struct snapshot *snapshot)
{
    struct checkpoint *described = LIST_FIRST(&snapshot->checkpoints);
    while (described && (described->inherited || described->file || !described->whole))
        described = LIST_NEXT(described, snapshot_link);
    struct io_request request = {.source = snapshot, .described = described, .spills = true};
    if (prepare_write(op, &request, described ? described->home : snapshot->spilled, 0,
                      snapshot_file_bytes(snapshot)))
        return op->error.status;
    op->cache->counters.spills++;
    snapshot->writing++;
    return start(op, request);
}
