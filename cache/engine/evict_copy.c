/* The part of evict.h that takes one snapshot to another tier. */
#include "cache/disk/disk.h"
#include "cache/engine/evict.h"

#include <stdlib.h>
#include <string.h>

enum {
    MOST_RAISED_BYTES =
        16 << 20 /* of attachments; larger ones are read, and checked, when asked for */
};

recurd_status tier_copy(struct cache_op *op, struct snapshot *snapshot, struct place place)
{
    const struct span all = {place_address(op->cache, place), NULL, snapshot->bytes};
    return io_request_fetch(op, (struct io_request){.source = snapshot,
                                                    .has_place = true,
                                                    .place = place,
                                                    .target = snapshot,
                                                    .spans = {all}});
}

static void complete_write(struct cache_op *op)
{
    struct cache *cache = op->cache;
    const struct io_request *request = &op->request;
    if (op->error.status) {
        state_dir_discard(&cache->state_dir, request->written, FILE_GONE);
    } else {
        state_dir_resize(&cache->state_dir, request->written, request->file_bytes);
        state_dir_attach(request->written, request->target);
        cache->counters.written_bytes += (int64_t)request->file_bytes;
    }
    checkpoint_release(cache, request->described);
}

/* From one file to another, the bytes pass through the heap, since no tier need have room. */
static recurd_status rewrite(struct cache_op *op, struct error *error)
{
    struct span *span = &op->request.spans[0];
    span->from = span->to = malloc(span->bytes);
    if (!span->to)
        return error_set(error, RECURD_NO_MEMORY, "no memory to copy a state file");
    recurd_status status = io_request_await(op, disk_read_snapshot(op, error), error);
    if (status == RECURD_OK)
        status = io_request_await(op, disk_write_snapshot(op, error), error);
    free(span->to);
    return status;
}

recurd_status tier_write(struct cache_op *op, struct io_request request,
                         const struct sequence *owner, bool synced)
{
    struct cache *cache = op->cache;
    if (!request.target) {
        request.target = request.source;
        request.spans[0].bytes = request.source->bytes;
    }
    request.id = owner ? strdup(owner->id) : NULL;
    if (owner && !request.id)
        return error_set(&op->error, RECURD_NO_MEMORY, "no memory to write a state file");
    struct disk_file *disk_file = state_dir_add(&cache->state_dir, 0, FILE_SCRATCH,
                                                snapshot_file_bytes(request.target), &op->error);
    if (!disk_file) {
        free(request.id);
        return op->error.status;
    }
    disk_file->synced = synced;
    disk_file->serial = request.described ? request.described->serial : cache_next_serial(cache);
    disk_file->edition = request.described ? request.described->edition : disk_file->serial;
    if (request.described)
        request.described->references++;
    if (request.source)
        request.spans[0].from = snapshot_address(cache, request.source);
    request.reads_file = request.source && !request.source->blank && !request.spans[0].from;
    request.written = disk_file;
    request.thread = IO_THREAD_DISK;
    request.work = request.reads_file ? rewrite : disk_write_snapshot;
    request.on_complete = complete_write;
    return io_request_start(op, request);
}

/* Attachments can be far larger than a state, and are not worth pushing sequences out for. */
recurd_status tier_assemble(struct cache_op *op, struct checkpoint *checkpoint,
                            struct io_request request)
{
    struct cache *cache = op->cache;
    struct snapshot *snapshot = checkpoint->snapshot;
    struct place *place = &request.place;
    recurd_status status = RECURD_FULL;
    if (!cache->state_dir.present || snapshot->attachments.bytes == 0)
        status = evict_and_take_memory(op, snapshot, request.source, place);
    else if (!cache->crowded &&
             (place_take(cache, TIER_HOST, snapshot->bytes, place) ||
              place_take(cache, TIER_DEVICE, snapshot_device_bytes(snapshot), place)))
        status = RECURD_OK;
    request.target = snapshot;
    if (status == RECURD_FULL && cache->state_dir.present) {
        request.described = checkpoint;
        status = evict_from_disk(op, snapshot, request.source);
        if (status != RECURD_FULL || snapshot->attachments.bytes == 0)
            return status ? status : tier_write(op, request, op->sequence, false);
        status = evict_and_take_memory(op, snapshot, request.source, place);
    }
    if (status)
        return status;
    request.has_place = true;
    request.spans[0].to = place_address(cache, *place);
    request.spans[1].to = (char *)request.spans[0].to + request.spans[0].bytes;
    return request.source ? io_request_fetch(op, request) : io_request_copy(op, request);
}

/* The header says what the snapshot is, so that a later save or stop has only to sync and rename.
 */
recurd_status tier_spill(struct cache_op *op, struct snapshot *snapshot)
{
    struct checkpoint *described = LIST_FIRST(&snapshot->checkpoints);
    while (described && (described->inherited || described->disk_file || !described->whole))
        described = LIST_NEXT(described, snapshot_link);
    op->cache->counters.spills++;
    return tier_write(op, (struct io_request){.source = snapshot, .described = described},
                      described ? described->owner : snapshot->spilled, false);
}

recurd_status tier_load(struct cache_op *op, struct snapshot *snapshot)
{
    if (snapshot_tier(snapshot, TIER_DEVICE) != TIER_DISK)
        return RECURD_OK;
    if (snapshot->attachments.bytes > MOST_RAISED_BYTES)
        return error_set(&op->error, RECURD_FULL, "its attachments stay on the disk");
    if (snapshot->busy)
        return CACHE_WAIT;
    struct place place;
    recurd_status status = evict_and_take_memory(op, snapshot, snapshot, &place);
    if (status == RECURD_OK)
        status = tier_copy(op, snapshot, place);
    return status ? status : CACHE_WAIT;
}

/* Whoever asks is about to use it, so it is read into memory if there is any. */
recurd_status tier_verify(struct cache_op *op, struct snapshot *snapshot)
{
    if (!snapshot->unverified || snapshot_is_lost(snapshot))
        return RECURD_OK;
    const recurd_status status = tier_load(op, snapshot);
    if (status != RECURD_FULL)
        return status;
    io_request_fetch(op, (struct io_request){.source = snapshot});
    return CACHE_WAIT;
}
