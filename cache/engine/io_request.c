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

recurd_status move_queue_copy(const struct errand *errand, struct span span, struct error *error)
{
    const struct cache *cache = errand->cache;
    const bool on_host = is_on_host(cache, span.to);
    if (!span.from && on_host) { /* a GPU need not be able to fill what is not its own */
        memset(span.to, 0, span.bytes);
        return RECURD_OK;
    }
    while (span.bytes > 0) {
        const size_t bytes = size_min(host_run_bytes(&cache->host, span.to, span.bytes),
                                      host_run_bytes(&cache->host, span.from, span.bytes));
        struct span part = {span.to, span.from, bytes};
        if (rings_fold_first(errand, &part, error) ||
            cache->io.copy(cache->io.context, errand->move.thread, part.to, part.from, part.bytes,
                           error))
            return error->status;
        span.to = (char *)span.to + part.bytes;
        span.from = span.from ? (const char *)span.from + part.bytes : NULL;
        span.bytes -= part.bytes;
    }
    return RECURD_OK;
}

recurd_status move_await(const struct errand *errand, recurd_status queued, struct error *error)
{
    const struct cache_io *io = &errand->cache->io;
    struct error later;
    const recurd_status status =
        io->await_copies(io->context, errand->move.thread, queued ? &later : error);
    return queued ? queued : status;
}

/* A sequence may take over any room on the device, so that gets rings and its table entry. */
static recurd_status back_place(struct errand *errand, int64_t *entry, struct error *error)
{
    struct cache *cache = errand->cache;
    const struct slot *slot = &errand->move.place.slot;
    if (errand->move.place.tier == TIER_HOST)
        return host_pin(&cache->host, slot->extent.offset + slot->extent.bytes, error);
    if (pool_back(&cache->pool, slot, error) || rings_furnish_place(errand, error))
        return error->status;
    *entry = (int64_t)slot->extent.offset;
    return move_queue_copy(
        errand, (struct span){pool_entry(&cache->pool, slot), entry, sizeof *entry}, error);
}

static void work(void *argument)
{
    struct errand *errand = argument;
    struct error *error = &errand->error;
    int64_t entry = 0;
    recurd_status status = error->status; /* of what was copied ahead */
    if (status == RECURD_OK && errand->move.has_place)
        status = back_place(errand, &entry, error);
    if (status == RECURD_OK)
        status = errand->move.work(errand, error);
    const bool copies = errand->move.has_place || errand->move.spans[0].bytes > 0;
    error->status = copies ? move_await(errand, status, error) : status;
}

static void set_aside(struct cache *cache, struct image *image, struct record *record,
                      const struct error *cause)
{
    cache_warn(cache, "%s; it is set aside as %s", cause->message,
               folder_name(record->number, RECORD_DAMAGED).text);
    cache->counters.damaged_files++;
    if (record->checkpoint)
        checkpoint_set_record(cache, record->checkpoint, NULL);
    folder_discard(&cache->folder, record, RECORD_DAMAGED);
    if (image_is_lost(image))
        checkpoint_drop_all_of(cache, image);
}

static void count_fetch(struct cache *cache, const struct move *move)
{
    if (move->reads_file) {
        move->source->unverified = false;
        cache->counters.read_bytes += (int64_t)move->record->bytes;
    }
    if (move->has_place && move->place.tier == TIER_DEVICE && move->source &&
        (move->reads_file || !move->source->in_memory[TIER_DEVICE]))
        cache->counters.restores++;
}

static void dispatch(struct cache *cache, enum io_thread thread);

static void land(void *argument)
{
    struct errand *errand = argument;
    struct cache *cache = errand->cache;
    const struct move *move = &errand->move;
    const recurd_status status = errand->error.status;
    STAILQ_REMOVE_HEAD(&cache->moves[move->thread], move_link);
    errand->moving = false;
    if (status == RECURD_OK)
        count_fetch(cache, move);
    if (move->has_place && status)
        place_release(cache, move->place);
    else if (move->has_place && move->target)
        image_add_copy(cache, move->target, move->place);
    if (move->source)
        move->source->busy--;
    if (move->land)
        move->land(errand);

    if (move->reads_file && status == RECURD_DAMAGED) {
        if (move->source && move->record)
            set_aside(cache, move->source, move->record, &errand->error);
        errand->error.status = RECURD_OK;
    }
    image_release(cache, move->source);
    free(move->id);
    dispatch(cache, move->thread);
}

static bool may_copy_ahead(struct cache *cache, const struct move *move)
{
    return cache->io.copy_ahead && move->thread == IO_THREAD_MEMORY && move->has_place &&
           move->place.tier == TIER_DEVICE && is_on_host(cache, move->spans[0].from) &&
           pool_is_backed(&cache->pool, &move->place.slot);
}

/* A restore's copy starts here, so that waking the thread and furnishing the place add no time. */
static void copy_ahead(struct errand *errand)
{
    const struct cache *cache = errand->cache;
    struct span *span = &errand->move.spans[0];
    while (span->bytes > 0 && errand->error.status == RECURD_OK) {
        const size_t bytes = host_run_bytes(&cache->host, span->from, span->bytes);
        errand->error.status =
            cache->io.copy_ahead(cache->io.context, span->to, span->from, bytes, &errand->error);
        *span = (struct span){(char *)span->to + bytes, (const char *)span->from + bytes,
                              span->bytes - bytes};
    }
}

static void dispatch(struct cache *cache, enum io_thread thread)
{
    struct errand *errand = STAILQ_FIRST(&cache->moves[thread]);
    if (!errand)
        return;
    if (errand->move.reads_file)
        errand->move.record = LIST_FIRST(&errand->move.source->records);
    if (may_copy_ahead(cache, &errand->move))
        copy_ahead(errand);
    cache->io.run(cache->io.context, thread, work, land, errand);
}

recurd_status move_start(struct errand *errand, struct move move)
{
    struct cache *cache = errand->cache;
    const bool idle = STAILQ_EMPTY(&cache->moves[move.thread]);
    assert(!errand->moving);
    errand->move = move;
    rings_survey(errand);
    errand->moving = true;
    errand->error.status = RECURD_OK;
    if (move.source)
        image_retain(cache, move.source)->busy++;
    STAILQ_INSERT_TAIL(&cache->moves[move.thread], errand, move_link);
    if (idle)
        dispatch(cache, move.thread);
    return RECURD_OK;
}

static recurd_status copy_spans(struct errand *errand, struct error *error)
{
    const struct span *spans = errand->move.spans;
    if (move_queue_copy(errand, spans[0], error))
        return error->status;
    return move_queue_copy(errand, spans[1], error);
}

recurd_status move_copy(struct errand *errand, struct move move)
{
    move.thread = IO_THREAD_MEMORY;
    move.work = copy_spans;
    return move_start(errand, move);
}

static recurd_status read_file(struct errand *errand, struct error *error)
{
    if (disk_read_image(errand, error))
        return error->status;
    return move_queue_copy(errand, errand->move.spans[1], error);
}

recurd_status move_fetch(struct errand *errand, struct move move)
{
    const char *address = move.source ? image_address(errand->cache, move.source) : NULL;
    if (address || !move.source || move.source->blank) {
        move.spans[0].from = address ? address + move.offset : NULL;
        return move_copy(errand, move);
    }
    move.thread = IO_THREAD_DISK;
    move.work = read_file;
    move.reads_file = true;
    return move_start(errand, move);
}
