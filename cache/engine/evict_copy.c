/* The part of room.h that takes one image to another tier. */
#include "cache/disk/disk.h"
#include "cache/engine/evict.h"

#include <stdlib.h>
#include <string.h>

enum {
    MOST_RAISED_BYTES =
        16 << 20 /* of attachments; larger ones are read, and checked, when asked for */
};

recurd_status room_copy(struct errand *errand, struct image *image, struct place place)
{
    const struct span all = {place_address(errand->cache, place), NULL, image->bytes};
    return move_fetch(
        errand,
        (struct move){
            .source = image, .has_place = true, .place = place, .target = image, .spans = {all}});
}

static void land_write(struct errand *errand)
{
    struct cache *cache = errand->cache;
    const struct move *move = &errand->move;
    if (errand->error.status) {
        folder_discard(&cache->folder, move->written, RECORD_GONE);
    } else {
        folder_resize(&cache->folder, move->written, move->file_bytes);
        folder_attach(move->written, move->target);
        cache->counters.written_bytes += (int64_t)move->file_bytes;
    }
    checkpoint_release(cache, move->described);
}

/* From one file to another, the bytes pass through the heap, since no tier need have room. */
static recurd_status rewrite(struct errand *errand, struct error *error)
{
    struct span *span = &errand->move.spans[0];
    span->from = span->to = malloc(span->bytes);
    if (!span->to)
        return error_set(error, RECURD_NO_MEMORY, "no memory to copy a state file");
    recurd_status status = move_await(errand, disk_read_image(errand, error), error);
    if (status == RECURD_OK)
        status = move_await(errand, disk_write_image(errand, error), error);
    free(span->to);
    return status;
}

recurd_status room_write(struct errand *errand, struct move move, const struct sequence *owner,
                         bool synced)
{
    struct cache *cache = errand->cache;
    if (!move.target) {
        move.target = move.source;
        move.spans[0].bytes = move.source->bytes;
    }
    move.id = owner ? strdup(owner->id) : NULL;
    if (owner && !move.id)
        return error_set(&errand->error, RECURD_NO_MEMORY, "no memory to write a state file");
    struct record *record = folder_add(&cache->folder, 0, RECORD_SCRATCH,
                                       image_file_bytes(move.target), &errand->error);
    if (!record) {
        free(move.id);
        return errand->error.status;
    }
    record->synced = synced;
    record->serial = move.described ? move.described->serial : cache_next_serial(cache);
    record->edition = move.described ? move.described->edition : record->serial;
    if (move.described)
        move.described->references++;
    if (move.source)
        move.spans[0].from = image_address(cache, move.source);
    move.reads_file = move.source && !move.source->blank && !move.spans[0].from;
    move.written = record;
    move.thread = IO_THREAD_DISK;
    move.work = move.reads_file ? rewrite : disk_write_image;
    move.land = land_write;
    return move_start(errand, move);
}

/* Attachments can be far larger than a state, and are not worth pushing sequences out for. */
recurd_status room_assemble(struct errand *errand, struct checkpoint *checkpoint, struct move move)
{
    struct cache *cache = errand->cache;
    struct image *image = checkpoint->image;
    struct place *place = &move.place;
    recurd_status status = RECURD_FULL;
    if (!cache->folder.present || image->attachments.bytes == 0)
        status = room_take_memory(errand, image, move.source, place);
    else if (!cache->crowded && (place_take(cache, TIER_HOST, image->bytes, place) ||
                                 place_take(cache, TIER_DEVICE, image_device_bytes(image), place)))
        status = RECURD_OK;
    move.target = image;
    if (status == RECURD_FULL && cache->folder.present) {
        move.described = checkpoint;
        status = room_make_on_disk(errand, image, move.source);
        if (status != RECURD_FULL || image->attachments.bytes == 0)
            return status ? status : room_write(errand, move, errand->sequence, false);
        status = room_take_memory(errand, image, move.source, place);
    }
    if (status)
        return status;
    move.has_place = true;
    move.spans[0].to = place_address(cache, *place);
    move.spans[1].to = (char *)move.spans[0].to + move.spans[0].bytes;
    return move.source ? move_fetch(errand, move) : move_copy(errand, move);
}

/* The header says what the image is, so that a later save or stop has only to sync and rename. */
recurd_status room_spill(struct errand *errand, struct image *image)
{
    struct checkpoint *described = LIST_FIRST(&image->checkpoints);
    while (described && (described->inherited || described->record || !described->whole))
        described = LIST_NEXT(described, image_link);
    errand->cache->counters.spills++;
    return room_write(errand, (struct move){.source = image, .described = described},
                      described ? described->owner : image->spilled, false);
}

recurd_status room_raise(struct errand *errand, struct image *image)
{
    if (image_tier(image, TIER_DEVICE) != TIER_DISK)
        return RECURD_OK;
    if (image->attachments.bytes > MOST_RAISED_BYTES)
        return error_set(&errand->error, RECURD_FULL, "its attachments stay on the disk");
    if (image->busy)
        return CACHE_WAIT;
    struct place place;
    recurd_status status = room_take_memory(errand, image, image, &place);
    if (status == RECURD_OK)
        status = room_copy(errand, image, place);
    return status ? status : CACHE_WAIT;
}

/* Whoever asks is about to use it, so it is read into memory if there is any. */
recurd_status room_verify(struct errand *errand, struct image *image)
{
    if (!image->unverified || image_is_lost(image))
        return RECURD_OK;
    const recurd_status status = room_raise(errand, image);
    if (status != RECURD_FULL)
        return status;
    move_fetch(errand, (struct move){.source = image});
    return CACHE_WAIT;
}
