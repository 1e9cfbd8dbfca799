/* The part of room.h that takes one image to another tier. */
#include "cache/disk.h"
#include "cache/room.h"

#include <stdlib.h>
#include <string.h>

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
        folder_discard(&cache->folder, move->record, RECORD_GONE);
    } else {
        folder_resize(&cache->folder, move->record, move->file_bytes);
        folder_attach(move->record, move->source);
        cache->counters.written_bytes += (int64_t)move->file_bytes;
    }
    checkpoint_release(cache, move->described);
}

recurd_status room_write(struct errand *errand, struct move move, const struct sequence *owner,
                         bool synced)
{
    struct cache *cache = errand->cache;
    const struct image *image = move.source;
    move.id = owner ? strdup(owner->id) : NULL;
    if (owner && !move.id)
        return error_set(&errand->error, RECURD_NO_MEMORY, "no memory to write a state file");
    move.record = folder_add(&cache->folder, 0, RECORD_SCRATCH,
                             budget_file_bytes(image->model, image->bytes), &errand->error);
    if (!move.record) {
        free(move.id);
        return errand->error.status;
    }
    move.record->synced = synced;
    move.record->serial = move.described ? move.described->serial : cache_next_serial(cache);
    move.record->edition = move.described ? move.described->edition : move.record->serial;
    if (move.described)
        move.described->references++;
    if (move.spans[0].bytes == 0)
        move.spans[0] = (struct span){NULL, image_address(cache, image), image->bytes};
    move.thread = IO_THREAD_DISK;
    move.work = disk_write_image;
    move.land = land_write;
    return move_start(errand, move);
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
    if (image->busy)
        return CACHE_WAIT;
    struct place place;
    recurd_status status = room_take_memory(errand, image->bytes, image, &place);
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
